"""Where an adapter's tensors go in a base, which may have them renamed, fused or split."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import F32, F64, Dtype
from ckpt_fast.engine.plan import sum_of
from ckpt_fast.errors import MismatchError
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.methods import adapter_bases
from ckpt_fast.methods.adapter_names import (
    DENOISER,
    by_component,
    check_found,
    component_of,
    find_targets,
)
from ckpt_fast.methods.adapter_parameters import stored_names
from ckpt_fast.models import diffusion
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conversions import Part, stored_part
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import Called, LowRank, Runs, constant, gather

if TYPE_CHECKING:
    import torch


class Change(NamedTuple):
    row: int
    tensor: Stored
    weight: float
    replaces: bool  # the change is then `tensor` minus the base's own
    keeps_tie: bool = False  # a head that is tied to this embedding changes with it


class Places:
    """`catalog` has the base's tensors, and then any that the adapter knows in another layout."""

    def __init__(self, wanted: Sequence[str], adapter: Adapter, model: Checkpoint) -> None:
        self.catalog, self._model, self._adapter = model.catalog, model, adapter
        self._labels, self._parts = (adapter.label, model.label), dict[int, Part]()
        self.rows: dict[str, int] = {}
        untold = (
            n for n in wanted if component_of(n)[0] == DENOISER and not n.startswith("transformer.")
        )
        if any(name.startswith("transformer_2/") for name in model) and any(untold):
            raise MismatchError(
                f"{model.label} has two transformers, and {adapter.label} does not say which it is for. "
                "Give that one as the base"
            )
        with suppress(MismatchError):
            self._place(wanted, {})
        # Only now, since importing transformers or diffusers takes seconds.
        if len(self.rows) < len(wanted):
            self._place(wanted, stored_names(model))
        if homeless := [name for name in wanted if name not in self.rows]:
            self._place_in_other_layout(homeless)
        check_found(wanted, self.rows, self.catalog.names, self._labels)

    def _place(self, wanted: Sequence[str], renamed: dict[str, str]) -> None:
        stored = [renamed.get(name, name) for name in wanted]
        rows = find_targets(
            stored, self.catalog, self._labels, adapter_bases.is_text(self._adapter)
        )
        self.rows = {name: rows[own] for name, own in zip(wanted, stored) if own in rows}
        self.rows |= self._as_parameters(
            [n for n in wanted if n not in self.rows], self.catalog.names
        )

    def _as_parameters(self, wanted: Sequence[str], given: Sequence[str]) -> dict[str, int]:
        """ComfyUI treats a parameter that is no module's weight as if it were a module."""
        bare = {name.removesuffix(".weight"): name for name in wanted}
        return {
            bare[own]: row for own, row in by_component(list(bare), given, self._labels[0]).items()
        }

    def _place_in_other_layout(self, wanted: Sequence[str]) -> None:
        base, named = self.catalog, {name: component_of(name) for name in wanted}
        modules = [
            rest.rpartition(".")[0] for own, rest in named.values() if own.startswith(DENOISER)
        ]
        parts = diffusion.other_layout(base, modules, self._model.label)
        names = list(parts)
        found = by_component(wanted, names, self._labels[0])
        found |= self._as_parameters([name for name in wanted if name not in found], names)
        tensors = {}
        for name, own in ((name, names[number]) for name, number in found.items()):
            part = parts[own]
            source = base.tensor(part.sources[0])
            if (part.shape, part.strides, len(part.runs.counts)) == (source.shape, None, 1):
                self.rows[name] = base.rows[part.sources[0]]
            else:
                tensors[own] = _transposed(source) if part.strides else stored_part(part, base)
        self.catalog = base.with_tensors(tensors)
        self._parts = {self.catalog.rows[name]: parts[name] for name in tensors}
        self.rows |= {
            n: self.catalog.rows[names[k]] for n, k in found.items() if names[k] in tensors
        }

    def in_base(self, changes: Sequence[Change]) -> list[Change]:
        """A change to part of a tensor leaves the rest alone, so several may be to one tensor."""
        self._check_overlaps()
        result = [change for change in changes if change.row not in self._parts]
        replaced: dict[int, Change] = {}
        for change in (change for change in changes if change.row in self._parts):
            part = self._parts[change.row]
            tensor = _transposed(change.tensor) if part.strides else change.tensor
            for row, runs in self._runs_of(part):
                own = self.catalog.tensor(self.catalog.names[row])
                if change.replaces:
                    own = replaced[row].tensor if row in replaced else own
                    replaced[row] = change._replace(
                        row=row, tensor=self._laid_over(tensor, runs, own)
                    )
                else:
                    result.append(
                        change._replace(row=row, tensor=self._laid_over(tensor, runs, _zeros(own)))
                    )
        return [*result, *replaced.values()]

    def _runs_of(self, part: Part) -> Iterator[tuple[int, list[list[int]]]]:
        """For each of the base's tensors: where a run starts there, its length, and its start in the part."""
        table = np.column_stack([part.runs.starts, part.runs.counts, part.runs.places])
        for number, source in enumerate(part.sources):
            yield self.catalog.rows[source], sorted(table[part.runs.parts == number].tolist())

    def _check_overlaps(self) -> None:
        taken = {row: [(0, math.inf)] for row in self.rows.values()} if self._parts else {}
        for own, part in self._parts.items():
            for row, runs in self._runs_of(part):
                spans = [(start, start + count) for start, count, _ in runs]
                if any(a < d and c < b for a, b in spans for c, d in taken.get(row, ())):
                    raise MismatchError(
                        f"{self._labels[0]} changes {self.catalog.names[row]!r} twice, under the names of "
                        f"two layouts, one being {self.catalog.names[own]!r}"
                    )
                taken.setdefault(row, []).extend(spans)

    def _laid_over(self, tensor: Stored, runs: list[list[int]], rest: Stored) -> Stored:
        pieces, at = [], 0
        for start, count, place in runs:
            pieces += [(1, at, start - at), (0, place, count)]
            at = start + count
        table = np.array([*pieces, (1, at, math.prod(rest.shape) - at)])
        dtype = F64 if F64 in (tensor.dtype, rest.dtype) else F32
        parts = [self._cast(own, dtype) for own in (tensor, rest)]
        return gather(parts, Runs(*table[table[:, 2] > 0].T), rest.shape)

    def _cast(self, tensor: Stored, dtype: Dtype) -> Stored:
        return (
            tensor
            if tensor.dtype is dtype
            else sum_of([tensor], 1, dtype, "a part", [self._labels[0]])
        )


def _zeros(like: Stored) -> Stored:
    """A product of rank zero."""
    sides = (like.shape[0], 0), (0, math.prod(like.shape[1:]))
    factors = tuple(constant(np.empty(shape)) for shape in sides)
    return LowRank(factors, like.shape, F64 if like.dtype is F64 else F32, False).tensor


def _transposed(matrix: Stored) -> Stored:
    shape = matrix.shape[::-1]
    if isinstance(product := matrix.store, LowRank):
        return replace(product, shape=shape, transposed=not product.transposed).tensor
    return Called((matrix,), shape, F64 if matrix.dtype is F64 else F32, _transpose).tensor


def _transpose(read: Any, strict: bool) -> torch.Tensor:
    return read()[0].T.contiguous()
