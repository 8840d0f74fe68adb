"""Quantized inputs: fp8 weights are read as their scaled values, and other schemes are refused."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.engine.reading import Stored
from ckpt_fast.engine.tables import Bytes
from ckpt_fast.errors import MismatchError
from ckpt_fast.models import embeddings
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Catalog, Computed

_PACKED = re.compile(
    r"\.(qweight|qzeros|absmax|quant_map|quant_state\.\w+|SCB|weight_packed|weight_zero_point|W_q)$"
)
# Each of these multiplies the module's weight, whatever "inv" suggests.
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale")
# These describe activations or the scheme, and mean nothing once the weights are not fp8.
_LEFTOVERS = re.compile(
    r"(^|\.)(input_scale|scale_input|activation_scale|input_scale_ub|output_scale"
    r"|(q|k|v|kv|prob)_scale|scaled_fp8|comfy_quant)$"
)
_USUAL_BLOCK = (128, 128)


class Input(NamedTuple):
    """A checkpoint, as a blend reads it."""

    checkpoint: Checkpoint
    catalog: Catalog
    default_dtypes: Ints  # what each tensor counts as when the output's dtype is worked out
    scaled: int = 0  # how many fp8 tensors are read through their scales

    @classmethod
    def plain(cls, checkpoint: Checkpoint) -> Input:
        return cls(checkpoint, checkpoint.catalog, checkpoint.catalog.dtypes)

    @property
    def label(self) -> str:
        return self.checkpoint.label

    def with_head(self, name: str) -> Input:
        """With the tied head that its file leaves out, as a second name for the embedding."""
        extended = embeddings.with_head(self.catalog, name)
        sources = [self.catalog.rows[extended.ties.get(own, own)] for own in extended.names]
        return self._replace(catalog=extended, default_dtypes=self.default_dtypes[sources])


@dataclass(frozen=True)
class Scaled(Computed):
    """fp8 values times their scales, in fp32."""

    values: Stored
    scales: Stored
    block: tuple[int, int]  # the rows and columns that share a scale

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.values.shape)

    @property
    def sources(self) -> list[Any]:
        return [self.values.store, self.scales.store]

    @property
    def stored_bytes(self) -> int:
        return self.values.stored_bytes + self.scales.stored_bytes

    def fill(self, out: Bytes, offset: int, strict: bool) -> None:
        flat, position = out.view(np.float32), offset // 4
        self.values.read_into(flat, position, dtypes.F32)
        scales = self.scales.to_numpy()
        if scales.size == 1:
            flat *= scales.item()
            return
        columns = self.values.shape[-1]
        scales = scales.reshape(-1, -(-columns // self.block[1]))
        while len(flat):  # the end of a row, whole rows, then the start of a row
            row, column = divmod(position, columns)
            width = min(columns - column, len(flat))
            height = len(flat) // columns if width == columns else 1
            factors = scales[np.arange(row, row + height) // self.block[0]]
            if factors.shape[1] > 1:
                factors = factors.repeat(self.block[1], axis=1)[:, column : column + width]
            part = flat[: height * width].reshape(height, width)
            part *= factors
            flat, position = flat[part.size :], position + part.size


def dequantized(checkpoint: Checkpoint) -> Input:
    catalog = checkpoint.catalog
    suspect = (dtypes.BITS[catalog.dtypes] <= 8) | dtypes.IS_INTEGER[catalog.dtypes]
    names = [catalog.names[row] for row in np.flatnonzero(suspect)]
    scale_names = {name: _scale_name(catalog, name) for name in names}
    packed = [name for name in catalog.names if _PACKED.search(name)] if names else []
    packed += [
        s
        for name, s in scale_names.items()
        if s and catalog.dtype(catalog.rows[name]).kind != "float"
    ]
    if packed:
        raise MismatchError(
            f"{checkpoint.label} is quantized (it has the tensor {packed[0]!r}). Packed weights "
            "cannot be blended or cast; use the model that it was quantized from."
        )
    scales = {name: scale for name, scale in scale_names.items() if scale}
    fp8 = [name for name in names if catalog.dtype(catalog.rows[name]).kind == "float"]
    if not fp8:
        return Input.plain(checkpoint)
    used = set(scales.values())
    rest = [name for name in catalog.names if name not in used and not _LEFTOVERS.search(name)]
    _refuse_unknown_scales(checkpoint, fp8, rest)
    if not scales:
        return Input.plain(checkpoint)
    computed = {
        name: (_scaled(checkpoint, name, scale), dtypes.F32) for name, scale in scales.items()
    }
    result = catalog.with_computed(computed).select(rest)
    defaults = np.where([name in scales for name in rest], dtypes.BF16.code, result.dtypes)
    return Input(checkpoint, result, defaults, len(scales))


def _scale_name(catalog: Catalog, name: str) -> str | None:
    candidates = [f"{name}_scale", f"{name}_scale_inv"]
    if name.rpartition(".")[2] == "weight":
        candidates += [name.removesuffix("weight") + scale for scale in _SCALES]
    return next((candidate for candidate in candidates if candidate in catalog.rows), None)


def _refuse_unknown_scales(checkpoint: Checkpoint, fp8: list[str], rest: list[str]) -> None:
    modules = {name.rpartition(".")[0] for name in fp8 if len(checkpoint.catalog.shape(name)) > 1}
    for name in rest:
        module, _, last = name.rpartition(".")
        # ComfyUI models have fp8 parameters such as "scale_shift_table" that scale no weight.
        if (
            module in modules
            and re.search(r"scales?(_inv|_\d)?$|zero_point", last)
            and name not in fp8
        ):
            raise MismatchError(
                f"{checkpoint.label}: cannot tell how {name!r} scales its fp8 weights"
            )


def _scaled(checkpoint: Checkpoint, name: str, scale_name: str) -> Scaled:
    values, scales = Stored.of(checkpoint.catalog, name), Stored.of(checkpoint.catalog, scale_name)
    block = _block(values.shape, scales.shape, _configured_block(checkpoint.config))
    if block is None or scales.dtype.kind != "float":
        raise MismatchError(
            f"{checkpoint.label}: cannot tell how {scale_name!r}, {scales.dtype} "
            f"{list(scales.shape)}, scales {name!r}, {list(values.shape)}. Float scales per tensor, "
            "row or block are understood"
        )
    return Scaled(values, scales, block)


def _configured_block(config: Mapping[str, Any]) -> tuple[int, int] | None:
    scheme = config.get("quantization_config")
    # compressed-tensors keeps the size a few levels down, under another name.
    found = re.search(r'"(?:weight_block_size|block_structure)": (\[[\d, ]*\])', json.dumps(scheme))
    size = json.loads(found[1]) if found else None
    valid = (
        isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size)
    )
    return (size[0], size[1]) if size and valid else None


def _block(
    shape: Shape, scales: Shape, configured: tuple[int, int] | None
) -> tuple[int, int] | None:
    if math.prod(scales) == 1:
        return 1, 1
    if len(shape) < 2 or 0 in scales:
        return None
    if scales in (shape[:-1], (*shape[:-1], 1)):
        return 1, shape[-1]
    if len(shape) != 2 or len(scales) != 2:
        return None
    even = (
        None
        if shape[0] % scales[0] or shape[1] % scales[1]
        else (shape[0] // scales[0], shape[1] // scales[1])
    )
    fitting = {
        (min(block[0], shape[0]), min(block[1], shape[1]))
        for block in ([configured] if configured else [_USUAL_BLOCK, even])
        if block and all(-(-size // side) == n for size, side, n in zip(shape, block, scales))
    }
    return fitting.pop() if len(fitting) == 1 else None
