"""Finding the weights in a dict, and cataloguing those that are in memory."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import ArgumentError, FormatError, counted, listing, unknown, warn
from ckpt_fast.tensors.catalog import Catalog, catalog_of, find_ties

if TYPE_CHECKING:
    import torch

_TRAINING_STATE = re.compile(
    r"(^|[._])(opt|optim|optimi[sz]ers?|sched|schedulers?|rng|random_states?|scaler|callbacks|loops"
    r"|hyper_parameters|hparams)($|[._\d])",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(r"(^|[._])(models?|net|ema|state_dict|params?|weights?|bias)$", re.IGNORECASE)
_LIKE_A_MODEL = re.compile(r"(^|[._])(ema|swa|model|weights)($|[._])", re.IGNORECASE)
_PACKED = re.compile(r"^numpy\..*(_reconstruct|_frombuffer)$|^torch\.(nn|ao)\.|Tensor$|Param")
_MAX_DEPTH, _MOST_LOOKED_AT = 3, 100


class SavedTensor:
    """A tensor as a file describes it."""

    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Weights(NamedTuple):
    tensors: dict[str, Any]
    path: str | None = None  # of the dict that holds them, if that is nested
    key: str | None = None  # the same, if it was asked for


def find_weights(content: Any, label: str, key: str | None) -> Weights:
    """The state dict that `content` is, or that a training checkpoint holds."""
    if not isinstance(content, Mapping):
        raise FormatError(f"{label} does not hold a dict of tensors; save `model.state_dict()`")
    own = _tensors_in(content)
    if len(own) == len(content):
        return Weights(own)
    holders = dict(nested_state_dicts(content, ""))
    nested = {path: _tensors_in(holder) for path, holder in holders.items()}

    def chosen(path: str | None, left_out: list[str]) -> Weights:
        weights = own if path is None else nested[path]
        if path is not None:
            left_out += [f"{path}.{name}" for name in _other_arrays(holders[path], in_model=True)]
        if left_out:
            names = listing(list(dict.fromkeys(left_out)), 10)
            warn(f"read {counted(len(weights), 'tensor')} from {label}, and left out:{names}")
        return Weights(weights, path)

    if key is not None and nested:
        if key not in nested:
            raise unknown(f"key of {label}", key, nested)
        return chosen(key, [])._replace(key=key)
    models = {path: found for path, found in nested.items() if not _TRAINING_STATE.search(path)}
    # Dicts of counters or scores are no rivals to weights.
    if any(tensor.ndim for found in (own, *models.values()) for tensor in found.values()):
        models = {k: found for k, found in models.items() if any(t.ndim for t in found.values())}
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
    # Those that are, or lead to, a dict of tensors are accounted for.
    leading = {path.partition(".")[0] for path in nested} | nested.keys()
    others = [name for name in _other_arrays(content) if name not in leading]
    # Such as the EMA that a Lightning callback keeps.
    others += [
        path
        for path in nested
        if path not in models and _LIKE_A_MODEL.search(path) and "optim" not in path
    ]
    if len(loose) > max(map(len, models.values()), default=0):
        return chosen(None, [*models, *opaque, *others])
    if len(models) > 1:
        raise ArgumentError(
            f"{label} holds more than one set of weights:{listing(list(models))}\n"
            "Choose one with key= (--key)."
        )
    if not models:
        found = f"; {opaque[0]!r} is a pickled object or a list, not a state dict" if opaque else ""
        raise FormatError(f"{label} holds no dict of torch tensors under string keys{found}")
    return chosen(next(iter(models)), [*loose, *opaque, *others])


def _other_arrays(content: Mapping[Any, Any], in_model: bool = False) -> list[str]:
    """The entries that may be weights in a form that we do not read: packed, listed, or numpy's."""
    tensor: Any = (*_tensor_types(), np.ndarray)

    def holds_arrays(value: Any, depth: int) -> bool:
        if isinstance(value, Mapping | list | tuple):
            inner = value.values() if isinstance(value, Mapping) else value[:_MOST_LOOKED_AT]
            return depth > 0 and any(holds_arrays(item, depth - 1) for item in inner)
        pickled = getattr(type(value), "stands_for", "")  # see pickles.py
        return bool(isinstance(value, tensor) and value.ndim) or bool(_PACKED.search(pickled))

    return [
        str(name)
        for name, value in content.items()
        if not (isinstance(name, str) and isinstance(value, _tensor_types()))
        if (in_model or not _TRAINING_STATE.search(str(name))) and holds_arrays(value, _MAX_DEPTH)
    ]


def _tensor_types() -> tuple[Any, ...]:
    return SavedTensor, getattr(sys.modules.get("torch"), "Tensor", SavedTensor)


def _tensors_in(content: Mapping[Any, Any]) -> dict[str, Any]:
    tensor = _tensor_types()
    return {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, tensor)}


def nested_state_dicts(
    content: Mapping[Any, Any], prefix: str, depth: int = 1
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    for name, value in content.items():
        if isinstance(value, dict) and isinstance(name, str) and not name.endswith("_extra_state"):
            tensors = _tensors_in(value)
            if tensors and 2 * len(tensors) >= len(value):
                yield prefix + name, value
            if depth < _MAX_DEPTH:
                yield from nested_state_dicts(value, f"{prefix}{name}.", depth + 1)


def components_of(pipeline: Any) -> dict[str, Any]:
    """Those of a diffusers pipeline, by the names of their folders; none, for anything else."""
    kind = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    found = pipeline.components if isinstance(pipeline, kind) else {}
    return {name: own for name, own in found.items() if own is not None}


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
