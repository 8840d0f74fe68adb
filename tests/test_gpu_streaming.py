"""The real staging code, against a GPU double that does nothing until it is waited for."""

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.engine.cuda import self_check, streaming
from tests.helpers import assert_identical, bits, load, save_all, state
from tests.lazy_gpu import LazyGpu, LazyStream

SHAPES = {"big": (700, 1001), **{f"small{i}": (i * 37,) for i in range(40)}}
STATES = [
    {**state(k, torch.bfloat16, SHAPES), "ids": torch.arange(99), "step": torch.tensor(k)}
    for k in range(3)
]
WEIGHTS = [0.2, 0.9, -0.1]
EXPECTED = cf.blend(STATES, WEIGHTS).state_dict("fp32")


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_SLOT_BYTES", 1 << 18)


@pytest.fixture
def blend(tmp_path):
    return cf.blend(save_all(tmp_path, STATES), WEIGHTS)


@pytest.mark.usefixtures("small_ring")
def test_files_stream_to_each_sink_in_bounded_memory(blend, lazy_gpu, tmp_path):
    assert_identical(blend.state_dict("fp32"), EXPECTED)
    assert lazy_gpu.launches > 4 * streaming.SLOTS
    assert lazy_gpu.allocated <= streaming.SLOTS << 18
    target = {name: torch.zeros_like(tensor) for name, tensor in EXPECTED.items()}
    blend.into(target)
    assert_identical(target, EXPECTED)
    blend.save(tmp_path / "out", "fp32", max_shard_size="1MB")
    assert_identical(load(tmp_path / "out"), EXPECTED)
    assert lazy_gpu.idle


def test_the_ring_fits_512_mb():
    # A slot doubles once if a window's table outgrows the room left for it.
    assert 2 * streaming.SLOTS * streaming._MAX_SLOT_BYTES <= 512e6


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
    monkeypatch.setattr(
        LazyStream, "synchronize", lambda self: next(waits) == skipped or synchronize(self)
    )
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


def test_the_self_check_passes_the_kernel_and_catches_a_broken_one(emulate):
    self_check.check(LazyGpu(emulate, everything_resident=False))
    with pytest.raises(cf.DeviceError, match="disagrees"):
        self_check.check(LazyGpu(lambda _: None))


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
