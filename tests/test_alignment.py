"""Checkpoints that differ in names, heads, vocabularies and quantization."""

import json

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import (
    E4M3,
    assert_identical,
    assert_within_contract,
    cli,
    load,
    save_model,
    state,
)
from tests.tiny_models import llama, load_causal, logits, perturbed

BODY = {"embed.weight": (6, 2), "layers.0.norm.weight": (2,), "layers.0.norm.bias": (2,)}


def renamed(tensors, rename):
    return {rename(name): tensor for name, tensor in tensors.items()}


def noted(pattern):
    return pytest.warns(cf.CheckpointWarning, match=pattern)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "model.{}".format,
        "bert.{}".format,
        "module._orig_mod.model.bert.{}".format,
        lambda name: name.replace("0.", "0._orig_mod."),
        lambda name: (
            "bert." + name.replace("norm.weight", "norm.gamma").replace("norm.bias", "norm.beta")
        ),
    ],
)
def test_renamed_tensors_are_matched_and_reported(rename):
    a, b = state(0, shapes=BODY), state(1, shapes=BODY)
    expected = cf.blend([a, b]).state_dict()
    with noted(r"matched \d tensors of input 1"):
        assert_identical(cf.blend([a, renamed(b, rename)]).state_dict(), expected)
    with noted("by another name"):
        assert_identical(cf.blend([renamed(a, rename), b]).state_dict(), renamed(expected, rename))


def test_a_wrapper_around_a_model_with_a_base_prefix():
    plain = llama(0, layers=1).state_dict()
    with noted("'model.lm_head.weight' as 'lm_head.weight'|'model.model"):
        assert_identical(cf.blend([plain, renamed(plain, "model.{}".format)]).state_dict(), plain)


def test_ambiguous_or_different_prefixes_are_errors():
    a = state(0, shapes=BODY)
    both = {**renamed(a, "student.{}".format), **renamed(a, "teacher.{}".format)}
    with pytest.raises(cf.MismatchError, match=r"match both 'student\.' and 'teacher\.'"):
        cf.blend([a, both], like=a)
    with pytest.raises(cf.MismatchError, match="but not in"):
        cf.blend([renamed(a, "encoder.{}".format), renamed(a, "decoder.{}".format)])


def test_like_keeps_its_own_and_reports_the_rest(device):
    a = {**state(0, shapes=BODY), "classifier": torch.ones(2, 2), "pooler": torch.ones(1)}
    b = {**state(1, shapes=BODY), "classifier": torch.ones(3, 2).half(), "own": torch.arange(2)}
    with pytest.warns(cf.CheckpointWarning):
        blend = cf.blend([a, b], [0.9, 0.1], like=b)
    left_out, kept = blend.notes
    assert ("pooler" in left_out, "classifier" in kept, "own" in kept) == (True,) * 3
    body = cf.blend([state(0, shapes=BODY), state(1, shapes=BODY)], [0.9, 0.1]).state_dict()
    assert_identical(blend.state_dict(device=device), {**b, **body})
    with pytest.raises(cf.MismatchError, match="no tensor that is also in every input"):
        cf.blend([a], like={"other": torch.ones(1)})


def with_vocabulary(folder, seed, tokens):
    shapes = {"embed.weight": (len(tokens), 2), "head.bias": (len(tokens),)}
    vocabulary = {"model": {"vocab": {token: index for index, token in enumerate(tokens)}}}
    return save_model(folder, state(seed, shapes=shapes), tokenizer=vocabulary)


def test_vocabularies_of_different_size(tmp_path, device):
    small, large = (with_vocabulary(tmp_path / t, k, t) for k, t in enumerate(["abc", "abcde"]))
    with pytest.raises(
        cf.MismatchError, match=r"embed\.weight  float32 \[3, 2\] against float32 \[5, 2\]"
    ):
        cf.blend([small, large])
    shared = {name: tensor[:3] for name, tensor in load(large).items()}
    with noted("3 of the 5 rows"):
        cf.blend([small, large], like=large).save(tmp_path / "out", device=device)
    result = load(tmp_path / "out")
    assert_within_contract(
        {name: x[:3] for name, x in result.items()}, [load(small), shared], [0.5, 0.5]
    )
    assert all(torch.equal(result[name][3:], load(large)[name][3:]) for name in result)
    assert_within_contract(
        cf.blend([small, large], like=small).state_dict(), [load(small), shared], [0.5, 0.5]
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_tied_head_blended_with_an_untied_one(order, tmp_path):
    def value(x):
        return torch.full((4, 2), float(x))

    tied = save_model(tmp_path / "a", {"embed": value(1)}, config={"tie_word_embeddings": True})
    untied = save_model(
        tmp_path / "b",
        {"embed": value(3), "lm_head": value(5)},
        config={"tie_word_embeddings": False},
    )
    cli("blend", *[tied, untied][::order], "-o", tmp_path / "out")
    assert_identical(load(tmp_path / "out"), {"embed": value(2), "lm_head": value(3)})
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


def test_tied_and_untied_models_load_in_transformers(tmp_path):
    models = llama(1, tied=True), llama(2), llama(3, tied=True)
    for index, model in enumerate(models):
        model.save_pretrained(tmp_path / str(index))
    with noted("head is untied"):
        cf.blend([tmp_path / "0", tmp_path / "1"]).save(tmp_path / "untied", max_shard_size="40kB")
    assert_within_contract(
        load_causal(tmp_path / "untied").state_dict(),
        [m.state_dict() for m in models[:2]],
        [0.5] * 2,
    )
    for index, sources in enumerate([[tmp_path / "0", models[2]], [models[2], tmp_path / "0"]]):
        cf.blend(sources).save(tmp_path / f"tied{index}", "bf16")
        loaded = load_causal(tmp_path / f"tied{index}")
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight, loaded.dtype) == (
            True,
            torch.bfloat16,
        )
    cf.copy(tmp_path / "0").into(target := llama(4))
    assert torch.equal(logits(target), logits(models[0]))


def test_different_weights_for_tied_names_untie_them(tmp_path):
    a, b = llama(1, tied=True), llama(2, tied=True)
    cf.blend([a, b], {"lm_head": [0, 1], "*": [1, 0]}).save(tmp_path)
    assert_identical(
        load_causal(tmp_path).state_dict(), {**a.state_dict(), "lm_head.weight": b.lm_head.weight}
    )


@pytest.mark.parametrize(
    ("name", "scale_shape", "block"),
    [
        ("weight_scale", (), (200, 300)),
        ("scale_weight", (1,), (200, 300)),
        ("weight_scale", (200, 1), (1, 300)),
        ("weight_scale", (200,), (1, 300)),
        ("weight_scale_inv", (2, 3), (128, 128)),
        ("weight_scale", (200, 6), (1, 50)),
    ],
)
def test_fp8_weights_are_blended_as_their_scaled_values(name, scale_shape, block, tmp_path, device):
    folders, values = [], []
    sizes = {"weight_block_size": [128, 128]} if name.endswith("inv") else {}
    for k in range(2):
        weight, scale = state(k, E4M3, {"w": (200, 300)})["w"], torch.rand(scale_shape) + k
        tensors = {
            "fc.weight": weight,
            f"fc.{name}": scale,
            "fc.input_scale": torch.ones(()),
            "norm": torch.ones(2),
        }
        config = {"quantization_config": {"quant_method": "fp8", **sizes}, "dtype": "float16"}
        folders.append(save_model(tmp_path / str(k), tensors, config=config))
        grid = (
            scale.reshape(-(-200 // block[0]), -1)
            .repeat_interleave(block[0], 0)
            .repeat_interleave(block[1], 1)
        )
        values.append({"fc.weight": weight.float() * grid[:200, :300], "norm": torch.ones(2)})
    with noted("through their scales"):
        cf.blend(folders, [0.3, 0.7]).save(tmp_path / "out", device=device, memory="1MB")
    assert load(tmp_path / "out")["fc.weight"].dtype is torch.bfloat16
    assert_within_contract(load(tmp_path / "out"), values, [0.3, 0.7])
    assert config_of(tmp_path / "out") == {"dtype": "bfloat16"}
    with pytest.raises(cf.MismatchError, match="must not be blended separately"):
        cf.neighbor_interpolate_states(folders, 0.7, "cpu", torch.bfloat16)


def test_scaled_values_are_right_wherever_a_window_starts(tmp_path):
    weight, scale = state(0, E4M3, {"w": (900, 1001)})["w"], torch.rand(8, 8)
    with noted("through their scales"):
        cf.blend([{"weight": weight, "weight_scale_inv": scale}]).save(
            tmp_path, "fp32", memory="1MB"
        )
    grid = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:900, :1001]
    assert_identical(load(tmp_path), {"weight": weight.float() * grid})


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {"fc.weight": torch.ones(4, 4).to(E4M3), "fc.weight_scale": torch.ones(3)},
            "cannot tell how",
        ),
        ({"fc.weight": torch.ones(4, 4).to(E4M3), "fc.my_scale": torch.ones(1)}, "cannot tell how"),
        ({"fc.qweight": torch.ones(4, 4).int(), "fc.scales": torch.ones(4)}, "is quantized"),
        ({"fc.weight": torch.ones(4, 4).char(), "fc.SCB": torch.ones(4)}, "is quantized"),
        ({"fc.weight": torch.ones(8, 1).byte(), "fc.weight.absmax": torch.ones(1)}, "is quantized"),
        ({"fc.weight": torch.ones(4, 4).char(), "fc.weight_scale": torch.ones(4)}, "is quantized"),
    ],
)
def test_other_quantized_layouts_are_refused_but_can_be_copied(tensors, message):
    with pytest.raises(cf.MismatchError, match=message):
        cf.blend([tensors, tensors])
    assert_identical(cf.copy(tensors).state_dict(), tensors)


def test_adapters_are_refused_unless_factors_is_given():
    adapters = [{"q.lora_A.weight": torch.full((1, 1), float(k))} for k in (1, 3)]
    for combine in (cf.blend, cf.Curve, cf.average):
        with pytest.raises(cf.MismatchError, match=r"combine_adapters.*factors=True \(--factors\)"):
            combine(adapters)
    assert cf.blend(adapters, factors=True).state_dict()["q.lora_A.weight"] == 2


def test_weights_by_name_and_depth(tmp_path):
    names = [
        "embed",
        *(f"layers.{i}.{part}.w" for i in (0, 1, 2, 10) for part in ("attn", "mlp")),
        "solo.0.w",
    ]
    a, b = (
        save_model(tmp_path / str(k), {name: torch.tensor(10.0 * k) for name in names})
        for k in range(2)
    )
    expected = dict(zip(names, [0, 0, 3, 1, 3, 2, 3, 10, 3, 0]))
    cli(
        "blend",
        a,
        b,
        "--weights",
        "1:0,0:1",
        "--weights-for",
        "layers.*.mlp=.7,.3",
        "-o",
        tmp_path / "out",
    )
    by_pattern = cf.blend([a, b], {"mlp": [0.7, 0.3], "*": [[1, 0], [0, 1]]})
    by_input = cf.blend([a, b], [1, {"mlp": 0.3, "*": [0, 1]}])
    for result in (load(tmp_path / "out"), by_pattern.state_dict(), by_input.state_dict()):
        assert {name: x.item() for name, x in result.items()} == pytest.approx(expected)
    with pytest.raises(ValueError, match="'mpl' matches no tensor"):
        cf.blend([a, b], {"mpl": [1, 0], "*": [0, 1]})
    with pytest.raises(ValueError, match="not set for 6 tensors"):
        cf.blend([a, b], {"mlp": [1, 0]})


def test_a_diffusers_pipeline_keeps_its_layout(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [32],
    }
    unets = [perturbed(UNet2DModel(8, layers_per_block=1, **blocks), k + 1) for k in range(2)]
    for k, unet in enumerate(unets):
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(
            tmp_path / str(k), variant="fp16" if k else None
        )
    cli(
        "blend", tmp_path / "0", tmp_path / "1", "-o", tmp_path / "out", "--max-shard-size", "200kB"
    )
    pipeline = DDPMPipeline.from_pretrained(tmp_path / "out")
    assert_within_contract(
        pipeline.unet.state_dict(), [unet.state_dict() for unet in unets], [0.5, 0.5]
    )
    assert pipeline(num_inference_steps=1).images[0].size == (8, 8)


def test_levels_that_transformers_has_moved():
    old = [
        "language_model.model.norm.weight",
        "language_model.lm_head.weight",
        "tower.vision_model.w",
    ]
    new = ["model.language_model.norm.weight", "lm_head.weight", "model.tower.w"]
    target = {name: torch.zeros(1) for name in new}
    cf.blend([{name: torch.tensor([float(k)]) for k, name in enumerate(old, 1)}]).into(target)
    assert [tensor.item() for tensor in target.values()] == [1, 2, 3]
    with pytest.raises(cf.MismatchError):
        cf.blend([{"text_model.w": torch.ones(1)}, {"vision_model.w": torch.ones(1)}])


def test_an_encoder_decoder_fills_its_aliases_and_is_never_untied(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    model = T5ForConditionalGeneration(
        T5Config(vocab_size=9, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    )
    model.save_pretrained(tmp_path / "t5")
    cf.copy(tmp_path / "t5").into(
        target := {k: torch.zeros_like(v) for k, v in model.state_dict().items()}
    )
    assert_identical(target, model.state_dict())
    with pytest.raises(cf.MismatchError, match="would not load correctly untied"):
        cf.blend([model], {"lm_head": [2], "*": [1]}).save(tmp_path / "out")


def test_only_transformers_configs_imply_a_tied_head(tmp_path):
    shared = torch.ones(3, 2)
    torch.save({"embed.weight": shared, "lm_head.weight": shared}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"width": 2}')
    cf.copy(tmp_path).save(tmp_path / "out")
    assert sorted(load(tmp_path / "out")) == ["embed.weight", "lm_head.weight"]


def test_modules_save_with_their_present_dtype_and_own_layout(tmp_path):
    from diffusers import UNet1DModel

    model = llama(1, dtype="bfloat16").float()
    model.generation_config.eos_token_id = 7
    cf.blend([model]).save(tmp_path / "llama")
    loaded = load_causal(tmp_path / "llama")
    assert (loaded.dtype, loaded.generation_config.eos_token_id) == (torch.float32, 7)
    cf.blend([unet := UNet1DModel()]).save(tmp_path / "unet")
    assert_identical(UNet1DModel.from_pretrained(tmp_path / "unet").state_dict(), unet.state_dict())


def test_nested_sentence_transformers_modules_are_blended(tmp_path):
    for k in range(2):
        root = save_model(tmp_path / str(k), state(k), modules=[{"path": ""}, {"path": "2_Router"}])
        save_model(root / "2_Router" / "query_0_Dense", {"w": torch.tensor([2.0 * k])}, config={})
        (root / "2_Router" / "router_config.json").write_text(
            '{"types": {"query_0_Dense": "Dense"}}'
        )
    cf.blend([tmp_path / "0", tmp_path / "1"]).save(tmp_path / "out")
    assert load(tmp_path / "out" / "2_Router" / "query_0_Dense")["w"] == 1
    assert (tmp_path / "out" / "2_Router" / "query_0_Dense" / "config.json").exists()


def test_an_fp8_block_size_comes_from_the_config_or_must_be_clear(tmp_path):
    tensors = {
        "weight": torch.ones(192, 192).to(E4M3),
        "weight_scale": torch.tensor([[1.0, 2], [3, 4]]),
    }
    with pytest.raises(cf.MismatchError, match="cannot tell how"):
        cf.blend([tensors])
    scheme = {"config_groups": {"all": {"weights": {"block_structure": [96, 96]}}}}
    with noted("through their scales"):
        result = cf.blend([save_model(tmp_path, tensors, config={"quantization_config": scheme})])
    assert result.state_dict()["weight"][100, 100] == 4
