"""The exact weighted sum of LoRA adapters, as one PEFT adapter."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.arguments import whole_number
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.engine.reading import first_difference, to_numpy
from ckpt_fast.errors import ArgumentError, MismatchError, NonFiniteError, warn
from ckpt_fast.formats.adapters import CONFIG, PEFT_PREFIX, Adapter
from ckpt_fast.formats.sources import Origin
from ckpt_fast.formats.state_dicts import catalog_of_tensors
from ckpt_fast.methods.adapter_names import is_kohya
from ckpt_fast.methods.linear import blend
from ckpt_fast.methods.lora import open_adapters, scale_of
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io, encode_json

if TYPE_CHECKING:
    import torch

Weighted = Sequence[tuple[Adapter, float]]

_INHERITED = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "bias")


class CombinedAdapter(Blend):
    """`error` is the relative Frobenius error of the truncated deltas; `errors` is each module's."""

    error: float
    errors: dict[str, float]


def combine_adapters(
    adapters: Sequence[Source],
    weights: Sequence[float] | None = None,
    *,
    rank: int | None = None,
    io: Io = "auto",
) -> CombinedAdapter:
    """An adapter whose delta is the weighted sum of the adapters' deltas. Weights default to 1.

    Factors are concatenated, so ranks add up, unless `rank` truncates the result by SVD.
    """
    limit = None if rank is None else whole_number(rank, "rank", 1)
    opened = open_adapters(adapters, weights, "weights", io)
    weighted = [(adapter, weight) for adapter, _, weight in opened if weight] or [
        (opened[0][0], 0.0)
    ]
    component = _component(weighted)
    tensors, ranks, energies = _replacements(weighted), {}, {}
    for name in dict.fromkeys(name for adapter, _ in weighted for name in adapter.modules):
        holders = [(adapter, weight) for adapter, weight in weighted if name in adapter.modules]
        b, a = _concatenated(name, holders)
        if limit is not None:
            b, a, energies[name.removeprefix(component)] = _truncated(b, a, limit)
        ranks[name.removeprefix(component)] = len(a)
        tensors.update(_named(name, component, holders, b, a))

    catalog = catalog_of_tensors(tensors, "the adapter")
    files = tuple(file for _, source, _ in opened for file in source.origin.files)
    config = encode_json(_config([adapter for adapter, _ in weighted], ranks))
    origin = Origin("the adapter", "", files, stems={"": "adapter_model"}, edits={CONFIG: config})
    model = Checkpoint.from_catalog(catalog, origin)
    names, given = (
        [source.origin.name for _, source, _ in opened],
        [weight for _, _, weight in opened],
    )
    recipe = {"method": "combine_adapters", "inputs": names, "weights": given, "rank": limit}
    result = CombinedAdapter(copy_plan(catalog, "the adapter").catalog(), model, recipe)
    result.errors = {name: _relative(*energies.get(name, (0, 0))) for name in ranks}
    result.error = _relative(
        sum(e[0] for e in energies.values()), sum(e[1] for e in energies.values())
    )
    if result.error:
        worst = max(result.errors, key=result.errors.__getitem__)
        result.notes.append(
            f"truncating to rank {limit} gives a relative error of {result.error:.3g}; the worst "
            f"module, at {result.errors[worst]:.3g}, is {worst!r}"
        )
        warn(result.notes[-1])
    return result


def _component(weighted: Weighted) -> str:
    """The `unet.` or the like that starts a diffusers file's names, and that PEFT's do without."""
    found = {
        re.match(r"((unet|transformer|text_encoder(_\d)?)\.)?", name)[0]  # type: ignore[index]
        for adapter, _ in weighted
        for name, module in adapter.modules.items()
        if not module.a.startswith(PEFT_PREFIX)
    } - {""}
    if len(found) > 1:
        raise ArgumentError(
            f"a PEFT adapter is for one model, but these cover {' and '.join(sorted(found))} Bake "
            "them into their pipeline with lora instead"
        )
    return found.pop() if found else ""


def _relative(lost: float, whole: float) -> float:
    return math.sqrt(lost / whole) if whole else 0.0


def _concatenated(name: str, holders: Weighted) -> tuple[torch.Tensor, torch.Tensor]:
    """B and A in fp64, with each weight and scale folded into B."""
    import torch

    lefts, rights, forms = [], [], set()
    for adapter, weight in holders:
        module = adapter.modules[name]
        if is_kohya(name) or module.bias:
            kind = (
                "lora_bias" if module.bias else "kohya's names, which only a base model can decode"
            )
            raise ArgumentError(
                f"{adapter.label} uses {kind}. Bake it into its base with lora instead"
            )
        a, b = adapter.catalog.tensor(module.a), adapter.catalog.tensor(module.b)
        lefts.append(
            torch.from_numpy(to_numpy(b, dtypes.F64)).flatten(1)
            * (weight * scale_of(adapter, name))
        )
        rights.append(torch.from_numpy(to_numpy(a, dtypes.F64)).flatten(1))
        forms.add((b.shape[0], a.shape[1:], module.embedding))
        if not (lefts[-1].isfinite().all() and rights[-1].isfinite().all()):
            raise NonFiniteError(f"{adapter.label} holds NaN or infinity in {name!r}", name)
    if len(forms) > 1:
        raise MismatchError(f"the adapters are for different shapes of {name!r}")
    return torch.cat(lefts, dim=1), torch.cat(rights)


def _truncated(
    b: torch.Tensor, a: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor, tuple[float, float]]:
    """The best factors of a rank, and the squared norms of what is lost and of the whole."""
    import torch

    # The SVD of a small core does for that of the full product, which is never formed.
    (left, left_core), (right, right_core) = torch.linalg.qr(b), torch.linalg.qr(a.T)
    u, values, vh = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    energies = float(values[rank:].square().sum()), float(values.square().sum())
    if len(a) <= rank:
        return b, a, energies
    root = values[:rank].sqrt()
    return left @ u[:, :rank] * root, root[:, None] * vh[:rank] @ right.T, energies


def _named(
    name: str, component: str, holders: Weighted, b: torch.Tensor, a: torch.Tensor
) -> dict[str, torch.Tensor]:
    adapter = holders[0][0]
    module = adapter.modules[name]
    old_a, old_b = adapter.catalog.tensor(module.a), adapter.catalog.tensor(module.b)
    dtype = (dtypes.F64 if old_a.dtype is dtypes.F64 else dtypes.F32).to_torch()
    pattern = "lora_embedding_{}" if module.embedding else "lora_{}.weight"
    return {
        f"{PEFT_PREFIX}{name.removeprefix(component)}.{pattern.format('A')}": a.reshape(
            len(a), *old_a.shape[1:]
        ).to(dtype),
        f"{PEFT_PREFIX}{name.removeprefix(component)}.{pattern.format('B')}": b.reshape(
            *b.shape, *old_b.shape[2:]
        ).to(dtype),
    }


def _replacements(weighted: Weighted) -> dict[str, torch.Tensor]:
    """Whole tensors are deltas from a base that is not here; it cancels if their weights sum to one."""
    tensors = {}
    for name in dict.fromkeys(name for adapter, _ in weighted for name in adapter.replacements):
        holders = [
            (adapter, weight) for adapter, weight in weighted if name in adapter.replacements
        ]
        own_name = holders[0][0].replacements[name]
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
        tensors.update(blend(sources, weights).state_dict())
    return tensors


def _config(adapters: Sequence[Adapter], ranks: dict[str, int]) -> dict[str, Any]:
    """Every alpha equals its rank, since the scales are already in B."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    unusual = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != usual}
    configs = [adapter.config for adapter in adapters]
    saved = sorted({name for config in configs for name in config.get("modules_to_save") or ()})
    flags = ("fan_in_fan_out", "ensure_weight_tying")
    return {
        "peft_type": "LORA",
        **{key: configs[0][key] for key in _INHERITED if key in configs[0]},
        **{flag: True for flag in flags if any(config.get(flag) for config in configs)},
        "inference_mode": True,
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": unusual,
        "alpha_pattern": unusual,
        "target_modules": sorted(ranks),
        "modules_to_save": saved or None,
    }
