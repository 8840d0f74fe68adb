"""A small comparison with the CPU engine, which a CUDA build must pass before it is used."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import Gpu
from ckpt_fast.engine.cuda.streaming import Streamer
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Work
from ckpt_fast.errors import DeviceError

_LENGTH = 2003
_ROOM = 8 * 2048  # bytes for each operand


def check(gpu: Gpu) -> None:
    # The kernel has one build for plain fp32 sums and one for everything.
    for codes, op in (
        ((1, 2, 3, 4, 5), _cpu.SUM),
        ((0, 1, 2), _cpu.SUM),
        ((1, 2), _cpu.ELECTED_MEAN),
    ):
        for strict in (False, True):
            settings = Settings(check_finite=strict)
            ours, theirs = _sample(codes, op), _sample(codes, op)
            same = Streamer(gpu, ours.stores, settings).mix(ours) == Host(
                theirs.stores, settings
            ).mix(theirs)
            if not same or not (strict or np.array_equal(ours.stores[1], theirs.stores[1])):  # type: ignore[arg-type]
                raise DeviceError(f"the CUDA kernel disagrees with the CPU engine on {gpu.device}")


def _sample(codes: tuple[int, ...], op: int) -> Work:
    """Every pair of the dtypes, on arbitrary bits: subnormals, infinities and NaN among them."""
    pairs = np.array([(source, target) for source in codes for target in codes])
    noise = np.random.default_rng(0).integers(0, 256, 3 * _ROOM, dtype=np.uint8)
    results = np.zeros(len(pairs) * _ROOM, dtype=np.uint8)
    inputs = tables.operands(0, np.arange(3) * _ROOM, pairs[:, :1]).reshape(-1)
    outputs = tables.operands(1, np.arange(len(pairs)) * _ROOM, pairs[:, 1])
    jobs = tables.uniform_jobs(outputs, _LENGTH, 3, op)
    work = Work([noise, results], jobs, inputs, np.array([1, 0.3, -0.3]))
    if op == _cpu.SUM:
        return work
    masks = np.zeros(len(inputs), _cpu.MASK)
    masks["drop"]["magnitude"], masks["drop_below"], masks["scale"] = -1, 2**30, 1.5
    return replace(work, masks=masks)
