"""The ways to get the kernels, in the order in which they are tried. All compile one source."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_fast.engine.cuda import self_check, toolchain
from ckpt_fast.engine.cuda.build_cache import built_once
from ckpt_fast.engine.cuda.device import Gpu, Kernels
from ckpt_fast.engine.cuda.driver import DriverKernels
from ckpt_fast.engine.cuda.nvrtc import Nvrtc
from ckpt_fast.errors import DeviceError, listing, unknown

if TYPE_CHECKING:
    import torch


def installed(device: torch.device) -> Kernels:
    """The `_cuda` that setup.py built."""
    try:
        module: Any = importlib.import_module("ckpt_fast._cuda")
    except ImportError as error:
        raise DeviceError(str(error)) from None
    if int(toolchain.source_digest(), 16) != module.SOURCE_DIGEST:
        raise DeviceError("it was built from other sources")
    return module


def with_nvcc(device: torch.device) -> Kernels:
    import torch

    if (toolkit := toolchain.find_toolkit()) is None:
        raise DeviceError("it is not on PATH, nor under CUDA_HOME")
    facts = (
        toolkit,
        (toolkit / "bin" / "nvcc").stat().st_mtime_ns,
        toolchain.nvcc_flags(),
        [os.environ.get(name) for name in ("TORCH_CUDA_ARCH_LIST", "CC", "CXX")],
        torch.__version__,
        sys.version,
    )
    return built_once("nvcc", facts, _import, lambda folder: _build_extension(toolkit, folder))


def _import(folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location("_cuda", folder / "_cuda.so")
    if not os.path.exists(folder / "done") or spec is None or spec.loader is None:
        return None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError:
        return None  # the toolkit that it was linked with has gone
    return module


def _build_extension(toolkit: Path, folder: Path) -> Any:
    from torch.utils import cpp_extension

    # torch would wait forever on the lock file of a build that was killed. We hold a real lock.
    for leftover in ("done", "lock", "_cuda.so"):
        (folder / leftover).unlink(missing_ok=True)
    root = toolchain.source_root()
    with toolchain.using(toolkit):
        module = cpp_extension.load(
            "_cuda",
            [str(root / source) for source in toolchain.SOURCES],
            extra_cflags=toolchain.host_flags(),
            extra_cuda_cflags=toolchain.nvcc_flags(),
            extra_ldflags=toolchain.link_flags(toolkit),
            extra_include_paths=[str(root)],
            build_directory=str(folder),
        )
    (folder / "done").touch()
    return module


def with_nvrtc(device: torch.device) -> Kernels:
    import torch

    if not torch.version.cuda:
        raise DeviceError("this torch is not built for NVIDIA's CUDA")
    major, minor = torch.cuda.get_device_capability(device)
    image = nvrtc_image(Nvrtc(int(torch.version.cuda.partition(".")[0])), 10 * major + minor)
    with torch.cuda.device(device):
        return DriverKernels(image, device.index)


def nvrtc_image(compiler: Nvrtc, capability: int) -> bytes:
    target = compiler.target_for(capability)

    # The driver trusts an image, so its file starts with a digest that shows any damage.
    def read(folder: Path) -> bytes | None:
        stored = (folder / "image").read_bytes() if os.path.exists(folder / "image") else b""
        return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None

    def build(folder: Path) -> bytes:
        image = compiler.compile(target)
        (folder / "image").write_bytes(hashlib.sha256(image).digest() + image)
        return image

    return built_once("NVRTC", (compiler.version, target), read, build)


BUILDS: dict[str, Callable[[torch.device], Kernels]] = {
    "installed": installed,
    "nvcc": with_nvcc,
    "nvrtc": with_nvrtc,
}


def working_gpu(device: torch.device) -> Gpu:
    """The device with the first build that runs on it and passes its check."""
    chosen, reasons = os.environ.get("CKPT_FAST_CUDA_BUILD"), []
    if chosen and chosen not in BUILDS:
        raise unknown("CKPT_FAST_CUDA_BUILD", chosen, BUILDS)
    for name in [chosen] if chosen else BUILDS:
        try:
            gpu = Gpu(device, BUILDS[name](device), name)
            self_check.check(gpu)
            return gpu
        except (RuntimeError, OSError) as error:
            if "out of memory" in str(error) and not isinstance(error, DeviceError):
                raise  # no fault of the build's, and it may pass
            reasons.append(f"{name}: {error}")
    raise DeviceError(f"no build of the CUDA kernels works on {device}:{listing(reasons)}")
