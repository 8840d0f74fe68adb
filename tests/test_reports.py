"""inspect, hash, diff, and convert between formats."""

import csv
import hashlib
import json
import math
import struct

import pytest
import torch
from blake3 import blake3
from matplotlib.image import imread

import ckpt_fast as cf
from tests.helpers import (
    FLOATS,
    assert_identical,
    bits,
    cli,
    load,
    python,
    save,
    save_all,
    save_model,
    state,
)
from tests.tiny_models import llama, load_causal, logits


def test_inspect(tmp_path):
    shapes = {"layers.0.w": (4, 5), "layers.1.w": (4, 5), "=\x1b[31m[bold]x": (3,)}
    model = save_model(
        tmp_path, {**state(0, shapes=shapes), "n": torch.tensor(1)}, config={"limit": math.inf}
    )
    report = json.loads(cli("inspect", model, "--json").stdout, parse_constant=pytest.fail)
    assert (report["parameters"], report["bytes"], report["config"]) == (
        44,
        180,
        {"limit": "Infinity"},
    )
    assert report["dtypes"]["int64"] == {"tensors": 1, "parameters": 1, "bytes": 8}
    assert report["modules"]["layers.*"]["parameters"] == 40
    assert report["shards"] == [
        {"name": "model.safetensors", "bytes": (model / "model.safetensors").stat().st_size}
    ]
    table = cli("inspect", model, "--stats").stdout
    assert "4 tensors, 44 parameters" in table
    assert r"=\x1b[31m[bold]x" in table
    rows = list(csv.DictReader(cli("inspect", model, "--csv").stdout.splitlines()))
    assert {row["name"]: row["shape"] for row in rows}[r"'=\x1b[31m[bold]x"] == "[3]"


def test_reading_commands_import_no_torch(tmp_path):
    a, b = save_all(tmp_path, [state(0), state(1)])
    code = "import sys; sys.modules['torch'] = sys.modules['scipy'] = None\n"
    code += "from ckpt_fast.cli.app import main; main()"
    for command in (
        ["inspect", a, "--stats"],
        ["hash", a],
        ["diff", a, b],
        ["average", a, b, "-o", tmp_path / "x"],
    ):
        assert python(code, *command).returncode == 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_statistics_equal_torch(dtype, isa):
    x = state(0, shapes={"x": (200_003,)})["x"]
    x[[5, 100_000, -1]] = torch.tensor([math.nan, math.inf, -math.inf])
    tensors = {
        "x": x.to(dtype),
        "ids": torch.arange(-2, 9),
        "none": torch.ones(0),
        "nan": torch.full((1,), math.nan),
    }
    found = {row["name"]: row for row in cf.inspect(tensors, stats=True)["tensors"]}
    for name in ("x", "ids"):
        values = tensors[name].double()
        finite = values[values.isfinite()]
        expected = (
            finite.min(),
            finite.max(),
            finite.mean(),
            finite.norm(),
            values.isnan().sum(),
            values.isinf().sum(),
        )
        actual = [found[name][key] for key in ("min", "max", "mean", "norm", "nans", "infs")]
        assert actual == pytest.approx([value.item() for value in expected], rel=1e-10)
    assert (found["none"]["mean"], found["nan"]["min"], found["nan"]["nans"]) == (None, None, 1)


def test_file_hashes(tmp_path):
    path = save(tmp_path / "a.safetensors", state(0, shapes={"x": (2_500_000,)}))
    data, (found,) = path.read_bytes(), json.loads(cli("hash", path, "--json", "--blake3").stdout)
    sha256 = hashlib.sha256(data).hexdigest()
    assert found == {
        "source": str(path),
        "keys": cf.hash_model_file(path),
        "content": cf.content_hash(path),
        "sha256": sha256,
        "autov2": sha256[:10],
        "autov3": hashlib.sha256(data[-10_000_000:]).hexdigest(),
        "blake3": blake3(data).hexdigest(),
    }


def test_the_content_hash_follows_its_definition_wherever_tensors_lie(tmp_path):
    tensors = {
        "é": torch.arange(700_000.0).view(700, 1000).T,
        "z": torch.ones(0),
        "a": torch.tensor(2.0),
    }
    expected = hashlib.sha256(b"ckpt_fast content 1\n")
    for name in ("a", "z", "é"):
        for text in (name.encode(), b"F32"):
            expected.update(struct.pack("<Q", len(text)) + text)
        shape, data = tensors[name].shape, bits(tensors[name])
        expected.update(struct.pack(f"<{len(shape) + 1}Q", len(shape), *shape))
        for start in range(0, len(data), 2**20):
            expected.update(hashlib.sha256(data[start : start + 2**20]).digest())
    cf.copy(tensors).save(tmp_path / "sharded", max_shard_size=2)
    torch.save(tensors, tmp_path / "a.pt")
    sources = [
        tensors,
        tmp_path / "a.pt",
        tmp_path / "sharded",
        cf.Checkpoint(tmp_path / "sharded", io="pread"),
    ]
    assert {cf.hashes(source)["content"] for source in sources} == {expected.hexdigest()}
    assert list(cf.hashes(tmp_path / "sharded")) == ["keys", "content"]


def test_convert_between_formats_keeps_a_tied_model_loadable(tmp_path):
    model = llama(1, tied=True)
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    cli("convert", tmp_path / "bin", "-o", tmp_path / "st", "--max-shard-size", "50kB")
    assert "lm_head.weight" not in cf.Checkpoint(tmp_path / "st")
    assert torch.equal(logits(load_causal(tmp_path / "st")), logits(model))
    cli("convert", tmp_path / "bin", "-o", tmp_path / "one.safetensors")
    assert_identical(load(tmp_path / "one.safetensors"), model.state_dict())
    cli("convert", tmp_path / "bin", "-o", tmp_path / "back.pt", "--dtype", "bf16")
    back = torch.load(tmp_path / "back.pt")
    assert_identical(back, model.bfloat16().state_dict())
    assert back["lm_head.weight"].data_ptr() == back["model.embed_tokens.weight"].data_ptr()


def test_diff_measures_as_torch_does(isa):
    shapes = {"layers.0.w": (300, 301), "layers.0.b": (7,), "layers.1.w": (5, 5)}
    a, noise = state(0, torch.float64, shapes), state(1, torch.float64, shapes)
    near, unrelated = cf.diff([a, b := {k: a[k] + 1e-9 * noise[k] for k in a}, noise]).comparisons
    for name in shapes:
        expected = (b[name] - a[name]).norm() / a[name].norm()
        assert near.tensors[name].relative_distance == pytest.approx(expected.item(), rel=1e-9)
        cosine = torch.cosine_similarity(a[name].flatten(), noise[name].flatten(), 0)
        assert unrelated.tensors[name].cosine == pytest.approx(cosine.item(), abs=1e-12)
    whole = [torch.cat([x["layers.0.w"].flatten(), x["layers.0.b"]]) for x in (a, noise)]
    assert unrelated.layers["layers.0"].cosine == pytest.approx(
        torch.cosine_similarity(*whole, 0).item()
    )
    assert (near.related, unrelated.related, near.blockers) == (True, False, [])


def test_diff_lists_all_that_would_stop_a_blend(tmp_path):
    def tensors(k):
        own = {
            f"only{k}": torch.ones(1),
            "shape": torch.ones(k + 1),
            "packed": torch.tensor([1, k]),
        }
        fine = {
            "step": torch.tensor(k),
            "mask": torch.tensor([0, -math.inf]),
            "zero": torch.zeros(2),
        }
        return {
            **own,
            **fine,
            "h.0.$w$": torch.tensor([1, math.nan if k else 1]),
            "h.1.$w$": torch.ones(2) + k,
        }

    a, b = (save_model(tmp_path / str(k), tensors(k), config={"eos_token_id": k}) for k in range(2))
    [report] = json.loads(cli("diff", a, b, "--json", "--plot", tmp_path / "map.png").stdout)
    blockers = "\n".join(report["blockers"])
    assert all(name in blockers for name in ("only0", "only1", "shape ", "packed", "h.0.$w$"))
    assert not any(name in blockers for name in ("step", "mask", "zero"))
    assert report["conflicts"] == ["config.json eos_token_id: 0 against 1"]
    assert report["tensors"]["h.1.$w$"] == {"cosine": pytest.approx(1), "relative_distance": 1}
    assert imread(tmp_path / "map.png").std() > 0
