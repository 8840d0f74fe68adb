"""Divides an output's tensors among safetensors files, named as the loaders expect."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt_fast.dtypes import Dtype, Ints, Shape
from ckpt_fast.formats.safetensors_header import encode_entries, header_parts
from ckpt_fast.storage.files import encode_json

Entry = tuple[str, Shape, Dtype]


@dataclass(frozen=True)
class Shard:
    name: str  # relative to the output
    entries: bytes
    data_size: int
    tensors: Ints  # places in the output's list of tensors
    offsets: Ints  # within the data

    def header(self, metadata: Mapping[str, str]) -> tuple[bytes, ...]:
        return header_parts(metadata, self.entries, self.data_size)


def single_file(name: str, tensors: Mapping[int, Entry]) -> Shard:
    entries, offsets, size = encode_entries(list(tensors.values()))
    return Shard(
        name, entries, size, np.array(list(tensors), np.int64), np.array(offsets, np.int64)
    )


def directory(
    tensors: Mapping[int, Entry], stems: Mapping[str, str], limit: int
) -> tuple[list[Shard], dict[str, bytes]]:
    """The shards and the index files. `stems` gives the folders that take "folder/name" tensors."""
    folders: dict[str, dict[int, Entry]] = {}
    for place, (name, shape, dtype) in tensors.items():
        folder = max((f for f in stems if name.startswith(f"{f}/")), key=len, default="")
        inner = name[len(folder) + 1 :] if folder else name
        folders.setdefault(folder, {})[place] = (inner, shape, dtype)
    shards, indexes = [], {}
    for folder, entries in (folders or {"": {}}).items():
        prefix, stem = f"{folder}/" if folder else "", stems.get(folder, "model")
        # PEFT and sentence-transformers' modules read no shards.
        unsharded = stem == "adapter_model" or folder[:1].isdigit()
        groups = _fill(entries, math.inf if unsharded else limit)
        if len(groups) == 1:
            shards.append(single_file(f"{prefix}{stem}.safetensors", entries))
            continue
        names = [f"{stem}-{i + 1:05}-of-{len(groups):05}.safetensors" for i in range(len(groups))]
        shards += [single_file(prefix + name, group) for name, group in zip(names, groups)]
        indexes[f"{prefix}{stem}.safetensors.index.json"] = _index(names, groups)
    return shards, indexes


def _size(entry: Entry) -> int:
    return math.prod(entry[1]) * entry[2].bits // 8


def _fill(entries: Mapping[int, Entry], limit: float) -> list[dict[int, Entry]]:
    """Shards in order, each within the limit unless it is one larger tensor."""
    groups: list[dict[int, Entry]] = [{}]
    used = 0
    for place, entry in entries.items():
        if groups[-1] and used + _size(entry) > limit:
            groups.append({})
            used = 0
        groups[-1][place] = entry
        used += _size(entry)
    return groups


def _index(names: Sequence[str], groups: Sequence[Mapping[int, Entry]]) -> bytes:
    placed = [(entry, name) for name, group in zip(names, groups) for entry in group.values()]
    total = sum(_size(entry) for entry, _ in placed)
    weight_map = dict(sorted((entry[0], name) for entry, name in placed))
    return encode_json({"metadata": {"total_size": total}, "weight_map": weight_map})
