"""Sweeps a cubic B-spline through five generated anchors, beside scipy."""

import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import ckpt_fast as cf
from benchmarks.workloads import AT, anchor
from ckpt_fast import reference

SHAPES = {f"layers.{i}.weight": (512, 1024) for i in range(8)}
POINTS = [0.25, 0.4, 0.55, 0.7, 0.85]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.safetensors") for index in range(len(AT))]
        for index, path in enumerate(paths):
            save_file(anchor(SHAPES, index, torch.float32), path)
        print(
            f"{len(paths)} anchors of {paths[0].stat().st_size / 1e6:.0f} MB, {len(POINTS)} points"
        )
        start = time.perf_counter()
        ours = cf.Curve(paths, AT, order=3).sweep(POINTS).state_dicts()
        middle = time.perf_counter()
        theirs = [reference.bspline_interpolate_states(paths, t, AT) for t in POINTS]
        fast, slow = middle - start, time.perf_counter() - middle
    for t, actual, exact in zip(POINTS, ours, theirs):
        error = max((actual[name] - exact[name]).abs().max().item() for name in exact)
        print(f"t = {t:<4}  largest error against scipy: {error:.1e}")
    print(f"ckpt_fast {fast * 1e3:.0f} ms, scipy {slow * 1e3:.0f} ms: {slow / fast:.0f}x faster")


if __name__ == "__main__":
    main()
