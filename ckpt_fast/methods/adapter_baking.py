"""The plan that adds some adapters to a base, and its weights for any strengths."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.plan import Plan, line_up
from ckpt_fast.errors import ArgumentError
from ckpt_fast.formats.adapter_configs import changed_base
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.methods import adapter_bases
from ckpt_fast.methods.adapter_changes import changes_of
from ckpt_fast.methods.adapter_inputs import Applied, notes_on_scales, with_their_tokenizer
from ckpt_fast.methods.adapter_places import Change
from ckpt_fast.methods.schedules import Schedule, Tensors
from ckpt_fast.models import precision, roles, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import catalog_of, find_ties


class Baking:
    """An adapter of weight zero leaves the model's ties and tokenizer alone."""

    def __init__(self, base: Checkpoint, opened: Sequence[Applied], residual: bool) -> None:
        model = adapter_bases.prepared(base, opened)
        headed = adapter_bases.with_head(model)
        changes = [
            _under_all_names(changes_of(adapter, headed, residual), headed, adapter)
            for adapter, _, _ in opened
        ]
        untie, notes = _tying(headed, opened, changes)
        if not untie:
            changes = [[change for change in own if change.row < len(model)] for own in changes]
        self.model, more = with_their_tokenizer(headed if untie else model, opened)
        self.notes = (
            notes + more + [note for own in opened for note in _notes_on(own.adapter, residual)]
        )
        inputs = [(number, chosen) for number, own in enumerate(changes) for chosen in _inputs(own)]
        self._adapters = [number for number, _ in inputs]
        self.replaces = np.array([chosen[0].replaces for _, chosen in inputs], dtype=bool)
        labels = [opened[number].adapter.label for number in self._adapters]
        self.plan = _plan(self.model, [chosen for _, chosen in inputs], labels)
        self.changed = np.unique([change.row for own in changes for change in own]).astype(np.int64)
        self._all = Tensors(self.model.catalog.names)
        self._changed = self._all.some(self.changed)

    def weights(self, strengths: Sequence[Schedule]) -> Floats:
        self._all.check_patterns(strengths)
        weights = self.plan.weights.copy()
        weights[self.changed, 1:] *= self._changed.columns(strengths, "a strength")[
            :, self._adapters
        ]
        weights[:, 0] -= weights[:, 1:] @ self.replaces
        return weights


def _notes_on(adapter: Adapter, residual: bool) -> list[str]:
    return notes_on_scales(adapter) + [
        f"{adapter.label} was initialised with {start}, so that is taken out of the base, as PEFT does. If "
        "the base is already the residual one, pass residual=True (--residual)"
        for start in dict.fromkeys(map(changed_base, adapter.configs.values()))
        if start and not residual
    ]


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
        # DoRA normalizes an embedding by column, and a head by row.
        tying = adapter.config.get("ensure_weight_tying") and not adapter.config.get("use_dora")
        alike = tying and (len(touched) == 2 or names[0] is None)
        if not touched or not strength or alike or not ties.says_tied(model.config):
            continue
        # PEFT loads any other whole tensor into the base, where the head shares it. A head that the
        # adapter holds, and that changes nothing, is a copy of its embedding.
        headless = not any(map(ties.is_head, adapter.replacements))
        alone = any(
            not change.replaces
            or (headless and _is_saved_module(adapter, model.catalog.names[change.row]))
            for change in own
            if change.row in touched
        )
        if alone and ties.keeps_a_tied_head(model.config):
            raise ArgumentError(
                f"{adapter.label} adapts the embedding or the head alone, but {model.label} is an "
                "encoder-decoder or masked language model, which cannot be saved with the two untied. "
                "PEFT's merge_and_unload changes both, and so gives other logits than the adapter does"
            )
        if names[0] is None:
            return False, [f"{adapter.label} adapts the embedding, and so also any head tied to it"]
        return True, [
            f"the output's head is untied, because {adapter.label} adapts it or the embedding"
        ]
    return False, []


def _under_all_names(changes: list[Change], model: Checkpoint, adapter: Adapter) -> list[Change]:
    """With the changes that a tied tensor's other names share."""
    catalog = model.catalog
    kept = {own.row: own for own in changes if own.replaces}
    listed = adapter.config.get("trainable_token_indices")
    by_module = isinstance(listed, dict) and len(listed) > 1
    for own in (own for own in changes if own.keeps_tie):
        owner = catalog.owner(catalog.names[own.row])
        for row in (catalog.rows[name] for name in catalog.names if catalog.owner(name) == owner):
            other = kept.setdefault(row, own._replace(row=row))
            if by_module and other.keeps_tie and other.tensor is not own.tensor:
                raise ArgumentError(
                    f"{adapter.label} trains tokens of both {owner!r} and a tensor tied to it; "
                    "merge it with PEFT"
                )
            if not other.keeps_tie and not _is_saved_module(adapter, catalog.names[row]):
                kept[row] = own._replace(row=row)
    return [*(own for own in changes if not own.replaces), *kept.values()]


def _is_saved_module(adapter: Adapter, name: str) -> bool:
    """Whether PEFT trained a copy of it, as against saving the tensor as it was."""
    return name.removesuffix(".weight").endswith(tuple(adapter.config.get("modules_to_save") or ()))


def _inputs(changes: list[Change]) -> list[list[Change]]:
    """Each has one change at most for a tensor. Additions come first, and replacements last."""
    groups: dict[tuple[bool, int], list[Change]] = {}
    seen: Counter[tuple[bool, int]] = Counter()
    for change in changes:
        seen[key := (change.replaces, change.row)] += 1
        groups.setdefault((change.replaces, seen[key]), []).append(change)
    return [groups[key] for key in sorted(groups)]


def _plan(model: Checkpoint, inputs: list[list[Change]], labels: list[str]) -> Plan:
    """Its weights are one for the base, and for the rest those of a strength of one."""
    base = model.catalog
    rows, weights = (
        np.full((1 + len(inputs), len(base)), -1),
        np.zeros((len(base), 1 + len(inputs))),
    )
    rows[0], weights[:, 0] = np.arange(len(base)), 1
    for column, changes in enumerate(inputs, 1):
        own = [change.row for change in changes]
        rows[column, own], weights[own, column] = range(len(own)), [c.weight for c in changes]
    catalogs = [catalog_of([(base.names[c.row], *c.tensor) for c in own]) for own in inputs]
    # Two names stay one tensor only if no adapter changes either alone.
    changed = {change.row for own in inputs for change in own if not change.keeps_tie}
    owners = (None if row in changed else base.owner(name) for row, name in enumerate(base.names))
    tensors = replace(base, dtypes=precision.natural(base), ties=find_ties(base.names, owners))
    plan = line_up(tensors, [base, *catalogs], list(rows), [model.label, *labels])
    return replace(plan, roles=roles.roles_of(base.names), weights=weights)
