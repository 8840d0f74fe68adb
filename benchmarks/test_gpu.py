import pytest
import torch
from safetensors.torch import load_file

import ckpt_fast as cf
from benchmarks import baselines
from benchmarks.measuring import assert_blend, assert_equal
from benchmarks.workloads import AT, anchors
from ckpt_fast import reference

SECTION = f"GPU: {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "GPU"
BF16 = torch.bfloat16
CUBIC = reference.bspline_weights(AT, 0.5, 3)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def finished(work, times=1):
    def run():
        for _ in range(times):
            result = work()
        torch.cuda.synchronize()
        return result

    run()
    return run


@pytest.mark.parametrize(
    ("size", "dtype"),
    [("adapter", BF16), ("tiny", BF16)]
    + [("large", dtype) for dtype in (BF16, torch.float16, torch.float32, torch.float8_e4m3fn)],
)
def test_slider(size, dtype, compare):
    def check(_):
        assert_blend(model, states, CUBIC)

    states = [
        {name: x.to(dtype) for name, x in load_file(path, "cuda").items()} for path in anchors(size)
    ]
    model = {name: x.clone() for name, x in states[0].items()}
    slider = cf.Curve(states, AT, 3).bind(model, route="kernel")
    # A step reads five anchors and writes one model: as much traffic as copying three.
    source, target = torch.empty(
        2, 3 * sum(x.nbytes for x in model.values()), dtype=torch.uint8, device="cuda"
    )
    others = {"a device copy": finished(lambda: target.copy_(source), 10)}
    if dtype is BF16:
        others["foreach"] = finished(baselines.foreach_step(model, states, CUBIC), 10)
        others["compiled"] = finished(baselines.compiled_step(model, states, CUBIC), 10)
    targets = {"a device copy": 0.9} if size == "large" else {"foreach": 3, "compiled": 3}
    work = f"10 slider steps, cubic, {size}, {str(dtype).removeprefix('torch.')}"
    compare(work, finished(lambda: slider.set(0.5), 10), check, others, targets)


def test_ties_into_a_live_model(compare):
    paths = anchors("large")[:3]
    base, *models = states = [load_file(path, "cuda") for path in paths]
    target = {name: torch.empty_like(x) for name, x in base.items()}
    ties, total = cf.merge("ties", models, base=base, weight=0.5, density=0.5), cf.blend(states)
    compare(
        "TIES of 2 into a live model, large",
        finished(lambda: ties.into(target, route="kernel")),
        lambda _: assert_equal(target, ties.state_dict()),
        {"our sum": finished(lambda: total.into(target, route="kernel"))},
        {"our sum": 1 / 5},
    )


@pytest.mark.parametrize("route", ["kernel", "cpu"])
def test_load_with_a_cast(route, compare):
    path = anchors("large")[0]
    host = torch.empty(cf.Checkpoint(path).nbytes, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    ours = finished(lambda: cf.load_state_dict(path, torch.float16, "cuda", route=route))
    plain = finished(lambda: {name: x.half() for name, x in load_file(path, "cuda").items()})
    others = {
        "a pinned upload": finished(lambda: device.copy_(host, non_blocking=True)),
        "load_file": plain,
    }
    targets = {"a pinned upload": 0.85, "load_file": 4} if route == "kernel" else {}
    row = compare(
        f"Load with a cast, large, {route} route",
        ours,
        lambda result: assert_equal(result, plain()),
        others,
        targets,
    )
    torch.cuda.reset_peak_memory_stats()
    result = ours()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    row.remark = f"{extra / 1e6:.0f} MB of extra device memory"
    assert result


@pytest.mark.parametrize("route", ["kernel", "cpu"])
@pytest.mark.parametrize("order", [1, 3])
def test_drop_in(order, route, compare):
    def plain():
        if order == 3:
            return reference.bspline_interpolate_states(paths, 0.5, AT, "cuda", BF16)
        return reference.plain_lerp(*(load_file(path, "cuda") for path in paths[1:3]), 0.5)

    paths = anchors("adapter" if order == 3 else "large")
    compare(
        f"{'Cubic drop-in, adapter' if order == 3 else 'Linear drop-in, large'}, {route} route",
        finished(
            lambda: cf.bspline_interpolate_states(paths, 0.5, AT, "cuda", BF16, order, route=route)
        ),
        lambda result: assert_blend(result, paths, reference.bspline_weights(AT, 0.5, order)),
        {"plain": lambda: (plain(), torch.cuda.synchronize())},
        {"plain": 100 if order == 3 else 4} if route == "kernel" else {},
        rounds=3,
    )
