import hashlib
import io
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckpt_fast as cf
from benchmarks.measuring import Seconds, assert_equal, command
from benchmarks.workloads import anchors

SECTION = "Loading, hashing and model state"
SIZES = ["large", "adapter", "tiny"]


def equals(expected):
    def check(actual):
        assert actual == expected

    return check


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("work", "options", "finish", "target"),
    [
        ("Load with a cast to fp16", {"torch_dtype": torch.float16}, torch.Tensor.half, 2),
        ("Load", {}, torch.Tensor.clone, 1),
        ("Load with `mmap=True`", {"mmap": True}, None, 1),
    ],
    ids=["cast", "copy", "mmap"],
)
def test_load(work, options, finish, target, size, compare):
    def plain():
        return (
            {name: finish(x) for name, x in load_file(path).items()} if finish else load_file(path)
        )

    path = anchors(size)[0]
    contenders = (
        lambda: cf.load_state_dict(path, **options),
        lambda result: assert_equal(result, plain()),
        {"torch": plain},
    )
    compare(
        f"{work}, {size}",
        *contenders,
        {"torch": target},
        rounds=9,
        charted=size == "large" and target == 2,
    )


@pytest.mark.parametrize("size", SIZES)
def test_load_a_torch_file(size, compare, scratch):
    def plain():
        return {name: x.half() for name, x in torch.load(path).items()}

    torch.save(cf.load_state_dict(anchors(size)[0]), path := scratch / "model.bin")
    ours = (
        lambda: cf.load_state_dict(path, torch.float16),
        lambda result: assert_equal(result, plain()),
    )
    compare(f"Load a torch file with a cast, {size}", *ours, {"torch": plain}, {"torch": 1})


def shapes_by_safe_open(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def plain_key_hash(shapes):
    items = [
        item
        for name, shape in shapes.items()
        for item in (name, f"{name}:{'_'.join(map(str, shape))}")
    ]
    return hashlib.md5(",".join(sorted(items)).encode()).hexdigest()


@pytest.mark.parametrize("size", ["large", "tiny"])
def test_key_hash(size, compare):
    def plain():
        return plain_key_hash(shapes_by_safe_open(path))

    path = anchors(size)[0]
    contenders = lambda: cf.hash_model_file(path), equals(plain()), {"safe_open": plain}
    compare(
        f"Key hash, header not cached, {size}",
        *contenders,
        {"safe_open": 1},
        rounds=31,
        before=cf.release_memory,
    )


def test_key_hash_of_a_torch_file(compare, scratch):
    def plain():
        return plain_key_hash({name: x.shape for name, x in torch.load(path).items()})

    torch.save(cf.load_state_dict(anchors("large")[0]), path := scratch / "model.bin")
    compare(
        "Key hash of a torch file, large",
        lambda: cf.hash_model_file(path),
        equals(plain()),
        {"torch": plain},
        {"torch": 20},
    )


def test_content_hash(compare):
    def sha256():
        digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 20))
        with open(path, "rb", buffering=0) as file:
            while size := file.readinto(buffer):
                digest.update(buffer[:size])

    path = anchors("large")[0]
    contenders = (
        lambda: cf.content_hash(path),
        equals(cf.content_hash(load_file(path))),
        {"hashlib.sha256": sha256},
    )
    compare("Content hash, large", *contenders, {"hashlib.sha256": 2}, before=cf.release_memory)


def test_inspect(compare):
    path = anchors("large")[0]
    compare(
        "`ckpt-fast inspect`, whole process",
        lambda: Seconds(command("inspect", path).seconds, cf.inspect(path)["bytes"]),
        equals(sum(x.nbytes for x in load_file(path).values())),
        {
            "`import torch`": lambda: subprocess.run(
                [sys.executable, "-c", "import torch"], check=True
            )
        },
        {"`import torch`": 4},
    )


def test_diff(compare):
    def check(report):
        a, b = (cf.Checkpoint(path)["model.norm.weight"].double() for path in paths)
        assert report.comparisons[0].tensors["model.norm.weight"].cosine == pytest.approx(
            torch.cosine_similarity(a, b, 0).item()
        )

    from ckpt_fast.engine.reading import first_difference

    paths = anchors("large")[:2]
    catalogs = [cf.Checkpoint(path).catalog for path in paths]
    reading = {
        "the engine reading both": lambda: [
            first_difference(catalog, catalog) for catalog in catalogs
        ]
    }
    compare("`diff`, large", lambda: cf.diff(paths), check, reading, dict.fromkeys(reading, 0.5))


def module_of(size):
    return torch.nn.ParameterList(x.float() for x in load_file(anchors(size)[0]).values())


def plain_copy(state):
    return {name: x.cpu().clone() for name, x in state.items()}


@pytest.mark.parametrize("size", ["adapter", "tiny"])
@pytest.mark.parametrize(
    "function", ["copy_state", "get_state", "swap_state", "save_with_checksum"]
)
def test_state_helpers(function, size, compare, scratch):
    model = module_of(size)
    state, other = model.state_dict(), {name: x + 1 for name, x in model.state_dict().items()}

    def swap():
        with cf.swap_state(model, other):
            return model.state_dict()["0"].clone()

    def plain_swap():
        old = plain_copy(model.state_dict())
        model.load_state_dict(other, strict=False)
        model.state_dict()["0"].clone()
        model.load_state_dict(old)

    def plain_save():
        torch.save(state, buffer := io.BytesIO())
        (scratch / hashlib.sha256(buffer.getvalue()).hexdigest()[:8]).write_bytes(buffer.getvalue())

    def plain_half():
        return {
            name: x.to(device="cpu", dtype=torch.half) for name, x in model.state_dict().items()
        }

    ours, check, plain = {
        "copy_state": (
            lambda: cf.copy_state(state),
            lambda result: assert_equal(result, state),
            lambda: plain_copy(state),
        ),
        "get_state": (
            lambda: cf.get_state(model, None, True),
            lambda result: assert_equal(result, plain_half()),
            plain_half,
        ),
        "swap_state": (swap, lambda seen: assert_equal({"0": seen}, {"0": other["0"]}), plain_swap),
        "save_with_checksum": (
            lambda: cf.save_with_checksum(state, scratch / "model.th"),
            lambda path: assert_equal(torch.load(path), state),
            plain_save,
        ),
    }[function]
    compare(f"`{function}`, {size} in fp32", ours, check, {"plain": plain}, {"plain": 1}, rounds=7)
