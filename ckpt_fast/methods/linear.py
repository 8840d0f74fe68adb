"""Weighted sums, and the plain copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.schedules import Tensors, as_json, one_for_each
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
    count = alignment.plan.width
    weights = [1 / count] * count if weights is None else weights
    schedules = one_for_each(weights, count, "checkpoints", "weight")
    tensors = Tensors(alignment.plan.tensors.names)
    tensors.check_patterns(schedules)
    plan = alignment.plan.weighted(tensors.columns(schedules, "a weight"))
    return Blend.of(alignment, plan, method="linear", weights=[*map(as_json, schedules)])


def copy(source: Source, *, key: str | None = None, io: Io = "auto") -> Blend:
    """A checkpoint exactly as it stands, quantized or not, to save in another layout."""
    checkpoint = Checkpoint(source, key, io=io)
    recipe = {"method": "copy", "inputs": [checkpoint.origin.name]}
    return Blend(copy_plan(checkpoint.catalog, checkpoint.label).catalog(), checkpoint, recipe)
