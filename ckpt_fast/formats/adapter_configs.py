"""An adapter's settings: where each writer keeps them, and which of them we understand."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ckpt_fast.errors import ArgumentError, FormatError, MissingFileError, warn
from ckpt_fast.formats.sources import Origin
from ckpt_fast.storage.files import read_json_object
from ckpt_fast.tensors.catalog import Catalog

Config: TypeAlias = Mapping[str, Any]

CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
PEFT_WRAPPER = ".base_layer"
COMPONENT = re.compile(r"(unet|transformer(_\d)?|diffusion_model|text_encoder(_\d)?)\.")

_PACKED = "lora_adapter_metadata"
_HEADER_ALPHAS = ("lora_alpha", "network_alpha", "alpha")
_TYPES = ("LORA", "LOHA", "LOKR")
# We follow these, or they say only which tensors there are, or how they were trained.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("r", "rank_pattern", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "bias",
        "target_parameters",
    ),
    *("modules_to_save", "trainable_token_indices", "lora_bias", "ensure_weight_tying"),
    *("fan_in_fan_out", "use_effective_conv2d", "decompose_both", "decompose_factor"),
    *("lora_dropout", "rank_dropout", "rank_dropout_scale", "module_dropout"),
    *("init_lora_weights", "init_weights", "eva_config", "corda_config", "astra_config"),
    *("loftq_config", "lora_ga_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_STARTS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)


def read_configs(catalog: Catalog, origin: Origin, is_mlx: bool) -> dict[str, Config]:
    """By component, such as `unet.`; or under "", for the whole adapter."""
    if is_mlx:
        return {"": _mlx_config(origin)}
    if origin.stems.get("") == "adapter_model":
        if origin.side_file(CONFIG) is None:
            raise _missing(origin.directory)
        found: dict[str, Config] = {"": origin.settings(CONFIG)}
    else:
        found = _header_configs(catalog, origin.label)
    if not found and catalog.names[:1] and catalog.names[0].startswith(PEFT_PREFIX):
        if (path := _config_beside(origin)) is None:
            warn(
                f"{origin.label} has PEFT's names but no {CONFIG}, so its alpha is taken to equal its rank"
            )
        else:
            warn(f"the settings of {origin.label} are taken from the {CONFIG} beside it")
            found = {"": read_json_object(path)}
    for config in found.values():
        _check(config, origin.label)
    return found


def _config_beside(origin: Origin) -> Path | None:
    paths = (file.beside(CONFIG) for file in origin.files[:1])
    return next((path for path in paths if path.is_file()), None)


def _missing(folder: object) -> MissingFileError:
    return MissingFileError(f"{CONFIG} is missing from {folder}, so the adapter's scale is unknown")


def _mlx_config(origin: Origin) -> Config:
    """It lies beside the adapter and each of its checkpoints, and has the trainer's settings too."""
    if (path := _config_beside(origin)) is None:
        raise _missing(origin.files[0].beside(CONFIG).parent if origin.files else origin.label)
    settings = read_json_object(path).get("lora_parameters")
    if not isinstance(settings, dict) or "scale" not in settings:
        raise FormatError(f"{path} has no lora_parameters with a scale")
    if settings.get("alpha", settings.get("rank")) != settings.get("rank"):
        raise FormatError(
            f"{path} has both a scale and an alpha, and releases of MLX differ on whether the alpha counts. "
            "Remove it, after multiplying the scale by alpha / rank if your release used it"
        )
    return {"scale": settings["scale"]}


def _header_configs(catalog: Catalog, label: str) -> dict[str, Config]:
    try:
        packed = dict(json.loads(catalog.metadata.get(_PACKED, "{}")))
        alphas = {float(catalog.metadata[key]) for key in _HEADER_ALPHAS if key in catalog.metadata}
    except (ValueError, TypeError):
        raise FormatError(
            f"{label} has {_PACKED} that is not a JSON object, or an alpha that is not a number"
        ) from None
    configs: dict[str, dict[str, Any]] = {}
    for key, value in packed.items():
        component, dot, setting = key.rpartition(".")
        configs.setdefault(component + dot, {})[setting] = value
    if len(alphas) > 1 and not configs:
        raise FormatError(f"the header of {label} gives several alphas: {sorted(alphas)}")
    return {"": {"lora_alpha": alphas.pop()}} if alphas and not configs else dict(configs)


def _check(config: Config, label: str) -> None:
    if (kind := config.get("peft_type", "LORA")) not in _TYPES:
        raise ArgumentError(f"{label} is a {kind} adapter; only LoRA, LoHa and LoKr are supported")
    for setting, value in config.items():
        if value and setting not in _UNDERSTOOD:
            raise ArgumentError(
                f"{label} uses {setting}, which is not supported; merge it with PEFT"
            )


def config_of(configs: Mapping[str, Config], module: str, label: str) -> Config:
    """Converters rename a denoiser's tensors, and leave its settings under the old name."""
    own = next((key for key in configs if key and module.startswith(key)), "")
    if own in configs:
        return configs[own]
    is_text = module.startswith(("text_encoder", "lora_te"))
    others = [
        config
        for key, config in configs.items()
        if not is_text and not key.startswith("text_encoder")
    ]
    if any(config != others[0] for config in others):
        raise FormatError(
            f"{label} has settings for {' and '.join(configs)} but none for {module!r}"
        )
    return others[0] if others else {}


def changed_base(config: Config) -> str | None:
    """The initialisation, if it took its first factors out of the base; as any unknown one may have."""
    start = str(config.get("init_lora_weights")).lower()
    return None if start in _STARTS_THAT_KEEP_THE_BASE else start
