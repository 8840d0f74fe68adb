"""Where a shard's bytes go: a file, or an upload. A destination can be sent to another machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt_fast.engine.tables import Drained, OutputFile
from ckpt_fast.errors import file_errors
from ckpt_fast.formats import torch_outputs
from ckpt_fast.storage import publish, uploads
from ckpt_fast.storage.remote import RemotePath
from ckpt_fast.storage.remote_publish import Claim
from ckpt_fast.storage.uploads import Sender, Sent


class OnDisk(NamedTuple):
    path: Path  # the shard appears here once it is whole and on the disk
    work_folder: Path

    def is_written(self, size: int) -> bool:
        return publish.has_size(self.path, size)

    def open(self, header: tuple[bytes, ...], size: int, sender: Sender) -> Writing:
        return Writing(self, header, size)


class Writing:
    def __init__(self, place: OnDisk, header: tuple[bytes, ...], size: int) -> None:
        # A name of its own for each attempt, since a worker taken for dead may still be writing.
        self._path, self.store = (
            place.path,
            OutputFile(str(place.work_folder / os.urandom(8).hex()), size),
        )
        with file_errors(self.store.path), open(self.store.path, "xb") as stream:
            stream.writelines(header)
            stream.truncate(size)

    def finish(self) -> None:
        with file_errors(self._path):
            publish.sync(Path(self.store.path))
            os.replace(self.store.path, self._path)

    def abandon(self) -> None:
        """It goes with the work folder."""


class AtUrl(NamedTuple):
    path: RemotePath
    claim: Claim | None
    is_committed_later: bool
    records: Sequence[torch_outputs.Record]  # of a torch file
    recipe: str

    def is_written(self, size: int) -> bool:
        return not self.is_committed_later and publish.has_size(self.path.afresh(), size)

    def open(self, header: tuple[bytes, ...], size: int, sender: Sender) -> Uploading:
        return Uploading(self, header, size, sender)


class Uploading:
    def __init__(self, place: AtUrl, header: tuple[bytes, ...], size: int, sender: Sender) -> None:
        self._place, upload = place, uploads.start(place.path, size, sender)
        self._upload, self.abandon = upload, upload.abandon
        upload.write(b"".join(header), 0)
        taker = (
            torch_outputs.Streamed(place.records, place.recipe, upload.write)
            if place.records
            else upload
        )
        self.store = Drained(taker.write, size)

    def finish(self) -> Sent | None:
        """What is left to commit."""
        sent = self._upload.finish()
        if self._place.is_committed_later:
            return sent
        if self._place.claim:
            self._place.claim.check()
        sent.commit()
        return None
