"""Checks, cache control and process measurements that the benchmarks share."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from typing import NamedTuple

import torch

import ckpt_fast as cf
from ckpt_fast import reference

SAMPLE = 1 << 18


class Seconds(NamedTuple):
    """Returned by a contender that has timed itself, such as one in another process."""

    value: float
    result: object = None


def sample_names(names) -> list[str]:
    ordered = sorted(names)
    return list(dict.fromkeys([*ordered[:: len(ordered) // 5 + 1], ordered[-1]]))


def assert_blend(result, paths, weights) -> None:
    """The end of several tensors, against float64 and within the numeric contract."""
    anchors = [cf.Checkpoint(path) for path in paths]
    result = result if isinstance(result, dict) else cf.Checkpoint(result)
    assert sorted(result) == sorted(anchors[0])
    for name in sample_names(result):
        parts = [{name: anchor[name].flatten()[-SAMPLE:].clone()} for anchor in anchors]
        actual = result[name].flatten()[-SAMPLE:].cpu()
        error = (actual.double() - reference.blend(parts, weights)[name]).abs()
        assert (error <= reference.error_bound(parts, weights, name, actual.dtype)).all(), name


def assert_equal(actual, expected) -> None:
    assert sorted(actual) == sorted(expected)
    assert all(
        torch.equal(actual[name].cpu(), expected[name].cpu()) for name in sample_names(expected)
    )


def evict(paths) -> None:
    """Drop files from the page cache. Mapped pages would stay, so our mappings go first."""
    cf.release_memory()
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def read_through(paths) -> None:
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


class Usage(NamedTuple):
    seconds: float  # of the whole process
    peak: int
    bytes_read: int  # by system calls
    disk_bytes_read: int


_REPORTING = """
import atexit, re, sys
def report():
    text = open("/proc/self/status").read() + open("/proc/self/io").read()
    keys = "VmHWM", "rchar", "\\nread_bytes"
    print(*(re.search(key + r":\\s*(\\d+)", text)[1] for key in keys), file=sys.stderr)
atexit.register(report)
from ckpt_fast.cli.app import main
main()
"""


def command(*arguments) -> Usage:
    """Run `ckpt-fast` in a new process."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _REPORTING, *map(str, arguments)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stderr
    peak, read, from_disk = map(int, done.stderr.split()[-3:])
    return Usage(seconds, peak * 1024, read, from_disk)
