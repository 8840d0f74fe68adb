"""Runs mergekit recipes."""

from __future__ import annotations

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_fast.arguments import typed, whole_number
from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.plan import Plan
from ckpt_fast.errors import ArgumentError, MismatchError, MissingFileError, warn
from ckpt_fast.formats import directories, hub, side_files
from ckpt_fast.formats.yaml_files import read_yaml
from ckpt_fast.methods.lora import lora
from ckpt_fast.methods.merge import make_plan
from ckpt_fast.methods.schedules import Tensors, layer_of
from ckpt_fast.models import derived, embeddings
from ckpt_fast.models.alignment import Alignment, align
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import chat_template
from ckpt_fast.models.template import Config, Template
from ckpt_fast.recipes import slices
from ckpt_fast.recipes.recipe_fields import Slice, parse_recipe
from ckpt_fast.sinks.outputs import Model
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import Io, PathLike, encode_json, read_json_object

SAVED_RECIPE = "mergekit_config.yml"
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


def recipe(source: PathLike | Mapping[str, Any], *, seed: int = 0, io: Io = "auto") -> Blend:
    """The merge that a mergekit YAML file, or a dict of the same shape, describes."""
    if isinstance(source, Mapping):
        return inline_recipe(source, None, seed, io)
    path = locations.local(source)
    return _Merge(read_yaml(path), path.parent, seed, io).blend()


def inline_recipe(content: Mapping[str, Any], folder: Path | None, seed: int, io: Io) -> Blend:
    """`folder` is where its models may lie, besides the working directory."""
    return _Merge(content, folder, seed, io).blend()


def locate(name: str, folder: Path | None) -> str:
    """A path from the working directory, or else from the recipe's; failing both, a Hub id."""
    if name.startswith(hub.PREFIX) or os.path.exists(os.path.expanduser(name)):
        return name
    if folder is not None and (folder / name).exists():
        return str(folder / name)
    is_file = directories.is_readable(name)
    return hub.address_of(name) if _HUB_ID.fullmatch(name) and not is_file else name


class _Merge:
    def __init__(self, content: Any, folder: Path | None, seed: int, io: Io) -> None:
        self._folder, self._seed, self._io = folder, whole_number(seed, "seed", 0), io
        self._open, self._part = functools.cache(self._open_model), functools.cache(self._open_part)
        self._spellings: list[str] = []
        self._content, self._recipe = (
            content,
            parse_recipe(content, functools.cache(self._canonical)),
        )
        self._notes: list[str] = []
        self._tensors: list[Tensors] = []

    def _open_part(self, name: str) -> Checkpoint:
        source = locate(name, self._folder)
        try:
            return Checkpoint(source, io=self._io)
        except MissingFileError as error:
            if source == name or not source.startswith(hub.PREFIX):
                raise
            raise MissingFileError(
                f"{name} is neither a local path nor on the Hub: {error}"
            ) from None

    def _parts(self, name: str) -> list[Checkpoint]:
        """The model, and then its adapters."""
        return [*map(self._part, [name] if os.path.exists(name) else name.split("+"))]

    def _canonical(self, name: str) -> str:
        """The first name that the recipe gives to the same files."""
        ours = self._parts(name)
        for earlier in self._spellings:
            theirs = self._parts(earlier)
            if len(ours) == len(theirs) and all(map(Checkpoint.is_same, ours, theirs)):
                return earlier
        self._spellings.append(name)
        return name

    def _open_model(self, name: str) -> Checkpoint:
        model, *adapters = self._parts(name)
        if adapters:
            model = derived.baked(
                lora(model, adapters, io=self._io).model, name, self._recipe.dtype
            )
        return derived.cast(model, self._recipe.dtype) if self._recipe.dtype else model

    def blend(self) -> Blend:
        recipe = self._recipe
        sliced = recipe.slices[0].members[0].layers is not None
        plans, template = self._sliced() if sliced else self._whole()
        self._check_filters()
        notes = list(dict.fromkeys(self._notes))
        for note in notes:
            warn(note)
        saved = json.loads(json.dumps(_as_saved(self._content), default=str))
        files = {**self._tokenizer_files(template.model), SAVED_RECIPE: _as_yaml(saved)}
        record = {"method": recipe.method, "mergekit": saved, "seed": self._seed}
        return Blend(
            Model(
                tuple(plans),
                replace(template, files=files),
                record,
                recipe.out_dtype or recipe.dtype,
            ),
            notes,
        )

    def _plan(
        self,
        part: Slice,
        alignment: Alignment,
        positions: Floats | None = None,
        sources: Sequence[Tensors] = (),
    ) -> Plan:
        layout, recipe = alignment.layout, self._recipe
        tensors = Tensors(layout.names, positions)
        self._notes += alignment.notes
        self._tensors += [tensors, *sources]
        if layout.width == 1 and recipe.method not in ("passthrough", "linear"):
            return Plan(layout, np.ones((1, 1)))
        own, overall = [member.settings for member in part.models], [part.settings, recipe.settings]
        return make_plan(recipe.method, layout, tensors, own, overall, self._seed, sources)

    def _aligned(self, part: Slice, views: Sequence[Checkpoint]) -> Alignment:
        """The tokenizer's model, if it is among them, supplies the rows of its extra tokens."""
        by_name = {member.model: view for member, view in zip(part.members, views)}
        source = by_name.get(self._recipe.tokenizer or "")
        resized = (
            source is not None
            and len({embeddings.vocabulary_size(view.catalog) for view in views}) > 1
        )
        advice = (
            "If only the vocabularies differ in size, name one of the models as tokenizer_source."
        )
        return align(views, source if resized else None, advice=advice)

    def _whole(self) -> tuple[list[Plan], Template]:
        [part] = self._recipe.slices
        alignment = self._aligned(part, [self._open(member.model) for member in part.members])
        template = replace(alignment.template, model=self._open(self._recipe.template))
        return [self._plan(part, alignment)], self._resized(template, alignment)

    def _sliced(self) -> tuple[list[Plan], Template]:
        recipe = self._recipe
        stacks = {
            name: slices.Stack(self._open(name)) for name in [recipe.template, *recipe.models]
        }
        slices.check_widths(list(stacks.values()))
        model, first, last = stacks[recipe.template], recipe.slices[0], recipe.slices[-1]
        # A tied head can stay so only if the last slice would make it as the first makes the embedding.
        ends = [
            [(member.model, member.settings) for member in part.members] for part in (first, last)
        ]
        own_head = any(
            embeddings.has_own_head(stack.checkpoint.catalog) for stack in stacks.values()
        )
        untie = own_head or ends[0] != ends[1] or first.settings != last.settings

        def end(part: Slice, side: int) -> Alignment:
            return self._aligned(
                part, [stacks[m.model].ends(model, untie)[side] for m in part.members]
            )

        before, after = end(first, 0), end(last, 1)
        plans = [self._plan(first, before, np.zeros(len(before.layout)))]
        origins: list[tuple[Any, int]] = []
        scaled = False
        for part in filter(lambda part: part.members[0].layers, recipe.slices):
            plan, dequantized = self._layers(part, stacks, len(origins))
            plans.append(plan)
            lead = part.members[0]
            origins += [(self._open(lead.model).config, number) for number in lead.layers or ()]
            scaled |= dequantized
        plans.append(self._plan(last, after, np.zeros(len(after.layout))))
        has_head = any(map(embeddings.is_head, after.layout.names))
        edit = functools.partial(slices.relayered, old_count=model.count, layers=origins)
        template = Template(model.checkpoint, untie and has_head, scaled, edit)
        if template.untie and embeddings.says_tied(model.checkpoint.config):
            self._notes.append(
                "the output's head is untied, since the last slice makes it, and the first the embedding"
            )
        _check_vocabularies(before, after)
        return plans, self._resized(template, before)

    def _layers(
        self, part: Slice, stacks: Mapping[str, slices.Stack], first: int
    ) -> tuple[Plan, bool]:
        """A slice's plan, with layers numbered from `first`; and whether it reads fp8 through scales."""
        model, ranges = (
            stacks[self._recipe.template],
            [member.layers or range(0) for member in part.members],
        )
        alignment = align(
            [stacks[m.model].layers(own, first, model) for m, own in zip(part.members, ranges)]
        )
        layers = list(filter(None, map(layer_of, alignment.layout.names)))
        places = np.array([layer.number - first for layer in layers])
        positions = places / (len(ranges[0]) - 1) if len(ranges[0]) > 1 else np.ones(len(places))
        # A model's filters see its own layer numbers, not the output's.
        sources = [
            Tensors([f"{x.stack}{own[x.number - first]}{x.rest}" for x in layers], positions)
            for own in ranges[len(ranges) - len(part.models) :]
        ]
        return self._plan(part, alignment, positions, sources), alignment.template.dequantized

    def _resized(self, template: Template, alignment: Alignment) -> Template:
        old, new = (
            embeddings.vocabulary_size(model.catalog)
            for model in (template.model, alignment.template.model)
        )
        if old == new or new is None:
            return template

        def edit(config: Config) -> Config:
            config = template.edit_config(config) if template.edit_config else config
            if "vocab_size" in config.get("text_config", {}):
                return {**config, "text_config": {**config["text_config"], "vocab_size": new}}
            return {**config, "vocab_size": new}

        return replace(template, edit_config=edit)

    def _check_filters(self) -> None:
        recipe = self._recipe
        levels = [
            recipe.settings,
            *(p.settings for p in recipe.slices),
            *(m.settings for p in recipe.slices for m in p.members),
        ]
        schedules = [rules for level in levels for rules in level.values()]
        # mergekit passes over an idle filter. Patterns are ours, and as strict as they are elsewhere.
        if patterns := [rules for rules in schedules if rules and not rules[0].literal]:
            Tensors([n for own in self._tensors for n in own.names]).check_patterns(patterns)
        unused = set.intersection(*(set(tensors.unused(schedules)) for tensors in self._tensors))
        self._notes += [f"the filter {pattern!r} matches no tensor" for pattern in sorted(unused)]

    def _tokenizer_files(self, template: Checkpoint) -> dict[str, bytes | Path | None]:
        recipe = self._recipe
        files: dict[str, bytes | Path | None] = {}
        source = template
        if recipe.tokenizer is not None:
            source = self._open(recipe.tokenizer)
            for name in recipe.models:
                embeddings.check_tokenizers_agree(source, self._open(name))
            if not (own := _tokenizer_of(source)):
                raise MissingFileError(
                    f"the tokenizer_source {source.label} has no tokenizer files"
                )
            sizes = [
                embeddings.vocabulary_size(self._open(name).catalog) or 0 for name in recipe.models
            ]
            if max(embeddings.vocabulary(source) or [-1]) >= max(sizes) > 0:
                raise MismatchError(
                    f"the tokenizer of {source.label} has more tokens than the merged models have rows"
                )
            files = {**dict.fromkeys(_tokenizer_of(template)), **own}
        if recipe.chat_template and (text := self._chat_template(recipe.chat_template)):
            files["chat_template.json"] = None
            files["chat_template.jinja"] = text.encode() if isinstance(text, str) else None
            if config := _tokenizer_of(source).get("tokenizer_config.json"):
                files["tokenizer_config.json"] = encode_json(
                    {**read_json_object(config), "chat_template": text}
                )
        return files

    def _chat_template(self, choice: str) -> Any:
        if "{" in choice:
            return choice
        if (
            choice in ("alpaca", "chatml", "exaone", "llama3", "mistral")
            and choice not in self._recipe.models
        ):
            raise ArgumentError(
                f"the built-in chat_template {choice!r} is not implemented; name a model that has it"
            )
        names = self._recipe.models if choice == "auto" else [choice]
        found = Counter(
            json.dumps(text) for name in names if (text := chat_template(self._open(name)))
        )
        if not found and choice == "auto":
            return None
        if not found:
            raise ArgumentError(
                f"chat_template is {choice!r}, but there is none in {', '.join(names)}"
            )
        return json.loads(found.most_common(1)[0][0])


def _check_vocabularies(before: Alignment, after: Alignment) -> None:
    rows = embeddings.vocabulary_size(before.template.model.catalog)
    for name, shape in zip(after.layout.names, after.layout.shapes):
        if rows and embeddings.is_head(name) and len(shape) == 2 and rows not in shape:
            raise MismatchError(
                f"the first slice's embedding has {rows:,} rows, but the last slice's head has {shape[0]:,}"
            )


def _tokenizer_of(model: Checkpoint) -> dict[str, bytes | Path]:
    return side_files.tokenizer_files(model.origin.directory) if model.origin.directory else {}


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


def _as_yaml(content: Any) -> bytes:
    import yaml

    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()
