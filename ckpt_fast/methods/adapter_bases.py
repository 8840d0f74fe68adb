"""Gives a base the rows and heads that an adapter's trainer added to it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckpt_fast.dtypes import Ints
from ckpt_fast.engine.plan import sum_of
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import ArgumentError, FormatError, MismatchError
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.methods.adapter_inputs import Applied
from ckpt_fast.methods.adapter_names import find
from ckpt_fast.models import configs, ties, tokenizers, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import Runs, gather

_CLASSIFIERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


def is_text(adapter: Adapter) -> bool:
    return adapter.config.get("task_type") == "CAUSAL_LM"


def prepared(model: Checkpoint, opened: Sequence[Applied]) -> Checkpoint:
    """What is added has the adapter's values, so any strength gives those."""
    adding = [own for own in opened if own.weight and _adds(model, own.adapter)]
    if len(adding) > 1 and abs(sum(own.weight for own in adding) - 1) > 1e-9:
        raise ArgumentError(
            f"{adding[0].adapter.label} and {adding[1].adapter.label} both add tokens or a head, for "
            f"which {model.label} has no values to start from, so their strengths must sum to 1"
        )
    for own in sorted(opened, key=lambda own: not own.weight):
        model = _resized(_with_classifier(model, own.adapter), own.adapter)
    return model


def _adds(model: Checkpoint, adapter: Adapter) -> bool:
    sizes = [vocabulary.size(own.catalog) or 0 for own in (_resized(model, adapter), model)]
    return sizes[0] > sizes[1] or _with_classifier(model, adapter) is not model


def with_head(model: Checkpoint) -> Checkpoint:
    """With the tied head that a language model leaves out, whether or not it is multimodal."""
    config = model.config
    generates = re.search("ForConditionalGeneration|LMHeadModel", str(config.get("architectures")))
    lacks = ties.says_tied(config) and not ties.head_name(model.catalog)
    named = generates and lacks and ties.can_untie(config)
    return ties.with_head(model, "lm_head.weight" if named else None)


def without_second_names(adapter: Adapter, model: Checkpoint) -> Adapter:
    """Less its copies of a tied tensor under names that the base's files leave out."""
    whole = {name: adapter.catalog.select([own]) for name, own in adapter.replacements.items()}
    wanted = [name for name in whole if vocabulary.has_token_name(name)]
    placed = _rows_of(wanted, model, adapter)
    shapes = {name: whole[name].shapes[0] for name in wanted}
    copies = {
        name
        for name, twin in ties.second_places(shapes, {name: name for name in placed}).items()
        if first_difference(whole[name], whole[twin]) is None
    }
    kept = {name: own for name, own in adapter.replacements.items() if name not in copies}
    return replace(adapter, replacements=kept)


def _rows_of(wanted: list[str], model: Checkpoint, adapter: Adapter) -> dict[str, int]:
    """All the adapter's names together show how its layout lies in the base's."""
    if not wanted:
        return {}
    every = dict.fromkeys([*wanted, *(f"{name}.weight" for name in adapter.modules)])
    found = find(list(every), model.catalog, (adapter.label, model.label), is_text(adapter))
    return {name: found[name] for name in wanted if name in found}


def _with_classifier(model: Checkpoint, adapter: Adapter) -> Checkpoint:
    """transformers loads a language model as a classifier by putting `score` in place of its head."""
    kind = _CLASSIFIERS.get(adapter.config.get("task_type", ""))
    [architecture, *_] = model.config.get("architectures") or [""]
    head = {
        name: adapter.catalog.tensor(own)
        for name, own in adapter.replacements.items()
        if name.startswith("score.")
    }
    if not kind or "score.weight" not in head or not architecture.endswith("ForCausalLM"):
        return model
    dtype = model.catalog.tensor(ties.embedding_name(model.catalog) or model.catalog.names[0]).dtype
    head = {name: sum_of([own], 1, dtype, name, [adapter.label]) for name, own in head.items()}
    body = model.catalog.select(
        name for name in model if not ties.is_head(name.removesuffix(".bias"))
    )
    labels = {str(index): f"LABEL_{index}" for index in range(head["score.weight"].shape[0])}
    settings = {
        "architectures": [re.sub("ForCausalLM$", kind, architecture)],
        "id2label": labels,
        "label2id": {label: int(index) for index, label in labels.items()},
    }
    model = model.altered(body.with_tensors(head)).with_files({tokenizers.GENERATION: None})
    return configs.edited(model, lambda config: {**config, **settings})


def _resized(model: Checkpoint, adapter: Adapter) -> Checkpoint:
    catalog, size = model.catalog, vocabulary.size(model.catalog)
    wanted = [name for name in adapter.replacements if vocabulary.has_token_name(name)]
    tensors = {}
    for name, row in _rows_of(wanted, model, adapter).items():
        own, theirs = (
            catalog.tensor(catalog.names[row]),
            adapter.catalog.tensor(adapter.replacements[name]),
        )
        if own.shape[:1] == (size,) != theirs.shape[:1] and own.shape[1:] == theirs.shape[1:]:
            rows = np.arange(own.shape[0], theirs.shape[0])
            tensors[catalog.names[row]] = with_rows(
                own, theirs, rows, rows, theirs.shape[0], adapter.label
            )
    if not tensors:
        return model
    # A head that is tied stays the embedding's second name.
    tensors = {
        name: tensors[own]
        for name in model
        for own in (catalog.owner(name), name)
        if own in tensors
    }
    count = len({tensor.shape[0] for tensor in tensors.values()})
    stale = [
        n
        for n in model
        if n not in tensors and vocabulary.has_token_name(n) and catalog.shape(n)[:1] == (size,)
    ]
    stale += [name for name in model if name.endswith("final_logits_bias")]
    if stale or count > 1:
        raise MismatchError(
            f"{adapter.label} was trained with another vocabulary size than the {size:,} of {model.label}, "
            f"but does not hold {(stale or list(tensors))[0]!r} at that size. "
            "Resize the base as its trainer did"
        )
    tied = {
        name: first
        for name, first in catalog.ties.items()
        if tensors.get(name) is tensors.get(first)
    }
    new_size = next(iter(tensors.values())).shape[0]
    model = model.altered(replace(catalog.with_tensors(tensors), ties=tied))
    return configs.edited(
        model, lambda config: configs.with_text_settings(config, {"vocab_size": new_size})
    )


def with_rows(
    table: Stored, donor: Stored, rows: Ints, places: Ints, count: int, label: str
) -> Stored:
    """`count` rows of a table, of which some are those at `places` in the donor."""
    width, parts, starts = math.prod(table.shape[1:]), np.zeros(count, np.int64), np.arange(count)
    parts[rows], starts[rows] = 1, places
    donor = sum_of([donor], 1, table.dtype, "rows", [label])
    return gather([table, donor], Runs.of(parts, starts * width, width), (count, *table.shape[1:]))


def with_trained_tokens(adapter: Adapter, module: str, table: Stored) -> Stored:
    """An embedding with the rows that PEFT's trainable tokens replace."""
    trained, listed = (
        adapter.tensor(module, "tokens"),
        adapter.config.get("trainable_token_indices"),
    )
    if isinstance(listed, dict):
        listed = next(
            (own for key, own in listed.items() if f".{module}".endswith(f".{key}")), None
        )
    fits = isinstance(listed, list) and trained.shape == (len(listed), *table.shape[1:])
    if not fits or not all(
        type(index) is int and 0 <= index < table.shape[0] for index in listed or ()
    ):
        raise FormatError(
            f"the trainable_token_indices of {adapter.label} do not fit its rows for {module!r}, or "
            f"the {table.shape[0]:,} of the base"
        )
    return with_rows(
        table, trained, np.array(listed), np.arange(trained.shape[0]), table.shape[0], adapter.label
    )
