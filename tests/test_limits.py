"""What the process holds: within its limits, and not for long."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast import _cpu, limits
from ckpt_fast.storage.files import SourceFile
from tests.helpers import assert_within_contract, cli, files_in, python, save, save_all, state

LINUX = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's /proc")

SECOND_VERSION = {"a/memory.max": "3000000", "a/b/memory.max": "max", "a/b/cpu.max": "50000 100000"}
FIRST_VERSION = {
    "memory/a/b/memory.limit_in_bytes": "3000000",
    "cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
    "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/a/b/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/a/b/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/a/b", SECOND_VERSION), ("4:memory:/a/b\n1:cpu,cpuacct:/a/b\n0::/", FIRST_VERSION)],
)
def test_the_limits_are_those_of_the_processs_own_group(membership, files, tmp_path, monkeypatch):
    files_in(tmp_path, {**files, "membership": membership})
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_quota", limits._quota.__wrapped__)
    assert (limits.memory_bytes.__wrapped__(), limits.cores()) == (3_000_000, 1)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@LINUX
def test_what_is_kept_is_offered_to_the_kernel_and_then_dropped(tmp_path):
    def offered():
        rollup = Path("/proc/self/smaps_rollup").read_text()
        return int(rollup.partition("LazyFree:")[2].split()[0]) * 1024

    def is_mapped():
        return str(path) in Path("/proc/self/maps").read_text()

    path = save(tmp_path / "a.safetensors", {"w": torch.ones(10_000_000)})
    cf.release_memory()
    cf.copy(path).state_dict()
    path.unlink()
    assert (_cpu.Block.pooled_bytes(), is_mapped()) == (40_000_000, True)
    eventually(lambda: offered() > 30_000_000)
    eventually(lambda: not _cpu.Block.pooled_bytes() and not is_mapped())


UNDER_A_LIMIT = """
import resource, sys, ckpt_fast as cf
resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
cf.copy(sys.argv[1]).state_dict()
print(cf._cpu.Block.pooled_bytes(), sys.argv[1] in open("/proc/self/maps").read())
"""


@LINUX
def test_nothing_is_kept_under_a_limit_on_address_space(tmp_path):
    path = save(tmp_path / "a.safetensors", {"w": torch.ones(1_000_000)})
    assert python(UNDER_A_LIMIT, path).stdout.split() == ["0", "False"]


PEAK_OF_A_MERGE = """
import glob, re, sys, ckpt_fast as cf
base, *models = sorted(glob.glob(sys.argv[1] + "/*"))
cf.merge("model_stock", models, base).save(sys.argv[2], memory="100MB")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@LINUX
def test_gram_matrices_stay_within_the_memory(tmp_path):
    save_all(
        tmp_path / "in", [state(k, shapes={f"t{i}": (8,) for i in range(100)}) for k in range(300)]
    )
    assert int(python(PEAK_OF_A_MERGE, tmp_path / "in", tmp_path / "out").stdout) < 150_000


def test_a_gram_matrix_of_many_inputs(device):
    states = [state(k, shapes={"w": (300,)}) for k in range(70)]
    deltas = torch.stack([s["w"].double() - states[0]["w"].double() for s in states[1:]])
    cosines = torch.cosine_similarity(deltas[:, None], deltas[None], dim=2)
    cosine = float((cosines.sum() - 69) / (69 * 68))
    t = 69 * cosine / (1 + 68 * cosine)
    live = [{"w": s["w"].to(device)} for s in states]
    result = cf.merge("model_stock", live[1:], live[0]).state_dict(device=device)
    assert_within_contract(result, states, [1 - t, *[t / 69] * 69])


def test_the_files_looked_at_grow_with_the_shards_and_no_faster(tmp_path, monkeypatch):
    looks, is_current = [], SourceFile.is_current
    monkeypatch.setattr(
        SourceFile, "is_current", lambda file: looks.append(file) or is_current(file)
    )
    for count in (10, 40):
        tensors = state(0, shapes={f"t{i}": (100,) for i in range(count)})
        cf.blend([tensors]).save(source := tmp_path / f"in{count}", max_shard_size=400)
        looks.clear()
        cf.blend([source, source]).save(tmp_path / f"out{count}", max_shard_size=400)
        assert count <= len(looks) <= 4 * count


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"grid": ["a"] * 9000, "divisions": 1}, "from 1 to 1,024 checkpoints"),
        ({"grid": ["a"] * 1000, "divisions": 9000}, "over a trillion outputs"),
        ({"sweep": ["a", "a"], "steps": 50_000}, "50,000 outputs"),
    ],
)
def test_too_large_a_job_is_refused_before_it_is_built(job, message, tmp_path):
    save(tmp_path / "a" / "model.safetensors", state(0))
    (tmp_path / "j.yml").write_text(json.dumps({"version": 1, "jobs": [{**job, "output": "{i}"}]}))
    assert message in cli("batch", "j.yml", ok=False, cwd=tmp_path).stderr
