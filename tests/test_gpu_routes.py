"""Choosing between the kernel and the CPU route, and what only a real GPU can show."""

import logging
import shutil

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.engine import backends
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda import build, toolchain
from ckpt_fast.engine.cuda.streaming import Streamer
from ckpt_fast.engine.settings import Settings
from tests.conftest import NO_GPU
from tests.helpers import assert_identical, cli, load, save_all, state
from tests.lazy_gpu import LazyGpu

STATES = [state(k, torch.bfloat16, {"big": (3000, 3001), "small": (5,)}) for k in range(3)]


def backend(route, device="cuda:0"):
    return backends.open_backend([], Settings(device=torch.device(device), route=route))


def test_the_kernel_is_the_default(emulate, monkeypatch, caplog):
    monkeypatch.setattr(backends, "open_gpu", lambda _: LazyGpu(emulate))
    with caplog.at_level(logging.DEBUG, "ckpt_fast"):
        kinds = [type(backend(route)) for route in ("auto", "kernel", "cpu")]
    assert kinds == [Streamer, Streamer, Host]
    assert caplog.messages == [f"route to cuda:0: {route}" for route in ("kernel", "kernel", "cpu")]
    assert type(backend("auto", "mps")) is Host
    with pytest.raises(ValueError, match="needs a CUDA device"):
        backend("kernel", "cpu")


def test_without_nvcc_it_takes_the_cpu_route_and_says_so_once(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "open_gpu", backends.open_gpu.__wrapped__)
    monkeypatch.setattr(build, "installed", lambda: None)
    monkeypatch.setattr(toolchain, "find_toolkit", lambda: None)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    with pytest.warns(cf.CheckpointWarning, match="mixing on the CPU.*nvcc was not found") as notes:
        assert [type(backend("auto")) for _ in range(2)] == [Host, Host]
    assert len(notes) == 1
    with pytest.raises(cf.DeviceError, match="nvcc was not found"):
        backend("kernel")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_wrapper_script_leads_to_the_real_toolkit(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {shutil.which("nvcc")} "$@"\n')
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert (toolchain.find_toolkit() / "nvvm").is_dir()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there(tmp_path):
    paths = save_all(tmp_path, [state(0)])
    with pytest.raises(cf.DeviceError, match="cannot use cuda"):
        cf.neighbor_interpolate_states(paths, 1, "cuda", torch.float16)
    assert (
        "cannot use cuda"
        in cli("blend", *paths, "-o", tmp_path / "x", "--device", "cuda", ok=False).stderr
    )


def test_out_of_memory_is_explained(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("ckpt_fast.blending.loading.new_tensors", exhausted)
    with pytest.raises(cf.DeviceError, match="out of memory. Use a narrower dtype"):
        cf.blend([state(0)]).state_dict()


def test_doctor():
    report = cli("doctor").stdout
    assert torch.__version__ in report
    assert all(f"{isa} passed" in " ".join(report.split()) for isa in cf._cpu.isas())


@NO_GPU
@pytest.mark.parametrize("route", ["kernel", "cpu"])
@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_each_route_on_each_cuda_device(route, index, tmp_path, caplog):
    blend = cf.blend(save_all(tmp_path, STATES), [0.2, 0.9, -0.1])
    with caplog.at_level(logging.DEBUG, "ckpt_fast"):
        result = blend.state_dict(device=index, route=route)
        blend.save(tmp_path / "out", device=index, route=route)
    assert set(caplog.messages) == {f"route to cuda:{index}: {route}"}
    assert result["big"].device == torch.device("cuda", index)
    assert_identical(result, blend.state_dict())
    assert_identical(load(tmp_path / "out"), result)


@NO_GPU
def test_cuda_work_is_ordered_with_a_busy_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros(10**7, device="cuda")
        torch.cuda._sleep(10**9)
        late.fill_(4)
        assert cf.blend([{"x": late}], [0.5]).state_dict(device="cuda")["x"].unique().tolist() == [
            2
        ]


@NO_GPU
def test_a_slider_step_replays_in_a_cuda_graph():
    curve, t = cf.Curve(STATES, order=2), torch.zeros((), device="cuda", dtype=torch.float64)
    target = {name: torch.zeros_like(tensor, device="cuda") for name, tensor in STATES[0].items()}
    slider, graph = curve.bind(target, route="kernel"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slider.set(t)
    for point in (0.3, 0.5, 0.9):
        t.fill_(point)
        graph.replay()
        assert_identical(target, curve(point).state_dict())
    slider.check()


@NO_GPU
def test_a_slider_over_cpu_and_cuda_tensors():
    curve = cf.Curve(STATES, order=2)
    target = {"big": STATES[0]["big"].cuda(), "small": STATES[0]["small"].clone()}
    curve.bind(target).set(0.3)
    assert_identical(target, curve(0.3).state_dict())
