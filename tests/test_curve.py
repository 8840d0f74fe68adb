import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_fast as cf
from ckpt_fast import reference
from tests.helpers import FLOATS, assert_identical, assert_within_contract, save, save_all, state

X = [0.2, 0.4, 0.6, 0.8, 1]
# Point: neighbor, then orders 0 to 4, for anchors holding 10, 20, 40, 30, 50.
TABLE = {
    0: [0, 10, 0, 18.57143, 75, 150],
    0.1: [5, 10, 5, 11.96429, 29.0625, 48.59375],
    0.5: [30, 20, 30, 31.96429, 32.8125, 33.59375],
    0.9: [40, 30, 40, 34.82143, 30.9375, 28.59375],
    1: [50] * 6,
}


@pytest.fixture
def anchors(tmp_path):
    values = [10, 20, 40, 30, 50]
    return save_all(
        tmp_path, [{"w": torch.full((3,), float(v)), "step": torch.tensor(v)} for v in values]
    )


@pytest.mark.parametrize("order", range(8))
@given(
    gaps=st.lists(st.floats(0.3, 2), min_size=8, max_size=14),
    share=st.floats(-0.2, 1.2),
    spare=st.integers(0, 6),
)
def test_weights_equal_scipy(order, gaps, share, spare):
    at = (np.cumsum(gaps) - 3)[: max(order + 1 + spare, 2)].tolist()
    t = at[0] + share * (at[-1] - at[0])
    expected = reference.bspline_weights(at, t, order)
    actual = cf.Curve([{}] * len(at), at, order, extrapolate=True).weights(t)
    assert actual == pytest.approx(expected, abs=1e-11 * max(map(abs, expected)))


@pytest.mark.parametrize("order", range(6))
@given(t=st.floats(0, 1.1), source=st.sampled_from(FLOATS[1:]), target=st.sampled_from(FLOATS[1:]))
def test_bspline_is_within_the_bound(order, t, source, target, tmp_path, device):
    states, at = [state(k, source) for k in range(6)], [0, 0.2, 0.35, 0.6, 0.8, 1]
    paths = save_all(tmp_path, states)
    actual = cf.bspline_interpolate_states(paths, t, at, device, target, order)
    expected = reference.bspline_interpolate_states(paths, t, at, order=order)
    weights = reference.bspline_weights(at, t, order)
    for name, tensor in actual.items():
        assert (tensor.dtype, tensor.device.type) == (target, device)
        bound = reference.error_bound(states, weights, name, target) + 1e-12
        assert ((tensor.cpu().double() - expected[name]).abs() <= bound).all()


@given(t=st.floats(0, 1.2), dtype=st.sampled_from(FLOATS[1:]))
def test_neighbor_equals_the_reference(t, dtype, tmp_path, device):
    states = [state(k) for k in range(5)]
    actual = cf.neighbor_interpolate_states(save_all(tmp_path, states), t, device, dtype)
    expected = reference.neighbor_interpolate_states(states, t)
    for name, tensor in actual.items():
        bound = reference.error_bound(states, reference.neighbor_weights(5, t), name, dtype) + 1e-12
        assert ((tensor.cpu().double() - expected[name]).abs() <= bound).all()


@pytest.mark.parametrize(("point", "expected"), TABLE.items())
def test_known_values(anchors, point, expected, device):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf
    paths, at, point = (
        OmegaConf.create(list(map(str, anchors))),
        OmegaConf.create(X),
        np.float64(point),
    )
    results = [cf.neighbor_interpolate_states(paths, point, device, torch.float32)]
    results += [
        cf.bspline_interpolate_states(paths, point, at, device, torch.float32, k) for k in range(5)
    ]
    assert [result["w"][0].item() for result in results] == pytest.approx(
        expected, rel=1e-6, abs=1e-5
    )


def test_neighbor_at_its_ends(anchors):
    def at(point):
        result = cf.neighbor_interpolate_states(anchors, point, "cpu", torch.bfloat16)
        return result["w"][0].item(), result["step"].item()

    assert [at(0), at(-1e-17), at(0.05), at(0.39), at(1.2)] == [
        (0, 10),
        (0, 10),
        (2.5, 10),
        (19.5, 20),
        (50, 50),
    ]
    for point in (-0.01, 1.21, float("nan")):
        with pytest.raises(ValueError, match="query_point"):
            at(point)


def test_a_sequence_of_points_adds_an_axis_and_none_is_float64(anchors, device):
    result = cf.bspline_interpolate_states(anchors, np.array([0.1, 0.5, 1]), X, device, None)
    assert (result["w"].shape, result["w"].dtype) == ((3, 3), torch.float64)
    assert result["w"][:, 0].tolist() == pytest.approx([29.0625, 32.8125, 50])
    assert result["step"].tolist() == [10, 40, 50]
    assert cf.bspline_interpolate_states(anchors, [], X, device, None)["w"].shape == (0, 3)


@pytest.mark.parametrize(
    ("at", "order", "point", "cause"),
    [
        ([0.4, 0.2, 0.6, 0.8, 1], 3, 0.5, "unsorted"),
        ([0.2, 0.2, 0.6, 0.8, 1], 3, 0.5, "repeated"),
        ([0.2, 0.6, 0.2 * 3, 0.8, 1], 3, 0.5, "nearly repeated"),
        (X[:4], 3, 0.5, "wrong length"),
        (X, 5, 0.5, "at least 6 anchors"),
        (X, -1, 0.5, "order"),
        (X, 2.5, 0.5, "order"),
        (X, 3, float("nan"), "NaN"),
        ([0.2, float("nan"), 0.6, 0.8, 1], 3, 0.5, "NaN"),
    ],
)
def test_bad_splines_say_why(anchors, at, order, point, cause):
    with pytest.raises(ValueError, match=cause):
        cf.bspline_interpolate_states(anchors, point, at, "cpu", torch.float32, order)


@pytest.mark.parametrize(
    "other", [{"module.w": torch.ones(3)}, {"w": torch.ones(1)}, {"w": torch.ones(3).long()}]
)
def test_the_drop_ins_match_names_and_shapes_exactly(other, tmp_path):
    paths = save_all(tmp_path, [{"w": torch.ones(3)}, other])
    with pytest.raises(cf.MismatchError, match=r"1\.safetensors"):
        cf.neighbor_interpolate_states(paths, 0.75, "cpu", torch.float32)


def test_a_rewritten_anchor_is_read_anew_and_old_results_stand(anchors, monkeypatch):
    monkeypatch.setattr("ckpt_fast.storage.files.SourceFile.is_settled", lambda self: True)
    before = cf.neighbor_interpolate_states(anchors, 1, "cpu", torch.float32)
    save(anchors[4], {"w": torch.full((3,), 7.0), "step": torch.tensor(1)}, {"now": "longer"})
    assert cf.neighbor_interpolate_states(anchors, 1, "cpu", torch.float32)["w"][0] == 7
    assert before["w"][0] == 50


def test_lora_scale_states(tmp_path, anchors, device):
    names = ["a.projector.weight", "a.projector.bias", "a.other"]
    path = save(tmp_path / "p.safetensors", {name: torch.randn(2, 3) for name in names})
    actual = cf.lora_scale_states([path, "never opened"], 0.25, device, torch.bfloat16)
    half = torch.full((2, 3), 0.5, dtype=torch.bfloat16)
    assert_identical(actual, {names[0]: half, names[1]: half * 0})
    with pytest.warns(cf.CheckpointWarning, match="no projector"):
        assert cf.lora_scale_states(anchors, 0.25, device, torch.bfloat16) == {}


def test_a_curve_is_even_and_linear_by_default(device):
    states = [state(k) for k in range(3)]
    curve = cf.Curve(states)
    assert_within_contract(curve(0.625).state_dict(device=device), states, [0, 0.75, 0.25])
    with pytest.raises(ValueError, match="extrapolate=True"):
        curve(1.5)
    assert curve.weights(1.5, extrapolate=True) == [0, -1, 2]


def test_a_sweep_equals_its_points(tmp_path, device):
    curve = cf.Curve(save_all(tmp_path, [state(k, torch.bfloat16) for k in range(5)]), order=3)
    points = [0, 0.1, 0.25, 0.9]
    for t, result in zip(points, curve.sweep(points).state_dicts(device=device), strict=True):
        assert_identical(result, curve(t).state_dict())
