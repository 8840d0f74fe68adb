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
from ckpt_fast.methods import sparse, spherical
from ckpt_fast.methods.schedules import Rule, Schedule, Tensors, normalized, schedule

REQUIRED = None


def linear(mean: Plan, parameters: Parameters) -> Plan:
    return mean.weighted(normalized(parameters["weight"], parameters["normalize"]))


def task_arithmetic(mean: Plan, parameters: Parameters) -> Plan:
    shares = parameters["lambda"][:, None] * normalized(
        parameters["weight"], parameters["normalize"]
    )
    return mean.weighted(np.column_stack([1 - shares.sum(axis=1), shares]))


def passthrough(mean: Plan, parameters: Parameters) -> Plan:
    return mean.weighted(parameters["scale"])


def solved(solver: Solver) -> Callable[[Plan, Parameters], Plan]:
    """A method whose weights depend on the data. Counters come from the last model."""
    return lambda mean, parameters: replace(
        mean.weighted(mean.weights), solver=solver, parameters=parameters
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
    # int8_mask only saves memory in mergekit, and changes no result.
    overall = {"lambda": 1, "normalize": normalize, "rescale": rescale, "int8_mask": False}
    return Method(
        plan, "required", {"weight": REQUIRED, "density": 1, **more}, overall, draws=draws
    )


def _sparse(thin: sparse.Thinning, elect: bool, **defaults: Any) -> Method:
    return _on_deltas(solved(partial(sparse.combine, thin, elect)), **defaults)


_WEIGHT = {"weight": REQUIRED}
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
}
_NOT_IMPLEMENTED = ("della", "della_linear", "sce", "nearswap", "arcee_fusion", "ram", "ramplus_tl")
_ROW_WISE = (
    "nuslerp_row_wise",
    "nuslerp_flatten",
    "filter_wise",
)  # only their defaults are implemented
_RANGES = {
    "density": "above 0 and at most 1",
    "gamma": "from 0 to 1",
    "max_iter": "from 0 to 10,000",
}


def method_named(name: Any) -> Method:
    if name in _NOT_IMPLEMENTED:
        raise ArgumentError(
            f"the merge method {name!r} is not implemented. These are: {', '.join(METHODS)}"
        )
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
            if key in _ROW_WISE and bool(number) != method.overall[key]:
                raise ArgumentError(
                    f"{key}: {str(bool(number)).lower()} is not implemented; {name} uses whole tensors"
                )
            if key in _RANGES and not (
                0 <= number <= (10_000 if key == "max_iter" else 1) and (number or key != "density")
            ):
                raise ArgumentError(f"{key} must be {_RANGES[key]}, not {number:g}")
    return settings


def check_count(name: str, models: int, has_base: bool) -> None:
    method = METHODS[name]
    least, most = method.models
    if method.base == "required" and not has_base:
        raise ArgumentError(f"{name} needs a base model")
    if not least <= models <= most:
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
        return np.broadcast_to(names.resolve(rules + last, key), len(mean.tensors))

    parameters = {key: values(key, default, {}, tensors) for key, default in method.overall.items()}
    for key, default in method.per_model.items():
        models = zip(per_model, sources or [tensors] * len(per_model))
        parameters[key] = np.column_stack(
            [values(key, default, own, names) for own, names in models]
        )
    if "weight" in parameters:
        _check_divisors(method, parameters, tensors.names)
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
    for row in np.flatnonzero(divides & (np.abs(weights.sum(axis=1)) < 1e-8))[:1].tolist():
        raise ArgumentError(
            f"the weights for {names[row]!r} sum to zero, so they cannot be normalized"
        )
