"""Work whose table and tensors all stay on the GPU, to be run again and again at a new t."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.cuda.device import Gpu, editable, extents_on, is_capturing
from ckpt_fast.engine.tables import Fault, Work

if TYPE_CHECKING:
    import torch


class Resident:
    def __init__(self, gpu: Gpu, work: Work, spline: _cpu.Spline, extrapolate: bool) -> None:
        self._gpu, self._work = gpu, work
        extents = extents_on(gpu, work.stores)
        table = _cpu.GpuTable(work.table(), extents, spline)
        self._host, self._device = gpu.pinned(table.size), gpu.allocate(table.size)
        self._faults = slice(table.faults_offset, table.faults_offset + 8 * (len(work.jobs) + 1))
        launches = table.write(self._host.numpy(), self._device.data_ptr(), extents)
        # The first launch finds the weights at t, and is the only one that changes.
        self._follow, self._sums = editable(launches[0]), launches[1:]
        self._follow["extrapolate"] = extrapolate
        stream = gpu.current_stream()
        stream.copy([(self._device, self._host)])
        stream.synchronize()  # so that a step may go on any stream
        self._streams: set[int] = set()
        self._last = stream
        self.captured = False  # a CUDA graph may run it again, at any time

    def step(self, t: float | torch.Tensor) -> None:
        """Queue the work on the current stream. It never waits, so a CUDA graph can capture it."""
        follow, stream = self._follow, self._gpu.current_stream()
        if isinstance(t, float):
            follow["t"], follow["t_address"] = t, 0
        else:
            follow["t_address"], follow["t_dtype"] = t.data_ptr(), dtypes.float_dtype(t.dtype).code
        if stream.handle not in self._streams:
            self._streams.add(stream.handle)
            for store in (self._device, *self._work.stores):
                if self._gpu.address_of(store):
                    stream.keep_alive(store)  # type: ignore[arg-type]
        if is_capturing():
            self.captured = True
        elif stream.handle != self._last.handle:
            stream.wait_for(self._last)  # or the two steps would run at once, and mix their points
            self._last = stream
        stream.launch([follow.tobytes(), *self._sums])

    def take_faults(self, strict: bool) -> tuple[Fault | None, bool]:
        """Wait; then give the first fault since the last call, and whether a t was out of range."""
        self._gpu.synchronize()
        stream = self._gpu.current_stream()
        host, device = self._host[self._faults], self._device[self._faults]
        stream.copy([(host, device)])
        stream.synchronize()
        flags = host.numpy().view(np.uint64)
        found = tables.first_fault(self._work, flags[:-1], strict), bool(flags[-1] != _cpu.NO_FAULT)
        if (flags != _cpu.NO_FAULT).any():
            flags[:] = _cpu.NO_FAULT
            stream.copy([(device, host)])
            stream.synchronize()
        return found
