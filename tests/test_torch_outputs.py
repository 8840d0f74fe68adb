"""Torch files as outputs, which keep what an input has besides its weights, and pickled modules."""

import argparse
import os
import zipfile
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import ckpt_fast as cf
from tests.helpers import assert_identical


class Settings(dict):
    class Inner:
        pass

    def __init__(self, **entries):
        super().__init__(**entries)
        self.note, self.inner = "an attribute", self.Inner()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def model(seed):
    torch.manual_seed(seed)
    own = nn.Sequential(
        nn.Embedding(4, 3), nn.GRU(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 4, bias=False)
    )
    own[3].weight = own[0].weight
    own.register_buffer("scratch", torch.full((2,), seed), persistent=False)
    return own


def training_checkpoint(seed):
    optimizer = torch.optim.Adam((own := model(seed)).parameters())
    sum(parameter.sum() for parameter in own.parameters()).backward()
    optimizer.step()
    return {
        "epoch": seed,
        "state_dict": own.state_dict(),
        "state_dict_ema": model(seed + 9).state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(),
        "opt": argparse.Namespace(
            lr=np.float32(0.5), sizes=torch.Size([2]), tags={"a"}, raw=b"\xff"
        ),
        "config": Settings(optimizer={"lr": 1}, table=np.arange(3), seen=defaultdict(list, a=[1])),
        "mean": torch.arange(6.0).view(2, 3).T,
    }


@pytest.mark.filterwarnings("ignore:read .* and left out")
@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_an_average_keeps_the_newest_ones_settings(options, tmp_path):
    for seed in 1, 2:
        torch.save(training_checkpoint(seed), tmp_path / f"checkpoint-{seed}.pth.tar", **options)
    result, out = cf.average(tmp_path, key="state_dict"), tmp_path / "out.pth.tar"
    with pytest.warns(
        cf.CheckpointWarning, match="in place of these other weights.*\n  state_dict_ema"
    ):
        result.save(out)
    ours, theirs = torch.load(out, weights_only=False, mmap=True), training_checkpoint(2)
    assert list(ours) == ["epoch", "state_dict", "state_dict_ema", "opt", "config", "mean"]
    assert_identical(ours["state_dict_ema"], result.state_dict())
    assert type(ours["config"].inner) is Settings.Inner
    assert (ours["epoch"], ours["opt"]) == (2, theirs["opt"])
    assert (type(ours["config"]), ours["config"].note) == (Settings, "an attribute")
    assert repr(ours["config"]) == repr(theirs["config"])
    assert torch.equal(ours["mean"], theirs["mean"])
    assert_identical(ours["state_dict"], result.state_dict())
    assert (type(ours["state_dict"]), ours["state_dict"]._metadata) == (
        OrderedDict,
        theirs["state_dict"]._metadata,
    )
    assert ours["state_dict"]["0.weight"].data_ptr() == ours["state_dict"]["3.weight"].data_ptr()
    assert zipfile.ZipFile(out).testzip() is None
    with pytest.warns(cf.CheckpointWarning, match="out.pth.tar is an earlier result"):
        assert_identical(cf.average(tmp_path, key="state_dict").state_dict(), ours["state_dict"])


@pytest.mark.filterwarnings("ignore:read .* and left out")
def test_like_keeps_the_optimizer_even_in_place(tmp_path):
    paths = [tmp_path / f"{seed}.pt" for seed in range(2)]
    for seed, path in enumerate(paths):
        torch.save(training_checkpoint(seed), path)
    with pytest.warns(cf.CheckpointWarning, match="keeps these weights as they are"):
        cf.blend(paths, [1, 0], like=paths[1], key="state_dict").save(paths[1], overwrite=True)
    ours, theirs = torch.load(paths[1], weights_only=False), training_checkpoint(1)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"])
    assert_identical(ours["state_dict"], training_checkpoint(0)["state_dict"])
    assert_identical(ours["state_dict_ema"], theirs["state_dict_ema"])


def test_foreign_objects_are_carried_and_not_run(tmp_path):
    torch.save(
        {"params_ema": model(0).state_dict(), "hook": Payload(tmp_path / "ran")}, tmp_path / "a.pth"
    )
    with pytest.warns(cf.CheckpointWarning, match="carries over a use of posix.mkdir"):
        cf.copy(tmp_path / "a.pth").save(tmp_path / "b.pth", dtype="fp16")
    assert not (tmp_path / "ran").exists()
    assert_identical(
        torch.load(tmp_path / "b.pth", weights_only=False)["params_ema"],
        model(0).half().state_dict(),
    )
    assert (tmp_path / "ran").exists()
    cf.copy(tmp_path / "a.pth").save(tmp_path / "pytorch_model.bin")
    assert_identical(torch.load(tmp_path / "pytorch_model.bin"), model(0).state_dict())


@pytest.mark.parametrize("nested", [False, True])
def test_pickled_modules(nested, tmp_path):
    paths = [tmp_path / f"{seed}.pt" for seed in range(2)]
    for seed, path in enumerate(paths):
        torch.save({"model": None, "ema": model(seed)} if nested else model(seed), path)
    assert_identical(dict(cf.Checkpoint(paths[1])), model(1).state_dict())
    cf.blend(paths, [0, 1]).save(tmp_path / "out.pt")
    ours = torch.load(tmp_path / "out.pt", weights_only=False)
    ours = ours["ema"] if nested else ours
    assert_identical(ours.state_dict(), model(1).state_dict())
    assert ours[3].weight is ours[0].weight
    assert torch.equal(ours[1](torch.ones(2, 3))[0], model(1)[1](torch.ones(2, 3))[0])


def test_every_dtype_and_arrangement(tmp_path):
    kinds = ["float64", "bfloat16", "float8_e4m3fn", "uint16", "int64", "bool", "complex64"]
    grid = torch.arange(24.0).view(2, 3, 4)
    tensors = {kind: grid.to(getattr(torch, kind)).permute(2, 0, 1) for kind in kinds}
    tensors |= {
        "scalar": grid[1, 1, 1],
        "empty": grid[:0],
        "expanded": grid[0, 0].expand(5, 4),
        "gaps": grid[..., ::2],
    }
    waves = torch.complex(grid, grid + 1)
    tensors |= {"conjugate": waves.conj(), "negative": waves.clone().conj().imag}
    torch.save(tensors, tmp_path / "a.pt")
    cf.copy(tmp_path / "a.pt").save(tmp_path / "b.pt")
    assert_identical(
        torch.load(tmp_path / "b.pt"), {k: v.resolve_neg() for k, v in tensors.items()}
    )
