"""Merges whose inputs are on a GPU take their statistics there, and give the CPU's bytes."""

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.engine.cpu import Host
from tests.conftest import NO_GPU
from tests.helpers import E4M3, assert_identical, save, state

# Long enough to be sampled, for several blocks, and for none; and with a ragged end.
SHAPES = {"sampled": (530_001,), "blocks": (257, 300), "short": (77,), "one": ()}
MERGES = {
    "slerp": {"t": 0.3},
    "model_stock": {},
    "karcher": {},
    "ties": {"weight": 0.5, "density": 0.3},
    "dare_ties": {"weight": 0.5, "density": 0.6},
    "breadcrumbs": {"weight": 0.5, "density": 0.5, "gamma": 0.1, "rescale": True},
    "della": {"weight": 0.5, "density": 0.5},
    "sce": {"select_topk": 0.3},
    "ramplus_tl": {"epsilon": 1, "alpha": 9},
    "nearswap": {"t": 0.5},
}


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=NO_GPU)])
def gpu(request):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("lazy_gpu")
    return "cpu"


def merged(method, models):
    base, *others = models[:2] if method in ("slerp", "nearswap") else models
    if method == "karcher":
        return cf.merge(method, models)
    return cf.merge(method, others, base=base, **MERGES[method])


@pytest.mark.parametrize(
    "dtypes",
    [[torch.bfloat16] * 3, [torch.float32, torch.float16, E4M3], [torch.float64] * 3],
    ids=["bf16", "mixed", "fp64"],
)
@pytest.mark.parametrize("method", MERGES)
def test_a_merge_into_a_live_model_stays_on_the_card(method, dtypes, gpu, monkeypatch):
    models = [state(k, dtype, SHAPES) for k, dtype in enumerate(dtypes)]
    expected = merged(method, models).state_dict(dtypes[0], route="cpu")
    live = [{name: tensor.to(gpu, copy=True) for name, tensor in model.items()} for model in models]
    monkeypatch.delattr(Host, "_call")  # the CPU engine can no longer run
    merged(method, live).into(live[0])
    assert_identical(live[0], expected)


@pytest.mark.parametrize(
    ("method", "count", "parameters"),
    [("arcee_fusion", 1, {}), ("model_stock", 2, {"filter_wise": 1})],
)
def test_the_rows_of_a_live_model_are_measured_by_the_cpu(method, count, parameters, gpu):
    models = [state(k, torch.bfloat16, SHAPES) for k in range(count + 1)]
    expected = cf.merge(method, models[1:], models[0], **parameters).state_dict(route="cpu")
    live = [{name: tensor.to(gpu, copy=True) for name, tensor in model.items()} for model in models]
    cf.merge(method, live[1:], live[0], **parameters).into(live[0])
    assert_identical(live[0], expected)


def test_inputs_that_are_partly_in_files_are_measured_by_the_cpu(gpu, tmp_path):
    models = [state(k, torch.bfloat16, SHAPES) for k in range(3)]
    live = {name: tensor.to(gpu, copy=True) for name, tensor in models[0].items()}
    merged("ties", [live, save(tmp_path / "1.safetensors", models[1]), models[2]]).into(live)
    assert_identical(live, merged("ties", models).state_dict(route="cpu"))
