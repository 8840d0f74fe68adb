"""Joins the pieces that ranks saved into whole tensors. No bytes move."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckpt_fast.dtypes import Dtype, Shape
from ckpt_fast.errors import FormatError
from ckpt_fast.tensors.catalog import Catalog, Store, Stored, catalog_of
from ckpt_fast.tensors.expressions import BLOCK, Assembled


class Piece(NamedTuple):
    corner: Shape  # where it starts in the whole, along each axis
    tensor: Stored


class Assembly:
    def __init__(self, label: object) -> None:
        self._label = label
        self._tensors: dict[str, tuple[Shape, Dtype, Store | None, int]] = {}
        self._stores: dict[int, tuple[int, Store]] = {}
        self._blocks, self._places, self._firsts = array("q"), [0], [0]

    def add_whole(self, name: str, tensor: Stored) -> None:
        self._tensors[name] = tensor

    def add(
        self, name: str, shape: Shape, pieces: Sequence[Piece], final: Shape | None = None
    ) -> None:
        """Pieces may be empty, or repeat one another. `final` is another shape of as many elements."""
        final, dtype = shape if final is None else final, pieces[0].tensor.dtype
        boxes = {
            (own.corner, own.tensor.shape): own.tensor
            for own in pieces[::-1]
            if all(own.tensor.shape)
        }
        if any(own.dtype is not dtype for own in boxes.values()) or (
            dtype.bits < 8 and len(boxes) > 1
        ):
            raise FormatError(
                f"{self._label}: the pieces of {name!r} differ in dtype, or are packed"
            )
        self._check_cover(name, shape, list(boxes))
        if len(boxes) <= 1:
            return self.add_whole(
                name, next(iter(boxes.values()), pieces[0].tensor)._replace(shape=final)
            )
        cut = max(
            axis for _, sizes in boxes for axis, size in enumerate(sizes) if size < shape[axis]
        )
        steps = [math.prod(shape[axis + 1 :]) * dtype.bits // 8 for axis in range(len(shape))]
        for (corner, sizes), (_, _, store, source) in boxes.items():
            number = self._stores.setdefault(id(store), (len(self._stores), store))[0]
            place = self._places[-1] + sum(map(int.__mul__, corner, steps))
            size, count = sizes[cut] * steps[cut], sizes[cut - 1] if cut else 1
            for outer in itertools.product(*map(range, sizes[: max(cut - 1, 0)])):
                at = place + sum(map(int.__mul__, outer, steps))
                self._blocks.extend((number, source, at, size, count, steps[cut - 1]))
                source += size * count
        self._tensors[name] = final, dtype, None, self._places[-1]
        self._places.append(self._places[-1] + -(-shape[0] * steps[0] // 64) * 64)
        self._firsts.append(len(self._blocks) * self._blocks.itemsize // BLOCK.itemsize)

    def _check_cover(self, name: str, shape: Shape, boxes: list[tuple[Shape, Shape]]) -> None:
        held = sum(math.prod(sizes) for _, sizes in boxes)
        if held < math.prod(shape):
            raise FormatError(
                f"{self._label} lacks a rank: its files hold {held:,} of the {math.prod(shape):,} "
                f"elements of {name!r}"
            )
        if boxes and shape and (held > math.prod(shape) or not _lie_apart(shape, boxes)):
            raise FormatError(
                f"{self._label}: the pieces of {name!r} overlap, or do not fit {list(shape)}. Are "
                "files of two saves mixed?"
            )

    def catalog(self, ties: Mapping[str, str] | None = None) -> Catalog:
        """`ties` gives second names."""
        stores = [store for _, store in self._stores.values()]
        blocks = np.frombuffer(self._blocks, BLOCK)
        whole = Assembled(stores, blocks, np.array(self._places), np.array(self._firsts))
        ties = {
            name: first
            for name, first in (ties or {}).items()
            if first in self._tensors and name != first
        }
        tensors = {name: own for name, own in self._tensors.items() if name not in ties}
        tensors.update((name, tensors[first]) for name, first in ties.items())
        entries = [
            (n, shape, dtype, whole if s is None else s, at)
            for n, (shape, dtype, s, at) in tensors.items()
        ]
        return catalog_of(entries, ties)


def _lie_apart(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    starts, sizes = np.array(boxes).transpose(1, 0, 2)
    ends = starts + sizes
    if (starts < 0).any() or (ends > shape).any():
        return False
    # On a grid, where the spans along each axis are equal or apart, boxes that differ are apart.
    spans = (sorted(set(zip(a, b))) for a, b in zip(starts.T.tolist(), ends.T.tolist()))
    if all(left[1] <= right[0] for own in spans for left, right in itertools.pairwise(own)):
        return True
    return all(((a < ends) & (starts < b)).all(axis=1).sum() == 1 for a, b in zip(starts, ends))
