"""Loads and launches compiled kernels through the CUDA driver."""

from __future__ import annotations

import ctypes
import struct
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from ckpt_fast import _cpu

_KERNEL_AND_BLOCKS = struct.Struct("qq")  # how a launch record starts


class DriverKernels:
    """The kernels of one cubin or PTX text, on one device, for the life of the process."""

    def __init__(self, image: bytes, device: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, *[c_void_p] * 3]
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(handle := c_int()), device)
        # The primary context is the one that torch works in.
        self._context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", byref(module := c_void_p()), image)
        self._functions = [c_void_p() for _ in _cpu.KERNELS]
        for function, name in zip(self._functions, _cpu.KERNELS):
            self._call("cuModuleGetFunction", byref(function), module, f"ckpt_{name}".encode())

    def launch(self, record: bytes, device: int, stream: int, /) -> None:
        kernel, blocks = _KERNEL_AND_BLOCKS.unpack_from(record)
        # A thread has no context until its first call that needs one, and the driver binds none.
        self._call("cuCtxSetCurrent", self._context)
        shape, arguments = (blocks, 1, 1, _cpu.BLOCK_THREADS, 1, 1), byref(c_char_p(record))
        self._call("cuLaunchKernel", self._functions[kernel], *shape, 0, stream, arguments, None)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            self._driver.cuGetErrorString(status, byref(text := c_char_p()))
            raise RuntimeError(f"{name}: {(text.value or b'error %d' % status).decode()}")
