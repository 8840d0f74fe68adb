"""Tasks: which parts of which plans a result is made of, and where each goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.tables import ITEM_SIZE, Records
from ckpt_fast.errors import CheckpointError, MismatchError, NonFiniteError
from ckpt_fast.tensors.catalog import Catalog
from ckpt_fast.tensors.expressions import Gathered


class Pieces(NamedTuple):
    """Ranges of some tensors, in elements of a float and in bytes of any other."""

    rows: Ints
    starts: Ints
    counts: Ints
    outputs: Records  # where element 0 of the tensor would go
    turns: Ints  # when each is worked on; those of one turn share their reads

    @classmethod
    def whole(
        cls, tensors: Catalog, rows: Ints, outputs: Records, turns: Ints | None = None
    ) -> Pieces:
        lengths = tables.lengths(tensors)[rows]
        return cls(rows, 0 * rows, lengths, outputs, rows if turns is None else turns[rows])

    def part(self, chosen: Records) -> Pieces:
        return Pieces(*(column[chosen] for column in self))

    @classmethod
    def joined(cls, parts: Sequence[Pieces]) -> Pieces:
        return cls(*map(tables.joined, zip(*parts)))


class Task(NamedTuple):
    plan: Plan
    pieces: Pieces

    def part(self, chosen: Records) -> Task:
        return Task(self.plan, self.pieces.part(chosen))


def tasks_of(result: Catalog, pieces: Pieces) -> list[Task]:
    """One task for each plan of a result, every tensor of which is a plan's or gathered from those."""
    only = result.stores[0] if len(result.stores) == 1 else None
    if isinstance(only, Plan) and result.offsets is only.tensors.offsets:
        return [Task(only, pieces)]
    found: dict[Plan, list[Pieces]] = {}
    numbers = result.store_ids[pieces.rows]
    for number, store in enumerate(result.stores):
        own = pieces.part(numbers == number)
        if isinstance(store, Plan):
            rows = store.tensors.offsets.searchsorted(result.offsets[own.rows])
            found.setdefault(store, []).append(own._replace(rows=rows))
        elif isinstance(store, Gathered):
            for index in range(len(own.rows)):
                for task in tasks_of(store.parts, _runs_within(store, own, index)):
                    found.setdefault(task.plan, []).append(task.pieces)
    return [Task(plan, Pieces.joined(parts)) for plan, parts in found.items()]


def _runs_within(gathered: Gathered, pieces: Pieces, index: int) -> Pieces:
    """One piece of a gathered tensor, as pieces of its parts."""
    runs, dtype, begin = gathered.runs, gathered.parts.dtype(0), pieces.starts[index]
    unit = 1 if dtype.kind == "float" else dtype.bits // 8
    places, shifts = unit * runs.places, unit * (runs.places - runs.starts)
    starts = np.maximum(places, begin)
    counts = np.minimum(places + unit * runs.counts, begin + pieces.counts[index]) - starts
    offset, store, code = pieces.outputs[index].tolist()
    outputs = tables.operands(store, offset + shifts * ITEM_SIZE[code], code)
    turns = np.full_like(counts, pieces.turns[index])
    return Pieces(runs.parts, starts - shifts, counts, outputs, turns).part(counts > 0)


def turns_of(results: Sequence[Catalog]) -> list[Ints]:
    """When each tensor of each result is worked on. Those of one name go together, to share reads."""
    lists = {id(result.names): result.names for result in results}
    if len(lists) == 1:
        return [np.arange(len(results[0]))] * len(results)
    order: dict[str, int] = {}
    turns = {
        key: np.array([order.setdefault(name, len(order)) for name in names], np.int64)
        for key, names in lists.items()
    }
    return [turns[id(result.names)] for result in results]


def between(tasks: Sequence[Task], begin: int, end: int) -> list[Task]:
    """The parts of the tasks whose turn is from `begin` up to `end`."""
    chosen = ((task, (task.pieces.turns >= begin) & (task.pieces.turns < end)) for task in tasks)
    return [task.part(flags) for task, flags in chosen if flags.any()]


def explain(plan: Plan, row: int, fault: tables.Fault, output: int) -> CheckpointError:
    """The error for a fault in one tensor of a plan, written as the dtype `output`."""
    name, dtype, culprit = (
        plan.tensors.names[row],
        plan.tensors.dtype(row),
        plan.labels[fault.input],
    )
    if fault.kind == _cpu.UNEQUAL:
        why = (
            "Pass like= (--like) to keep one model's own"
            if plan.roles[row] == _cpu.PICKED
            else "Integer tensors are never blended; ones that differ are usually quantized weights"
            if dtype.kind == "integer"
            else f"{dtype.name} tensors can be copied but not blended"
        )
        return MismatchError(
            f"the {dtype} tensor {name!r} of {culprit} differs from another input's. {why}."
        )
    place = [int(i) for i in np.unravel_index(fault.element, plan.tensors.shapes[row] or (1,))]
    if fault.kind == _cpu.NEGATIVE:
        problem = (
            f"the variance {name!r} would be negative at {place}, which makes a model give NaN. Give "
            "variances weights from 0 to 1, by a pattern such as 'running_var', or on a curve use order 1"
        )
    elif fault.kind == _cpu.NON_FINITE_INPUT:
        problem = f"{culprit} holds NaN or infinity in {name!r} at {place}. Leave it out"
    else:
        problem = (
            f"{name!r} at {place} is out of range for {dtypes.ALL[output]}, chiefly because of "
            f"{culprit}. Use a wider dtype"
        )
    return NonFiniteError(
        f"{problem}, or pass check_finite=False (--no-check-finite) to allow it.", name
    )
