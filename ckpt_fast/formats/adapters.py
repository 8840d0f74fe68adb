"""Reads the layout of adapters as PEFT, diffusers, kohya, LyCORIS and MLX write them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ckpt_fast.errors import FormatError, listing, warn
from ckpt_fast.formats.adapter_configs import (
    COMPONENT,
    PEFT_PREFIX,
    Config,
    config_of,
    read_configs,
)
from ckpt_fast.formats.sources import Origin
from ckpt_fast.tensors.catalog import Catalog, Stored

_NAMED = r"(?:\.(?!weight$|bias$)\w+)?"  # PEFT's name for the adapter, in a live model
# How the name of each kind of tensor ends.
_ENDINGS = {
    "a": rf"(\.lora_(embedding_)?A{_NAMED}|[._]lora(_linear_layer)?[._]down)(\.weight)?",
    "b": rf"(\.lora_(embedding_)?B{_NAMED}|[._]lora(_linear_layer)?[._]up)(\.weight)?",
    "bias": rf"(\.lora_B{_NAMED}|\.lora_up)\.bias",
    "mid": r"\.lora_mid\.weight",
    "mlx_a": r"\.lora_a",
    "mlx_b": r"\.lora_b",
    **{name: rf"\.{name}{_NAMED}" for name in ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")},
    **{
        name: rf"\.{name}{_NAMED}"
        for name in ("hada_t1", "hada_t2", "lokr_t2", "lokr_w1", "lokr_w2")
    },
    **{name: rf"\.{name}{_NAMED}" for name in ("lokr_w1_a", "lokr_w1_b", "lokr_w2_a", "lokr_w2_b")},
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(\.weight)?",
    "dora_scale": r"\.dora_scale",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "tokens": rf"(\.token_adapter)?\.trainable_tokens_delta{_NAMED}",
    "alpha": r"\.alpha",
    "mlx_magnitude": r"\.m",
}
_PART = re.compile(
    f"(?P<module>.+?)(?=[._])(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _ENDINGS.items())})"
)
_FACTORS = ("a", "b", "mlx_a", "hada_w1_a", "lokr_w1", "lokr_w1_a")
# With no factors beside them, tensors of these names are parameters like any other.
_ONLY_WITH_FACTORS = {"alpha", "mlx_magnitude"}
_WRAPPED = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")

Kind = Literal["lora", "mlx", "loha", "lokr", "none"]
_KINDS: dict[str, Kind] = {"a": "lora", "b": "lora", "mlx": "mlx", "hada": "loha", "lokr": "lokr"}


def has_factors(catalog: Catalog) -> bool:
    likely = (n for n in catalog.names if "lora" in n or "hada_" in n or "lokr_" in n)
    return any(found.lastgroup in _FACTORS for found in filter(None, map(_PART.fullmatch, likely)))


@dataclass
class Module:
    """One adapted module: the name of each of its tensors, by the keys of _ENDINGS."""

    parts: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        """How its factors make a delta."""
        kinds = (_KINDS.get(part.partition("_")[0]) for part in self.parts)
        return next(filter(None, kinds), "none")

    @property
    def is_embedding(self) -> bool:
        return "lora_embedding" in self.parts.get("a", "")

    @property
    def is_plain(self) -> bool:
        """Whether its weight's delta is just a product of two factors."""
        return self.kind == "lora" and self.parts.keys() <= {"a", "b", "alpha", "bias", "diff_b"}


@dataclass(frozen=True)
class Adapter:
    label: str
    catalog: Catalog
    configs: Mapping[str, Config]
    modules: dict[str, Module]
    # Whole tensors that take the place of the base's: {the base's name: the adapter's}.
    replacements: dict[str, str]
    numbers: dict[object, float] = field(
        default_factory=dict, compare=False
    )  # read so far, by place

    @property
    def config(self) -> Config:
        """That of the whole adapter, if it has one."""
        return self.configs.get("", {})

    @cached_property
    def is_pefts(self) -> bool:
        return any(name.startswith(PEFT_PREFIX) for name in self.catalog.names)

    def config_of(self, module: str) -> Config:
        return config_of(self.configs, module, self.label)

    def tensor(self, module: str, part: str) -> Stored:
        return self.catalog.tensor(self.modules[module].parts[part])

    def rank(self, module: str) -> int | None:
        """None for a LoKr whose two matrices are whole."""
        parts = self.modules[module].parts
        if "mlx_b" in parts:
            return self.tensor(module, "mlx_b").shape[0]
        first = next(
            (part for part in ("a", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if part in parts), None
        )
        return self.tensor(module, first).shape[0] if first else None

    def configured_scale(self, module: str, parameter: str = "", experts: int = 1) -> float:
        """alpha / rank, or alpha / sqrt(rank) for rsLoRA; 1 if there is no config.

        For PEFT's target_parameters, patterns see the parameter's name, and experts share the factors.
        """
        config = self.config_of(module)
        bare = parameter or (_without_component(module) if self._is_packed(module) else module)

        def setting(key: str, patterns: str) -> float:
            matching = (
                v
                for k, v in (config.get(patterns) or {}).items()
                if re.fullmatch(rf"(.*\.)?({k})", bare)
            )
            return float(next(matching, config[key]))

        try:
            scale = float(config.get("scale", 1))
            if (
                key := next((key for key in ("lora_alpha", "alpha") if key in config), None)
            ) is None:
                return scale
            rank = (self.rank(module) or 0) // experts or (
                setting("r", "rank_pattern") if "r" in config else None
            )
            if rank is None:
                return scale
            return (
                scale
                * setting(key, "alpha_pattern")
                / (math.sqrt(rank) if config.get("use_rslora") else rank)
            )
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise FormatError(
                f"{self.label} has a bad lora_alpha or alpha_pattern: {error}"
            ) from None

    def _is_packed(self, module: str) -> bool:
        """Whether diffusers put a component before its name, which the patterns know nothing of."""
        from_peft = any(
            name.startswith(PEFT_PREFIX) for name in self.modules[module].parts.values()
        )
        return not from_peft and COMPONENT.match(module) is not None


def read_adapter(catalog: Catalog, origin: Origin) -> Adapter:
    label = origin.label
    modules: dict[str, Module] = {}
    others = {}
    if bundled := [name for name in catalog.names if name.startswith("bundle_emb.")]:
        warn(
            f"left out the textual inversions in {label}, which change no weights:{listing(bundled, 5)}"
        )
    for name in (name for name in catalog.names if not name.startswith("bundle_emb.")):
        bare = re.sub(r"\.diff_m$", ".modulation.diff", name.removeprefix(PEFT_PREFIX))  # Wan's
        if (found := _PART.fullmatch(bare)) is None:
            if ".original_module." not in bare:  # PEFT's copy of what a trained module replaced
                others[_WRAPPED.sub("", bare)] = name
            continue
        parts, part = (
            modules.setdefault(_module_name(found["module"]), Module()).parts,
            found.lastgroup or "",
        )
        if parts.setdefault(part, name) != name:
            raise FormatError(f"{label} holds both {parts[part]!r} and {name!r}; keep one adapter")
    _settle_loose_tensors(modules, others)
    configs = read_configs(catalog, origin, any(own.kind == "mlx" for own in modules.values()))
    if not modules:
        raise FormatError(
            f"{label} is not a LoRA adapter: it has no lora_A and lora_B, or lora_down and lora_up"
        )
    if broken := [key for key, module in modules.items() if not _is_whole(catalog, module)]:
        shapes = (catalog.shape(name) for key in broken for name in modules[key].parts.values())
        hint = "\nGrouped convolutions are not supported." * any(len(own) > 2 for own in shapes)
        raise FormatError(
            f"{label} lacks a matching pair of float factors for:{listing(broken, 10)}{hint}"
        )
    return Adapter(label, catalog, configs, modules, others)


def _module_name(name: str) -> str:
    """Old diffusers files name the attention processor rather than its layer."""
    return (
        _WRAPPED.sub("", name).replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")
    )


def _settle_loose_tensors(modules: dict[str, Module], others: dict[str, str]) -> None:
    """An alpha may be under another component's name than its factors."""
    loose = {
        key: modules.pop(key)
        for key in list(modules)
        if modules[key].parts.keys() <= _ONLY_WITH_FACTORS
    }
    owners: dict[str, list[Module]] = {}
    for key, module in modules.items() if loose else ():
        if "alpha" not in module.parts:
            owners.setdefault(_without_component(key), []).append(module)
    for key, module in loose.items():
        for part, name in module.parts.items():
            if part == "alpha" and len(own := owners.get(_without_component(key), [])) == 1:
                own[0].parts[part] = name
            else:
                others[name.removeprefix(PEFT_PREFIX)] = name


def _without_component(name: str) -> str:
    return name[found.end() :] if (found := COMPONENT.match(name)) else name


def _is_whole(catalog: Catalog, module: Module) -> bool:
    parts, kind = module.parts, module.kind
    if len({_KINDS.get(part.partition("_")[0]) for part in parts} - {None}) > 1:
        return False
    numbers = (name for part, name in parts.items() if part != "alpha")
    if any(catalog.dtype(catalog.rows[name]).kind != "float" for name in numbers):
        return False
    if kind == "lora" and {"a", "b"} <= parts.keys():
        a, b = catalog.shape(parts["a"]), catalog.shape(parts["b"])
        return min(len(a), len(b)) >= 2 and 0 < a[0] == b[1] == math.prod(b[1:])
    if kind == "lokr":
        return all(
            f"lokr_{w}" in parts or {f"lokr_{w}_a", f"lokr_{w}_b"} <= parts.keys()
            for w in ("w1", "w2")
        )
    if kind == "none":
        return parts.keys() <= {"diff", "diff_b", "tokens", "alpha"}
    needed = {"lora": ["a", "b"], "mlx": ["mlx_a", "mlx_b"]}.get(kind) or [
        f"hada_w{n}_{x}" for n in "12" for x in "ab"
    ]
    return all(part in parts and len(catalog.shape(parts[part])) == 2 for part in needed)
