"""Baking adapters into a model: base + the sum of strength * delta, which for LoRA is scale * B @ A."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Floats
from ckpt_fast.engine.plan import Plan, line_up
from ckpt_fast.engine.reading import read_into, round_to
from ckpt_fast.errors import ArgumentError, warn
from ckpt_fast.formats.adapter_configs import changed_base
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.methods import adapter_bases
from ckpt_fast.methods.adapter_changes import Change, changes_of
from ckpt_fast.methods.adapter_inputs import (
    Applied,
    notes_on_scales,
    open_adapters,
    with_their_tokenizer,
)
from ckpt_fast.methods.inputs import announced
from ckpt_fast.models import opening, precision, roles, ties
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io
from ckpt_fast.tensors.catalog import Stored, catalog_of, find_ties
from ckpt_fast.tensors.expressions import Called

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 4096


def lora(
    base: Source,
    adapters: Sequence[Source] | Source,
    strengths: Sequence[float] | float | None = None,
    *,
    residual: bool = False,
    key: str | None = None,
    io: Io = "auto",
) -> Blend:
    """The base with some adapters baked in, summed in fp32 and rounded once. Strengths default to 1.

    `residual` says that the base is as an initialisation such as PiSSA left it.
    """
    opened = open_adapters(adapters, strengths, "strengths", io)
    # An adapter names the modules of a live model, not the tensors that it would save.
    model = opening.opened(Checkpoint(base, key, io=io), as_saved=False)
    model = adapter_bases.prepared(model, opened)
    headed = adapter_bases.with_head(model)
    changes = [
        _under_all_names(changes_of(adapter, strength, headed, residual), headed, adapter)
        for adapter, _, strength in opened
    ]

    untie, notes = _tying(headed, opened, changes)
    if not untie:
        changes = [[change for change in own if change.row < len(model)] for own in changes]
    model, more = with_their_tokenizer(headed if untie else model, opened)
    notes += more + [note for own in opened for note in notes_on_scales(own.adapter)]
    notes += [
        f"{adapter.label} was initialised with {start}, so that is taken out of the base, as PEFT does. If "
        "the base is already the residual one, pass residual=True (--residual)"
        for adapter, _, _ in opened
        for start in dict.fromkeys(map(changed_base, adapter.configs.values()))
        if start and not residual
    ]
    plan = _plan(model, changes, [adapter.label for adapter, _, _ in opened])
    recipe = {
        "method": "lora",
        "base": model.origin.name,
        "inputs": [source.origin.name for _, source, _ in opened],
        "strengths": [strength for _, _, strength in opened],
        **({"residual": True} if residual else {}),
    }
    review = functools.partial(
        _warn_if_erased, model, [change for own in changes for change in own]
    )
    return Blend(plan.catalog(), model, recipe, announced(notes), review=review)


def _tying(
    model: Checkpoint,
    opened: Sequence[Applied],
    changes: list[list[Change]],
) -> tuple[bool, list[str]]:
    """Whether to untie: unmerged, an adapter on one of two tied tensors leaves the other alone."""
    names = ties.head_name(model.catalog), ties.embedding_name(model.catalog)
    pair = {model.catalog.rows[name] for name in names if name}
    for (adapter, _, strength), own in zip(opened, changes):
        touched = pair.intersection(change.row for change in own if not change.keeps_tie)
        alike = len(touched) == 2 and adapter.config.get("ensure_weight_tying")
        # DoRA normalizes an embedding by column, and a head by row.
        alike = alike and not adapter.config.get("use_dora")
        if not touched or not strength or alike or not ties.says_tied(model.config):
            continue
        if names[0] is None:
            return False, [f"{adapter.label} adapts the embedding, and so also any head tied to it"]
        return True, [
            f"the output's head is untied, because {adapter.label} adapts it or the embedding"
        ]
    return False, []


def _under_all_names(changes: list[Change], model: Checkpoint, adapter: Adapter) -> list[Change]:
    """With the changes that a tied tensor's other names share."""
    catalog = model.catalog
    kept = {(own.row, own.replaces): own for own in changes}
    listed = adapter.config.get("trainable_token_indices")
    by_module = isinstance(listed, dict) and len(listed) > 1
    for own in (own for own in changes if own.keeps_tie):
        owner = catalog.owner(catalog.names[own.row])
        for row in (catalog.rows[name] for name in catalog.names if catalog.owner(name) == owner):
            other = kept.setdefault((row, True), own._replace(row=row))
            if by_module and other.keeps_tie and other.tensor is not own.tensor:
                raise ArgumentError(
                    f"{adapter.label} trains tokens of both {owner!r} and a tensor tied to it; "
                    "merge it with PEFT"
                )
            if not other.keeps_tie and not _is_saved_module(adapter, catalog.names[row]):
                kept[row, True] = own._replace(row=row)
    return list(kept.values())


def _is_saved_module(adapter: Adapter, name: str) -> bool:
    """Whether PEFT trained a copy of it, as against saving the tensor as it was."""
    return name.removesuffix(".weight").endswith(tuple(adapter.config.get("modules_to_save") or ()))


def _plan(model: Checkpoint, changes: list[list[Change]], labels: list[str]) -> Plan:
    """Input 0 is the base. Each adapter has an input for its additions, and one for replacements."""
    base = model.catalog
    catalogs, rows, weights, names = (
        [base],
        [np.arange(len(base))],
        [np.ones(len(base))],
        [model.label],
    )
    for own, label in zip(changes, labels):
        for replaces in (False, True):
            if not (chosen := [change for change in own if change.replaces == replaces]):
                continue
            catalogs.append(catalog_of([(base.names[c.row], *c.tensor) for c in chosen]))
            rows.append(np.full(len(base), -1))
            weights.append(np.zeros(len(base)))
            names.append(label)
            for index, change in enumerate(chosen):
                rows[-1][change.row], weights[-1][change.row] = index, change.weight
            weights[0] -= weights[-1] * replaces
    # Two names stay one tensor only if no adapter changes either alone.
    changed = {change.row for own in changes for change in own if not change.keeps_tie}
    owners = (None if row in changed else base.owner(name) for row, name in enumerate(base.names))
    tensors = replace(base, dtypes=precision.natural(base), ties=find_ties(base.names, owners))
    plan = replace(line_up(tensors, catalogs, rows, names), roles=roles.roles_of(base.names))
    return plan.weighted(np.column_stack(weights))


def _warn_if_erased(model: Checkpoint, changes: list[Change], dtype: Dtype | None) -> None:
    """Judged on the first elements of a few of the tensors."""

    def sample(tensor: Stored) -> Floats:
        values = np.empty(min(math.prod(tensor.shape), _SAMPLED_ELEMENTS))
        read_into(tensor, values, 0, dtypes.F64)
        return values

    additions = [change for change in changes if not change.replaces and change.weight]
    # Each of these would have to be worked out whole.
    additions = [change for change in additions if not isinstance(change.tensor.store, Called)]
    rows = sorted({change.row for change in additions})
    erased = meant = 0
    natural = precision.natural(model.catalog)
    for row in rows[:: len(rows) // _SAMPLED_TENSORS + 1]:
        kind = dtype or dtypes.ALL[natural[row]]
        before = sample(model.catalog.tensor(model.catalog.names[row]))
        after = before + sum(c.weight * sample(c.tensor) for c in additions if c.row == row)
        lost = np.equal(*round_to(np.stack([after, before]), kind))
        erased, meant = (
            erased + int((lost & (after != before)).sum()),
            meant + int((after != before).sum()),
        )
    if 2 * erased > meant:
        warn(
            f"rounding to {kind} erases the adapters' change to about {erased / meant:.0%} of the "
            "weights. Use a wider dtype, such as fp32, to keep it"
        )
