"""The two containers of torch.save, zip and legacy: their pickle, and where each storage lies."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype
from ckpt_fast.errors import CheckpointError, FormatError, file_errors, printable
from ckpt_fast.formats import pickles
from ckpt_fast.storage.files import SourceFile, kind_of
from ckpt_fast.tensors.catalog import Store
from ckpt_fast.tensors.expressions import Constant

RECIPE_RECORD = ".data/ckpt_fast.recipe"
STORAGE_TYPES = {
    f"{kind}Storage": dtypes.BY_TORCH_NAME[f"torch.{name}"]
    for kind, name in {
        **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
        **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
        **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    }.items()
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of a name and of extra fields


@dataclass(frozen=True, eq=False)
class Storage:
    kind: Any  # its class, as the pickle names it
    count: int
    archive: Archive | None = None  # None for one that is yet to be written
    key: str = ""

    @property
    def dtype(self) -> Dtype:
        return STORAGE_TYPES.get(self.kind.name, dtypes.U8)

    @property
    def nbytes(self) -> int:
        return self.count * (4 if self.kind.name == "QInt32Storage" else self.dtype.bits // 8)

    def place(self) -> tuple[Store, int]:
        assert self.archive is not None
        return self.archive.place(self)


@contextmanager
def understood(file: object, what: str = "a torch file") -> Iterator[None]:
    """A pickle can hold anything where we expect one thing, so any error here is the file's."""
    try:
        with file_errors(file):
            yield
    except (CheckpointError, Warning):
        raise
    except Exception as error:
        reason = printable(f"{type(error).__name__}: {error}"[:200])
        raise FormatError(f"{file} is truncated, damaged or not {what}: {reason}") from None


class Archive:
    """`content` is the pickle's tree. `span` is the start and size of a zip within a larger file."""

    def __init__(self, file: SourceFile, span: tuple[int, int] | None = None) -> None:
        self.file, self.protocol, self.recipe = file, 2, b""
        self._storages: dict[str, Storage] = {}
        self._places: dict[str, tuple[Store, int]] = {}
        with understood(file):
            if span is None and kind_of(file) == "torch-legacy":
                self.is_mappable, self.content = False, self._read_legacy()
            else:
                self.content = self._read_zip(*(span or (0, file.size)))

    def _storage(self, identity: tuple[Any, ...]) -> Any:
        if identity[0] == "module":  # old files have the source of each module's class beside it
            return identity[1]
        _, kind, key, _, count, *view = identity
        if any(view):
            raise FormatError(f"{self.file} has views of storages, as only torch before 0.4 wrote")
        return self._storages.setdefault(key, Storage(kind, count, self, key))

    def _read_legacy(self) -> Any:
        with io.BufferedReader(self.file.stream(), 1 << 16) as stream:
            _, _, _, content, keys = (pickles.load(stream, self._storage) for _ in range(5))
            at = stream.tell()
        for key in keys:  # each follows its count
            self._places[key] = self.file, at + 8
            at += 8 + self._storages[key].nbytes
        if at > self.file.size or len(keys) < len(self._storages):
            raise FormatError(f"{self.file} is truncated: its tensors end at byte {at:,}")
        return content

    def _read_zip(self, start: int, size: int) -> Any:
        self._window = self.file.stream(start, size)
        self._start, self._size = start, size
        listed = zipfile.ZipFile(self._window).infolist()
        self._entries = {entry.filename.partition("/")[2]: entry for entry in listed}
        if "constants.pkl" in self._entries:
            raise FormatError(f"{self.file} is a TorchScript program, not a state dict")
        if "data.pkl" not in self._entries:
            raise FormatError(f"{self.file} is a zip file, but not a torch one: it has no data.pkl")
        self._is_little = "byteorder" not in self._entries or self._record("byteorder") == b"little"
        self.is_mappable = self._is_little and not any(entry.compress_type for entry in listed)
        self.recipe = self._record(RECIPE_RECORD) if RECIPE_RECORD in self._entries else b""
        data = self._record("data.pkl")
        self.protocol = data[1] if data.startswith(b"\x80") else 2
        return pickles.load(io.BytesIO(data), self._storage)

    def _offset(self, entry: zipfile.ZipInfo) -> int:
        header = self.file.read(self._start + entry.header_offset, _LOCAL_HEADER.size)
        offset: int = entry.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        if offset + entry.file_size > self._size:
            raise FormatError(f"{self.file} is truncated within {printable(entry.filename)}")
        return self._start + offset

    def _record(self, name: str) -> bytes:
        entry = self._entries[name]
        if entry.compress_type:
            return bytes(zipfile.ZipFile(self._window).read(entry))
        # Not through zipfile, since torch may have been told to write no CRCs.
        return self.file.read(self._offset(entry), entry.file_size)

    def place(self, storage: Storage) -> tuple[Store, int]:
        """One that is compressed, or big-endian, is read into memory."""
        if storage.key not in self._places:
            entry = self._entries[name := f"data/{storage.key}"]
            if entry.file_size < storage.nbytes:
                raise FormatError(
                    f"{self.file} is damaged: {printable(entry.filename)} is too short"
                )
            if self._is_little and not entry.compress_type:
                self._places[storage.key] = self.file, self._offset(entry)
            else:
                data, size = self._record(name), storage.dtype.bits // 8
                size //= 1 + (storage.dtype.kind == "complex")
                data = (
                    data
                    if self._is_little
                    else np.frombuffer(data, f"u{size}").byteswap().tobytes()
                )
                self._places[storage.key] = Constant(data), 0
        return self._places[storage.key]


def read_bytes(store: Any, offset: int, size: int) -> bytes:
    """From where a storage lies."""
    return (
        store.data[offset : offset + size]
        if isinstance(store, Constant)
        else store.read(offset, size)
    )
