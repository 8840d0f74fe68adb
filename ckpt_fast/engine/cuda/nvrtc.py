"""Compiles the kernels with NVRTC, which every CUDA build of torch brings, and needs no toolkit."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ckpt_fast.engine.cuda import toolchain
from ckpt_fast.errors import DeviceError


class Nvrtc:
    def __init__(self, major: int) -> None:
        self._library = _open(f"libnvrtc.so.{major}")
        self._library.nvrtcGetErrorString.restype = c_char_p
        numbers = c_int(), c_int()
        self._call("nvrtcVersion", *map(byref, numbers))
        self.version = ".".join(str(number.value) for number in numbers)

    def target_for(self, capability: int) -> str:
        """Machine code, or for a card newer than this compiler, PTX that its driver compiles."""
        self._call("nvrtcGetNumSupportedArchs", byref(count := c_int()))
        self._call("nvrtcGetSupportedArchs", known := (c_int * count.value)())
        if capability < min(known):
            raise DeviceError(f"NVRTC {self.version} cannot compile for sm_{capability}")
        nearest = max(number for number in known if number <= capability)
        return f"sm_{nearest}" if nearest == capability else f"compute_{nearest}"

    def compile(self, target: str) -> bytes:
        root = toolchain.source_root()
        source, program = (root / toolchain.KERNELS).read_bytes(), c_void_p()
        flags = [*toolchain.LANGUAGE_FLAGS, "-default-device", f"-arch={target}", f"-I{root}"]
        self._call("nvrtcCreateProgram", byref(program), source, b"kernel.cu", 0, None, None)
        try:
            options = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
            if self._library.nvrtcCompileProgram(program, len(flags), options):
                raise RuntimeError(self._output(program, "ProgramLog").decode(errors="replace"))
            return self._output(program, "CUBIN" if target.startswith("sm_") else "PTX")
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        self._call(f"nvrtcGet{kind}Size", program, byref(size := c_size_t()))
        self._call(f"nvrtcGet{kind}", program, output := ctypes.create_string_buffer(size.value))
        return output.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name}: {self._library.nvrtcGetErrorString(status).decode()}")


def _open(name: str) -> ctypes.CDLL:
    """The library from NVIDIA's wheels, or else from wherever the system finds it, as under conda."""
    wheels = (path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{name}"))
    try:
        if (path := next(wheels, None)) is None:
            return ctypes.CDLL(name)
        # NVRTC opens this by its bare name, which some wheels leave it unable to find.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"NVRTC was not found: {error}") from None
