"""Interpolation between anchor checkpoints, for a strength slider."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list, number, numbers
from ckpt_fast.engine.backends import resolve_device
from ckpt_fast.engine.settings import DeviceLike, Route, Settings
from ckpt_fast.errors import ArgumentError, NonFiniteError, listing, warn
from ckpt_fast.methods.curve import fit
from ckpt_fast.models import roles
from ckpt_fast.models.alignment import align_exactly
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks import loading

if TYPE_CHECKING:
    import torch

_ROUNDING = 4 * math.ulp(1.0)


def neighbor_interpolate_states(
    anchor_states: Sequence[Source],
    query_point: float,
    device: DeviceLike,
    dtype: torch.dtype | None,
    *,
    check_finite: bool = True,
    route: Route = "auto",
) -> dict[str, torch.Tensor]:
    """Piecewise linear, with anchor i of n at (i + 1) / n and an all-zero state at 0."""
    point, plan = number(query_point, "query_point"), align_exactly(anchor_states)
    count = plan.width
    if not -_ROUNDING <= point <= (1 + 1 / count) * (1 + _ROUNDING):
        raise ArgumentError(f"query_point must be from 0 to {1 + 1 / count:.6g}, not {point}")
    line = fit([index / count for index in range(count + 1)], 1, count + 1)
    weights = line.weights(min(max(point, 0), 1))[1:]
    if not any(weights[1:]):
        # With no other input, even a weight of zero takes its integer tensors from the first.
        plan, weights = (
            replace(plan, inputs=plan.inputs[:, :1], labels=plan.labels[:1]),
            weights[:1],
        )
    target = None if dtype is None else dtypes.float_dtype(dtype)
    return loading.point(plan, weights, target, Settings(check_finite, device, route))


def bspline_interpolate_states(
    anchor_states: Sequence[Source],
    query_point: float | Sequence[float],
    X: Sequence[float],
    device: DeviceLike,
    dtype: torch.dtype | None,
    order: int = 3,
    *,
    check_finite: bool = True,
    route: Route = "auto",
) -> dict[str, torch.Tensor]:
    """The value of scipy's make_interp_spline(X, anchors, k=order), also outside X.

    A sequence of points adds a leading axis, and `dtype=None` gives float64.
    """
    plan = align_exactly(anchor_states)
    spline = fit(X, order, plan.width, "X")
    target = dtypes.F64 if dtype is None else dtypes.float_dtype(dtype)
    settings = Settings(check_finite, device, route)
    if is_list(query_point):
        weights = [spline.weights(point) for point in numbers(query_point, "query_point")]
        return _noting_variances(loading.stacked(plan, weights, target, settings))
    point = spline.weights(number(query_point, "query_point"))
    return _noting_variances(loading.point(plan, point, target, settings))


def _noting_variances(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A spline can dip below its anchors. The drop-in returns what scipy would, and says so."""
    variances = (name for name in state if name.endswith(roles.VARIANCE))
    if negative := [n for n in variances if not state[n].is_meta and (state[n].double() < 0).any()]:
        warn(f"these variances are negative, which makes a model give NaN:{listing(negative, 5)}")
    return state


def lora_scale_states(
    anchor_states: Sequence[Source],
    query_point: float,
    device: DeviceLike,
    dtype: torch.dtype | None,
) -> dict[str, torch.Tensor]:
    """The first anchor's `projector.weight` tensors filled with 2 * query_point, and zero biases."""
    import torch

    scale, place = 2 * number(query_point, "query_point"), resolve_device(device)
    if not is_list(anchor_states) or not len(anchor_states):
        raise ArgumentError("anchor_states must be a list of one or more checkpoints")
    first = Checkpoint(anchor_states[0])
    catalog = first.catalog
    states = {}
    for name in sorted(name for name in catalog.names if "projector." in name):
        if "projector.weight" in name or "projector.bias" in name:
            own = catalog.dtype(catalog.rows[name]) if dtype is None else dtypes.float_dtype(dtype)
            value = scale if "projector.weight" in name else 0.0
            if abs(value) > torch.finfo(own.to_torch()).max:
                raise NonFiniteError(f"{name!r} would be {value}, which is out of range for {own}")
            states[name] = torch.full(
                catalog.shape(name), value, dtype=own.to_torch(), device=place
            )
    if not states:
        warn(f"{first.label} has no projector.weight or projector.bias tensors")
    return states
