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
from ckpt_fast.models.conversions import Conversion
from ckpt_fast.sinks.placing import route
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, catalog_of

if TYPE_CHECKING:
    import torch

_tables: Cache[object, tuple[Work, Ints, bool]] = Cache(500_000, lambda own: own[0].inputs.size)


def state_dicts(
    results: Sequence[tuple[Catalog, Ints, Conversion | None]], settings: Settings
) -> list[dict[str, torch.Tensor]]:
    """One dict for each result, in some dtypes. One that is of a live model is laid out as that is."""
    device = resolve_device(settings.device)
    states, tasks = [], []
    tensors: list[torch.Tensor] = []
    for (result, codes, conversion), turns in zip(results, turns_of([own[0] for own in results])):
        live = conversion and _as_live(result, codes, conversion)
        with device_errors(device):
            state, new, rows = memory.new_state(
                live or result, live.dtypes if live else codes, device
            )
        if live and conversion:
            filled = {name: name for name in result.names if not _is_second(name, live, conversion)}
            placement = route(result, filled, live, conversion, turns)
            own, new = placement.tasks, placement.outputs(state)
        else:
            outputs = tables.operands(np.arange(len(rows)), 0, codes[rows])
            own = tasks_of(result, Pieces.whole(result, rows, outputs, turns))
        for task in own:
            task.pieces.outputs["store"] += len(tensors)
        states.append(state)
        tasks += own
        tensors += new
    if device.type != "meta":
        execute(tasks, tensors, replace(settings, device=device))
    return states


def _as_live(result: Catalog, codes: Ints, conversion: Conversion) -> Catalog | None:
    """The names, shapes, dtypes and ties in memory; None if the result no longer has all the parts."""
    parts = conversion.parts
    if any(name not in result.rows or result.shape(name) != parts[name].shape for name in parts):
        return None
    tensors, renamed = {}, {}
    for name, shape, code in zip(result.names, result.shapes, codes.tolist()):
        sources = parts[name].sources if name in parts else [name]
        for own in sources:
            tensors[own] = (
                own,
                conversion.live.get(own, shape),
                dtypes.ALL[code],
                result.stores[0],
                0,
            )
        if tensors[sources[0]][1] == shape:
            renamed[name] = sources[0]
    ties = {renamed[a]: renamed[b] for a, b in result.ties.items() if a in renamed and b in renamed}
    return catalog_of(list(tensors.values()), ties)


def _is_second(name: str, live: Catalog, conversion: Conversion) -> bool:
    return (conversion.parts[name].sources[0] if name in conversion.parts else name) in live.ties


def point(
    plan: Plan, weights: Sequence[float], dtype: Dtype | None, settings: Settings
) -> dict[str, torch.Tensor]:
    """One row of weights for all the tensors. Between files, only the first call writes a table."""
    device, own, row = resolve_device(settings.device), plan.tensors, np.array(weights)
    if device.type == "meta" or not all(type(store) is SourceFile for store in plan.stores):
        result = plan.weighted(row[None]).catalog()
        return state_dicts([(result, result.cast(dtype), None)], settings)[0]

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
