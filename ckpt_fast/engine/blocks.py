"""Job tables for the passes that measure, cut into fixed blocks so that sums round one way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.tables import ABSENT, Records, Work

Result = TypeVar("Result")

BLOCK = _cpu.STATISTICS_BLOCK


class Survey(Protocol):
    """The passes over one table that either device runs. See csrc/cpu/survey.h."""

    def gram(self, relative: bool) -> Floats: ...
    def weigh(self) -> Records: ...
    def count(self, ranges: Records, bins: Records, above: Ints) -> None: ...
    def locate(self, cuts: Records) -> Records: ...


class Measurer(Protocol):
    def stages(self, work: Work) -> bool:
        """Whether the work is read through buffers, and so dearly."""

    def survey(
        self, work: Work, kernel: Callable[[Survey, Ints], Result]
    ) -> Iterator[tuple[Ints, Result]]:
        """Results, each with the jobs that it is for. No job is split."""


@dataclass(frozen=True)
class Items:
    """Things to measure. Those of one tensor are adjacent, and are read together."""

    inputs: Records  # [items, K]
    lengths: Ints
    tensors: Ints
    op: int = _cpu.SUM  # with the masks, it says what an element's score is
    masks: Records | None = None  # [items, K]

    def part(self, chosen: Records) -> Items:
        masks = None if self.masks is None else self.masks[chosen]
        return Items(
            self.inputs[chosen], self.lengths[chosen], self.tensors[chosen], self.op, masks
        )

    def spans(self, items: Ints, starts: Ints, counts: Ints) -> Work:
        """One job for each span of an item, over the stores of whatever measures it."""
        width = self.inputs.shape[1]
        jobs = np.zeros(len(items), _cpu.JOB)
        jobs["out"] = tables.operands(ABSENT, 0, _cpu.F32)
        jobs["start"], jobs["count"], jobs["group"] = starts, counts, self.tensors[items]
        jobs["op"], jobs["inputs"], jobs["first_input"] = self.op, width, items * width
        masks = np.zeros(0, _cpu.MASK) if self.masks is None else self.masks.reshape(-1)
        return Work((), jobs, self.inputs.reshape(-1), np.ones(width), masks)

    def interleaved(self, pieces: Ints) -> tuple[Ints, Ints]:
        """Each item with each number below its `pieces`, ordered by tensor and then by number."""
        items, numbers = np.repeat(np.arange(len(pieces)), pieces), tables.ranks(pieces)
        order = np.lexsort((numbers, self.tensors[items]))
        return items[order], numbers[order]

    def blocks(self) -> tuple[Ints, Ints, Ints]:
        """The item, start and length of every block."""
        items, numbers = self.interleaved(-(-self.lengths // BLOCK))
        return items, numbers * BLOCK, np.minimum(BLOCK, self.lengths[items] - numbers * BLOCK)

    def in_blocks(self, batch: int) -> Iterator[tuple[Ints, Work]]:
        """Tables of at most `batch` blocks, each with its blocks' items."""
        items, starts, counts = self.blocks()
        for first in range(0, len(items), batch):
            part = slice(first, first + batch)
            yield items[part], self.spans(items[part], starts[part], counts[part])
