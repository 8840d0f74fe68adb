"""Small direct uses of the engine: reading part of one tensor, and comparing bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.engine import memory, tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT, Bytes, Work
from ckpt_fast.errors import NonFiniteError
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Computed, Store

# Whatever is read here goes on to a pass that checks it, or is not arithmetic.
_UNCHECKED = Settings(check_finite=False, streaming=True)


@dataclass(frozen=True)
class Stored:
    """One tensor of a catalog, without the rest."""

    store: Store
    offset: int
    dtype: Dtype
    shape: Shape

    @classmethod
    def of(cls, catalog: Catalog, name: str) -> Stored:
        row = catalog.rows[name]
        store = catalog.stores[catalog.store_ids[row]]
        return cls(store, int(catalog.offsets[row]), catalog.dtype(row), catalog.shapes[row])

    @property
    def stored_bytes(self) -> int:
        if isinstance(self.store, Computed):
            return self.store.stored_bytes
        return math.prod(self.shape) * self.dtype.bits // 8

    def read_into(self, out: NDArray[Any], start: int, dtype: Dtype | None) -> None:
        """Fill `out` from element `start` on, cast to `dtype`; with None, from byte `start` on."""
        source, target = (self.dtype.code, dtype.code) if dtype else (_cpu.BYTES, _cpu.BYTES)
        offset = self.offset + start * tables.ITEM_SIZE[source]
        work = tables.copies(
            [self.store, out],
            tables.operands([0], offset, source),
            tables.operands([1], 0, target),
            out.nbytes // tables.ITEM_SIZE[target],
        )
        Host(work.stores, _UNCHECKED).mix(work)

    def to_numpy(self, dtype: Dtype = dtypes.F32) -> NDArray[Any]:
        """All of a float tensor, as fp32 or fp64."""
        out = np.empty(math.prod(self.shape), str(dtype))
        self.read_into(out, 0, dtype)
        return out.reshape(self.shape)


@dataclass(frozen=True)
class Mixed(Computed):
    """A weighted sum of float tensors, rounded to a dtype, as an input to further work."""

    inputs: tuple[Stored, ...]
    weights: tuple[float, ...]
    dtype: Dtype
    name: str
    label: str  # of its model

    @property
    def nbytes(self) -> int:
        return math.prod(self.inputs[0].shape) * self.dtype.bits // 8

    @property
    def sources(self) -> list[Store]:
        return [tensor.store for tensor in self.inputs]

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.inputs)

    def fill(self, out: Bytes, offset: int, strict: bool) -> None:
        width, size = len(self.inputs), self.dtype.bits // 8
        places = [(tensor.offset, tensor.dtype.code) for tensor in self.inputs]
        inputs = tables.operands(np.arange(width), *np.transpose(places))
        target = tables.operands([width], -offset, self.dtype.code)
        jobs = tables.uniform_jobs(target, len(out) // size, width, _cpu.SUM)
        jobs["start"] = offset // size
        work = Work([*self.sources, out], jobs, inputs, np.array(self.weights))
        if fault := Host(work.stores, replace(_UNCHECKED, check_finite=strict)).mix(work):
            place = [int(i) for i in np.unravel_index(fault.element, self.inputs[0].shape or (1,))]
            problem = (
                f"out of range for {self.dtype}" if fault.kind == _cpu.OVERFLOW else "not finite"
            )
            raise NonFiniteError(
                f"{self.name!r} of {self.label} is {problem} at {place}. Use a wider dtype, or pass "
                "check_finite=False (--no-check-finite) to allow it.",
                self.name,
            )


class ByteReader:
    """Gives any thread byte ranges of some stores, without a copy where they can be mapped."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        files = {
            i: s for i, s in enumerate(stores) if isinstance(s, SourceFile) and s.io != "pread"
        }
        mappings = zip(files, memory.map_files(list(files.values())))
        self._views = {
            index: memoryview(mapping) for index, mapping in mappings if mapping is not None
        }

    def read(self, store: int, offset: int, size: int) -> memoryview:
        if store in self._views:
            return self._views[store][offset : offset + size]
        out = np.empty(size, np.uint8)
        Stored(self._stores[store], offset, dtypes.U8, (size,)).read_into(out, 0, None)
        return out.data


def first_difference(a: Catalog, b: Catalog) -> int | None:
    """The first row at which two catalogs of one length hold different tensors."""
    for row, (left, right) in enumerate(zip(a.shapes, b.shapes, strict=True)):
        if left != right or a.dtypes[row] != b.dtypes[row]:
            return row
    inputs = np.stack([tables.operands_of(a), tables.operands_of(b, len(a.stores))], axis=1)
    inputs["dtype"] = _cpu.BYTES
    nowhere = tables.operands(np.full(len(a), ABSENT), 0, _cpu.BYTES)
    jobs = tables.uniform_jobs(nowhere, a.sizes, 2, _cpu.EQUAL)
    work = Work([*a.stores, *b.stores], jobs, inputs.reshape(-1), np.ones(2))
    fault = Host(work.stores, _UNCHECKED).mix(work)
    return None if fault is None else fault.job


def snapshot(store: Store, strict: bool) -> Store:
    """A store that holds the same bytes now, and does not follow later writes to this one."""
    import torch

    if isinstance(store, SourceFile):
        return store
    if not isinstance(store, Computed):
        return store.clone(memory_format=torch.contiguous_format)
    copy = torch.empty(store.nbytes, dtype=torch.uint8, device="cpu")
    store.fill(copy.numpy(), 0, strict)
    return copy
