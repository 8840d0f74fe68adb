"""The kernel route: host stores -> the pinned ring -> device -> kernel, and back.

Three things overlap. The calling thread plans a window and empties finished ones, a second thread
fills the window before it, and the slots' streams upload, compute and download earlier ones.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.engine import tables
from ckpt_fast.engine.blocks import Measurer
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import Gpu, extents_on, upload
from ckpt_fast.engine.cuda.ring import SLOTS, Ring
from ckpt_fast.engine.cuda.surveying import DeviceMeasurer
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import AnyStore, Fault, Product, Progress, Records, Work
from ckpt_fast.engine.windows import windows, work_of

if TYPE_CHECKING:
    import torch

_ONE = np.ones(1)


@dataclass
class _Flight:
    """A window in a slot, whose buffers hold its loads, then its table, then its saves."""

    window: _cpu.Window
    slot: int
    faults_at: int
    saves_at: int
    launches: list[bytes]
    filling: Future[None] | None
    started: bool = False


class Streamer:
    def __init__(self, gpu: Gpu, stores: Sequence[AnyStore], settings: Settings) -> None:
        self._gpu, self._ring = gpu, Ring(gpu, settings)
        self._device_buffers: dict[int, torch.Tensor] = {}
        empty = np.empty(0, np.uint8)
        # On the device, a window's two buffers follow the stores. On the host, the slots do.
        self._extents = extents_on(gpu, [*stores, empty, empty])
        self._factors: dict[int, torch.Tensor] = {}
        for index, store in enumerate(stores):
            if type(store) is Product:
                if id(store.factors) not in self._factors:
                    self._factors[id(store.factors)] = upload(gpu, store.factors)
                self._extents[index] = store.extent(self._factors[id(store.factors)].data_ptr())
        self._staged = self._extents["address"][:-2] == 0
        on_host = [store if staged else empty for store, staged in zip(stores, self._staged)]
        self._host = Host([*on_host, *[empty] * SLOTS], settings)
        self._stores, self._has_threads = stores, True

    @cached_property
    def _reader(self) -> Host:
        """Unlike `_host`, it reaches the stores on the device too."""
        return Host(self._stores, self._host.settings)

    def on_cpu(self) -> Host:
        return self._reader

    def measurer(self, inputs: Records) -> Measurer:
        """Inputs are measured where they lie: uploading them twice would cost more than it saves."""
        if self._staged[inputs["store"]].any():
            return self._reader
        return DeviceMeasurer(self._gpu, self._extents)

    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """The GPU has finished when this returns, so torch's streams and allocator owe it nothing."""
        flights: deque[_Flight] = deque()
        cut = windows(work, self._staged, self._staged, self._ring.budgets())
        try:
            with ThreadPoolExecutor(1, "ckpt_fast") as filler:
                for window, slot in zip(cut, cycle(range(SLOTS))):
                    if len(flights) == SLOTS and (fault := self._finish(flights, progress)):
                        return fault
                    alone = window.done == 1 and not flights
                    flights.append(self._prepare(window, slot, None if alone else filler))
                    if len(flights) > 1:
                        self._start(flights[-2])
                if flights:
                    self._start(flights[-1])
            while flights:
                if fault := self._finish(flights, progress):
                    return fault
            return None
        finally:
            # After a fault or an interrupt, no buffer may be freed while a stream still uses it.
            for flight in flights:
                if flight.started:
                    self._ring.slots[flight.slot].stream.synchronize()

    def _prepare(
        self, window: _cpu.Window, number: int, filler: ThreadPoolExecutor | None
    ) -> _Flight:
        slot, table = self._ring.slots[number], _cpu.GpuTable(window, self._extents)
        table_at, saves_at = window.load_bytes, window.load_bytes + table.size
        if slot.reserve(saves_at + window.save_bytes, window.done < 1):
            self._device_buffers[number] = self._gpu.allocate(len(slot.host))
            self._host.replace_store(len(self._staged) + number, slot.array)
        filling = None
        # What torch has to read or compute must see the caller's stream and modes.
        if table_at and filler and self._has_threads and not self._host.stages_any:
            try:
                filling = filler.submit(self._fill, window, number)
            except RuntimeError:  # Python is shutting down, or the process may start no more
                self._has_threads = False
        if table_at and filling is None:
            self._fill(window, number)
        base = self._device_buffers[number].data_ptr()
        self._extents[-2] = tables.extent(base, table_at)
        self._extents[-1] = tables.extent(base + saves_at, window.save_bytes)
        launches = table.write(slot.array[table_at:], base + table_at, self._extents)
        faults_at = table_at + table.faults_offset
        return _Flight(window, number, faults_at, saves_at, launches, filling)

    def _fill(self, window: _cpu.Window, slot: int) -> None:
        self._host.mix(self._copies(window.loads, slot, 0, inward=True))

    def _start(self, flight: _Flight) -> None:
        if flight.filling:
            flight.filling.result()
        slot, device = self._ring.slots[flight.slot], self._device_buffers[flight.slot]
        flight.started = True
        # The caller's queued work may write our inputs, or use memory that torch has just given us.
        slot.stream.wait_for(self._gpu.current_stream())
        slot.stream.copy([(device[: flight.saves_at], slot.host[: flight.saves_at])])
        slot.stream.launch(flight.launches)
        results = slice(flight.faults_at, flight.saves_at + flight.window.save_bytes)
        slot.stream.copy([(slot.host[results], device[results])])

    def _finish(self, flights: deque[_Flight], progress: Progress | None) -> Fault | None:
        slot = self._ring.slots[flights[0].slot]
        slot.stream.synchronize()
        flight = flights.popleft()
        window = flight.window
        faults = np.frombuffer(slot.array, np.uint64, len(window), flight.faults_at)
        strict = self._host.settings.check_finite
        if tables.any_fault(faults) and (
            fault := tables.first_fault(work_of(window), faults, strict)
        ):
            return fault._replace(job=int(window.origins[fault.job]))
        if window.save_bytes:
            self._host.mix(self._copies(window.saves, flight.slot, flight.saves_at, inward=False))
        if progress:
            progress(window.done)
        return None

    def _copies(self, transfers: Records, slot: int, offset: int, inward: bool) -> Work:
        jobs, inputs = _cpu.copies(transfers, len(self._staged) + slot, offset, inward)
        return Work(self._host.stores, jobs, inputs, _ONE)
