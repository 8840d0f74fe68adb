"""The first step of every method: opening and aligning its sources."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_fast.errors import warn
from ckpt_fast.models.alignment import Alignment, align
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.models.conflicts import conflict_notes
from ckpt_fast.storage.files import Io


def aligned(
    sources: Sequence[Source], like: Source | None, key: str | None, io: Io, factors: bool
) -> Alignment:
    checkpoints = open_all(sources, io, key)
    # An input that is also `like` is not opened again, and goes by the same label.
    same = (opened for source, opened in zip(sources, checkpoints) if source is like)
    model = None if like is None else next(same, None) or Checkpoint.among_others(like, key, io)
    alignment = align(checkpoints, model, factors)
    if model is not None and (wrapper := model.origin.wrapper):
        whole = alignment.model.altered(wrapper=wrapper._replace(is_whole=True))
        alignment = alignment._replace(model=whole)
    notes = alignment.notes + conflict_notes(alignment.model, checkpoints)
    return alignment._replace(notes=announced(notes))


def announced(notes: Sequence[str]) -> list[str]:
    for note in (distinct := list(dict.fromkeys(notes))):
        warn(note)
    return distinct
