"""Checkpoints that are a file for each rank: of DTensors, or of safetensors with their offsets."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Shape
from ckpt_fast.errors import FormatError, MissingFileError
from ckpt_fast.formats.assembly import Assembly, Piece
from ckpt_fast.formats.pickles import attributes
from ckpt_fast.formats.safetensors_header import read_header
from ckpt_fast.formats.state_dicts import find_weights
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import Distributed, outline, plain_view
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.remote import each
from ckpt_fast.tensors.catalog import Catalog, Stored

OFFSETS = "DCP_SHARDING_INFO"

# For each axis that is cut, the axes of the mesh that cut it, in turn.
Cuts = tuple[tuple[int, tuple[int, ...]], ...]


def corners_in(header: Catalog, file: SourceFile) -> dict[str, Shape]:
    """Where each tensor of a safetensors file starts in the whole, as HuggingFaceStorageWriter records."""
    with understood(file, "a rank's safetensors file"):
        listed = json.loads(header.metadata[OFFSETS])
        return {name: tuple(map(int, listed[name]["saved_offsets"])) for name in header.names}


def read_safetensors(files: Sequence[SourceFile], label: object) -> Catalog:
    """No whole shape is recorded, so a tensor ends where its last piece does."""
    pieces: dict[str, list[Piece]] = {}
    for file, header in zip(files, each(read_header, files, label)):
        for name, corner in corners_in(header, file).items():
            pieces.setdefault(name, []).append(Piece(corner, header.tensor(name)))
    assembly = Assembly(label)
    with understood(label, "a set of ranks' files"):
        for name, own in pieces.items():
            ends = (map(sum, zip(corner, tensor.shape, strict=True)) for corner, tensor in own)
            assembly.add(name, tuple(map(max, zip(*ends, strict=True))), own)
    return assembly.catalog()


@collection_paused()
def read_dtensors(files: Sequence[SourceFile], label: object, key: str | None) -> Catalog | None:
    """None if the files hold no DTensor. As in torch, any other tensor is taken from the first rank."""
    parts: dict[str, list[tuple[Shape, Stored]]] = {}  # with each rank's place in the mesh
    layouts: dict[str, tuple[Shape, Cuts]] = {}
    for file in files:
        with understood(file):
            weights = find_weights(outline(Archive(file).content), str(file), key)
            if not any(isinstance(own, Distributed) for own in weights.tensors.values()):
                return None
            views = [own.local for own in weights.tensors.values() if isinstance(own, Distributed)]
            each(lambda view: view.storage.place(), views, file)
            for name, tensor in weights.tensors.items():
                if isinstance(tensor, Distributed):
                    if (place := attributes(tensor.spec["mesh"])["_coordinate_on_dim"]) is None:
                        continue
                    if name not in layouts:
                        layouts[name] = tensor.shape, _cuts(tensor, name, label)
                    parts.setdefault(name, []).append(
                        (tuple(place), plain_view(tensor.local, name, file).stored())
                    )
                elif name not in parts:
                    parts[name] = [((), plain_view(tensor, name, file).stored())]
    assembly = Assembly(label)
    for name, own in parts.items():
        shape, cuts = layouts.get(name, (own[0][1].shape, ()))
        mesh = [max(places) + 1 for places in zip(*(place for place, _ in own))]
        boxes = [_box(shape, cuts, mesh, place) for place, _ in own]
        for (_, sizes), (_, tensor) in zip(boxes, own):
            if sizes != tensor.shape and (all(sizes) or all(tensor.shape)):
                raise MissingFileError(
                    f"{label} lacks a rank, or mixes two saves: a piece of {name!r} is {list(tensor.shape)}, "
                    f"where {math.prod(mesh)} ranks would give {list(sizes)}"
                )
        assembly.add(
            name, shape, [Piece(corner, tensor) for (corner, _), (_, tensor) in zip(boxes, own)]
        )
    return replace(assembly.catalog(), key=weights.key)


def _cuts(tensor: Distributed, name: str, label: object) -> Cuts:
    placements = tensor.spec["placements"]
    if odd := [
        own.name for own in placements if own.name not in ("Shard", "_StridedShard", "Replicate")
    ]:
        raise FormatError(
            f"{label}: tensor {name!r} has the placement {odd[0]}, which is not supported"
        )
    strided = [own.name == "_StridedShard" for own in placements]
    if tensor.spec.get("shard_order") and not any(strided):
        return tuple((own.args[0], tuple(own.args[1])) for own in tensor.spec["shard_order"])
    # FSDP2 marks as strided its cut of what tensor parallelism has cut first.
    cuts: dict[int, list[int]] = {}
    for axis in sorted(range(len(placements)), key=strided.__getitem__):
        if "dim" in (own := attributes(placements[axis])):
            earlier = cuts.setdefault(own["dim"] % tensor.ndim, [])
            if strided[axis] and (len(earlier) != 1 or earlier[0] < axis):
                raise FormatError(
                    f"{label}: tensor {name!r} is strided in a way that is not supported"
                )
            earlier.append(axis)
    return tuple((axis, tuple(own)) for axis, own in cuts.items())


def _box(shape: Shape, cuts: Cuts, mesh: Sequence[int], place: Shape) -> tuple[Shape, Shape]:
    """A rank's corner and sizes, as torch.chunk cuts."""
    corner, sizes = [0] * len(shape), list(shape)
    for axis, by in cuts:
        for own in by:
            each = -(-sizes[axis] // mesh[own])
            skipped = min(each * place[own], sizes[axis])
            corner[axis] += skipped
            sizes[axis] = min(each, sizes[axis] - skipped)
    return tuple(corner), tuple(sizes)
