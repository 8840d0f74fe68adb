"""What users type means what it says: paths of one model, name patterns, and YAML's scalars."""

import json
import os

import pytest
import torch
import yaml

import ckpt_fast as cf
from tests.helpers import assert_identical, cli, load, save_model, state


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["base", "a", "b", "1.1", "1.10"]):
        save_model(tmp_path / name, state(seed))
    os.symlink("base", "link")


@pytest.mark.parametrize("spelling", ["base/", "./base", "link", "base/model.safetensors"])
def test_the_base_is_one_model_however_it_is_spelled(spelling):
    parameters = {"weight": 1, "normalize": True}
    expected = cf.merge("task_arithmetic", ["a", "b"], "base", **parameters).state_dict()
    recipe = {"merge_method": "task_arithmetic", "base_model": "base", "parameters": parameters}
    for blend in (
        cf.merge("task_arithmetic", [spelling, "a", "b"], cf.Checkpoint("base"), **parameters),
        cf.recipe({**recipe, "models": [spelling, "a", "b"]}),
    ):
        assert_identical(blend.state_dict(), expected)


def test_a_module_is_the_same_base_as_its_state_dict_but_not_as_a_copy():
    base, tuned = torch.nn.Linear(1, 1, bias=False), {"weight": torch.full((1, 1), 5.0)}
    torch.nn.init.ones_(base.weight)
    twins = base.state_dict(), {"weight": base.weight.detach().clone()}
    merged = [
        cf.merge("task_arithmetic", [x, tuned], base, weight=1, normalize=True) for x in twins
    ]
    assert [blend.state_dict()["weight"].item() for blend in merged] == [5, 3]


NAMES = ["blocks.1.w", "blocks.10.w", "blocks.11.w", "out.blocks.1.w", "blocks.1.w_scale", "a*b"]
ENDS = [{name: torch.full((1,), k) for name in NAMES} for k in (0.0, 1.0)]


def taken(blend):
    return [place for place, tensor in enumerate(blend.state_dict().values()) if tensor]


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        ("blocks.1", [0, 3, 4]),
        ("blocks.1*", [0, 1, 2, 3, 4]),
        ("1.w", [0, 3, 4]),
        ("^blocks.1", [0, 4]),
        ("blocks.1.w$", [0, 3]),
        ("^*s.10", [1]),
    ],
)
def test_patterns(pattern, places):
    assert taken(cf.blend(ENDS, {pattern: [0, 1], "*": [1, 0]})) == places


@pytest.mark.parametrize(
    ("text", "places"), [("blocks.1", [0, 1, 2, 3, 4]), ("a*b", [5]), ("*b", [5])]
)
def test_mergekits_filters_are_plain_substrings(text, places):
    assert taken(cf.merge("slerp", ENDS, t=[{"filter": text, "value": 1}, {"value": 0}])) == places


@pytest.mark.parametrize("earlier", ["blocks", "*"])
def test_a_pattern_that_decides_nothing_is_an_error(earlier):
    with pytest.raises(ValueError, match="'blocks.10' decides nothing"):
        cf.blend(ENDS, {earlier: [0, 1], "blocks.10": [1, 0], "a": [1, 0]})
    with pytest.raises(ValueError, match="'blocks.10' decides nothing"):
        cf.merge("slerp", ENDS, t={earlier: 1, "blocks.10": 0, "a": 0})


def test_a_pattern_given_twice_is_an_error():
    twice = ["--weights-for", "bias=0,1", "--weights-for", "bias=1,0"]
    assert "given twice" in cli("blend", "a", "b", *twice, "-o", "out", ok=False).stderr


def test_names_in_a_job_file_stay_text(tmp_path):
    (tmp_path / "jobs.yml").write_text(
        "version: 1\njobs:\n"
        "- {blend: [1.10], output: 000100, factors: no, like: null}\n"
        "- {blend: [a, b], weights: [1:0, 0], output: 2027-01-02, max_shard_size: 1000000}\n"
    )
    cli("batch", "jobs.yml")
    assert_identical(load(tmp_path / "000100"), load(tmp_path / "1.10"))
    assert_identical(load(tmp_path / "2027-01-02"), load(tmp_path / "a"))


def test_a_saved_recipe_has_its_numbers_as_numbers_and_its_names_as_text(tmp_path):
    (tmp_path / "r.yml").write_text(
        "merge_method: linear\nmodels: [1.10, 1.1]\n"
        "parameters: {weight: [{filter: bias, value: [010, 2e-1]}, {value: 1}], normalize: yes}"
    )
    cf.recipe("r.yml").save("out")
    saved = yaml.safe_load((tmp_path / "out" / "mergekit_config.yml").read_text())
    weight = [{"filter": "bias", "value": [10, 0.2]}, {"value": 1}]
    assert (saved["models"], saved["parameters"]) == (
        ["1.10", "1.1"],
        {"weight": weight, "normalize": True},
    )
    assert json.loads(cf.Checkpoint("out").metadata["ckpt_fast.recipe"])["mergekit"] == saved
    assert_identical(load(tmp_path / "out"), cf.blend(["1.10", "1.1"]).state_dict())


def test_a_home_folder_that_does_not_exist_is_a_missing_file():
    for use in (cf.average, cf.recipe, cf.Checkpoint):
        with pytest.raises(cf.MissingFileError):
            use("~no-such-user/run").state_dict()
