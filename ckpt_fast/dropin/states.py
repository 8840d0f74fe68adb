"""Copying, setting and swapping a model's state."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.engine.reading import load_tensors
from ckpt_fast.errors import MismatchError, needs_extra
from ckpt_fast.formats.state_dicts import catalog_of_tensors, is_dense

if TYPE_CHECKING:
    import torch

# Below this, the engine's bookkeeping costs more than its reused buffers save.
_ENGINE_FROM = 1 << 18  # elements


def get_quantizer(
    model: torch.nn.Module, args: Any, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """diffq's DiffQuantizer if `args.diffq`, its UniformQuantizer if `args.qat`, else None."""
    if not args.diffq and not args.qat:
        return None
    with needs_extra("diffq", "diffq"):
        import diffq
    if not args.diffq:
        return diffq.UniformQuantizer(model, bits=args.qat, min_size=args.min_size)
    quantizer = diffq.DiffQuantizer(model, min_size=args.min_size, group_size=args.group_size)
    if optimizer is not None:
        quantizer.setup_optimizer(optimizer)
    return quantizer


def get_state(model: torch.nn.Module, quantizer: Any, half: bool = False) -> dict[str, Any]:
    """A CPU copy of the model's state, in fp16 if `half`; with a quantizer, the quantized state."""
    if quantizer is not None:
        return {**_copied(quantizer.get_quantized_state()), "__quantized": True}
    state = model.state_dict()
    if not half:
        return copy_state(state)
    floats = {
        name: value
        for name, value in state.items()
        if is_dense(value) and value.is_floating_point()
    }
    halved = load_tensors(catalog_of_tensors(floats, "the model"), dtypes.F16, label="the model")
    return {
        name: halved[name] if name in halved else _copied(value) for name, value in state.items()
    }


def set_state(
    model: torch.nn.Module, state: dict[str, Any], quantizer: Any = None
) -> dict[str, Any]:
    """Load either kind of state from `get_state`, strictly."""
    import torch

    if not state.get("__quantized"):
        model.load_state_dict(state)
    elif quantizer is not None:
        quantizer.restore_quantized_state(state)
    else:
        with needs_extra("diffq", "diffq"):
            import diffq
        diffq.restore_quantized_state(model, state)
    torch.clear_autocast_cache()
    return state


def copy_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Independent CPU copies."""
    from torch import Tensor

    copies, large = {}, {}
    for name, value in state.items():
        if type(value) is not Tensor or value.requires_grad or not value.is_cpu:
            copies[name] = _copied(value)
        elif value.numel() >= _ENGINE_FROM and is_dense(value) and value.is_contiguous():
            copies[name] = large[name] = value
        else:
            copies[name] = value.clone()
    if large:
        copies.update(load_tensors(replace(catalog_of_tensors(large, "the state"), ties={})))
    return copies


def _copied(value: Any) -> Any:
    if hasattr(value, "is_cpu"):
        value = value.detach() if value.requires_grad else value
        return value.clone() if value.is_cpu else value.cpu()
    if type(value) is dict:
        return {key: _copied(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy.deepcopy(value)


@contextmanager
def swap_state(model: torch.nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Load `state`, not strictly, for the length of the block; then put the old state back."""
    import torch

    live = model.state_dict()
    if state and live.keys().isdisjoint(state):
        raise MismatchError(
            f"no key of the state is in the model; the state's first is {next(iter(state))!r}"
        )
    # This dict also carries the modules' versions, which their loading hooks consult.
    live.update(copy_state(live))
    holders = [held for module in model.modules() for held in (module._parameters, module._buffers)]
    layouts = [dict(held) for held in holders]
    memory = [
        (tensor, tensor.data)
        for layout in layouts
        for tensor in layout.values()
        if tensor is not None
    ]
    try:
        model.load_state_dict(state, strict=False)
        torch.clear_autocast_cache()
        yield
    finally:
        # The block may have cast, moved, resized, added or removed tensors.
        for held, layout in zip(holders, layouts):
            held.clear()
            held.update(layout)  # type: ignore[arg-type]
        for tensor, data in memory:
            tensor.data = data
        model.load_state_dict(live, strict=False)
        torch.clear_autocast_cache()
