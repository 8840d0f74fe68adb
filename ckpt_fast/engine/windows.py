"""Cuts work into windows whose staged data fits a buffer.

A store is staged when a back end cannot address it: a file or host tensor for a GPU; a strided,
computed or device tensor for the CPU. Each window says what to load into an input buffer, gives
jobs that use that buffer instead, and says what to save from an output buffer afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Flags, Ints
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE, Records, Work, ranks

TRANSFER = np.dtype([(name, np.int64) for name in ("store", "offset", "size", "buffer_offset")])

_ALIGNMENT = 64


@dataclass(frozen=True)
class Window:
    # Its stores are the original ones; the two numbers after them are the input and output buffers.
    work: Work
    origins: Ints  # the original job of each job
    loads: Records
    saves: Records
    done: float  # the share of all the work that this window completes

    @property
    def load_bytes(self) -> int:
        return _extent(self.loads)

    @property
    def save_bytes(self) -> int:
        return _extent(self.saves)


def _extent(transfers: Records) -> int:
    return int((transfers["buffer_offset"] + transfers["size"]).max(initial=0))


def windows(work: Work, staged: Flags, budget: int, granule: int = 64) -> Iterator[Window]:
    """Windows in order. Each stages about `budget` bytes at most, loads and saves together.

    Jobs are cut at multiples of `granule` elements, so the pieces of an aligned tensor are aligned.
    """
    work = replace(work, jobs=work.jobs.copy())
    jobs = work.jobs
    if not len(jobs):
        return
    staged = np.append(staged, False)  # for ABSENT
    changes = [jobs[column][1:] != jobs[column][:-1] for column in ("group", "start", "count")]
    firsts = np.flatnonzero(np.append(True, np.any(changes, axis=0)))
    members = np.diff(firsts, append=len(jobs))
    jobs["group"] = np.repeat(np.arange(len(firsts)), members)
    counts = jobs["count"][firsts]
    width, transfers = _staged_widths(work, staged, len(firsts))

    # Pieces are at most a quarter of the budget, so windows are at least three quarters full.
    step = np.maximum(budget // 4 // np.maximum(width, 1) // granule, 1) * granule
    step = np.where(width > 0, step, np.maximum(counts, 1))
    pieces = -(-counts // step)
    group = np.repeat(np.arange(len(firsts)), pieces)
    skipped = ranks(pieces) * step[group]
    length = np.minimum(step[group], counts[group] - skipped)
    ends = np.cumsum(length * width[group] + _ALIGNMENT * transfers[group])

    begin, done, total = 0, 0, int(counts.sum())
    while begin < len(group):
        limit = budget + (ends[begin - 1] if begin else 0)
        end = max(begin + 1, int(np.searchsorted(ends, limit, side="right")))
        # Adjacent pieces of one group become one again.
        groups, at = np.unique(group[begin:end], return_index=True)
        lengths = np.add.reduceat(length[begin:end], at)
        origins = np.repeat(firsts[groups], members[groups]) + ranks(members[groups])
        part = jobs[origins]
        part["start"] += np.repeat(skipped[begin + at], members[groups])
        part["count"] = np.repeat(lengths, members[groups])
        done += int(lengths.sum())
        yield _window(replace(work, jobs=part), staged, origins, done / total)
        begin = end


def _staged_widths(work: Work, staged: Flags, groups: int) -> tuple[Ints, Ints]:
    """Per group: the staged bytes of one element, and the number of transfers."""
    job, place, read = work.terms()
    inputs = work.inputs[place]
    wanted = read & staged[inputs["store"]]
    group, inputs = work.jobs["group"][job[wanted]], inputs[wanted]
    distinct, _ = _distinct(group, inputs["store"], inputs["offset"], inputs["dtype"])
    saved = work.jobs[staged[work.jobs["out"]["store"]]]
    owners = np.concatenate([group[distinct], saved["group"]])
    sizes = ITEM_SIZE[np.concatenate([inputs["dtype"][distinct], saved["out"]["dtype"]])]
    return np.bincount(owners, sizes, groups).astype(np.int64), np.bincount(owners, None, groups)


def _distinct(*columns: Records) -> tuple[Ints, Ints]:
    """The index of one row of each kind, in sorted order, and the kind of every row."""
    order = np.lexsort(columns[::-1])
    new = np.zeros(len(order), dtype=bool)
    new[:1] = True
    for column in columns:
        ordered = column[order]
        new[1:] |= ordered[1:] != ordered[:-1]
    kinds = np.empty_like(order)
    kinds[order] = np.cumsum(new) - 1
    return order[new], kinds


def _window(work: Work, staged: Flags, origins: Ints, done: float) -> Window:
    jobs, buffer = work.jobs, len(work.stores)
    job, place, read = work.terms()
    inputs = work.inputs[place]
    weights = work.weights[jobs["first_weight"][job] + ranks(jobs["inputs"])]
    masks = work.masks[place] if len(work.masks) else work.masks
    jobs["first_input"] = jobs["first_weight"] = np.cumsum(jobs["inputs"]) - jobs["inputs"]
    inputs["store"][~read] = ABSENT
    loads = _redirect(inputs, jobs[job], staged, buffer)
    saves = _redirect(jobs["out"], jobs, staged, buffer + 1)
    return Window(Work(work.stores, jobs, inputs, weights, masks), origins, loads, saves, done)


def _redirect(operands: Records, jobs: Records, staged: Flags, buffer: int) -> Records:
    """Point the staged operands into a buffer, and list the byte ranges that it stands for."""
    chosen = np.flatnonzero(staged[operands["store"]])
    item_size = ITEM_SIZE[operands["dtype"][chosen]]
    skipped = jobs["start"][chosen] * item_size
    ranges = operands["store"][chosen], operands["offset"][chosen] + skipped
    sizes = jobs["count"][chosen] * item_size
    distinct, kinds = _distinct(*ranges, sizes)
    transfers = np.empty(len(distinct), TRANSFER)
    transfers["store"], transfers["offset"] = (column[distinct] for column in ranges)
    transfers["size"] = sizes[distinct]
    padded = -(-transfers["size"] // _ALIGNMENT) * _ALIGNMENT
    transfers["buffer_offset"] = np.cumsum(padded) - padded
    operands["store"][chosen] = buffer
    operands["offset"][chosen] = transfers["buffer_offset"][kinds] - skipped
    return transfers


def as_copies(transfers: Records, buffer: int) -> tuple[Records, Records]:
    """Byte operands for both ends of some transfers: in the stores, and in the buffer."""
    ends = np.empty((2, len(transfers)), _cpu.OPERAND)
    ends["dtype"] = _cpu.BYTES
    ends["store"][0], ends["offset"][0] = transfers["store"], transfers["offset"]
    ends["store"][1], ends["offset"][1] = buffer, transfers["buffer_offset"]
    return ends[0], ends[1]
