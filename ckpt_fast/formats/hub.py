"""Fetches `hf://` sources: the files that a local directory of the same names would be read from."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ckpt_fast.errors import (
    ArgumentError,
    CheckpointError,
    MissingFileError,
    StorageError,
    listing,
    printable,
    warn,
)
from ckpt_fast.formats import directories, side_files
from ckpt_fast.storage.hub_client import url_of
from ckpt_fast.storage.listing import Listing, join
from ckpt_fast.storage.remote import RemotePath
from ckpt_fast.storage.urls import scrubbed

PREFIX = "hf://"


def address_of(reference: str) -> str:
    """For a recipe's `org/name@revision`, in which all that follows the @ is the revision."""
    repository, at, revision = reference.partition("@")
    return PREFIX + repository + at + quote(unquote(revision), safe="")


def repository_of(source: str) -> str | None:
    """The id of the repository that an address, or a path into the Hub cache, is in."""
    if source.startswith(PREFIX):
        return "/".join(source.removeprefix(PREFIX).partition("@")[0].split("/")[:2])
    cached = re.search(r"(?:^|/)models--([\w.-]+)/snapshots/", source)
    return cached[1].replace("--", "/", 1) if cached else None


def fetch(address: str) -> Path:
    """The local file or directory for an address, downloaded if it is not in the Hub cache."""
    repository = _Repository(address)
    inner = repository.inner
    if repository.sizes is None:
        return repository.cached() / inner
    parent, _, name = inner.rpartition("/")
    if inner in repository.sizes:
        files, weights = (
            _Folder(repository, parent),
            {name, *_shards_of(_Folder(repository, parent), name)},
        )
        with_others = directories.stands_for_directory(name)
    elif (files := _Folder(repository, inner)).files() or files.folders():
        chosen = directories.weights_by_folder(files)
        weights = {join(folder, name) for folder, names in chosen.items() for name in names}
        weights.update(*(_shards_of(files, name) for name in weights))
        if any(name.startswith("adapter_model") for name in weights):
            weights.update(filter(directories.is_trained_beside_adapter, files.files()))
        with_others = True
    else:
        raise _absent(address)
    others = (
        [n for n, small in side_files.candidates(files, weights) if small] if with_others else []
    )
    directory = files.download([*weights, *others])
    # Opening the directory names those that are in the cache.
    unread = [] if inner in repository.sizes else directories.passed_over(files, weights)
    if unread := [name for name in unread if not os.path.exists(directory / name)]:
        warn(f"did not read these files in {address}:{listing(unread, 5)}")
    return directory / name if inner in repository.sizes else directory


def stream(address: str) -> Path:
    """The same at its commit on the Hub; or in the cache, if the Hub cannot be asked."""
    repository = _Repository(address)
    if repository.sizes is None:
        return repository.cached() / repository.inner
    if not (path := repository.pinned()).exists():
        raise _absent(address)
    return path


def _absent(address: str) -> MissingFileError:
    return MissingFileError(f"{address} is not among the repository's files")


def _shards_of(files: Listing, name: str) -> list[str]:
    listed = directories.indexed_files(files, name) if name.endswith(".json") else []
    return [shard for shard in listed if files.has(shard)]  # the reader names any that are missing


class _Repository:
    def __init__(self, address: str) -> None:
        from huggingface_hub import HfApi, errors, parse_hf_uri

        self.address = address
        # The oldest models have no organisation in their ids, which the parser insists on.
        bare = "/" not in address.removeprefix(PREFIX).partition("@")[0].rstrip("/")
        try:
            uri = parse_hf_uri(address.replace(PREFIX, f"{PREFIX}_/") if bare else address)
        except ValueError as error:
            raise ArgumentError(printable(error)) from None
        if uri.type == "bucket" or ".." in uri.path_in_repo.split("/"):
            raise ArgumentError(f"{address!r} is not of the form hf://org/name[@revision][/path]")
        self.inner = uri.path_in_repo.strip("/")
        self._which: dict[str, Any] = {
            "repo_id": uri.id.removeprefix("_/") if bare else uri.id,
            "repo_type": uri.type,
            "revision": uri.revision,
        }
        self.sizes: dict[str, int] | None = None  # None if the Hub could not be asked
        try:
            entries = HfApi().list_repo_tree(**self._which, recursive=True)
            self.sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        except errors.RevisionNotFoundError as error:
            raise self._explained(error) from None
        except Exception as error:  # the HTTP client, and so its errors, varies by release
            self._failure = error

    def cached(self) -> Path:
        """Whatever the cache has of the revision. Another library may have fetched only part of it."""
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(**self._which, allow_patterns=[], local_files_only=True))
        except Exception:
            raise self._explained(self._failure) from None

    def pinned(self) -> Path:
        from huggingface_hub import HfApi

        with self._errors():
            commit = HfApi().repo_info(**self._which).sha
        return RemotePath(
            url_of(self._which["repo_type"], self._which["repo_id"], str(commit), self.inner)
        )

    def download(self, names: Collection[str]) -> Path:
        from huggingface_hub import snapshot_download

        with self._errors():
            root = Path(snapshot_download(**self._which, allow_patterns=[*map(glob.escape, names)]))
        self._which["revision"] = root.name  # the commit, so that all files are of one
        return root

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> CheckpointError:
        """With all that the Hub says: how to get into a gated repository comes last."""
        from huggingface_hub import errors

        lines = (printable(scrubbed(line)) for line in str(error).splitlines() if line.strip())
        absent = errors.HfHubHTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled
        kind = MissingFileError if isinstance(error, (*absent, FileNotFoundError)) else StorageError
        is_full = getattr(error, "errno", None) in (
            errno.ENOSPC,
            errno.EDQUOT,
        ) or "No space left" in str(error)
        hint = '\nPass io="stream" (--io stream) to read it with no local copy.' * is_full
        return kind(f"cannot fetch {self.address}: " + "\n  ".join(lines) + hint)


class _Folder(Listing):
    """A folder of a repository. A file is downloaded when its content is asked for."""

    def __init__(self, repository: _Repository, inner: str) -> None:
        super().__init__(Path(repository.address))
        self._repository, self._inner = repository, inner
        prefix = join(inner, "")
        self._sizes = {
            name.removeprefix(prefix): size
            for name, size in (repository.sizes or {}).items()
            if name.startswith(prefix)
        }

    def _scan(self, folder: str) -> list[tuple[str, bool]]:
        prefix = join(folder, "")
        inside = (name[len(prefix) :] for name in self._sizes if name.startswith(prefix))
        return list({(name.partition("/")[0], "/" in name) for name in inside})

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def is_link(self, name: str) -> bool:
        return False

    def path(self, name: str) -> Path:
        return self.download([name]) / name

    def describe(self, folder: str) -> str:
        return join(self._repository.address, folder).rstrip("/")

    def download(self, names: Collection[str]) -> Path:
        if not names:
            raise MissingFileError(f"{self.describe('')} holds no safetensors or torch weights")
        return self._repository.download([join(self._inner, name) for name in names]) / self._inner
