"""Cuts work into windows whose staged data fits a buffer. See csrc/cpu/windows.h."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.engine.tables import Records, Work


class Window(NamedTuple):
    # Its stores are the original ones; the two numbers after them are the input and output buffers.
    work: Work
    origins: Ints  # the original job of each job
    loads: Records
    saves: Records
    load_bytes: int
    save_bytes: int
    done: float  # the share of all the work that this window completes


def windows(
    work: Work, loaded: Flags, saved: Flags, budgets: Iterable[int], granule: int = 64
) -> Iterator[Window]:
    """Windows in order, each planned only when it is asked for, and within the next budget.

    `loaded` and `saved` say of each store whether reading it, and writing it, goes through a buffer.
    """
    cutter = _cpu.Windows(work.table(), loaded, saved, granule)
    for budget in budgets:
        if (found := cutter.next(budget)) is None:
            return
        yield Window(Work(work.stores, *found[0]), *found[1:])


def as_copies(transfers: Records, buffer: int) -> tuple[Records, Records]:
    """Byte operands for both ends of some transfers: in the stores, and in the buffer."""
    ends = np.empty((2, len(transfers)), _cpu.OPERAND)
    ends["dtype"] = _cpu.BYTES
    ends["store"][0], ends["offset"][0] = transfers["store"], transfers["offset"]
    ends["store"][1], ends["offset"][1] = buffer, transfers["buffer_offset"]
    return ends[0], ends[1]
