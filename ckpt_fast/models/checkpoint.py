"""A checkpoint as a lazy mapping of tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from ckpt_fast._cpu import MAX_INPUTS
from ckpt_fast.dtypes import Shape
from ckpt_fast.engine.memory import small_copy
from ckpt_fast.engine.reading import first_difference, load_tensors
from ckpt_fast.errors import ArgumentError, FormatError, unknown, warn
from ckpt_fast.formats import directories, hub
from ckpt_fast.formats.sources import Origin, open_source
from ckpt_fast.formats.state_dicts import identity
from ckpt_fast.models.conversions import Conversion
from ckpt_fast.storage.files import Io, PathLike
from ckpt_fast.storage.remote import each
from ckpt_fast.storage.urls import is_url
from ckpt_fast.tensors.catalog import Catalog

if TYPE_CHECKING:
    import torch

Source: TypeAlias = "PathLike | Sequence[PathLike] | Mapping[str, torch.Tensor] | torch.nn.Module"


class Checkpoint(Mapping[str, "torch.Tensor"]):
    """A read-only mapping from names to tensors. Opening reads headers only.

    `source` is a file, shard index, model directory, `hf://org/name[@revision]`, URL, list of shards,
    dict of tensors, module, diffusers pipeline or Blend. `key` picks one dict of a training checkpoint.
    `io` forces "mmap" or "pread"; "stream" reads the Hub with no local copy.
    Each lookup returns a new CPU tensor that owns its memory.
    """

    catalog: Catalog
    origin: Origin
    conversion: Conversion | None = None  # what gave a live model's tensors their saved layout

    def __init__(self, source: Source, key: str | None = None, *, io: Io = "auto") -> None:
        self._open(source, key, io)
        check_key_found([self], key)

    @classmethod
    def among_others(cls, source: Source, key: str | None, io: Io) -> Checkpoint:
        """One call may mix training checkpoints with plain ones, to which `key` does not apply."""
        checkpoint = cls.__new__(cls)
        checkpoint._open(source, key, io)
        return checkpoint

    @classmethod
    def of_part(cls, path: PathLike, io: Io = "auto") -> Checkpoint:
        """For the drop-in loaders, whose callers often go through a model shard by shard."""
        checkpoint = cls.__new__(cls)
        checkpoint._open(path, None, io, whole=False)
        return checkpoint

    def _open(self, source: Source, key: str | None, io: Io, whole: bool = True) -> None:
        if io not in get_args(Io):
            raise unknown("io", io, get_args(Io))
        if isinstance(source, Checkpoint):
            self.catalog, self.origin = source.catalog, source.origin
            self.conversion = source.conversion
            return
        self.catalog, self.origin = open_source(source, key, io, whole)
        for partial in directories.partial_sets(self.origin.named) if whole else ():
            warn(f"{partial}. Name their directory or index for the whole model")
        for earlier, later, problem in self.origin.repeats:
            if (row := first_difference(earlier, later)) is not None:
                raise FormatError(
                    problem
                    or f"{earlier.stores[earlier.store_ids[row]]} and "
                    f"{later.stores[later.store_ids[row]]} hold different tensors named "
                    f"{earlier.names[row]!r}, and no index chooses. Name the file you mean"
                )

    @staticmethod
    def from_catalog(catalog: Catalog, origin: Origin) -> Checkpoint:
        checkpoint = Checkpoint.__new__(Checkpoint)
        checkpoint.catalog, checkpoint.origin = catalog, origin
        return checkpoint

    def altered(self, catalog: Catalog | None = None, **origin: Any) -> Checkpoint:
        """With other tensors, or some fields of its origin replaced."""
        tensors = self.catalog if catalog is None else catalog
        checkpoint = self.from_catalog(tensors, replace(self.origin, **origin))
        checkpoint.conversion = self.conversion
        return checkpoint

    def with_files(self, edits: Mapping[str, bytes | Path | None]) -> Checkpoint:
        return self.altered(edits={**self.origin.edits, **edits})

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = small_copy(self.catalog.tensor(name))
        return load_tensors(self.catalog.select([name]))[name] if tensor is None else tensor

    def __contains__(self, name: object) -> bool:
        return name in self.catalog.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.catalog.names)

    def __len__(self) -> int:
        return len(self.catalog)

    # Mapping would compare by reading every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Checkpoint({self.label!r}, {len(self)} tensors)"

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def shapes(self) -> dict[str, Shape]:
        return dict(zip(self.catalog.names, self.catalog.shapes))

    @property
    def dtypes(self) -> dict[str, str]:
        """Each tensor's dtype, as torch spells it: "bfloat16"."""
        return {name: str(self.catalog.dtype(row)) for row, name in enumerate(self)}

    @property
    def nbytes(self) -> int:
        return int(self.catalog.sizes.sum())

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.catalog.metadata)

    def is_same(self, other: Checkpoint) -> bool:
        """Whether both are the same tensors in the same files or memory, however they were named."""
        ours, theirs = self.catalog, other.catalog
        if ours.names != theirs.names or ours.key != theirs.key:
            return False
        return self._places == other._places

    @cached_property
    def _places(self) -> list[object]:
        if self.catalog.is_computed:
            return [*map(id, self.catalog.stores)]
        if self.origin.files:
            return [file.stamp for file in self.origin.files if not file.path.endswith(".json")]
        return [identity(store) for store in self.catalog.stores]  # type: ignore[arg-type]

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The model's config.json, or an empty dict."""
        return self.origin.settings("config.json")


def check_key_found(checkpoints: Sequence[Checkpoint], key: str | None) -> None:
    if key is not None and all(checkpoint.catalog.key != key for checkpoint in checkpoints):
        raise ArgumentError(
            f"{checkpoints[0].label} holds no nested dict of tensors, so no key {key!r}"
        )


def check_input_count(count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise ArgumentError(f"a blend takes from 1 to {MAX_INPUTS:,} checkpoints, not {count:,}")


def open_all(
    sources: Sequence[Source], io: Io = "auto", key: str | None = None
) -> list[Checkpoint]:
    """Open the inputs of a blend, giving those in memory labels that tell them apart."""
    if isinstance(sources, str | bytes | os.PathLike | Mapping) or not hasattr(sources, "__iter__"):
        raise ArgumentError("give the checkpoints as a list, such as [a, b]")
    sources = list(sources)
    check_input_count(len(sources))
    # Downloads to the Hub's cache go one by one, each with its progress bar.
    remote = (
        own
        for own in sources
        if is_url(own) and (io == "stream" or not str(own).startswith(hub.PREFIX))
    )
    opened = each(
        lambda source: Checkpoint.among_others(source, key, io), sources, next(remote, None)
    )
    check_key_found(opened, key)
    return [
        own
        if own.origin.files or own.label.startswith(f"input {index} (")
        else own.altered(label=f"input {index} ({own.label})")
        for index, own in enumerate(opened)
    ]
