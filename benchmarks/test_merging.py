import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

import ckpt_fast as cf
from benchmarks import baselines, peers
from benchmarks.measuring import Seconds, assert_blend, command, read_through
from benchmarks.merges import METHODS, check_merge, write_recipe
from benchmarks.workloads import anchors

SECTION = "File to file"


def peer(package, tool, *arguments):
    """A contender whose time leaves out its imports, and the list that its peaks go to."""
    peaks = []

    def run():
        found = peers.run(tool, *arguments)
        peaks.append(found["peak"])
        return Seconds(found["seconds"])

    return run if peers.has(package) else None, peaks


def memory(ours, **others):
    theirs = "".join(
        f", {name} {max(peaks) / 1e6:,.0f} MB" for name, peaks in others.items() if peaks
    )
    return f"peak memory {ours / 1e6:.0f} MB{theirs}"


def remover(path):
    return lambda: shutil.rmtree(path, ignore_errors=True)


@pytest.mark.parametrize(
    ("method", "dtype"), [*((method, "bfloat16") for method in METHODS), ("dare_ties", "float16")]
)
def test_merge(method, dtype, compare, in_memory):
    recipe, out = write_recipe(in_memory / "recipe.yml", method, dtype), in_memory / "out"
    mergekit, peaks = peer("mergekit", "warm_mergekit", recipe, out)
    read_through(anchors("large")[:4])
    row = compare(
        f"{method}, large, to tmpfs" + ", cast to fp16" * (dtype == "float16"),
        lambda: cf.recipe(recipe).save(out),
        lambda _: check_merge(method, out, getattr(torch, dtype)),
        {"mergekit": mergekit},
        {"mergekit": METHODS[method][3] if dtype == "bfloat16" else 5},
        rounds=3,
        before=remover(out),
        charted=method in list(METHODS)[:4] and dtype == "bfloat16",
    )
    row.remark = memory(command("merge", recipe, out, "--force").peak, mergekit=peaks)


@pytest.mark.parametrize("method", ["slerp", "dare_ties", "ties"])
def test_a_save_overlaps_computing_and_writing(method, compare, scratch):
    recipe, out = write_recipe(scratch / "recipe.yml", method), scratch / "out"
    tensors = cf.recipe(recipe).state_dict()
    row = compare(
        f"{method}, large, to a disk",
        lambda: cf.recipe(recipe).save(out),
        lambda _: check_merge(method, out),
        {
            "computing alone": lambda: cf.recipe(recipe, io="pread").into(tensors),
            "writing alone": lambda: cf.copy(tensors).save(out),
        },
        rounds=7,
        before=remover(out),
    )
    rate = sum(tensor.nbytes for tensor in tensors.values()) / row.baselines["writing alone"]
    row.remark = f"the disk takes {rate / 1e9:.1f} GB/s"
    row.as_multiple_of(max(row.baselines, key=row.baselines.get), 1.15)


def test_linear_command(compare, scratch):
    def best_torch():
        save_file(
            baselines.weighted_sum(paths, weights, torch.bfloat16), out.with_suffix(".safetensors")
        )

    recipe, out, paths, weights = (
        write_recipe(scratch / "recipe.yml", "linear"),
        scratch / "out",
        anchors("large")[1:4],
        [0.5, 0.25, 0.25],
    )
    whole = [peers.PYTHON.with_name("mergekit-yaml"), recipe, out]
    mecha, peaks = peer("sd_mecha", "mecha", scratch / "mecha.safetensors", *paths)
    row = compare(
        "`ckpt-fast merge`, linear, whole process",
        lambda: command("merge", recipe, out),
        lambda _: assert_blend(out, paths, weights),
        {
            "`mergekit-yaml`": peers.has("mergekit")
            and (lambda: subprocess.run(whole, capture_output=True, check=True)),
            "sd-mecha, imports aside,": mecha,
            "torch, imports aside,": best_torch,
        },
        {"`mergekit-yaml`": 10},
        rounds=3,
        before=remover(out),
    )
    row.remark = memory(command("merge", recipe, out, "--force").peak, **{"sd-mecha": peaks})


def test_grid(compare, scratch):
    rows = [[(i + 1) / 16, (10 - i) / 32, (20 - i) / 32] for i in range(10)]
    paths, out, jobs = anchors("large")[1:4], scratch / "out", scratch / "jobs.yml"
    job = {
        "grid": [str(Path(path).parent) for path in paths],
        "weights": rows,
        "output": f"{out}/{{i}}",
    }
    jobs.write_text(yaml.safe_dump({"version": 1, "jobs": [job]}))
    recipes = [
        write_recipe(scratch / f"{i}.yml", "linear", weight=row) for i, row in enumerate(rows)
    ]
    mergekit, _ = peer(
        "mergekit",
        "mergekit",
        *(part for i, recipe in enumerate(recipes) for part in (recipe, out / str(i))),
    )
    usage = []
    row = compare(
        "`ckpt-fast batch`, a grid of 10 mixes of 3, large",
        lambda: usage.append(command("batch", jobs)),
        lambda _: assert_blend(out / "6", paths, rows[6]),
        {"mergekit": mergekit},
        {"mergekit": 8},
        rounds=3,
        before=remover(out),
    )
    share = usage[0].bytes_read / sum(map(os.path.getsize, paths))
    row.remark = f"read {share:.3f} of the inputs' size; {memory(usage[0].peak)}"
