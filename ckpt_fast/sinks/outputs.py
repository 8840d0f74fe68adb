"""Works out every file of an output before any is written."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, DtypeLike, Ints, float_dtype
from ckpt_fast.engine import tables
from ckpt_fast.engine.tasks import Pieces, Task, tasks_of
from ckpt_fast.errors import ArgumentError, file_errors, unknown
from ckpt_fast.formats import directories, hub, shards, side_files, torch_outputs
from ckpt_fast.formats.shards import Shard
from ckpt_fast.formats.wrappers import Wrapper
from ckpt_fast.models import closing, ties
from ckpt_fast.models.closing import Result
from ckpt_fast.sizes import parse_size
from ckpt_fast.storage import locations, urls
from ckpt_fast.storage.files import PathLike, SourceFile
from ckpt_fast.storage.remote import RemotePath
from ckpt_fast.tensors.catalog import files_under


class Arrangement(NamedTuple):
    """How tensors lie in files. The outputs of a sweep or grid share one."""

    codes: Ints  # the dtype of each tensor
    shards: list[Shard]
    indexes: dict[str, bytes]
    side_files: dict[str, bytes | Path]
    records: Sequence[torch_outputs.Record] = ()  # of a torch file


@dataclass(frozen=True)
class Output:
    result: Result
    path: Path
    is_file: bool
    dtype: Dtype | None
    arrangement: Arrangement
    metadata: dict[str, str]
    side_files: dict[str, bytes | Path]

    @property
    def shards(self) -> list[Shard]:
        return self.arrangement.shards

    @functools.cached_property
    def read(self) -> list[SourceFile]:
        """The files that its tensors are made from, or that it carries some over from."""
        carried = (record.source[0] for record in self.arrangement.records if record.source)
        return files_under([*self.result.tensors.stores, *carried])

    @property
    def inputs(self) -> list[SourceFile]:
        return list(dict.fromkeys([*self.result.model.origin.files, *self.read]))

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
        return {name: sizes[name] for name in self.file_names()}

    def tasks(self, shard: Shard, turns: Ints) -> list[Task]:
        """What fills a shard, which is store 0 of the tasks' outputs."""
        tensors, offsets = (
            self.result.tensors,
            shard.offsets + self.size_of(shard) - shard.data_size,
        )
        outputs = tables.operands(0, offsets, self.arrangement.codes[shard.tensors])
        tasks = tasks_of(tensors, Pieces.whole(tensors, shard.tensors, outputs, turns))
        return [task for task in tasks if len(task.pieces.rows)]


def output_path(path: PathLike) -> Path:
    if not isinstance(place := locations.anywhere(path), RemotePath):
        return locations.writable(place if urls.is_url(path) else path).absolute()
    if urls.is_http(place.url) or place.url.startswith(hub.PREFIX):
        raise ArgumentError(f"{place} can only be read. Save to a disk or a bucket")
    return place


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


def form_of(location: PathLike) -> str:
    """A path with a weights suffix is one file; any other is a model directory."""
    path = Path(location)
    suffix = "" if os.fspath(location).endswith(os.sep) else path.suffix.lower()
    if suffix in (".gguf", ".onnx", ".h5", ".npz", ".safetensor"):
        raise ArgumentError(
            f"cannot write {path.name}: name a directory, or a .safetensors or .pt file"
        )
    if suffix and path.name.lower().endswith(directories.TORCH_SUFFIXES):
        return "torch"
    return "file" if suffix in directories.SAFETENSORS_SUFFIXES else "directory"


def lay_out(
    requests: Iterable[tuple[Result, PathLike, DtypeLike | None, int | str]],
) -> list[Output]:
    """From each result with its path, its dtype and the size of its shards."""
    outputs = []
    arrangements: dict[object, Arrangement] = {}
    for result, location, asked, shard_size in requests:
        dtype, limit = result.dtype if asked is None else float_dtype(asked), parse_size(shard_size)
        result.review(dtype)
        path, form = output_path(location), form_of(location)
        if result.conversion and (form != "directory" or not result.model.config):
            # Only from_pretrained would convert it again; anything else is for load_state_dict.
            live, codes = result.as_in_memory(result.output_dtypes(dtype))
            result = Result(replace(live, dtypes=codes), result.model, result.recipe)
            dtype = None
        own = result.tensors
        # Loaders take a file of a standard name for a bare state dict.
        bare = form != "torch" or directories.is_standard(path.name)
        wrapper = None if bare else result.model.origin.wrapper
        key = (
            wrapper,
            id(own.dtypes),
            id(result.model.catalog),
            *result.model.origin.edits.items(),
            *own.ties,
            dtype,
            form,
            limit,
        )
        if key not in arrangements:
            arrangements[key] = _arrange(result, dtype, form, limit, wrapper)
        # No loader reads a README or a picture, so those that the output has are left as they
        # are, unless we wrote them.
        files = {
            name: content
            for name, content in arrangements[key].side_files.items()
            if not directories.matches(os.path.basename(name), side_files.DOCUMENTS)
            or not locations.is_taken(path / name)
            or side_files.is_unedited(path / name)
        }
        is_file, metadata = form != "directory", result.saved_metadata()
        outputs.append(Output(result, path, is_file, dtype, arrangements[key], metadata, files))
    return outputs


def _arrange(
    result: Result, dtype: Dtype | None, form: str, limit: int, wrapper: Wrapper | None
) -> Arrangement:
    own, codes = result.tensors, result.output_dtypes(dtype)
    left_out = ties.made_on_loading(result.model, own) if form == "directory" else frozenset()
    tensors = {
        row: (name, shape, dtypes.ALL[code])
        for row, (name, shape, code) in enumerate(zip(own.names, own.shapes, codes.tolist()))
        if name not in left_out
    }
    if form == "torch":
        shard, records = torch_outputs.lay_out(tensors, own.ties, wrapper)
        return Arrangement(codes, [shard], {}, {}, records)
    if form == "file":
        return Arrangement(codes, [shards.single_file("", tensors)], {}, {})
    with file_errors(result.model.label):
        files = closing.files_of(result.described(codes, dtype))
    return Arrangement(codes, *shards.directory(tensors, result.model.origin.stems, limit), files)
