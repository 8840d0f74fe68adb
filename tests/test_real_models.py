"""Real models from Hugging Face, blended by the command and put to their tasks."""

import json
import shutil

import pytest
import torch
import transformers

import ckpt_fast as cf
from tests.helpers import assert_identical, assert_within_contract, cli, load
from tests.tiny_models import load_causal

SMOL, SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def assert_knows_the_capital(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    prompt = tokenizer(
        "The capital of Italy is Rome. The capital of France is", return_tensors="pt"
    )
    assert "Paris" in tokenizer.decode(load_causal(path).generate(**prompt, max_new_tokens=3)[0])


def test_base_and_instruct(model, out):
    inputs = [load(model(SMOL)), load(model(SMOL_CHAT))]
    notes = cli(
        "blend", f"hf://{SMOL}", f"hf://{SMOL_CHAT}@main", "--weights", "0.3,0.7", "-o", out
    ).stderr
    assert "eos_token_id: 0 against 2" in notes
    assert "chat template" in notes
    assert_within_contract(load(out), inputs, [0.3, 0.7])
    assert_knows_the_capital(out)


def test_different_heads(model, out):
    base, tuned = model(DISTILBERT), model(f"{DISTILBERT}-finetuned-sst-2-english")
    error = cli("blend", base, tuned, "-o", out, ok=False).stderr
    assert all(
        part in error for part in ("vocab_transform.weight", "classifier.weight", f"--like {tuned}")
    )
    cli("blend", base, tuned, "--weights", "0.2,0.8", "--like", tuned, "-o", out)
    results = transformers.pipeline("text-classification", out)(["I loved it.", "It was awful."])
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]


def test_gamma_and_beta(model, out):
    base, tuned = model("google-bert/bert-base-cased"), model("dslim/bert-base-NER")
    cli("blend", base, tuned, "--weights", "0.2,0.8", "--like", tuned, "-o", out)
    norm = "bert.encoder.layer.3.output.LayerNorm"
    inputs = [
        {"x": cf.Checkpoint(base)[f"{norm}.gamma"]},
        {"x": cf.Checkpoint(tuned)[f"{norm}.weight"]},
    ]
    assert_within_contract({"x": cf.Checkpoint(out)[f"{norm}.weight"]}, inputs, [0.2, 0.8])
    entities = transformers.pipeline("ner", out)("She lives in Berlin.")
    assert [(entity["word"], entity["entity"]) for entity in entities] == [("Berlin", "B-LOC")]


def test_a_base_model_prefix_and_side_folders(model, out):
    from sentence_transformers import SentenceTransformer

    embedder, ranker = (
        model("sentence-transformers/all-MiniLM-L6-v2"),
        model("cross-encoder/ms-marco-MiniLM-L6-v2"),
    )
    cli(
        "blend",
        embedder,
        ranker,
        "--weights",
        "0.9,0.1",
        "--like",
        embedder,
        "--dtype",
        "fp16",
        "-o",
        out,
    )
    assert torch.equal(cf.Checkpoint(out)["embeddings.position_ids"], torch.arange(512)[None])
    assert json.loads((out / "1_Pooling" / "config.json").read_text())["pooling_mode_mean_tokens"]
    cat, kitten, tax = SentenceTransformer(str(out)).encode(["a cat", "a kitten", "income tax"])
    assert cat @ kitten > cat @ tax + 0.2


def test_into_gpt2(model):
    path = model("openai-community/gpt2")
    target = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(path))
    cf.blend([path]).into(target)
    assert target.lm_head.weight is target.transformer.wte.weight
    assert_identical(
        target.state_dict(), transformers.GPT2LMHeadModel.from_pretrained(path).state_dict()
    )


def test_counters_survive_a_cast(model, out):
    path = model("timm/resnet18.a1_in1k")
    cli("convert", path, "--dtype", "fp16", "-o", out)
    assert_identical(
        load(out), {k: v.half() if v.is_floating_point() else v for k, v in load(path).items()}
    )
    assert load(out)["bn1.num_batches_tracked"] > 65504


def test_diff_tells_fine_tunes_from_strangers(model):
    others = [
        f"{DISTILBERT}-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
    ]
    tuned, stranger = cf.diff([model(DISTILBERT), *map(model, others)]).comparisons
    assert (tuned.related, stranger.related) == (True, False)
    assert (tuned.cosine > 0.99, abs(stranger.cosine) < 0.01) == (True, True)
    assert "unrelated" in str(stranger)
    assert "tokenizers" in stranger.conflicts[-1]


def test_only_one_copy_of_the_weights_is_fetched(model, tmp_path, monkeypatch):
    model("timm/resnet18.a1_in1k")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    cli("hash", "hf://timm/resnet18.a1_in1k")
    assert sorted(path.name for path in tmp_path.glob("*/snapshots/*/*")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert (
        "cannot fetch"
        in cli("inspect", "hf://timm/resnet18.a1_in1k@no-such-revision", ok=False).stderr
    )
