"""Works out every file of an output before any is written."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.lowering import Task
from ckpt_fast.engine.plan import Layout, Plan
from ckpt_fast.errors import ArgumentError, file_errors, unknown
from ckpt_fast.formats import directories, shards, side_files
from ckpt_fast.formats.shards import Shard
from ckpt_fast.models import embeddings
from ckpt_fast.models.template import Template
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import PathLike, SourceFile


@dataclass(frozen=True)
class Model:
    """One result, not yet computed. Its tensors are those of its plans, in order."""

    plans: tuple[Plan, ...]
    template: Template
    recipe: Mapping[str, Any]  # saved in the metadata
    dtype: Dtype | None = None  # of its floats, unless the sink is given another
    # Told the dtype that a sink is about to use, so that it can warn of what that would lose.
    review: Callable[[Dtype | None], None] | None = None
    # Written into one of its own inputs, it first copies that, since a curve has other points.
    keeps_inputs: bool = False


class Arrangement(NamedTuple):
    """How tensors lie in files. The outputs of a sweep or grid share one."""

    codes: Ints  # the dtype of each tensor
    shards: list[Shard]  # none for a torch file
    indexes: dict[str, bytes]


class Request(NamedTuple):
    model: Model
    path: PathLike
    dtype: Dtype | None
    max_shard_bytes: int


@dataclass(frozen=True)
class Output:
    model: Model
    path: Path
    is_file: bool
    dtype: Dtype | None
    arrangement: Arrangement
    metadata: dict[str, str]
    side_files: dict[str, bytes | Path]

    @property
    def shards(self) -> list[Shard]:
        return self.arrangement.shards

    @property
    def inputs(self) -> list[SourceFile]:
        own = self.model.template.model.origin.files
        return list(
            dict.fromkeys([*own, *(f for plan in self.model.plans for f in plan.layout.files)])
        )

    @property
    def is_torch(self) -> bool:
        return not self.shards

    def small_files(self) -> dict[str, bytes | Path]:
        return {**self.side_files, **self.arrangement.indexes}

    def file_names(self) -> list[str]:
        """In the order of publishing: a directory does not load until the last is in place."""
        weights = [self.path.name] if self.is_file else [shard.name for shard in self.shards]
        return [*self.side_files, *weights, *self.arrangement.indexes]

    def name_of(self, shard: Shard) -> str:
        return self.path.name if self.is_file else shard.name

    def size_of(self, shard: Shard) -> int:
        return sum(map(len, shard.header(self.metadata))) + shard.data_size

    def file_sizes(self) -> dict[str, int]:
        small = self.small_files().items()
        sizes = {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, c in small}
        sizes.update((self.name_of(shard), self.size_of(shard)) for shard in self.shards)
        if self.is_torch:
            counts = [np.prod(shape) for plan in self.model.plans for shape in plan.layout.shapes]
            sizes[self.path.name] = int(np.dot(counts, dtypes.BITS[self.arrangement.codes])) // 8
        return {name: sizes[name] for name in self.file_names()}

    def tasks(self, shard: Shard) -> list[Task]:
        """What fills a shard, which is store 0 of the tasks' outputs."""
        places, offsets = shard.tensors, shard.offsets + (self.size_of(shard) - shard.data_size)
        tasks, first = [], 0
        for plan in self.model.plans:
            own = (places >= first) & (places < first + len(plan.layout))
            if own.any():
                outputs = tables.operands(0, offsets[own], self.arrangement.codes[places[own]])
                tasks.append(Task(plan, places[own] - first, outputs))
            first += len(plan.layout)
        return tasks


def output_path(path: PathLike) -> Path:
    return locations.writable(path).absolute()


def _digits(value: float) -> str:
    """Six significant digits, except where that would blur a training step's number."""
    return "g" if abs(value) < 1e4 else ".12g"


def numbered_paths(pattern: str, fields: Sequence[Mapping[str, float]]) -> list[str]:
    """A path for each entry: {i} is its number, and {t} or {t:.2f} its field `t`."""

    def fill(place: re.Match[str], values: Mapping[str, float]) -> str:
        if place[1] not in values:
            raise unknown("field in the output path", place[1], values)
        try:
            return format(
                values[place[1]],
                place[2] or ("d" if place[1] == "i" else _digits(values[place[1]])),
            )
        except ValueError as error:
            raise ArgumentError(f"cannot use {place[0]} in the output path: {error}") from None

    paths = [
        re.sub(
            r"\{(\w+)(?::([^{}]*))?\}", functools.partial(fill, values={**own, "i": index}), pattern
        )
        for index, own in enumerate(fields)
    ]
    if len(set(paths)) < len(paths):
        names = " or ".join(f"{{{name}}}" for name in [*fields[0], "i"])
        raise ArgumentError(f"each result needs a path of its own: put {names} in {pattern!r}")
    return paths


def lay_out(requests: Iterable[Request]) -> list[Output]:
    """A path with a weights suffix is one file; any other is a model directory."""
    arrange, outputs = functools.cache(_arrange), []
    side_files_of: dict[object, dict[str, bytes | Path]] = {}  # the outputs of a sweep share theirs
    for model, location, dtype, limit in requests:
        path, layouts = output_path(location), tuple(plan.layout for plan in model.plans)
        suffix = "" if os.fspath(location).endswith(os.sep) else path.suffix.lower()
        if suffix in (".gguf", ".onnx", ".h5", ".npz", ".safetensor"):
            raise ArgumentError(
                f"cannot write {path.name}: name a directory, or a .safetensors or .pt file"
            )
        metadata = model.template.metadata(model.recipe)
        if suffix in directories.TORCH_SUFFIXES + directories.SAFETENSORS_SUFFIXES:
            form = "torch" if suffix in directories.TORCH_SUFFIXES else "file"
            outputs.append(
                Output(model, path, True, dtype, arrange(layouts, dtype, form), metadata, {})
            )
            continue
        template = replace(model.template, untie=True) if _unties(model) else model.template
        # transformers writes a tied head once, and ties it again on loading.
        ties = (
            [pair for plan in model.plans for pair in plan.ties().items()]
            if template.ties_head
            else []
        )
        heads = frozenset(
            name
            for name, first in ties
            if embeddings.is_head(name) and embeddings.is_embedding(first)
        )
        arrangement = arrange(
            layouts, dtype, "directory", heads, tuple(template.model.origin.stems.items()), limit
        )
        new_dtype = dtype or _changed_dtype(model, arrangement.codes)
        if (shared := (model.template, template.untie, new_dtype)) not in side_files_of:
            with file_errors(template.model.label):
                side_files_of[shared] = template.side_files(new_dtype)
        # No loader reads a README or a picture, so those that the output has are left as they are.
        own = {
            name: content
            for name, content in side_files_of[shared].items()
            if not (
                directories.matches(os.path.basename(name), side_files.DOCUMENTS)
                and os.path.lexists(path / name)
            )
        }
        outputs.append(Output(model, path, False, dtype, arrangement, metadata, own))
    return outputs


def _arrange(
    layouts: tuple[Layout, ...],
    dtype: Dtype | None,
    form: str,
    left_out: frozenset[str] = frozenset(),
    stems: tuple[tuple[str, str], ...] = (),
    limit: int = 0,
) -> Arrangement:
    codes = np.concatenate([layout.output_dtypes(dtype) for layout in layouts])
    described = (pair for layout in layouts for pair in zip(layout.names, layout.shapes))
    tensors = {
        place: (name, shape, dtypes.ALL[code])
        for place, ((name, shape), code) in enumerate(zip(described, codes.tolist()))
        if name not in left_out
    }
    if form == "directory":
        return Arrangement(codes, *shards.directory(tensors, dict(stems), limit))
    return Arrangement(codes, [] if form == "torch" else [shards.single_file("", tensors)], {})


def _unties(model: Model) -> bool:
    """Whether the head was tied in every input, but is given other settings than the embedding."""
    return model.template.ties_head and any(
        embeddings.is_head(name) and name not in plan.ties()
        for plan in model.plans
        for name in plan.layout.ties
    )


def _changed_dtype(model: Model, codes: Ints) -> Dtype | None:
    """The dtype of most of the output's floats, if most of the template's have another."""
    own = model.template.model.catalog
    lengths = np.concatenate([plan.layout.lengths for plan in model.plans])
    before, after = _commonest_float(own.dtypes, own.counts), _commonest_float(codes, lengths)
    # A module may have been cast since its config was written.
    return after if after is not before or not model.template.model.origin.files else None


def _commonest_float(codes: Ints, counts: Ints) -> Dtype:
    totals = np.bincount(codes, counts, len(dtypes.ALL))
    return dtypes.ALL[int(totals[: len(dtypes.FLOATS)].argmax())]
