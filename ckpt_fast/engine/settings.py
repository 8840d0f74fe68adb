"""How a run is carried out. Nothing here changes the bytes of its result."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from ckpt_fast import _cpu, limits
from ckpt_fast.errors import ArgumentError, unknown

if TYPE_CHECKING:
    import torch

    from ckpt_fast.storage.fetching import Fetcher

DeviceLike: TypeAlias = "str | int | torch.device"
Route: TypeAlias = Literal["auto", "kernel", "cpu"]

DEFAULT_MEMORY = 400_000_000
_BYTES_PER_THREAD = 25_000_000


@dataclass(frozen=True)
class Settings:
    check_finite: bool = True
    device: DeviceLike = "cpu"
    route: Route = "auto"
    # Read files through small buffers. Mapped pages would count as the process's memory.
    streaming: bool = False
    memory: int = DEFAULT_MEMORY
    fetcher: Fetcher | None = None  # which has the remote inputs of the work in hand

    def __post_init__(self) -> None:
        if self.route not in get_args(Route):
            raise unknown("route", self.route, get_args(Route))

    @property
    def threads(self) -> int:
        """Each thread that streams has buffers of its own."""
        affordable = max(self.memory // _BYTES_PER_THREAD, 1)
        return min(thread_count(), affordable) if self.streaming else thread_count()

    @property
    def staging_bytes(self) -> int:
        return max(self.memory // 12, 1 << 20)


def isa() -> str:
    """The instruction set in use: the best there is, or the one that CKPT_FAST_ISA names."""
    available = _cpu.isas()
    chosen = os.environ.get("CKPT_FAST_ISA") or available[0]
    if chosen not in available:
        raise ArgumentError(
            f"CKPT_FAST_ISA is {chosen!r}; this processor runs {', '.join(available)}"
        )
    return chosen


def thread_count() -> int:
    if chosen := os.environ.get("CKPT_FAST_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 4096:
            raise ArgumentError(f"CKPT_FAST_THREADS is {chosen!r}; it must be from 1 to 4096")
        return int(chosen)
    cores = limits.cores()
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return min(cores, torch_threads()) if torch_threads else cores
