"""The sink that writes files: checks first, stages every output, then publishes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from ckpt_fast.engine import memory
from ckpt_fast.engine.backends import resolve_device
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tasks import turns_of
from ckpt_fast.errors import ArgumentError, OutputExistsError, file_errors, warn
from ckpt_fast.formats import directories, overwriting, torch_outputs
from ckpt_fast.formats.run_records import RECIPE_KEY
from ckpt_fast.sinks.outputs import Output
from ckpt_fast.sinks.reruns import Run
from ckpt_fast.sinks.scale_out import scatter
from ckpt_fast.sinks.shard_jobs import ShardJob, write_shards
from ckpt_fast.storage import publish

ByteProgress: TypeAlias = Callable[[int, int], None]  # takes the bytes written, and the total


def check_outputs(outputs: Sequence[Output], overwrite: bool) -> list[str]:
    """Refuse what cannot be written; and give notes on what else an overwrite would do."""
    notes = []
    for output in outputs:
        with file_errors(output.path):
            if output.is_file and not overwrite:
                _check_no_shard_is_hidden(output.path)
            publish.check_vacant(output.path, output.is_file, overwrite)
            notes += _clearance(output).notes
    # An output that is a link is replaced, not followed.
    places = [
        Path(os.path.realpath(output.path.parent), output.path.name)
        if output.is_file or publish.is_replaced_link(output.path)
        else output.path.resolve()
        for output in outputs
    ]
    for earlier, later in itertools.pairwise(sorted(places)):
        if later.is_relative_to(earlier):
            raise ArgumentError(f"two outputs would be written to {earlier}")
    existing = {place: index for index, place in enumerate(places) if place.exists()}
    for index, output in enumerate(outputs if existing and len(outputs) > 1 else ()):
        for file in (Path(file.path) for file in output.read):
            folder = file.parent.resolve()
            if any(
                existing.get(place, index) != index
                for place in (folder / file.name, folder, folder.parent)
            ):
                raise ArgumentError(
                    f"{output.path} is made from {file}, which another output would replace. "
                    "Outputs are computed together, so run these in separate batches"
                )
    return notes


def _clearance(output: Output) -> overwriting.Clearance:
    path = output.path
    if output.is_file:
        return overwriting.Clearance([], overwriting.shadows(path))
    if not path.is_dir():
        return overwriting.Clearance([], [])
    if publish.is_replaced_link(path):
        note = (
            f"{path} is a link, which is replaced; {path.resolve()} stays as it is. To overwrite "
            "that instead, end the path with a slash"
        )
        return overwriting.Clearance([], [note])
    _check_no_shard_is_lost(output)
    read = {
        os.path.basename(file.path)
        for file in output.inputs
        if os.path.samefile(os.path.dirname(file.path), path)
    }
    return overwriting.clearance(path, output.file_names(), output.small_files(), read)


def _check_no_shard_is_hidden(path: Path) -> None:
    index = path.with_name(f"{path.name}.index.json")
    if directories.is_standard(path.name) and os.path.exists(index):
        raise OutputExistsError(
            f"{path} would hide the shards of {index}. Write to {path.parent} instead"
        )


def _check_no_shard_is_lost(output: Output) -> None:
    """Writing one shard over its own directory would delete the others."""
    read = [Path(file.path) for file in output.read]
    own = {path.name for path in read if path.parent.samefile(output.path)}
    sets = {directories.shard_set(name) for name in own if directories.is_standard(name)}
    for name in sorted(set(os.listdir(output.path)) - own):
        if directories.shard_set(name) in sets and directories.shard_set(name) not in own:
            raise ArgumentError(
                f"overwriting {output.path} would delete {name}, which is not an input"
            )


def save(
    outputs: Sequence[Output],
    settings: Settings,
    overwrite: bool,
    progress: ByteProgress | None,
    executor: Any = None,
    announce: Callable[[], None] = lambda: None,
) -> None:
    """`announce` is called once all are in place, while a rerun would still know that."""
    if executor is None and settings.device != "cpu":
        settings = replace(settings, device=resolve_device(settings.device))
    if str(settings.device) == "meta":
        raise ArgumentError("the meta device computes nothing to save")
    # One shard alone leaves nothing to resume.
    resumable = sum(len(output.shards) for output in outputs) > 1
    with file_errors(outputs[0].path):
        runs = [Run(output, settings.check_finite, resumable) for output in outputs]
        left = [run for run in runs if not run.is_done()]
        with ExitStack() as until_the_end:
            if left:
                _write(left, settings, overwrite, progress, executor, announce, until_the_end)
            else:
                announce()
            for output in outputs:
                publish.discard_leftovers(output.path)


def _write(
    runs: Sequence[Run],
    settings: Settings,
    overwrite: bool,
    progress: ByteProgress | None,
    executor: Any,
    announce: Callable[[], None],
    until_the_end: ExitStack,
) -> None:
    outputs = [run.output for run in runs]
    for note in (said := check_outputs(outputs, overwrite)):
        warn(note)
    memory.unmap_deleted()
    publish.sweep_beside([output.path for output in outputs])
    with ExitStack() as stack:
        stages = [stack.enter_context(publish.Stage(o.path, o.is_file, overwrite)) for o in outputs]
        jobs = []
        all_turns = turns_of([output.result.tensors for output in outputs])
        for run, output, stage, turns in zip(runs, outputs, stages, all_turns):
            stage.begin(run.resumed_by)
            jobs += [
                ShardJob(
                    output.tasks(shard, turns),
                    shard.header(output.metadata),
                    size,
                    stage.work,
                    path,
                )
                for shard in output.shards
                if not _is_whole(
                    path := stage.new / output.name_of(shard), size := output.size_of(shard)
                )
            ]
        publish.check_space(
            (stage.folder, size)
            for output, stage in zip(outputs, stages)
            for name, size in output.file_sizes().items()
            if not _is_whole(stage.new / name, size)
        )
        total = sum(job.size for job in jobs)
        report = (lambda share: progress(round(share * total), total)) if progress else None
        for job in jobs:
            job.path.parent.mkdir(parents=True, exist_ok=True)
        if executor is None:
            write_shards(jobs, settings, report)
        else:
            scatter(jobs, settings, executor, report)
        for output, stage in zip(outputs, stages):
            _stage_the_rest(output, stage, settings)
        # Publishing one output may replace an input of the next, so all are checked first.
        for file in {file for output in outputs for file in output.read}:
            file.check()
        for output in (output for output in outputs if output.is_file and not overwrite):
            _check_no_shard_is_hidden(output.path)
        # The directories may have changed while the run went on.
        clearances = [_clearance(output) for output in outputs]
        for note in (note for found in clearances for note in found.notes if note not in said):
            warn(note)
        if report:
            report(1)
        until_the_end.enter_context(publish.uninterrupted())
        for run, stage, found in zip(runs, stages, clearances):
            stage.publish(run.output.file_names(), found.leaving, run.intent)
        announce()
        memory.unmap_deleted()


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _stage_the_rest(output: Output, stage: publish.Stage, settings: Settings) -> None:
    for name, content in output.small_files().items():
        stage.add(name, content)
    if records := output.arrangement.records:
        path, recipe = stage.new / output.path.name, output.metadata[RECIPE_KEY]
        torch_outputs.finish(path, records, recipe, settings.threads)
