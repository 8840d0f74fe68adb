"""How `_cuda` is compiled. setup.py runs this file too, so it imports nothing from the package."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KERNELS = "cuda/kernel.cu"
SOURCES = ("cuda/bindings.cpp", KERNELS)
# For NVRTC too. An implicit FMA would make the GPU's bytes differ from the CPU's.
LANGUAGE_FLAGS = ("-std=c++17", "--fmad=false")
NVCC_FLAGS = ("-O3", *LANGUAGE_FLAGS)
# For a build on a machine with no GPU. Later GPUs compile the PTX of the last.
_DEFAULT_CAPABILITIES = ((7, 5), (8, 0), (8, 9), (9, 0))


def source_root() -> Path:
    """`csrc`: inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def source_digest() -> str:
    files = sorted(
        path for folder in ("core", "cuda") for path in (source_root() / folder).iterdir()
    )
    content = b"".join(path.read_bytes() for path in files if path.is_file())
    return hashlib.sha256(content + repr(NVCC_FLAGS).encode()).hexdigest()[:16]


def find_toolkit() -> Path | None:
    """The folder whose bin/ holds the real nvcc."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=os.path.join(named, "bin")) if named else None
    nvcc = nvcc or shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return None
    # The one on PATH may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
    here = re.search(r"^#\$ _HERE_=(.+)$", plan.stderr, re.MULTILINE)
    return Path(here[1]).resolve().parent if here else Path(nvcc).resolve().parents[1]


def nvcc_flags() -> list[str]:
    """With the architectures spelled out: torch fails to guess them when it sees no GPU."""
    import torch

    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return list(NVCC_FLAGS)
    visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    numbers = [f"{major}{minor}" for major, minor in sorted(visible or _DEFAULT_CAPABILITIES)]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [
        *NVCC_FLAGS,
        *targets,
        f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}",
    ]


def host_flags() -> list[str]:
    return ["-O2", f"-DCKPT_SOURCE_DIGEST=0x{source_digest()}"]


def link_flags(toolkit: Path) -> list[str]:
    """torch may have loaded another major version of the runtime than the one linked here."""
    return [
        f"-Wl,-rpath,{toolkit / folder}"
        for folder in ("lib64", "lib")
        if (toolkit / folder).is_dir()
    ]


@contextmanager
def using(toolkit: Path) -> Iterator[None]:
    """Point torch's extension builder at this toolkit and at our ninja, for a while."""
    import ninja
    from torch.utils import cpp_extension

    home, path = cpp_extension.CUDA_HOME, os.environ.get("PATH", "")
    cpp_extension.CUDA_HOME = str(toolkit)
    os.environ["PATH"] = os.pathsep.join([path, ninja.BIN_DIR])
    try:
        yield
    finally:
        cpp_extension.CUDA_HOME, os.environ["PATH"] = home, path
