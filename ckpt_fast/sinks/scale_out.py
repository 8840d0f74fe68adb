"""Hands shard jobs to the workers of an executor, which share a file system or a bucket.

Scheduling and retries are the executor's. A task is one output shard, across the fused outputs.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt_fast.engine.backends import FORKED, cuda_lost_to_fork, resolve_device
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Progress
from ckpt_fast.engine.tasks import Task
from ckpt_fast.errors import (
    ArgumentError,
    ChangedError,
    CheckpointError,
    WorkerError,
    needs_extra,
    warn,
)
from ckpt_fast.sinks.destinations import OnDisk
from ckpt_fast.sinks.shard_jobs import ShardJob, write_shards
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.uploads import Sent
from ckpt_fast.tensors.catalog import everything_under, reads_only_files
from ckpt_fast.tensors.expressions import Called
from ckpt_fast.version import VERSION

_CONNECT_SECONDS = 10


@contextmanager
def dask_client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    with needs_extra("dask", "distributed"):
        from distributed import Client
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client


def scatter(
    jobs: Sequence[ShardJob], settings: Settings, executor: Any, progress: Progress | None
) -> list[Sent]:
    from concurrent.futures import as_completed, wait

    if hasattr(executor, "get_executor"):
        if not executor.nthreads():
            warn("the Dask cluster has no workers yet; waiting for some")
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise ArgumentError("executor must be a concurrent.futures.Executor or a Dask client")
    units: dict[int, list[ShardJob]] = {}
    for job in jobs:
        first = min((int(task.pieces.turns.min()) for task in job.tasks), default=0)
        units.setdefault(first, []).append(job)
    payloads = [(_pack(unit, settings), sum(job.size for job in unit)) for unit in units.values()]
    futures: dict[Any, int] = {}
    sent: list[Sent] = []
    notes: set[str | None] = set()
    done, total = 0, sum(size for _, size in payloads)
    try:
        futures.update(
            (executor.submit(work, VERSION, payload), size) for payload, size in payloads
        )
        for future in as_completed(futures):
            note, own = future.result()
            notes.add(note)
            sent += own
            done += futures[future]
            if progress:
                progress(done / total)
    except CheckpointError:
        raise
    except Exception as error:
        raise WorkerError(
            f"a worker failed ({type(error).__name__}: {error}). Every worker needs ckpt_fast "
            f"{VERSION}. Run the same command again to resume"
        ) from error
    finally:
        # The staging folders are about to be cleared, so nothing may still be writing there.
        wait([future for future in futures if not future.cancel()])
    for note in filter(None, notes):
        warn(note)
    return sent


def _pack(unit: Sequence[ShardJob], settings: Settings) -> bytes:
    """Bytes, so that a worker can compare versions before it unpickles our classes."""
    kind: Any = pickle.Pickler
    if any(
        isinstance(own, Called)
        for own in everything_under(t.plan for job in unit for t in job.tasks)
    ):
        import cloudpickle  # which takes a user's lambda

        kind = cloudpickle.Pickler

    taken: dict[tuple[int, bytes], Plan] = {}

    def trimmed(task: Task) -> Task:
        rows, renumbered = np.unique(task.pieces.rows, return_inverse=True)
        plan = task.plan.take(rows)
        if not reads_only_files(plan.stores):
            raise ArgumentError(
                "workers read their inputs from files, but some of these are in memory. Save them first"
            )
        first = taken.setdefault((id(task.plan.inputs), rows.tobytes()), plan)  # a sweep sends one
        plan = replace(plan, tensors=first.tensors, inputs=first.inputs, stores=first.stores)
        return Task(plan, task.pieces._replace(rows=renumbered))

    class Pickler(kind):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if type(value) is SourceFile:
                return _reopen, (tuple(value),)
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    pickler = Pickler(stream := io.BytesIO())
    pickler.dump(([replace(job, tasks=[*map(trimmed, job.tasks)]) for job in unit], settings))
    return stream.getvalue()


def _reopen(fields: tuple[Any, ...]) -> SourceFile:
    """The file as this machine sees it; inode numbers need not agree between machines."""
    theirs = SourceFile(*fields)
    try:
        ours = SourceFile.open(theirs.path, theirs.io)
    except OSError:
        raise _unseen(theirs) from None
    if (ours.size, ours.modified_ns) != (theirs.size, theirs.modified_ns):
        raise ChangedError(
            f"{theirs} has changed, or is another file on the worker {os.uname().nodename}"
        )
    return ours


def _unseen(path: object) -> WorkerError:
    return WorkerError(
        f"the worker on {os.uname().nodename} cannot see {path}. Inputs and outputs must have the "
        "same paths on every worker"
    )


def work(version: str, payload: bytes) -> tuple[str | None, list[Sent]]:
    """What a worker runs; it may have a note to give. Its name and first argument never change."""
    if version != VERSION:
        raise WorkerError(
            f"the worker on {os.uname().nodename} runs ckpt_fast {VERSION}, but the job is from "
            f"{version}. Install the same version everywhere"
        )
    jobs, settings = pickle.loads(payload)
    for job in jobs:
        if isinstance(job.place, OnDisk) and not job.place.work_folder.is_dir():
            raise _unseen(job.place.work_folder)
    # A task is run again if its worker dies, even after it has finished some shards.
    jobs = [job for job in jobs if not job.place.is_written(job.size)]
    note = None
    if str(settings.device) != "cpu" and settings.route != "kernel" and cuda_lost_to_fork():
        # The bytes are the same on either route.
        settings, note = (
            replace(settings, device="cpu"),
            f"workers mixed on the CPU, since {FORKED}",
        )
    if settings.device != "cpu":
        settings = replace(settings, device=resolve_device(settings.device))
    return note, write_shards(jobs, settings)
