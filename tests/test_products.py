"""The kernels' low-rank products, at shapes that end within a tile, against torch in float64."""

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import assert_identical, load, python, save

# Rows, rank and columns.
SIDES = [
    (1, 1, 1),
    (7, 3, 5),
    (13, 4, 64),
    (131, 17, 132),
    (260, 40, 258),
    (5, 8, 3000),
    (900, 2, 200),
]


def case(dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    base, adapter = {}, {}
    for number, (rows, rank, columns) in enumerate(SIDES):
        base[f"{number}.weight"] = torch.randn(rows, columns, generator=generator).to(dtype)
        for side, shape in ("A", (rank, columns)), ("B", (rows, rank)):
            adapter[f"{number}.lora_{side}.weight"] = torch.randn(shape, generator=generator).to(
                dtype
            )
    return base, adapter


def factors(adapter, name):
    return [adapter[name.replace("weight", f"lora_{side}.weight")].double() for side in "BA"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_two_products_are_within_a_rounding_and_the_same_on_each_device(dtype, device):
    (base, first), (_, second) = case(dtype), case(dtype, 1)
    baked = cf.lora(base, [first, second], [0.3, -1])
    result = baked.state_dict(device=device)
    assert_identical(result, baked.state_dict(route="cpu"))
    working = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for name, tensor in base.items():
        (b, a), (d, c) = factors(first, name), factors(second, name)
        exact = tensor.double() + 0.3 * b @ a - d @ c
        size = tensor.abs() + b.abs() @ a.abs() + d.abs() @ c.abs()
        bound = exact.abs() * torch.finfo(dtype).eps / 2 + (len(a) + 3) * working * size
        assert ((result[name].cpu() - exact).abs() <= bound).all(), name


def test_the_bytes_do_not_depend_on_the_processor_or_the_windows(isa, tmp_path, monkeypatch):
    base, adapter = case(torch.float32)
    result = cf.lora(base, adapter).state_dict()
    monkeypatch.setenv("CKPT_FAST_ISA", "portable")
    monkeypatch.setattr("ckpt_fast.engine.running._LOWERED_BYTES", 20_000)
    cf.blend([cf.lora(base, adapter)]).save(tmp_path / "out.safetensors")
    assert_identical(load(tmp_path / "out.safetensors"), result)


def test_windows_that_cut_rows(tmp_path, device):
    base, adapter = case(torch.float32)
    baked = cf.lora(save(tmp_path / "base.safetensors", base), adapter)
    baked.save(tmp_path / "out.safetensors", device=device, memory="1MB")
    assert_identical(load(tmp_path / "out.safetensors"), baked.state_dict(route="cpu"))


def test_a_factor_that_is_not_finite_is_found(device):
    base, adapter = case(torch.float32)
    adapter["3.lora_A.weight"][2, 70] = float("nan")
    with pytest.raises(cf.NonFiniteError, match=r"input 0 .* '3.weight' at \[0, 70\]"):
        cf.lora(base, adapter).state_dict(device=device)


@pytest.mark.filterwarnings("ignore:truncating")
def test_baking_and_combining_need_no_torch(tmp_path):
    base, adapter = case(torch.bfloat16)
    adapter.update({"0.alpha": torch.tensor(3), "1.alpha": torch.tensor(1.5).half()})
    paths = save(tmp_path / "base.safetensors", base), save(tmp_path / "lora.safetensors", adapter)
    code = "import sys, ckpt_fast as cf; sys.modules['torch'] = None\n"
    code += (
        "cf.lora(sys.argv[1], cf.combine_adapters(sys.argv[2:3] * 2, rank=20)).save(sys.argv[3])"
    )
    result = python(code, *paths, tmp_path / "out.safetensors")
    assert result.returncode == 0, result.stderr
    expected = cf.lora(base, cf.combine_adapters([adapter] * 2, rank=20).state_dict())
    assert_identical(load(tmp_path / "out.safetensors"), expected.state_dict())


def test_a_truncated_sum_that_cancels_is_zero():
    base, adapter = case(torch.float32)
    nothing = cf.combine_adapters([adapter, adapter], [1, -1], rank=1)
    assert nothing.error == 0
    assert_identical(cf.lora(base, nothing).state_dict(), base)
