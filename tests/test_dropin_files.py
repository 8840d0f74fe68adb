"""The drop-ins that load, hash and summarize."""

import argparse
import collections
import csv
import inspect
import json
import os
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import ckpt_fast as cf
from tests.helpers import FLOATS, assert_identical, raw_file, save, save_misaligned, state

SIGNATURES = """
neighbor_interpolate_states(anchor_states, query_point, device, dtype)
bspline_interpolate_states(anchor_states, query_point, X, device, dtype, order=3)
lora_scale_states(anchor_states, query_point, device, dtype)
load_state_dict(file_path, torch_dtype=None, device='cpu')
load_state_dict_from_safetensors(file_path, torch_dtype=None, device='cpu')
load_state_dict_from_bin(file_path, torch_dtype=None, device='cpu')
convert_state_dict_keys_to_single_str(state_dict, with_shape=True)
hash_state_dict_keys(state_dict, with_shape=True)
load_keys_dict(file_path)
load_keys_dict_from_safetensors(file_path)
load_keys_dict_from_bin(file_path)
convert_state_dict_to_keys_dict(state_dict)
convert_keys_dict_to_single_str(state_dict, with_shape=True)
hash_model_file(path, with_shape=True)
summarize_model(model)
load_model_summary(path)
get_top_layers(state_dict, total_params, top_k=5)
export_top_layers_to_csv(top_layers, output_path)
load_config(path)
print_config(config)
print_trainable_parameters(model)
print_memory_usage()
capture_init(init)
get_quantizer(model, args, optimizer=None)
get_state(model, quantizer, half=False)
set_state(model, state, quantizer=None)
serialize_model(model, training_args, quantizer=None, half=True)
load_model(path_or_package, strict=False)
save_with_checksum(content, path)
copy_state(state)
swap_state(model, state)
freeze_parameters(module)
prepare_model_for_training(model)
prepare_model_for_eval(model)
get_bnn_meta(model)
get_bnn_weights(model)
save_bnn(model, save_path)
load_bnn(model, load_path)
generate_sample_test(model, tokenizer)
""".strip().splitlines()


def linear_layers(prefix, sizes):
    return {
        f"{prefix}.{index}.{part}": shape
        for index, weight in sizes.items()
        for part, shape in (("weight", weight), ("bias", weight[:1]))
    }


CONVOLUTIONS = [
    [64, 3, 11, 11],
    [192, 64, 5, 5],
    [384, 192, 3, 3],
    [256, 384, 3, 3],
    [256, 256, 3, 3],
]
# Real models, by the digests in the registry of DiffSynth-Studio 2.1.12.
PUBLISHED = {
    "dbd5ec76bbf977983f972c151d545389": linear_layers(
        "linear", {0: [1536, 256], 2: [1536, 1536], 4: [9216, 1536]}
    ),
    "0629116fce1472503a66992f96f3eb1a": {
        "positional_embedding": [32, 4096],
        **linear_layers("prefer_value_embedder", {0: [4096, 256], 2: [4096, 4096]}),
    },
    "08a75c660c9b2e775c530a0955857f1f": {
        **{f"scaling_layer.{part}": [1, 3, 1, 1] for part in ("shift", "scale")},
        **linear_layers(
            "net",
            dict(zip(["slice1.0", "slice2.3", "slice3.6", "slice4.8", "slice5.10"], CONVOLUTIONS)),
        ),
        **{f"lin{i}.model.1.weight": [1, shape[0], 1, 1] for i, shape in enumerate(CONVOLUTIONS)},
    },
}
ZIP = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save_torch(path, content, zipped=True):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


def test_all_39_signatures():
    assert len(SIGNATURES) == 39
    for expected in SIGNATURES:
        name = expected.partition("(")[0]
        parameters = inspect.signature(getattr(cf, name)).parameters.values()
        positional = [
            p.replace(annotation=p.empty) for p in parameters if p.kind is not p.KEYWORD_ONLY
        ]
        assert f"{name}({', '.join(map(str, positional))})" == expected


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dtype", [None, *FLOATS], ids=str)
def test_loading_equals_load_file_and_to(dtype, mmap, tmp_path, device):
    tensors = {**state(0), "Z.half": state(1)["a.bias"].half(), "ids": torch.arange(5)}
    path = save(tmp_path / "a.safetensors", tensors)
    loaded = cf.load_state_dict(path, dtype, device, mmap=mmap)
    assert list(loaded) == list(cf.load_state_dict_from_safetensors(path)) == sorted(tensors)
    assert_identical(
        loaded, {k: v.to(dtype) if v.is_floating_point() else v for k, v in load_file(path).items()}
    )


@pytest.mark.parametrize("shift", [0, 3])
def test_mapped_tensors_are_copy_on_write(shift, tmp_path):
    path = save_misaligned(tmp_path / "a.safetensors", state(0), shift)
    for tensor in cf.load_state_dict(path, mmap=True).values():
        assert tensor.data_ptr() % 4 == 0
        tensor.zero_()
    assert_identical(cf.load_state_dict(path), state(0))


def test_an_overflowing_cast_warns_and_goes_on(tmp_path):
    path = save(tmp_path / "a.safetensors", {"big": torch.tensor([1e6]), "z": torch.ones(1)})
    with pytest.warns(cf.CheckpointWarning, match="'big' overflows float16"):
        assert [x.item() for x in cf.load_state_dict(path, torch.float16).values()] == [
            torch.inf,
            1,
        ]


def test_a_list_is_united_and_the_later_wins(tmp_path, capsys):
    base = save(
        tmp_path / "model-00001-of-00002.safetensors", {"a": torch.ones(1), "b": torch.ones(1)}
    )
    override = save_torch(tmp_path / "named.safetensors", {"b": torch.zeros(2)})
    assert_identical(
        cf.load_state_dict([base, override], verbose=1), {"a": torch.ones(1), "b": torch.zeros(2)}
    )
    assert "named.safetensors" in capsys.readouterr().out
    assert cf.load_keys_dict([base, override]) == {"a": [1], "b": [2]}
    assert list(cf.load_state_dict(base)) == ["a", "b"]


@ZIP
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_files_of_every_dtype_and_layout(zipped, mmap, tmp_path):
    kinds = [
        *FLOATS[: 6 if zipped else 4],
        torch.complex64,
        torch.complex128,
        torch.int64,
        torch.int8,
        torch.bool,
    ]
    tensors = {str(kind): (torch.rand(3, 5) * 3).to(kind) for kind in kinds}
    shared = torch.randn(6, 7)
    odd = {
        "w": shared,
        "tied": shared,
        "row": shared[2],
        "transposed": shared.T,
        "empty": torch.ones(0),
    }
    for content in (tensors, {**tensors, "w": shared, "tied": shared}, {**tensors, **odd}):
        path = save_torch(tmp_path / f"{len(content)}.bin", content, zipped)
        for loaded in (cf.load_state_dict(path, mmap=mmap), cf.copy(path).state_dict()):
            assert list(loaded) == list(content)
            assert_identical(loaded, content)
            assert "w" not in content or loaded["w"].data_ptr() == loaded["tied"].data_ptr()
    halved = cf.load_state_dict(path, torch.float16, mmap=mmap)
    assert_identical(
        halved, {k: v.half() if v.is_floating_point() else v for k, v in content.items()}
    )
    assert halved["w"].data_ptr() == halved["tied"].data_ptr()


@ZIP
def test_loaded_tensors_outlive_their_file(zipped, tmp_path):
    path = save_torch(
        tmp_path / "a.pt", {"w": torch.ones(9), "inner": {"v": torch.ones(9)}}, zipped
    )
    flat = save_torch(tmp_path / "b.pt", {"w": torch.ones(9)}, zipped)
    loaded = cf.load_state_dict(path), cf.load_state_dict(flat)
    for file in (path, flat):
        with open(file, "r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert loaded[0]["w"].all() and loaded[0]["inner"]["v"].all() and loaded[1]["w"].all()  # noqa: PT018


def test_zip_storages_are_read_in_place_even_if_rezipped(tmp_path):
    path = save_torch(tmp_path / "a.pt", state(0))
    if torch.__version__ >= "2.11":
        assert {type(store).__name__ for store in cf.Checkpoint(path).catalog.stores} == {
            "SourceFile"
        }
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.pt", "w", method) as new:
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        assert_identical(dict(cf.Checkpoint(tmp_path / "b.pt")), state(0))
        assert_identical(cf.load_state_dict(tmp_path / "b.pt"), state(0))


@ZIP
@pytest.mark.parametrize("wrapper", ["state_dict", "module", "model_state"])
def test_unwrapping(zipped, wrapper, tmp_path):
    weights = torch.nn.BatchNorm1d(2).state_dict()
    alone = save_torch(tmp_path / "a.pt", {wrapper: weights}, zipped)
    assert_identical(cf.load_state_dict_from_bin(alone), weights)
    assert cf.load_state_dict_from_bin(alone)._metadata == weights._metadata
    assert cf.load_keys_dict_from_bin(alone)["bias"] == [2]

    whole = save_torch(
        tmp_path / "b.pt", {wrapper: weights, "epoch": 3, "loss": torch.ones(())}, zipped
    )
    loaded = cf.load_state_dict_from_bin(whole, torch.float16)
    assert (loaded["epoch"], loaded["loss"].dtype, loaded[wrapper]["bias"].dtype) == (
        3,
        torch.float16,
        torch.float32,
    )
    assert list(cf.load_keys_dict(whole)) == [wrapper, "loss"]
    assert cf.hash_model_file(whole) == cf.hash_state_dict_keys(loaded)


class Settings(dict):
    pass


class Payload:
    def __init__(self, function, marker):
        self.call = function, (str(marker),)

    def __reduce__(self):
        return self.call


def leave_a_mark(path):
    os.mkdir(path)


@ZIP
def test_a_training_checkpoint_gives_its_weights_and_runs_nothing(zipped, tmp_path):
    import numpy as np
    from omegaconf import OmegaConf

    content = {
        "epoch": 3,
        "loss": torch.ones(()),
        "model": state(0),
        "optimizer": {"state": {0: state(1)}, "flat": state(2)},
        "args": argparse.Namespace(
            rate=np.float64(1), shape=np.ones(3), call=Payload(leave_a_mark, tmp_path / "ran")
        ),
        "hyper_parameters": [
            Settings(a=1, b=2),
            collections.defaultdict(int, a=1),
            OmegaConf.create({"a": [1]}),
        ],
        "recent": collections.deque([1, 2]),
    }
    path = save_torch(tmp_path / "a.ckpt", content, zipped)
    assert_identical(dict(cf.Checkpoint(path)), state(0))
    with pytest.warns(cf.CheckpointWarning, match="inert"):
        assert cf.load_state_dict(path)["epoch"] == 3
    assert not (tmp_path / "ran").exists()
    assert torch.serialization.get_unsafe_globals_in_checkpoint(save_torch(tmp_path / "b", content))

    path = save_torch(tmp_path / "two.ckpt", {**content, "ema": {"weights": state(3)}}, zipped)
    with pytest.raises(ValueError, match=r"model\n  ema.weights\nChoose one with key="):
        cf.Checkpoint(path)
    assert_identical(dict(cf.Checkpoint(path, key="ema.weights")), state(3))
    with pytest.raises(ValueError, match="Did you mean 'model'"):
        cf.Checkpoint(path, key="modle")


@ZIP
def test_bad_torch_files(zipped, tmp_path):
    hostile = save_torch(
        tmp_path / "a.pt", {"w": torch.ones(1), "x": Payload(os.mkdir, tmp_path / "ran")}, zipped
    )
    with (
        pytest.warns(cf.CheckpointWarning),
        pytest.raises(cf.FormatError, match="running pickled code"),
    ):
        cf.load_state_dict(hostile)
    assert list(cf.Checkpoint(hostile)) == ["w"]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(cf.FormatError, match="does not hold a dict"):
        cf.Checkpoint(save_torch(tmp_path / "b.pt", [torch.ones(1)], zipped))
    cut = save_torch(tmp_path / "c.pt", state(0), zipped)
    cut.write_bytes(cut.read_bytes()[:-100])
    for read in (cf.Checkpoint, cf.load_state_dict):
        with pytest.raises(cf.FormatError, match=r"c\.pt is truncated"):
            read(cut)


def test_the_key_string():
    shapes = {"w": [2, 3], "s": [], "n": {"b": [4]}}
    tensors = {
        "w": torch.ones(2, 3),
        "s": torch.ones(()),
        "n": {"b": torch.ones(4)},
        "epoch": 3,
        "sizes": [1],
    }
    assert cf.convert_state_dict_to_keys_dict(tensors) == shapes
    tensors[7] = torch.ones(1)
    assert cf.convert_keys_dict_to_single_str(shapes) == "n|b,b:4,s,s:,w,w:2_3"
    assert cf.convert_state_dict_keys_to_single_str(tensors, with_shape=False) == "n|b,s,w"
    assert cf.hash_state_dict_keys(tensors) == "c0d873887eb9e78fd48b505a9d5c417f"
    assert cf.hash_state_dict_keys(tensors, False) == "3d70cb8d256000e4e051f4de19540202"


@pytest.mark.parametrize(("digest", "shapes"), PUBLISHED.items(), ids=PUBLISHED)
def test_published_digests(digest, shapes, tmp_path):
    tensors = {name: torch.zeros(shape, dtype=torch.int8) for name, shape in shapes.items()}
    items = list(tensors.items())
    shards = [save(tmp_path / "shards" / f"{k}.safetensors", items[k::2]) for k in range(2)]
    files = [
        shards,
        tmp_path / "shards",
        save_torch(tmp_path / "a.bin", tensors),
        save_torch(tmp_path / "b.bin", tensors, False),
    ]
    assert {cf.hash_state_dict_keys(tensors), *map(cf.hash_model_file, files)} == {digest}


def test_a_file_larger_than_memory_is_hashed_and_summarized(tmp_path, capsys):
    size = 10**11
    path = raw_file(
        tmp_path / "a", {"embedding": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    )
    os.truncate(path, path.stat().st_size + size)
    assert cf.load_keys_dict_from_safetensors(path) == {"embedding": [size]}
    assert cf.load_model_summary(path) == {
        "total_params": size,
        "num_tensors": 1,
        "example_keys": ["embedding"],
    }
    assert "Embedding: embedding" in capsys.readouterr().out
    assert cf.get_top_layers(cf.Checkpoint(path), size)[0]["percent"] == 100
    path.unlink()


def test_example_keys_are_in_file_order(tmp_path):
    header = {
        name: {"dtype": "U8", "shape": [], "data_offsets": [6 - i, 7 - i]}
        for i, name in enumerate("abcdefg")
    }
    assert cf.load_model_summary(raw_file(tmp_path / "a", header, bytes(7)))[
        "example_keys"
    ] == list("gfedc")


def test_model_counts(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    model[0].requires_grad_(False)
    sizes = {"total_params": 12, "trainable_params": 4, "model_size_mb(MB)": 72 / 2**20}
    assert cf.summarize_model(model) == {**sizes, "trainable_ratio(%)": 1 / 3}
    assert cf.summarize_model(torch.nn.ReLU())["trainable_ratio(%)"] == 0
    cf.print_trainable_parameters(model)
    cf.print_memory_usage()
    first, second = capsys.readouterr().out.splitlines()
    assert first == f"trainable params: 4 || all params: 12 || trainable%: {400 / 12}"
    assert second == f"memory_allocated: {torch.cuda.memory_allocated() / 2**20} MB"


def test_top_layers_and_their_csv(tmp_path):
    tensors = {
        "small": torch.ones(1),
        "=SUM(A1)": torch.ones(2, 3),
        "b": torch.ones(6),
        "a": torch.ones(6),
    }
    top = cf.get_top_layers(tensors, 19, 2)
    assert top[1] == {"name": "b", "shape": [6], "params": 6, "percent": 31.58}
    cf.export_top_layers_to_csv(top, out := tmp_path / "top.csv")
    assert list(csv.reader(out.read_text().splitlines()))[1] == [
        "'=SUM(A1)",
        "[2, 3]",
        "6",
        "31.58",
    ]
    cf.export_top_layers_to_csv([], out)
    assert out.read_text() == "name,shape,params,percent\n"
    for checkpoint in (save(tmp_path / "a.csv", tensors), save_torch(tmp_path / "b", tensors)):
        with pytest.raises(FileExistsError):
            cf.export_top_layers_to_csv(top, checkpoint)
        assert_identical(cf.load_state_dict(checkpoint), tensors)


def test_configs(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(
        json.dumps({"a": 1, "long": "\x1b"}), encoding="utf-8-sig"
    )
    cf.print_config(cf.load_config(path))
    assert capsys.readouterr().out.splitlines()[1:] == ["a    : 1", r"long : \x1b"]
    path.write_text("{")
    assert cf.load_config(path) == cf.load_config(tmp_path / "absent") == {}
    cf.print_config({})
    invalid, missing, empty = capsys.readouterr().out.splitlines()
    assert ("not valid JSON" in invalid, "does not exist" in missing, "empty" in empty) == (
        True,
    ) * 3


def test_finding_the_weights_in_other_layouts(tmp_path):
    def opened(content, **options):
        return dict(cf.Checkpoint(save_torch(tmp_path / "a.pt", content), **options))

    one, generator = {"w": torch.ones(2)}, torch.get_rng_state()
    assert_identical(opened({"upscaler": one, "rng_state": generator, "cuda_rng": generator}), one)
    with pytest.raises(ValueError, match="more than one set"):
        opened({"upscaler": one, "discriminator": one})
    with pytest.raises(cf.FormatError, match="'model' is a pickled object"):
        opened({"model": [torch.ones(1)], "loss": torch.ones(())})
    for extra in ({"model": [torch.ones(1)]}, {"head.weight": torch.ones(1)}):
        with pytest.warns(cf.CheckpointWarning, match=rf"left out:\n  {next(iter(extra))}"):
            assert_identical(opened({**extra, "ema": one}), one)
    with pytest.raises(ValueError, match="no key 'ema'"):
        opened(one, key="ema")
    assert_identical(
        cf.blend([one, {"ema": one, "model": {"w": torch.zeros(2)}}], key="ema").state_dict(), one
    )
    torch.save(one, tmp_path / "new.pt", pickle_protocol=5)
    with pytest.raises(cf.FormatError, match="pickle protocol"):
        cf.load_state_dict(tmp_path / "new.pt")
