"""Differences between checkpoints' configs, tokenizers and chat templates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_fast.errors import listing
from ckpt_fast.formats import directories
from ckpt_fast.models import vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.listing import Listing, join

# These say how a model was saved or is to be run, not what it is.
_INCIDENTAL = {
    *("transformers_version", "transformers.js_config", "dtype", "torch_dtype", "use_cache"),
    *("quantization_config", "gradient_checkpointing", "initializer_range", "tie_word_embeddings"),
}
_PREPARATIONS = (
    *("preprocessor_config.json", "processor_config.json", "config_sentence_transformers.json"),
)
_SECTIONS = ("_config", "_processor", "_extractor")
_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Conflict(NamedTuple):
    file: str
    setting: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        if self.setting == "chat_template":
            ours, theirs = self.ours and "one", self.theirs and ("another" if self.ours else "one")
            return f"chat template: {ours or 'none'} against {theirs or 'none'}"
        return f"{self.file} {self.setting}: {self.ours!r:.60} against {self.theirs!r:.60}"


def conflict_notes(
    model: Checkpoint, inputs: Sequence[Checkpoint], whose: str = "", by_token: bool = False
) -> list[str]:
    """How the inputs differ from the model whose side files the output takes.

    With `by_token`, they were meant to differ in their vocabularies.
    """
    notes: dict[str, str] = {}
    whose = whose or f"the config and tokenizer of {model.label}"
    for other in (other for other in inputs if other.origin != model.origin):
        if found := [
            c for c in conflicts(model, other) if not by_token or "vocab_size" not in c.setting
        ]:
            details = listing([str(conflict) for conflict in found], 12)
            notes.setdefault(
                details,
                f"the output takes {whose} (choose with like=, --like, or a recipe's "
                f"tokenizer_source). Those of {other.label} differ:{details}",
            )
        if not by_token and (problem := vocabulary.disagreement(model, other)):
            notes.setdefault(problem.partition("disagree")[2], problem)
    return list(notes.values())


def conflicts(a: Checkpoint, b: Checkpoint) -> list[Conflict]:
    found = list(_differences("config.json", a.config, b.config))
    if a.origin.directory is None or b.origin.directory is None:
        return found
    for name, chosen in (
        ("generation_config.json", dict),
        ("tokenizer_config.json", _special_tokens),
    ):
        found += _differences(name, chosen(_side_file(a, name)), chosen(_side_file(b, name)))
    for name in _other_configs(a.origin.directory):
        found += _differences(name, _side_file(a, name), _side_file(b, name))
    ours, theirs = chat_template(a), chat_template(b)
    if ours != theirs and all(_side_file(model, "tokenizer_config.json") for model in (a, b)):
        found.append(Conflict("tokenizer_config.json", "chat_template", ours, theirs))
    return found


def _other_configs(directory: Path) -> list[str]:
    """How inputs are prepared, and the settings of each component of a pipeline."""
    files = Listing(directory)
    return [directories.PIPELINE, *_PREPARATIONS] + [
        join(folder, name)
        for folder in directories.declared_folders(files)
        for name in files.files(folder)
        if name.endswith("config.json") and name != "tokenizer_config.json"
    ]


def chat_template(checkpoint: Checkpoint) -> Any:
    if text := checkpoint.origin.read("chat_template.jinja"):
        return text.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    return _side_file(checkpoint, "tokenizer_config.json").get("chat_template")


def _side_file(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    settings = checkpoint.origin.settings(name)
    # Older schedulers leave out this default, and a model that predicts otherwise does not blend.
    if "beta_schedule" in settings:
        return {"prediction_type": "epsilon", **settings}
    return settings


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    tokens = {name: config[name] for name in _TOKENS if name in config}
    return {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items()}


def _differences(
    file: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str = ""
) -> Iterator[Conflict]:
    """A setting that only one side spells out is most likely at its default, and is passed over."""
    for key, value in ours.items():
        if key not in theirs or key in _INCIDENTAL or key.startswith("_") or value == theirs[key]:
            continue
        if isinstance(value, dict) and isinstance(theirs[key], dict) and key.endswith(_SECTIONS):
            yield from _differences(file, value, theirs[key], f"{prefix}{key}.")
        else:
            yield Conflict(file, prefix + key, value, theirs[key])
