"""What is kept between calls: bounded, keyed so that a changed file misses, and soon dropped."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from ckpt_fast import _cpu

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


_caches: list[Cache[Any, Any]] = []
_sweeper: threading.Thread | None = None


def release_memory() -> None:
    """Drop the file mappings, parsed headers and freed output buffers kept for later calls."""
    for cache in _caches:
        cache.discard_if(lambda key: True)
    _cpu.Block.empty_pool()


def _look_after_caches() -> None:
    """Have a thread drop what goes unused. It ends when nothing is left, and at a fork."""
    global _sweeper
    if _sweeper is None or not _sweeper.is_alive():
        _sweeper = threading.Thread(target=_sweep, name="ckpt_fast caches", daemon=True)
        with suppress(RuntimeError):  # at the limit of threads, or at exit
            _sweeper.start()


def _sweep() -> None:
    global _sweeper
    while any(_caches):
        time.sleep(1)
        for cache in _caches:
            cache.discard_unused_since(time.monotonic() - _cpu.IDLE_SECONDS)
    _sweeper = None
    if any(_caches):  # one came just as this thread was ending
        _look_after_caches()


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
        self._entries: dict[Key, tuple[Value, int, float]] = {}  # with its size, and last use
        _caches.append(self)

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        if entry := self._entries.pop(key, None):
            value, size, _ = entry
        else:
            value = make()
            # The floor bounds the number of entries too.
            size = max(self._size(value), self._limit // 256)
            if size > self._limit:
                return value
            self._shrink_to(self._limit - size)
        self._entries[key] = value, size, time.monotonic()
        _look_after_caches()
        return value

    def touch(self, key: Key) -> bool:
        """Whether there is a value, which then counts as used."""
        if entry := self._entries.get(key):
            self._entries[key] = entry[0], entry[1], time.monotonic()
        return entry is not None

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def discard_if(self, stale: Callable[[Key], bool]) -> None:
        for key in self._entries.copy():
            if stale(key):
                self._entries.pop(key, None)

    def discard_unused_since(self, moment: float) -> None:
        for key, (_, _, used) in self._entries.copy().items():
            if used < moment:
                self._entries.pop(key, None)

    def _shrink_to(self, target: int) -> None:
        entries = self._entries.copy()
        total = sum(size for _, size, _ in entries.values())
        for key, (_, size, _) in entries.items():
            if total <= target:
                break
            self._entries.pop(key, None)
            total -= size
