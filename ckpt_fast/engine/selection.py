"""Finds the element of a given rank among some scores, by radix histograms and with no sort.

A score is the 31 bits of an fp32 absolute value. Each pass counts those in a range into bins, and
the bin that holds the rank becomes the next range. A sample chooses the first range. On the CPU one
pass copies the few scores in that, and the others read only the copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.engine import blocks, tables
from ckpt_fast.engine.blocks import Items, Measurer
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.masks import Cuts
from ckpt_fast.engine.tables import Records, Work
from ckpt_fast.errors import DeviceError

_TOP = 2**31 - 1
_BINS_AT_A_TIME = 1 << 20
_SAMPLED_FROM = 1 << 16  # elements, from which 4,096 bins also pay better than 256
_FEW_BINS = 1024  # for a sample or a copy, where setting up more would cost more than counting
_USUAL = (127 - 44) << 23, ((127 + 20) << 23) - 1  # the scores from 2^-44 up to 2^20
_RUN = 256  # elements, that a sample takes from one place
# The share of the ranks to allow on each side, times the root of the number of runs. Rows differ in
# scale, so a run tells little more than a few elements would.
_SAMPLE_MARGIN = 0.35


@dataclass(frozen=True)
class _Spans:
    """Where the scores of each block of some items can be read: in the items, or in a copy."""

    measurer: Measurer
    source: Items
    owners: Ints  # the item of each
    starts: Ints
    counts: Ints
    blocks: Ints  # where each began in its item

    @classmethod
    def of(cls, measurer: Measurer, items: Items) -> _Spans:
        owners, starts, counts = items.blocks()
        return cls(measurer, items, owners, starts, counts, starts)

    def part(self, chosen: Records) -> _Spans:
        columns = (self.owners, self.starts, self.counts, self.blocks)
        return _Spans(self.measurer, self.source, *(column[chosen] for column in columns))

    def of_items(self, items: Ints) -> _Spans:
        return self.part(np.isin(self.owners, items))

    def work(self) -> Work:
        return self.source.spans(self.owners, self.starts, self.counts)

    def count(self, slots: Ints, low: Ints, high: Ints, width: int) -> tuple[Records, Ints, Ints]:
        """Each slot's histogram, its count above `high`, and log2 of the span of its bins."""
        shift = np.frexp((high - low) // width)[1].astype(np.int64)
        ranges = _ranges(slots, low, high, shift)
        bins, above = np.zeros((len(low), width), _cpu.BIN), np.zeros(len(low), np.int64)
        list(
            self.measurer.survey(self.work(), lambda p, own: p.count(ranges.take(own), bins, above))
        )
        return bins, above, shift


def _ranges(slots: Ints, low: Ints, high: Ints, shift: Ints) -> Records:
    return np.column_stack([slots, low[slots], high[slots], shift[slots]]).view(_cpu.RANGE)[:, 0]


def count_positive(measurer: Measurer, items: Items) -> Ints:
    spans, zeros = _Spans.of(measurer, items), np.zeros_like(items.lengths)
    return spans.count(spans.owners, zeros, zeros, 1)[1]


def select(measurer: Measurer, items: Items, ranks: Ints, splits_ties: bool) -> Cuts:
    """For each item, the cut with `ranks` elements above it, from one up to all.

    Without `splits_ties`, only its magnitude is found.
    """
    cuts, large = np.empty(len(ranks), _cpu.CUT), items.lengths >= _SAMPLED_FROM
    for chosen, width in (np.flatnonzero(large), _cpu.MAX_BINS), (np.flatnonzero(~large), 256):
        for first in range(0, len(chosen), _BINS_AT_A_TIME // width):
            batch = chosen[first : first + _BINS_AT_A_TIME // width]
            search = _Search(_Spans.of(measurer, items.part(batch)), ranks[batch], width)
            cuts[batch] = search.run(splits_ties)
    return cuts


class _Search:
    def __init__(self, whole: _Spans, ranks: Ints, width: int) -> None:
        self._whole, self._items, self._ranks, self._width = whole, whole.source, ranks, width
        self._low, self._high = np.zeros_like(ranks), np.full_like(ranks, _TOP)
        self._cuts = np.empty(len(ranks), _cpu.CUT)
        # Where a cut falls among equal scores, the start of the block that it is in.
        self._tied_block = np.full_like(ranks, -1)

    def run(self, splits_ties: bool) -> Cuts:
        left, expected = np.ones(len(self._ranks), dtype=bool), self._sample()
        if expected is not None and isinstance(self._whole.measurer, Host):
            for spans, items, ranks in self._copies(self._whole.measurer, expected):
                self._find(spans, items, ranks, _FEW_BINS, splits_ties)
                left[items] = False
        items = np.flatnonzero(left)
        self._find(self._whole, items, self._ranks[items], self._width, splits_ties)
        return self._located()

    def _sample(self) -> Ints | None:
        """Narrows the ranges, and says how many scores each should hold. A wrong guess costs time."""
        lengths = self._items.lengths
        if lengths[0] < _SAMPLED_FROM:
            return None
        runs = (np.sqrt(lengths) / 8).astype(np.int64)
        owners, numbers = self._items.interleaved(runs)
        stride = (lengths // runs)[owners]
        # The jitter keeps the runs from all falling on the same columns of a matrix.
        starts = (numbers * stride + numbers * 7919 % (stride - _RUN)) // 32 * 32
        sample = replace(self._whole, owners=owners, starts=starts, counts=0 * starts + _RUN)
        if sample.measurer.stages(sample.work()):
            return None
        least, most = (np.full_like(lengths, end) for end in _USUAL)
        bins, above, shift = sample.count(owners, least, most, _FEW_BINS)
        share, size = self._ranks / lengths, runs * _RUN
        margin = _SAMPLE_MARGIN / np.sqrt(runs) * np.minimum(2.5 * np.sqrt(share * (1 - share)), 1)
        ends = np.ceil(np.column_stack([share + margin, share - margin]) * size[:, None])
        # With a bin at each end for the other scores.
        counts = np.column_stack([size - above - bins["count"].sum(axis=1), bins["count"], above])
        places, before, own = _bins_of(counts, ends)
        bottom, top = places.T
        self._low = np.where(bottom > 0, least + ((bottom - 1) << shift), 0)
        self._high = np.where(top <= _FEW_BINS, least + (top << shift) - 1, _TOP)
        return (before[:, 0] + own[:, 0] - before[:, 1]) * lengths // size

    def _copies(self, host: Host, expected: Ints) -> Iterator[tuple[_Spans, Ints, Ints]]:
        """For some items at a time, a copy of the scores in their ranges, and their ranks in that."""
        room, needs = host.settings.memory // 24, expected * 5 // 4 + _RUN
        fitting = np.flatnonzero(needs <= room)
        if not len(fitting):
            return
        pool = np.frombuffer(_cpu.Block(4 * room), np.uint32)  # of one size, so that it is reused
        count, reader = len(expected), Host([pool], host.settings)
        source = Items(
            tables.operands(np.zeros((count, 1)), 0, _cpu.F32), expected, np.arange(count)
        )
        while len(fitting):
            items, fitting = np.split(
                fitting, [needs[fitting].cumsum().searchsorted(room, "right")]
            )
            spans = self._whole.of_items(items)
            found = self._collect(host, spans, pool)
            inside, above, lost = (
                np.bincount(spans.owners, column, count).astype(np.int64)[items]
                for column in (found["count"], found["above"], found["first"] < 0)
            )
            ranks = self._ranks[items] - above
            holds = (ranks > 0) & (ranks <= inside) & (lost == 0)
            copy = _Spans(
                reader, source, spans.owners, found["first"], found["count"], spans.blocks
            )
            order = spans.owners.argsort(kind="stable")
            yield copy.part(order[copy.counts[order] > 0]), items[holds], ranks[holds]

    def _collect(self, host: Host, spans: _Spans, pool: Records) -> Records:
        ranges = _ranges(spans.owners, self._low, self._high, 0 * self._low)
        found, used = np.empty(len(ranges), _cpu.COLLECTED), np.zeros(1, np.int64)
        for jobs, own in host.survey(
            spans.work(), lambda p, own: p.collect(ranges[own], pool, used)
        ):
            found[jobs] = own
        return found

    def _find(self, spans: _Spans, items: Ints, ranks: Ints, width: int, splits_ties: bool) -> None:
        cuts, low, high = self._cuts, self._low[items], self._high[items]
        split = np.zeros(len(cuts), dtype=bool)
        while len(items):
            part = spans.of_items(items)
            bins, above, shift = part.count(items.searchsorted(part.owners), low, high, width)
            wanted = ranks - above
            place, before, ties = (own[:, 0] for own in _bins_of(bins["count"], wanted[:, None]))
            missed = (wanted <= 0) | (wanted > before + ties)
            if (missed & (low == 0) & (high == _TOP)).any():
                raise DeviceError("a histogram disagrees with the length of its tensor")
            start, bits = low + (place << shift), bins["bits"][np.arange(len(items)), place]
            # bf16 deltas have few distinct values, so a wide bin often holds just one.
            settled = ~missed & (bits & ((1 << shift) - 1) == 0)
            # Until it is located, `index` is how many of the tied elements are kept.
            cuts["magnitude"][items], cuts["index"][items] = start, wanted - before
            split[items] = (wanted - before < ties) & splits_ties
            end = np.minimum(start + (1 << shift) - 1, high)
            low, high = np.where(missed, 0, start)[~settled], np.where(missed, _TOP, end)[~settled]
            items, ranks = items[~settled], ranks[~settled]
        if split.any():
            self._find_tied_blocks(spans.part(split[spans.owners]), split)

    def _find_tied_blocks(self, spans: _Spans, split: Flags) -> None:
        """Leaves each `index` as the count of tied elements to keep in the block that has the last."""
        cuts, several = self._cuts, self._items.lengths[spans.owners] > blocks.BLOCK
        tied, counted = cuts["index"][spans.owners], spans.part(several)
        magnitudes = cuts["magnitude"][counted.owners]
        bins = counted.count(np.arange(len(magnitudes)), magnitudes, magnitudes, 1)[0]
        tied[several] = bins["count"][:, 0]
        order = spans.owners.argsort(kind="stable")
        running = np.append(0, tied[order].cumsum())
        goal = (
            running[spans.owners[order].searchsorted(np.flatnonzero(split))] + cuts["index"][split]
        )
        reached = np.minimum(running.searchsorted(goal) - 1, len(order) - 1)
        cuts["index"][split] = goal - running[reached]
        self._tied_block[split] = spans.blocks[order[reached]]

    def _located(self) -> Cuts:
        """With each `index` just past the last tied element that is kept."""
        cuts, lengths, items = (
            self._cuts,
            self._items.lengths,
            np.flatnonzero(self._tied_block >= 0),
        )
        starts, tied = self._tied_block[items], cuts[items]
        cuts["index"] = lengths
        work = self._items.spans(items, starts, np.minimum(blocks.BLOCK, lengths[items] - starts))
        for jobs, found in self._whole.measurer.survey(work, lambda p, own: p.locate(tied[own])):
            cuts[items[jobs]] = found
        return cuts


def _bins_of(counts: Ints, ranks: Records) -> tuple[Ints, Ints, Ints]:
    """For [rows, R] ranks from the top: the bin that has each, the count above it, and its own."""
    rows, width = np.arange(len(counts))[:, None], counts.shape[1]
    # One running count for all the rows, so that one search serves them all.
    running = np.append(0, counts[:, ::-1].cumsum())
    before = running[rows * width]
    steps = (running.searchsorted(before + ranks.astype(np.int64)) - 1 - rows * width).clip(
        0, width - 1
    )
    places = width - 1 - steps
    return places, running[rows * width + steps] - before, counts[rows, places]
