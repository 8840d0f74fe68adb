"""The merge methods, by mergekit's names, and what they share: parameters and their checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.plan import Parameters, Plan, Solver
from ckpt_fast.errors import ArgumentError, unknown
from ckpt_fast.methods import selective, sparse, spherical
from ckpt_fast.methods.schedules import Rule, Schedule, Tensors, normalized, schedule

REQUIRED = None
INERT = "int8_mask"  # it only saves memory in mergekit


def linear(mean: Plan, parameters: Parameters) -> Plan:
    return mean.weighted(normalized(parameters["weight"], parameters["normalize"]))


def task_arithmetic(mean: Plan, parameters: Parameters) -> Plan:
    shares = parameters["lambda"][:, None] * normalized(
        parameters["weight"], parameters["normalize"]
    )
    return mean.weighted(np.column_stack([1 - shares.sum(axis=1), shares]))


def passthrough(mean: Plan, parameters: Parameters) -> Plan:
    return mean.weighted(parameters["scale"])


def solved(solver: Solver, reads_rows: bool = False) -> Callable[[Plan, Parameters], Plan]:
    """A method whose weights depend on the data. Counters come from the last model."""
    return lambda mean, parameters: replace(
        mean.weighted(mean.weights), solver=solver, parameters=parameters, reads_rows=reads_rows
    )


@dataclass(frozen=True)
class Method:
    plan: Callable[[Plan, Parameters], Plan]
    # If it has a base, that is input 0. A method with "none" takes one as just another model.
    base: Literal["required", "optional", "none"]
    per_model: Mapping[str, float | None] = field(default_factory=dict)  # names and defaults
    overall: Mapping[str, float | None] = field(default_factory=dict)
    models: tuple[int, int] = (1, 1024)  # the least and most, besides the base
    draws: bool = False  # it needs random keys


def _on_deltas(
    plan: Any, normalize: bool = False, rescale: bool = False, draws: bool = False, **more: float
) -> Method:
    overall = {"lambda": 1, "normalize": normalize, "rescale": rescale, INERT: False}
    return Method(
        plan, "required", {"weight": REQUIRED, "density": 1, **more}, overall, draws=draws
    )


def _sparse(thin: sparse.Thinning, elect: bool, **defaults: Any) -> Method:
    solver = partial(sparse.combine, thin, elect)
    return _on_deltas(solved(solver, reads_rows=thin is sparse.at_random_by_rank), **defaults)


_WEIGHT = {"weight": REQUIRED}
_DELLA = {"rescale": True, "draws": True, "epsilon": 0.15}
METHODS = {
    "linear": Method(linear, "none", _WEIGHT, {"normalize": True}),
    "passthrough": Method(passthrough, "none", {"scale": 1}, models=(1, 1)),
    "task_arithmetic": _on_deltas(task_arithmetic),
    "slerp": Method(solved(spherical.slerp), "required", overall={"t": REQUIRED}, models=(1, 1)),
    "nuslerp": Method(
        solved(spherical.nuslerp),
        "optional",
        _WEIGHT,
        {"nuslerp_row_wise": False, "nuslerp_flatten": True},
        (2, 2),
    ),
    "multislerp": Method(
        solved(spherical.multislerp), "optional", _WEIGHT, {"normalize_weights": True, "eps": 1e-8}
    ),
    "karcher": Method(solved(spherical.karcher), "none", overall={"max_iter": 10, "tol": 1e-5}),
    "model_stock": Method(
        solved(spherical.model_stock), "required", overall={"filter_wise": False}, models=(2, 1024)
    ),
    "ties": _sparse(sparse.largest, elect=True, normalize=True),
    "dare_linear": _sparse(sparse.at_random, elect=False, rescale=True, draws=True),
    "dare_ties": _sparse(sparse.at_random, elect=True, rescale=True, draws=True),
    "breadcrumbs": _sparse(sparse.all_but_outliers, elect=False, gamma=0.01),
    "breadcrumbs_ties": _sparse(sparse.all_but_outliers, elect=True, gamma=0.01),
    "della": _sparse(sparse.at_random_by_rank, elect=True, normalize=True, **_DELLA),
    "della_linear": _sparse(sparse.at_random_by_rank, elect=False, **_DELLA),
    "sce": Method(solved(selective.sce), "required", overall={"select_topk": 1, INERT: False}),
    "nearswap": Method(
        solved(selective.nearswap), "required", overall={"t": REQUIRED}, models=(1, 1)
    ),
    "arcee_fusion": Method(solved(selective.arcee_fusion), "required", models=(1, 1)),
    "ram": Method(solved(selective.ram), "required", overall={"epsilon": 1e-5}),
    "ramplus_tl": Method(
        solved(selective.ramplus), "required", overall={"r": 0.1, "alpha": 0.2, "epsilon": 1e-5}
    ),
}
# The greatest value of each parameter that has a range. The least is 0.
_MOST = {"density": 1, "gamma": 1, "epsilon": 1, "select_topk": 1, "max_iter": 1_000_000}


def method_named(name: Any) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise unknown("merge method", name, METHODS)
    return METHODS[name]


def read_settings(name: str, given: Mapping[Any, Any]) -> dict[str, Schedule]:
    """One level of a method's parameters, with their names and values checked."""
    method = METHODS[name]
    settings = {}
    for key, value in given.items():
        if key not in method.per_model and key not in method.overall:
            raise unknown(f"parameter of {name}", key, [*method.per_model, *method.overall])
        settings[key] = schedule(value, key)
        for number in (number for rule in settings[key] for number in rule.gradient):
            if key in _MOST and not 0 <= number <= _MOST[key]:
                raise ArgumentError(f"{key} must be from 0 to {_MOST[key]:,}, not {number:g}")
    return settings


def check_count(name: str, models: int, has_base: bool) -> None:
    method = METHODS[name]
    least, most = method.models
    if method.base == "required" and not has_base:
        raise ArgumentError(f"{name} needs a base model")
    if not least <= models <= most and (models or not has_base):
        wanted = f"exactly {least}" if least == most else f"at least {least}"
        raise ArgumentError(
            f"{name} takes {wanted} model{'s' * (least > 1)}{' besides the base' * has_base}, not {models}"
        )


def make_plan(
    name: str,
    mean: Plan,
    tensors: Tensors,
    per_model: Sequence[Mapping[str, Schedule]],
    overall: Sequence[Mapping[str, Schedule]],
    seed: int,
    sources: Sequence[Tensors] | None = None,
) -> Plan:
    """A model's own settings come first, then each level of `overall` in turn, then the default.

    `sources` has the tensors as each model names them, if the output renames them.
    """
    method = METHODS[name]

    def values(
        key: str, default: float | None, own: Mapping[str, Schedule], names: Tensors
    ) -> Floats:
        rules = tuple(rule for level in (own, *overall) for rule in level.get(key, ()))
        if not rules and default is REQUIRED:
            raise ArgumentError(
                f"{name} needs the parameter {key!r}"
                + " for each model" * (key in method.per_model)
            )
        last = () if default is REQUIRED else (Rule("*", (float(default),)),)
        found = names.resolve(rules + last, key, is_flag=isinstance(default, bool))
        return np.broadcast_to(found, len(mean.tensors))

    parameters: dict[str, Any] = {
        key: values(key, default, {}, tensors) for key, default in method.overall.items()
    }
    for key, default in method.per_model.items():
        models = zip(per_model, sources or [tensors] * len(per_model))
        parameters[key] = np.column_stack(
            [values(key, default, own, names) for own, names in models]
        )
    parameters.pop(INERT, None)
    if "weight" in parameters:
        _check_divisors(method, parameters, tensors.names)
    if "epsilon" in method.per_model:
        _check_chances(parameters, tensors.names)
    if method.draws:
        owners = [*map(mean.tensors.owner, tensors.names)]
        parameters["_key"] = sparse.random_keys(seed, owners, len(per_model))
    return method.plan(mean, parameters)


def _check_divisors(method: Method, parameters: Parameters, names: Sequence[str]) -> None:
    weights = parameters["weight"]
    divides = (
        parameters.get("normalize", parameters.get("normalize_weights", np.ones(len(names)))) != 0
    )
    if method.base == "required":
        divides &= weights.any(axis=1)  # with no delta at all, the result is the base
    if (vanishing := divides & (np.abs(weights.sum(axis=1)) < 1e-8)).any():
        raise ArgumentError(
            f"the weights for {names[vanishing.argmax()]!r} sum to zero, so they cannot be normalized"
        )


def _check_chances(parameters: Parameters, names: Sequence[str]) -> None:
    density, epsilon = parameters["density"], parameters["epsilon"]
    room = np.minimum(density, 1 - density)
    if (outside := (room > 0) & (epsilon > room + 1e-9)).any():
        place = np.unravel_index(outside.argmax(), outside.shape)
        raise ArgumentError(
            f"for {names[place[0]]!r}, a density of {density[place]:g} and an epsilon of "
            f"{epsilon[place]:g} give chances outside 0 to 1. Make epsilon {room[place]:g} or less"
        )
