"""Merges with no weights, in which the deltas themselves decide what is taken from each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.engine.line_statistics import Lines
from ckpt_fast.engine.masks import ABOVE_ALL, NO_CUT, LineFactors, Masks, cuts_at
from ckpt_fast.engine.plan import Coefficients, Parameters
from ckpt_fast.engine.statistics import Statistics
from ckpt_fast.methods.sparse import with_base

_NEGLIGIBLE = 1e-6


def _of_all(statistics: Statistics, op: int, masks: Masks) -> Coefficients:
    return Coefficients(np.ones(statistics.inputs.shape), op, masks)


def nearswap(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """Each element goes from the base toward the model, by t at most."""
    return _of_all(statistics, _cpu.CLAMPED, Masks(scale=parameters["t"].clip(0)[:, None]))


def sce(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """Select where the deltas vary most; weigh each by its squares there; erase the minority's sign."""
    cuts = np.full(len(statistics.lengths), NO_CUT)
    rows = np.flatnonzero(parameters["select_topk"] < 1)
    ranks = (statistics.part(rows).varied_counts() * parameters["select_topk"][rows]).astype(int)
    cuts[rows] = ABOVE_ALL
    cuts[rows[ranks > 0]] = statistics.part(rows[ranks > 0]).spread_cuts(ranks[ranks > 0])
    squares = statistics.varied_squares(cuts) / statistics.lengths[:, None]
    total = squares.sum(axis=1, keepdims=True)
    shares = np.full_like(squares, 1 / (statistics.width - 1))
    np.divide(squares, total, out=shares, where=np.isfinite(total) & (total >= _NEGLIGIBLE))
    return _of_all(statistics, _cpu.VARIED, Masks(keep=cuts[:, None], scale=shares))


def arcee_fusion(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """The model's value where its change, times its row's divergence, is an outlier."""
    factors = {}
    for tensor, shape in enumerate(statistics.shapes):
        # The divergence of a lone row would scale every score alike.
        if shape and shape[-1] < statistics.lengths[tensor]:
            found = np.nan_to_num(
                Lines(statistics, tensor, shape[-1]).divergences(), posinf=0
            ).clip(0, 1e30)
            factors[tensor] = LineFactors(shape[-1], False, np.stack([found, found]))
    masks, lengths = Masks(factors=factors), statistics.lengths[:, None]
    below = ((lengths - 1) * np.array([0.25, 0.5, 0.75])).astype(np.int64)
    with np.errstate(invalid="ignore"):  # inf - inf
        lower, median, upper = statistics.ranked(lengths - below, masks).T
        least = median + 1.5 * (upper - lower)
    keep = cuts_at(np.nan_to_num(least[:, None]), inclusive=True)
    return _of_all(statistics, _cpu.DELTAS, replace(masks, keep=keep))


def ram(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """The mean of the deltas that exceed epsilon, so that a change of one model alone stays whole."""
    return _of_all(statistics, _cpu.SHARED, _changed(parameters))


def ramplus(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """As `ram`, with a model's lone changes raised by the ratio of its shared ones to those."""
    masks = _changed(parameters)
    changed, alone = statistics.kept_counts(masks)[:, :, 1:]
    ratio = (changed - alone) / np.maximum(alone, 1e-30)
    gain = 1 + parameters["r"][:, None] * np.minimum(ratio, parameters["alpha"][:, None])
    return _of_all(statistics, _cpu.SHARED, replace(masks, scale=with_base(gain, 1)))


def _changed(parameters: Parameters) -> Masks:
    return Masks(keep=cuts_at(parameters["epsilon"][:, None], inclusive=False))
