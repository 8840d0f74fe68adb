"""Targets of DTensors, as FSDP2 holds them: each rank writes, and so reads, only its own part."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.tasks import Pieces
from ckpt_fast.errors import ArgumentError
from ckpt_fast.tensors.expressions import Runs

if TYPE_CHECKING:
    import torch


def reshard(target: Any) -> None:
    """After a forward pass, some modules hold gathered copies, which they will throw away."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in target.modules() if kind and hasattr(target, "modules") else ():
        if isinstance(module, kind):  # type: ignore[arg-type]
            module.reshard()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def runs_held(tensor: Any, name: str) -> Runs:
    """The runs of the whole that are this rank's, in the order of its own elements."""
    if odd := [own for own in tensor.placements if own.is_partial()]:
        raise ArgumentError(
            f"the target's {name!r} has the placement {odd[0]}, and so holds no values to replace"
        )
    [chunk] = tensor.__create_chunk_list__()
    shape, corner, sizes = tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes)
    if local(tensor).numel() != math.prod(sizes):
        raise ArgumentError(f"cannot tell which part of the target's {name!r} this rank holds")
    if not local(tensor).numel() or not shape:
        return Runs(*np.array([[0], [0], [local(tensor).numel()]]))
    cut = max((axis for axis in range(len(shape)) if sizes[axis] < shape[axis]), default=0)
    starts = np.zeros(1, np.int64)
    for axis in range(cut + 1):
        own = corner[axis] + np.arange(sizes[axis] if axis < cut else 1)
        starts = (starts[:, None] + own * math.prod(shape[axis + 1 :])).ravel()
    return Runs.of(0, starts, math.prod(sizes[cut:]))


def clipped(pieces: Pieces, held: Mapping[int, tuple[Runs, dtypes.Dtype]]) -> Pieces:
    """Pieces that were bound for whole tensors, cut down to what these outputs hold of them."""
    slots = pieces.outputs["store"]
    parts = [pieces.part(~np.isin(slots, list(held)))]
    for index in np.flatnonzero(np.isin(slots, list(held))).tolist():
        offset, slot, code = pieces.outputs[index].tolist()
        runs, dtype = held[slot]
        size, unit = tables.ITEM_SIZE[code], 1 if dtype.kind == "float" else dtype.bits // 8
        firsts = unit * runs.starts - offset // size  # as the piece's tensor counts
        starts = np.maximum(firsts, pieces.starts[index])
        ends = np.minimum(firsts + unit * runs.counts, pieces.starts[index] + pieces.counts[index])
        outputs = tables.operands(slot, (unit * runs.places - firsts) * size, code)
        own = pieces.part(np.full(len(starts), index))._replace(
            starts=starts, counts=ends - starts, outputs=outputs
        )
        parts.append(own.part(ends > starts))
    return Pieces.joined(parts)
