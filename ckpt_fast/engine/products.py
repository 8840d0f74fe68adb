"""The product of two LoRA factors, computed by torch a block of rows at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt_fast.dtypes import F64, Dtype
from ckpt_fast.engine.reading import Stored
from ckpt_fast.engine.tables import Bytes
from ckpt_fast.tensors.catalog import Computed, Store

if TYPE_CHECKING:
    import torch

_BLOCK_ELEMENTS = 1 << 19


def matrix(factor: Stored, dtype: Dtype) -> torch.Tensor:
    """A factor with its trailing axes, such as a convolution's, folded into its columns."""
    import torch

    return torch.from_numpy(factor.to_numpy(dtype)).flatten(1)


@dataclass(frozen=True)
class Product(Computed):
    """B @ A, or its transpose."""

    b: Stored
    a: Stored
    transposed: bool
    dtype: Dtype  # fp32 or fp64

    @property
    def nbytes(self) -> int:
        return self.b.shape[0] * math.prod(self.a.shape[1:]) * self.dtype.bits // 8

    @property
    def sources(self) -> list[Store]:
        return [self.b.store, self.a.store]

    @property
    def stored_bytes(self) -> int:
        return self.b.stored_bytes + self.a.stored_bytes

    def fill(self, out: Bytes, offset: int, strict: bool) -> None:
        import torch

        working = self.dtype if _matmul_is_exact() else F64
        b, a = matrix(self.b, working), matrix(self.a, working)
        left, right = (a.T, b.T) if self.transposed else (b, a)
        flat = torch.frombuffer(out, dtype=self.dtype.to_torch())
        columns, first = right.shape[1], offset // flat.element_size()
        # Always the same blocks, so that an element is the same whichever range it is read in.
        height = max(_BLOCK_ELEMENTS // columns, 1)
        for top in range(
            first // columns // height * height, -(-(first + len(flat)) // columns), height
        ):
            rows, start = left[top : top + height], top * columns - first
            part = flat[max(start, 0) : start + len(rows) * columns]
            if (
                len(part) == len(rows) * columns
                and part.dtype == rows.dtype
                and part.data_ptr() % 64 == 0
            ):
                torch.mm(rows, right, out=part.view(len(rows), columns))
            else:
                block = torch.mm(rows, right, out=rows.new_empty(len(rows), columns))
                part.copy_(block.view(-1)[max(-start, 0) :][: len(part)])


def _matmul_is_exact() -> bool:
    """Whether the process has left fp32 products at full precision, with no TF32 or bf16."""
    import torch

    if setting := getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None):
        return setting in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"
