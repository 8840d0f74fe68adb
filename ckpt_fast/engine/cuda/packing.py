"""Lays out a job table as the kernel reads it, in one buffer. See csrc/core/launch.h."""

from __future__ import annotations

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Ints
from ckpt_fast.engine.tables import Bytes, Faults, Records, Work, ranks

_TENSOR = np.dtype([("address", np.int64), ("dtype", np.int32), ("padding", np.int32)])


def aligned(size: int) -> int:
    return -(-size // 256) * 256


class PackedTable:
    """The faults come last, so that one copy brings them back with the results that follow."""

    def __init__(self, work: Work, spline: _cpu.Spline | None = None) -> None:
        self._work, self._spline = work, spline
        numbers = [*spline.at, *spline.knots, *spline.inverse] if spline else []
        self._parts: dict[str, Records] = {
            "jobs": work.jobs.copy(),
            "inputs": np.zeros(len(work.inputs), _TENSOR),
            "weights": work.weights,
            "masks": work.masks,
            "spline": np.array(numbers, dtype=np.float64),
            "tasks": _block_tasks(work.jobs),
            "faults": np.full(len(work.jobs) + 1, _cpu.NO_FAULT, dtype=np.uint64),
        }
        ends = np.cumsum([aligned(part.nbytes) for part in self._parts.values()]).tolist()
        self._offsets = dict(zip(self._parts, [0, *ends]))
        self.size: int = ends[-1]
        self.faults_offset: int = self._offsets["faults"]

    def write(self, buffer: Bytes, device_address: int, stores: Ints) -> Records:
        """Fill a buffer that will be copied to `device_address`, and return the launch record.

        `stores` has the device address of each store, and ends with an entry for ABSENT.
        """
        work, jobs, inputs = self._work, self._parts["jobs"], self._parts["inputs"]
        jobs["out"]["offset"] = work.jobs["out"]["offset"] + stores[work.jobs["out"]["store"]]
        inputs["address"] = work.inputs["offset"] + stores[work.inputs["store"]]
        inputs["dtype"] = work.inputs["dtype"]
        launch = np.zeros((), _cpu.LAUNCH)
        for name, part in self._parts.items():
            offset = self._offsets[name]
            buffer[offset : offset + part.nbytes] = np.ascontiguousarray(part).view(np.uint8)
            launch[name] = device_address + offset if len(part) else 0
        launch["job_count"], launch["blocks"] = len(jobs), len(self._parts["tasks"])
        wide = (inputs["dtype"] == _cpu.F64).any() or (jobs["out"]["dtype"] == _cpu.F64).any()
        launch["general"] = wide or (jobs["op"] >= _cpu.DELTAS).any()
        if self._spline:
            launch["anchors"], launch["order"] = len(self._spline.at), self._spline.order
        return launch

    def faults(self, buffer: Bytes) -> Faults:
        """One for each job, and then one for t."""
        return buffer[self.faults_offset :][: self._parts["faults"].nbytes].view(np.uint64)


def _block_tasks(jobs: Records) -> Records:
    counts = -(-jobs["count"] // _cpu.BLOCK_ELEMENTS)
    tasks = np.empty(int(counts.sum()), _cpu.BLOCK_TASK)
    tasks["job"], tasks["chunk"] = np.repeat(np.arange(len(jobs)), counts), ranks(counts)
    if (jobs["group"][1:] != jobs["group"][:-1]).all():
        return tasks
    # Blocks that read the same inputs run side by side, and share them in the L2 cache.
    return tasks.take(np.lexsort((tasks["chunk"], jobs["group"][tasks["job"]])))
