"""Streams work through a GPU: host stores -> a pinned ring -> device -> kernel, and back.

Each slot of the ring has its own stream, which uploads, computes and downloads in order. While one
slot's stream does that, host threads fill the next slot.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import Gpu
from ckpt_fast.engine.cuda.packing import PackedTable, aligned
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import AnyStore, Fault, Progress, Records, Work
from ckpt_fast.engine.windows import Window, as_copies, windows

if TYPE_CHECKING:
    import torch

SLOTS = 3
_MAX_SLOT_BYTES = 64 << 20


class _Slot:
    """Its buffers hold a window's loads, then its table, then its saves."""

    host: torch.Tensor
    device: torch.Tensor

    def __init__(self, gpu: Gpu, store: int) -> None:
        self.stream = gpu.new_stream()
        self.store = store  # the number of its pinned buffer, among the host's stores
        self.capacity = 0
        self.running: tuple[Window, PackedTable] | None = None


class Streamer:
    def __init__(self, gpu: Gpu, stores: Sequence[AnyStore], settings: Settings) -> None:
        self._gpu, self._strict = gpu, settings.check_finite
        # Two entries follow for a window's buffers, and one for ABSENT.
        self._addresses = np.array([*map(gpu.address_of, stores), 0, 0, 0], dtype=np.int64)
        self._staged = self._addresses[:-3] == 0
        empty = np.empty(0, np.uint8)
        on_host = [store if staged else empty for store, staged in zip(stores, self._staged)]
        self._host = Host([*on_host, *[empty] * SLOTS], settings)
        self._slots = [_Slot(gpu, len(stores) + number) for number in range(SLOTS)]
        # torch rounds pinned buffers up to a power of two; a window leaves room for its table.
        limit = settings.memory // 8 if settings.streaming else _MAX_SLOT_BYTES
        slot_bytes = min(1 << max(limit.bit_length() - 1, 16), _MAX_SLOT_BYTES)
        self._window_bytes = slot_bytes * 31 // 32

    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """The GPU has finished when this returns, so torch's streams and allocator owe it nothing."""
        ring = cycle(self._slots)
        try:
            for window, slot in zip(windows(work, self._staged, self._window_bytes), ring):
                if fault := self._finish(slot, progress):
                    return fault
                self._start(slot, window)
            for _ in self._slots:
                if fault := self._finish(next(ring), progress):
                    return fault
            return None
        finally:
            self._abandon()

    def _start(self, slot: _Slot, window: Window) -> None:
        table = PackedTable(window.work)
        table_at = aligned(window.load_bytes)
        saves_at = table_at + table.size
        end = saves_at + window.save_bytes
        if slot.capacity < end:
            slot.capacity = 1 << (end - 1).bit_length()
            slot.host, slot.device = (
                self._gpu.pinned(slot.capacity),
                self._gpu.allocate(slot.capacity),
            )
            self._host.replace_store(slot.store, slot.host.numpy())
        self._transfer(window.loads, slot, 0, inward=True)
        base = slot.device.data_ptr()
        self._addresses[-3:-1] = base, base + saves_at
        launch = table.write(slot.host.numpy()[table_at:], base + table_at, self._addresses)

        slot.running = window, table
        # The caller's queued work may write our inputs, or use memory that torch has just given us.
        slot.stream.wait_for(self._gpu.current_stream())
        slot.stream.copy(slot.device[:saves_at], slot.host[:saves_at])
        slot.stream.launch(launch)
        results = slice(table_at + table.faults_offset, end)
        slot.stream.copy(slot.host[results], slot.device[results])

    def _finish(self, slot: _Slot, progress: Progress | None) -> Fault | None:
        if slot.running is None:
            return None
        slot.stream.synchronize()
        (window, table), slot.running = slot.running, None
        table_at = aligned(window.load_bytes)
        faults = table.faults(slot.host.numpy()[table_at:])[:-1]
        if fault := tables.first_fault(window.work, faults, self._strict):
            return fault._replace(job=int(window.origins[fault.job]))
        self._transfer(window.saves, slot, table_at + table.size, inward=False)
        if progress:
            progress(window.done)
        return None

    def _abandon(self) -> None:
        """After a fault or an interrupt, no buffer may be freed while a stream still uses it."""
        for slot in self._slots:
            if slot.running is not None:
                slot.running = None
                slot.stream.synchronize()

    def _transfer(self, transfers: Records, slot: _Slot, offset: int, inward: bool) -> None:
        if len(transfers):
            stored, buffered = as_copies(transfers, slot.store)
            buffered["offset"] += offset
            ends = (stored, buffered) if inward else (buffered, stored)
            self._host.mix(tables.copies(self._host.stores, *ends, transfers["size"]))
