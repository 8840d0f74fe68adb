"""The sink that writes into existing tensors."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.backends import device_errors
from ckpt_fast.engine.lowering import Task, execute
from ckpt_fast.engine.plan import Layout, Plan
from ckpt_fast.engine.reading import first_difference, snapshot
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.errors import ArgumentError, MismatchError, NonFiniteError, counted, listing, warn
from ckpt_fast.formats.state_dicts import catalog_of_tensors, identity
from ckpt_fast.models import embeddings, names
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Computed, Store, leaves

if TYPE_CHECKING:
    import torch

Target: TypeAlias = "torch.nn.Module | Mapping[str, torch.Tensor]"


@dataclass(frozen=True)
class Placement:
    """Which tensor of a target each tensor of some plans goes to."""

    tasks: list[Task]  # their outputs count within `tensors`
    tensors: list[torch.Tensor]  # the target's own objects
    names: list[str]  # as the target has them

    def by_device(self) -> dict[torch.device, list[Task]]:
        devices = list(dict.fromkeys(tensor.device for tensor in self.tensors))
        if len(devices) == 1:
            return {devices[0]: self.tasks}
        places = np.array([devices.index(tensor.device) for tensor in self.tensors])
        return {
            device: [task.part(places[task.outputs["store"]] == number) for task in self.tasks]
            for number, device in enumerate(devices)
        }


def tensors_of(target: Target) -> dict[str, torch.Tensor]:
    import torch

    if isinstance(target, torch.nn.Module):
        # state_dict hooks may return copies, which it would do no good to write to.
        own: dict[str, torch.Tensor] = dict(target.named_parameters(remove_duplicate=False))
        own.update(target.named_buffers(remove_duplicate=False))
        return own
    if not isinstance(target, Mapping) or hasattr(target, "catalog"):
        raise ArgumentError(
            f"the target must be a module or a dict of tensors, not {type(target).__name__}"
        )
    return {name: value for name, value in target.items() if isinstance(value, torch.Tensor)}


def main_dtype(target: Target) -> dtypes.Dtype | None:
    """That of the target's largest float tensor."""
    floats = [tensor for tensor in tensors_of(target).values() if tensor.is_floating_point()]
    return (
        dtypes.from_torch(max(floats, key=lambda tensor: tensor.numel()).dtype) if floats else None
    )


def place(plans: Sequence[Plan], target: Target, ties_head: bool) -> Placement:
    """Check that every tensor has a place of its shape in the target, before anything is written."""
    available = tensors_of(target)
    sources = {name: (plan, row) for plan in plans for row, name in enumerate(plan.layout.names)}
    theirs = list(available)
    found = names.match(list(sources), theirs, ("the blend", "the target")).rows.tolist()
    filled = {theirs[match]: name for name, match in zip(sources, found) if match >= 0}
    problems = [f"{name} has no place in it" for name in _homeless(plans, filled, target)]
    if ties_head:
        filled.update(_tied_places(available, filled))
    slots = catalog_of_tensors({name: available[name] for name in filled}, "the target")
    chosen: dict[Plan, list[tuple[int, int]]] = {plan: [] for plan in plans}
    for slot, (own_name, name) in enumerate(filled.items()):
        plan, row = sources[name]
        if problem := _misfit(plan.layout, row, slots, slot):
            problems.append(f"{name} {problem}")
        elif any(
            size > 1 and not step
            for size, step in zip(slots.shapes[slot], available[own_name].stride())
        ):
            problems.append(f"{name} is an expanded view there, whose elements share memory")
        elif own_name not in slots.ties:
            chosen[plan].append((row, slot))
        elif not _same_result(sources[twin := filled[slots.ties[own_name]]], sources[name]):
            problems.append(f"{name} differs from {twin}, and the target ties the two")
    if problems:
        raise MismatchError(
            f"the target does not fit {counted(len(problems), 'tensor')}:{listing(problems)}"
        )
    tasks = []
    for plan, pairs in chosen.items():
        rows, places = np.array(pairs, np.int64).reshape(-1, 2).T
        tasks.append(Task(plan, rows, tables.operands(places, 0, slots.dtypes[places])))
    return Placement(tasks, [available[name] for name in slots.names], slots.names)


def _homeless(plans: Sequence[Plan], filled: Mapping[str, str], target: Target) -> list[str]:
    """Tensors with no place, apart from second names and what the model says that it ignores."""
    ties = {alias: first for plan in plans for alias, first in plan.ties().items()}
    placed = {ties.get(name, name) for name in filled.values()}
    ignored = getattr(target, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [
        name
        for plan in plans
        for name in plan.layout.names
        if ties.get(name, name) not in placed and not any(re.search(p, name) for p in ignored)
    ]


def _tied_places(
    available: Mapping[str, torch.Tensor], filled: Mapping[str, str]
) -> dict[str, str]:
    """A file holds a tied tensor once, but a target may have a tensor for each of its names."""

    def twins(name: str) -> list[str]:
        if name.endswith(".decoder.bias"):
            return [twin for twin in [name.replace(".decoder.", ".")] if twin in filled]
        if not (embeddings.is_head(name) or name.endswith("embed_tokens.weight")):
            return []
        alike = [own for own in filled if available[own].shape == available[name].shape]
        return sorted(filter(embeddings.is_embedding, alike), key=lambda own: "decoder" not in own)

    found = {name: twins(name) for name in available if name not in filled}
    return {name: filled[candidates[0]] for name, candidates in found.items() if candidates}


def _misfit(layout: Layout, row: int, target: Catalog, slot: int) -> str | None:
    ours, theirs = dtypes.ALL[layout.dtypes[row]], target.dtype(slot)
    if layout.shapes[row] != target.shapes[slot]:
        return f"is {list(layout.shapes[row])}, but {list(target.shapes[slot])} there"
    if ours is not theirs and not ours.kind == theirs.kind == "float":
        return f"is {ours}, but {theirs} there, and only floats are cast"
    return None


def _same_result(a: tuple[Plan, int], b: tuple[Plan, int]) -> bool:
    """Whether two tensors are made in the same way from the same bytes."""
    (ours, row), (theirs, other) = a, b
    ties, first, second = ours.ties(), ours.layout.names[row], theirs.layout.names[other]
    if ties.get(first, first) == ties.get(second, second):
        return True
    if ours.settings_of(row) != theirs.settings_of(other):
        return False
    inputs = ours.layout.inputs_of(row), theirs.layout.inputs_of(other)
    return len(inputs[0]) == len(inputs[1]) and first_difference(*inputs) is None


def overwritten(task: Task, tensors: Sequence[torch.Tensor], spare_own: bool) -> list[int]:
    """The stores of a task whose memory is among that of `tensors`.

    With `spare_own`, a store is not listed if it is the very tensor that it alone goes into: each
    element is read before it is written.
    """
    layout = task.plan.layout
    if all(isinstance(store, SourceFile) for store in layout.stores):
        return []
    used = np.column_stack([layout.inputs["store"], layout.kept["store"]])[task.rows]
    readers: dict[int, set[int]] = {}
    for stores, slot in zip(used.tolist(), task.outputs["store"].tolist()):
        for store in stores:
            readers.setdefault(store, set()).add(slot)
    readers.pop(ABSENT, None)
    if not spare_own:  # a tied tensor's other names are not among the task's
        readers = {number: set() for number in range(len(layout.stores))}
    spans = sorted(map(_span, tensors))
    starts, ends = [span[0] for span in spans], list(accumulate((span[1] for span in spans), max))

    def overlaps(store: Store) -> bool:
        if isinstance(store, SourceFile | Computed):
            return False
        start, end = _span(store)
        before = bisect_left(starts, end)
        return before > 0 and ends[before - 1] > start

    def is_own(store: Any, slots: set[int]) -> bool:
        return not isinstance(store, Computed) and all(
            identity(store) == identity(tensors[s]) for s in slots
        )

    return [
        number
        for number, slots in readers.items()
        if any(map(overlaps, leaves([store := layout.stores[number]])))
        and not (spare_own and is_own(store, slots))
    ]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _with_snapshots(
    task: Task, tensors: Sequence[torch.Tensor], strict: bool, keeps_inputs: bool
) -> Task:
    """The task, reading copies of the inputs that the run would overwrite too early.

    With `keeps_inputs`, it copies all that would be overwritten, for every user of the layout.
    """
    layout = task.plan.layout
    if not (endangered := overwritten(task, tensors, spare_own=not keeps_inputs)):
        return task
    stores = layout.stores if keeps_inputs else list(layout.stores)
    for number in endangered:
        stores[number] = snapshot(stores[number], strict)
    return task._replace(plan=replace(task.plan, layout=replace(layout, stores=stores)))


def mark_changed(tensors: list[torch.Tensor]) -> None:
    """Tell torch what it would know had it done the writing itself."""
    import torch

    torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()  # which holds casts of the old weights until the block ends


def write_into(
    plans: Sequence[Plan],
    target: Target,
    ties_head: bool,
    settings: Settings,
    report: bool = True,
    keeps_inputs: bool = False,
) -> None:
    import torch

    placement = place(plans, target, ties_head)
    tensors = placement.tensors
    if isinstance(target, torch.nn.Module) and report:
        written = set(map(id, tensors))
        if left := [
            name for name, parameter in target.named_parameters() if id(parameter) not in written
        ]:
            warn(
                f"left {counted(len(left), 'parameter')} of the target unchanged:{listing(left, 5)}"
            )
    placement = replace(
        placement,
        tasks=[
            _with_snapshots(task, tensors, settings.check_finite, keeps_inputs)
            for task in placement.tasks
        ],
    )
    check_exact_tensors(placement.tasks)
    try:
        for device, tasks in placement.by_device().items():
            with device_errors(device):
                execute(tasks, tensors, replace(settings, device=device))
    except NonFiniteError as error:
        raise NonFiniteError(
            f"{error} The target has been partly overwritten.", error.tensor
        ) from None
    finally:
        mark_changed(tensors)


def check_exact_tensors(tasks: Sequence[Task]) -> None:
    """Compare the tensors that must be equal, writing nothing. They are few and small."""
    trials = []
    for task in tasks:
        exact = task.outputs["dtype"] == _cpu.BYTES
        if task.plan.layout.width > 1 and exact.any():
            trials.append(task.part(exact))
            trials[-1].outputs["store"] = ABSENT
    execute(trials, [], Settings(route="cpu"))
