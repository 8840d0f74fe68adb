"""Finds the base model's tensor for each part of an adapter."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpt_fast.errors import MismatchError, counted, listing
from ckpt_fast.models import names, towers
from ckpt_fast.models.layers import layer_of
from ckpt_fast.tensors.catalog import Catalog

# kohya joins a module's path with underscores, after a word for the component. These are where the
# component may lie: in a diffusers directory, in a single-file checkpoint, or as the whole base.
_DENOISER = ("unet/", "transformer/", "model.diffusion_model.", "")
_TEXT_ENCODER = (
    "text_encoder/",
    "cond_stage_model.transformer.",
    "conditioner.embedders.0.transformer.",
    "",
)
_KOHYA = {
    "lora_unet_": _DENOISER,
    "lora_transformer_": _DENOISER,
    "lora_te_": _TEXT_ENCODER,
    "lora_te1_": _TEXT_ENCODER,
    "lora_te2_": ("text_encoder_2/", ""),
    "lora_te3_": ("text_encoder_3/", ""),
    "lora_": ("",),
    "lycoris_": _DENOISER,
}
_ANY_DENOISER = re.compile(r"^(diffusion_model|unet|transformer)\.")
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
    for name in set(dotted).difference(found):
        rest = _ANY_DENOISER.sub("", name)
        if rest != name and (
            own := [place + rest for place in _DENOISER if place + rest in base.rows]
        ):
            found[name] = base.rows[own[0]]
    if len(dotted) < len(wanted):
        flattened: dict[str, list[int]] = {}
        for row, name in enumerate(base.names):
            flattened.setdefault(name.replace(".", "_"), []).append(row)
        for name in set(wanted).difference(dotted):
            if len(matches := _kohya_rows(name, flattened)) > 1:
                raise MismatchError(
                    f"{name!r} of {labels[0]} could be any of:{listing([base.names[r] for r in matches])}"
                )
            found.update((name, row) for row in matches)
    return found


def _match(
    wanted: Sequence[str], places: Sequence[str], base: Catalog, labels: tuple[str, str]
) -> dict[str, int]:
    rows = names.match(wanted, [name.replace("/", ".") for name in places], labels).rows.tolist()
    return {name: base.rows[places[row]] for name, row in zip(wanted, rows) if row >= 0}


def locate(
    wanted: Sequence[str], base: Catalog, labels: tuple[str, str], is_text: bool
) -> dict[str, int]:
    """The same, where each must have a row of its own."""
    # torch's attention has a weight that is not a module's.
    fused = {
        name: name.removesuffix("weight") + "in_proj_weight"
        for name in wanted
        if name.endswith(".weight")
    }
    fused = fused if any(name.endswith("in_proj_weight") for name in base.names) else {}
    found = find([*wanted, *fused.values()], base, labels, is_text)
    found = {name: found[own] for name in wanted for own in (fused.get(name), name) if own in found}
    if homeless := [name for name in wanted if name not in found]:
        raise MismatchError(
            f"{labels[1]} has no place for {counted(len(homeless), 'tensor')} "
            f"of {labels[0]}:{listing(homeless, 20)}\n"
            "If the adapter was trained on a model with another head or layout, load that model and "
            "pass it as the base."
        )
    owners: dict[int, str] = {}
    for name, row in sorted(found.items()):
        if owners.setdefault(row, name) != name:
            raise MismatchError(
                f"{name!r} and {owners[row]!r} of {labels[0]} both map to {base.names[row]!r}"
            )
    return found


def _kohya_rows(name: str, flattened: dict[str, list[int]]) -> list[int]:
    word = next(word for word in _KOHYA if name.startswith(word))
    rest = name.removeprefix(word)
    # transformers 5 dropped the `text_model.` level of its text encoders.
    paths = [
        place + path for place in _KOHYA[word] for path in (rest, rest.removeprefix("text_model_"))
    ]
    return next(filter(None, (flattened.get(path.replace(".", "_")) for path in paths)), [])
