"""Job files: many blends, sweeps, weight grids and recipes, to be run as one batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_fast.arguments import number, numbers, whole_number
from ckpt_fast.errors import ArgumentError, CheckpointError, printable
from ckpt_fast.formats.yaml_files import entries, fields, read_yaml
from ckpt_fast.methods.curve import Curve
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.linear import weighted_sum
from ckpt_fast.models.checkpoint import check_input_count
from ckpt_fast.recipes.recipe import inline_recipe, locate, recipe
from ckpt_fast.sinks.outputs import numbered_paths
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import Io, PathLike

JOBS_VERSION = 1
MAX_OUTPUTS = 10_000

_SHARED = ("dtype", "max_shard_size")
_OPENING = ("like", "key", "factors")
_KINDS = {
    "blend": ("weights", *_OPENING),
    "sweep": ("at", "order", "points", "steps", "extrapolate", *_OPENING),
    "grid": ("weights", "divisions", *_OPENING),
    "recipe": ("seed",),
}


class Job(NamedTuple):
    blend: Blend
    output: str
    dtype: str | None
    max_shard_size: str | int | None


def read_jobs(path: PathLike, io: Io = "auto") -> list[Job]:
    """Every output of a job file, with its inputs opened and checked."""
    content = read_yaml(path)
    version = content.get("version") if isinstance(content, dict) else None
    if str(version) != str(JOBS_VERSION):
        found = "no version" if version is None else f"version {printable(version):.40}"
        raise ArgumentError(
            f"{path} has {found}; this release reads job files with `version: {JOBS_VERSION}`"
        )
    top = fields(content, "the job file", ["version", "jobs", *_SHARED])
    jobs: list[Job] = []
    for index, entry in enumerate(entries(top.get("jobs"), "jobs"), start=1):
        try:
            kind, given = _kind(entry)
            shared = [given.get(name, top.get(name)) for name in _SHARED]
            blends, labels = zip(
                *_results(kind, given, locations.local(path).parent, io, MAX_OUTPUTS - len(jobs))
            )
            paths = numbered_paths(str(given["output"]), labels)
        except CheckpointError as error:
            raise type(error)(f"job {index} of {path}: {error}") from None
        jobs += [Job(blend, output, *shared) for blend, output in zip(blends, paths)]
    return jobs


def _kind(entry: Any) -> tuple[str, dict[str, Any]]:
    every = [*_KINDS, "output", *_SHARED, *(name for names in _KINDS.values() for name in names)]
    kinds = [kind for kind in _KINDS if kind in fields(entry, "a job", every)]
    if len(kinds) != 1 or not isinstance(entry.get("output"), str | int):
        raise ArgumentError(f"a job needs an `output` path, and one of: {', '.join(_KINDS)}")
    return kinds[0], fields(
        entry, f"a {kinds[0]} job", [kinds[0], "output", *_SHARED, *_KINDS[kinds[0]]]
    )


def _results(
    kind: str, given: dict[str, Any], folder: Path, io: Io, room: int
) -> Iterator[tuple[Blend, dict[str, float]]]:
    """Each result, with the fields that its output path may use. There is `room` for so many more."""
    _check_room(1, room)
    if kind == "recipe":
        source, seed = given[kind], given.get("seed", 0)
        if isinstance(source, dict):
            yield inline_recipe(source, folder, seed, io), {}
        else:
            yield recipe(_recipe_path(str(source), folder), seed=seed, io=io), {}
        return
    check_input_count(len(listed := entries(given[kind], kind)))
    if odd := [name for name in listed if not isinstance(name, str) or not name]:
        raise ArgumentError(f"{odd[0]!r:.60} in {kind} is not a path or a Hub id")
    sources = [locate(name, folder) for name in listed]
    like = locate(str(given["like"]), folder) if "like" in given else None
    key, factors = given.get("key"), bool(number(given.get("factors", 0), "factors"))
    if kind == "sweep":
        beyond = bool(number(given.get("extrapolate", 0), "extrapolate"))
        curve = Curve(
            sources,
            given.get("at"),
            given.get("order", 1),
            extrapolate=beyond,
            like=like,
            key=key,
            io=io,
            factors=factors,
        )
        points = curve.points(given.get("points"), given.get("steps"))
        _check_room(len(points), room)
        yield from ((curve(t), {"t": t}) for t in entries(points, "points"))
        return
    rows = _grid(given, len(sources), room) if kind == "grid" else []
    alignment = aligned(sources, like, key, io, factors)
    if kind == "blend":
        yield weighted_sum(alignment, given.get("weights")), {}
    for row in rows:
        yield weighted_sum(alignment, row), {f"w{k}": weight for k, weight in enumerate(row)}


def _check_room(outputs: int, room: int) -> None:
    if outputs > room:
        count = f"{outputs:,}" if outputs < 10**12 else "over a trillion"
        raise ArgumentError(
            f"it has {count} outputs after {MAX_OUTPUTS - room:,} others; the limit is {MAX_OUTPUTS:,} in all"
        )


def _recipe_path(name: str, folder: Path) -> Path:
    path = locations.local(name)
    return folder / path if not path.exists() and (folder / path).exists() else path


def _grid(given: dict[str, Any], count: int, room: int) -> list[list[float]]:
    """The listed rows of weights, or every way to share out `divisions` equal parts."""
    if ("weights" in given) == ("divisions" in given):
        raise ArgumentError("a grid needs either `weights`, a list of rows, or `divisions`")
    if "weights" in given:
        _check_room(len(rows := entries(given["weights"], "weights")), room)
        return [numbers(row, "a row of weights") for row in rows]
    parts = whole_number(given["divisions"], "divisions", 1, MAX_OUTPUTS)
    _check_room(math.comb(parts + count - 1, count - 1), room)
    cuts = itertools.combinations_with_replacement(range(parts + 1), count - 1)
    return [
        [(high - low) / parts for low, high in itertools.pairwise((0, *cut, parts))] for cut in cuts
    ]
