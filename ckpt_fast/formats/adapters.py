"""Reads the layout of LoRA adapters as PEFT, diffusers and kohya write them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_fast.errors import ArgumentError, FormatError, MissingFileError, listing, warn
from ckpt_fast.formats.sources import Origin
from ckpt_fast.tensors.catalog import Catalog

CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."

_FACTOR = re.compile(
    r"(?P<module>.+?)(?:\.lora_(?P<embedding>embedding_)?(?P<letter>[AB])(?:\.(?!weight$|bias$)\w+)?"
    r"|[._]lora(?:_linear_layer)?[._](?P<way>down|up))(?:\.(?P<field>weight|bias))?"
)
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_DORA = re.compile(r"lora_magnitude_vector|dora_scale")
# Each of these changes what an adapter computes, to something other than W + scale * B @ A.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "use_qalora", "target_parameters", "layer_replication"),
    *("trainable_token_indices", "arrow_config", "use_bdlora"),
)


def has_factors(catalog: Catalog) -> bool:
    return any("lora" in name and _FACTOR.fullmatch(name) for name in catalog.names)


@dataclass
class Module:
    """The names of one adapted module's tensors."""

    a: str = ""
    b: str = ""
    bias: str = ""
    alpha: str = ""
    embedding: bool = False


@dataclass(frozen=True)
class Adapter:
    label: str
    catalog: Catalog
    config: Mapping[str, Any]
    modules: dict[str, Module]
    # Whole tensors that take the place of the base's: {the base's name: the adapter's}.
    replacements: dict[str, str]

    def rank(self, module: str) -> int:
        return self.catalog.shape(self.modules[module].a)[0]

    def configured_scale(self, module: str) -> float:
        """alpha / rank, or alpha / sqrt(rank) for rsLoRA; 1 if there is no config."""
        config, rank = self._config_of(module), self.rank(module)
        if "lora_alpha" not in config:
            return 1.0
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            matching = (
                alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            alpha = float(next(matching, config["lora_alpha"]))
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise FormatError(
                f"{self.label} has a bad lora_alpha or alpha_pattern: {error}"
            ) from None
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _config_of(self, module: str) -> Mapping[str, Any]:
        """diffusers keeps one config for each component, under keys such as `unet.lora_alpha`."""
        prefix = module.partition(".")[0] + "."
        own = {
            key.removeprefix(prefix): v for key, v in self.config.items() if key.startswith(prefix)
        }
        return own or self.config


def read_adapter(catalog: Catalog, origin: Origin) -> Adapter:
    label, config = origin.label, _config(catalog, origin)
    _refuse_variants(catalog, config, label)
    modules: dict[str, Module] = {}
    others = {}
    for name in catalog.names:
        bare = name.removeprefix(PEFT_PREFIX)
        factor = _FACTOR.fullmatch(bare)
        if factor is None and not bare.endswith(".alpha"):
            if ".original_module." not in bare:  # PEFT's copy of what a trained module replaced
                others[_WRAPPED.sub("", bare)] = name
            continue
        module = modules.setdefault(
            _module_name(factor["module"] if factor else bare.removesuffix(".alpha")), Module()
        )
        role = "alpha"
        if factor:
            role = (
                "bias"
                if factor["field"] == "bias"
                else "a"
                if factor["letter"] == "A" or factor["way"] == "down"
                else "b"
            )
            module.embedding = bool(factor["embedding"])
        if getattr(module, role):
            raise FormatError(
                f"{label} holds both {getattr(module, role)!r} and {name!r}; keep one adapter"
            )
        setattr(module, role, name)
    # A tensor named `alpha` with no factors beside it is a parameter like any other.
    for key in [
        key for key, module in modules.items() if not module.a and not module.b and module.alpha
    ]:
        others[f"{key}.alpha"] = modules.pop(key).alpha
    if not modules:
        raise FormatError(
            f"{label} is not a LoRA adapter: it has no lora_A and lora_B, or lora_down and lora_up"
        )
    if broken := [key for key, module in modules.items() if not _is_pair(catalog, module)]:
        raise FormatError(
            f"{label} lacks a matching pair of float factors for:{listing(broken, 10)}"
        )
    return Adapter(label, catalog, config, modules, others)


def _module_name(name: str) -> str:
    """Old diffusers files name the attention processor rather than its layer."""
    return name.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")


def _is_pair(catalog: Catalog, module: Module) -> bool:
    if not (module.a and module.b):
        return False
    a, b = catalog.shape(module.a), catalog.shape(module.b)
    floats = all(catalog.dtype(catalog.rows[name]).kind == "float" for name in (module.a, module.b))
    return floats and min(len(a), len(b)) >= 2 and 0 < a[0] == b[1] == math.prod(b[1:])


def _config(catalog: Catalog, origin: Origin) -> Mapping[str, Any]:
    if origin.stems.get("") == "adapter_model":
        if origin.side_file(CONFIG) is None:
            raise MissingFileError(
                f"{CONFIG} is missing from {origin.directory}, so the adapter's scale is unknown"
            )
        return origin.settings(CONFIG)
    if (
        "lora_adapter_metadata" not in catalog.metadata
        and catalog.names[:1]
        and catalog.names[0].startswith(PEFT_PREFIX)
    ):
        warn(
            f"{origin.label} has PEFT's names but no {CONFIG}, so its alpha is taken to equal its rank"
        )
    try:
        return dict(json.loads(catalog.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError):
        raise FormatError(
            f"{origin.label} has lora_adapter_metadata that is not a JSON object"
        ) from None


def _refuse_variants(catalog: Catalog, config: Mapping[str, Any], label: str) -> None:
    if config.get("use_dora") or any(_DORA.search(name) for name in catalog.names):
        raise ArgumentError(
            f"{label} is a DoRA adapter, which is not supported; merge it with PEFT"
        )
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ArgumentError(f"{label} is a {kind} adapter; only LoRA is supported")
    for setting in _UNSUPPORTED:
        if config.get(setting):
            raise ArgumentError(
                f"{label} uses {setting}, which is not supported; merge it with PEFT"
            )
