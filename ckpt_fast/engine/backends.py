"""Chooses the back end that runs a table."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from ckpt_fast.engine.blocks import Measurer
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import DeviceLike, Settings
from ckpt_fast.engine.tables import AnyStore, Derived, Fault, Filled, Progress, Records, Work
from ckpt_fast.errors import ArgumentError, DeviceError, warn

if TYPE_CHECKING:
    import torch

    from ckpt_fast.engine.cuda.device import Gpu

FORKED = (
    "CUDA does not work in a process that was forked from one that had used it. Start workers "
    "with mp_context=multiprocessing.get_context('spawn')"
)


class Backend(Protocol):
    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """Run the work to its end, or to its first fault."""

    def measurer(self, inputs: Records) -> Measurer:
        """What takes the statistics of these operands."""

    def on_cpu(self) -> Host:
        """What takes those that only the CPU can, wherever the inputs are."""


def open_backend(stores: Sequence[AnyStore], settings: Settings) -> Backend:
    """Results reach a device other than CUDA through torch's copies."""
    if gpu := gpu_for(settings):
        from ckpt_fast.engine.cuda.streaming import Streamer

        _wait_for_downloads(gpu, stores)
        return Streamer(gpu, stores, settings)
    if gpu := link_to(settings.device):
        from ckpt_fast.engine.cuda.uploading import Uploader

        _wait_for_downloads(gpu, stores)
        return Uploader(gpu, stores, settings)
    return Host(stores, settings)


def _wait_for_downloads(gpu: Gpu, stores: Sequence[AnyStore]) -> None:
    """The CPU reads host tensors at once, and a copy into a pinned one may still be queued."""
    lazy = any(isinstance(store, Derived | Filled) for store in stores)
    if lazy or any(getattr(s, "is_cpu", False) and not gpu.address_of(s) for s in stores):
        gpu.current_stream().synchronize()


def _is_cuda(device: DeviceLike) -> bool:
    return not isinstance(device, str | int) and device.type == "cuda"


def link_to(device: Any) -> Gpu | None:
    """For the CPU route: the device, to copy to, if it is a CUDA one."""
    if not _is_cuda(device):
        return None
    from ckpt_fast.engine.cuda.device import Gpu

    return Gpu(device)


def gpu_for(settings: Settings) -> Gpu | None:
    """The GPU whose kernel does the work, or None for the CPU route. Devices are resolved ones."""
    device: Any = settings.device
    if not _is_cuda(device):
        if settings.route == "kernel":
            raise ArgumentError(f"route='kernel' needs a CUDA device, not {device}")
        return None
    import logging

    from ckpt_fast.engine.cuda.device import is_capturing

    if is_capturing():
        raise DeviceError("a CUDA graph can capture only `set`, of a slider that was bound before")
    gpu = None if settings.route == "cpu" else open_gpu(device)
    if isinstance(gpu, DeviceError):
        if settings.route == "kernel":
            raise DeviceError(str(gpu))
        _say_once(f"mixing on the CPU and uploading the result, because {gpu}")
        gpu = None
    logging.getLogger("ckpt_fast").debug("route to %s: %s", device, "kernel" if gpu else "cpu")
    return gpu


@functools.cache
def open_gpu(device: torch.device) -> Gpu | DeviceError:
    """A GPU whose kernel has passed its check, or the reason that there is none."""
    from ckpt_fast.engine.cuda import build

    try:
        return build.working_gpu(device)
    except DeviceError as error:
        return error


_say_once = functools.cache(warn)


def resolve_device(device: DeviceLike | None) -> torch.device:
    """The device that a user named, with its index filled in."""
    import torch

    try:
        found = (
            torch.device("cuda", device)
            if isinstance(device, int)
            else torch.device(device or "cpu")
        )
    except (RuntimeError, TypeError):
        raise ArgumentError(f"{device!r} is not a device; use cpu, cuda or cuda:N") from None
    if found.type != "cuda":
        return torch.device("cpu") if found.type == "cpu" else _usable(found)
    if cuda_lost_to_fork():
        raise DeviceError(f"cannot use {found}: {FORKED}")
    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
        raise DeviceError(f"cannot use {found}: {reason}")
    index = torch.cuda.current_device() if found.index is None else found.index
    if index >= torch.cuda.device_count():
        raise DeviceError(
            f"cannot use {found}: the last GPU is cuda:{torch.cuda.device_count() - 1}"
        )
    return torch.device("cuda", index)


def cuda_lost_to_fork() -> bool:
    import torch

    return bool(torch.cuda._is_in_bad_fork())


def _usable(device: torch.device) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeviceError(f"cannot use {device}: {str(error).partition('.')[0]}") from None


@contextmanager
def device_errors(device: DeviceLike) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # By its text: pinned memory and new contexts fail with other classes than tensors do.
        if isinstance(error, DeviceError) or "out of memory" not in str(error):
            raise
        raise DeviceError(
            f"{device} is out of memory. Use a narrower dtype, write into existing tensors with "
            "into(), or save to files"
        ) from error
