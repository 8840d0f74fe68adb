"""The sink that writes files: checks first, stages every output, then publishes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeAlias

from ckpt_fast.engine import memory
from ckpt_fast.engine.backends import resolve_device
from ckpt_fast.engine.settings import Settings
from ckpt_fast.engine.tasks import turns_of
from ckpt_fast.errors import ArgumentError, file_errors, warn
from ckpt_fast.formats import torch_outputs
from ckpt_fast.formats.run_records import RECIPE_KEY
from ckpt_fast.sinks.destinations import AtUrl, OnDisk
from ckpt_fast.sinks.output_checks import check_no_shard_is_hidden, check_outputs, clearance_of
from ckpt_fast.sinks.outputs import Output
from ckpt_fast.sinks.reruns import Run
from ckpt_fast.sinks.scale_out import scatter
from ckpt_fast.sinks.shard_jobs import ShardJob, write_shards
from ckpt_fast.storage import locations, publish, remote_publish
from ckpt_fast.storage.files import PathLike
from ckpt_fast.storage.publish import Stage
from ckpt_fast.storage.remote import RemotePath
from ckpt_fast.storage.remote_publish import RemoteStage

ByteProgress: TypeAlias = Callable[[int, int], None]  # takes the bytes written, and the total


def restore(path: PathLike) -> None:
    """Make a directory whole whose overwrite was killed: the old checkpoint on a disk, the new at a URL."""
    if isinstance(place := locations.anywhere(path), RemotePath):
        remote_publish.restore(place)
    else:
        publish.undo_overwrite(place)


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
            for output in (own for own in outputs if not isinstance(own.path, RemotePath)):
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
    for output in outputs:
        if overwrite and not output.is_file and isinstance(output.path, RemotePath):
            remote_publish.finish_swap(output.path)
    for note in (said := check_outputs(outputs, overwrite)):
        warn(note)
    memory.unmap_deleted()
    publish.sweep_beside([own.path for own in outputs if not isinstance(own.path, RemotePath)])
    with ExitStack() as stack:
        stages = [_stage_for(own, overwrite) for own in outputs]
        for stage in stages:
            stack.enter_context(stage)
        jobs = []
        all_turns = turns_of([output.result.tensors for output in outputs])
        for run, output, stage, turns in zip(runs, outputs, stages, all_turns):
            stage.begin(run.resumed_by)
            jobs += [
                ShardJob(
                    output.tasks(shard, turns),
                    shard.header(output.metadata),
                    size,
                    _place_of(name, output, stage),
                )
                for shard in output.shards
                if not stage.is_whole(name := output.name_of(shard), size := output.size_of(shard))
            ]
        publish.check_space(
            (stage.folder, size)
            for output, stage in zip(outputs, stages)
            if isinstance(stage, Stage)
            for name, size in output.file_sizes().items()
            if not stage.is_whole(name, size)
        )
        total = sum(job.size for job in jobs)
        report = (lambda share: progress(round(share * total), total)) if progress else None
        if executor is None:
            sent = write_shards(jobs, settings, report)
        else:
            sent = scatter(jobs, settings, executor, report)
        by_path = {own.path: own for own in sent}
        for output, stage in zip(outputs, stages):
            for name, content in output.small_files().items():
                stage.add(name, content)
            if isinstance(stage, RemoteStage):
                stage.sent = by_path.get(stage.new / output.name_of(output.shards[0]))
            elif records := output.arrangement.records:
                path, recipe = stage.new / output.path.name, output.metadata[RECIPE_KEY]
                torch_outputs.finish(path, records, recipe, settings.threads)
        # Publishing one output may replace an input of the next, so all are checked first.
        for file in {file for output in outputs for file in output.read}:
            file.check()
        for output in (output for output in outputs if output.is_file and not overwrite):
            check_no_shard_is_hidden(output.path)
        # The directories may have changed while the run went on.
        clearances = [clearance_of(output) for output in outputs]
        for note in (note for found in clearances for note in found.notes if note not in said):
            warn(note)
        if report:
            report(1)
        until_the_end.enter_context(publish.uninterrupted())
        for run, stage, found in zip(runs, stages, clearances):
            stage.publish(run.output.file_names(), found.leaving, run.intent)
        announce()
        memory.unmap_deleted()


def _stage_for(output: Output, overwrite: bool) -> Stage | RemoteStage:
    if isinstance(output.path, RemotePath):
        return RemoteStage(
            output.path, output.is_file, overwrite, output.file_names(), len(output.shards)
        )
    return Stage(output.path, output.is_file, overwrite)


def _place_of(name: str, output: Output, stage: Stage | RemoteStage) -> OnDisk | AtUrl:
    if isinstance(stage, RemoteStage):
        torch_parts = output.arrangement.records, output.metadata[RECIPE_KEY]
        return AtUrl(stage.new / name, stage.claim, stage.commits_last, *torch_parts)
    (stage.new / name).parent.mkdir(parents=True, exist_ok=True)
    return OnDisk(stage.new / name, stage.work)
