"""Settings that vary from tensor to tensor: by name pattern, and as a gradient over depth."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast.arguments import is_list, number, numbers
from ckpt_fast.dtypes import Flags, Floats, Ints
from ckpt_fast.errors import ArgumentError, counted, listing
from ckpt_fast.models.layers import layer_of


def depths(names: Sequence[str]) -> Floats:
    """Each tensor's place in its stack of layers, from 0 to 1. It is 0 outside the layers."""
    layers = [layer_of(name) for name in names]
    stacks: dict[str, set[int]] = {}
    for layer in filter(None, layers):
        stacks.setdefault(layer.stack, set()).add(layer.number)
    [(main, _)] = Counter(layer.stack for layer in layers if layer).most_common(1) or [("", 0)]
    # A small Sequential, such as a classifier's, has one numbered module or gaps between them.
    last = {
        stack: max(numbers)
        for stack, numbers in stacks.items()
        if stack == main or 0 < max(numbers) < len(numbers)
    }
    return np.array(
        [
            0.0
            if not x or x.stack not in last
            else x.number / last[x.stack]
            if last[x.stack]
            else 1.0
            for x in layers
        ]
    )


class Rule(NamedTuple):
    pattern: str  # part of a name; "*" matches all
    gradient: tuple[float, ...]  # evenly spaced over depth; one number is a constant
    literal: bool = False  # it is one of mergekit's filters, which are plain substrings


def _expression(pattern: str) -> str:
    """* stands for any text, ^ and $ for the ends of the name, and a number is never part of a longer one."""
    body = pattern.removeprefix("^").removesuffix("$")
    pieces = ".*".join(map(re.escape, re.split(r"\*+", body)))
    before = "^" if pattern.startswith("^") else r"(?<!\d)" * body[:1].isdigit()
    after = "$" if pattern.endswith("$") else r"(?!\d)" * body[-1:].isdigit()
    return (before + pieces + after).removeprefix(".*")


Schedule = tuple[Rule, ...]  # the first rule that matches a tensor applies to it


def schedule(setting: Any, what: str) -> Schedule:
    """From a number, a gradient, {pattern: either}, or mergekit's [{filter, value}, ...]."""
    if isinstance(setting, Mapping):
        return tuple(Rule(str(key), _gradient(value, what)) for key, value in setting.items())
    if is_list(setting) and any(isinstance(entry, Mapping) for entry in setting):
        return tuple(_filter(entry, what) for entry in setting)
    return (Rule("*", _gradient(setting, what)),)


def one_for_each(settings: Any, count: int, inputs: str, what: str) -> list[Schedule]:
    """From a list with a setting for each input, or {pattern: such a list}. One needs no list."""
    by_pattern = settings if isinstance(settings, Mapping) else {"*": settings}
    rows = {pattern: list(row) if is_list(row) else [row] for pattern, row in by_pattern.items()}
    for row in rows.values():
        if len(row) != count:
            raise ArgumentError(f"there are {count} {inputs} but {len(row)} {what}s")
    if not isinstance(settings, Mapping):
        return [schedule(setting, f"a {what}") for setting in rows["*"]]
    return [schedule({key: row[k] for key, row in rows.items()}, f"a {what}") for k in range(count)]


def _filter(entry: Any, what: str) -> Rule:
    if not isinstance(entry, Mapping) or "value" not in entry or set(entry) - {"filter", "value"}:
        raise ArgumentError(
            f"each entry of {what} needs `value` and may have `filter`, not {entry!r:.80}"
        )
    pattern = entry.get("filter")
    return Rule(
        "*" if pattern is None else str(pattern), _gradient(entry["value"], what), literal=True
    )


def _gradient(value: Any, what: str) -> tuple[float, ...]:
    """A number, a list of them, or text such as 1:0."""
    value = value.split(":") if isinstance(value, str) and ":" in value else value
    points = numbers(value, what) if is_list(value) else [number(value, what)]
    if not points:
        raise ArgumentError(f"{what} is an empty list")
    return tuple(points)


def normalized(weights: Floats, wanted: Floats) -> Floats:
    """[T, N] weights, scaled to sum to one in the rows where that is wanted."""
    totals = weights.sum(axis=1)
    return weights / np.where((wanted != 0) & (totals != 0), totals, 1)[:, None]


def as_json(rules: Schedule) -> Any:
    values = [
        rule.gradient[0] if len(rule.gradient) == 1 else list(rule.gradient) for rule in rules
    ]
    if len(rules) == 1 and rules[0].pattern == "*":
        return values[0]
    return [{"filter": rule.pattern, "value": value} for rule, value in zip(rules, values)]


class Tensors:
    """The tensors that schedules are resolved over."""

    def __init__(self, names: Sequence[str], positions: Floats | None = None) -> None:
        self.names, self._positions = names, positions
        self._matches: dict[tuple[str, bool], Flags] = {}

    @cached_property
    def positions(self) -> Floats:
        return depths(self.names) if self._positions is None else self._positions

    def some(self, rows: Ints) -> Tensors:
        """They keep their depths."""
        return Tensors([self.names[row] for row in rows.tolist()], self.positions[rows])

    def matching(self, rule: Rule) -> Flags:
        if (key := (rule.pattern, rule.literal and rule.pattern != "*")) not in self._matches:
            search = re.compile(re.escape(key[0]) if key[1] else _expression(key[0])).search
            self._matches[key] = np.array([bool(search(name)) for name in self.names], dtype=bool)
        return self._matches[key]

    def resolve(self, rules: Schedule, what: str, is_flag: bool = False) -> Floats:
        """The value for each tensor, or just one value if the first rule gives it to them all.

        A flag's gradient goes in steps.
        """
        if rules and rules[0].pattern == "*" and len(rules[0].gradient) == 1:
            return np.array(rules[0].gradient)
        values = np.full(len(self.names), np.nan)
        for rule in rules:
            chosen, gradient = np.isnan(values) & self.matching(rule), rule.gradient
            places, steps = self.positions[chosen] if gradient[1:] else 0, max(len(gradient) - 1, 1)
            places = np.floor(places * steps) / steps if is_flag else places
            values[chosen] = np.interp(places, np.linspace(0, 1, len(gradient)), gradient)
        if unset := [self.names[row] for row in np.flatnonzero(np.isnan(values)).tolist()]:
            raise ArgumentError(
                f"{what} is not set for {counted(len(unset), 'tensor')}:{listing(unset, 5)}\n"
                "Add a value that applies to all the rest."
            )
        return values

    def columns(self, schedules: Sequence[Schedule], what: str) -> Floats:
        """[T, K], or [1, K] if no value varies."""
        return np.column_stack(
            np.broadcast_arrays(*(self.resolve(rules, what) for rules in schedules))
        )

    def unused(self, schedules: Sequence[Schedule]) -> list[str]:
        rules = (rule for rules in schedules for rule in rules if rule.pattern != "*")
        return list(dict.fromkeys(rule.pattern for rule in rules if not self.matching(rule).any()))

    def check_patterns(self, schedules: Sequence[Schedule]) -> None:
        """Each must decide some tensor, or what was asked for it would be ignored."""
        if unused := self.unused(schedules):
            raise ArgumentError(f"the pattern {unused[0]!r} matches no tensor")
        for rules in (rules for rules in schedules if len(rules) > 1):
            undecided = np.ones(len(self.names), dtype=bool)
            for rule in rules:
                if rule.pattern != "*" and not (undecided & self.matching(rule)).any():
                    raise ArgumentError(
                        f"the pattern {rule.pattern!r} decides nothing, since earlier ones take all "
                        "the tensors that it matches. Put it before them"
                    )
                undecided &= ~self.matching(rule)
