"""The real staging code, against a GPU double that does nothing until it is waited for."""

import contextlib
import itertools
import os
import threading

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast import _cpu
from ckpt_fast.engine import backends
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda import ring, self_check
from tests.helpers import assert_identical, bits, load, raw_file, save_all, state
from tests.lazy_gpu import LazyGpu, LazyStream, kernel_of

SHAPES = {"big": (700, 1001), **{f"small{i}": (i * 37,) for i in range(40)}}
STATES = [
    {**state(k, torch.bfloat16, SHAPES), "ids": torch.arange(99), "step": torch.tensor(k)}
    for k in range(3)
]
WEIGHTS = [0.2, 0.9, -0.1]
EXPECTED = cf.blend(STATES, WEIGHTS).state_dict("fp32")


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(ring, "_MAX_SLOT_BYTES", 1 << 18)


@pytest.fixture
def blend(tmp_path):
    return cf.blend(save_all(tmp_path, STATES), WEIGHTS)


@pytest.mark.usefixtures("small_ring")
def test_files_stream_to_each_sink_in_bounded_memory(blend, lazy_gpu, tmp_path):
    assert_identical(blend.state_dict("fp32"), EXPECTED)
    assert lazy_gpu.launches > 4 * ring.SLOTS
    assert lazy_gpu.allocated <= ring.SLOTS << 18
    target = {name: torch.zeros_like(tensor) for name, tensor in EXPECTED.items()}
    blend.into(target)
    assert_identical(target, EXPECTED)
    blend.save(tmp_path / "out", "fp32", max_shard_size="1MB")
    assert_identical(load(tmp_path / "out"), EXPECTED)
    assert lazy_gpu.idle


def test_the_ring_stays_within_512_mb_for_a_larger_input(lazy_gpu, tmp_path):
    size = 600_000_000
    header = {"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    path = raw_file(tmp_path / "sparse.safetensors", header)
    os.truncate(path, path.stat().st_size + size)
    assert not cf.copy(path).state_dict()["x"].any()
    assert 0 < lazy_gpu.allocated <= 512e6


@pytest.mark.usefixtures("small_ring")
def test_a_window_is_filled_while_the_one_before_is_on_its_way(blend, lazy_gpu, monkeypatch):
    """The second fill goes on only once the first window is launched, which one thread cannot do."""
    fills, launched = itertools.count(), threading.Event()
    mix, launch = Host.mix, LazyStream.launch

    def fill(self, work):
        if next(fills) == 1:
            assert launched.wait(20)
        return mix(self, work)

    monkeypatch.setattr(Host, "mix", fill)
    monkeypatch.setattr(LazyStream, "launch", lambda *given: (launch(*given), launched.set()))
    assert_identical(blend.state_dict("fp32"), EXPECTED)
    assert next(fills) > 2


@pytest.mark.usefixtures("small_ring")
def test_the_cpu_route_uploads_through_the_ring(blend, emulate, monkeypatch):
    gpu = LazyGpu(emulate)
    monkeypatch.setattr(backends, "link_to", lambda _: gpu)
    assert_identical(blend.state_dict("fp32"), EXPECTED)
    assert (gpu.launches, len(gpu.streams), gpu.idle) == (0, 1 + ring.SLOTS, True)
    target = {name: tensor.clone() for name, tensor in STATES[1].items()}
    target["big"] = target["big"].T.contiguous().T
    cf.blend([STATES[0], target, STATES[2]], WEIGHTS).into(target)
    assert_identical(target, {name: x.to(target[name].dtype) for name, x in EXPECTED.items()})
    monkeypatch.setattr(LazyStream, "synchronize", lambda _: None)
    spoiled = blend.state_dict("fp32")
    for stream in gpu.streams:
        stream.run_until(stream.queued)
    assert bits(spoiled["big"]) != bits(EXPECTED["big"])


@pytest.mark.parametrize(
    ("dtypes", "kernels"),
    [
        ([torch.bfloat16] * 5, {"sum_bf16"}),
        ([torch.float8_e4m3fn] * 2, {"sum_e4m3"}),
        ([torch.float16] * 6, {"sum_any"}),
        ([torch.float16, torch.float32], {"sum_any"}),
    ],
)
def test_each_job_has_its_own_kernel(dtypes, kernels, lazy_gpu):
    """One fp64 scalar does not send the rest of a model through the kernel for fp64."""
    others = {"scale": torch.tensor(0.5, dtype=torch.float64), "step": torch.tensor(3)}
    models = [{**state(k, dtype, {"w": (99,)}), **others} for k, dtype in enumerate(dtypes)]
    assert_identical(cf.blend(models).state_dict(), cf.blend(models).state_dict(route="cpu"))
    assert set(lazy_gpu.kernels_run) == {*kernels, "sum_wide", "copy_bytes"}


@pytest.mark.usefixtures("small_ring")
def test_a_sweep_uploads_each_input_once(tmp_path, lazy_gpu):
    curve = cf.Curve(save_all(tmp_path, STATES), order=2)
    curve(0.3).state_dict()
    single, lazy_gpu.launches = lazy_gpu.launches, 0
    results = curve.sweep([0.1, 0.3, 0.6, 0.9]).state_dicts()
    assert lazy_gpu.launches == single
    assert_identical(results[1], curve(0.3).state_dict(route="cpu"))


@pytest.mark.usefixtures("small_ring")
def test_resident_anchors_take_one_launch(lazy_gpu):
    assert_identical(cf.blend(STATES, WEIGHTS).state_dict("fp32"), EXPECTED)
    assert lazy_gpu.launches == 1


def blend_an_input_that_is_still_being_written(gpu):
    late = torch.zeros(5000)
    gpu.current.queue(lambda: late.fill_(4))
    return cf.blend([{"x": late}], [0.5]).state_dict()["x"].unique().tolist()


def test_it_waits_for_the_callers_stream(lazy_gpu, monkeypatch):
    assert blend_an_input_that_is_still_being_written(lazy_gpu) == [2]
    monkeypatch.setattr(LazyStream, "wait_for", lambda *_: None)
    assert blend_an_input_that_is_still_being_written(lazy_gpu) == [0]


@pytest.mark.usefixtures("small_ring")
@pytest.mark.parametrize("skipped", [0, 5, -1])
def test_removing_one_wait_spoils_the_result(skipped, blend, lazy_gpu, monkeypatch, tmp_path):
    blend.save(tmp_path / "good", "fp32")
    waits, synchronize = iter(range(10**6)), LazyStream.synchronize
    skipped %= lazy_gpu.waits

    def wait_or_not(stream):
        # Run late, the kernel would find another window's bytes in place of its table.
        stream.pending.clear() if next(waits) == skipped else synchronize(stream)

    monkeypatch.setattr(LazyStream, "synchronize", wait_or_not)
    blend.save(tmp_path / "bad", "fp32")
    assert any(
        bits(tensor) != bits(EXPECTED[name]) for name, tensor in load(tmp_path / "bad").items()
    )


@pytest.mark.usefixtures("small_ring")
def test_a_fault_or_an_interrupt_leaves_no_stream_running(blend, lazy_gpu, tmp_path):
    broken = {**STATES[0], "big": STATES[0]["big"].clone()}
    broken["big"][300, 5] = torch.nan
    with pytest.raises(cf.NonFiniteError, match=r"'big' at \[300, 5\]"):
        cf.blend(save_all(tmp_path / "nan", [STATES[1], broken])).state_dict()
    assert lazy_gpu.idle
    with pytest.raises(ZeroDivisionError):
        blend.save(tmp_path / "out", progress=lambda *_: 1 / 0)
    assert lazy_gpu.idle


@pytest.mark.parametrize("broken", [None, *_cpu.KERNELS])
def test_the_self_check_catches_each_kernel_that_does_nothing(broken, emulate):
    gpu = LazyGpu(lambda record: kernel_of(record) == broken or emulate(record))
    with pytest.raises(cf.DeviceError, match="disagrees") if broken else contextlib.nullcontext():
        self_check.check(gpu)
    assert broken or set(gpu.kernels_run) == set(_cpu.KERNELS)


def test_a_slider_step_is_one_launch_and_no_wait(lazy_gpu, tmp_path):
    curve = cf.Curve(save_all(tmp_path, STATES), [0, 0.3, 0.6], order=2)
    target = {name: torch.zeros_like(tensor) for name, tensor in STATES[0].items()}
    slider, t = curve.bind(target), torch.tensor(0.0)
    before = lazy_gpu.launches, lazy_gpu.waits, lazy_gpu.allocated
    slider.set(t)
    assert (lazy_gpu.launches - 1, lazy_gpu.waits, lazy_gpu.allocated) == before
    t.fill_(0.6)  # read when the kernel runs, as in a replayed graph
    slider.check()
    assert_identical(target, STATES[2])

    slider.set(torch.tensor(0.7))
    with pytest.raises(ValueError, match="outside the anchors"):
        slider.check()
    assert_identical(target, STATES[2])
    slider.check()


def test_a_slider_reports_an_overflow_on_demand(lazy_gpu):
    slider = cf.Curve([{"w": torch.zeros(9)}, {"w": torch.full((9,), 1e6)}]).bind(
        {"w": torch.zeros(9).half()}
    )
    slider.set(0.5)
    slider.set(0.01)
    with pytest.raises(cf.NonFiniteError, match="out of range for float16"):
        slider.check()


def test_binding_again_keeps_the_faults_that_were_pending(lazy_gpu):
    target = {"w": torch.zeros(9).half()}
    slider = cf.Curve([{"w": torch.zeros(9)}, {"w": torch.full((9,), 1e6)}]).bind(target)
    slider.set(0.5)
    target["w"] = torch.zeros(9)
    slider.set(0.25)
    with pytest.raises(cf.NonFiniteError, match="out of range for float16"):
        slider.check()
    slider.check()
    assert target["w"].unique().tolist() == [250_000]
