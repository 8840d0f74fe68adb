"""The plain scipy and torch path. It is slow, shares nothing with the engine, and checks it.

Unless a function takes a dtype, its results are float64.
"""

from __future__ import annotations

import itertools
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
        if not states[0][name].is_floating_point():
            result[name] = states[0][name].to(device)
            continue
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


def plain_lerp(
    a: Anchor, b: Anchor, weight: float, dtype: torch.dtype | None = None
) -> dict[str, torch.Tensor]:
    """`(1 - w) * a + w * b` in the tensors' own dtype, as programs do it today. A baseline only."""
    first, second = _load([a, b])
    return {
        name: ((1 - weight) * x + weight * second[name]).to(dtype) if x.is_floating_point() else x
        for name, x in first.items()
    }


def merge(
    method: str, models: Sequence[torch.Tensor], base: torch.Tensor | None = None, **given: Any
) -> torch.Tensor:
    """One tensor of a merge, as its paper has it. Per-model parameters are lists.

    The DARE methods take `kept`, a mask for each model, in place of drawing one.
    """
    points = [model.double().flatten() for model in models]
    origin = torch.zeros_like(points[0]) if base is None else base.double().flatten()
    weights = torch.tensor(given.get("weight", [1] * len(points)), dtype=torch.float64)
    deltas = torch.stack(points) - origin
    if method == "linear":
        result = weights @ deltas / (weights.sum() if given.get("normalize", True) else 1)
    elif method == "passthrough":
        result = points[0] * given.get("scale", 1)
    elif method == "slerp":
        result = _slerp(origin, points[0], given["t"], 0.9995)
    elif method == "nuslerp":
        result = origin + _slerp(deltas[0], deltas[1], float(weights[1] / weights.sum()), 1 - 1e-12)
    elif method == "multislerp":
        weights = weights / weights.sum() if given.get("normalize_weights", True) else weights
        result = origin + _unit(weights @ _unit(deltas)) * (weights @ deltas.norm(dim=1))
    elif method == "karcher":
        result = (
            _karcher(_unit(deltas), given.get("max_iter", 10), given.get("tol", 1e-5))
            * deltas.norm(dim=1).mean()
        )
    elif method == "model_stock":
        cosine = torch.stack(
            [_unit(a) @ _unit(b) for a, b in itertools.combinations(deltas, 2)]
        ).mean()
        result = origin + deltas.mean(0) * len(deltas) * cosine / (1 + (len(deltas) - 1) * cosine)
    else:
        result = origin + given.get("lambda_", 1) * _task_vector(method, deltas, weights, given)
    return result.view(models[0].shape)


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x / x.norm(dim=-1, keepdim=True).clamp(min=1e-300)


def _slerp(a: torch.Tensor, b: torch.Tensor, t: float, parallel: float) -> torch.Tensor:
    cosine = _unit(a) @ _unit(b)
    if cosine.abs() > parallel:
        return a.lerp(b, t)
    angle = cosine.acos()
    return (((1 - t) * angle).sin() * a + (t * angle).sin() * b) / angle.sin()


def _karcher(units: torch.Tensor, steps: int, tolerance: float) -> torch.Tensor:
    mean = _unit(units.mean(0))
    for _ in range(steps):
        cosines = (units @ mean).clamp(-1, 1)[:, None]
        tangent = (cosines.acos() * _unit(units - cosines * mean)).mean(0)
        if tangent.norm() < tolerance:
            break
        mean = tangent.norm().cos() * mean + tangent.norm().sin() * _unit(tangent)
    return mean


def _task_vector(
    method: str, deltas: torch.Tensor, weights: torch.Tensor, given: Mapping[str, Any]
) -> torch.Tensor:
    count, thinned = deltas.shape[1], []
    for k, delta in enumerate(deltas):
        density = given["density"][k] if "density" in given else 1
        # Ranked as fp32 has them, the lower index first among equals.
        order = delta.float().abs().sort(descending=True, stable=True).indices
        keep = torch.zeros(count, dtype=torch.bool)
        if density == 1 or method == "task_arithmetic":
            keep[:] = True
        elif method.startswith("dare"):
            keep = given["kept"][k].flatten()
        elif method == "ties":
            keep[order[: max(1, int(density * count))]] = True
        else:
            gamma = given["gamma"][k] if "gamma" in given else 0.01
            outliers = min(int(gamma * count), count - int(density * count))
            keep[order[outliers : outliers + int(density * count)]] = True
        kept = delta * keep
        if given.get("rescale", method.startswith("dare")) and kept.any():
            kept = kept * delta.abs().sum() / kept.abs().sum()
        thinned.append(weights[k] * kept)
    terms = torch.stack(thinned)
    agree = torch.ones_like(terms)
    if method.endswith("ties"):
        agree = (terms.sign() == torch.where(terms.sum(0) >= 0, 1, -1)).double()
    divisor = weights @ agree if given.get("normalize", method == "ties") else torch.ones(count)
    return (terms * agree).sum(0) / torch.where(divisor == 0, 1, divisor)
