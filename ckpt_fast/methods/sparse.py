"""Merges that thin each model's delta from the base, and weigh what is left: TIES and its like."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Floats, Ints, Shape
from ckpt_fast.engine.masks import ABOVE_ALL, Masks
from ckpt_fast.engine.plan import Coefficients, Parameters
from ckpt_fast.engine.statistics import Statistics
from ckpt_fast.methods.schedules import normalized

# Gives the masks of the [T, K] deltas that are to be thinned.
Thinning: TypeAlias = Callable[[Statistics, Parameters, Flags], Masks]

_NEGLIGIBLE = 1e-7
_SHORTEST_ROW = 64  # a last axis that is shorter is a kernel's


def with_base(values: NDArray[Any], own: Any) -> NDArray[Any]:
    """[T, N] values for the models, after a column for the base."""
    return np.column_stack([np.full(len(values), own, values.dtype), values])


def _counts(statistics: Statistics, shares: Floats) -> Ints:
    return (with_base(shares, 1) * statistics.lengths[:, None]).astype(np.int64)


def largest(statistics: Statistics, parameters: Parameters, thinned: Flags) -> Masks:
    kept = np.maximum(_counts(statistics, parameters["density"]), 1)
    return Masks(keep=statistics.cuts(kept, thinned))


def at_random(statistics: Statistics, parameters: Parameters, thinned: Flags) -> Masks:
    return Masks(keys=with_base(parameters["_key"], 0), chance=with_base(parameters["density"], 1))


def at_random_by_rank(statistics: Statistics, parameters: Parameters, thinned: Flags) -> Masks:
    """The chance rises with an element's rank in its row, by `epsilon` to each side of `density`."""
    rows = np.array([*map(_row_length, statistics.shapes)])
    reach = with_base(parameters["epsilon"], 0) * thinned * (rows > 1)[:, None]
    return replace(at_random(statistics, parameters, thinned), chance_range=reach, rows=rows)


def _row_length(shape: Shape) -> int:
    """The weights of one neuron: in a matrix, in a stack of matrices, or in a convolution."""
    is_convolution = len(shape) > 2 and shape[-1] < _SHORTEST_ROW
    return math.prod(shape[1:] if is_convolution else shape[-1:])


def all_but_outliers(statistics: Statistics, parameters: Parameters, thinned: Flags) -> Masks:
    kept, lengths = _counts(statistics, parameters["density"]), statistics.lengths[:, None]
    dropped = np.minimum(_counts(statistics, parameters["gamma"]), lengths - kept)
    ranks = np.stack([dropped, dropped + kept], axis=2)
    wanted = (thinned & (kept > 0))[:, :, None] & (ranks > 0) & (ranks < lengths[:, :, None])
    drop, keep = np.moveaxis(statistics.cuts(ranks, wanted), 2, 0)
    return Masks(keep=np.where(thinned & (kept == 0), ABOVE_ALL, keep), drop=drop)


def combine(
    thin: Thinning, elect: bool, statistics: Statistics, parameters: Parameters
) -> Coefficients:
    """base + lambda * the weighted sum of the thinned deltas; if `elect`, of those that agree in sign."""
    weights, density = parameters["weight"], parameters["density"]
    normalize = parameters["normalize"] != 0
    thinned = with_base((density > 0) & (density < 1) & (weights != 0), False)
    masks = thin(statistics, parameters, thinned)
    whole, left = statistics.masses(masks, thinned & (parameters["rescale"][:, None] != 0))
    usable = np.isfinite(whole) & (whole >= _NEGLIGIBLE) & (left >= _NEGLIGIBLE)
    scale = np.divide(whole, left, out=np.ones_like(whole), where=usable)
    masks = replace(masks, scale=with_base(scale[:, 1:] * (density > 0), parameters["lambda"]))
    if elect:
        op = np.where(normalize, _cpu.ELECTED_MEAN, _cpu.ELECTED_SUM)
        return Coefficients(with_base(weights, 1), op, masks)
    return Coefficients(with_base(normalized(weights, normalize), 1), _cpu.DELTAS, masks)


def random_keys(seed: int, names: Sequence[str], models: int) -> NDArray[np.uint64]:
    """[T, N] keys for the generator, from the seed, the tensor's name and the model's place."""
    streams = (hashlib.shake_128(f"{seed}:{name}".encode()).digest(8 * models) for name in names)
    return np.frombuffer(b"".join(streams), "<u8").reshape(len(names), models)
