"""Reads the catalog of one file of weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ckpt_fast.caches import Cache
from ckpt_fast.errors import FormatError
from ckpt_fast.formats import zero
from ckpt_fast.formats.safetensors_header import read_header
from ckpt_fast.formats.state_dicts import Weights, find_weights
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import catalog_of_saved, outline
from ckpt_fast.storage.files import Kind, SourceFile, kind_of
from ckpt_fast.tensors.catalog import Catalog

_headers: Cache[SourceFile, Catalog] = Cache(limit=200_000, size=len)


def kind(file: SourceFile) -> Kind:
    return "safetensors" if file in _headers else kind_of(file)


def known_files(sources: Iterable[object]) -> tuple[SourceFile, ...] | None:
    """The files, if each source is the path of a safetensors file that was read before, as it is now."""
    try:
        files = tuple(map(SourceFile.open, sources))  # type: ignore[arg-type]
    except (OSError, TypeError, ValueError):
        return None
    return files if all(map(_headers.touch, files)) else None


def read_weights(file: SourceFile, key: str | None) -> Catalog:
    return read_with_place(file, key)[0]


def read_with_place(file: SourceFile, key: str | None) -> tuple[Catalog, Weights | None]:
    """And for a torch file, where in it the weights are."""
    if (found := kind(file)) == "index":
        raise FormatError(f"{file} is a JSON file where a shard should be")
    if found == "safetensors":
        return _headers.get(file, lambda: read_header(file)) if file.is_settled() else read_header(
            file
        ), None
    with understood(file):
        content = outline(Archive(file).content)
        default = zero.key_of_lone_file(content, file)
        weights = find_weights(content, str(file), key or default)
        return replace(catalog_of_saved(weights.tensors, file), key=key and weights.key), weights
