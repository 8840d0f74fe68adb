"""How a sparse merge thins and scales its deltas. See Mask in csrc/core/table.h."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.engine.tables import Records

# Places in the ranking of some elements: the largest first, and then the lowest index.
Cuts: TypeAlias = NDArray[Any]

NO_CUT: Cuts = np.array((-1, 0), _cpu.CUT)
ABOVE_ALL: Cuts = np.array((2**31 - 1, 0), _cpu.CUT)


def cuts_at(magnitudes: ArrayLike, inclusive: bool) -> Cuts:
    """Those that have greater magnitudes above them, in fp32; with `inclusive`, equal ones too."""
    with np.errstate(over="ignore"):
        bits = np.abs(magnitudes, dtype=np.float64).astype(np.float32).view(np.int32)
    cuts = np.empty(bits.shape, _cpu.CUT)
    cuts["magnitude"], cuts["index"] = bits, np.iinfo(np.int64).max * inclusive
    return cuts


def magnitudes_at(cuts: Cuts) -> Floats:
    return cuts["magnitude"].astype(np.int32).view(np.float32).astype(np.float64)


@dataclass(frozen=True)
class LineFactors:
    """A number for each input of a tensor, in each of its rows or columns."""

    row: int  # the elements in one
    by_column: bool
    values: Floats  # [K, lines], contiguous


@dataclass(frozen=True)
class Masks:
    """For T tensors of K inputs, the base first. Each array broadcasts to [T, K]."""

    keep: Cuts = field(default_factory=lambda: NO_CUT)  # only what is above these is kept
    drop: Cuts = field(default_factory=lambda: NO_CUT)  # and only what is not above these
    scale: ArrayLike = 1.0  # of what is kept; the base's scales the combined delta
    keys: ArrayLike = 0  # of the random draws
    chance: ArrayLike = 1.0  # of being kept
    # The chance rises evenly with an element's rank in its row, from this much less to as much more.
    chance_range: ArrayLike = 0.0
    rows: Ints | None = None  # [T] the elements in each of those rows
    factors: Mapping[int, LineFactors] = field(default_factory=dict)  # for some of the tensors

    def records(self, lengths: Ints, width: int) -> Records:
        """They hold the addresses of the factors, so these masks must outlive them."""
        masks = np.zeros((len(lengths), width), _cpu.MASK)
        masks["keep"], masks["drop"], masks["scale"] = self.keep, self.drop, self.scale
        masks["key"], masks["size"] = self.keys, lengths[:, None]
        reach = np.broadcast_to(self.chance_range, masks.shape)
        masks["drop_below"] = _draws_that_lose(self.chance + reach)
        if self.rows is not None:
            duels = reach.any(axis=1, keepdims=True)
            masks["duel_below"] = _draws_that_lose(self.chance - reach) * (reach > 0)
            masks["duels"] = duels
            masks["row"] = np.minimum(self.rows, _cpu.LONGEST_DUEL_ROW)[:, None] * duels
        for tensor, own in self.factors.items():
            masks["row"][tensor], masks["by_column"][tensor] = own.row, own.by_column
            masks["factors"][tensor] = [line.ctypes.data for line in own.values]
        return masks


def _draws_that_lose(chance: Floats) -> Floats:
    return np.clip((1 - chance) * 2**32, 0, 2**32 - 1)
