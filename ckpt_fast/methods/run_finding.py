"""Finds the checkpoints that a run's directory, a glob or a list of paths stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt_fast.errors import MissingFileError, file_errors
from ckpt_fast.formats import directories, hub, ranks, trainer_folders
from ckpt_fast.formats.run_names import Name, Role, name_of
from ckpt_fast.formats.run_records import Record, record_of
from ckpt_fast.storage import locations
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.remote import RemotePath, each
from ckpt_fast.storage.urls import shown

_HOLDER = re.compile(r"checkpoints?|ckpts?|weights|lightning_logs|version_\d+")
_UNFINISHED = re.compile(r"tmp|.*[-.](tmp|unfinished)$")


@dataclass(eq=False)
class Step:
    source: Any  # a path, or those of its ranks
    path: Path  # the same, or its first rank's
    place: Path  # the part of that whose name is its own
    name: Name
    thorough: bool
    is_listed: bool
    twins: list[Step] = field(default_factory=list)  # the same step under other names

    def __str__(self) -> str:
        return shown(os.fspath(self.source[0] if isinstance(self.source, list) else self.source))

    @cached_property
    def record(self) -> Record:
        is_remote = isinstance(self.source, str) and self.source.startswith(hub.PREFIX)
        return (
            Record() if is_remote else record_of(self.path, self.thorough or not self.is_numbered)
        )

    @property
    def role(self) -> Role:
        if self.record.made_of > self.is_listed:  # one that was only converted may be listed
            return "average"
        is_one_of_the_best = self.name.role == "best" and self.name.clocks and self.record.clocks
        return "step" if is_one_of_the_best else self.name.role

    @property
    def is_numbered(self) -> bool:
        return bool(self.name.clocks or self.name.numbers)


def expanded(given: Any) -> list[Any] | None:
    """What a glob or a run's directory holds; None for any other path."""
    if os.fspath(given).startswith(hub.PREFIX):
        return None
    path = locations.anywhere(given)
    if re.search(r"[*?[]", str(path)) and (isinstance(path, RemotePath) or not path.exists()):
        if matches := _matches(path):
            return sorted([*filter(_is_checkpoint, matches)] or matches)
        raise MissingFileError(f"nothing matches {path}")
    if not path.is_dir():
        return None
    with file_errors(path):
        if found := _checkpoints_in(path):
            return found
    raise MissingFileError(f"found no numbered checkpoints in {path}; list them, or give a glob")


def _is_checkpoint(path: Any) -> bool:
    if (own := locations.anywhere(path)).is_dir():
        return bool(trainer_folders.model_folders(Listing(own)))
    name = own.name.removesuffix(".index.json")
    return directories.is_readable(name) and not directories.is_training_state(name)


def _matches(pattern: Path) -> list[Any]:
    if not isinstance(pattern, RemotePath):
        return glob.glob(str(pattern))
    top, names = pattern, list[str]()
    while re.search(r"[*?[]", str(top)) and top.parent != top:
        top, names = top.parent, [top.name, *names]
    return list(top.glob("/".join(names)))


def _checkpoints_in(run: Path) -> list[Path]:
    listed = Listing(run)
    if trainer_folders.is_distributed(listed) or any(map(ranks.is_zeros, listed.files())):
        return []
    folders = [name for name in listed.folders() if not _UNFINISHED.match(name)]
    holders = [name for name in folders if _HOLDER.fullmatch(name)]
    steps = [
        name
        for name in folders
        if name not in holders and (re.search("[0-9]", name) or name_of(name).role != "step")
        if trainer_folders.model_folders(listed, name) and not listed.has(f"{name}-unfinished")
    ]
    files = [name for name in listed.files() if directories.is_whole_checkpoint(name)]
    if any(re.search("[0-9]", name) for name in steps):
        # A slash in a metric's name puts each step in a folder, but not the last.
        kinds = {
            Path(own).suffix
            for own in listed.files(steps[0])
            if directories.is_whole_checkpoint(own)
        }
        files = steps + [
            own for own in files if name_of(own).role == "last" and Path(own).suffix in kinds
        ]
    if files:
        return [run / name for name in files]
    inner = [own for name in holders if (own := _checkpoints_in(run / name))]
    if len(inner) > 1:
        raise MissingFileError(
            f"{run} holds several runs, such as {inner[0][0].parent} and {inner[1][0].parent}; name one"
        )
    return next(iter(inner), [])


def steps_of(given: Sequence[Any], thorough: bool, is_listed: bool) -> list[Step]:
    """In the given order. The files of one checkpoint's ranks are one step."""
    paths = [
        Path(os.fspath(own))
        if os.fspath(own).startswith(hub.PREFIX)
        else locations.anywhere(own).absolute()
        for own in given
    ]
    by_folder: dict[Path, list[str]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path.name)
    firsts = {
        folder / name: folder / own[0]
        for folder, names in by_folder.items()
        for own in ranks.sets_among(names)
        for name in own
    }
    sources: dict[object, tuple[Path, list[Any]]] = {}
    for number, (source, path) in enumerate(zip(given, paths)):
        sources.setdefault(firsts.get(path, number), (firsts.get(path, path), []))[1].append(source)
    paths = [path for path, _ in sources.values()]
    steps = [
        Step(own if len(own) > 1 else own[0], path, place, name, thorough, is_listed)
        for (path, own), (place, name) in zip(sources.values(), _names_of(paths))
    ]
    each(lambda own: own.record, steps, paths[0])
    return steps


def _names_of(paths: list[Path]) -> list[tuple[Path, Name]]:
    """Where all have one name, such as model.pt, their folders' names count if they are those of steps."""
    places = [own.parent if directories.stands_for_directory(own.name) else own for own in paths]
    own_names = [name_of(place.name) for place in places]
    above = places
    while len({own.name for own in above}) == 1 < len(set(above)):
        above = [own.parent for own in above]
    names = [name_of(own.name) for own in above]
    is_step = (own.clocks or re.fullmatch(r"(checkpoint|ckpt)?[-_]?#", own.series) for own in names)
    return list(
        zip(above, names) if above is not places and all(is_step) else zip(places, own_names)
    )
