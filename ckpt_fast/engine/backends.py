"""Chooses the back end that runs a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import DeviceLike, Settings
from ckpt_fast.engine.tables import AnyStore, Fault, Progress, Work
from ckpt_fast.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    import torch


class Backend(Protocol):
    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        """Run the work to its end, or to its first fault."""


def open_backend(stores: Sequence[AnyStore], settings: Settings) -> Backend:
    return Host(stores, settings)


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
        return found
    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
        raise DeviceError(f"cannot use {found}: {reason}")
    index = torch.cuda.current_device() if found.index is None else found.index
    if index >= torch.cuda.device_count():
        raise DeviceError(
            f"cannot use {found}: the last GPU is cuda:{torch.cuda.device_count() - 1}"
        )
    return torch.device("cuda", index)


@contextmanager
def device_errors(device: torch.device) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            f"{device} is out of memory. Use a narrower dtype, write into existing tensors with "
            "into(), or save to files"
        ) from error
