"""Settles what a checkpoint means, before any of it is blended."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_fast.errors import warn
from ckpt_fast.models import conversions, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.quantized import dequantized


def opened(checkpoint: Checkpoint, as_saved: bool = True) -> Checkpoint:
    """With a live model laid out as it is saved, scales applied, and a tied head known as one."""
    if as_saved and (live := conversions.model_in(checkpoint.origin.module)):
        # A tied tensor goes by the name that is saved, which decides its draws.
        unsaved = {live[0] + name for name in getattr(live[1], "all_tied_weights_keys", ())}
        if unsaved.intersection(checkpoint.catalog.ties.values()):
            names = sorted(checkpoint, key=unsaved.__contains__)
            checkpoint = checkpoint.altered(checkpoint.catalog.select(names))
        conversion = next(conversions.conversions(live, checkpoint.shapes), None)
        if conversion is None:
            warn(f"cannot follow how transformers saves {checkpoint.label}; it is read as it is")
        elif conversion.parts:
            checkpoint = checkpoint.altered(conversion.apply(checkpoint.catalog), module=None)
            checkpoint.conversion = conversion
    return ties.opened(dequantized(checkpoint))


def as_published(models: Sequence[Checkpoint]) -> list[Checkpoint]:
    """With any that are fused or named as in memory laid out as their architecture is published."""
    found = conversions.model_of(next((own.config for own in models if own.config), {}))
    result = []
    for model in models:
        conversion = next(conversions.conversions(found, model.shapes), None)
        result.append(model.altered(conversion.apply(model.catalog)) if conversion else model)
        if conversion and not model.origin.files and not model.conversion:
            result[-1].conversion = conversion
    return result
