"""The exact weighted sum of LoRA adapters, as one adapter with their naming."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list, numbers, whole_number
from ckpt_fast.dtypes import Dtype
from ckpt_fast.engine.plan import Plan, line_up
from ckpt_fast.engine.reading import first_difference, statistics_of
from ckpt_fast.errors import ArgumentError, MismatchError, NonFiniteError
from ckpt_fast.formats.adapter_configs import CONFIG, PEFT_PREFIX, changed_base
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.formats.sources import Origin
from ckpt_fast.methods.adapter_inputs import (
    notes_on_scales,
    open_adapters,
    scale_of,
    with_their_tokenizer,
)
from ckpt_fast.methods.adapter_outputs import MadeAdapter, unscaled_config
from ckpt_fast.methods.adapter_spellings import Spelling
from ckpt_fast.methods.factor_sums import FactorSum, Term, summed
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.linear import blend
from ckpt_fast.models import vocabulary
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.storage.files import Io, encode_json
from ckpt_fast.tensors.catalog import Stored, catalog_of
from ckpt_fast.tensors.expressions import constant

Weighted = Sequence[tuple[Adapter, float]]
Holders = Sequence[
    tuple[Adapter, str, float]
]  # of one module: each one's name for it, and its weight

_ONE = constant(np.ones(()))
_INHERITED = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "bias")


class _Sum(NamedTuple):
    dtype: Dtype
    terms: list[tuple[Adapter, Stored, float]]


def combine_adapters(
    adapters: Sequence[Source],
    weights: Sequence[float] | None = None,
    *,
    rank: int | None = None,
    io: Io = "auto",
) -> MadeAdapter:
    """An adapter whose delta is the weighted sum of the adapters' deltas. Weights default to 1.

    Factors are concatenated, so ranks add up, unless `rank` truncates the result by SVD.
    """
    limit = None if rank is None else whole_number(rank, "rank", 1)
    opened = open_adapters(adapters, io)
    if weights is not None:
        values = numbers(weights if is_list(weights) else [weights], "weights")
        if len(values) != len(opened):
            raise ArgumentError(f"there are {len(opened)} adapters but {len(values)} weights")
        opened = [own._replace(weight=value) for own, value in zip(opened, values)]
    weighted = [(adapter, weight) for adapter, _, weight in opened if weight] or [
        (opened[0][0], 0.0)
    ]
    _check_kinds(weighted)
    spelling = Spelling([adapter for adapter, _ in weighted])
    holders: dict[str, list[tuple[Adapter, str, float]]] = {}
    for adapter, weight in weighted:
        for name in adapter.modules:
            holders.setdefault(spelling.module(adapter, name), []).append((adapter, name, weight))
    _check_overlaps([adapter for adapter, _ in weighted], holders)
    for adapter, _ in weighted:
        _check_finite(adapter)
    sums, ranks, energies = _replacements(weighted, holders), {}, {}
    for name, own_holders in holders.items():
        factors = summed(terms := _terms(own_holders), limit)
        ranks[name], energies[name] = factors.rights[0].shape[0], factors.energies
        sums.update(_named(spelling, name, own_holders, terms, factors))

    catalog = _plan(sums, [adapter for adapter, _ in weighted]).catalog()
    files = tuple(file for _, source, _ in opened for file in source.origin.files)
    origin = Origin("the adapter", "", files, stems={"": "pytorch_lora_weights"})
    if spelling.is_pefts:
        config = encode_json(_config([adapter for adapter, _ in weighted], ranks))
        origin = replace(origin, stems={"": "adapter_model"}, edits={CONFIG: config})
    model, notes = with_their_tokenizer(Checkpoint.from_catalog(catalog, origin), opened)
    notes += [note for adapter, _ in weighted for note in notes_on_scales(adapter)]
    names, given = (
        [source.origin.name for _, source, _ in opened],
        [weight for _, _, weight in opened],
    )
    recipe = {"method": "combine_adapters", "inputs": names, "weights": given, "rank": limit}
    result = MadeAdapter(catalog, model, recipe, announced(notes))
    result._record(energies, limit)
    return result


def _check_kinds(weighted: Weighted) -> None:
    for adapter, _ in weighted:
        if start := next(filter(None, map(changed_base, adapter.configs.values())), None):
            raise ArgumentError(
                f"{adapter.label} was initialised with {start}, so its factors alone are not its change to "
                "the base. Bake it with lora instead"
            )
        if adapter.config.get("target_parameters"):
            raise ArgumentError(
                f"{adapter.label} uses target_parameters. Bake it with lora instead"
            )
        for module in adapter.modules.values():
            if ".base_layer." in module.parts.get("a", ""):
                raise ArgumentError(
                    f"{adapter.label} adapts torch's MultiheadAttention. Bake it with lora instead"
                )
            if odd := sorted(module.parts.keys() - {"a", "b", "alpha"}):
                raise ArgumentError(
                    f"{adapter.label} holds {module.parts[odd[0]]!r}, but only plain LoRA factors can be "
                    "combined. Bake it into its base with lora instead"
                )


def _check_overlaps(adapters: Sequence[Adapter], modules: Collection[str]) -> None:
    """What one PEFT adapter cannot express."""
    saved = tuple(name for own in adapters for name in own.config.get("modules_to_save") or ())
    for name in modules:
        if any(name[: end.start()].endswith(saved) for end in re.finditer(r"\.|$", name)):
            raise ArgumentError(
                f"{name!r} has factors in one adapter, and is trained whole in another. "
                "Bake them into their base with lora instead"
            )
    if len(_tyings(adapters)) > 1:
        raise ArgumentError(
            "the adapters change an embedding or head, and differ in ensure_weight_tying. "
            "Bake them into their base with lora instead"
        )


def _tyings(adapters: Sequence[Adapter]) -> set[bool]:
    return {
        bool(own.config.get("ensure_weight_tying"))
        for own in adapters
        if any(map(vocabulary.has_token_name, [*own.modules, *own.replacements]))
    }


def _check_finite(adapter: Adapter) -> None:
    factors = adapter.catalog.select(
        own.parts[side] for own in adapter.modules.values() for side in "ab"
    )
    if (bad := statistics_of([factors]).summary()["finite"] < factors.counts).any():
        name = factors.names[bad.argmax()]
        raise NonFiniteError(f"{adapter.label} holds NaN or infinity in {name!r}", name)


def _terms(holders: Holders) -> list[Term]:
    terms = [
        Term(adapter.tensor(name, "b"), adapter.tensor(name, "a"), weight * scale_of(adapter, name))
        for adapter, name, weight in holders
    ]
    forms = {
        (b.shape[0], a.shape[1:], adapter.modules[name].is_embedding)
        for (b, a, _), (adapter, name, _) in zip(terms, holders)
    }
    if len(forms) > 1:
        raise MismatchError(f"the adapters are for different shapes of {holders[0][1]!r}")
    return terms


def _named(
    spelling: Spelling, name: str, holders: Holders, terms: list[Term], factors: FactorSum
) -> dict[str, _Sum]:
    adapters = [adapter for adapter, _, _ in holders]
    names = spelling.tensors(name, adapters[0].modules[holders[0][1]])
    # diffusers gives all of a kohya file's modules one alpha, whatever their ranks.
    undo = factors.rights[0].shape[0] if "alpha" in names else 1
    parts = {
        "a": [(adapter, own, 1.0) for adapter, own in zip(adapters, factors.rights)],
        "b": [
            (adapter, own, undo * term.weight)
            for adapter, own, term in zip(adapters, factors.lefts, terms)
        ],
        "alpha": [(adapters[0], _ONE, 1.0)],
    }
    dtype = dtypes.F64 if terms[0].a.dtype is dtypes.F64 else dtypes.F32
    return {own: _Sum(dtype, parts[part]) for part, own in names.items()}


def _plan(sums: dict[str, _Sum], adapters: list[Adapter]) -> Plan:
    columns = {id(adapter): column for column, adapter in enumerate(adapters)}
    inputs: list[list[Any]] = [[] for _ in adapters]
    rows, weights = np.full((len(adapters), len(sums)), -1), np.zeros((len(sums), len(adapters)))
    for row, (name, own) in enumerate(sums.items()):
        for adapter, tensor, weight in own.terms:
            column = columns[id(adapter)]
            rows[column, row], weights[row, column] = len(inputs[column]), weight
            inputs[column].append((name, *tensor))
    tensors = catalog_of(
        [(name, *own.terms[0][1]._replace(dtype=own.dtype)) for name, own in sums.items()]
    )
    labels = [adapter.label for adapter in adapters]
    return line_up(tensors, [*map(catalog_of, inputs)], list(rows), labels).weighted(weights)


def _replacements(weighted: Weighted, adapted: Collection[str]) -> dict[str, _Sum]:
    """Whole tensors are deltas from a base that is not here; it cancels if their weights sum to one."""
    tensors = {}
    for name in dict.fromkeys(name for adapter, _ in weighted for name in adapter.replacements):
        holders = [
            (adapter, weight) for adapter, weight in weighted if name in adapter.replacements
        ]
        own_name = holders[0][0].replacements[name]
        owner, _, leaf = name.rpartition(".")
        if owner in adapted and own_name.startswith(PEFT_PREFIX):
            own_name = f"{PEFT_PREFIX}{owner}.base_layer.{leaf}"
        parts = [
            a.catalog.take([a.catalog.rows[a.replacements[name]]], [own_name]) for a, _ in holders
        ]
        weights = [weight for _, weight in holders]
        # PEFT saves a copy of each embedding that it adapts.
        if ".base_layer.weight" in own_name and all(
            first_difference(parts[0], part) is None for part in parts
        ):
            weights = [1.0] + [0.0] * (len(parts) - 1)
        if abs(sum(weights) - 1) > 1e-9:
            raise ArgumentError(
                f"{name!r} is a whole tensor (modules_to_save), so the weights of the adapters that "
                "have it must sum to 1. Or bake the adapters into their base with lora"
            )
        sources = [
            Checkpoint.from_catalog(part, Origin(a.label, ""))
            for part, (a, _) in zip(parts, holders)
        ]
        whole = blend(sources, weights).catalog.tensor(own_name)
        tensors[own_name] = _Sum(whole.dtype, [(holders[0][0], whole, 1.0)])
    return tensors


def _config(adapters: Sequence[Adapter], ranks: dict[str, int]) -> dict[str, Any]:
    configs = [adapter.config for adapter in adapters]
    saved = sorted({name for config in configs for name in config.get("modules_to_save") or ()})
    return {
        **unscaled_config(ranks),
        **{key: configs[0][key] for key in _INHERITED if key in configs[0]},
        "fan_in_fan_out": any(config.get("fan_in_fan_out") for config in configs),
        "ensure_weight_tying": any(_tyings(adapters)),
        "target_modules": sorted(ranks),
        "modules_to_save": saved or None,
    }
