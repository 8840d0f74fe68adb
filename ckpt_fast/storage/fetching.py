"""Fetches ranges of remote files ahead of their use, many at a time, and holds each until it is let go."""

from __future__ import annotations

import bisect
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

from ckpt_fast.errors import file_errors
from ckpt_fast.storage.clients import CONNECTIONS
from ckpt_fast.storage.remote import REQUEST_BYTES, RemoteFile

Ranges = Mapping[RemoteFile, Iterable[tuple[int, int]]]


@dataclass(eq=False)
class Block:
    file: RemoteFile
    start: int
    end: int
    data: Future[bytes]  # which is empty if it is in a spool
    spool: tuple[IO[bytes], int] | None

    def copy(self, start: int, out: memoryview) -> None:
        data, skipped = self.data.result(), start - self.start
        if self.spool is None:
            out[:] = memoryview(data)[skipped : skipped + len(out)]
        else:
            out[:] = os.pread(self.spool[0].fileno(), len(out), self.spool[1] + skipped)


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        elif start < end:
            result.append((start, end))
    return result


class Fetcher:
    """As a context manager, it ends the requests that are left."""

    def __init__(self, memory: int) -> None:
        self._pool = ThreadPoolExecutor(CONNECTIONS, "ckpt_fast")
        # Small enough for every connection to have one within the memory.
        self._request = min(max(memory // (4 * CONNECTIONS), 1 << 16), REQUEST_BYTES)
        self._blocks: dict[RemoteFile, list[Block]] = {}  # in order, and apart
        self._holders: Counter[Block] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> Fetcher:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self.release(list(self._holders.elements()))

    def hold(self, ranges: Ranges, spooled: bool = False) -> list[Block]:
        """Asks for what is not held already. With `spooled`, that goes to a temporary file."""
        held, gaps = [], []
        with self._lock:
            for file, own in ranges.items():
                for start, end in merged(own):
                    for block in self._within(file, start, end):
                        gaps.append((file, start, block.start))
                        held.append(block)
                        start = block.end
                    gaps.append((file, start, end))
            spool, place = tempfile.TemporaryFile() if spooled else None, 0  # noqa: SIM115
            for file, start, end in gaps:
                for at in range(start, end, self._request):
                    stop, where = min(at + self._request, end), (spool, place) if spool else None
                    coming = self._pool.submit(_fetch, file, at, stop, where)
                    held.append(Block(file, at, stop, coming, where))
                    bisect.insort(
                        self._blocks.setdefault(file, []), held[-1], key=lambda own: own.start
                    )
                    place += stop - at
            self._holders.update(held)
        return held

    def release(self, blocks: Iterable[Block]) -> None:
        with self._lock:
            spools = set()
            for block in blocks:
                self._holders[block] -= 1
                if not self._holders[block]:
                    del self._holders[block]
                    self._blocks[block.file].remove(block)
                    spools.add(block.spool and block.spool[0])
                    if not block.data.cancel():
                        block.data.exception()  # it may still be writing to its spool
            for spool in spools - {None, *(own.spool and own.spool[0] for own in self._holders)}:
                spool.close()  # type: ignore[union-attr]

    def _within(self, file: RemoteFile, start: int, end: int) -> list[Block]:
        blocks = self._blocks.get(file, [])
        first = bisect.bisect(blocks, start, key=lambda own: own.end)
        return blocks[first : bisect.bisect_left(blocks, end, first, key=lambda own: own.start)]

    def copy(self, file: RemoteFile, start: int, out: Any) -> None:
        """Waits for a range that is held."""
        view, at = memoryview(out), start
        with self._lock:
            blocks = self._within(file, start, start + len(view))
        for block in blocks:
            assert block.start <= at
            stop = min(block.end, start + len(view))
            block.copy(at, view[at - start : stop - start])
            at = stop
        assert at == start + len(view)


def _fetch(file: RemoteFile, start: int, end: int, spool: tuple[IO[bytes], int] | None) -> bytes:
    data, at = file.fetch(start, end), 0
    if spool is None:
        return data
    with file_errors(
        f"the spool in {tempfile.gettempdir()}, for a tensor that is too large for the memory"
    ):
        while at < len(data):
            at += os.pwrite(spool[0].fileno(), data[at:], spool[1] + at)
    return b""
