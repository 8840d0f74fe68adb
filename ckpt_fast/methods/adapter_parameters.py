"""PEFT's target_parameters: factors for a parameter itself, which is usually a stack of experts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Shape
from ckpt_fast.errors import ArgumentError, MismatchError
from ckpt_fast.formats.adapter_configs import PEFT_WRAPPER
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.models import tracing
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conversions import Conversion, stored_part
from ckpt_fast.tensors.catalog import Stored, catalog_of
from ckpt_fast.tensors.expressions import LowRank, Runs, gather


class ParameterDelta(NamedTuple):
    module: str  # the adapter's
    name: str  # of the base's tensor
    tensor: Stored
    scale: float


def parameter_deltas(adapter: Adapter, model: Checkpoint) -> list[ParameterDelta]:
    """The factors are for the model as it is in memory; the deltas are laid out as the base is."""
    if not (targets := adapter.config.get("target_parameters")):
        return []
    live = tracing.models_in(model.origin.module) or tracing.model_of(model.config)
    if not live:
        raise ArgumentError(
            f"{adapter.label} uses target_parameters, which only the architecture can place. The base must "
            "be a model that transformers knows, and transformers must be installed"
        )
    shapes = _shapes(live)
    owners: dict[str, list[str]] = {}
    for name in shapes:
        if any(f".{name}".endswith(f".{target}") for target in targets):
            owners.setdefault(name.rpartition(".")[0], []).append(name)
    # Each parameter of a module wraps the one before it.
    found = {
        module: names[-1 - depth]
        for owner, names in owners.items()
        for depth in range(len(names))
        if (module := owner + PEFT_WRAPPER * depth) in adapter.modules
    }
    ways = {module: _ways(adapter, module, shapes[name]) for module, name in found.items()}
    conversion, deltas = _conversion(live, shapes, model), []
    for module, name in found.items():
        if len(own := ways[module]) > 1:
            own = _way_of_a_square(
                live, name, [ways[other] for other in found if len(shapes[found[other]]) == 3]
            )
        if len(own) != 1:
            raise MismatchError(
                f"cannot tell how the factors of {adapter.label} fit {name!r}; merge it with PEFT"
            )
        scale = adapter.configured_scale(module, name, math.prod(shapes[name][:-2]))
        saved = _as_saved(adapter, module, name, shapes[name], min(own), conversion)
        deltas += [ParameterDelta(module, *entry, scale) for entry in saved.items()]
    return deltas


def stored_names(model: Checkpoint) -> dict[str, str]:
    """For each tensor that transformers merely renames on loading, its name in the files."""
    live = tracing.model_of(model.config) if model.origin.module is None else []
    shapes = _shapes(live)
    return {
        part.sources[0]: saved
        for saved, part in _conversion(live, shapes, model).parts.items()
        if saved in model and len(part.runs.counts) == 1 and not part.strides
        if part.shape == shapes[part.sources[0]]
    }


def _shapes(live: list[tuple[str, Any]]) -> dict[str, Shape]:
    return {
        prefix + name: tuple(t.shape)
        for prefix, own in live
        for name, t in own.state_dict().items()
    }


def _ways(adapter: Adapter, module: str, shape: Shape) -> set[bool]:
    """Whether the product is transposed: what the shapes allow."""
    if not adapter.modules[module].is_plain or len(shape) not in (2, 3):
        return set()
    (ranks, inputs), outputs = (
        adapter.tensor(module, "a").shape[:2],
        adapter.tensor(module, "b").shape[0],
    )
    forms = {False: (outputs, inputs), True: (inputs, outputs)}
    ways = {
        way
        for way, form in forms.items()
        if form == shape[-2:] and not ranks % math.prod(shape[:-2])
    }
    return ways - {True} if len(shape) == 2 else ways


def _way_of_a_square(live: list[tuple[str, Any]], name: str, others: list[set[bool]]) -> set[bool]:
    """Releases of PEFT differ, so the adapter's other experts have to show it."""
    prefix, model = next(own for own in live if name.startswith(own[0]))
    owner = model.get_submodule(name.removeprefix(prefix).rpartition(".")[0])
    return (
        {True}
        if getattr(owner, "is_transposed", False)
        else {min(own) for own in others if len(own) == 1}
    )


def _conversion(
    live: list[tuple[str, Any]], shapes: Mapping[str, Shape], model: Checkpoint
) -> Conversion:
    stored = model.shapes
    for conversion in tracing.conversions(live, shapes) if model.origin.module is None else ():
        parts = (
            (name, part)
            for name, part in conversion.parts.items()
            if len(shapes[part.sources[0]]) == 3
        )
        kept = (
            name
            for name, shape in shapes.items()
            if len(shape) == 3 and name not in conversion.live
        )
        if all(stored.get(n) == part.shape for n, part in parts) and all(
            stored.get(n, shapes[n]) == shapes[n] for n in kept
        ):
            return conversion
    return Conversion({}, {})


def _as_saved(
    adapter: Adapter, module: str, name: str, shape: Shape, transposed: bool, conversion: Conversion
) -> dict[str, Stored]:
    parts = {saved: part for saved, part in conversion.parts.items() if name in part.sources}
    if not parts:
        return {name: _product(adapter, module, shape, transposed)}
    flipped = (*shape[:-2], shape[-1], shape[-2])
    if all(part.strides and part.shape == flipped for part in parts.values()):
        return dict.fromkeys(parts, _product(adapter, module, flipped, not transposed))
    if any(part.strides or part.sources != [name] for part in parts.values()):
        raise MismatchError(
            f"cannot follow how {name!r} is saved; pass the loaded model as the base"
        )
    whole = catalog_of([(name, *_product(adapter, module, shape, transposed))])
    return {saved: stored_part(part, whole) for saved, part in parts.items()}


def _product(adapter: Adapter, module: str, shape: Shape, transposed: bool) -> Stored:
    """Each expert has a block of A's rows, and every so many of B's columns."""
    a, b, experts = adapter.tensor(module, "a"), adapter.tensor(module, "b"), math.prod(shape[:-2])
    dtype = dtypes.F64 if dtypes.F64 in (a.dtype, b.dtype) else dtypes.F32
    block = a._replace(shape=(a.shape[0] // experts, a.shape[1]))
    products = [
        LowRank(
            (b, block._replace(offset=a.offset + e * block.nbytes)),
            shape[-2:],
            dtype,
            transposed,
            (e, experts),
        ).tensor
        for e in range(experts)
    ]
    return gather(
        products,
        Runs.of(np.arange(experts), np.zeros(experts, np.int64), math.prod(shape[-2:])),
        shape,
    )
