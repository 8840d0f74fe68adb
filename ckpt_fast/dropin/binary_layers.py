"""Saving and loading binarized layers: modules with a `get_save_weight_dict()` method."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckpt_fast.errors import ArgumentError, FormatError, MismatchError, file_errors, listing
from ckpt_fast.formats import torch_files
from ckpt_fast.storage import locations, publish
from ckpt_fast.storage.files import PathLike, SourceFile, encode_json, read_json

if TYPE_CHECKING:
    import torch

_META, _WEIGHTS = "meta.json", "weights.pth"


def _is_binarized(layer: object) -> bool:
    return callable(getattr(layer, "get_save_weight_dict", None))


def _binarized(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if _is_binarized(module)}


def get_bnn_meta(model: torch.nn.Module) -> dict[str, str]:
    return {name: type(layer).__name__ for name, layer in _binarized(model).items()}


def get_bnn_weights(model: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {
        f"{name}_{field}": value
        for name, layer in _binarized(model).items()
        for field, value in layer.get_save_weight_dict().items()
    }


def save_bnn(model: torch.nn.Module, save_path: PathLike) -> None:
    folder = locations.writable(save_path)
    with (
        file_errors(folder),
        publish.scratch_file(folder / _WEIGHTS) as weights,
        publish.scratch_file(folder / _META) as meta,
    ):
        torch_files.write(get_bnn_weights(model), weights)
        meta.write_bytes(encode_json(get_bnn_meta(model)))
        os.replace(weights, folder / _WEIGHTS)
        os.replace(meta, folder / _META)


def load_bnn(
    model: torch.nn.Module,
    load_path: PathLike,
    *,
    layers: ModuleType | Mapping[str, type] | None = None,
) -> torch.nn.Module:
    """Replace each layer that `save_bnn` saved. Classes come from `layers`, or the module `quant`."""
    import torch

    folder = locations.local(load_path)
    meta, weights = read_json(folder / _META), torch_files.load(SourceFile.open(folder / _WEIGHTS))
    if not isinstance(meta, dict) or not isinstance(weights, Mapping):
        raise FormatError(f"{folder} was not written by save_bnn")
    modules = dict(model.named_modules(remove_duplicate=False))
    fits = {
        name
        for name, m in modules.items()
        if name and (isinstance(m, torch.nn.Linear) or _is_binarized(m))
    }
    if homeless := [name for name in meta if name not in fits]:
        raise MismatchError(f"the model has no linear or binarized layer at:{listing(homeless)}")
    replacements = {}
    for name, class_name in meta.items():
        if f"{name}_weight" not in weights:
            raise FormatError(f"{folder / _WEIGHTS} has no weight for the layer {name!r}")
        old = modules[name]
        layer = _layer_class(class_name, layers)(
            weights[f"{name}_weight"], weights.get(f"{name}_bias")
        )
        device = next((tensor.device for tensor in (*old.parameters(), *old.buffers())), None)
        replacements[name] = layer if device is None or device.type == "meta" else layer.to(device)
    for name, layer in replacements.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, layer)
    return model


def _layer_class(name: object, layers: ModuleType | Mapping[str, type] | None) -> type:
    if layers is None:
        try:
            layers = importlib.import_module("quant")
        except ModuleNotFoundError as error:
            if error.name != "quant":
                raise
            raise ArgumentError(
                "there is no module `quant`; pass your layer classes as layers="
            ) from None
    found = (
        layers.get(str(name)) if isinstance(layers, Mapping) else getattr(layers, str(name), None)
    )
    # The name comes from a file, so it may not pick out just any callable.
    if not isinstance(found, type) or not _is_binarized(found):
        raise ArgumentError(f"{name!r} is not a binarized layer class in `layers`")
    return found
