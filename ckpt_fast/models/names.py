"""Matches the tensor names of two checkpoints, with no table of architectures."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt_fast.dtypes import Ints
from ckpt_fast.errors import MismatchError, counted

# torch.compile, activation checkpointing and FSDP can wrap a module at any depth.
_INNER_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Levels that PEFT adds, and that transformers has moved between releases. Each pattern is a last
# resort, and drops only one of text_model and vision_model, so that neither can pass for the other.
_LEVELS = [
    re.compile(
        rf"(?:^|(?<=[./]))(?:model|base_model|base_layer{more}|modules_to_save\.\w+)\."
        r"|(?:(?<=lora_[AB])|(?<=lora_embedding_[AB]))\.(?!weight$|bias$)\w+"
    )
    for more in ("", "|text_model", "|vision_model")
]
_TOWERS = {"text_model", "vision_model"}
_OUTER_WRAPPERS = ("module.", "model.")
_LM_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


class Matching(NamedTuple):
    rows: Ints  # for each wanted name, its place among the given ones, or -1
    renamed: list[tuple[str, str]]  # (given, wanted)

    def note(self, label: str) -> str:
        kinds = {
            _difference(given, wanted): (given, wanted) for given, wanted in self.renamed[::-1]
        }
        examples = "; ".join(
            f"{given!r} as {wanted!r}" for given, wanted in list(kinds.values())[:4]
        )
        return (
            f"matched {counted(len(self.renamed), 'tensor')} of {label} by another name: {examples}"
        )


def _difference(given: str, wanted: str) -> tuple[frozenset[str], ...]:
    a, b = frozenset(given.split(".")), frozenset(wanted.split("."))
    return a - b, b - a


def match_exactly(wanted: Sequence[str], given: Sequence[str]) -> Ints:
    if wanted == given:
        return np.arange(len(wanted))
    places = {name: place for place, name in enumerate(given)}
    return np.array([places.get(name, -1) for name in wanted], dtype=np.int64)


def match(wanted: Sequence[str], given: Sequence[str], labels: tuple[str, str]) -> Matching:
    """Pair names that differ by wrappers, by gamma and beta, or by one side's base-model prefix."""
    exact = match_exactly(wanted, given)
    found = int((exact >= 0).sum())
    if found == min(len(wanted), len(given)):
        return Matching(exact, [])
    ours, theirs = _plain(wanted, labels[0]), _plain(given, labels[1])
    rows = exact
    for forms in _forms(ours, theirs):
        attempt = _with_prefix(*forms, labels)
        if (count := int((attempt >= 0).sum())) > found:
            rows, found = attempt, count
        if found == min(len(wanted), len(given)):
            break
    _match_heads(wanted, given, rows)
    pairs = ((given[row], name) for name, row in zip(wanted, rows.tolist()) if row >= 0)
    return Matching(rows, [pair for pair in pairs if pair[0] != pair[1]])


def _forms(ours: list[str], theirs: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Both lists of names, with more and more of what may differ taken out."""
    yield ours, theirs
    ours, theirs = _unwrapped(ours), _unwrapped(theirs)
    yield ours, theirs
    for levels in _LEVELS:
        a, b = ([levels.sub("", name) for name in names] for names in (ours, theirs))
        # With one tower's level gone, the other's must not pass for a base-model prefix.
        towers = [{name.partition(".")[0] for name in names} & _TOWERS for names in (a, b)]
        if len(set(a)) == len(a) and len(set(b)) == len(b) and towers[0] == towers[1]:
            yield a, b


def _match_heads(wanted: Sequence[str], given: Sequence[str], rows: Ints) -> None:
    """A language model has one head, whatever each side calls it."""
    taken = set(rows.tolist())
    ours = [place for place in np.flatnonzero(rows < 0).tolist() if _LM_HEAD.search(wanted[place])]
    theirs = [
        place for place, name in enumerate(given) if place not in taken and _LM_HEAD.search(name)
    ]
    if len(ours) == len(theirs) == 1 and len(taken) > 1:
        rows[ours[0]] = theirs[0]


def _plain(names: Sequence[str], label: str) -> list[str]:
    bare = [_INNER_WRAPPER.sub("", name) if "_mod" in name else name for name in names]
    taken = set(bare)
    if len(taken) < len(bare):
        raise MismatchError(f"{label} holds some tensors both with and without a wrapper prefix")
    for place, name in enumerate(bare):
        module, dot, last = name.rpartition(".")
        if last in _OLD_SUFFIXES and (new := module + dot + _OLD_SUFFIXES[last]) not in taken:
            bare[place] = new
    return bare


def _unwrapped(names: list[str]) -> list[str]:
    for wrapper in _OUTER_WRAPPERS:
        if names and all(name.startswith(wrapper) for name in names):
            return _unwrapped([name[len(wrapper) :] for name in names])
    return names


def _with_prefix(wanted: list[str], given: list[str], labels: tuple[str, str]) -> Ints:
    """Equal names, and those that become equal when one side drops one leading module name."""
    rows = match_exactly(wanted, given)
    shared = {name for name, row in zip(wanted, rows.tolist()) if row >= 0}
    in_use = {name.partition(".")[0] for name in shared}
    loose = [
        {name: place for place, name in enumerate(names) if name not in shared}
        for names in (wanted, given)
    ]
    # For each side and prefix: {place on the other side: place on this side}.
    options: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for side in (0, 1):
        for name, place in loose[side].items():
            prefix, _, rest = name.partition(".")
            if rest in loose[1 - side] and prefix not in in_use and not prefix.isdigit():
                options[side, prefix][loose[1 - side][rest]] = place
    if not options:
        return rows
    (side, prefix), best = max(options.items(), key=lambda option: len(option[1]))
    for (rival_side, rival), pairs in options.items():
        if rival_side == side and rival != prefix and not best.keys().isdisjoint(pairs):
            raise MismatchError(
                f"the tensors of {labels[1 - side]} match both {prefix + '.'!r} and "
                f"{rival + '.'!r} in {labels[side]}. Name just that part of it, or rename the tensors."
            )
    others, own = list(best), list(best.values())
    rows[others if side else own] = own if side else others
    return rows
