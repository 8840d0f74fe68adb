"""Recipes for each merge method on the large workload, and the check of their results."""

from pathlib import Path

import pytest
import torch
import yaml

import ckpt_fast as cf
from benchmarks.workloads import anchors
from ckpt_fast import reference

CHECKED = "model.layers.3.self_attn.q_proj.weight"
SPARSE = {"weight": [0.5, 0.5], "density": [0.5, 0.5]}
# The number of models, whether there is a base, the parameters, and the speed-up to reach.
METHODS = {
    "linear": (3, False, {"weight": [0.5, 0.25, 0.25]}, 5),
    "slerp": (1, True, {"t": 0.4}, 5),
    "dare_ties": (2, True, SPARSE, 20),
    "ties": (2, True, SPARSE, 40),
    "passthrough": (1, False, {}, 5),
    "task_arithmetic": (2, True, {"weight": [0.5, 0.25]}, 5),
    "nuslerp": (2, True, {"weight": [1, 3]}, 5),
    "multislerp": (3, False, {"weight": [1, 2, 3]}, 5),
    "karcher": (3, False, {}, 5),
    "model_stock": (2, True, {}, 5),
    "dare_linear": (2, True, SPARSE, 5),
    "breadcrumbs": (2, True, SPARSE, 5),
    "breadcrumbs_ties": (2, True, SPARSE, 5),
    "della": (2, True, SPARSE, 5),
    "sce": (2, True, {"select_topk": 0.5}, 5),
    "nearswap": (1, True, {"t": 0.001}, 5),
    "arcee_fusion": (1, True, {}, 5),
    "ramplus_tl": (2, True, {}, 5),
}


def write_recipe(path, method, dtype="bfloat16", **changes):
    count, has_base, parameters, _ = METHODS[method]
    base, *models = (str(Path(file).parent) for file in anchors("large")[: count + 1])
    each = {
        name: values
        for name, values in {**parameters, **changes}.items()
        if isinstance(values, list)
    }
    recipe = {
        "merge_method": method,
        "models": [
            {"model": m, "parameters": {name: each[name][k] for name in each}}
            for k, m in enumerate(models)
        ],
        "parameters": {name: value for name, value in parameters.items() if name not in each},
        "dtype": dtype,
        **({"base_model": base} if has_base else {}),
    }
    path.write_text(yaml.safe_dump(recipe))
    return path


def check_merge(method, output, dtype=torch.bfloat16):
    count, has_base, parameters, _ = METHODS[method]
    base, *models = (
        cf.Checkpoint(path)[CHECKED].to(dtype) for path in anchors("large")[: count + 1]
    )
    actual, kept = cf.Checkpoint(output)[CHECKED].double(), {}
    if method.startswith(("dare", "della")):
        chances = (
            reference.della_chances(m - base.float(), 0.5, 0.15 * (method == "della"))
            for m in models
        )
        kept = {"kept": [torch.rand(base.shape) < own for own in chances]}
    exact = reference.merge(method, models, base if has_base else None, **parameters, **kept)
    if kept:
        assert float((actual - base).std()) == pytest.approx(float((exact - base).std()), rel=0.02)
    else:
        # Arcee fusion's scores are rounded to fp32, which decides a few at its threshold.
        wrong = (actual - exact).abs() > exact.abs() * 2**-8 + 1e-6
        assert wrong.sum() <= 10 * (method == "arcee_fusion")
