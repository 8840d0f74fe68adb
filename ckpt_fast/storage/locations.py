"""Paths as users give them, to read from or to write to."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from ckpt_fast.errors import ArgumentError, FormatError
from ckpt_fast.storage import urls
from ckpt_fast.storage.files import PathLike
from ckpt_fast.storage.remote import RemotePath

# One slash is enough, since pathlib makes that of two. fsspec chains schemes with `::`.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+)(::[\w:]+)?:/")
_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs"}  # one place must have one name
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")


def local(path: PathLike) -> Path:
    """With `~` filled in. A URL is never taken for the name of a folder."""
    text = os.fspath(path)
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not a path")
    if found := _URL.match(text):
        hint = "; it can be read if given as text, hf://org/name" if found[1] == "hf" else ""
        raise ArgumentError(f"{urls.scrubbed(text)!r} is a URL, not a local path{hint}")
    return Path(os.path.expanduser(text))


def anywhere(path: PathLike) -> Path:
    """A local path, or one at a URL."""
    if isinstance(path, RemotePath):
        return path
    if not urls.is_url(path):
        return local(path)
    scheme, _, rest = str(path).partition("://")
    if scheme.lower() in ("file", "local"):
        return local(rest)
    url = f"{_ALIASES.get(scheme.lower(), scheme.lower())}://{rest}"
    if not urls.is_http(url) and re.search(r"::[\w+.-]+://|\?[\w.-]+=", rest):
        raise ArgumentError(
            f"{urls.shown(url)} is followed by a query or another URL, which is not supported"
        )
    return RemotePath(url)


def is_taken(path: Path) -> bool:
    """Even by a link to nothing."""
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def writable(path: PathLike) -> Path:
    """As `local`, for an output. It is a link's target only if it ends in a slash, `.` or `..`."""
    place = local(path)
    if ".." in place.parts or (os.path.basename(path) in ("", ".") and place.is_symlink()):
        inside = os.path.basename(path) in ("", ".", "..")
        place = place.resolve() if inside else place.parent.resolve() / place.name
    real = Path(os.path.realpath(place.parent), place.name)
    for folder in (real, *real.parents):
        if _HUB_REPOSITORY.fullmatch(folder.name) and os.path.isdir(folder / "snapshots"):
            raise ArgumentError(
                f"{place} is in a Hugging Face cache, whose files must stay what the Hub has. "
                "Write somewhere else"
            )
    return place


def safe_relative(name: object, origin: object) -> str:
    """A path given inside a file, provided that it stays within that file's directory."""
    path = PurePosixPath(name) if isinstance(name, str) and "\0" not in name else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise FormatError(f"{origin} points to {name!r}, which is not inside its directory")
    return "/".join(path.parts)
