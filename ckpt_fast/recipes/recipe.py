"""Reads mergekit recipes of one document or several, and finds the models that they name."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ckpt_fast.arguments import typed, whole_number
from ckpt_fast.dtypes import Dtype
from ckpt_fast.errors import ArgumentError, MissingFileError
from ckpt_fast.formats import directories, hub
from ckpt_fast.formats.yaml_files import read_documents
from ckpt_fast.methods.lora import lora
from ckpt_fast.models import opening, precision
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.closing import SAVED_RECIPE
from ckpt_fast.recipes.building import build
from ckpt_fast.recipes.recipe_fields import Recipe, parse_recipe
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import Io, PathLike

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")

Document: TypeAlias = Mapping[str, Any]
Finder: TypeAlias = Callable[[str], "str | Checkpoint"]  # from a model's name to its source


def recipe(
    source: PathLike | Document | Sequence[Document], *, seed: int = 0, io: Io = "auto"
) -> Blend:
    """The merge that a mergekit YAML file describes; or a dict of the same shape, or a list of them."""
    if isinstance(source, str | os.PathLike):
        folder = locations.local(source).parent
        return blend_of(read_documents(source), lambda name: locate(name, folder), seed, io)
    documents = source if isinstance(source, Sequence) else [source]
    return blend_of(documents, lambda name: locate(name, None), seed, io)


def locate(name: str, folder: Path | None) -> str:
    """A path from the working directory, or else from the recipe's; failing both, a Hub id."""
    if name.startswith(hub.PREFIX) or os.path.exists(os.path.expanduser(name)):
        return name
    if folder is not None and (folder / name).exists():
        return str(folder / name)
    is_file = directories.is_readable(name)
    return hub.address_of(name) if _HUB_ID.fullmatch(name) and not is_file else name


def blend_of(documents: Sequence[Any], find: Finder, seed: int, io: Io) -> Blend:
    """The last stage of some documents, which may take one another by name as models."""
    import yaml

    recipes, seed = [*map(parse_recipe, documents or [None])], whole_number(seed, "seed", 0)
    stages = {own.name: own for own in recipes}
    if len(stages) < len(recipes):
        twice = next(own.name for own in recipes if stages[own.name] is not own)
        raise ArgumentError(
            f"two documents are named {twice!r}" if twice else "only one document may have no name"
        )
    saved = json.loads(json.dumps(_as_saved(list(documents)), default=str))
    made: dict[str | None, Blend | None] = {}

    def stage(name: str | None) -> Blend:
        def source(wanted: str) -> str | Checkpoint:
            return stage(wanted) if wanted in stages and wanted != name else find(wanted)

        if name not in made:
            made[name] = None
            made[name] = build(stages[name], _Models(source, stages[name].dtype, io).open, seed)
        if (blend := made[name]) is None:
            raise ArgumentError(f"the document {name!r} is made from itself")
        return blend

    last = stage(_last(recipes))
    text = yaml.safe_dump_all(saved, sort_keys=False, allow_unicode=True).encode()
    record = {**last.recipe, "mergekit": saved if saved[1:] else saved[0]}
    notes = [note for blend in made.values() if blend is not None for note in blend.notes]
    return Blend(
        last.tensors, last.model.with_files({SAVED_RECIPE: text}), record, notes, last.dtype
    )


def _last(recipes: Sequence[Recipe]) -> str | None:
    """The document with no name, or else the one that no other reads."""
    unread = [
        a.name for a in recipes if not any(a.name in b.references for b in recipes if b is not a)
    ]
    if None not in unread and len(unread) > 1:
        raise ArgumentError(
            f"any of {unread} could be the result; take the name from the one that is"
        )
    return None if None in unread else (unread or [recipes[0].name])[0]


class _Models:
    """Opens the models of one document: each once, however its name is spelled."""

    def __init__(self, find: Finder, dtype: Dtype | None, io: Io) -> None:
        self._find, self._dtype, self._io = find, dtype, io
        self._opened: list[tuple[list[Checkpoint], Checkpoint]] = []
        self._part = functools.cache(self._open_part)

    def _open_part(self, name: str) -> Checkpoint:
        source = self._find(name)
        try:
            return Checkpoint(source, io=self._io)
        except MissingFileError as error:
            if source == name or not str(source).startswith(hub.PREFIX):
                raise
            raise MissingFileError(
                f"{name} is neither a local path nor on the Hub: {error}"
            ) from None

    def open(self, name: str) -> Checkpoint:
        parts = [*map(self._part, [name] if os.path.exists(name) else name.split("+"))]
        for earlier, model in self._opened:
            if len(parts) == len(earlier) and all(map(Checkpoint.is_same, parts, earlier)):
                return model
        model = opening.opened(parts[0])
        if parts[1:]:
            model = lora(model, parts[1:], io=self._io).saved_as(self._dtype).altered(label=name)
        self._opened.append(
            (parts, precision.rounded(model, self._dtype) if self._dtype else model)
        )
        return self._opened[-1][1]


def _as_saved(value: Any, key: str = "", numeric: bool = False) -> Any:
    """With numbers in place of their text, and no absolute path."""
    numeric = (numeric or key in ("parameters", "layer_range", "random_seed")) and key != "filter"
    if isinstance(value, Mapping):
        return {name: _as_saved(inner, name, numeric) for name, inner in value.items()}
    if isinstance(value, list):
        return [_as_saved(inner, key, numeric) for inner in value]
    if numeric:
        stops = value.split(":") if isinstance(value, str) else []
        return [*map(typed, stops)] if stops[1:] else typed(value)
    if (
        isinstance(value, str | os.PathLike)
        and key != "filter"
        and "{" not in (text := os.fspath(value))
    ):
        return "+".join(
            Path(part).name if os.path.isabs(part) else part for part in text.split("+")
        )
    return value
