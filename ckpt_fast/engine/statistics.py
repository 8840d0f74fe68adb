"""Reductions over tensors: Gram matrices, summaries, and the norms and ranks of deltas."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Floats, Ints, Shape
from ckpt_fast.engine import blocks, selection
from ckpt_fast.engine.backends import Backend
from ckpt_fast.engine.masks import NO_CUT, Cuts, Masks, magnitudes_at
from ckpt_fast.engine.tables import Records

Result = TypeVar("Result")

RESULT_BYTES = 16 << 20  # of block results held at a time


class Surveyor:
    """Measures tensors for the plans of one run, answering the same question only once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._answers: dict[bytes, Any] = {}

    def statistics(
        self, inputs: Records, lengths: Ints, shapes: Sequence[Shape] = ()
    ) -> Statistics:
        return Statistics(self, inputs, lengths, shapes)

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
    shapes: Sequence[Shape]

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    def part(self, rows: Ints) -> Statistics:
        shapes = [self.shapes[row] for row in rows.tolist()]
        return Statistics(self.surveyor, self.inputs[rows], self.lengths[rows], shapes)

    @cached_property
    def _measurer(self) -> blocks.Measurer:
        return self.surveyor.backend.measurer(self.inputs)

    def gram(self, relative: bool = False) -> Floats:
        """[T, K, K] dot products of the inputs, or of input 0 and the deltas, summed in fp64."""
        count, width = self.inputs.shape

        def answer() -> Floats:
            totals = np.zeros((count, width, width))
            for rows, found in self._by_block(lambda p: p.gram(relative), 8 * width**2):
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

    def masses(self, masks: Masks, wanted: Flags) -> Floats:
        """[2, T, K] L1 norms of the wanted deltas: whole, and as their masks leave them."""
        rows, columns = np.nonzero(wanted)
        totals = np.zeros((2, *self.inputs.shape))
        totals[:, rows, columns] = self._weigh(self._deltas(rows, columns, masks))[:, :, 1]
        return totals

    def varied_squares(self, cuts: Cuts) -> Floats:
        """[T, K] sums of each delta's squares, where the deltas' spread is above [T] cuts."""
        return self._weigh(self._tensors(_cpu.VARIED, Masks(keep=cuts[:, None])))[1]

    def kept_counts(self, masks: Masks) -> Floats:
        """[2, T, K] how many elements of each delta are kept; and kept in no other."""
        return self._weigh(self._tensors(_cpu.SHARED, masks))

    def cuts(self, ranks: Ints, wanted: Flags) -> Cuts:
        """[T, K, ...] cuts that have exactly `ranks` elements of each wanted delta above them."""
        found, places = np.full(wanted.shape, NO_CUT), np.nonzero(wanted)
        found[places] = self._select(self._deltas(places[0], places[1]), ranks[places], True)
        return found

    def ranked(self, ranks: Ints, masks: Masks) -> Floats:
        """For K = 2, the magnitudes of [T, R] ranks from one up, as the masks' factors scale them."""
        rows = np.arange(len(ranks)).repeat(ranks.shape[1])
        cuts = self._select(self._deltas(rows, np.ones_like(rows), masks), ranks.ravel(), False)
        return magnitudes_at(cuts).reshape(ranks.shape)

    def varied_counts(self) -> Ints:
        """[T] the elements in which the deltas are not all alike."""
        return selection.count_positive(self._measurer, self._tensors(_cpu.VARIED, Masks()))

    def spread_cuts(self, ranks: Ints) -> Cuts:
        """[T] cuts that have exactly `ranks` elements above them, by the variance of the deltas."""
        return self._select(self._tensors(_cpu.VARIED, Masks()), ranks, True)

    def _tensors(self, op: int = _cpu.SUM, masks: Masks | None = None) -> blocks.Items:
        records = None if masks is None else masks.records(self.lengths, self.width)
        return blocks.Items(self.inputs, self.lengths, np.arange(len(self.inputs)), op, records)

    def _deltas(self, rows: Ints, columns: Ints, masks: Masks | None = None) -> blocks.Items:
        pairs = rows[:, None], np.column_stack([0 * columns, columns])
        if masks is None:
            return blocks.Items(self.inputs[pairs], self.lengths[rows], rows)
        records = masks.records(self.lengths, self.width)[pairs]
        return blocks.Items(self.inputs[pairs], self.lengths[rows], rows, _cpu.DELTAS, records)

    def _remembered(self, items: blocks.Items, answer: Callable[[], Result], *more: Any) -> Result:
        masks = () if items.masks is None else items.masks
        return self.surveyor.remembered(
            (items.inputs, items.lengths, items.op, masks, *more), answer
        )

    def _select(self, items: blocks.Items, ranks: Ints, splits_ties: bool) -> Cuts:
        def answer() -> Cuts:
            return selection.select(self._measurer, items, ranks, splits_ties)

        return self._remembered(items, answer, "cuts", ranks, splits_ties)

    def _weigh(self, items: blocks.Items) -> Floats:
        def answer() -> Floats:
            totals = np.zeros((2, *items.inputs.shape))
            for rows, found in self._by_block(lambda p: p.weigh(), 16 * totals.shape[2], items):
                np.add.at(totals[0], rows, found["whole"])
                np.add.at(totals[1], rows, found["kept"])
            return totals

        return self._remembered(items, answer, "masses")

    def _by_block(
        self, kernel: Callable[[Any], Records], result_size: int, items: blocks.Items | None = None
    ) -> Iterator[tuple[Ints, Records]]:
        items = items or self._tensors()
        for rows, work in items.in_blocks(RESULT_BYTES // (result_size + 256) + 1):
            for origins, found in self._measurer.survey(work, lambda survey, _: kernel(survey)):
                yield rows[origins], found
