"""Decides whether a stray key matters, by planning the recipe both with it obeyed and without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ckpt_fast.arguments import is_list, typed
from ckpt_fast.errors import ArgumentError, CheckpointError, counted, listing
from ckpt_fast.models import towers
from ckpt_fast.models.stacks import Stack
from ckpt_fast.recipes.recipe_fields import Recipe, parse_recipe
from ckpt_fast.recipes.stray_keys import Stray
from ckpt_fast.sinks.reruns import digest_of
from ckpt_fast.sinks.results import Blend


def check(
    document: Any, strays: Sequence[Stray], blend: Blend, build: Callable[[Recipe], Blend]
) -> None:
    """`blend` is what the document gives without its stray keys."""

    def matters(stray: Stray) -> bool:
        if _is_idle_range(stray):
            tower = towers.split(blend.model, [towers.LANGUAGE])[towers.LANGUAGE]
            return not is_list(stray.value) or [*map(typed, stray.value)] != [0, Stack(tower).count]
        try:
            return _outline(build(parse_recipe(stray.obeyed_in(document)))) != _outline(blend)
        except CheckpointError:
            return True

    if costly := [stray for stray in strays if stray.meant and matters(stray)]:
        raise ArgumentError(
            "\n".join(map(_mending, costly)) + "\nThat would change the weights. To ignore it as "
            "mergekit does, and so reproduce a published model, pass strict=False (--lenient)"
        )


def _is_idle_range(stray: Stray) -> bool:
    return (
        stray.meant is not None
        and stray.meant[-1] == "layer_range"
        and "sources" not in stray.meant
    )


def _outline(blend: Blend) -> str:
    """Equal for blends that are sure to have the same weights."""
    return digest_of(blend.tensors, blend.output_dtypes(blend.dtype))


def _mending(stray: Stray) -> str:
    assert stray.meant is not None
    start = f"{stray.key!r} {stray.where} has no effect."
    if _is_idle_range(stray):
        return f"{start} To take layers, list the models as:{listing(['slices:', '  - sources:'])}"
    if stray.meant[-1] in ("lora", "revision"):
        joined = "+" if stray.meant[-1] == "lora" else "@"
        return f"{start} Write it as:{listing([f'model: MODEL{joined}{stray.value}'])}"
    return f"{start} Write it as:{listing(stray.mended_lines(), 12)}"


def notes_on(strays: Sequence[Stray]) -> list[str]:
    places: dict[str, list[str]] = {}
    for stray in strays:
        places.setdefault(stray.key, []).append(stray.where)
    return [
        f"ignored {key!r}, which has no effect {own[0]}"
        + f" or in {counted(len(own) - 1, 'other place')}" * (len(own) > 1)
        + "; pass seed= (--seed)" * (key == "random_seed")
        for key, own in places.items()
    ]


def with_hints(error: CheckpointError, strays: Sequence[Stray]) -> CheckpointError:
    """What a recipe lacks is often among its stray keys."""
    hints = [_mending(stray) for stray in strays if stray.meant]
    return type(error)("\n".join([str(error), *hints])) if hints else error
