"""Puts a run's checkpoints in order, with each step once, and picks the best."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import ArgumentError, counted, listing, unknown, warn
from ckpt_fast.formats.run_records import METRIC, reported_in
from ckpt_fast.methods.run_finding import Step
from ckpt_fast.models.checkpoint import Checkpoint

Times = dict[Step, tuple[float, ...]]


class Run:
    """`is_listed` says that the steps were given one by one; `needs_order`, that their order matters."""

    def __init__(
        self, open_source: Callable[[Any], Checkpoint], is_listed: bool, needs_order: bool
    ) -> None:
        self._opened = functools.cache(lambda step: open_source(step.source))
        self._is_listed, self._needs_order = is_listed, needs_order

    def in_order(self, given: list[Step]) -> list[Step]:
        steps, lasts = self._without_copies(given)
        if any(own.is_numbered for own in steps) and not _recorded(steps):
            lasts = [own for own in steps if not own.is_numbered] + lasts
            steps = [own for own in steps if own.is_numbered]
        steps = self._sorted(steps)
        strays: list[Step] = []
        for own in sorted(lasts, key=lambda own: (own.role == "last", *own.record.clocks.values())):
            if self._is_new(own, steps):
                (steps if own.role == "last" else strays).append(own)
        if strays and self._needs_order and (len(steps) > 1 or not self._is_listed):
            raise ArgumentError(f"cannot tell when in the run {strays[0]} was saved; leave it out")
        return sorted(steps + strays, key=given.index) if strays else steps

    def _without_copies(self, given: list[Step]) -> tuple[list[Step], list[Step]]:
        """The steps, and what is named as the last. Beside steps, the best and averages are left out."""
        numbered = Counter(
            own.place.parent for own in given if own.role == "step" and own.is_numbered
        )
        series = {own.place.parent for own in given if own.role != "last" and own.is_numbered}
        steps, lasts, seen = [], [], dict[str, Step]()
        # A step's own name goes first, since that is what gives its place in the run.
        for own in sorted(given, key=lambda own: not (own.role == "step" and own.is_numbered)):
            is_beside_steps = numbered[own.place.parent] > self._is_listed
            if (twin := seen.setdefault(os.path.realpath(own.path), own)) is not own:
                _repeated(own, twin)
            elif own.role in ("best", "average") and is_beside_steps:
                what = "an earlier result" if own.role == "average" else "a copy of the best"
                warn(f"{own} is {what}, not a step, and is left out")
            elif own.role == "last" and own.place.parent in series:
                lasts.append(own)
            else:
                steps.append(own)
        return sorted(steps, key=given.index), lasts

    def _sorted(self, steps: list[Step]) -> list[Step]:
        recorded, named = _recorded(steps), _named(steps)
        series = Counter((own.place.parent, own.name.series) for own in steps if own.is_numbered)
        sizeable = [key for key, count in series.items() if count > self._is_listed]
        mixed = [
            own for own in steps if sum(folder == own.place.parent for folder, _ in sizeable) > 1
        ]
        if mixed and not recorded:
            raise _two_series(mixed, "record no step to order them by")
        if (
            not recorded
            and not named
            and len(steps) > 1
            and self._needs_order
            and not self._is_listed
        ):
            raise ArgumentError(
                f"cannot tell the order of these; list them, oldest first:{listing(steps, 10)}"
            )
        steps = sorted(steps, key=lambda own: (recorded.get(own, ()), named.get(own, ())))
        kept = steps[:1]
        for own in steps[1:]:
            twin = kept[-1]
            is_tied = (
                own.place.parent == twin.place.parent
                and recorded.get(own, 0) == recorded.get(twin, 1)
                and own.name.series != twin.name.series
            )
            if is_tied and self._are_same(own, twin):
                _repeated(own, twin)
            elif is_tied and own in mixed and twin in mixed:
                raise _two_series([twin, own], "differ at the same step")
            else:
                kept.append(own)
        return kept

    def _is_new(self, own: Step, steps: list[Step]) -> bool:
        """Whether it is no copy of a step; and, if it is named as the last, does not record otherwise."""
        times = _recorded([*steps, own])
        rivals = [step for step in steps[::-1] if not times or times[step] == times[own]]
        if twin := next((step for step in rivals if self._are_same(own, step)), None):
            _repeated(own, twin)
        elif is_stale := bool(times) and own.role == "last" and times[own] <= times[steps[-1]]:
            warn(f"{own} is no later than {steps[-1]}, and is left out")
        return twin is None and not is_stale

    def _are_same(self, a: Step, b: Step) -> bool:
        ours, theirs = self._opened(a).catalog, self._opened(b).catalog
        return ours.names == theirs.names and first_difference(ours, theirs) is None


def _repeated(own: Step, twin: Step) -> None:
    twin.twins.append(own)
    warn(f"{own} is the same step as {twin}, which is counted once")


def _two_series(steps: Sequence[Step], problem: str) -> ArgumentError:
    examples = list({own.name.series: own for own in steps}.values())
    return ArgumentError(
        f"{steps[0].place.parent} holds several series of checkpoints, which {problem}:"
        f"{listing(examples, 5)}\n"
        "Give a glob for the one that you mean."
    )


def _common(steps: Sequence[Step], clocks: Callable[[Step], dict[str, float]]) -> Times:
    """By the clocks that all have, if those tell any apart. Steps may start again with each epoch."""
    shared = [clock for clock in ("epoch", "step") if all(clock in clocks(own) for own in steps)]
    times = {own: tuple(clocks(own)[clock] for clock in shared) for own in steps}
    return times if len(set(times.values())) > 1 else {}


def _recorded(steps: Sequence[Step]) -> Times:
    return _common(steps, lambda own: own.record.clocks)


def _named(steps: Sequence[Step]) -> Times:
    """By the numbers that are marked; or else by those that vary, if they all give one order."""
    if marked := _common(steps, lambda own: own.name.clocks):
        return marked
    if len({own.name.series for own in steps}) > 1:
        return {}
    pairs = itertools.pairwise(ordered := sorted(own.name.numbers for own in steps))
    agree = all(x <= y for a, b in pairs for x, y in zip(a, b)) and len(set(ordered)) > 1
    return {own: own.name.numbers for own in steps} if agree else {}


def best_of(steps: list[Step], count: int, metric: str | None) -> tuple[list[Step], str]:
    """Still in the run's order; and what they were chosen by."""
    reported = functools.cache(reported_in)
    metrics: dict[Step, dict[str, float]] = {own: {} for own in steps}
    for step, found in metrics.items():
        for own in (*step.twins, step):
            found.update(own.name.metrics)
        for own in (*step.twins, step):
            found.update(reported(own.path.parent).get(own.name.clocks.get("epoch", -1), {}))
            found.update(own.record.metrics)
    known = sorted({name for own in metrics.values() for name in own})
    likely = [name for name in known if METRIC.search(name)]
    likely = [name for name in likely if re.search("val|dev|test", name)] or likely
    metric = metric or next(filter(None, (own.record.watched for own in steps[::-1])), None)
    if metric is None and len(likely) != 1:
        problem = (
            f"choose one with metric= (--metric):{listing(known, 10)}"
            if known
            else "these checkpoints record none"
        )
        raise ArgumentError(f"best needs a metric to go by; {problem}")
    mode, name = re.fullmatch("(?:(min|max):)?(.*)", metric or likely[0], re.DOTALL).groups()  # type: ignore[union-attr]
    if name not in known:
        raise unknown("metric", name, known or ["none is recorded"])
    if mode is None and not (word := METRIC.search(name)):
        raise ArgumentError(
            f"say which way {name!r} is better, with metric='min:{name}' or 'max:{name}' (--metric)"
        )
    lowest = mode == "min" if mode else bool(word and word[1])
    scores = {
        own: value for own in steps if not math.isnan(value := metrics[own].get(name, math.nan))
    }
    if unscored := [own for own in steps if own not in scores]:
        warn(
            f"passed over {counted(len(unscored), 'checkpoint')} with no {name}:{listing(unscored, 5)}"
        )
    if count > len(scores):
        warn(f"asked for the best {count} checkpoints, but there are only {len(scores)}")
    # Of equals, the later is taken.
    chosen = sorted(scores, key=lambda own: -scores[own] if lowest else scores[own])[-count:]
    return [
        own for own in steps if own in chosen
    ], f"the {'lowest' if lowest else 'highest'} {name}"
