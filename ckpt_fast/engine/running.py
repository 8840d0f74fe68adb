"""Runs tasks to their end, a stretch of bounded size at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from ckpt_fast.engine import tables
from ckpt_fast.engine.backends import Backend, device_errors
from ckpt_fast.engine.lowering import lower
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.products import factor_bytes
from ckpt_fast.engine.remote_runs import fetched
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT, AnyStore, Progress, Work
from ckpt_fast.engine.tasks import Task, between
from ckpt_fast.storage.fetching import Fetcher
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.remote import RemoteFile
from ckpt_fast.tensors.catalog import Expression, Store, everything_under
from ckpt_fast.tensors.expressions import (
    Assembled,
    Called,
    Constant,
    Gathered,
    LowRank,
    Rounded,
    Strided,
)

# Solvers read a stretch of the files just before it is mixed, while it is still in the page cache.
_STRETCH_BYTES = 256 << 20
# Each stretch costs a few milliseconds of planning, which shows when there is no file to write.
_LOADED_STRETCH_BYTES = 1 << 30
_STRETCH_TERMS = 1 << 16
_LOWERED_BYTES = (
    32 << 20
)  # of factors and jobs for expressions, which are taken to be spread evenly
_JOB_BYTES = 128
# A solver may hold half this many K x K matrices for each tensor, and gets half the memory.
_MATRIX_COPIES = 16

Result = TypeVar("Result")
# Some of the work, with the share of it that is done before and after.
Stretch: TypeAlias = tuple[Sequence[Task], float, float]


def execute(
    tasks: Sequence[Task],
    outputs: Sequence[AnyStore],
    settings: Settings,
    progress: Progress | None = None,
) -> None:
    if not (tasks := [task for task in tasks if len(task.pieces.rows)]):
        return
    under = everything_under(_stores_read(tasks))
    files = {store for store in under if isinstance(store, SourceFile)}
    for file in files:
        file.check()
    try:
        if not any(type(file) is RemoteFile for file in files):
            return _run(tasks, outputs, under, settings, progress)
        done, total = 0, max(_elements(tasks), 1)
        with Fetcher(settings.memory) as fetcher:
            for parts in fetched(tasks, under, fetcher, settings.memory):
                if parts:
                    own = everything_under(_stores_read(parts))
                    _run(*_narrowed(parts, outputs), own, replace(settings, fetcher=fetcher), None)
                if progress:
                    progress((done := done + _elements(parts)) / total)
    finally:
        # A file that changed is the true cause of whatever else went wrong.
        for file in files:
            file.check()


def _elements(tasks: Sequence[Task]) -> int:
    return sum(int(task.pieces.counts.sum()) for task in tasks)


def _run(
    tasks: Sequence[Task],
    outputs: Sequence[AnyStore],
    under: Sequence[Store],
    settings: Settings,
    progress: Progress | None,
) -> None:
    reads_files = any(type(store) is SourceFile for store in under)
    calls = any(type(store) in (Called, Strided) for store in under)

    def lowered(parts: Sequence[Task], before: float, after: float) -> tuple[Work, Backend]:
        parts, own = (parts, outputs) if after - before == 1 else _narrowed(parts, outputs)
        with device_errors(settings.device):
            return lower(parts, own, settings)

    stretches = list(_stretches(tasks, under, reads_files, calls, settings))
    # What torch reads or computes must see the caller's stream and modes.
    ahead = str(settings.device) == "cpu" and settings.threads > 1 and _is_native(under)
    with closing(_in_turn(lowered, stretches, ahead)) as ready:
        for _, before, after in stretches:
            work, backend = next(ready)
            with device_errors(settings.device):
                if fault := backend.mix(work, tables.portion(progress, before, after)):
                    raise work.explain(fault)
            del work, backend  # they may hold what a function returned
            if progress:
                progress(after)


def _is_native(stores: Sequence[Store]) -> bool:
    return all(
        type(store) in (SourceFile, Plan, Gathered, Rounded, LowRank, Constant, Assembled)
        for store in stores
    )


def _in_turn(
    lowered: Callable[..., Result], stretches: Sequence[Stretch], ahead: bool
) -> Generator[Result, None, None]:
    """With `ahead`, each stretch's statistics are taken while the one before is being written."""
    with ThreadPoolExecutor(1, "ckpt_fast") as helper:
        coming: Future[Result] | None = None
        for number, stretch in enumerate(stretches):
            ready = [coming.result() if coming else lowered(*stretch)]
            coming = None
            if ahead and number + 1 < len(stretches):
                with suppress(RuntimeError):  # the process may start no more threads
                    coming = helper.submit(lowered, *stretches[number + 1])
            yield ready.pop()  # so that only the caller holds it


def _stores_read(tasks: Sequence[Task]) -> list[Store]:
    """One shard of an output reads only a few of the inputs' shards."""
    lists = {id(plan.stores): plan.stores for plan, _ in tasks}
    used = {key: np.zeros(len(stores) + 1, dtype=bool) for key, stores in lists.items()}
    for plan, pieces in tasks:
        used[id(plan.stores)][plan.inputs["store"][pieces.rows]] = True
    return [
        s for key, flags in used.items() for s in itertools.compress(lists[key], flags.tolist())
    ]


def _narrowed(
    tasks: Sequence[Task], outputs: Sequence[AnyStore]
) -> tuple[list[Task], list[AnyStore]]:
    """With only the outputs that the tasks, which are the caller's own copies, write."""
    used = np.setdiff1d(np.concatenate([task.pieces.outputs["store"] for task in tasks]), [ABSENT])
    for numbers in (task.pieces.outputs["store"] for task in tasks):
        numbers[:] = np.where(numbers == ABSENT, ABSENT, used.searchsorted(numbers))
    return list(tasks), [outputs[number] for number in used.tolist()]


def _lowered_bytes(store: Expression) -> int:
    if type(store) is Assembled:
        return _JOB_BYTES * int(store.blocks["count"].sum())
    return factor_bytes(store) if type(store) is LowRank else 0


def _stretches(
    tasks: Sequence[Task],
    under: Sequence[Store],
    reads_files: bool,
    calls: bool,
    settings: Settings,
) -> Iterator[Stretch]:
    stages = [store for store in under if type(store) is Plan]
    solves = any(plan.solver for plan in (*stages, *(task.plan for task in tasks)))
    inner_terms = sum(plan.width for plan in stages)
    terms = sum(len(pieces.rows) * (plan.width + inner_terms) for plan, pieces in tasks)
    lowered = sum(map(_lowered_bytes, {store for store in under if isinstance(store, Expression)}))
    if not solves and not calls and terms <= 4 * _STRETCH_TERMS and lowered <= _LOWERED_BYTES:
        yield tasks, 0, 1
        return
    first = min(int(task.pieces.turns.min()) for task in tasks)
    count = max(int(task.pieces.turns.max()) for task in tasks) + 1 - first
    sizes, load = np.zeros(count), np.zeros(count)
    inner_width = max((plan.width for plan in stages if plan.solver), default=0)
    for plan, pieces in tasks:
        written = np.bincount(pieces.turns - first, pieces.counts, count)
        sizes = np.maximum(sizes, 2 * (plan.width + inner_terms) * written)
        matrix = 8 * max(plan.width * bool(plan.solver), inner_width) ** 2
        each = (
            plan.width + inner_terms
        ) / _STRETCH_TERMS + _MATRIX_COPIES * matrix / settings.memory
        load += (written > 0) * each + calls * 4 * written / _STRETCH_BYTES
    load += sizes / max(sizes.sum(), 1) * lowered / _LOWERED_BYTES
    cached = _STRETCH_BYTES if settings.streaming else _LOADED_STRETCH_BYTES
    load = np.cumsum(load + (solves and reads_files) * sizes / cached)
    cuts = [0, *(np.flatnonzero(np.diff(np.floor(load))) + 1).tolist(), count]
    done = np.append(0, np.cumsum(sizes)) / max(sizes.sum(), 1)
    for begin, end in itertools.pairwise(cuts):
        if parts := between(tasks, first + begin, first + end):
            yield parts, done[begin], done[end]
