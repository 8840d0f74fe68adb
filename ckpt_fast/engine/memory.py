"""Mapped input files and the memory of output tensors, both reused between calls."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, caches, dtypes, limits
from ckpt_fast.dtypes import Dtype, Ints, Shape
from ckpt_fast.errors import file_errors
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Stored

if TYPE_CHECKING:
    import torch

# Below this, the C allocator recycles memory well enough.
_POOLED_FROM = 16 << 10
_THREADS_FROM = 1 << 20

_mappings: caches.Cache[SourceFile, _cpu.Mapping] = caches.Cache(
    limit=limits.memory_bytes() // 2, size=lambda mapping: mapping.size
)
_cpu.Block.limit_pool(limits.memory_bytes() // 3)


def map_files(files: Sequence[SourceFile]) -> list[_cpu.Mapping | None]:
    """A mapping of each file, or None where its file system has none to give."""
    if not all(file in _mappings for file in files):
        unmap_deleted()
    mappings = [_map_or_none(file) for file in files]
    if mappings and _cpu.address_space_is_limited():
        _mappings.discard_if(lambda file: True)  # they count against the limit, used or not
    return mappings


def unmap_deleted() -> None:
    """A mapping keeps a deleted file's disk space in use."""
    _mappings.discard_if(lambda file: not file.is_current())


def _map_or_none(file: SourceFile) -> _cpu.Mapping | None:
    try:
        return _mappings.get(file, lambda: _map(file))
    except OSError:
        return None  # reading it instead either works or reports the real fault


def _map(file: SourceFile) -> _cpu.Mapping:
    with file_errors(file), open(file.path, "rb", buffering=0) as stream:
        if os.fstat(stream.fileno()).st_size != file.size:
            file.check()
        return _cpu.Mapping(stream.fileno(), file.size)


@caches.collection_paused()
def new_tensors(
    shapes: Sequence[Shape], codes: Ints, sizes: Ints, device: torch.device
) -> list[torch.Tensor]:
    """Uninitialised tensors, each with a storage of its own."""
    import torch

    kinds = codes.tolist()
    types = {code: dtypes.ALL[code].to_torch() for code in set(kinds)}
    if dtypes.F4.code in types:
        shapes = [dtypes.torch_shape(shape, dtypes.ALL[code]) for shape, code in zip(shapes, kinds)]
    pooled_from = _POOLED_FROM if device.type == "cpu" else float("inf")
    empty, wrap, block = torch.empty, torch.frombuffer, _cpu.Block
    return [
        wrap(block(size), dtype=types[code]).resize_(shape)
        if size >= pooled_from
        else empty(shape, dtype=types[code], device=device)
        for shape, code, size in zip(shapes, kinds, sizes.tolist())
    ]


def new_state(
    catalog: Catalog, codes: Ints, device: torch.device
) -> tuple[dict[str, torch.Tensor], list[torch.Tensor], Ints]:
    """Uninitialised tensors by name; and those that are not second names, with their rows."""
    rows, names, shapes = np.arange(len(catalog)), catalog.names, catalog.shapes
    if catalog.ties:
        rows = rows[[name not in catalog.ties for name in names]]
        names, shapes = [names[row] for row in rows], [shapes[row] for row in rows]
    tensors = new_tensors(
        shapes, codes[rows], (catalog.counts * dtypes.BITS[codes] // 8)[rows], device
    )
    state = dict(zip(names, tensors))
    if catalog.ties:
        state = {name: state[catalog.owner(name)] for name in catalog.names}
    return state, tensors, rows


def small_copy(tensor: Stored) -> torch.Tensor | None:
    """A tensor of a mapped file, if it is too small to be worth a job table."""
    import torch

    shape, dtype, file, offset = tensor
    if type(file) is not SourceFile or file.io == "pread" or dtype.bits < 8:
        return None
    if (size := tensor.nbytes) >= _THREADS_FROM:
        return None
    file.check()
    if (mapping := map_files([file])[0]) is None:
        return None
    copy = torch.empty(shape, dtype=dtype.to_torch(), device="cpu")
    ctypes.memmove(copy.data_ptr(), mapping.address + offset, size)
    return copy


def private_views(catalog: Catalog, dtype: Dtype | None) -> dict[str, torch.Tensor]:
    """Copy-on-write views of the tensors that lie aligned in a file, and need no cast to `dtype`."""
    import torch

    usable = (catalog.offsets % np.maximum(dtypes.BITS[catalog.dtypes] // 8, 1) == 0) & (
        catalog.counts > 0
    )
    usable &= dtypes.BITS[catalog.dtypes] >= 8
    if dtype is not None:
        floats = (dtypes.IS_FLOAT | dtypes.IS_EXOTIC)[catalog.dtypes]
        usable &= ~floats | (catalog.dtypes == dtype.code)
    buffers = [
        _private_mapping(store) if type(store) is SourceFile else None for store in catalog.stores
    ]
    types = {code: dtypes.ALL[code].to_torch() for code in set(catalog.dtypes[usable].tolist())}
    columns = (
        column.tolist()
        for column in (usable, catalog.store_ids, catalog.dtypes, catalog.counts, catalog.offsets)
    )
    views = {
        name: torch.frombuffer(
            buffers[store], dtype=types[code], count=count, offset=offset
        ).resize_(shape)
        for name, shape, wanted, store, code, count, offset in zip(
            catalog.names, catalog.shapes, *columns
        )
        if wanted and buffers[store] is not None
    }
    views.update({alias: views[first] for alias, first in catalog.ties.items() if first in views})
    return views


def _private_mapping(file: SourceFile) -> memoryview | None:
    import torch

    file.check()
    try:
        return (
            torch.from_file(
                file.path, shared=False, size=file.size, dtype=torch.uint8, device="cpu"
            )
            .numpy()
            .data
        )
    except RuntimeError:
        return None  # the file system has no mmap
