"""Averaging the checkpoints of a training run."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_fast.arguments import is_list, number, numbers, whole_number
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import ArgumentError, MissingFileError, file_errors, listing, warn
from ckpt_fast.formats import directories, hub
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import Io, PathLike
from ckpt_fast.storage.listing import Listing

_LAST = re.compile(r"last(-v\d+)?\.\w+|checkpoint_last\.\w+|latest\.\w+")


def ema_weights(count: int, decay: float) -> list[float]:
    """Weights that equal a running average started at the first checkpoint."""
    later = [(1 - decay) * decay**age for age in reversed(range(count - 1))]
    return [decay ** (count - 1), *later]


def average(
    sources: Sequence[Source] | PathLike,
    last: int | None = None,
    ema: float | None = None,
    *,
    weights: Sequence[float] | None = None,
    like: Source | None = None,
    key: str | None = None,
    io: Io = "auto",
    factors: bool = False,
) -> Blend:
    """The mean of a run's checkpoints: a list of them, a glob, or the run's directory.

    Paths are put in natural order, and `last` keeps that many from the end. `ema` is the decay of an
    exponential moving average; `weights`, oldest first, are scaled to sum to one.
    """
    if ema is not None and weights is not None:
        raise ArgumentError("give either ema or weights, not both")
    given = _expanded(sources)
    run = given
    if all(isinstance(source, str | os.PathLike) for source in given):
        run = sorted(given, key=_natural)
        # A shell's glob gives alphabetical order. Any other may be meant to go with the weights.
        if weights is not None and given not in (run, sorted(given, key=os.fspath)):
            raise ArgumentError(
                f"weights go oldest first, so list the checkpoints that way:{listing(run, 20)}"
            )
        run = _without_repeats(run, key, io)
        strays = [path for path in run if not _is_numbered(path) and not _is_last(path)]
        if 0 < len(strays) < len(run) - 1 and any(x is not None for x in (last, ema, weights)):
            raise ArgumentError(f"cannot tell when in the run {strays[0]} was saved; leave it out")
    if last is not None:
        last = whole_number(last, "last", 1)
        if last > len(run):
            warn(f"asked for the last {last} checkpoints, but there are only {len(run)}")
        run = run[-last:]
    shares = _shares(max(len(run), 1), ema, weights)
    alignment = aligned(run, like, key, io, factors)
    plan = alignment.plan.weighted(np.array([shares]))
    return Blend.of(alignment, plan, method="average", weights=shares)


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


def _expanded(sources: Any) -> list[Any]:
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not is_list(given):
        raise ArgumentError("give a list of checkpoints, a glob, or a run's directory")
    given = list(given)
    if len(given) != 1 or not isinstance(given[0], str | os.PathLike):
        return given
    if os.fspath(given[0]).startswith(hub.PREFIX):
        return given
    path = locations.local(given[0])
    if not path.exists() and re.search(r"[*?[]", str(path)):
        if matches := glob.glob(str(path)):
            return sorted(matches)
        raise MissingFileError(f"nothing matches {path}")
    if not path.is_dir():
        return given
    with file_errors(path):
        entries = sorted(path.iterdir())
    steps = [
        e for e in entries if e.is_dir() and _is_numbered(e) and not e.name.startswith((".", "tmp"))
    ]
    files = [e for e in entries if e.is_file() and directories.is_whole_checkpoint(e.name)]
    if found := [step for step in steps if directories.holds_model(Listing(step))] or files:
        return found
    raise MissingFileError(f"found no numbered checkpoints in {path}; list them, or give a glob")


def _is_numbered(path: Any) -> bool:
    name = Path(path).parent.name if directories.is_standard(Path(path).name) else Path(path).name
    return re.search("[0-9]", name) is not None and not _is_last(path)


def _is_last(path: Any) -> bool:
    return _LAST.fullmatch(os.path.basename(path)) is not None


def _natural(path: Any) -> tuple[bool, list[Any]]:
    """checkpoint-4 before checkpoint-12, and last.ckpt after both."""
    parts = re.split(r"([0-9]+)", os.fspath(path))
    return _is_last(path), [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _without_repeats(run: list[Any], key: str | None, io: Io) -> list[Any]:
    """Count a step once, though a link, a `last.ckpt` or a `best.pt` gives it a second name."""
    opened = functools.cache(lambda path: Checkpoint.among_others(path, key, io))
    steps = [path for path in run if _is_numbered(path)]
    kept: dict[str, Any] = {}
    # A step's own name goes first, since that is what gives its place in the run.
    for path in steps + [path for path in run if not _is_numbered(path)]:
        twin = kept.get(real := os.path.realpath(path))
        if twin is None and not _is_numbered(path):
            twin = next(
                (step for step in reversed(steps) if _same(opened(path), opened(step))), None
            )
        if twin is None:
            kept[real] = path
        else:
            warn(f"{path} is the same step as {twin}, which is counted once")
    return sorted(kept.values(), key=_natural)


def _same(a: Checkpoint, b: Checkpoint) -> bool:
    return a.catalog.names == b.catalog.names and first_difference(a.catalog, b.catalog) is None
