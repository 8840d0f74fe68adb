"""What one adapter does to each tensor of a base."""

from __future__ import annotations

import math
from dataclasses import replace

from ckpt_fast import dtypes
from ckpt_fast.errors import ArgumentError, MismatchError
from ckpt_fast.formats.adapter_configs import changed_base
from ckpt_fast.formats.adapters import Adapter
from ckpt_fast.methods import adapter_bases
from ckpt_fast.methods.adapter_deltas import RECOMPUTABLE_STARTS, Delta
from ckpt_fast.methods.adapter_inputs import scale_of
from ckpt_fast.methods.adapter_names import conv1d_weights, stack_of
from ckpt_fast.methods.adapter_parameters import ParameterDelta, parameter_deltas
from ckpt_fast.methods.adapter_places import Change, Places
from ckpt_fast.models import ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Stored
from ckpt_fast.tensors.expressions import Called, LowRank


def changes_of(adapter: Adapter, model: Checkpoint, residual: bool) -> list[Change]:
    """At a strength of one."""
    adapter = adapter_bases.without_second_names(adapter, model)
    deltas = parameter_deltas(adapter, model)
    if deltas and changed_base(adapter.config) and not residual:
        raise _needs_residual(adapter, changed_base(adapter.config))
    placed = {own.module for own in deltas}
    adapter = replace(
        adapter, modules={k: own for k, own in adapter.modules.items() if k not in placed}
    )
    return _Changes(adapter, model, residual, deltas).all()


def _needs_residual(adapter: Adapter, start: str | None) -> ArgumentError:
    return ArgumentError(
        f"{adapter.label} was initialised with {start}, which changed the base in a way that cannot be "
        "worked out again. Give the base as that left it, and pass residual=True (--residual)"
    )


class _Changes:
    def __init__(
        self, adapter: Adapter, model: Checkpoint, residual: bool, deltas: list[ParameterDelta]
    ) -> None:
        self._parameter_deltas = deltas
        self._adapter, self._model, self._residual = adapter, model, residual
        modules = {name: module.parts.keys() for name, module in adapter.modules.items()}
        wanted = [
            f"{name}.weight" for name, parts in modules.items() if parts - {"diff_b", "alpha"}
        ]
        wanted += [f"{name}.bias" for name, parts in modules.items() if parts & {"bias", "diff_b"}]
        wanted += [*(own.name for own in deltas), *adapter.replacements]
        self._places = Places(list(dict.fromkeys(wanted)), adapter, model)
        self._base, self._rows = self._places.catalog, self._places.rows
        self._conv1d = conv1d_weights(self._base)

    def all(self) -> list[Change]:
        adapter, rows = self._adapter, self._rows
        whole = {
            rows[name]: Change(rows[name], adapter.catalog.tensor(own), 1, True)
            for name, own in adapter.replacements.items()
        }
        added = [
            Change(rows[own.name], own.tensor, own.scale, False) for own in self._parameter_deltas
        ]
        for name, module in adapter.modules.items():
            if module.kind != "none":
                row, scale = rows[f"{name}.weight"], scale_of(adapter, name)
                target = whole[row].tensor if row in whole else self._own(row)
                start = self._start(name, target)
                # A weight that PEFT saved is already as the initialisation left it.
                start = None if row in whole else start
                tensor, weight = self._delta(name, target, scale, start)
                added.append(Change(row, tensor, weight, False))
                if "bias" in module.parts:
                    added.append(
                        Change(
                            rows[f"{name}.bias"],
                            adapter.tensor(name, "bias"),
                            scale,
                            False,
                        )
                    )
            for part, changed in ("diff", f"{name}.weight"), ("diff_b", f"{name}.bias"):
                if part in module.parts:
                    added.append(Change(rows[changed], adapter.tensor(name, part), 1, False))
            if "tokens" in module.parts:
                row = rows[f"{name}.weight"]
                table = whole[row].tensor if row in whole else self._own(row)
                table = adapter_bases.with_trained_tokens(adapter, name, table)
                whole[row] = Change(row, table, 1, True, keeps_tie=True)
        if len({change.row for change in added}) < len(added):
            raise MismatchError(
                f"{adapter.label} has both factors and a whole difference for one tensor"
            )
        for change in (changes := [*added, *whole.values()]):
            self._check(change)
        return self._places.in_base(changes)

    def _own(self, row: int) -> Stored:
        return self._base.tensor(self._base.names[row])

    def _check(self, change: Change) -> None:
        own, theirs = self._own(change.row), change.tensor
        floats = own.dtype.kind == theirs.dtype.kind == "float"
        if theirs.shape != own.shape or not (floats or own.dtype is theirs.dtype):
            raise MismatchError(
                f"{self._base.names[change.row]!r} is {own.dtype} {list(own.shape)} in {self._model.label}, "
                f"but {self._adapter.label} is for {theirs.dtype} {list(theirs.shape)}"
            )

    def _delta(
        self, name: str, target: Stored, scale: float, start: str | None
    ) -> tuple[Stored, float]:
        """A module's delta, and what that is yet to be scaled by."""
        adapter, module = self._adapter, self._adapter.modules[name]
        parts = tuple(
            part for part in module.parts if part not in ("alpha", "bias", "diff", "diff_b")
        )
        tensors = [adapter.tensor(name, part) for part in parts]
        dtype = (
            dtypes.F64 if any(own.dtype is dtypes.F64 for own in (target, *tensors)) else dtypes.F32
        )
        transposed = self._is_transposed(name, target)
        if module.is_plain and start is None:
            a, b = adapter.tensor(name, "a"), adapter.tensor(name, "b")
            shape = (b.shape[0], math.prod(a.shape[1:]))[:: -1 if transposed else 1]
            fits = (
                len(target.shape) >= 2 and (target.shape[0], math.prod(target.shape[1:])) == shape
            )
            return LowRank((b, a), target.shape if fits else shape, dtype, transposed).tensor, scale
        what = f"{name!r} of {adapter.label}"
        if target.dtype.kind != "float" or len(target.shape) < 2:
            raise MismatchError(
                f"{what} is for a float matrix, not {target.dtype} {list(target.shape)}"
            )
        if "mlx_magnitude" in parts and transposed:
            raise ArgumentError(f"{what} is MLX's DoRA on an embedding, which is not supported")
        delta = Delta(what, module.kind, parts, scale, transposed, start)
        return Called((target, *tensors), target.shape, dtype, delta).tensor, 1.0

    def _start(self, name: str, target: Stored) -> str | None:
        start = changed_base(self._adapter.config_of(name))
        if start is None or self._residual or self._adapter.modules[name].is_embedding:
            return None
        # The start of a tied head changed the embedding too.
        is_tied = self._base.names[self._rows[f"{name}.weight"]] in self._base.ties
        if start not in RECOMPUTABLE_STARTS or len(target.shape) != 2 or is_tied:
            raise _needs_residual(self._adapter, start)
        return start

    def _is_transposed(self, name: str, target: Stored) -> bool:
        own = self._base.names[self._rows[f"{name}.weight"]]
        module = self._adapter.modules[name]
        if module.is_embedding or (module.kind == "mlx" and ties.is_embedding(own)):
            return True
        if len(target.shape) != 2:
            return False
        if own in self._conv1d:
            return True
        # PEFT saves one fan_in_fan_out for all modules: that of the last one that it wrapped.
        if not self._adapter.config_of(name).get("fan_in_fan_out"):
            return False
        if (shown := self._shows_transposed(name)) is not None:
            return shown
        if self._conv1d:
            return False
        others = (other for other in self._adapter.modules if stack_of(other) == stack_of(name))
        if len(seen := set(map(self._shows_transposed, others)) - {None}) > 1:
            raise MismatchError(
                f"{self._adapter.label} is for both Linear and Conv1D layers, and {own!r} is square, so it "
                "could be either. Merge it with PEFT"
            )
        return seen != {False}

    def _shows_transposed(self, name: str) -> bool | None:
        """By its shape; None if that cannot tell."""
        if "b" not in self._adapter.modules[name].parts or self._adapter.modules[name].is_embedding:
            return None
        shape = self._base.shapes[self._rows[f"{name}.weight"]]
        outputs = self._adapter.tensor(name, "b").shape[0]
        return shape[1] == outputs if len(shape) == 2 and shape[0] != shape[1] else None
