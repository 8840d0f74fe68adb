"""Finds the base model's tensor for each part of an adapter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpt_fast.errors import MismatchError, counted, listing
from ckpt_fast.models import names, towers
from ckpt_fast.models.layers import layer_of
from ckpt_fast.tensors.catalog import Catalog


class _Component(NamedTuple):
    starts: str  # its modules' names, as kohya, diffusers and ComfyUI write them
    places: tuple[
        str, ...
    ]  # in a diffusers directory, or a single file; or else it is the whole base


_COMFY = r"text_encoders\.{}\.transformer\."
_T5 = "text_encoders.t5xxl.transformer."
DENOISER = "denoiser"
COMPONENTS = {
    "text_encoder": _Component(
        r"lora_te1?_|text_encoder\.|(?=text_model\.|encoder\.(layers|block)\.)|"
        + _COMFY.format(r"(?!clip_g|t5xxl)\w+"),
        (
            "text_encoder/",
            "cond_stage_model.transformer.",
            "conditioner.embedders.0.transformer.",
            "text_encoders.clip_l.transformer.",
        ),
    ),
    "text_encoder_2": _Component(
        r"lora_te2_|text_encoder_2\.|" + _COMFY.format("clip_g"),
        ("text_encoder_2/", "text_encoders.clip_g.transformer.", _T5),
    ),
    "text_encoder_3": _Component(
        r"lora_te3_|text_encoder_3\.|" + _COMFY.format("t5xxl"),
        ("text_encoder_3/", "text_encoder_2/", _T5),
    ),
    "denoiser_2": _Component(
        r"transformer_2\.", ("transformer_2/", "transformer/", "model.diffusion_model.")
    ),
    DENOISER: _Component(
        r"(lora_(unet_|transformer_)?|lycoris_|(model\.)?diffusion_model\.|unet\.|transformer\.)?",
        ("unet/", "transformer/", "model.diffusion_model."),
    ),
}
_START = re.compile("|".join(f"(?P<{name}>{own.starts})" for name, own in COMPONENTS.items()))
_WRAPPER = re.compile(r"\b(_orig_mod|base_layer)\.")  # torch.compile's, and PEFT's
_PREDICTOR = re.compile(r"(^|\.)mtp[._]")
_CONV1D = re.compile(r"(c_attn|q_attn|c_proj|c_fc)\.weight$")


def stack_of(name: str) -> str:
    return layer.stack if (layer := layer_of(name)) else ""


def conv1d_weights(catalog: Catalog) -> set[str]:
    """GPT-2's Conv1D layers hold their weights transposed, which shows where they are not square."""
    stacks = {
        stack_of(name)
        for name, shape in zip(catalog.names, catalog.shapes)
        if name.endswith("mlp.c_fc.weight") and shape[:1] < shape[1:]
    }
    return {name for name in catalog.names if _CONV1D.search(name) and stack_of(name) in stacks}


def is_kohya(module: str) -> bool:
    return module.startswith(("lora_", "lycoris_")) and "." not in module


def find(
    wanted: Sequence[str], base: Catalog, labels: tuple[str, str], is_text: bool
) -> dict[str, int]:
    """The base's row for each wanted name that has one, such as `<module>.weight`.

    `is_text` says that the adapter is known to be a language model's.
    """
    dotted = [name for name in wanted if not is_kohya(name.rpartition(".")[0])]
    # Layers that predict further tokens look like the first ones, but no trainer loads them unasked.
    predicts = any(map(_PREDICTOR.search, dotted))
    places = [name for name in base.names if predicts or not _PREDICTOR.search(name)]
    try:
        found = _match(dotted, places, base, labels)
    except MismatchError:
        if not is_text:
            raise
        tower = set(towers.language_tower(base))
        found = _match(dotted, [name for name in places if name in tower], base, labels)
    return found | by_component(
        [name for name in wanted if name not in found], base.names, labels[0]
    )


def component_of(name: str) -> tuple[str, str]:
    """And the rest of the name."""
    start: Any = _START.match(name)
    return start.lastgroup, name[start.end() :]


def by_component(wanted: Sequence[str], given: Sequence[str], label: str) -> dict[str, int]:
    """The place among the given names of each wanted one, within its component. Dots may be underscores."""
    flattened: dict[str, list[int]] = {}
    for row, name in enumerate(given if wanted else ()):
        flattened.setdefault(_WRAPPER.sub("", name).replace(".", "_"), []).append(row)
    found: dict[str, int] = {}
    for name in wanted:
        component, rest = component_of(name)
        paths = [rest.replace(".", "_")]
        if component.startswith("text"):  # transformers 5 dropped this level from some
            paths += [paths[0].removeprefix("text_model_"), f"text_model_{paths[0]}"]
        places = (place.replace(".", "_") for place in (*COMPONENTS[component].places, ""))
        rows = next(
            filter(None, (flattened.get(place + path) for place in places for path in paths)), []
        )
        if len(rows) > 1:
            raise MismatchError(
                f"{name!r} of {label} could be any of:{listing([given[r] for r in rows])}"
            )
        found.update((name, row) for row in rows)
    return found


def _match(
    wanted: Sequence[str], places: Sequence[str], base: Catalog, labels: tuple[str, str]
) -> dict[str, int]:
    rows = names.match(wanted, [name.replace("/", ".") for name in places], labels).rows.tolist()
    return {name: base.rows[places[row]] for name, row in zip(wanted, rows) if row >= 0}


def find_targets(
    wanted: Sequence[str], base: Catalog, labels: tuple[str, str], is_text: bool
) -> dict[str, int]:
    """The same, also for the weight of torch's attention, which is not a module's."""
    fused = {
        name: name.removesuffix("weight") + "in_proj_weight"
        for name in wanted
        if name.endswith(".weight")
    }
    fused = fused if any(name.endswith("in_proj_weight") for name in base.names) else {}
    found = find([*wanted, *fused.values()], base, labels, is_text)
    return {name: found[own] for name in wanted for own in (fused.get(name), name) if own in found}


def check_found(
    wanted: Sequence[str], found: Mapping[str, int], given: Sequence[str], labels: tuple[str, str]
) -> None:
    """Each wanted name must have a place of its own."""
    if homeless := [name for name in wanted if name not in found]:
        lacking = {component_of(name)[0] for name in homeless}
        fitting = sorted({component_of(name)[0] for name in found})
        remedy = (
            f"To bake just the rest of it, pass only={fitting} (--only {','.join(fitting)})."
            if fitting and lacking.isdisjoint(fitting)
            else "If the adapter was trained on a model with another head or layout, load that model and "
            "pass it as the base."
        )
        raise MismatchError(
            f"{labels[1]} has no place for {counted(len(homeless), 'tensor')} "
            f"of {labels[0]}:{listing(homeless, 20)}\n{remedy}"
        )
    owners: dict[int, str] = {}
    for name, row in sorted(found.items()):
        if owners.setdefault(row, name) != name:
            raise MismatchError(
                f"{name!r} and {owners[row]!r} of {labels[0]} both map to {given[row]!r}"
            )
