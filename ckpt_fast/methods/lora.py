"""Baking adapters into a model: base + the sum of strength * delta, which for LoRA is scale * B @ A."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Floats
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.reading import read_into, round_to
from ckpt_fast.engine.settings import Route, Settings
from ckpt_fast.errors import warn
from ckpt_fast.methods.adapter_baking import Baking
from ckpt_fast.methods.adapter_inputs import Applied, open_adapters, with_only
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.schedules import Schedule, as_json, one_for_each
from ckpt_fast.models import opening, ties
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.sinks.adapter_slider import AdapterSlider
from ckpt_fast.sinks.placing import Target
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import needs_torch

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 4096


def lora(
    base: Source,
    adapters: Sequence[Source] | Source,
    strengths: Any = None,
    *,
    only: Sequence[str] | str | None = None,
    residual: bool = False,
    key: str | None = None,
    io: Io = "auto",
) -> Baked:
    """The base with some adapters baked in, summed in fp32 and rounded once.

    Strengths default to 1. Like the weights of `blend`, they may vary with the names and depths of the
    base's tensors. `only` names the components to bake, such as "denoiser" and "text_encoder".
    `residual` says that the base is as an initialisation such as PiSSA left it.
    """
    opened = open_adapters(adapters, io)
    components = [only] if isinstance(only, str) else list(only or ())
    opened = with_only(opened, components) if components else opened
    schedules = _schedules([1] * len(opened) if strengths is None else strengths, len(opened))
    opened = [own._replace(weight=_nominal(rules)) for own, rules in zip(opened, schedules)]
    # An adapter names the modules of a live model, not the tensors that it would save.
    return Baked(
        opening.opened(Checkpoint(base, key, io=io), as_saved=False),
        opened,
        schedules,
        residual,
        components,
    )


def _schedules(strengths: Any, count: int) -> list[Schedule]:
    return one_for_each(strengths, count, "adapters", "strength")


def _nominal(rules: Schedule) -> float:
    """One number for a strength that may vary."""
    values = {value for rule in rules for value in rule.gradient}
    return values.pop() if len(values) == 1 else 1.0


class Baked(Blend):
    """A base with adapters."""

    def __init__(
        self,
        base: Checkpoint,
        opened: list[Applied],
        strengths: list[Schedule],
        residual: bool,
        only: list[str],
    ) -> None:
        self._base, self._opened, self._residual = base, opened, residual
        self._baking = baking = Baking(base, opened, residual)
        plan = baking.plan.weighted(baking.weights(strengths))
        recipe = {
            "method": "lora",
            "base": baking.model.origin.name,
            "inputs": [own.source.origin.name for own in opened],
            "strengths": [*map(as_json, strengths)],
            **({"residual": True} if residual else {}),
            **({"only": only} if only else {}),
        }
        review = functools.partial(_warn_if_erased, plan, baking)
        super().__init__(
            plan.catalog(), baking.model, recipe, announced(baking.notes), review=review
        )

    def bind(
        self, target: Target, *, check_finite: bool = True, route: Route = "auto"
    ) -> AdapterSlider:
        """A slider that writes the adapted tensors into a module, a pipeline or a dict of tensors."""
        baking, count = self._baking, len(self._opened)
        if not all(own.weight for own in self._opened):
            active = [own._replace(weight=own.weight or 1) for own in self._opened]
            baking = Baking(self._base, active, self._residual)

        def weigh(strengths: Any) -> Floats:
            return baking.weights(_schedules(strengths, count))

        tensors = baking.plan.weighted(weigh([1] * count)).catalog()
        names = [tensors.names[row] for row in baking.changed.tolist()]
        # If the target ties these two, writing either would change the other.
        pair = [ties.embedding_name(tensors), ties.head_name(tensors)]
        if not set(pair).isdisjoint(names):
            names = list(dict.fromkeys([*names, *filter(None, pair)]))
        settings = Settings(check_finite, route=route)
        return AdapterSlider(
            tensors.select(names), weigh, [0] * count, baking.model, target, settings
        )


def _warn_if_erased(plan: Plan, baking: Baking, dtype: Dtype | None) -> None:
    """Judged on the first elements of a few of the tensors."""

    def sample(row: int, column: int) -> Floats:
        offset, store, code = plan.inputs[row, column].tolist()
        values = np.empty(min(math.prod(plan.tensors.shapes[row]), _SAMPLED_ELEMENTS))
        read_into(
            Stored(values.shape, dtypes.ALL[code], plan.stores[store], offset),
            values,
            0,
            dtypes.F64,
        )
        return values

    # What torch computes would have to be worked out whole.
    native = ~needs_torch(plan.stores)[plan.inputs["store"]]
    adds = (plan.weights != 0) & np.append(False, ~baking.replaces) & native
    rows = np.flatnonzero(adds.any(axis=1)).tolist()
    erased = meant = 0
    for row in rows[:: len(rows) // _SAMPLED_TENSORS + 1]:
        kind, before = dtype or plan.tensors.dtype(row), sample(row, 0)
        columns = np.flatnonzero(adds[row]).tolist()
        after = before + sum(plan.weights[row, k] * sample(row, k) for k in columns)
        lost = np.equal(*round_to(np.stack([after, before]), kind))
        erased += int((lost & (after != before)).sum())
        meant += int((after != before).sum())
    if 2 * erased > meant and kind.bits < dtypes.F32.bits:
        warn(
            f"rounding to {kind} erases the adapters' change to about {erased / meant:.0%} of the "
            "weights. Use a wider dtype, such as fp32, to keep it"
        )
