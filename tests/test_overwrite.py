"""An overwrite touches only what it must, says what it removes, and is never applied twice."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.storage import publish
from tests.helpers import cli, files_in, load, notes_of, python, save, save_model, tree
from tests.test_writer import KILLED_AT_A_RENAME

WEIGHTS = "diffusion_pytorch_model.safetensors"


def filled(value):
    return {f"t{i}": torch.full((100,), float(value)) for i in range(2)}


def value_of(folder):
    [value] = {x for tensor in load(folder).values() for x in tensor.tolist()}
    return value


def pipeline(folder, value):
    for part in ("unet", "vae"):
        save(folder / part / WEIGHTS, filled(value))
    return files_in(
        folder, {"model_index.json": {p: ["diffusers", "Net"] for p in ("unet", "vae")}}
    )


@pytest.fixture
def linked(tmp_path):
    """A fine-tune whose VAE is a link to that of its base."""
    pipeline(tmp_path / "base", 1)
    shutil.rmtree(pipeline(tmp_path / "tuned", 2) / "vae")
    (tmp_path / "tuned" / "vae").symlink_to("../base/vae")
    return tmp_path / "tuned", tmp_path / "base", pipeline(tmp_path / "other", 5)


def test_a_linked_component_is_replaced_and_not_followed(linked):
    tuned, base, other = linked
    before = tree(base)
    assert "links with folders" in notes_of(cf.blend([tuned, other]).save, tuned, overwrite=True)
    assert (tree(base), value_of(tuned / "vae"), (tuned / "vae").is_symlink()) == (before, 3, False)


def test_components_that_the_new_model_lacks_stay(linked, tmp_path):
    tuned, base, _ = linked
    before = tree(base)
    said = notes_of(cf.copy(save_model(tmp_path / "a", filled(0))).save, tuned, overwrite=True)
    assert said.endswith("new model:\n  model_index.json")
    assert (tree(base), value_of(tuned / "unet"), (tuned / "vae").is_symlink()) == (before, 2, True)


def test_restoring_a_killed_overwrite_brings_a_link_back(linked):
    tuned, base, other = linked
    before, interrupted = tree(base), 0
    for renames in range(3, 20):
        if not python(
            KILLED_AT_A_RENAME, renames, "blend", tuned, other, "-o", tuned, "-f"
        ).returncode:
            break
        interrupted += 1
        cf.restore(tuned)
        assert (os.readlink(tuned / "vae"), value_of(tuned / "unet")) == ("../base/vae", 2)
    assert (tree(base), value_of(tuned / "vae")) == (before, 3)
    assert interrupted >= 5


def test_an_output_that_is_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (link := tmp_path / "out").symlink_to("disk")
    cf.blend([filled(1)]).save(link)
    cf.blend([filled(2)]).save(f"{link}/", overwrite=True)
    assert (link.is_symlink(), value_of(tmp_path / "disk")) == (True, 2)
    assert "is a link" in notes_of(cf.blend([filled(3)]).save, link, overwrite=True)
    assert (link.is_symlink(), value_of(link), value_of(tmp_path / "disk")) == (False, 3, 2)


OLD = {
    "config.json": {"model_type": "old"},
    "generation_config.json": {"eos_token_id": 1},
    "hf_quant_config.json": {},
    "processor_config.json": {"image_processor": {"size": 1}},
    "tokenizer.json": {},
    "tokenizer.model": "old",
    "special_tokens_map.json": {},
    "chat_template.jinja": "old",
    "additional_chat_templates/tools.jinja": "old",
    "README.md": "mine",
    "eval.py": "mine",
}
TEMPLATES = ["additional_chat_templates/tools.jinja", "chat_template.jinja"]


@pytest.mark.parametrize(
    ("brought", "removed"),
    [
        ({"config.json": OLD["config.json"], "tokenizer_config.json": {}}, []),
        ({"config.json": {"model_type": "new"}}, ["generation_config.json"]),
        ({"preprocessor_config.json": {"size": 2}}, ["processor_config.json"]),
        ({"tokenizer_config.json": {"chat_template": "new"}}, TEMPLATES),
        (
            {"tokenizer.json": {"new": 1}},
            [*TEMPLATES, "special_tokens_map.json", "tokenizer.model"],
        ),
    ],
)
def test_only_what_would_conflict_is_removed_and_each_is_named(brought, removed, tmp_path):
    out = files_in(save_model(tmp_path / "out", filled(1)), OLD)
    save(out / "model.fp16.safetensors", filled(1))
    before = tree(out)
    new = files_in(save_model(tmp_path / "new", filled(2)), {**brought, "README.md": "theirs"})
    said = notes_of(cf.copy(new).save, out, overwrite=True)
    gone = sorted(set(before) - set(tree(out)))
    assert gone == sorted([*removed, "hf_quant_config.json"])
    assert all(f"\n  {name}" in said for name in [*gone, "model.fp16.safetensors"])
    assert [(out / name).read_text() for name in ("README.md", "eval.py")] == ["mine"] * 2


def test_a_linked_folder_of_old_templates_goes_as_a_link(tmp_path):
    out, shared = (
        save_model(tmp_path / "out", filled(1)),
        files_in(tmp_path / "t", {"a.jinja": "x"}),
    )
    (out / "additional_chat_templates").symlink_to(shared)
    new = files_in(save_model(tmp_path / "new", filled(2)), {"chat_template.jinja": "new"})
    assert "additional_chat_templates" in notes_of(cf.copy(new).save, out, overwrite=True)
    assert sorted(os.listdir(out)) == ["chat_template.jinja", "model.safetensors"]
    assert os.listdir(shared) == ["a.jinja"]


def adapter_in(folder, value=1):
    factors = {f"base_model.model.fc.lora_{x}.weight": torch.full((2, 2), value / 1) for x in "AB"}
    save(folder / "adapter_model.safetensors", factors)
    return files_in(folder, {"adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2}})


@pytest.mark.parametrize("beside_the_base", [False, True])
def test_an_adapter_is_not_baked_into_a_folder_where_it_would_apply_again(
    beside_the_base, tmp_path
):
    base = save(tmp_path / "a" / "model.safetensors", {"fc.weight": torch.ones(2, 2)})
    adapter = adapter_in(tmp_path / ("a" if beside_the_base else "b"))
    before = tree(tmp_path)
    with pytest.raises(FileExistsError, match="apply on top of the new model"):
        cf.lora(base, [adapter / "adapter_model.safetensors"]).save(adapter, overwrite=True)
    assert tree(tmp_path) == before


def test_an_adapter_leaves_the_files_of_the_model_beside_it(tmp_path):
    out = files_in(save_model(tmp_path / "out", filled(1)), OLD)
    before = tree(out)
    adapter = files_in(adapter_in(tmp_path / "adapter"), {"tokenizer.json": {"other": 1}})
    with pytest.raises(FileExistsError, match="files of the model.*\n  tokenizer.json"):
        cf.copy(adapter).save(out, overwrite=True)
    notes_of(cf.copy(files_in(adapter, {"tokenizer.json": {}})).save, out, overwrite=True)
    assert before.items() < tree(out).items()


def test_new_weights_that_a_loader_would_pass_over(tmp_path):
    out = save_model(tmp_path / "out", filled(1), config={"transformers_weights": "w.safetensors"})
    with pytest.raises(FileExistsError, match="sends loaders to 'w.safetensors'"):
        cf.copy(filled(2)).save(out, overwrite=True)
    assert "takes model.safetensors" in notes_of(cf.copy(filled(2)).save, out / "pytorch_model.bin")


def test_shards_of_any_name_go_with_their_index(tmp_path):
    index = {"weight_map": {"t0": "mtp.safetensors"}}
    out = files_in(tmp_path / "out", {"model.safetensors.index.json": index})
    save(out / "mtp.safetensors", filled(1))
    assert "mtp.safetensors" in notes_of(cf.blend([filled(2)]).save, out, overwrite=True)
    assert os.listdir(out) == ["model.safetensors"]


def test_a_folder_with_no_checkpoint_loses_nothing(tmp_path):
    source = save_model(tmp_path / "a", filled(1), config={"model_type": "x"}, tokenizer={})
    mine = {
        "config.json": "mine",
        "modules.json": "mine",
        "tokenizer.json": {},
        "tokenizer.model": "x",
    }
    home = files_in(tmp_path / "home", mine)
    save(home / "downloaded.safetensors", filled(0))
    before = tree(home)
    with pytest.raises(FileExistsError, match="holds no checkpoint.*:\n  config.json\nWrite"):
        cf.copy(source).save(home, overwrite=True)
    assert tree(home) == before
    (home / "config.json").unlink()
    cf.copy(source).save(home, overwrite=True)
    assert set(tree(home)) == {*before, "model.safetensors"}


def test_the_hub_cache_is_never_written(tmp_path):
    snapshot = save_model(tmp_path / "models--org--name" / "snapshots" / "abc", filled(1))
    (tmp_path / "link").symlink_to(snapshot)
    before = tree(tmp_path)
    for path in (
        snapshot,
        snapshot / "model.safetensors",
        tmp_path / "link" / "new",
        f"{tmp_path}/link/",
    ):
        with pytest.raises(ValueError, match="Hugging Face cache"):
            cf.blend([filled(2)]).save(path, overwrite=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("url", ["s3://bucket/x.pt", "gs:/bucket/x.pt", "simplecache::s3://b/x.pt"])
def test_a_url_is_never_a_local_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (
        # pathlib makes one slash of the two.
        lambda path: cf.blend([filled(1)]).save(Path(path)),
        lambda path: cf.Checkpoint(Path(path)),
        lambda path: cf.average(Path(path)),
        cf.recipe,
        lambda path: cf.save_with_checksum({}, path),
        lambda path: cf.save_bnn(torch.nn.Linear(1, 1), path),
        lambda path: cf.export_top_layers_to_csv([], path),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            use(url)
    assert not os.listdir()


def test_a_path_through_a_missing_folder_makes_no_such_folder(tmp_path):
    cf.blend([filled(1)]).save(tmp_path / "x" / "y" / "..")
    assert sorted(tree(tmp_path)) == ["x", "x/model.safetensors"]


SIGNALLED_WHILE_TIDYING = """
import os, signal, sys
from ckpt_fast.cli.app import main
number, output = int(sys.argv.pop(1)), sys.argv[-1]
def send(event, arguments):
    staged = os.path.join(output, ".ckpt-fast-partial") if os.path.isdir(output) else os.path.join(
        os.path.dirname(output), f".{os.path.basename(output)}.ckpt-fast-partial")
    if event == "shutil.rmtree" and os.path.exists(staged + "/publishing"):
        os.kill(os.getpid(), number)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(send)
main()
"""


@pytest.mark.parametrize("inside", ["", "model.safetensors"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_in_place_blend_is_applied_once(stop, inside, tmp_path):
    model, other = save_model(tmp_path / "m", filled(0)), save_model(tmp_path / "b", filled(8))
    command = ["blend", model / inside, other, "--force", "-o", model / inside]
    stopped = python(SIGNALLED_WHILE_TIDYING, int(stop), *command)
    assert stopped.returncode == (-stop if stop == signal.SIGKILL else 0)
    if stopped.returncode:
        assert "wrote" in cli(*command).stdout
    assert (value_of(model), os.listdir(model)) == (4, ["model.safetensors"])
    cli(*command)  # this time it is meant
    assert value_of(model) == 6


def test_another_blend_after_such_a_kill_is_carried_out(tmp_path):
    model, other = save_model(tmp_path / "m", filled(0)), save_model(tmp_path / "b", filled(8))
    python(SIGNALLED_WHILE_TIDYING, 9, "blend", model, other, "--force", "-o", model)
    cli("blend", model, other, "--weights", "0.25,0.75", "--force", "-o", model)
    assert value_of(model) == 7


def test_a_blend_into_the_file_that_its_input_links_to_is_applied_once(tmp_path):
    model, other = (save(tmp_path / f"{k}.safetensors", filled(k)) for k in (0, 8))
    (link := tmp_path / "link.safetensors").symlink_to(model)
    command = ["blend", link, other, "--force", "-o", model]
    assert python(SIGNALLED_WHILE_TIDYING, 9, *command).returncode
    cli(*command)
    assert value_of(model) == 4


def test_another_key_after_such_a_kill_is_carried_out(tmp_path):
    torch.save({"model": filled(1), "ema": filled(2)}, source := tmp_path / "a.pt")
    command = ["convert", source, "--force", "-o", save_model(tmp_path / "out", filled(0))]
    assert python(SIGNALLED_WHILE_TIDYING, 9, command[0], "--key", "model", *command[1:]).returncode
    cli(*command, "--key", "ema")
    assert value_of(tmp_path / "out") == 2


def test_a_closed_pipe_does_not_fail_a_finished_run(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    source, out = save_model(tmp_path / "a", filled(1)), tmp_path / "out"
    subprocess.run(
        [sys.executable, "-m", "ckpt_fast", "convert", source, "-o", out], stdout=writer, check=True
    )
    os.close(writer)
    assert value_of(out) == 1


def test_ctrl_c_among_the_renames_comes_too_late(tmp_path, monkeypatch, interruptible):
    model, move = save_model(tmp_path / "m", filled(0)), publish.move
    monkeypatch.setattr(publish, "move", lambda *a: (signal.raise_signal(signal.SIGINT), move(*a)))
    cf.blend([model, filled(8)]).save(model, overwrite=True)
    assert (value_of(model), signal.getsignal(signal.SIGINT)) == (4, signal.default_int_handler)


def test_what_a_stopped_run_left_is_named_and_in_time_removed(tmp_path):
    source = save_model(tmp_path / "a", filled(1))
    python(
        KILLED_AT_A_RENAME, 1, "convert", source, "-o", tmp_path / "x", "--max-shard-size", "400"
    )
    (left,) = tmp_path.glob(f".x{publish.STAGING}")
    assert "stays for 7 days" in notes_of(cf.copy(source).save, tmp_path / "y")
    for path in left.rglob("*"):
        os.utime(path, (0, time.time() - 8 * 86400))
    assert "is removed" in notes_of(cf.copy(source).save, tmp_path / "z")
    assert sorted(os.listdir(tmp_path)) == ["a", "y", "z"]


def test_a_running_save_is_not_taken_for_a_stopped_one(tmp_path):
    def save_beside(done, total):
        if not (tmp_path / "y").exists():
            cf.blend([filled(2)]).save(tmp_path / "y")

    cf.blend([filled(1)]).save(tmp_path / "x", max_shard_size=400, progress=save_beside)
    assert [value_of(tmp_path / name) for name in "xy"] == [1, 2]


def test_more_outputs_than_descriptors(tmp_path):
    inputs = [save_model(tmp_path / f"in{k}", filled(k)) for k in range(2)]
    cli(
        *("interpolate", *inputs, "--steps", 201, "-o", tmp_path / "out" / "{i}"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert (len(os.listdir(tmp_path / "out")), value_of(tmp_path / "out" / "100")) == (201, 0.5)


FAILS_AT_CLOSE = """
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
extern "C" int close(int descriptor) {
  char link[64], path[4096] = {};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  // Python writes the header in order, and the engine writes the rest by position.
  const bool ours = readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/work/") &&
                    (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY &&
                    lseek(descriptor, 0, SEEK_CUR) == 0;
  const int result = ((int (*)(int))dlsym(RTLD_NEXT, "close"))(descriptor);
  return ours ? errno = EDQUOT, -1 : result;
}
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="reads Linux's /proc")
def test_a_write_that_fails_at_close_publishes_nothing(tmp_path):
    shim = tmp_path / "shim.so"
    compiler = ["c++", "-xc++", "-shared", "-fPIC", "-", "-o", shim, "-ldl"]
    subprocess.run(compiler, input=FAILS_AT_CLOSE, text=True, check=True)
    source, environment = (
        save_model(tmp_path / "a", filled(1)),
        {**os.environ, "LD_PRELOAD": str(shim)},
    )
    assert (
        "quota" in cli("convert", source, "-o", tmp_path / "out", ok=False, env=environment).stderr
    )
    assert sorted(os.listdir(tmp_path)) == ["a", "shim.so"]
