"""What a recipe's output says of itself: the recipe, and a model card. Neither has a local path."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_fast.arguments import typed
from ckpt_fast.formats import hub, side_files
from ckpt_fast.methods.registry import METHODS
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.recipes.recipe_fields import Recipe
from ckpt_fast.storage import urls

_NUMERIC = ("parameters", "layer_range", "pad_to_multiple_of", "force", "token_id")
_NAMES = (
    *("model", "models", "sources", "base_model", "path", "lora", "name"),
    *("tokenizer_source", "source", "chat_template"),
)


def as_saved(documents: Sequence[Any], shown: Callable[[str], str]) -> list[Any]:
    """As plain data, with numbers in place of their text, and each model's name as it is `shown`."""

    def saved(value: Any, key: str, numeric: bool) -> Any:
        numeric = (numeric or key in _NUMERIC) and key != "filter"
        if isinstance(value, Mapping):
            return {name: saved(inner, name, numeric) for name, inner in value.items()}
        if isinstance(value, list):
            return [saved(inner, key, numeric) for inner in value]
        if numeric:
            stops = value.split(":") if isinstance(value, str) else []
            return [*map(typed, stops)] if stops[1:] else typed(value)
        if key in _NAMES and isinstance(value, str | os.PathLike) and "{" not in os.fspath(value):
            return "+".join(
                map(shown, map(urls.shown, urls.parts_of(os.fspath(value).removeprefix("model:"))))
            )
        return value

    return json.loads(json.dumps(saved(list(documents), "", False), default=str))


def without_root(name: str) -> str:
    """A relative path stays, so that the saved recipe runs again where the first did."""
    return Path(name).name if os.path.isabs(name) or name.startswith("~") else name


def as_yaml(documents: Sequence[Any]) -> str:
    import yaml

    return str(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True))


def card(
    documents: Sequence[Any],
    recipes: Sequence[Recipe],
    find: Callable[[str], object],
    seed: int,
    model: Checkpoint,
) -> bytes:
    """`find` gives a name's source. Only models on the Hub can be linked to."""
    stages = {own.name for own in recipes}

    def source_of(name: str) -> str:
        return source if name not in stages and isinstance(source := find(name), str) else ""

    def shown(name: str) -> str:
        source = source_of(name)
        return (
            name if source.startswith(hub.PREFIX) else hub.repository_of(source) or Path(name).name
        )

    parts = (part for own in recipes for name in own.models for part in urls.parts_of(name))
    hub_ids = dict.fromkeys(filter(None, (hub.repository_of(source_of(part)) for part in parts)))
    draws = any(METHODS[own.method].draws for own in recipes)
    data = {"base_model": list(hub_ids), "base_model_relation": "merge"} if hub_ids else {}
    data |= {"library_name": "transformers"} if "model_type" in model.config else {}
    recipe = as_yaml(as_saved(documents, shown))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    links = "".join(f"- [{name}](https://huggingface.co/{name})\n" for name in hub_ids)
    command = "ckpt-fast merge mergekit_config.yml merged" + f" --seed {seed}" * draws
    sections = [
        f"---\n{as_yaml([{**data, 'tags': ['merge', 'mergekit', 'ckpt_fast']}])}---\n",
        "# Merged model\n\nckpt_fast made this model from the recipe below.\n",
        *[f"## Models\n\n{links}"] * bool(links),
        f"## Recipe\n\n{fence}yaml\n{recipe}{fence}\n\nTo make it again:\n\n```sh\n{command}\n```\n",
    ]
    return side_files.signed("\n".join(sections).encode())
