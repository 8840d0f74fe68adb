"""The layout in which transformers saves a model, where that is not the one that it has in memory.

transformers owns the rules. They are run on meta tensors, and their splits and joins are recorded.
"""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.errors import MismatchError
from ckpt_fast.tensors.catalog import Catalog, Stored, catalog_of, find_ties
from ckpt_fast.tensors.expressions import Runs, gather

if TYPE_CHECKING:
    import torch

_SPAN = 1 << 44  # live tensor n has the positions from n * _SPAN on
_MOST_RUNS = 1 << 22


class Part(NamedTuple):
    """A saved tensor: runs of live ones or, with `strides`, a view of one from its run's start."""

    shape: Shape
    sources: list[str]
    runs: Runs
    strides: tuple[int, ...] | None = None

    def view_of(self, tensor: Any) -> torch.Tensor:
        if not hasattr(tensor, "as_strided") or not tensor.is_contiguous():
            raise MismatchError(f"cannot read {self.sources[0]!r} transposed, as it would be saved")
        start = tensor.storage_offset() + int(self.runs.starts[0])
        return tensor.detach().as_strided(self.shape, self.strides, start)


class Conversion(NamedTuple):
    parts: dict[str, Part]  # by saved name; a tensor that is saved as it is has none
    live: dict[str, Shape]  # the tensors that the parts are made of

    def saved_names(self, names: list[str]) -> list[str]:
        made: dict[str, list[str]] = {name: [] for name in self.live}
        for name, part in self.parts.items():
            made[part.sources[0]].append(name)
        return [saved for name in names for saved in made.get(name, [name])]

    def apply(self, catalog: Catalog) -> Catalog:
        """The catalog as it would be saved. No bytes move."""
        names = self.saved_names(catalog.names)
        parts = [self.parts.get(name) for name in names]
        tensors = [_stored(p, catalog) if p else catalog.tensor(n) for n, p in zip(names, parts)]
        # A tensor with two names gives the same parts under both.
        owners = (
            (*map(catalog.owner, part.sources), part.runs.starts.tobytes(), part.strides)
            if part
            else (catalog.owner(name), bytes(8), None)
            for name, part in zip(names, parts)
        )
        saved = catalog_of(
            [(name, *tensor) for name, tensor in zip(names, tensors)], find_ties(names, owners)
        )
        return replace(saved, metadata=catalog.metadata)


def _stored(part: Part, catalog: Catalog) -> Stored:
    sources = [*map(catalog.tensor, part.sources)]
    if part.strides is None:
        return gather(sources, part.runs, part.shape)
    return Stored(part.shape, sources[0].dtype, part.view_of(sources[0].store))


def model_in(module: Any) -> tuple[str, Any] | None:
    """The transformers model that a module is or wraps, after the prefix of its names."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    prefix = ""
    while kind and hasattr(module, "named_children"):
        if isinstance(module, kind):
            return prefix, module
        children = list(module.named_children())
        if len(children) != 1:
            break
        prefix, module = f"{prefix}{children[0][0]}.", children[0][1]
    return None


def model_of(config: Mapping[str, Any]) -> tuple[str, Any] | None:
    """One with no weights, if transformers is installed and has this architecture."""
    if "model_type" not in config:
        return None
    with suppress(Exception):  # whatever transformers makes of a config that it does not know
        import torch
        import transformers

        settings = {key: value for key, value in config.items() if key != "quantization_config"}
        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"):
            return "", kind(kind.config_class.from_dict(copy.deepcopy(settings)))
    return None


def conversions(found: tuple[str, Any] | None, shapes: Mapping[str, Shape]) -> Iterator[Conversion]:
    """How a model would be saved now; then, lazily, how its architecture is published."""
    library = sys.modules.get("transformers.core_model_loading")
    if found is None or library is None:
        return
    prefix, model = found[0], copy.copy(found[1])

    def traced() -> Conversion:
        # The rules take long even where there are none to apply.
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = getattr(model, "_weight_conversions", None)
        if not (get_model_conversion_mapping(model, add_legacy=False) if rules is None else rules):
            return Conversion({}, {})
        own = {prefix + name for name in model.state_dict()}
        live = {name: shape for name, shape in shapes.items() if name in own}
        return _trace(functools.partial(library.revert_weight_conversion, model), prefix, live)

    with suppress(_Untraceable):
        yield traced()
    model._weight_conversions = None
    with suppress(_Untraceable):
        yield traced()
    # Some rules transpose on loading if a shape calls for it, and so never on saving.
    rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    operations = [op for rule in rules for op in getattr(rule, "operations", ())]
    if unsure := [op for op in operations if getattr(op, "check_dims", False)]:
        for operation in unsure:
            operation.check_dims = False
        model._weight_conversions = [rule for rule in rules if hasattr(rule, "operations")]
        with suppress(_Untraceable):
            yield traced()


class _Untraceable(Exception):
    """A rule does arithmetic, or moves elements one by one."""


def _trace(convert: Any, prefix: str, shapes: Mapping[str, Shape]) -> Conversion:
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
        raise _Untraceable from error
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
            raise _Untraceable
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
            raise _Untraceable
        own_unit, own, _ = self._storages[_storage(tensor)]
        axes = [(size, step) for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
        run, start = 1, int(tensor.storage_offset())
        while axes and axes[-1][1] == run:
            run *= axes.pop()[0]
        unit = math.gcd(own_unit, run, start, multiple, *(step for _, step in axes))
        if tensor.numel() > unit * _MOST_RUNS:
            raise _Untraceable
        places = np.array([start])
        for size, step in [*axes, (run // unit, unit)]:
            places = (places[:, None] + step * np.arange(size)).ravel()
        return unit, own[places // own_unit] + places % own_unit
