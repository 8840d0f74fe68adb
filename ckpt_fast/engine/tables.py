"""Job tables: the one form in which work reaches a back end. See csrc/core/table.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.errors import CheckpointError
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog

if TYPE_CHECKING:
    import torch

Records: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Faults: TypeAlias = NDArray[np.uint64]
Progress: TypeAlias = Callable[[float], None]  # takes the share done

ABSENT = -1  # the store of an operand that is never read or written

# Bytes per element, by the engine's dtype: the six floats, then raw bytes.
ITEM_SIZE = np.array([*(dtype.bits // 8 for dtype in dtypes.FLOATS), 1])
_NO_MASKS = np.zeros(0, _cpu.MASK)


class OutputFile(NamedTuple):
    path: str
    size: int


@dataclass(frozen=True, eq=False)
class Derived:
    """A store whose bytes are the outputs of other work. Native code works them out as it reads."""

    work: Work  # its outputs have offsets, and no store
    nbytes: int


@dataclass(frozen=True, eq=False)
class Filled:
    """A store that Python works out, a range of whole elements at a time."""

    fill: Callable[[Bytes, int], None]  # takes where to write, and the range's offset
    nbytes: int


@dataclass(frozen=True, eq=False)
class Drained:
    """An output that Python takes, a range at a time."""

    drain: Callable[[Bytes, int], None]  # takes the bytes, which it may not keep, and their offset
    nbytes: int


@dataclass(frozen=True, eq=False)
class Product:
    """A store that the kernels multiply out as they read it. See csrc/core/mix.h."""

    factors: Bytes  # perhaps of other products too
    offset: int  # of its own
    nbytes: int
    columns: int
    rank: int
    dtype: int

    def extent(self, factors_at: int) -> tuple[int, ...]:
        return factors_at + self.offset, self.nbytes, self.columns, self.rank, self.dtype


AnyStore: TypeAlias = (
    "SourceFile | OutputFile | Derived | Filled | Drained | Product | torch.Tensor | NDArray[Any]"
)


@dataclass(frozen=True)
class Work:
    stores: Sequence[AnyStore]
    jobs: Records
    inputs: Records
    weights: Floats
    # Empty, or one for each of `inputs`.
    masks: Records = field(default_factory=lambda: _NO_MASKS)
    explain: Callable[[Fault], CheckpointError] = lambda fault: CheckpointError(str(fault))
    held: Sequence[object] = ()  # what the masks have the addresses of

    def table(self) -> _cpu.Table:
        return _cpu.Table(self.jobs, self.inputs, self.weights, self.masks)


class Fault(NamedTuple):
    job: int
    element: int
    input: int
    kind: int


def any_fault(faults: Faults) -> bool:
    return faults.tobytes() != b"\xff" * faults.nbytes  # sooner than numpy says so


def first_fault(work: Work, faults: Faults, strict: bool) -> Fault | None:
    """The first job's fault; without `strict`, only inputs that differ are one."""
    if not any_fault(faults):
        return None
    bad = faults != _cpu.NO_FAULT
    found = np.flatnonzero(bad if strict else bad & (work.jobs["op"] == _cpu.EQUAL))
    return decode_fault(int(found[0]), int(faults[found[0]])) if len(found) else None


def decode_fault(job: int, packed: int) -> Fault:
    element, rest = divmod(packed, 1 << _cpu.FAULT_ELEMENT_SHIFT)
    return Fault(job, element, *divmod(rest, 1 << _cpu.FAULT_INPUT_SHIFT))


def ranks(counts: NDArray[Any]) -> Ints:
    """0, 1, ..., count - 1 for each count in turn."""
    starts = np.cumsum(counts, dtype=np.int64) - counts
    return np.arange(int(counts.sum())) - np.repeat(starts, counts)


def operands(stores: ArrayLike, offsets: ArrayLike, codes: ArrayLike) -> Records:
    """Operands from catalog dtype codes, of which the engine knows only the floats."""
    table = np.empty(np.broadcast(stores, offsets, codes).shape, _cpu.OPERAND)
    table["store"], table["offset"] = stores, offsets
    table["dtype"] = np.minimum(codes, _cpu.BYTES)
    return table


def extent(address: int, size: int) -> tuple[int, ...]:
    """Of plain memory."""
    return address, size, 0, 0, 0


def operands_of(catalog: Catalog, first_store: int = 0) -> Records:
    return operands(catalog.store_ids + first_store, catalog.offsets, catalog.dtypes)


def lengths(catalog: Catalog) -> Ints:
    """Each tensor's length as the engine counts it: elements if it is float, else bytes."""
    return np.where(dtypes.IS_FLOAT[catalog.dtypes], catalog.counts, catalog.sizes)


def uniform_jobs(out: Records, counts: ArrayLike, width: int, op: ArrayLike) -> Records:
    """One job per output, each with the next `width` inputs and the same weights."""
    jobs = np.zeros(len(out), _cpu.JOB)
    jobs["out"], jobs["count"], jobs["inputs"], jobs["op"] = out, counts, width, op
    jobs["group"] = np.arange(len(out))
    jobs["first_input"] = jobs["group"] * width
    return jobs


def copies(
    stores: Sequence[AnyStore], sources: Records, targets: Records, counts: ArrayLike
) -> Work:
    """Copies each source to its target, casting floats."""
    op = np.where(targets["dtype"] == _cpu.BYTES, _cpu.EQUAL, _cpu.SUM)
    return Work(stores, uniform_jobs(targets, counts, 1, op), sources, np.ones(1))


def joined(blocks: Sequence[Records]) -> Records:
    """Flatten and concatenate, as bytes: numpy is slow to do it field by field."""
    flat = [np.ascontiguousarray(block).reshape(-1) for block in blocks]
    if len(flat) == 1:
        return flat[0]
    return np.concatenate([block.view(np.uint8) for block in flat]).view(flat[0].dtype)


def portion(progress: Progress | None, before: float, after: float) -> Progress | None:
    """Progress for a step that takes the whole from one share to another."""
    if progress is None:
        return None
    return lambda share: progress(before + share * (after - before))
