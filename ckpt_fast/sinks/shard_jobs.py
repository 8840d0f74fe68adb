"""Writes shard files. A shard job holds plans and paths only, so it can go to another machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ckpt_fast.engine import tables
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import OutputFile, Progress
from ckpt_fast.engine.tasks import Task, between
from ckpt_fast.errors import file_errors
from ckpt_fast.storage import publish


@dataclass(frozen=True)
class ShardJob:
    tasks: list[Task]  # their outputs are offsets in the shard
    header: tuple[bytes, ...]
    size: int
    work_folder: Path
    path: Path  # it appears here once it is whole and on the disk


def write_shards(
    jobs: Sequence[ShardJob], settings: Settings, progress: Progress | None = None
) -> None:
    """Write the shards together, reading each input once, and finish each as early as can be."""
    settings = replace(settings, streaming=True)
    # A name of its own for each attempt, since a worker taken for dead may still be writing.
    files = [OutputFile(str(job.work_folder / os.urandom(8).hex()), job.size) for job in jobs]
    tasks = [task for job in jobs for task in job.tasks]
    owners = np.repeat(np.arange(len(jobs)), [len(job.tasks) for job in jobs])
    first, last = np.full(len(jobs), np.iinfo(np.int64).max), np.zeros(len(jobs), np.int64)
    np.minimum.at(first, owners, [task.pieces.turns.min() for task in tasks])
    np.maximum.at(last, owners, [task.pieces.turns.max() + 1 for task in tasks])
    first = np.minimum(first, np.maximum(last - 1, 0))

    total, done, begin = sum(job.size for job in jobs), 0, 0
    started = np.zeros(len(jobs), dtype=bool)
    for end in np.unique(last).tolist():
        for number in np.flatnonzero(~started & (first < max(end, 1))).tolist():
            _create(files[number], jobs[number].header)
            started[number] = True
        is_open = started & (last >= end)
        live, places = np.flatnonzero(is_open[owners]).tolist(), np.cumsum(is_open) - 1
        for index in live:
            tasks[index].pieces.outputs["store"] = places[owners[index]]
        parts = between([tasks[index] for index in live], begin, end)
        outputs = [files[number] for number in np.flatnonzero(is_open).tolist()]
        size = sum(_written(part) for part in parts)
        share = tables.portion(progress, done / total, (done + size) / total)
        execute(parts, outputs, settings, share)
        for number in np.flatnonzero(last == end).tolist():
            with file_errors(jobs[number].path):
                publish.sync(Path(files[number].path))
                os.replace(files[number].path, jobs[number].path)
        begin, done = end, done + size


def _written(task: Task) -> int:
    return int(task.pieces.counts @ tables.ITEM_SIZE[task.pieces.outputs["dtype"]])


def _create(file: OutputFile, header: tuple[bytes, ...]) -> None:
    with file_errors(file.path), open(file.path, "xb") as stream:
        stream.writelines(header)
        stream.truncate(file.size)
