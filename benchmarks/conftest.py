"""Times contenders in turn, round after round, and reports medians once the result has been checked."""

import gc
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import pytest

import ckpt_fast as cf
from benchmarks import report, workloads
from benchmarks.measuring import Seconds

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

ROWS: list[report.Row] = []
SETTLE_SECONDS = 0.02
SLOW_SECONDS = 8  # a baseline that takes longer runs only once


def pytest_addoption(parser):
    parser.addoption(
        "--write-docs", action="store_true", help="update docs/benchmarks.md and its chart"
    )


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if ROWS:
        terminalreporter.write_line(f"\n{report.machine()}\n\n{report.tables(ROWS)}")
    if ROWS and exitstatus == 0 and config.getoption("--write-docs", False):
        report.write_docs(ROWS)


@pytest.fixture
def scratch():
    """On the workloads' disk, which the system's temporary folder may not be."""
    folder = workloads.ROOT / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def in_memory():
    """A folder on tmpfs, where only the computing counts."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def remark(request):
    return lambda work, text: ROWS.append(report.Row(request.module.SECTION, work, remark=text))


def _timed(contender):
    # torch's threads spin for a while after their work, which would be charged to the next in turn.
    settled = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < settled:
        pass
    start = time.perf_counter()
    result = contender()
    return result if isinstance(result, Seconds) else Seconds(time.perf_counter() - start, result)


@pytest.fixture
def compare(benchmark, request):
    """compare(work, ours, check, baselines, targets). `before` runs, untimed, ahead of every call."""

    def run(work, ours, check, baselines, targets=None, *, rounds=5, before=None, charted=False):
        prepare = before or (lambda: None)
        prepare()
        check(_timed(ours).result)
        own, theirs = [], {name: [] for name, contender in baselines.items() if contender}

        def others():
            for name, seconds in theirs.items():
                if sum(seconds[:1]) < SLOW_SECONDS:
                    prepare()
                    seconds.append(_timed(baselines[name]).value)
            prepare()

        # pytest-benchmark calls `setup` ahead of each round, which makes the contenders alternate.
        benchmark.pedantic(lambda: own.append(_timed(ours).value), setup=others, rounds=rounds)
        medians = {
            name: statistics.median(theirs[name]) if name in theirs else None for name in baselines
        }
        ROWS.append(
            report.Row(
                request.module.SECTION,
                work,
                statistics.median(own),
                medians,
                targets or {},
                charted=charted,
            )
        )
        benchmark.extra_info.update(seconds=ROWS[-1].seconds, baselines=medians)
        return ROWS[-1]

    gc.collect()
    yield run
    cf.release_memory()
