"""Turns tasks, and the expressions that they read, into job tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.engine import derivations, products, tables
from ckpt_fast.engine.backends import Backend, open_backend
from ckpt_fast.engine.plan import Plan, copy_plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.statistics import Surveyor
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE, AnyStore, Derived, Fault, Records, Work
from ckpt_fast.engine.tasks import Pieces, Task, explain, tasks_of
from ckpt_fast.errors import CheckpointError
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Expression, Store, Stored, catalog_of
from ckpt_fast.tensors.expressions import (
    Assembled,
    Constant,
    Derivation,
    Gathered,
    LowRank,
    Rounded,
)

_NEW = -2  # a store that has no number yet


def lower(
    tasks: Sequence[Task], outputs: Sequence[AnyStore], settings: Settings
) -> tuple[Work, Backend]:
    """The work, whose stores start with `outputs`, and what runs it. Solvers are asked now.

    Without solvers or absent inputs, the first task's weights start the table's.
    """
    tasks, inputs = zip(*map(products.unjoined, tasks))
    stores = _number_stores(tasks, inputs, outputs)
    if any(isinstance(store, Expression) for store in stores[len(outputs) :]):
        sizes = [
            tables.lengths(task.plan.tensors)[task.pieces.rows, None] * ITEM_SIZE[own["dtype"]]
            for task, own in zip(tasks, inputs)
        ]
        stores = _lower_stores(stores, tables.joined(inputs), tables.joined(sizes), settings)
    backend = open_backend(stores, settings)
    surveyor = Surveyor(backend)
    blocks = [block for task, own in zip(tasks, inputs) for block in _blocks(task, own, surveyor)]
    return _table(blocks, stores), backend


def readable(catalog: Catalog, settings: Settings) -> list[AnyStore]:
    """A catalog's stores as a back end takes them."""
    return _lower_stores(catalog.stores, tables.operands_of(catalog), catalog.sizes, settings)


def lowered(tensor: Stored, settings: Settings) -> Stored:
    if not isinstance(tensor.store, Expression):
        return tensor
    store: Any = readable(catalog_of([("", *tensor)]), settings)[0]
    return tensor._replace(store=store)


def _number_stores(
    tasks: Sequence[Task], inputs: Sequence[Records], outputs: Sequence[AnyStore]
) -> list[Any]:
    """The outputs, and each store that `inputs` use, once. `inputs` are renumbered to match."""
    stores: list[Any] = list(outputs)
    seen: dict[object, int] = {}
    tried: dict[int, Ints] = {}  # the plans of a sweep share one list of stores
    for (plan, _), operands in zip(tasks, inputs):
        if id(plan.stores) not in tried:
            tried[id(plan.stores)] = np.append(np.full(len(plan.stores), _NEW), ABSENT)
        numbers, used = tried[id(plan.stores)], operands["store"]
        wanted = np.zeros(len(numbers), dtype=bool)
        wanted[used] = True
        fresh, own = np.flatnonzero(wanted & (numbers == _NEW)), []
        for store in map(plan.stores.__getitem__, fresh.tolist()):
            own.append(
                seen.setdefault(store if isinstance(store, SourceFile) else id(store), len(stores))
            )
            if own[-1] == len(stores):
                stores.append(store)
        numbers[fresh] = own
        operands["store"] = numbers[used]
    return stores


def _lower_stores(
    stores: Sequence[Store], operands: Records, sizes: Ints, settings: Settings
) -> list[Any]:
    """With each expression ready to give the bytes that the operands cover."""
    settings = replace(settings, device="cpu", route="auto")
    order = operands["store"].argsort()
    bounds = operands["store"][order].searchsorted(np.arange(len(stores) + 1)).tolist()
    result: list[Any] = list(stores)
    multiplied = []
    for number, store in enumerate(stores):
        if type(store) is LowRank and store.nbytes and bounds[number] < bounds[number + 1]:
            multiplied.append(number)
        elif isinstance(store, Expression):
            own = order[bounds[number] : bounds[number + 1]]
            result[number] = _lower_store(store, operands["offset"][own], sizes[own], settings)
    if multiplied:
        wanted, read = [result[n] for n in multiplied], partial(readable, settings=settings)
        for number, product in zip(multiplied, products.packed(wanted, read, settings)):
            result[number] = product
    return result


def _lower_store(store: Expression, offsets: Ints, sizes: Ints, settings: Settings) -> AnyStore:
    if not sizes.any():
        return np.empty(0, np.uint8)
    if isinstance(store, Constant):
        return np.frombuffer(store.data, np.uint8)
    if isinstance(store, Assembled):
        return _assembled(store, _met(store.places[:-1], offsets, sizes), settings)
    if isinstance(store, Derivation):
        inputs = tuple(lowered(tensor, settings) for tensor in store.inputs)
        return derivations.store_for(replace(store, inputs=inputs), settings)
    if isinstance(store, Gathered):
        dtype, parts = store.parts.dtype(0), copy_plan(store.parts, "a part").catalog()
        shape = (store.nbytes * 8 // dtype.bits,)
        result = tensors = catalog_of([("", shape, dtype, Gathered(parts, store.runs), 0)])
    else:
        assert isinstance(store, Plan | Rounded)
        tensors = store.tensors
        result = store.result if isinstance(store, Rounded) else replace(tensors, stores=[store])
    rows = _met(tensors.offsets, offsets, sizes)
    nowhere = tables.operands(ABSENT, tensors.offsets[rows], tensors.dtypes[rows])
    tasks = tasks_of(result, Pieces.whole(tensors, rows, nowhere))
    return Derived(lower(tasks, [], settings)[0], store.nbytes)


def _met(starts: Ints, offsets: Ints, sizes: Ints) -> Ints:
    """Of tensors that start at these places, those that any of the ranges meets."""
    firsts, ends = (starts.searchsorted(at, "right") for at in (offsets, offsets + sizes - 1))
    steps = np.bincount(firsts - 1, minlength=len(starts) + 1)
    return np.flatnonzero((steps - np.bincount(ends, minlength=len(steps))).cumsum())


def _assembled(whole: Assembled, rows: Ints, settings: Settings) -> Derived:
    counts = np.diff(whole.firsts)[rows]
    blocks = whole.blocks[whole.firsts[rows].repeat(counts) + tables.ranks(counts)]
    used, numbers = np.unique(blocks["store"], return_inverse=True)
    steps, spread = tables.ranks(blocks["count"]), partial(np.repeat, repeats=blocks["count"])
    sizes = spread(blocks["size"])
    sources = tables.operands(spread(numbers), spread(blocks["source"]) + steps * sizes, _cpu.BYTES)
    places = spread(blocks["place"]) + steps * spread(blocks["step"])
    stores: list[Any] = [whole.stores[number] for number in used.tolist()]
    if any(isinstance(own, Expression) for own in stores):
        stores = _lower_stores(stores, sources, sizes, settings)
    return Derived(
        tables.copies(stores, sources, tables.operands(ABSENT, places, _cpu.BYTES), sizes),
        whole.nbytes,
    )


class _Block(NamedTuple):
    """Jobs of one plan that are weighted in one way."""

    task: Task
    inputs: Records
    weights: Floats
    op: int | Ints = _cpu.SUM
    masks: Records | None = None
    held: object = None  # what the masks have the addresses of


def _blocks(task: Task, inputs: Records, surveyor: Surveyor) -> list[_Block]:
    plan, rows = task.plan, task.pieces.rows
    if plan.solver is None:
        return [_Block(task, inputs, plan.weights_of(rows))]
    floats = dtypes.IS_FLOAT[plan.tensors.dtypes[rows]] & (task.pieces.counts > 0)
    picked = floats & (plan.roles[rows] == _cpu.PICKED)
    blocks = [
        _Block(task.part(~floats), inputs[~floats], plan.weights_of(rows[~floats])),
        _Block(task.part(picked), inputs[picked], plan.prominence(rows[picked])),
    ]
    if (solved := floats & ~picked).any():
        # A tensor is measured whole and once, in however many pieces it is written.
        own, first, back = np.unique(rows[solved], return_index=True, return_inverse=True)
        lengths, shapes = plan.tensors.counts[own], [plan.tensors.shapes[r] for r in own.tolist()]
        statistics = surveyor.statistics(inputs[solved][first], lengths, shapes)
        weights, op, masks = plan.solver(statistics, plan.parameters_of(own))
        op = np.broadcast_to(op, len(own))[back]
        records = None if masks is None else masks.records(lengths, plan.width)[back]
        blocks.append(_Block(task.part(solved), inputs[solved], weights[back], op, records, masks))
    return blocks


def _table(blocks: Sequence[_Block], stores: Sequence[AnyStore]) -> Work:
    all_jobs, all_weights, first_input, first_weight = [], [], 0, 0
    for (plan, pieces), inputs, weights, op, *_ in blocks:
        if (absent := inputs["store"] == ABSENT).any():
            weights = np.where(absent, 0.0, weights)
        jobs, steps = np.empty(len(inputs), _cpu.JOB), np.arange(0, inputs.size, plan.width)
        jobs["out"], jobs["start"], jobs["count"] = pieces.outputs, pieces.starts, pieces.counts
        jobs["op"], jobs["role"], jobs["group"] = op, plan.roles[pieces.rows], pieces.turns
        if (exact := pieces.outputs["dtype"] == _cpu.BYTES).any():
            rows = pieces.rows[exact]
            counter = dtypes.IS_INTEGER[plan.tensors.dtypes[rows]] & (
                plan.tensors.counts[rows] == 1
            )
            jobs["op"][exact] = np.where(counter, _cpu.PICK, _cpu.EQUAL)
            jobs["role"][exact] = _cpu.WEIGHT
        jobs["inputs"], jobs["first_input"] = plan.width, first_input + steps
        jobs["first_weight"] = first_weight + (steps if len(weights) > 1 else 0)
        all_jobs.append(jobs)
        all_weights.append(weights.ravel())
        first_input, first_weight = first_input + inputs.size, first_weight + weights.size
    masks = np.zeros(0, _cpu.MASK)
    if any(block.masks is not None for block in blocks):
        masks = tables.joined(
            [
                np.zeros(own.inputs.size, _cpu.MASK) if own.masks is None else own.masks
                for own in blocks
            ]
        )
    jobs = tables.joined(all_jobs)
    order = np.lexsort((jobs["start"], jobs["group"]))
    order = order[jobs["count"][order] > 0]

    def error(fault: Fault) -> CheckpointError:
        place = int(order[fault.job])
        for (plan, pieces), *_ in blocks:
            if place < len(pieces.rows):
                return explain(plan, pieces.rows[place], fault, pieces.outputs["dtype"][place])
            place -= len(pieces.rows)
        raise IndexError(fault.job)

    inputs = tables.joined([block.inputs for block in blocks])
    weights = np.concatenate(all_weights, dtype=np.float64)
    return Work(
        stores, jobs.take(order), inputs, weights, masks, error, [own.held for own in blocks]
    )
