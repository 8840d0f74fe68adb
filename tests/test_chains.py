"""A Blend as a source, and a function as a method."""

import json
import multiprocessing
import os
import pickle
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_fast as cf
from benchmarks import peers
from benchmarks.measuring import command
from ckpt_fast.sinks import placing
from tests.helpers import FLOATS, assert_identical, cli, load, save, save_model, state, tree
from tests.test_lora import adapted
from tests.tiny_models import llama

SHAPES = {"layers.0.w": (300, 257), "layers.1.w": (256, 128), "bias": (5,), "t": (), "none": (0, 2)}
SPARSE = {"weight": 0.6, "density": 0.4}


def median(tensors, name):
    return torch.stack(tensors).median(0).values


STAGES = {
    "linear": lambda x, y, z: cf.blend([x, y], [0.3, 0.9]),
    "slerp": lambda x, y, z: cf.merge("slerp", [x, y], t=0.3),
    "ties": lambda x, y, z: cf.merge("ties", [x, y], z, **SPARSE),
    "dare": lambda x, y, z: cf.merge("dare_linear", [y, z], x, seed=3, **SPARSE),
    "curve": lambda x, y, z: cf.Curve([y, x, z], order=2)(0.4),
    "function": lambda x, y, z: cf.merge(median, [x, y], z),
    "copy": lambda x, y, z: cf.copy(x),
}


def tensors(seed, dtype=torch.bfloat16):
    return {**state(seed, dtype, SHAPES), "ids": torch.arange(7), "step": torch.tensor(seed)}


@pytest.fixture(autouse=True)
def _among_the_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        save_model(
            tmp_path / name, tensors(seed), config={"dtype": "bfloat16"}, tokenizer_config={}
        )


@pytest.mark.parametrize("first", STAGES)
def test_a_chain_gives_what_its_stages_give_one_at_a_time(first, device):
    inner = STAGES[first](*"abc")
    inner.save("stage")
    for name, second in STAGES.items():
        second("stage", "b", "c").save(f"apart-{name}")
        second(inner, "b", "c").save(f"chain-{name}", device=device, max_shard_size="100kB")
        assert_identical(load(Path(f"chain-{name}")), load(Path(f"apart-{name}")))


@given(
    st.lists(st.sampled_from(list(STAGES)), min_size=2, max_size=4),
    st.sampled_from(FLOATS[:4]),
    st.booleans(),
)
def test_chains_in_memory_of_any_depth(names, dtype, strided):
    x, y, z = (tensors(seed, dtype) for seed in range(3))
    if strided:  # which native code cannot address, at any depth
        x = {name: own.T.contiguous().T if own.ndim == 2 else own for name, own in x.items()}
    chain = apart = x
    for name in names:
        chain, apart = STAGES[name](chain, y, z), STAGES[name](apart, y, z).state_dict()
    assert_identical(chain.state_dict(), apart)
    chain.into(x)
    assert_identical(x, apart)


def test_a_blend_is_a_checkpoint_with_its_config_and_tokenizer():
    recipe = {"merge_method": "passthrough", "models": ["a"], "out_dtype": "float16"}
    blend = cf.recipe(recipe)
    blend.save("out")
    assert blend.config == cf.Checkpoint("out").config == {"dtype": "float16"}
    assert_identical(dict(blend), load(Path("out")))
    assert cf.hashes(blend) == {key: cf.hashes("out")[key] for key in ("keys", "content")}
    assert cf.inspect(blend, stats=True)["bytes"] == cf.inspect("out")["bytes"]
    assert (
        cf.diff(["b", blend]).comparisons[0].tensors == cf.diff(["b", "out"]).comparisons[0].tensors
    )
    cf.blend([blend, "out"]).save("again")
    assert sorted(os.listdir("again")) == [
        "config.json",
        "model.safetensors",
        "tokenizer_config.json",
    ]


def test_a_slider_between_blends_and_a_curve_inside_a_chain(device):
    target = {name: own.to(device) for name, own in tensors(0).items()}
    start = cf.merge("ties", ["a", "b"], target, **SPARSE)
    curve = cf.Curve([start, "c"])
    expected = cf.Curve([start.state_dict(), "c"])(0.3).state_dict()
    cf.blend([curve(1), "b"]).into(target)
    slider = curve.bind(target)
    slider.set(0.3)
    slider.check()
    assert_identical(target, expected)


def test_a_fault_in_an_earlier_stage_names_its_input(device):
    save_model(Path("bad"), {**tensors(3), "bias": torch.full((5,), torch.nan).bfloat16()})
    chain = cf.merge("slerp", [cf.blend(["a", "bad"]), "c"], t=0.5)
    with pytest.raises(cf.NonFiniteError, match="bad holds NaN or infinity in 'bias'"):
        chain.save("out", device=device)
    assert not Path("out").exists()
    assert chain.state_dict(check_finite=False)["bias"].isnan().all()


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(torch.bfloat16, "float16"), (torch.float16, "bfloat16"), (torch.float32, "float16")],
)
@pytest.mark.parametrize("method", ["slerp", "linear", "ties"])
def test_a_cast_in_the_load_gives_what_a_cast_by_torch_does(source, dtype, method, isa):
    scales = torch.logspace(-9, 3, 4096)
    for seed, name in enumerate("ab"):
        values = {"w": (state(seed, shapes={"w": (40, 4096)})["w"] * scales).to(source)}
        save_model(Path(name), values)
        save_model(Path(name * 2), {"w": values["w"].to(getattr(torch, dtype))})
    parameters = (
        {"t": 0.3} if method == "slerp" else {"weight": 0.5} if method == "linear" else SPARSE
    )

    def merged(base, model):
        recipe = {"merge_method": method, "base_model": base, "models": [model], "dtype": dtype}
        return cf.recipe({**recipe, "parameters": parameters})

    assert_identical(merged("a", "b").state_dict(), merged("aa", "bb").state_dict())
    assert_identical(merged("a", "bb").state_dict(), merged("aa", "bb").state_dict())


def test_every_bf16_value_is_cast_in_the_load_as_torch_casts_it(isa):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[values.abs() < 65536].repeat_interleave(128)  # a block of each
    save_model(Path("a"), {"w": values})
    recipe = {"merge_method": "passthrough", "models": ["a"], "dtype": "float16"}
    assert_identical(cf.recipe(recipe).state_dict("fp32"), {"w": values.half().float()})


def test_a_cast_that_overflows_in_every_input_is_still_an_error(isa):
    save_model(Path("a"), {"w": torch.ones(4096).index_fill(0, torch.tensor(900), 1e5).bfloat16()})
    recipe = {"merge_method": "linear", "models": ["a", "a"], "parameters": {"weight": 1}}
    with pytest.raises(cf.NonFiniteError, match=r"at \[900\] is out of range for float16"):
        cf.recipe({**recipe, "dtype": "float16"}).state_dict()


def test_a_chain_streams_in_flat_memory_and_writes_nothing_else():
    for seed, name in enumerate("abc"):
        save_model(Path(name), {"w": torch.randn(1 << 20).bfloat16().repeat(96).roll(seed)})
    Path("r.yml").write_text(DOCUMENTS)
    assert command("merge", "r.yml", "out").peak < 120e6  # each input has 200 MB
    assert sorted(os.listdir()) == ["a", "b", "c", "out", "r.yml"]


DOCUMENTS = """
merge_method: slerp
base_model: second
models: [{model: first}]
parameters: {t: 0.3}
---
name: second
merge_method: linear
models: [{model: first}, {model: c}]
parameters: {weight: 1}
---
name: first
merge_method: ties
base_model: a
models: [{model: b}, {model: c}]
parameters: {weight: 0.5, density: 0.5}
"""


@pytest.mark.skipif(not peers.ENVIRONMENT.exists(), reason="needs the peers' environment")
def test_documents_give_what_mergekit_multi_does():
    for seed, name in enumerate("abc"):
        llama(seed).save_pretrained(name)
    Path("r.yml").write_text(DOCUMENTS)
    multi = [
        peers.ENVIRONMENT / "bin" / "mergekit-multi",
        "r.yml",
        "-I",
        "stages",
        "--out-path",
        "theirs",
    ]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run([*multi, "--no-write-model-card"], check=True, capture_output=True, env=offline)
    cli("merge", "r.yml", "ours")
    torch.testing.assert_close(load(Path("ours")), load(Path("theirs")), atol=1e-5, rtol=0)
    assert_identical(cf.recipe("ours/mergekit_config.yml").state_dict(), load(Path("ours")))


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([("x", "a"), ("x", "b")], "two documents are named 'x'"),
        ([(None, "a"), (None, "b")], "only one document may have no name"),
        ([("x", "y"), ("y", "x"), (None, "x")], "'x' is made from itself"),
        ([("x", "a"), ("y", "b")], "could be the result"),
    ],
)
def test_documents_that_have_no_one_result(documents, message):
    with pytest.raises(cf.ArgumentError, match=message):
        cf.recipe([{"name": n, "merge_method": "passthrough", "models": [m]} for n, m in documents])


def test_a_job_reads_an_earlier_jobs_output_in_its_dtype():
    jobs = [
        {"blend": ["a", "b"], "output": "out/x", "dtype": "fp8_e4m3fn"},
        {"blend": ["./out/x", "c"], "output": "out/y.safetensors"},
        {
            "recipe": {"merge_method": "passthrough", "models": ["out/y.safetensors"]},
            "output": "out/z",
        },
    ]
    Path("jobs.yml").write_text(json.dumps({"version": 1, "jobs": jobs}))
    assert "would read" in cli("batch", "jobs.yml", "--dry-run").stdout
    for _ in range(2):  # the second time, the path holds an old result
        cli("batch", "jobs.yml", "--force")
        assert_identical(load(Path("out/z")), cf.blend(["out/x", "c"]).state_dict())
        save(Path("b/model.safetensors"), tensors(9))


def test_workers_run_chains_and_lambdas():
    chain = cf.merge(lambda own, name: own[0].maximum(own[1]), [STAGES["ties"](*"abc"), "c"])
    chain.save("here", max_shard_size="100kB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        chain.save("there", max_shard_size="100kB", executor=pool)
    assert tree(Path("there")) == tree(Path("here"))


def test_a_function_gets_the_base_first_and_is_rounded_once(device):
    seen = []

    def method(own, name):
        seen.append((name, own[0].dtype))
        return own[0].add_(own[1] - own[2], alpha=0.25)

    a, b, c = map(tensors, range(3))
    result = cf.merge(method, [b, "c"], base=a).state_dict("fp32", device)
    floats = [name for name in SHAPES if name != "none"]
    assert sorted(seen) == sorted((name, torch.float32) for name in floats)
    for name in floats:
        assert torch.equal(result[name].cpu(), a[name].float() + 0.25 * (b[name].float() - c[name]))
    assert result["ids"].tolist() == list(range(7))
    assert_identical(a, tensors(0))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda own, name: None, cf.ArgumentError, "not NoneType"),
        (lambda own, name: own[0][None], cf.ArgumentError, r"shape \[.*not \[1"),
        (lambda own, name: own[0].div_(0), cf.NonFiniteError, "the function gave NaN"),
        (lambda own, name: own[0].double() * 1e300, cf.NonFiniteError, "NaN or infinity"),
        (lambda own, name: {}[name], KeyError, "."),
    ],
)
def test_a_function_that_fails_leaves_no_output(function, error, message):
    with pytest.raises(error, match=message):
        cf.merge(function, ["a", "b"]).save("out")
    assert not Path("out").exists()


def test_a_resumed_save_never_mixes_two_versions_of_a_function():
    def scaled(own, name):
        return factor * own[0]

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    factor = 1
    with pytest.raises(KeyboardInterrupt):
        cf.blend([cf.merge(scaled, ["a"])]).save("out", max_shard_size="50kB", progress=interrupt)
    factor = 2
    cf.blend([cf.merge(scaled, ["a"])]).save("out", max_shard_size="50kB")
    assert all(torch.equal(load(Path("out"))[name], 2 * tensors(0)[name]) for name in SHAPES)


def test_a_stopped_chain_resumes():
    def interrupt(done, total):
        if done > 0.9 * total:
            raise KeyboardInterrupt

    def chain():
        return STAGES["ties"](STAGES["slerp"](*"abc"), "b", "c")

    with pytest.raises(KeyboardInterrupt):
        chain().save("out", max_shard_size="50kB", progress=interrupt)
    finished = {path.stat().st_mtime_ns for path in Path().glob(".*/**/*.safetensors")}
    chain().save("out", max_shard_size="50kB")
    assert finished
    assert finished <= {path.stat().st_mtime_ns for path in Path("out").iterdir()}
    assert_identical(load(Path("out")), chain().state_dict())


def test_a_baked_adapter_is_a_source():
    llama(0, tied=True).save_pretrained("base")
    adapted(llama(0, tied=True), "adapter", 1, target_modules=["q_proj"])
    baked = cf.lora("base", "adapter")
    baked.save("baked")
    chained, apart = (cf.merge("ties", [own], "base", **SPARSE) for own in (baked, "baked"))
    assert_identical(chained.state_dict(), apart.state_dict())


def test_into_plans_again_only_for_a_target_that_has_changed(monkeypatch):
    calls = []
    monkeypatch.setattr(placing, "place", lambda *a, f=placing.place: calls.append(1) or f(*a))
    blend, target = cf.blend(["a", "b"]), tensors(5)
    for _ in range(3):
        target["bias"].zero_()
        blend.into(target)
    assert_identical(target, blend.state_dict())
    assert len(calls) == 1
    target["bias"] = torch.zeros(5)
    blend.into(target)
    assert torch.equal(target["bias"], blend.state_dict("fp32")["bias"])
    target["bias"] = torch.zeros(6)
    with pytest.raises(cf.MismatchError, match="but \\[6\\] there"):
        blend.into(target)


def test_a_function_may_reuse_its_memory_and_makes_a_tied_tensor_once():
    def method(own, name):
        calls.append(name)
        return torch.add(*own, out=scratch)

    calls, scratch, shared = [], torch.empty(3), torch.ones(3)
    model = {"x": shared, "y": shared, "z": torch.zeros(3)}
    cf.merge(method, [model, model]).save("out.safetensors")
    assert {name: own[0].item() for name, own in load(Path("out.safetensors")).items()} == {
        "x": 2,
        "y": 2,
        "z": 0,
    }
    assert calls == ["x", "z"]


def test_a_blend_can_be_pickled():
    blend = STAGES["slerp"](STAGES["ties"](*"abc"), "b", "c")
    assert_identical(pickle.loads(pickle.dumps(blend)).state_dict(), blend.state_dict())


def test_a_chain_that_is_too_deep_says_so():
    soup = cf.copy({"w": torch.ones(2)})
    for _ in range(99):
        soup = cf.blend([soup], [1.01])
    assert soup.state_dict()["w"][0].item() == pytest.approx(1.01**99, rel=1e-5)
    with pytest.raises(cf.ArgumentError, match="stages deep"):
        cf.blend([cf.blend([soup])])
