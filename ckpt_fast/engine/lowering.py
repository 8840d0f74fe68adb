"""Turns plans into job tables, runs them together, and explains a fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Flags, Floats, Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.backends import open_backend
from ckpt_fast.engine.plan import Coefficients, Layout, Plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.statistics import Surveyor
from ckpt_fast.engine.tables import ABSENT, AnyStore, Fault, Progress, Records, Work
from ckpt_fast.errors import CheckpointError, MismatchError, NonFiniteError
from ckpt_fast.models import roles
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import files_under

# Solvers read a stretch of the files just before it is mixed, while it is still in the page cache.
_STRETCH_BYTES = 256 << 20
_STRETCH_TENSORS = 4096
# A solver may hold half this many K x K matrices for each tensor, and gets half the memory.
_MATRIX_COPIES = 16


class Task(NamedTuple):
    """Some tensors of a plan, and where each goes."""

    plan: Plan
    rows: Ints
    outputs: Records  # one per row; `store` counts within the run's list of outputs

    def part(self, chosen: Records) -> Task:
        return Task(self.plan, self.rows[chosen], self.outputs[chosen])


@dataclass(frozen=True)
class Compiled:
    work: Work
    tasks: Sequence[Task]
    job_tasks: Ints
    job_rows: Ints

    def error(self, fault: Fault) -> CheckpointError:
        layout = self.tasks[self.job_tasks[fault.job]].plan.layout
        row, job = self.job_rows[fault.job], self.work.jobs[fault.job]
        name, dtype = layout.names[row], dtypes.ALL[layout.dtypes[row]]
        culprit = layout.labels[fault.input if fault.element < layout.blended[row] else -1]
        if fault.kind == _cpu.UNEQUAL:
            why = (
                "Integer tensors are never blended; ones that differ are usually quantized weights"
                if dtype.kind == "integer"
                else f"{dtype.name} tensors can be copied but not blended"
            )
            if name.endswith(roles.POSITIONS):
                why = "Pass like= (--like) to keep one model's own"
            return MismatchError(
                f"the {dtype} tensor {name!r} of {culprit} differs from another input's. {why}."
            )
        place = [int(i) for i in np.unravel_index(fault.element, layout.shapes[row] or (1,))]
        if fault.kind == _cpu.NEGATIVE:
            problem = (
                f"the variance {name!r} would be negative at {place}, which makes a model give NaN"
            )
            remedy = (
                "Give variances weights from 0 to 1, by a pattern such as 'running_var', or on a "
                "curve use order 1"
            )
        elif fault.kind == _cpu.NON_FINITE_INPUT:
            problem, remedy = (
                f"{culprit} holds NaN or infinity in {name!r} at {place}",
                "Leave it out",
            )
        else:
            target = dtypes.ALL[job["out"]["dtype"]]
            problem = (
                f"{name!r} at {place} is out of range for {target}, chiefly because of {culprit}"
            )
            remedy = "Use a wider dtype"
        return NonFiniteError(
            f"{problem}. {remedy}, or pass check_finite=False (--no-check-finite) to allow it.",
            name,
        )


class Compiler:
    """Numbers the stores of some tasks, each file once, and writes their jobs."""

    def __init__(self, tasks: Sequence[Task], outputs: Sequence[AnyStore]) -> None:
        self.stores = list(outputs)
        self._numbers: dict[Layout, Ints] = {}
        seen: dict[object, int] = {}
        for layout, used in _stores_in_use(tasks).items():
            self._numbers[layout] = numbers = np.full(len(layout.stores) + 1, ABSENT)
            own = []
            for store in map(layout.stores.__getitem__, used.tolist()):
                key = store if type(store) is SourceFile else id(store)
                own.append(seen.setdefault(key, len(self.stores)))
                if own[-1] == len(self.stores):
                    self.stores.append(store)
            numbers[used] = own

    def inputs(self, layout: Layout, rows: Ints, kept: bool = False) -> Records:
        operands = (layout.kept if kept else layout.inputs).take(rows, axis=0)
        operands["store"] = self._numbers[layout][operands["store"]]
        return operands

    def compile(
        self, tasks: Sequence[Task], groups: Sequence[Ints], surveyor: Surveyor | None = None
    ) -> Compiled:
        """Without solvers or absent inputs, the first task's weights start the table's."""
        table = _Table()
        for number, (task, group) in enumerate(zip(tasks, groups)):
            plan, layout = task.plan, task.plan.layout
            blended = layout.blended[task.rows]
            solved = (blended > 0) & dtypes.IS_FLOAT[layout.dtypes[task.rows]] & bool(plan.solver)
            fixed = np.flatnonzero((blended > 0) & ~solved)
            rows = task.rows[fixed]
            weights = plan.weights if len(plan.weights) == 1 else plan.weights[rows]
            jobs = _jobs(task.part(fixed), 2 * group[fixed], 0, blended[fixed], _cpu.SUM)
            table.add(number, rows, jobs, self.inputs(layout, rows), Coefficients(weights))
            if (picked := solved & (layout.roles[task.rows] == _cpu.PICKED)).any():
                rows, solved = task.rows[picked], solved & ~picked
                jobs = _jobs(task.part(picked), 2 * group[picked], 0, blended[picked], _cpu.SUM)
                table.add(
                    number,
                    rows,
                    jobs,
                    self.inputs(layout, rows),
                    Coefficients(plan.prominence(rows)),
                )
            if plan.solver and surveyor and solved.any():
                rows, inputs = task.rows[solved], self.inputs(layout, task.rows[solved])
                found = plan.solver(
                    surveyor.statistics(inputs, blended[solved]), plan.parameters_of(rows)
                )
                jobs = _jobs(task.part(solved), 2 * group[solved], 0, blended[solved], found.op)
                table.add(number, rows, jobs, inputs, found)
            rest = layout.lengths[task.rows] - blended
            if (kept := rest > 0).any():
                rows = task.rows[kept]
                jobs = _jobs(
                    task.part(kept), 2 * group[kept] + 1, blended[kept], rest[kept], _cpu.SUM
                )
                inputs = self.inputs(layout, rows, kept=True)[:, None]
                table.add(number, rows, jobs, inputs, Coefficients(np.ones((1, 1))))
        return table.finish(self.stores, tasks)


def _stores_in_use(tasks: Sequence[Task]) -> dict[Layout, Ints]:
    """One shard of an output reads only a few of the inputs' shards."""
    used: dict[Layout, Flags] = {}
    for task in tasks:
        layout = task.plan.layout
        if layout not in used:
            used[layout] = np.zeros(len(layout.stores) + 1, dtype=bool)  # the last is for ABSENT
        used[layout][layout.inputs["store"][task.rows]] = True
        used[layout][layout.kept["store"][task.rows]] = True
    return {layout: np.flatnonzero(flags[:-1]) for layout, flags in used.items()}


def _jobs(task: Task, group: Ints, start: Ints | int, count: Ints, float_op: Ints | int) -> Records:
    codes = task.plan.layout.dtypes[task.rows]
    scalar = dtypes.IS_INTEGER[codes] & (8 * count == dtypes.BITS[codes])
    jobs = np.empty(len(count), _cpu.JOB)
    jobs["op"] = np.where(dtypes.IS_FLOAT[codes], float_op, np.where(scalar, _cpu.PICK, _cpu.EQUAL))
    jobs["role"] = np.where(dtypes.IS_FLOAT[codes], task.plan.layout.roles[task.rows], _cpu.WEIGHT)
    jobs["out"], jobs["start"], jobs["count"], jobs["group"] = task.outputs, start, count, group
    return jobs


class _Table:
    def __init__(self) -> None:
        self._blocks: list[tuple[Records, Records, Floats, Records | None, Ints, Ints]] = []
        self._inputs = self._weights = 0

    def add(
        self, task: int, rows: Ints, jobs: Records, inputs: Records, found: Coefficients
    ) -> None:
        width, weights = inputs.shape[1], found.weights
        if (absent := inputs["store"] == ABSENT).any():
            weights = np.where(absent, 0.0, weights)
        steps = np.arange(len(jobs)) * width
        jobs["inputs"], jobs["first_input"] = width, self._inputs + steps
        jobs["first_weight"] = self._weights + (steps if len(weights) > 1 else 0)
        self._blocks.append((jobs, inputs, weights, found.masks, np.full(len(rows), task), rows))
        self._inputs += inputs.size
        self._weights += weights.size

    def finish(self, stores: Sequence[AnyStore], tasks: Sequence[Task]) -> Compiled:
        jobs, inputs, weights, masks, job_tasks, rows = zip(*self._blocks)
        all_masks = np.zeros(0, _cpu.MASK)
        if any(block is not None for block in masks):
            all_masks = tables.joined(
                [
                    np.zeros(own.size, _cpu.MASK) if block is None else block
                    for block, own in zip(masks, inputs)
                ]
            )
        all_jobs = tables.joined(jobs)
        order = np.argsort(all_jobs["group"], kind="stable")
        all_weights = np.concatenate([block.ravel() for block in weights], dtype=np.float64)
        work = Work(stores, all_jobs.take(order), tables.joined(inputs), all_weights, all_masks)
        return Compiled(work, tasks, np.concatenate(job_tasks)[order], np.concatenate(rows)[order])


def turns(tasks: Sequence[Task]) -> list[Ints]:
    """When each row of each task is worked on. Tensors of one name go together, to share reads."""
    if len({task.plan.layout for task in tasks}) == 1:
        return [task.rows for task in tasks]
    order: dict[str, int] = {}
    by_layout = {
        layout: np.array([order.setdefault(name, len(order)) for name in layout.names], np.int64)
        for layout in dict.fromkeys(task.plan.layout for task in tasks)
    }
    return [by_layout[task.plan.layout][task.rows] for task in tasks]


def between(
    tasks: Sequence[Task], groups: Sequence[Ints], begin: int, end: int
) -> tuple[list[Task], list[Ints]]:
    """The parts of the tasks whose turn is from `begin` up to `end`, and those turns."""
    chosen = [np.flatnonzero((group >= begin) & (group < end)) for group in groups]
    kept = [index for index, rows in enumerate(chosen) if len(rows)]
    return [tasks[i].part(chosen[i]) for i in kept], [groups[i][chosen[i]] for i in kept]


def _stretches(
    tasks: Sequence[Task], groups: Sequence[Ints], memory: int
) -> Iterator[tuple[Sequence[Task], Sequence[Ints], float, float]]:
    """The tasks in parts of bounded size, with the share of the work before and after each."""
    terms = sum(len(task.rows) * task.plan.layout.width for task in tasks)
    if not any(task.plan.solver for task in tasks) and terms <= 64 * _STRETCH_TENSORS:
        yield tasks, groups, 0, 1
        return
    first = min(int(group.min()) for group in groups if len(group))
    count = max(int(group.max(initial=0)) for group in groups) + 1 - first
    sizes, load = np.zeros(count), np.zeros(count)
    for task, group in zip(tasks, groups):
        layout = task.plan.layout
        np.maximum.at(sizes, group - first, 2.0 * layout.width * layout.lengths[task.rows])
        matrices = bool(task.plan.solver) * _MATRIX_COPIES * 8 * layout.width**2 / memory
        each = layout.width / (16 * _STRETCH_TENSORS) + matrices
        load += np.bincount(group - first, minlength=count) * each
    rereads = any(task.plan.solver and task.plan.layout.files for task in tasks)
    load = np.cumsum(load + rereads * sizes / _STRETCH_BYTES)
    cuts = [0, *(np.flatnonzero(np.diff(np.floor(load))) + 1).tolist(), count]
    done = np.append(0, np.cumsum(sizes)) / max(sizes.sum(), 1)
    for begin, end in itertools.pairwise(cuts):
        parts, part_groups = between(tasks, groups, first + begin, first + end)
        if parts:
            yield parts, part_groups, done[begin], done[end]


def execute(
    tasks: Sequence[Task],
    outputs: Sequence[AnyStore],
    settings: Settings,
    progress: Progress | None = None,
    groups: Sequence[Ints] | None = None,
) -> None:
    """`groups` are the tasks' turns, if the caller has them already."""
    if not any(len(task.rows) for task in tasks):
        return
    compiler = Compiler(tasks, outputs)
    files = files_under(compiler.stores[len(outputs) :])  # type: ignore[arg-type]
    for file in files:
        file.check()
    backend = open_backend(compiler.stores, settings)
    surveyor = Surveyor(backend)
    try:
        for parts, part_groups, before, after in _stretches(
            tasks, groups or turns(tasks), settings.memory
        ):
            surveyor.forget()
            compiled = compiler.compile(parts, part_groups, surveyor)
            if fault := backend.mix(compiled.work, tables.portion(progress, before, after)):
                raise compiled.error(fault)
            if progress:
                progress(after)
    finally:
        # A file that changed is the true cause of whatever else went wrong.
        for file in files:
            file.check()
