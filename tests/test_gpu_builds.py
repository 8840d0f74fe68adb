"""The builds of the CUDA kernels: which is chosen, what is cached, and the code that they give."""

import os
import shutil
import subprocess
import time

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast import _cpu
from ckpt_fast.engine.cuda import build, build_cache, toolchain
from ckpt_fast.engine.cuda.nvrtc import Nvrtc
from tests.conftest import NO_GPU
from tests.helpers import assert_identical, cli, load, save_all, state
from tests.lazy_gpu import LazyGpu
from tests.machine_code import kernels_in

NEEDS_NVCC = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def nvrtc():
    try:
        return Nvrtc(int((torch.version.cuda or "13").partition(".")[0]))
    except cf.DeviceError as error:
        pytest.skip(str(error))


class Compiler:
    """Stands in for NVRTC, and counts its runs."""

    version, runs, failure = "1.0", 0, None

    def target_for(self, capability):
        return f"sm_{capability}"

    def compile(self, target):
        self.runs += 1
        if self.failure:
            raise self.failure
        return target.encode()


def test_a_build_that_does_not_fit_or_is_wrong_gives_way(emulate, monkeypatch):
    def misfit(_):
        raise RuntimeError("no kernel image is available for execution on the device")

    builds = {"installed": lambda _: misfit, "nvcc": lambda _: len, "nvrtc": lambda _: emulate}
    monkeypatch.setattr(build, "BUILDS", builds)
    monkeypatch.setattr(build, "Gpu", lambda device, kernels, name: LazyGpu(kernels))
    monkeypatch.delenv("CKPT_FAST_CUDA_BUILD", raising=False)
    assert build.working_gpu("cuda:0").emulate is emulate
    del builds["nvrtc"]
    with pytest.raises(cf.DeviceError, match="installed: no kernel image.*\n  nvcc: it disagrees"):
        build.working_gpu("cuda:0")
    monkeypatch.setenv("CKPT_FAST_CUDA_BUILD", "nvc")
    with pytest.raises(ValueError, match="Did you mean 'nvcc'"):
        build.working_gpu("cuda:0")


def test_an_image_is_compiled_once_for_each_card_unless_it_is_damaged(cache):
    compiler = Compiler()
    images = [build.nvrtc_image(compiler, capability) for capability in (90, 80, 90)]
    assert (images, compiler.runs) == ([b"sm_90", b"sm_80", b"sm_90"], 2)
    for path in cache.glob("*/image"):
        path.write_bytes(path.read_bytes()[:-1])
    assert (build.nvrtc_image(compiler, 90), compiler.runs) == (b"sm_90", 3)


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("not a folder")
    assert build.nvrtc_image(Compiler(), 90) == b"sm_90"


def test_a_failed_build_is_remembered_for_a_day_or_until_doctor_runs(cache):
    compiler = Compiler()
    compiler.failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        build.nvrtc_image(compiler, 90)
    compiler.failure = RuntimeError("a note\nkernel.cu(1): error: it is broken\n1 fault")

    def runs_after_a_failure():
        with pytest.raises(cf.DeviceError, match="error: it is broken"):
            build.nvrtc_image(compiler, 90)
        return compiler.runs

    assert [runs_after_a_failure(), runs_after_a_failure()] == [2, 2]
    os.utime(next(cache.glob("*/failed")), (0, time.time() - 25 * 3600))
    assert [runs_after_a_failure(), runs_after_a_failure()] == [3, 3]
    build_cache.forget_failures()
    assert runs_after_a_failure() == 4


def test_a_card_newer_than_nvrtc_gets_ptx(nvrtc):
    assert nvrtc.target_for(90) == "sm_90"
    assert nvrtc.target_for(990).startswith("compute_")
    with pytest.raises(cf.DeviceError, match="cannot compile for sm_20"):
        nvrtc.target_for(20)


@NEEDS_NVCC
def test_a_wrapper_script_leads_to_the_real_toolkit(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {shutil.which("nvcc")} "$@"\n')
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert (toolchain.find_toolkit() / "nvvm").is_dir()


@pytest.fixture(scope="module", params=[pytest.param("nvcc", marks=NEEDS_NVCC), "nvrtc"])
def kernels(request, tmp_path_factory):
    """The kernels as compiled for an H100."""
    cubin, root = tmp_path_factory.mktemp("code") / "kernel.cubin", toolchain.source_root()
    if request.param == "nvrtc":
        cubin.write_bytes(request.getfixturevalue("nvrtc").compile("sm_90"))
    else:
        options = [*toolchain.NVCC_FLAGS, f"-I{root}", "-cubin", "-arch=sm_90", "-o", cubin]
        subprocess.run(["nvcc", *options, root / toolchain.KERNELS], check=True)
    return kernels_in(cubin)


def test_every_kernel_is_compiled(kernels):
    assert sorted(kernels) == sorted(_cpu.KERNELS)


# An H100's multiprocessor needs 32 KB of loads in flight or more, and at the rate of its memory can
# issue 10 instructions for each byte moved: 5, if all were of the kinds that run at half rate.
@pytest.mark.parametrize(
    ("kernel", "threads", "most_per_byte"),
    [
        ("sum_f32", 1024, 3.5),
        ("sum_bf16", 1024, 4),
        ("sum_f16", 1024, 4),
        ("sum_e4m3", 768, 5),
        ("sum_e5m2", 768, 5),
    ],
)
def test_the_sums_can_keep_up_with_memory(kernel, threads, most_per_byte, kernels):
    wide = [loop for loop in kernels[kernel].loops if loop.bytes_loaded >= 48]
    # One for each number of inputs, and a copy.
    assert sorted(loop.bytes_loaded for loop in wide) == [48, 64, 64, 64, 64, 80]
    assert kernels[kernel].registers * threads <= 65536
    for loop in wide:
        assert loop.bytes_in_flight * threads >= 36 * 1024
        assert loop.instructions_per_byte <= most_per_byte


@NO_GPU
@pytest.mark.parametrize("name", [pytest.param("nvcc", marks=NEEDS_NVCC), "nvrtc"])
def test_each_cuda_build_gives_the_cpus_bytes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_FAST_CUDA_BUILD", name)
    paths = save_all(tmp_path, [state(k, torch.bfloat16) for k in range(2)])
    cli(
        "blend", *paths, "-o", tmp_path / "gpu.safetensors", "--device", "cuda", "--route", "kernel"
    )
    assert_identical(load(tmp_path / "gpu.safetensors"), cf.blend(paths).state_dict())
