"""The tensors in the tree of a torch pickle, and the dicts and modules that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import FormatError
from ckpt_fast.formats.pickles import Pickled, attributes, sequence
from ckpt_fast.formats.state_dicts import SavedTensor
from ckpt_fast.formats.torch_archives import Storage, read_bytes
from ckpt_fast.storage.remote import each
from ckpt_fast.tensors.catalog import Catalog, Stored, catalog_of, find_ties
from ckpt_fast.tensors.expressions import Strided

_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPING = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_DEPTH = 6


@dataclass(frozen=True, eq=False)
class View(SavedTensor):
    node: Pickled  # the call that would make it
    storage: Storage
    start: int
    shape: Shape
    strides: Shape
    dtype: Dtype
    flags: Mapping[str, bool]

    def stored(self) -> Stored:
        size, count = max(self.dtype.bits // 8, 1), math.prod(self.shape)
        span = count and 1 + sum(
            (n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)
        )
        numbers = (self.start, *self.shape, *self.strides)
        if any(type(n) is not int or n < 0 for n in numbers) or (
            count and (self.start + span) * size > self.storage.nbytes
        ):
            raise ValueError("a tensor reaches outside its storage")
        store, offset = self.storage.place()
        offset += self.start * size * bool(count)
        shape = (*self.shape[:-1], 2 * self.shape[-1]) if self.dtype is dtypes.F4 else self.shape
        negated, conjugated = bool(self.flags.get("neg")), bool(self.flags.get("conj"))
        if not count or (self._is_in_order() and not negated and not conjugated):
            return Stored(shape, self.dtype, store, offset)
        under = Stored((span * size,), dtypes.U8, store, offset)
        return Strided((under,), shape, self.dtype, self.strides, negated, conjugated).tensor

    def _is_in_order(self) -> bool:
        expected = 1
        for size, step in zip(self.shape[::-1], self.strides[::-1]):
            if size > 1 and step != expected:
                return False
            expected *= size
        return True

    def identity(self) -> object:
        return (
            (self.storage, self.start, self.shape, self.strides, self.dtype, *self.flags)
            if all(self.shape)
            else None
        )


@dataclass(frozen=True, eq=False)
class Distributed(SavedTensor):
    """One rank's part of a DTensor."""

    shape: Shape  # of the whole
    local: View
    spec: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Unreadable(SavedTensor):
    kind: str
    shape: Shape = (0,)


def tensor_in(node: Any) -> SavedTensor | None:
    name = getattr(node, "name", "") if isinstance(node, Pickled) else ""
    if name == "ShardedTensor":
        return Unreadable("a ShardedTensor")
    if not name.startswith("_rebuild_") or not node.stands_for.startswith("torch."):
        return None
    if name in _WRAPPING:
        return tensor_in(node.args[0])
    args = node.args
    if name == "_rebuild_from_type_v2":  # a subclass, or a tensor with attributes
        rebuild, kind, args, state = args
        name = rebuild.name
        if kind.name == "DTensor":
            own = state[1] if isinstance(state, tuple) else state
            local: Any = tensor_in(own["_local_tensor"])
            return Distributed(sequence(args[2]), local, attributes(own["_spec"]))
        if name not in _PLAIN:
            return Unreadable(f"a {kind.stands_for}")
    if name not in _PLAIN:
        kinds = {"_rebuild_qtensor": "quantized", "_rebuild_sparse_tensor": "sparse"}
        return Unreadable(
            "on the meta device" if "meta" in name else kinds.get(name, f"made by {name}")
        )
    storage, start, shape, strides, *rest = args
    dtype = dtypes.BY_TORCH_NAME.get(rest[2].stands_for) if name.endswith("v3") else storage.dtype
    if dtype is None or (dtype is dtypes.U8 and "Complex" in storage.kind.name):
        return Unreadable(rest[2].stands_for if dtype is None else storage.kind.name)
    flags = next(iter(rest[2 + name.endswith("v3") :]), None) or {}
    return View(node, storage, start, sequence(shape), sequence(strides), dtype, flags)


class Outline(dict[Any, Any]):
    """A dict, or a module's state dict, with its tensors as such. `slots` says where each entry is held."""

    slots: dict[Any, tuple[dict[Any, Any], Any]]
    holder: dict[Any, Any] | None = None  # None for a module


def outline(node: Any, depth: int = _DEPTH, seen: dict[int, Any] | None = None) -> Any:
    if not isinstance(node, dict | list | tuple | Pickled) or not depth:
        return node
    seen = {} if seen is None else seen
    if id(node) in seen:
        return seen[id(node)]
    if (found := tensor_in(node)) is not None:
        return found
    if isinstance(node, list | tuple):
        seen[id(node)] = [outline(own, depth - 1, seen) for own in node]
        return seen[id(node)]
    result, holder = Outline(), node if isinstance(node, dict) else node.entries
    if "_modules" in attributes(node):
        result.slots = dict(_slots_of_module(node, ""))
    elif holder is not None:
        result.slots, result.holder = {key: (holder, key) for key in holder}, holder
    else:
        return node
    result.update(
        (name, outline(own[key], depth - 1, seen)) for name, (own, key) in result.slots.items()
    )
    return seen.setdefault(id(node), result)


def _slots_of_module(module: Any, prefix: str) -> Iterator[tuple[str, tuple[dict[Any, Any], str]]]:
    own = attributes(module)
    unsaved = sequence(own.get("_non_persistent_buffers_set", ()))
    for holder in own["_parameters"], own["_buffers"]:
        saved = (key for key, value in holder.items() if value is not None and key not in unsaved)
        yield from ((prefix + key, (holder, key)) for key in saved)
    for key, child in own["_modules"].items():
        if child is not None:
            yield from _slots_of_module(child, f"{prefix}{key}.")


def plain_view(tensor: Any, name: str, label: object) -> View:
    if isinstance(tensor, Distributed) and tensor.local.shape != tensor.shape:
        raise one_rank_alone(label)
    view = tensor.local if isinstance(tensor, Distributed) else tensor
    if not isinstance(view, View):
        raise FormatError(
            f"{label}: tensor {name!r} is {view.kind}, which ckpt_fast does not handle"
        )
    return view


def one_rank_alone(label: object) -> FormatError:
    return FormatError(
        f"{label} is one rank's file, and holds only that rank's part of the weights. Give the "
        "directory that has every rank's"
    )


def catalog_of_saved(tensors: Mapping[str, Any], label: object) -> Catalog:
    views = {name: plain_view(tensor, name, label) for name, tensor in tensors.items()}
    ties = find_ties(views, (view.identity() for view in views.values()))
    firsts = [name for name in views if name not in ties]
    stored = dict(zip(firsts, each(lambda name: views[name].stored(), firsts, label)))
    return catalog_of([(name, *stored[ties.get(name, name)]) for name in views], ties)


def number_in(value: Any) -> float | None:
    """That of a Python or numpy number, or of a tensor that holds one."""
    value = tensor_in(value) or value
    with suppress(TypeError):  # numpy has no bf16
        if isinstance(value, View) and math.prod(value.shape) == 1:
            kind, (store, offset) = np.dtype(str(value.dtype)), value.storage.place()
            return float(
                np.frombuffer(
                    read_bytes(store, offset + value.start * kind.itemsize, kind.itemsize), kind
                )[0]
            )
        if isinstance(value, Pickled) and value.stands_for.endswith("multiarray.scalar"):
            kind, data = value.args
            data = data.args[0].encode("latin1") if isinstance(data, Pickled) else data
            return float(np.frombuffer(data, kind.args[0])[0]) if kind.args[0][0] in "fiu" else None
    return value if type(value) in (int, float) else None
