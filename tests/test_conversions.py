"""Every 8- and 16-bit pattern, and every rounding boundary, through each conversion."""

import numpy as np
import pytest
import torch

import ckpt_fast as cf
from tests.helpers import E4M3, FLOATS, bits

NARROW = FLOATS[2:]


def every_value(dtype):
    width = 8 * dtype.itemsize
    return torch.from_numpy(np.arange(2**width).astype(f"int{width}")).view(dtype)


def rounded(values, dtype):
    """Nearest-even by looking up neighbours, since torch rounds doubles twice."""
    values = values.double().numpy()
    if dtype.itemsize > 2:
        with np.errstate(over="ignore", invalid="ignore"):
            return torch.from_numpy(values.astype(str(dtype).removeprefix("torch."))).double()
    grid = every_value(dtype).double().numpy()
    grid = np.unique(np.abs(grid[np.isfinite(grid)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    size = np.abs(values)
    upper = np.clip(np.searchsorted(grid, size), 1, len(grid) - 1)
    middle = (grid[upper - 1] + grid[upper]) / 2
    index = np.where(size == middle, upper - upper % 2, upper - (size < middle))
    result = np.where(index == len(grid) - 1, 448 if dtype is E4M3 else np.inf, grid[index])
    return torch.from_numpy(np.where(np.isnan(values), np.nan, np.copysign(result, values)))


def assert_converts(values, dtype, device):
    actual = cf.blend([{"x": values}]).state_dict(dtype, device, check_finite=False)["x"]
    actual, expected = actual.cpu().double(), rounded(values, dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert bits(actual[~expected.isnan()]) == bits(expected[~expected.isnan()])


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_pattern(source, target, isa, device):
    assert_converts(every_value(source), target, device)


@pytest.mark.parametrize("target", NARROW, ids=str)
@pytest.mark.parametrize("source", FLOATS[:2], ids=str)
def test_each_tie_and_its_neighbours_round_once(source, target, isa, device):
    grid = every_value(target).double()
    grid = grid[grid.isfinite()].unique()
    beyond = 2 * grid[-1:] - grid[-2:-1]
    grid = torch.cat([-beyond, grid, beyond])
    ties = ((grid[1:] + grid[:-1]) / 2).to(source)
    far = torch.full_like(ties, torch.inf)
    extremes = torch.tensor([1e-320, -1e-45, 1e-40, 3.4e38, 1e300, -0.0], dtype=torch.float64)
    values = [ties, ties.nextafter(far), ties.nextafter(-far), extremes.to(source)]
    assert_converts(torch.cat(values), target, device)


def test_fp64_to_fp32(isa, device):
    patterns = np.random.default_rng(0).integers(0, 2**64, 50_000, dtype=np.uint64)
    edge = float.fromhex("0x1.ffffffp127")
    values = np.append(patterns.view(np.float64), [edge, np.nextafter(edge, 0), 2.0**-150, 1e-45])
    assert_converts(torch.from_numpy(values), torch.float32, device)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_copy_keeps_nan_payloads(dtype, device):
    values = every_value(dtype)
    assert bits(cf.blend([{"x": values}]).state_dict(device=device)["x"]) == bits(values)


@pytest.mark.parametrize("target", NARROW, ids=str)
def test_in_range_casts_equal_torch(target, isa):
    values = torch.randn(10_001, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        -9, 1.5, 10_001
    )
    assert bits(cf.blend([{"x": values}]).state_dict(target)["x"]) == bits(values.to(target))
