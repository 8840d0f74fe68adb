"""A recipe's tokenizer, its rows and its chat template, against mergekit and transformers."""

import json

import pytest
import torch
import yaml

import ckpt_fast as cf
from benchmarks import peers
from tests.helpers import assert_identical, load
from tests.test_real_models import SMOL, SMOL_CHAT
from tests.tiny_models import llama, load_causal, perturbed

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")

WORDS = [f"w{i}" for i in range(60)]
# The tokens that each model added, and its rows.
MODELS = {
    "base": ([], 62),
    "a": (["<|im_start|>", "<|im_end|>", "<a>"], 63),
    "b": (["<|im_end|>", "<|im_start|>"], 64),
    "c": (["<c>", "<|im_end|>"], 62),
}
TABLES = ["model.embed_tokens.weight", "lm_head.weight"]
RECIPES = {
    "union": "{merge_method: linear, models: [b, a, c], tokenizer_source: union}",
    "base": "{merge_method: ties, base_model: base, models: [a, b], tokenizer_source: base}",
    "one": "{merge_method: slerp, base_model: c, models: [a], tokenizer: {source: a}}",
    "outside": "{merge_method: linear, models: [base, b], tokenizer_source: a}",
    "padded": "{merge_method: slerp, base_model: base, models: [a], tokenizer: {pad_to_multiple_of: 16}}",
    "tokens": """
merge_method: task_arithmetic
base_model: base
models: [a, b]
tokenizer:
  tokens:
    <|im_start|>: {source: b}
    <|im_end|>: {source: a, force: true}
    <a>: {source: {kind: model_token, model: b, token_id: 5}}
    w7: {source: {kind: model_token, model: a, token: <a>}, force: true}
    w8: {source: {kind: zero}, force: true}
""",
}


def with_tokenizer(model, folder, added, words=WORDS):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[3]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=words[1], eos_token=words[2]
    )
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def recipe(text):
    given = yaml.safe_load(text)
    parameters = {"t": 0.3} if given["merge_method"] == "slerp" else {"weight": 0.4}
    parameters |= {"density": 0.5} if given["merge_method"] == "ties" else {}
    models = [{"model": name} for name in given["models"]]
    return {**given, "models": models, "parameters": parameters, "dtype": "float32"}


def tokenizer_of(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, (name, (added, rows)) in enumerate(MODELS.items()):
        for tied in (False, True):
            model = llama(0, layers=2, tied=tied)
            model.resize_token_embeddings(rows)
            with_tokenizer(perturbed(model, seed), folder / ("tied_" * tied + name), added)
    for name, text in RECIPES.items():
        (folder / f"{name}.yml").write_text(yaml.safe_dump(recipe(text)))
    return folder


@pytest.fixture(autouse=True)
def _among_the_models(models, monkeypatch):
    monkeypatch.chdir(models)


@pytest.fixture(scope="module")
def theirs(models):
    if not peers.has("mergekit"):
        pytest.skip("mergekit is not installed: run `make peers`")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(models)
        peers.run(
            "mergekit", *(part for name in RECIPES for part in (f"{name}.yml", f"theirs/{name}"))
        )
    return models / "theirs"


@pytest.mark.parametrize("name", RECIPES)
def test_rows_agree_with_mergekit(name, theirs, tmp_path):
    cf.recipe(f"{name}.yml").save(tmp_path)
    ours, expected = load_causal(tmp_path).state_dict(), load(theirs / name)
    ids, their_ids = (tokenizer_of(folder).get_vocab() for folder in (tmp_path, theirs / name))
    assert sorted(ids.values()) == list(range(len(their_ids)))
    # mergekit numbers the tokens of a union in no fixed order.
    order = [their_ids[token] for token in sorted(ids, key=ids.get)]
    for table in TABLES:
        expected[table][: len(order)] = expected[table][order]
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-5)


def test_borrowed_rows_are_the_same_on_each_device(device):
    blend = cf.recipe({**recipe(RECIPES["tokens"]), "dtype": "float16"})
    assert_identical(blend.state_dict(device=device), blend.state_dict(route="cpu"))


def test_new_tokens_and_rows_from_a_model_that_is_not_merged(models, tmp_path):
    tokens = {"<c>": {"source": "c"}, "<new>": {"source": {"kind": "zero"}}, "<a>": None}
    given = recipe("{merge_method: linear, models: [base, a]}")
    cf.recipe({**given, "tokenizer": {"source": "base", "tokens": tokens}}).save(tmp_path)
    tokenizer, head = tokenizer_of(tmp_path), load_causal(tmp_path).lm_head.weight
    assert tokenizer.encode("w5<c> <new><a>") == [5, 60, 61, 62]
    assert tokenizer.decode([60, 61], skip_special_tokens=True) == "<new>"
    rows = [load(models / "c")[TABLES[1]][60], torch.zeros(32), load(models / "a")[TABLES[1]][62]]
    torch.testing.assert_close(head[60:], torch.stack(rows))


@pytest.mark.parametrize("other", ["tied_a", "a"])
def test_a_head_stays_tied_only_if_all_are(other, models, tmp_path):
    given = recipe(
        f"{{merge_method: linear, models: [tied_base, {other}], tokenizer_source: union}}"
    )
    cf.recipe(given).save(tmp_path)
    merged, base, added = (load_causal(path) for path in (tmp_path, "tied_base", other))
    assert merged.config.tie_word_embeddings == (other == "tied_a")
    for table in TABLES:
        own, first = added.state_dict()[table], base.state_dict()[table]
        torch.testing.assert_close(
            merged.state_dict()[table], torch.cat([(own[:60] + first[:60]) / 2, own[60:]])
        )


def test_slices_match_the_embedding_and_the_head_by_token(models, tmp_path):
    slices = [{"sources": [{"model": name, "layer_range": [0, 2]}]} for name in "ab"]
    given = {"merge_method": "passthrough", "slices": slices, "tokenizer_source": "union"}
    with pytest.warns(cf.CheckpointWarning, match="(?s)1 token are zeros.*<a>"):
        cf.recipe(given).save(tmp_path)
    merged = load_causal(tmp_path).state_dict()
    assert torch.equal(merged[TABLES[0]], load(models / "a")[TABLES[0]])
    assert torch.equal(merged[TABLES[1]][60:62], load(models / "b")[TABLES[1]][[61, 60]])


def test_vocabularies_that_are_not_reconciled_are_refused(tmp_path):
    with pytest.raises(cf.MismatchError, match="tokenizer_source"):
        cf.recipe(recipe("{merge_method: linear, models: [base, a]}"))
    with_tokenizer(llama(1, layers=2), tmp_path, [], [word.upper() for word in WORDS])
    with pytest.raises(cf.MismatchError, match="only 0 of its 60 tokens"):
        cf.recipe(recipe(f"{{merge_method: linear, models: [a, b], tokenizer_source: {tmp_path}}}"))


def test_a_union_of_two_real_vocabularies(model, tmp_path):
    tokenizers = {"x": tokenizer_of(model(SMOL)), "y": tokenizer_of(model("openai-community/gpt2"))}
    for seed, (name, tokenizer) in enumerate(tokenizers.items()):
        llama(seed, layers=1, vocabulary=len(tokenizer)).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    given = recipe(
        f"{{merge_method: linear, models: [{tmp_path}/x, {tmp_path}/y], tokenizer: {{}}}}"
    )
    cf.recipe(given).save(tmp_path / "out")
    union, (first, second) = (
        tokenizer_of(tmp_path / "out"),
        (t.get_vocab() for t in tokenizers.values()),
    )
    ids, head = union.get_vocab(), load_causal(tmp_path / "out").lm_head.weight
    assert ids.items() >= first.items()
    assert len(head) == len(ids) == len(first | second)
    assert "ĠObamacare" not in first
    assert union.tokenize(" Obamacare") == ["ĠObamacare"]
    assert torch.equal(
        head[ids["ĠObamacare"]], load(tmp_path / "y")[TABLES[1]][second["ĠObamacare"]]
    )


CHATS = {
    "alpaca": "w1S\n\n### Instruction:\nU\n\n### Response:\nAw2\n\n### Instruction:\nV\n\n### Response:\n",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA"
    "<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "exaone": "[|system|]S[|endofturn|]\n[|user|]U\n[|assistant|]A[|endofturn|]\n[|user|]V\n[|assistant|]",
    "llama3": "w1(system)\n\nS<|eot_id|>(user)\n\nU<|eot_id|>(assistant)\n\nA<|eot_id|>(user)\n\nV<|eot_id|>"
    "(assistant)\n\n".replace("(", "<|start_header_id|>").replace(")", "<|end_header_id|>"),
    "mistral": "w1 [INST] S\n\nU [/INST] Aw2 [INST] V [/INST]",
}
ROLES = ["system", "user", "assistant", "user"]
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, "SUAV")]


@pytest.mark.parametrize("name", CHATS)
def test_a_built_in_chat_template(name, tmp_path):
    cf.recipe({"merge_method": "passthrough", "models": ["a"], "chat_template": name}).save(
        tmp_path
    )
    text = tokenizer_of(tmp_path).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert text == CHATS[name]
    stops = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert stops == ([2, 61] if name == "chatml" else 2)


def test_chatml_is_what_a_real_model_of_that_format_has(model):
    tokenizer = tokenizer_of(model(SMOL_CHAT))
    assert (
        tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
        == CHATS["chatml"]
    )


def test_auto_takes_the_commonest_template(tmp_path):
    for name, template in zip("xyz", ["{{ 1 }}", "{{ 2 }}", "{{ 2 }}"]):
        cf.recipe({"merge_method": "passthrough", "models": ["a"], "chat_template": template}).save(
            tmp_path / name
        )
    given = recipe(f"{{merge_method: linear, models: [{tmp_path}/x, {tmp_path}/y, {tmp_path}/z]}}")
    cf.recipe({**given, "chat_template": "auto"}).save(tmp_path / "out")
    assert tokenizer_of(tmp_path / "out").apply_chat_template(CHAT, tokenize=False) == "2"
