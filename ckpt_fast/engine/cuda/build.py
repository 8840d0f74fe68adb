"""Finds `_cuda`: the one built at install, the one cached from an earlier use, or a new build."""

from __future__ import annotations

import fcntl
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from ckpt_fast.engine.cuda import toolchain
from ckpt_fast.errors import DeviceError

NO_NVCC = (
    "nvcc was not found. Install the CUDA toolkit, of the major version in torch.version.cuda, and "
    "put nvcc on PATH or set CUDA_HOME"
)


def installed() -> ModuleType | None:
    """The module that setup.py built, unless it is absent or from other sources."""
    try:
        module = importlib.import_module("ckpt_fast._cuda")
    except ImportError:
        return None
    return module if int(toolchain.source_digest(), 16) == module.SOURCE_DIGEST else None


def cache_folder() -> Path:
    import torch
    from torch.utils import cpp_extension

    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST")
    facts = (
        toolchain.source_digest(),
        toolchain.nvcc_flags(),
        arch_list,
        torch.__version__,
        sys.version,
    )
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    return Path(root, f"ckpt_fast-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}")


def load() -> ModuleType:
    if module := installed():
        return module
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "building", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return _cached(folder) or _compile(folder)
    except DeviceError:
        raise
    except (OSError, RuntimeError, ImportError, ValueError) as error:
        lines = str(error).strip().splitlines() or [repr(error)]
        reason = next((line for line in lines if "error" in line or "fatal" in line), lines[-1])
        raise DeviceError(f"the CUDA kernel did not build in {folder}: {reason}") from error


def _cached(folder: Path) -> ModuleType | None:
    spec = importlib.util.spec_from_file_location("_cuda", folder / "_cuda.so")
    if not (folder / "done").exists() or spec is None or spec.loader is None:
        return None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError:
        return None  # the toolkit that it was linked with has gone
    return module


def _compile(folder: Path) -> ModuleType:
    from torch.utils import cpp_extension

    toolkit = toolchain.find_toolkit()
    if toolkit is None:
        raise DeviceError(NO_NVCC)
    print("ckpt_fast: compiling the CUDA kernel; this happens once", file=sys.stderr)
    # torch would wait forever on the lock file of a build that was killed. We hold a real lock.
    for leftover in ("lock", "_cuda.so"):
        (folder / leftover).unlink(missing_ok=True)
    root = toolchain.source_root()
    with toolchain.using(toolkit):
        module: ModuleType = cpp_extension.load(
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
