"""Finds the place of each tensor of a result among those of a module or a dict."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Shape
from ckpt_fast.engine import tables
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.engine.tasks import Pieces, Task, tasks_of
from ckpt_fast.errors import ArgumentError, MismatchError, counted, listing
from ckpt_fast.formats.state_dicts import catalog_of_tensors, components_of, identity
from ckpt_fast.models import names, ties, tracing
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conversions import Conversion, Part
from ckpt_fast.sinks import local_parts
from ckpt_fast.tensors.catalog import Catalog, find_ties

if TYPE_CHECKING:
    import torch

Target: TypeAlias = "torch.nn.Module | Mapping[str, torch.Tensor]"

FUSED = "fused_projections"  # diffusers' flag
_AS_IT_IS = Conversion({}, {})


class Placement(NamedTuple):
    """It holds no tensor, and so keeps no target alive."""

    tasks: list[Task]  # their outputs count within `names`, and then `views`
    names: list[str]  # as the target has them
    views: list[Part]
    unfilled: Sequence[str] = ()  # the parts of those tensors that nothing goes into

    def outputs(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        views = [part.view_of(tensors[part.sources[0]]) for part in self.views]
        return [*(local_parts.local(tensors[name]) for name in self.names), *views]


def tensors_of(target: Target) -> dict[str, torch.Tensor]:
    import torch

    if isinstance(target, torch.nn.Module):
        local_parts.reshard(target)
        if any(vars(module).get(FUSED) for module in target.modules()):
            raise ArgumentError(
                "the target's attention runs on fused copies of its weights, which would stay as they "
                "are. Call its unfuse_qkv_projections() first"
            )
        # state_dict hooks may return copies, which it would do no good to write to.
        own: dict[str, torch.Tensor] = dict(target.named_parameters(remove_duplicate=False))
        own.update(target.named_buffers(remove_duplicate=False))
        # As in its state dict, whose names are those that a layout's rules know.
        return {name.replace("_checkpoint_wrapped_module.", ""): t for name, t in own.items()}
    if components := components_of(target):
        modules = {k: own for k, own in components.items() if isinstance(own, torch.nn.Module)}
        return {
            f"{k}/{name}": t for k, own in modules.items() for name, t in tensors_of(own).items()
        }
    if not isinstance(target, Mapping) or isinstance(target, Checkpoint):
        raise ArgumentError(
            f"the target must be a module, a pipeline or a dict of tensors, not {type(target).__name__}"
        )
    return {name: value for name, value in target.items() if isinstance(value, torch.Tensor)}


def place(result: Catalog, target: Target, model: Checkpoint | None) -> Placement:
    """Check that every tensor has a place of its shape in the target, before anything is written."""
    import torch

    available = tensors_of(target)
    lazy = torch.nn.parameter.is_lazy
    shapes = {name: () if lazy(t) else tuple(t.shape) for name, t in available.items()}
    failures = []
    for conversion in _layouts(target, shapes, model):
        theirs = conversion.saved_names(list(available))
        found = names.match(result.names, theirs, ("the blend", "the target")).rows.tolist()
        filled = {theirs[match]: name for name, match in zip(result.names, found) if match >= 0}
        problems = [f"{name} has no place in it" for name in _homeless(result, filled, target)]
        if model is not None and ties.says_tied(model.config):
            saved = {
                n: own.shape if (own := conversion.parts.get(n)) else shapes[n] for n in theirs
            }
            filled.update(ties.second_places(saved, filled))
        used = [*(name for name in filled if name not in conversion.parts), *conversion.live]
        live = _catalog_of({name: available[name] for name in used})
        slots = conversion.apply(live) if conversion.parts else live
        problems += _misfits(result, slots, filled) + _expanded(live, available)
        if not problems:
            chosen = {
                own: name for own, name in filled.items() if slots.ties.get(own) not in filled
            }
            unfilled = [name for name in conversion.parts if name not in filled]
            return _route(result, chosen, live, conversion, available)._replace(unfilled=unfilled)
        failures.append(problems)
    problems = min(failures, key=len)
    raise MismatchError(
        f"the target does not fit {counted(len(problems), 'tensor')}:{listing(problems)}"
    )


def _catalog_of(tensors: Mapping[str, torch.Tensor]) -> Catalog:
    """With a DTensor's whole shape, though only this rank's part is there."""
    catalog = catalog_of_tensors(
        {k: local_parts.local(own) for k, own in tensors.items()}, "the target"
    )
    if all(local_parts.local(own) is own for own in tensors.values()):
        return catalog
    shapes = [tuple(own.shape) for own in tensors.values()]
    # An empty part has no address to be known by.
    tied = find_ties(
        tensors, (identity(local_parts.local(own)) or id(own) for own in tensors.values())
    )
    return replace(catalog, shapes=shapes, counts=np.array([*map(math.prod, shapes)]), ties=tied)


def _layouts(
    target: Target, shapes: Mapping[str, Shape], model: Checkpoint | None
) -> Iterator[Conversion]:
    """The likeliest first, since a square matrix would also fit the wrong way round."""
    live = tracing.models_in(target)
    as_saved = live and model is not None and (model.origin.files or model.conversion)
    if not as_saved:
        yield _AS_IT_IS
    if model is not None:
        if model.conversion and model.conversion.live.items() <= shapes.items():
            yield model.conversion
        yield from tracing.conversions(live or tracing.model_of(model.config), shapes)
    if as_saved:
        yield _AS_IT_IS


def _route(
    result: Catalog,
    filled: Mapping[str, str],
    live: Catalog,
    conversion: Conversion,
    tensors: Mapping[str, torch.Tensor],
) -> Placement:
    """`filled` has the result's tensor for each saved name of the `live` ones."""
    views: list[Part] = []
    whole, in_runs = [], []
    for own, name in filled.items():
        part, row = conversion.parts.get(own), result.rows[name]
        if part is None:
            whole.append((row, live.rows[own], live.rows[own]))
        elif part.strides is not None:
            whole.append((row, len(live) + len(views), live.rows[part.sources[0]]))
            views.append(part)
        else:
            slots = np.array([live.rows[source] for source in part.sources])[part.runs.parts]
            in_runs.append((np.full_like(slots, row), slots, part.runs.places, *part.runs[1:]))
    rows, slots, owners = np.array(whole, np.int64).reshape(-1, 3).T
    pieces = Pieces.whole(result, rows, tables.operands(slots, 0, live.dtypes[owners]))
    if in_runs:
        rows, slots, places, starts, counts = map(np.concatenate, zip(*in_runs))
        codes = live.dtypes[slots]
        sizes = dtypes.BITS[codes] // 8
        outputs = tables.operands(slots, (starts - places) * sizes, codes)
        unit = np.where(dtypes.IS_FLOAT[codes], 1, sizes)
        runs = Pieces(rows, places * unit, counts * unit, outputs, rows)
        pieces = Pieces.joined([pieces, runs])
    held = {
        slot: (local_parts.runs_held(tensors[name], name), live.dtype(slot))
        for slot, name in enumerate(live.names)
        if local_parts.local(tensors[name]) is not tensors[name]
    }
    if cut := [own.sources[0] for own in views if live.rows[own.sources[0]] in held]:
        raise MismatchError(
            f"cannot write the DTensor {cut[0]!r} from a tensor that is saved transposed"
        )
    pieces = local_parts.clipped(pieces, held) if held else pieces
    return Placement(tasks_of(result, pieces), live.names, views)


def _homeless(result: Catalog, filled: Mapping[str, str], target: Target) -> list[str]:
    """Tensors with no place, apart from second names and what the model says that it ignores."""
    placed = set(map(result.owner, filled.values()))
    ignored = getattr(target, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [
        name
        for name in result.names
        if result.owner(name) not in placed and not any(re.search(p, name) for p in ignored)
    ]


def _misfits(result: Catalog, slots: Catalog, filled: Mapping[str, str]) -> list[str]:
    problems = []
    for own, name in filled.items():
        row, slot = result.rows[name], slots.rows[own]
        ours, theirs = result.dtype(row), slots.dtype(slot)
        twin = filled.get(slots.ties.get(own, ""), name)
        if result.shapes[row] != slots.shapes[slot]:
            problems.append(
                f"{name} is {list(result.shapes[row])}, but {list(slots.shapes[slot])} there"
            )
        elif ours is not theirs and not ours.kind == theirs.kind == "float":
            problems.append(f"{name} is {ours}, but {theirs} there, and only floats are cast")
        elif not _are_equal(result, twin, name):
            problems.append(f"{name} differs from {twin}, and the target ties the two")
    return problems


def _are_equal(result: Catalog, a: str, b: str) -> bool:
    if result.owner(a) == result.owner(b):
        return True
    return first_difference(result.select([a]), result.select([b])) is None


def _expanded(live: Catalog, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [
        f"{name} is an expanded view there, whose elements share memory"
        for name, shape in zip(live.names, live.shapes)
        if 0 in (steps := tensors[name].stride())
        if any(size > 1 and not step for size, step in zip(shape, steps))
    ]
