"""Each rule of the numeric contract in docs/numerics.md."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_fast as cf
from ckpt_fast import _cpu, reference
from tests.helpers import (
    E4M3,
    E5M2,
    FLOATS,
    assert_identical,
    assert_within_contract,
    bits,
    load,
    raw_file,
    save_all,
    save_misaligned,
    state,
)

INF, NAN = math.inf, math.nan


def mix(columns, weights=None, dtype=None, source=None, device="cpu", **options):
    inputs = [{"x": torch.tensor(column, dtype=source)} for column in columns]
    return cf.blend(inputs, weights).state_dict(dtype, device, **options)["x"].cpu()


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
@given(
    weights=st.lists(st.floats(-2, 2, width=32, allow_subnormal=False), min_size=1, max_size=6),
    length=st.integers(0, 400),
    shift=st.integers(0, 63),
)
def test_sums_are_within_the_bound(source, target, weights, length, shift, tmp_path, device):
    states = [state(k + length, source, {"x": (length,), "y": (3,)}) for k in range(len(weights))]
    paths = [save_misaligned(tmp_path / f"{k}.sft", s, shift + k) for k, s in enumerate(states)]
    assert_within_contract(cf.blend(paths, weights).state_dict(target, device), states, weights)


@given(
    kinds=st.lists(st.sampled_from(FLOATS), min_size=2, max_size=5), target=st.sampled_from(FLOATS)
)
def test_inputs_of_mixed_dtypes(kinds, target, device):
    states = [state(k, dtype) for k, dtype in enumerate(kinds)]
    weights = [0.7 - 0.3 * k for k in range(len(kinds))]
    assert_within_contract(cf.blend(states, weights).state_dict(target, device), states, weights)


def test_the_bound_rejects_a_sum_rounded_at_each_step():
    a, b = state(0, torch.bfloat16), state(1, torch.bfloat16)
    with pytest.raises(AssertionError):
        assert_within_contract({k: 0.3 * a[k] + 0.7 * b[k] for k in a}, [a, b], [0.3, 0.7])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (E4M3, torch.float16, torch.float16),
        (E4M3, E5M2, torch.bfloat16),
        (E5M2, E5M2, E5M2),
    ],
)
def test_default_dtype(a, b, expected):
    assert cf.blend([state(0, a), state(1, b)]).state_dict()["scale"].dtype is expected


def test_default_dtype_does_not_depend_on_the_order_of_inputs():
    kinds = [E4M3, E5M2, torch.float16]
    for order in (kinds, kinds[::-1]):
        assert (
            cf.blend([state(0, kind) for kind in order]).state_dict()["scale"].dtype
            is torch.float16
        )


def test_sums_use_fma_in_input_order(device):
    tiny = 2.0**-12
    assert mix([[-1.0], [1 + tiny]], [1 + 2 * tiny, 1 + tiny], device=device).item() == tiny**2
    assert mix([[1.0], [2.0**-30], [-1.0]], [1, 1, 1], device=device).item() == 0
    assert (
        mix([[1.0], [2.0**-30], [-1.0]], [1, 1, 1], torch.float64, device=device).item() == 2.0**-30
    )


@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_bytes_do_not_depend_on_how_the_work_is_done(target, tmp_path, monkeypatch, device):
    shapes = {"big": (1031, 1033), "small": (37,)}
    states = [
        state(k, dtype, shapes)
        for k, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32])
    ]
    paths, weights = save_all(tmp_path, states), [0.3, -0.4, 1.1]
    expected = cf.blend(states, weights).state_dict(target)
    for isa, threads, io in zip(_cpu.isas() * 3, ["1", "3", "7"], ["pread", "mmap", "auto"]):
        monkeypatch.setenv("CKPT_FAST_ISA", isa)
        monkeypatch.setenv("CKPT_FAST_THREADS", threads)
        blend = cf.blend(paths, weights, io=io)
        assert_identical(blend.state_dict(target, device), expected)
        assert_identical(
            cf.Batch([cf.blend(paths), blend]).state_dicts(target, device)[1], expected
        )
        blend.save(tmp_path / "out", target, overwrite=True, device=device)
        assert_identical(load(tmp_path / "out"), expected)


def test_flush_to_zero_does_not_change_the_bytes():
    states = [{"x": torch.full((100,), 1e-40)}, {"x": torch.full((100,), 3e-40)}]
    expected = cf.blend(states).state_dict()
    torch.set_flush_denormal(True)
    try:
        actual = cf.blend(states).state_dict()
    finally:
        torch.set_flush_denormal(False)
    assert_identical(actual, expected)
    assert expected["x"][0] > 1e-40


def test_an_input_of_weight_zero_is_not_read(device):
    assert mix([[1.0, 2.0], [NAN, INF], [3.0, 4.0]], [0.5, 0, 0.5], device=device).tolist() == [
        2,
        3,
    ]
    assert mix([[NAN], [INF]], [0, 0], device=device).tolist() == [0]


@pytest.mark.parametrize("order", range(1, 5))
def test_a_query_on_an_anchor_gives_its_bits(order, device):
    states = [state(k, torch.float64) for k in range(5)]
    states[2]["a.bias"][:2] = torch.tensor([-0.0, 1e-300], dtype=torch.float64)
    curve = cf.Curve(states, [0.2, 0.4, 0.6, 0.8, 1], order)
    assert 0.2 * 3 != 0.6
    assert_identical(curve(0.2 * 3).state_dict(device=device), states[2])
    assert_identical(curve(math.nextafter(1, 2)).state_dict(device=device), states[4])
    assert curve.weights(0.6 + 5 * math.ulp(0.6)) != [0, 0, 1, 0, 0]


def test_order_zero_does_not_snap():
    curve = cf.Curve([state(k) for k in range(3)], [0, 0.6, 1], 0)
    assert curve.weights(math.nextafter(0.6, 0)) == [1, 0, 0]
    assert curve.weights(0.6) == [0, 1, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_equal_inputs_give_that_value(dtype, isa, device):
    same = state(0, dtype, {"x": (1001,)})
    if dtype is not E4M3:
        same["x"][5:7] = torch.tensor([-INF, torch.finfo(dtype).min], dtype=torch.float64).to(dtype)
    for t in (0.37, -0.8, 30):
        curve = cf.Curve([same] * 5, order=3, extrapolate=True)
        assert_identical(curve(t).state_dict(device=device), same)


def test_equal_inputs_are_scaled_if_the_weights_do_not_sum_to_one(device):
    assert mix([[2.0, -INF], [2.0, -INF]], [1, 0.5], device=device).tolist() == [3, -INF]


def test_integers_are_copied_and_never_cast(device):
    fixed = {
        "ids": torch.arange(70_000),
        "mask": torch.tensor([True, False]),
        "n": torch.tensor(375272),
    }
    assert_identical(cf.blend([fixed, fixed], [0.3, 0.3]).state_dict("fp16", device), fixed)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0.6, 0.3, 0.1], 10),
        ([0.4, 0.4, 0.2], 20),
        ([1, 1, 1], 30),
        ([-2, 0.5, 0], 20),
        ([-1, 0, 0], 10),
    ],
)
def test_a_counter_comes_from_the_heaviest_input(weights, expected, device):
    assert mix([10, 20, 30], weights, device=device).item() == expected


@pytest.mark.parametrize("check_finite", [True, False])
def test_integer_tensors_that_differ_are_an_error(check_finite, device):
    with pytest.raises(cf.MismatchError, match=r"int64 tensor 'x' of input \d.*quantized"):
        mix([[1, 2, 3], [1, 2, 4]], device=device, check_finite=check_finite)


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_non_finite_input_is_named(bad, tmp_path, isa, device):
    states = [state(k) for k in range(3)]
    states[1]["a.weight"][4, 20] = bad
    paths = save_all(tmp_path, states)
    with pytest.raises(
        cf.NonFiniteError, match=r"1\.safetensors holds NaN or inf.* 'a\.weight' at \[4, 20\]"
    ):
        cf.blend(paths).state_dict(device=device)
    assert (
        not cf.blend(paths)
        .state_dict(device=device, check_finite=False)["a.weight"][4, 20]
        .isfinite()
    )


@pytest.mark.parametrize(
    ("dtype", "last", "first_bad", "becomes"),
    [
        (torch.float16, 65519.0, 65520.0, INF),
        (E5M2, 61439.0, 61440.0, INF),
        (E4M3, 464.0, 465.0, 448),
    ],
)
def test_overflow(dtype, last, first_bad, becomes, isa, device):
    assert mix([[last] * 99], dtype=dtype, device=device).float().max() == torch.finfo(dtype).max
    with pytest.raises(cf.NonFiniteError, match=r"'x' at \[98\] is out of range.*input 1"):
        mix([[0.0] * 99, [0.0] * 98 + [2 * first_bad]], dtype=dtype, device=device)
    unchecked = mix([[first_bad, -first_bad]], dtype=dtype, device=device, check_finite=False)
    assert unchecked.float().tolist() == [becomes, -becomes]


def test_a_value_that_every_input_holds_passes(device):
    row = [NAN, INF, -INF, -1e9, torch.finfo(torch.float32).min]
    result = mix([row, row], [0.3, 0.7], torch.float16, device=device)
    assert result[0].isnan()
    assert result[1:].tolist() == [INF, -INF, -INF, -INF]


@pytest.mark.parametrize(
    ("columns", "weights"),
    [
        ([[-1e9], [-2e9]], None),
        ([[1e9], [1e9]], None),
        ([[-1e8], [-1e8]], None),
        ([[INF], [INF]], [1, -0.5]),
    ],
)
def test_only_true_masks_pass(columns, weights, device):
    with pytest.raises(cf.NonFiniteError):
        mix(columns, weights, torch.float16, device=device)


@pytest.mark.parametrize("name", ["F8_E8M0", "F8_E4M3FNUZ", "F6_E2M3", "F4", "C64"])
def test_other_dtypes_are_copied_and_refused_by_name(name, tmp_path):
    count = 24 * 8 // cf.dtypes.IN_SAFETENSORS[name].bits
    header = {"x": {"dtype": name, "shape": [count], "data_offsets": [0, 24]}}
    a, b = (raw_file(tmp_path / f"{k}.sft", header, bytes(range(k, k + 24))) for k in range(2))
    cf.blend([a, a]).save(tmp_path / "out.safetensors")
    written = (tmp_path / "out.safetensors").read_bytes()
    assert written[-24:] == bytes(range(24))
    assert json.loads(written[8:-24])["x"] == header["x"]
    with pytest.raises(cf.MismatchError, match=name):
        cf.blend([a, b]).save(tmp_path / "differs")
    with pytest.raises(cf.ArgumentError, match=name):
        cf.blend([a], [0.5])
    if name != "C64":
        with pytest.raises(cf.ArgumentError, match=name):
            cf.blend([a]).save(tmp_path / "cast", "bf16")


def test_the_bound_is_half_an_ulp_for_a_plain_cast():
    one = [{"x": torch.tensor([1.5])}]
    assert reference.error_bound(one, [1], "x", torch.bfloat16).item() == pytest.approx(
        2**-8, rel=1e-3
    )
    assert bits(reference.blend(one, [2])["x"]) == bits(torch.tensor([3.0], dtype=torch.float64))
