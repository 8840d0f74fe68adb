"""An output's config is true of its weights."""

import json

import pytest
import torch

import ckpt_fast as cf
from tests.architectures import loaded, logits, make
from tests.helpers import E4M3, files_in, load, save, save_model
from tests.test_lora import adapted
from tests.tiny_models import llama

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear(*models, **fields):
    return cf.recipe(
        {"merge_method": "linear", "models": [*models], "parameters": {"weight": 1}, **fields}
    )


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
@pytest.mark.parametrize("order", [["tied", "untied"], ["untied", "tied"]])
@pytest.mark.parametrize("base", [None, "tied", "untied"])
def test_tying_follows_the_output_whatever_the_order(kind, order, base):
    for seed, name in enumerate(["tied", "untied"]):
        make(kind, seed + 1, tie_word_embeddings=name == "tied").save_pretrained(name)
    linear(*order, base_model=base).save("out")
    tied, untied, result = map(loaded, ["tied", "untied", "out"])
    assert torch.equal(result.lm_head.weight, (tied.lm_head.weight + untied.lm_head.weight) / 2)
    assert '"tie_word_embeddings": true' not in json.dumps(
        cf.Checkpoint("out").config.get("text_config")
    )


def test_a_stored_copy_of_a_tied_head_is_one_tensor_with_the_embedding(tmp_path):
    for seed, name in enumerate("ab"):
        (model := llama(seed, tied=True)).save_pretrained(name)
        save(
            tmp_path / name / "model.safetensors",
            {k: v.clone() for k, v in model.state_dict().items()},
        )
    cf.merge("dare_linear", ["b"], "a", weight=1, density=0.5).save("drawn")
    assert loaded("drawn").config.tie_word_embeddings
    assert "lm_head.weight" not in load(tmp_path / "drawn")
    cf.blend(["a", "b"], {"lm_head": [0, 1], "*": [1, 0]}).save("apart")
    assert not cf.Checkpoint("apart").config["tie_word_embeddings"]
    assert torch.equal(loaded("apart").lm_head.weight, loaded("b").lm_head.weight)


def test_an_adapter_on_the_head_unties_a_recipes_output():
    llama(0, tied=True).save_pretrained("base")
    expected = adapted(llama(0, tied=True), "adapter", 1, target_modules=["lm_head"])
    cf.recipe({"merge_method": "passthrough", "models": ["base+adapter"]}).save("out")
    torch.testing.assert_close(logits(loaded("out")), logits(expected))


@pytest.mark.parametrize("order", [1, -1])
def test_quantization_leaves_nested_configs_and_later_stages(order, tmp_path):
    scheme = {"quantization_config": {"quant_method": "fp8"}}
    codes = {"w.weight": torch.ones(4, 4).to(E4M3), "w.weight_scale": torch.tensor(2.0)}
    save_model(tmp_path / "q", codes, config={**scheme, "text_config": scheme, "dtype": "bfloat16"})
    save_model(
        tmp_path / "p", {"w.weight": torch.ones(4, 4).bfloat16()}, config={"dtype": "bfloat16"}
    )
    assert cf.copy("q").config == cf.Checkpoint("q").config
    with pytest.raises(cf.MismatchError, match="would cast without them"):
        cf.copy("q").save("out", dtype="bf16")
    for blend in (cf.blend([cf.copy("q"), "p"][::order]), linear(*"pq"[::order], base_model="q")):
        assert "quantization" not in json.dumps(blend.config)
        assert (blend.config["dtype"], blend["w.weight"][0, 0].item()) == ("bfloat16", 1.5)


@pytest.mark.parametrize("field", ["tokenizer_source", "chat_template"])
def test_a_chat_merge_stops(field, tmp_path):
    vocabulary = {"model": {"vocab": {"<s>": 1, "</s>": 2, "<end>": 7}}}
    for seed, (name, end) in enumerate([("base", "</s>"), ("chat", "<end>")]):
        llama(seed, eos_token_id=vocabulary["model"]["vocab"][end]).save_pretrained(name)
        settings = {"eos_token": end, "chat_template": "{{ hi }}" * seed}
        files_in(tmp_path / name, {"tokenizer.json": vocabulary, "tokenizer_config.json": settings})
    linear("base", "chat", **{field: "chat"}).save("out")
    stops = loaded("out").generation_config.eos_token_id
    assert stops == (7 if field == "tokenizer_source" else [2, 7])


def test_what_a_16_bit_model_keeps_in_fp32_stays_so(tmp_path):
    bias, router = "model.layers.0.gate.e_score_correction_bias", "model.layers.0.gate.weight"
    wide = {bias: torch.linspace(6.9, 7, 8), router: torch.randn(2, 32)}
    rest = {"model.layers.0.up.weight": torch.randn(64, 32).bfloat16()}
    vae = {"vae.up.0.weight": torch.randn(4, 4), "vae.out.bias": torch.randn(4)}
    save_model(tmp_path / "a", wide | rest | vae)
    cf.blend(["a", "a"]).save("saved", dtype="fp16")
    linear("a", "a", dtype="float16").save("recipe")
    for result in (load(tmp_path / "saved"), load(tmp_path / "recipe")):
        assert all(torch.equal(result[name], wide[name]) for name in wide)
        assert {result[name].dtype for name in rest | vae} == {torch.float16}
    in_fp32 = cf.copy("a").state_dict("fp32")
    for sources in (["a", in_fp32], [in_fp32, "a"]):
        cf.blend(sources).save("mixed", dtype="bf16", overwrite=True)
        assert torch.equal(load(tmp_path / "mixed")[bias], wide[bias])
    assert cf.copy("a").state_dict("fp16")[bias].dtype is torch.float16
    cf.copy(wide).save("all-fp32", dtype="bf16")
    assert {tensor.dtype for tensor in load(tmp_path / "all-fp32").values()} == {torch.bfloat16}


def test_a_tokenizers_model_leaves_no_stale_id_and_drops_no_head(tmp_path):
    for seed, (name, size) in enumerate([("large", 65), ("small", 64)]):
        llama(
            seed, tied=bool(seed), vocabulary=size, pad_token_id=None if seed else 64
        ).save_pretrained(name)
        files_in(
            tmp_path / name,
            {"tokenizer.json": {"model": {"vocab": {str(i): i for i in range(64)}}}},
        )
    config = json.loads((tmp_path / "small/config.json").read_text())
    files_in(
        tmp_path / "small",
        {"config.json": {k: v for k, v in config.items() if k != "pad_token_id"}},
    )
    linear("large", "small", tokenizer_source="small").save("out")
    expected = (loaded("large").lm_head.weight[:64] + loaded("small").lm_head.weight) / 2
    assert torch.equal(loaded("out").lm_head.weight, expected)
