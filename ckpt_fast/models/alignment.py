"""Lines up the tensors of several checkpoints, and says what did not line up."""

from __future__ import annotations

import functools
import importlib.util
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.caches import Cache
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.engine.plan import Plan, copy_plan, line_up
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import MismatchError, counted, listing
from ckpt_fast.formats.adapters import has_factors
from ckpt_fast.formats.weight_files import known_files
from ckpt_fast.models import names, precision, quantized, roles, ties
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.models.overlaps import Overlap, overlaps, starts_of
from ckpt_fast.models.pairing import Pairing, described, has_other_layers, pair_up
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Store, Stored, find_ties, unite
from ckpt_fast.tensors.expressions import Gathered, Runs, gather

# Callers often pass the same paths for every point of a curve.
_plans: Cache[tuple[object, ...], Plan] = Cache(500_000, lambda plan: plan.inputs.size)


class Alignment(NamedTuple):
    # The mean of what the inputs share of each of the model's tensors, which may be nothing.
    plan: Plan
    model: Checkpoint
    notes: list[str]  # what was renamed, kept, left out or in conflict
    recipe: Mapping[str, Any]  # the inputs' part of the saved recipe
    whole: Catalog | None = None  # the output, where it is more than the plan's tensors

    def result(self, plan: Plan) -> Catalog:
        """The output, with a method's plan in place of the mean."""
        if self.whole is None:
            return plan.catalog()
        return replace(
            _swapped(self.whole, lambda own: plan if own is self.plan else own), ties=plan.ties()
        )

    def keeping_inputs(self) -> Alignment:
        """With plans that copy an input before it is overwritten."""
        keeping = functools.cache(lambda own: replace(own, stores=[*own.stores], keeps_inputs=True))
        return self._replace(
            plan=keeping(self.plan), whole=self.whole and _swapped(self.whole, keeping)
        )


def _swapped(result: Catalog, swap: Callable[[Any], Plan]) -> Catalog:
    stores: list[Store] = [
        replace(own, parts=_swapped(own.parts, swap)) if isinstance(own, Gathered) else swap(own)
        for own in result.stores
    ]
    return replace(result, stores=stores)


def align_exactly(sources: Sequence[Source]) -> Plan:
    """Every checkpoint must have the same names and shapes, and every float is a weight."""

    def make(checkpoints: Sequence[Checkpoint]) -> Plan:
        for own in checkpoints:
            if quantized.dequantized(own) is not own:
                raise MismatchError(
                    f"{own.label} holds fp8 weights with scales, which must not be blended "
                    "separately. ckpt_fast.Curve blends the scaled values."
                )
        model = checkpoints[0]
        pairings = [
            Pairing(model, own, names.match_exactly(model.catalog.names, own.catalog.names), [])
            for own in checkpoints
        ]
        if problems := [problem for pairing in pairings[1:] for problem in pairing.problems()]:
            raise MismatchError("\n".join(problems))
        return _mean(pairings)

    if isinstance(sources, list | tuple) and (files := known_files(sources)):
        return _plans.get((*sources, *files), lambda: make(open_all(sources)))
    checkpoints = open_all(sources)
    if not all(type(store) is SourceFile for own in checkpoints for store in own.catalog.stores):
        return make(checkpoints)  # the cache would keep tensors alive
    # While a safetensors file is unchanged, opening it gives the very same catalog.
    return _plans.get(
        tuple((own.label, own.catalog) for own in checkpoints), lambda: make(checkpoints)
    )


def align(
    checkpoints: Sequence[Checkpoint],
    like: Checkpoint | None = None,
    factors: bool = False,
    advice: str = "",
    may_untie: bool = False,
) -> Alignment:
    """The output takes its names from `like`, which also supplies what the inputs do not share.

    With `may_untie`, it too gets a head of its own if an input has one.
    """
    if not factors:
        refuse_adapters(checkpoints)
    pairings = pair_up(checkpoints, like, may_untie)
    model, notes = pairings[0].model, [note for pairing in pairings for note in pairing.notes]
    if like is None and (problems := [p for pairing in pairings[1:] for p in pairing.problems()]):
        raise MismatchError("\n".join([*problems, advice or _advice(pairings)]))
    misfits = [own.misfits() if like is not None else np.zeros(0, bool) for own in pairings]
    parts = overlaps(pairings, misfits)
    kept = (
        _kept(pairings, misfits, parts, notes) if like is not None else np.zeros(len(model), bool)
    )
    if kept.any() or any(parts):
        plan, whole = _in_parts(pairings, parts, kept, notes)
    else:
        plan, whole = replace(_mean(pairings), roles=roles.roles_of(model.catalog.names)), None
    if ties.says_tied(model.config) and ties.true_of(model, whole or plan.tensors) is not model:
        notes.append("the output's head is untied, because an input's is")
    recipe: dict[str, Any] = {"inputs": [checkpoint.origin.name for checkpoint in checkpoints]}
    recipe.update({} if like is None else {"like": like.origin.name})
    return Alignment(plan, model, notes, recipe, whole)


def refuse_adapters(checkpoints: Sequence[Checkpoint]) -> None:
    if len(checkpoints) > 1 and all(has_factors(entry.catalog) for entry in checkpoints[:2]):
        raise MismatchError(
            f"{checkpoints[0].label} and {checkpoints[1].label} hold LoRA factors, and blending A "
            "and B separately does not blend their product. Use combine_adapters (ckpt-fast "
            "combine-adapters) for an exact sum, or pass factors=True (--factors) for checkpoints "
            "of one training run."
        )


def _advice(pairings: Sequence[Pairing]) -> str:
    if any(map(has_other_layers, pairings)) and not importlib.util.find_spec("transformers"):
        return "If one has its experts fused or its tensors renamed, pip install transformers."
    richer = [pairing.input for pairing in pairings if pairing.extra()]
    chosen = richer[-1] if richer else pairings[0].model
    option = f"--like {shlex.quote(chosen.label)}" if chosen.origin.files else "--like"
    return f"Pass like= ({option}) to keep that model's own tensors and blend the shared ones."


def _mean(pairings: Sequence[Pairing]) -> Plan:
    model, inputs = pairings[0].model.catalog, [pairing.input.catalog for pairing in pairings]
    rows, labels = [p.rows for p in pairings], [p.input.label for p in pairings]
    tensors = replace(model, dtypes=_promoted(pairings), ties=_common_ties(model, inputs, rows))
    return line_up(tensors, inputs, rows, labels)


def _promoted(pairings: Sequence[Pairing]) -> Ints:
    seen = np.zeros(len(pairings[0].rows), np.int64)  # a bit for each float dtype of a tensor
    for pairing in pairings:
        codes = np.append(precision.natural(pairing.input.catalog), dtypes.U8.code)[pairing.rows]
        seen |= np.where(dtypes.IS_FLOAT[codes], 1 << codes, 0)
    return np.where(seen > 0, dtypes.PROMOTED[seen], precision.natural(pairings[0].model.catalog))


def _common_ties(model: Catalog, inputs: Sequence[Catalog], rows: Sequence[Ints]) -> dict[str, str]:
    if not model.ties and not any(catalog.ties for catalog in inputs):
        return {}
    owners = []
    for catalog, row in zip(inputs, rows):
        owner = np.append(np.arange(len(catalog)), -1)
        for alias, first in catalog.ties.items():
            owner[catalog.rows[alias]] = catalog.rows[first]
        owners.append(owner[row].tolist())
    return find_ties(model.names, zip(*owners))


def _kept(
    pairings: Sequence[Pairing],
    misfits: Sequence[Flags],
    parts: Sequence[Mapping[int, Overlap]],
    notes: list[str],
) -> Flags:
    """The tensors of `like` of which some input has nothing."""
    catalog = pairings[0].model.catalog
    kept = np.zeros(len(catalog), dtype=bool)
    positions = [row for row, name in enumerate(catalog.names) if name.endswith(roles.POSITIONS)]
    for pairing, wrong, overlapping in zip(pairings, misfits, parts):
        theirs = pairing.input.catalog
        wrong[list(overlapping)] = False
        kept |= wrong | (pairing.rows < 0)
        for row in (row for row in positions if not kept[row]):
            pair = catalog.take([row]), theirs.take([pairing.rows[row]])
            kept[row] = first_difference(*pair) is not None
        if extra := pairing.extra():
            left_out = listing(described(theirs, extra), 12)
            notes.append(
                f"left out {counted(len(extra), 'tensor')} of {pairing.input.label}:{left_out}"
            )
    return kept


def _in_parts(
    pairings: Sequence[Pairing],
    parts: Sequence[Mapping[int, Overlap]],
    kept: Flags,
    notes: list[str],
) -> tuple[Plan, Catalog]:
    """The mean of what is shared; and the output, which has the rest from the model."""
    label, model = pairings[0].model.label, pairings[0].model.catalog
    shared: dict[int, Overlap] = {}  # each with the model's entries that every input has
    for row in sorted({row for own in parts for row in own if not kept[row]}):
        found = [own[row] for own in parts if row in own]
        entries = np.flatnonzero(np.all([overlap.places >= 0 for overlap in found], axis=0))
        kept[row] = not len(entries)
        shared.update({row: found[0]._replace(places=entries)} if len(entries) else {})
    if model.counts.any() and not model.counts[~kept].any():
        raise MismatchError(f"{label} has no tensor that is also in every input with its shape")
    if whole := np.flatnonzero(kept & (model.counts > 0)).tolist():
        listed = listing(described(model, whole), 12)
        notes.append(f"kept {counted(len(whole), 'tensor')} from {label}, unblended:{listed}")

    pairings = [replace(p, rows=np.where(kept, -1, p.rows)) for p in pairings]
    inputs, rows = [p.input.catalog for p in pairings], [p.rows for p in pairings]
    uses_own = np.where(
        kept | np.isin(np.arange(len(model)), list(shared)), np.arange(len(model)), -1
    )
    ties_in_all = _common_ties(model, [*inputs, model], [*rows, uses_own])
    shapes = [(0,) if own else shape for shape, own in zip(model.shapes, kept.tolist())]
    for row, (axis, entries, _) in shared.items():
        shapes[row] = (*shapes[row][:axis], len(entries), *shapes[row][axis + 1 :])
    for column, own in enumerate(parts):
        views = {}
        for row, (axis, entries, _) in shared.items():
            tensor = inputs[column].tensor(inputs[column].names[rows[column][row]])
            starts = starts_of(
                tensor.shape, axis, own[row].places[entries] if row in own else entries
            )
            runs = Runs.of(0, starts, math.prod(tensor.shape[axis + 1 :]))
            views[f"\0{row}"] = gather([tensor], runs, shapes[row])
        rows[column] = rows[column].copy()
        rows[column][list(shared)] = len(inputs[column]) + np.arange(len(shared))
        inputs[column] = inputs[column].with_tensors(views)
    codes, counts = _promoted(pairings), np.array([*map(math.prod, shapes)], np.int64)
    tensors = replace(model, shapes=shapes, dtypes=codes, counts=counts, ties=ties_in_all)
    plan = line_up(tensors, inputs, rows, [pairing.input.label for pairing in pairings])
    plan = replace(plan, roles=roles.roles_of(model.names))

    rest = replace(copy_plan(model, label, codes), note=f"kept from {label}").catalog()
    blended, joined = plan.catalog(), {}
    for row, (axis, entries, what) in shared.items():
        name, shape = model.names[row], model.shapes[row]
        if len(entries) < shape[axis] or what == "input channels":
            how = f"{len(entries):,} of the {shape[axis]:,} {what} of {name!r}"
            notes.append(
                f"blended {how}" + f"; the rest are {label}'s" * (len(entries) < shape[axis])
            )
        joined[name] = _joined(blended.tensor(name), rest.tensor(name), axis, entries)
    whole_tensors = unite([blended, rest.take(np.flatnonzero(kept).tolist())]).with_tensors(joined)
    return plan, replace(whole_tensors, ties=ties_in_all)


def _joined(blended: Stored, own: Stored, axis: int, entries: Ints) -> Stored:
    """The model's own tensor, with some entries along an axis replaced by the blended ones."""
    size = math.prod(own.shape[axis + 1 :])
    starts = np.arange(0, math.prod(own.shape), size)
    replaced, from_own = starts_of(own.shape, axis, entries) // size, np.ones(len(starts), np.int64)
    starts[replaced], from_own[replaced] = size * np.arange(len(replaced)), 0
    return gather([blended, own], Runs.of(from_own, starts, size), own.shape)
