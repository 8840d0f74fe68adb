"""Direct uses of the engine: loading tensors, reading part of one, and comparing bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Dtype, Floats
from ckpt_fast.engine import derivations, memory, tables
from ckpt_fast.engine.backends import device_errors, resolve_device
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.lowering import lowered, readable
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.statistics import Statistics, Surveyor
from ckpt_fast.engine.tables import ABSENT, Work
from ckpt_fast.engine.tasks import Pieces, Task
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Store, Stored, catalog_of

if TYPE_CHECKING:
    import torch

# Whatever is read here goes on to a pass that checks it, or is not arithmetic.
_UNCHECKED = Settings(check_finite=False, streaming=True)


def load_tensors(
    catalog: Catalog,
    dtype: Dtype | None = None,
    settings: Settings | None = None,
    label: str = "the checkpoint",
) -> dict[str, torch.Tensor]:
    """Copies of a catalog's tensors; by default, on the CPU."""
    settings = settings or Settings(route="cpu")
    device, codes = resolve_device(settings.device), catalog.cast(dtype)
    with device_errors(device):
        state, tensors, rows = memory.new_state(catalog, codes, device)
    if device.type != "meta":
        outputs = tables.operands(np.arange(len(rows)), 0, codes[rows])
        task = Task(copy_plan(catalog, label), Pieces.whole(catalog, rows, outputs))
        execute([task], tensors, replace(settings, device=device))
    return state


def copies_of(tensors: Sequence[Stored], settings: Settings | None = None) -> list[torch.Tensor]:
    catalog = catalog_of([(str(number), *tensor) for number, tensor in enumerate(tensors)])
    return list(load_tensors(catalog, settings=settings).values())


def bytes_of(store: Store) -> Stored:
    return Stored((store.nbytes,), dtypes.U8, store)  # type: ignore[union-attr]


def read_into(tensor: Stored, out: NDArray[Any], start: int, dtype: Dtype | None) -> None:
    derivations.read_into(lowered(tensor, _UNCHECKED), out, start, dtype, _UNCHECKED)


def to_numpy(tensor: Stored, dtype: Dtype) -> NDArray[Any]:
    return derivations.to_numpy(lowered(tensor, _UNCHECKED), dtype, _UNCHECKED)


def round_to(values: Floats, dtype: Dtype) -> Floats:
    """What some fp64 values become in a dtype."""
    narrow, result = np.empty(values.size * dtype.bits // 8, np.uint8), np.empty_like(values)
    for source, kind, out, wanted in (
        (values, dtypes.F64, narrow, dtype),
        (narrow, dtype, result, dtypes.F64),
    ):
        read_into(Stored(values.shape, kind, source), out, 0, wanted)  # type: ignore[arg-type]
    return result


def side_by_side(catalogs: Sequence[Catalog]) -> tuple[list[tables.AnyStore], tables.Records]:
    """The stores of catalogs of one length, and [T, K] operands in them."""
    stores: list[tables.AnyStore] = []
    columns = []
    for catalog in catalogs:
        columns.append(tables.operands_of(catalog, len(stores)))
        stores += readable(catalog, _UNCHECKED)
    return stores, np.stack(columns, axis=1)


def statistics_of(catalogs: Sequence[Catalog]) -> Statistics:
    stores, inputs = side_by_side(catalogs)
    return Surveyor(Host(stores, _UNCHECKED)).statistics(inputs, catalogs[0].counts)


def first_difference(a: Catalog, b: Catalog) -> int | None:
    """The first row at which two catalogs of one length hold different tensors."""
    for row, (left, right) in enumerate(zip(a.shapes, b.shapes, strict=True)):
        if left != right or a.dtypes[row] != b.dtypes[row]:
            return row
    stores, inputs = side_by_side([a, b])
    inputs["dtype"] = _cpu.BYTES
    nowhere = tables.operands(np.full(len(a), ABSENT), 0, _cpu.BYTES)
    jobs = tables.uniform_jobs(nowhere, a.sizes, 2, _cpu.EQUAL)
    fault = Host(stores, _UNCHECKED).mix(Work(stores, jobs, inputs.reshape(-1), np.ones(2)))
    return None if fault is None else fault.job


class ByteReader:
    """Gives any thread byte ranges of some files and tensors, with no copy where they can be mapped."""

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
        read_into(Stored((size,), dtypes.U8, self._stores[store], offset), out, 0, None)
        return out.data
