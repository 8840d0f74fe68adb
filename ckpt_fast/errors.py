"""Errors and warnings. Each error also derives from the built-in that a caller would catch."""

from __future__ import annotations

import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class CheckpointError(Exception):
    """The base of every error that ckpt_fast raises on purpose."""


class ArgumentError(CheckpointError, ValueError):
    """An argument, recipe or job file asks for something impossible."""


class FormatError(CheckpointError, ValueError):
    """A file is damaged, or is not a checkpoint that can be read safely."""


class MismatchError(CheckpointError, ValueError):
    """Checkpoints cannot be combined with each other, or do not fit a target."""


class NonFiniteError(CheckpointError, ValueError):
    """A result is NaN, infinite or out of its dtype's range."""

    def __init__(self, message: str, tensor: str | None = None) -> None:
        super().__init__(message)
        self.tensor = tensor


class ChangedError(CheckpointError, ValueError):
    """An input or a target changed after it was opened."""


class MissingFileError(CheckpointError, FileNotFoundError):
    """A file, shard or Hub model is not there."""


class OutputExistsError(CheckpointError, FileExistsError):
    """The output exists, or another run is writing it."""


class StorageError(CheckpointError, OSError):
    """A read or write failed, or the disk is too full to start."""


class DeviceError(CheckpointError, RuntimeError):
    """A device is absent, out of memory or failed."""


class WorkerError(CheckpointError, RuntimeError):
    """A worker or scheduler is unreachable, or cannot do its share."""


class MissingPackageError(CheckpointError, ImportError):
    """A feature needs an optional package."""


class CheckpointWarning(UserWarning):
    """Something was renamed, kept, left out or in conflict; the result is still right."""


def warn(message: str) -> None:
    """Issue a CheckpointWarning that points at the caller's code rather than ours."""
    package, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def printable(text: object) -> str:
    """Text from a file or a user, with control characters spelled out so that it stays text."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listing(items: Sequence[object], limit: int = 200) -> str:
    """One indented line per item, each starting with a line break."""
    lines = [printable(item) for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit:,} more")
    return "".join(f"\n  {line}" for line in lines)


def unknown(kind: str, name: object, known: Iterable[str]) -> ArgumentError:
    """The error for a name that is not one of `known`, with the likeliest one suggested."""
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(choices)}."
    return ArgumentError(f"unknown {kind} {name!r}. {hint}")


@contextmanager
def file_errors(path: object) -> Iterator[None]:
    """Turn the system's errors into ours, naming the file that it names, or else `path`."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or path} does not exist") from None
    except OSError as error:
        failure = StorageError(f"{error.filename or path}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def needs_extra(extra: str, package: str) -> Iterator[None]:
    """Wrap the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise MissingPackageError(
            f"this needs the {package} package: pip install {package} (the '{extra}' extra)"
        ) from error
