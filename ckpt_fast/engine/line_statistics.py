"""Reductions over each row or column of one tensor. The CPU takes them, wherever the inputs are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.blocks import BLOCK, Items
from ckpt_fast.engine.statistics import RESULT_BYTES, Statistics
from ckpt_fast.engine.tables import ITEM_SIZE, Records

_LONG = 1 << 20  # elements. A longer row is measured in pieces.


@dataclass(frozen=True)
class Lines:
    statistics: Statistics
    tensor: int
    row: int  # the elements in one

    @property
    def _length(self) -> int:
        return int(self.statistics.lengths[self.tensor])

    def row_grams(self, relative: bool) -> Iterator[Floats]:
        """[rows, K, K] as Statistics.gram, for some rows at a time."""
        if self.row <= _LONG:
            size = 8 * self.statistics.width**2 * max(BLOCK // self.row, 1)
            return self._by_rows(BLOCK, size, lambda p: p.gram_by_row(self.row, relative))
        return (self._part(at, self.row).gram(relative) for at in range(0, self._length, self.row))

    def column_grams(self, relative: bool) -> Floats:
        """[columns, K, K] as Statistics.gram."""
        total = np.zeros((self.statistics.width, self.statistics.width, self.row))
        for found in self._by_rows(
            _LONG, total.nbytes, lambda p: p.gram_by_column(self.row, relative)
        ):
            with np.errstate(invalid="ignore"):  # inf - inf
                for part in found:
                    total += part
        lower = total.transpose(2, 0, 1)
        return lower + np.tril(lower, -1).swapaxes(1, 2)

    def divergences(self) -> Floats:
        """For each row, KL(softmax(input 1) || softmax(input 0))."""
        with np.errstate(invalid="ignore"):  # inf - inf
            if self.row <= _LONG:
                return np.concatenate(
                    [own["delta"] - (own["model"] - own["base"]) for own in self._softmaxes()]
                )
            return np.array([self._long_divergence(at) for at in range(0, self._length, self.row)])

    def _softmaxes(self) -> Iterator[Records]:
        return self._by_rows(BLOCK, 24 * max(BLOCK // self.row, 1), lambda p: p.softmaxes(self.row))

    def _long_divergence(self, start: int) -> float:
        whole, rest = self.row // BLOCK * BLOCK, self.row % BLOCK
        parts = [
            Lines(self._part(start, whole), 0, BLOCK),
            Lines(self._part(start + whole, rest), 0, rest),
        ]
        pieces = np.concatenate([own for part in parts if part.row for own in part._softmaxes()])
        base, model = (np.logaddexp.reduce(pieces[name]) for name in ("base", "model"))
        return float((np.exp(pieces["model"] - model) * pieces["delta"]).sum() - (model - base))

    def _part(self, start: int, length: int) -> Statistics:
        inputs = self.statistics.inputs[self.tensor, None].copy()
        inputs["offset"] += start * ITEM_SIZE[inputs["dtype"]]
        return self.statistics.surveyor.statistics(inputs, np.array([length]))

    def _by_rows(
        self, block: int, result_size: int, kernel: Callable[[Any], Records]
    ) -> Iterator[Records]:
        """Results in order, for jobs of the whole rows that fit a block."""
        step, length = max(block // self.row, 1) * self.row, self._length
        items = Items(
            self.statistics.inputs[self.tensor, None], np.array([length]), np.zeros(1, int)
        )
        batch = (RESULT_BYTES // (result_size + 256) + 1) * step
        for first in range(0, length, batch):
            starts = np.arange(first, min(first + batch, length), step)
            work = items.spans(0 * starts, starts, np.minimum(step, length - starts))
            for _, found in self.statistics.surveyor.backend.on_cpu().survey(
                work, lambda p, _: kernel(p)
            ):
                yield found
