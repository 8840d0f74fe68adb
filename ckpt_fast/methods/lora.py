"""Baking LoRA adapters into a model: base + the sum of strength * scale * B @ A."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list, numbers
from ckpt_fast.dtypes import Dtype
from ckpt_fast.engine.plan import Plan, line_up
from ckpt_fast.engine.reading import load_tensors, read_into
from ckpt_fast.errors import ArgumentError, FormatError, MismatchError, warn
from ckpt_fast.formats.adapters import Adapter, read_adapter
from ckpt_fast.methods.adapter_names import locate
from ckpt_fast.methods.inputs import announced
from ckpt_fast.models import opening, precision, roles, ties
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io
from ckpt_fast.tensors.catalog import Stored, catalog_of, find_ties
from ckpt_fast.tensors.expressions import LowRank

_CONV1D = re.compile(r"(c_attn|q_attn|c_proj|c_fc)$")
_RESIDUAL_STARTS = ("pissa", "olora", "corda", "loftq")
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 4096


class Change(NamedTuple):
    """What one adapter does to one tensor of the base."""

    row: int
    tensor: Stored
    weight: float
    replaces: bool  # the change is then `tensor` minus the base's own


def open_adapters(
    sources: Any, weights: Any, what: str, io: Io
) -> list[tuple[Adapter, Checkpoint, float]]:
    """Each adapter with its weight, by default 1. A lone adapter or number need not be in a list."""
    listed = sources if is_list(sources) and not hasattr(sources, "state_dict") else [sources]
    if any(hasattr(source, "peft_config") for source in listed):
        raise ArgumentError("give an adapter as the directory that its save_pretrained writes")
    opened = open_all(listed, io)
    values = (
        [1.0] * len(opened)
        if weights is None
        else numbers(weights if is_list(weights) else [weights], what)
    )
    if len(values) != len(opened):
        raise ArgumentError(f"there are {len(opened)} adapters but {len(values)} {what}")
    return [(read_adapter(c.catalog, c.origin), c, value) for c, value in zip(opened, values)]


def scale_of(adapter: Adapter, name: str) -> float:
    if not (alpha := adapter.modules[name].alpha):
        return adapter.configured_scale(name)
    value = load_tensors(adapter.catalog.select([alpha]))[alpha]
    if value.numel() != 1 or not math.isfinite(value.item()):
        raise FormatError(f"{adapter.label}: {alpha!r} is not one finite number")
    return float(value.item()) / adapter.rank(name)


def lora(
    base: Source,
    adapters: Sequence[Source] | Source,
    strengths: Sequence[float] | float | None = None,
    *,
    key: str | None = None,
    io: Io = "auto",
) -> Blend:
    """The base with some adapters baked in, summed in fp32 and rounded once. Strengths default to 1."""
    opened = open_adapters(adapters, strengths, "strengths", io)
    # An adapter names the modules of a live model, not the tensors that it would save.
    model = opening.opened(Checkpoint(base, key, io=io), as_saved=False)
    headed = ties.with_head(model)
    changes = [_changes(adapter, strength, headed) for adapter, _, strength in opened]

    untie, notes = _tying(headed, opened, changes)
    if not untie:
        changes = [[change for change in own if change.row < len(model.catalog)] for own in changes]
    notes += [
        f"{adapter.label} was initialised with {start}, so its base must be the residual model"
        for adapter, _, _ in opened
        if str(start := adapter.config.get("init_lora_weights")).startswith(_RESIDUAL_STARTS)
    ]
    model = headed if untie else model
    plan = _plan(model, changes, [adapter.label for adapter, _, _ in opened])
    recipe = {
        "method": "lora",
        "base": model.origin.name,
        "inputs": [source.origin.name for _, source, _ in opened],
        "strengths": [strength for _, _, strength in opened],
    }
    review = functools.partial(
        _warn_if_erased, model, [change for own in changes for change in own]
    )
    return Blend(plan.catalog(), model, recipe, announced(notes), review=review)


def _tying(
    model: Checkpoint,
    opened: Sequence[tuple[Adapter, Checkpoint, float]],
    changes: list[list[Change]],
) -> tuple[bool, list[str]]:
    """Whether to untie: unmerged, an adapter on one of two tied tensors leaves the other alone."""
    names = ties.head_name(model.catalog), ties.embedding_name(model.catalog)
    pair = {model.catalog.rows[name] for name in names if name}
    for (adapter, _, _), own in zip(opened, changes):
        touched = pair.intersection(change.row for change in own)
        alike = len(touched) == 2 and adapter.config.get("ensure_weight_tying")
        if not touched or alike or not ties.says_tied(model.config):
            continue
        if names[0] is None:
            return False, [f"{adapter.label} adapts the embedding, and so also any head tied to it"]
        return True, [
            f"the output's head is untied, because {adapter.label} adapts it or the embedding"
        ]
    return False, []


def _changes(adapter: Adapter, strength: float, model: Checkpoint) -> list[Change]:
    base, modules = model.catalog, adapter.modules
    wanted = [f"{name}.weight" for name in modules] + [
        f"{name}.bias" for name in modules if modules[name].bias
    ]
    rows = locate(
        list(dict.fromkeys([*wanted, *adapter.replacements])),
        base.names,
        (adapter.label, model.label),
    )
    # GPT-2's Conv1D layers hold their weights transposed, which shows where they are not square.
    conv1d = any(
        name.endswith("mlp.c_fc.weight") and shape[:1] < shape[1:]
        for name, shape in zip(base.names, base.shapes)
    )
    changes = []
    for name, module in modules.items():
        row, weight = rows[f"{name}.weight"], strength * scale_of(adapter, name)
        changes.append(
            Change(
                row,
                _product(adapter, name, base.tensor(base.names[row]), conv1d),
                weight,
                False,
            )
        )
        if module.bias:
            changes.append(
                Change(rows[f"{name}.bias"], adapter.catalog.tensor(module.bias), weight, False)
            )
    for name, own in adapter.replacements.items():
        changes.append(Change(rows[name], adapter.catalog.tensor(own), strength, True))
    for row, tensor, _, _ in changes:
        dtype, shape = base.dtype(row), base.shapes[row]
        if tensor.shape != shape or not (
            dtype is tensor.dtype or dtype.kind == tensor.dtype.kind == "float"
        ):
            raise MismatchError(
                f"{base.names[row]!r} is {dtype} {list(shape)} in {model.label}, but {adapter.label} "
                f"is for {tensor.dtype} {list(tensor.shape)}"
            )
    return changes


def _product(adapter: Adapter, name: str, target: Stored, conv1d: bool) -> Stored:
    module = adapter.modules[name]
    a, b = adapter.catalog.tensor(module.a), adapter.catalog.tensor(module.b)
    shape = (b.shape[0], math.prod(a.shape[1:]))
    # PEFT saves one fan_in_fan_out for all modules: that of the last one that it wrapped.
    flagged = adapter.config.get("fan_in_fan_out") or (conv1d and _CONV1D.search(name))
    transposed = module.embedding or (bool(flagged) and target.shape == shape[::-1])
    shape = shape[::-1] if transposed else shape
    fits = len(target.shape) >= 2 and (target.shape[0], math.prod(target.shape[1:])) == shape
    dtype = dtypes.F64 if dtypes.F64 in (a.dtype, b.dtype, target.dtype) else dtypes.F32
    return LowRank((b, a), target.shape if fits else shape, dtype, transposed).tensor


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
    # Two names stay one tensor only if no adapter changes either.
    changed = {change.row for own in changes for change in own}
    owners = (None if row in changed else base.owner(name) for row, name in enumerate(base.names))
    tensors = replace(base, dtypes=precision.natural(base), ties=find_ties(base.names, owners))
    plan = replace(line_up(tensors, catalogs, rows, names), roles=roles.roles_of(base.names))
    return plan.weighted(np.column_stack(weights))


def _warn_if_erased(model: Checkpoint, changes: list[Change], dtype: Dtype | None) -> None:
    """Judged on the first elements of a few of the tensors."""
    import torch

    def sample(tensor: Stored) -> torch.Tensor:
        values = np.empty(min(math.prod(tensor.shape), _SAMPLED_ELEMENTS))
        read_into(tensor, values, 0, dtypes.F64)
        return torch.from_numpy(values)

    additions = [change for change in changes if not change.replaces and change.weight]
    rows = sorted({change.row for change in additions})
    erased = meant = 0
    natural = precision.natural(model.catalog)
    for row in rows[:: len(rows) // _SAMPLED_TENSORS + 1]:
        kind = dtype or dtypes.ALL[natural[row]]
        before = sample(model.catalog.tensor(model.catalog.names[row]))
        after = before + sum(c.weight * sample(c.tensor) for c in additions if c.row == row)
        lost = after.to(kind.to_torch()).double() == before.to(kind.to_torch()).double()
        erased, meant = (
            erased + int((lost & (after != before)).sum()),
            meant + int((after != before).sum()),
        )
    if 2 * erased > meant:
        warn(
            f"rounding to {kind} erases the adapters' change to about {erased / meant:.0%} of the "
            "weights. Use a wider dtype, such as fp32, to keep it"
        )
