"""Works out the lazy tensors that native code cannot. Their inputs have been lowered already."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import _cpu
from ckpt_fast.dtypes import F32, F64, Dtype, torch_shape
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import AnyStore, Bytes, Filled
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import Called, Derivation, MeanRow, Scaled, Strided

if TYPE_CHECKING:
    import torch

_MEAN_BLOCK = 1 << 21  # elements


def store_for(tensor: Derivation, settings: Settings) -> AnyStore:
    if isinstance(tensor, Called):
        return _call(tensor, settings)
    if isinstance(tensor, MeanRow):
        return _mean_row(tensor, settings)
    if isinstance(tensor, Strided):
        return _in_order(tensor, settings)
    assert isinstance(tensor, Scaled)
    return Filled(partial(_fill_scaled, tensor, settings), tensor.nbytes)


def read_into(
    tensor: Stored, out: NDArray[Any], start: int, dtype: Dtype | None, settings: Settings
) -> None:
    """Fill `out` from element `start` on, cast to `dtype`; with None, from byte `start` on."""
    source, target = (tensor.dtype.code, dtype.code) if dtype else (_cpu.BYTES, _cpu.BYTES)
    stores: list[Any] = [tensor.store, out]
    work = tables.copies(
        stores,
        tables.operands([0], tensor.offset + start * tables.ITEM_SIZE[source], source),
        tables.operands([1], 0, target),
        out.nbytes // tables.ITEM_SIZE[target],
    )
    Host(stores, settings).mix(work)


def to_numpy(tensor: Stored, dtype: Dtype, settings: Settings) -> NDArray[Any]:
    """All of a float tensor, as fp32 or fp64."""
    out = np.empty(math.prod(tensor.shape), str(dtype))
    read_into(tensor, out, 0, dtype, settings)
    return out.reshape(tensor.shape)


def _call(call: Called, settings: Settings) -> torch.Tensor:
    import torch

    def read() -> list[torch.Tensor]:
        return [torch.from_numpy(to_numpy(own, call.dtype, settings)) for own in call.inputs]

    return call.function(read, settings.check_finite)


def _in_order(tensor: Strided, settings: Settings) -> Bytes:
    [span], size = tensor.inputs, max(tensor.dtype.bits // 8, 1)
    read_into(span, source := np.empty(span.nbytes, np.uint8), 0, None, settings)
    shape, strides = torch_shape(tensor.shape, tensor.dtype), [size * own for own in tensor.strides]
    result = (
        np.ndarray(shape, f"V{size}" if size > 8 else f"u{size}", source, 0, strides)
        .flatten()
        .view(np.uint8)
    )
    # A sign is the top bit of a number's last byte.
    if tensor.negated != tensor.conjugated:
        result[size - 1 :: size] ^= 0x80
    if tensor.negated and tensor.dtype.kind == "complex":
        result[size // 2 - 1 :: size] ^= 0x80
    return result


def _mean_row(mean: MeanRow, settings: Settings) -> NDArray[Any]:
    [matrix] = mean.inputs
    count, width = matrix.shape
    total, block = np.zeros(width), np.empty((min(_MEAN_BLOCK // width + 1, count), width))
    for first in range(0, count, len(block)):
        rows = block[: count - first]
        read_into(matrix, rows.reshape(-1), first * width, F64, settings)
        total += rows.sum(axis=0)
    return (total / count).astype(str(mean.dtype))


def _fill_scaled(scaled: Scaled, settings: Settings, out: Bytes, offset: int) -> None:
    flat, position = out.view(np.float32), offset // 4
    read_into(scaled.inputs[0], flat, position, F32, settings)
    scales = to_numpy(scaled.inputs[1], F32, settings)
    if scales.size == 1:
        flat *= scales.item()
        return
    columns, block = scaled.shape[-1], scaled.block
    scales = scales.reshape(-1, -(-columns // block[1]))
    while len(flat):  # the end of a row, whole rows, then the start of a row
        row, column = divmod(position, columns)
        width = min(columns - column, len(flat))
        height = len(flat) // columns if width == columns else 1
        factors = scales[np.arange(row, row + height) // block[0]]
        if factors.shape[1] > 1:
            factors = factors.repeat(block[1], axis=1)[:, column : column + width]
        part = flat[: height * width].reshape(height, width)
        part *= factors
        flat, position = flat[part.size :], position + part.size
