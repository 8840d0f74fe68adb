"""Which bytes of which files and tensors some tasks read, through all the expressions between."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckpt_fast.dtypes import Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE
from ckpt_fast.engine.tasks import Task
from ckpt_fast.storage.fetching import merged
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Expression, Store
from ckpt_fast.tensors.expressions import Assembled, Constant, Derivation, Gathered, Rounded, Scaled

Read = tuple[Store, int, int]  # from one byte up to another


def ranges_read(tasks: Sequence[Task]) -> dict[Any, list[tuple[int, int]]]:
    """In order and apart: by file, or by the id of a tensor."""
    found: dict[Any, list[tuple[int, int]]] = {}
    left = [
        own for plan, p in tasks for own in _of_plan(plan, p.rows, p.starts, p.starts + p.counts)
    ]
    while left:
        store, start, end = left.pop()
        if not isinstance(store, Expression):
            found.setdefault(store if isinstance(store, SourceFile) else id(store), []).append(
                (start, end)
            )
        elif start < end:
            left += _of_expression(store, start, end)
    return {key: merged(own) for key, own in found.items()}


def _of_plan(plan: Plan, rows: Ints, starts: Ints, ends: Ints) -> Iterator[Read]:
    inputs = plan.inputs[rows]
    if plan.solver:
        starts, ends = 0 * starts, tables.lengths(plan.tensors)[rows]
    used = (inputs["store"] != ABSENT) & ((plan.weights_of(rows) != 0) | bool(plan.solver))
    firsts, lasts = (
        inputs["offset"] + own[:, None] * ITEM_SIZE[inputs["dtype"]] for own in (starts, ends)
    )
    stores = map(plan.stores.__getitem__, inputs["store"][used].tolist())
    return zip(stores, firsts[used].tolist(), lasts[used].tolist())


def _met(tensors: Catalog, start: int, end: int) -> tuple[Ints, Ints, Ints]:
    """The packed tensors that some bytes meet, and from where to where, as the engine counts."""
    first, last = tensors.offsets.searchsorted([start, end - 1], "right")
    rows = np.arange(first - 1, last)
    sizes = ITEM_SIZE[np.minimum(tensors.dtypes[rows], len(ITEM_SIZE) - 1)]
    offsets, lengths = tensors.offsets[rows], tensors.sizes[rows] // sizes
    return (
        rows,
        ((start - offsets) // sizes).clip(0, lengths),
        (-((offsets - end) // sizes)).clip(0, lengths),
    )


def _of_expression(store: Expression, start: int, end: int) -> Iterator[Read]:
    if isinstance(store, Plan):
        yield from _of_plan(store, *_met(store.tensors, start, end))
    elif isinstance(store, Rounded):
        yield from _of_tensors(store.result, *_met(store.tensors, start, end))
    elif isinstance(store, Gathered):
        runs, size = store.runs, store.parts.dtype(0).bits // 8
        unit = 1 if store.parts.dtype(0).kind == "float" else size
        firsts = np.maximum(start // size - runs.places, 0)
        lasts = np.minimum(-(-end // size) - runs.places, runs.counts)
        met = firsts < lasts
        spans = (unit * (runs.starts + own)[met] for own in (firsts, lasts))
        yield from _of_tensors(store.parts, runs.parts[met], *spans)
    elif isinstance(store, Assembled):
        yield from _of_blocks(store, start, end)
    elif isinstance(store, Derivation):
        for number, own in enumerate(store.inputs):
            is_codes = isinstance(store, Scaled) and not number
            first, last = (start // 4, -(-end // 4)) if is_codes else (0, own.nbytes)
            yield own.store, own.offset + first, own.offset + last
    else:
        assert isinstance(store, Constant)


def _of_tensors(catalog: Catalog, rows: Ints, starts: Ints, ends: Ints) -> Iterator[Read]:
    sizes = ITEM_SIZE[np.minimum(catalog.dtypes[rows], len(ITEM_SIZE) - 1)]
    firsts, lasts = ((catalog.offsets[rows] + own * sizes).tolist() for own in (starts, ends))
    return zip(map(catalog.stores.__getitem__, catalog.store_ids[rows].tolist()), firsts, lasts)


def _of_blocks(whole: Assembled, start: int, end: int) -> Iterator[Read]:
    first, last = whole.places[:-1].searchsorted([start, end - 1], "right")
    blocks = whole.blocks[whole.firsts[first - 1] : whole.firsts[last]]

    def bytes_before(place: int) -> Ints:
        distance, step = (
            np.maximum(place - blocks["place"], 0),
            np.maximum(blocks["step"], blocks["size"]),
        )
        within = distance // step * blocks["size"] + np.minimum(distance % step, blocks["size"])
        return blocks["source"] + np.minimum(within, blocks["size"] * blocks["count"])

    stores = map(whole.stores.__getitem__, blocks["store"].tolist())
    return zip(stores, bytes_before(start).tolist(), bytes_before(end).tolist())
