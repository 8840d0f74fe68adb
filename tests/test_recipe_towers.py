"""Recipes for models of several modules, checked by what transformers loads."""

import pytest
import torch

import ckpt_fast as cf
from tests.tiny_models import perturbed

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")

TEXT = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
}
SIGHT = {"hidden_size": 32, "intermediate_size": 256}
PATCHES = {
    **SIGHT,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
# The vision settings, and the type of a text model that fits the language tower.
KINDS = {
    "qwen3_vl": (
        {
            **SIGHT,
            "depth": 3,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0, 1],
        },
        "qwen3",
    ),
    "gemma3": (PATCHES, "gemma3_text"),
    "llava": (PATCHES, "llama"),
}


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    import transformers

    folder, (vision, text) = tmp_path_factory.mktemp("models"), KINDS[request.param]
    config = transformers.AutoConfig.for_model(
        request.param, text_config=dict(TEXT), vision_config=dict(vision)
    )
    for seed, name in enumerate(["v", "w"], 1):
        model = transformers.AutoModelForImageTextToText.from_config(config)
        perturbed(model, seed).save_pretrained(folder / name)
    config = transformers.AutoConfig.for_model(text, **TEXT)
    perturbed(transformers.AutoModelForCausalLM.from_config(config), 3).save_pretrained(
        folder / "t"
    )
    return folder


@pytest.fixture(autouse=True)
def _among_the_models(models, monkeypatch):
    monkeypatch.chdir(models)


def loaded(path):
    """With a text model's names for the language tower."""
    import transformers

    kind = getattr(transformers, cf.Checkpoint(path).config["architectures"][0])
    model, report = kind.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return {name.replace("language_model.", ""): own for name, own in model.state_dict().items()}


def merged(tmp_path, **recipe):
    cf.recipe({"merge_method": "linear", "parameters": {"weight": 1}, **recipe}).save(
        tmp_path / "out"
    )
    return loaded(tmp_path / "out")


def mean(models, name):
    return torch.stack([own[name] for own in models if name in own]).mean(0)


def sources(names, start, stop):
    return {"sources": [{"model": name, "layer_range": [start, stop]} for name in names]}


@pytest.mark.parametrize("names", ["vt", "tv", "vwt"])
def test_a_text_model_merges_with_a_language_tower(names, tmp_path):
    inputs = [*map(loaded, names)]
    expected = {name: mean(inputs, name) for name in inputs[0]}
    torch.testing.assert_close(merged(tmp_path, models=[*names]), expected)


def test_a_text_models_delta_goes_into_the_tower_alone(tmp_path):
    base, text = loaded("v"), loaded("t")
    result = merged(tmp_path, merge_method="task_arithmetic", base_model="v", models=["t"])
    torch.testing.assert_close(result, base | text)


def test_slices_are_of_the_language_tower(tmp_path):
    inputs, result = (
        [loaded("v"), loaded("w")],
        merged(tmp_path, slices=[sources("vw", 0, 3), sources("vw", 1, 4)]),
    )
    assert cf.Checkpoint(tmp_path / "out").config["text_config"]["num_hidden_layers"] == 6
    for name, tensor in result.items():
        for new, old in (3, 1), (4, 2), (5, 3):
            name = name.replace(f"model.layers.{new}.", f"model.layers.{old}.")
        torch.testing.assert_close(tensor, mean(inputs, name))


@pytest.mark.parametrize("named_by", ["role", "path"])
def test_modules_as_mergekit_writes_them(named_by, models, tmp_path):
    is_qwen, inputs = "qwen" in cf.Checkpoint("v").config["model_type"], [loaded("v"), loaded("w")]
    stack = "model.visual.blocks" if is_qwen else "model.vision_tower.encoder.layers"
    language, vision, rest = {
        "role": ("text_decoder", "vision_tower", "multi_modal_projector"),
        "path": ("model.language_model.layers", stack, "default"),
    }[named_by]
    modules = {
        rest: {"slices": [sources("vw", 0, 2 * (is_qwen and named_by == "role"))]},
        language: {"slices": [sources("vw", 0, 4)]},
        vision: {"slices": [sources("w", 0, 3)]},
    }
    for name, tensor in merged(tmp_path, modules=modules).items():
        in_vision = (
            name.startswith(stack if named_by == "path" else "model.vis") and "merger" not in name
        )
        torch.testing.assert_close(tensor, mean(inputs[in_vision:], name), msg=name)
    modules[vision] = {"slices": [sources("w", 0, 2)]}
    with pytest.raises(cf.ArgumentError, match="must keep its 3 layers"):
        merged(tmp_path, modules=modules)


def test_modules_that_are_not_named_are_kept(tmp_path):
    with pytest.warns(cf.CheckpointWarning, match="unmerged"):
        result = merged(tmp_path, modules={"text_decoder": {"models": ["v", "w"]}})
    inputs, text = [loaded("v"), loaded("w")], loaded("t")
    torch.testing.assert_close(result, inputs[0] | {name: mean(inputs, name) for name in text})
