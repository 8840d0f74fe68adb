"""Choosing between the kernel and the CPU route, and what only a real GPU can show."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.engine import backends
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda import build
from ckpt_fast.engine.cuda.streaming import Streamer
from ckpt_fast.engine.cuda.uploading import Uploader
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
    assert kinds == [Streamer, Streamer, Uploader]
    assert caplog.messages == [f"route to cuda:0: {route}" for route in ("kernel", "kernel", "cpu")]
    assert type(backend("auto", "mps")) is Host
    with pytest.raises(ValueError, match="needs a CUDA device"):
        backend("kernel", "cpu")


def test_with_no_build_it_takes_the_cpu_route_and_says_so_once(monkeypatch):
    def absent(_):
        raise cf.DeviceError("it is not here")

    monkeypatch.setattr(backends, "open_gpu", backends.open_gpu.__wrapped__)
    monkeypatch.setattr(build, "BUILDS", {"nvcc": absent})
    monkeypatch.delenv("CKPT_FAST_CUDA_BUILD", raising=False)
    with pytest.warns(
        cf.CheckpointWarning, match="(?s)mixing on the CPU.*nvcc: it is not"
    ) as notes:
        assert [type(backend("auto")) for _ in range(2)] == [Uploader, Uploader]
    assert len(notes) == 1
    with pytest.raises(cf.DeviceError, match="nvcc: it is not here"):
        backend("kernel")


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

    monkeypatch.setattr("ckpt_fast.engine.memory.new_tensors", exhausted)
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


def overflowing_slider(target, **options):
    return cf.Curve([{"w": torch.zeros(9)}, {"w": torch.full((9,), 1e6)}]).bind(target, **options)


@NO_GPU
@pytest.mark.parametrize("rebound", [False, True])
def test_check_sees_a_cuda_graph_replayed_on_a_side_stream(rebound):
    target, t = {"w": torch.zeros(9, device="cuda").half()}, torch.full((), 0.5, device="cuda")
    slider, graph = overflowing_slider(target), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slider.set(t)
    if rebound:  # the graph goes on writing the old tensor, and needs the old table
        target["w"] = torch.zeros(9, device="cuda")
        slider.set(0.1)
    slider.check()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()
    with pytest.raises(cf.NonFiniteError, match="out of range for float16"):
        slider.check()


@NO_GPU
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("route", "step", "moved", "cause"),
    [("cpu", 1, False, "mixed by the CPU"), ("auto", 2, False, "gaps"), ("auto", 1, True, "moved")],
)
def test_a_cuda_step_that_must_wait_refuses_capture(route, step, moved, cause):
    target, t = {"w": torch.zeros(9 * step, device="cuda")[::step]}, torch.zeros((), device="cuda")
    slider = overflowing_slider(target, route=route)
    if moved:
        target["w"] = target["w"].clone()
    with pytest.raises(cf.DeviceError, match=cause), torch.cuda.graph(torch.cuda.CUDAGraph()):
        slider.set(t)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("first", "cause"), [(0, "several GPUs"), (1, "another GPU")])
def test_a_cuda_graph_never_captures_part_of_a_step(first, cause):
    curve = cf.Curve([{name: torch.full((9,), k) for name in "ab"} for k in (0.0, 1.0)])
    slider = curve.bind({"a": torch.zeros(9).cuda(first), "b": torch.zeros(9).cuda(1)})
    with pytest.raises(cf.DeviceError, match=cause), torch.cuda.graph(torch.cuda.CUDAGraph()):
        slider.set(0.5)


@NO_GPU
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_cuda_call_inside_a_capture_does_not_spoil_later_ones():
    target = {"w": torch.zeros(9, device="cuda")}
    backends.open_gpu.cache_clear()
    with (
        pytest.raises(cf.DeviceError, match="only `set`"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        overflowing_slider(target)
    overflowing_slider(target, route="kernel").set(1)
    assert target["w"].unique().tolist() == [1e6]


@NO_GPU
def test_a_cuda_launch_that_runs_out_of_memory_is_tried_again(monkeypatch):
    class Exhausted:
        def launch(self, *_):
            raise RuntimeError("out of memory")

    backends.open_gpu.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(build, "BUILDS", dict.fromkeys(build.BUILDS, lambda _: Exhausted()))
        with pytest.raises(cf.DeviceError, match="cuda:0 is out of memory"):
            overflowing_slider({"w": torch.zeros(9, device="cuda:0")})
    assert backends.open_gpu(torch.device("cuda:0")).build in build.BUILDS


@NO_GPU
def test_a_cuda_slider_is_restored_after_its_last_step_and_then_raises():
    target = {"w": torch.ones(9, device="cuda").half()}

    def step_late():
        with overflowing_slider(target) as slider, torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            slider.set(0.5)

    with pytest.raises(cf.NonFiniteError):
        step_late()
    torch.cuda.synchronize()
    assert target["w"].unique().tolist() == [1]


@NO_GPU
@pytest.mark.parametrize("route", ["kernel", "cpu"])
def test_a_pinned_input_is_read_after_its_cuda_download(route):
    source, pinned = torch.full((999,), 4.0, device="cuda"), torch.zeros(999).pin_memory()
    blend = cf.blend([{"x": pinned}], [0.5])
    blend.state_dict(device="cuda", route=route)  # the first use of a GPU waits anyway
    torch.cuda._sleep(10**8)
    pinned.copy_(source, non_blocking=True)
    assert blend.state_dict(device="cuda", route=route)["x"].unique().tolist() == [2]


def test_windows_are_filled_when_no_thread_can_start(lazy_gpu, monkeypatch, tmp_path):
    def refuse(*_):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    blend = cf.blend(save_all(tmp_path, STATES[:2]))
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor.submit", refuse)
    assert_identical(blend.state_dict(), blend.state_dict(route="cpu"))
    assert lazy_gpu.launches > 1


@pytest.mark.parametrize("cuda", ["pretended", pytest.param("real", marks=NO_GPU)])
def test_saving_on_cuda_through_a_fork_pool(cuda, tmp_path, monkeypatch):
    if cuda == "real":
        torch.zeros(1, device="cuda")
    else:
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    blend = cf.blend(save_all(tmp_path, [state(0), state(1)]))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with pytest.warns(cf.CheckpointWarning, match="workers mixed on the CPU.*spawn"):
            blend.save(tmp_path / "out", device="cuda", executor=pool)
        with pytest.raises(cf.DeviceError, match="forked.*spawn"):
            blend.save(tmp_path / "refused", device="cuda", route="kernel", executor=pool)
        blend.save(tmp_path / "unremarked", device=torch.device("cpu"), executor=pool)
    assert_identical(load(tmp_path / "out"), blend.state_dict())
