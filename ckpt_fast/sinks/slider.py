"""A result bound to a live model: planned once, then moved with one native call for each device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ckpt_fast import _cpu
from ckpt_fast.engine import backends
from ckpt_fast.engine.backends import Backend, device_errors
from ckpt_fast.engine.cpu import Host
from ckpt_fast.engine.cuda.device import is_capturing
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.engine.reading import load_tensors
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tables import Fault, Work
from ckpt_fast.errors import CheckpointError, DeviceError, NonFiniteError
from ckpt_fast.formats.state_dicts import catalog_of_tensors, components_of
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.sinks import local_parts, placing, targets
from ckpt_fast.sinks.placing import Placement, Target
from ckpt_fast.tensors.catalog import Catalog, files_under

if TYPE_CHECKING:
    import torch

Self = TypeVar("Self", bound="Slider")


class Part(ABC):
    """The work for the tensors on one device."""

    waits: str | None = None  # why a step has to wait for its result, if it does

    @abstractmethod
    def step(self, point: Any) -> None: ...

    @property
    def captured(self) -> bool:
        """Whether a CUDA graph may run it again, at any time."""
        return False

    def take_errors(self) -> list[CheckpointError]:
        """Wait for the steps that were only queued, and give what went wrong since the last call."""
        return []


def repeatable(work: Work, backend: Backend) -> Callable[[], Fault | None]:
    """Runs the work, whose weights may be changed in place between calls."""
    return backend.repeatable(work) if isinstance(backend, Host) else partial(backend.mix, work)


def home_of(settings: Settings) -> Settings:
    """Where the inputs for a device's tensors belong: there, if a kernel will read them."""
    with device_errors(settings.device):
        if backends.gpu_for(settings) is not None:
            return settings
    return replace(settings, device="cpu", route="cpu")


class Slider(ABC):
    """Rewrites a target's own tensors, step after step. Make one with `Curve.bind` or `lora(...).bind`.

    If the target is moved or cast, the next `set` follows it. As a context manager, the slider
    restores on exit the weights that the target had on entry.
    """

    def __init__(
        self, result: Catalog, model: Checkpoint, target: Target, settings: Settings
    ) -> None:
        self._result, self._model = result, model
        self._target, self._settings = target, settings
        self._files = files_under(result.stores)
        self._originals: list[tuple[dict[str, torch.Tensor], Any]] = []
        self._point: Any = None  # the last one set
        self._lock = threading.RLock()  # or two threads would leave a mix of two points
        self._parts: Sequence[Part] = []
        # Parts of earlier bindings that a CUDA graph may still replay; and what the others left.
        self._captured: list[Part] = []
        self._unreported: list[CheckpointError] = []
        self._bind()

    @abstractmethod
    def _parts_for(self, placement: Placement, outputs: list[torch.Tensor]) -> Sequence[Part]: ...

    def _bind(self) -> None:
        placement = placing.place(self._result, self._target, self._model)
        self._check_files()
        tensors = placing.tensors_of(self._target)
        outputs = [tensor.detach() for tensor in placement.outputs(tensors)]
        self._retire_parts()
        self._parts = parts = self._parts_for(placement, outputs)
        self._names = placement.names
        self._tensors = [local_parts.local(tensors[name]) for name in placement.names]
        self._is_sharded = any(
            own is not tensors[name] for name, own in zip(self._names, self._tensors)
        )
        self._uncapturable = next((part.waits for part in parts if part.waits), None)
        if not self._uncapturable and len(parts) > 1:
            self._uncapturable = "the target is on several GPUs; bind a slider to each one's share"
        self._on_cuda = any(tensor.is_cuda for tensor in outputs)
        self._watch = _watch(self._target, self._names, self._tensors)

    def _check_files(self) -> None:
        for file in self._files:
            file.check()

    def _retire_parts(self) -> None:
        parts, self._parts = self._parts, []
        for part in parts:
            if part.captured:
                self._captured.append(part)
            else:
                self._unreported += part.take_errors()

    def _follow_target(self) -> None:
        if self._is_sharded:
            local_parts.reshard(self._target)
        if not self._parts or self._watch.changed():
            self._refuse_capture("the target has moved since the last step; call set() once first")
            self._bind()
        if self._uncapturable:
            self._refuse_capture(self._uncapturable)
        self._check_files()

    def _refuse_capture(self, why: str) -> None:
        if self._on_cuda and is_capturing():
            raise DeviceError(f"a CUDA graph cannot capture this step: {why}")

    def _move(self, point: Any) -> None:
        try:
            for part in self._parts:
                part.step(point)
        finally:
            targets.mark_changed(self._tensors)

    def _move_or_go_back(self, point: Any, back: Any, said: Callable[[], str]) -> None:
        try:
            self._move(point)
        except NonFiniteError as error:
            self._move(back)
            raise NonFiniteError(f"{error} The target is back at {said()}.") from None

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

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        tensors = placing.tensors_of(self._target)
        return {name: local_parts.local(tensors[name]) for name in self._names}

    def __enter__(self: Self) -> Self:
        with self._lock:
            self._wait()
            moving = catalog_of_tensors(self._own_tensors(), "the target")
            self._originals.append((load_tensors(moving), self._point))
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        with self._lock:
            self._wait()  # a step on another stream could land after the restore
            originals, self._point = self._originals.pop()
            plan = copy_plan(catalog_of_tensors(originals, "the target"), "the target")
            unchecked = replace(self._settings, check_finite=False)
            tensors = self._own_tensors()
            targets.write_into(placing.place(plan.catalog(), tensors, None), tensors, unchecked)
            if raised is None:
                self.check()


def _watch(target: Any, names: list[str], tensors: list[torch.Tensor]) -> _cpu.Watch:
    """Notices that a target's tensors, or the modules that lead to them, were replaced or moved.

    The slider keeps the old memory alive, so a new tensor cannot have the old address.
    """
    import torch

    holders: dict[int, tuple[Mapping[str, Any], set[str]]] = {}

    def note(holder: Mapping[str, Any], key: str) -> Any:
        holders.setdefault(id(holder), (holder, set()))[1].add(key)
        return holder[key]

    is_pipeline = bool(components_of(target))
    for name in names:
        if isinstance(target, Mapping):
            note(target, name)
            continue
        module, rest = target, name
        if is_pipeline:
            component, _, rest = name.partition("/")
            module = note(vars(target), component)
        *path, leaf = rest.split(".")
        for step in path:
            module = note(module._modules, step)
            if placing.FUSED in vars(module):
                note(vars(module), placing.FUSED)
        note(module._parameters if leaf in module._parameters else module._buffers, leaf)
    mappings, keys = ([pair[side] for pair in holders.values()] for side in (0, 1))
    return _cpu.Watch(mappings, keys, tensors, torch.Tensor)  # type: ignore[arg-type]
