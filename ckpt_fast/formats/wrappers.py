"""What a torch output holds besides its weights: the other entries of an input's file."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt_fast.errors import MismatchError, listing, warn
from ckpt_fast.formats.pickles import Pickled
from ckpt_fast.formats.state_dicts import SavedTensor, nested_state_dicts
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import Outline, outline
from ckpt_fast.storage.files import SourceFile

_OPTIMIZING = re.compile(
    r"(^|[._])(opt|optim|optimi[sz]ers?|sched|schedulers?|scaler|rng|random_states?)($|[._\d])",
    re.IGNORECASE,
)
# These tell an optimizer's or a scheduler's state from its settings.
_STATE_KEYS = {"param_groups", "last_epoch", "_growth_tracker", "loss_scale"}


class Wrapper(NamedTuple):
    file: SourceFile
    path: str | None  # of the weights within it, or where they belong
    is_whole: bool = False  # with its optimizer's state and its other weights


def wrapped(tensors: Mapping[str, Pickled], wrapper: Wrapper | None) -> tuple[Any, int]:
    """The tree to pickle, and its protocol."""
    if wrapper is None:
        return dict(tensors), 2
    wrapper.file.check()
    with understood(wrapper.file):
        top = outline((archive := Archive(wrapper.file)).content)
        nested: dict[str, Any] = dict(nested_state_dicts(top, ""))
        if wrapper.path is not None and wrapper.path not in nested:
            return {**archive.content, wrapper.path: OrderedDict(tensors)}, max(archive.protocol, 2)
        weights = top if wrapper.path is None else nested[wrapper.path]
        others = {
            path: own
            for path, own in nested.items()
            if own is not weights and _are_alike(own, weights)
        }
        # Which of them a loader takes is not known, and it may need all to be there.
        twins = [
            path
            for path, own in others.items()
            if own.holder is not None and own.keys() == weights.keys()
        ]
        if wrapper.is_whole:
            _note("keeps these weights as they are in", wrapper.file, [*others])
        else:
            unlike = [path for path in others if path not in twins]
            _note("has the result in place of these other weights of", wrapper.file, twins)
            _note("leaves out these other weights of", wrapper.file, unlike)
            _prune(top, "", wrapper.path or "", set(unlike))
            for path in twins:
                _replace(others[path], tensors, wrapper.file)
        _replace(weights, tensors, wrapper.file)
    return archive.content, max(archive.protocol, 2)


def _note(what: str, file: SourceFile, paths: list[str]) -> None:
    if paths:
        warn(f"the output {what} {file}:{listing(paths, 5)}")


def _are_alike(a: Outline, b: Outline) -> bool:
    """A loader may prefer a model's EMA, and would then get weights that were not blended."""
    ours, theirs = ({str(name).removeprefix("module.") for name in own} for own in (a, b))
    return 2 * len(ours & theirs) > len(theirs)


def _prune(level: Outline, prefix: str, path: str, others: set[str]) -> None:
    for key, value in level.items() if level.holder is not None else ():
        name = f"{prefix}{key}"
        if f"{path}.".startswith(f"{name}.") or any(own.startswith(f"{name}.") for own in others):
            if isinstance(value, Outline) and name != path:
                _prune(value, f"{name}.", path, others)
        elif name in others or (
            _OPTIMIZING.search(str(key)) and not isinstance(value, SavedTensor) and _is_state(value)
        ):
            del level.slots[key][0][key]


def _is_state(value: Any) -> bool:
    if isinstance(value, Outline):
        return not _STATE_KEYS.isdisjoint(value) or any(map(_is_state, value.values()))
    if isinstance(value, Pickled):  # a whole optimizer
        return isinstance(value.state, dict) and not _STATE_KEYS.isdisjoint(value.state)
    return isinstance(value, SavedTensor) or (
        isinstance(value, list) and any(map(_is_state, value))
    )


def _replace(weights: Outline, tensors: Mapping[str, Pickled], file: SourceFile) -> None:
    old = [name for name, own in weights.items() if isinstance(own, SavedTensor)]
    if weights.holder is None and set(old) != tensors.keys():
        odd = listing(sorted(tensors.keys() ^ set(old)), 5)
        raise MismatchError(
            f"the output cannot be the pickled module of {file}, since only one of them has:{odd}"
            "\nWrite a .safetensors file instead."
        )
    holder: Any = weights.holder
    for name in set(old).difference(tensors):
        holder.pop(name, None)
    taken: dict[int, Pickled] = {}
    for name, tensor in tensors.items():
        own, key = weights.slots.get(name, (holder, name))
        before = own.get(key)
        if not getattr(before, "name", "").startswith("_rebuild_parameter"):
            own[key] = tensor
        # In place if it can be, since a module may refer to a parameter elsewhere too.
        elif taken.setdefault(id(before), tensor) is tensor:
            before.args = (tensor, *before.args[1:])
        else:
            own[key] = before.callee(tensor, before.args[1], OrderedDict(), *before.args[3:])
