"""Lays out a torch zip file, so that the engine can write each tensor straight to its place."""

from __future__ import annotations

import bisect
import io
import itertools
import math
import os
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import FormatError, file_errors
from ckpt_fast.formats import pickles
from ckpt_fast.formats.pickles import Pickled, named
from ckpt_fast.formats.shards import Entry, Shard
from ckpt_fast.formats.torch_archives import (
    RECIPE_RECORD,
    STORAGE_TYPES,
    Storage,
    read_bytes,
    understood,
)
from ckpt_fast.formats.wrappers import Wrapper, wrapped
from ckpt_fast.tensors.catalog import Store
from ckpt_fast.tensors.expressions import Constant

_ALIGNMENT, _BLOCK = 64, 4 << 20
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_TYPES.items()}


class Record(NamedTuple):
    name: str
    size: int
    header_at: int
    data_at: int
    source: tuple[Store, int] | None  # None if the engine writes it


class _Headless(Shard):
    def header(self, metadata: Mapping[str, str]) -> tuple[bytes, ...]:
        return ()


def _tensor(shape: Shape, dtype: Dtype) -> Pickled:
    if dtype.torch_name is None:
        raise FormatError(f"torch has no dtype for {dtype.name} tensors")
    size, shape = math.prod(shape) * dtype.bits // 8, dtypes.torch_shape(shape, dtype)
    strides = [*itertools.accumulate((max(own, 1) for own in shape[::-1]), int.__mul__, initial=1)]
    view: Any = 0, shape, tuple(strides[-2::-1]), False, OrderedDict()
    if dtype in _STORAGE_NAMES:
        storage = Storage(named("torch", _STORAGE_NAMES[dtype]), math.prod(shape))
        return named("torch._utils", "_rebuild_tensor_v2")(storage, *view)
    storage = Storage(named("torch.storage", "UntypedStorage"), size)
    return named("torch._utils", "_rebuild_tensor_v3")(
        storage, *view, named("torch", dtype.torch_name)
    )


def lay_out(
    tensors: Mapping[int, Entry], ties: Mapping[str, str], wrapper: Wrapper | None
) -> tuple[Shard, list[Record]]:
    """The shard ends where the zip's directory will start."""
    nodes: dict[str, Pickled] = {}
    rows: dict[Storage, int] = {}
    made: dict[tuple[str, Dtype], Pickled] = {}
    for row, (name, shape, dtype) in tensors.items():
        nodes[name] = made.setdefault((ties.get(name, name), dtype), _tensor(shape, dtype))
        rows.setdefault(nodes[name].args[0], row)
    keys: dict[Storage, int] = {}

    def identity(value: Any) -> Any:
        if not isinstance(value, Storage):
            return None
        return "storage", value.kind, str(keys.setdefault(value, len(keys))), "cpu", value.count

    tree, protocol = wrapped(nodes, wrapper)
    with understood(wrapper and wrapper.file, "a file whose objects can be carried over"):
        small = {
            "data.pkl": pickles.dumps(tree, protocol, identity),
            "byteorder": b"little",
            "version": b"3\n",
        }
        contents: list[Any] = [
            (name, len(data), (Constant(data), 0)) for name, data in small.items()
        ]
        contents += [
            (f"data/{key}", own.nbytes, own.archive and own.place()) for own, key in keys.items()
        ]
    records, end = [], 0
    for name, size, source in contents:
        data_at = end + len(_info(name, size, 0).FileHeader())
        data_at += -data_at % _ALIGNMENT
        records.append(Record(name, size, end, data_at, source))
        end = data_at + size
    offsets = [records[len(small) + keys[storage]].data_at for storage in rows]
    return _Headless(
        "", b"", end, np.array([*rows.values()], np.int64), np.array(offsets, np.int64)
    ), records


def _info(name: str, size: int, padding: int) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(f"archive/{name}")
    info.file_size, info.compress_size, info.CRC = size, size, 0
    info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # as torch pads
    return info


Put = Callable[[Any, int], None]  # takes bytes, and their place in the file


def _blocks(record: Record) -> Iterator[tuple[int, int]]:
    return ((start, min(record.size - start, _BLOCK)) for start in range(0, record.size, _BLOCK))


def _carry(record: Record, put: Put) -> int:
    """Writes a record that the engine does not, and gives its CRC."""
    if record.source is None:
        return 0
    (store, offset), crc = record.source, 0
    for start, size in _blocks(record):
        put(data := read_bytes(store, offset + start, size), record.data_at + start)
        crc = zlib.crc32(data, crc)
    return crc


def _head(record: Record, crc: int, put: Put) -> zipfile.ZipInfo:
    name, size, header_at, data_at, _ = record
    info = _info(name, size, data_at - header_at - len(_info(name, size, 0).FileHeader()))
    info.CRC = crc
    put(info.FileHeader(), header_at)
    info.header_offset, info.extra = header_at, b""
    return info


def _end(last: Record, infos: Iterable[zipfile.ZipInfo], recipe: str, put: Put) -> None:
    start = last.data_at + last.size

    class Tail(io.BytesIO):
        def tell(self) -> int:
            return start + super().tell()

        def seek(self, place: int, whence: int = 0) -> int:
            return start + super().seek(place - start)

    with zipfile.ZipFile(tail := Tail(), "w") as archive:
        archive.filelist += infos
        archive.writestr(zipfile.ZipInfo(f"archive/{RECIPE_RECORD}"), recipe)
    put(tail.getvalue(), start)


def finish(path: Path, records: Sequence[Record], recipe: str, threads: int) -> None:
    """Writes all but the tensors, which are in place, through to the disk."""

    def complete(record: Record) -> zipfile.ZipInfo:
        crc = _carry(record, put)
        for start, size in () if record.source else _blocks(record):
            crc = zlib.crc32(os.pread(stream.fileno(), size, record.data_at + start), crc)
            if hasattr(os, "posix_fadvise"):  # or reading it back would fill the page cache
                os.posix_fadvise(
                    stream.fileno(), record.data_at + start, size, os.POSIX_FADV_DONTNEED
                )
        return _head(record, crc, put)

    def put(data: bytes, at: int) -> None:
        while data:
            written = os.pwrite(stream.fileno(), data, at)
            data, at = data[written:], at + written

    with file_errors(path), open(path, "r+b") as stream:
        with ThreadPoolExecutor(threads, "ckpt_fast") as pool:
            _end(records[-1], list(pool.map(complete, records)), recipe, put)
        os.fsync(stream.fileno())


class Streamed:
    """The same for a file that cannot be read back: the tensors' bytes pass through here."""

    def __init__(self, records: Sequence[Record], recipe: str, put: Put) -> None:
        self._records, self._recipe, self._put = records, recipe, put
        self._infos: dict[int, zipfile.ZipInfo] = {}
        self._sums: dict[int, tuple[int, int]] = {}  # each record's CRC, up to a place
        self._early: dict[int, bytes] = {}  # by place: a CRC is taken in order
        self._next = 0
        self._advance()

    def write(self, data: Any, at: int) -> None:
        self._put(data, at)
        number = bisect.bisect(self._records, at, key=lambda own: own.data_at) - 1
        record = self._records[number]
        crc, reached = self._sums.get(number, (0, record.data_at))
        self._early[at] = data if at == reached else bytes(data)
        while (own := self._early.pop(reached, None)) is not None:
            crc, reached = zlib.crc32(own, crc), reached + len(own)
        self._sums[number] = crc, reached
        if reached == record.data_at + record.size:
            self._infos[number] = _head(record, crc, self._put)
            self._advance()

    def _advance(self) -> None:
        """Up to the next tensor that is still to come, or else to the end."""
        for number in range(self._next, len(self._records)):
            self._next, record = number, self._records[number]
            if number not in self._infos:
                if record.size and not record.source:
                    return
                self._infos[number] = _head(record, _carry(record, self._put), self._put)
        _end(
            self._records[-1],
            [own for _, own in sorted(self._infos.items())],
            self._recipe,
            self._put,
        )
