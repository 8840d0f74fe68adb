import os
import shutil
import time

import pytest
import torch
import yaml

import ckpt_fast as cf
from benchmarks import baselines
from benchmarks.measuring import assert_blend, command, evict, read_through
from benchmarks.merges import METHODS
from benchmarks.workloads import anchors
from ckpt_fast.limits import memory_bytes

SECTION = "Cold caches and scale"


def test_cold_interpolation(compare):
    paths = anchors("large")[:2]
    compare(
        "Cold cache, 2 inputs into memory, large",
        lambda: cf.blend(paths).state_dict(),
        lambda result: assert_blend(result, paths, [0.5, 0.5]),
        {
            "reading the bytes": lambda: read_through(paths),
            "torch": lambda: baselines.lerp(*paths, 0.5, torch.bfloat16),
        },
        {"reading the bytes": 1 / 1.3},
        before=lambda: evict(paths),
    )


def test_cold_file_to_file(compare, scratch):
    def read_and_write():
        read_through(paths[1:])
        with open(paths[0], "rb") as source, open(out, "wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)
            os.fsync(target.fileno())

    def chill():
        out.unlink(missing_ok=True)
        evict(paths)

    paths, out = anchors("large")[:2], scratch / "out.safetensors"
    moving = {"reading and writing the bytes": read_and_write}
    ours = lambda: cf.blend(paths).save(out), lambda _: assert_blend(out, paths, [0.5, 0.5])
    compare(
        "Cold cache, 2 inputs to a file, large",
        *ours,
        moving,
        dict.fromkeys(moving, 1 / 1.3),
        before=chill,
    )


def repeated(folder, index, times):
    """The large workload several times over, under different names."""
    one = cf.load_state_dict(anchors("large")[index], mmap=True)
    cf.copy({f"{copy}.{name}": x for copy in range(times) for name, x in one.items()}).save(
        folder, max_shard_size="2GB"
    )
    return folder


@pytest.mark.parametrize(("times", "count"), [(1, 2), (3, 2), (10, 2), (10, 4)])
def test_time_and_memory_by_size(times, count, remark, scratch):
    work, size = (
        f"`ckpt-fast blend`, cold, {count} inputs of {times}x large",
        times * os.path.getsize(anchors("large")[0]),
    )
    if shutil.disk_usage(scratch).free < (count + 2) * size:
        remark(work, "not run: too little disk")
        return
    folders = [repeated(scratch / str(k), k, times) for k in range(count)]
    evict(path for folder in folders for path in folder.glob("*.safetensors"))
    usage = command("blend", *folders, "-o", scratch / "out")
    assert_blend(scratch / "out", folders, [1 / count] * count)
    remark(
        work,
        f"{usage.seconds:.1f} s, {(count + 1) * size / usage.seconds / 1e9:.1f} GB/s; "
        f"peak memory {usage.peak / 1e6:.0f} MB; "
        f"inputs are {count * size / memory_bytes():.2f} of RAM, "
        f"and were read from disk {usage.disk_bytes_read / count / size:.2f} times",
    )


def test_a_two_gigabyte_tensor(remark, scratch):
    paths = [scratch / f"{k}.safetensors" for k in range(3)]
    for k, path in enumerate(paths):
        row = cf.Checkpoint(anchors("large")[k])["lm_head.weight"].view(1, -1)
        cf.copy({"w": row.expand(21, -1)}).save(path)
    read_through(paths)  # or the first method alone would wait for the disk
    found = []
    for method in ("ties", "dare_ties", "breadcrumbs", "della", "sce", "arcee_fusion"):
        count, _, parameters, _ = METHODS[method]
        recipe = {"merge_method": method, "base_model": str(paths[0]), "parameters": parameters}
        (scratch / "r.yml").write_text(
            yaml.safe_dump({**recipe, "models": [*map(str, paths[1 : count + 1])]})
        )
        usage = command("merge", scratch / "r.yml", scratch / "out", "--force")
        moved = cf.Checkpoint(scratch / "out")["w"][0] != cf.Checkpoint(paths[0])["w"][0]
        assert 0.02 < moved.double().mean() < 0.8
        found.append(f"{method} {usage.seconds:.1f} s in {usage.peak / 1e6:.0f} MB")
    remark("`ckpt-fast merge` of one 2 GB tensor", "; ".join(found) + " (target 400 MB)")


@pytest.mark.parametrize("count", [10_000, 100_000])
def test_planning(count, remark, scratch):
    names = [f"layers.{i // 1000}.experts.{i % 1000}.weight" for i in range(count)]
    paths = [scratch / f"{k}.safetensors" for k in range(2)]
    for prefix, path in zip(("", "module.bert."), paths):
        cf.copy({prefix + name: torch.rand(64) for name in names}).save(path)
    start = time.perf_counter()
    with pytest.warns(cf.CheckpointWarning, match=f"matched {count:,} tensors"):
        blend = cf.blend(paths, [[0, 1], [1, 0]])
    planned = time.perf_counter()
    blend.save(scratch / "out")
    saved = time.perf_counter()
    assert torch.equal(
        cf.Checkpoint(scratch / "out")[names[-1]], cf.Checkpoint(paths[0])[names[-1]]
    )
    costs = [(end - begin) / count * 1e6 for begin, end in ((start, planned), (planned, saved))]
    remark(
        f"{count:,} renamed tensors, weights by depth",
        "{:.1f} us a tensor to open, align and plan; {:.1f} us to save".format(*costs),
    )
