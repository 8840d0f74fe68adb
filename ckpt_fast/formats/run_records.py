"""What a training checkpoint records of itself: when it was saved, and how good it was."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpt_fast.errors import CheckpointError
from ckpt_fast.formats import dcp, directories, ranks, trainer_folders
from ckpt_fast.formats.pickles import attributes
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import number_in, outline
from ckpt_fast.formats.weight_files import kind, read_weights
from ckpt_fast.storage.files import read_json_object
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.remote import open_file

RECIPE_KEY = "ckpt_fast.recipe"
LOWER_IS_BETTER = r"loss|err(or)?|[wc]er|ppl|perplexity|mae|r?mse|fid|nll"
HIGHER_IS_BETTER = (
    r"acc(uracy)?|top\d|prec\d|f1|bleu|rouge\w*|map\d*|m?iou|dice|auc|psnr|fitness|reward"
)
METRIC = re.compile(
    rf"(?<![a-z])(?:({LOWER_IS_BETTER})|{HIGHER_IS_BETTER})(?![a-z])", re.IGNORECASE
)

_CLOCKS = {
    "epoch": ("epoch", "cur_epoch", "current_epoch", "ss_epoch"),
    "step": (
        *("global_step", "global_steps", "batch_idx_train", "num_updates", "ss_steps"),
        *("step", "steps", "iteration", "iter", "iter_num"),
    ),
}
_PROGRESS = (
    "train_state",
    "meta",
    "extra_state",
    "training_info",
    "app",
)  # dicts that may hold those


@dataclass
class Record:
    clocks: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    watched: str | None = None  # the metric that the run went by, after "min:" or "max:" if it says
    made_of: int = 0  # how many checkpoints we made it from


def record_of(path: Path, thorough: bool) -> Record:
    """Only if `thorough` is a sharded checkpoint's index read, which takes long."""
    record = Record()
    # One that cannot be read is reported if it is chosen.
    with suppress(CheckpointError), understood(path):
        if not path.is_dir():
            _read_file(path, path, record)
        else:
            listed = Listing(path)
            folder = next(iter(trainer_folders.model_folders(listed)), "")
            names = listed.files(folder)
            weights = [
                name for name in names if directories.is_standard(name) and ".index" not in name
            ]
            weights += [name for name in names if name.endswith(ranks.ZERO_MODEL) and thorough]
            if len(own := [*filter(directories.is_whole_checkpoint, names)]) == 1:
                weights += own
            if trainer_folders.is_lightnings(listed, folder):
                _read_file(path / folder / trainer_folders.LIGHTNING_STATE, path / folder, record)
            elif weights and not trainer_folders.is_distributed(listed, folder):
                _read_file(file := path / folder / weights[0], file, record)
            elif thorough and trainer_folders.is_distributed(listed, folder):
                _read_entries((index := dcp.Index(path / folder)).content, index.number, record)
        if path.is_dir() or directories.stands_for_directory(path.name):
            _read_trainer_state(path if path.is_dir() else path.parent, record)
    return record


def _read_file(path: Path, checkpoint: Path, record: Record) -> None:
    if (found := kind(file := open_file(path))) == "safetensors":
        entries: dict[str, Any] = {}
        for key, text in (metadata := read_weights(file, None).metadata).items():
            with suppress(ValueError):
                entries[key] = json.loads(text) if len(text) < 1000 else None
        recipe: str | bytes = metadata.get(RECIPE_KEY, "")
    elif found != "index":
        archive = Archive(file)
        recipe, entries = archive.recipe, outline(archive.content, 4)
    else:
        return
    record.made_of = len(json.loads(recipe or "{}").get("inputs", ()))
    if isinstance(entries, Mapping):
        _read_entries(entries, number_in, record)
        _read_monitors(entries, checkpoint, record)


def _read_entries(
    entries: Mapping[Any, Any], number: Callable[[Any], float | None], record: Record
) -> None:
    levels = [entries, *(own for key in _PROGRESS if isinstance(own := entries.get(key), Mapping))]
    for clock, keys in _CLOCKS.items():
        values = (number(level[key]) for level in levels for key in keys if key in level)
        if (
            value := next((own for own in values if own is not None and own >= 0), None)
        ) is not None:
            record.clocks[clock] = value
    levels += [
        own for key in ("metrics", "train_metrics") if isinstance(own := entries.get(key), Mapping)
    ]
    for key, entry in ((str(key), own) for level in levels for key, own in level.items()):
        is_metric = METRIC.search(key) and not re.search("best|scale|weight|bias|^ss_", key)
        if is_metric and (value := number(entry)) is not None:
            record.metrics[key] = value


def _read_monitors(entries: Mapping[Any, Any], checkpoint: Path, record: Record) -> None:
    """Those of Lightning and NeMo, timm, and ultralytics."""
    callbacks = entries.get("callbacks")
    for key, state in callbacks.items() if isinstance(callbacks, Mapping) else ():
        if isinstance(state, Mapping) and isinstance(name := state.get("monitor"), str):
            mode = re.search("'mode': '(min|max)'", str(key))
            record.watched = record.watched or (f"{mode[1]}:{name}" if mode else name)
            # Its current_score is that of whichever file it saved last.
            for saved, value in (state.get("best_k_models") or {}).items():
                within = str(saved).removeprefix(str(state.get("dirpath"))).replace("\\", "/")
                if str(checkpoint).endswith(within) and (score := number_in(value)) is not None:
                    record.metrics[name] = score
    if (score := number_in(entries.get("metric"))) is not None:
        record.watched = str(attributes(entries.get("args")).get("eval_metric", "metric"))
        record.metrics[record.watched] = score
    if "fitness" in record.metrics:
        record.watched = record.watched or "fitness"


def _read_trainer_state(folder: Path, record: Record) -> None:
    state = read_json_object(folder / "trainer_state.json")
    if (step := number_in(state.get("global_step"))) is None:
        return
    record.clocks = {"step": step}
    logged: dict[str, dict[float, float]] = {}
    # An evaluation before the first step never counts as the best.
    for entry in (own for own in state.get("log_history") or () if own.get("step")):
        for key, value in entry.items():
            if key not in ("step", "epoch") and number_in(value) is not None:
                logged.setdefault(key, {})[entry["step"]] = value
    record.metrics.update({key: own[step] for key, own in logged.items() if step in own})
    record.watched = _metric_in_arguments(folder) or _metric_with_best(state, logged)


def _metric_in_arguments(folder: Path) -> str | None:
    with suppress(CheckpointError), understood(folder):
        arguments = attributes(Archive(open_file(folder / "training_args.bin")).content)
        if name := arguments.get("metric_for_best_model"):
            mode = "max" if arguments["greater_is_better"] else "min"
            return f"{mode}:eval_{name.removeprefix('eval_')}"
    return None


def _metric_with_best(
    state: Mapping[str, Any], logged: Mapping[str, Mapping[float, float]]
) -> str | None:
    """The state keeps the best value, but not the name of its metric, or which way is better."""
    if (best := state.get("best_metric")) is None:
        return "eval_loss" if "eval_loss" in logged else None
    step = state.get("best_global_step")
    found = [
        (key, [mode for mode, pick in (("min:", min), ("max:", max)) if pick(own.values()) == best])
        for key, own in logged.items()
        if key.startswith("eval_") and own.get(step or -1, best) == best and best in own.values()
    ]
    if len(found) != 1:
        return None
    [(name, modes)] = found
    return modes[0] + name if len(modes) == 1 else name


def reported_in(folder: Path) -> dict[float, dict[str, float]]:
    """By epoch: ESPnet keeps the metrics of all in the file that it resumes from."""
    with suppress(CheckpointError), understood(folder):
        epochs = Archive(open_file(folder / "checkpoint.pth")).content["reporter"]["stats"]
        return {
            epoch: {
                f"valid.{k}": n
                for k, v in own.get("valid", {}).items()
                if (n := number_in(v)) is not None
            }
            for epoch, own in epochs.items()
        }
    return {}
