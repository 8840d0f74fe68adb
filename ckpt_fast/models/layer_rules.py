"""The settings of a config that say what each layer is, rewritten for layers in a new order.

They are told by their names and forms. One that cannot describe the new order is refused.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ckpt_fast.errors import MismatchError, MissingPackageError
from ckpt_fast.models import configs
from ckpt_fast.models.configs import Config

_COUNT = re.compile(r"(num_hidden|n|num|decoder)_layers?|(n|num)_blocks|depth")
_PREDICTORS = re.compile(r"nextn|mtp")
_NOT_BY_LAYER = re.compile(
    r"token|architectures|multipliers|_limit$|norm|drop|eps|vocab_size|scale$"
)
_NUMBERS = re.compile(r"(?<!no_rope)_(layers|ids|idxs?|indices)$")
_LEADING = re.compile(r"first_k_|dense_(first_)?(layers|blocks)|start_index|max_window_layers")
_PERIOD = re.compile(
    r"period|interval|_step$|layer_freq|pattern|every|layer_group_size|layer_switch|per_.*block$"
)
_HARMLESS = re.compile(r"offset|recompute|parallel")
# A list with an entry for each layer overrides the rules that it was made from.
_OVERRIDES = {
    "layer_types": re.compile(
        r"window|(attn|attention)_(every|interval)|layer_(group_size|switch)"
    ),
    "mlp_layer_types": re.compile(r"dense|moe_layer|sparse_step"),
    "moe_layers": re.compile(r"interleave_moe"),
    "no_rope_layers": re.compile(r"no_rope"),
}
# In these, every layer has the window. In others, which do may be left to the architecture.
_UNIFORM_WINDOW = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")


class Taken(NamedTuple):
    """A layer of the output."""

    config: Config  # of the model that it is from
    number: int  # in that model
    kind: frozenset[str]  # the names of its tensors


class _Unfit(Exception):
    """A setting cannot describe the new order."""


def main_count(config: Config, stored: int) -> int:
    text = configs.text_part(config)
    stated = text.get("num_hidden_layers")
    predicts = any(value for key, value in text.items() if _PREDICTORS.search(key))
    return stated if predicts and isinstance(stated, int) and stated < stored else stored


def relayered(own: Sequence[Taken], layers: Sequence[Taken], label: str) -> Config:
    """The config of a model whose layers are `own`, for `layers` in their place."""
    config = own[0].config
    section = next(iter(configs.text_sections(config)), "")

    def viewed(view: Callable[[Config], Config]) -> tuple[list[Taken], list[Taken]]:
        views = {id(layer.config): layer.config for layer in (*own, *layers)}
        views = {key: view(whole.get(section) or whole) for key, whole in views.items()}
        old, new = ([x._replace(config=views[id(x.config)]) for x in xs] for xs in (own, layers))
        return old, new

    in_place = [layer.number for layer in layers] == list(range(len(own)))
    try:
        try:
            if not in_place and _hides_windows(config.get(section) or config):
                raise _Unfit("sliding_window")
            settings = _rewritten(*viewed(lambda text: text))
        except _Unfit as unfit:
            if not re.search("window|interval|every|interleave|group|switch", str(unfit)):
                raise
            settings = _rewritten(*viewed(_spelled_out))
    except _Unfit as unfit:
        raise MismatchError(
            f"the config of {label} cannot describe these slices, because of {unfit}. Choose layer "
            "ranges that leave each kind of layer where that puts it"
        ) from None
    if not section:
        return settings
    # Some configs repeat the language model's settings at the top.
    repeated = {
        k: v for k, v in settings.items() if k in config and config[k] == config[section].get(k)
    }
    return {**config, **repeated, section: settings}


def _hides_windows(config: Config) -> bool:
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    known = config.get("layer_types") or config.get("model_type", "mistral") in _UNIFORM_WINDOW
    return bool(windowed and not known)


def _spelled_out(config: Config) -> Config:
    """With the lists that transformers makes from the rules, and from its own defaults."""
    try:
        from transformers import AutoConfig
    except ImportError:
        raise MissingPackageError(
            "which layers of this model have which attention is decided by its architecture. To "
            "slice it, pip install transformers"
        ) from None
    full: Config = {}
    with suppress(Exception):  # whatever it makes of an architecture that it does not know
        full = AutoConfig.for_model(**copy.deepcopy(dict(config))).to_dict()
    return {**config, **{key: full[key] for key in _OVERRIDES if full.get(key)}}


def _rewritten(own: Sequence[Taken], layers: Sequence[Taken]) -> Config:
    config, count = own[0].config, len(own)
    result, rules = dict(config), []
    counts = [key for key, value in config.items() if _COUNT.fullmatch(key) and value == count]
    if not counts and len(layers) != count and "model_type" in config:
        raise _Unfit(f"its count of layers, which is not the {count} that are stored")
    result.update(dict.fromkeys(counts, len(layers)))
    for key, value in config.items():
        if key in counts or _PREDICTORS.search(key) or _NOT_BY_LAYER.search(key):
            continue
        try:
            if rule := _rule(key, value, own, layers):
                rules.append(rule[0])
                result[key] = rule[1]
        except _Unfit:
            overridden = any(config.get(name) and by.search(key) for name, by in _OVERRIDES.items())
            if not overridden and (key != "max_window_layers" or config.get("use_sliding_window")):
                raise _Unfit(f"{key} = {value!r:.60}") from None
    if "attention_types" in config:  # GPT-Neo states its list a second time
        result["attention_types"] = [[result.get("attention_layers"), 1]]
    # Layers may differ by a rule that is in the code alone, such as one for the first.
    explained: dict[str, frozenset[str]] = {}
    if any(explained.setdefault(str([r(x) for r in rules]), x.kind) != x.kind for x in own):
        for number, layer in enumerate(layers):
            if odd := layer.kind ^ own[min(number, count - 1)].kind:
                raise _Unfit(f"{min(odd).lstrip('.')!r}, which only some layers have")
    return result


def _rule(
    key: str, value: Any, own: Sequence[Taken], layers: Sequence[Taken]
) -> tuple[Callable[[Taken], Any], Any] | None:
    """What a setting says of a layer, and its new value; None if it says nothing of layers."""
    count = len(own)

    def stated(layer: Taken) -> Any:
        found = layer.config.get(key)
        return found if type(found) is type(value) and (found or not _PERIOD.search(key)) else value

    def entry(layer: Taken) -> Any:
        entries = stated(layer) or value
        return entries[layer.number % len(entries)]

    def leads(layer: Taken) -> bool:
        return layer.number <= stated(layer) - ("end_index" not in key)

    def phase(layer: Taken) -> tuple[bool, ...]:
        period, offset = stated(layer), layer.config.get(key.replace("period", "offset"))
        special = [offset] if "period" in key and offset is not None else [0, period - 1]
        return tuple(layer.number % period == place for place in special)

    def is_listed(layer: Taken) -> bool:
        return layer.number in stated(layer)

    def overrides(layer: Taken) -> Any:
        return {int(number): found for number, found in stated(layer).items()}.get(layer.number)

    moved = [own[0]._replace(number=number) for number in range(len(layers))]
    if isinstance(value, list) and _NUMBERS.search(key) and _are_numbers(value):
        return is_listed, [number for number, layer in enumerate(layers) if is_listed(layer)]
    if isinstance(value, dict) and "layer" in key and all(map(str.isdecimal, value)):
        width = max(map(len, value), default=1)
        return overrides, {
            f"{n:0{width}}": overrides(x) for n, x in enumerate(layers) if overrides(x)
        }
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
    if (
        is_sequence
        and value
        and (len(value) == count or re.search("layer|block_types|pattern", key))
    ):
        entries = [*map(entry, layers), *value[count:]]
        if re.search("source|share|index", key) and "limit" not in key and entries != list(value):
            raise _Unfit  # its layers refer to one another
        return entry, "".join(entries) if isinstance(value, str) else entries
    if type(value) is int and (_LEADING.search(key) or ("end_index" in key and value >= 0)):
        flags = [*map(leads, layers)]
        if flags != sorted(flags, reverse=True) or "loop" in key:
            raise _Unfit
        return leads, sum(flags) - ("end_index" in key)
    if type(value) is int and value > 0 and _PERIOD.search(key):
        if [*map(phase, layers)] != [*map(phase, moved)]:
            raise _Unfit
        return phase, value
    unknown = (
        "layer_idx" in key if value is True else type(value) is int and value > 0 and "layer" in key
    )
    if unknown and not _HARMLESS.search(key) and [x.number for x in layers] != list(range(count)):
        raise _Unfit
    return None


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) is int for value in values) and values == sorted(set(values))
