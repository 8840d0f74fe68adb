"""What a save writes, and that no fault leaves half of it."""

import json
import os
import signal
import stat
from collections import namedtuple

import pytest
import torch
from safetensors import safe_open

import ckpt_fast as cf
from ckpt_fast.storage import publish
from tests.helpers import (
    assert_identical,
    assert_within_contract,
    cli,
    load,
    python,
    save,
    save_all,
    save_model,
    state,
    tree,
)

SHAPES = {f"t{i}": (100,) for i in range(4)}


@pytest.fixture
def inputs(tmp_path):
    return [
        save_model(tmp_path / f"in{k}", state(k, shapes=SHAPES), config={"n": 1}) for k in range(2)
    ]


def test_a_file_is_aligned_and_carries_its_recipe(tmp_path):
    tensors = {
        "odd": torch.ones(3).half(),
        "wide": torch.ones(3).double(),
        "flag": torch.tensor(True),
    }
    inherited = {
        "author": "kept",
        "sshs_model_hash": "00",
        "modelspec.hash_sha256": "00",
        "format": "np",
    }
    source, out = (
        save(tmp_path / "a.safetensors", tensors, inherited),
        tmp_path / "new" / "out.safetensors",
    )
    previous = os.umask(0o027)
    try:
        cf.blend([source, source], [0.25, 0.75]).save(out)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640
    assert (8 + int.from_bytes(out.read_bytes()[:8], "little")) % 64 == 0
    assert str(tmp_path).encode() not in out.read_bytes()
    assert_identical(load(out), tensors)
    metadata = safe_open(out, "pt").metadata()
    recipe = json.loads(metadata.pop("ckpt_fast.recipe"))
    assert metadata == {"author": "kept", "format": "pt"}
    assert recipe == {
        "version": 1,
        "method": "linear",
        "inputs": ["a.safetensors"] * 2,
        "weights": [0.25, 0.75],
    }


def test_large_tensors_at_odd_offsets(tmp_path):
    shapes = {"a": (700_001,), "b": (3,), "c": (1024, 1024), "d": (900_003,)}
    states = [state(k, torch.bfloat16, shapes) for k in range(2)]
    blends = [cf.blend(save_all(tmp_path, states), [0.3, 0.7])]
    blends.append(cf.blend(states, [0.9, 0.1]))
    cf.Batch(blends).save([tmp_path / "x", tmp_path / "y.safetensors"], "fp32")
    assert_within_contract(load(tmp_path / "x"), states, [0.3, 0.7])
    assert_within_contract(load(tmp_path / "y.safetensors"), states, [0.9, 0.1])


def test_shards_and_index(inputs, tmp_path):
    cf.blend(inputs).save(out := tmp_path / "out", max_shard_size="0.8kB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 1600
    assert sorted(set(index["weight_map"].values())) == [
        f"model-0000{i}-of-00002.safetensors" for i in (1, 2)
    ]
    assert all(name in load(out / shard) for name, shard in index["weight_map"].items())
    assert_identical(load(out), cf.blend(inputs).state_dict())


def test_the_same_command_twice_gives_the_same_bytes(inputs, tmp_path):
    for name in "xy":
        cli("blend", *inputs, "-o", tmp_path / name, "--max-shard-size", "500")
    assert tree(tmp_path / "x") == tree(tmp_path / "y")


def test_side_files_are_copied_and_the_rest_is_not(tmp_path):
    source = save_model(
        tmp_path / "in", state(0), config={"torch_dtype": "float32"}, trainer_state={}
    )
    wanted = ["tokenizer.json", "merges.txt", "chat_template.jinja", "1_Pooling/config.json"]
    unwanted = [
        "training_args.bin",
        "optimizer.pt",
        "rng_state.pth",
        ".env",
        "train.json",
        "checkpoint-1/config.json",
    ]
    for name in wanted + unwanted:
        (source / name).parent.mkdir(exist_ok=True)
        (tmp_path / name.replace("/", "_")).write_text("{}")
        (source / name).symlink_to(tmp_path / name.replace("/", "_"))
    cf.blend([source]).save(out := tmp_path / "out", "bf16")
    assert sorted(tree(out)) == sorted([*wanted, "1_Pooling", "config.json", "model.safetensors"])
    assert not (out / "tokenizer.json").is_symlink()
    assert json.loads((out / "config.json").read_text()) == {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_an_existing_output_is_refused(name, inputs, tmp_path):
    cf.blend(inputs).save(tmp_path / name)
    before = tree(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        cf.blend(inputs, [1, 0]).save(tmp_path / name)
    assert tree(tmp_path) == before


def test_an_empty_directory_is_free_and_a_file_is_never_one(inputs, tmp_path):
    (tmp_path / "out").mkdir()
    cf.blend(inputs).save(tmp_path / "out")
    assert sorted(tree(tmp_path / "out")) == ["config.json", "model.safetensors"]
    with pytest.raises(FileExistsError, match="is a file"):
        cf.blend(inputs).save(tmp_path / "out" / "config.json", overwrite=True)


def test_overwriting_removes_old_weights_only(inputs, tmp_path):
    cf.blend(inputs).save(out := tmp_path / "out", max_shard_size=400)
    for name in ("notes.txt", "my_lora.safetensors", "pytorch_model.bin"):
        (out / name).write_text("mine")
    with pytest.warns(cf.CheckpointWarning, match="(?s)removes.*00004-of-00004.*pytorch_model.bin"):
        cf.blend(inputs, [1, 0]).save(out, overwrite=True)
    assert sorted(tree(out)) == [
        "config.json",
        "model.safetensors",
        "my_lora.safetensors",
        "notes.txt",
    ]
    with pytest.warns(cf.CheckpointWarning, match="did not read"):
        assert_identical(dict(cf.Checkpoint(out)), load(inputs[0]))


@pytest.mark.filterwarnings("ignore:overwriting .* removes")
@pytest.mark.parametrize("inside", ["", "model.safetensors"])
def test_the_output_may_be_an_input(inside, inputs):
    states, target = [load(path) for path in inputs], inputs[0] / inside
    earlier = cf.copy(target).state_dict()
    cf.blend([target, inputs[1]]).save(target, max_shard_size=800, overwrite=True)
    assert_within_contract(load(target), states, [0.5, 0.5])
    assert_identical(earlier, states[0])


def test_overwriting_a_link_leaves_what_it_points_to(inputs, tmp_path):
    (link := tmp_path / "link.safetensors").symlink_to(inputs[0] / "model.safetensors")
    cf.blend(inputs).save(link, overwrite=True)
    assert_identical(load(inputs[0]), state(0, shapes=SHAPES))


def test_two_outputs_cannot_share_a_path(inputs, tmp_path):
    with pytest.raises(ValueError, match="two outputs"):
        cf.Batch([cf.blend(inputs)] * 2).save([tmp_path / "x", tmp_path / "in0" / ".." / "x"])


@pytest.mark.filterwarnings("ignore:overwriting .* removes")
@pytest.mark.parametrize("name", ["out", "out.safetensors", "in0"])
def test_a_nan_half_way_leaves_nothing(name, inputs, tmp_path):
    broken = state(2, shapes=SHAPES)
    broken["t3"][7] = torch.nan
    before = tree(tmp_path)
    with pytest.raises(cf.NonFiniteError, match="t3"):
        cf.blend([inputs[0], broken]).save(tmp_path / name, max_shard_size=400, overwrite=True)
    assert tree(tmp_path) == before


def test_free_space_is_checked_first(inputs, tmp_path, monkeypatch):
    usage = namedtuple("usage", "total free")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(10**9, 3000))
    before = tree(tmp_path)
    with pytest.raises(OSError, match=r"needs 4\.\d kB, but .* has 3\.0 kB free"):
        cf.Batch([cf.blend(inputs)] * 2).save([tmp_path / "x", tmp_path / "y"])
    assert tree(tmp_path) == before


FILLS_UP = """
import resource, sys, ckpt_fast as cf
def fill_the_disk(done, total):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    cf.blend(sys.argv[1:3]).save(sys.argv[1], max_shard_size=400, overwrite=True, progress=fill_the_disk)
except cf.StorageError as error:
    print(error)
"""


def test_a_write_that_fails_half_way_keeps_the_old_checkpoint(inputs):
    before = tree(inputs[0])
    assert "File too large" in python(FILLS_UP, *inputs).stdout
    assert {k: v for k, v in tree(inputs[0]).items() if publish.STAGING not in k} == before


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 100), lambda path: os.utime(path, (1, 1))]
)
def test_an_input_that_changes_during_the_run(change, inputs, tmp_path):
    with pytest.raises(cf.ChangedError, match="in1"):
        cf.blend(inputs).save(
            tmp_path / "out",
            max_shard_size=400,
            progress=lambda *_: change(inputs[1] / "model.safetensors"),
        )
    assert sorted(os.listdir(tmp_path)) == ["in0", "in1"]


def test_ctrl_c_leaves_nothing(inputs, tmp_path, interruptible):
    with pytest.raises(KeyboardInterrupt):
        cf.blend(inputs).save(
            tmp_path / "out", progress=lambda *_: signal.raise_signal(signal.SIGINT)
        )
    assert sorted(os.listdir(tmp_path)) == ["in0", "in1"]


KILLED_AT_A_RENAME = """
import os, signal, sys
from ckpt_fast.cli.app import main
left = int(sys.argv.pop(1))
def count(event, _):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main()
"""


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_kill_leaves_a_new_output_whole_or_absent(name, inputs, tmp_path):
    command = ["blend", *inputs, "-o", tmp_path / name, "--max-shard-size", "800"]
    assert python(KILLED_AT_A_RENAME, 1, *command).returncode == -signal.SIGKILL
    assert not (tmp_path / name).exists()
    cli(*command)
    assert sorted(os.listdir(tmp_path)) == ["in0", "in1", name]
    assert_identical(load(tmp_path / name), cf.blend(inputs).state_dict())


def test_a_kill_at_any_rename_of_an_overwrite_loses_nothing(inputs, tmp_path):
    old, new = load(inputs[0]), cf.blend(inputs).state_dict()
    refusals = 0
    for renames in range(100):
        cf.copy(inputs[0]).save(out := tmp_path / f"out{renames}", max_shard_size=800)
        command = ["blend", out, inputs[1], "-o", out, "--max-shard-size", "800", "--force"]
        if python(KILLED_AT_A_RENAME, renames, *command).returncode == 0:
            break
        # What any other loader would see: the old checkpoint, or no index to load.
        if (out / "model.safetensors.index.json").exists():
            assert_identical(load(out), old)
        try:
            assert_identical(dict(cf.Checkpoint(out)), old)
        except cf.FormatError:
            refusals += 1
        cli(*command)
        assert_identical(load(out), new)
        assert len(tree(out)) == 4
    assert 4 < refusals < renames


def test_a_second_run_on_one_output_is_refused(inputs, tmp_path):
    def second_run(done, total):
        if done < total:
            errors.append(cli("blend", *inputs, "-o", tmp_path / "out", "--force", ok=False).stderr)

    errors = []
    cf.blend(inputs, [1, 0]).save(tmp_path / "out", max_shard_size=800, progress=second_run)
    assert "another run is writing" in errors[0]
    assert_identical(load(tmp_path / "out"), load(inputs[0]))


PEAK_MEMORY = """
import re, sys, ckpt_fast as cf
cf.blend(sys.argv[1:3]).save(sys.argv[3])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print("torch" in sys.modules, "scipy" in sys.modules)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's /proc")
def test_saving_streams_and_imports_no_torch(tmp_path):
    big = save(tmp_path / "a.safetensors", {"w": torch.ones(100_000_000, dtype=torch.bfloat16)})
    peak_kb, *imported = python(PEAK_MEMORY, big, big, tmp_path / "out").stdout.split()
    assert int(peak_kb) < 150_000
    assert imported == ["False", "False"]


def test_an_overwrite_leaves_an_adapter_and_says_what_loaders_may_still_use(inputs, tmp_path):
    out = save_model(tmp_path / "out", state(0), config={})
    save(out / "adapter_model.safetensors", state(0))
    with pytest.warns(
        cf.CheckpointWarning, match="not part of the new checkpoint.*\n  config.json"
    ):
        cf.blend([state(0)]).save(out, overwrite=True)
    assert sorted(tree(out)) == ["adapter_model.safetensors", "config.json", "model.safetensors"]


@pytest.mark.filterwarnings("ignore:read only 1 of the 2 shards")
def test_one_shard_cannot_replace_or_hide_its_set(inputs, tmp_path):
    cf.blend(inputs).save(out := tmp_path / "out", max_shard_size=800)
    before = tree(out)
    with pytest.raises(ValueError, match="would delete model-00002"):
        cf.copy(out / "model-00001-of-00002.safetensors").save(out, overwrite=True)
    with pytest.raises(FileExistsError, match="would hide the shards"):
        cf.blend(inputs).save(out / "model.safetensors")
    assert tree(out) == before
