"""The names in a model's directory, so that the same rules choose among files on disk and on the Hub."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ckpt_fast.storage.files import read_json, read_json_object
from ckpt_fast.storage.remote import RemotePath


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class Listing:
    """Names are relative to the directory, whose own folder is "". Hidden ones are never listed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._scanned: dict[str, tuple[list[str], list[str]]] = {}

    def files(self, folder: str = "") -> list[str]:
        return self._entries(folder)[0]

    def folders(self, folder: str = "") -> list[str]:
        return self._entries(folder)[1]

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        if folder not in self._scanned:
            found = sorted(entry for entry in self._scan(folder) if not entry[0].startswith("."))
            self._scanned[folder] = (
                [name for name, is_folder in found if not is_folder],
                [name for name, is_folder in found if is_folder],
            )
        return self._scanned[folder]

    def _scan(self, folder: str) -> list[tuple[str, bool]]:
        if isinstance(place := self.directory / folder, RemotePath):
            return [(name, own.is_folder) for name, own in place.children().items()]
        try:
            with os.scandir(self.directory / folder) as entries:
                return [(entry.name, os.path.isdir(entry)) for entry in entries]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            if folder:
                return []
            raise

    def size(self, name: str) -> int | None:
        """None unless it is a regular file."""
        path = self.directory / name
        return path.stat().st_size if path.is_file() else None

    def is_link(self, name: str) -> bool:
        return (self.directory / name).is_symlink()

    def path(self, name: str) -> Path:
        """Where a file that is listed can be read."""
        return self.directory / name

    def has(self, name: str) -> bool:
        folder, _, own = name.rpartition("/")
        return own in self.files(folder)

    def json(self, name: str) -> Any:
        return read_json(self.path(name)) if self.has(name) else None

    def settings(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        return read_json_object(self.path(name)) if self.has(name) else {}

    def describe(self, folder: str) -> str:
        return str(self.directory / folder)
