"""The CPU route to a GPU: the CPU mixes one window into the ring while the last is being uploaded."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import Gpu, extents_on
from ckpt_fast.engine.cuda.ring import Ring
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import AnyStore, Fault, Progress, Records, Work
from ckpt_fast.engine.windows import windows, work_of


class Uploader:
    def __init__(self, gpu: Gpu, stores: Sequence[AnyStore], settings: Settings) -> None:
        self._gpu, self._ring = gpu, Ring(gpu, settings)
        self._on_device = extents_on(gpu, stores)["address"] != 0
        # The last two stand for a window's buffers, of which only the output's is used.
        self._host = Host([*stores, *[np.empty(0, np.uint8)] * 2], settings)

    def measurer(self, inputs: Records) -> Host:
        return self._host

    def on_cpu(self) -> Host:
        return self._host

    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """The uploads have finished when this returns."""
        host, ring, used = self._host, self._ring, set()
        cut = windows(work, np.zeros_like(self._on_device), self._on_device, ring.budgets())
        try:
            for window, slot in zip(cut, cycle(ring.slots)):
                if slot in used:
                    slot.stream.synchronize()
                if window.save_bytes:
                    slot.reserve(window.save_bytes, window.done < 1)
                    host.replace_store(len(host.stores) - 1, slot.array)
                if fault := host.mix(work_of(window)):
                    return fault._replace(job=int(window.origins[fault.job]))
                if window.save_bytes:
                    used.add(slot)
                    # The caller's queued work may still use the memory of our outputs.
                    slot.stream.wait_for(self._gpu.current_stream())
                    slot.stream.copy(
                        (
                            _bytes_of(host.stores[store])[at : at + size],
                            slot.host[start : start + size],
                        )
                        for store, at, size, start in window.saves.tolist()
                    )
                if progress:
                    progress(window.done)
            return None
        finally:
            for slot in used:
                slot.stream.synchronize()


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
