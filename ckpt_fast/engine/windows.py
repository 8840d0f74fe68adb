"""Cuts work into windows whose staged data fits a buffer. See csrc/cpu/windows.h."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags
from ckpt_fast.engine.tables import Work


def windows(
    work: Work, loaded: Flags, saved: Flags, budgets: Iterable[int], granule: int = 64
) -> Iterator[_cpu.Window]:
    """Windows in order, each planned only when it is asked for, and within the next budget.

    `loaded` and `saved` say of each store whether reading it, and writing it, goes through a buffer.
    """
    cutter = _cpu.Windows(work.table(), loaded, saved, granule)
    for budget in budgets:
        if (window := cutter.next(budget)) is None:
            return
        yield window


def work_of(window: _cpu.Window) -> Work:
    """Over the stores of whatever runs it, and the input and output buffers that follow them."""
    return Work((), *window.arrays())
