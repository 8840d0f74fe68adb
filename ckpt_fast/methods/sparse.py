"""Merges that keep part of each model's delta from the base: TIES, DARE and breadcrumbs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Floats
from ckpt_fast.engine.plan import Coefficients, Parameters
from ckpt_fast.engine.statistics import Statistics
from ckpt_fast.engine.tables import Records
from ckpt_fast.methods.schedules import normalized

# Sets the [T, K] masks of the deltas that are to be thinned.
Thinning: TypeAlias = Callable[[Statistics, Parameters, Records, Flags], None]

_ABOVE_ALL = 2**31  # a magnitude that no element reaches
_NEGLIGIBLE = 1e-7


def _with_base(values: Records, own: float) -> Records:
    """[T, N] values for the models, after a column for the base."""
    return np.column_stack([np.full(len(values), own, values.dtype), values])


def _counts(statistics: Statistics, shares: Floats) -> Records:
    return (_with_base(shares, 1) * statistics.lengths[:, None]).astype(np.int64)


def largest(statistics: Statistics, parameters: Parameters, masks: Records, thinned: Flags) -> None:
    masks["keep"] = statistics.cuts(
        np.maximum(_counts(statistics, parameters["density"]), 1), thinned
    )


def at_random(
    statistics: Statistics, parameters: Parameters, masks: Records, thinned: Flags
) -> None:
    masks["key"] = _with_base(parameters["_key"], 0)
    masks["drop_below"] = np.minimum((1 - _with_base(parameters["density"], 1)) * 2**32, 2**32 - 1)


def all_but_outliers(
    statistics: Statistics, parameters: Parameters, masks: Records, thinned: Flags
) -> None:
    kept, lengths = _counts(statistics, parameters["density"]), statistics.lengths[:, None]
    dropped = np.minimum(_counts(statistics, parameters["gamma"]), lengths - kept)
    masks["drop"] = statistics.cuts(dropped, thinned & (kept > 0) & (dropped > 0))
    masks["keep"] = statistics.cuts(
        dropped + kept, thinned & (kept > 0) & (dropped + kept < lengths)
    )
    masks["keep"]["magnitude"][thinned & (kept == 0)] = _ABOVE_ALL


def combine(
    thin: Thinning, elect: bool, statistics: Statistics, parameters: Parameters
) -> Coefficients:
    """base + lambda * the weighted sum of the thinned deltas; if `elect`, of those that agree in sign."""
    weights, normalize = parameters["weight"], parameters["normalize"] != 0
    thinned = _with_base((parameters["density"] < 1) & (weights != 0), False)
    masks = np.zeros(thinned.shape, _cpu.MASK)
    masks["keep"]["magnitude"] = masks["drop"]["magnitude"] = -1
    thin(statistics, parameters, masks, thinned)
    rescaled = thinned & (parameters["rescale"][:, None] != 0)
    whole, left = np.moveaxis(statistics.masses(masks, rescaled), 2, 0)
    usable = np.isfinite(whole) & (whole >= _NEGLIGIBLE) & (left >= _NEGLIGIBLE)
    masks["scale"] = np.divide(whole, left, out=np.ones_like(whole), where=usable)
    masks["scale"][:, 0] = parameters["lambda"]
    if elect:
        return Coefficients(
            _with_base(weights, 1), np.where(normalize, _cpu.ELECTED_MEAN, _cpu.ELECTED_SUM), masks
        )
    return Coefficients(_with_base(normalized(weights, normalize), 1), _cpu.DELTAS, masks)


def random_keys(seed: int, names: Sequence[str], models: int) -> Records:
    """[T, N] keys for the generator, from the seed, the tensor's name and the model's place."""
    streams = (hashlib.shake_128(f"{seed}:{name}".encode()).digest(8 * models) for name in names)
    return np.frombuffer(b"".join(streams), "<u8").reshape(len(names), models)
