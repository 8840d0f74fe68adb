"""The few things that the back end asks of a GPU, done through torch. Tests put a double here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.engine.tables import AnyStore, Bytes, Records
from ckpt_fast.errors import DeviceError
from ckpt_fast.formats.state_dicts import is_plain
from ckpt_fast.tensors.catalog import Store

if TYPE_CHECKING:
    import torch

_UPLOAD_BYTES = 32 << 20


class Kernels(Protocol):
    """A build of the kernels, by nvcc or by NVRTC."""

    def launch(self, record: bytes, device: int, stream: int, /) -> None:
        """Queue a `Launch` of csrc/core/launch.h on the current device, or raise RuntimeError."""


class Gpu:
    """Without `kernels` it can only copy, which is all that the CPU route needs."""

    def __init__(
        self, device: torch.device, kernels: Kernels | None = None, build: str = ""
    ) -> None:
        self.device, self.kernels, self.build = device, kernels, build

    def address_of(self, store: AnyStore | Store) -> int:
        """0 unless the store's bytes lie in order on this device."""
        import torch

        here = (
            isinstance(store, torch.Tensor)
            and store.is_cuda
            and store.get_device() == self.device.index
        )
        return store.data_ptr() if here and is_plain(store) else 0  # type: ignore[union-attr,arg-type]

    def pinned(self, size: int) -> torch.Tensor:
        import torch

        # Pinning creates a context on the current device, which may not be this one.
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def allocate(self, size: int) -> torch.Tensor:
        """Memory that work queued on the current stream may still be using."""
        import torch

        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def new_stream(self) -> Stream:
        import torch

        return Stream(self, torch.cuda.Stream(self.device))

    def current_stream(self) -> Stream:
        import torch

        return Stream(self, torch.cuda.current_stream(self.device.index))

    def synchronize(self) -> None:
        """Wait for every stream, since a graph may be replayed on one that we never saw."""
        import torch

        torch.cuda.synchronize(self.device)


class Stream:
    def __init__(self, gpu: Gpu, stream: torch.cuda.Stream) -> None:
        self._gpu, self._stream = gpu, stream
        self.handle: int = stream.cuda_stream

    def wait_for(self, other: Stream) -> None:
        self._stream.wait_stream(other._stream)

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Queue a copy to each target from its source."""
        import torch

        # The buffers may have been made in inference mode, and be used outside it.
        with (
            torch.cuda.device(self._gpu.device.index),
            torch.cuda.stream(self._stream),
            torch.inference_mode(),
        ):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def launch(self, records: Iterable[bytes]) -> None:
        import torch

        device, kernels = self._gpu.device, self._gpu.kernels
        assert kernels is not None
        try:
            with torch.cuda.device(index := device.index):
                for record in records:
                    kernels.launch(record, index, self.handle)
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise  # as torch's own are raised: it is no fault of the kernel's, and may pass
            raise DeviceError(f"the CUDA kernel did not start on {device}: {error}") from None

    def keep_alive(self, tensor: torch.Tensor) -> None:
        """If the tensor is freed, its memory is not reused until this stream has finished with it."""
        tensor.record_stream(self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()


def is_capturing() -> bool:
    """Whether work on the current stream is going into a CUDA graph, where nothing may wait."""
    import torch

    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def extents_on(gpu: Gpu, stores: Sequence[AnyStore]) -> Records:
    """The address and size of each store on the device; both 0 if a kernel cannot address it."""
    extents = np.zeros(len(stores), _cpu.EXTENT)
    extents["address"] = addresses = [*map(gpu.address_of, stores)]
    extents["size"] = [store.nbytes if at else 0 for store, at in zip(stores, addresses)]  # type: ignore[union-attr]
    return extents


def upload(gpu: Gpu, values: Bytes) -> torch.Tensor:
    """A copy on the device, which is whole when this returns."""
    device, stream = gpu.allocate(len(values)), gpu.current_stream()
    host = gpu.pinned(min(len(values), _UPLOAD_BYTES))
    for start in range(0, len(values), _UPLOAD_BYTES):
        part = values[start : start + _UPLOAD_BYTES]
        host.numpy()[: len(part)] = part
        stream.copy([(device[start : start + len(part)], host[: len(part)])])
        stream.synchronize()
    return device


def editable(record: bytes) -> Records:
    """A launch whose fields can be set."""
    return np.frombuffer(bytearray(record), _cpu.LAUNCH)[0]
