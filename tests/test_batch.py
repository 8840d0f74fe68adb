"""Job files, fused reads, resuming, and workers."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.engine import selection
from ckpt_fast.sinks import scale_out
from tests.helpers import assert_identical, cli, load, python, save, save_model, state, tree
from tests.test_writer import KILLED_AT_A_RENAME

SHAPES = {f"layers.{i}.w": (200, 250) for i in range(6)}
JOBS = """
version: 1
max_shard_size: 400kB
jobs:
  - {blend: [a, b], weights: [0.3, 0.7], output: out/blend}
  - {blend: [c, a], output: out/one.safetensors, dtype: bf16}
  - {sweep: [a, b, c], order: 2, steps: 3, output: "out/t{t}"}
  - {grid: [a, b, c], divisions: 2, output: "out/g{w0}-{w1}"}
  - {grid: [a, b], weights: [[1, 1], [2, -1]], output: "out/r{i}"}
  - recipe:
      {merge_method: dare_ties, base_model: a, models: [b, c], parameters: {weight: 0.5, density: 0.5}}
    seed: 3
    output: out/dare
"""
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        save_model(tmp_path / name, state(seed, shapes=SHAPES), config={"n": 1})
    Path("jobs.yml").write_text(JOBS)


def local_result():
    cli("batch", "jobs.yml")
    expected = tree(Path("out"))
    shutil.rmtree("out")
    return expected


def test_a_job_file():
    cli("batch", "jobs.yml")
    expected = {
        "blend": cf.blend(list("ab"), [0.3, 0.7]).state_dict(),
        "one.safetensors": cf.blend(list("ca")).state_dict("bf16"),
        "t0.5": load(Path("b")),
        "g0-0.5": cf.blend(list("bc")).state_dict(),
        "r1": cf.blend(list("ab"), [2, -1]).state_dict(),
        "dare": cf.merge(
            "dare_ties", list("bc"), "a", weight=0.5, density=0.5, seed=3
        ).state_dict(),
    }
    assert len(os.listdir("out")) == 14
    for name, tensors in expected.items():
        assert_identical(load(Path("out", name)), tensors)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "", "has no version"),
        ("version: 1", "version: 2", "has version 2"),
        (
            "divisions",
            "divisons",
            "job 4 of jobs.yml: unknown field of a job 'divisons'. Did you mean 'divisions'",
        ),
        ("steps: 3", "steps: 3, seed: 1", "unknown field of a sweep job 'seed'"),
        ("models: [b, c]", "models: [b, ./gone]", "job 6 of jobs.yml: gone does not exist"),
        ("r{i}", "r", "a path of its own"),
        ("out/dare", "out/blend", "two outputs"),
        ("out/dare", "c", "exists"),
        ("divisions: 2", "divisions: 500", "the limit is 10,000"),
    ],
)
def test_every_job_is_checked_before_any_starts(old, new, message):
    Path("jobs.yml").write_text(JOBS.replace(old, new))
    assert message in cli("batch", "jobs.yml", ok=False).stderr
    assert not Path("out").exists()


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@LINUX
def test_each_input_byte_is_read_once():
    blends = [cf.blend(list(pair), [w, 1 - w]) for pair in ("ab", "cb", "ac") for w in (0.2, 0.6)]
    before = bytes_read()
    cf.Batch(blends).save([f"out/{i}" for i in range(6)], max_shard_size="400kB")
    assert 3 * 1_200_000 <= bytes_read() - before < 3.05 * 1_200_000


def test_shared_statistics_are_computed_once(monkeypatch):
    calls, select = [], selection.select
    monkeypatch.setattr(
        selection, "select", lambda *arguments: calls.append(1) or select(*arguments)
    )
    merges = [
        cf.merge("ties", list("bc"), "a", weight=[w, 1 - w], density=0.5) for w in (0.2, 0.4, 0.9)
    ]
    fused = cf.Batch(merges).state_dicts()
    assert len(calls) == 1
    assert_identical(fused[2], merges[2].state_dict())


MANY_OUTPUTS = """
import re, resource, ckpt_fast as cf
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 4096))
batch = cf.Curve(["a", "b"]).sweep([i / 299 for i in range(300)])
batch.save([f"out/{i}" for i in range(300)], "fp8_e4m3fn", memory="100MB")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@LINUX
def test_many_outputs_in_little_memory():
    assert int(python(MANY_OUTPUTS).stdout) < 100_000
    assert len(os.listdir("out")) == 300


def staged_shards():
    return {path.stat().st_mtime_ns for path in Path("out").glob(".*/new/*.safetensors")}


def test_a_killed_run_resumes_and_gives_the_same_bytes():
    expected = local_result()
    assert python(KILLED_AT_A_RENAME, 20, "batch", "jobs.yml").returncode == -signal.SIGKILL
    finished = staged_shards()
    assert finished
    assert all(name.startswith(".") for name in os.listdir("out"))
    cli("batch", "jobs.yml")
    assert tree(Path("out")) == expected
    assert finished <= {path.stat().st_mtime_ns for path in Path("out").rglob("*.safetensors")}


@pytest.mark.parametrize("change", ["plan", "input"])
def test_work_for_another_plan_or_input_is_not_reused(change):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cf.blend(list("ab"), [0.3, 0.7]).save("out/x", max_shard_size="400kB", progress=interrupt)
    assert staged_shards()
    if change == "input":
        status = os.stat("b/model.safetensors")
        save(Path("b/model.safetensors"), state(9, shapes=SHAPES))
        os.utime("b/model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    blend = cf.blend(list("ab"), [0.4, 0.6] if change == "plan" else [0.3, 0.7])
    blend.save("out/x", max_shard_size="400kB")
    assert_identical(load(Path("out/x")), blend.state_dict())
    assert os.listdir("out") == ["x"]


def test_a_process_pool_gives_the_same_bytes():
    adapter = save(
        Path("lora.safetensors"),
        state(0, shapes={"fc.lora_A.weight": (2, 9), "fc.lora_B.weight": (9, 2)}),
    )
    base = save(Path("base.safetensors"), state(1, shapes={"fc.weight": (9, 9)}))
    batch = cf.Batch(
        [cf.merge("ties", list("bc"), "a", weight=1, density=0.3), cf.lora(base, adapter)]
    )
    batch.save(["local/0", "local/1"], max_shard_size="400kB")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        batch.save(["pooled/0", "pooled/1"], max_shard_size="400kB", executor=pool)
    assert tree(Path("pooled")) == tree(Path("local"))


class Meddler(ThreadPoolExecutor):
    def __init__(self, meddle):
        super().__init__(1)
        self._meddle = meddle

    def submit(self, work, version, payload):
        assert len(payload) < 10_000
        return super().submit(work, self._meddle() or version, payload)


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda: "0.0.0", "the job is from 0.0.0"),
        (lambda: shutil.rmtree("b", ignore_errors=True), "cannot see .*/b/"),
    ],
)
def test_a_worker_that_cannot_do_the_job(meddle, message):
    with Meddler(meddle) as pool, pytest.raises(cf.WorkerError, match=message):
        cf.blend(list("ab")).save("out/x", max_shard_size="400kB", executor=pool)
    assert os.listdir("out") == []


def test_tensors_are_never_sent_to_workers():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="in memory"):
        cf.blend([{"w": torch.ones(1)}]).save("x", executor=pool)


# The first worker to finish computing a shard is killed before it can put that shard in place.
KILL_ONE_WORKER = """
import os, signal, sys
def kill_once(event, arguments):
    if event == "os.rename" and ".ckpt-fast-partial" in str(arguments[0]):
        try:
            os.mkdir({marker!r})
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_once)
"""


@pytest.fixture
def cluster(tmp_path):
    dask, info = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    (tmp_path / "kill_one_worker.py").write_text(
        KILL_ONE_WORKER.format(marker=str(tmp_path / "killed"))
    )
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        info,
    ]
    worker = [
        *dask,
        "worker",
        *local,
        "--no-nanny",
        "--nthreads",
        "1",
        "--preload",
        tmp_path / "kill_one_worker.py",
    ]
    commands = [[*dask, "scheduler", *local, "--port", "0"], worker, worker]
    processes = [
        subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd="/") for command in commands
    ]
    try:
        deadline = time.monotonic() + 60
        while (
            not (info.exists() and info.read_text().endswith("}")) and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        address = json.loads(info.read_text())["address"]
        with scale_out.dask_client(address) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_dask_cluster_survives_a_killed_worker(cluster):
    (address, workers), expected = cluster, local_result()
    cli("batch", "jobs.yml", "--scheduler", address)
    assert sorted(worker.poll() or 0 for worker in workers) == [-signal.SIGKILL, 0]
    assert tree(Path("out")) == expected

    save(
        Path("b/model.safetensors"),
        {name: torch.full(shape, torch.nan) for name, shape in SHAPES.items()},
    )
    with (
        scale_out.dask_client(address) as client,
        pytest.raises(cf.NonFiniteError, match="b holds NaN"),
    ):
        cf.blend(list("ab")).save("bad", max_shard_size="400kB", executor=client)
    assert not Path("bad").exists()


def test_a_mistake_in_a_rerun_does_not_cost_the_finished_shards():
    python(KILLED_AT_A_RENAME, 20, "batch", "jobs.yml")
    finished = staged_shards()
    cli("batch", "jobs.yml", "--route", "kernel", ok=False)
    assert staged_shards() == finished != set()


@pytest.mark.parametrize("renames", [7, 8])
def test_a_kill_between_two_outputs_resumes(renames):
    command = ["interpolate", "a", "b", "--steps", "3", "--max-shard-size", "600kB", "-o"]
    cli(*command, "whole/{i}")
    python(KILLED_AT_A_RENAME, renames, *command, "out/{i}")
    assert (Path("out/0").exists(), Path("out/2").exists()) == (True, False)
    cli(*command, "out/{i}")
    assert tree(Path("out")) == tree(Path("whole"))


def test_no_job_may_read_what_another_writes():
    with pytest.raises(ValueError, match="another output would replace"):
        cf.Batch([cf.blend(list("ab")), cf.blend(list("ac"))]).save(["a", "x"], overwrite=True)


def test_inputs_are_also_found_beside_the_job_file(tmp_path):
    Path("elsewhere").mkdir()
    cli("batch", tmp_path / "jobs.yml", cwd="elsewhere")
    assert len(os.listdir("elsewhere/out")) == 14


def test_a_failed_task_is_reported_once_the_others_have_stopped():
    save(
        Path("b/model.safetensors"),
        {**state(1, shapes=SHAPES), "layers.0.w": torch.full((200, 250), torch.nan)},
    )
    for _ in range(20):
        with ThreadPoolExecutor(4) as pool, pytest.raises(cf.NonFiniteError):
            cf.blend(list("ab")).save("out/x", max_shard_size="200kB", executor=pool)
        assert os.listdir("out") == []
