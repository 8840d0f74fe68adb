"""Each merge method against its float64 reference, and the statistics behind them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_fast as cf
from ckpt_fast import _cpu, reference
from ckpt_fast.engine import line_statistics, selection
from ckpt_fast.methods.registry import METHODS
from tests.helpers import FLOATS, assert_identical, load, save_all, state

SHAPES = {"w": (300, 301), "b": (37,), "kernel": (9, 4, 3), "one": ()}
# Weights are powers of two or their sums, so that fp32 and fp64 agree on every sign vote.
WEIGHTS = {"weight": [0.5, 0.25, -0.125]}
SPARSE = {**WEIGHTS, "density": [0.3, 0.9, 1]}
DRAWN = {
    "dare_linear": SPARSE,
    "dare_ties": SPARSE,
    "della": {**SPARSE, "epsilon": [0.25, 0.1, 0.1]},
    "della_linear": {**SPARSE, "epsilon": [0.25, 0, 0.1]},
}
CASES = [
    ("linear", 3, False, WEIGHTS),
    ("linear", 3, False, {**WEIGHTS, "normalize": False}),
    ("passthrough", 1, False, {"scale": 0.5}),
    ("task_arithmetic", 3, True, {**WEIGHTS, "lambda_": 0.7}),
    ("task_arithmetic", 3, True, {**WEIGHTS, "normalize": True}),
    ("slerp", 1, True, {"t": 0.3}),
    ("nuslerp", 2, False, {"weight": [1, 3]}),
    ("nuslerp", 2, True, {"weight": [1, 3]}),
    ("multislerp", 3, False, {"weight": [1, 2, 4]}),
    ("multislerp", 3, True, {"weight": [1, 2, 4], "normalize_weights": False}),
    ("karcher", 3, False, {}),
    ("karcher", 3, False, {"max_iter": 1}),
    ("model_stock", 3, True, {}),
    ("ties", 3, True, SPARSE),
    ("ties", 3, True, {**SPARSE, "normalize": False, "lambda_": -0.5}),
    ("breadcrumbs", 3, True, {**SPARSE, "gamma": [0.05, 0.5, 0]}),
    ("breadcrumbs", 3, True, {**SPARSE, "normalize": True, "rescale": True}),
    ("breadcrumbs_ties", 3, True, SPARSE),
    ("ties", 3, True, {**WEIGHTS, "density": [0, 0.5, 0]}),
    ("nuslerp", 2, False, {"weight": [1, 3], "nuslerp_flatten": False}),
    ("nuslerp", 2, True, {"weight": [1, 3], "nuslerp_flatten": False, "nuslerp_row_wise": True}),
    ("model_stock", 3, True, {"filter_wise": True}),
    ("nearswap", 1, True, {"t": 0.1}),
    ("sce", 3, True, {}),
    ("sce", 2, True, {"select_topk": 0.3}),
    ("sce", 1, True, {"select_topk": 0.3}),
    ("arcee_fusion", 1, True, {}),
    ("ram", 3, True, {"epsilon": 0.2}),
    ("ramplus_tl", 3, True, {"epsilon": 0.3, "r": 0.5, "alpha": 2}),
]


def family(count, dtype=torch.bfloat16, shapes=SHAPES, spread=0.2):
    """A base, and models whose deltas have something in common."""
    base, trend = state(100, shapes=shapes), state(101, shapes=shapes)
    models = [
        {k: base[k] + spread * (x + 0.5 * trend[k]) for k, x in state(i, shapes=shapes).items()}
        for i in range(count)
    ]
    return [{k: x.to(dtype) for k, x in tensors.items()} for tensors in [base, *models]]


def assert_close(actual, expected):
    assert (actual.cpu().double() - expected).abs().max() <= 2e-6 * expected.abs().max()


def test_every_method_has_a_case():
    assert {case[0] for case in CASES} | set(DRAWN) == set(METHODS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("method", "count", "has_base", "parameters"), CASES)
def test_against_the_reference(method, count, has_base, parameters, dtype, device):
    base, *models = family(count, dtype)
    base = base if has_base else None
    result = cf.merge(method, models, base, **parameters).state_dict("fp32", device)
    for name in ("w", "b", "kernel"):
        assert_close(
            result[name],
            reference.merge(method, [m[name] for m in models], base and base[name], **parameters),
        )


@pytest.mark.parametrize(
    ("method", "count", "parameters"),
    [("arcee_fusion", 1, {}), ("model_stock", 2, {"filter_wise": 1})],
)
def test_long_rows_are_measured_in_pieces(method, count, parameters, monkeypatch):
    monkeypatch.setattr(line_statistics, "_LONG", 1000)
    base, *models = family(count, shapes={"w": (3, 2 * _cpu.STATISTICS_BLOCK + 5)})
    result = cf.merge(method, models, base, **parameters).state_dict("fp32")["w"]
    assert_close(result, reference.merge(method, [m["w"] for m in models], base["w"], **parameters))


def test_slerp_of_nearly_parallel_tensors_is_lerp():
    base, model = family(1, spread=0.01)
    assert_identical(
        cf.merge("slerp", [base, model], t=0.25).state_dict(),
        cf.blend([base, model], [0.75, 0.25]).state_dict(),
    )


def test_tiny_deltas_keep_their_angle():
    base, *models = family(2, torch.float64, spread=1e-10)
    result = cf.merge("nuslerp", models, base, weight=[1, 1]).state_dict()["w"]
    expected = reference.merge("nuslerp", [m["w"] for m in models], base["w"], weight=[1, 1])
    assert (result - expected).norm() < 1e-5 * (expected - base["w"]).norm()


def test_a_gram_matrix_of_a_billion_elements():
    a, b = (
        torch.full((1, 1 << 20), x, dtype=torch.float16).expand(1 << 10, -1)
        for x in (1.0, 1 + 2**-10)
    )
    assert cf.diff([{"x": a}, {"x": b}]).comparisons[0].tensors["x"].relative_distance == 2**-10


def kept_by_ties(delta, density):
    zero = {"x": torch.zeros_like(delta)}
    return cf.merge("ties", [{"x": delta}], zero, weight=1, density=density).state_dict()["x"] != 0


def assert_keeps_the_largest(delta, density):
    order = delta.float().abs().sort(descending=True, stable=True).indices
    expected = torch.zeros(len(delta), dtype=torch.bool)
    expected[order[: max(1, int(density * len(delta)))]] = True
    assert torch.equal(kept_by_ties(delta, density), expected & (delta.float() != 0))


@given(length=st.integers(1, 3000), density=st.floats(1e-6, 1), dtype=st.sampled_from(FLOATS[:4]))
def test_selection_is_exact(length, density, dtype):
    assert_keeps_the_largest(state(length, dtype, {"x": (length,)})["x"], density)


@pytest.mark.parametrize("density", [1e-9, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("kind", ["fp32", "bf16", "constant", "ramp", "mostly zero", "bad sample"])
def test_selection_in_large_tensors(kind, density, monkeypatch):
    x = state(0, shapes={"x": (700_001,)})["x"]
    if kind == "bad sample":
        monkeypatch.setattr(selection, "_SAMPLE_MARGIN", 0)
    shaped = {
        "bf16": x.bfloat16(),
        "constant": x.sign(),
        "ramp": x.sort().values,
        "mostly zero": x * (x > 2),
    }
    assert_keeps_the_largest(shaped.get(kind, x), density)


def test_selection_with_little_room_for_candidates(tmp_path):
    shapes = {str(k): (70_000 * k,) for k in range(1, 7)}
    delta = {
        name: x.where(x.abs() > 0.1 * int(name), 0) for name, x in state(0, shapes=shapes).items()
    }
    blend = cf.merge(
        "breadcrumbs", [delta], {k: 0 * x for k, x in delta.items()}, weight=1, density=0.6
    )
    blend.save(tmp_path / "out", memory="1MB")
    for name, x in load(tmp_path / "out").items():
        expected = reference.merge("breadcrumbs", [delta[name]], 0 * x, density=[0.6])
        assert torch.equal(x.double(), expected)


def test_a_tied_vote_counts_as_positive():
    zero, up, down = ({"x": torch.tensor([value])} for value in (0.0, 2.0, -2.0))
    assert cf.merge("ties", [down, up], zero, weight=[0.5, 0.5]).state_dict()["x"] == 2


def dare_masks(base, models, density, seed):
    """Each model's draws, shown by merging with all the weight on it."""
    ones = [{name: tensor + 1 for name, tensor in base.items()}] * len(models)
    weights = np.eye(len(models)).tolist()
    results = [
        cf.merge("dare_linear", ones, base, weight=row, density=density, seed=seed).state_dict()
        for row in weights
    ]
    return {name: [result[name] != base[name] for result in results] for name in base}


@pytest.mark.parametrize("method", DRAWN)
def test_random_methods_against_the_reference(method, device):
    base, *models = family(3, torch.float32)
    parameters, alone = DRAWN[method], method.partition("_")[0] + "_linear"
    each = [
        cf.merge(alone, models, base, seed=7, **{**parameters, "weight": row}).state_dict("fp64")
        for row in np.eye(3).tolist()
    ]
    result = cf.merge(method, models, base, seed=7, **parameters).state_dict(device=device)
    for name in SHAPES:
        kept, own = [one[name] != base[name] for one in each], [m[name] for m in models]
        assert_close(
            result[name], reference.merge(method, own, base[name], kept=kept, **parameters)
        )


@pytest.mark.parametrize("row", [2, 7, 64, 301])
def test_della_keeps_each_element_by_its_rank_and_independently(row):
    count, line = 20_000, state(row, shapes={"x": (row,)})["x"]
    line[1] = -line[0]
    delta = line.repeat(count, 1)
    blend = cf.merge("della", [{"x": delta}], {"x": 0 * delta}, weight=1, density=0.45, epsilon=0.4)
    kept = (blend.state_dict()["x"] != 0).double()
    error = kept.mean(0) - reference.della_chances(line, 0.45, 0.4)
    assert error.abs().max() < 4 * math.sqrt(0.25 / count)
    assert (torch.corrcoef(kept.T) - torch.eye(row)).abs().max() < 5.5 / math.sqrt(count)


def test_della_ranks_a_long_row_in_pieces():
    delta = state(0, shapes={"x": (3 * _cpu.LONGEST_DUEL_ROW + 1,)})["x"]
    blend = cf.merge("della", [{"x": delta}], {"x": 0 * delta}, weight=1, density=0.5, epsilon=0.4)
    kept, chances = blend.state_dict()["x"] != 0, reference.della_chances(delta, 0.5, 0.4)
    for part in (chances < 0.2, chances > 0.8):
        assert kept[part].double().mean() == pytest.approx(float(chances[part].mean()), abs=0.01)


def test_the_draws_of_a_seed_never_change():
    delta = torch.arange(1.0, 25).view(2, 12)
    for method, expected in (
        ("dare_linear", "110000000001110101101010"),
        ("della", "100000010001111101101010"),
    ):
        blend = cf.merge(method, [{"x": delta}], {"x": 0 * delta}, weight=1, density=0.5, seed=3)
        assert "".join("01"[bool(x)] for x in blend.state_dict()["x"].flatten()) == expected


def test_dare_draws_are_independent():
    count = 1 << 20
    base = {"a": torch.zeros(count), "b": torch.zeros(count)}
    first, second = dare_masks(base, [0, 0], 0.3, 0), dare_masks(base, [0, 0], 0.3, 1)
    draws = [
        *first["a"],
        first["b"][0],
        second["a"][0],
        *(first["a"][0].roll(lag) for lag in (1, 2, 16, 4096, 65536)),
    ]
    assert all(abs(mask.double().mean() - 0.3) < 4 * math.sqrt(0.21 / count) for mask in draws)
    correlations = torch.corrcoef(torch.stack(draws).double()) - torch.eye(len(draws))
    assert correlations.abs().max() < 4.5 / math.sqrt(count)


THINNED = {"weight": [0.6, 0.3], "density": 0.4, "rescale": True}


@pytest.mark.parametrize(
    ("method", "count", "parameters"),
    [
        ("slerp", 1, {"t": 0.4}),
        *((method, 2, THINNED) for method in ("ties", "dare_ties", "breadcrumbs_ties", "della")),
        ("sce", 3, {"select_topk": 0.4}),
        ("arcee_fusion", 1, {}),
        ("ramplus_tl", 2, {"epsilon": 0.3, "alpha": 9}),
        ("model_stock", 2, {"filter_wise": True}),
        ("nuslerp", 2, {"weight": 1, "nuslerp_flatten": False, "nuslerp_row_wise": True}),
    ],
)
def test_bytes_do_not_depend_on_how_the_work_is_split(
    method, count, parameters, tmp_path, monkeypatch, device
):
    states = family(count, shapes={**SHAPES, "big": (1001, 703)})
    expected = cf.merge(method, states[1:], states[0], **parameters).state_dict("fp64")
    strided = [
        {k: x.T.contiguous().T if x.ndim == 2 else x for k, x in tensors.items()}
        for tensors in states
    ]
    paths = save_all(tmp_path, states)
    for isa, threads, (base, *models) in zip(_cpu.isas() * 3, "137", [paths, strided, paths]):
        monkeypatch.setenv("CKPT_FAST_ISA", isa)
        monkeypatch.setenv("CKPT_FAST_THREADS", threads)
        blend = cf.merge(method, models, base, **parameters)
        blend.save(
            tmp_path / threads,
            "fp64",
            1000,
            device=device,
            memory="1MB" if threads == "3" else "1GB",
        )
        assert_identical(load(tmp_path / threads), expected)
    expected = cf.merge(method, states[1:], states[0], **parameters).state_dict()
    cf.merge(method, states[1:], states[0], **parameters).into(states[1])
    assert_identical(states[1], expected)


@pytest.mark.parametrize(
    ("method", "count", "has_base", "parameters"),
    [*CASES[3:], *((name, 3, True, DRAWN[name]) for name in DRAWN)],
)
def test_masks_zeros_counters_and_nan(method, count, has_base, parameters):
    fixed = {
        "mask": torch.tensor([[0, -math.inf, 1], [0, 0, 1]]),
        "zero": torch.zeros(4),
        "none": torch.ones(0),
        "ids": torch.arange(3),
    }
    base, *models = ({**tensors, **fixed} for tensors in family(count, shapes={"w": (3, 5)}))
    result = cf.merge(method, models, base if has_base else None, **parameters).state_dict()
    assert result.pop("w").isfinite().all()
    assert all(torch.allclose(result[name], fixed[name]) for name in fixed)
    models[-1]["w"][1, 4] = math.nan
    with pytest.raises(
        cf.NonFiniteError, match=rf"input {count - 1 + has_base} .* 'w' at \[1, 4\]"
    ):
        cf.merge(method, models, base if has_base else None, **parameters).state_dict()


def test_settings_vary_by_tensor_and_the_base_may_be_listed():
    base, model = (
        {f"layers.{i}.{part}": torch.tensor(x) for i in range(3) for part in "ab"}
        for x in (1.0, 3.0)
    )
    result = cf.merge(
        "task_arithmetic", [base, model], base, weight=[9, {".a": [0, 1], "*": 2}]
    ).state_dict()
    assert [x.item() for x in result.values()] == [1, 5, 2, 5, 3, 5]


@pytest.mark.parametrize(
    ("method", "count", "parameters", "message"),
    [
        ("della", 2, {"weight": 1, "density": 0.9}, "Make epsilon 0.1 or less"),
        ("tise", 2, {}, "Did you mean 'ties'"),
        ("ties", 2, {"weight": 1, "densty": 0.5}, "Did you mean 'density'"),
        ("ties", 2, {}, "needs the parameter 'weight'"),
        ("ties", 2, {"weight": [1, -1]}, "sum to zero"),
        ("ties", 2, {"weight": [1]}, "2 models but 1 values"),
        ("ties", 2, {"weight": 1, "density": -1}, "density must be from 0 to 1"),
        ("ties", 2, {"weight": 1, "density": [1, [0.5, 1.5]]}, "not 1.5"),
        ("model_stock", 1, {}, "at least 2 models besides the base"),
        ("slerp", 2, {"t": 0}, "exactly 1 model besides"),
        ("linear", 2, {"weight": 1}, "takes no base"),
    ],
)
def test_mistakes(method, count, parameters, message):
    with pytest.raises(cf.ArgumentError, match=message):
        cf.merge(method, [state(k) for k in range(count)], state(9), **parameters)


@pytest.mark.parametrize("method", ["ties", "dare_linear", "task_arithmetic"])
def test_no_weight_at_all_gives_the_base(method):
    base, *models = family(2)
    assert_identical(cf.merge(method, models, base, weight=0, normalize=True).state_dict(), base)
