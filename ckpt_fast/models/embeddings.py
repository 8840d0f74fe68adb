"""What is special about word embeddings: heads tied to them, and vocabularies of different size."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import FormatError, MismatchError, file_errors
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import read_json_object
from ckpt_fast.tensors.catalog import Catalog

_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|word_embeddings?|tok_embeddings|token_embedding|embed_in|wte|shared"
    r"|embed|embeddings?)(\.weight)?$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|vocab_projector|output_projection|generator_lm_head"
    r"|(predictions|lm_head)\.decoder)(\.weight)?$|^(output|decoder)\.weight$"
)
_TIE_SETTING = "tie_word_embeddings"


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def is_embedding(name: str) -> bool:
    return _EMBEDDING.search(name) is not None


def embedding_name(catalog: Catalog) -> str | None:
    """The word embedding: of a speech or translation model's several, the one with most rows."""
    found = [
        (shape[0], name)
        for name, shape in zip(catalog.names, catalog.shapes)
        if len(shape) == 2 and ("emb" in name or "wte" in name or "shared" in name)
        if is_embedding(name)
    ]
    return max(found, key=lambda entry: entry[0])[1] if found else None


def says_tied(config: Mapping[str, Any]) -> bool:
    """transformers, whose configs have a model_type, leaves the setting out when it is true."""
    text, default = config.get("text_config"), "model_type" in config
    default = text.get(_TIE_SETTING, default) if isinstance(text, dict) else default
    return bool(config.get(_TIE_SETTING, default))


def check_untiable(checkpoint: Checkpoint) -> None:
    """In these models the one setting also ties other tensors, or scales the output."""
    config = checkpoint.config
    if config.get("is_encoder_decoder") or re.search(
        "MaskedLM|PreTraining", str(config.get("architectures"))
    ):
        raise MismatchError(
            f"the result would have a head that differs from its embedding, but {checkpoint.label} is "
            "an encoder-decoder or masked language model, which would not load correctly untied"
        )


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**config, _TIE_SETTING: False}
    if isinstance(config.get("text_config"), dict):
        changed["text_config"] = {**config["text_config"], _TIE_SETTING: False}
    return changed


def head_name(catalog: Catalog) -> str | None:
    heads = (
        name
        for name, shape in zip(catalog.names, catalog.shapes)
        if len(shape) == 2 and "layers." not in name and is_head(name)
    )
    embedding = embedding_name(catalog)
    return embedding and next(
        (h for h in heads if catalog.shape(h) == catalog.shape(embedding)), None
    )


def with_head(catalog: Catalog, name: str) -> Catalog:
    """With `name` as a second name for the embedding, if there is one."""
    embedding = embedding_name(catalog)
    if embedding is None or name in catalog.rows:
        return catalog
    extended = catalog.take([*range(len(catalog)), catalog.rows[embedding]], [*catalog.names, name])
    return replace(extended, ties={**catalog.ties, name: catalog.ties.get(embedding, embedding)})


def omitted_head(checkpoint: Checkpoint) -> str | None:
    """The name of a language model's tied head, if its file leaves that out."""
    config = checkpoint.config
    generates = re.search("ForCausalLM|GPT2LMHeadModel", str(config.get("architectures")))
    omitted = says_tied(config) and generates and head_name(checkpoint.catalog) is None
    return "lm_head.weight" if omitted else None


def has_own_head(catalog: Catalog) -> bool:
    """Whether there is a head that differs from the embedding."""
    head, embedding = head_name(catalog), embedding_name(catalog)
    if head is None or embedding is None:
        return False
    if catalog.ties.get(head, head) == catalog.ties.get(embedding, embedding):
        return False
    return first_difference(catalog.select([head]), catalog.select([embedding])) is not None


def vocabulary_size(catalog: Catalog) -> int | None:
    embedding = embedding_name(catalog)
    return catalog.shape(embedding)[0] if embedding else None


def vocabulary(checkpoint: Checkpoint) -> dict[int, str] | None:
    """The token of each id, if the checkpoint has a tokenizer in a text format."""
    directory = checkpoint.origin.directory
    if directory is None:
        return None
    try:
        return _read_vocabulary(directory)
    except (TypeError, KeyError, AttributeError, UnicodeDecodeError) as error:
        raise FormatError(f"the tokenizer in {directory} is malformed: {error!r}") from None


def _read_vocabulary(directory: Path) -> dict[int, str] | None:
    tokenizer = read_json_object(directory / "tokenizer.json")
    entries = tokenizer.get("model", {}).get("vocab") or read_json_object(directory / "vocab.json")
    if not entries and (directory / "vocab.txt").is_file():
        with file_errors(directory):
            text = (directory / "vocab.txt").read_text(encoding="utf-8-sig")
        entries = [(token,) for token in text.removesuffix("\n").split("\n")]
    if not entries:
        return None
    if isinstance(entries, list):
        tokens = {index: entry[0] for index, entry in enumerate(entries)}
    else:
        tokens = {index: token for token, index in entries.items()}
    added = read_json_object(directory / "added_tokens.json")
    tokens.update((index, token) for token, index in added.items())
    tokens.update((entry["id"], entry["content"]) for entry in tokenizer.get("added_tokens", []))
    return tokens


def _vocabulary_files(checkpoint: Checkpoint) -> list[bytes]:
    directory = checkpoint.origin.directory
    names = "tokenizer.json", "vocab.json", "vocab.txt", "added_tokens.json"
    with file_errors(directory):
        return [
            (directory / n).read_bytes() for n in names if directory and (directory / n).is_file()
        ]


def disagreement(a: Checkpoint, b: Checkpoint) -> str | None:
    """How two tokenizers differ on the ids that both use; None if they agree, or one is absent."""
    if _vocabulary_files(a) == _vocabulary_files(b):
        return None  # comparing bytes is much quicker than parsing them
    ours, theirs = vocabulary(a) or {}, vocabulary(b) or {}
    differing = [index for index, token in ours.items() if theirs.get(index, token) != token]
    if not differing:
        return None
    first = min(differing)
    return (
        f"the tokenizers of {a.label} and {b.label} disagree on {len(differing):,} of their shared "
        f"ids: id {first} is {ours[first]!r} in one and {theirs[first]!r} in the other"
    )


def check_tokenizers_agree(a: Checkpoint, b: Checkpoint) -> None:
    if problem := disagreement(a, b):
        raise MismatchError(f"{problem}. Their embedding rows cannot be blended.")
