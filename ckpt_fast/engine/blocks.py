"""Job tables for the passes that measure, cut into fixed blocks so that sums round one way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.tables import ABSENT, AnyStore, Records, Work

Result = TypeVar("Result")

# Changing this changes the last bits of every statistic, and so of merges that use them.
BLOCK = 1 << 16


@dataclass(frozen=True)
class Items:
    """Things to measure. Those of one tensor are adjacent, and are read together."""

    stores: Sequence[AnyStore]
    inputs: Records  # [items, K]
    lengths: Ints
    tensors: Ints

    def part(self, chosen: Records) -> Items:
        return Items(self.stores, self.inputs[chosen], self.lengths[chosen], self.tensors[chosen])

    def spans(self, items: Ints, starts: Ints, counts: Ints, masks: Records | None = None) -> Work:
        """One job for each span of an item."""
        width = self.inputs.shape[1]
        jobs = np.zeros(len(items), _cpu.JOB)
        jobs["out"] = tables.operands(ABSENT, 0, _cpu.F32)
        jobs["start"], jobs["count"], jobs["group"] = starts, counts, self.tensors[items]
        jobs["op"], jobs["inputs"], jobs["first_input"] = _cpu.SUM, width, items * width
        flat_masks = np.zeros(0, _cpu.MASK) if masks is None else masks.reshape(-1)
        return Work(self.stores, jobs, self.inputs.reshape(-1), np.ones(width), flat_masks)

    def interleaved(self, pieces: Ints) -> tuple[Ints, Ints]:
        """Each item with each number below its `pieces`, ordered by tensor and then by number."""
        items, numbers = np.repeat(np.arange(len(pieces)), pieces), tables.ranks(pieces)
        order = np.lexsort((numbers, self.tensors[items]))
        return items[order], numbers[order]

    def blocks(self) -> tuple[Ints, Ints, Ints]:
        """The item, start and length of every block."""
        items, numbers = self.interleaved(-(-self.lengths // BLOCK))
        return items, numbers * BLOCK, np.minimum(BLOCK, self.lengths[items] - numbers * BLOCK)

    def in_blocks(self, batch: int, masks: Records | None = None) -> Iterator[tuple[Ints, Work]]:
        """Tables of at most `batch` blocks, each with its blocks' items."""
        items, starts, counts = self.blocks()
        for first in range(0, len(items), batch):
            part = slice(first, first + batch)
            yield items[part], self.spans(items[part], starts[part], counts[part], masks)


def run(
    host: Host, work: Work, kernel: Callable[[_cpu.Pass, Ints], Result]
) -> list[tuple[Ints, Result]]:
    """Results, each with the jobs that it is for. No job of up to one block is split."""
    return [(origins, found) for _, origins, found in host.passes(work, kernel, granule=BLOCK)]
