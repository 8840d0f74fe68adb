"""Which files of a model's directory are read, which are copied, and that the rest are named."""

import json
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open

import ckpt_fast as cf
from ckpt_fast.formats import side_files
from tests.helpers import assert_identical, files_in, notes_of, save, save_model, state, tree
from tests.tiny_models import llama, load_causal, logits

ONE = {"w": torch.ones(4)}


def test_small_files_go_unless_they_are_known_not_to_belong(tmp_path):
    wanted = [
        "emoji.json",
        "prophetnet.tokenizer",
        "custom_st.py",
        "qformer_tokenizer/tokenizer.json",
    ]
    wanted += ["README.md", "scheduler.py", "assets/voices/list.txt"]
    wanted += ["selected_tags.csv", "sampler.json", "modeling_secret.py", "speaker_stats.npy"]
    unwanted = ["train.log", "trainer_state.json", "runs/x/events.out.tfevents.1", "data.jsonl"]
    unwanted += [".git/config", ".env", "hf_token", "deploy.pem", "credentials.json", "tf_model.h5"]
    unwanted += ["checkpoint-9/config.json", "onnx/config.json", "mergekit_config.yml", "scaler.pt"]
    unwanted += ["log.txt", "metrics.csv", "wandb_key.txt", "optim.pt", "activations.npy"]
    source = files_in(
        save_model(tmp_path / "a", ONE, config={}), dict.fromkeys(wanted + unwanted, "x")
    )
    files_in(source, {"launch.sh": f"export HF_TOKEN=hf_{'a' * 34}", "spk_dict.pt": "x"})
    files_in(source, {"secret_config.json": {}, "run_config.json": {"wandb_api_key": "a1" * 20}})
    (source / "notes.txt").symlink_to(".env")
    (source / "corpus.txt").write_bytes(bytes(side_files.SMALL_BYTES + 1))
    (source / "elsewhere").symlink_to(files_in(tmp_path / "private", {"diary.txt": "x"}))
    said = notes_of(lambda: cf.blend([source]).save(tmp_path / "out"))
    copied = {name for name, content in tree(tmp_path / "out").items() if content is not None}
    assert copied == {*wanted, "spk_dict.pt", "config.json", "model.safetensors"}
    assert all(name in said for name in ("corpus.txt", "launch.sh", "spk_dict.pt"))


def test_a_token_that_transformers_left_in_a_config_is_not_copied(tmp_path):
    settings = {"use_auth_token": f"hf_{'a' * 34}", "size": 1}
    source = files_in(
        save_model(tmp_path / "a", ONE, config=settings), {"tokenizer_config.json": settings}
    )
    files_in(source, {"modeling.py": "api_key = settings_from_the_environment.key"})
    assert "token in config.json" in notes_of(cf.copy(source).save, out := tmp_path / "out")
    for name in ("config.json", "tokenizer_config.json"):
        assert json.loads((out / name).read_text()) == {"use_auth_token": "", "size": 1}
    assert (out / "modeling.py").exists()


def test_weights_among_the_training_state_are_named():
    content = {"state_dict": ONE, "callbacks": {"EMA": {"ema_weights": ONE}}, "scheduler": ONE}
    assert notes_of(cf.Checkpoint, content).endswith("out:\n  callbacks.EMA.ema_weights")


def test_a_checkpoint_among_other_things_brings_only_what_describes_a_model(tmp_path):
    downloads = files_in(save_model(tmp_path / "a", ONE), {"letter.txt": "x", "vocab.txt": "x"})
    cf.copy(downloads / "model.safetensors").save(tmp_path / "out")
    assert sorted(tree(tmp_path / "out")) == ["model.safetensors", "vocab.txt"]


def test_a_model_beside_an_adapter_under_another_name_still_loads(tmp_path):
    from peft import LoraConfig, get_peft_model

    source = tmp_path / "a"
    llama(1).save_pretrained(source)
    get_peft_model(llama(1), LoraConfig(target_modules=["q_proj"])).save_pretrained(source)
    (source / "model.safetensors").rename(source / "weights.safetensors")
    config = json.loads((source / "config.json").read_text())
    files_in(source, {"config.json": {**config, "transformers_weights": "weights.safetensors"}})
    assert "adapter_model.safetensors" in notes_of(
        lambda: cf.blend([source]).save(tmp_path / "out")
    )
    assert torch.equal(logits(load_causal(tmp_path / "out")), logits(llama(1)))


def test_mlx_keeps_its_tag(tmp_path):
    source = save(tmp_path / "a.safetensors", ONE, {"format": "mlx"})
    cf.blend([source, source]).save(out := tmp_path / "out.safetensors")
    assert safe_open(out, "pt").metadata()["format"] == "mlx"


def test_the_weights_are_those_that_a_loader_takes_and_others_are_named(tmp_path):
    torch.save(ONE, tmp_path / "pytorch_model.bin")
    others = [
        "value_head.safetensors",
        "model_ema.safetensors",
        "speech_tokenizer/model.safetensors",
    ]
    for name in [*others, "checkpoint-1/model.safetensors", "consolidated.safetensors"]:
        save(tmp_path / name, {"other": torch.ones(1)})
    torch.save(ONE, tmp_path / "projector.bin")
    named = [
        "model_ema.safetensors",
        "projector.bin",
        "value_head.safetensors",
        "speech_tokenizer/",
    ]
    assert notes_of(cf.Checkpoint, tmp_path).split("\n  ")[1:] == named
    with pytest.warns(cf.CheckpointWarning, match="did not read"):
        assert list(cf.Checkpoint(tmp_path)) == ["w"]


def test_part_of_a_set_of_shards_is_noted_except_by_the_drop_ins(tmp_path):
    cf.blend([state(0)]).save(tmp_path, max_shard_size=500)
    first, second, *rest = shards = sorted(tmp_path.glob("*.safetensors"))
    assert f"only 1 of the {len(shards)} shards" in notes_of(cf.copy, first)
    assert f"only 2 of the {len(shards)} shards" in notes_of(cf.blend, [[first, second]])
    assert rest
    assert not notes_of(cf.Checkpoint, shards) + notes_of(cf.load_state_dict, first)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("key", [None, "model"])
def test_weights_in_other_forms_are_named(key, in_file, tmp_path):
    weights = {
        **state(0),
        "fc._packed_params": (torch.ones(2, 2), torch.ones(2)),
        "table": np.ones(3),
    }
    content = {"model": weights, "teacher": {"w": np.ones(3)}, "epoch": 3, "loss": np.float64(0.5)}
    content["optimizer"] = {"state": [np.ones(3)]}
    torch.save(content, tmp_path / "a.pt")
    said = notes_of(cf.Checkpoint, tmp_path / "a.pt" if in_file else content, key)
    expected = {"model.fc._packed_params", "model.table", *["teacher"] * (key is None)}
    assert set(said.partition("left out:")[2].split()) == expected


def pipeline(folder, prediction, scale):
    index = {name: ["diffusers", "Net"] for name in ("vae", "scheduler")}
    settings = {
        "layers": [2, 5, 8],
        "pair": [0.5, 1.0],
        "modes": ["fast", "slow"],
        "absent": [None, None],
    }
    save(folder / "vae" / "diffusion_pytorch_model.safetensors", ONE)
    return files_in(
        folder,
        {
            "model_index.json": {**index, **settings},
            "scheduler/scheduler_config.json": {"beta_schedule": "linear", **prediction},
            "vae/config.json": {"scaling_factor": scale, "_diffusers_version": str(scale)},
        },
    )


def test_the_configs_of_a_pipelines_components_are_compared(tmp_path):
    a = pipeline(tmp_path / "a", {}, 0.18)
    b = pipeline(tmp_path / "b", {"prediction_type": "v_prediction"}, 0.13)
    assert notes_of(cf.blend, [a, b]).splitlines()[1:] == [
        "  vae/config.json scaling_factor: 0.18 against 0.13",
        "  scheduler/scheduler_config.json prediction_type: 'epsilon' against 'v_prediction'",
    ]


@pytest.mark.parametrize(
    ("count", "length"), [(60, 16), (200, 64), (400, 100), (400, 256), (200, 768)]
)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_torch_file_that_was_zipped_again(count, length, reverse, tmp_path):
    tensors = {f"l{i}.w": torch.full((length,), float(i)) for i in range(count)}
    torch.save(
        {**tensors, "none": torch.ones(0), "last": torch.ones(1)}, original := tmp_path / "a.pt"
    )
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist()[:: -1 if reverse else 1]:
            new.writestr(name, old.read(name))
    assert_identical(cf.copy(tmp_path / "b.pt").state_dict(), torch.load(original))


def test_a_torch_file_with_no_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state(0), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(dict(cf.Checkpoint(tmp_path / "a.pt")), state(0))


def test_a_strided_tensor_where_there_is_no_mmap(tmp_path, monkeypatch):
    def no_mmap(*_):
        raise RuntimeError("unable to mmap 4096 bytes from file: No such device (19)")

    torch.save(tensors := {"w": torch.arange(6.0).view(2, 3).T, **state(0)}, tmp_path / "a.pt")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", no_mmap)
    assert_identical(cf.copy(tmp_path / "a.pt").state_dict(), tensors)
    assert_identical(cf.load_state_dict(tmp_path / "a.pt", mmap=True), tensors)
