import json
import subprocess
import sys
import warnings

import torch
from safetensors.torch import load_file, save_file

from ckpt_fast import CheckpointWarning, reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, E4M3, E5M2]
SHAPES = {"a.weight": (7, 33), "a.bias": (129,), "scale": (), "none": (0, 3)}
FORMAT_NAMES = dict(zip(FLOATS, ["F64", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2"]))


def state(seed, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
        for name, shape in shapes.items()
    }


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(dict(tensors), path, metadata)
    return path


def save_all(folder, states):
    return [save(folder / f"{i}.safetensors", tensors) for i, tensors in enumerate(states)]


def save_model(folder, tensors, **json_files):
    save(folder / "model.safetensors", tensors)
    for name, content in json_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def files_in(folder, contents):
    """Each content is text, or else is written as JSON."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def notes_of(call, *arguments, **options):
    """All that ckpt_fast says during a call."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return "\n".join(str(note.message) for note in seen if note.category is CheckpointWarning)


def load(path):
    """What safetensors itself reads from a file, or from all those of a directory."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def raw_file(path, header, data=b"", padding=b""):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def save_misaligned(path, tensors, shift):
    """A file whose data starts `shift` bytes past a multiple of 64."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data := data + bits(tensor))]
        dtype = FORMAT_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
    return raw_file(path, header, data, b" " * ((shift - 8 - len(json.dumps(header))) % 64))


def bits(tensor):
    if not tensor.numel():
        return b""
    plain = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return plain.view(-1).view(torch.uint8).numpy().tobytes()


def assert_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(actual[name]) == bits(tensor), name


def assert_within_contract(actual, anchors, weights):
    exact = reference.blend(anchors, weights)
    assert sorted(actual) == sorted(exact)
    for name, tensor in actual.items():
        if not tensor.is_floating_point():
            assert torch.equal(tensor.cpu(), exact[name]), name
            continue
        assert tensor.shape == exact[name].shape, name
        bound = reference.error_bound(anchors, weights, name, tensor.dtype)
        assert ((tensor.detach().cpu().double() - exact[name]).abs() <= bound).all(), name


def tree(folder):
    """Every file under a folder, hidden ones too, with its bytes; None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def cli(*arguments, ok=True, **options):
    result = python("from ckpt_fast.cli.app import main; main()", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == ok, result.stderr
    return result
