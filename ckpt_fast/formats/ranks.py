"""Tells the files that ranks wrote by their names, and which of them make one checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ckpt_fast.errors import FormatError, MissingFileError, listing
from ckpt_fast.formats import directories

ZERO_MODEL, ZERO_OPTIMIZER = "_model_states.pt", "_optim_states.pt"

_RANK = re.compile(r"(?<![a-z])rank[_-]?(\d+)|^consolidated\.(\d+)", re.IGNORECASE)
# HuggingFaceStorageWriter's, which counts ranks from one, and may give each several files.
_WRITERS = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_WORLD = re.compile(r"world_size_(\d+)")


def rank_of(name: str) -> int | None:
    if found := _WRITERS.fullmatch(name):
        return int(found[1]) - 1
    return int(found[1] or found[2]) if (found := _RANK.search(name)) else None


def is_zeros(name: str) -> bool:
    return name.endswith((ZERO_MODEL, ZERO_OPTIMIZER, "-model_states.pt"))


def has_offsets(name: str) -> bool:
    return _WRITERS.fullmatch(name) is not None


def sets_among(names: Iterable[str]) -> list[list[str]]:
    """Of the files in one folder; each in the order of its ranks. A LoRA's `rank_16` makes no set."""
    sets: dict[str, list[str]] = {}
    for name in names:
        if is_zeros(name) or has_offsets(name):
            sets.setdefault("/zero" if is_zeros(name) else "/offsets", []).append(name)
        elif (
            directories.is_readable(name)
            and not directories.is_training_state(name)
            and _RANK.search(name)
        ):
            sets.setdefault(_RANK.sub("/", name), []).append(name)
    return [
        sorted(own, key=lambda name: (rank_of(name) or 0, name))
        for key, own in sets.items()
        if key in ("/zero", "/offsets") or _WORLD.search(key) or 0 in map(rank_of, own)
    ]


def check_all_there(names: Sequence[str], label: object) -> None:
    held = {rank_of(name) or 0 for name in names}
    world = int(found[1]) if (found := _WORLD.search(names[0])) else max(held) + 1
    if len(held) < world:
        missing = [str(rank) for rank in range(min(world, len(held) + 100)) if rank not in held]
        raise MissingFileError(f"{label} lacks the files of these ranks:{listing(missing, 10)}")


def unrecorded(label: object) -> str:
    return (
        f"{label} is saved in a file for each rank, and how these make whole tensors is not recorded. "
        "Consolidate them with their trainer's own tool"
    )


def zero_files(names: Sequence[str], label: object) -> tuple[list[str], list[str]]:
    """The models' and the optimizers'."""
    if any(re.search(r"mp_rank_0*[1-9]|^layer_|expert", name) for name in names):
        raise FormatError(unrecorded(label))
    models, optimizers = (
        [n for n in names if n.endswith(end)] for end in (ZERO_MODEL, ZERO_OPTIMIZER)
    )
    if not models:
        raise MissingFileError(f"{label} lacks its *{ZERO_MODEL} file")
    for own in filter(None, (models, optimizers)):
        check_all_there(own, label)
    return models, optimizers
