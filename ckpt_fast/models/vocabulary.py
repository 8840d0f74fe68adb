"""Which token each row of an embedding is for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt_fast.caches import Cache
from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.errors import FormatError, MismatchError, needs_extra
from ckpt_fast.models import ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.layers import layer_of
from ckpt_fast.tensors.catalog import Catalog

_PIECE_MODELS = ("tokenizer.model", "spiece.model", "spm.model")
# Their ids are not the model's, or their format is not one that we read.
_OPAQUE = ("sentencepiece.bpe.model", "tekken.json", "qwen.tiktoken", "tiktoken.model")
_READABLE = ("tokenizer.json", "vocab.json", "vocab.txt", *_PIECE_MODELS)
_ADDED = ("added_tokens.json", "tokenizer_config.json")

# Parsing a tokenizer takes up to a second, and fine-tunes mostly share their base's.
_tokens: Cache[tuple[int, ...], dict[int, str]] = Cache(2_000_000, len)


def table_shape(catalog: Catalog) -> Shape | None:
    """That of the embedding or, among a model's last tensors, of the head."""
    heads = (
        n for n, shape in zip(catalog.names, catalog.shapes) if len(shape) == 2 and ties.is_head(n)
    )
    name = ties.embedding_name(catalog) or next(heads, None)
    return catalog.shape(name) if name else None


def size(catalog: Catalog) -> int | None:
    return shape[0] if (shape := table_shape(catalog)) else None


def has_token_name(name: str) -> bool:
    """Whether its name alone says that a tensor has an entry for each token."""
    is_head = ties.is_head(name.removesuffix(".bias"))
    return is_head or ties.is_embedding(name) or "predictions.bias" in name


def may_be_by_token(name: str) -> bool:
    """Whether it does if it has the vocabulary's size, and nothing else in the model has."""
    return not layer_of(name) and "pos" not in name


def token_axis(shape: Shape) -> int:
    return int(len(shape) == 2 and shape[0] == 1)


def text_encoder(model: Checkpoint, folder: str) -> Checkpoint:
    """A component of a pipeline, with its tokenizer, as a model of its own."""
    own = folder.replace("text_encoder", "tokenizer")
    files = {name: model.origin.side_file(f"{own}/{name}") for name in (*_READABLE, *_ADDED)}
    catalog = model.catalog.select(name for name in model if name.startswith(f"{folder}/"))
    return model.altered(catalog, directory=None, edits=files)


def tokens(model: Checkpoint) -> dict[int, str]:
    """The token of each id; none if the model has no tokenizer that can be read. Do not change it."""
    contents = tuple(hash(model.origin.read(name)) for name in (*_READABLE, *_ADDED))
    try:
        return _tokens.get(
            contents, lambda: (found := _listed_tokens(model)) and found | _added_tokens(model)
        )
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


def differing(models: Sequence[Checkpoint]) -> list[dict[int, str]] | None:
    """Each one's tokens; None if all that have a tokenizer have the same bytes, which is quick to see."""
    origins = {id(own.origin): own for own in models if own.origin.directory or own.origin.edits}
    if len(origins) < 2:
        return None
    seen, unread = set(), False
    for own in origins.values():
        content = next(filter(None, map(own.origin.read, _READABLE)), None)
        unread |= content is None
        seen |= {(hash(content), *sorted(_added_tokens(own).items()))} if content else set()
    for name in _OPAQUE if unread else ():
        contents = {own.origin.read(name): own.label for own in origins.values()}
        if len(labels := [label for content, label in contents.items() if content]) > 1:
            raise MismatchError(
                f"{labels[0]} and {labels[1]} have different {name} files, whose tokens cannot be "
                "matched. Load each tokenizer and save it, which writes a tokenizer.json"
            )
    return [*map(tokens, models)] if len(seen) > 1 else None


def check_same_order(a: Checkpoint, b: Checkpoint) -> None:
    """For rows that are taken from one model as they stand, and are to serve the other's tokenizer."""
    ours, theirs = differing([a, b]) or ({}, {})
    ids = {token: index for index, token in theirs.items()}
    if moved := [t for index, t in ours.items() if t in ids and theirs.get(index) != t]:
        raise MismatchError(
            f"the tokenizers of {a.label} and {b.label} give {moved[0]!r} different ids. Set "
            "tokenizer_source, so that the rows of both are matched by token"
        )


def disagreement(a: Checkpoint, b: Checkpoint) -> str | None:
    """How two tokenizers differ on the ids that both use; None if they agree, or one is absent."""
    ours, theirs = differing([a, b]) or ({}, {})
    odd = [index for index, token in ours.items() if theirs.get(index, token) != token]
    if not odd:
        return None
    first = min(odd)
    return (
        f"the tokenizers of {a.label} and {b.label} disagree on {len(odd):,} of their shared "
        f"ids: id {first} is {ours[first]!r} in one and {theirs[first]!r} in the other"
    )


def rows_by_token(
    model: Checkpoint, inputs: Sequence[Checkpoint]
) -> tuple[list[Ints | None], bool]:
    """For each row of the model's embedding, each input's row or -1; None for one that lines up.

    A row that has no token, as padding or before one was added, goes by its place. So it stands for
    the first token that an input has there. The flag says whether tokens were read.
    """
    ours, *vocabularies = differing([model, *inputs]) or [{}] * (1 + len(inputs))
    if not any(vocabularies) and all(own.catalog.shapes == model.catalog.shapes for own in inputs):
        return [None] * len(inputs), False
    count, known = size(model.catalog), set(ours.values())
    for theirs in vocabularies:
        added = {index: t for index, t in theirs.items() if index not in ours and t not in known}
        ours, known = added | ours, known.union(added.values())

    def rows_of(theirs: dict[int, str], their_count: int | None) -> Ints | None:
        if not count or not their_count or (count == their_count and theirs in ({}, ours)):
            return None
        ids: dict[str | None, int] = {token: index for index, token in theirs.items()}
        rows = np.array(
            [
                index
                if (token := ours.get(index)) == theirs.get(index)
                else ids.get(token, -1 if index in theirs else index)
                for index in range(count)
            ]
        )
        rows[rows >= their_count] = -1
        return None if count == their_count and (rows == np.arange(count)).all() else rows

    found = [rows_of(theirs, size(own.catalog)) for theirs, own in zip(vocabularies, inputs)]
    return found, any(vocabularies)
