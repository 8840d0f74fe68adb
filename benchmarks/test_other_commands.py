"""The other commands and helpers, so that none goes untimed."""

import contextlib
import io

import pytest
import torch
from safetensors.torch import load_file

import ckpt_fast as cf
from benchmarks.measuring import assert_blend, command, read_through
from benchmarks.test_helpers import equals, module_of, plain_key_hash, shapes_by_safe_open
from benchmarks.workloads import anchors

SECTION = "Other commands and helpers"
# How many sources each command is given, and their weights in its output.
COMMANDS = {
    "convert --dtype fp16": (1, [1]),
    "blend": (2, [0.5, 0.5]),
    "average": (5, [0.2] * 5),
    "interpolate --points 0.25": (2, [0.75, 0.25]),
    "inspect --stats": (1, None),
    "hash": (1, None),
    "diff": (2, None),
}


@pytest.mark.parametrize("words", COMMANDS)
def test_command(words, remark, scratch):
    count, weights = COMMANDS[words]
    seconds = []
    for size in ("tiny", "large"):
        paths, out = anchors(size)[:count], scratch / f"{size}.safetensors"
        read_through(paths)
        runs = [
            command(*words.split(), *paths, *(["-fo", out] if weights else [])) for _ in range(3)
        ]
        seconds.append(sorted(run.seconds for run in runs)[1])
        if weights:
            assert_blend(out, paths, weights)
    remark(
        f"`ckpt-fast {words}` of {count}, whole process",
        "tiny {:.2f} s; large {:.2f} s".format(*seconds),
    )


def quietly(work):
    with contextlib.redirect_stdout(io.StringIO()):
        return work()


@pytest.mark.parametrize(
    "function", ["hash_state_dict_keys", "get_top_layers", "summarize_model", "load_model_summary"]
)
def test_summaries(function, compare):
    def top_layers():
        rows = [
            {
                "name": name,
                "shape": list(x.shape),
                "params": x.numel(),
                "percent": round(x.numel() / 1e4, 2),
            }
            for name, x in state.items()
        ]
        return sorted(rows, key=lambda row: -row["params"])[:5]

    def counts():
        total = sum(p.numel() for p in model.parameters())
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        size = sum(x.numel() * x.element_size() for x in [*model.parameters(), *model.buffers()])
        return [total, trainable, trainable / total, size / 2**20]

    path, model = anchors("tiny")[0], module_of("tiny")
    state = load_file(path)
    ours, plain = {
        "hash_state_dict_keys": (
            lambda: cf.hash_state_dict_keys(state),
            lambda: plain_key_hash(
                {name: x.shape for name, x in state.items() if isinstance(x, torch.Tensor)}
            ),
        ),
        "get_top_layers": (lambda: cf.get_top_layers(state, 10**6), top_layers),
        "summarize_model": (lambda: list(cf.summarize_model(model).values()), counts),
        "load_model_summary": (
            lambda: quietly(lambda: cf.load_model_summary(path))["total_params"],
            lambda: sum(torch.Size(shape).numel() for shape in shapes_by_safe_open(path).values()),
        ),
    }[function]
    contenders = ours, equals(plain()), {"plain": plain}
    compare(f"`{function}`, tiny", *contenders, {"plain": 1}, rounds=15, before=cf.release_memory)
