"""Averaging the checkpoints of a training run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpt_fast.arguments import is_list, number, numbers, whole_number
from ckpt_fast.errors import ArgumentError, counted, listing, warn
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.run_finding import expanded, steps_of
from ckpt_fast.methods.run_order import Run, best_of
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io, PathLike


def ema_weights(count: int, decay: float) -> list[float]:
    """Weights that equal a running average started at the first checkpoint."""
    later = [(1 - decay) * decay**age for age in reversed(range(count - 1))]
    return [decay ** (count - 1), *later]


def average(
    sources: Sequence[Source] | PathLike,
    last: int | None = None,
    ema: float | None = None,
    *,
    best: int | None = None,
    metric: str | None = None,
    weights: Sequence[float] | None = None,
    like: Source | None = None,
    key: str | None = None,
    io: Io = "auto",
    factors: bool = False,
) -> Blend:
    """The mean of a run's checkpoints: a list of them, a glob, or the run's directory.

    Paths are put in the order of their steps. `last` keeps that many from the end, and `best` that many
    by the metric that the run recorded, or by `metric`. `ema` is the decay of an exponential moving
    average; `weights`, oldest first, are scaled to sum to one. The result's last note says what was chosen.
    """
    if ema is not None and weights is not None:
        raise ArgumentError("give either ema or weights, not both")
    if (best is not None and last is not None) or (best is None and metric is not None):
        raise ArgumentError("give either last, or best with perhaps a metric")
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not is_list(given):
        raise ArgumentError("give a list of checkpoints, a glob, or a run's directory")
    run: list[Any] = list(given)
    how = ""
    if run and all(isinstance(source, str | os.PathLike) for source in run):
        found = expanded(run[0]) if len(run) == 1 else None
        steps = steps_of(found or run, thorough=best is not None, is_listed=not found)
        needs_order = any(own is not None for own in (last, ema, weights))
        ordered = Run(
            lambda own: Checkpoint.among_others(own, key, io), not found, needs_order
        ).in_order(steps)
        # A shell's glob gives alphabetical order. Any other may be meant to go with the weights.
        usual = ordered, sorted(ordered, key=str)
        if weights is not None and not found and sorted(ordered, key=steps.index) not in usual:
            raise ArgumentError(
                f"weights go oldest first, so list the checkpoints that way:{listing(ordered, 20)}"
            )
        if best is not None:
            ordered, how = best_of(ordered, whole_number(best, "best", 1), metric)
        run = [own.source for own in ordered]
    elif best is not None:
        raise ArgumentError(
            "best goes by what a run's files record, so give the checkpoints as paths"
        )
    if last is not None:
        last = whole_number(last, "last", 1)
        if last > len(run):
            warn(f"asked for the last {last} checkpoints, but there are only {len(run)}")
        run = run[-last:]
    shares, opened = _shares(max(len(run), 1), ema, weights), open_all(run, io, key)
    like = next((own for source, own in zip(run, opened) if source is like), like)
    alignment = aligned(opened, like, key, io, factors)
    count, labels = (
        counted(len(run), "checkpoint"),
        listing([own.label for own in opened], len(run)),
    )
    chosen = f"averaging {count}{how and f' with {how}'}:{labels}"
    model = (
        alignment.model
        if like is not None
        else alignment.model.altered(wrapper=opened[-1].origin.wrapper)
    )
    alignment = alignment._replace(model=model, notes=[*alignment.notes, chosen])
    return Blend.of(
        alignment, alignment.plan.weighted(np.array([shares])), method="average", weights=shares
    )


def _shares(count: int, ema: float | None, weights: Sequence[float] | None) -> list[float]:
    if ema is not None:
        if not 0 <= (decay := number(ema, "ema")) <= 1:
            raise ArgumentError(f"ema is a decay from 0 to 1, not {decay}")
        return ema_weights(count, decay)
    values = [1.0] * count if weights is None else numbers(weights, "the weights")
    if len(values) != count:
        raise ArgumentError(f"there are {count} checkpoints to average but {len(values)} weights")
    if abs(total := sum(values)) < 1e-8:
        raise ArgumentError("the weights sum to zero")
    return [value / total for value in values]
