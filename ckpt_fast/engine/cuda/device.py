"""The few things that the back end asks of a GPU, done through torch. Tests put a double here."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from ckpt_fast.engine.tables import AnyStore, Records
from ckpt_fast.errors import DeviceError
from ckpt_fast.formats.tensors import is_plain

if TYPE_CHECKING:
    import torch


class Gpu:
    def __init__(self, device: torch.device, module: ModuleType) -> None:
        self.device, self._module = device, module

    def address_of(self, store: AnyStore) -> int:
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

        return Stream(self, torch.cuda.current_stream(self.device))


class Stream:
    def __init__(self, gpu: Gpu, stream: torch.cuda.Stream) -> None:
        self._gpu, self._stream = gpu, stream

    def wait_for(self, other: Stream) -> None:
        self._stream.wait_stream(other._stream)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        import torch

        # The buffers may have been made in inference mode, and be used outside it.
        with (
            torch.cuda.device(self._gpu.device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(),
        ):
            target.copy_(source, non_blocking=True)

    def launch(self, record: Records) -> None:
        import torch

        device = self._gpu.device
        try:
            with torch.cuda.device(device):
                self._gpu._module.launch(record.tobytes(), device.index, self._stream.cuda_stream)
        except RuntimeError as error:
            raise DeviceError(f"the CUDA kernel did not start on {device}: {error}") from None

    def keep_alive(self, tensor: torch.Tensor) -> None:
        """If the tensor is freed, its memory is not reused until this stream has finished with it."""
        tensor.record_stream(self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    @property
    def handle(self) -> int:
        return int(self._stream.cuda_stream)
