"""The memory and processors that this process may use, within its control group."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, whose limits all hold."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2, or version 1
                own = PurePosixPath(path.lstrip("/"))
                yield from (_GROUPS / controllers / group for group in (own, *own.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The positive numbers in some files; none if one is absent, or says that there is no limit."""
    try:
        found = [int(word) for name in files for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return found if min(found, default=0) > 0 else []


@functools.cache
def memory_bytes() -> int:
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [n for group in _groups("memory") for name in files for n in _numbers(group, name)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


@functools.cache
def _quota() -> float:
    """In cores."""
    pairs = (
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((math.ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2), default=math.inf)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return int(min(len(affinity(0)) if affinity else os.cpu_count() or 1, _quota()))
