"""Puts a slider's anchors where one native call can mix them straight into its target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import host_address
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.products import is_products
from ckpt_fast.engine.reading import bytes_of, copies_of
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.engine.tasks import Task
from ckpt_fast.formats.state_dicts import identity
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Expression, Store, Stored

if TYPE_CHECKING:
    import torch

    from ckpt_fast.engine.cuda.device import Gpu


def with_own_anchors(task: Task, homes: Sequence[Settings], host: Settings) -> Plan:
    """The task's plan, reading copies of the inputs that are not files, which no later edit reaches.

    An anchor may be the target itself. `homes` has, for each output, where its inputs' copies go.
    """
    stores, used = list(task.plan.stores), task.plan.inputs["store"]
    home_of = dict.fromkeys(np.unique(used).tolist(), host)
    for numbers, slot in zip(
        used[task.pieces.rows].tolist(), task.pieces.outputs["store"].tolist()
    ):
        home_of.update(dict.fromkeys(numbers, homes[slot]))
    home_of.pop(ABSENT, None)
    # A tied tensor is a store under each of its names, and is copied once.
    twins: dict[object, list[int]] = {}
    for number in home_of:
        if not isinstance(store := stores[number], SourceFile):
            same = None if isinstance(store, Expression) else identity(store)
            twins.setdefault(same or number, []).append(number)
    by_home: dict[Settings, list[list[int]]] = {}
    for numbers in twins.values():
        home = next((home_of[n] for n in numbers if home_of[n] != host), host)
        by_home.setdefault(home, []).append(numbers)
    for home, groups in by_home.items():
        copies = copies_of([bytes_of(stores[numbers[0]]) for numbers in groups], home)
        for numbers, copy in zip(groups, copies):
            for number in numbers:
                stores[number] = copy
    return replace(task.plan, stores=stores)


def settle(task: Task, outputs: list[torch.Tensor], gpu: Gpu | None, home: Settings) -> Task:
    """The task, with copies of the inputs that the back end cannot address.

    An output such as a channels-last weight is replaced by a view in the order of its memory, and
    its inputs are copied into that order.
    """
    plan, pieces = task
    operands, lengths = plan.inputs.copy(), tables.lengths(plan.tensors)
    orders: dict[int, list[int]] = {}
    once = np.bincount(pieces.rows, minlength=len(lengths)) == 1
    for row, slot in zip(pieces.rows.tolist(), pieces.outputs["store"].tolist()):
        output = outputs[slot]
        if output.is_contiguous() or not once[row] or output.shape != plan.tensors.shapes[row]:
            continue
        if order := _memory_order(output):
            orders[row], outputs[slot] = order, output.permute(order)

    def is_addressable(store: Store) -> bool:
        if is_products(store):
            return True
        if gpu is not None:
            return bool(gpu.address_of(store))
        return type(store) is SourceFile or bool(host_address(store))

    addressable = np.array([*map(is_addressable, plan.stores), True])
    wanted = np.zeros(operands.shape, dtype=bool)
    wanted[pieces.rows] = ~addressable[operands["store"][pieces.rows]]
    wanted[list(orders)] = operands["store"][list(orders)] != ABSENT
    wanted[lengths == 0] = False
    rows = np.nonzero(wanted)[0].tolist()
    # A rank of a sharded target needs only its own part.
    firsts, ends = lengths.copy(), np.zeros_like(lengths)
    np.minimum.at(firsts, pieces.rows, pieces.starts)
    np.maximum.at(ends, pieces.rows, pieces.starts + pieces.counts)
    skipped = firsts[rows] * tables.ITEM_SIZE[operands["dtype"][wanted]]
    flat = [
        Stored(
            (int(ends[row] - firsts[row]),),
            dtypes.U8 if code == _cpu.BYTES else dtypes.ALL[code],
            plan.stores[store],
            offset + before,
        )
        for row, (offset, store, code), before in zip(
            rows, operands[wanted].tolist(), skipped.tolist()
        )
    ]
    copies = copies_of(flat, home)
    for index, row in enumerate(rows):
        if row in orders:
            # A trailing axis keeps the bytes of each integer together.
            shaped = copies[index].view(*plan.tensors.shapes[row], -1)
            copies[index] = shaped.permute(*orders[row], -1).contiguous()
    numbers = len(plan.stores) + np.arange(len(rows))
    operands[wanted] = tables.operands(numbers, -skipped, operands["dtype"][wanted])
    return Task(replace(plan, inputs=operands, stores=[*plan.stores, *copies]), pieces)


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes a tensor contiguous, if its memory has no gaps."""
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None
