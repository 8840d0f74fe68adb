"""The command that checks an installation."""

from __future__ import annotations

import os
import platform
from typing import Any

import typer

from ckpt_fast import _cpu
from ckpt_fast.cli.terminal import print_table
from ckpt_fast.engine import backends, settings
from ckpt_fast.errors import DeviceError
from ckpt_fast.methods.curve import Curve
from ckpt_fast.version import VERSION

_PASSED = "passed"


def doctor() -> None:
    """Show versions and back ends, and check each back end against the scipy reference."""
    from importlib import metadata
    from unittest import mock

    import torch

    from ckpt_fast.engine.cuda import build_cache

    versions = [
        ("ckpt_fast", VERSION),
        ("python", platform.python_version()),
        ("torch", torch.__version__),
    ]
    versions += [(name, metadata.version(name)) for name in ("numpy", "scipy", "safetensors")]
    processor = f"{settings.isa()}, {settings.thread_count()} threads"
    print_table([*versions, ("cpu", processor), ("cuda", _cuda_state())], indent="")
    checks, unavailable = [], []
    for isa in _cpu.isas():
        with mock.patch.dict(os.environ, CKPT_FAST_ISA=isa):
            checks.append((isa, _check()))
    build_cache.forget_failures()
    for index in range(torch.cuda.device_count()):
        name = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        checks.append((f"{name}, CPU route", _check(device=index, route="cpu")))
        with backends.device_errors(name):
            gpu = backends.open_gpu(torch.device("cuda", index))
        if isinstance(gpu, DeviceError):
            unavailable.append(str(gpu))
            checks.append((f"{name}, kernel", "unavailable"))
        else:
            checks.append((f"{name}, kernel ({gpu.build})", _check(device=index, route="kernel")))
    print("self-check")
    print_table(checks)
    for reason in unavailable:
        print(reason)
    if any(outcome != _PASSED for _, outcome in checks):
        raise typer.Exit(1)


def _cuda_state() -> str:
    import torch

    if not torch.version.cuda:
        return "this torch is built without CUDA. To use a GPU, install a CUDA build of torch"
    return f"torch has CUDA {torch.version.cuda} and sees {torch.cuda.device_count()} GPUs"


def _check(**options: Any) -> str:
    import torch

    from ckpt_fast import reference

    generator = torch.Generator().manual_seed(0)
    kinds = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn
    anchors = [{"w": torch.randn(70_001, generator=generator).to(kind)} for kind in kinds]
    curve = Curve(anchors, order=3)
    weights = reference.bspline_weights(curve.at, 0.4, 3)
    exact = reference.blend(anchors, weights)["w"]
    for dtype in kinds:
        error = (curve(0.4).state_dict(dtype, **options)["w"].cpu().double() - exact).abs()
        if not (error <= reference.error_bound(anchors, weights, "w", dtype)).all():
            return f"FAILED: {dtype} is off by up to {error.max():.3g}"
    return _PASSED
