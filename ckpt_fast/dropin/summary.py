"""Counts and short reports about models, checkpoints and configs."""

from __future__ import annotations

import heapq
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckpt_fast.errors import CheckpointError, FormatError, OutputExistsError, file_errors, printable
from ckpt_fast.formats.csv_text import write_csv
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import PathLike, SourceFile, kind_of, read_json

if TYPE_CHECKING:
    import torch

_MIB = 1024**2


def _parameter_counts(parameters: Sequence[torch.Tensor]) -> tuple[int, int]:
    """How many there are, and how many are trainable."""
    counts = [parameter.numel() for parameter in parameters]
    return sum(counts), sum(count for count, p in zip(counts, parameters) if p.requires_grad)


def summarize_model(model: torch.nn.Module) -> dict[str, Any]:
    """Despite its name, "trainable_ratio(%)" runs from 0 to 1; callers depend on that."""
    parameters = list(model.parameters())
    total, trainable = _parameter_counts(parameters)
    size = sum(tensor.numel() * tensor.element_size() for tensor in (*parameters, *model.buffers()))
    return {
        "total_params": total,
        "trainable_params": trainable,
        "trainable_ratio(%)": trainable / total if total else 0,
        "model_size_mb(MB)": size / _MIB,
    }


def load_model_summary(path: PathLike) -> dict[str, Any]:
    """Print and return a checkpoint's counts and first five tensors, from its headers."""
    catalog = Checkpoint.of_part(path, "stream").catalog
    total, examples = int(catalog.counts.sum()), catalog.names[:5]
    lines = [
        f"Total parameters: {total:,}",
        f"Number of tensors: {len(catalog):,}",
        "First tensors:",
    ]
    lines += [
        f"  {printable(name)}: {list(shape)}" for name, shape in zip(examples, catalog.shapes)
    ]
    lines += [
        f"Embedding: {printable(name)}: {list(shape)}"
        for name, shape in zip(catalog.names, catalog.shapes)
        if "embedding" in name
    ]
    print("\n".join(lines))
    return {"total_params": total, "num_tensors": len(catalog), "example_keys": examples}


def get_top_layers(
    state_dict: Mapping[str, Any], total_params: int, top_k: int = 5
) -> list[dict[str, Any]]:
    """The largest tensors; among equals, the earlier."""
    if isinstance(state_dict, Checkpoint):
        shapes = state_dict.shapes
    else:
        shapes = {
            name: value.shape for name, value in state_dict.items() if hasattr(value, "shape")
        }
    counts = dict(zip(shapes, map(math.prod, shapes.values())))
    return [
        {
            "name": name,
            "shape": list(shapes[name]),
            "params": counts[name],
            "percent": round(counts[name] / total_params * 100, 2) if total_params else 0.0,
        }
        for name in heapq.nlargest(top_k, counts, key=counts.__getitem__)
    ]


def export_top_layers_to_csv(
    top_layers: Sequence[Mapping[str, Any]], output_path: PathLike
) -> None:
    path = locations.writable(output_path)
    with suppress(FileNotFoundError, FormatError):
        if kind_of(SourceFile.open(path)):
            raise OutputExistsError(
                f"{output_path} is part of a checkpoint; give the CSV another name"
            )
    rows = [(row["name"], list(row["shape"]), row["params"], row["percent"]) for row in top_layers]
    with file_errors(path), open(path, "w", encoding="utf-8", newline="") as stream:
        write_csv(stream, [("name", "shape", "params", "percent"), *rows])
    print(f"Top layers written to {printable(os.fspath(output_path))}")


def load_config(path: PathLike) -> dict[str, Any]:
    """A JSON object; for a missing or invalid file, it prints why and gives an empty dict."""
    try:
        config = read_json(path)
    except CheckpointError as error:
        print(f"Could not load the config: {printable(error)}")
        return {}
    if not isinstance(config, dict):
        print(f"Could not load the config: {printable(path)} does not hold a JSON object")
        return {}
    return config


def print_config(config: Mapping[str, Any]) -> None:
    if not config:
        print("The config is empty.")
        return
    pairs = [(printable(key), printable(value)) for key, value in config.items()]
    width = max(len(key) for key, _ in pairs)
    print("\n".join(["Model config:", *(f"{key:{width}} : {value}" for key, value in pairs)]))


def print_trainable_parameters(model: torch.nn.Module) -> None:
    total, trainable = _parameter_counts(list(model.parameters()))
    share = 100 * trainable / total if total else 0.0
    print(f"trainable params: {trainable} || all params: {total} || trainable%: {share}")


def print_memory_usage() -> None:
    import torch

    print(f"memory_allocated: {torch.cuda.memory_allocated() / _MIB} MB")
