"""The exact weighted sum of LoRA adapters, as one adapter with their naming."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list, numbers, whole_number
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.engine.reading import first_difference, to_numpy
from ckpt_fast.errors import ArgumentError, MismatchError, NonFiniteError
from ckpt_fast.formats.adapter_configs import COMPONENT, CONFIG, PEFT_PREFIX, changed_base
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.formats.sources import Origin
from ckpt_fast.formats.state_dicts import catalog_of_tensors
from ckpt_fast.methods.adapter_inputs import (
    notes_on_scales,
    open_adapters,
    scale_of,
    with_their_tokenizer,
)
from ckpt_fast.methods.adapter_names import is_kohya
from ckpt_fast.methods.adapter_outputs import MadeAdapter, unscaled_config
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.linear import blend
from ckpt_fast.models import vocabulary
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.storage.files import Io, encode_json

if TYPE_CHECKING:
    import torch

Weighted = Sequence[tuple[Adapter, float]]

_INHERITED = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "bias")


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
    for_peft = any(map(_is_pefts, (adapter for adapter, _ in weighted)))
    component = _component(weighted) if for_peft else ""
    holders: dict[str, list[tuple[Adapter, str, float]]] = {}
    for adapter, weight in weighted:
        for name in adapter.modules:
            own = name if _is_pefts(adapter) else name.removeprefix(component)
            holders.setdefault(own, []).append((adapter, name, weight))
    _check_overlaps([adapter for adapter, _ in weighted], holders)
    tensors, ranks, energies = _replacements(weighted, holders), {}, {}
    for name, own_holders in holders.items():
        b, a = _concatenated(own_holders)
        if limit is not None:
            b, a, energies[name] = _truncated(b, a, limit)
        ranks[name] = len(a)
        tensors.update(_named(name if for_peft else None, *own_holders[0][:2], b, a))

    catalog = catalog_of_tensors(tensors, "the adapter")
    files = tuple(file for _, source, _ in opened for file in source.origin.files)
    origin = Origin("the adapter", "", files, stems={"": "pytorch_lora_weights"})
    if for_peft:
        config = encode_json(_config([adapter for adapter, _ in weighted], ranks))
        origin = replace(origin, stems={"": "adapter_model"}, edits={CONFIG: config})
    model, notes = with_their_tokenizer(Checkpoint.from_catalog(catalog, origin), opened)
    notes += [note for adapter, _ in weighted for note in notes_on_scales(adapter)]
    names, given = (
        [source.origin.name for _, source, _ in opened],
        [weight for _, _, weight in opened],
    )
    recipe = {"method": "combine_adapters", "inputs": names, "weights": given, "rank": limit}
    result = MadeAdapter(
        copy_plan(catalog, "the adapter").catalog(), model, recipe, announced(notes)
    )
    result._record({name: energies.get(name, (0, 0)) for name in ranks}, limit)
    return result


def _is_pefts(adapter: Adapter) -> bool:
    return any(name.startswith(PEFT_PREFIX) for name in adapter.catalog.names)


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
    # One module under two spellings would be left as two, of which a loader takes one.
    spellings = {
        _spelling(name): adapter.label
        for adapter, _ in weighted
        if not _is_pefts(adapter)
        for name in adapter.modules
        if not name.startswith("text_encoder")
    }
    has_peft = any(_is_pefts(adapter) for adapter, _ in weighted)
    if len(spellings) > 1 or (has_peft and "kohya" in spellings):
        raise ArgumentError(
            f"the adapters name their modules in different ways, such as that of "
            f"{next(iter(spellings.values()))}, which only a base model can match. "
            "Bake them into their base with lora instead"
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


def _spelling(module: str) -> str:
    return "kohya" if is_kohya(module) else found[0] if (found := COMPONENT.match(module)) else ""


def _component(weighted: Weighted) -> str:
    """The `unet.` or the like that starts a diffusers file's names, and that PEFT's do without."""
    found = {
        _spelling(name)
        for adapter, _ in weighted
        if not _is_pefts(adapter)
        for name in adapter.modules
    } - {""}
    if len(found) > 1:
        raise ArgumentError(
            f"a PEFT adapter is for one model, but these cover {' and '.join(sorted(found))} Bake "
            "them into their pipeline with lora instead"
        )
    return found.pop() if found else ""


def _concatenated(
    holders: Sequence[tuple[Adapter, str, float]],
) -> tuple[torch.Tensor, torch.Tensor]:
    """B and A in fp64, with each weight and scale folded into B."""
    import torch

    lefts, rights, forms = [], [], set()
    for adapter, name, weight in holders:
        a, b = adapter.tensor(name, "a"), adapter.tensor(name, "b")
        lefts.append(
            torch.from_numpy(to_numpy(b, dtypes.F64)).flatten(1)
            * (weight * scale_of(adapter, name))
        )
        rights.append(torch.from_numpy(to_numpy(a, dtypes.F64)).flatten(1))
        forms.add((b.shape[0], a.shape[1:], adapter.modules[name].is_embedding))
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
    in_peft: str | None, adapter: Adapter, name: str, b: torch.Tensor, a: torch.Tensor
) -> dict[str, torch.Tensor]:
    """As PEFT names the factors of the module `in_peft`; or else as the adapter named its own."""
    import torch

    module, old_a, old_b = (
        adapter.modules[name],
        adapter.tensor(name, "a"),
        adapter.tensor(name, "b"),
    )
    dtype = (dtypes.F64 if old_a.dtype is dtypes.F64 else dtypes.F32).to_torch()
    names = dict(module.parts)
    if in_peft is not None:
        pattern = "lora_embedding_{}" if module.is_embedding else "lora_{}.weight"
        names = {side: f"{PEFT_PREFIX}{in_peft}.{pattern.format(side.upper())}" for side in "ab"}
    # diffusers gives all of a kohya file's modules one alpha, whatever their ranks.
    b = b * len(a) if "alpha" in names else b
    tensors = {
        "a": a.reshape(len(a), *old_a.shape[1:]),
        "b": b.reshape(*b.shape, *old_b.shape[2:]),
        "alpha": torch.tensor(1),
    }
    return {own: tensors[part].to(dtype) for part, own in names.items()}


def _replacements(weighted: Weighted, adapted: Collection[str]) -> dict[str, torch.Tensor]:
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
        tensors.update(blend(sources, weights).state_dict())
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
