"""Weighted sums, and the plain copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpt_fast.arguments import is_list
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.errors import ArgumentError
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.schedules import Schedule, Tensors, as_json, schedule
from ckpt_fast.models.alignment import Alignment
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io


def blend(
    sources: Sequence[Source],
    weights: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    *,
    like: Source | None = None,
    key: str | None = None,
    io: Io = "auto",
    factors: bool = False,
) -> Blend:
    """The weighted sum of some checkpoints. Weights are used as given, and are equal by default.

    A weight may be a list, which is a gradient over the layers. `{pattern: weights}` gives weights
    by tensor name; the first pattern that matches applies, and "*" matches all.
    """
    return weighted_sum(aligned(sources, like, key, io, factors), weights)


def weighted_sum(alignment: Alignment, weights: Any) -> Blend:
    schedules = _schedules(weights, alignment.plan.width)
    tensors = Tensors(alignment.plan.tensors.names)
    tensors.check_patterns(schedules)
    plan = alignment.plan.weighted(tensors.columns(schedules, "a weight"))
    return Blend.of(alignment, plan, method="linear", weights=[*map(as_json, schedules)])


def _schedules(weights: Any, count: int) -> list[Schedule]:
    if weights is None:
        weights = [1 / count] * count
    by_pattern = weights if isinstance(weights, Mapping) else {"*": weights}
    rows = {pattern: list(row) if is_list(row) else [row] for pattern, row in by_pattern.items()}
    for row in rows.values():
        if len(row) != count:
            raise ArgumentError(f"there are {count} checkpoints but {len(row)} weights")
    if not isinstance(weights, Mapping):
        return [schedule(weight, "a weight") for weight in rows["*"]]
    return [schedule({key: row[k] for key, row in rows.items()}, "a weight") for k in range(count)]


def copy(source: Source, *, key: str | None = None, io: Io = "auto") -> Blend:
    """A checkpoint exactly as it stands, quantized or not, to save in another layout."""
    checkpoint = Checkpoint(source, key, io=io)
    recipe = {"method": "copy", "inputs": [checkpoint.origin.name]}
    return Blend(copy_plan(checkpoint.catalog, checkpoint.label).catalog(), checkpoint, recipe)
