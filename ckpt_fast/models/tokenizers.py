"""Gives a model another's tokenizer, more tokens or a chat template, with configs to match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_fast.errors import MismatchError
from ckpt_fast.formats import side_files
from ckpt_fast.formats.directories import matches
from ckpt_fast.models import configs, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import chat_template
from ckpt_fast.storage.files import encode_json

GENERATION = "generation_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_files(model: Checkpoint) -> dict[str, bytes | Path]:
    origin = model.origin
    files: dict[str, bytes | Path | None] = {}
    files.update(side_files.tokenizer_files(origin.directory) if origin.directory else {})
    files.update((n, own) for n, own in origin.edits.items() if side_files.is_tokenizers(n))
    return {name: content for name, content in files.items() if content is not None}


def with_tokenizer(model: Checkpoint, source: Checkpoint) -> Checkpoint:
    """With another model's tokenizer, and the ids of its special tokens."""
    result = model.with_files({**dict.fromkeys(tokenizer_files(model)), **tokenizer_files(source)})
    stated, generation = configs.text_part(source.config), source.origin.settings(GENERATION)
    names = [f"{kind}_token_id" for kind in ("bos", "eos", "pad")]
    ids = {name: stated[name] for name in names if name in stated}
    generating = ids | {name: generation[name] for name in names if name in generation}
    settings = {**_moved_ids(model, source), "pad_token_id": None, **ids}
    result = configs.edited(result, lambda own: configs.with_text_settings(own, settings))
    result = configs.edited(
        result, lambda own: {**configs.without(own, *names), **generating}, GENERATION
    )
    return _stopping_at(result, _stops(source))


def with_files_of(model: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """With the tokenizer's files and the generation settings that lie beside an adapter."""
    files: dict[str, bytes | Path | None] = {**tokenizer_files(adapter)}
    own_template = chat_template(model)
    if any(matches(name, side_files.VOCABULARIES) for name in files):
        files = {**dict.fromkeys(tokenizer_files(model)), **files}
    if generation := adapter.origin.side_file(GENERATION):
        files[GENERATION] = generation
    model = model.with_files(files)
    # An older file of the base's must neither hide the adapter's template nor be lost for want of one.
    template = chat_template(adapter) or own_template
    if template != chat_template(model):
        model = with_chat_template(model, template, ())
    return _stopping_at(model, _stops(model))


def stated_ids(model: Checkpoint) -> dict[str, int]:
    """The settings of its config that name one token, such as the one that stands for an image."""
    settings = configs.text_part(model.config).items()
    ends = ("_token_id", "_token_index")
    return {key: value for key, value in settings if key.endswith(ends) and type(value) is int}


def _moved_ids(model: Checkpoint, source: Checkpoint) -> dict[str, int]:
    ours, theirs = vocabulary.differing([model, source]) or ({}, {})
    ids = {token: index for index, token in theirs.items()}
    return {key: ids[ours[own]] for key, own in stated_ids(model).items() if ours.get(own) in ids}


def with_tokens(model: Checkpoint, new: Mapping[str, Checkpoint | None]) -> Checkpoint:
    """With more tokens after its own. Each is the kind of token that it is in the model given for it."""
    if not new:
        return model
    first = max(vocabulary.tokens(model)) + 1
    owners = {owner: _added_tokens(owner) for owner in dict.fromkeys(new.values()) if owner}
    pieces: dict[str, tuple[int, Checkpoint]] = {}
    added: dict[int, dict[str, Any]] = {}
    for index, (token, owner) in enumerate(new.items(), first):
        if owner and token not in owners[owner]:
            pieces[token] = index, owner
        else:
            flags = owners[owner][token] if owner else {}
            added[index] = {"content": token, **{key: flags.get(key, False) for key in _FLAGS}}

    tokenizer, stale = model.origin.settings("tokenizer.json"), []
    if pieces:
        tokenizer = _with_pieces(model, tokenizer, pieces, added)
        stale = [name for name in tokenizer_files(model) if matches(name, side_files.VOCABULARIES)]
    listed = [*tokenizer.get("added_tokens", []), *({"id": i, **own} for i, own in added.items())]
    content = encode_json({**tokenizer, "added_tokens": listed}) if tokenizer else None
    files = {**dict.fromkeys(stale), "tokenizer.json": content}
    # Loaders take added tokens from whichever of these a model has.
    if (older := model.origin.settings("added_tokens.json")) or not tokenizer:
        files["added_tokens.json"] = encode_json(
            older | {e["content"]: i for i, e in added.items()}
        )
    config = model.origin.settings("tokenizer_config.json")
    if decoder := config.get("added_tokens_decoder"):
        decoder = decoder | {str(index): entry for index, entry in added.items()}
        files["tokenizer_config.json"] = encode_json({**config, "added_tokens_decoder": decoder})
    return model.with_files(files)


def _added_tokens(model: Checkpoint) -> dict[str, Mapping[str, Any]]:
    """Those that are matched whole, ahead of the vocabulary proper; with their flags."""
    read = model.origin.settings
    entries = [
        *({"content": token} for token in read("added_tokens.json")),
        *read("tokenizer.json").get("added_tokens", []),
        *(read("tokenizer_config.json").get("added_tokens_decoder") or {}).values(),
    ]
    return {entry["content"]: entry for entry in entries}


def _with_pieces(
    model: Checkpoint,
    tokenizer: Mapping[str, Any],
    pieces: Mapping[str, tuple[int, Checkpoint]],
    added: Mapping[int, Mapping[str, Any]],
) -> dict[str, Any]:
    """A tokenizer.json with more of the vocabulary proper, and the merges that lead to it."""
    owners = list(dict.fromkeys(owner for _, owner in pieces.values()))
    if lacking := [own for own in (model, *owners) if not own.origin.side_file("tokenizer.json")]:
        raise MismatchError(
            f"a union of different vocabularies needs a tokenizer.json, which {lacking[0].label} "
            "lacks. Load its tokenizer and save it, which writes one"
        )
    ours = dict(tokenizer["model"])
    theirs = [owner.origin.settings("tokenizer.json")["model"] for owner in owners]
    # A loader numbers added tokens on from the vocabulary's end, so they must all be in it.
    tokens = vocabulary.tokens(model) | {index: own["content"] for index, own in added.items()}
    tokens = dict(sorted((tokens | {index: t for t, (index, _) in pieces.items()}).items()))
    if isinstance(ours["vocab"], list):
        lists = (own["vocab"] for own in (*theirs, ours) if isinstance(own["vocab"], list))
        scores = {token: score for entries in lists for token, score in entries}
        least = min(scores.values())
        ours["vocab"] = [[token, scores.get(token, least)] for token in tokens.values()]
    else:
        ours["vocab"] = {token: index for index, token in tokens.items()}
    if "merges" in ours:
        more = (pair for own in theirs for pair in _merges(own) if "".join(pair) in ours["vocab"])
        usable = (pair for pair in more if all(piece in ours["vocab"] for piece in pair))
        ours["merges"] = list(dict.fromkeys([*_merges(ours), *usable]))
    return {**tokenizer, "model": ours}


def _merges(model: Mapping[str, Any]) -> list[tuple[str, ...]]:
    merges = model.get("merges", [])
    return [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in merges]


def stop_tokens(model: Checkpoint) -> list[str]:
    return list(filter(None, map(vocabulary.tokens(model).get, _stops(model))))


def with_chat_template(model: Checkpoint, template: Any, stops: Sequence[str]) -> Checkpoint:
    """`stops` are the tokens that end a turn in that template."""
    text = template.encode() if isinstance(template, str) else None
    model = model.with_files({"chat_template.json": None, "chat_template.jinja": text})
    model = configs.edited(
        model, lambda own: {**own, "chat_template": template}, "tokenizer_config.json"
    )
    tokens = vocabulary.tokens(model) if stops else {}
    ids = {token: index for index, token in tokens.items()}
    return _stopping_at(model, [ids[token] for token in stops if token in ids])


def _stated_stops(model: Checkpoint) -> list[int]:
    """What ends generation. The generation config, where there is one, overrides the model's."""
    stops = (model.origin.settings(GENERATION) or configs.text_part(model.config)).get(
        "eos_token_id"
    )
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def _stops(model: Checkpoint) -> list[int]:
    end = model.origin.settings("tokenizer_config.json").get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    own = (
        [index for index, token in vocabulary.tokens(model).items() if token == end] if end else []
    )
    return _stated_stops(model) + own


def _stopping_at(model: Checkpoint, more: list[int]) -> Checkpoint:
    stated = _stated_stops(model)
    if set(more) <= set(stated) or not model.config:
        return model
    stops, config = list(dict.fromkeys([*stated, *more])), configs.text_part(model.config)
    ids = {
        key: value
        for key, value in config.items()
        if key.endswith(("s_token_id", "start_token_id"))
    }
    generation = model.origin.settings(GENERATION) or ids
    return model.with_files({GENERATION: encode_json({**generation, "eos_token_id": stops})})
