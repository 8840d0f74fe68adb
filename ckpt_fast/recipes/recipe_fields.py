"""The fields of a mergekit recipe, checked before any model is opened."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_fast.arguments import is_list, number, whole_number
from ckpt_fast.dtypes import Dtype, float_dtype
from ckpt_fast.errors import ArgumentError, unknown
from ckpt_fast.formats.yaml_files import entries, fields
from ckpt_fast.methods.registry import check_count, method_named, read_settings
from ckpt_fast.methods.schedules import Schedule
from ckpt_fast.models.towers import LANGUAGE, REST
from ckpt_fast.recipes.spec import Settings

# The fields of each kind of mapping.
FIELDS = {
    "recipe": (
        *("merge_method", "models", "slices", "modules", "base_model", "parameters", "dtype"),
        *("out_dtype", "tokenizer_source", "tokenizer", "chat_template", "name"),
    ),
    "module": ("models", "slices", "parameters"),
    "slice": ("sources", "base_model", "parameters"),
    "model": ("model", "parameters"),
    "source": ("model", "parameters", "layer_range"),
    "filter": ("filter", "value"),
    "tokenizer": ("source", "tokens", "pad_to_multiple_of"),
    "token": ("source", "force"),
}
UNION = "union"


class Entry(NamedTuple):
    model: str  # "path", "org/name@revision", or either with "+adapter"
    settings: Settings
    layers: range | None


class Slice(NamedTuple):
    entries: list[Entry]
    base: str | None
    settings: dict[str, Schedule]


class Token(NamedTuple):
    """Where a token's rows are from."""

    model: str | None  # None for zeros
    token: str | int  # or its id there
    force: bool


class Tokenizer(NamedTuple):
    source: str  # a model, or UNION
    tokens: dict[str, Token | None]
    multiple: int


@dataclass(frozen=True)
class Recipe:
    name: str | None  # by which the other documents of its file take it as a model
    method: str
    modules: dict[str, list[Slice]]  # `models` is one slice, with no layer ranges
    settings: Settings
    base: str | None
    template: str  # the model whose config the output takes
    dtype: Dtype | None
    out_dtype: Dtype | None
    tokenizer: Tokenizer | None
    chat_template: str | None

    @property
    def models(self) -> list[str]:
        """Those that its weights are made from, the base first."""
        slices = [part for own in self.modules.values() for part in own]
        names = [self.base, *(part.base for part in slices)]
        names += [entry.model for part in slices for entry in part.entries]
        tokens = self.tokenizer.tokens.values() if self.tokenizer else ()
        names += [token.model for token in tokens if token]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def references(self) -> set[str]:
        """Every name that may be a model's or an adapter's."""
        names = [*self.models, self.tokenizer and self.tokenizer.source, self.chat_template]
        return {part for name in names if name for part in (name, *name.split("+"))}


def parse_recipe(content: Any) -> Recipe:
    """Of a document that has had its stray keys taken out."""
    if isinstance(content, Mapping):
        # First, since only the method can tell which of the other keys are stray.
        if content.get("merge_method") is None:
            raise ArgumentError("the recipe has no merge_method")
        method_named(content["merge_method"])
    given = fields(content, "the recipe", FIELDS["recipe"])
    name = given["merge_method"]
    base = _reference(given["base_model"]) if "base_model" in given else None
    if sum(key in given for key in ("models", "slices", "modules")) != 1:
        raise ArgumentError("a recipe needs either `models` or `slices`, or else `modules`")
    listed = given.get("modules", {REST: {k: given[k] for k in ("models", "slices") if k in given}})
    if not isinstance(listed, Mapping) or not listed:
        raise ArgumentError(
            "modules must be a mapping from names, such as `default`, to their slices"
        )
    modules = {
        str(key): _module(name, own, base, list(listed) == [REST]) for key, own in listed.items()
    }
    chat_template = given.get("chat_template")
    if chat_template is not None and not isinstance(chat_template, str):
        raise ArgumentError("chat_template must be a name, `auto`, or the text of a template")
    casts = [float_dtype(given[key]) if key in given else None for key in ("dtype", "out_dtype")]
    template = base or (modules.get(LANGUAGE) or next(iter(modules.values())))[0].entries[0].model
    return Recipe(
        name=str(given["name"]) if "name" in given else None,
        method=name,
        modules=modules,
        settings=_settings(name, given),
        base=base,
        template=template,
        dtype=casts[0],
        out_dtype=casts[1],
        tokenizer=_tokenizer(given, template),
        chat_template=chat_template,
    )


def _module(name: str, content: Any, base: str | None, is_whole: bool) -> list[Slice]:
    given = fields(content, "a module", FIELDS["module"])
    if ("models" in given) == ("slices" in given):
        raise ArgumentError("a module needs either `models` or `slices`")
    if "models" in given:
        members = [_member(name, own, sliced=False) for own in entries(given["models"], "models")]
        slices = [Slice(members, base, {})]
    else:
        slices = [_parse_slice(name, entry, base) for entry in entries(given["slices"], "slices")]
        if is_whole and not any(part.entries[0].layers for part in slices):
            raise ArgumentError("every layer_range is empty; a range does not include its end")
    shared = _settings(name, given)
    for part in slices:
        if part.base is None and part.entries[1:]:
            check_count(name, len(part.entries), has_base=False)
        for key, rules in shared.items():
            part.settings[key] = part.settings.get(key, ()) + rules
    return slices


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


def _settings(name: str, given: Mapping[str, Any]) -> dict[str, Schedule]:
    parameters = given.get("parameters", {})
    if not isinstance(parameters, Mapping):
        raise ArgumentError(
            f"parameters must be a mapping from names to values, not {parameters!r:.60}"
        )
    # A mapping is patterns and their values, unless it is one of mergekit's filters.
    values = {key: [own] if is_filter(own) else own for key, own in parameters.items()}
    return read_settings(name, {key: own for key, own in values.items() if own is not None})


def is_filter(value: Any) -> bool:
    return isinstance(value, Mapping) and "value" in value and "*" not in value


def _member(name: str, entry: Any, sliced: bool) -> Entry:
    known = FIELDS["source" if sliced else "model"]
    given = fields({"model": entry} if isinstance(entry, str) else entry, "a model's entry", known)
    model, settings = _reference(given.get("model")), _settings(name, given)
    if not sliced:
        return Entry(model, settings, None)
    bounds = given.get("layer_range")
    if not isinstance(bounds, list) or len(bounds) != 2:
        raise ArgumentError(f"the slice of {model} needs a layer_range such as [0, 16]")
    layers = range(*(whole_number(bound, "each end of layer_range", 0, 10**6) for bound in bounds))
    if layers.stop < layers.start:
        raise ArgumentError(f"the layer_range {bounds} of {model} runs backwards")
    return Entry(model, settings, layers)


def _parse_slice(name: str, entry: Any, base: str | None) -> Slice:
    given = fields(entry, "a slice", FIELDS["slice"])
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


def _tokenizer(given: Mapping[str, Any], template: str) -> Tokenizer | None:
    if "tokenizer" in given and "tokenizer_source" in given:
        raise ArgumentError("give either `tokenizer` or `tokenizer_source`")
    if "tokenizer" not in given and "tokenizer_source" not in given:
        return None
    content = given.get("tokenizer", {"source": given.get("tokenizer_source")})
    own = fields(content, "tokenizer", FIELDS["tokenizer"])
    source, tokens = own.get("source", UNION), own.get("tokens", {})
    if not isinstance(tokens, Mapping):
        raise ArgumentError("tokens must be a mapping from each token to its source")
    return Tokenizer(
        template if source == "base" else _reference(source).removeprefix("model:"),
        {str(token): _token(str(token), how or {}) for token, how in tokens.items()},
        whole_number(own.get("pad_to_multiple_of", 1), "pad_to_multiple_of", 1, 1 << 20),
    )


def _token(token: str, content: Any) -> Token | None:
    given = fields(content, f"the token {token!r}", FIELDS["token"])
    source, force = given.get("source"), bool(number(given.get("force", False), "force"))
    if source is None:
        if force:
            raise ArgumentError(f"the token {token!r} has `force`, and so needs a source")
        return None
    if not isinstance(source, Mapping) or "kind" not in source:
        return Token(_reference(source), token, force)
    own = fields(source, f"the source of {token!r}", ["kind", "model", "token", "token_id"])
    if own.get("kind") == "zero":
        return Token(None, token, force)
    if own.get("kind") != "model_token":
        raise unknown("kind of source", own.get("kind"), ["model_token", "zero"])
    if "token_id" in own:
        return Token(
            _reference(own.get("model")), whole_number(own["token_id"], "token_id", 0), force
        )
    return Token(_reference(own.get("model")), str(own.get("token", token)), force)
