"""The tokenizer, vocabulary and chat template that a recipe asks for."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence

from ckpt_fast.dtypes import Ints
from ckpt_fast.errors import ArgumentError, MismatchError, MissingFileError, counted, listing
from ckpt_fast.models import tokenizers, vocabulary
from ckpt_fast.models.chat_formats import FORMATS
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import chat_template
from ckpt_fast.models.token_rows import Override, Vocabulary
from ckpt_fast.recipes.recipe_fields import UNION, Recipe, Token, Tokenizer

Opener = Callable[[str], Checkpoint]


def chosen(
    wanted: Tokenizer, template: Checkpoint, models: Sequence[Checkpoint], open_model: Opener
) -> tuple[Checkpoint, Vocabulary]:
    """A model that has the output's tokenizer, and the rows that this needs."""
    candidates = [template, *models] if wanted.source == UNION else [open_model(wanted.source)]
    lead = next((own for own in candidates if tokenizers.tokenizer_files(own)), None)
    if lead is None:
        whose = "any of the models" if wanted.source == UNION else candidates[0].label
        raise MissingFileError(f"the recipe takes its tokenizer from {whose}, but there is none")
    ours = vocabulary.tokens(lead)
    known, rows = set(ours.values()), vocabulary.size(lead.catalog) or 0
    new: dict[str, Checkpoint | None] = {}
    for other in candidates:
        theirs, size = vocabulary.tokens(other), vocabulary.size(other.catalog) or 0
        for index in sorted(theirs) if theirs is not ours else ():
            if index < size and theirs[index] not in known:
                new.setdefault(theirs[index], other)
    for token, how in wanted.tokens.items():
        if token not in known and token not in new:
            holders = [open_model(how.model)] if how and how.model else models
            new[token] = next((m for m in holders if token in vocabulary.tokens(m).values()), None)
    if not ours and (new or wanted.tokens):
        raise MismatchError(
            f"the tokens of {lead.label} cannot be read, and so not added to. Load its tokenizer and "
            "save it, which writes a tokenizer.json"
        )
    source = tokenizers.with_tokens(lead, new)
    tokens = vocabulary.tokens(source)
    # A padding id past the tokenizer's end must still have a row.
    used = [*tokens, *(index for index in tokenizers.stated_ids(lead).values() if index < rows)]
    count = max(used) + 1 if tokens else rows
    ids = {token: index for index, token in tokens.items() if token in wanted.tokens}
    overrides = {ids[t]: _override(how, open_model) for t, how in wanted.tokens.items() if how}
    return source, Vocabulary(
        tokens, count, -(-count // wanted.multiple) * wanted.multiple, overrides
    )


def _override(how: Token, open_model: Opener) -> Override:
    if how.model is None:
        return Override(None, 0, how.force)
    model = open_model(how.model)
    ids = (index for index, token in vocabulary.tokens(model).items() if token == how.token)
    row = how.token if isinstance(how.token, int) else next(ids, None)
    if row is None or row >= (vocabulary.size(model.catalog) or 0):
        raise MismatchError(f"{model.label} has no row for the token {how.token!r}")
    return Override(model, row, how.force)


def notes_on_zeros(wanted: Vocabulary, ids: Ints, source: Checkpoint) -> list[str]:
    """For the tokens that no model has."""
    if 2 * len(ids) > wanted.count:
        raise MismatchError(
            f"the tokenizer of {source.label} and the merged models disagree: they have rows for only "
            f"{wanted.count - len(ids):,} of its {wanted.count:,} tokens"
        )
    tokens = [repr(wanted.tokens[index]) for index in ids.tolist() if index in wanted.tokens]
    note = (
        f"the rows of {counted(len(tokens), 'token')} are zeros, since the models that they are merged "
        f"from lack them. Give each a source under the tokenizer's `tokens`:{listing(tokens, 5)}"
    )
    return [note] * bool(tokens)


def with_chat_template(
    model: Checkpoint, recipe: Recipe, models: Sequence[Checkpoint], open_model: Opener
) -> tuple[Checkpoint, list[str]]:
    """With notes on it."""
    if not (choice := recipe.chat_template):
        return model, []
    if "{" in choice:
        return tokenizers.with_chat_template(model, choice, ()), []
    if choice in FORMATS and choice not in recipe.models:
        template, stops, others = FORMATS[choice]
        known = set(vocabulary.tokens(model).values())
        lacking = ", ".join(token for token in (*others, *stops) if known and token not in known)
        notes = [f"the tokenizer lacks {lacking}, which the {choice} template uses"] * bool(lacking)
        return tokenizers.with_chat_template(model, template, stops), notes
    try:
        owners = models if choice == "auto" else [open_model(choice)]
    except MissingFileError as error:
        raise MissingFileError(
            f"chat_template is not auto or one of {', '.join(FORMATS)}; and {error}"
        ) from None
    texts = {own: json.dumps(text) for own in owners if (text := chat_template(own))}
    if not texts and choice != "auto":
        raise ArgumentError(f"chat_template is {choice!r}, but there is none in {choice}")
    if not texts:
        return model, []
    counts = Counter(texts.values())
    owner = max(texts, key=lambda own: counts[texts[own]])
    stops_of_owner = tokenizers.stop_tokens(owner)
    return tokenizers.with_chat_template(model, json.loads(texts[owner]), stops_of_owner), []
