"""The best that an expert writes with torch alone."""

from __future__ import annotations

import functools

import torch
from safetensors.torch import load_file

State = dict[str, torch.Tensor]


def lerp(a: str, b: str, weight: float, dtype: torch.dtype, device: str = "cpu") -> State:
    first, second = load_file(a, device), load_file(b, device)
    return {name: torch.lerp(first[name], second[name], weight).to(dtype) for name in first}


def weighted_sum(
    paths: list[str], weights: list[float], dtype: torch.dtype, device: str = "cpu"
) -> State:
    first, *others = (load_file(path, device) for path in paths)
    result = {}
    for name, tensor in first.items():
        total = tensor.to(torch.float32, copy=True).mul_(weights[0])
        for other, weight in zip(others, weights[1:]):
            total.add_(other[name], alpha=weight)
        result[name] = total.to(dtype)
    return result


@functools.cache
def _compiled():
    @torch.compile(dynamic=True)
    def mix(target, weights, *anchors):
        target.copy_(sum(weights[k] * anchor.float() for k, anchor in enumerate(anchors)))

    return mix


def compiled_step(target: State, anchors: list[State], weights: list[float]):
    """A function that overwrites the target with a weighted sum, by one fused kernel per tensor."""
    rows = [
        (tensor.view(-1), [anchor[name].view(-1) for anchor in anchors])
        for name, tensor in target.items()
    ]
    factors, mix = torch.tensor(weights, device=rows[0][0].device), _compiled()

    def step() -> None:
        for tensor, sources in rows:
            mix(tensor, factors, *sources)

    return step


def foreach_step(target: State, anchors: list[State], weights: list[float]):
    """The same with multi-tensor operations. It rounds at each one, so it is also less exact."""
    tensors, columns = (
        list(target.values()),
        [[anchor[name] for name in target] for anchor in anchors],
    )

    def step() -> None:
        torch._foreach_copy_(tensors, columns[0])
        torch._foreach_mul_(tensors, weights[0])
        for column, weight in zip(columns[1:], weights[1:]):
            torch._foreach_add_(tensors, column, alpha=weight)

    return step


def lerp_step(target: State, a: State, b: State, weight: float):
    rows = [(a[name], b[name], tensor) for name, tensor in target.items()]

    def step() -> None:
        for first, second, tensor in rows:
            torch.lerp(first, second, weight, out=tensor)

    return step
