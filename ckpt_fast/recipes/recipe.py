"""Reads mergekit recipes of one document or several, and finds the models that they name."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ckpt_fast.arguments import whole_number
from ckpt_fast.dtypes import Dtype
from ckpt_fast.errors import (
    ArgumentError,
    MismatchError,
    MissingFileError,
)
from ckpt_fast.formats import directories, hub
from ckpt_fast.formats.yaml_files import read_documents
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.lora import lora
from ckpt_fast.models import opening, precision
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.closing import CARD, SAVED_RECIPE
from ckpt_fast.recipes import strictness
from ckpt_fast.recipes.building import build
from ckpt_fast.recipes.model_card import as_saved, as_yaml, card, without_root
from ckpt_fast.recipes.recipe_fields import Recipe, parse_recipe
from ckpt_fast.recipes.stray_keys import Stray, separate
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations, urls
from ckpt_fast.storage.files import Io, PathLike

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")

Document: TypeAlias = Mapping[str, Any]
Finder: TypeAlias = Callable[[str], "str | Checkpoint"]  # from a model's name to its source


def recipe(
    source: PathLike | Document | Sequence[Document],
    *,
    seed: int = 0,
    strict: bool = True,
    io: Io = "auto",
) -> Blend:
    """The merge that a mergekit YAML file describes; or a dict of the same shape, or a list of them.

    A stray key that was evidently meant to change the weights is an error. Without `strict` it is
    ignored, as mergekit ignores it.
    """
    if isinstance(source, str | os.PathLike):
        folder = locations.local(source).parent
        return blend_of(read_documents(source), lambda name: locate(name, folder), seed, io, strict)
    documents = source if isinstance(source, Sequence) else [source]
    return blend_of(documents, lambda name: locate(name, None), seed, io, strict)


def locate(name: str, folder: Path | None) -> str:
    """A path from the working directory, or else from the recipe's; failing both, a Hub id."""
    if urls.is_url(name) or os.path.exists(os.path.expanduser(name)):
        return name
    if folder is not None and (folder / name).exists():
        return str(folder / name)
    is_file = directories.is_readable(name)
    return hub.address_of(name) if _HUB_ID.fullmatch(name) and not is_file else name


def blend_of(documents: Sequence[Any], find: Finder, seed: int, io: Io, strict: bool) -> Blend:
    """The last stage of some documents, which may take one another by name as models."""
    seed = whole_number(seed, "seed", 0)
    drafts = [*map(separate, documents or [None])]
    documents, strays = [own for own, _ in drafts], [stray for _, own in drafts for stray in own]
    try:
        recipes = [*map(parse_recipe, documents)]
    except ArgumentError as error:
        raise strictness.with_hints(error, strays) from None
    stages = {own.name: number for number, own in enumerate(recipes)}
    if len(stages) < len(recipes):
        twice = next(own.name for n, own in enumerate(recipes) if stages[own.name] != n)
        raise ArgumentError(
            f"two documents are named {twice!r}" if twice else "only one document may have no name"
        )
    made: dict[str | None, Blend | None] = {}

    def stage(name: str | None) -> Blend:
        def source(wanted: str) -> str | Checkpoint:
            return stage(wanted) if wanted in stages and wanted != name else find(wanted)

        if name not in made:
            made[name], number = None, stages[name]
            made[name] = _built(recipes[number], drafts[number], _Models(source, io), seed, strict)
        if (blend := made[name]) is None:
            raise ArgumentError(f"the document {name!r} is made from itself")
        return blend

    last = stage(_last(recipes))
    used = [recipes[stages[name]] for name in made]
    notes = strictness.notes_on(strays)
    notes += [note for blend in made.values() if blend is not None for note in blend.notes]
    saved = as_saved(documents, without_root)
    files = {
        SAVED_RECIPE: as_yaml(saved).encode(),
        CARD: card(documents, used, find, seed, last.model),
    }
    record = {**last.recipe, "mergekit": saved if saved[1:] else saved[0]}
    return Blend(last.tensors, last.model.with_files(files), record, announced(notes), last.dtype)


def _built(
    recipe: Recipe, draft: tuple[Any, list[Stray]], models: _Models, seed: int, strict: bool
) -> Blend:
    def built(own: Recipe) -> Blend:
        return build(own, lambda name: models.open(name, own.dtype), seed)

    try:
        blend = built(recipe)
    except (ArgumentError, MismatchError) as error:
        raise strictness.with_hints(error, draft[1]) from None
    if strict:
        strictness.check(*draft, blend, built)
    return blend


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

    def __init__(self, find: Finder, io: Io) -> None:
        self._find, self._io = find, io
        self._opened: dict[Dtype | None, list[tuple[list[Checkpoint], Checkpoint]]] = {}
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

    def open(self, name: str, dtype: Dtype | None) -> Checkpoint:
        parts = [*map(self._part, [name] if os.path.exists(name) else urls.parts_of(name))]
        opened = self._opened.setdefault(dtype, [])
        for earlier, model in opened:
            if len(parts) == len(earlier) and all(map(Checkpoint.is_same, parts, earlier)):
                return model
        model = opening.opened(parts[0])
        if parts[1:]:
            model = (
                lora(model, parts[1:], io=self._io)
                .saved_as(dtype)
                .altered(label=urls.scrubbed(name))
            )
        opened.append((parts, precision.rounded(model, dtype) if dtype else model))
        return opened[-1][1]
