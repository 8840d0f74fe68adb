"""Everything about an output besides its tensors: config, tokenizer and metadata."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype
from ckpt_fast.formats.side_files import side_files
from ckpt_fast.formats.sources import relative_names
from ckpt_fast.models import embeddings
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import encode_json, read_json_object

RECIPE_KEY = "ckpt_fast.recipe"
RECIPE_VERSION = 1

# kohya's "ss_" hashes are of the base model and the training data, which stay what they were.
_STALE = re.compile(r"^(?!ss_).*(hash|sha\d|md5|blake|checksum)", re.IGNORECASE)

Config = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Template:
    """The model that an output resembles, and how the output differs from it."""

    model: Checkpoint
    untie: bool = False
    dequantized: bool = False
    edit_config: Callable[[Config], Config] | None = None
    # Replace or add to the model's own side files; None removes one.
    files: Mapping[str, bytes | Path | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.untie:
            embeddings.check_untiable(self.model)

    @property
    def ties_head(self) -> bool:
        """Whether a loader of the output makes the head from the embedding."""
        return not self.untie and embeddings.says_tied(self.model.config)

    def metadata(self, recipe: Mapping[str, Any]) -> dict[str, str]:
        inherited = {
            key: value
            for key, value in self.model.metadata.items()
            if not _STALE.search(key) and not (self.dequantized and "quantization" in key)
        }
        record = json.dumps({"version": RECIPE_VERSION, **recipe}, sort_keys=True)
        # MLX's convolutions have their axes in another order, and its loaders go by this tag.
        kind = "mlx" if inherited.get("format") == "mlx" else "pt"
        return {**inherited, "format": kind, RECIPE_KEY: record}

    def side_files(self, new_dtype: Dtype | None) -> dict[str, bytes | Path]:
        """`new_dtype` is what the weights became, if they changed."""
        origin = self.model.origin
        files: dict[str, bytes | Path | None] = {}
        if origin.directory is not None:
            files.update(
                side_files(origin.directory, relative_names(origin.files, origin.directory))
            )
            if origin.stems.get("") != "adapter_model":
                files["adapter_config.json"] = None  # transformers would look for its adapter
        elif origin.config:
            files["config.json"] = encode_json(origin.config)
            files["generation_config.json"] = origin.generation_config
        for name in [os.path.join(folder, "config.json") for folder in origin.stems or [""]]:
            if (found := files.get(name)) is not None:
                config = read_json_object(found)
                updated = self._updated(config, new_dtype)
                if name == "config.json":
                    updated = embeddings.untied(updated) if self.untie else updated
                    updated = self.edit_config(updated) if self.edit_config else updated
                if updated != config:
                    files[name] = encode_json(updated)
        if self.dequantized:
            files["hf_quant_config.json"] = None
        files.update(self.files)
        return {name: content for name, content in sorted(files.items()) if content is not None}

    def _updated(self, config: Config, new_dtype: Dtype | None) -> Config:
        # The output's weights have a standard name, whatever the model's had.
        stale = ("transformers_weights", *["quantization_config"] * self.dequantized)
        config = {key: value for key, value in config.items() if key not in stale}
        # transformers cannot build a model in fp8; it widens such weights to the config's dtype.
        if new_dtype is not None and new_dtype.bits > dtypes.E4M3.bits:
            config = _with_dtype(config, str(new_dtype))
        return config


def _with_dtype(config: Config, dtype: str) -> Config:
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else _with_dtype(value, dtype)
        if isinstance(value, dict) and key.endswith("_config") and key != "quantization_config"
        else value
        for key, value in config.items()
    }
