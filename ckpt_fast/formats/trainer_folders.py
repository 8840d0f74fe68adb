"""Finds the model within a trainer's checkpoint, which may keep it in a folder of its own."""

from __future__ import annotations

import re
from pathlib import Path

from ckpt_fast.errors import FormatError, listing
from ckpt_fast.formats import directories, ranks
from ckpt_fast.storage.listing import Listing, join

_NOT_THE_MODEL = re.compile(
    r"optim|sched|scaler|rng|context$|huggingface$|lora_adapter$|tmp|onnx|original$"
)
_DEPTH = 2
LIGHTNING_STATE = "meta.pt"  # all of a sharded checkpoint but its weights and optimizers


def is_distributed(files: Listing, folder: str = "") -> bool:
    return (
        any(name.endswith(".distcp") for name in files.files(folder))
        or (files.directory / folder / ".metadata").is_file()
    )


def is_lightnings(files: Listing, folder: str = "") -> bool:
    return files.has(join(folder, LIGHTNING_STATE)) and is_distributed(files, folder)


def has_model(files: Listing, folder: str = "") -> bool:
    """Directly inside the folder."""
    names = files.files(folder)
    weights = (
        n
        for n in names
        if directories.is_readable(n.removesuffix(".index.json"))
        and not directories.is_training_state(n)
    )
    return (
        directories.PIPELINE in names
        or any(weights)
        or is_distributed(files, folder)
        or "modules.json" in names
    )


def model_folders(files: Listing, folder: str = "", depth: int = _DEPTH) -> list[str]:
    if has_model(files, folder):
        return [folder]
    inner = [join(folder, name) for name in files.folders(folder) if not _NOT_THE_MODEL.match(name)]
    return [found for own in inner if depth for found in model_folders(files, own, depth - 1)]


def model_folder(files: Listing, key: str | None) -> str:
    """The one that `key` names, or else the one that the trainer would deploy. "" is the directory itself."""
    found = model_folders(files)
    if len(found) > 1 and all(ranks.rank_of(own) is not None for own in found):
        raise FormatError(ranks.unrecorded(files.directory))
    if len(found) <= 1:
        return next(iter(found), "")
    # DeepSpeed names its newest folder in a file; verl's actor is the policy.
    latest = (
        files.path("latest").read_bytes().decode(errors="replace").strip()
        if files.has("latest")
        else None
    )
    if chosen := next((own for own in (key, latest, "actor") if own in found), None):
        return chosen
    raise FormatError(
        f"{files.directory} holds several models:{listing(found, 10)}\nName the folder that you mean, or "
        "choose one with key= (--key)."
    )


def side_files_of(directory: Path, folder: str) -> Path:
    """Where the config and tokenizer of the model in a folder are."""
    if ((own := directory / folder) / "config.json").is_file():
        return own
    is_inner = folder or (own.parent / "latest").is_file()  # as DeepSpeed's steps are
    places = own / "huggingface", own.parent if is_inner else own
    return next((place for place in places if (place / "config.json").is_file()), own)
