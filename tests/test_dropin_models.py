"""The drop-ins for model packages, training and binarized layers."""

import hashlib
import io
import os
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import ckpt_fast as cf
from tests.helpers import assert_identical
from tests.test_dropin_files import Payload, leave_a_mark
from tests.tiny_models import llama


class Net(nn.Module):
    @cf.capture_init
    def __init__(self, width, note=None):
        super().__init__()
        self.note = note
        self.layers = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))


class Wide(Net):
    @cf.capture_init
    def __init__(self, factor, **rest):
        super().__init__(4 * factor, rest)


def quantizing(**chosen):
    return SimpleNamespace(**{"diffq": 0, "qat": 0, "min_size": 0.001, "group_size": 8, **chosen})


def test_a_package_round_trips_through_a_file(tmp_path):
    plain = [Fraction(39, 5), Path("a/b"), np.float32(1.5), np.int64(3)]
    model = Wide(2, plain=plain)
    assert model._init_args_kwargs == ((2,), {"plain": plain})
    package = cf.serialize_model(model, OmegaConf.create({"a": 1, "b": "${a}"}))
    assert package["training_args"] == {"a": 1, "b": 1}
    path = cf.save_with_checksum(package, tmp_path / "net.th")
    torch.save(package, expected := io.BytesIO())
    assert path.read_bytes() == expected.getvalue()
    assert os.listdir(tmp_path) == [f"net-{hashlib.sha256(expected.getvalue()).hexdigest()[:8]}.th"]
    loaded = cf.load_model(path)
    assert loaded.note == {"plain": plain}
    assert_identical(loaded.state_dict(), model.half().float().state_dict())


def test_unknown_keywords_are_dropped_unless_strict():
    package = cf.serialize_model(Net(4), {}, half=False)
    package["kwargs"]["old"] = 1
    with pytest.warns(cf.CheckpointWarning, match="'old'"):
        cf.load_model(package)
    assert package["kwargs"] == {"old": 1}
    with pytest.raises(TypeError, match="old"):
        cf.load_model(package, strict=True)
    with pytest.raises(ValueError, match="dict or a path"):
        cf.load_model(3)


def test_a_file_cannot_run_code(tmp_path):
    package, path = cf.serialize_model(Net(4), {}), tmp_path / "net.th"
    for change in (
        {"training_args": Payload(leave_a_mark, tmp_path / "ran")},
        {"klass": leave_a_mark, "args": [str(tmp_path / "ran")]},
        {"klass": torch.Tensor},
    ):
        torch.save({**package, **change}, path)
        with pytest.raises(
            cf.FormatError, match=r"would run .*allowed=\[.*(leave_a_mark|Tensor)\]"
        ):
            cf.load_model(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("args", [quantizing(), quantizing(diffq=1e-4), quantizing(qat=6)])
def test_packages_pass_to_and_from_demucs(args, tmp_path):
    from demucs import states
    from demucs.demucs import Demucs

    model = Demucs(["a", "b"], channels=16, depth=2)
    quantizer = cf.get_quantizer(model, args, torch.optim.SGD(model.parameters(), 0.1))
    assert (
        type(quantizer).__name__
        == {0: "NoneType", 1e-4: "DiffQuantizer", 6: "UniformQuantizer"}[args.diffq or args.qat]
    )
    settings = OmegaConf.create({"rate": 1})
    states.save_with_checksum(
        states.serialize_model(model, settings, quantizer), tmp_path / "theirs.th"
    )
    [theirs] = tmp_path.iterdir()
    ours = cf.save_with_checksum(
        cf.serialize_model(model, settings, quantizer), tmp_path / "ours.th"
    )
    with pytest.raises(cf.FormatError, match=r"allowed=\[demucs.demucs.Demucs\]"):
        cf.load_model(theirs)
    expected = states.load_model(torch.load(theirs, weights_only=False)).state_dict()
    assert_identical(cf.load_model(theirs, allowed=[Demucs]).state_dict(), expected)
    assert_identical(states.load_model(torch.load(ours, weights_only=False)).state_dict(), expected)
    state = cf.get_state(model, quantizer)
    assert cf.set_state(model, state, quantizer) is state
    assert state.get("__quantized", False) == (quantizer is not None)


def test_without_diffq(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffq", None)
    with pytest.raises(ImportError, match="pip install diffq"):
        cf.get_quantizer(Net(4), quantizing(qat=4))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("width", [4, 300])
def test_get_state_copies(half, width):
    model = Net(width)
    model.layers[1].num_batches_tracked += 375272
    state = cf.get_state(model, None, half)
    assert_identical(
        state,
        {
            k: v.half() if half and v.is_floating_point() else v
            for k, v in model.state_dict().items()
        },
    )
    for tensor in state.values():
        tensor.fill_(7)
    assert not any((tensor == 7).any() for tensor in model.state_dict().values())


def test_get_state_refuses_to_overflow():
    model = Net(4)
    model.layers[1].running_var[2] = 1e6
    with pytest.raises(cf.NonFiniteError, match="running_var"):
        cf.get_state(model, None, half=True)


def test_copies_are_independent_even_of_each_other():
    big = torch.ones(300, 300)
    copied = cf.copy_state(
        {"a": big, "b": big, "p": nn.Parameter(torch.ones(2)), "extra": {"n": [1]}}
    )
    copied["a"].zero_()
    assert (big.all(), copied["b"].all(), copied["p"].requires_grad, copied["extra"]) == (
        True,
        True,
        False,
        {"n": [1]},
    )


def test_swap_state_always_restores():
    model = Net(300)
    before = cf.copy_state(model.state_dict())
    with cf.swap_state(model, {"layers.0.bias": torch.zeros(300)}):
        assert not model.layers[0].bias.any()
        model.layers[1].running_mean += 1
    assert_identical(model.state_dict(), before)
    misfit = {"layers.0.weight": torch.zeros(300, 300), "layers.0.bias": torch.zeros(1)}
    for state, error in ((misfit, RuntimeError), ({"other": torch.ones(1)}, ValueError)):
        with pytest.raises(error), cf.swap_state(model, state):
            pass
        assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("has_helper", [True, False])
def test_prepare_for_training(has_helper, monkeypatch):
    model = llama(0).bfloat16().train()
    if not has_helper:
        monkeypatch.delattr("transformers.PreTrainedModel.enable_input_require_grads")
        monkeypatch.setattr(model, "main_input_name", "other", raising=False)
    assert cf.prepare_model_for_training(model) is model
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, False)}
    assert model.is_gradient_checkpointing
    assert model(torch.arange(4)[None]).logits.requires_grad


def test_prepare_for_eval():
    model = llama(0, tied=True).train()
    model.model.norm.weight.data[3] = -1e6
    with pytest.raises(cf.NonFiniteError, match=r"model\.norm\.weight"):
        cf.prepare_model_for_eval(model)
    assert {(p.dtype, p.requires_grad, model.training) for p in model.parameters()} == {
        (torch.float32, True, True)
    }
    model.model.norm.weight.data[3] = -1e9
    assert cf.prepare_model_for_eval(model) is model
    assert {(p.dtype, p.requires_grad, model.training) for p in model.parameters()} == {
        (torch.float16, False, False)
    }


def test_generate_sample_test(model, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    path = model("HuggingFaceTB/SmolLM2-135M")
    language_model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(path),
        AutoTokenizer.from_pretrained(path),
    )
    cf.generate_sample_test(language_model, tokenizer, prompt="The capital of France is")
    text = capsys.readouterr().out.removesuffix("\n")
    assert text.startswith("The capital of France is")
    assert 10 < len(tokenizer(text)["input_ids"]) <= 60


class Binary(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(weight.sign()),
            None if bias is None else nn.Parameter(bias),
        )

    def get_save_weight_dict(self):
        return {"weight": self.weight.data, "bias": None if self.bias is None else self.bias.data}


def stack():
    return nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2, bias=False)), nn.Linear(2, 2)
    )


def test_binarized_layers_round_trip(tmp_path, monkeypatch):
    source = stack()
    source[0], source[1][0] = (
        Binary(torch.randn(2, 2), torch.randn(2)),
        Binary(torch.randn(2, 2), None),
    )
    assert cf.get_bnn_meta(source) == {"0": "Binary", "1.0": "Binary"}
    assert list(cf.get_bnn_weights(source)) == ["0_weight", "0_bias", "1.0_weight", "1.0_bias"]
    cf.save_bnn(source, folder := tmp_path / "a" / "b")
    assert sorted(os.listdir(folder)) == ["meta.json", "weights.pth"]

    with pytest.raises(ValueError, match="layers="):
        cf.load_bnn(stack(), folder)
    with pytest.raises(ValueError, match="not a binarized layer class"):
        cf.load_bnn(stack(), folder, layers={"Binary": print})
    with pytest.raises(ValueError, match=r"no linear or binarized layer at:\n  1\.0"):
        cf.load_bnn(short := stack()[:1], folder, layers={"Binary": Binary})
    assert type(short[0]) is nn.Linear
    monkeypatch.setitem(sys.modules, "quant", SimpleNamespace(Binary=Binary))
    target = stack()
    target[0] = Binary(torch.zeros(2, 2), None)
    assert cf.load_bnn(target, folder) is target
    assert_identical(target[:2].state_dict(), source[:2].state_dict())
    assert type(target[2]) is nn.Linear


def test_swap_state_undoes_casts_and_new_tensors():
    model = Net(4)
    before = cf.copy_state(model.state_dict())
    with cf.swap_state(model, {}):
        model.half().register_buffer("new", torch.ones(1))
        model.layers[0].bias = nn.Parameter(torch.ones(9))
    assert_identical(model.state_dict(), before)


def test_an_array_loads_once_it_is_allowed(tmp_path):
    path = cf.save_with_checksum(
        cf.serialize_model(Net(4, np.arange(3.0)), {}), tmp_path / "net.th"
    )
    with pytest.raises(cf.FormatError, match="ndarray"):
        cf.load_model(path)
    assert cf.load_model(path, allowed=[np.ndarray, np.ones(1).__reduce__()[0]]).note.tolist() == [
        0,
        1,
        2,
    ]
