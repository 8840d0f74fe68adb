"""Which token each row of an embedding is for, and which tokens stop a model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ckpt_fast.dtypes import Ints
from ckpt_fast.errors import FormatError, MismatchError, needs_extra
from ckpt_fast.formats import side_files
from ckpt_fast.models import configs, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import encode_json
from ckpt_fast.tensors.catalog import Catalog

_PIECE_MODELS = ("tokenizer.model", "spiece.model", "spm.model")
# Their ids are not the model's, or their format is not one that we read.
_OPAQUE = ("sentencepiece.bpe.model", "tekken.json", "qwen.tiktoken", "tiktoken.model")
_READABLE = ("tokenizer.json", "vocab.json", "vocab.txt", *_PIECE_MODELS)
_GENERATION = "generation_config.json"


def size(catalog: Catalog) -> int | None:
    embedding = ties.embedding_name(catalog)
    return catalog.shape(embedding)[0] if embedding else None


def tokens(model: Checkpoint) -> dict[int, str]:
    """The token of each id; none if the model has no tokenizer that can be read."""
    try:
        found = _listed_tokens(model)
        return {**found, **_added_tokens(model)} if found else {}
    except (TypeError, KeyError, AttributeError, ValueError, RuntimeError) as error:
        raise FormatError(f"the tokenizer of {model.label} is malformed: {error}") from None


def _listed_tokens(model: Checkpoint) -> dict[int, str]:
    origin = model.origin
    tokenizer = origin.settings("tokenizer.json")
    added = {entry["id"]: entry["content"] for entry in tokenizer.get("added_tokens", [])}
    entries = tokenizer.get("model", {}).get("vocab") or origin.settings("vocab.json")
    if isinstance(entries, list):
        return {index: entry[0] for index, entry in enumerate(entries)} | added
    if entries:
        return {index: token for token, index in entries.items()} | added
    if text := origin.read("vocab.txt"):
        return dict(enumerate(line.decode("utf-8-sig") for line in text.splitlines()))
    if proto := next(filter(None, map(origin.read, _PIECE_MODELS)), None):
        with needs_extra("sentencepiece", "sentencepiece"):
            from sentencepiece import SentencePieceProcessor
        pieces = SentencePieceProcessor(model_proto=proto)
        return dict(enumerate(pieces.id_to_piece(list(range(len(pieces))))))
    return {}


def _added_tokens(model: Checkpoint) -> dict[int, str]:
    decoder = model.origin.settings("tokenizer_config.json").get("added_tokens_decoder") or {}
    older = {index: token for token, index in model.origin.settings("added_tokens.json").items()}
    return older | {int(index): entry["content"] for index, entry in decoder.items()}


def _differing_tokens(a: Checkpoint, b: Checkpoint) -> tuple[dict[int, str], dict[int, str]]:
    """Both vocabularies, or neither if their bytes, which are much quicker to compare, are equal."""
    present = [[name for name in _READABLE if own.origin.side_file(name)] for own in (a, b)]
    if not all(present):
        for name in _OPAQUE:
            if len({a.origin.read(name), b.origin.read(name)} - {None}) > 1:
                raise MismatchError(
                    f"{a.label} and {b.label} have different {name} files, whose tokens cannot be "
                    "matched. Load each tokenizer and save it, which writes a tokenizer.json"
                )
        return {}, {}
    first, other = present[0][0], present[1][0]
    if a.origin.read(first) == b.origin.read(other) and _added_tokens(a) == _added_tokens(b):
        return {}, {}
    return tokens(a), tokens(b)


def disagreement(a: Checkpoint, b: Checkpoint) -> str | None:
    """How two tokenizers differ on the ids that both use; None if they agree, or one is absent."""
    ours, theirs = _differing_tokens(a, b)
    differing = [index for index, token in ours.items() if theirs.get(index, token) != token]
    if not differing:
        return None
    first = min(differing)
    return (
        f"the tokenizers of {a.label} and {b.label} disagree on {len(differing):,} of their shared "
        f"ids: id {first} is {ours[first]!r} in one and {theirs[first]!r} in the other"
    )


def rows_by_token(model: Checkpoint, other: Checkpoint) -> Ints | None:
    """For each row of the model's embedding, the other's row or -1; None if they all line up.

    A row that one side has no token for, as padding or before a token was added, keeps its place.
    """
    if model.origin is other.origin:
        return None
    ours, theirs = _differing_tokens(model, other)
    count, their_count = size(model.catalog), size(other.catalog)
    if not count or not their_count or (count == their_count and not (ours and theirs)):
        return None
    ids, known = {token: index for index, token in theirs.items()}, set(ours.values())

    def row_for(index: int) -> int:
        token, there = ours.get(index), theirs.get(index)
        if token is None:
            return -1 if there in known else index
        return index if token == there else ids.get(token, index if there is None else -1)

    rows = np.array([*map(row_for, range(count))])
    rows[rows >= their_count] = -1
    return None if count == their_count and (rows == np.arange(count)).all() else rows


def tokenizer_files(model: Checkpoint) -> dict[str, bytes | Path]:
    origin = model.origin
    files: dict[str, bytes | Path | None] = {}
    files.update(side_files.tokenizer_files(origin.directory) if origin.directory else {})
    files.update((n, own) for n, own in origin.edits.items() if side_files.is_tokenizers(n))
    return {name: content for name, content in files.items() if content is not None}


def with_tokenizer(model: Checkpoint, source: Checkpoint) -> Checkpoint:
    """With another model's tokenizer, and the ids of its special tokens."""
    result = model.with_files({**dict.fromkeys(tokenizer_files(model)), **tokenizer_files(source)})
    stated, generation = configs.text_part(source.config), source.origin.settings(_GENERATION)
    names = [f"{kind}_token_id" for kind in ("bos", "eos", "pad")]
    ids = {name: stated[name] for name in names if name in stated}
    generating = ids | {name: generation[name] for name in names if name in generation}
    result = configs.edited(result, lambda own: configs.with_text_settings(own, ids))
    result = configs.edited(
        result, lambda own: {**configs.without(own, *names), **generating}, _GENERATION
    )
    return _stopping_at(result, _stops(source))


def with_chat_template(model: Checkpoint, template: Any, owner: Checkpoint | None) -> Checkpoint:
    """If the template is from a model, the tokens that end that one's turns end this one's too."""
    text = template.encode() if isinstance(template, str) else None
    model = model.with_files({"chat_template.json": None, "chat_template.jinja": text})
    model = configs.edited(
        model, lambda own: {**own, "chat_template": template}, "tokenizer_config.json"
    )
    if owner is None:
        return model
    theirs, ids = tokens(owner), {token: index for index, token in tokens(model).items()}
    return _stopping_at(model, [ids[t] for t in map(theirs.get, _stops(owner)) if t in ids])


def _stated_stops(model: Checkpoint) -> list[int]:
    """What ends generation. The generation config, where there is one, overrides the model's."""
    stops = (model.origin.settings(_GENERATION) or configs.text_part(model.config)).get(
        "eos_token_id"
    )
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def _stops(model: Checkpoint) -> list[int]:
    end = model.origin.settings("tokenizer_config.json").get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    own = [index for index, token in tokens(model).items() if token == end] if end else []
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
    generation = model.origin.settings(_GENERATION) or ids
    return model.with_files({_GENERATION: encode_json({**generation, "eos_token_id": stops})})
