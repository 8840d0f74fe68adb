"""Hashes of tensor names and shapes, by which model registries tell architectures apart."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from ckpt_fast.dropin.load import Paths, each_path, unwrapped
from ckpt_fast.errors import FormatError
from ckpt_fast.formats import torch_files
from ckpt_fast.formats.sources import torch_file_at
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import PathLike


def convert_state_dict_to_keys_dict(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """The same nesting with each tensor replaced by its shape. Other values are left out."""
    if isinstance(state_dict, Checkpoint):
        catalog = state_dict.catalog
        return dict(zip(catalog.names, map(list, catalog.shapes)))
    from torch import Tensor

    return {
        key: list(value.shape)
        if isinstance(value, Tensor)
        else convert_state_dict_to_keys_dict(value)
        for key, value in state_dict.items()
        if isinstance(value, (Tensor, Mapping))
    }


def load_keys_dict(file_path: Paths) -> dict[Any, Any]:
    """The shapes of what `load_state_dict` would give, with no tensor data read."""
    shapes: dict[Any, Any] = {}
    for path in each_path(file_path):
        file = torch_file_at(path, "stream")
        content = (
            unwrapped(torch_files.load_outline(file))
            if file
            else Checkpoint.of_part(path, "stream")
        )
        if not isinstance(content, Mapping):
            raise FormatError(f"{file} does not hold a dict of tensors")
        found = convert_state_dict_to_keys_dict(content)
        shapes.update(found if file else {name: found[name] for name in sorted(found)})
    return shapes


def load_keys_dict_from_safetensors(file_path: PathLike) -> dict[Any, Any]:
    return load_keys_dict(file_path)


def load_keys_dict_from_bin(file_path: PathLike) -> dict[Any, Any]:
    return load_keys_dict(file_path)


def convert_keys_dict_to_single_str(state_dict: Mapping[Any, Any], with_shape: bool = True) -> str:
    """`key` and `key:d0_d1` for each shape, `key|...` for each dict; sorted and joined by commas."""
    items = []
    spelled: dict[tuple[int, ...], str] = {}
    for key, value in state_dict.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, (list, tuple)):
            items.append(key)
            if with_shape:
                shape = tuple(value)
                if shape not in spelled:
                    spelled[shape] = ":" + "_".join(map(str, shape))
                items.append(key + spelled[shape])
        elif isinstance(value, Mapping):
            items.append(f"{key}|{convert_keys_dict_to_single_str(value, with_shape)}")
    return ",".join(sorted(items))


def convert_state_dict_keys_to_single_str(
    state_dict: Mapping[Any, Any], with_shape: bool = True
) -> str:
    return convert_keys_dict_to_single_str(convert_state_dict_to_keys_dict(state_dict), with_shape)


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def hash_state_dict_keys(state_dict: Mapping[Any, Any], with_shape: bool = True) -> str:
    return _md5(convert_state_dict_keys_to_single_str(state_dict, with_shape))


def hash_model_file(path: Paths, with_shape: bool = True) -> str:
    """`hash_state_dict_keys` of a file, or of a list of shards, from headers alone."""
    return _md5(convert_keys_dict_to_single_str(load_keys_dict(path), with_shape))
