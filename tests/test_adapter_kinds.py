"""Adapters of every kind that people have, against the libraries that wrote them."""

import copy
import json

import pytest
import torch
from torch import nn

import ckpt_fast as cf
from tests.helpers import files_in, save, state
from tests.test_lora import adapted, assert_near, convolutions, gpt2, scalar_adapter
from tests.test_recipe_tokens import tokenizer_of, with_tokenizer
from tests.tiny_models import llama, load_causal, logits

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning"),
]


def tied():
    return llama(0, tied=True)


def plain():
    return llama(0)


def experts(kind, width=24):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2, "pad_token_id": 0}
    sizes |= {
        "num_experts": 4,
        "num_local_experts": 4,
        "moe_intermediate_size": width,
        "intermediate_size": width,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


QUERY = {"target_modules": ["q_proj", "down_proj"]}
STACKS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
CASES = {
    "dora": (plain, {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "dora on Conv1D": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "pissa": (plain, {**QUERY, "init_lora_weights": "pissa"}),
    "olora": (plain, {**QUERY, "init_lora_weights": "OLoRA", "use_rslora": True}),
    "olora on Conv1D": (gpt2, {"target_modules": ["c_proj"], "init_lora_weights": "olora"}),
    "pissa on the head": (plain, {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
    "tokens": (plain, {**QUERY, "trainable_token_indices": [7, 2]}),
    "tied tokens": (tied, {**QUERY, "trainable_token_indices": {"embed_tokens": [3]}}),
    "all linear on experts": (lambda: experts("qwen3_moe"), {"target_modules": "all-linear"}),
    "renamed experts": (
        lambda: experts("mixtral"),
        {**STACKS, "alpha_pattern": {"experts.down_proj": 20}},
    ),
    "square experts": (lambda: experts("qwen3_moe", 32), STACKS),
    "square fused experts": (lambda: experts("qwen3_moe", 16), STACKS),
    "transposed experts": (lambda: experts("gpt_oss", 32), STACKS),
}


@pytest.mark.parametrize("case", CASES)
def test_the_baked_model_gives_pefts_unmerged_logits(case, tmp_path):
    make, options = CASES[case]
    (base := make()).save_pretrained(tmp_path / "base")
    expected = logits(adapted(base, tmp_path / "adapter", 0, **options))
    assert (logits(base) - expected).abs().max() > 1e-2
    cf.lora(tmp_path / "base", tmp_path / "adapter").save(tmp_path / "out")
    cf.lora(base, tmp_path / "adapter").into(base)
    for baked in (load_causal(tmp_path / "out"), base):
        assert (logits(baked) - expected).abs().max() < 2e-5
        assert baked.config.tie_word_embeddings == make().config.tie_word_embeddings


def trained(network):
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def image_model():
    torch.manual_seed(0)
    layers = {
        "wide": nn.Conv2d(24, 36, 3),
        "point": nn.Conv2d(36, 24, 1),
        "linear": nn.Linear(24, 24),
    }
    return nn.ModuleDict({"block": nn.ModuleDict(layers)})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", {"use_dora": True}),
        ("LoHaConfig", {"alpha": 3}),
        ("LoHaConfig", {"alpha": 3, "use_effective_conv2d": True, "alpha_pattern": {"point": 1}}),
        ("LoKrConfig", {"alpha": 3, "decompose_both": True, "r": 1}),
        ("LoKrConfig", {"alpha": 3, "use_effective_conv2d": True}),
        ("LoKrConfig", {"alpha": 3, "r": 32}),
    ],
)
def test_pefts_other_products(kind, options, tmp_path, device):
    import peft

    config = getattr(peft, kind)(
        **{"r": 2, "target_modules": ["wide", "point", "linear"], **options}
    )
    (model := trained(peft.get_peft_model(image_model(), config))).save_pretrained(tmp_path)
    expected = model.merge_and_unload().state_dict()
    assert_near(cf.lora(image_model(), tmp_path).state_dict(device=device), expected, 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "locon", "use_tucker": True},
        {"algo": "locon", "dora_wd": True},
        {"algo": "locon", "dora_wd": True, "wd_on_output": False},
        {"algo": "loha"},
        {"algo": "loha", "use_tucker": True, "dora_wd": True},
        {"algo": "lokr"},
        {"algo": "lokr", "use_tucker": True, "decompose_both": True},
        {"algo": "lokr", "full_matrix": True},
        {"algo": "full"},
    ],
    ids=str,
)
def test_files_that_lycoris_wrote(options, tmp_path):
    from lycoris import create_lycoris

    model, inputs = (
        image_model(),
        torch.randn(2, 24, 26, 26, generator=torch.Generator().manual_seed(0)),
    )
    network = create_lycoris(
        model, 1.0, linear_dim=2, linear_alpha=1.5, conv_dim=2, conv_alpha=3, **options
    )
    network.apply_to()
    trained(network).save_weights(str(tmp_path / "a.safetensors"), torch.float32, None)
    cf.lora(baked := image_model(), tmp_path / "a.safetensors").into(baked)
    outputs = [nn.Sequential(*own.block.values())(inputs) for own in (baked, model, image_model())]
    assert (
        (outputs[0] - outputs[1]).abs().max() < 1e-4 < 1e-2 < (outputs[2] - outputs[1]).abs().max()
    )


def test_differences_under_comfyuis_names():
    base = state(
        0,
        shapes={
            "transformer/q.weight": (4, 4),
            "transformer/q.bias": (4,),
            "transformer/norm.weight": (4,),
        },
    )
    adapter = state(1, shapes={"diffusion_model.q.diff_b": (4,), "diffusion_model.norm.diff": (4,)})
    expected = dict(zip(base, [0, *adapter.values()]))
    assert_near(
        cf.lora(base, adapter, 0.5).state_dict(),
        {k: base[k] + 0.5 * expected[k] for k in base},
        1e-6,
    )


def test_torchs_attention(tmp_path):
    torch.manual_seed(0)
    base = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)})
    expected = (
        adapted(base, tmp_path, 0, target_modules=["attention"]).merge_and_unload().state_dict()
    )
    assert_near(cf.lora(base, tmp_path).state_dict(), expected, 1e-6)


def test_a_renamed_peft_file_takes_the_config_beside_it(tmp_path):
    adapted(base := plain(), tmp_path, 0, **QUERY)
    expected = cf.lora(base, tmp_path).state_dict()
    renamed = (tmp_path / "adapter_model.safetensors").rename(tmp_path / "best.safetensors")
    assert_near(cf.lora(base, renamed).state_dict(), expected, 1e-7)


def test_an_mlx_directory_with_its_checkpoints(tmp_path):
    shapes = {
        "fc.lora_a": (3, 2),
        "fc.lora_b": (2, 5),
        "embed_tokens.lora_a": (4, 2),
        "embed_tokens.lora_b": (2, 4),
    }
    save(tmp_path / "0000100_adapters.safetensors", state(1, shapes=shapes))
    save(tmp_path / "adapters.safetensors", factors := state(0, shapes=shapes))
    files_in(
        tmp_path,
        {"adapter_config.json": {"iters": 200, "lora_parameters": {"rank": 2, "scale": 20.0}}},
    )
    base = {"fc.weight": torch.zeros(5, 3), "embed_tokens.weight": torch.zeros(4, 4)}
    a, b, c, d = factors.values()
    assert_near(
        cf.lora(base, tmp_path).state_dict(), dict(zip(base, [20 * (a @ b).T, 20 * c @ d])), 1e-5
    )
    settings = {"rank": 2, "scale": 10.0, "alpha": 16}
    files_in(tmp_path, {"adapter_config.json": {"lora_parameters": settings}})
    with pytest.raises(cf.FormatError, match="both a scale and an alpha"):
        cf.lora(base, tmp_path)


@pytest.mark.parametrize(
    ("metadata", "alpha", "delta"),
    [
        ({"lora_alpha": "1"}, {}, 1),
        ({"network_alpha": "2.0", "alpha": "2"}, {}, 2),
        (
            {"lora_adapter_metadata": {"transformer.lora_alpha": 3, "text_encoder.lora_alpha": 9}},
            {},
            3,
        ),
        (
            {"lora_adapter_metadata": {"unet.lora_alpha": 3, "unet.alpha_pattern": {"^fc": 5}}},
            {},
            5,
        ),
        ({"lora_adapter_metadata": {"text_encoder.lora_alpha": 9}}, {}, 4),
        ({"lora_alpha": "1"}, {"diffusion_model.fc.alpha": 6.0}, 6),
        ({}, {"unet.fc.alpha": 0.0}, 4),
    ],
)
def test_the_scale_wherever_it_is_kept(metadata, alpha, delta, tmp_path):
    factors = {"unet.fc.lora_A.weight": torch.ones(4, 1), "unet.fc.lora_B.weight": torch.ones(1, 4)}
    factors |= {name: torch.tensor(value) for name, value in alpha.items()}
    header = {
        key: own if isinstance(own, str) else json.dumps(own) for key, own in metadata.items()
    }
    path = save(tmp_path / "a.safetensors", factors, header)
    assert cf.lora({"fc.weight": torch.zeros(1, 1)}, path).state_dict()["fc.weight"] == delta


def edited(folder, **settings):
    config = json.loads((folder / "adapter_config.json").read_text())
    return files_in(folder, {"adapter_config.json": config | settings})


def test_an_alpha_of_zero_is_reported(tmp_path):
    adapted(plain(), tmp_path, 0, **QUERY, lora_alpha=0)
    assert "change nothing" in cf.lora(plain(), tmp_path).notes[0]


@pytest.mark.parametrize(
    "start", ["pissa_niter_4", "LoRA_GA", "astra", "corda", "loftq", "unheard_of"]
)
def test_a_start_that_cannot_be_redone_needs_the_residual_base(start, tmp_path):
    expected = adapted(plain(), tmp_path, 0, **QUERY).merge_and_unload().state_dict()
    edited(tmp_path, init_lora_weights=start)
    with pytest.raises(cf.ArgumentError, match=f"{start.lower()}.*--residual"):
        cf.lora(plain(), tmp_path)
    with pytest.raises(cf.ArgumentError, match=start.lower()):
        cf.combine_adapters([tmp_path])
    assert_near(cf.lora(plain(), tmp_path, residual=True).state_dict(), expected, 1e-6)


@pytest.mark.parametrize(
    "setting", [{"kasa_config": {"beta": 1}}, {"use_next_idea": True}, {"peft_type": "IA3"}]
)
def test_what_is_not_understood_is_refused_by_name(setting, tmp_path):
    adapted(plain(), tmp_path, 0, **QUERY)
    [(key, value)] = setting.items()
    with pytest.raises(cf.ArgumentError, match=value if key == "peft_type" else key):
        cf.lora(plain(), edited(tmp_path, **setting))


@pytest.mark.parametrize("part", ["hada_w1_a", "lokr_w1", "lokr_w1_a", "lora_a"])
def test_no_kind_of_factor_is_blended(part):
    with pytest.raises(cf.MismatchError, match="factors"):
        cf.blend([state(k, shapes={f"fc.{part}": (2, 2)}) for k in range(2)])


def test_square_linear_layers_beside_conv1d_ones(tmp_path):
    torch.manual_seed(0)
    base = nn.ModuleDict(
        {
            "encoder": nn.ModuleList([nn.ModuleDict({"query": nn.Linear(8, 8)})]),
            "decoder": gpt2().transformer,
        }
    )
    model = adapted(base, tmp_path, 0, target_modules=["query", "c_proj"])
    assert json.loads((tmp_path / "adapter_config.json").read_text())["fan_in_fan_out"]
    assert_near(cf.lora(base, tmp_path).state_dict(), model.merge_and_unload().state_dict(), 1e-6)


@pytest.mark.parametrize("other", ["mtp", "model.audio_tower"])
def test_a_text_adapter_goes_to_the_language_tower(other, tmp_path):
    names = [
        "model.language_model.layers.0.fc",
        f"{other}.layers.0.fc",
        "model.visual.fc",
        "lm_head",
    ]
    base = {
        f"{name}.weight": torch.zeros(1, 1)
        for name in [*names, "model.language_model.embed_tokens"]
    }
    factors = {
        f"base_model.model.model.layers.0.{name}": own for name, own in scalar_adapter(1, 1).items()
    }
    save(tmp_path / "adapter_model.safetensors", factors)
    files_in(tmp_path, {"adapter_config.json": {"task_type": "CAUSAL_LM"}})
    assert [name for name, own in cf.lora(base, tmp_path).state_dict().items() if own] == [
        f"{names[0]}.weight"
    ]
    if other != "mtp":
        with pytest.raises(cf.MismatchError, match="match both"):
            cf.lora(base, edited(tmp_path, task_type=None))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (plain, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (plain, {"trainable_token_indices": [64, 65]}),
    ],
)
def test_added_tokens_and_a_chat_template_go_into_the_output(make, options, tmp_path):
    words = [f"w{i}" for i in range(64)]
    with_tokenizer(base := make(), tmp_path / "base", [], words)
    files_in(tmp_path / "base", {"chat_template.jinja": "old"})
    (grown := copy.deepcopy(base)).resize_token_embeddings(66)
    model = adapted(grown, tmp_path / "adapter", 0, **QUERY, **options)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer = tokenizer_of(tmp_path / "base")
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "<end>"})
    tokenizer.chat_template = "new"
    tokenizer.save_pretrained(tmp_path / "adapter")
    cf.lora(tmp_path / "base", tmp_path / "adapter").save(tmp_path / "out")
    baked, its = load_causal(tmp_path / "out"), tokenizer_of(tmp_path / "out")
    assert (logits(baked) - logits(model)).abs().max() < 1e-5
    assert (len(its), its.chat_template) == (66, "new")
    assert baked.generation_config.eos_token_id == [2, tokenizer.eos_token_id]


@pytest.mark.parametrize("make", [plain, tied])
def test_a_classifiers_head_on_a_language_model(make, tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    make().save_pretrained(tmp_path / "base")
    model = adapted(
        Classifier.from_pretrained(tmp_path / "base", num_labels=5),
        tmp_path / "adapter",
        0,
        **QUERY,
        task_type="SEQ_CLS",
    )
    cf.lora(tmp_path / "base", tmp_path / "adapter").save(tmp_path / "out")
    baked, report = Classifier.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert (logits(baked) - logits(model)).abs().max() < 1e-5


def test_trained_tensors_in_a_second_file(tmp_path):
    adapted(base := convolutions(), tmp_path, 0, target_modules=["2"])
    torch.save({"base_model.model.0.bias": torch.arange(6.0)}, tmp_path / "non_lora_trainables.bin")
    assert torch.equal(cf.lora(base, tmp_path).state_dict()["0.bias"], torch.arange(6.0))
