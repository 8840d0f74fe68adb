"""The sink that writes into existing tensors."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.reading import bytes_of, copies_of
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.engine.tasks import Task
from ckpt_fast.errors import NonFiniteError
from ckpt_fast.formats.state_dicts import identity
from ckpt_fast.sinks.placing import Placement
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Expression, Store, everything_under

if TYPE_CHECKING:
    import torch


def write_into(
    placement: Placement, tensors: Mapping[str, torch.Tensor], settings: Settings
) -> None:
    outputs = placement.outputs(tensors)
    tasks = protected(placement.tasks, outputs, settings)
    check_exact_tensors(tasks)
    try:
        for device, own in by_device(tasks, outputs).items():
            execute(own, outputs, replace(settings, device=device))
    except NonFiniteError as error:
        raise NonFiniteError(
            f"{error} The target has been partly overwritten.", error.tensor
        ) from None
    finally:
        mark_changed(outputs[: len(placement.names)])


def by_device(tasks: list[Task], outputs: Sequence[torch.Tensor]) -> dict[torch.device, list[Task]]:
    devices = list(dict.fromkeys(tensor.device for tensor in outputs))
    if len(devices) == 1:
        return {devices[0]: tasks}
    places = np.array([devices.index(tensor.device) for tensor in outputs])
    return {
        device: [task.part(places[task.pieces.outputs["store"]] == number) for task in tasks]
        for number, device in enumerate(devices)
    }


def protected(tasks: list[Task], outputs: Sequence[torch.Tensor], settings: Settings) -> list[Task]:
    """The tasks, reading copies of the inputs that writing the outputs would change too early."""
    under = everything_under(task.plan for task in tasks)
    if all(isinstance(store, SourceFile | Expression) for store in under):
        return tasks
    memory = Memory(outputs)

    def copied(stores: list[Store], numbers: list[int]) -> list[Store]:
        for number in numbers:
            device = getattr(stores[number], "device", "cpu")
            own = replace(settings, device=device, route="auto" if device != "cpu" else "cpu")
            [stores[number]] = copies_of([bytes_of(stores[number])], own)
        return stores

    for plan in under:
        if type(plan) is Plan and plan.keeps_inputs:  # in place, for every point of the curve
            copied(plan.stores, memory.among(plan.stores))
    return [
        task._replace(plan=replace(task.plan, stores=copied(list(task.plan.stores), numbers)))
        if (numbers := _read_too_late(task, memory.among(task.plan.stores), outputs))
        else task
        for task in tasks
    ]


def _read_too_late(task: Task, numbers: list[int], outputs: Sequence[torch.Tensor]) -> list[int]:
    """Of some stores, those that the task reads for anywhere but the very place that it reads."""
    if not numbers or task.plan.reads_rows:
        return numbers
    stores: list[Any] = task.plan.stores
    slots = {_place(tensor): slot for slot, tensor in reversed(list(enumerate(outputs)))}
    twins = np.full(len(stores) + 1, ABSENT)
    for number in (number for number in numbers if not isinstance(stores[number], Expression)):
        twins[number] = slots.get(_place(stores[number]), ABSENT)
    read, written = task.plan.inputs[task.pieces.rows], task.pieces.outputs[:, None]
    in_place = (twins[read["store"]] == written["store"]) & (read["offset"] == written["offset"])
    return np.intersect1d(read["store"][~in_place], numbers).tolist()


def _place(tensor: torch.Tensor) -> object:
    """Equal for tensors whose elements lie at the same addresses, as far as both go."""
    return (tensor.data_ptr(), tensor.dtype) if tensor.is_contiguous() else identity(tensor)


class Memory:
    """The addresses of some tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        spans = sorted(map(_span, tensors))
        self._starts = [span[0] for span in spans]
        self._ends = list(accumulate((span[1] for span in spans), max))

    def among(self, stores: Sequence[Store]) -> list[int]:
        """The numbers of the stores that lie in this memory, or are worked out from any that do."""
        return list(compress(range(len(stores)), map(self._holds, stores)))

    def _holds(self, store: Store) -> bool:
        if isinstance(store, SourceFile):
            return False
        if isinstance(store, Expression):
            return any(map(self._holds, store.stores))
        start, end = _span(store)
        before = bisect_left(self._starts, end)
        return before > 0 and self._ends[before - 1] > start


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return (start := tensor.data_ptr()), start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def mark_changed(tensors: list[torch.Tensor]) -> None:
    """Tell torch what it would know had it done the writing itself."""
    import torch

    torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()  # which holds casts of the old weights until the block ends


def check_exact_tensors(tasks: Sequence[Task]) -> None:
    """Compare the tensors that must be equal, writing nothing. They are few and small."""
    trials = []
    for task in tasks:
        exact = task.pieces.outputs["dtype"] == _cpu.BYTES
        if task.plan.width > 1 and exact.any():
            trials.append(task.part(exact))
            trials[-1].pieces.outputs["store"] = ABSENT
    execute(trials, [], Settings(route="cpu"))
