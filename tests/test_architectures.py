"""Blends, chains and slices of many architectures, against transformers itself."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckpt_fast as cf
from tests.architectures import CONFIGS, decoder, loaded, logits, make
from tests.helpers import assert_identical, load

TIES = {"weight": 0.5, "density": 0.5}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The directories of a base and two fine-tunes."""
    root = tmp_path_factory.mktemp("architectures")

    def paths(kind):
        if not (root / kind).exists():
            for seed in range(3):
                make(kind, seed).save_pretrained(root / kind / str(seed))
        return [str(root / kind / str(seed)) for seed in range(3)]

    return paths


def weights(model):
    return {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}


def summed(paths, shares):
    """By torch, in the layout that a model has in memory."""
    models = [*map(loaded, paths)]
    states = [weights(model) for model in models]
    models[0].load_state_dict(
        {name: sum(w * s[name].double() for w, s in zip(shares, states)) for name in states[0]}
    )
    return models[0]


def sliced(path, *ranges):
    slices = [{"sources": [{"model": path, "layer_range": own}]} for own in ranges]
    return cf.recipe({"merge_method": "passthrough", "slices": slices})


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_chain_gives_the_logits_of_the_same_sum_in_torch(kind, saved, tmp_path):
    base, a, b = saved(kind)
    cf.blend([cf.blend([a, b], [0.25, 0.75]), base], [0.8, 0.2]).save(tmp_path / "out")
    expected = logits(summed([base, a, b], [0.2, 0.2, 0.6]))
    torch.testing.assert_close(logits(loaded(tmp_path / "out")), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", CONFIGS)
def test_one_call_gives_one_model_from_files_and_live_modules(kind, saved, tmp_path):
    def merged(base, *models):
        return cf.merge(
            "dare_ties", [cf.merge("ties", models, base, **TIES), models[0]], base, **TIES
        )

    merged(*saved(kind)).save(tmp_path / "files")
    live = merged(*map(loaded, saved(kind)))
    live.save(tmp_path / "live")
    assert_identical(load(tmp_path / "live"), load(tmp_path / "files"))
    expected = weights(loaded(tmp_path / "files"))
    assert_identical(live.state_dict(), expected)
    for blend, target in ((live, make(kind)), (merged(*saved(kind)), loaded(saved(kind)[0]))):
        blend.into(target)
        assert_identical(weights(target), expected)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "llava"])
def test_a_slider_between_files_moves_a_model_that_is_stacked_or_renamed(kind, saved, device):
    paths = saved(kind)[1:]
    model = loaded(paths[0]).to(device)
    with cf.Curve(paths).bind(model) as slider:
        slider.set(0.25)
        slider.check()
        torch.testing.assert_close(weights(model), weights(summed(paths, [0.75, 0.25])))
    assert_identical(weights(model), weights(loaded(paths[0])))


def test_a_head_that_comes_before_its_embedding_draws_as_in_the_file(tmp_path):
    import transformers

    config = transformers.XLMRobertaConfig(**CONFIGS["llama"])
    models = [transformers.XLMRobertaForMaskedLM(config) for _ in range(2)]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    files = cf.merge("dare_linear", [tmp_path / "1"], tmp_path / "0", **TIES).state_dict()
    live = cf.merge("dare_linear", models[1:], models[0], **TIES).state_dict()
    assert_identical({name: live[name] for name in files}, files)


def test_a_stacked_model_may_be_its_own_input(saved, device):
    base, a, b = saved("mixtral")
    expected, model = loaded(base), loaded(base).to(device)
    cf.merge("ties", [a, b], base, **TIES).into(expected)
    cf.merge("ties", [a, b], model, **TIES).into(model)
    assert_identical(weights(model), weights(expected))


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("order", [1, -1])
def test_fused_files_blend_with_those_of_separate_experts(kind, order, saved, tmp_path):
    base, a, _ = saved(kind)
    loaded(a).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert load(tmp_path / "fused").keys() != load(tmp_path.parent / a).keys()
    cf.merge("slerp", [base, tmp_path / "fused"][::order], t=0.3).save(tmp_path / "out")
    assert_identical(
        load(tmp_path / "out"), cf.merge("slerp", [base, a][::order], t=0.3).state_dict()
    )


def test_a_module_blends_with_a_state_dict_and_goes_into_one(saved):
    paths = saved("mixtral")[1:]
    expected, target = weights(summed(paths, [0.5, 0.5])), weights(make("mixtral"))
    torch.testing.assert_close(
        cf.blend([loaded(paths[0]), weights(loaded(paths[1]))]).state_dict(), expected
    )
    cf.blend(paths).into(target)
    torch.testing.assert_close(target, expected)


@pytest.mark.parametrize("kind", ["mixtral", "llava"])
def test_models_inside_a_module_keep_the_names_that_load_state_dict_takes(kind, tmp_path):
    def wrapped(seed):
        return torch.nn.ModuleDict({"model": make(kind, seed), "loss": torch.nn.MSELoss()})

    a, b = weights(wrapped(1)), weights(wrapped(2))
    expected = {name: (a[name] + b[name]) / 2 for name in a}
    torch.save(b, tmp_path / "b.pt")
    for number, sources in enumerate([[wrapped(1), b], [tmp_path / "b.pt", wrapped(1)]]):
        blend = cf.blend(sources)
        blend.save(path := tmp_path / f"{number}.safetensors")
        blend.into(target := wrapped(0))
        blend.into(as_dict := weights(wrapped(0)))
        for result in (blend.state_dict(), load(path), weights(target), as_dict):
            assert_identical(result, expected)


def test_joined_permuted_and_transposed_tensors_follow_the_rules_of_transformers(device):
    from transformers.core_model_loading import (
        Chunk,
        PermuteForRope,
        Transpose,
        WeightConverter,
        revert_weight_conversion,
    )

    def with_rules(seed):
        model = make("llama", seed)
        parts = [f"self_attn.{part}_proj" for part in "qkv"]
        permute = PermuteForRope(permute_layer_names=["q_proj", "k_proj"])
        model._weight_conversions = [
            WeightConverter("self_attn.qkv", parts, operations=[Chunk(dim=0), permute]),
            WeightConverter("o_proj.weight", "o_proj.weight", operations=[Transpose()]),
        ]
        return model

    def as_saved(model):
        return revert_weight_conversion(model, weights(model))

    expected = cf.merge("dare_linear", [as_saved(with_rules(1))], as_saved(with_rules(0)), **TIES)
    target = with_rules(0).to(device)
    blend = cf.merge("dare_linear", [with_rules(1)], target, **TIES)
    in_memory = blend.state_dict(device=device)
    blend.into(target)
    assert_identical(in_memory, weights(target))
    assert_identical(as_saved(target), expected.state_dict())
    slider = cf.Curve([with_rules(1), with_rules(2)]).bind(target)
    slider.set(1)
    slider.check()
    assert_identical(weights(target), weights(with_rules(2)))


def traits(layer):
    """What a layer's config made of it."""
    return [
        (name, key, value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | int | str | None) and "idx" not in key and key[0] != "_"
    ]


def assert_layers(path, source, numbers):
    model, original = loaded(path), loaded(source)
    expected = [decoder(original).layers[number] for number in numbers]
    assert [*map(traits, decoder(model).layers)] == [*map(traits, expected)]
    found = logits(model)
    decoder(model).layers = torch.nn.ModuleList(expected)
    assert torch.equal(found, logits(model))


@pytest.mark.parametrize("kind", CONFIGS)
def test_sliced_layers_load_as_what_they_were(kind, saved, tmp_path):
    source = saved(kind)[1]
    # These can be described: dense layers stay first, and a period keeps its phase.
    ranges = {"deepseek_v3": ([1, 4], [2, 4]), "jamba": ([0, 3], [1, 4])}.get(
        kind, ([0, 3], [2, 4])
    )
    sliced(source, *ranges).save(tmp_path / "out")
    assert_layers(tmp_path / "out", source, [n for own in ranges for n in range(*own)])


@pytest.mark.parametrize(
    ("kind", "dropped", "added"),
    [
        ("gemma2", "layer_types", {}),
        ("qwen3_next", "layer_types", {"full_attention_interval": 4}),
        ("smollm3", "no_rope_layers", {}),
        ("llama4_text", "moe_layers", {}),
    ],
)
def test_a_rule_of_an_older_config_is_spelled_out(kind, dropped, added, tmp_path):
    make(kind).save_pretrained(source := tmp_path / "a")
    config = json.loads((source / "config.json").read_text())
    del config[dropped]
    (source / "config.json").write_text(json.dumps({**config, **added}))
    sliced(str(source), [0, 3], [2, 4]).save(tmp_path / "out")
    assert_layers(tmp_path / "out", source, [0, 1, 2, 2, 3])


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("deepseek_v3", "first_k_dense_replace = 2"), ("jamba", "layer_period = 2")],
)
def test_an_order_that_a_config_cannot_state_is_refused_by_name(kind, setting, saved):
    with pytest.raises(cf.MismatchError, match=setting):
        sliced(saved(kind)[0], [0, 3], [0, 4])


def test_a_layer_that_predicts_further_tokens_stays_after_the_rest(tmp_path):
    make("deepseek_v3", num_nextn_predict_layers=1).save_pretrained(source := tmp_path / "a")
    extra = {"model.layers.4.eh_proj.weight": torch.randn(4, 4)}
    save_file(load(source) | extra, source / "model.safetensors", {"format": "pt"})
    blend = sliced(str(source), [0, 4], [2, 4])
    assert blend.config["num_hidden_layers"] == 6
    assert torch.equal(blend["model.layers.6.eh_proj.weight"], *extra.values())
    with pytest.raises(cf.ArgumentError, match="has 4 layers"):
        sliced(str(source), [0, 5])
