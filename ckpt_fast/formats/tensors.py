"""Checkpoints held in memory: finding the weights in a dict, and cataloguing them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import ArgumentError, FormatError, counted, listing, unknown, warn
from ckpt_fast.formats.catalog import Catalog, catalog_of, find_ties

if TYPE_CHECKING:
    import torch

_TRAINING_STATE = re.compile(
    r"(^|[._])(opt|optim|optimi[sz]ers?|sched|schedulers?|rng|random_states?|scaler|callbacks|loops"
    r"|hyper_parameters|hparams)($|[._\d])",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(r"(^|[._])(models?|net|ema|state_dict|params?|weights?|bias)$", re.IGNORECASE)
_MAX_DEPTH = 3


def find_weights(
    content: Any, label: str, key: str | None, quiet: bool = False
) -> tuple[dict[str, torch.Tensor], str | None]:
    """The state dict that `content` is, or that a training checkpoint holds; and `key`, if used."""
    if not isinstance(content, Mapping):
        raise FormatError(f"{label} does not hold a dict of tensors; save `model.state_dict()`")
    own = _tensors_in(content)
    if len(own) == len(content):
        return own, None
    nested = dict(_state_dicts(content, ""))
    if key is not None and nested:
        if key not in nested:
            raise unknown(f"key of {label}", key, nested)
        return nested[key], key
    models = {path: found for path, found in nested.items() if not _TRAINING_STATE.search(path)}
    # Loose tensors beside a state dict are usually a loss, a step count or a generator's state.
    loose = [
        name for name, tensor in own.items() if tensor.ndim and not _TRAINING_STATE.search(name)
    ]
    opaque = [
        name
        for name, value in content.items()
        if isinstance(name, str) and _WEIGHTS.search(name) and name not in own
        if not isinstance(value, str | int | float | Mapping | None)
    ]
    if len(loose) > max(map(len, models.values()), default=0):
        weights, left_out = own, [*models, *opaque]
    elif len(models) > 1:
        raise ArgumentError(
            f"{label} holds more than one set of weights:{listing(list(models))}\n"
            "Choose one with key= (--key)."
        )
    elif models:
        [weights], left_out = models.values(), [*loose, *opaque]
    else:
        found = f"; {opaque[0]!r} is a pickled object or a list, not a state dict" if opaque else ""
        raise FormatError(f"{label} holds no dict of torch tensors under string keys{found}")
    if left_out and not quiet:
        warn(
            f"read {counted(len(weights), 'tensor')} from {label}, and left out:{listing(left_out, 10)}"
        )
    return weights, None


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

    if torch.nn.parameter.is_lazy(tensor):
        raise ArgumentError(
            f"{label}: the lazy tensor {name!r} has no shape until the model is first run"
        )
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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values as they are, and in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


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
