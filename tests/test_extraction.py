"""Extracted adapters, as PEFT loads them and against exact SVDs."""

import copy

import pytest
import torch
from torch import nn

import ckpt_fast as cf
from tests.test_adapter_kinds import experts
from tests.test_lora import assert_near, gpt2
from tests.tiny_models import llama, load_causal, logits

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning"),
]


def tuned_from(base, rank=3):
    """Every tensor changes: a matrix, or each expert's, by one of low rank."""
    model = copy.deepcopy(base)
    torch.manual_seed(1)
    for name, tensor in model.named_parameters():
        shape = tensor.flatten(1).shape if tensor.ndim == 4 else tensor.shape
        if tensor.ndim == 1 or "emb" in name:
            tensor.data += 0.1 * torch.randn(tensor.shape)
        else:
            change = torch.randn(*shape[:-1], rank) @ torch.randn(*shape[:-2], rank, shape[-1])
            tensor.data += 0.03 * change.view(tensor.shape)
    return model


def loaded_by_peft(base, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(base, folder).eval()


MODELS = {
    "llama": lambda: llama(0, layers=2),
    "tied, with biases": lambda: llama(0, layers=2, tied=True, attention_bias=True),
    "gpt2": gpt2,
    "mixtral": lambda: experts("mixtral"),
    "square experts": lambda: experts("qwen3_moe", 16),
    "transposed experts": lambda: experts("gpt_oss"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_peft_and_baking_both_give_the_tuned_model_back(kind, tmp_path):
    base, tuned, adapter, out = (tmp_path / name for name in ("base", "tuned", "adapter", "out"))
    (model := MODELS[kind]().eval()).save_pretrained(base)
    (changed := tuned_from(model)).save_pretrained(tuned)
    assert (logits(changed) - logits(model)).abs().max() > 1e-2
    (result := cf.extract_lora(tuned, base, rank=3)).save(adapter)
    assert result.error < 1e-4
    assert_near(cf.extract_lora(changed, model, rank=3).state_dict(), result.state_dict(), 1e-6)
    cf.lora(base, adapter).save(out)
    for other in (loaded_by_peft(load_causal(base), adapter), load_causal(out)):
        torch.testing.assert_close(logits(other), logits(changed), atol=1e-4, rtol=1e-4)
    assert load_causal(out).config.tie_word_embeddings == model.config.tie_word_embeddings


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("T5ForConditionalGeneration", {"num_decoder_layers": 1, "d_kv": 8, "d_ff": 48}),
        ("BertForMaskedLM", {"intermediate_size": 48}),
        ("MambaForCausalLM", {}),
    ],
)
def test_models_that_tie_more_than_a_head_or_read_weights_directly(kind, sizes, tmp_path):
    import transformers

    base, tuned, adapter, out = (tmp_path / name for name in ("base", "tuned", "adapter", "out"))
    kind, ids = getattr(transformers, kind), torch.arange(3, 12)[None]
    torch.manual_seed(0)
    (model := kind(kind.config_class(**SIZES, **sizes)).eval()).save_pretrained(base)
    (changed := tuned_from(model)).save_pretrained(tuned)
    cf.extract_lora(tuned, base).save(adapter)
    cf.lora(base, adapter).save(out)
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if "d_kv" in sizes else {})}
    for other in (loaded_by_peft(model, adapter), kind.from_pretrained(out)):
        torch.testing.assert_close(
            other(**inputs).logits, changed(**inputs).logits, atol=1e-4, rtol=1e-4
        )


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, groups=8)
        self.pos_embedding, self.gain = nn.Embedding(4, 8), nn.Parameter(torch.ones(8))
        self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm(8)
        self.last_norm, self.narrow = nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.depthwise(self.conv(x)).flatten(2).mT + self.pos_embedding.weight
        return self.narrow(self.last_norm(self.norm(self.attention(x, x, x)[0]) * self.gain))


@pytest.mark.parametrize("as_given", [lambda model: model, nn.Module.state_dict])
def test_a_model_that_transformers_does_not_know(as_given, tmp_path):
    torch.manual_seed(0)
    tuned = tuned_from(base := Mixed())
    tuned.last_norm.load_state_dict(base.last_norm.state_dict())
    result = cf.extract_lora(as_given(tuned), as_given(base), rank=3)
    result.save(tmp_path / "adapter")
    assert set(result.errors) == {"conv", "narrow"}
    assert_near(cf.lora(base, tmp_path / "adapter").state_dict(), tuned.state_dict(), 1e-5)
    x = torch.randn(2, 4, 6, 6)
    torch.testing.assert_close(loaded_by_peft(base, tmp_path / "adapter")(x), tuned(x))


SPECTRA = {
    "flat": lambda i: 1 - i / 1000,
    "slow": lambda i: (i + 1) ** -0.5,
    "fast": lambda i: 0.8**i,
    "a step at the rank": lambda i: torch.where(i < 24, 1, 0.6),
    "a cliff at the rank": lambda i: torch.where(i < 24, 1, 1e-3),
    "tiny": lambda i: 1e-25 / (i + 1),
}


@pytest.mark.parametrize("shape", [(90, 200), (400, 300), (30, 500)])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_reported_and_within_two_percent_of_the_best(spectrum, shape):
    torch.manual_seed(0)
    values = SPECTRA[spectrum](torch.arange(min(shape)).double()).double()
    u, v = (torch.linalg.qr(torch.randn(size, min(shape)).double()).Q for size in shape)
    delta = (u * values @ v.T).float()
    result = cf.extract_lora({"fc.weight": delta}, {"fc.weight": torch.zeros(shape)}, rank=24)
    a, b = (result.state_dict()[f"base_model.model.fc.lora_{x}.weight"].double() for x in "AB")
    error = float((delta - b @ a).norm() / delta.double().norm())
    assert error <= 1.02 * float(values[24:].norm() / values.norm())
    assert result.errors == {"fc": pytest.approx(error, rel=1e-3)}


def test_the_seed_decides_the_factors():
    torch.manual_seed(0)
    pair = [{"fc.weight": torch.randn(64, 64)} for _ in range(2)]
    first, same, other = (
        cf.extract_lora(*pair, 4, seed=seed).state_dict()["base_model.model.fc.lora_A.weight"]
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_what_did_not_change_is_left_out_even_in_another_dtype():
    base = llama(0, layers=2).bfloat16()
    tuned = copy.deepcopy(base).float()
    tuned.model.layers[1].mlp.up_proj.weight.data += 0.01
    assert set(cf.extract_lora(tuned, base, 2).state_dict()) == {
        f"base_model.model.model.layers.1.mlp.up_proj.lora_{side}.weight" for side in "AB"
    }


def test_an_untied_head_and_added_tokens_go_with_the_adapter(tmp_path):
    base, tuned, adapter, out = (tmp_path / name for name in ("base", "tuned", "adapter", "out"))
    (model := llama(0, layers=2, tied=True)).save_pretrained(base)
    grown = llama(0, layers=2)
    grown.load_state_dict(model.state_dict())
    grown.resize_token_embeddings(66, mean_resizing=False)
    (changed := tuned_from(grown)).save_pretrained(tuned)
    (tuned / "chat_template.jinja").write_text("{{ messages }}")
    cf.extract_lora(tuned, base, 3).save(adapter)
    cf.lora(base, adapter).save(out)
    torch.testing.assert_close(logits(load_causal(out)), logits(changed), atol=1e-4, rtol=1e-4)
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize(
    ("tuned", "error", "message"),
    [
        ({"fc.weight": torch.zeros(4, 4)}, cf.ArgumentError, "no layer .* differs"),
        ({"fc.weight": torch.ones(5, 4)}, cf.MismatchError, r"'fc.weight' is \[5, 4\]"),
        ({"fc.weight": torch.ones(4, 4), "x": torch.ones(1)}, cf.MismatchError, "only one of"),
        ({"fc.weight": torch.full((4, 4), torch.nan)}, cf.NonFiniteError, "fc.weight"),
        ({"fc.weight": torch.ones(4, 4, dtype=torch.int8)}, cf.ArgumentError, "not a float"),
        ({"fc.lora_A.weight": torch.ones(1, 4)}, cf.ArgumentError, "give a whole model"),
    ],
)
def test_bad_input_is_named(tuned, error, message):
    with pytest.raises(error, match=message):
        cf.extract_lora(tuned, {"fc.weight": torch.zeros(4, 4)})
