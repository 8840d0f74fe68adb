"""A result, and the config, metadata and side files that are true of it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.errors import ArgumentError
from ckpt_fast.formats import side_files
from ckpt_fast.formats.run_records import RECIPE_KEY
from ckpt_fast.formats.sources import Origin, relative_names
from ckpt_fast.models import configs, precision, quantized, ties, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.configs import Config
from ckpt_fast.storage.listing import join
from ckpt_fast.tensors.catalog import Catalog, Expression
from ckpt_fast.tensors.expressions import rounded

RECIPE_VERSION = 1
SAVED_RECIPE, CARD = "mergekit_config.yml", "README.md"
MAX_DEPTH = 100

# kohya's "ss_" hashes are of the base model and the training data, which stay what they were.
_STALE = re.compile(r"^(?!ss_).*(hash|sha\d|md5|blake|checksum)", re.IGNORECASE)


class Result(Checkpoint):
    """Tensors that are yet to be computed. As a source, it is what a save would write."""

    def __init__(
        self,
        tensors: Catalog,
        model: Checkpoint,
        recipe: Mapping[str, Any],
        notes: Sequence[str] = (),
        dtype: Dtype | None = None,
        review: Callable[[Dtype | None], None] | None = None,
    ) -> None:
        self.tensors = tensors  # each is a plan's, or gathered from those
        self.model = ties.true_of(model, tensors)  # whose side files it takes
        self.recipe = recipe  # saved in the metadata
        self.notes = list(notes)  # what was renamed, kept, left out or in conflict
        self.dtype = dtype  # of its floats, unless a sink is given another
        self._review = review
        self.conversion = model.conversion

    def review(self, dtype: Dtype | None) -> None:
        """Warn of what the dtype that is about to be used would lose."""
        if self._review:
            self._review(dtype)

    def saved_as(self, dtype: Dtype | None) -> Result:
        return Result(
            self.tensors, self.model, self.recipe, self.notes, dtype or self.dtype, self._review
        )

    def output_dtypes(self, dtype: Dtype | None, sparing: bool = True) -> Ints:
        codes = precision.sparing(self.tensors, dtype) if sparing else self.tensors.cast(dtype)
        if dtype is not None:
            quantized.check_cast(self.model, self.tensors, codes)
        return codes

    def as_in_memory(self, codes: Ints) -> tuple[Catalog, Ints]:
        """The tensors in some dtypes, laid out as their model was before it was converted."""
        live = self.conversion and self.conversion.reverted(self.tensors, codes)
        return (self.tensors, codes) if live is None else (live, live.dtypes)

    @cached_property
    def catalog(self) -> Catalog:  # type: ignore[override]
        _check_depth(self.tensors)
        self.review(self.dtype)
        catalog, codes = self.tensors, self.output_dtypes(self.dtype)
        if (codes != catalog.dtypes).any():
            catalog = rounded(catalog, codes)
        return replace(catalog, metadata=self.saved_metadata(), key=None)

    @cached_property
    def origin(self) -> Origin:  # type: ignore[override]
        inputs = ", ".join(self.recipe.get("inputs", ()))
        name = f"{self.recipe['method']}({inputs:.200})"
        origin = self.described(self.output_dtypes(self.dtype), self.dtype).origin
        # A recipe and its card are not true of what is made from its result.
        edits = {
            **origin.edits,
            **({SAVED_RECIPE: None, CARD: None} if SAVED_RECIPE in origin.edits else {}),
        }
        return replace(
            origin, label=name, name=name, edits=edits, repeats=(), named=(), module=None
        )

    def saved_metadata(self) -> dict[str, str]:
        inherited = {k: v for k, v in self.model.catalog.metadata.items() if not _STALE.search(k)}
        record = json.dumps({"version": RECIPE_VERSION, **self.recipe}, sort_keys=True)
        # MLX's convolutions have their axes in another order, and its loaders go by this tag.
        kind = "mlx" if inherited.get("format") == "mlx" else "pt"
        return {**inherited, "format": kind, RECIPE_KEY: record}

    def described(self, codes: Ints, asked: Dtype | None) -> Checkpoint:
        """The model, with configs that are true of the tensors in these dtypes."""
        own, output = self.model.catalog, replace(self.tensors, dtypes=codes)
        model = quantized.true_of(self.model, output)
        if (size := vocabulary.size(output)) and size != vocabulary.size(own):
            model = configs.edited(
                model, lambda c: configs.with_text_settings(c, {"vocab_size": size})
            )
        dtype = asked or precision.commonest(codes, output.counts)
        # A module may have been cast since its config was written.
        changed = dtype is not precision.commonest(precision.natural(own), own.counts)
        changed |= bool(asked) or own.is_lazy or not model.origin.files
        # transformers cannot build a model in fp8; it widens such weights to the config's dtype.
        names = ("dtype", "torch_dtype") if changed and dtype.bits > dtypes.E4M3.bits else ()

        def edit(config: Config) -> Config:
            # The output's weights have a standard name, whatever the model's had.
            return {
                key: str(dtype) if key in names else value
                for key, value in config.items()
                if key != "transformers_weights"
            }

        for folder in model.origin.stems or [""]:
            model = configs.edited(
                model, lambda config: configs.throughout(config, edit), join(folder, "config.json")
            )
        return model


def _check_depth(tensors: Catalog) -> None:
    level = tensors.stores
    for _ in range(MAX_DEPTH):
        if not (
            level := [
                *{
                    id(s): s for own in level if isinstance(own, Expression) for s in own.stores
                }.values()
            ]
        ):
            return
    raise ArgumentError(
        f"a chain may be about {MAX_DEPTH} stages deep. Save a stage, or take its "
        "state_dict(), and go on from that"
    )


def files_of(model: Checkpoint) -> dict[str, bytes | Path]:
    """All that goes into a directory beside the weights."""
    origin = model.origin
    files: dict[str, bytes | Path | None] = {}
    if origin.directory is not None:
        read = relative_names(origin.files, origin.directory)
        files.update(side_files.side_files(origin.directory, read))
        if origin.stems.get("") != "adapter_model":
            files["adapter_config.json"] = None  # transformers would look for its adapter
    for name, content in origin.edits.items():
        is_config = isinstance(content, bytes) and name.endswith("config.json")
        files[name] = side_files.without_token(content) if is_config else content  # type: ignore[arg-type]
    return {name: content for name, content in sorted(files.items()) if content is not None}
