"""The sink that makes new tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckpt_fast.dtypes import Dtype
from ckpt_fast.engine import tables
from ckpt_fast.engine.backends import device_errors, resolve_device
from ckpt_fast.engine.lowering import Task, execute
from ckpt_fast.engine.memory import new_tensors
from ckpt_fast.engine.plan import Layout, Plan, copy_plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.tensors.catalog import Catalog

if TYPE_CHECKING:
    import torch


def state_dicts(
    models: Sequence[tuple[Sequence[Plan], Dtype | None]], settings: Settings
) -> list[dict[str, torch.Tensor]]:
    """One dict for each model, which is some plans and the dtype to give their floats."""
    device = resolve_device(settings.device)
    results: list[dict[str, torch.Tensor]] = []
    tensors: list[torch.Tensor] = []
    tasks = []
    with device_errors(device):
        for plans, dtype in models:
            results.append({})
            for plan in plans:
                layout, ties = plan.layout, plan.ties()
                rows, names, shapes = np.arange(len(layout)), layout.names, layout.shapes
                if ties:
                    rows = rows[[name not in ties for name in names]]
                    names, shapes = [names[row] for row in rows], [shapes[row] for row in rows]
                codes = layout.output_dtypes(dtype)
                new = new_tensors(shapes, codes[rows], layout.output_sizes(codes)[rows], device)
                outputs = tables.operands(len(tensors) + np.arange(len(rows)), 0, codes[rows])
                tasks.append(Task(plan, rows, outputs))
                tensors += new
                made = dict(zip(names, new))
                if ties:
                    made = {name: made[ties.get(name, name)] for name in layout.names}
                results[-1].update(made)
        if device.type != "meta":
            execute(tasks, tensors, replace(settings, device=device))
    return results


def stacked(
    layout: Layout, weights: Sequence[Sequence[float]], dtype: Dtype, settings: Settings
) -> dict[str, torch.Tensor]:
    """One dict whose tensors have a leading axis, with an entry for each row of weights."""
    device = resolve_device(settings.device)
    codes, rows = layout.output_dtypes(dtype), np.arange(len(layout))
    sizes = layout.output_sizes(codes)
    tasks = [
        Task(Plan(layout, np.array([row])), rows, tables.operands(rows, entry * sizes, codes))
        for entry, row in enumerate(weights)
    ]
    with device_errors(device):
        shapes = [(len(weights), *shape) for shape in layout.shapes]
        tensors = new_tensors(shapes, codes, len(weights) * sizes, device)
        if device.type != "meta":
            execute(tasks, tensors, replace(settings, device=device))
    return dict(zip(layout.names, tensors))


def load_tensors(
    catalog: Catalog,
    dtype: Dtype | None = None,
    settings: Settings | None = None,
    label: str = "the checkpoint",
) -> dict[str, torch.Tensor]:
    """Copies of a catalog's tensors; by default, on the CPU."""
    return state_dicts([([copy_plan(catalog, label)], dtype)], settings or Settings(route="cpu"))[0]
