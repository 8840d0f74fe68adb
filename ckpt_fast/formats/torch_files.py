"""Gives the drop-ins a torch file's own objects, by torch's weights-only loader, so that no code runs."""

from __future__ import annotations

import io
import os
import pickle
import re
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

from ckpt_fast.errors import CheckpointError, FormatError, file_errors, printable
from ckpt_fast.formats.torch_archives import Archive
from ckpt_fast.storage.files import SourceFile, kind_of
from ckpt_fast.storage.remote import RemoteFile

if TYPE_CHECKING:
    import torch

_LEGACY_PICKLES = 4  # magic number, version, system facts, then the content

# torch keeps its list of allowed classes in a global.
_allowing = threading.RLock()


def _renew_lock() -> None:
    global _allowing
    _allowing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Inert:
    """Stands in for a pickled object whose class is not trusted. It keeps and does nothing."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass


# torch's loader fills in real dicts and lists only, so their subclasses must become those.
class _InertDict:
    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


class _InertList:
    def __new__(cls, *args: object) -> Any:
        return []


def _opened(file: SourceFile) -> IO[bytes]:
    return (
        io.BufferedReader(file.stream(), 1 << 16)
        if isinstance(file, RemoteFile)
        else open(file.path, "rb")
    )


def untrusted_names(file: SourceFile) -> list[str]:
    """The classes and functions that a file names and that torch does not allow."""
    import torch

    try:
        with _allowing, _opened(file) as stream:
            if kind_of(file) == "torch-zip":
                return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(stream))
            return _untrusted_in_legacy(file)
    except CheckpointError:
        raise
    except Exception as error:
        raise _unreadable(file, error) from None


def _untrusted_in_legacy(file: SourceFile) -> list[str]:
    import torch
    from torch._weights_only_unpickler import _get_allowed_globals, get_globals_in_pkl

    names: set[str] = set()
    with _opened(file) as stream:
        for _ in range(_LEGACY_PICKLES):
            names |= get_globals_in_pkl(stream)
    allowed = {
        entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
        for entry in torch.serialization.get_safe_globals()
    }
    return sorted(names - allowed - set(_get_allowed_globals()))


def load(
    file: SourceFile,
    allowed: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device = "cpu",
    mmap: bool = False,
) -> Any:
    """A file's whole content. `allowed` gives the object to use for each untrusted name."""
    import torch

    pairs = [(value, name) for name, value in (allowed or {}).items()]
    try:
        with _allowing, torch.serialization.safe_globals(pairs), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.simplefilter("ignore", UserWarning)
            if mmap and not file.path.endswith(".safetensors"):
                # If the file system has no mmap, reading works; any other fault shows there too.
                with suppress(RuntimeError):
                    return torch.load(file.path, map_location=device, weights_only=True, mmap=True)
            # Given a path, torch.load would go by its extension.
            with _opened(file) as stream:
                return torch.load(stream, map_location=device, weights_only=True, mmap=False)
    except (MemoryError, CheckpointError):
        raise
    except Exception as error:
        raise _unreadable(file, error) from None


def load_inertly(
    file: SourceFile,
    *,
    device: str = "cpu",
    mmap: bool = False,
    report: Callable[[list[str]], None] | None = None,
) -> Any:
    """A file's content, with inert stand-ins for the objects that torch does not trust.

    `report` is told their names.
    """
    with _allowing:
        try:
            return load(file, device=device, mmap=mmap)
        except FormatError:
            if not (untrusted := untrusted_names(file)):
                raise
        if report:
            report(untrusted)
        # The guess by name lets weights be found inside an EasyDict or the like.
        allowed: dict[str, type] = {
            name: _InertDict if name.lower().endswith("dict") else type(f"Inert{n}_", (Inert,), {})
            for n, name in enumerate(untrusted)
        }
        while True:
            try:
                return load(file, allowed, device=device, mmap=mmap)
            except FormatError as error:
                # torch names the stand-in that the pickle tried to fill like a dict or a list.
                wrong = [n for n, kind in allowed.items() if f".{kind.__name__}'" in str(error)]
                if not wrong:
                    raise
                allowed[wrong[0]] = _InertList if "lists" in str(error) else _InertDict


def load_outline(file: SourceFile) -> Any:
    """A file's content with meta tensors, for which no tensor data is read."""
    import torch

    # The legacy format has no index, so torch reads its data even for the meta device.
    legacy = kind_of(file) == "torch-legacy"
    try:
        with torch.serialization.skip_data() if legacy else nullcontext():
            return load_inertly(file, device="meta")
    except FormatError:
        return load_inertly(file, mmap=is_mappable(file))  # quantized tensors cannot be meta


def _unreadable(file: SourceFile, error: Exception) -> FormatError:
    # torch wraps the reason in advice to turn its safety off, which we do not pass on.
    refusal = isinstance(error, pickle.UnpicklingError)
    inner = (
        error.__context__
        if refusal and isinstance(error.__context__, pickle.UnpicklingError)
        else error
    )
    reason = printable(re.split(r"\. |\n", str(inner).strip())[0] or type(error).__name__)
    if "Unsupported operand" in reason:
        return FormatError(
            f"{file} uses a pickle protocol that torch's safe loader cannot read ({reason}). If you "
            "trust it, load it yourself and save it again with torch.save's default protocol"
        )
    if "TorchScript" in reason or "torchscript" in reason:
        return FormatError(f"{file} is a TorchScript program, not a state dict")
    if refusal:
        return FormatError(f"{file} cannot be loaded without running pickled code: {reason}")
    return FormatError(f"{file} is truncated, damaged or not a plain torch state dict: {reason}")


def is_mappable(file: SourceFile) -> bool:
    """Whether torch may map its storages, which it would do even if they were compressed."""
    return type(file) is SourceFile and kind_of(file) == "torch-zip" and Archive(file).is_mappable


def write(content: Any, path: Path, observe: Callable[[Any], None] = lambda data: None) -> None:
    """torch.save to a new file, through to the disk. The bytes do not depend on the file's name."""
    import torch

    with file_errors(path), open(path, "wb") as stream:

        def put(data: Any) -> int:
            observe(data)
            return stream.write(data)

        try:
            torch.save(content, SimpleNamespace(write=put, flush=stream.flush))
        except RuntimeError as error:
            # torch reports a failed write as a fault of its own, with the real one behind it.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        stream.flush()
        os.fsync(stream.fileno())
