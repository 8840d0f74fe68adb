"""Inputs that nothing was tuned to, against torch and in bytes moved per second."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_fast as cf
from benchmarks import baselines
from benchmarks.measuring import assert_blend
from benchmarks.workloads import anchor
from ckpt_fast import _cpu

SECTION = "Other inputs: a weighted sum from files into memory"
ODD = {f"t{i}": (1001 + 2 * i, 2039) for i in range(40)}
BF16 = torch.bfloat16
# Shapes, dtype, inputs, and environment.
CASES = {
    "bf16, odd shapes": (ODD, BF16, 2, {}),
    "fp16": (ODD, torch.float16, 2, {}),
    "fp32": (ODD, torch.float32, 2, {}),
    "fp64": (ODD, torch.float64, 2, {}),
    "fp8 e4m3fn": (ODD, torch.float8_e4m3fn, 2, {}),
    "fp8 e5m2": (ODD, torch.float8_e5m2, 2, {}),
    "misaligned": (ODD, BF16, 2, {}),
    "torch files": (ODD, BF16, 2, {}),
    "one tensor": ({"t": (9001, 20011)}, BF16, 2, {}),
    "100,000 tensors": ({f"t{i}": (7, 9) for i in range(100_000)}, BF16, 2, {}),
    "64 inputs": ({f"t{i}": (1001, 2039) for i in range(3)}, BF16, 64, {}),
    "AVX2": (ODD, BF16, 2, {"CKPT_FAST_ISA": "avx2"}),
    "one thread, torch too": (ODD, BF16, 2, {"CKPT_FAST_THREADS": "1"}),
}


def shifted_by_a_byte(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


@pytest.mark.parametrize("case", CASES)
def test_weighted_sum(case, compare, scratch, monkeypatch, request):
    shapes, dtype, count, environment = CASES[case]
    if environment.get("CKPT_FAST_ISA", "portable") not in _cpu.isas():
        pytest.skip("this processor lacks the instruction set")
    paths, weights = [scratch / f"{k}.model" for k in range(count)], [1 / count] * count
    for k, path in enumerate(paths):
        (torch.save if case == "torch files" else save_file)(anchor(shapes, k, dtype), path)
        if case == "misaligned":
            shifted_by_a_byte(path)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(int(environment.get("CKPT_FAST_THREADS", threads)))

    def best_torch():
        if count > 2:
            return baselines.weighted_sum(paths, weights, dtype)
        a, b = (
            torch.load(path, mmap=True) if case == "torch files" else load_file(path)
            for path in paths
        )
        wide = torch.float32 if dtype.itemsize == 1 else dtype
        return {name: torch.lerp(a[name].to(wide), b[name].to(wide), 0.5).to(dtype) for name in a}

    row = compare(
        case,
        lambda: cf.blend(paths).state_dict(),
        lambda result: assert_blend(result, paths, weights),
        {"torch": best_torch},
    )
    row.remark = f"{(count + 1) * os.path.getsize(paths[0]) / row.seconds / 1e9:.1f} GB/s"
