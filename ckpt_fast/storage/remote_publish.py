"""Makes an output at a URL appear whole or not at all, though objects cannot be renamed.

A lone file is uploaded to its place, and committed last. So is a vacant directory's only shard; several are
committed as they are finished. The files that make it load come after them. To overwrite a directory,
all is first put in its staging folder, which holds:

    run.json   the fingerprint of the run, the files that it makes, and a number of its own
    new/       the files of an overwrite
    swap.json  present until the save has ended, and removed last; in an overwrite, it says how to finish
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_fast.errors import CheckpointError, OutputExistsError, StorageError, warn
from ckpt_fast.storage import locations, uploads
from ckpt_fast.storage.files import encode_json, read_json_object
from ckpt_fast.storage.publish import RESUME_VERSION, STAGING, has_size, refuse_occupied
from ckpt_fast.storage.remote import RemotePath, each
from ckpt_fast.storage.uploads import Sent


class Claim(NamedTuple):
    """There are no locks, so the later of two runs takes a directory, and the earlier finds that out."""

    directory: RemotePath
    number: str

    def holds(self) -> bool:
        return _record(self.directory).get("number") == self.number

    def check(self) -> None:
        if not self.holds():
            raise OutputExistsError(f"another run is writing {self.directory}")


def _record(directory: RemotePath, name: str = "run.json") -> dict[str, Any]:
    return read_json_object(directory.afresh() / STAGING / name)


def _names_in(record: Mapping[str, Any], key: str, directory: RemotePath) -> list[str]:
    return [locations.safe_relative(name, directory / STAGING) for name in record.get(key, ())]


def _strays(directory: RemotePath) -> list[str]:
    """What a stopped run has put straight into a directory that was vacant."""
    record = _record(directory)
    names = _names_in(record, "files", directory) if record.get("direct") else []
    # With its last file there, it is a whole model, perhaps one that its owner has put there since.
    return names if names and not _has_last(directory, names) else []


def _has_last(directory: RemotePath, names: Sequence[str]) -> bool:
    return all((directory.afresh() / name).is_file() for name in _in_order(names)[-1])


def is_vacant(directory: RemotePath) -> bool:
    directory = directory.afresh()
    own = {name.partition("/")[0] for name in _strays(directory)}
    return not directory.exists() or all(
        name in own or name.endswith(STAGING) for name in directory.children()
    )


def check_vacant(path: RemotePath, is_file: bool, overwrite: bool) -> None:
    if (path := path.afresh()).exists():
        is_folder = path.is_dir()
        refuse_occupied(path, is_file, is_folder, overwrite or (is_folder and is_vacant(path)))


def _in_order(names: Sequence[str]) -> list[list[str]]:
    """Groups that may each be written side by side."""
    # sentence-transformers takes a directory that lacks modules.json for a plain encoder.
    entrance = "config.json" if "modules.json" in names else "model_index.json"
    turns: dict[tuple[bool, ...], list[str]] = {}
    for name in names:
        turn = name == entrance, name.endswith(".index.json"), name.endswith(".safetensors")
        turns.setdefault(turn, []).append(name)
    return [turns[own] for own in sorted(turns)]


def restore(directory: RemotePath) -> None:
    record = _record(directory)
    if _strays(directory):
        raise StorageError(f"the save to {directory} did not finish its shards; run it again")
    if record.get("direct"):
        _clear(directory)
    finish_swap(directory)


def finish_swap(directory: RemotePath) -> None:
    """Safe to kill and repeat, since what is staged stays until the end."""
    if "new" not in (journal := _record(directory, "swap.json")):
        return
    old, new = (_names_in(journal, side, directory) for side in ("old", "new"))
    for names in [[name] for name in old[:1]] + [old[1:]]:  # it no longer loads without the first
        each(lambda name: uploads.remove(directory / name), names, directory)
    staged = directory / STAGING / "new"
    for names in _in_order(new):
        each(lambda name: uploads.copy(staged / name, directory / name), names, directory)
    # It stays unreadable until all is tidy, or a rerun in place would blend the result again.
    uploads.put(directory / STAGING / "swap.json", encode_json({"new": []}))
    _clear(directory)


def _clear(directory: RemotePath) -> None:
    uploads.remove_folder(directory / STAGING / "new")
    uploads.remove(directory / STAGING / "run.json")
    uploads.remove_folder(directory / STAGING)


class RemoteStage:
    """As `publish.Stage`. `names` are those of the output's files, and `shards` how many hold weights."""

    def __init__(
        self, path: RemotePath, is_file: bool, overwrite: bool, names: Sequence[str], shards: int
    ) -> None:
        self.path, self._is_file, self._overwrite = path, is_file, overwrite
        self._direct = is_file or is_vacant(path)
        self.new = (
            path.parent if is_file else path if self._direct else path / STAGING / "new"
        ).afresh()
        self.commits_last = self._direct and shards == 1
        self.claim = None if is_file else Claim(path, os.urandom(8).hex())
        self.sent: Sent | None = None  # the shard, if it is committed last
        self._names, self._small = names, dict[str, bytes | Path]()
        self._resumable = self._inherited = self._swapping = False

    def __enter__(self) -> RemoteStage:
        return self

    def begin(self, fingerprint: str | None) -> None:
        if self.claim is None:
            return
        self._resumable = fingerprint is not None and not self.commits_last
        earlier = _record(self.path)
        record = {"version": RESUME_VERSION, "run": fingerprint, "direct": self._direct}
        self._inherited = self._resumable and record.items() <= earlier.items()
        if earlier and not self._inherited:
            self._discard(_strays(self.path))
        own = {**record, "files": self._names, "number": self.claim.number}
        uploads.put(self.path / STAGING / "run.json", encode_json(own))
        if self._direct:
            uploads.put(self.path / STAGING / "swap.json", b"{}")

    def is_whole(self, name: str, size: int) -> bool:
        path = self.new / name
        return self._inherited and path.name in path.parent.children() and has_size(path, size)

    def add(self, name: str, content: bytes | Path) -> None:
        self._small[name] = content

    def _put(self, name: str) -> None:
        if (content := self._small.get(name)) is not None:
            uploads.put(
                self.new / name, content if isinstance(content, bytes) else content.read_bytes()
            )
        elif self.sent is not None:
            self.sent.commit()

    def publish(self, names: Sequence[str], leaving: Sequence[str], intent: str) -> None:
        check_vacant(self.path, self._is_file, self._overwrite)
        if self.claim:
            self.claim.check()
        for own in _in_order(names):
            each(self._put, own, self.path)
        self._swapping = True
        if not self._direct:
            uploads.put(
                self.path / STAGING / "swap.json", encode_json({"old": leaving, "new": names})
            )
            finish_swap(self.path)
        elif self.claim:
            uploads.put(self.path / STAGING / "swap.json", encode_json({"whole": True}))
            try:
                _clear(self.path)
            except StorageError as error:
                warn(f"the output is whole, but its {STAGING} folder is left: {error}")

    def _discard(self, names: Sequence[str]) -> None:
        for own in _in_order(names)[::-1]:
            each(lambda name: uploads.remove(self.path / name), own, self.path)
        _clear(self.path)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with suppress(CheckpointError):  # the first error says more
            if error is not None and self.claim and not self.claim.holds():
                return
            uploads.abandon_unfinished(self.path, [self.new / name for name in self._names])
            # As on a disk, bad input takes with it only the work of the run that met it.
            bad_input = isinstance(error, ValueError | FileExistsError)
            wanted = self._swapping or self._inherited or (self._resumable and not bad_input)
            if error is not None and self.claim and not wanted:
                self._discard(self._names if self._direct else [])
