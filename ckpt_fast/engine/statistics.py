"""Reductions over tensors: Gram matrices, summaries, and the norms and ranks of deltas."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.engine import blocks, selection
from ckpt_fast.engine.backends import Backend
from ckpt_fast.engine.tables import Records

Result = TypeVar("Result")

_RESULT_BYTES = 16 << 20  # of block results held at a time


class Surveyor:
    """Measures tensors for the plans of one run, answering the same question only once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._answers: dict[bytes, Any] = {}

    def statistics(self, inputs: Records, lengths: Ints) -> Statistics:
        return Statistics(self, inputs, lengths)

    def remembered(self, question: Sequence[Any], answer: Callable[[], Result]) -> Result:
        key = hashlib.sha256(b"|".join(np.asarray(part).tobytes() for part in question)).digest()
        if key not in self._answers:
            self._answers[key] = answer()
        found: Result = self._answers[key].copy()
        return found


@dataclass(frozen=True)
class Statistics:
    """What can be asked about T float tensors, none of them empty, with K inputs each.

    A delta is an input minus input 0. Results do not depend on threads, device or staging.
    """

    surveyor: Surveyor
    inputs: Records  # [T, K]
    lengths: Ints

    @cached_property
    def _measurer(self) -> blocks.Measurer:
        return self.surveyor.backend.measurer(self.inputs)

    def gram(self, relative: bool = False) -> Floats:
        """[T, K, K] dot products of the inputs, or of input 0 and the deltas, summed in fp64."""
        count, width = self.inputs.shape

        def answer() -> Floats:
            totals = np.zeros((count, width, width))
            for rows, found in self._by_block(lambda p: p.gram(width, relative), 8 * width**2):
                with np.errstate(invalid="ignore"):  # inf - inf
                    np.add.at(totals, rows, found)
            return totals

        return self.surveyor.remembered(("gram", relative, self.inputs, self.lengths), answer)

    def summary(self) -> Records:
        """[T] records of min, max, sum, squares, nans and finite, for K = 1, on the CPU."""
        totals = np.zeros(len(self.inputs), _cpu.SUMMARY)
        totals["min"], totals["max"] = np.inf, -np.inf
        for rows, found in self._by_block(lambda p: p.summarize(), _cpu.SUMMARY.itemsize):
            for field in _cpu.SUMMARY.names or ():
                combine = {"min": np.minimum, "max": np.maximum}.get(field, np.add)
                combine.at(totals[field], rows, found[field])
        return totals

    def masses(self, masks: Records, wanted: Records) -> Floats:
        """[T, K, 2] L1 norms of the wanted deltas: whole, and as their masks leave them."""
        deltas, (rows, columns) = self._deltas(wanted)
        pairs = np.stack([masks[rows, columns]] * 2, axis=1)

        def answer() -> Floats:
            totals = np.zeros((*self.inputs.shape, 2))
            for items, work in deltas.in_blocks(_RESULT_BYTES // 256, pairs):
                for origins, found in self._measurer.survey(work, lambda p, _: p.weigh()):
                    places = rows[items[origins]], columns[items[origins]]
                    np.add.at(totals, places, np.column_stack([found["whole"], found["kept"]]))
            return totals

        return self.surveyor.remembered(
            ("masses", self.inputs, self.lengths, wanted, pairs), answer
        )

    def cuts(self, ranks: Ints, wanted: Records) -> Records:
        """[T, K] cuts that have exactly `ranks` elements of each wanted delta above them."""

        def answer() -> Records:
            deltas, places = self._deltas(wanted)
            found = np.zeros(self.inputs.shape, _cpu.CUT)
            found["magnitude"] = -1
            found[places] = selection.select(self._measurer, deltas, ranks[places])
            return found

        return self.surveyor.remembered(("cuts", self.inputs, self.lengths, wanted, ranks), answer)

    def _deltas(self, wanted: Records) -> tuple[blocks.Items, tuple[Ints, Ints]]:
        rows, columns = np.nonzero(wanted)
        pairs = np.stack([self.inputs[rows, 0], self.inputs[rows, columns]], axis=1)
        return blocks.Items(pairs, self.lengths[rows], rows), (rows, columns)

    def _by_block(
        self, kernel: Callable[[Any], Records], result_size: int
    ) -> Iterator[tuple[Ints, Records]]:
        items = blocks.Items(self.inputs, self.lengths, np.arange(len(self.inputs)))
        for rows, work in items.in_blocks(_RESULT_BYTES // (result_size + 256) + 1):
            for origins, found in self._measurer.survey(work, lambda survey, _: kernel(survey)):
                yield rows[origins], found
