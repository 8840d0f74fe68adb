"""The sink that makes new tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.caches import Cache
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine import memory, tables
from ckpt_fast.engine.backends import device_errors, open_backend, resolve_device
from ckpt_fast.engine.lowering import lower
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Work
from ckpt_fast.engine.tasks import Pieces, Task, tasks_of, turns_of
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog

if TYPE_CHECKING:
    import torch

_tables: Cache[object, tuple[Work, Ints, bool]] = Cache(500_000, lambda own: own[0].inputs.size)


def state_dicts(
    results: Sequence[tuple[Catalog, Ints]], settings: Settings
) -> list[dict[str, torch.Tensor]]:
    """One dict for each result, in some dtypes."""
    device = resolve_device(settings.device)
    states, tasks = [], []
    tensors: list[torch.Tensor] = []
    for (result, codes), turns in zip(results, turns_of([own[0] for own in results])):
        with device_errors(device):
            state, new, rows = memory.new_state(result, codes, device)
        outputs = tables.operands(len(tensors) + np.arange(len(rows)), 0, codes[rows])
        tasks += tasks_of(result, Pieces.whole(result, rows, outputs, turns))
        states.append(state)
        tensors += new
    if device.type != "meta":
        execute(tasks, tensors, replace(settings, device=device))
    return states


def point(
    plan: Plan, weights: Sequence[float], dtype: Dtype | None, settings: Settings
) -> dict[str, torch.Tensor]:
    """One row of weights for all the tensors. Between files, only the first call writes a table."""
    device, own, row = resolve_device(settings.device), plan.tensors, np.array(weights)
    if device.type == "meta" or not all(type(store) is SourceFile for store in plan.stores):
        result = plan.weighted(row[None]).catalog()
        return state_dicts([(result, result.cast(dtype))], settings)[0]

    def lowered() -> tuple[Work, Ints, bool]:
        codes, rows = own.cast(dtype), np.flatnonzero([name not in own.ties for name in own.names])
        pieces = Pieces.whole(own, rows, tables.operands(np.arange(len(rows)), 0, codes[rows]))
        work, _ = lower([Task(plan, pieces)], [np.empty(0)] * len(rows), Settings())
        return work, codes, dtypes.IS_INERT[codes].any()

    work, codes, has_inert = _tables.get((own, plan.width, dtype and dtype.code), lowered)
    if has_inert:
        plan.weighted(row[None])  # which refuses to scale them
    with device_errors(device):
        state, tensors, _ = memory.new_state(own, codes, device)
        stores, settings = (
            [*tensors, *work.stores[len(tensors) :]],
            replace(settings, device=device),
        )
        try:
            work = Work(stores, work.jobs, work.inputs, row, work.masks, work.explain)
            if fault := open_backend(stores, settings).mix(work):
                raise work.explain(fault)
        finally:
            for file in stores[len(tensors) :]:
                file.check()  # type: ignore[union-attr]
    return state


def stacked(
    plan: Plan, weights: Sequence[Sequence[float]], dtype: Dtype, settings: Settings
) -> dict[str, torch.Tensor]:
    """One dict whose tensors have a leading axis, with an entry for each row of weights."""
    device, own = resolve_device(settings.device), plan.tensors
    codes, rows = own.cast(dtype), np.arange(len(own))
    sizes = own.counts * dtypes.BITS[codes] // 8
    tasks = [
        Task(
            plan.weighted(np.array([row])),
            Pieces.whole(own, rows, tables.operands(rows, n * sizes, codes)),
        )
        for n, row in enumerate(weights)
    ]
    with device_errors(device):
        shapes = [(len(weights), *shape) for shape in own.shapes]
        tensors = memory.new_tensors(shapes, codes, len(weights) * sizes, device)
    if device.type != "meta":
        execute(tasks, tensors, replace(settings, device=device))
    return dict(zip(own.names, tensors))
