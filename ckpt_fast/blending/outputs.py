"""Works out every file of an output before any is written."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.blending import embeddings
from ckpt_fast.blending.execution import Task
from ckpt_fast.blending.plan import Plan
from ckpt_fast.blending.template import Template
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine import tables
from ckpt_fast.errors import ArgumentError, file_errors, unknown
from ckpt_fast.formats import directories, hub, shards
from ckpt_fast.formats.files import PathLike
from ckpt_fast.formats.shards import Shard


@dataclass(frozen=True)
class Model:
    """One result, not yet computed. Its tensors are those of its plans, in order."""

    plans: tuple[Plan, ...]
    template: Template
    recipe: Mapping[str, Any]  # saved in the metadata
    dtype: Dtype | None = None  # of its floats, unless the sink is given another
    # Told the dtype that a sink is about to use, so that it can warn of what that would lose.
    review: Callable[[Dtype | None], None] | None = None


@dataclass(frozen=True)
class Output:
    model: Model
    path: Path
    is_file: bool
    dtype: Dtype | None
    codes: Ints  # the dtype of each tensor
    shards: list[Shard]  # none for a torch file
    side_files: dict[str, bytes | Path]
    indexes: dict[str, bytes]

    @property
    def is_torch(self) -> bool:
        return not self.shards

    def file_names(self) -> list[str]:
        """In the order of publishing: a directory does not load until the last is in place."""
        weights = [self.path.name] if self.is_torch else [shard.name for shard in self.shards]
        return [*self.side_files, *weights, *self.indexes]

    def file_sizes(self) -> dict[str, int]:
        small = {**self.side_files, **self.indexes}
        sizes = {n: len(c) if isinstance(c, bytes) else c.stat().st_size for n, c in small.items()}
        sizes.update((shard.name, shard.size) for shard in self.shards)
        if self.is_torch:
            counts = [np.prod(shape) for plan in self.model.plans for shape in plan.layout.shapes]
            sizes[self.path.name] = int(np.dot(counts, dtypes.BITS[self.codes])) // 8
        return {name: sizes[name] for name in self.file_names()}

    def tasks(self, shard: Shard) -> list[Task]:
        """What fills a shard, which is store 0 of the tasks' outputs."""
        places, offsets = np.array([shard.tensors, shard.offsets], dtype=np.int64)
        tasks, first = [], 0
        for plan in self.model.plans:
            own = (places >= first) & (places < first + len(plan.layout))
            if own.any():
                outputs = tables.operands(0, offsets[own], self.codes[places[own]])
                tasks.append(Task(plan, places[own] - first, outputs))
            first += len(plan.layout)
        return tasks


def output_path(path: PathLike) -> Path:
    text = os.fspath(path)
    if not text or "\0" in text or text.startswith(hub.PREFIX):
        raise ArgumentError(f"{text!r} is not a local path to write to")
    return Path(os.path.expanduser(text)).absolute()


def numbered_paths(pattern: str, fields: Sequence[Mapping[str, float]]) -> list[str]:
    """A path for each entry: {i} is its number, and {t} or {t:.2f} its field `t`."""

    def fill(place: re.Match[str], values: Mapping[str, float]) -> str:
        if place[1] not in values:
            raise unknown("field in the output path", place[1], values)
        try:
            return format(values[place[1]], place[2] or ("d" if place[1] == "i" else ".12g"))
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


def lay_out(model: Model, location: PathLike, dtype: Dtype | None, max_shard_bytes: int) -> Output:
    """A path with a weights suffix is one file; any other is a model directory."""
    path = output_path(location)
    codes = np.concatenate([plan.layout.output_dtypes(dtype) for plan in model.plans])
    described = (
        pair for plan in model.plans for pair in zip(plan.layout.names, plan.layout.shapes)
    )
    tensors = {
        place: (name, shape, dtypes.ALL[code])
        for place, ((name, shape), code) in enumerate(zip(described, codes.tolist()))
    }
    suffix = "" if os.fspath(location).endswith(os.sep) else path.suffix.lower()
    if suffix in directories.TORCH_SUFFIXES:
        return Output(model, path, True, dtype, codes, [], {}, {})
    if suffix in (".gguf", ".onnx", ".h5", ".npz", ".safetensor"):
        raise ArgumentError(
            f"cannot write {path.name}: name a directory, or a .safetensors or .pt file"
        )
    metadata = model.template.metadata(model.recipe)
    if suffix in directories.SAFETENSORS_SUFFIXES:
        return Output(
            model,
            path,
            True,
            dtype,
            codes,
            [shards.single_file(path.name, tensors, metadata)],
            {},
            {},
        )
    template = replace(model.template, untie=True) if _unties(model) else model.template
    with file_errors(template.model.label):
        side_files = template.side_files(dtype or _changed_dtype(model, codes))
    if template.ties_head:
        # transformers writes a tied head once, and ties it again on loading.
        ties = [pair for plan in model.plans for pair in plan.ties().items()]
        heads = {
            name
            for name, first in ties
            if embeddings.is_head(name) and embeddings.is_embedding(first)
        }
        tensors = {place: entry for place, entry in tensors.items() if entry[0] not in heads}
    stems = template.model.origin.stems
    files, indexes = shards.directory(tensors, stems, max_shard_bytes, metadata)
    return Output(model, path, False, dtype, codes, files, side_files, indexes)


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
