"""Writes shard files. A shard job holds plans and paths only, so it can go to another machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckpt_fast.engine import tables
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Progress
from ckpt_fast.engine.tasks import Task, between
from ckpt_fast.sinks.destinations import AtUrl, OnDisk, Uploading, Writing
from ckpt_fast.storage.remote import each
from ckpt_fast.storage.uploads import Sender, Sent


@dataclass(frozen=True)
class ShardJob:
    tasks: list[Task]  # their outputs are offsets in the shard
    header: tuple[bytes, ...]
    size: int
    place: OnDisk | AtUrl


def write_shards(
    jobs: Sequence[ShardJob], settings: Settings, progress: Progress | None = None
) -> list[Sent]:
    """Write the shards together, reading each input once. Gives the uploads that are left to commit."""
    unfinished: dict[int, Writing | Uploading] = {}
    with Sender(settings.memory // 4) as sender:
        try:
            return _write(jobs, replace(settings, streaming=True), progress, sender, unfinished)
        finally:
            for own in unfinished.values():
                own.abandon()


def _write(
    jobs: Sequence[ShardJob],
    settings: Settings,
    progress: Progress | None,
    sender: Sender,
    unfinished: dict[int, Writing | Uploading],
) -> list[Sent]:
    """Each is finished as early as can be."""

    def start(number: int) -> None:
        unfinished[number] = (job := jobs[number]).place.open(job.header, job.size, sender)

    def finish(number: int) -> None:
        sent.extend(filter(None, [unfinished[number].finish()]))
        del unfinished[number]

    sent: list[Sent] = []
    remote = next((job.place.path for job in jobs if isinstance(job.place, AtUrl)), None)
    tasks = [task for job in jobs for task in job.tasks]
    owners = np.repeat(np.arange(len(jobs)), [len(job.tasks) for job in jobs])
    first, last = np.full(len(jobs), np.iinfo(np.int64).max), np.zeros(len(jobs), np.int64)
    np.minimum.at(first, owners, [task.pieces.turns.min() for task in tasks])
    np.maximum.at(last, owners, [task.pieces.turns.max() + 1 for task in tasks])
    first = np.minimum(first, np.maximum(last - 1, 0))

    total, done, begin = sum(job.size for job in jobs), 0, 0
    started = np.zeros(len(jobs), dtype=bool)
    for end in np.unique(last).tolist():
        each(start, np.flatnonzero(starting := ~started & (first < max(end, 1))).tolist(), remote)
        started |= starting
        is_open = started & (last >= end)
        live, places = np.flatnonzero(is_open[owners]).tolist(), np.cumsum(is_open) - 1
        for index in live:
            tasks[index].pieces.outputs["store"] = places[owners[index]]
        parts = between([tasks[index] for index in live], begin, end)
        outputs = [unfinished[number].store for number in np.flatnonzero(is_open).tolist()]
        size = sum(_written(part) for part in parts)
        share = tables.portion(progress, done / total, (done + size) / total)
        execute(parts, outputs, settings, share)
        each(finish, np.flatnonzero(last == end).tolist(), remote)
        begin, done = end, done + size
    return sent


def _written(task: Task) -> int:
    return int(task.pieces.counts @ tables.ITEM_SIZE[task.pieces.outputs["dtype"]])
