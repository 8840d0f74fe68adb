"""Finds the element of a given rank in each delta, by radix histograms: no sort, and no copy.

A magnitude is the 31 bits of an fp32 absolute value. Each pass counts those in a range into bins,
and the bin that holds the rank becomes the next range.
"""

from __future__ import annotations

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Ints
from ckpt_fast.engine import blocks, tables
from ckpt_fast.engine.blocks import Items, Measurer
from ckpt_fast.engine.tables import Records, Work
from ckpt_fast.errors import DeviceError

_TOP = 2**31 - 1
_BINS_AT_A_TIME = 1 << 20
_LARGE = 1 << 16  # elements, from which 4,096 bins pay better than 256
# Counting is slow only for elements inside the range, so a sample narrows the first one.
_SAMPLED_FROM, _SAMPLES, _SAMPLE_LENGTH, _SAMPLE_MARGIN = 1 << 19, 64, 1024, 0.02


def select(measurer: Measurer, deltas: Items, ranks: Ints) -> Records:
    """For each delta, the cut with `ranks` elements above it, from one up to all."""
    cuts = np.empty(len(ranks), _cpu.CUT)
    for chosen, width in (
        (deltas.lengths >= _LARGE, _cpu.MAX_BINS),
        (deltas.lengths < _LARGE, 256),
    ):
        items = np.flatnonzero(chosen)
        for first in range(0, len(items), _BINS_AT_A_TIME // width):
            batch = items[first : first + _BINS_AT_A_TIME // width]
            cuts[batch] = _select(measurer, deltas.part(batch), ranks[batch], width)
    return cuts


def _select(measurer: Measurer, deltas: Items, ranks: Ints, width: int) -> Records:
    low, high = _guess(measurer, deltas, ranks, width)
    cuts, ties = np.empty(len(ranks), _cpu.CUT), np.empty_like(ranks)
    open_items = np.arange(len(ranks))
    while len(open_items):
        part, own = deltas.part(open_items), np.arange(len(open_items))
        work = part.spans(own, 0 * own, part.lengths)
        bins, above, shift = _count(measurer, work, own, low, high, width)
        wanted = ranks[open_items] - above
        place, before = _bin_of(bins["count"], wanted)
        missed = (wanted <= 0) | (wanted > bins["count"].sum(axis=1))
        if (missed & (low == 0) & (high == _TOP)).any():
            raise DeviceError("a histogram disagrees with the length of its tensor")
        start, found = low + (place << shift), bins[own, place]
        # bf16 deltas have few distinct values, so a wide bin often holds just one.
        settled = ~missed & (found["bits"] & ((1 << shift) - 1) == 0)
        done = open_items[settled]
        cuts["magnitude"][done], cuts["index"][done] = start[settled], (wanted - before)[settled]
        ties[done] = found["count"][settled]
        end = np.minimum(start + (1 << shift) - 1, high)
        low, high = np.where(missed, 0, start)[~settled], np.where(missed, _TOP, end)[~settled]
        open_items = open_items[~settled]
    # So far `index` is how many of the tied elements are kept.
    split = cuts["index"] < ties
    cuts[split] = _break_ties(measurer, deltas.part(split), cuts[split])
    cuts["index"][~split] = deltas.lengths[~split]
    return cuts


def _count(
    measurer: Measurer, work: Work, slots: Ints, low: Ints, high: Ints, width: int
) -> tuple[Records, Ints, Ints]:
    """Each slot's histogram, its count above `high`, and log2 of the span of its bins."""
    shift = np.frexp((high - low) // width)[1].astype(np.int64)
    ranges = np.empty(len(slots), _cpu.RANGE)
    ranges["slot"], ranges["low"], ranges["high"] = slots, low[slots], high[slots]
    ranges["shift"] = shift[slots]
    bins, above = np.zeros((len(low), width), _cpu.BIN), np.zeros(len(low), np.int64)
    list(measurer.survey(work, lambda survey, part: survey.count(ranges.take(part), bins, above)))
    return bins, above, shift


def _bin_of(counts: Ints, ranks: Ints) -> tuple[Ints, Ints]:
    """In each row, the bin with the element of a rank from the top, and the count above that bin."""
    from_top = np.cumsum(counts[:, ::-1], axis=1)
    steps = np.minimum((from_top < ranks[:, None]).sum(axis=1), counts.shape[1] - 1)
    rows, place = np.arange(len(counts)), counts.shape[1] - 1 - steps
    return place, from_top[rows, steps] - counts[rows, place]


def _guess(measurer: Measurer, deltas: Items, ranks: Ints, width: int) -> tuple[Ints, Ints]:
    """A range that probably holds each rank. A wrong guess costs a pass, and nothing else."""
    low, high = np.zeros_like(ranks), np.full_like(ranks, _TOP)
    sampled = deltas.lengths >= _SAMPLED_FROM
    items, numbers = deltas.interleaved(sampled * _SAMPLES)
    stride = deltas.lengths[items] // _SAMPLES
    # The jitter keeps samples from all falling on the same columns of a matrix.
    starts = numbers * stride + numbers * 7919 % np.maximum(stride - _SAMPLE_LENGTH, 1)
    work = deltas.spans(items, starts, np.full_like(items, _SAMPLE_LENGTH))
    if not sampled.any() or measurer.stages(work):
        return low, high
    bins, _, shift = _count(measurer, work, items, low, high, width)
    share, size = ranks / deltas.lengths, _SAMPLES * _SAMPLE_LENGTH
    bottom, top = (
        _bin_of(bins["count"], np.ceil((share + margin) * size).astype(np.int64))[0]
        for margin in (_SAMPLE_MARGIN, -_SAMPLE_MARGIN)
    )
    return np.where(sampled, bottom << shift, low), np.where(
        sampled, ((top + 1) << shift) - 1, high
    )


def _break_ties(measurer: Measurer, deltas: Items, cuts: Records) -> Records:
    """Turn each count of tied elements to keep into the index just past the last of them."""
    if not len(cuts):
        return cuts
    items, starts, counts = deltas.blocks()
    own, magnitudes = np.arange(len(items)), cuts["magnitude"][items]
    tied = np.zeros_like(own)
    several = deltas.lengths[items] > blocks.BLOCK
    work = deltas.spans(items[several], starts[several], counts[several])
    tied[:] = _count(measurer, work, own[several], magnitudes, magnitudes, 1)[0]["count"][:, 0]
    tied[~several] = cuts["index"][items[~several]]

    order = np.argsort(items, kind="stable")
    running = np.cumsum(tied[order])
    first = np.flatnonzero(tables.ranks(np.bincount(items)) == 0)
    goal = running[first] - tied[order][first] + cuts["index"]
    reached = np.minimum(np.searchsorted(running, goal), len(order) - 1)
    block = order[reached]
    cuts["index"] = goal - (running[reached] - tied[block])
    work = deltas.spans(items[block], starts[block], counts[block])
    for origins, found in measurer.survey(
        work, lambda survey, part: survey.locate(cuts.take(part))
    ):
        cuts[origins] = found
    return cuts
