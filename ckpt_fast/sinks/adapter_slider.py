"""The slider of some adapters' strengths. Each step starts from the base, so nothing drifts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.engine import backends
from ckpt_fast.engine.backends import device_errors
from ckpt_fast.engine.lowering import lower
from ckpt_fast.engine.running import execute
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tasks import Task
from ckpt_fast.formats.state_dicts import identity, is_plain
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.sinks import residency, targets
from ckpt_fast.sinks.placing import Placement, Target
from ckpt_fast.sinks.slider import Part, Slider, home_of, repeatable
from ckpt_fast.tensors.catalog import Catalog, Expression, Store, everything_under
from ckpt_fast.tensors.expressions import needs_torch

if TYPE_CHECKING:
    import torch


class _Point(NamedTuple):
    strengths: Any  # as the user gave them
    weights: Floats  # of the plan


class AdapterSlider(Slider):
    """`result` has the tensors to write, all of one plan. `weigh` gives its weights for some strengths."""

    def __init__(
        self,
        result: Catalog,
        weigh: Callable[[Any], Floats],
        zeros: list[int],
        model: Checkpoint,
        target: Target,
        settings: Settings,
    ) -> None:
        self._weigh, self._base = weigh, _Point(zeros, weigh(zeros))
        super().__init__(result, model, target, settings)

    @property
    def strengths(self) -> Any:
        """The last that were set."""
        return self._point and self._point.strengths

    def _parts_for(self, placement: Placement, outputs: list[torch.Tensor]) -> list[Part]:
        _move_aside(self._result.stores, outputs)
        return [
            _Part(task, outputs, replace(self._settings, device=device))
            for device, tasks in targets.by_device(placement.tasks, outputs).items()
            for task in tasks
        ]

    def set(self, strengths: Any) -> None:
        """Write the base plus the adapters at these strengths, which are as for `lora`.

        If the result is not finite, go back to the previous strengths and raise.
        """
        point = _Point(strengths, self._weigh(strengths))
        with self._lock:
            self._follow_target()
            back = self._point or self._base
            self._move_or_go_back(point, back, lambda: f"strengths {back.strengths}")
            self._point = point

    def __repr__(self) -> str:
        return f"Slider({len(self._names)} tensors, strengths={self.strengths})"


def _move_aside(stores: list[Store], outputs: list[torch.Tensor]) -> None:
    """Gives new memory to the inputs that are about to be overwritten.

    They are our own views, so all that was made from them goes on seeing the values of now.
    """
    import torch

    leaves: list[Any] = [own for own in everything_under(stores) if not isinstance(own, Expression)]
    copies = {}
    for leaf in map(leaves.__getitem__, targets.Memory(outputs).among(leaves)):
        with torch.inference_mode(leaf.is_inference()), device_errors(leaf.device):
            if (key := identity(leaf)) not in copies:
                copies[key] = leaf.clone()
            leaf.data = copies[key]


class _Part(Part):
    waits = "a step of adapters' strengths is planned on the CPU"

    def __init__(self, task: Task, outputs: list[torch.Tensor], settings: Settings) -> None:
        plan, pieces = task
        self._outputs, self._settings = outputs, settings
        # These go the way of `into` at each step, since to be quick they would need a dense delta.
        slow = needs_torch(plan.stores)[plan.inputs["store"][pieces.rows, 1:]].any(axis=1)
        slow |= ~np.array([*map(is_plain, outputs)])[pieces.outputs["store"]]
        self._slow = task.part(slow)
        # Each weight is first its own place, counted from one, which shows where lowering puts it.
        places = np.arange(1, plan.inputs.size + 1, dtype=np.float64).reshape(plan.inputs.shape)
        quick = Task(replace(plan, weights=places), pieces.part(~slow))
        with device_errors(settings.device):
            quick = residency.settle(quick, outputs, backends.gpu_for(settings), home_of(settings))
            self._work, backend = lower([quick], outputs, settings)
        self._places = self._work.weights.astype(np.int64)
        self._mix = repeatable(self._work, backend)

    def step(self, point: _Point) -> None:
        self._work.weights[:] = np.append(0, point.weights)[self._places]
        with device_errors(self._settings.device):
            if fault := self._mix():
                raise self._work.explain(fault)
        plan, pieces = self._slow
        if len(pieces.rows):
            execute(
                [Task(replace(plan, weights=point.weights), pieces)], self._outputs, self._settings
            )
