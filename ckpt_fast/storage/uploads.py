"""Writes objects with no local copy. One appears only when its upload is committed."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, NamedTuple

from ckpt_fast.errors import CheckpointError, MissingFileError
from ckpt_fast.storage.clients import CONNECTIONS, S3, client_for
from ckpt_fast.storage.publish import STAGING
from ckpt_fast.storage.remote import RemotePath

_LEAST_PART, _MOST_PARTS = 5 << 20, 10_000  # S3's limits


class Sent(NamedTuple):
    """An upload that has all of its bytes. Any machine can commit it."""

    path: RemotePath
    identity: str  # S3's, or else the hidden name that it has until then
    tags: Sequence[str] = ()

    def commit(self) -> None:
        if isinstance(client := client_for(url := self.path.url), S3):
            parts = {
                "Parts": [{"ETag": own, "PartNumber": n} for n, own in enumerate(self.tags, 1)]
            }
            client.call(
                "complete_multipart_upload", url, MultipartUpload=parts, UploadId=self.identity
            )
        else:
            client.ask(url, client.fs.mv, self.identity, client.key(url))


class Sender:
    """Sends the parts of some uploads side by side, with at most `memory` bytes on their way."""

    def __init__(self, memory: int) -> None:
        self._pool = ThreadPoolExecutor(CONNECTIONS, "ckpt_fast")
        self._free, self._changed = memory, threading.Condition()
        self._memory = memory

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def submit(self, size: int, send: Callable[[], Any]) -> Future[Any]:
        def done(_: object) -> None:
            with self._changed:
                self._free += size
                self._changed.notify()

        with self._changed:
            self._changed.wait_for(lambda: self._free >= min(size, self._memory))
            self._free -= size
        (future := self._pool.submit(send)).add_done_callback(done)
        return future


class Upload:
    """Takes each byte of an object once, in any order, and sends each part as soon as it is full."""

    def __init__(self, path: RemotePath, size: int) -> None:
        """`size` may be somewhat short."""
        self._path, self._part_size = path, max(_LEAST_PART, 2 * size // _MOST_PARTS)
        self._open: dict[int, tuple[bytearray, int]] = {}  # with how many bytes each has got

    def write(self, data: Any, offset: int) -> None:
        left = memoryview(data)
        while left:
            number, at = divmod(offset, self._part_size)
            part, filled = self._open.pop(number, (bytearray(), 0))
            taken = left[: self._part_size - at]
            part += bytes(max(at - len(part), 0))
            part[at : at + len(taken)] = taken
            if filled + len(taken) == self._part_size:
                self._send(number, part)
            else:
                self._open[number] = part, filled + len(taken)
            left, offset = left[len(taken) :], offset + len(taken)

    def flush(self) -> None:
        """Once all the bytes have been given."""
        if self._open:
            number, (part, filled) = self._open.popitem()
            assert (self._open, filled) == ({}, len(part))
            self._send(number, part)

    def _send(self, number: int, part: bytearray) -> None:
        raise NotImplementedError

    def finish(self) -> Sent:
        raise NotImplementedError

    def abandon(self) -> None:
        raise NotImplementedError


class _Sequential(Upload):
    """Through fsspec's own file, under a hidden name. Parts that come early wait in a temporary file."""

    def __init__(self, path: RemotePath, size: int) -> None:
        super().__init__(path, size)
        self._client = client_for(path.url)
        self._hidden = self._client.key(path.with_name(_hidden_name(path, os.urandom(8).hex())).url)
        self._once(self._client.fs.makedirs, self._client.key(path.parent.url), True)
        self._file = self._once(self._client.fs.open, self._hidden, "wb")
        self._next, self._early = 0, dict[int, IO[bytes]]()

    def _once(self, request: Callable[..., Any], *arguments: Any) -> Any:
        """A write that failed half-way cannot be made again."""
        return self._client.ask(self._path.url, request, *arguments, attempts=1)

    def _send(self, number: int, part: bytearray) -> None:
        if number != self._next:
            self._early[number] = tempfile.TemporaryFile()  # noqa: SIM115
            self._early[number].write(part)
            return
        self._once(self._file.write, part)
        self._next += 1
        while spool := self._early.pop(self._next, None):
            with spool:
                spool.seek(0)
                self._once(self._file.write, spool.read())
            self._next += 1

    def finish(self) -> Sent:
        self.flush()
        assert not self._early
        self._once(self._file.close)
        return Sent(self._path, self._hidden)

    def abandon(self) -> None:
        for file in (*self._early.values(), self._file):
            with suppress(CheckpointError):
                self._once(file.close)
        with suppress(CheckpointError):
            self._once(self._client.fs.rm_file, self._hidden)


def _hidden_name(path: RemotePath, attempt: str) -> str:
    return f".{path.name}.{attempt}{STAGING}"


class _Multipart(Upload):
    """To S3, with many parts on their way at once."""

    def __init__(self, path: RemotePath, size: int, client: S3, sender: Sender) -> None:
        super().__init__(path, size)
        self._client, self._sender = client, sender
        self._identity = client.call("create_multipart_upload", path.url)["UploadId"]
        self._parts: dict[int, Future[Any]] = {}
        self._failures: list[BaseException] = []

    def _send(self, number: int, part: bytearray) -> None:
        def send() -> Any:
            which = {"PartNumber": number + 1, "UploadId": self._identity}
            try:
                return self._client.call("upload_part", self._path.url, Body=body, **which)["ETag"]
            except CheckpointError as error:
                self._failures.append(error)
                raise

        if self._failures:
            raise self._failures[0]
        body = bytes(part)
        self._parts[number] = self._sender.submit(len(body), send)

    def finish(self) -> Sent:
        self.flush()
        tags = [self._parts[number].result() for number in range(len(self._parts))]
        return Sent(self._path, self._identity, tags)

    def abandon(self) -> None:
        for part in [own for own in self._parts.values() if not own.cancel()]:
            part.exception()  # a part that lands after the abort would be kept
        with suppress(CheckpointError):
            self._client.call("abort_multipart_upload", self._path.url, UploadId=self._identity)


def start(path: RemotePath, size: int, sender: Sender) -> Upload:
    if isinstance(client := client_for(path.url), S3):
        return _Multipart(path, size, client, sender)
    return _Sequential(path, size)


def put(path: RemotePath, data: bytes) -> None:
    if isinstance(client := client_for(path.url), S3):
        client.call("put_object", path.url, Body=data)
    else:
        (upload := _Sequential(path, len(data))).write(data, 0)
        upload.finish().commit()


def remove(path: RemotePath) -> None:
    client = client_for(path.url)
    with suppress(MissingFileError):
        client.ask(path.url, client.fs.rm_file, client.key(path.url))


def remove_folder(path: RemotePath) -> None:
    for name, entry in path.afresh().children().items():
        (remove_folder if entry.is_folder else remove)(path / name)
    if not isinstance(client := client_for(path.url), S3):
        with suppress(CheckpointError):
            client.ask(path.url, client.fs.rmdir, client.key(path.url), attempts=1)


def copy(source: RemotePath, target: RemotePath) -> None:
    """Within the server."""
    client = client_for(target.url)
    if not isinstance(client, S3):
        client.ask(target.url, client.fs.makedirs, client.key(target.parent.url), True)
    client.ask(target.url, client.fs.cp_file, client.key(source.url), client.key(target.url))


def abandon_unfinished(top: RemotePath, paths: Sequence[RemotePath]) -> None:
    """The uploads to these paths, at or under `top`, that were never committed."""
    if not isinstance(client := client_for(top.url), S3):
        folders = {own.parent: own.parent.afresh() for own in paths}
        for own in paths:
            start, _, end = _hidden_name(own, "/").partition("/")
            for name in folders[own.parent].children():
                if name.startswith(start) and name.endswith(end):
                    remove(own.with_name(name))
        return
    keys = {client.fs.split_path(own.url)[1]: own.url for own in paths}
    with suppress(CheckpointError):  # a role may be allowed to write, and not to list these
        for own in client.call("list_multipart_uploads", top.url).get("Uploads", ()):
            if own["Key"] in keys:
                client.call("abort_multipart_upload", keys[own["Key"]], UploadId=own["UploadId"])
