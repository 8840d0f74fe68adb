"""Finds how transformers would save a model, by running its own rules on meta tensors."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.formats.state_dicts import components_of
from ckpt_fast.models.conversions import Conversion, Part
from ckpt_fast.tensors.expressions import Runs

if TYPE_CHECKING:
    import torch

_SPAN = 1 << 44  # live tensor n has the positions from n * _SPAN on
_MOST_RUNS = 1 << 22


def models_in(module: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The transformers models that a module is or holds, each after the prefix of its names."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is None or not hasattr(module, "named_children"):
        components = components_of(module).items()
        return [own for name, part in components for own in models_in(part, f"{name}/")]
    if isinstance(module, kind):
        return [(prefix, module)]
    return [
        own
        for name, child in module.named_children()
        for own in models_in(child, f"{prefix}{name}.")
    ]


def model_of(config: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """One with no weights, if transformers is installed and has this architecture."""
    if "model_type" not in config:
        return []
    with suppress(Exception):  # whatever transformers makes of a config that it does not know
        import torch
        import transformers

        settings = {key: value for key, value in config.items() if key != "quantization_config"}
        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"):
            return [("", kind(kind.config_class.from_dict(copy.deepcopy(settings))))]
    return []


def conversions(models: list[tuple[str, Any]], shapes: Mapping[str, Shape]) -> Iterator[Conversion]:
    """How some models would be saved now; then, lazily, the ways that their kind is published."""
    for way in ("as loaded", "by default", "transposed") if models else ():
        with suppress(UntraceableError):
            found = [_conversion(prefix, model, way, shapes) for prefix, model in models]
            yield Conversion(
                *({k: v for own in side for k, v in own.items()} for side in zip(*found))
            )


def _conversion(prefix: str, model: Any, way: str, shapes: Mapping[str, Shape]) -> Conversion:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    rules = getattr(model, "_weight_conversions", None) if way == "as loaded" else None
    defaults = [] if rules is not None else get_model_conversion_mapping(model, add_legacy=False)
    if way == "transposed":  # by rules that transpose on loading if a shape calls for it
        rules = [rule for rule in defaults if hasattr(rule, "operations")]
        for operation in (operation for rule in rules for operation in rule.operations):
            operation.check_dims = False
        shapes = {name: own for name, own in shapes.items() if own[-1:] != own[-2:-1]}
    if not (defaults if rules is None else rules):
        return Conversion({}, {})  # applying none would take long too
    # Not by copy.copy, since FSDP2's classes call __init__ from __new__.
    model, state = object.__new__(type(model)), vars(model)
    vars(model).update(state, _weight_conversions=rules)
    own = {prefix + name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    live = {name: shape for name, shape in shapes.items() if own.get(name) == shape}
    return trace(functools.partial(revert_weight_conversion, model), prefix, live)


class UntraceableError(Exception):
    """A rule does arithmetic, or moves elements one by one."""


def trace(convert: Any, prefix: str, shapes: Mapping[str, Shape]) -> Conversion:
    """What a function makes of a state dict of these shapes. It sees their names without `prefix`."""
    import torch

    names, tracer = list(shapes), _Tracer()
    live = [torch.empty(shape, device="meta") for shape in shapes.values()]
    for index, tensor in enumerate(live):
        tracer.record(tensor, max(tensor.numel(), 1), np.array([index * _SPAN]))
    numbers = {_storage(tensor): number for number, tensor in enumerate(live)}

    class Tracing(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return tracer.run(call, args, kwargs or {})

    try:
        with Tracing():
            saved = convert({name[len(prefix) :]: own for name, own in zip(names, live)})
    except Exception as error:
        raise UntraceableError from error
    parts = {}
    for name, tensor in ((prefix + name, tensor) for name, tensor in saved.items()):
        shape, number = tuple(tensor.shape), numbers.get(_storage(tensor))
        if number is None:
            unit, positions = tracer.positions(tensor)
            used, which = np.unique(positions // _SPAN, return_inverse=True)
            runs = Runs.of(which, positions % _SPAN, unit)
            parts[name] = Part(shape, [names[own] for own in used], runs)
        elif not (name == names[number] and shape == shapes[name] and tensor.is_contiguous()):
            runs = Runs(*np.array([[0], [tensor.storage_offset()], [tensor.numel()]]))
            strides = None if tensor.is_contiguous() else tensor.stride()
            parts[name] = Part(shape, [names[number]], runs, strides)
    used_names = (source for part in parts.values() for source in part.sources)
    return Conversion(parts, {name: shapes[name] for name in used_names})


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Tracer:
    """Knows of each storage which live position each of its runs, all of one length, came from."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[int, Ints, torch.Tensor]] = {}

    def record(self, tensor: torch.Tensor, unit: int, positions: Ints) -> None:
        self._storages[_storage(tensor)] = unit, positions, tensor  # which keeps the key in use

    def run(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = call.__name__
        if name in ("contiguous", "clone"):
            return args[0]
        if name.endswith("_") and not name.endswith("__"):
            raise UntraceableError
        result = call(*args, **kwargs)
        if name in ("cat", "stack"):
            outer = math.prod(result.shape[: kwargs.get("dim", args[1] if args[1:] else 0)])
            unit = math.gcd(*(self.positions(part, part.numel() // outer)[0] for part in args[0]))
            columns = [self.positions(part, unit)[1].reshape(outer, -1) for part in args[0]]
            self.record(result, unit, np.concatenate(columns, axis=1).ravel())
        elif name in ("reshape", "flatten") and _storage(result) not in self._storages:
            self.record(result, *self.positions(args[0]))
        return result

    def positions(self, tensor: torch.Tensor, multiple: int = 0) -> tuple[int, Ints]:
        """A length that divides `multiple`, and the position of each run of it in the tensor."""
        if _storage(tensor) not in self._storages:
            raise UntraceableError
        own_unit, own, _ = self._storages[_storage(tensor)]
        axes = [(size, step) for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
        run, start = 1, int(tensor.storage_offset())
        while axes and axes[-1][1] == run:
            run *= axes.pop()[0]
        unit = math.gcd(own_unit, run, start, multiple, *(step for _, step in axes))
        if tensor.numel() > unit * _MOST_RUNS:
            raise UntraceableError
        places = np.array([start])
        for size, step in [*axes, (run // unit, unit)]:
            places = (places[:, None] + step * np.arange(size)).ravel()
        return unit, own[places // own_unit] + places % own_unit
