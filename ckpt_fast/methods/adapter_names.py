"""Finds the base model's tensor for each part of an adapter."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_fast.errors import MismatchError, counted, listing
from ckpt_fast.models import names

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
}


def is_kohya(module: str) -> bool:
    return module.startswith("lora_") and "." not in module


def locate(wanted: Sequence[str], base: Sequence[str], labels: tuple[str, str]) -> dict[str, int]:
    """The base's row for each wanted name, such as `<module>.weight`. None may be left over."""
    dotted = [name for name in wanted if not is_kohya(name.rpartition(".")[0])]
    rows = names.match(dotted, [name.replace("/", ".") for name in base], labels).rows.tolist()
    found = {name: row for name, row in zip(dotted, rows) if row >= 0}
    if len(dotted) < len(wanted):
        flattened: dict[str, list[int]] = {}
        for row, name in enumerate(base):
            flattened.setdefault(name.replace(".", "_"), []).append(row)
        for name in set(wanted).difference(dotted):
            if len(matches := _kohya_rows(name, flattened)) > 1:
                raise MismatchError(
                    f"{name!r} of {labels[0]} could be any of:{listing([base[r] for r in matches])}"
                )
            found.update((name, row) for row in matches)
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
                f"{name!r} and {owners[row]!r} of {labels[0]} both map to {base[row]!r}"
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
