"""Lowers low-rank products: their factors are laid out as the kernels read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import _cpu
from ckpt_fast.dtypes import F32, F64, Dtype
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE, AnyStore, Bytes, Product, Records
from ckpt_fast.engine.tasks import Task
from ckpt_fast.tensors.catalog import Catalog, Store, Stored, catalog_of
from ckpt_fast.tensors.expressions import Gathered, LowRank

_BATCH_BYTES = 8 << 20


def is_products(store: Store) -> bool:
    """Whether it is a product, or runs of some."""
    parts = store.stores if isinstance(store, Gathered) else [store]
    return all(type(part) is LowRank for part in parts)


def factor_bytes(product: LowRank) -> int:
    rows, rank, columns = product.sides
    elements = _padded(rank, _cpu.RANK_MULTIPLE) * (
        _padded(rows, 4) + _padded(columns, _cpu.COLUMN_MULTIPLE)
    )
    return elements * product.dtype.bits // 8


def packed(
    products: Sequence[LowRank], readable: Callable[[Catalog], list[AnyStore]], settings: Settings
) -> list[Product]:
    sizes = np.array([*map(factor_bytes, products)])
    starts, block = sizes.cumsum() - sizes, _memory(int(sizes.sum()))
    wide = np.array([own.dtype is F64 for own in products])
    batches, result = 2 * (starts // _BATCH_BYTES) + wide, {}
    for batch in np.unique(batches).tolist():
        numbers = np.flatnonzero(batches == batch).tolist()
        factors = [factor for number in numbers for factor in products[number].inputs]
        values = iter(_read(factors, F64 if batch % 2 else F32, readable, settings))
        for number in numbers:
            own = products[number]
            result[number] = _pack(own, next(values), next(values), block, int(starts[number]))
    return [result[number] for number in range(len(products))]


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _memory(size: int) -> Bytes:
    return np.frombuffer(_cpu.Block(max(size, 1)), np.uint8)


def _read(
    factors: list[Stored],
    dtype: Dtype,
    readable: Callable[[Catalog], list[AnyStore]],
    settings: Settings,
) -> list[NDArray[Any]]:
    """As matrices. One that several products share is read once."""
    keys = [(id(own.store), own.offset, own.shape) for own in factors]
    distinct = dict(zip(keys, factors))
    catalog = catalog_of([("", *own) for own in distinct.values()])
    starts, size = catalog.counts.cumsum() - catalog.counts, dtype.bits // 8
    stores = [out := _memory(int(catalog.counts.sum()) * size), *readable(catalog)]
    sources, targets = tables.operands_of(catalog, 1), tables.operands(0, starts * size, dtype.code)
    unchecked = replace(settings, check_finite=False)
    Host(stores, unchecked).mix(tables.copies(stores, sources, targets, catalog.counts))
    matrices = {
        key: np.ndarray((shape[0], math.prod(shape[1:])), str(dtype), out, start * size)
        for key, shape, start in zip(distinct, catalog.shapes, starts.tolist())
    }
    return [*map(matrices.__getitem__, keys)]


def _pack(product: LowRank, b: NDArray[Any], a: NDArray[Any], block: Bytes, start: int) -> Product:
    b = b[:, product.columns[0] :: product.columns[1]]
    left, right = (a.T, b.T) if product.transposed else (b, a)
    _, rank, columns = product.sides
    depth, width = _padded(rank, _cpu.RANK_MULTIPLE), _padded(columns, _cpu.COLUMN_MULTIPLE)
    if (depth, width) != (rank, columns):
        left = np.pad(left, ((0, 0), (0, depth - rank)))
        right = np.pad(right, ((0, depth - rank), (0, width - columns)))
    panels = right.reshape(depth, width // _cpu.PANEL, _cpu.PANEL).transpose(1, 0, 2)
    np.ndarray(panels.shape, a.dtype, block, start)[...] = panels
    np.ndarray(left.shape, a.dtype, block, start + panels.nbytes)[...] = left
    return Product(block, start, product.nbytes, columns, depth, product.dtype.code)


def unjoined(task: Task) -> tuple[Task, Records]:
    """The task and its pieces' inputs, cut so that none is a concatenation of products.

    The kernels then multiply each part out themselves, where a GPU could only be sent the whole.
    """
    plan, pieces = task
    inputs = plan.inputs[pieces.rows]
    if plan.solver or Gathered not in map(type, plan.stores):
        return task, inputs
    joined = [type(store) is Gathered and is_products(store) for store in plan.stores]
    flags = np.array([*joined, False])[inputs["store"]] & (inputs["dtype"] != _cpu.BYTES)
    stores, whole = list(plan.stores), ~flags.any(axis=1)
    all_pieces, all_inputs = [pieces.part(whole)], [inputs[whole]]
    for index in np.flatnonzero(~whole).tolist():
        begin, end = pieces.starts[index], pieces.starts[index] + pieces.counts[index]
        places = {}  # for each such input, where its runs start in the tensor
        for column in np.flatnonzero(flags[index]).tolist():
            offset, store, code = inputs[index, column].tolist()
            places[column] = stores[store].runs.places - offset // ITEM_SIZE[code]
        cuts = np.unique(np.concatenate([[begin, end], *places.values()]).clip(begin, end))
        copies = np.full(len(cuts) - 1, index)
        all_pieces.append(pieces.part(copies)._replace(starts=cuts[:-1], counts=np.diff(cuts)))
        all_inputs.append(own := inputs[copies])
        for column, starts in places.items():
            gathered: Any = stores[inputs["store"][index, column]]
            runs = starts.searchsorted(cuts[:-1], "right") - 1
            own[:, column] = tables.operands_of(gathered.parts, len(stores))[
                gathered.runs.parts[runs]
            ]
            shifts = (gathered.runs.starts - starts)[runs]
            own["offset"][:, column] += shifts * ITEM_SIZE[own["dtype"][:, column]]
            empty = np.array([not part.sides[1] for part in gathered.stores])
            own["store"][empty[own["store"][:, column] - len(stores)], column] = ABSENT
            stores += gathered.stores
    cut = Task(replace(plan, stores=stores), type(pieces).joined(all_pieces))
    return cut, tables.joined(all_inputs).reshape(-1, plan.width)
