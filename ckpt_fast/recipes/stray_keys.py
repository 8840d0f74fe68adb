"""Finds the keys of a recipe that mergekit would ignore, and what their author evidently meant."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt_fast.arguments import typed
from ckpt_fast.methods.registry import INERT, METHODS
from ckpt_fast.recipes.recipe_fields import FIELDS, is_filter

Place = tuple[Any, ...]  # the keys and list positions that lead to a value

_PARAMETERS = {key for method in METHODS.values() for key in (*method.per_model, *method.overall)}
_ANYWHERE = [key for key in FIELDS["recipe"] if key not in ("name", "models", "slices", "modules")]
_CHILDREN = {"models": "model", "slices": "slice", "sources": "source"}
_NEAR = 0.75  # how alike a misspelling is to its word


class Stray(NamedTuple):
    place: Place
    value: Any
    meant: Place | None  # where it would have an effect

    @property
    def key(self) -> str:
        return str(self.place[-1])

    @property
    def where(self) -> str:
        return f"under {_spelled(self.place[:-1])}" if self.place[1:] else "at the top"

    def mended_lines(self) -> list[str]:
        """As it should be written, from the mapping that the two places share."""
        import yaml

        assert self.meant is not None
        shared = 0
        while self.place[shared:-1][:1] == self.meant[shared:-1][:1] != ():
            shared += 1
        value = _typed(self.value)
        for key in reversed(self.meant[shared:]):
            value = {key: value}
        heading = [f"# under {_spelled(self.meant[:shared])}" if shared else "# at the top"]
        return heading + yaml.safe_dump(value, sort_keys=False, allow_unicode=True).splitlines()

    def obeyed_in(self, document: Any) -> Any:
        assert self.meant is not None
        inner = document = copy.deepcopy(document)
        if self.meant[0] == "tokenizer" and document.get("tokenizer") is None:
            document["tokenizer"] = {"source": document.pop("tokenizer_source", None) or "base"}
        for key in self.meant[:-1]:
            if isinstance(inner, dict) and inner.get(key) is None:
                inner[key] = {}
            inner = inner[key]
        inner[self.meant[-1]] = self.value
        return document


def _typed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _typed(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_typed, value)]
    return typed(value if isinstance(value, bool | int | float) else str(value))


def _spelled(place: Place) -> str:
    return "".join(f"[{key}]" if type(key) is int else f".{key}" for key in place).removeprefix(".")


def separate(document: Any) -> tuple[Any, list[Stray]]:
    """The document without its stray keys, and those. What is malformed is left for the parser."""
    name = document.get("merge_method") if isinstance(document, Mapping) else None
    if not isinstance(name, str) or name not in METHODS:
        return document, []
    walk = _Walk(name)
    return walk.mapping(document, "recipe", ()), walk.strays


class _Walk:
    def __init__(self, method: str) -> None:
        self.strays: list[Stray] = []
        self._per_model, self._overall = METHODS[method].per_model, METHODS[method].overall

    def mapping(self, content: Any, kind: str, place: Place, owner: str = "") -> Any:
        """`owner` is the kind of mapping that some parameters belong to."""
        if not isinstance(content, Mapping):
            return content
        known = FIELDS.get(kind) or self._parameters(owner)
        kept = {}
        for key, value in content.items():
            if key in known:
                kept[key] = self._value(value, key, kind, (*place, key))
            elif value is not None:
                meant = self._meaning(str(key), kind, owner or kind, place)
                self.strays.append(Stray((*place, key), value, meant))
        return kept

    def _parameters(self, owner: str) -> tuple[str, ...]:
        return (*self._per_model, *(() if owner in ("model", "source") else self._overall))

    def _value(self, value: Any, key: str, kind: str, place: Place) -> Any:
        if kind == "parameters" and is_filter(value):
            return self.mapping(value, "filter", place)
        if isinstance(value, list) and (kind == "parameters" or key in _CHILDREN):
            inner = _CHILDREN.get(key, "filter")
            return [self.mapping(own, inner, (*place, n)) for n, own in enumerate(value)]
        if isinstance(value, Mapping) and key in ("modules", "tokens"):
            return {n: self.mapping(own, key[:-1], (*place, n)) for n, own in value.items()}
        if key in ("parameters", "tokenizer"):
            return self.mapping(value, key, place, kind if key == "parameters" else "")
        return value

    def _meaning(self, key: str, kind: str, owner: str, place: Place) -> Place | None:
        """Each word that has an effect somewhere, the nearest place last."""
        holder = place[:-1] if kind == "parameters" else place
        words: dict[str, Place] = {}
        if kind not in ("filter", "token"):
            words |= {word: ("tokenizer", word) for word in ("tokens", "pad_to_multiple_of")}
            words |= {word: (word,) for word in _ANYWHERE}
            words |= {word: ("parameters", word) for word in (*self._per_model, *self._overall)}
        if "parameters" in FIELDS[owner]:
            words |= {word: (*holder, "parameters", word) for word in self._parameters(owner)}
        if owner in ("model", "source"):
            words |= {word: (*holder, word) for word in ("layer_range", "lora", "revision")}
        words |= {word: (*holder, word) for word in FIELDS[owner] if word != "name"}
        if key not in words and key not in _PARAMETERS:
            key = next(iter(difflib.get_close_matches(key.lower(), words, 1, _NEAR)), key)
        return None if key == INERT else words.get(key)
