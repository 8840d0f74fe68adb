"""Chooses the back end that runs a table."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import DeviceLike, Settings
from ckpt_fast.engine.tables import AnyStore, Fault, Progress, Work
from ckpt_fast.errors import ArgumentError, DeviceError, warn

if TYPE_CHECKING:
    import torch

    from ckpt_fast.engine.cuda.device import Gpu


class Backend(Protocol):
    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """Run the work to its end, or to its first fault."""


def open_backend(stores: Sequence[AnyStore], settings: Settings) -> Backend:
    """On the CPU route, results reach any other device through torch's copies."""
    gpu = gpu_for(settings)
    if gpu is None:
        return Host(stores, settings)
    from ckpt_fast.engine.cuda.streaming import Streamer

    return Streamer(gpu, stores, settings)


def gpu_for(settings: Settings) -> Gpu | None:
    """The GPU whose kernel does the work, or None for the CPU route. Devices are resolved ones."""
    device = settings.device
    if isinstance(device, str | int) or device.type != "cuda":
        if settings.route == "kernel":
            raise ArgumentError(f"route='kernel' needs a CUDA device, not {device}")
        return None
    import logging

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
    from ckpt_fast.engine.cuda import build, self_check
    from ckpt_fast.engine.cuda.device import Gpu

    try:
        gpu = Gpu(device, build.load())
        self_check.check(gpu)
    except DeviceError as error:
        return error
    return gpu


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
    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
        raise DeviceError(f"cannot use {found}: {reason}")
    index = torch.cuda.current_device() if found.index is None else found.index
    if index >= torch.cuda.device_count():
        raise DeviceError(
            f"cannot use {found}: the last GPU is cuda:{torch.cuda.device_count() - 1}"
        )
    return torch.device("cuda", index)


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
