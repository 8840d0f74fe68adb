"""Reads and writes safetensors headers. Nothing after the checks here doubts an offset or a size."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import ArgumentError, FormatError
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import MAX_TENSORS, Catalog

MAX_HEADER_BYTES = 100_000_000
MAX_RANK = 32
DATA_ALIGNMENT = 64
_PAGE = 4096
_MAX_BITS = 2**62


def data_start(file: SourceFile) -> int:
    """The offset of the first byte after the header."""
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"{file} claims a header of {length:,} bytes; the limit is 100 MB")
    if 8 + length > file.size:
        raise _truncated(file, f"at least {8 + length - file.size:,}")
    return 8 + length


@collection_paused()
def read_header(file: SourceFile) -> Catalog:
    """The file's tensors, in the order of their offsets."""
    start = data_start(file)
    entries = _parse(file, file.read(8, start - 8))
    metadata = _metadata(entries.pop("__metadata__", None))
    shapes: list[Shape] = []
    columns: list[int] = []
    # Models repeat a few shapes many times, so each is checked once.
    checked: dict[tuple[Any, ...], tuple[Shape, int, int, int]] = {}
    for name, entry in entries.items():
        try:
            key = (entry["dtype"], type(entry["shape"]), *entry["shape"])
            shape, code, count, size = checked.get(key) or checked.setdefault(key, _describe(entry))
            begin, end = entry["data_offsets"]
            if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < _MAX_BITS:
                raise FormatError(f"has the impossible offsets {entry['data_offsets']!s:.80}")
            if end - begin != size:
                raise FormatError(f"has {end - begin:,} bytes, but its shape needs {size:,}")
        except FormatError as error:
            raise FormatError(f"{file}: tensor {name!r} {error}") from None
        except (KeyError, TypeError, ValueError):
            problem = "needs a dtype, a shape and two data_offsets"
            raise FormatError(f"{file}: tensor {name!r} {problem}") from None
        shapes.append(shape)
        columns += (code, count, begin, end)
    codes, counts, begins, ends = np.array(columns, dtype=np.int64).reshape(-1, 4).T
    missing = start + int(ends.max(initial=0)) - file.size
    if missing > 0:
        raise _truncated(file, f"{missing:,}")
    store_ids = np.zeros(len(shapes), dtype=np.int64)
    found = Catalog(
        list(entries), shapes, codes, counts, store_ids, begins + start, [file], metadata
    )
    if (begins[1:] >= begins[:-1]).all():
        return found
    return found.take(np.argsort(begins, kind="stable").tolist())


def _truncated(file: SourceFile, missing: str) -> FormatError:
    return FormatError(
        f"{file} is truncated: {missing} bytes that its header describes are missing. "
        "Download or save it again"
    )


def _parse(file: SourceFile, raw: bytes) -> dict[str, Any]:
    mentions = raw.count(b'"data_offsets"')
    if mentions > MAX_TENSORS:
        raise FormatError(f"{file} has more than {MAX_TENSORS:,} tensors, the limit")
    try:
        text = raw.rstrip(b"\0 \t\r\n").decode()
        entries = json.loads(text)
        if not isinstance(entries, dict):
            raise ValueError("it is not an object")
        "".join(entries).encode()  # JSON can spell lone surrogates, which are not text
    except RecursionError:
        raise FormatError(f"{file} has a header that is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"{file} has a header that is not valid JSON: {error}") from None
    if mentions > len(entries) - ("__metadata__" in entries):
        uses = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
        if repeated := [name for name, count in uses.items() if count > 1]:
            raise FormatError(f"{file} lists the tensor {repeated[0]!r} more than once")
    return entries


def _describe(entry: dict[str, Any]) -> tuple[Shape, int, int, int]:
    """An entry's shape, dtype code, element count and byte size."""
    shape, dtype = entry["shape"], dtypes.IN_SAFETENSORS.get(entry["dtype"])
    if dtype is None:
        raise FormatError(f"has the unknown dtype {entry['dtype']!r:.40}")
    if type(shape) is not list or any(type(size) is not int or size < 0 for size in shape):
        raise FormatError(f"has the impossible shape {shape!r:.80}")
    if len(shape) > MAX_RANK:
        raise FormatError(f"has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if math.prod(size or 1 for size in shape) * dtype.bits >= _MAX_BITS:
        raise FormatError(f"has the shape {shape!r:.80}, whose size overflows")
    count = math.prod(shape)
    if count * dtype.bits % 8:
        raise FormatError(f"of {count} {dtype.name} values does not end on a whole byte")
    return tuple(shape), dtype.code, count, count * dtype.bits // 8


def _metadata(found: Any) -> dict[str, str]:
    if not isinstance(found, dict):
        return {}
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in found.items()
    }


def encode_entries(tensors: Sequence[tuple[str, Shape, Dtype]]) -> tuple[bytes, list[int], int]:
    """A header's text after its metadata, each tensor's offset in the data, and the data's size.

    Tensors that fill whole pages come first, so that they can be written straight to the disk.
    Then come wider dtypes before narrower, so that each is aligned with no gaps.
    """
    sizes = [math.prod(shape) * dtype.bits // 8 for _, shape, dtype in tensors]
    ranks = [-entry[2].bits if size % _PAGE else -_PAGE for entry, size in zip(tensors, sizes)]
    entries: dict[str, Any] = {}
    offsets, end = [0] * len(tensors), 0
    for index in sorted(range(len(tensors)), key=ranks.__getitem__):
        name, shape, dtype = tensors[index]
        if dtype is dtypes.C128 or name == "__metadata__":
            raise ArgumentError(f"safetensors cannot hold the {dtype} tensor {name!r}")
        offsets[index], end = end, end + sizes[index]
        entries[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": (offsets[index], end)}
    return (b"," if entries else b"") + _compact(entries)[1:], offsets, end


def header_parts(metadata: Mapping[str, str], entries: bytes, data_size: int) -> tuple[bytes, ...]:
    """A whole header, in pieces: outputs that differ only in metadata share the long one."""
    opening = b'{"__metadata__":' + _compact(dict(sorted(metadata.items())))
    length = len(opening) + len(entries)
    padding = -(8 + length) % (_PAGE if data_size >= 1 << 20 else DATA_ALIGNMENT)
    if length + padding > MAX_HEADER_BYTES:
        raise ArgumentError("the header would pass safetensors' 100 MB limit; use smaller shards")
    return (length + padding).to_bytes(8, "little") + opening, entries, b" " * padding


def _compact(content: Mapping[str, Any]) -> bytes:
    # A lone surrogate in inherited metadata would make the whole header unreadable to safetensors.
    return json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
