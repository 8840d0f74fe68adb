"""Merges that follow from angles between tensors. Each turns a Gram matrix into weights.

A method with a base works on the models' deltas from it, and has the base as input 0.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Floats, Ints
from ckpt_fast.engine.line_statistics import Lines
from ckpt_fast.engine.masks import LineFactors, Masks
from ckpt_fast.engine.plan import Coefficients, Parameters
from ckpt_fast.engine.statistics import Statistics
from ckpt_fast.methods.schedules import normalized

_NEARLY_PARALLEL = 0.9995
_TINY = 1e-8
_VANISHING = 1e-300  # a weight that changes no sum
_LAST, _FIRST, _WHOLE = -1, 0, 1


def _gram(statistics: Statistics, models: int) -> tuple[Floats, Flags]:
    return _of_models(statistics.gram(relative=statistics.width > models), models)


def _of_models(gram: Floats, models: int) -> tuple[Floats, Flags]:
    """[T, N, N], of the models or, if there is a base, of their deltas; and which are finite.

    The others are taken as parallel.
    """
    gram = gram[:, -models:, -models:]
    finite = np.asarray(np.isfinite(gram).all(axis=(1, 2)))
    return np.where(finite[:, None, None], gram, 1.0), finite


def _weights(statistics: Statistics, shares: Floats, finite: Flags) -> Coefficients:
    """From each model's share, or from that of each delta: the base then takes up the rest."""
    if statistics.width > shares.shape[1]:
        shares = np.column_stack([1 - shares.sum(axis=1), shares])
    # With no weight of zero, the engine reads every input, and names the one that holds a NaN. It
    # lets through only values that they all hold, such as a mask's.
    return Coefficients(np.where((shares == 0) & ~finite[:, None], _VANISHING, shares))


def _by_line(
    statistics: Statistics, models: int, axes: Ints, shares_of: Callable[[Floats, Ints], Floats]
) -> Coefficients:
    """With a result of its own for each vector along a tensor's axis: _LAST, _FIRST or _WHOLE.

    `shares_of` takes Gram matrices, and the tensor that each is from.
    """
    has_base, factors = statistics.width > models, {}
    for tensor in np.flatnonzero(axes != _WHOLE).tolist():
        shape, length = statistics.shapes[tensor], int(statistics.lengths[tensor])
        if not shape or shape[axes[tensor]] == length:
            continue
        by_column = axes[tensor] == _FIRST
        row = length // shape[0] if by_column else shape[-1]
        lines = Lines(statistics, tensor, row)
        grams = [lines.column_grams(has_base)] if by_column else lines.row_grams(has_base)
        shares = np.concatenate(
            [shares_of(_of_models(own, models)[0], np.full(len(own), tensor)) for own in grams]
        ).T
        # The engine takes the first input, and the others' deltas from it.
        values = (
            [np.ones_like(shares[0]), *shares] if has_base else [shares.sum(axis=0), *shares[1:]]
        )
        factors[tensor] = LineFactors(row, by_column, np.array(values))
    whole = np.setdiff1d(np.arange(len(axes)), list(factors))
    gram, finite = _gram(statistics.part(whole), models)
    weights, op = np.ones(statistics.inputs.shape), np.full(len(axes), _cpu.BY_LINE)
    weights[whole], op[whole], _ = _weights(statistics, shares_of(gram, whole), finite)
    return Coefficients(weights, op, Masks(factors=factors) if factors else None)


def _divided(top: Floats, bottom: Floats) -> Floats:
    """Zero where the divisor is."""
    return top / np.where(bottom == 0, np.inf, bottom)


def _norms_and_cosines(gram: Floats) -> tuple[Floats, Floats]:
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    return norms, _divided(gram, norms[:, :, None] * norms[:, None, :]).clip(-1, 1)


def _dot(a: Floats, cosines: Floats, b: Floats) -> Floats:
    """[T, 1] dot products of two combinations of unit vectors."""
    return (a[:, :, None] * cosines * b[:, None, :]).sum(axis=(1, 2))[:, None]


def _arc(cosine: Floats, t: Floats, straight: Flags) -> Floats:
    """[T, 2] weights of the point at t on the arc between two vectors, or on the straight line."""
    shares, angle = np.column_stack([1 - t, t]), np.arccos(cosine)[:, None]
    return np.where(straight[:, None], shares, _divided(np.sin(shares * angle), np.sin(angle)))


def slerp(statistics: Statistics, parameters: Parameters) -> Coefficients:
    gram, finite = _gram(statistics, 2)
    cosine = _norms_and_cosines(gram)[1][:, 0, 1]
    return _weights(
        statistics, _arc(cosine, parameters["t"], np.abs(cosine) > _NEARLY_PARALLEL), finite
    )


def nuslerp(statistics: Statistics, parameters: Parameters) -> Coefficients:
    t = parameters["weight"][:, 1] / parameters["weight"].sum(axis=1)

    def shares(gram: Floats, tensors: Ints) -> Floats:
        cosine = _norms_and_cosines(gram)[1][:, 0, 1]
        return _arc(cosine, t[tensors], np.abs(cosine) > 1 - 1e-12)

    axes = np.where(parameters["nuslerp_row_wise"], _FIRST, _LAST)
    return _by_line(statistics, 2, np.where(parameters["nuslerp_flatten"], _WHOLE, axes), shares)


def multislerp(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """The direction of the weighted mean of the unit vectors, at the weighted mean of the norms."""
    weights = normalized(parameters["weight"], parameters["normalize_weights"])
    gram, finite = _gram(statistics, weights.shape[1])
    norms, cosines = _norms_and_cosines(gram)
    length = np.sqrt(_dot(weights, cosines, weights).clip(0))
    shares = _divided(weights, length * norms) * (weights * norms).sum(axis=1, keepdims=True)
    # Directions that cancel have no mean, and the plain sum stands in.
    return _weights(
        statistics,
        np.where(length < np.maximum(parameters["eps"][:, None], 1e-7), weights, shares),
        finite,
    )


def karcher(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """The point on the unit sphere with the least squared angles to the models, at their mean norm."""
    gram, finite = _gram(statistics, statistics.width)
    norms, cosines = _norms_and_cosines(gram)
    tolerance = parameters["tol"][:, None]
    shares = _divided(np.sign(norms), (norms > 0).sum(axis=1, keepdims=True))
    length = np.sqrt(_dot(shares, cosines, shares).clip(0))
    first = np.eye(norms.shape[1])[np.argmax(norms > 0, axis=1)]
    point = np.where(length < np.maximum(tolerance, 1e-7), first, _divided(shares, length))
    for step in range(int(parameters["max_iter"].max())):
        near = (cosines * point[:, None, :]).sum(axis=2).clip(-1, 1)
        angles = np.arccos(near)
        pulls = shares * np.where(
            (angles < tolerance) | (near < _TINY - 1), 0, _divided(angles, np.sin(angles))
        )
        tangent = pulls - (pulls * near).sum(axis=1, keepdims=True) * point
        distance = np.sqrt(_dot(tangent, cosines, tangent).clip(0))
        moves = (distance >= tolerance) & (distance > 0) & (step < parameters["max_iter"][:, None])
        if not moves.any():
            break
        point = np.where(
            moves, np.cos(distance) * point + _divided(np.sin(distance), distance) * tangent, point
        )
    return _weights(statistics, _divided(point, norms) * norms.mean(axis=1, keepdims=True), finite)


def model_stock(statistics: Statistics, parameters: Parameters) -> Coefficients:
    """From the base toward the models' mean: the further, the more their deltas agree."""
    count = statistics.width - 1

    def shares(gram: Floats, _: Ints) -> Floats:
        norms = _norms_and_cosines(gram)[0]
        cosines = (gram / np.maximum(norms[:, :, None] * norms[:, None, :], 1e-6)).clip(-1, 1)
        above, beside = np.triu_indices(count, 1)
        cosine = cosines[:, above, beside].mean(axis=1)
        spread = 1 + (count - 1) * cosine
        t = _divided(count * cosine, np.where(np.abs(spread) < 1e-6, 0, spread))
        return np.repeat(t[:, None] / count, count, axis=1)

    return _by_line(statistics, count, np.where(parameters["filter_wise"], _LAST, _WHOLE), shares)
