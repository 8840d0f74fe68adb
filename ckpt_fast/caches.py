"""What is kept between calls: bounded, keyed so that a changed file misses, and releasable."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


def _memory_bytes() -> int:
    """The machine's memory, or a container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError), open(path) as limit:  # absent, or "max"
            limits.append(int(limit.read()))
    return min(limits)


MEMORY_BYTES = _memory_bytes()

_releasers: list[Callable[[], object]] = []


def on_release(release: Callable[[], object]) -> None:
    _releasers.append(release)


def release_memory() -> None:
    """Drop the file mappings, parsed headers and freed output buffers kept for later calls."""
    for release in _releasers:
        release()


@contextmanager
def collection_paused() -> Iterator[None]:
    """Making thousands of objects sets off a full collection, which takes 70 ms once torch is loaded."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Cache(Generic[Key, Value]):
    """Drops the least recently used values when their sizes add up to more than `limit`.

    It takes no lock, which a fork could leave held. Each step is one dict operation, and a race
    only makes a value twice.
    """

    def __init__(self, limit: int, size: Callable[[Value], int]) -> None:
        self._limit = limit
        self._size = size
        self._entries: dict[Key, tuple[Value, int]] = {}
        on_release(self._entries.clear)

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        entry = self._entries.pop(key, None)
        if entry is None:
            value = make()
            # The floor bounds the number of entries too.
            entry = value, max(self._size(value), self._limit // 256)
            if entry[1] > self._limit:
                return value
            self._shrink_to(self._limit - entry[1])
        self._entries[key] = entry
        return entry[0]

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def discard_if(self, stale: Callable[[Key], bool]) -> None:
        for key in self._entries.copy():
            if stale(key):
                self._entries.pop(key, None)

    def _shrink_to(self, target: int) -> None:
        entries = self._entries.copy()
        total = sum(size for _, size in entries.values())
        for key, (_, size) in entries.items():
            if total <= target:
                break
            self._entries.pop(key, None)
            total -= size
