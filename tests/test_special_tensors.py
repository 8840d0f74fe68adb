"""Variances, spectral-norm vectors and position ids; and NaN where a method might overlook it."""

import pytest
import torch
from torch import nn

import ckpt_fast as cf
from tests.helpers import assert_identical, cli, save_all, save_model, state


def norm(variance):
    layer = nn.BatchNorm1d(70).eval()
    layer.running_var[5:] = variance
    return layer


NEGATIVE = {
    "cubic": lambda: cf.Curve([norm(1), norm(0.05), norm(0.05), norm(1)], order=3)(0.5),
    "extrapolated": lambda: cf.blend([norm(1), norm(0.1)], [-0.5, 1.5]),
    "arithmetic": lambda: cf.merge("task_arithmetic", [norm(0.4), norm(0.3)], norm(1), weight=1),
    "sparse": lambda: cf.merge("ties", [norm(0.4), norm(0.3)], norm(1), weight=1, normalize=False),
}


@pytest.mark.parametrize("dtype", ["fp64", "bf16"])
@pytest.mark.parametrize("kind", NEGATIVE)
def test_a_negative_variance_is_an_error(kind, dtype, device, tmp_path):
    with pytest.raises(cf.NonFiniteError, match=r"'running_var' would be negative at \[5\]"):
        NEGATIVE[kind]().save(tmp_path / "out", dtype, device=device)
    assert not list(tmp_path.iterdir())
    assert NEGATIVE[kind]().state_dict(dtype, device, check_finite=False)["running_var"][5] < 0


def test_the_advised_weights_keep_a_variance_positive():
    weight = {"running_var": 0.5, "*": 1}
    merged = cf.merge("task_arithmetic", [norm(0.4), norm(0.2)], norm(1), weight=weight)
    assert merged.state_dict()["running_var"][5].item() == pytest.approx(0.3)


def test_a_slider_refuses_a_negative_variance_and_the_drop_in_warns(device):
    anchors = [norm(v).state_dict() for v in (1, 0.05, 0.05, 1)]
    slider = cf.Curve(anchors, order=3).bind(norm(1).to(device))
    slider.set(0.1)
    slider.check()
    with pytest.raises(cf.NonFiniteError, match="negative"):  # noqa: PT012
        slider.set(0.5)
        slider.check()
    with pytest.warns(cf.CheckpointWarning, match="negative.*\n  running_var"):
        result = cf.bspline_interpolate_states(anchors, 1.5, [0, 1, 2, 3], device, torch.float32)
    assert result["running_var"][5].item() == pytest.approx(-0.06875)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_vectors_come_from_the_heaviest_input(apply, device):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(apply(nn.Linear(9, 40)), nn.utils.weight_norm(nn.Linear(40, 9))).eval()

    states = [model(k).state_dict() for k in range(3)]
    vectors = [name for name in states[0] if name.startswith("0.") and name.endswith(("_u", "_v"))]
    assert len(vectors) == 2

    def source_of(result):
        assert not any(
            torch.equal(result["1.weight_v"].cpu(), s["1.weight_v"].half()) for s in states
        )
        return [
            all(torch.equal(result[n].cpu(), s[n].half()) for n in vectors) for s in states
        ].index(True)

    blends = [
        cf.blend(states, [0.2, 0.5, 0.3]),
        cf.average(states),
        cf.merge("slerp", states[:2], t=0.3),
        cf.merge("ties", states[1:], states[0], weight=[0.6, 0.4], density=0.5),
    ]
    assert [source_of(blend.state_dict("fp16", device)) for blend in blends] == [1, 2, 0, 1]
    live = model(9).to(device).half()
    slider = cf.Curve(states, order=2).bind(live)
    for t, heaviest in ((0.1, 0), (0.9, 2), (0.6, 1)):
        slider.set(t)
        slider.check()
        assert source_of(live.state_dict()) == heaviest


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_position_ids_that_differ(dtype):
    a, b = ({"text.position_ids": torch.arange(77).to(dtype), **state(k)} for k in range(2))
    b["text.position_ids"][41] = 40
    with pytest.warns(cf.CheckpointWarning, match="kept 1 tensor.*\n  text.position_ids"):
        assert cf.blend([a, b], like=a).state_dict()["text.position_ids"][41] == 41
    if dtype.is_floating_point:
        assert cf.blend([a, b], [0.6, 0.4]).state_dict()["text.position_ids"][41] == 41
    else:
        with pytest.raises(cf.MismatchError, match="--like"):
            cf.blend([a, b]).state_dict()


@pytest.mark.parametrize(
    ("method", "broken", "parameters"),
    [
        ("model_stock", 0, {}),
        ("nuslerp", 0, {"weight": 0.5}),
        ("multislerp", 0, {"weight": 0.5}),
        ("multislerp", 3, {"weight": [0.5, 0.5, 0]}),
        ("nuslerp", 2, {"weight": [1, 0]}),
    ],
)
def test_a_nan_that_decides_an_angle_is_named(method, broken, parameters, tmp_path, device):
    states = [state(k) for k in range(max(3, broken + 1))]
    states[broken]["a.bias"][5] = torch.nan
    base, *models = save_all(tmp_path, states)
    with pytest.raises(
        cf.NonFiniteError, match=rf"{broken}.safetensors holds NaN.*'a.bias' at \[5\]"
    ):
        cf.merge(method, models, base, **parameters).state_dict(device=device)


def test_a_mask_that_every_input_holds_passes_a_spherical_merge():
    base, *models = ({"mask": torch.tensor([0, -torch.inf])} for _ in range(3))
    assert_identical(cf.merge("model_stock", models, base).state_dict(), base)


def test_a_recipes_cast_is_checked_like_a_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, large in (("a", 1e5), ("b", 2e5)):
        save_model(tmp_path / name, {"w": torch.tensor([1, large, -1e30]).bfloat16()})
    recipe = "{merge_method: linear, models: [a, b], parameters: {weight: 1}, dtype: float16}"
    (tmp_path / "r.yml").write_text(recipe)
    error = cli("merge", "r.yml", "o", ok=False).stderr
    assert "'w' at [1] is out of range for float16, chiefly because of a." in error
    allowed = cf.recipe("r.yml").state_dict(check_finite=False)
    assert allowed["w"].tolist() == [1, torch.inf, -torch.inf]
