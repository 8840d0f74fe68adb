"""Reads torch files with torch's weights-only loader, so that no pickled code runs."""

from __future__ import annotations

import os
import pickle
import re
import struct
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ckpt_fast.errors import CheckpointError, FormatError, file_errors, printable
from ckpt_fast.formats.state_dicts import catalog_of_tensors, describe, find_weights, is_plain
from ckpt_fast.storage.files import SourceFile, kind_of
from ckpt_fast.tensors.catalog import Catalog, catalog_of, find_ties

if TYPE_CHECKING:
    import torch

_LEGACY_PICKLES = 4  # magic number, version, system facts, then the content
_ALIGNMENT, _ZIP64_FROM = 64, 2**32 - 1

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


def untrusted_names(file: SourceFile) -> list[str]:
    """The classes and functions that a file names and that torch does not allow."""
    import torch

    try:
        with _allowing:
            if kind_of(file) == "torch-zip":
                return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file.path))
            return _untrusted_in_legacy(file)
    except CheckpointError:
        raise
    except Exception as error:
        raise _unreadable(file, error) from None


def _untrusted_in_legacy(file: SourceFile) -> list[str]:
    import torch
    from torch._weights_only_unpickler import _get_allowed_globals, get_globals_in_pkl

    names: set[str] = set()
    with open(file.path, "rb") as stream:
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
            with open(file.path, "rb") as stream:
                return torch.load(stream, map_location=device, weights_only=True, mmap=False)
    except MemoryError:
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
            name: _InertDict
            if name.lower().endswith("dict")
            else type(f"Inert{n}_", (Inert,), {"stands_for": name})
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
        return load_inertly(
            file, mmap=stored_records(file) is not None
        )  # quantized tensors cannot be meta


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


def stored_records(file: SourceFile) -> set[tuple[int, int]] | None:
    """The offset and size of each storage of a zip file, or None if they cannot be used in place.

    It is empty unless they lie as torch wrote them. torch calculates the offsets of meta tensors,
    which in a file that was zipped again can land on the wrong storage.
    """
    if kind_of(file) != "torch-zip":
        return None
    records: dict[str, tuple[int, int, int]] = {}
    try:
        with file_errors(file), open(file.path, "rb", buffering=0) as stream:
            archive = zipfile.ZipFile(stream)
            for entry in archive.infolist():
                folder, _, name = entry.filename.rpartition("/")
                if name != "byteorder" and not (folder.endswith("/data") and name):
                    continue
                lengths = os.pread(stream.fileno(), 4, entry.header_offset + 26)
                offset = entry.header_offset + 30 + sum(struct.unpack("<HH", lengths))
                if (
                    entry.compress_type != zipfile.ZIP_STORED
                    or offset + entry.file_size > file.size
                ):
                    return None
                if name != "byteorder":
                    records[name] = entry.header_offset, offset, entry.file_size
                # Not through zipfile, since torch may have been told to write no CRCs.
                elif os.pread(stream.fileno(), entry.file_size, offset) != b"little":
                    return None
            top = archive.infolist()[0].filename.partition("/")[0]
            # Without this record, torch looks each offset up.
            calculated = f"{top}/.format_version" in archive.NameToInfo
            intact = not calculated or _lie_as_written(records, len(f"{top}/data/".encode()))
    except (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError, IndexError) as error:
        raise _unreadable(file, error) from None
    return {(offset, size) for _, offset, size in records.values() if intact}


def _lie_as_written(records: Mapping[str, tuple[int, int, int]], name_bytes: int) -> bool:
    """In the order of their numbers, each at the first aligned place that torch would give it."""
    end = None
    for number in range(len(records)):
        if (record := records.get(str(number))) is None:
            return False
        header, offset, size = record
        zip64 = 16 * (size >= _ZIP64_FROM) + 8 * (header >= _ZIP64_FROM)
        unpadded = header + 30 + name_bytes + len(str(number)) + 4 + (zip64 and zip64 + 4)
        if end not in (None, header) or offset != unpadded + -unpadded % _ALIGNMENT:
            return False
        end = offset + size + (size > 0) * (24 if zip64 else 16)  # and the record's descriptor
    return True


def read_torch_file(file: SourceFile, key: str | None) -> Catalog:
    """The weights in a torch file. Those of a zip file stay on disk, like safetensors ones."""
    label = str(file)
    records = stored_records(file)
    content = load_inertly(file) if records is None else load_outline(file)
    tensors, used_key = find_weights(content, label, key)
    return replace(
        catalog_of_tensors(tensors, label)
        if records is None
        else _in_place(file, tensors, records, key),
        key=used_key,
    )


def _in_place(
    file: SourceFile,
    tensors: dict[str, torch.Tensor],
    records: set[tuple[int, int]],
    key: str | None,
) -> Catalog:
    """From meta tensors. Those that do not lie in order in the file are mapped by torch instead."""
    label = str(file)
    described = [describe(name, tensor, label) for name, tensor in tensors.items()]
    offsets = [_offset_in_file(tensor, records) for tensor in tensors.values()]
    mapped: dict[str, torch.Tensor] = {}
    if None in offsets:
        mapped = find_weights(load_inertly(file, mmap=file.io != "pread"), label, key, quiet=True)[
            0
        ]
        if all(offset is None for offset in offsets):
            return catalog_of_tensors(mapped, label)
    entries = [
        (name, *form, mapped[name].detach() if offset is None else file, offset or 0)
        for name, form, offset in zip(tensors, described, offsets)
    ]
    places = (
        (offset, *description) if offset is not None and tensor.numel() else None
        for offset, description, tensor in zip(offsets, described, tensors.values())
    )
    return replace(catalog_of(entries), ties=find_ties(tensors, places))


def _offset_in_file(tensor: torch.Tensor, records: set[tuple[int, int]]) -> int | None:
    """Where a meta tensor's bytes lie, if they lie in order and torch says where."""
    storage = tensor.untyped_storage()
    # torch 2.6 gives no offset.
    offset: int = getattr(storage, "_checkpoint_offset", -1)
    start = int(tensor.storage_offset()) * tensor.element_size()
    inside = (offset, storage.nbytes()) in records and start + tensor.nbytes <= storage.nbytes()
    return offset + start if is_plain(tensor) and inside else None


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
