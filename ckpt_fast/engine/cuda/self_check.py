"""A small comparison with the CPU engine, which a build of the kernels must pass before it is used."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import Gpu, upload
from ckpt_fast.engine.cuda.resident import Resident
from ckpt_fast.engine.cuda.streaming import Streamer
from ckpt_fast.engine.masks import Masks
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.statistics import Surveyor
from ckpt_fast.engine.tables import AnyStore, Bytes, Product, Records, Work
from ckpt_fast.errors import DeviceError

if TYPE_CHECKING:
    import torch

_LENGTH = 1003
_ROOM = 8 * 1024  # bytes for each operand
_MOST_INPUTS = 6
_FLOATS = [dtype.code for dtype in dtypes.FLOATS]
_UNCHECKED = Settings(check_finite=False)


def check(gpu: Gpu) -> None:
    arbitrary = np.random.default_rng(0).integers(0, 256, _MOST_INPUTS * _ROOM, dtype=np.uint8)
    # With this bit clear every float is below 2. The rest has infinities and NaN among it.
    ordinary = arbitrary & np.uint8(0xBF)
    mixed = np.where(np.arange(len(arbitrary)) // 256 % 4 == 1, arbitrary, ordinary)
    on_device = upload(gpu, ordinary)
    passes = (
        _sums_agree(gpu, mixed)
        and _products_agree(gpu, ordinary)
        and _curves_agree(gpu, ordinary, on_device)
        and _statistics(Streamer(gpu, [on_device], _UNCHECKED))
        == _statistics(Host([ordinary], _UNCHECKED))
    )
    if not passes:
        raise DeviceError(f"it disagrees with the CPU engine on {gpu.device}")


def _masks(count: int) -> Records:
    masks = np.zeros(count, _cpu.MASK)
    masks["drop"]["magnitude"], masks["drop_below"], masks["scale"] = -1, 2**30, 1.5
    return masks


def _sample(noise: AnyStore, width: int, op: int = _cpu.SUM) -> Work:
    """A job from each dtype to each other. Its results are in store 1."""
    codes = [_cpu.BYTES] if op == _cpu.PICK else _FLOATS
    pairs = np.array([(source, target) for source in codes for target in codes])
    inputs = tables.operands(0, np.arange(width) * _ROOM, pairs[:, :1]).reshape(-1)
    outputs = tables.operands(1, np.arange(len(pairs)) * _ROOM, pairs[:, 1])
    return Work(
        [noise, np.zeros(len(pairs) * _ROOM, dtype=np.uint8)],
        tables.uniform_jobs(outputs, _LENGTH, width, op),
        inputs,
        np.array([1, 0.3, -0.3, 0.2, -0.2, 0.1][:width]),
        _masks(len(inputs) if op >= _cpu.DELTAS else 0),
    )


def _sums_agree(gpu: Gpu, noise: Bytes) -> bool:
    # Each number of inputs has code of its own.
    sums = [(width, _cpu.SUM) for width in range(1, _MOST_INPUTS + 1)]
    for width, op in [(2, _cpu.PICK), *sums, (3, _cpu.ELECTED_MEAN), (3, _cpu.VARIED)]:
        ours, theirs = _sample(noise, width, op), _sample(noise, width, op)
        Streamer(gpu, ours.stores, _UNCHECKED).mix(ours)
        Host(theirs.stores, _UNCHECKED).mix(theirs)
        if not np.array_equal(ours.stores[1], theirs.stores[1]):  # type: ignore[arg-type]
            return False
    fault = Streamer(gpu, ours.stores, Settings()).mix(ours)
    return fault == Host(theirs.stores, Settings()).mix(theirs)


def _products_agree(gpu: Gpu, noise: Bytes) -> bool:
    product = Product(noise, 0, nbytes=4 * 40 * 28, columns=28, rank=8, dtype=_cpu.F32)
    ours, theirs = _sample(noise, 2), _sample(noise, 2)
    for work in ours, theirs:
        work.inputs[1::2] = tables.operands(2, 0, _cpu.F32)
    Streamer(gpu, [*ours.stores, product], _UNCHECKED).mix(ours)
    Host([*theirs.stores, product], _UNCHECKED).mix(theirs)
    return np.array_equal(ours.stores[1], theirs.stores[1])  # type: ignore[arg-type]


def _curves_agree(gpu: Gpu, noise: Bytes, on_device: torch.Tensor) -> bool:
    spline, t = _cpu.Spline([0, 0.2, 0.7, 1], 3), 0.3
    theirs = replace(_sample(noise, 4), weights=np.array(spline.weights(t)))
    expected: Bytes = theirs.stores[1]  # type: ignore[assignment]
    results, host = upload(gpu, expected), gpu.pinned(len(expected))
    Host(theirs.stores, _UNCHECKED).mix(theirs)
    ours = replace(theirs, stores=[on_device, results], weights=np.ones(4))
    (resident := Resident(gpu, ours, spline, extrapolate=False)).step(t)
    gpu.current_stream().copy([(host, results)])
    return resident.take_faults(True) == (None, False) and np.array_equal(host.numpy(), expected)


def _statistics(backend: Host | Streamer) -> list[bytes]:
    inputs = tables.operands(0, np.arange(2) * _ROOM, np.array(_FLOATS)[:, None])
    statistics = Surveyor(backend).statistics(inputs, np.full(len(inputs), _LENGTH))
    deltas, ranks = np.tile([False, True], (len(inputs), 1)), np.full(inputs.shape, _LENGTH // 3)
    masks = Masks(keep=statistics.cuts(ranks, deltas), chance=0.75)
    duels = Masks(chance=0.5, chance_range=0.3, rows=statistics.lengths // 17)
    found = [statistics.masses(own, deltas) for own in (masks, duels)]
    return [values.tobytes() for values in (masks.keep, *found, statistics.gram(relative=True))]
