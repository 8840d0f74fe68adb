"""The fields of a mergekit recipe, checked before any model is opened."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_fast.arguments import is_list, whole_number
from ckpt_fast.dtypes import Dtype, float_dtype
from ckpt_fast.errors import ArgumentError, warn
from ckpt_fast.formats.yaml_files import entries, fields
from ckpt_fast.methods.registry import METHODS, check_count, method_named, read_settings
from ckpt_fast.recipes.spec import Settings

_FIELDS = (
    *("merge_method", "models", "slices", "base_model", "parameters", "dtype", "out_dtype"),
    *("tokenizer_source", "tokenizer", "chat_template", "name", "random_seed"),
)

_PARAMETERS = {key for method in METHODS.values() for key in (*method.per_model, *method.overall)}


class Entry(NamedTuple):
    model: str  # "path", "org/name@revision", or either with "+adapter"
    settings: Settings
    layers: range | None


class Slice(NamedTuple):
    entries: list[Entry]
    base: str | None
    settings: Settings


@dataclass(frozen=True)
class Recipe:
    name: str | None  # by which the other documents of its file take it as a model
    method: str
    slices: list[Slice]  # one, with no layer ranges, for a recipe of `models`
    settings: Settings
    template: str  # the model whose config the output takes
    dtype: Dtype | None
    out_dtype: Dtype | None
    tokenizer: str | None
    chat_template: str | None

    @property
    def references(self) -> set[str]:
        """Every name that may be a model's or an adapter's."""
        names = [
            self.template,
            self.tokenizer,
            self.chat_template,
            *(part.base for part in self.slices),
        ]
        names += [entry.model for part in self.slices for entry in part.entries]
        return {part for name in names if name for part in (name, *name.split("+"))}


def parse_recipe(content: Any) -> Recipe:
    given = fields(content, "the recipe", _FIELDS, refused=["modules"])
    if "random_seed" in given:
        warn("random_seed has no effect in a recipe; pass seed= (--seed)")
    if "merge_method" not in given:
        raise ArgumentError("the recipe has no merge_method")
    name = given["merge_method"]
    method_named(name)
    base = _reference(given["base_model"]) if "base_model" in given else None
    if ("models" in given) == ("slices" in given):
        raise ArgumentError("a recipe needs either `models` or `slices`")
    if "models" in given:
        members = [
            _member(name, entry, sliced=False) for entry in entries(given["models"], "models")
        ]
        drafts = [Slice(members, base, {})]
    else:
        drafts = [_parse_slice(name, entry, base) for entry in entries(given["slices"], "slices")]
        if not any(draft.entries[0].layers for draft in drafts):
            raise ArgumentError("every layer_range is empty; a range does not include its end")
    chat_template = given.get("chat_template")
    if chat_template is not None and not isinstance(chat_template, str):
        raise ArgumentError(
            "chat_template must be a model's name, `auto`, or the text of a template"
        )
    casts = [float_dtype(given[key]) if key in given else None for key in ("dtype", "out_dtype")]
    settings = _settings(name, given)
    for part in drafts:
        if part.base is None and part.entries[1:]:
            check_count(name, len(part.entries), has_base=False)
    template = base or drafts[0].entries[0].model
    return Recipe(
        name=str(given["name"]) if "name" in given else None,
        method=name,
        slices=drafts,
        settings=settings,
        template=template,
        dtype=casts[0],
        out_dtype=casts[1],
        tokenizer=_tokenizer(given, template),
        chat_template=chat_template,
    )


def _reference(value: Any) -> str:
    """mergekit's long forms, {model: ..., lora: ...} and {path: ..., revision: ...}, made short."""
    if isinstance(value, Mapping) and "path" in value:
        given = fields(value, "a model's path", ["path", "revision"])
        return "@".join(str(given[key]) for key in ("path", "revision") if key in given)
    if isinstance(value, Mapping) and "model" in value:
        given = fields(
            value, "a model reference", ["model", "lora"], refused=["override_architecture"]
        )
        return "+".join(_reference(given.get(key)) for key in ("model", "lora") if key in given)
    if value is None or is_list(value) or isinstance(value, Mapping) or not str(value).strip():
        raise ArgumentError(f"{value!r:.60} is not a model's path or Hub id")
    return str(value).strip()


def _settings(name: str, given: Mapping[str, Any], of_model: bool = False) -> Settings:
    """Recipes are often adapted from others, and keep parameters that their method does not use."""
    parameters = given.get("parameters", {})
    if not isinstance(parameters, Mapping):
        raise ArgumentError(
            f"parameters must be a mapping from names to values, not {parameters!r:.60}"
        )
    usable = {*METHODS[name].per_model, *(() if of_model else METHODS[name].overall)}
    idle = [key for key in parameters if key in _PARAMETERS and key not in usable]
    for key in idle:
        where = "on one model" if key in METHODS[name].overall else f"in {name}"
        warn(f"the parameter {key!r} has no effect {where}")
    return read_settings(name, {key: value for key, value in parameters.items() if key not in idle})


def _member(name: str, entry: Any, sliced: bool) -> Entry:
    known = ["model", "parameters", "layer_range"]
    given = fields({"model": entry} if isinstance(entry, str) else entry, "a model's entry", known)
    model, settings = _reference(given.get("model")), _settings(name, given, of_model=True)
    if not sliced:
        if "layer_range" in given:
            warn("layer_range has no effect under `models`; use `slices`")
        return Entry(model, settings, None)
    bounds = given.get("layer_range")
    if not isinstance(bounds, list) or len(bounds) != 2:
        raise ArgumentError(f"the slice of {model} needs a layer_range such as [0, 16]")
    layers = range(*(whole_number(bound, "each end of layer_range", 0, 10**6) for bound in bounds))
    if layers.stop < layers.start:
        raise ArgumentError(f"the layer_range {bounds} of {model} runs backwards")
    return Entry(model, settings, layers)


def _parse_slice(name: str, entry: Any, base: str | None) -> Slice:
    given = fields(entry, "a slice", ["sources", "base_model", "parameters"])
    members = [
        _member(name, source, sliced=True) for source in entries(given.get("sources"), "sources")
    ]
    if len({len(member.layers or ()) for member in members}) > 1:
        raise ArgumentError("the sources of one slice must have layer ranges of one length")
    return Slice(
        members,
        _reference(given["base_model"]) if "base_model" in given else base,
        _settings(name, given),
    )


def _tokenizer(given: Mapping[str, Any], template: str) -> str | None:
    source = given.get("tokenizer_source")
    if "tokenizer" in given:
        if source is not None:
            raise ArgumentError("give either `tokenizer` or `tokenizer_source`")
        own = fields(
            given["tokenizer"], "tokenizer", ["source"], refused=["tokens", "pad_to_multiple_of"]
        )
        source = own.get("source", "union")
    if source == "union":
        raise ArgumentError(
            "a tokenizer union is not implemented; take the tokenizer from one model"
        )
    if source is None:
        return None
    return template if source == "base" else _reference(source).removeprefix("model:")
