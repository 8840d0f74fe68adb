"""Heads that are tied to a word embedding. Nothing else decides whether a model's is."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import MismatchError
from ckpt_fast.models import configs
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.configs import Config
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


def head_name(catalog: Catalog) -> str | None:
    heads = [
        (name, shape)
        for name, shape in zip(catalog.names, catalog.shapes)
        if len(shape) == 2 and "layers." not in name and is_head(name)
    ]
    embedding = embedding_name(catalog) if heads else None
    return embedding and next((h for h, shape in heads if shape == catalog.shape(embedding)), None)


def has_own_head(catalog: Catalog) -> bool:
    """Whether there is a head that is not known to be the embedding."""
    head = head_name(catalog)
    return head is not None and catalog.owner(head) != catalog.owner(embedding_name(catalog) or "")


def says_tied(config: Config) -> bool:
    """transformers, whose configs have a model_type, leaves the setting out when it is true."""
    default = configs.text_part(config).get(_TIE_SETTING, "model_type" in config)
    return bool(config.get(_TIE_SETTING, default))


def is_causal(config: Config) -> bool:
    return re.search("ForCausalLM|GPT2LMHeadModel", str(config.get("architectures"))) is not None


def can_untie(config: Config) -> bool:
    """In these models the one setting also ties other tensors, or scales the output."""
    masked = re.search("MaskedLM|PreTraining", str(config.get("architectures")))
    return not masked and not config.get("is_encoder_decoder")


def keeps_a_tied_head(config: Config) -> bool:
    generates = re.search(
        "ForConditionalGeneration|MaskedLM|PreTraining|MTModel", str(config.get("architectures"))
    )
    return generates is not None and says_tied(config) and not can_untie(config)


def _stating(model: Checkpoint, tied: bool) -> Checkpoint:
    def edit(config: Config) -> Config:
        sections = configs.text_sections(config)
        return {**config, **{name: edit(config[name]) for name in sections}, _TIE_SETTING: tied}

    return configs.edited(model, edit)


def opened(model: Checkpoint) -> Checkpoint:
    if says_tied(model.config):
        # Two tensors in memory that are equal now may not be when they are read.
        return settled(model) if model.origin.files else model
    # Some loaders go by the language model's own setting.
    return _stating(model, False) if configs.text_part(model.config).get(_TIE_SETTING) else model


def settled(model: Checkpoint) -> Checkpoint:
    """With a stored head known as the embedding's second name if it is a copy, or else as untied."""
    catalog, config = model.catalog, model.config
    if not has_own_head(catalog):
        return model
    head, embedding = head_name(catalog) or "", embedding_name(catalog) or ""
    if first_difference(catalog.select([head]), catalog.select([embedding])) is not None:
        return _stating(model, False) if says_tied(config) and can_untie(config) else model
    model = with_head(model.altered(catalog.select(n for n in catalog.names if n != head)), head)
    # A save leaves this head out, so a loader must not be left to its default.
    return _stating(model, True) if says_tied(config) else model


def with_head(model: Checkpoint, name: str | None = None) -> Checkpoint:
    """With a second name for the embedding: by default, the head that a language model leaves out."""
    catalog, config = model.catalog, model.config
    if name is None:
        if not is_causal(config) or not says_tied(config) or head_name(catalog):
            return model
        name = "lm_head.weight"
    if (embedding := embedding_name(catalog)) is None or name in catalog.rows:
        return model
    extended = catalog.take([*range(len(catalog)), catalog.rows[embedding]], [*catalog.names, name])
    return model.altered(replace(extended, ties={**catalog.ties, name: catalog.owner(embedding)}))


def reconciled(model: Checkpoint, inputs: Sequence[Checkpoint]) -> Checkpoint:
    """The model, with the head that it leaves out if an input has one of its own."""
    heads = (head_name(own.catalog) for own in inputs if has_own_head(own.catalog))
    if head_name(model.catalog) or (head := next(heads, None)) is None:
        return model
    # Wrappers belong to the input that has the head; heads lie outside the base model.
    return with_head(model, re.sub(r"^((module|model|_orig_mod)\.)+", "", head))


def fill_second_names(ours: Catalog, theirs: Checkpoint, rows: Ints) -> None:
    """A file holds a tied tensor under one name only, which serves for the others in `rows`."""
    # The second pass carries a row from one alias to another.
    for alias, first in [*ours.ties.items(), *ours.ties.items()]:
        pair = [ours.rows[alias], ours.rows[first]]
        rows[pair] = np.where(rows[pair] < 0, rows[pair].max(), rows[pair])
    head, embedding = head_name(ours), embedding_name(theirs.catalog)
    if head and embedding and rows[ours.rows[head]] < 0 and says_tied(theirs.config):
        rows[ours.rows[head]] = theirs.catalog.rows[embedding]


def true_of(model: Checkpoint, output: Catalog) -> Checkpoint:
    """The model, with a config that ties the head if and only if the output does."""
    if not model.config:
        return model
    if not says_tied(model.config):
        lost = head_name(output) is None and embedding_name(output) and head_name(model.catalog)
        return _stating(model, True) if lost else model
    if not has_own_head(output) or has_own_head(model.catalog):
        return model
    if not can_untie(model.config):
        raise MismatchError(
            f"the result would have a head that differs from its embedding, but {model.label} is "
            "an encoder-decoder or masked language model, which would not load correctly untied"
        )
    return _stating(model, False)


def made_on_loading(model: Checkpoint, output: Catalog) -> frozenset[str]:
    """The heads that a directory leaves out, as transformers does, since it ties them again."""
    pairs = output.ties.items() if says_tied(model.config) else ()
    return frozenset(name for name, first in pairs if is_head(name) and is_embedding(first))


def second_places(shapes: Mapping[str, Shape], filled: Mapping[str, str]) -> dict[str, str]:
    """A file holds a tied tensor once, but a target may have a tensor for each of its names."""

    def twins(name: str) -> list[str]:
        if name.endswith(".decoder.bias"):
            return [twin for twin in [name.replace(".decoder.", ".")] if twin in filled]
        if not (is_head(name) or name.endswith("embed_tokens.weight")):
            return []
        alike = [own for own in filled if is_embedding(own) and shapes[own] == shapes[name]]
        return sorted(alike, key=lambda own: "decoder" not in own)

    found = {name: twins(name) for name in shapes if name not in filled}
    return {name: filled[candidates[0]] for name, candidates in found.items() if candidates}
