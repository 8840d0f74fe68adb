"""The slider of a curve. On a GPU its steps are only queued, so a CUDA graph can capture them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_fast import _cpu
from ckpt_fast.arguments import number
from ckpt_fast.engine import backends
from ckpt_fast.engine.backends import device_errors, resolve_device
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import is_capturing
from ckpt_fast.engine.lowering import lower
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.engine.tasks import Task
from ckpt_fast.errors import ArgumentError, CheckpointError, NonFiniteError
from ckpt_fast.formats.state_dicts import is_plain
from ckpt_fast.models.alignment import Alignment
from ckpt_fast.sinks import residency, targets
from ckpt_fast.sinks.placing import Placement, Target
from ckpt_fast.sinks.slider import Part, Slider, home_of, repeatable
from ckpt_fast.tensors.catalog import reads_only_files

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


class CurveSlider(Slider):
    """It copies the anchors that are in memory, so that a step depends on `t` alone."""

    _parts: list[_Part]

    def __init__(
        self,
        alignment: Alignment,
        spline: _cpu.Spline,
        extrapolate: bool,
        target: Target,
        settings: Settings,
    ) -> None:
        self._spline, self._extrapolate, self._curve = spline, extrapolate, alignment.plan
        self._own_plans: dict[Plan, Plan] = {}  # which read its own copies of the anchors
        super().__init__(alignment.result(alignment.plan), alignment.model, target, settings)

    @property
    def t(self) -> Any:
        """The last point set."""
        return self._point

    def _parts_for(self, placement: Placement, outputs: list[torch.Tensor]) -> list[_Part]:
        devices = [tensor.device for tensor in outputs]
        settings = {device: replace(self._settings, device=device) for device in set(devices)}
        host = replace(self._settings, route="cpu")
        homes = {device: home_of(own) for device, own in settings.items()}
        # The curve's weights have to start the table.
        tasks = sorted(placement.tasks, key=lambda task: task.plan is not self._curve)
        if not self._own_plans:
            places = [*map(homes.__getitem__, devices)]
            self._own_plans = {t.plan: residency.with_own_anchors(t, places, host) for t in tasks}
            # The curve must go on seeing the anchor that is about to be overwritten as it is now.
            if not reads_only_files(self._own_plans):
                memory = targets.Memory(outputs)
                for plan, own in self._own_plans.items():
                    for store in memory.among(plan.stores):
                        plan.stores[store] = own.stores[store]
        tasks = [Task(self._own_plans[plan], pieces) for plan, pieces in tasks]
        targets.check_exact_tensors(tasks)
        parts = []
        for device, own_tasks in targets.by_device(tasks, outputs).items():
            with device_errors(device):
                gpu, views = backends.gpu_for(settings[device]), list(outputs)
                settled = [residency.settle(t, views, gpu, homes[device]) for t in own_tasks]
                parts.append(
                    _Part(settled, views, settings[device], self._spline, self._extrapolate)
                )
        return parts

    def set(self, t: float | torch.Tensor) -> None:
        """Move to `t`. If the result is not finite, go back to the previous point and raise.

        On CUDA this only queues kernels, `t` may be a tensor on the GPU, and `check` raises instead.
        """
        with self._lock:
            self._set(t)

    def _set(self, t: Any) -> None:
        import torch

        self._follow_target()
        if self._on_cuda and is_capturing() and not self._parts[0].is_on_current_gpu():
            self._refuse_capture("the graph is being captured on another GPU than the target's")
        if not isinstance(t, torch.Tensor):
            t = point_on(self._spline, t, self._extrapolate)
        elif not all(part.takes(t) for part in self._parts):
            if t.is_cuda:
                self._refuse_capture("t must be one float, on the same GPU as all of the target")
            t = point_on(self._spline, t, self._extrapolate)
        if self._point is None:
            for part in self._parts:
                part.rehearse(t)  # there is no earlier point to go back to
        self._move_or_go_back(t, self._point, lambda: f"t = {self._point}")
        self._point = t

    def __repr__(self) -> str:
        return f"Slider({len(self._names)} tensors, t={self.t})"


class _Part(Part):
    def __init__(
        self,
        tasks: list[Task],
        outputs: list[torch.Tensor],
        settings: Settings,
        spline: _cpu.Spline,
        extrapolate: bool,
    ) -> None:
        self._settings, self._spline = settings, spline
        gpu = backends.gpu_for(settings)
        work, backend = lower(tasks, outputs, settings)
        self._work = work
        work.jobs["op"][work.jobs["op"] == _cpu.EQUAL] = _cpu.PICK  # compared at binding
        self._resident = None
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
            self._mix = repeatable(work, backend)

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
        if self._resident is None:
            return []
        fault, out_of_range = self._resident.take_faults(self._settings.check_finite)
        if fault:
            return [NonFiniteError(f"{self._work.explain(fault)} That step has been written.")]
        skipped = "a t on the GPU was NaN or outside the anchors, and that step was skipped"
        return [ArgumentError(skipped)] if out_of_range else []
