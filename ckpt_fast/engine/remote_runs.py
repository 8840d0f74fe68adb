"""Cuts work on remote inputs into stretches, whose bytes are fetched ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.ranges import ranges_read
from ckpt_fast.engine.tasks import Task
from ckpt_fast.storage.fetching import Block, Fetcher, Ranges
from ckpt_fast.storage.remote import RemoteFile
from ckpt_fast.tensors.catalog import Store
from ckpt_fast.tensors.expressions import Called, Strided

# Shares of the memory: for a stretch, and for all that are fetched or on their way.
_STRETCH, _HELD = 1 / 16, 3 / 8
_GRANULE = 1 << 12


def fetched(
    tasks: Sequence[Task], under: Sequence[Store], fetcher: Fetcher, memory: int
) -> Iterator[list[Task]]:
    """Parts of the tasks, in order. Each one's inputs are held until the one after it has been asked for."""
    waiting: deque[tuple[list[Task], list[Block], int]] = deque()
    for parts, ranges in _stretches(tasks, under, int(memory * _STRETCH)):
        # Only a tensor that has to be measured whole can be this large.
        spooled = (size := _size(ranges)) > memory * _HELD
        done: list[Block] = []
        while waiting and sum(own for *_, own in waiting) + size > memory * _HELD:
            fetcher.release(done)
            ready, done, _ = waiting.popleft()
            yield ready
        waiting.append((parts, fetcher.hold(ranges, spooled), size))
        fetcher.release(done)  # only now, since the next may read some of it too
    while waiting:
        ready, done, _ = waiting.popleft()
        yield ready
        fetcher.release(done)


def _remote_ranges(tasks: Sequence[Task]) -> Ranges:
    return {file: own for file, own in ranges_read(tasks).items() if isinstance(file, RemoteFile)}


def _size(ranges: Ranges) -> int:
    return sum(end - start for own in ranges.values() for start, end in own)


def _stretches(
    tasks: Sequence[Task], under: Sequence[Store], limit: int
) -> Iterator[tuple[list[Task], Ranges]]:
    plans = [*(task.plan for task in tasks), *(store for store in under if type(store) is Plan)]
    divisible = not any(own.solver for own in plans) and not any(
        type(own) in (Called, Strided) for own in under
    )
    ordered = [task.part(task.pieces.turns.argsort(kind="stable")) for task in tasks]
    turns = np.unique(np.concatenate([task.pieces.turns for task in tasks]))
    first, count = 0, 1
    while first < len(turns):
        count = min(count, len(turns) - first)
        spans = (
            task.pieces.turns.searchsorted([turns[first], turns[first + count - 1] + 1])
            for task in ordered
        )
        parts = [
            task.part(np.arange(*span)) for task, span in zip(ordered, spans) if span[0] < span[1]
        ]
        size = _size(ranges := _remote_ranges(parts))
        if size > limit and count > 1:
            count //= 2
            continue
        if size > limit and divisible:
            yield from ((own, _remote_ranges(own)) for own in _divided(parts, -(-size // limit)))
        else:
            yield parts, ranges
        first, count = first + count, count * (2 if 2 * size <= limit else 1)


def _divided(tasks: list[Task], count: int) -> Iterator[list[Task]]:
    """The pieces of one turn, by their elements, so that those of a batch still share their reads."""
    length = max(int((pieces.starts + pieces.counts).max()) for _, pieces in tasks)
    step = -(-length // (count * _GRANULE)) * _GRANULE
    for at in range(0, length, step):
        parts = []
        for plan, pieces in tasks:
            starts, ends = (
                (edge - pieces.starts).clip(0, pieces.counts) for edge in (at, at + step)
            )
            cut = pieces._replace(starts=pieces.starts + starts, counts=ends - starts)
            parts.append(Task(plan, cut.part(ends > starts)))
        yield [task for task in parts if len(task.pieces.rows)]
