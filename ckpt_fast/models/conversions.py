"""Between the layout that a model has in memory and the one in which it is saved."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import F32, F64, Ints, Shape
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.errors import MismatchError
from ckpt_fast.tensors.catalog import Catalog, Stored, catalog_of, find_ties
from ckpt_fast.tensors.expressions import Called, Gathered, Runs, gather, rounded

if TYPE_CHECKING:
    import torch


class Part(NamedTuple):
    """A saved tensor: runs of live ones or, with `strides`, a view of one from its run's start."""

    shape: Shape
    sources: list[str]
    runs: Runs
    strides: tuple[int, ...] | None = None

    def view_of(self, tensor: Any) -> torch.Tensor:
        if not hasattr(tensor, "as_strided") or not tensor.is_contiguous():
            raise MismatchError(f"cannot read {self.sources[0]!r} transposed, as it would be saved")
        start = tensor.storage_offset() + int(self.runs.starts[0])
        strides = self.strides or tensor.new_empty(self.shape, device="meta").stride()
        return tensor.detach().as_strided(self.shape, strides, start)


class Conversion(NamedTuple):
    parts: dict[str, Part]  # by saved name; a tensor that is saved as it is has none
    live: dict[str, Shape]  # the tensors that the parts are made of

    def saved_names(self, names: list[str]) -> list[str]:
        made: dict[str, list[str]] = {name: [] for name in self.live}
        for name, part in self.parts.items():
            made[part.sources[0]].append(name)
        return [saved for name in names for saved in made.get(name, [name])]

    def apply(self, catalog: Catalog) -> Catalog:
        """The catalog as it would be saved. No bytes move."""
        names = self.saved_names(catalog.names)
        parts = [self.parts.get(name) for name in names]
        tensors = [
            stored_part(p, catalog) if p else catalog.tensor(n) for n, p in zip(names, parts)
        ]
        # A tensor with two names gives the same parts under both.
        owners = (
            (*map(catalog.owner, part.sources), part.runs.starts.tobytes(), part.strides)
            if part
            else (catalog.owner(name), bytes(8), None)
            for name, part in zip(names, parts)
        )
        saved = catalog_of(
            [(name, *tensor) for name, tensor in zip(names, tensors)], find_ties(names, owners)
        )
        return replace(saved, metadata=catalog.metadata)

    def reverted(self, result: Catalog, codes: Ints) -> Catalog | None:
        """A result as in memory, in some dtypes; None if it no longer has all the parts."""
        shapes = dict(zip(result.names, result.shapes))
        if any(shapes.get(name) != part.shape for name, part in self.parts.items()):
            return None
        result, made_of = replace(result, dtypes=codes), defaultdict(list)
        for name in result.names:
            for source in self.parts[name].sources if name in self.parts else [name]:
                made_of[source].append(name)
        tensors = [(live, *self._joined(live, names, result)) for live, names in made_of.items()]
        owners = (
            (*map(result.owner, names), *self._first_places(live, names))
            for live, names in made_of.items()
        )
        return catalog_of(tensors, find_ties(made_of, owners))

    def _first_places(self, live: str, names: list[str]) -> list[int]:
        """Tells apart the live tensors that are cut from one saved tensor."""
        return [self.parts[n].sources.index(live) if n in self.parts else 0 for n in names]

    def _joined(self, live: str, names: list[str], result: Catalog) -> Stored:
        if live not in self.live:
            return result.tensor(live)
        shape, parts = self.live[live], [self.parts[name] for name in names]
        if any(part.strides for part in parts):
            return _transposed_back(live, shape, parts, result.select(names))
        if len(parts) == len(parts[0].runs.counts) == 1 and parts[0].shape == shape:
            return result.tensor(names[0])  # it is only renamed
        rows = []  # for each run: its saved tensor, its start there, its length and its start here
        for number, (part, place) in enumerate(zip(parts, self._first_places(live, names))):
            runs = part.runs
            columns = [np.full_like(runs.parts, number), runs.places, runs.counts, runs.starts]
            rows.append(np.column_stack(columns)[runs.parts == place])
        table, saved = np.concatenate(rows), result.select(names)
        runs = Runs(*table[table[:, 3].argsort(), :3].T)
        return Stored(shape, saved.dtype(0), Gathered(saved, runs))


def _transposed_back(name: str, shape: Shape, parts: list[Part], saved: Catalog) -> Stored:
    """By torch, since a run for each element would be too many."""
    inputs = tuple(map(rounded(saved, saved.dtypes).tensor, saved.names))
    wide = F64 if saved.dtype(0) is F64 else F32
    call = Called(inputs, shape, wide, functools.partial(_scatter, shape, parts))
    plan = copy_plan(catalog_of([(name, *call.tensor)]), "the blend", saved.dtypes[:1])
    return plan.catalog().tensor(name)


def _scatter(shape: Shape, parts: list[Part], read: Any, strict: bool) -> torch.Tensor:
    whole = (tensors := read())[0].new_empty(shape)
    for part, tensor in zip(parts, tensors):
        part.view_of(whole).copy_(tensor)
    return whole


def stored_part(part: Part, catalog: Catalog) -> Stored:
    sources = [*map(catalog.tensor, part.sources)]
    if part.strides is None:
        return gather(sources, part.runs, part.shape)
    return Stored(part.shape, sources[0].dtype, part.view_of(sources[0].store))
