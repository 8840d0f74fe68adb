"""One naming for a sum of adapters: of a module under two names, a loader would take just one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpt_fast.errors import ArgumentError
from ckpt_fast.formats.adapter_configs import PEFT_PREFIX
from ckpt_fast.formats.adapters import Adapter, Module
from ckpt_fast.methods.adapter_names import DENOISER, component_of, is_kohya

# What only a single file's names have, and only those of diffusers.
_LAYOUTS = {
    "a single file's": re.compile(
        r"^((in|out)put_blocks|middle_block|(double|single)_blocks)|^blocks.\d+.(self|cross)_attn"
    ),
    "diffusers'": re.compile(
        r"^((down|up)_blocks|mid_block|(single_)?transformer_blocks)|^blocks.\d+.attn[12]"
    ),
}


class Spelling:
    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.is_pefts = any(adapter.is_pefts for adapter in adapters)
        self._starts: dict[str, str] = {}  # of each component's names
        self._wrapped: set[str] = set()  # the text encoders that some call a `text_model`
        for name in (name for adapter in adapters for name in adapter.modules):
            component, rest = component_of(name)
            self._starts.setdefault(component, name.removesuffix(rest))
            self._wrapped.update([component] * rest.startswith("text_model"))
        _check_alike(adapters, self.is_pefts)
        modules = [own for adapter in adapters for own in adapter.modules.values()]
        self._has_alpha = not self.is_pefts and any("alpha" in own.parts for own in modules)
        endings = [{_ending(own) for own in adapter.modules.values()} for adapter in adapters]
        renames = any(self.module(own, name) != name for own in adapters for name in own.modules)
        self._keeps_names = not renames and all(own == endings[0] for own in endings)

    def module(self, adapter: Adapter, name: str) -> str:
        """The sum's name for one of an adapter's modules."""
        component, rest = component_of(name)
        if self.is_pefts:
            return name if adapter.is_pefts else rest
        if component in self._wrapped and rest.startswith("encoder"):
            rest = f"text_model{'_' if is_kohya(name) else '.'}{rest}"
        return self._starts[component] + rest

    def tensors(self, name: str, own: Module) -> dict[str, str]:
        """The names of a module's tensors, by part. `own` is the first adapter's that has it."""
        if self.is_pefts:
            pattern = "lora_embedding_{}" if own.is_embedding else "lora_{}.weight"
            return {side: f"{PEFT_PREFIX}{name}.{pattern.format(side.upper())}" for side in "ab"}
        if self._keeps_names:
            names = dict(own.parts)
        else:
            sides = (
                ("down", "up")
                if is_kohya(name)
                else ("embedding_A", "embedding_B")
                if own.is_embedding
                else "AB"
            )
            names = {
                part: f"{name}.lora_{side}{'.weight' * (not own.is_embedding)}"
                for part, side in zip("ab", sides)
            }
        return {"alpha": f"{name}.alpha", **names} if self._has_alpha else names


def _ending(module: Module) -> str:
    return module.parts["a"].rpartition("lora")[2]


def _check_alike(adapters: Sequence[Adapter], for_peft: bool) -> None:
    ways: dict[str, dict[object, str]] = {}  # for each aspect of naming: who has it each way
    for adapter in adapters:
        for name in adapter.modules:
            component, rest = component_of(name)
            found: dict[str, object] = {"dots": is_kohya(name)}
            found.update(("layout", key) for key, own in _LAYOUTS.items() if own.search(rest))
            # A PEFT adapter is for one model, and its names do not say which.
            if for_peft and not all(own.is_pefts for own in adapters):
                found["model"] = component == DENOISER
            if not adapter.is_pefts and (for_peft or component == DENOISER):
                found["start"] = name.removesuffix(rest)
            for aspect, way in found.items():
                ways.setdefault(aspect, {}).setdefault(way, adapter.label)
    for aspect, own in ways.items():
        labels = list(dict.fromkeys(own.values()))
        if len(labels) > 1 or (len(own) > 1 and for_peft and aspect in ("start", "model")):
            raise ArgumentError(
                f"the modules of {' and '.join(labels)} are named in different ways, or are of several "
                "models, which only a base can match. Bake them into their base with lora instead"
            )
