"""Casts, chains and repeated calls, beside the plainest way to move the same bytes."""

import time

import pytest
import torch
from safetensors.torch import load_file

import ckpt_fast as cf
from benchmarks.measuring import Seconds, assert_blend, assert_equal
from benchmarks.merges import METHODS, check_merge, write_recipe
from benchmarks.workloads import anchors
from ckpt_fast import reference

SECTION = "Merges into memory, chains and small calls"
CHECKED = "model.layers.3.self_attn.q_proj.weight"


def summing(paths):
    """Our own weighted sum into existing tensors, which runs at the speed of memory."""
    target = cf.load_state_dict(paths[0])
    return lambda: cf.blend(paths).into(target)


# The most that each may take, in sums of the same inputs.
SUMS = {"slerp": 2.2, "ties": 5, "dare_ties": 5, "breadcrumbs": 6}
SUMS |= {"nearswap": 2, "sce": 12, "arcee_fusion": 15, "della": 30}


@pytest.mark.parametrize(
    ("method", "dtype"), [("slerp", "float16"), *((method, "bfloat16") for method in SUMS)]
)
@pytest.mark.parametrize("isa", ["", "avx2"])
def test_into_memory(method, dtype, isa, compare, monkeypatch, scratch):
    if isa and isa not in cf._cpu.isas()[1:]:
        pytest.skip("it is not a second instruction set here")
    monkeypatch.setenv("CKPT_FAST_ISA", isa)
    paths, recipe = (
        anchors("large")[: METHODS[method][0] + 1],
        write_recipe(scratch / "r.yml", method, dtype),
    )
    target = cf.load_state_dict(paths[0], getattr(torch, dtype))
    row = compare(
        f"{method}, large" + " cast to fp16" * (dtype == "float16") + ", AVX2" * bool(isa),
        lambda: cf.recipe(recipe).into(target),
        lambda _: check_merge(method, target, getattr(torch, dtype)),
        {"a sum": summing(paths)},
        rounds=9,
    )
    row.as_multiple_of("a sum", 2.8 if dtype == "float16" else SUMS[method])


@pytest.mark.parametrize("method", ["linear", "ties"])
def test_a_chain(method, compare, scratch):
    def stage(x, y):
        if method == "linear":
            return cf.blend([x, y])
        return cf.merge("ties", [x, y], base, weight=0.5, density=0.5)

    def one_at_a_time():
        stage(a, b).save(scratch / "stage", overwrite=True)
        stage(scratch / "stage", c).save(scratch / "apart", overwrite=True)

    def check(_):
        one_at_a_time()
        assert_equal(cf.Checkpoint(scratch / "chain"), cf.Checkpoint(scratch / "apart"))

    base, a, b, c = anchors("large")[:4]
    compare(
        f"A chain of two {method} merges, file to file, large",
        lambda: stage(stage(a, b), c).save(scratch / "chain", overwrite=True),
        check,
        {"saving each stage": one_at_a_time},
    )


def test_one_scalar(compare):
    def each_of_many(call):
        def run():
            start = time.perf_counter()
            results = [call() for _ in range(200)]
            return Seconds((time.perf_counter() - start) / 200, results[-1])

        return run

    paths, dtype = anchors("scalar", 2, {"w": (1,)}), torch.bfloat16
    compare(
        "Neighbor drop-in, one scalar",
        each_of_many(lambda: cf.neighbor_interpolate_states(paths, 0.75, "cpu", dtype)),
        lambda result: assert_blend(result, paths, [0.5, 0.5]),
        {"plain": each_of_many(lambda: reference.plain_lerp(*paths, 0.5, dtype))},
        {"plain": 1},
        rounds=15,
    )


@pytest.mark.parametrize("size", ["tiny", "adapter", "large"])
def test_a_dict_of_a_checkpoint(size, compare):
    path = anchors(size)[0]
    compare(
        f"`dict(Checkpoint(path))`, {size}",
        lambda: dict(cf.Checkpoint(path)),
        lambda result: assert_equal(result, load_file(path)),
        {"torch": lambda: {name: tensor.clone() for name, tensor in load_file(path).items()}},
        {"torch": 1},
        rounds=9,
    )


def test_into_again(compare):
    paths = anchors("tiny")[:2]
    blend, target = cf.blend(paths), cf.load_state_dict(paths[0])
    compare(
        "`into` again with one Blend, tiny",
        lambda: blend.into(target),
        lambda _: assert_blend(target, paths, [0.5, 0.5]),
        {"a new Blend": lambda: cf.blend(paths).into(target)},
        rounds=9,
    )
