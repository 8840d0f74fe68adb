"""A PEFT adapter that turns a base into nearly a tuned model."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.arguments import whole_number
from ckpt_fast.engine.plan import copy_plan, sum_of
from ckpt_fast.engine.reading import read_into
from ckpt_fast.errors import ArgumentError, NonFiniteError, counted, listing
from ckpt_fast.formats.adapter_configs import CONFIG, PEFT_PREFIX, PEFT_WRAPPER
from ckpt_fast.formats.adapters import has_factors
from ckpt_fast.formats.sources import Origin
from ckpt_fast.formats.state_dicts import catalog_of_tensors
from ckpt_fast.methods.adapter_outputs import MadeAdapter, unscaled_config
from ckpt_fast.methods.adapter_targets import Pair, as_peft_sees, differs
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.low_rank import Factors, factors_of
from ckpt_fast.models import conflicts, opening, ties, tokenizers
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.storage.files import Io, encode_json
from ckpt_fast.storage.remote import RemoteFile
from ckpt_fast.tensors.catalog import Catalog, catalog_of, unite

if TYPE_CHECKING:
    import torch


def extract_lora(
    tuned: Source,
    base: Source,
    rank: int = 32,
    *,
    seed: int = 0,
    key: str | None = None,
    io: Io = "auto",
) -> MadeAdapter:
    """The change from `base` to `tuned`, as a PEFT adapter of some rank.

    Changed norms, biases, embeddings and heads are kept whole.
    """
    rank, seed = whole_number(rank, "rank", 1), whole_number(seed, "seed", 0)
    models = [opening.opened(own, as_saved=False) for own in open_all([tuned, base], io, key)]
    for model in models:
        if has_factors(model.catalog):
            raise ArgumentError(f"{model.label} holds LoRA factors; give a whole model")
    pair = as_peft_sees(*models)
    # Comparing first would fetch a matrix twice, and its factors show as well that it is unchanged.
    is_remote = any(isinstance(file, RemoteFile) for own in models for file in own.origin.files)
    changed = [
        name
        for name in pair.tuned.names
        if (is_remote and name in pair.targets and pair.tuned.tensor(name).dtype.kind == "float")
        or differs(pair.tuned, pair.base, name)
    ]
    found = {name: _factors(pair, name, rank, seed) for name in changed if name in pair.targets}
    factors = {name: own for name, own in found.items() if own.whole}
    if not factors:
        raise ArgumentError(
            f"no layer of {models[0].label} that LoRA can change differs from {models[1].label}"
        )
    whole = [name for name in changed if name not in found]
    catalog, config = _laid_out(pair, factors, whole)
    edits = {
        **tokenizers.tokenizer_files(models[0]),
        tokenizers.GENERATION: models[0].origin.side_file(tokenizers.GENERATION),
        CONFIG: encode_json({**config, **_description(models[1])}),
    }
    files = tuple(file for own in models for file in own.origin.files)
    origin = Origin("the adapter", "", files, stems={"": "adapter_model"}, edits=edits)
    names = [own.origin.name for own in models]
    result = MadeAdapter(
        copy_plan(catalog, models[0].label).catalog(),
        Checkpoint.from_catalog(catalog, origin),
        {
            "method": "extract_lora",
            "inputs": names[:1],
            "base": names[1],
            "rank": rank,
            "seed": seed,
        },
        announced(_notes(pair, *models)),
    )
    result._record({k.removesuffix(".weight"): (v.lost, v.whole) for k, v in factors.items()}, rank)
    return result


def _factors(pair: Pair, name: str, rank: int, seed: int) -> Factors:
    """Of a stack of experts, each has a block of A's rows, and every so many of B's columns."""
    import torch

    tensors, target = [own.tensor(name) for own in (pair.tuned, pair.base)], pair.targets[name]
    if any(own.dtype.kind != "float" for own in tensors):
        raise ArgumentError(f"{name!r} is not a float tensor, so it has no factors")
    dtype = dtypes.F64 if any(own.dtype is dtypes.F64 for own in tensors) else dtypes.F32
    delta = sum_of(tensors, [1, -1], dtype, name, ["the tuned model", "the base"])
    count, rows, *rest = delta.shape if target.kind == "experts" else (1, *delta.shape)
    matrix, parts = torch.empty(rows, math.prod(rest), dtype=dtype.to_torch()), []
    for number in range(count):
        read_into(delta, matrix.numpy().reshape(-1), number * matrix.numel(), dtype)
        if not np.isfinite([*map(float, matrix.aminmax())]).all():
            raise NonFiniteError(f"the change to {name!r} holds NaN or infinity", name)
        own_seed = zlib.crc32(f"{seed} {name} {number}".encode())
        parts.append(factors_of(matrix.T if target.transposed else matrix, rank, own_seed))
    b, a, lost, whole = zip(*parts)
    left, right = torch.stack(b, dim=2).flatten(1), torch.cat(a)
    if len(rest) > 1:
        left, right = left[:, :, None, None], right.view(-1, *rest)
    return Factors(left, right, sum(lost), sum(whole))


def _laid_out(
    pair: Pair, factors: dict[str, Factors], whole: list[str]
) -> tuple[Catalog, dict[str, Any]]:
    """The adapter's tensors under PEFT's names, and the settings that make it expect them."""
    wrappers: Counter[str] = Counter()
    tensors: dict[str, torch.Tensor] = {}
    modules, parameters = {}, {}
    # Each parameter of a module wraps the one before it.
    for name, own in reversed(factors.items()):
        module = _owner(name) + PEFT_WRAPPER * wrappers[_owner(name)]
        wrappers[_owner(name)] += 1
        tensors[f"{PEFT_PREFIX}{module}.lora_A.weight"] = own.a
        tensors[f"{PEFT_PREFIX}{module}.lora_B.weight"] = own.b
        if pair.targets[name].kind == "experts":
            parameters[name] = len(own.a) // pair.tuned.shape(name)[0]
        else:
            modules[module] = len(own.a)
    saved = _modules_to_save(pair.tuned.names, whole, list(wrappers))
    kept = {
        PEFT_PREFIX + owner + PEFT_WRAPPER * wrappers[owner] + name.removeprefix(owner): name
        for name in pair.tuned.names
        if (owner := _owner(name)) in saved or name in whole
    }
    catalog = unite(
        [
            catalog_of_tensors(tensors, "the adapter"),
            catalog_of([(own, *pair.tuned.tensor(name)) for own, name in kept.items()]),
        ]
    )
    has_biases = any(_owner(name) in modules for name in whole)
    tied = [name for name in whole if name in pair.tuned.ties and name in pair.base.ties]
    return catalog, {
        **unscaled_config({**modules, **parameters}),
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
        "modules_to_save": sorted(saved) or None,
        "bias": "lora_only" if has_biases else "none",
        "fan_in_fan_out": any(pair.targets[f"{name}.weight"].transposed for name in modules),
        # PEFT makes a linear layer of every tied module, which suits only a head.
        "ensure_weight_tying": len(tied) == 1 and ties.is_head(tied[0]),
    }


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _modules_to_save(
    names: Sequence[str], whole: Sequence[str], adapted: Sequence[str]
) -> set[str]:
    """PEFT copies such a module with all that is in it, so only those with no others inside will do."""
    owners = set(map(_owner, names))
    parents = {own[:at] for own in owners for at, letter in enumerate(own) if letter == "."}
    chosen = set(map(_owner, whole)).difference(parents, adapted, [""])
    # It also takes any module whose name merely ends the same.
    others = (owners | parents) - chosen
    return {name for name in chosen if not any(other.endswith(name) for other in others)}


def _description(base: Checkpoint) -> dict[str, Any]:
    return {
        "base_model_name_or_path": base.origin.name.removeprefix("hf://").partition("@")[0] or None,
        "task_type": "CAUSAL_LM" if ties.is_causal(base.config) else None,
    }


def _notes(pair: Pair, tuned: Checkpoint, base: Checkpoint) -> list[str]:
    notes = []
    if found := [str(own) for own in conflicts.conflicts(tuned, base) if own.file == "config.json"]:
        notes.append(
            f"an adapter cannot hold the settings in which {tuned.label} differs from {base.label}:"
            f"{listing(found, 12)}"
        )
    if pair.ignored:
        notes.append(
            f"the adapter leaves out {counted(len(pair.ignored), 'changed tensor')} that the "
            f"architecture does not load:{listing(pair.ignored)}"
        )
    return notes
