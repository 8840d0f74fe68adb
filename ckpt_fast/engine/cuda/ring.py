"""The pinned buffers that windows pass through, on either route, each with a stream of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from ckpt_fast.engine.cuda.device import Gpu, Stream
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Bytes

if TYPE_CHECKING:
    import torch

# One being filled, one waiting its turn to be, one on the link and one being emptied.
SLOTS = 4
_MAX_SLOT_BYTES = 32 << 20
_FIRST_WINDOW_BYTES = 4 << 20


class Slot:
    host: torch.Tensor
    array: Bytes  # the same memory

    def __init__(self, gpu: Gpu, usual_bytes: int) -> None:
        self._gpu, self._usual_bytes = gpu, usual_bytes
        self._capacity = 0

    @cached_property
    def stream(self) -> Stream:
        return self._gpu.new_stream()

    def reserve(self, size: int, more_to_come: bool) -> bool:
        """Make room in the pinned buffer, and say whether that took a new one."""
        if size <= self._capacity:
            return False
        # torch rounds pinned buffers up to a power of two.
        self._capacity = max(1 << (size - 1).bit_length(), self._usual_bytes * more_to_come)
        self.host = self._gpu.pinned(self._capacity)
        self.array = self.host.numpy()
        return True


class Ring:
    def __init__(self, gpu: Gpu, settings: Settings) -> None:
        limit = settings.staging_bytes if settings.streaming else _MAX_SLOT_BYTES
        self._slot_bytes = min(1 << limit.bit_length() - 1, _MAX_SLOT_BYTES)
        self.slots = [Slot(gpu, self._slot_bytes) for _ in range(SLOTS)]

    def budgets(self) -> Iterator[int]:
        """Windows start small, since the link idles until the first is full; and leave room for a table."""
        size = _FIRST_WINDOW_BYTES
        while True:
            yield (size := min(size, self._slot_bytes)) * 31 // 32
            size *= 2
