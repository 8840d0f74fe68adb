"""Baking and combining adapters, against PEFT."""

import copy
import json

import pytest
import torch
from torch import nn

import ckpt_fast as cf
from tests.helpers import assert_identical, cli, load, save, save_model, state
from tests.tiny_models import llama, load_causal, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(model, folder, seed, **options):
    """A PEFT model with random factors, which is also saved to `folder`."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(copy.deepcopy(model), LoraConfig(**{"r": 4, "lora_alpha": 6, **options}))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ).eval()


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv1d(6, 4, 2), nn.Linear(5, 5))


PATTERNS = {
    "rank_pattern": {"v_proj": 2, "layers.1.mlp.up_proj": 7},
    "alpha_pattern": {"up_proj": 20},
}
CASES = {
    "plain": (llama, {"target_modules": "all-linear"}),
    "rslora and patterns": (
        llama,
        {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    ),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": (
        llama,
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.norm"]},
    ),
    "fan_in_fan_out": (
        gpt2,
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"},
    ),
    "convolutions": (convolutions, {"target_modules": ["0", "1", "2"]}),
}


def build(make):
    return make(1) if make is llama else make()


def assert_near(actual, expected, tolerance=1e-12):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].cpu().double() - tensor).abs().max() <= tolerance, name


@pytest.mark.parametrize("case", [*CASES, "lora_bias"])
def test_baking_equals_peft_in_float64(case, tmp_path, device):
    make, options = CASES.get(case, (convolutions, {"target_modules": ["2"], "lora_bias": True}))
    base = build(make).double()
    expected = adapted(base, tmp_path, 0, **options).merge_and_unload().state_dict()
    assert_near(cf.lora(base, [tmp_path]).state_dict(device=device), expected)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        CASES["rslora and patterns"],
        CASES["fan_in_fan_out"],
        (lambda: llama(1, tied=True), {"target_modules": ["embed_tokens"]}),
        (
            lambda: llama(1, tied=True),
            {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        ),
        (
            lambda: llama(1, tied=True),
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        ),
    ],
)
def test_the_command_gives_the_adapted_models_logits(make, options, tmp_path):
    (base := build(make)).save_pretrained(tmp_path / "base")
    expected = logits(adapted(base, tmp_path / "adapter", 0, **options))
    cli("lora", tmp_path / "base", tmp_path / "adapter", "-o", tmp_path / "out")
    assert (
        (logits(load_causal(tmp_path / "out")) - expected).abs().max()
        < 1e-5
        < (logits(base) - expected).abs().max()
    )


def test_into_a_live_model_that_is_the_base(tmp_path, device):
    base = llama(1).to(device)
    expected = (
        adapted(llama(1), tmp_path, 0, target_modules="all-linear").merge_and_unload().state_dict()
    )
    cf.lora(base, tmp_path).into(base)
    assert_near(base.state_dict(), expected, 1e-6)


def scalar_adapter(a, b):
    return {
        "fc.lora_A.weight": torch.tensor([[float(a)]]),
        "fc.lora_B.weight": torch.tensor([[float(b)]]),
    }


@pytest.mark.parametrize(("weights", "delta"), [(None, 14), ([-1, 0], -2), ([0.5, 0.5], 7)])
def test_products_are_summed_not_factors(weights, delta):
    adapters, base = [scalar_adapter(1, 2), scalar_adapter(3, 4)], {"fc.weight": torch.zeros(1, 1)}
    assert cf.lora(base, adapters, weights).state_dict()["fc.weight"] == delta
    combined = cf.combine_adapters(adapters, weights).state_dict()
    assert combined["fc.lora_B.weight"] @ combined["fc.lora_A.weight"] == delta


def test_large_tensors_are_rounded_once_in_any_windows(tmp_path):
    base = state(0, torch.bfloat16, {"fc.weight": (1500, 1001)})
    adapter = state(
        1, torch.bfloat16, {"fc.lora_A.weight": (8, 1001), "fc.lora_B.weight": (1500, 8)}
    )
    exact = (
        base["fc.weight"].double()
        + 0.25 * adapter["fc.lora_B.weight"].double() @ adapter["fc.lora_A.weight"].double()
    )
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            careless = cf.lora(base, adapter, 0.25).state_dict()
    finally:
        torch.set_float32_matmul_precision("highest")
    cf.lora(base, adapter, 0.25).save(tmp_path, memory="1MB")
    assert_identical(load(tmp_path), cf.lora(base, adapter, 0.25).state_dict())
    for result in (load(tmp_path), careless):
        assert ((result["fc.weight"].double() - exact).abs() <= exact.abs() * 2**-8 + 1e-5).all()


@pytest.mark.parametrize(
    ("down", "up", "alpha"),
    [
        (
            "lora_unet_blocks_0_to_q.lora_down.weight",
            "lora_unet_blocks_0_to_q.lora_up.weight",
            "lora_unet_blocks_0_to_q.alpha",
        ),
        (
            "unet.blocks.0.to_q.lora.down.weight",
            "unet.blocks.0.to_q.lora.up.weight",
            "unet.blocks.0.to_q.alpha",
        ),
        (
            "blocks.0.processor.to_q_lora.down.weight",
            "blocks.0.processor.to_q_lora.up.weight",
            "blocks.0.to_q.alpha",
        ),
        ("unet.blocks.0.to_q.lora_A.weight", "unet.blocks.0.to_q.lora_B.weight", None),
    ],
)
@pytest.mark.parametrize("prefix", ["", "unet/"])
def test_kohya_and_diffusers_files(down, up, alpha, prefix, tmp_path):
    tensors = {
        down: torch.ones(2, 3),
        up: torch.ones(4, 2),
        **({alpha: torch.tensor(1)} if alpha else {}),
    }
    metadata = (
        None
        if alpha
        else {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 1, "unet.r": 2})}
    )
    base = {f"{prefix}blocks.0.to_q.weight": torch.zeros(4, 3)}
    result = cf.lora(base, save(tmp_path / "a.safetensors", tensors, metadata), 3).state_dict()
    assert_identical(result, {name: tensor + 3 for name, tensor in base.items()})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            {"other.lora_A.weight": torch.ones(1, 1), "other.lora_B.weight": torch.ones(1, 1)},
            r"no place.*\n  other",
        ),
        ({"fc.oft_blocks": torch.ones(1)}, r"no place.*\n  fc.oft_blocks"),
        ({"other.lora_A.weight": torch.ones(1, 1)}, "lacks a matching pair"),
        ({"fc.lora_B.weight": torch.ones(2, 1)}, r"\[1, 1\] in .* for float32 \[2, 1\]"),
        ({"fc.lora_magnitude_vector": torch.ones(2)}, "does not fit its weight"),
        ({"fc.hada_w1_a": torch.ones(1, 1)}, "lacks a matching pair"),
        ({"fc.lora_A.weight": torch.full((1, 1), torch.nan)}, r"input 0 .* holds NaN"),
    ],
)
def test_bad_adapters(extra, message):
    with pytest.raises(cf.CheckpointError, match=message):
        cf.lora({"fc.weight": torch.zeros(1, 1)}, [{**scalar_adapter(1, 1), **extra}]).state_dict()


def test_a_peft_directory_needs_its_config(tmp_path):
    save(tmp_path / "adapter_model.safetensors", scalar_adapter(1, 1))
    with pytest.raises(FileNotFoundError, match="scale is unknown"):
        cf.lora({"fc.weight": torch.zeros(1, 1)}, tmp_path)
    with pytest.raises(ValueError, match="not a LoRA adapter"):
        cf.lora(state(0), save_model(tmp_path / "model", state(1)))


def test_a_delta_lost_to_rounding_is_reported():
    result = cf.lora({"fc.weight": torch.ones(1, 1).bfloat16()}, scalar_adapter(1e-4, 1))
    with pytest.warns(cf.CheckpointWarning, match="bfloat16 erases .* 100%"):
        result.state_dict()
    result.into(wide := {"fc.weight": torch.zeros(1, 1)})
    assert result.state_dict("fp32")["fc.weight"] == wide["fc.weight"] > 1


def merged_by_peft(base, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(copy.deepcopy(base), folder).merge_and_unload().state_dict()


@pytest.mark.parametrize("case", CASES)
def test_peft_loads_an_exact_sum_of_adapters(case, tmp_path):
    make, options = CASES[case]
    base, weights = build(make).double(), [1.5, -0.5]
    merged = [
        adapted(base, tmp_path / str(k), k, **{**options, "r": 2 + k})
        .merge_and_unload()
        .state_dict()
        for k in range(2)
    ]
    cli(
        "combine-adapters",
        tmp_path / "0",
        tmp_path / "1",
        "--weights",
        "1.5,-.5",
        "-o",
        tmp_path / "sum",
    )
    expected = {name: 1.5 * merged[0][name] - 0.5 * merged[1][name] for name in merged[0]}
    assert_near(merged_by_peft(base, tmp_path / "sum"), expected)
    assert_near(cf.lora(base, [tmp_path / "0", tmp_path / "1"], weights).state_dict(), expected)


def test_adapters_of_different_modules_and_truncation(tmp_path):
    base, folders = llama(1, layers=1).double(), [tmp_path / "0", tmp_path / "1"]
    adapted(base, folders[0], 0, target_modules=["q_proj", "v_proj"])
    adapted(base, folders[1], 1, target_modules=["q_proj"], r=3)
    exact = cf.lora(base, folders).state_dict()
    cf.combine_adapters(folders).save(tmp_path / "whole")
    assert_near(merged_by_peft(base, tmp_path / "whole"), exact)

    with pytest.warns(cf.CheckpointWarning, match="truncating to rank 4"):
        truncated = cf.combine_adapters(folders, rank=4)
    truncated.save(tmp_path / "cut")
    module = "model.layers.0.self_attn.q_proj"
    delta = exact[f"{module}.weight"] - base.state_dict()[f"{module}.weight"]
    lost = (
        merged_by_peft(base, tmp_path / "cut")[f"{module}.weight"] - exact[f"{module}.weight"]
    ).norm()
    assert lost.item() == pytest.approx(torch.linalg.svdvals(delta)[4:].norm().item())
    assert truncated.errors == {
        module: pytest.approx((lost / delta.norm()).item()),
        module.replace("q_", "v_"): 0,
    }


def test_whole_tensors_need_weights_that_sum_to_one(tmp_path):
    adapted(llama(1), tmp_path, 0, **CASES["modules_to_save"][1])
    with pytest.raises(ValueError, match="must sum to 1"):
        cf.combine_adapters([tmp_path, tmp_path])


@pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (gpt2, {"target_modules": ["attn.c_proj", "c_attn", "lm_head"]}),
        (
            gpt2,
            {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True},
        ),
        (llama, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_adapters_that_mix_kinds_of_layer(make, options, tmp_path):
    (base := build(make)).save_pretrained(tmp_path / "base")
    model = adapted(base, tmp_path / "adapter", 0, **options)
    if make is llama:
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    cf.lora(tmp_path / "base", tmp_path / "adapter").save(tmp_path / "out")
    assert (logits(load_causal(tmp_path / "out")) - logits(model)).abs().max() < 1e-5


def test_a_slider_over_adapter_directories_binds_to_a_peft_model(tmp_path):
    models = [adapted(llama(1), tmp_path / str(k), k, target_modules=["q_proj"]) for k in range(2)]
    cf.Curve([tmp_path / "0", tmp_path / "1"], factors=True).bind(models[0]).set(1)
    assert torch.equal(logits(models[0]), logits(models[1]))


@pytest.mark.parametrize(
    "names",
    [
        ["unet.fc.lora_A.weight", "unet.fc.lora_B.weight"],
        ["lora_unet_fc.lora_down.weight", "lora_unet_fc.lora_up.weight", "lora_unet_fc.alpha"],
    ],
)
def test_a_sum_keeps_its_inputs_names(names):
    names = names + [
        name.replace("lora_unet", "lora_te").replace("unet", "text_encoder") for name in names
    ]
    shapes = {
        name: () if "alpha" in name else (2, 3) if "_A" in name or "down" in name else (4, 2)
        for name in names
    }
    adapters, base = (
        [state(k, shapes=shapes) for k in range(2)],
        {f"{c}/fc.weight": torch.zeros(4, 3) for c in ("unet", "text_encoder")},
    )
    combined = cf.combine_adapters(adapters, [0.5, 2]).state_dict()
    assert sorted(combined) == sorted(names)
    assert_near(
        cf.lora(base, combined).state_dict(), cf.lora(base, adapters, [0.5, 2]).state_dict(), 1e-5
    )
    with pytest.raises(ValueError, match="in different ways"):
        cf.combine_adapters([combined, scalar_adapter(1, 1)])


def test_diffusers_loads_a_sum(tmp_path):
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=[32],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D"],
        cross_attention_dim=8,
        layers_per_block=1,
    )
    module = "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k"
    shapes = {f"unet.{module}.lora_A.weight": (2, 8), f"unet.{module}.lora_B.weight": (32, 2)}
    adapters = [state(k, shapes=shapes) for k in range(2)]
    expected = cf.lora(unet, adapters, [0.5, 2]).state_dict()[f"{module}.weight"]
    cf.combine_adapters(adapters, [0.5, 2]).save(tmp_path / "sum")
    unet.load_lora_adapter(
        str(tmp_path / "sum"), prefix="unet", weight_name="pytorch_lora_weights.safetensors"
    )
    unet.fuse_lora()
    torch.testing.assert_close(unet.get_submodule(module).weight, expected)
