"""Checkpoints held in memory: finding the weights in a dict, and cataloguing them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import ArgumentError, FormatError, listing, unknown
from ckpt_fast.formats.catalog import Catalog, catalog_of, find_ties

if TYPE_CHECKING:
    import torch

_TRAINING_STATE = re.compile(r"optim|sched|rng|random|scaler|callbacks|loops|hyper_param|hparams")
_MAX_DEPTH = 3


def find_weights(content: Any, label: str, key: str | None) -> dict[str, torch.Tensor]:
    """The state dict that `content` is, or the one that a training checkpoint holds."""
    if not isinstance(content, Mapping):
        raise FormatError(f"{label} does not hold a dict of tensors; save `model.state_dict()`")
    nested = dict(_state_dicts(content, ""))
    own = _tensors_in(content)
    if key is not None:
        if key in nested:
            return nested[key]
        if not nested:
            raise ArgumentError(f"{label} holds no nested dict of tensors, so no key {key!r}")
        raise unknown(f"key of {label}", key, nested)
    models = {path: found for path, found in nested.items() if not _TRAINING_STATE.search(path)}
    # Loose tensors beside a state dict are usually a loss or a step count.
    if sum(tensor.ndim > 0 for tensor in own.values()) > max(map(len, models.values()), default=0):
        return own
    if len(models) > 1:
        raise ArgumentError(
            f"{label} holds more than one set of weights:{listing(list(models))}\n"
            "Choose one with key= (--key)."
        )
    if models:
        return next(iter(models.values()))
    if content and not own:
        raise FormatError(f"{label} holds no torch tensors under string keys")
    return own


def _tensors_in(content: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    from torch import Tensor

    return {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}


def _state_dicts(
    content: Mapping[Any, Any], prefix: str, depth: int = 1
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    for name, value in content.items():
        if isinstance(value, dict) and isinstance(name, str) and not name.endswith("_extra_state"):
            tensors = _tensors_in(value)
            if tensors and 2 * len(tensors) >= len(value):
                yield prefix + name, tensors
            if depth < _MAX_DEPTH:
                yield from _state_dicts(value, f"{prefix}{name}.", depth + 1)


def describe(name: str, tensor: torch.Tensor, label: str) -> tuple[Shape, Dtype]:
    import torch

    dtype = dtypes.from_torch(tensor.dtype)
    if dtype is None or tensor.layout is not torch.strided:
        kind = tensor.dtype if dtype is None else tensor.layout
        raise FormatError(f"{label}: tensor {name!r} is {kind}, which ckpt_fast does not handle")
    shape = tuple(tensor.shape)
    return ((*shape[:-1], 2 * shape[-1]) if dtype is dtypes.F4 and shape else shape), dtype


def is_dense(value: object) -> bool:
    """Whether this is a tensor of a kind that the engine can read."""
    import torch

    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    return dtypes.from_torch(value.dtype) is not None and not value.is_meta


def identity(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Equal for tensors that are the same view of the same memory."""
    address = tensor.data_ptr()
    return (
        (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.device) if address else None
    )


@collection_paused()
def catalog_of_tensors(tensors: Mapping[str, torch.Tensor], label: str) -> Catalog:
    entries, addresses = [], []
    for name, tensor in tensors.items():
        shape, dtype = describe(name, tensor, label)
        addresses.append(_address(tensor))
        if not addresses[-1] and tensor.numel():
            raise ArgumentError(
                f"{label}: tensor {name!r} has no data of its own; it is on the meta device, "
                "offloaded or distributed"
            )
        # A detached view keeps this memory even if the model is later moved or cast.
        entries.append((name, shape, dtype, tensor.detach(), 0))
    shares = len(set(addresses)) < len(addresses)
    return catalog_of(
        entries, find_ties(tensors, map(identity, tensors.values())) if shares else {}
    )


def _address(tensor: torch.Tensor) -> int:
    try:
        return 0 if tensor.is_meta else tensor.data_ptr()
    except RuntimeError:
        return 0
