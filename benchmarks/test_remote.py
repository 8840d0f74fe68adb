import multiprocessing
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

import ckpt_fast as cf
from benchmarks.measuring import assert_equal, command
from benchmarks.test_merging import memory, remover
from benchmarks.workloads import anchors
from tests.servers import Traffic, web_server

SECTION = "Inputs on a web server, at 25 MB/s and 30 ms for each connection"
TARGET = 250e6


def _serve(root, pipe):
    with web_server(root, traffic := Traffic(), delay=0.03, rate=25e6) as address:
        pipe.send(address)
        while pipe.recv():
            pipe.send(traffic.bytes_of())
            traffic.reset()


@contextmanager
def served(paths):
    """In a process of its own, on the same cores. Gives the URLs, and the bytes served since last asked."""
    ours, theirs = multiprocessing.Pipe()
    root = os.path.commonpath(paths)
    (process := multiprocessing.Process(target=_serve, args=[root, theirs])).start()
    try:
        address = ours.recv()
        yield (
            [f"{address}/{own.relative_to(root)}" for own in paths],
            lambda: ours.send(True) or ours.recv(),
        )
    finally:
        ours.send(False)
        process.join()


METHODS = {
    "linear": cf.blend,
    "ties": lambda own: cf.merge("ties", own[1:], own[0], density=0.5, weight=1),
}


@pytest.mark.parametrize(
    ("method", "name"), [("linear", "large"), ("ties", "large"), ("linear", "adapter")]
)
def test_streaming(method, name, compare, in_memory):
    paths, out = [Path(own) for own in anchors(name)[:3]], in_memory / "out"
    size = sum(own.stat().st_size for own in paths)
    with served(paths) as (urls, fetched):
        row = compare(
            f"{method} of 3, {name}, to tmpfs",
            lambda: METHODS[method](urls).save(out),
            lambda _: assert_equal(dict(cf.Checkpoint(out)), METHODS[method](paths).state_dict()),
            {},
            rounds=3,
            before=remover(out),
        )
        share, rate = fetched() / 4 / size, size / row.seconds
        verdict = "" if rate >= TARGET else "MISSED "
        row.remark = f"**{rate / 1e6:.0f} MB/s** ({verdict}target 250)"
        row.remark += f"; fetched {share:.4f} of the inputs' size"
        if method == "linear":
            row.remark += "; " + memory(command("blend", *urls, "-o", out, "--force").peak)
