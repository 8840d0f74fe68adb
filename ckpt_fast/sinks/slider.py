"""A curve bound to a live model: planned once, then moved with one native call for each device."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ckpt_fast import _cpu
from ckpt_fast.arguments import number
from ckpt_fast.engine.backends import device_errors, gpu_for, resolve_device
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import is_capturing
from ckpt_fast.engine.lowering import lower
from ckpt_fast.engine.plan import Plan, copy_plan
from ckpt_fast.engine.reading import load_tensors
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.engine.tasks import Task
from ckpt_fast.errors import ArgumentError, CheckpointError, DeviceError, NonFiniteError
from ckpt_fast.formats.state_dicts import catalog_of_tensors, is_plain
from ckpt_fast.models.alignment import Alignment
from ckpt_fast.sinks import placing, residency, targets
from ckpt_fast.sinks.placing import Target
from ckpt_fast.tensors.catalog import files_under, reads_only_files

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

    It copies the anchors that are in memory, so that a step depends on `t` alone. If the target is
    moved or cast, the next `set` follows it. As a context manager, the slider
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
        self._curve, self._model = alignment.plan, alignment.model
        self._result = alignment.result(alignment.plan)
        self._files = files_under(self._result.stores)
        self._host = replace(settings, route="cpu")
        self._own_plans: dict[Plan, Plan] = {}  # which read its own copies of the anchors
        self._originals: list[tuple[dict[str, torch.Tensor], Any]] = []
        self.t: Any = None  # the last point set
        self._lock = threading.RLock()  # or two threads would leave a mix of two points
        self._parts: list[_Part] = []
        # Parts of earlier bindings that a CUDA graph may still replay; and what the others left.
        self._captured: list[_Part] = []
        self._unreported: list[CheckpointError] = []
        self._bind()

    def _bind(self) -> None:
        placement = placing.place(self._result, self._target, self._model)
        self._check_files()
        tensors = placing.tensors_of(self._target)
        outputs = [tensor.detach() for tensor in placement.outputs(tensors)]
        devices = [tensor.device for tensor in outputs]
        settings = {device: replace(self._settings, device=device) for device in set(devices)}
        homes = {
            device: own if _has_kernel(own) else self._host for device, own in settings.items()
        }
        # The curve's weights have to start the table.
        tasks = sorted(placement.tasks, key=lambda task: task.plan is not self._curve)
        if not self._own_plans:
            places = [*map(homes.__getitem__, devices)]
            self._own_plans = {
                t.plan: residency.with_own_anchors(t, places, self._host) for t in tasks
            }
            # The curve must go on seeing the anchor that is about to be overwritten as it is now.
            if not reads_only_files(self._own_plans):
                memory = targets.Memory(outputs)
                for plan, own in self._own_plans.items():
                    for store in memory.among(plan.stores):
                        plan.stores[store] = own.stores[store]
        tasks = [Task(self._own_plans[plan], pieces) for plan, pieces in tasks]
        targets.check_exact_tensors(tasks)
        self._retire_parts()
        parts = []
        for device, own_tasks in targets.by_device(tasks, outputs).items():
            with device_errors(device):
                gpu, views = gpu_for(settings[device]), list(outputs)
                settled = [residency.settle(t, views, gpu, homes[device]) for t in own_tasks]
                parts.append(
                    _Part(settled, views, settings[device], self._spline, self._extrapolate)
                )
        self._parts, self._names = parts, placement.names
        self._tensors = [tensors[name] for name in placement.names]
        self._uncapturable = next((part.waits for part in parts if part.waits), None)
        if not self._uncapturable and len(parts) > 1:
            self._uncapturable = "the target is on several GPUs; bind a slider to each one's share"
        self._on_cuda = any(device.type == "cuda" for device in settings)
        self._watch = _watch(self._target, self._names, self._tensors)

    def _check_files(self) -> None:
        for file in self._files:
            file.check()

    def _retire_parts(self) -> None:
        while self._parts:
            part = self._parts.pop()
            if part.captured:
                self._captured.append(part)
            else:
                self._unreported += part.take_errors()

    def set(self, t: float | torch.Tensor) -> None:
        """Move to `t`. If the result is not finite, go back to the previous point and raise.

        On CUDA this only queues kernels, `t` may be a tensor on the GPU, and `check` raises instead.
        """
        with self._lock:
            self._set(t)

    def _set(self, t: Any) -> None:
        import torch

        if not self._parts or self._watch.changed():
            self._refuse_capture("the target has moved since the last step; call set() once first")
            self._bind()
        if self._uncapturable:
            self._refuse_capture(self._uncapturable)
        elif self._on_cuda and is_capturing() and not self._parts[0].is_on_current_gpu():
            self._refuse_capture("the graph is being captured on another GPU than the target's")
        if not isinstance(t, torch.Tensor):
            t = point_on(self._spline, t, self._extrapolate)
        elif not all(part.takes(t) for part in self._parts):
            if t.is_cuda:
                self._refuse_capture("t must be one float, on the same GPU as all of the target")
            t = point_on(self._spline, t, self._extrapolate)
        self._check_files()
        if self.t is None:
            for part in self._parts:
                part.rehearse(t)  # there is no earlier point to go back to
        try:
            self._move(t)
        except NonFiniteError as error:
            self._move(self.t)
            raise NonFiniteError(f"{error} The target is back at t = {self.t}.") from None
        finally:
            targets.mark_changed(self._tensors)
        self.t = t

    def _refuse_capture(self, why: str) -> None:
        if self._on_cuda and is_capturing():
            raise DeviceError(f"a CUDA graph cannot capture this step: {why}")

    def _move(self, t: Any) -> None:
        for part in self._parts:
            part.step(t)

    def check(self) -> None:
        """Wait for the GPU, and raise if a `set` since the last check had a bad result or `t`."""
        with self._lock:
            self._wait()
            errors, self._unreported = self._unreported, []
        if errors:
            raise errors[0]

    def _wait(self) -> None:
        for part in (*self._captured, *self._parts):
            self._unreported += part.take_errors()

    def __enter__(self) -> Slider:
        with self._lock:
            self._wait()
            tensors = placing.tensors_of(self._target)
            moving = catalog_of_tensors({name: tensors[name] for name in self._names}, "the target")
            self._originals.append((load_tensors(moving), self.t))
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        with self._lock:
            self._wait()  # a step on another stream could land after the restore
            originals, self.t = self._originals.pop()
            plan = copy_plan(catalog_of_tensors(originals, "the target"), "the target")
            unchecked = replace(self._settings, check_finite=False)
            placement = placing.place(plan.catalog(), self._target, None)
            targets.write_into(placement, placing.tensors_of(self._target), unchecked)
            if raised is None:
                self.check()

    def __repr__(self) -> str:
        return f"Slider({len(self._names)} tensors, t={self.t})"


class _Part:
    """The work for the tensors on one device."""

    def __init__(
        self,
        tasks: list[Task],
        outputs: list[torch.Tensor],
        settings: Settings,
        spline: _cpu.Spline,
        extrapolate: bool,
    ) -> None:
        self._settings, self._spline = settings, spline
        gpu = gpu_for(settings)
        work, backend = lower(tasks, outputs, settings)
        self._work = work
        work.jobs["op"][work.jobs["op"] == _cpu.EQUAL] = _cpu.PICK  # compared at binding
        self._resident = None
        self.waits = None  # why a step has to wait for its result, if it does
        if gpu is None:
            self.waits = (
                f"the tensors on {settings.device} are mixed by the CPU. Bind with route='kernel' "
                "to see why"
            )
        elif not all(is_plain(outputs[store]) for store in set(work.jobs["out"]["store"].tolist())):
            self.waits = "a tensor of the target has gaps in its memory"
        else:
            from ckpt_fast.engine.cuda.resident import Resident

            self._resident = Resident(gpu, work, spline, extrapolate)
        if self._resident is None:
            self._mix = (
                backend.repeatable(work)
                if isinstance(backend, Host)
                else partial(backend.mix, work)
            )

    @property
    def captured(self) -> bool:
        return self._resident is not None and self._resident.captured

    def is_on_current_gpu(self) -> bool:
        return self._settings.device == resolve_device("cuda")

    def takes(self, t: torch.Tensor) -> bool:
        """Whether the kernel can read this t for itself."""
        usable = t.numel() == 1 and t.is_floating_point() and t.device == self._settings.device
        return usable and self._resident is not None

    def rehearse(self, t: Any) -> None:
        """Raise what a step would, and write nothing."""
        if self._resident is None and self._settings.check_finite:
            jobs = self._work.jobs.copy()
            jobs["out"]["store"] = ABSENT
            self._set_weights(t)
            if fault := Host(self._work.stores, self._settings).mix(replace(self._work, jobs=jobs)):
                raise NonFiniteError(f"{self._work.explain(fault)} The target is unchanged.")

    def step(self, t: Any) -> None:
        if self._resident is not None:
            self._resident.step(t)
            return
        self._set_weights(t)
        if fault := self._mix():
            raise self._work.explain(fault)

    def _set_weights(self, t: float) -> None:
        weights = self._spline.weights(t)
        self._work.weights[: len(weights)] = weights

    def take_errors(self) -> list[CheckpointError]:
        """Wait for the steps that were only queued, and give what went wrong since the last call."""
        if self._resident is None:
            return []
        fault, out_of_range = self._resident.take_faults(self._settings.check_finite)
        if fault:
            return [NonFiniteError(f"{self._work.explain(fault)} That step has been written.")]
        skipped = "a t on the GPU was NaN or outside the anchors, and that step was skipped"
        return [ArgumentError(skipped)] if out_of_range else []


def _has_kernel(settings: Settings) -> bool:
    with device_errors(settings.device):
        return gpu_for(settings) is not None


def _watch(target: Any, names: list[str], tensors: list[torch.Tensor]) -> _cpu.Watch:
    """Notices that a target's tensors, or the modules that lead to them, were replaced or moved.

    The slider keeps the old memory alive, so a new tensor cannot have the old address.
    """
    import torch

    holders: dict[int, tuple[Mapping[str, Any], set[str]]] = {}

    def note(holder: Mapping[str, Any], key: str) -> Any:
        holders.setdefault(id(holder), (holder, set()))[1].add(key)
        return holder[key]

    for name in names:
        if isinstance(target, Mapping):
            note(target, name)
            continue
        *path, leaf = name.split(".")
        module = target
        for step in path:
            module = note(module._modules, step)
        note(module._parameters if leaf in module._parameters else module._buffers, leaf)
    mappings, keys = ([pair[side] for pair in holders.values()] for side in (0, 1))
    return _cpu.Watch(mappings, keys, tensors, torch.Tensor)  # type: ignore[arg-type]
