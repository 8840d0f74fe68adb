"""Saving to an S3 server, and through fsspec's own files, against the same save to a disk."""

import multiprocessing
import os
import pickle
from concurrent.futures import Future, ProcessPoolExecutor
from types import SimpleNamespace

import fsspec
import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.storage import clients, locations
from tests.helpers import assert_identical, cli, state, tree
from tests.servers import Traffic, s3_server

# Several parts to a file, which the order of the tensors in it does not fill in turn.
SHAPES = {"odd": (1501, 1001), **{f"w{k}": (1024, 1024) for k in range(3)}, "none": (0,), "b": (3,)}
SHARDED = {"max_shard_size": "7MB"}


@pytest.fixture(scope="module")
def server():
    with s3_server(traffic := Traffic()) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", address)
        patch.setattr(clients, "FIRST_WAIT_SECONDS", 0.001)
        yield traffic


class Bucket:
    def __init__(self, scheme):
        self.name = f"b{os.urandom(4).hex()}"
        self.url = f"{scheme}://{self.name}"
        self.fs = fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)
        self.fs.mkdir(self.name)

    def files(self, folder):
        found = self.fs.find(f"{self.name}/{folder}")
        return {
            own.partition(f"{self.name}/{folder}")[2].lstrip("/"): self.fs.cat_file(own)
            for own in found
        }

    def unfinished(self):
        return "s3:" in self.url and self.fs.list_multipart_uploads(self.name)


@pytest.fixture
def bucket(request, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.reset()
    own = Bucket(getattr(request, "param", "s3"))
    for seed, name in enumerate("ab"):
        cf.copy(state(seed, shapes=SHAPES)).save(name)
        (tmp_path / name / "config.json").write_text('{"model_type": "none"}')
    yield own
    server.reset()
    assert not own.unfinished()
    own.fs.rm(own.name, recursive=True)


EACH_KIND = pytest.mark.parametrize("bucket", ["s3", "memory"], indirect=True)


def on_disk(path):
    return (
        {k: own for k, own in tree(path).items() if own is not None}
        if path.is_dir()
        else {"": path.read_bytes()}
    )


@EACH_KIND
@pytest.mark.parametrize(
    ("name", "options"), [("out", {}), ("out", SHARDED), ("x.safetensors", {}), ("x.pt", {})]
)
def test_the_bytes_of_a_local_save(name, options, bucket, tmp_path):
    for path in name, f"{bucket.url}/{name}":
        cf.blend(["a", "b"]).save(path, **options)
    assert bucket.files(name) == on_disk(tmp_path / name)
    assert_identical(dict(cf.Checkpoint(f"{bucket.url}/{name}")), dict(cf.Checkpoint(name)))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cf.copy("a").save(f"{bucket.url}/{name}")


def test_a_torch_file_with_what_it_carries_over(bucket, tmp_path, device):
    content = {
        "before": torch.ones(3),
        "model": state(0, shapes=SHAPES),
        "after": torch.ones(2_000_000),
    }
    torch.save(content, "in.pt")
    bucket.fs.put_file("in.pt", f"{bucket.name}/in.pt")
    for top in tmp_path, bucket.url:
        cf.copy(f"{top}/in.pt", key="model").save(f"{top}/out.pt", dtype="bf16", device=device)
    assert bucket.files("out.pt") == on_disk(tmp_path / "out.pt")


@EACH_KIND
def test_an_overwrite_in_place_removes_only_the_old_model(bucket, tmp_path):
    for path in "out", (out := f"{bucket.url}/out"):
        cf.copy("a").save(path, **SHARDED)
    (tmp_path / "out/notes.txt").write_text("mine")
    bucket.fs.pipe_file(f"{bucket.name}/out/notes.txt", b"mine")
    for path in "out", out:
        with pytest.warns(cf.CheckpointWarning, match="removes what would conflict"):
            cf.blend([path, "b"]).save(path, overwrite=True)
    assert bucket.files("out") == on_disk(tmp_path / "out")


def test_a_batch_from_a_bucket_to_a_bucket_and_a_disk(bucket, server, tmp_path):
    for name in "ab":
        bucket.fs.put(name, f"{bucket.name}/{name}", recursive=True)
    curve = cf.Curve([f"{bucket.url}/a", f"{bucket.url}/b"])
    cf.Batch([curve(0.5), curve(0.5), curve(0.2)]).save(
        ["x", f"{bucket.url}/x", f"{bucket.url}/y"], **SHARDED
    )
    assert 0 <= server.bytes_of() - 2 * os.path.getsize("a/model.safetensors") < 2000
    assert bucket.files("x") == on_disk(tmp_path / "x")


def last_put(server):
    return [path for method, path in server.requests if method == "PUT" and "partial" not in path][
        -1
    ]


def uploads_of(server):
    return [
        path.partition("?")[0][-26:-21] for _, path in server.requests if path.endswith("?uploads")
    ]


def test_a_failed_save_does_not_load_and_is_resumed(bucket, server, tmp_path):
    server.fault = lambda method, path, _: 403 if method == "PUT" and "00003-of" in path else None
    with pytest.raises(cf.StorageError, match="00003-of"):
        cf.blend(["a", "b"]).save(out := f"{bucket.url}/out", **SHARDED)
    assert not bucket.unfinished()
    assert {name[:11] for name in bucket.files("out")} == {
        ".ckpt-fast-",
        "model-00001",
        "model-00002",
    }
    with pytest.raises(cf.FormatError, match="a save to it was stopped"):
        cf.Checkpoint(out)
    server.reset()
    throttled = [503] * 3
    server.fault = lambda method, path, _: (
        throttled.pop() if throttled and "partNumber" in path else None
    )
    for path in "out", out:
        cf.blend(["a", "b"]).save(path, **SHARDED)
    assert (uploads_of(server), throttled) == (["00003", "00004"], [])
    assert last_put(server).endswith("index.json")
    assert bucket.files("out") == on_disk(tmp_path / "out")


def test_another_save_discards_what_a_failed_one_left(bucket, server, tmp_path):
    server.fault = lambda method, path, _: 403 if method == "PUT" and "index" in path else None
    with pytest.raises(cf.StorageError):
        cf.copy("a").save(f"{bucket.url}/out", **SHARDED)
    server.reset()
    for path in "out", f"{bucket.url}/out":
        cf.copy("b").save(path, **SHARDED)
    assert bucket.files("out") == on_disk(tmp_path / "out")


@EACH_KIND
@pytest.mark.filterwarnings("ignore:overwriting")
@pytest.mark.parametrize("name", ["out", "x.pt", "old"])
def test_bad_input_leaves_the_bucket_as_it_was(name, bucket):
    cf.copy("a").save(f"{bucket.url}/old")
    cf.copy(state(0, shapes=SHAPES) | {"b": torch.full((3,), torch.inf)}).save(
        "bad", check_finite=False
    )
    before = bucket.files("")
    with pytest.raises(cf.NonFiniteError):
        cf.blend(["a", "bad"]).save(f"{bucket.url}/{name}", overwrite=True, **SHARDED)
    assert bucket.files("") == before


def test_an_input_that_is_replaced_during_the_run(bucket):
    bucket.fs.put_file("a/model.safetensors", key := f"{bucket.name}/a.safetensors")
    result = cf.copy(f"s3://{key}")
    bucket.fs.put_file("b/model.safetensors", key)
    with pytest.raises(cf.ChangedError):
        result.save(f"{bucket.url}/out")
    assert not bucket.files("out")


@pytest.mark.filterwarnings("ignore:overwriting")
def test_an_overwrite_that_stops_among_its_copies_is_finished(bucket, server):
    cf.copy("a").save(out := f"{bucket.url}/out", **SHARDED)
    server.fault = lambda method, path, _: (
        403 if method == "PUT" and "/out/model-00002" in path else None
    )
    with pytest.raises(cf.StorageError):
        cf.copy("b").save(out, overwrite=True, **SHARDED)
    server.reset()
    assert "model.safetensors.index.json" not in bucket.files("out")
    with pytest.raises(cf.FormatError, match="restore"):
        cf.Checkpoint(out)
    cf.restore(out)
    assert_identical(dict(cf.Checkpoint(out)), dict(cf.Checkpoint("b")))


def test_of_two_saves_at_once_the_later_wins(bucket, tmp_path):
    def start_another(*_):
        if not started:
            started.append(True)
            cf.copy("b").save(out, **SHARDED)

    started, out = [], f"{bucket.url}/out"
    with pytest.raises(cf.CheckpointError):
        cf.copy("a").save(out, progress=start_another, **SHARDED)
    assert_identical(dict(cf.Checkpoint(out)), dict(cf.Checkpoint("b")))


def test_workers_with_no_shared_files(bucket, tmp_path):
    for name in "ab":
        cli("convert", name, "-o", f"{bucket.url}/{name}")
    result, names = cf.blend([f"{bucket.url}/a", f"{bucket.url}/b"]), ["out", "x.pt"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, ("/",)) as workers:
        for name in names:
            result.save(f"{bucket.url}/{name}", executor=workers, **SHARDED)
            result.save(name, **SHARDED)
            assert bucket.files(name) == on_disk(tmp_path / name)


def test_a_task_that_is_run_again_skips_its_finished_shards(bucket, server):
    def twice(call, *arguments):
        call(*arguments)
        (future := Future()).set_result(pickle.loads(pickle.dumps(call(*arguments))))
        return future

    cf.copy("a").save(f"{bucket.url}/out", executor=SimpleNamespace(submit=twice), **SHARDED)
    assert uploads_of(server) == ["00001", "00002", "00003", "00004"]
    cf.copy("a").save(f"{bucket.url}/one", executor=SimpleNamespace(submit=twice))
    assert_identical(dict(cf.Checkpoint(f"{bucket.url}/one")), dict(cf.Checkpoint("a")))


def test_a_model_put_where_a_save_had_failed_is_not_taken_for_its_leftovers(bucket, server):
    server.fault = lambda method, path, _: 403 if method == "PUT" and "index" in path else None
    with pytest.raises(cf.StorageError):
        cf.copy("a").save(out := f"{bucket.url}/out", **SHARDED)
    server.reset()
    cf.copy("b").save("mine", **SHARDED)
    bucket.fs.put("mine/", f"{bucket.name}/out/", recursive=True)
    with pytest.raises(FileExistsError):
        cf.copy("a").save(out)
    cf.restore(out)
    assert_identical(dict(cf.Checkpoint(out)), dict(cf.Checkpoint("b")))


def test_a_failure_to_tidy_up_neither_spoils_a_save_nor_repeats_it(bucket, server):
    server.fault = lambda method, *_: 403 if method == "DELETE" else None
    with pytest.warns(cf.CheckpointWarning, match="the output is whole"):
        cf.copy("a").save(out := f"{bucket.url}/out")
    assert_identical(dict(cf.Checkpoint(out)), dict(cf.Checkpoint("a")))
    server.fault = lambda method, path, _: 403 if method == "DELETE" and "/new/" in path else None
    with pytest.raises(cf.StorageError):
        cf.blend([out, "b"]).save(out, overwrite=True)
    server.reset()
    with pytest.raises(cf.FormatError, match="restore"):
        cf.blend([out, "b"])
    cf.restore(out)
    assert_identical(dict(cf.Checkpoint(out)), cf.blend(["a", "b"]).state_dict())


def test_a_sentence_model_has_no_config_until_it_is_whole(bucket, server, tmp_path):
    (tmp_path / "a/modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    cf.copy(state(0)).save("a/2_Dense")
    cf.copy("a").save(f"{bucket.url}/out")
    assert last_put(server).endswith("/out/config.json")


@pytest.mark.filterwarnings("ignore:read only")
def test_one_place_under_another_name(bucket):
    cf.copy("a").save(out := f"{bucket.url}/x::y/out", **SHARDED)
    with pytest.raises(ValueError, match="would delete"):
        cf.copy(f"s3a{out[2:]}/model-00001-of-00004.safetensors").save(out, overwrite=True)
    with pytest.raises(ValueError, match="followed by a query"):
        cf.Checkpoint(f"{out}/model-00001-of-00004.safetensors?versionId=1")


@EACH_KIND
def test_a_side_file_that_goes_away_is_not_read_as_empty(bucket):
    bucket.fs.pipe_file(key := f"{bucket.name}/config.json", b"{}")
    path = locations.anywhere(f"{bucket.url}/config.json")
    assert path.is_file()
    bucket.fs.rm_file(key)
    bucket.fs.pipe_file(f"{bucket.name}/other", b"x")
    with pytest.raises(cf.ChangedError):
        path.read_bytes()
