import statistics
import subprocess
import sys
import time
import timeit

import pytest
import torch
from safetensors.torch import load_file

import ckpt_fast as cf
from benchmarks import baselines
from benchmarks.measuring import Seconds, assert_blend, assert_equal, read_through
from benchmarks.report import duration
from benchmarks.workloads import AT, anchors
from ckpt_fast import reference

SECTION = "Interpolation in memory"
BF16 = torch.bfloat16
CUBIC, NEIGHBOR = reference.bspline_weights(AT, 0.5, 3), [0, 0.5, 0.5, 0, 0]
SIZES = ["large", "adapter", "tiny"]


def test_copy_bandwidth(compare):
    source, target = torch.rand(190_000_000), torch.ones(190_000_000)
    row = compare(
        "Copy 760 MB between warm buffers",
        lambda: cf.copy({"x": source}).into({"x": target}),
        lambda _: assert_equal({"x": target}, {"x": source}),
        {"torch": lambda: target.copy_(source)},
    )
    rate = 2 * source.nbytes / min(row.seconds, row.baselines["torch"])
    row.remark = f"the machine copies {rate / 1e9:.0f} GB/s, reads plus writes"


@pytest.mark.parametrize(
    ("size", "plain", "best"), [("large", 50, 3), ("adapter", 50, 3), ("tiny", 20, 10)]
)
def test_cubic(size, plain, best, compare):
    paths = anchors(size)
    compare(
        f"Cubic drop-in, 5 anchors, {size}",
        lambda: cf.bspline_interpolate_states(paths, 0.5, AT, "cpu", BF16),
        lambda result: assert_blend(result, paths, CUBIC),
        {
            "plain": lambda: reference.bspline_interpolate_states(paths, 0.5, AT, "cpu", BF16),
            "torch": lambda: baselines.weighted_sum(paths, CUBIC, BF16),
        },
        {"plain": plain, "torch": best},
        charted=size == "large",
    )


@pytest.mark.parametrize(
    ("size", "plain", "best"), [("large", 4, 2), ("adapter", 4, 2), ("tiny", 5, 5)]
)
def test_neighbor(size, plain, best, compare):
    paths = anchors(size)
    compare(
        f"Neighbor drop-in, {size}",
        lambda: cf.neighbor_interpolate_states(paths, 0.5, "cpu", BF16),
        lambda result: assert_blend(result, paths, NEIGHBOR),
        {
            "plain": lambda: reference.plain_lerp(*paths[1:3], 0.5, BF16),
            "torch": lambda: baselines.lerp(*paths[1:3], 0.5, BF16),
        },
        {"plain": plain, "torch": best},
        rounds=9,
        charted=size == "large",
    )


def test_neighbor_after_a_pause(compare):
    paths = anchors("large")
    compare(
        "Neighbor drop-in after 4 idle seconds, large",
        lambda: cf.neighbor_interpolate_states(paths, 0.5, "cpu", BF16),
        lambda result: assert_blend(result, paths, NEIGHBOR),
        {"torch": lambda: baselines.lerp(*paths[1:3], 0.5, BF16)},
        rounds=3,
        before=lambda: time.sleep(4),
    )


FIRST_CALL = """
import gc, sys, time, torch, ckpt_fast as cf
from benchmarks import baselines
gc.collect()
paths, dtype, start = sys.argv[1:], torch.bfloat16, time.perf_counter()
result = {call}
print(time.perf_counter() - start, sum(x.flatten()[:64].double().sum().item() for x in result.values()))
"""
CALLS = {
    "neighbor": (
        "cf.neighbor_interpolate_states(paths, 0.5, 'cpu', dtype)",
        "baselines.lerp(*paths[1:3], 0.5, dtype)",
    ),
    "cubic": (
        f"cf.bspline_interpolate_states(paths, 0.5, {AT}, 'cpu', dtype)",
        f"baselines.weighted_sum(paths, {CUBIC}, dtype)",
    ),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", CALLS)
def test_first_call(kind, size, compare):
    def in_a_new_process(call):
        output = subprocess.check_output(
            [sys.executable, "-c", FIRST_CALL.format(call=call), *anchors(size)]
        )
        return Seconds(*map(float, output.split()))

    def check(total):
        assert total == pytest.approx(in_a_new_process(theirs).result, abs=1e-3)

    ours, theirs = CALLS[kind]
    read_through(anchors(size))
    contenders = lambda: in_a_new_process(ours), check, {"torch": lambda: in_a_new_process(theirs)}
    compare(f"First {kind} call in a new process, {size}", *contenders, {"torch": 1})


def test_sweep(compare):
    paths, points = anchors("large"), [0.23 + 0.08 * i for i in range(10)]
    weights = [reference.bspline_weights(AT, t, 3) for t in points]
    # Timed first: while our 7.6 GB of results wait for reuse, torch's page faults cost far more.
    one_point = timeit.repeat(
        lambda: baselines.weighted_sum(paths, weights[7], BF16), number=1, repeat=5
    )
    compare(
        "Cubic sweep of 10 points, large",
        lambda: cf.Curve(paths, AT, 3).sweep(points).state_dicts(),
        lambda results: assert_blend(results[7], paths, weights[7]),
        {"torch": lambda: Seconds(len(points) * statistics.median(one_point))},
        {"torch": 8},
        rounds=3,
        charted=True,
    )


@pytest.mark.parametrize(
    ("order", "size", "target"),
    [
        (3, "large", 1),
        (3, "adapter", 4),
        (3, "tiny", 20),
        (1, "large", 1.25),
        (1, "adapter", 2),
        (1, "tiny", 4),
    ],
)
def test_slider(order, size, target, compare):
    paths = anchors(size)
    states = [{name: x.clone() for name, x in load_file(path).items()} for path in paths]
    model = {name: x.clone() for name, x in states[0].items()}
    slider = cf.Curve(paths, AT, order).bind(model)
    step = (
        baselines.compiled_step(model, states, CUBIC)
        if order == 3
        else baselines.lerp_step(model, *states[1:3], 0.5)
    )
    step()
    row = compare(
        f"Slider step, {'cubic' if order == 3 else 'linear'}, {size}",
        lambda: slider.set(0.5),
        lambda _: assert_blend(model, paths, CUBIC if order == 3 else NEIGHBOR),
        {"torch": step},
        {"torch": target},
        rounds=15,
        charted=(order, size) == (3, "adapter"),
    )
    moved = (6 if order == 3 else 3) * sum(x.nbytes for x in model.values())
    source, copy = torch.ones(2, moved // 2, dtype=torch.uint8)
    copying = min(timeit.repeat(lambda: copy.copy_(source), number=1, repeat=5))
    row.remark = (
        f"{moved / row.seconds / 1e9:.0f} GB/s; a copy of as many bytes takes {duration(copying)}"
    )


@pytest.mark.parametrize(
    ("count", "length", "dtype", "targets"),
    [(760, 30_000, torch.float16, {"a copy": 1 / 1.2}), (1700, 256, BF16, {"torch": 4})],
)
def test_linear_slider_over_many_tensors(count, length, dtype, targets, compare):
    shapes = {f"blocks.{i}.weight": (length,) for i in range(count)}
    paths = anchors(f"{count}x{length}", 2, shapes, dtype)
    states = [{name: x.clone() for name, x in load_file(path).items()} for path in paths]
    model = {name: x.clone() for name, x in states[0].items()}
    slider = cf.Curve(paths).bind(model)
    source, copy = torch.ones(2, 3 * count * length * dtype.itemsize // 2, dtype=torch.uint8)
    compare(
        f"Slider step, linear, {count:,} {str(dtype).removeprefix('torch.')} tensors of {length:,}",
        lambda: slider.set(0.3),
        lambda _: assert_blend(model, paths, [0.7, 0.3]),
        {"torch": baselines.lerp_step(model, *states, 0.3), "a copy": lambda: copy.copy_(source)},
        targets,
        rounds=31,
    )
