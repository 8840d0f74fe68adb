"""A curve bound to a live model: planned once, then moved with one native call for each device."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.arguments import number
from ckpt_fast.blending import residency, targets
from ckpt_fast.blending.alignment import Alignment
from ckpt_fast.blending.execution import Compiler, Task
from ckpt_fast.blending.loading import load_tensors
from ckpt_fast.blending.plan import Plan, copy_plan
from ckpt_fast.blending.targets import Target
from ckpt_fast.engine.backends import device_errors, gpu_for, open_backend
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.errors import ArgumentError, NonFiniteError
from ckpt_fast.formats.catalog import files_under
from ckpt_fast.formats.tensors import catalog_of_tensors, is_plain

if TYPE_CHECKING:
    import torch


def point_on(spline: _cpu.Spline, t: Any, extrapolate: bool) -> float:
    point = number(t, "t")
    if str(getattr(t, "dtype", "")).endswith("float32"):
        point = spline.from_f32(point)
    if not extrapolate and not spline.covers(point):
        raise ArgumentError(
            f"t = {point} is outside the anchors, which span {spline.at[0]} to {spline.at[-1]}. "
            "Pass extrapolate=True (--extrapolate) to go beyond them"
        )
    return point


class Slider:
    """Writes points of a curve into a target's own tensors. Make one with `Curve.bind`.

    If the target is moved or cast, the next `set` follows it. As a context manager, the slider
    restores on exit the weights that the target had on entry.
    """

    def __init__(
        self,
        alignment: Alignment,
        spline: _cpu.Spline,
        extrapolate: bool,
        target: Target,
        settings: Settings,
    ) -> None:
        self._spline, self._extrapolate = spline, extrapolate
        self._target, self._settings = target, settings
        self._ties_head = alignment.template.ties_head
        width = alignment.layout.width
        self._plan = Plan(alignment.layout, np.full((1, width), 1 / width))
        self._originals: list[tuple[dict[str, torch.Tensor], Any]] = []
        self.t: Any = None  # the last point set
        self._bind()

    def _bind(self) -> None:
        placement = targets.place([self._plan], self._target, self._ties_head)
        self._plan.layout.check_files()
        # An anchor may be the target itself, whose present values must outlast every move.
        task = targets.with_snapshots(placement.tasks[0], placement.tensors, spare_own=False)
        placement = replace(placement, tasks=[task])
        self._plan = task.plan
        targets.check_exact_tensors([task])
        self._parts = []
        for device, [part] in placement.by_device().items():
            with device_errors(device):
                settings = replace(self._settings, device=device)
                self._parts.append(
                    _Part(part, placement.tensors, settings, self._spline, self._extrapolate)
                )
        # An anchor that is read in place can move too, as it does in share_memory_().
        in_memory: list[Any] = [s for s in task.plan.layout.stores if hasattr(s, "data_ptr")]
        self._names, self._tensors = placement.names, placement.tensors
        self._watch = _Watch(self._target, placement.names, [*placement.tensors, *in_memory])

    def set(self, t: float | torch.Tensor) -> None:
        """Move to `t`. If the result is not finite, go back to the previous point and raise.

        On CUDA this only queues a kernel, `t` may be a tensor on the GPU, and `check` raises instead.
        """
        import torch

        if self._watch.changed():
            self._bind()
        if not (isinstance(t, torch.Tensor) and all(part.takes(t) for part in self._parts)):
            t = point_on(self._spline, t, self._extrapolate)
        for part in self._parts:
            part.check_files()
            if self.t is None:
                part.rehearse(t)  # there is no earlier point to go back to
        try:
            self._move(t)
        except NonFiniteError as error:
            self._move(self.t)
            raise NonFiniteError(f"{error} The target is back at t = {self.t}.") from None
        finally:
            torch.autograd.graph.increment_version(self._tensors)
        self.t = t

    def _move(self, t: Any) -> None:
        for part in self._parts:
            part.step(t)

    def check(self) -> None:
        """Wait for the GPU, and raise if a `set` since the last check had a bad result or `t`."""
        for part in self._parts:
            part.check()

    def __enter__(self) -> Slider:
        tensors = targets.tensors_of(self._target)
        moving = catalog_of_tensors({name: tensors[name] for name in self._names}, "the target")
        self._originals.append((load_tensors(moving), self.t))
        return self

    def __exit__(self, *_: object) -> None:
        originals, self.t = self._originals.pop()
        plan = copy_plan(catalog_of_tensors(originals, "the target"), "the target")
        targets.write_into(
            [plan], self._target, False, replace(self._settings, check_finite=False), report=False
        )

    def __repr__(self) -> str:
        return f"Slider({len(self._names)} tensors, t={self.t})"


class _Part:
    """The work for the tensors on one device."""

    def __init__(
        self,
        task: Task,
        tensors: list[torch.Tensor],
        settings: Settings,
        spline: _cpu.Spline,
        extrapolate: bool,
    ) -> None:
        self._settings, self._spline = settings, spline
        gpu = gpu_for(settings)
        task, views = residency.settle(task, tensors, gpu, settings)
        compiler = Compiler([task], views)
        self._compiled = compiler.compile([task], [np.arange(len(task.rows))])
        work = self._work = self._compiled.work
        work.jobs["op"][work.jobs["op"] == _cpu.EQUAL] = _cpu.PICK  # compared at binding
        self._resident = None
        if gpu is not None and all(
            is_plain(views[store]) for store in task.outputs["store"].tolist()
        ):
            from ckpt_fast.engine.cuda.resident import Resident

            self._resident = Resident(gpu, work, spline, extrapolate)
            self._files = []
        else:
            self._backend = open_backend(work.stores, settings)
            self._files = files_under(task.plan.layout.stores)

    def takes(self, t: torch.Tensor) -> bool:
        """Whether the kernel can read this t for itself."""
        usable = t.numel() == 1 and t.is_floating_point() and t.device == self._settings.device
        return usable and self._resident is not None

    def check_files(self) -> None:
        for file in self._files:
            file.check()

    def rehearse(self, t: Any) -> None:
        """Raise what a step would, and write nothing."""
        if self._resident is None and self._settings.check_finite:
            jobs = self._work.jobs.copy()
            jobs["out"]["store"] = ABSENT
            self._set_weights(t)
            if fault := Host(self._work.stores, self._settings).mix(replace(self._work, jobs=jobs)):
                raise NonFiniteError(f"{self._compiled.error(fault)} The target is unchanged.")

    def step(self, t: Any) -> None:
        if self._resident is not None:
            self._resident.step(t)
            return
        self._set_weights(t)
        if fault := self._backend.mix(self._work):
            raise self._compiled.error(fault)

    def _set_weights(self, t: float) -> None:
        weights = self._spline.weights(t)
        self._work.weights[: len(weights)] = weights

    def check(self) -> None:
        if self._resident is None:
            return
        fault, out_of_range = self._resident.take_faults(self._settings.check_finite)
        if fault:
            raise NonFiniteError(f"{self._compiled.error(fault)} The target has been written.")
        if out_of_range:
            raise ArgumentError(
                "a t on the GPU was NaN or outside the anchors, and that step was skipped"
            )


class _Watch:
    """Notices that a target's tensors were replaced, moved or cast, with no Python loop over them."""

    def __init__(self, target: Any, names: list[str], tensors: list[torch.Tensor]) -> None:
        places: dict[tuple[int, str], Mapping[str, Any]] = {}
        for name in names:
            if isinstance(target, Mapping):
                places[0, name] = target
                continue
            *path, leaf = name.split(".")
            module = target
            for step in path:
                places[id(module), step] = module._modules
                module = module._modules[step]
            places[id(module), leaf] = (
                module._parameters if leaf in module._parameters else module._buffers
            )
        self._holders, self._keys = list(places.values()), [key for _, key in places]
        self._objects = list(map(operator.getitem, self._holders, self._keys))
        self._tensors = tensors
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        import torch

        return list(map(torch.Tensor.data_ptr, self._tensors))

    def changed(self) -> bool:
        try:
            same = all(
                map(operator.is_, map(operator.getitem, self._holders, self._keys), self._objects)
            )
        except KeyError:
            return True
        # The slider keeps the old memory alive, so a new tensor cannot have the old address.
        return not same or self._current_addresses() != self._addresses
