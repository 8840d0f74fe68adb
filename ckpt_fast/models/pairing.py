"""Pairs the tensors of each input with those of the output's model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.errors import counted, listing
from ckpt_fast.models import names, opening, quantized, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.layers import layer_of
from ckpt_fast.tensors.catalog import Catalog


@dataclass(eq=False)
class Pairing:
    """One input's tensors against the model's, which are the output's."""

    model: Checkpoint
    input: Checkpoint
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
        owners = [*map(catalog.owner, catalog.names)]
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
            f"in {own} but not in {other}": described(ours, self.missing().tolist()),
            f"in {other} but not in {own}": described(theirs, self.extra()),
            f"of one shape or kind in {own} and another in {other}": misfits,
        }
        return [
            f"{counted(len(items), 'tensor')} {'is' if len(items) == 1 else 'are'} {how}{listing(items)}"
            for how, items in lists.items()
            if items
        ]


def _form(catalog: Catalog, row: int) -> str:
    return f"{catalog.dtype(row)} {list(catalog.shapes[row])}"


def described(catalog: Catalog, rows: Sequence[int]) -> list[str]:
    width = max((len(catalog.names[row]) for row in rows), default=0)
    return [f"{catalog.names[row]:{min(width, 80)}} {list(catalog.shapes[row])}" for row in rows]


def pair_up(
    checkpoints: Sequence[Checkpoint], like: Checkpoint | None, may_untie: bool = False
) -> list[Pairing]:
    """Open each input, and pair it with `like` or else the first."""
    given = list(checkpoints) if like is None or like in checkpoints else [*checkpoints, like]
    models, place = opening.all_opened(given), 0 if like is None else given.index(like)

    def paired(own: Sequence[Checkpoint]) -> list[Pairing]:
        return _paired(own[place], own[: len(checkpoints)], like is None or may_untie)

    pairings = paired(models)
    if (odd := next((k for k, own in enumerate(pairings) if has_other_layers(own)), None)) is None:
        return pairings
    others = map(paired, opening.layouts(models, [models[place], models[odd]]))
    return next((own for own in others if not any(map(has_other_layers, own))), pairings)


def has_other_layers(pairing: Pairing) -> bool:
    """Whether the layers have other names on each side, or experts transposed, as if one were fused."""
    ours, theirs = pairing.model.catalog, pairing.input.catalog
    if any(layer_of(ours.names[row]) for row in pairing.missing().tolist()):
        return any(layer_of(theirs.names[row]) for row in pairing.extra())
    if ours.shapes == theirs.shapes:
        return False
    pairs = (
        (ours.shapes[row], theirs.shapes[pairing.rows[row]])
        for row in np.flatnonzero(pairing.misfits())
    )
    return any(len(a) == 3 and a == (b[0], *b[:0:-1]) for a, b in pairs if b)


def _paired(model: Checkpoint, inputs: Sequence[Checkpoint], may_untie: bool) -> list[Pairing]:
    if ties.says_tied(model.config):
        inputs = [own if ties.says_tied(own.config) else ties.settled(own) for own in inputs]
        model = ties.reconciled(model, inputs) if may_untie else model
    return [_pair(model, own) for own in inputs]


def _pair(model: Checkpoint, other: Checkpoint) -> Pairing:
    matching = names.match(model.catalog.names, other.catalog.names, (model.label, other.label))
    notes = [matching.note(other.label)] if matching.renamed else []
    if (matching.rows < 0).any():
        ties.fill_second_names(model.catalog, other, matching.rows)
    return Pairing(model, other, matching.rows, notes + quantized.notes(other))
