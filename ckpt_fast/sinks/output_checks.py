"""What is checked of outputs' places before anything is written to them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckpt_fast.errors import ArgumentError, OutputExistsError, file_errors
from ckpt_fast.formats import directories, overwriting
from ckpt_fast.sinks.outputs import Output
from ckpt_fast.storage import publish, remote_publish
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.remote import RemoteFile, RemotePath, each


def check_outputs(outputs: Sequence[Output], overwrite: bool) -> list[str]:
    """Refuse what cannot be written; and give notes on what else an overwrite would do."""

    def checked(output: Output) -> list[str]:
        with file_errors(path := output.path):
            if output.is_file and not overwrite:
                check_no_shard_is_hidden(path)
            if isinstance(path, RemotePath):
                remote_publish.check_vacant(path, output.is_file, overwrite)
            else:
                publish.check_vacant(path, output.is_file, overwrite)
            return clearance_of(output).notes

    notes = [note for own in each(checked, outputs, outputs[0].path) for note in own]
    places = [*map(_real_place, outputs)]
    for earlier, later in itertools.pairwise(sorted(places)):
        if later.is_relative_to(earlier):
            raise ArgumentError(
                f"two outputs would be written to {outputs[places.index(earlier)].path}"
            )
    existing = {
        place: index
        for index, place in enumerate(places)
        if len(outputs) > 1 and outputs[index].path.exists()
    }
    for index, output in enumerate(outputs if existing else ()):
        for file in output.read:
            own = Path(file.path)
            folder = own.parent if type(file) is RemoteFile else own.parent.resolve()
            if any(
                existing.get(place, index) != index
                for place in (folder / own.name, folder, folder.parent)
            ):
                raise ArgumentError(
                    f"{output.path} is made from {file.path}, which another output would replace. "
                    "Outputs are computed together, so run these in separate batches"
                )
    return notes


def _real_place(output: Output) -> Path:
    """An output that is a link is replaced, not followed."""
    if isinstance(path := output.path, RemotePath):
        return Path(str(path))
    if output.is_file or publish.is_replaced_link(path):
        return Path(os.path.realpath(path.parent), path.name)
    return path.resolve()


def _names_within(directory: Path, files: Iterable[SourceFile]) -> set[str]:
    def is_within(file: SourceFile) -> bool:
        if isinstance(directory, RemotePath) or type(file) is RemoteFile:
            return os.path.dirname(file.path) == str(directory)
        return os.path.samefile(os.path.dirname(file.path), directory)

    return {os.path.basename(file.path) for file in files if is_within(file)}


def clearance_of(output: Output) -> overwriting.Clearance:
    path = output.path.afresh() if isinstance(output.path, RemotePath) else output.path
    if output.is_file:
        return overwriting.Clearance([], overwriting.shadows(path))
    if not path.is_dir() or (isinstance(path, RemotePath) and remote_publish.is_vacant(path)):
        return overwriting.Clearance([], [])
    if publish.is_replaced_link(path):
        note = (
            f"{path} is a link, which is replaced; {path.resolve()} stays as it is. To overwrite "
            "that instead, end the path with a slash"
        )
        return overwriting.Clearance([], [note])
    _check_no_shard_is_lost(output)
    read = _names_within(path, output.inputs)
    return overwriting.clearance(path, output.file_names(), output.small_files(), read)


def check_no_shard_is_hidden(path: Path) -> None:
    index = path.with_name(f"{path.name}.index.json")
    if directories.is_standard(path.name) and index.exists():
        raise OutputExistsError(
            f"{path} would hide the shards of {index}. Write to {path.parent} instead"
        )


def _check_no_shard_is_lost(output: Output) -> None:
    """Writing one shard over its own directory would delete the others."""
    own = _names_within(output.path, output.read)
    sets = {directories.shard_set(name) for name in own if directories.is_standard(name)}
    for name in sorted(set(Listing(output.path).files()) - own):
        if directories.shard_set(name) in sets and directories.shard_set(name) not in own:
            raise ArgumentError(
                f"overwriting {output.path} would delete {name}, which is not an input"
            )
