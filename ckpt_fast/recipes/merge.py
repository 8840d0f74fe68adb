"""A merge that is given as a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt_fast.arguments import is_list, whole_number
from ckpt_fast.errors import ArgumentError
from ckpt_fast.methods.function import Function, by_function
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.registry import check_count, make_plan, method_named, read_settings
from ckpt_fast.methods.schedules import Tensors, as_json
from ckpt_fast.models.checkpoint import Checkpoint, Source, check_input_count
from ckpt_fast.recipes.spec import Member, merge_of
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage.files import Io


def merge(
    method: str | Function,
    models: Sequence[Source],
    base: Source | None = None,
    *,
    seed: int = 0,
    like: Source | None = None,
    key: str | None = None,
    io: Io = "auto",
    factors: bool = False,
    **parameters: Any,
) -> Blend:
    """Merge by one of mergekit's methods, with its parameter names; write `lambda` as `lambda_`.

    A parameter that each model has is a list with an entry for each, or one entry for all. An entry
    is a number, a list (a gradient over the layers), or a dict from name patterns to either.

    `method` may instead be a function of a list of tensors, the base's first, and their name.
    """
    if not is_list(models) or not len(models):
        raise ArgumentError("give the models as a list, such as [a, b]")
    models, seed = list(models), whole_number(seed, "seed", 0)
    if callable(method):
        if parameters:
            raise ArgumentError(
                f"bind {min(parameters)!r} to the function, as with functools.partial"
            )
        alignment = aligned([*[base] * (base is not None), *models], like, key, io, factors)  # type: ignore[list-item]
        name = getattr(method, "__qualname__", type(method).__name__)
        plan = by_function(method, alignment.plan)
        return Blend.of(
            alignment, plan, method="function", function=name, has_base=base is not None
        )
    chosen = method_named(method)
    if chosen.base == "none" and base is not None:
        raise ArgumentError(
            f"{method} takes no base; list it among the models, or pass it as like="
        )
    if method == "slerp" and base is None and len(models) == 2:
        base, models = models[0], models[1:]
    given = {name.removesuffix("_"): value for name, value in parameters.items()}
    listed = {
        name: list(value)
        for name, value in given.items()
        if name in chosen.per_model and is_list(value)
    }
    for name, value in listed.items():
        if len(value) != len(models):
            raise ArgumentError(f"there are {len(models)} models but {len(value)} values of {name}")
    own = [
        read_settings(method, {name: value[k] for name, value in listed.items()})
        for k in range(len(models))
    ]
    overall = read_settings(
        method, {name: value for name, value in given.items() if name not in listed}
    )
    check_input_count(len(models))
    if base is None:
        check_count(method, len(models), has_base=False)
    sources = ([] if base is None else [base]) + models
    opened = [Checkpoint.among_others(source, key, io) for source in sources]
    like = next((found for source, found in zip(sources, opened) if source is like), like)
    members = [Member(model, settings) for model, settings in zip(opened[-len(models) :], own)]
    spec = merge_of(method, members, None if base is None else opened[0], overall)
    per_model = [member.settings for member in spec.models]

    alignment = aligned([member.model for member in spec.members], like, key, io, factors)
    tensors = Tensors(alignment.plan.tensors.names)
    tensors.check_patterns([rules for level in (*per_model, overall) for rules in level.values()])
    plan = make_plan(method, alignment.plan, tensors, per_model, [overall], seed)
    saved = {name: as_json(rules) for name, rules in overall.items()}
    saved.update({name: [as_json(own[name]) for own in per_model] for name in listed})
    has_base = base is not None
    return Blend.of(alignment, plan, method=method, has_base=has_base, parameters=saved, seed=seed)
