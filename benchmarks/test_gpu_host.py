"""What GPU work costs the calling thread. The GPU here does nothing, so any machine can time it."""

import functools
import statistics
import time

import pytest
import torch

import ckpt_fast as cf
from benchmarks.measuring import Seconds
from benchmarks.report import duration
from benchmarks.workloads import AT, anchors
from ckpt_fast.engine.cpu import Host

SECTION = "The host's share of GPU work, without torch's and the driver's calls"


class IdleGpu:
    """It is its own stream. Every tensor counts as on the device."""

    handle = 0

    def __init__(self):
        self.launches = self.buffers = 0
        self._kept = functools.cache(lambda size, _: torch.zeros(size, dtype=torch.uint8))

    def allocate(self, size):
        """As with torch's allocators, a later call gets the buffers of an earlier one."""
        self.buffers += 1
        return self._kept(size, self.buffers)

    pinned = allocate

    def address_of(self, store):
        return store.data_ptr() if isinstance(store, torch.Tensor) else 0

    def launch(self, records):
        self.launches += 1

    def _itself(self, *_):
        return self

    new_stream = current_stream = wait_for = copy = keep_alive = synchronize = _itself


@pytest.fixture
def gpu(monkeypatch):
    idle = IdleGpu()
    monkeypatch.setattr("ckpt_fast.engine.backends.gpu_for", lambda _: idle)
    return idle


@pytest.mark.parametrize("inputs", [1, 5])
def test_planning_a_stream(inputs, gpu, compare, monkeypatch):
    def load():
        gpu.launches, gpu.buffers, start = 0, 0, time.thread_time()
        blend.state_dict("fp16")
        return Seconds(time.thread_time() - start)

    def check(_):
        assert gpu.launches > 20 * inputs

    blend = cf.blend(anchors("large")[:inputs])
    beside_fills = statistics.median(load().value for _ in range(5))
    monkeypatch.setattr(Host, "mix", lambda *_: None)
    row = compare(f"Planning a stream of {inputs} x large", load, check, {}, rounds=9)
    row.remark = "target 4 ms; " * (inputs == 1) + (
        f"{gpu.launches} windows; {duration(beside_fills)} while other threads fill them"
    )


def test_a_slider_step(gpu, compare):
    def steps():
        start = time.perf_counter()
        for _ in range(100):
            slider.set(0.5)
        return Seconds((time.perf_counter() - start) / 100)

    def check(_):
        assert gpu.launches >= 100

    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(500)))
    slider = cf.Curve([model.state_dict()] * 5, AT, 3).bind(model)
    row = compare("Slider step, a module of 1,000 tensors", steps, check, {}, rounds=9)
    row.remark = "target 0.1 ms"
