"""Hashes of a checkpoint's files and of its content. docs/hashes.md defines each."""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ckpt_fast.dropin.hashing import hash_model_file, hash_state_dict_keys
from ckpt_fast.engine.reading import ByteReader, load_tensors
from ckpt_fast.engine.settings import thread_count
from ckpt_fast.errors import needs_extra
from ckpt_fast.formats.safetensors_header import data_start
from ckpt_fast.formats.state_dicts import catalog_of_tensors
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.storage.clients import CONNECTIONS
from ckpt_fast.storage.files import Io, SourceFile, kind_of
from ckpt_fast.storage.remote import RemoteFile
from ckpt_fast.tensors.catalog import Catalog

# Users store content hashes, so neither of these may ever change.
_CONTENT_TAG = b"ckpt_fast content 1\n"
_PIECE = 1 << 20

_TASK_BYTES = 8 << 20
_REMOTE_BYTES = 48 << 20  # which are fetched as several requests at once


def hashes(
    source: Source, *, blake3: bool = False, key: str | None = None, io: Io = "auto"
) -> dict[str, str]:
    """`keys` and `content`; for a single file also `sha256`, `autov2` and, if safetensors, `autov3`."""
    from concurrent.futures import ThreadPoolExecutor

    checkpoint = Checkpoint(source, key, io=io)
    files = () if checkpoint.catalog.is_computed else checkpoint.origin.files
    whole_file = isinstance(source, str | os.PathLike) and len(files) == 1 and key is None
    found = {
        "keys": hash_model_file(files[0].beside(os.path.basename(files[0].path)))
        if whole_file
        else hash_state_dict_keys(checkpoint)
    }
    wanted: dict[str, tuple[Any, int]] = {}
    if len(files) == 1:
        wanted["sha256"] = hashlib.sha256(), 0
        if kind_of(files[0]) == "safetensors":
            wanted["autov3"] = hashlib.sha256(), data_start(files[0])
        if blake3:
            with needs_extra("blake3", "blake3"):
                from blake3 import blake3 as new_blake3
            wanted["blake3"] = new_blake3(), 0
    # Each whole-file hash is serial, so they run beside one another and beside the content hash.
    stop: list[bool] = []
    with ThreadPoolExecutor() as pool:
        try:
            running = {
                name: pool.submit(_hash_file, files[0], *how, stop) for name, how in wanted.items()
            }
            found["content"] = content_hash(checkpoint)
            for name, future in running.items():
                found[name] = future.result()
                if name == "sha256":
                    found["autov2"] = found[name][:10]
        finally:
            stop.append(True)
    for file in files:
        file.check()
    return found


def _hash_file(file: SourceFile, digest: Any, start: int, stop: list[bool]) -> str:
    reader, is_remote = ByteReader([file]), isinstance(file, RemoteFile)
    step = _REMOTE_BYTES if is_remote else _TASK_BYTES
    for offset in range(start, file.size, step):
        if stop:
            break
        size = min(step, file.size - offset)
        digest.update(file.read(offset, size) if is_remote else reader.read(0, offset, size))
    return str(digest.hexdigest())


def content_hash(source: Source) -> str:
    """The same for the same named tensors, however they are sharded, ordered or stored."""
    from concurrent.futures import ThreadPoolExecutor

    catalog = Checkpoint(source).catalog
    catalog.check_files()

    def work(reader: ByteReader, pieces: list[tuple[bytes, int, int, int]]) -> bytes:
        return b"".join(
            heading + (hashlib.sha256(reader.read(store, offset, size)).digest() if size else b"")
            for heading, store, offset, size in pieces
        )

    digest = hashlib.sha256(_CONTENT_TAG)
    waits = any(isinstance(store, RemoteFile) for store in catalog.stores)
    with ThreadPoolExecutor(CONNECTIONS if waits else thread_count()) as pool:
        for own in _in_memory(catalog) if catalog.is_lazy else [catalog]:
            for part in pool.map(partial(work, ByteReader(own.stores)), _tasks(own)):
                digest.update(part)
    catalog.check_files()
    return digest.hexdigest()


def _in_memory(catalog: Catalog) -> Iterator[Catalog]:
    """The tensors of a blend, one at a time, in the order in which they are hashed."""
    for name in sorted(catalog.names, key=str.encode):
        yield catalog_of_tensors(load_tensors(catalog.select([name])), "the blend")


def _tasks(catalog: Catalog) -> Iterator[list[tuple[bytes, int, int, int]]]:
    """Lists of (what goes before the piece's digest, store, offset, size)."""
    places = np.column_stack([catalog.store_ids, catalog.offsets, catalog.sizes]).tolist()
    task, load = [], 0
    for name, row in sorted((name.encode(), row) for row, name in enumerate(catalog.names)):
        dtype, shape = catalog.dtype(row).name.encode(), catalog.shapes[row]
        layout = f"<Q{len(name)}sQ{len(dtype)}sQ{len(shape)}Q"
        heading = struct.pack(layout, len(name), name, len(dtype), dtype, len(shape), *shape)
        store, offset, size = places[row]
        for start in range(0, max(size, 1), _PIECE):
            task.append(
                (b"" if start else heading, store, offset + start, min(_PIECE, size - start))
            )
            load += task[-1][3]
            if load >= _TASK_BYTES:
                yield task
                task, load = [], 0
    yield task
