"""Sources at URLs, against the same files on a disk."""

import json
import os
import sys
import traceback

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpt_fast as cf
from ckpt_fast.reports.digests import content_hash, hashes
from ckpt_fast.storage import clients
from tests.helpers import assert_identical, cli, save, state, tree
from tests.servers import Traffic, web_server
from tests.tiny_models import llama, perturbed

SHAPES = {f"layers.{k}.weight": (300, 1000) for k in range(4)} | {"norm": (7,), "none": (0, 2)}
SIZE, HEADERS = 4 * 4 * 300_000, 6 * 4500


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.setattr(clients, "FIRST_WAIT_SECONDS", 0.001)
    return Traffic()


@pytest.fixture
def url(tmp_path, traffic, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        cf.copy(state(seed, shapes=SHAPES)).save(name, max_shard_size="2.5MB")
        (tmp_path / name / "config.json").write_text('{"a": 1}')
    with web_server(tmp_path, traffic) as address:
        yield address


METHODS = {
    "sum": cf.blend,
    "slerp": lambda own: cf.merge("slerp", own[1:2], own[0], t=0.3),
    "ties": lambda own: cf.merge("ties", own[1:], own[0], density=0.5, weight=1),
    "chain": lambda own: cf.blend([cf.merge("slerp", own[1:2], own[0], t=0.3), *own[1:]]),
    "sweep": lambda own: cf.Batch([*map(cf.Curve(own, order=2), (0.2, 0.4, 0.9))]),
}


@pytest.mark.parametrize("method", METHODS)
def test_the_same_bytes_with_each_fetched_once(method, url, traffic, tmp_path, device):
    for out, top in ("local", tmp_path), ("remote", url):
        result = METHODS[method]([f"{top}/{name}" for name in "abc"])
        result.save([f"{out}/{k}" for k in range(3)] if method == "sweep" else out, device=device)
    assert tree(tmp_path / "remote") == tree(tmp_path / "local")
    assert 0 <= traffic.bytes_of() - SIZE * (2 if method == "slerp" else 3) < HEADERS


@pytest.mark.parametrize("command", ["blend", "merge"])
def test_tensors_that_are_larger_than_the_memory(command, url, traffic, tmp_path):
    for out, top in ("local", tmp_path), ("remote", url):
        ties = {
            "merge_method": "ties",
            "base_model": f"{top}/a",
            "parameters": {"density": 0.5, "weight": 1},
        }
        (tmp_path / "r.yml").write_text(json.dumps({**ties, "models": [f"{top}/b", f"{top}/c"]}))
        given = ["r.yml"] if command == "merge" else [f"{top}/{name}" for name in "abc"]
        cli(command, *given, "-o", f"{out}.safetensors", "--memory", "4MB")
    assert content_hash("remote.safetensors") == content_hash("local.safetensors")
    assert 0 <= traffic.bytes_of() - 3 * SIZE < HEADERS


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_every_format(url, tmp_path):
    tensors = state(0) | {"turned": torch.arange(6.0).view(2, 3).T}
    torch.save({"state_dict": tensors}, "zip #1.pt")
    torch.save(tensors, "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save(tensors, checkpoint_id="dcp", no_dist=True)
    for name in "zip%20%231.pt", "zip %231.pt?a=b", "legacy.pt", "dcp":
        assert_identical(cf.copy(f"{url}/{name}").state_dict(), tensors)
    for name in "a/", "a/model.safetensors.index.json":
        assert_identical(dict(cf.Checkpoint(f"{url}/{name}")), dict(cf.Checkpoint("a")))
    assert_identical(cf.load_state_dict(f"{url}/legacy.pt"), tensors)
    assert hashes(f"{url}/legacy.pt") == hashes("legacy.pt")
    assert content_hash(f"file://{tmp_path}/a") == content_hash("a")


def test_a_run_a_glob_and_an_adapter(url, traffic, tmp_path):
    for step in 9, 10, 11:
        save(
            tmp_path / f"run/checkpoint-{step}/model.safetensors", {"w": torch.tensor(float(step))}
        )
    for given in f"{url}/run", f"{url}/run/check*":
        assert cf.average(given, last=2).state_dict()["w"] == 10.5
    factors = state(
        1, shapes={"layers.1.lora_down.weight": (2, 1000), "layers.1.lora_up.weight": (300, 2)}
    )
    save(tmp_path / "lora.safetensors", factors | {"layers.1.alpha": torch.tensor(3.0)})
    baked = (cf.lora(f"{top}/a", f"{top}/lora.safetensors").state_dict() for top in (url, tmp_path))
    assert_identical(*baked)
    assert traffic.bytes_of("lora.safetensors") < os.path.getsize("lora.safetensors") + 1000


@pytest.mark.filterwarnings("ignore:truncating")
def test_extraction_fetches_each_matrix_once(url, traffic):
    base, tuned = llama(0, 1), llama(0, 1)
    perturbed(tuned.model.layers[0].mlp, 1)
    base.save_pretrained("base"), tuned.save_pretrained("tuned")
    made = (cf.extract_lora(f"{top}/tuned", f"{top}/base", 2).state_dict() for top in (url, "."))
    assert_identical(*made)
    assert traffic.bytes_of() < 2 * os.path.getsize("base/model.safetensors") + 1000


def test_a_server_with_no_index_pages(url, traffic, tmp_path):
    traffic.fault = lambda _, path, span: 403 if "." not in path else None
    modules = json.dumps([{"path": own} for own in ("", "1_Pooling", "2_Dense")])
    for name, text in {
        "modules.json": modules,
        "1_Pooling/config.json": "{}",
        "2_Dense/config.json": "{}",
    }.items():
        (path := tmp_path / "a" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    save(tmp_path / "a/2_Dense/model.safetensors", state(0))
    with pytest.warns(cf.CheckpointWarning, match="no index page"):
        cf.copy(f"{url}/a").save("remote")
    cf.copy("a").save("local")
    assert tree(tmp_path / "remote") == tree(tmp_path / "local")


@pytest.mark.parametrize("failing", ["/a/", "/a/config.json"])
def test_a_server_in_trouble_is_not_taken_to_lack_a_file(failing, url, traffic):
    traffic.fault = lambda _, path, span: (
        503 if path == failing else 403 if "." not in path else None
    )
    with pytest.raises(cf.StorageError, match="503"):
        cf.copy(f"{url}/a").save("out")


def test_headers_alone_are_read_to_inspect_and_preview(url, traffic):
    assert cli("inspect", f"{url}/a").stdout.replace(f"{url}/", "") == cli("inspect", "a").stdout
    assert (
        "would read 9.6 MB" in cli("blend", f"{url}/a", f"{url}/b", "-o", "x", "--dry-run").stdout
    )
    assert traffic.bytes_of() < HEADERS


@pytest.mark.parametrize("fault", [429, 503, "drop", "stall"])
def test_what_may_pass_is_tried_again(fault, url, traffic, monkeypatch):
    monkeypatch.setattr(clients, "TIMEOUT_SECONDS", 0.5 if fault == "stall" else 60)
    source, left = cf.Checkpoint(f"{url}/a"), [fault] * 3
    traffic.fault = lambda *_: left.pop() if left else None
    assert_identical(cf.copy(source).state_dict(), dict(cf.Checkpoint("a")))
    assert not left


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "503, after 5 attempts"),
        (403, "answered 403$"),
        ("drop", "after 5 attempts"),
        ("short", "bytes of the .* that were asked for"),
        ("whole", "ignores Range"),
        (None, "changed or went away"),
    ],
)
def test_a_lasting_fault_publishes_nothing_and_gives_no_secret_away(
    fault, message, url, traffic, tmp_path
):
    signed = url.replace("//", "//me:" + "hush@") + "/a?Signature=" + "hush"
    result, before = cf.copy(signed), os.listdir()
    traffic.fault = lambda _, path, span: fault if ".safetensors?" in path else None
    if fault is None:
        os.utime(next(tmp_path.glob("a/*2-of*")), ns=(1, 1))
    with pytest.raises(cf.CheckpointError, match=message) as caught:
        result.save("out")
    assert os.listdir() == before
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_no_secret_is_shown_or_saved(url, tmp_path):
    a, b = (url.replace("//", "//me:hush@") + f"/{name}?Signature=hush+hush" for name in "ab")
    recipe = {"merge_method": "slerp", "base_model": a, "models": [b], "parameters": {"t": 0.5}}
    jobs = [{"recipe": recipe, "output": "out/r"}, {"blend": [a, b], "output": "out/b"}]
    (tmp_path / "jobs.yml").write_text(json.dumps({"version": 1, "jobs": jobs}))
    said = [cli("batch", "jobs.yml", *own) for own in (["--dry-run"], [])]
    said += [
        cli("diff", a, b),
        cli("inspect", a, "--json"),
        cli("hash", a),
        cli("doctor", a, ok=False),
    ]
    said += [
        cli("inspect", a.replace("/a?", "/absent?"), ok=False),
        cli("convert", b, "-o", a, ok=False),
    ]
    assert "hush" not in "".join(own.stdout + own.stderr for own in said)
    assert not any(b"hush" in own for own in tree(tmp_path / "out").values() if own)


def test_a_missing_back_end_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        cf.Checkpoint("gs://bucket/model")
