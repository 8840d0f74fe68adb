"""Safetensors files, shards and directories: as they really come, and damaged."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckpt_fast as cf
from ckpt_fast import dtypes
from tests.helpers import assert_identical, load, raw_file, save, save_model, state

DATA = torch.arange(4.0).numpy().tobytes()
EXPECTED = {"w": torch.arange(4.0)}


def entry(**changes):
    return {"dtype": "F32", "shape": [4], "data_offsets": [0, 16], **changes}


def read(source, **options):
    return dict(cf.Checkpoint(source, **options))


@pytest.mark.parametrize("io", ["auto", "mmap", "pread"])
def test_every_dtype_reads_as_in_safetensors(io, tmp_path):
    noise = torch.randint(
        0, 2, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    kinds = [dtype for dtype in dtypes.IN_SAFETENSORS.values() if hasattr(torch, str(dtype))]
    path = save(
        tmp_path / "all.safetensors", {d.name: noise.clone().view(d.to_torch()) for d in kinds}
    )
    assert len(dtypes.IN_SAFETENSORS) == 22
    assert_identical(read(path, io=io), load_file(path))
    cf.copy(path, io=io).save(tmp_path / "copy.safetensors")
    assert_identical(load(tmp_path / "copy.safetensors"), load_file(path))


def test_a_file_system_without_mmap(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(19, "No such device")

    monkeypatch.setattr("ckpt_fast._cpu.Mapping", refuse)
    assert_identical(read(save(tmp_path / "a.safetensors", state(0))), state(0))


def test_it_is_a_lazy_mapping(tmp_path):
    checkpoint = cf.Checkpoint(save(tmp_path / "a.safetensors", state(0), {"k": "v"}))
    assert (len(checkpoint), "scale" in checkpoint, "other" in checkpoint) == (4, True, False)
    assert (checkpoint.shapes["none"], checkpoint.dtypes["scale"]) == ((0, 3), "float32")
    assert (checkpoint.metadata, checkpoint.nbytes) == ({"k": "v"}, 4 * (7 * 33 + 130))
    checkpoint["a.bias"].zero_()
    assert checkpoint["a.bias"].any()
    with pytest.raises(KeyError):
        checkpoint["other"]


@pytest.mark.parametrize(
    ("header", "data", "padding"),
    [
        ({"w": entry()}, DATA + b"trailing", b""),
        ({"w": entry(data_offsets=[3, 19])}, b"gap" + DATA, b""),
        ({"w": entry()}, DATA, b"\0\0\0"),
        ({"w": entry()}, DATA, b"   \n"),
        ({"__metadata__": None, "w": entry()}, DATA, b""),
        ({"__metadata__": {}, "w": entry()}, DATA, b""),
        (
            {"__metadata__": {"n": 3, "o": {"a": None}, "s": "\ud800"}, "w": entry(extra=1)},
            DATA,
            b"",
        ),
    ],
)
def test_untidy_files_load(header, data, padding, tmp_path):
    path = raw_file(tmp_path / "a", header, data, padding)
    assert_identical(read(path), EXPECTED)
    cf.copy(path).save(tmp_path / "clean.safetensors")
    assert_identical(load(tmp_path / "clean.safetensors"), EXPECTED)


def test_aliased_offsets_give_separate_tensors(tmp_path):
    result = cf.copy(raw_file(tmp_path / "a", {"w": entry(), "v": entry()}, DATA)).state_dict()
    result["v"] += 1
    assert result["w"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["a.sft", "A.SAFETENSORS", "blob", "with space.bin", "模型.json"])
def test_the_format_is_told_by_content(name, tmp_path):
    tensors = {"层.вес 🙂": torch.ones(2)}
    assert_identical(read(save(tmp_path / name, tensors)), tensors)


@pytest.mark.parametrize(
    ("cut", "message"), [(5, "5 bytes"), (30, "at least 14 bytes"), (80, "truncated")]
)
def test_a_truncated_file_says_what_is_missing(cut, message, tmp_path):
    path = raw_file(tmp_path / "cut.safetensors", {"w": entry()}, DATA)
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(cf.FormatError, match=rf"cut\.safetensors.*{message}"):
        cf.Checkpoint(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"GGUF\x03\0\0\0" + bytes(40), "GGUF"),
        (b"", "empty"),
        (b"some other text entirely", "not a safetensors or torch file"),
        (b'{"error": "not found"}', "no weight_map"),
        ((2**40).to_bytes(8, "little") + b"{}", "limit is 100 MB"),
    ],
)
def test_other_files_are_named(content, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(cf.FormatError, match=message):
        cf.Checkpoint(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"w": entry(data_offsets=[2**40, 2**40 + 16])}, "truncated"),
        ({"w": entry(data_offsets=[-16, 0])}, "impossible offsets"),
        ({"w": entry(data_offsets=[2**70, 2**70 + 16])}, "impossible offsets"),
        ({"w": entry(data_offsets=[0.0, 16.0])}, "impossible offsets"),
        ({"w": entry(shape=[5])}, "shape needs 20"),
        ({"w": entry(shape=[-2, -2])}, "impossible shape"),
        ({"w": entry(shape=[2**40, 2**40, 0], data_offsets=[0, 0])}, "overflows"),
        ({"w": entry(shape=[1] * 32 + [4])}, "limit is 32"),
        ({"w": entry(dtype="F128")}, "unknown dtype"),
        ({"w": entry(dtype="F4", shape=[3])}, "whole byte"),
        ({"w": {"dtype": "F32"}}, "needs a dtype, a shape"),
        ({"\ud800": entry()}, "not valid JSON"),
        (b'{"w":' + b"[" * 200_000, "nested too deeply"),
        (b'{"w":%s,"w":%s}' % ((json.dumps(entry()).encode(),) * 2), "more than once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers(header, message, tmp_path):
    with pytest.raises(cf.FormatError, match=message):
        cf.Checkpoint(raw_file(tmp_path / "a", header, DATA))


def test_too_many_tensors(tmp_path):
    with pytest.raises(cf.FormatError, match="more than 1,000,000 tensors"):
        cf.Checkpoint(raw_file(tmp_path / "a", b"{" + b'"data_offsets"' * 1_000_001))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)
ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(list(dtypes.IN_SAFETENSORS)) | JSON,
        "shape": st.lists(st.integers(-1, 4), max_size=3) | JSON,
        "data_offsets": st.lists(st.sampled_from([0, 1, 2, 4, 8, 16, 17]), min_size=2, max_size=2)
        | JSON,
    }
)


def read_or_refuse(path):
    try:
        checkpoint = cf.Checkpoint(path)
        assert (checkpoint.catalog.offsets + checkpoint.catalog.sizes <= path.stat().st_size).all()
        dict(checkpoint)
    except cf.CheckpointError:
        pass


@settings(max_examples=300)
@given(header=st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), ENTRIES | JSON))
def test_fuzzed_headers_raise_only_our_errors(header, tmp_path):
    read_or_refuse(raw_file(tmp_path / "a", header, DATA))


@settings(max_examples=300)
@given(
    edits=st.dictionaries(st.integers(0, 84), st.integers(0, 255), max_size=3),
    length=st.integers(0, 170),
)
def test_fuzzed_bytes_raise_only_our_errors(edits, length, tmp_path):
    content = bytearray(raw_file(tmp_path / "a", {"w": entry()}, DATA).read_bytes())
    for place, byte in edits.items():
        content[place] = byte
    (tmp_path / "a").write_bytes(content[:length])
    read_or_refuse(tmp_path / "a")


def test_more_than_two_billion_elements(tmp_path):
    count = 2**31 + 5
    path = raw_file(
        tmp_path / "a", {"w": entry(dtype="F8_E5M2", shape=[count], data_offsets=[0, count])}
    )
    with open(path, "r+b") as file:
        file.seek(count - 1, 2)
        file.write(b"\x7c")  # infinity, after a hole of zeros
    with pytest.raises(cf.NonFiniteError, match=rf"\[{count - 1}\]"):
        cf.blend([path], [-1]).state_dict()
    cf.release_memory()


@pytest.fixture
def sharded(tmp_path):
    names = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    save(tmp_path / names[0], {"a": torch.ones(2), "both": torch.tensor(1.0)})
    save(tmp_path / names[1], {"b": torch.ones(3), "both": torch.tensor(2.0)})
    return [tmp_path / name for name in names]


def write_index(folder, weight_map, prefix=b""):
    text = json.dumps({"weight_map": weight_map}, indent=1).replace("\n", "\r\n")
    (path := folder / "model.safetensors.index.json").write_bytes(prefix + text.encode())
    return path


def test_a_key_in_two_shards(sharded, tmp_path):
    assert (read(sharded)["both"], read(sharded[::-1])["both"]) == (2, 1)
    with pytest.raises(cf.FormatError, match="different tensors named 'both'"):
        cf.Checkpoint(tmp_path)
    first, second = (path.name for path in sharded)
    index = write_index(tmp_path, {"a": first, "both": first, "b": second}, b"\xef\xbb\xbf")
    assert read(tmp_path)["both"] == read(index)["both"] == 1
    with pytest.warns(cf.CheckpointWarning, match="only 1 of the 2 shards"):
        assert sorted(read(sharded[1])) == ["b", "both"]


def test_equal_copies_need_no_index(sharded, tmp_path):
    save(sharded[1], {"b": torch.ones(3), "both": torch.tensor(1.0)})
    assert sorted(read(tmp_path)) == ["a", "b", "both"]


def test_a_missing_shard_is_named(sharded, tmp_path):
    sharded[1].unlink()
    with pytest.raises(FileNotFoundError, match=sharded[1].name):
        cf.Checkpoint(tmp_path)
    write_index(tmp_path, {"a": sharded[0].name, "b": sharded[1].name})
    with pytest.raises(FileNotFoundError, match=sharded[1].name):
        cf.Checkpoint(tmp_path)


def test_a_tensor_missing_from_its_shard_is_named(sharded, tmp_path):
    with pytest.raises(cf.FormatError, match=r"lacks tensors(.|\n)*ghost"):
        cf.Checkpoint(write_index(tmp_path, {"ghost": sharded[0].name}))


@pytest.mark.parametrize("place", ["../x.safetensors", "/x.safetensors", "a/../../x.safetensors"])
def test_an_index_cannot_leave_its_directory(place, tmp_path):
    with pytest.raises(cf.FormatError, match="not inside"):
        cf.Checkpoint(write_index(tmp_path, {"w": place}))


def test_a_directory_gives_the_weights_that_transformers_would_load(tmp_path):
    save_model(tmp_path, EXPECTED)
    for other in (
        "model.fp16.safetensors",
        "consolidated.safetensors",
        "checkpoint-1/model.safetensors",
    ):
        save(tmp_path / other, state(0))
    (tmp_path / "._model.safetensors").write_bytes(b"from macOS")
    assert_identical(read(tmp_path), EXPECTED)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("no/such/file", FileNotFoundError),
        ("", ValueError),
        (3, ValueError),
        ([], ValueError),
        ({"a": 1}, ValueError),
    ],
)
def test_what_is_not_a_source(source, kind):
    with pytest.raises(kind) as caught:
        cf.Checkpoint(source)
    assert isinstance(caught.value, cf.CheckpointError)


def test_a_changed_file_is_noticed_before_each_use(tmp_path):
    path = save(tmp_path / "a.safetensors", state(0))
    checkpoint, blend = cf.Checkpoint(path), cf.blend([path])
    save(path, EXPECTED)
    for use in (lambda: checkpoint["scale"], blend.state_dict):
        with pytest.raises(cf.ChangedError, match=r"a\.safetensors changed"):
            use()
