"""Any torch function as a merge method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Plan
from ckpt_fast.errors import ArgumentError, NonFiniteError
from ckpt_fast.tensors.expressions import Called

if TYPE_CHECKING:
    import torch

Function: TypeAlias = "Callable[[list[torch.Tensor], str], torch.Tensor]"


def by_function(function: Function, mean: Plan) -> Plan:
    """The function's result is one more input, with all the weight, for each tensor of weights."""
    tensors, stores = mean.tensors, list(mean.stores)
    called = dtypes.IS_FLOAT[tensors.dtypes] & (tensors.counts > 0) & (mean.roles != _cpu.PICKED)
    wide = np.where(tensors.dtypes == dtypes.F64.code, dtypes.F64.code, dtypes.F32.code)
    owners = np.array([tensors.rows[tensors.owner(name)] for name in tensors.names], np.int64)
    first = called & (owners == np.arange(len(owners)))  # a tied tensor is computed once
    for row in np.flatnonzero(first).tolist():
        call = partial(_checked, function, tensors.names[row], mean.roles[row] == _cpu.VARIANCE)
        inputs = tuple(mean.inputs_of(row))
        stores.append(Called(inputs, tensors.shapes[row], dtypes.ALL[wide[row]], call))
    numbers = np.where(called, len(mean.stores) + first.cumsum()[owners] - 1, tables.ABSENT)
    operands = np.column_stack([mean.inputs, tables.operands(numbers, 0, wide)])
    plan = replace(mean, inputs=operands, stores=stores, labels=[*mean.labels, "the function"])
    return plan.weighted(np.column_stack([~called[:, None] * mean.weights, called]))


def _checked(
    function: Function,
    name: str,
    is_variance: bool,
    read: Callable[[], list[torch.Tensor]],
    strict: bool,
) -> torch.Tensor:
    import torch

    shape, dtype = (inputs := read())[0].shape, inputs[0].dtype
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = function(inputs, name)
    if not isinstance(result, torch.Tensor) or result.shape != shape or result.is_complex():
        found = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise ArgumentError(
            f"the function must return a real tensor of shape {list(shape)} for {name!r}, not {found}"
        )
    # The function may use the same memory for its next result.
    result = result.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if strict and not result.sum().isfinite():
        # As in any method, what every input holds, such as a mask's -inf, is no fault.
        odd = ~result.isfinite()
        values = result[odd]
        if not all(own[odd].allclose(values, equal_nan=True) for own in read()):
            raise NonFiniteError(
                f"the function gave NaN or infinity for {name!r}. Pass check_finite=False to allow it.",
                name,
            )
    if strict and is_variance and (result < 0).any():
        raise NonFiniteError(f"the function made the variance {name!r} negative", name)
    return result
