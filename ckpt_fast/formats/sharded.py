"""Opens the checkpoints that several ranks wrote, as whole tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt_fast.errors import FormatError, MissingFileError, file_errors, listing, warn
from ckpt_fast.formats import rank_files, ranks, zero
from ckpt_fast.formats.torch_tensors import one_rank_alone
from ckpt_fast.formats.weight_files import read_weights
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import Io, PathLike, SourceFile, kind_of, read_json_object
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.remote import open_file
from ckpt_fast.tensors.catalog import Catalog, unite


class Repeat(NamedTuple):
    """Tensors that must be equal in two places, and the problem if they are not."""

    earlier: Catalog
    later: Catalog
    problem: str = ""


class Opened(NamedTuple):
    catalog: Catalog
    files: tuple[SourceFile, ...]
    repeats: tuple[Repeat, ...] = ()


def open_ranks(
    folder: Path, names: Sequence[str], key: str | None, io: Io, configs: Path
) -> Opened:
    """One of `ranks.sets_among` a folder's files. `configs` is where its config may be."""
    files = {name: open_file(folder / name, io) for name in names}
    every = tuple(files.values())
    if ranks.is_zeros(names[0]):
        models, optimizers = (
            [files[name] for name in own] for own in ranks.zero_files(names, folder)
        )
        if optimizers and (catalog := zero.read(models, optimizers, folder)) is not None:
            return Opened(catalog, every)
        if not optimizers and "zero_pp" in names[0]:
            raise MissingFileError(
                f"{folder} lacks the ranks' *{ranks.ZERO_OPTIMIZER} files, which hold its weights"
            )
        return Opened(read_weights(models[0], key), tuple(models))
    ranks.check_all_there(names, folder)
    if ranks.has_offsets(names[0]):
        catalog = rank_files.read_safetensors(every, folder)
        _check_last_rank(catalog, folder, len(set(map(ranks.rank_of, names))), configs)
        return Opened(catalog, every)
    is_torch = kind_of(every[0]) != "safetensors"
    if is_torch and (catalog := rank_files.read_dtensors(every, folder, key)) is not None:
        return Opened(catalog, every)
    parts = [read_weights(file, key) for file in every]
    whole = unite(parts[::-1]) if len({tuple(own.names) for own in parts}) > 1 else parts[0]
    return Opened(
        whole, every, tuple(_replicas(whole, own, folder / names[0]) for own in parts[1:])
    )


def _replicas(whole: Catalog, part: Catalog, label: object) -> Repeat:
    """Ranks that each hold the whole model agree on all but the statistics of their own batches."""
    names = [name for name in part.names if "running_" not in name and name in whole.rows]
    return Repeat(whole.select(names), part.select(names), ranks.unrecorded(label))


def _check_last_rank(catalog: Catalog, folder: Path, count: int, configs: Path) -> None:
    """These files do not say how many ranks there were, so only a config shows that the last is there."""
    config = read_json_object(configs / "config.json")
    config = config.get("text_config") or config
    rows, width = config.get("vocab_size"), config.get("hidden_size")
    tables = [
        own
        for name, own in zip(catalog.names, catalog.shapes)
        if name.endswith("embed_tokens.weight")
    ]
    if tables and isinstance(rows, int) and isinstance(width, int):
        if tables[0][:1] < (rows,) or tables[0][1:] < (width,):
            raise MissingFileError(
                f"{folder} lacks a rank: its files give an embedding of {list(tables[0])}, and its config "
                f"one of {[rows, width]}"
            )
    elif count == 1:
        raise FormatError(
            f"{folder} holds one rank's files alone. If just one process wrote them, put the model's "
            "config.json beside them, or rename a lone one to model.safetensors"
        )
    else:
        warn(
            f"{folder} does not record how many ranks wrote it; all {count} that are there were read"
        )


def _ranks_beside(path: Path) -> list[str]:
    """The files of all the ranks, if this is one's."""
    if ranks.rank_of(path.name) is None:
        return []
    return next(
        (own for own in ranks.sets_among(Listing(path.parent).files()) if path.name in own), []
    )


def ranks_named(given: Sequence[PathLike]) -> list[str]:
    """The same, for a list of one folder's."""
    if any(
        ranks.rank_of(os.path.basename(own)) is None or str(own).startswith("hf:") for own in given
    ):
        return []
    paths = [*map(locations.anywhere, given)]
    with file_errors(paths[0].parent):
        every = _ranks_beside(paths[0])
    names = {own.name for own in paths}
    if len({own.parent for own in paths}) > 1 or not names.issubset(every):
        return []
    if left := [name for name in every if name not in names and not ranks.is_zeros(name)]:
        raise MissingFileError(
            f"{paths[0]} is listed without the files of other ranks:{listing(left, 10)}"
        )
    return every


def check_not_parts(headers: Mapping[SourceFile, Catalog]) -> None:
    """By default, the ranks of a HuggingFaceStorageWriter write their parts over one another's."""
    if not all(rank_files.OFFSETS in own.metadata for own in headers.values()):
        return
    first, names = next(iter(headers)), {os.path.basename(file.path) for file in headers}
    index = read_json_object(first.beside("model.safetensors.index.json"))
    is_theirs = set(index.get("weight_map", {}).values()) == names
    written = index.get("metadata", {}).get("total_size", 0) if is_theirs else 0
    corners = (
        own for pair in headers.items() for own in rank_files.corners_in(*pair[::-1]).values()
    )
    held = sum(own.tensor(name).nbytes for own in headers.values() for name in own.names)
    if written > held or any(map(any, corners)):
        raise FormatError(
            f"{first} holds just one rank's part of its tensors. With several ranks, "
            "HuggingFaceStorageWriter keeps them all only if it is given save_distributed=True"
        )


def unless_one_rank(path: Path, catalog: Catalog, key: str | None, io: Io) -> tuple[Repeat, ...]:
    """Refuses a rank's part of a model, or gives what would show it to be one."""
    others = [name for name in _ranks_beside(path) if name != path.name]
    if rank_files.OFFSETS in catalog.metadata:
        if ranks.has_offsets(path.name):
            raise one_rank_alone(path)
        check_not_parts({open_file(path): catalog})
    if others and ranks.is_zeros(path.name):
        ranks.zero_files([path.name, *others], path.parent)
    elif others:
        other = read_weights(open_file(path.with_name(others[0]), io), key)
        if other.names != catalog.names:
            raise one_rank_alone(path)
        return (_replicas(catalog, other, path),)
    return ()
