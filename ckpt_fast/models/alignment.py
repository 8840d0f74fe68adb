"""Lines up the tensors of several checkpoints, and says what did not line up."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Layout, line_up
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import MismatchError, counted, listing
from ckpt_fast.formats.adapters import has_factors
from ckpt_fast.models import embeddings, names, roles
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import conflicts
from ckpt_fast.models.quantized import Input, dequantized
from ckpt_fast.models.template import Template
from ckpt_fast.tensors.catalog import Catalog


@dataclass(frozen=True)
class Alignment:
    layout: Layout
    template: Template
    notes: tuple[str, ...]  # what was renamed, kept, left out or in conflict
    recipe: Mapping[str, Any]  # the inputs' part of the saved recipe


@dataclass(eq=False)
class Pairing:
    """One input's tensors against the model's, which are the output's."""

    model: Input
    input: Input
    rows: Ints  # for each tensor of the model, the input's, or -1
    notes: list[str]

    def missing(self) -> Ints:
        return np.flatnonzero(self.rows < 0)

    def extra(self) -> list[int]:
        """The input's tensors that the output has no place for."""
        catalog = self.input.catalog
        unused = np.setdiff1d(np.arange(len(catalog)), self.rows)
        if not len(unused) or not catalog.ties:
            return [int(row) for row in unused]
        owners = [catalog.ties.get(name, name) for name in catalog.names]
        used = {owners[row] for row in self.rows.tolist() if row >= 0}
        return [int(row) for row in unused if owners[row] not in used]

    def misfits(self) -> Flags:
        """The model's tensors whose match has another shape, or a dtype that cannot be mixed."""
        ours, theirs = self.model.catalog, self.input.catalog
        if not len(theirs):
            return np.zeros(len(ours), dtype=bool)
        codes = theirs.dtypes[self.rows]
        wrong: Flags = (codes != ours.dtypes) & ~(
            dtypes.IS_FLOAT[codes] & dtypes.IS_FLOAT[ours.dtypes]
        )
        shapes = [theirs.shapes[row] for row in self.rows.tolist()]
        if shapes != ours.shapes:
            wrong |= np.array([a != b for a, b in zip(shapes, ours.shapes)])
        return wrong & (self.rows >= 0)

    def problems(self) -> list[str]:
        ours, theirs = self.model.catalog, self.input.catalog
        own, other = self.model.label, self.input.label
        misfits = [
            f"{ours.names[row]}  {_form(ours, row)} against {_form(theirs, self.rows[row])}"
            for row in np.flatnonzero(self.misfits()).tolist()
        ]
        lists = {
            f"in {own} but not in {other}": _described(ours, self.missing().tolist()),
            f"in {other} but not in {own}": _described(theirs, self.extra()),
            f"of one shape or kind in {own} and another in {other}": misfits,
        }
        return [
            f"{counted(len(items), 'tensor')} {'is' if len(items) == 1 else 'are'} {how}{listing(items)}"
            for how, items in lists.items()
            if items
        ]


def _form(catalog: Catalog, row: int) -> str:
    return f"{catalog.dtype(row)} {list(catalog.shapes[row])}"


def _described(catalog: Catalog, rows: Sequence[int]) -> list[str]:
    width = max((len(catalog.names[row]) for row in rows), default=0)
    return [f"{catalog.names[row]:{min(width, 80)}} {list(catalog.shapes[row])}" for row in rows]


def align_exactly(checkpoints: Sequence[Checkpoint]) -> Alignment:
    """Every checkpoint must have the same names and shapes, and every float is a weight."""
    inputs = [dequantized(checkpoint) for checkpoint in checkpoints]
    for scaled in (entry for entry in inputs if entry.scaled):
        raise MismatchError(
            f"{scaled.label} holds fp8 weights with scales, which must not be blended separately. "
            "ckpt_fast.Curve blends the scaled values."
        )
    model = inputs[0]
    pairings = [
        Pairing(model, entry, names.match_exactly(model.catalog.names, entry.catalog.names), [])
        for entry in inputs
    ]
    if problems := [problem for pairing in pairings[1:] for problem in pairing.problems()]:
        raise MismatchError("\n".join(problems))
    layout = replace(_layout(pairings, None), roles=np.full(len(model.catalog), _cpu.WEIGHT))
    return Alignment(layout, Template(model.checkpoint), (), _recipe(checkpoints, None))


def align(
    checkpoints: Sequence[Checkpoint],
    like: Checkpoint | None = None,
    factors: bool = False,
    advice: str = "",
) -> Alignment:
    """The output takes its names from `like`, which also supplies what the inputs do not share."""
    if not factors:
        refuse_adapters(checkpoints)
    pairings, untie = pair_up(checkpoints, like)
    model = pairings[0].model
    notes = [note for pairing in pairings for note in pairing.notes]
    blended = None
    if like is not None:
        blended = _shared_lengths(pairings, notes)
    elif problems := [problem for pairing in pairings[1:] for problem in pairing.problems()]:
        raise MismatchError("\n".join([*problems, advice or _advice(pairings)]))
    notes += _side_file_notes(model.checkpoint, checkpoints)
    if untie:
        notes.append("the output's head is untied, because an input's is")
    template = Template(model.checkpoint, untie=untie, dequantized=bool(model.scaled))
    distinct = tuple(dict.fromkeys(notes))
    return Alignment(_layout(pairings, blended), template, distinct, _recipe(checkpoints, like))


def _recipe(checkpoints: Sequence[Checkpoint], like: Checkpoint | None) -> dict[str, Any]:
    inputs = {"inputs": [checkpoint.origin.name for checkpoint in checkpoints]}
    return inputs if like is None else {**inputs, "like": like.origin.name}


def refuse_adapters(checkpoints: Sequence[Checkpoint]) -> None:
    if len(checkpoints) > 1 and all(has_factors(entry.catalog) for entry in checkpoints[:2]):
        raise MismatchError(
            f"{checkpoints[0].label} and {checkpoints[1].label} hold LoRA factors, and blending A "
            "and B separately does not blend their product. Use combine_adapters (ckpt-fast "
            "combine-adapters) for an exact sum, or pass factors=True (--factors) for checkpoints "
            "of one training run."
        )


def pair_up(
    checkpoints: Sequence[Checkpoint], like: Checkpoint | None
) -> tuple[list[Pairing], bool]:
    """Each input against the output's model, and whether the output's head must be untied."""
    inputs = [dequantized(checkpoint) for checkpoint in checkpoints]
    model = inputs[0] if like is None else dequantized(like)
    pairings = [_pair(model, entry) for entry in inputs]
    if not embeddings.says_tied(model.checkpoint.config):
        return pairings, False
    if embeddings.head_name(model.catalog) is None:
        # The model's file leaves its head out, and `like` keeps its own layout.
        heads = [pairing for pairing in pairings if _has_spare_head(pairing)]
        owner = next((p.input for p in heads if embeddings.has_own_head(p.input.catalog)), None)
        if owner is None or like is not None:
            return [_without_tied_head(p) if p in heads else p for p in pairings], False
        model = _with_head(model, embeddings.head_name(owner.catalog) or "")
        pairings = [_pair(model, entry) for entry in inputs]
    owners = (entry for entry in inputs if not embeddings.says_tied(entry.checkpoint.config))
    return pairings, any(embeddings.has_own_head(entry.catalog) for entry in owners)


def _pair(model: Input, entry: Input) -> Pairing:
    ours, theirs = model.catalog, entry.catalog
    matching = names.match(ours.names, theirs.names, (model.label, entry.label))
    rows, notes = matching.rows, [matching.note(entry.label)] if matching.renamed else []
    if entry.scaled:
        notes.append(
            f"read {counted(entry.scaled, 'fp8 tensor')} of {entry.label} through their scales"
        )
    if (rows >= 0).all():
        return Pairing(model, entry, rows, notes)
    # A file holds a tied tensor under one of its names only. The second pass carries a row from
    # one alias to another.
    for alias, first in [*ours.ties.items(), *ours.ties.items()]:
        pair = [ours.rows[alias], ours.rows[first]]
        rows[pair] = np.where(rows[pair] < 0, rows[pair].max(), rows[pair])
    head, embedding = embeddings.head_name(ours), embeddings.embedding_name(theirs)
    if (
        head
        and embedding
        and rows[ours.rows[head]] < 0
        and embeddings.says_tied(entry.checkpoint.config)
    ):
        rows[ours.rows[head]] = theirs.rows[embedding]
    return Pairing(model, entry, rows, notes)


def _has_spare_head(pairing: Pairing) -> bool:
    catalog = pairing.input.catalog
    extra = pairing.extra()
    return bool(extra) and embeddings.head_name(catalog) in [catalog.names[row] for row in extra]


def _without_tied_head(pairing: Pairing) -> Pairing:
    """Forget a head that is only a second copy of the embedding."""
    entry, catalog = pairing.input, pairing.input.catalog
    if embeddings.has_own_head(catalog):
        return pairing
    head = embeddings.head_name(catalog)
    rows = [row for row, name in enumerate(catalog.names) if name != head]
    trimmed = entry._replace(catalog=catalog.take(rows), default_dtypes=entry.default_dtypes[rows])
    return _pair(pairing.model, trimmed)


def _with_head(model: Input, head: str) -> Input:
    # Wrappers belong to the input that has the head; heads lie outside the base model.
    return model.with_head(re.sub(r"^((module|model|_orig_mod)\.)+", "", head))


def _advice(pairings: Sequence[Pairing]) -> str:
    richer = [pairing.input for pairing in pairings if pairing.extra()]
    chosen = (richer[-1] if richer else pairings[0].model).checkpoint
    option = f"--like {shlex.quote(chosen.label)}" if chosen.origin.files else "--like"
    return f"Pass like= ({option}) to keep that model's own tensors and blend the shared ones."


def _shared_lengths(pairings: Sequence[Pairing], notes: list[str]) -> Ints:
    """How much of each of `like`'s tensors all the inputs have."""
    model = pairings[0].model
    catalog, lengths = model.catalog, tables.lengths(model.catalog)
    blended = lengths.copy()
    positions = [row for row, name in enumerate(catalog.names) if name.endswith(roles.POSITIONS)]
    for pairing in pairings:
        theirs = pairing.input.catalog
        blended[pairing.missing()] = 0
        for row in (row for row in positions if blended[row]):
            if first_difference(catalog.take([row]), theirs.take([pairing.rows[row]])) is not None:
                blended[row] = 0
        misfits = np.flatnonzero(pairing.misfits())
        sizes = [embeddings.vocabulary_size(side) for side in (catalog, theirs) if len(misfits)]
        resized = False
        for row in misfits.tolist():
            ours, other = catalog.shapes[row], theirs.shapes[pairing.rows[row]]
            floats = catalog.dtype(row).kind == theirs.dtype(pairing.rows[row]).kind == "float"
            by_token = floats and [*ours[:1], *other[:1]] == sizes and ours[1:] == other[1:]
            blended[row] = min(blended[row], math.prod(other) if by_token else 0)
            resized |= by_token
        if resized:
            embeddings.check_tokenizers_agree(model.checkpoint, pairing.input.checkpoint)
        if extra := pairing.extra():
            left_out = listing(_described(theirs, extra), 12)
            notes.append(
                f"left out {counted(len(extra), 'tensor')} of {pairing.input.label}:{left_out}"
            )
    if lengths.any() and not blended.any():
        raise MismatchError(
            f"{model.label} has no tensor that is also in every input with its shape"
        )
    if whole := np.flatnonzero((blended == 0) & (lengths > 0)).tolist():
        kept = listing(_described(catalog, whole), 12)
        notes.append(f"kept {counted(len(whole), 'tensor')} from {model.label}, unblended:{kept}")
    for row in np.flatnonzero((blended > 0) & (blended < lengths)).tolist():
        shared = blended[row] * catalog.shapes[row][0] // lengths[row]
        notes.append(
            f"blended the first {shared:,} rows of {catalog.names[row]!r}; the rest are {model.label}'s"
        )
    return blended


def _side_file_notes(model: Checkpoint, checkpoints: Sequence[Checkpoint]) -> list[str]:
    notes: dict[str, str] = {}
    for other in checkpoints:
        if other.origin == model.origin:
            continue
        if found := conflicts(model, other):
            details = listing([str(conflict) for conflict in found], 12)
            notes.setdefault(
                details,
                f"the output takes the config and tokenizer of {model.label} (choose with like=, "
                f"--like, or a recipe's tokenizer_source). Those of {other.label} differ:{details}",
            )
        if problem := embeddings.disagreement(model, other):
            notes.setdefault(problem.partition("disagree")[2], problem)
    return list(notes.values())


def _layout(pairings: Sequence[Pairing], blended: Ints | None) -> Layout:
    model, inputs = pairings[0].model, [pairing.input for pairing in pairings]
    layout = line_up(
        model.catalog,
        [entry.catalog for entry in inputs],
        [pairing.rows for pairing in pairings],
        [entry.label for entry in [*inputs, model]],
        blended,
        [entry.default_dtypes for entry in inputs],
    )
    if blended is None:
        return layout
    return replace(layout, dtypes=np.where(blended > 0, layout.dtypes, model.default_dtypes))
