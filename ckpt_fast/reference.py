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

    DARE and DELLA take `kept`, a mask for each model, in place of drawing one.
    """
    if (axis := _axis_of_lines(given)) is not None and models[0].ndim > 1:
        return _line_by_line(method, models, base, axis, given)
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
        pairs = itertools.combinations(deltas, 2)
        cosine = torch.stack(
            [a @ b / (a.norm() * b.norm()).clamp(min=1e-6) for a, b in pairs]
        ).mean()
        result = origin + deltas.mean(0) * len(deltas) * cosine / (1 + (len(deltas) - 1) * cosine)
    elif method == "nearswap":
        result = origin.lerp(points[0], (given["t"] / deltas[0].abs()).nan_to_num(1).clamp(0, 1))
    elif method == "sce":
        result = origin + _sce(deltas, given.get("select_topk", 1))
    elif method == "arcee_fusion":
        result = _fused(origin.view(models[0].shape), models[0].double())
    elif method in ("ram", "ramplus_tl"):
        gain = given.get("r", 0.1) if method == "ramplus_tl" else 0
        result = origin + _ram(deltas, given.get("epsilon", 1e-5), gain, given.get("alpha", 0.2))
    else:
        result = origin + given.get("lambda_", 1) * _task_vector(method, deltas, weights, given)
    return result.view(models[0].shape)


def _axis_of_lines(given: Mapping[str, Any]) -> int | None:
    if not given.get("nuslerp_flatten", True):
        return 0 if given.get("nuslerp_row_wise") else -1
    return -1 if given.get("filter_wise") else None


def _line_by_line(
    method: str,
    models: Sequence[torch.Tensor],
    base: torch.Tensor | None,
    axis: int,
    given: Mapping[str, Any],
) -> torch.Tensor:
    tensors = torch.stack([t.double().movedim(axis, -1) for t in [*models, base] if t is not None])
    lines = [
        merge(method, list(own[: len(models)]), None if base is None else own[-1], **given)
        for own in tensors.flatten(1, -2).unbind(1)
    ]
    return torch.stack(lines).view(tensors.shape[1:]).movedim(-1, axis)


def _agreeing(terms: torch.Tensor) -> torch.Tensor:
    return (terms.sign() == torch.where(terms.sum(0) >= 0, 1, -1)).double()


def _sce(deltas: torch.Tensor, share: float) -> torch.Tensor:
    if share < 1:
        variance = deltas.var(0, correction=0)
        order = variance.sort(descending=True, stable=True).indices
        deltas = deltas.index_fill(1, order[int(share * int(variance.count_nonzero())) :], 0)
    power = deltas.square().mean(1, keepdim=True)
    weights = _agreeing(deltas) * (power / power.sum() if power.sum() >= 1e-6 else 1 / len(deltas))
    return (deltas * weights).sum(0) / weights.sum(0).clamp(min=1e-6)


def _fused(base: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    ours, theirs = model.log_softmax(-1), base.log_softmax(-1)
    importance = (model - base).abs() * (ours.exp() * (ours - theirs)).sum(-1, keepdim=True)
    lower, median, upper = np.quantile(importance.numpy(), [0.25, 0.5, 0.75], method="lower")
    return torch.where(importance >= median + 1.5 * (upper - lower), model, base)


def _ram(deltas: torch.Tensor, epsilon: float, gain: float, most: float) -> torch.Tensor:
    changed = deltas.abs() > epsilon
    count = changed.sum(0)
    ratio = (changed & (count > 1)).sum(1).double() / (changed & (count == 1)).sum(1)
    scales = torch.where(count == 1, 1 + gain * ratio.nan_to_num(0).clamp(max=most)[:, None], 1)
    return (deltas * changed * scales).sum(0) / count.clamp(min=1)


def della_chances(delta: torch.Tensor, density: float, epsilon: float) -> torch.Tensor:
    """The chance that DELLA keeps each element of a matrix."""
    ranks = delta.float().abs().argsort(dim=-1, stable=True).argsort(dim=-1).double()
    return density + epsilon * (2 * ranks / (delta.shape[-1] - 1) - 1)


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
        elif density == 0:
            keep[:] = False
        elif method.startswith(("dare", "della")):
            keep = given["kept"][k].flatten()
        elif method == "ties":
            keep[order[: max(1, int(density * count))]] = True
        else:
            gamma = given["gamma"][k] if "gamma" in given else 0.01
            outliers = min(int(gamma * count), count - int(density * count))
            keep[order[outliers : outliers + int(density * count)]] = True
        kept = delta * keep
        if given.get("rescale", method.startswith(("dare", "della"))) and kept.any():
            kept = kept * delta.abs().sum() / kept.abs().sum()
        thinned.append(weights[k] * kept)
    terms = torch.stack(thinned)
    votes = method.endswith("ties") or method == "della"
    agree = _agreeing(terms) if votes else torch.ones_like(terms)
    normalize = given.get("normalize", method in ("ties", "della"))
    divisor = weights @ agree if normalize else torch.ones(count)
    return (terms * agree).sum(0) / torch.where(divisor == 0, 1, divisor)
