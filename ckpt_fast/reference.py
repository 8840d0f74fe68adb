"""The plain scipy and torch path. It is slow, shares nothing with the engine, and checks it.

Results are float64, before any rounding to an output dtype.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.interpolate import make_interp_spline

State = Mapping[str, torch.Tensor]
Anchor = State | str | os.PathLike[str]


def _load(anchors: Sequence[Anchor]) -> list[State]:
    return [anchor if isinstance(anchor, Mapping) else load_file(anchor) for anchor in anchors]


def blend(anchors: Sequence[Anchor], weights: Sequence[float]) -> dict[str, torch.Tensor]:
    """The weighted sum of each float tensor. Other tensors come from the heaviest anchor."""
    states = _load(anchors)
    heaviest = max(reversed(range(len(states))), key=lambda k: (weights[k] != 0, weights[k]))
    return {
        name: sum(
            (w * state[name].double() for state, w in zip(states, weights, strict=True) if w),
            start=torch.zeros(tensor.shape, dtype=torch.float64),
        )
        if tensor.is_floating_point()
        else tensor.clone()
        for name, tensor in states[heaviest].items()
    }


def error_bound(
    anchors: Sequence[Anchor], weights: Sequence[float], name: str, dtype: torch.dtype
) -> torch.Tensor:
    """How far each element of a blend in `dtype` may lie from the exact one."""
    tensors = [state[name] for state in _load(anchors)]
    read = [(w, tensor) for w, tensor in zip(weights, tensors, strict=True) if w]
    wide = torch.float64 in (dtype, *(tensor.dtype for _, tensor in read))
    accumulator = torch.finfo(torch.float64 if wide else torch.float32)
    zero = torch.zeros(tensors[0].shape, dtype=torch.float64)
    exact = sum((w * tensor.double() for w, tensor in read), start=zero)
    mass = sum(((w * tensor.double()).abs() for w, tensor in read), start=zero)
    summing = (len(tensors) + 1) * accumulator.eps * (mass + accumulator.smallest_normal)
    output = torch.finfo(dtype)
    exponent = torch.frexp((exact.abs() + summing).clamp(min=output.smallest_normal)).exponent
    return summing + torch.ldexp(torch.full_like(zero, output.eps / 4), exponent)


def bspline_weights(at: Sequence[float], t: float, order: int) -> list[float]:
    weights: list[float] = make_interp_spline(at, np.eye(len(at)), k=order)(t).tolist()
    return weights


def neighbor_weights(count: int, t: float) -> list[float]:
    stops = np.arange(count + 1) / count
    return [float(np.interp(t, stops, column)) for column in np.eye(count + 1)[1:]]


def bspline_interpolate_states(
    anchor_states: Sequence[Anchor],
    query_point: Any,
    X: Sequence[float],
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    order: int = 3,
) -> dict[str, torch.Tensor]:
    """A scipy fit for each tensor, as programs do it today."""
    states = _load(anchor_states)
    result = {}
    for name in states[0]:
        values = np.stack([state[name].double().numpy() for state in states])
        point = make_interp_spline(np.asarray(X), values, k=order)(query_point)
        result[name] = torch.as_tensor(point).to(device=device, dtype=dtype)
    return result


def neighbor_interpolate_states(
    anchor_states: Sequence[Anchor],
    query_point: float,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
) -> dict[str, torch.Tensor]:
    mixed = blend(anchor_states, neighbor_weights(len(anchor_states), query_point))
    return {
        name: tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        for name, tensor in mixed.items()
    }
