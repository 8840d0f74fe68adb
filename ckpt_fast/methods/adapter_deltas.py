"""The deltas of adapters that are more than a product of two factors. torch works out each one whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ckpt_fast.errors import MismatchError
from ckpt_fast.formats.adapters import Kind

if TYPE_CHECKING:
    import torch

Parts: TypeAlias = "Mapping[str, torch.Tensor]"

RECOMPUTABLE_STARTS = ("pissa", "olora")


@dataclass(frozen=True)
class Delta:
    """A function for a `Called`, whose inputs are the base's weight and then the module's `parts`."""

    what: str  # for errors
    kind: Kind
    parts: tuple[str, ...]
    scale: float
    transposed: bool  # the weight is stored inputs first
    start: str | None  # the initialisation that is to be taken out of the base

    def __call__(self, read: Callable[[], list[torch.Tensor]], strict: bool) -> torch.Tensor:
        import torch

        stored, *tensors = read()
        working = stored.dtype if _matmul_is_exact() else torch.float64
        weight = (stored.T if self.transposed else stored).to(working)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                delta = self._of(
                    weight, {k: own.to(working) for k, own in zip(self.parts, tensors)}
                )
        except RuntimeError as error:
            raise MismatchError(
                f"{self.what} does not fit its weight, {list(stored.shape)}: {error}"
            ) from None
        return (delta.T if self.transposed else delta).to(stored.dtype).contiguous()

    def _of(self, weight: torch.Tensor, parts: Parts) -> torch.Tensor:
        delta = _PRODUCTS[self.kind](parts).mul_(self.scale)
        if delta.flatten(1).shape != weight.flatten(1).shape:
            raise RuntimeError(f"its factors give {list(delta.shape)}")
        delta = delta.reshape(weight.shape)
        if self.start:
            delta -= _first_factors(self.start, weight, len(parts["a"]), self.scale)
        sizes = (
            parts[name] for name in ("magnitude", "mlx_magnitude", "dora_scale") if name in parts
        )
        if (size := next(sizes, None)) is None:
            return delta
        # DoRA sets the norm of each output's weights; in LyCORIS, perhaps of each input's.
        axis = int("dora_scale" in parts and size.ndim > 1 and size.shape[0] == 1 < len(weight))
        whole = delta.add_(weight)
        norms = whole.norm(2, [other for other in range(whole.ndim) if other != axis], keepdim=True)
        return whole.mul_(size.reshape(norms.shape) / norms.where(norms > 0, 1)).sub_(weight)


def _matmul_is_exact() -> bool:
    """Whether the process has left fp32 products at full precision, with no TF32 or bf16."""
    import torch

    if setting := getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None):
        return setting in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"


def _first_factors(start: str, weight: torch.Tensor, rank: int, scale: float) -> torch.Tensor:
    """The part of a weight that an initialisation moved into the factors."""
    import torch

    if start == "olora":
        q, r = torch.linalg.qr(weight)
        return scale * q[:, :rank] @ r[:rank]
    u, values, vh = torch.linalg.svd(weight, full_matrices=False)
    return u[:, :rank] * values[:rank] @ vh[:rank]


def _pair(parts: Parts, name: str, core: str) -> torch.Tensor:
    """LyCORIS's two factors; or, with a core for a convolution, its Tucker form."""
    import torch

    a, b = parts[f"{name}_a"], parts[f"{name}_b"]
    return (
        torch.einsum("ij...,ip,jq->pq...", parts[core], a, b) if core in parts else a @ b.flatten(1)
    )


def _lora(parts: Parts) -> torch.Tensor:
    factors = {"w_a": parts["b"].flatten(1), "w_b": parts["a"].flatten(1)}
    if "mid" in parts:
        factors.update(w_a=factors["w_a"].T, mid=parts["mid"])
    return _pair(factors, "w", "mid")


def _loha(parts: Parts) -> torch.Tensor:
    return _pair(parts, "hada_w1", "hada_t1") * _pair(parts, "hada_w2", "hada_t2")


def _lokr(parts: Parts) -> torch.Tensor:
    import torch

    outer, inner = (
        parts[w] if w in parts else _pair(parts, w, core)
        for w, core in (("lokr_w1", ""), ("lokr_w2", "lokr_t2"))
    )
    return torch.kron(outer.contiguous(), inner.flatten(1).contiguous())


def _mlx(parts: Parts) -> torch.Tensor:
    return parts["mlx_b"].T @ parts["mlx_a"].T


_PRODUCTS = {"lora": _lora, "loha": _loha, "lokr": _lokr, "mlx": _mlx}
