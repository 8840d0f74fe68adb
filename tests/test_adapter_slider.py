"""Strengths that vary by tensor, and the slider of adapters, against PEFT and plain torch."""

import copy

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import assert_identical, cli, load
from tests.test_lora import adapted, assert_near, convolutions
from tests.tiny_models import llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A base's folder, a LoRA's and a DoRA's; and what PEFT adds to the base for each."""
    root, base = tmp_path_factory.mktemp("adapters"), llama(1)
    base.save_pretrained(root / "base")
    kinds = {
        "lora": {"target_modules": "all-linear", "modules_to_save": ["model.norm"]},
        "dora": {"target_modules": ["q_proj"], "use_dora": True},
    }
    merged = [
        adapted(base, root / name, 0, **options).merge_and_unload().state_dict()
        for name, options in kinds.items()
    ]
    deltas = [{k: own[k].double() - v for k, v in base.state_dict().items()} for own in merged]
    return root / "base", [root / name for name in kinds], deltas


def expected(deltas, strengths):
    """`strengths` gives those of a tensor, from its name."""
    return {
        name: value + sum(s * delta[name] for s, delta in zip(strengths(name), deltas))
        for name, value in llama(1).state_dict().items()
    }


def test_strengths_vary_by_pattern_and_depth(pair, tmp_path):
    def strengths(name):
        depth = int(name.split(".")[2]) / 3 if ".layers." in name else 0
        return (0, 0) if ".mlp." in name else (0.5, 1 - depth)

    base, adapters, deltas = pair
    result = cf.lora(base, adapters, {"mlp": [0, 0], "*": [0.5, [1, 0]]}).state_dict()
    assert_near(result, expected(deltas, strengths), 1e-6)
    by_adapter = [{"mlp": 0, "*": 0.5}, [1, 0]]
    assert_identical(cf.lora(base, adapters, by_adapter).state_dict(), result)
    out = tmp_path / "out.safetensors"
    cli("lora", base, *adapters, "--strengths", "0.5,1:0", "--strengths-for", "mlp=0,0", "-o", out)
    assert_identical(load(out), result)
    with pytest.raises(cf.ArgumentError, match="'mpl' matches no tensor"):
        cf.lora(base, adapters, {"mpl": [0, 0], "*": [1, 1]})


@pytest.mark.parametrize("live", [False, True], ids=["files", "the target itself"])
def test_each_step_is_a_bake_and_zero_is_the_base(live, pair, device):
    base, adapters, deltas = pair
    model = llama(1).to(device)
    baked = cf.lora(model if live else base, adapters, [1, 0])
    slider = baked.bind(model)
    for strengths in [0.7, 0.3], [-2, 1], {"layers.2": [1, 1], "*": [0, 0.5]}, [0.7, 0.3]:
        slider.set(strengths)
        assert_identical(model.state_dict(), cf.lora(base, adapters, strengths).state_dict())
    assert slider.strengths == [0.7, 0.3]
    assert_near(model.state_dict(), expected(deltas, lambda _: (0.7, 0.3)), 1e-6)
    assert_identical(baked.state_dict(), cf.lora(base, adapters, [1, 0]).state_dict())
    slider.set([0, 0])
    assert_identical(model.state_dict(), llama(1).state_dict())


def test_it_follows_a_cast_and_restores_on_exit(pair, device):
    base, [adapter, _], _ = pair
    model, half = llama(1).to(device), cf.lora(base, adapter, 0.5).state_dict("fp16")
    with cf.lora(model, adapter).bind(model) as slider:
        slider.set(1)
        model.half()
        slider.set(0.5)
        assert_identical(model.state_dict(), half)
        with pytest.raises(cf.NonFiniteError, match="out of range.*back at strengths 0.5"):
            slider.set(1e9)
        assert_identical(model.state_dict(), half)
        with pytest.raises(cf.ArgumentError, match="1 adapters but 2 strengths"):
            slider.set([1, 1])
    assert_identical(model.state_dict(), llama(1).half().state_dict())


def test_only_adapted_tensors_are_written(pair):
    base, [_, adapter], _ = pair
    model, before = llama(2), llama(2).state_dict()
    cf.lora(base, adapter).bind(model).set(1)
    changed = [name for name, own in model.state_dict().items() if not own.equal(before[name])]
    assert changed == [name for name in before if "q_proj" in name]


def test_channels_last_convolutions(tmp_path, device):
    merged = adapted(convolutions(), tmp_path, 0, target_modules=["0", "2"]).merge_and_unload()
    model = convolutions().to(device)
    model[0].to(memory_format=torch.channels_last)
    slider = cf.lora(model, tmp_path).bind(model)
    for strength in 3, 1:
        slider.set(strength)
    assert_near(model.state_dict(), merged.state_dict(), 1e-6)


def test_a_target_that_ties_what_the_adapter_would_untie_is_refused(tmp_path):
    model = llama(1, tied=True)
    adapted(model, tmp_path, 0, target_modules=["embed_tokens"])
    with pytest.raises(cf.MismatchError, match="the target ties the two"):
        cf.lora(model, tmp_path, 0).bind(model)


def test_a_model_made_in_inference_mode(pair):
    base, [adapter, _], _ = pair
    with torch.inference_mode():
        model = copy.deepcopy(llama(1))
    slider = cf.lora(model, adapter).bind(model)
    for strength in 2, 1:
        slider.set(strength)
    assert_identical(model.state_dict(), cf.lora(base, adapter).state_dict())
