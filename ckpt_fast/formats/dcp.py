"""Directories of torch.distributed.checkpoint: a pickled index, and files of small torch archives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import Any

from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Shape
from ckpt_fast.errors import FormatError, MissingFileError, listing
from ckpt_fast.formats import pickles
from ckpt_fast.formats.assembly import Assembly, Piece
from ckpt_fast.formats.state_dicts import SavedTensor, find_weights
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import number_in, plain_view, tensor_in
from ckpt_fast.storage.files import Io, SourceFile
from ckpt_fast.storage.locations import safe_relative
from ckpt_fast.storage.remote import each, open_file
from ckpt_fast.tensors.catalog import Catalog, Stored

_WHAT = "a distributed checkpoint's index"
# Megatron and others flatten their state themselves.
_FLAT_STATE = re.compile(r"(optimizer|optim|lr_scheduler|rng_state|train_state|dataloader)[./]")


@dataclass(eq=False)
class _Item(SavedTensor):
    shape: Shape
    # For each chunk's corner: its shape, and its file, start and size.
    chunks: dict[Any, tuple[Shape, dict[str, Any]]] = field(default_factory=dict)


@dataclass
class _Value:
    """Something other than a tensor."""

    place: dict[str, Any]


class Index:
    """`content` is the saved dict, with its nesting."""

    @collection_paused()
    def __init__(self, folder: Path, io: Io = "auto") -> None:
        self._folder, self._io = folder, io
        self._files: dict[str, SourceFile] = {}
        # Archives that start with the same bytes have one layout, which spares reading their ends.
        self._layouts: dict[object, tuple[bytes, Stored]] = {}
        self.content: dict[str, Any] = {}
        # Ranks that save without collectives write an index each.
        paths = (
            [folder / ".metadata"]
            if (folder / ".metadata").exists()
            else sorted(folder.glob("__*.metadata"))
        )
        if not paths:
            raise MissingFileError(
                f"{folder} has .distcp files but no .metadata, which records their layout. It is written "
                "last, and is hidden: the save did not finish, or a copy left it out"
            )
        self.indexes = [open_file(path) for path in paths]
        for index in self.indexes:
            with understood(index, _WHAT), BytesIO(index.read(0, index.size)) as stream:
                self._add(
                    pickles.attributes(pickles.load(stream, known={("torch", "Size"): tuple}))
                )

    def _add(self, index: Any) -> None:
        places = {
            (key.state["fqn"], key.state.get("offset")): value.state
            for key, value in index["storage_data"].items()
        }
        paths = index.get("planner_data") or {}
        for name, entry in index["state_dict_metadata"].items():
            path = [*map(str, paths.get(name, [name]))]
            if len(path) == 1 and (flat := _FLAT_STATE.match(name)):
                path = [flat[1], name[flat.end() :]]
            holder = self.content
            for step in path[:-1]:
                holder = holder.setdefault(step, {})
            if entry.name == "BytesStorageMetadata":
                holder[path[-1]] = _Value(places.get((name, None), {}))
                continue
            item = holder.setdefault(path[-1], _Item(entry.state["size"]))
            for chunk in (own.state for own in entry.state["chunks"]):
                is_new = all(chunk["sizes"]) or chunk["offsets"] not in item.chunks
                if is_new and (place := places.get((name, chunk["offsets"]))):
                    item.chunks[chunk["offsets"]] = chunk["sizes"], place

    def _file(self, place: dict[str, Any]) -> SourceFile:
        if (name := place["relative_path"]) not in self._files:
            self._files[name] = open_file(
                self._folder / safe_relative(name, self._folder), self._io
            )
        file = self._files[name]
        if place.get("transform_descriptors"):
            raise FormatError(
                f"{file} is encoded with {place['transform_descriptors']}, which is not supported"
            )
        if place["offset"] + place["length"] > file.size:
            raise FormatError(
                f"{file} is truncated: its index has data up to byte {place['offset'] + place['length']:,}"
            )
        return file

    def _archive(self, place: dict[str, Any]) -> Any:
        if (file := self._file(place)).read(8, 2) == b'{"':
            raise FormatError(
                f"{file} is in SerializationFormat.SAFETENSORS, which is not supported"
            )
        return Archive(file, (place["offset"], place["length"])).content

    def _chunk(self, name: str, shape: Shape, place: dict[str, Any]) -> Stored:
        file, start = self._file(place), place["offset"]
        header, known = self._layouts.get(form := (shape, place["length"]), (b"", None))
        if known is not None and file.read(start, len(header)) == header:
            return Stored(shape, known.dtype, file, start + len(header))
        tensor = plain_view(tensor_in(self._archive(place)), name, file).stored()
        if tensor.shape != shape:
            raise FormatError(
                f"{file} has a piece of {name!r} of another shape than its index says"
            )
        if tensor.store is file and tensor.offset - start < 4096:
            self._layouts[form] = file.read(start, tensor.offset - start), tensor
        return tensor

    def _pieces(self, entry: tuple[str, _Item]) -> list[Piece]:
        chunks = [(corner, *own) for corner, own in entry[1].chunks.items()]
        chunks = [own for own in chunks if all(own[1])] or chunks[:1]
        return [
            Piece(corner, self._chunk(entry[0], shape, place)) for corner, shape, place in chunks
        ]

    def number(self, value: Any) -> float | None:
        """That of an entry of `content`, such as a step."""
        if isinstance(value, _Item) and not value.shape:
            value = _Value(value.chunks[()][1])
        if not isinstance(value, _Value) or not 0 < value.place.get("length", 0) < 4096:
            return None
        return number_in(self._archive(value.place))

    @collection_paused()
    def read(self, key: str | None) -> tuple[Catalog, tuple[SourceFile, ...]]:
        """The weights. Nothing is read of the rest."""
        weights, assembly = (
            find_weights(self.content, str(self._folder), key),
            Assembly(self._folder),
        )
        names = {
            own["relative_path"]
            for item in weights.tensors.values()
            for _, own in item.chunks.values()
        }
        if missing := sorted(name for name in names if not (self._folder / name).exists()):
            raise MissingFileError(
                f"{self._folder} lacks the files of some ranks:{listing(missing, 10)}"
            )
        with understood(self._folder, _WHAT):
            for name, own in zip(
                weights.tensors, each(self._pieces, weights.tensors.items(), self._folder)
            ):
                assembly.add(name, weights.tensors[name].shape, own)
        return replace(assembly.catalog(), key=weights.key), (
            *self.indexes,
            *sorted(self._files.values()),
        )
