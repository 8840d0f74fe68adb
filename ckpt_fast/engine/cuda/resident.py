"""Work whose table and tensors all stay on the GPU, to be run again and again at a new t."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.cuda.device import Gpu
from ckpt_fast.engine.cuda.packing import PackedTable
from ckpt_fast.engine.tables import Fault, Work

if TYPE_CHECKING:
    import torch


class Resident:
    def __init__(self, gpu: Gpu, work: Work, spline: _cpu.Spline, extrapolate: bool) -> None:
        self._gpu, self._work = gpu, work
        self._table = PackedTable(work, spline)
        self._host, self._device = gpu.pinned(self._table.size), gpu.allocate(self._table.size)
        addresses = np.array([*map(gpu.address_of, work.stores), 0], dtype=np.int64)
        self._launch = self._table.write(self._host.numpy(), self._device.data_ptr(), addresses)
        self._launch["extrapolate"] = extrapolate
        stream = gpu.current_stream()
        stream.copy(self._device, self._host)
        stream.synchronize()  # so that a step may go on any stream
        self._streams = {stream.handle: stream}

    def step(self, t: float | torch.Tensor) -> None:
        """One launch on the current stream. It never waits, so a CUDA graph can capture it."""
        launch, stream = self._launch, self._gpu.current_stream()
        if isinstance(t, float):
            launch["t"], launch["t_address"] = t, 0
        else:
            launch["t_address"], launch["t_dtype"] = t.data_ptr(), dtypes.float_dtype(t.dtype).code
        if stream.handle not in self._streams:
            self._streams[stream.handle] = stream
            for store in (self._device, *self._work.stores):
                if self._gpu.address_of(store):
                    stream.keep_alive(store)  # type: ignore[arg-type]
        stream.launch(launch)

    def take_faults(self, strict: bool) -> tuple[Fault | None, bool]:
        """Wait; then give the first fault since the last call, and whether a t was out of range."""
        stream, region = self._gpu.current_stream(), slice(self._table.faults_offset, None)
        for earlier in self._streams.values():
            stream.wait_for(earlier)
        stream.copy(self._host[region], self._device[region])
        stream.synchronize()
        flags = self._table.faults(self._host.numpy())
        found = tables.first_fault(self._work, flags[:-1], strict), bool(flags[-1] != _cpu.NO_FAULT)
        flags[:] = _cpu.NO_FAULT
        stream.copy(self._device[region], self._host[region])
        stream.synchronize()
        return found
