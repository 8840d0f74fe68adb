"""Quantized inputs: fp8 weights are read as their scaled values, and other schemes are refused."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.errors import MismatchError, counted
from ckpt_fast.models import configs
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.listing import join
from ckpt_fast.tensors.catalog import Catalog
from ckpt_fast.tensors.expressions import Scaled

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


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """With fp8 weights read through their scales, which are then no part of the model."""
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
        return checkpoint
    used = set(scales.values())
    rest = [name for name in catalog.names if name not in used and not _LEFTOVERS.search(name)]
    _refuse_unknown_scales(checkpoint, fp8, rest)
    if not scales:
        return checkpoint
    values = {name: _scaled(checkpoint, name, scale).tensor for name, scale in scales.items()}
    return _unquantized(checkpoint.altered(catalog.with_tensors(values).select(rest)))


def notes(model: Checkpoint) -> list[str]:
    count = sum(type(store) is Scaled for store in model.catalog.stores)
    return [f"read {counted(count, 'fp8 tensor')} of {model.label} through their scales"] * bool(
        count
    )


def check_cast(model: Checkpoint, tensors: Catalog, codes: Ints) -> None:
    """A copy has fp8 weights and their scales as they were stored."""
    cast = (codes != tensors.dtypes) & (dtypes.BITS[tensors.dtypes] == 8)
    if cast.any() and dequantized(model) is not model:
        raise MismatchError(
            f"{model.label} holds fp8 weights with scales, which a copy would cast without them. "
            "Use blend([source]), which applies the scales"
        )


def true_of(model: Checkpoint, output: Catalog) -> Checkpoint:
    """The model, with no word of quantization unless the output has a matrix that may be codes."""
    if "quantization_config" not in configs.text_part(model.config):
        return model
    narrow = ~dtypes.IS_FLOAT[output.dtypes] | (dtypes.BITS[output.dtypes] <= 8)
    matrices = (output.shapes[row] for row in np.flatnonzero(narrow).tolist())
    return model if any(len(shape) > 1 for shape in matrices) else _unquantized(model)


def _unquantized(model: Checkpoint) -> Checkpoint:
    metadata = {key: value for key, value in model.metadata.items() if "quantization" not in key}
    model = model.altered(replace(model.catalog, metadata=metadata))
    for folder in model.origin.stems or [""]:
        model = configs.edited(
            model,
            lambda config: configs.without(config, "quantization_config"),
            join(folder, "config.json"),
        )
    return model.with_files({"hf_quant_config.json": None})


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
    values, scales = checkpoint.catalog.tensor(name), checkpoint.catalog.tensor(scale_name)
    block = _block(values.shape, scales.shape, _configured_block(checkpoint.config))
    if block is None or scales.dtype.kind != "float":
        raise MismatchError(
            f"{checkpoint.label}: cannot tell how {scale_name!r}, {scales.dtype} "
            f"{list(scales.shape)}, scales {name!r}, {list(values.shape)}. Float scales per tensor, "
            "row or block are understood"
        )
    return Scaled((values, scales), values.shape, dtypes.F32, block)


def _configured_block(config: Mapping[str, Any]) -> tuple[int, int] | None:
    scheme = configs.text_part(config).get("quantization_config")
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
