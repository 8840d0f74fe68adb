"""Settles what a checkpoint means, before any of it is blended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpt_fast.errors import warn
from ckpt_fast.models import ties, tracing
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conversions import Conversion
from ckpt_fast.models.quantized import dequantized


def opened(checkpoint: Checkpoint, as_saved: bool = True) -> Checkpoint:
    """With a live model laid out as it is saved, scales applied, and a tied head known as one."""
    if as_saved and (live := tracing.models_in(checkpoint.origin.module)):
        # A tied tensor goes by the name that is saved, which decides its draws.
        unsaved = {
            prefix + name
            for prefix, own in live
            for name in getattr(own, "all_tied_weights_keys", ())
        }
        if unsaved.intersection(checkpoint.catalog.ties.values()):
            names = sorted(checkpoint, key=unsaved.__contains__)
            checkpoint = checkpoint.altered(checkpoint.catalog.select(names))
        if (conversion := next(tracing.conversions(live, checkpoint.shapes), None)) is None:
            warn(f"cannot follow how transformers saves {checkpoint.label}; it is read as it is")
        else:
            checkpoint = _converted(checkpoint, conversion)
    return ties.opened(dequantized(checkpoint))


def all_opened(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """One that has a live model's names, such as its state dict, is converted as that model is."""
    models = [*map(opened, checkpoints)]
    known = next(filter(None, (own.conversion for own in models)), None)
    if known is None:
        return models
    # If no name changes, a file does not show whether it has been converted already.
    renames = known.parts.keys() != known.live.keys()
    return [_converted(own, known) if renames or not own.origin.files else own for own in models]


def layouts(models: Sequence[Checkpoint], pair: Sequence[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """The models, in each layout of their architecture that may make a pair of them fit."""
    live = (tracing.models_in(own.origin.module) for own in pair)
    config = next((own.config for own in pair if own.config), {})
    found = next(filter(None, live), None) or tracing.model_of(config)
    for conversion in (each for own in pair for each in tracing.conversions(found, own.shapes)):
        if conversion.parts:
            yield [_converted(own, conversion) for own in models]


def _converted(model: Checkpoint, conversion: Conversion) -> Checkpoint:
    if (
        model.conversion
        or not conversion.parts
        or not conversion.live.items() <= model.shapes.items()
    ):
        return model
    model = model.altered(conversion.apply(model.catalog), module=None)
    model.conversion = conversion
    return model
