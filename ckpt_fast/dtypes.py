"""Every dtype that a checkpoint can hold. Tables refer to one by its `code`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckpt_fast.errors import ArgumentError, FormatError, unknown

if TYPE_CHECKING:
    import torch

DtypeLike: TypeAlias = "str | torch.dtype | Dtype"
Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True)
class Dtype:
    code: int
    name: str  # as safetensors spells it
    torch_name: str | None
    bits: int
    # The engine computes on "float" alone. "exotic" floats and complex numbers are only copied.
    kind: Literal["float", "integer", "exotic", "complex"]

    def __str__(self) -> str:
        return self.torch_name or self.name

    def to_torch(self) -> torch.dtype:
        import torch

        found: torch.dtype | None = getattr(torch, self.torch_name or "", None)
        if found is None:
            raise FormatError(f"torch {torch.__version__} has no dtype for {self.name} tensors")
        return found


# The first six are in the order of `Dtype` in csrc/core/table.h.
ALL = (
    F64 := Dtype(0, "F64", "float64", 64, "float"),
    F32 := Dtype(1, "F32", "float32", 32, "float"),
    BF16 := Dtype(2, "BF16", "bfloat16", 16, "float"),
    F16 := Dtype(3, "F16", "float16", 16, "float"),
    E4M3 := Dtype(4, "F8_E4M3", "float8_e4m3fn", 8, "float"),
    E5M2 := Dtype(5, "F8_E5M2", "float8_e5m2", 8, "float"),
    Dtype(6, "BOOL", "bool", 8, "integer"),
    U8 := Dtype(7, "U8", "uint8", 8, "integer"),
    Dtype(8, "I8", "int8", 8, "integer"),
    Dtype(9, "U16", "uint16", 16, "integer"),
    Dtype(10, "I16", "int16", 16, "integer"),
    Dtype(11, "U32", "uint32", 32, "integer"),
    Dtype(12, "I32", "int32", 32, "integer"),
    Dtype(13, "U64", "uint64", 64, "integer"),
    Dtype(14, "I64", "int64", 64, "integer"),
    Dtype(15, "F8_E8M0", "float8_e8m0fnu", 8, "exotic"),
    Dtype(16, "F8_E4M3FNUZ", "float8_e4m3fnuz", 8, "exotic"),
    Dtype(17, "F8_E5M2FNUZ", "float8_e5m2fnuz", 8, "exotic"),
    Dtype(18, "F6_E2M3", None, 6, "exotic"),
    Dtype(19, "F6_E3M2", None, 6, "exotic"),
    F4 := Dtype(20, "F4", "float4_e2m1fn_x2", 4, "exotic"),
    Dtype(21, "C64", "complex64", 64, "complex"),
    # torch has this one and safetensors does not.
    C128 := Dtype(22, "C128", "complex128", 128, "complex"),
)
FLOATS = ALL[:6]
IN_SAFETENSORS = {dtype.name: dtype for dtype in ALL if dtype is not C128}

BITS = np.array([dtype.bits for dtype in ALL])
IS_FLOAT = np.array([dtype.kind == "float" for dtype in ALL])
IS_INTEGER = np.array([dtype.kind == "integer" for dtype in ALL])
IS_INERT = ~(IS_FLOAT | IS_INTEGER)
IS_EXOTIC = np.array([dtype.kind == "exotic" for dtype in ALL])

_SPELLINGS = {
    **{"fp64": F64, "fp32": F32, "bf16": BF16, "fp16": F16, "fp8_e4m3fn": E4M3, "fp8_e5m2": E5M2},
    **{"double": F64, "float": F32, "half": F16, "fp8_e4m3": E4M3, "e4m3": E4M3, "e5m2": E5M2},
    **{str(dtype): dtype for dtype in FLOATS},
    **{dtype.name.lower(): dtype for dtype in FLOATS},
}
BY_TORCH_NAME = {f"torch.{dtype}": dtype for dtype in ALL if dtype.torch_name}


def float_dtype(dtype: DtypeLike) -> Dtype:
    """The dtype that a user named for an output."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if f"torch.{name}" in BY_TORCH_NAME:
        raise ArgumentError(f"cannot cast to {name}; use one of: {', '.join(map(str, FLOATS))}")
    raise unknown("dtype", name, list(_SPELLINGS)[:6])


@functools.cache
def from_torch(dtype: torch.dtype) -> Dtype | None:
    return BY_TORCH_NAME.get(str(dtype))


def torch_shape(shape: Shape, dtype: Dtype) -> Shape:
    """torch counts F4 values in pairs; safetensors, and our tables, count them singly."""
    return (*shape[:-1], shape[-1] // 2) if dtype is F4 and shape else shape


def _promoted(kinds: list[Dtype]) -> Dtype:
    widest = [kind for kind in kinds if kind.bits == max(other.bits for other in kinds)]
    if len(widest) == 1:
        return widest[0]
    return BF16 if widest and widest[0].bits == 8 else F32


# For a set of floats, with bit `code` set for each: torch's promotion, extended to fp8.
PROMOTED = np.array(
    [
        _promoted([d for d in FLOATS if chosen >> d.code & 1]).code
        for chosen in range(2 ** len(FLOATS))
    ]
)
