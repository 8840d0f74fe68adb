"""Factors of a matrix that are nearly the best of their rank, by randomized subspace iteration."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

_LEAST_SPARE_COLUMNS = 16
# Each round gains a fraction of what the last did, so stopping here is within 2% of the best error.
_NEGLIGIBLE_GAIN = 0.01
_FP32_NOISE = 1e-6


class Factors(NamedTuple):
    b: torch.Tensor
    a: torch.Tensor
    lost: float  # squared Frobenius norms
    whole: float


def factors_of(matrix: torch.Tensor, rank: int, seed: int) -> Factors:
    """The matrix must be finite. It is overwritten."""
    import torch

    # Small changes would underflow when squared twice.
    size = max(map(abs, map(float, matrix.aminmax()))) or 1.0
    whole = _energy(matrix.div_(size))
    width = rank + max(rank // 2, _LEAST_SPARE_COLUMNS)
    if 2 * width > min(matrix.shape):
        u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
    else:
        u, values, vh = _leading(matrix, rank, width, whole, seed)
    root = values[:rank].sqrt()
    b, a = u[:, :rank] * root, root[:, None] * vh[:rank]
    lost = _energy(matrix.addmm_(b, a, alpha=-1))
    return Factors(b * size**0.5, a * size**0.5, lost * size**2, whole * size**2)


def _leading(
    matrix: torch.Tensor, rank: int, width: int, whole: float, seed: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    import torch

    generator = torch.Generator().manual_seed(seed)
    right = torch.randn(matrix.shape[1], width, generator=generator, dtype=matrix.dtype)
    kept = -whole
    while True:
        left = torch.linalg.qr(matrix @ right).Q
        right, core = torch.linalg.qr(matrix.T @ left)
        u, values, vh = torch.linalg.svd(core.T)
        before, kept = kept, float(values[:rank].double().square().sum())
        if kept - before <= max(_NEGLIGIBLE_GAIN * (whole - kept), _FP32_NOISE * whole):
            return left @ u, values, vh @ right.T


def _energy(matrix: torch.Tensor) -> float:
    return float(matrix.norm(dim=1).double().square().sum())
