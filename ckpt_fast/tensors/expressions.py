"""Lazy tensors, besides the sums of engine/plan.py. They are plain data, which the engine lowers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_fast.dtypes import F64, Dtype, Flags, Floats, Ints, Shape
from ckpt_fast.tensors.catalog import (
    Catalog,
    Expression,
    Store,
    Stored,
    catalog_of,
    everything_under,
)

if TYPE_CHECKING:
    import torch


class Runs(NamedTuple):
    """Runs of elements that follow one another, each from one of several tensors."""

    parts: Ints
    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, parts: Ints | int, starts: Ints, count: int) -> Runs:
        """From runs of one length, of which those that adjoin are joined."""
        parts = np.broadcast_to(parts, starts.shape)
        breaks = (np.diff(starts) != count) | (np.diff(parts) != 0)
        firsts = np.flatnonzero(np.append(True, breaks))
        return cls(parts[firsts], starts[firsts], np.diff(firsts, append=len(starts)) * count)

    @property
    def places(self) -> Ints:
        """Where each run starts in the whole."""
        return self.counts.cumsum() - self.counts


@dataclass(frozen=True, eq=False)
class Gathered(Expression):
    """A view, a concatenation or a choice of rows: runs of some tensors of one dtype."""

    parts: Catalog
    runs: Runs

    @cached_property
    def stores(self) -> list[Store]:  # type: ignore[override]
        return self.parts.stores

    @property
    def nbytes(self) -> int:
        return int(self.runs.counts.sum()) * self.parts.dtype(0).bits // 8


def gather(parts: Sequence[Stored], runs: Runs, shape: Shape) -> Stored:
    """One run needs no expression."""
    if len(runs.counts) == 1:
        _, dtype, store, offset = parts[runs.parts[0]]
        return Stored(shape, dtype, store, offset + int(runs.starts[0]) * dtype.bits // 8)
    catalog = catalog_of([(str(number), *part) for number, part in enumerate(parts)])
    return Stored(shape, parts[0].dtype, Gathered(catalog, runs))


# `count` runs of `size` bytes, which adjoin in their store, and lie `step` apart in the whole.
BLOCK = np.dtype(
    [(name, np.int64) for name in ("store", "source", "place", "size", "count", "step")]
)


@dataclass(frozen=True, eq=False)
class Assembled(Expression):
    """All the tensors of a sharded checkpoint that are in several pieces, one after another."""

    is_stored = True
    stores: list[Store]
    blocks: NDArray[Any]
    places: Ints  # where each tensor starts, and then the end
    firsts: Ints  # the first block of each, and then their number

    @property
    def nbytes(self) -> int:
        return int(self.places[-1])


@dataclass(frozen=True, eq=False)
class Rounded(Expression):
    """A result as a sink would write it in other dtypes, which rounds each sum just once."""

    result: Catalog
    tensors: Catalog  # the result, packed

    @cached_property
    def stores(self) -> list[Store]:  # type: ignore[override]
        return self.result.stores

    @property
    def nbytes(self) -> int:
        return self.tensors.end


def rounded(result: Catalog, codes: Ints) -> Catalog:
    """A result's tensors in these dtypes, packed into one store."""
    packed = result.packed(codes)
    return replace(packed, stores=[Rounded(result, packed)])


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    """Bytes that are at hand."""

    is_stored = True
    data: bytes
    stores: ClassVar[list[Store]] = []  # type: ignore[misc]

    @property
    def nbytes(self) -> int:
        return len(self.data)


def constant(values: Floats) -> Stored:
    return Stored(values.shape, F64, Constant(np.asarray(values, np.float64).tobytes()))


@dataclass(frozen=True, eq=False)
class Derivation(Expression):
    """One tensor that is worked out from others, by more than a sum."""

    inputs: tuple[Stored, ...]
    shape: Shape
    dtype: Dtype  # fp32 or fp64, unless it is only rearranged

    @cached_property
    def stores(self) -> list[Store]:  # type: ignore[override]
        return [tensor.store for tensor in self.inputs]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def tensor(self) -> Stored:
        return Stored(self.shape, self.dtype, self)


@dataclass(frozen=True, eq=False)
class Strided(Derivation):
    """A tensor that torch saved with its elements out of order. Its input is the bytes that they span."""

    is_stored = True
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool


@dataclass(frozen=True, eq=False)
class Scaled(Derivation):
    """fp8 values times their scales."""

    block: tuple[int, int]  # the rows and columns that share a scale


@dataclass(frozen=True, eq=False)
class LowRank(Derivation):
    """B @ A, or its transpose."""

    transposed: bool
    columns: tuple[int, int] = (0, 1)  # the first of B's that count, and the step to the next

    @property
    def sides(self) -> tuple[int, int, int]:
        """Its rows, rank and columns."""
        b, a = (own.shape for own in self.inputs)
        return (b[0], a[0], math.prod(a[1:]))[:: -1 if self.transposed else 1]  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class MeanRow(Derivation):
    """The mean of a matrix's rows."""


@dataclass(frozen=True, eq=False)
class Called(Derivation):
    """Torch code, on whole tensors."""

    # Takes a function that reads the inputs, and whether a result must be finite. It returns a
    # new CPU tensor of this dtype.
    function: Callable[[Callable[[], list[torch.Tensor]], bool], torch.Tensor]


def needs_torch(stores: Sequence[Store]) -> Flags:
    """For each store, and then for an absent one, whether it is worked out by any torch code."""
    return np.array([*(Called in map(type, everything_under([own])) for own in stores), False])
