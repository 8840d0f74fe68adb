"""Adapters whose changes meet: in a tied tensor, or in another adapter's."""

import pytest
import torch

import ckpt_fast as cf
from tests.test_adapter_kinds import QUERY, plain, tied
from tests.test_lora import adapted
from tests.tiny_models import llama, load_causal, logits

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning"),
]


def gemma_with_vision():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(
        text_config={**sizes, "vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16},
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tied, {"target_modules": ["lm_head"], "trainable_token_indices": [3, 5]}),
        (tied, {"target_modules": ["embed_tokens"], "use_dora": True, "ensure_weight_tying": True}),
        (gemma_with_vision, {**QUERY, "modules_to_save": ["embed_tokens"]}),
        (gemma_with_vision, {**QUERY, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_head_that_comes_to_differ_from_its_embedding(make, options, tmp_path):
    (base := make()).save_pretrained(tmp_path / "base")
    expected = logits(adapted(base, tmp_path / "adapter", 0, **options))
    cf.lora(tmp_path / "base", tmp_path / "adapter").save(tmp_path / "out")
    baked = type(base).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(baked), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["lm_head"], "init_lora_weights": "pissa"}, "residual=True"),
        ({**QUERY, "trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}, "of both"),
    ],
)
def test_what_a_tied_base_cannot_take_is_refused(options, message, tmp_path):
    (base := tied()).save_pretrained(tmp_path / "base")
    adapted(base, tmp_path / "adapter", 0, **options)
    with pytest.raises(cf.ArgumentError, match=message):
        cf.lora(tmp_path / "base", tmp_path / "adapter")


def test_rows_that_two_adapters_add_do_not_depend_on_their_order(tmp_path):
    (base := plain()).save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(66, mean_resizing=False)
    paths, options = (
        [tmp_path / "0", tmp_path / "1"],
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    )
    first, second = (
        adapted(base, path, seed, **QUERY, **options).get_input_embeddings().weight[64:].detach()
        for seed, path in enumerate(paths)
    )
    for strengths, expected in ([0.25, 0.75], first.lerp(second, 0.75)), ([0, 0.5], second):
        baked = cf.lora(tmp_path / "base", paths, strengths).state_dict()
        torch.testing.assert_close(baked["model.embed_tokens.weight"][64:], expected)
    with pytest.raises(cf.ArgumentError, match="must sum to 1"):
        cf.lora(tmp_path / "base", paths)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"bias": "all"}, {"target_modules": ["v_proj"]}, None),
        ({"ensure_weight_tying": True}, {"target_modules": ["embed_tokens"]}, None),
        ({"modules_to_save": ["layers.1.mlp"]}, {"target_modules": ["up_proj"]}, "trained whole"),
        (
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
            {"target_modules": ["lm_head"]},
            "differ in ensure_weight_tying",
        ),
    ],
)
def test_peft_loads_unlike_adapters_combined_or_they_are_refused(first, second, message, tmp_path):
    from peft import PeftModel

    (base := llama(0, tied=True, attention_bias=True)).save_pretrained(tmp_path / "base")
    paths = [tmp_path / "0", tmp_path / "1"]
    for seed, options in enumerate([first, second]):
        adapted(base, paths[seed], seed, **{"target_modules": ["q_proj"], **options})
    if message:
        with pytest.raises(cf.ArgumentError, match=message):
            cf.combine_adapters(paths)
        return
    cf.combine_adapters(paths).save(tmp_path / "combined")
    cf.lora(tmp_path / "base", paths).save(tmp_path / "out")
    loaded = PeftModel.from_pretrained(base, tmp_path / "combined")
    torch.testing.assert_close(
        logits(loaded), logits(load_causal(tmp_path / "out")), atol=2e-4, rtol=1e-4
    )


def test_an_embedding_that_cannot_be_untied_from_its_head_is_refused(tmp_path):
    from transformers import BertConfig, BertForMaskedLM, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    config = BertConfig(num_hidden_layers=1, **sizes)
    (base := BertForMaskedLM(config)).save_pretrained(tmp_path / "base")
    adapted(base, tmp_path / "adapter", 0, target_modules=["word_embeddings"])
    with pytest.raises(cf.ArgumentError, match="cannot be saved with the two untied"):
        cf.lora(tmp_path / "base", tmp_path / "adapter")
    with pytest.warns(cf.CheckpointWarning, match="also any head tied to it"):
        cf.lora(BertModel(config), tmp_path / "adapter")
