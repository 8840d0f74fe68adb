"""Puts a slider's anchors where one native call can mix them straight into its target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.cpu import host_address
from ckpt_fast.engine.lowering import Task
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.formats.state_dicts import identity
from ckpt_fast.sinks.loading import load_tensors
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Computed, Store, catalog_of

if TYPE_CHECKING:
    import torch

    from ckpt_fast.engine.cuda.device import Gpu

_HOST = Settings(route="cpu")


def with_own_anchors(task: Task, homes: Sequence[Settings | None]) -> Plan:
    """The task's plan, reading copies of the inputs that are not files, which no later edit reaches.

    An anchor may be the target itself. `homes` has, for each output, the GPU for its inputs' copies.
    """
    layout = task.plan.layout
    used = np.column_stack([layout.inputs["store"], layout.kept["store"]])
    home_of = dict.fromkeys(np.unique(used).tolist(), _HOST)
    for numbers, slot in zip(used[task.rows].tolist(), task.outputs["store"].tolist()):
        home_of.update(dict.fromkeys(numbers, homes[slot] or _HOST))
    home_of.pop(ABSENT, None)
    # A tied tensor is a store under each of its names, and is copied once.
    twins: dict[object, list[int]] = {}
    for number in home_of:
        if not isinstance(store := layout.stores[number], SourceFile):
            same = None if isinstance(store, Computed) else identity(store)
            twins.setdefault(same or number, []).append(number)
    by_home: dict[Settings, list[list[int]]] = {}
    for numbers in twins.values():
        home = next((home_of[n] for n in numbers if home_of[n] is not _HOST), _HOST)
        by_home.setdefault(home, []).append(numbers)
    stores = list(layout.stores)
    for home, groups in by_home.items():
        firsts = [numbers[0] for numbers in groups]
        sizes = np.array([stores[number].nbytes for number in firsts])  # type: ignore[union-attr]
        for numbers, copy in zip(
            groups, _load(stores, tables.operands(firsts, 0, _cpu.BYTES), sizes, home)
        ):
            for number in numbers:
                stores[number] = copy
    return replace(task.plan, layout=replace(layout, stores=stores))


def settle(
    task: Task, tensors: list[torch.Tensor], gpu: Gpu | None, settings: Settings
) -> tuple[Task, list[torch.Tensor]]:
    """The task with copies of the inputs that the back end cannot address, and its outputs.

    An output such as a channels-last weight is viewed in the order of its memory, and its inputs
    are copied into that order.
    """
    layout = task.plan.layout
    operands = np.column_stack([layout.inputs, layout.kept])
    views = [tensor.detach() for tensor in tensors]
    orders: dict[int, list[int]] = {}
    uses = np.bincount(task.rows, minlength=len(layout))
    reorderable = (uses == 1) & ((layout.blended == 0) | (layout.blended == layout.lengths))
    for row, slot in zip(task.rows.tolist(), task.outputs["store"].tolist()):
        if (
            not views[slot].is_contiguous()
            and reorderable[row]
            and (order := _memory_order(views[slot]))
        ):
            orders[row], views[slot] = order, views[slot].permute(order)

    def is_addressable(store: Store) -> bool:
        if gpu is not None:
            return bool(gpu.address_of(store))
        return isinstance(store, SourceFile) or bool(host_address(store))

    addressable = np.array([*map(is_addressable, layout.stores), True])
    wanted = np.zeros(operands.shape, dtype=bool)
    wanted[task.rows] = ~addressable[operands["store"][task.rows]]
    wanted[list(orders)] = operands["store"][list(orders)] != ABSENT
    wanted[layout.lengths == 0] = False
    rows, columns = np.nonzero(wanted)
    counts = np.where(columns < layout.width, layout.blended[rows], layout.lengths[rows])
    copies = _load(layout.stores, operands[wanted], counts, settings if gpu else _HOST)
    for index, row in enumerate(rows.tolist()):
        if row in orders:
            # A trailing axis keeps the bytes of each integer together.
            shaped = copies[index].view(*layout.shapes[row], -1)
            copies[index] = shaped.permute(*orders[row], -1).contiguous()
    operands[wanted] = tables.operands(
        len(layout.stores) + np.arange(len(rows)), 0, operands["dtype"][wanted]
    )
    settled = replace(
        layout,
        inputs=operands[:, :-1].copy(),
        kept=operands[:, -1].copy(),
        stores=[*layout.stores, *copies],
    )
    return task._replace(plan=replace(task.plan, layout=settled)), views


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes a tensor contiguous, if its memory has no gaps."""
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def _load(
    stores: list[Store], operands: tables.Records, counts: dtypes.Ints, settings: Settings
) -> list[torch.Tensor]:
    """Flat copies of some operands on the settings' device."""
    entries = [
        (
            str(index),
            (count,),
            dtypes.U8 if code == _cpu.BYTES else dtypes.ALL[code],
            stores[store],
            offset,
        )
        for index, ((offset, store, code), count) in enumerate(
            zip(operands.tolist(), counts.tolist())
        )
    ]
    return list(load_tensors(catalog_of(entries), settings=settings).values())
