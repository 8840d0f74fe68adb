"""Interpolating B-splines through checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.arguments import numbers, whole_number
from ckpt_fast.engine.settings import Route, Settings
from ckpt_fast.errors import ArgumentError
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.models.checkpoint import Source
from ckpt_fast.sinks.curve_slider import CurveSlider, point_on
from ckpt_fast.sinks.placing import Target
from ckpt_fast.sinks.results import Batch, Blend
from ckpt_fast.storage.files import Io

# Anchors closer than this share of the whole span make weights too large for an fp32 sum.
_MIN_GAP = 1e-9


def fit(at: Any, order: Any, anchors: int, what: str = "at") -> _cpu.Spline:
    """The not-a-knot spline through anchors at some positions, as scipy's make_interp_spline."""
    order = whole_number(order, "order", 0)
    positions = numbers(at, what)
    if len(positions) != anchors:
        raise ArgumentError(
            f"{what} has the wrong length: {len(positions)} positions for {anchors} anchors"
        )
    if anchors <= order:
        raise ArgumentError(f"order {order} needs at least {order + 1} anchors, not {anchors}")
    scale = max(max(positions) - min(positions), 1e-4 * max(map(abs, positions)))
    for left, right in itertools.pairwise(positions):
        if right == left:
            raise ArgumentError(f"{what} has a repeated position: {left} is a duplicate")
        if right < left:
            raise ArgumentError(
                f"{what} is unsorted: {right} follows {left}, but it must be increasing"
            )
        if right - left < _MIN_GAP * scale:
            raise ArgumentError(
                f"{what} has nearly repeated positions: {left} and {right} are too close"
            )
    return _cpu.Spline(positions, order)


class Curve:
    """A B-spline through some checkpoints, each of which it equals at its position in `at`.

    By default they lie evenly on [0, 1], and order 1 joins them with straight lines.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        at: Sequence[float] | None = None,
        order: int = 1,
        *,
        extrapolate: bool = False,
        like: Source | None = None,
        key: str | None = None,
        io: Io = "auto",
        factors: bool = False,
    ) -> None:
        self._alignment = aligned(sources, like, key, io, factors).keeping_inputs()
        count = self._alignment.plan.width
        evenly = [index / max(count - 1, 1) for index in range(count)]
        self._spline = fit(evenly if at is None else at, order, count)
        self.extrapolate = extrapolate

    @property
    def at(self) -> list[float]:
        return self._spline.at

    @property
    def order(self) -> int:
        return self._spline.order

    def __repr__(self) -> str:
        return f"Curve(at={self.at}, order={self.order})"

    def weights(self, t: float, extrapolate: bool | None = None) -> list[float]:
        """The weight of each anchor at `t`."""
        beyond = self.extrapolate if extrapolate is None else extrapolate
        return self._spline.weights(point_on(self._spline, t, beyond))

    def __call__(self, t: float, extrapolate: bool | None = None) -> Blend:
        weights = np.array([self.weights(t, extrapolate)])
        recipe = {"method": "bspline", "at": self.at, "order": self.order, "t": float(t)}
        return Blend.of(self._alignment, self._alignment.plan.weighted(weights), **recipe)

    def points(self, points: Sequence[float] | None, steps: int | None) -> list[float]:
        """The given points, or else `steps` of them from the first anchor to the last."""
        if (points is None) == (steps is None):
            raise ArgumentError("give either points or steps (--points or --steps)")
        if steps is None:
            return numbers(points, "the points")
        return np.linspace(
            self.at[0], self.at[-1], whole_number(steps, "steps", 2, 100_000)
        ).tolist()

    def sweep(self, points: Iterable[float], extrapolate: bool | None = None) -> Batch:
        """The blends at many points, to compute in one pass over the anchors."""
        return Batch(self(t, extrapolate) for t in numbers(points, "the points"))

    def bind(
        self, target: Target, *, check_finite: bool = True, route: Route = "auto"
    ) -> CurveSlider:
        """A slider that writes points of this curve into a module or a dict of tensors."""
        settings = Settings(check_finite, route=route)
        return CurveSlider(self._alignment, self._spline, self.extrapolate, target, settings)
