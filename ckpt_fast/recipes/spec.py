"""What to merge, and which of the models is the base: for a call and for a recipe alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ckpt_fast.errors import ArgumentError
from ckpt_fast.methods.registry import METHODS, check_count
from ckpt_fast.methods.schedules import Rule, Schedule
from ckpt_fast.models.checkpoint import Checkpoint

Settings = Mapping[str, Schedule]


class Member(NamedTuple):
    model: Checkpoint
    settings: Settings
    layers: range | None = None  # None for the whole model


class Merge(NamedTuple):
    """Of whole models, or of one slice of each."""

    base: Member | None  # None too for a method that uses no base
    models: list[Member]
    settings: Settings

    @property
    def members(self) -> list[Member]:
        return self.models if self.base is None else [self.base, *self.models]


def merge_of(
    method: str, members: list[Member], base: Checkpoint | None, settings: Settings
) -> Merge:
    """The base may be among the members, however it is named, and has no delta of its own."""
    whole, uses_base = members[0].layers is None, METHODS[method].base != "none"
    own = next((m for m in members if base is not None and m.model.is_same(base)), None)
    if own is None and base is not None and whole and method != "passthrough":
        # mergekit adds the base to the models. Linear has no weight for it, unless all have one.
        weightless = method == "linear" and "weight" not in settings
        own = Member(base, {"weight": (Rule("*", (0.0,)),)} if weightless else {})
        members = [*members, own]
    if own is None and base is not None and uses_base and members[1:]:
        raise ArgumentError(f"the base model {base.label} must be among the sources of each slice")
    own = own if uses_base else None
    models = [member for member in members if member is not own]
    # A slice with one source is a copy, whatever the method.
    lacks_base = own is None and METHODS[method].base == "required" and method != "slerp"
    if whole or members[1:] or lacks_base:
        check_count(method, len(models), own is not None)
    return Merge(own, models, settings)
