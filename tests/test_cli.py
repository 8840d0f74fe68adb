import json
import os
import pty
import subprocess
import sys

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import assert_identical, assert_within_contract, cli, load, save_all, state

STATES = [state(k) for k in range(4)]


@pytest.fixture
def paths(tmp_path):
    return save_all(tmp_path, STATES)


@pytest.mark.parametrize("weights", ["-0.5,1.5", " -.5, 1.5 ", "[-0.5, 1.5]", "-5e-1 1.5"])
def test_blend(weights, paths, tmp_path):
    result = cli(
        "blend", *paths[:2], "--weights", weights, "--dtype", "bf16", "-o", tmp_path / "out"
    )
    assert (result.stderr, result.stdout.split()[0]) == ("", "wrote")
    assert load(tmp_path / "out")["scale"].dtype is torch.bfloat16
    assert_within_contract(load(tmp_path / "out"), STATES[:2], [-0.5, 1.5])


def test_interpolate(paths, tmp_path):
    options = ["--at", "0,.3,.6,1", "--order", "3"]
    cli("interpolate", *paths, *options, "--points", ".25,.5", "-o", tmp_path / "p" / "{t}")
    cli(
        "interpolate",
        *paths,
        *options,
        "--steps",
        "3",
        "-o",
        tmp_path / "s" / "{i:02}-{t:.1f}.safetensors",
    )
    curve = cf.Curve(STATES, [0, 0.3, 0.6, 1], 3)
    assert_identical(load(tmp_path / "p" / "0.25"), curve(0.25).state_dict())
    assert sorted(os.listdir(tmp_path / "s")) == [f"0{i}-{i / 2}.safetensors" for i in range(3)]
    assert_identical(load(tmp_path / "s" / "02-1.0.safetensors"), STATES[3])


def test_convert(paths, tmp_path):
    cli("convert", paths[0], "-o", tmp_path / "out", "--dtype", "fp16", "--max-shard-size", "300B")
    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    assert_identical(load(tmp_path / "out"), {name: x.half() for name, x in STATES[0].items()})


def test_a_dry_run_shows_the_plan_and_writes_nothing(paths, tmp_path):
    before = sorted(os.listdir(tmp_path))
    command = [
        "blend",
        *paths[:3],
        "--weights",
        ".25,.75,0",
        "--weights-for",
        "bias=0,1,0",
        "-o",
        tmp_path / "out",
    ]
    shown = cli(*command, "--dry-run").stdout
    assert sorted(os.listdir(tmp_path)) == before
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert {"a.weight weights 0.25 0.75 0", "a.bias weights 0 1 0"} <= set(lines)
    cli(*command)
    written = (tmp_path / "out" / "model.safetensors").stat().st_size
    assert f"({4 * (2 * 232 + 129):,} bytes) and write" in shown
    assert f"({written:,} bytes)" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["blend", "0.safetensors", "gone", "-o", "x"], "gone does not exist"),
        (
            ["blend", "0.safetensors", "1.safetensors", "--weights", "0,3,0,7", "-o", "x"],
            "2 checkpoints but 4",
        ),
        (["blend", "0.safetensors", "--weights", "half", "-o", "x"], "must be a number"),
        (["blend", "0.safetensors", "-o", "1.safetensors"], "--force"),
        (["blend", "0.safetensors", "-o", "1.safetensors/x"], "1.safetensors"),
        (["blend", "0.safetensors", "-o", "x", "--device", "gpu"], "not a device"),
        (["interpolate", "0.safetensors", "1.safetensors", "--steps", "3", "-o", "x"], "{t}"),
        (["interpolate", "0.safetensors", "1.safetensors", "-o", "x"], "--points or --steps"),
        (
            ["interpolate", "0.safetensors", "1.safetensors", "--points", "2", "-o", "x"],
            "--extrapolate",
        ),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, paths, tmp_path):
    result = cli(*arguments, ok=False, cwd=tmp_path)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert len(os.listdir(tmp_path)) == 4


def test_names_cannot_send_escapes_to_the_terminal(tmp_path):
    a, b = save_all(tmp_path, [{"\x1b[2J[red]x": torch.ones(1)}, {"y": torch.ones(1)}])
    for result in (
        cli("blend", a, b, "-o", "x", ok=False),
        cli("blend", a, "-o", "x", "--dry-run"),
    ):
        assert r"\x1b[2J[red]x" in result.stdout + result.stderr
        assert "\x1b" not in result.stdout + result.stderr


def test_a_terminal_gets_a_progress_bar(paths, tmp_path):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "ckpt_fast", "blend", *paths, "-o", tmp_path / "out"]
    subprocess.run(command, stderr=terminal, check=True, env={**os.environ, "TERM": "xterm"})
    assert " kB" in os.read(reader, 65536).decode()
    os.close(reader)
    os.close(terminal)


def test_bench_reports_both_paths(tmp_path):
    paths = save_all(tmp_path, [state(k, torch.bfloat16, {"w": (300, 300)}) for k in range(2)])
    ours, plain = json.loads(cli("bench", *paths, "--json").stdout)
    assert (ours["name"], plain["name"]) == ("ckpt_fast", "plain")
    assert 0 < ours["error"] < 2**-7 + 1e-6 < plain["error"]
    assert all(row["peak_bytes"] > 1e7 and row["gigabytes_per_second"] > 0 for row in (ours, plain))
