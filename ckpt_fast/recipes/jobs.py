"""Job files: many blends, sweeps, weight grids and recipes, to be run as one batch."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_fast.arguments import number, numbers, whole_number
from ckpt_fast.dtypes import float_dtype
from ckpt_fast.errors import ArgumentError, CheckpointError, printable
from ckpt_fast.formats.yaml_files import entries, fields, read_documents, read_yaml
from ckpt_fast.methods.curve import Curve
from ckpt_fast.methods.inputs import aligned
from ckpt_fast.methods.linear import weighted_sum
from ckpt_fast.models.checkpoint import Checkpoint, check_input_count
from ckpt_fast.recipes.recipe import blend_of, locate
from ckpt_fast.sinks.outputs import form_of, numbered_paths
from ckpt_fast.sinks.results import Blend
from ckpt_fast.storage import locations, urls
from ckpt_fast.storage.files import Io, PathLike

JOBS_VERSION = 1
MAX_OUTPUTS = 10_000

_SHARED = ("dtype", "max_shard_size")
_OPENING = ("like", "key", "factors")
_KINDS = {
    "blend": ("weights", *_OPENING),
    "sweep": ("at", "order", "points", "steps", "extrapolate", *_OPENING),
    "grid": ("weights", "divisions", *_OPENING),
    "recipe": ("seed", "strict"),
}


class Job(NamedTuple):
    blend: Blend
    output: str
    dtype: str | None
    max_shard_size: str | int


def read_jobs(path: PathLike, io: Io, dtype: str | None, max_shard_size: str) -> list[Job]:
    """Every output of a job file, with its inputs opened and checked. The last two are defaults."""
    content = read_yaml(path)
    version = content.get("version") if isinstance(content, dict) else None
    if str(version) != str(JOBS_VERSION):
        found = "no version" if version is None else f"version {printable(version):.40}"
        raise ArgumentError(
            f"{path} has {found}; this release reads job files with `version: {JOBS_VERSION}`"
        )
    top = fields(content, "the job file", ["version", "jobs", *_SHARED])
    jobs: list[Job] = []
    by_path: dict[str, Job] = {}
    as_source = functools.cache(lambda place: _as_source(by_path[place]))

    def find(name: str, folder: Path) -> str | Checkpoint:
        """An earlier job's output is that job's result, and not what the path holds now."""
        for place in (os.path.expanduser(name), folder / name):
            if os.path.realpath(place) in by_path:
                return as_source(os.path.realpath(place))
            if os.path.exists(place):
                break
        return locate(name, folder)

    for index, entry in enumerate(entries(top.get("jobs"), "jobs"), start=1):
        try:
            kind, given = _kind(entry)
            shared = {"dtype": dtype, "max_shard_size": max_shard_size, **top, **given}
            blends, labels = zip(
                *_results(
                    kind, given, locations.local(path).parent, find, io, MAX_OUTPUTS - len(jobs)
                )
            )
            paths = numbered_paths(str(given["output"]), labels)
        except CheckpointError as error:
            raise type(error)(f"job {index} of {path}: {error}") from None
        for blend, output in zip(blends, paths):
            jobs.append(Job(blend, output, shared["dtype"], shared["max_shard_size"]))
            by_path[os.path.realpath(os.path.expanduser(output))] = jobs[-1]
    return jobs


def _as_source(job: Job) -> Checkpoint:
    result = job.blend.saved_as(None if job.dtype is None else float_dtype(job.dtype))
    source = result.altered(
        label=urls.shown(job.output), name=os.path.basename(job.output.rstrip("/"))
    )
    # A single file has no config or tokenizer.
    return (
        source if form_of(job.output) == "directory" else source.altered(directory=None, edits={})
    )


def _kind(entry: Any) -> tuple[str, dict[str, Any]]:
    every = [*_KINDS, "output", *_SHARED, *(name for names in _KINDS.values() for name in names)]
    kinds = [kind for kind in _KINDS if kind in fields(entry, "a job", every)]
    if len(kinds) != 1 or not isinstance(entry.get("output"), str | int):
        raise ArgumentError(f"a job needs an `output` path, and one of: {', '.join(_KINDS)}")
    return kinds[0], fields(
        entry, f"a {kinds[0]} job", [kinds[0], "output", *_SHARED, *_KINDS[kinds[0]]]
    )


def _results(
    kind: str,
    given: dict[str, Any],
    folder: Path,
    find: Callable[[str, Path], str | Checkpoint],
    io: Io,
    room: int,
) -> Iterator[tuple[Blend, dict[str, float]]]:
    """Each result, with the fields that its output path may use. There is `room` for so many more."""
    _check_room(1, room)
    if kind == "recipe":
        source, seed = given[kind], given.get("seed", 0)
        documents = source if isinstance(source, list) else [source]
        if not isinstance(source, dict | list):
            path = _recipe_path(str(source), folder)
            documents, folder = read_documents(path), path.parent
        strict = bool(number(given.get("strict", 1), "strict"))
        yield blend_of(documents, lambda name: find(name, folder), seed, io, strict), {}
        return
    check_input_count(len(listed := entries(given[kind], kind)))
    if odd := [name for name in listed if not isinstance(name, str) or not name]:
        raise ArgumentError(f"{odd[0]!r:.60} in {kind} is not a path or a Hub id")
    sources = [find(name, folder) for name in listed]
    like = find(str(given["like"]), folder) if "like" in given else None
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
