"""mergekit recipes, against mergekit itself."""

import json
import shutil

import pytest
import torch
import yaml

import ckpt_fast as cf
from benchmarks import peers
from tests.helpers import assert_identical, cli, load, tree
from tests.test_real_models import SMOL, SMOL_CHAT, assert_knows_the_capital
from tests.tiny_models import llama, load_causal

TWO = """
models:
  - {model: a, parameters: {weight: [0.2, 0.9, 0.4], density: [0.9, 0.2]}}
  - model: b
    parameters:
      weight: [{filter: mlp, value: [1, 0.1]}, {filter: norm, value: 2e-1}]
base_model: base
parameters: {weight: 0.6, density: 0.5, lambda: 0.8}
"""
RECIPES = {
    "linear": "models: [{model: a, parameters: {weight: [0.1, 2]}}, {model: b, parameters: {weight: 1}}]",
    "task_arithmetic": TWO,
    "ties": TWO,
    "breadcrumbs": TWO,
    "breadcrumbs_ties": TWO,
    "dare_linear": TWO,
    "dare_ties": TWO,
    "della": TWO.replace("[0.9, 0.2]", "[0.7, 0.4], epsilon: 0.25"),
    "della_linear": TWO.replace("[0.9, 0.2]", "[0.7, 0.4]"),
    "sce": "{models: [{model: a}, {model: b}, {model: c}], base_model: base,"
    " parameters: {select_topk: [0, 0.4, 1]}}",
    "nearswap": "{models: [{model: a}], base_model: base, parameters: {t: [0.001, 0.01]}}",
    # In fp32, mergekit's rounding decides the few elements at the threshold.
    "arcee_fusion": "{models: [{model: a}], base_model: base, dtype: float64}",
    "ram": "{models: [{model: a}, {model: b}], base_model: base, parameters: {epsilon: 0.005}}",
    "ramplus_tl": "{models: [{model: a}, {model: b}], base_model: base,"
    " parameters: {epsilon: [0.002, 0.02], r: 0.5}}",
    "nuslerp-lines": "{models: [{model: a}, {model: b}], parameters: {weight: 1, nuslerp_flatten: false,"
    " nuslerp_row_wise: [true, false, true]}}",
    "model_stock-rows": "{models: [{model: a}, {model: b}], base_model: base,"
    " parameters: {filter_wise: {filter: mlp, value: true}}}",
    "ties-forms": """
base_model: base
modules:
  default:
    parameters: {weight: {filter: mlp, value: 0.2}, density: [0, 0.5, 1]}
    slices:
      - sources:
          - {model: a, layer_range: [0, 4], parameters: {weight: {value: 0.3}}}
          - {model: b, layer_range: [0, 4]}
          - {model: base, layer_range: [0, 4]}
parameters: {weight: 0.7, normalize: 0.0}
""",
    "ties-alone": "{models: [{model: base}], base_model: base, parameters: {weight: 1}}",
    "nuslerp": "{models: [{model: a, parameters: {weight: 1}}, {model: b, parameters: {weight: [3, 1]}}],"
    " base_model: base}",
    "multislerp": "{models: [{model: a}, {model: b}, {model: c, parameters: {weight: 3}}],"
    " parameters: {weight: 1}}",
    "karcher": "models: [{model: a}, {model: b}, {model: c}]",
    "model_stock": "{models: [{model: a}, {model: b}, {model: c}], base_model: base}",
    "passthrough": """
slices:
  - sources: [{model: a, layer_range: [0, 3]}]
  - sources:
      - {model: b, layer_range: [1, 4], parameters: {scale: [{filter: s.1., value: 0.5}, {value: 1}]}}
""",
    "slerp": """
slices:
  - sources: [{model: b, layer_range: [1, 4]}, {model: a, layer_range: [0, 3]}]
  - sources: [{model: a, layer_range: [3, 4]}, {model: c, layer_range: [2, 3]}]
    parameters: {t: [{filter: mlp, value: [0.2, 0.6]}, {filter: lm_head, value: [0.9, 0.1]}]}
base_model: a
parameters:
  t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {value: [0.4, 0.8]}]
""",
}
DRAWN = ["dare_linear", "dare_ties", "della", "della_linear"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["base", "a", "b", "c"]):
        llama(seed).save_pretrained(folder / name)
        llama(seed, tied=True).save_pretrained(folder / f"tied_{name}")
    for method, text in RECIPES.items():
        recipe = {
            "dtype": "float32",
            **yaml.safe_load(text),
            "merge_method": method.partition("-")[0],
        }
        (folder / f"{method}.yml").write_text(yaml.safe_dump(recipe))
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
            "mergekit",
            *(part for method in RECIPES for part in (f"{method}.yml", f"theirs/{method}")),
        )
    return models / "theirs"


@pytest.mark.parametrize("method", [method for method in RECIPES if method not in DRAWN])
def test_it_agrees_with_mergekit(method, theirs, tmp_path):
    cf.recipe(f"{method}.yml").save(tmp_path)
    ours, expected = load_causal(tmp_path).state_dict(), load(theirs / method)
    assert sorted(ours) == sorted(expected)
    for name, tensor in expected.items():
        assert (ours[name] - tensor).abs().max() <= 1e-5 * tensor.abs().max(), name


@pytest.mark.parametrize("method", DRAWN)
def test_draws_agree_with_mergekit_in_distribution(method, theirs, models):
    from scipy.stats import ks_2samp

    base, results = (
        load(models / "base"),
        (cf.recipe(f"{method}.yml").state_dict(), load(theirs / method)),
    )
    for part in ("layers.0.", "layers.3.", "mlp", "self_attn", "embed"):
        deltas = [
            torch.cat([(r[name] - base[name]).flatten() for name in base if part in name])
            for r in results
        ]
        assert ks_2samp(*deltas).pvalue > 0.001


@pytest.mark.parametrize("method", ["slerp", "ties", "dare_ties"])
def test_real_models_merge_and_generate(method, model, tmp_path):
    model(SMOL), model(SMOL_CHAT)
    parameters = {"t": 0.5} if method == "slerp" else {"weight": 0.7, "density": 0.7}
    recipe = {
        "merge_method": method,
        "base_model": SMOL,
        "models": [{"model": SMOL_CHAT}],
        "parameters": parameters,
    }
    (tmp_path / "r.yml").write_text(
        yaml.safe_dump({**recipe, "dtype": "bfloat16", "chat_template": SMOL_CHAT})
    )
    cli("merge", tmp_path / "r.yml", tmp_path / "out")
    assert_knows_the_capital(tmp_path / "out")
    assert (
        "im_start"
        in json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())["chat_template"]
    )


def test_the_command_is_seeded_and_saves_its_recipe(models, tmp_path):
    text = (models / "dare_ties.yml").read_text().replace("model: a", f"model: {models / 'a'}")
    (tmp_path / "r.yml").write_text(text)
    for name, seed in (("x", []), ("y", ["--seed", "0"]), ("z", ["--seed", "1"])):
        cli("merge", tmp_path / "r.yml", tmp_path / name, *seed)
    assert tree(tmp_path / "x") == tree(tmp_path / "y")
    assert not torch.equal(
        load(tmp_path / "x")["lm_head.weight"], load(tmp_path / "z")["lm_head.weight"]
    )
    assert all(str(models).encode() not in content for content in tree(tmp_path / "x").values())
    assert_identical(
        cf.recipe(tmp_path / "x" / "mergekit_config.yml").state_dict(), load(tmp_path / "x")
    )
    assert "density 0.2 0.5" in cli("merge", "ties.yml", tmp_path / "no", "--dry-run").stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it(encoding, tmp_path):
    text = RECIPES["passthrough"].replace("[0, 3]", '["0", "3"]').replace("0.5", '" 5e-1"')
    text = f"# für später\nmerge_method: passthrough\nbase_model:\n{text}".replace("\n", "\r\n")
    (tmp_path / "r.yml").write_text(text, encoding, newline="")
    assert_identical(
        cf.recipe(tmp_path / "r.yml").state_dict(), cf.recipe("passthrough.yml").state_dict()
    )


def test_dtype_casts_the_inputs_and_out_dtype_the_result(models, device):
    recipe = yaml.safe_load((models / "ties.yml").read_text())
    rounded = {
        name: llama(seed).bfloat16().state_dict() for seed, name in enumerate(["base", "a", "b"])
    }
    recipe.update(models=[{"model": "a"}, {"model": "b"}], dtype="bfloat16")
    expected = cf.merge(
        "ties", [rounded["a"], rounded["b"]], rounded["base"], **recipe["parameters"]
    )
    assert_identical(cf.recipe(recipe).state_dict(device=device), expected.state_dict())
    assert_identical(
        cf.recipe({**recipe, "out_dtype": "float32"}).state_dict(), expected.state_dict("fp32")
    )


def passthrough(*sources):
    slices = [{"sources": [{"model": model, "layer_range": layers}]} for model, layers in sources]
    return {"merge_method": "passthrough", "slices": slices}


def test_a_tied_head_comes_from_the_last_slice(models, tmp_path):
    cf.recipe(passthrough(("tied_a", [0, 3]), ("tied_a", [1, 4]))).save(tmp_path / "same")
    assert load_causal(tmp_path / "same").config.tie_word_embeddings
    with pytest.warns(cf.CheckpointWarning, match="untied"):
        cf.recipe(passthrough(("tied_a", [0, 1]), ("tied_b", [4, 4]))).save(tmp_path / "mixed")
    mixed = load_causal(tmp_path / "mixed")
    assert torch.equal(
        mixed.model.embed_tokens.weight, load(models / "tied_a")["model.embed_tokens.weight"]
    )
    assert torch.equal(mixed.lm_head.weight, load(models / "tied_b")["model.embed_tokens.weight"])


def test_layers_are_found_by_name_and_config_lists_follow(tmp_path):
    tensors = {f"blocks.{i}.w": torch.full((4,), float(i)) for i in range(3)} | {
        "extra": torch.ones(1)
    }
    cf.copy(tensors).save(tmp_path / "m")
    (tmp_path / "m" / "config.json").write_text(
        json.dumps({"n_layer": 3, "kinds": list("xyz"), "eos_token_id": [1, 2, 3]})
    )
    cf.recipe(passthrough((tmp_path / "m", [2, 3]), (tmp_path / "m", [0, 3]))).save(
        tmp_path / "out"
    )
    result = cf.Checkpoint(tmp_path / "out")
    assert [result[f"blocks.{i}.w"][0] for i in range(4)] == [2, 0, 1, 2]
    assert ("extra" in result, result.config) == (
        True,
        {"n_layer": 4, "kinds": list("zxyz"), "eos_token_id": [1, 2, 3]},
    )


def test_a_model_with_an_adapter(tmp_path):
    from tests.test_lora import adapted

    adapted(llama(1), tmp_path / "adapter", 0, target_modules=["q_proj", "down_proj"])
    recipe = {
        "merge_method": "ties",
        "base_model": "base",
        "parameters": {"weight": 1, "density": 0.5},
    }
    result = cf.recipe({**recipe, "models": [{"model": f"a+{tmp_path / 'adapter'}"}]}).state_dict()
    baked = cf.lora("a", [tmp_path / "adapter"]).state_dict()
    assert_identical(result, cf.merge("ties", [baked], "base", weight=1, density=0.5).state_dict())


LINEAR = "merge_method: linear\nmodels: [{model: a}, {model: b}]\nparameters: {weight: 1}\n"
SLICE = "merge_method: passthrough\nslices: [{sources: [{model: a, layer_range: %s}]}]"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINEAR.replace("linear", "Linear") + "int8_mask: true", "Did you mean 'linear'"),
        (LINEAR + "tokenizer_source: union", "from any of the models, but there is none"),
        (LINEAR + "tokenizer: {tokens: {x: {force: yes}}}", "needs a source"),
        (LINEAR + "tokenizer: {tokens: {x: {source: {kind: zeros}}}}", "Did you mean 'zero'"),
        (LINEAR + "modules: {text: {}}", "either `models` or `slices`, or else `modules`"),
        ("merge_method: passthrough\nmodules: {vision_tower: {models: [a]}}", "a has no module"),
        (LINEAR + "chat_template: ./chatlm", "not auto or one of alpaca, chatml"),
        (LINEAR.replace("weight: 1", "weight: 0"), "sum to zero"),
        (LINEAR.replace("weight: 1", "weight: '0,5'"), "must be a number"),
        (LINEAR.replace("weight: 1", "weight: [{filter: mlp, value: 1}]"), "weight is not set for"),
        (LINEAR.replace("model: a", "model: ./gone"), "does not exist"),
        (LINEAR.replace("linear", "ties"), "needs a base model"),
        (LINEAR + "parameters: {weight: 2}", "'parameters' is given twice, again on line 4"),
        (SLICE % "[2, 5]", r"\[2, 5\] is outside a, which has 4 layers"),
        (SLICE % "[2, 2]", "is empty"),
        (SLICE % "[3, 1]", "runs backwards"),
        (SLICE % "[-1, 2]", "whole number from 0"),
        ("", "must be a mapping"),
        ("a: [", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (BOMB, "aliases expand"),
        ("a: &a [*a]", "contains itself"),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: "" if "\n" in value or len(value) > 60 else value,
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "r.yml").write_text(text)
    with pytest.raises(cf.CheckpointError, match=message):
        cf.recipe(tmp_path / "r.yml")


@pytest.mark.parametrize(
    ("weight", "fault"), [("{mpl: 2, '*': 1}", "matches no"), ("{'*': 1, mlp: 2}", "decides")]
)
def test_an_idle_pattern_is_an_error(weight, fault):
    with pytest.raises(ValueError, match=fault):
        cf.recipe(yaml.safe_load(LINEAR.replace("weight: 1", f"weight: {weight}")))


def test_a_filter_that_matches_nothing_is_reported():
    recipe = yaml.safe_load(
        LINEAR.replace("weight: 1", "weight: [{filter: mpl, value: 2}, {value: 1}]")
    )
    with pytest.warns(cf.CheckpointWarning, match="'mpl' matches no tensor"):
        cf.recipe(recipe)


TIES = "merge_method: ties\nbase_model: base\nmodels: [{model: a}, {model: b}]\nparameters: {weight: 1}\n"


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (LINEAR, "weight: 1", "weight: 1, int8_mask: true, density: 0.5, embed_slerp: true"),
        (LINEAR, "model: a", "model: a, parameters: {normalize: true}"),
        (LINEAR, "model: a", "model: a, layer_range: [0, 4], role: writer"),
        (LINEAR, "model: a", "model: a, weight: 1"),
        (LINEAR, "models:", "random_seed: 1\nchat_template: auto\nlow_cpu_mem_usage: yes\nmodels:"),
        (LINEAR, "models:", "dtpye: float32\nmodels:"),
        (TIES, "models:", "int8_mask: true\nnormalize: true\nt: 0.5\nmodels:"),
        (SLICE % "[0, 4]", "{sources", "{merge_method: passthrough, sources"),
    ],
    ids=lambda value: "" if value.startswith("merge") else value,
)
def test_a_stray_key_that_would_change_nothing_is_reported(text, old, new):
    with pytest.warns(cf.CheckpointWarning, match="no effect"):
        result = cf.recipe(yaml.safe_load(text.replace(old, new))).state_dict()
    assert_identical(result, cf.recipe(yaml.safe_load(text)).state_dict())


@pytest.mark.parametrize(
    ("old", "new", "mended"),
    [
        ("models:", "density: 0.5\nmodels:", "# at the top|parameters:|  density: 0.5"),
        ("models:", "dtpye: float16\nmodels:", "# at the top|dtype: float16"),
        ("weight: 1", "weight: 1, Densty: 0.5", "# under parameters|density: 0.5"),
        ("weight: 1", "weight: 1, dtype: float16", "# at the top|dtype: float16"),
        ("{model: b", "{model: b, weight: 2", "# under models[1]|parameters:|  weight: 2"),
        (
            "{model: b",
            "{model: b, parameter: {weight: 2}",
            "# under models[1]|parameters:|  weight: 2",
        ),
        ("{model: b", "{model: b, parameters: {lambda: 2}", "# at the top|parameters:|  lambda: 2"),
        ("{model: b", "{model: b, layer_range: [0, 2]", "slices:|  - sources:"),
        ("{model: b", "{model: b, lora: x", "model: MODEL+x"),
    ],
)
def test_a_stray_key_that_would_change_the_weights_is_mended_or_ignored(old, new, mended, tmp_path):
    (tmp_path / "r.yml").write_text(TIES.replace(old, new))
    with pytest.raises(cf.ArgumentError, match="--lenient") as error:
        cf.recipe(tmp_path / "r.yml")
    assert "\n  " + mended.replace("|", "\n  ") + "\n" in str(error.value)
    with pytest.warns(cf.CheckpointWarning, match="no effect"):
        cf.recipe(tmp_path / "r.yml", strict=False).save(tmp_path / "out")
    for source in (tmp_path / "out" / "mergekit_config.yml", yaml.safe_load(TIES)):
        assert_identical(cf.recipe(source).state_dict(), load(tmp_path / "out"))


@pytest.mark.parametrize(("old", "new"), [("weight", "wieght"), ("base_model", "base_mdoel")])
def test_a_misspelling_is_named_as_the_cause_of_what_is_missing(old, new):
    with pytest.raises(cf.ArgumentError, match=rf"(?s)needs.*'{new}'.*{old}: "):
        cf.recipe(yaml.safe_load(TIES.replace(old, new)), strict=False)


def test_a_pasted_mergekit_command(tmp_path):
    (tmp_path / "r.yml").write_text(TIES.replace("ties", "dare_ties") + "density: 0.5")
    flags = (
        "--cuda --lazy-unpickle --allow-crimes --copy-tokenizer --no-clone-tensors -vv -j 1 --quiet"
    )
    flags += (
        " --lora-merge-cache cache --out-shard-size=0.00005B --random-seed 3 --no-write-model-card"
    )
    notes = cli("merge", *flags.split(), tmp_path / "r.yml", tmp_path / "x", "--lenient").stderr
    assert "--lazy-unpickle has no effect" in notes
    assert "clone" not in notes
    assert not (tmp_path / "x" / "README.md").exists()
    assert 4 <= len(list((tmp_path / "x").glob("*.safetensors"))) <= 5
    assert '"seed": 3' in cf.Checkpoint(tmp_path / "x").metadata["ckpt_fast.recipe"]
    assert "--lenient" in cli("merge", tmp_path / "r.yml", "-o", tmp_path / "y", ok=False).stderr
    assert (
        "--lazy-pickle"
        in cli("merge", "ties.yml", tmp_path / "y", "--lazy-pickle", ok=False).stderr
    )


def test_the_model_card(models, tmp_path):
    from huggingface_hub import ModelCard

    cached = tmp_path / "models--org--tuned" / "snapshots" / "0a1b"
    shutil.copytree(models / "b", cached)
    (cached / "README.md").write_text("The card of another model.")
    recipe = {
        "merge_method": "dare_linear",
        "base_model": str(cached),
        "models": [{"model": f"../{models.name}/a"}, {"model": str(models / "c")}],
        "parameters": {"weight": 1},
        "chat_template": "```{{ '</s>' }}",
    }
    cf.recipe(recipe, seed=5).save(out := tmp_path / "out")
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.library_name) == (["org/tuned"], "transformers")
    shown = {**recipe, "base_model": "org/tuned", "models": [{"model": "a"}, {"model": "c"}]}
    assert yaml.safe_load(card.text.split("````")[1].removeprefix("yaml")) == shown
    assert "--seed 5" in card.text
    assert models.name not in card.content

    cf.recipe(recipe, seed=6).save(out, overwrite=True)
    text = (out / "README.md").read_text()
    assert "--seed 6" in text
    cf.blend([out, "a"]).save(tmp_path / "further")
    assert not (tmp_path / "further" / "README.md").exists()
    (out / "README.md").write_text(edited := text.replace("Merged model", "My model"))
    cf.recipe(recipe, seed=7).save(out, overwrite=True)
    assert (out / "README.md").read_text() == edited
