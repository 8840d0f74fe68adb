"""The factors of a sum of LoRAs, as lazy products of the given ones with small matrices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import F32, F64, Floats
from ckpt_fast.engine.reading import to_numpy
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import LowRank, constant

# Below this share of the factors' sizes, a singular value is only what rounding left of a zero.
_NOISE = 1e-12


class Term(NamedTuple):
    b: Stored
    a: Stored
    weight: float


class FactorSum(NamedTuple):
    """B is the weighted sum of `lefts`, and A the plain sum of `rights`. Each has one for each term."""

    lefts: list[Stored]
    rights: list[Stored]
    energies: tuple[float, float] = (0, 0)  # the squared norms of what is lost, and of the whole


def summed(terms: Sequence[Term], limit: int | None) -> FactorSum:
    """Side by side; or, if their ranks add up to more than `limit`, the best factors of that rank."""
    ranks = [term.a.shape[0] for term in terms]
    starts = np.cumsum([0, *ranks]).tolist()
    energies = 0.0, 0.0
    if limit is not None:
        after_b, before_a, energies = _truncation(terms, limit)
    if cut := limit is not None and starts[-1] > limit:
        spans = [slice(*pair) for pair in itertools.pairwise(starts)]
        mixers = [(constant(after_b[own]), constant(before_a[:, own])) for own in spans]
    else:
        mixers = [_placing(start, rank, starts[-1]) for start, rank in zip(starts, ranks)]
    lefts, rights = [], []
    for (b, a, _), (after, before) in zip(terms, mixers):
        dtype, rank = F64 if cut or F64 in (a.dtype, b.dtype) else F32, before.shape[0]
        lefts.append(LowRank((b, after), (b.shape[0], rank, *b.shape[2:]), dtype, False).tensor)
        rights.append(LowRank((before, a), (rank, *a.shape[1:]), dtype, False).tensor)
    return FactorSum(lefts, rights, energies)


@functools.lru_cache(256)
def _placing(start: int, rank: int, total: int) -> tuple[Stored, Stored]:
    rows = np.eye(rank, total, start)
    return constant(rows), constant(rows.T)


def _truncation(terms: Sequence[Term], rank: int) -> tuple[Floats, Floats, tuple[float, float]]:
    """M and N for which (B @ M) @ (N @ A) is the best approximation of B @ A; and its energies."""

    def matrix(factor: Stored) -> Floats:
        return to_numpy(factor, F64).reshape(factor.shape[0], math.prod(factor.shape[1:]))

    # The SVD of a small core does for that of the full product, which is never formed.
    left: Any = np.linalg.qr(np.hstack([matrix(own.b) * own.weight for own in terms]), "r")
    right: Any = np.linalg.qr(np.vstack([matrix(own.a) for own in terms]).T, "r")
    u, values, vh = np.linalg.svd(left @ right.T, full_matrices=False)
    values[values <= _NOISE * np.linalg.norm(left) * np.linalg.norm(right)] = 0
    energies = float(np.square(values[rank:]).sum()), float(np.square(values).sum())
    shares = 1 / np.sqrt(np.where(values[:rank] > 0, values[:rank], np.inf))
    return right.T @ vh[:rank].T * shares, shares[:, None] * u[:, :rank].T @ left, energies
