"""Reading and changing a model's config, with the configs that are nested in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import encode_json

Config: TypeAlias = Mapping[str, Any]

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


def edited(
    model: Checkpoint, edit: Callable[[Config], Config], file: str = "config.json"
) -> Checkpoint:
    """A model that lacks the file, or that the edit does not change, keeps its own bytes."""
    config = model.config if file == "config.json" else model.origin.settings(file)
    if not config or (changed := edit(config)) == config:
        return model
    return model.with_files({file: encode_json(changed)})


def text_sections(config: Config) -> list[str]:
    """The keys under which a config nests its language model's settings."""
    return [name for name in _TEXT_SECTIONS if isinstance(config.get(name), dict)]


def text_part(config: Config) -> Config:
    """The language model's settings, over those of the whole."""
    sections = (config[name] for name in text_sections(config))
    return {**config, **next(sections, {})}


def with_text_settings(config: Config, settings: Config) -> Config:
    """Each setting is changed where it is stated: at the top, for the language model, or both."""
    sections = text_sections(config)
    return {
        key: with_text_settings(value, settings) if key in sections else settings.get(key, value)
        for key, value in config.items()
    }


def throughout(config: Config, edit: Callable[[Config], Config]) -> Config:
    return {
        key: throughout(value, edit)
        if isinstance(value, dict) and key.endswith("_config") and key != "quantization_config"
        else value
        for key, value in edit(config).items()
    }


def without(config: Config, *keys: str) -> Config:
    return throughout(config, lambda own: {k: v for k, v in own.items() if k not in keys})
