"""Checkpoints that several ranks wrote, against their tensors and torch's own consolidation."""

import json
import shutil
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast.reports.digests import content_hash
from tests.helpers import assert_identical, assert_within_contract, cli, load, python, save
from tests.ranks import network, tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*does not record how many ranks")
WAYS = ["dcp", "hf", "verl"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The ranks also check blends and sliders into their FSDP2 models."""
    root = tmp_path_factory.mktemp("ranks")
    done = subprocess.run(
        [sys.executable, "-m", "tests.ranks", root], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return root


def expected(seed, way):
    return {k: v for k, v in tensors(seed).items() if v.numel() or way != "hf"}


@pytest.mark.parametrize("way", WAYS)
def test_shards_of_any_cut_and_world_size(way, saved, tmp_path, device):
    paths, wholes = [saved / "1" / way, saved / "2" / way], [expected(1, way), expected(2, way)]
    assert_identical(dict(cf.Checkpoint(paths[0])), wholes[0])
    assert_identical(
        cf.copy(saved / "network" / way).state_dict(device=device), network(2).state_dict()
    )
    cf.blend(paths).save(tmp_path / "out", device=device)
    assert_within_contract(load(tmp_path / "out"), wholes, [0.5, 0.5])
    merges = (cf.merge("ties", own[1:], own[0], density=0.5, weight=1) for own in (paths, wholes))
    assert_identical(*(own.state_dict() for own in merges))
    assert content_hash(paths[0]) == content_hash(wholes[0])


@pytest.mark.parametrize("name", ["adam", "titan"])
def test_the_optimizer_is_never_read(name, saved, tmp_path):
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    folder = shutil.copytree(saved / name, tmp_path / name)
    dcp_to_torch_save(folder, tmp_path / "theirs.pt")
    theirs = torch.load(tmp_path / "theirs.pt")
    theirs = (
        theirs["app"]["model"]
        if name == "adam"
        else {k: theirs[k] for k in network(0).state_dict()}
    )
    for index, place in FileSystemReader(folder).read_metadata().storage_data.items():
        if "optim" in index.fqn:
            with open(folder / place.relative_path, "r+b") as file:
                file.seek(place.offset), file.write(bytes(place.length))
    code = "import sys; sys.modules['torch'] = None; from ckpt_fast.cli.app import main; main()"
    done = python(code, "convert", folder, "-o", tmp_path / "ours.pt")
    assert (done.returncode, done.stderr) == (0, "")
    assert_identical(torch.load(tmp_path / "ours.pt"), theirs)


@pytest.mark.parametrize(
    ("way", "file", "message"),
    [
        ("dcp", "__2_0.distcp", "lacks the files of some ranks"),
        ("dcp", ".metadata", "no .metadata"),
        ("hf", "shard-00002-*", "lacks the files of these ranks:\n  1"),
        ("verl", "actor/model*rank_3.pt", "lacks the files of these ranks:\n  3"),
    ],
)
def test_a_missing_rank(way, file, message, saved, tmp_path):
    folder = shutil.copytree(saved / "1" / way, tmp_path / way)
    next(folder.glob(file)).unlink()
    with pytest.raises(FileNotFoundError, match=message):
        cf.Checkpoint(folder)


def test_a_last_rank_that_only_the_pieces_or_the_config_show_to_be_missing(saved, tmp_path):
    for rank in range(2):
        shutil.copy(
            saved / f"2/verl/actor/model_world_size_3_rank_{rank}.pt", tmp_path / f"rank{rank}.pt"
        )
    with pytest.raises(FileNotFoundError, match="lacks a rank"):
        cf.Checkpoint(tmp_path)
    (folder := tmp_path / "hf").mkdir()
    (folder / "config.json").write_text(json.dumps({"vocab_size": 6, "hidden_size": 2}))
    for rank in range(2):
        offsets = {
            "DCP_SHARDING_INFO": json.dumps(
                {"embed_tokens.weight": {"saved_offsets": [2 * rank, 0]}}
            )
        }
        name = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save(folder / name, {"embed_tokens.weight": torch.ones(2, 2)}, offsets)
    with pytest.raises(FileNotFoundError, match=r"lacks a rank.*\[4, 2\]"):
        cf.Checkpoint(folder)


@pytest.mark.parametrize("files", ["hf/shard-*", "verl/actor/model_*"])
def test_ranks_as_a_list_or_a_glob_but_not_alone(files, saved):
    paths = sorted((saved / "1").glob(files))
    assert_identical(dict(cf.Checkpoint(paths)), whole := expected(1, files.partition("/")[0]))
    mean = cf.average(f"{saved}/[12]/{files}").state_dict()
    assert_within_contract(mean, [whole, expected(2, files.partition("/")[0])], [0.5, 0.5])
    for path in paths[0], paths[-1]:
        with pytest.raises(cf.FormatError, match="is one rank's file"):
            cf.Checkpoint(path)
    with pytest.raises(FileNotFoundError, match="without the files of other ranks"):
        cf.Checkpoint(paths[:-1])


@pytest.mark.parametrize("row", [0, 2])
def test_ranks_that_wrote_over_one_another(row, saved, tmp_path):
    folder = shutil.copytree(saved / "overwritten", tmp_path / "hf")
    offsets = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [row, 0]}})}
    save(path := next(folder.glob("*.safetensors")), {"w": torch.ones(2, 2)}, offsets)
    for source in folder, path:
        with pytest.raises(cf.FormatError, match="save_distributed=True"):
            cf.Checkpoint(source)


def test_plain_rank_files_are_read_only_as_replicas(tmp_path):
    paths = [tmp_path / f"model.rank_{rank}.pt" for rank in range(2)]
    for rank, path in enumerate(paths):
        torch.save({"w": torch.ones(2), "bn.running_mean": torch.full((2,), rank)}, path)
    for source in tmp_path, paths, paths[0]:
        assert_identical(dict(cf.Checkpoint(source)), torch.load(paths[0]))
    torch.save({"w": torch.zeros(2), "bn.running_mean": torch.ones(2)}, paths[1])
    for source in tmp_path, paths, paths[0]:
        with pytest.raises(cf.FormatError, match="how these make whole tensors is not recorded"):
            cf.Checkpoint(source)
    for rank in 8, 16:
        torch.save({"w": torch.ones(rank)}, tmp_path / f"lora_rank_{rank}.pt")
    assert cf.Checkpoint(tmp_path / "lora_rank_8.pt").shapes == {"w": (8,)}


def write_zero(folder, stage, ranks, weights):
    """As DeepSpeed 0.20 lays out two groups, a frozen and a shared parameter, and a buffer."""

    def parts(flat, multiple):
        padded = torch.nn.functional.pad(flat, (0, -len(flat) % multiple))
        return padded.view(ranks, -1)

    groups = [["0.weight", "1.weight"], ["0.bias", "3.bias", "3.weight"]]
    module = {k: v.bfloat16()[: 0 if stage == 3 else None] for k, v in weights.items()}
    if stage == 3:
        flats = [torch.cat([parts(weights[n].flatten(), ranks) for n in own], 1) for own in groups]
    else:
        flats = [parts(torch.cat([weights[n].flatten() for n in own]), 2 * ranks) for own in groups]
    folder.mkdir(parents=True)
    for rank in range(ranks):
        frozen = parts(weights["1.bias"], ranks)[rank].clone() if stage == 3 else weights["1.bias"]
        model = {
            "module": module | {"2.running_var": weights["2.running_var"]},
            "buffer_names": ["2.running_var"],
            "param_shapes": [OrderedDict((n, weights[n].shape) for n in own) for own in groups],
            "frozen_param_shapes": {"1.bias": weights["1.bias"].shape},
            "frozen_param_fragments": {"1.bias": frozen},
            "shared_params": {"head.weight": "3.weight"},
            "ds_version": "0.20.4",
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, folder / f"{stem if stage == 3 else 'mp_rank_00'}_model_states.pt")
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        state = {
            "zero_stage": stage,
            "partition_count": ranks,
            key: [own[rank].clone() for own in flats],
        }
        torch.save(
            {"optimizer_state_dict": state, "ds_version": "0.20.4"},
            folder / f"bf16_{stem}_optim_states.pt",
        )


@pytest.mark.parametrize(("stage", "ranks"), [(2, 3), (3, 2), (3, 11)])
def test_zero(stage, ranks, tmp_path):
    weights = {k: v for k, v in network(0).state_dict().items() if k[0] != "2" or "var" in k}
    write_zero(folder := tmp_path / "global_step2", stage, ranks, weights)
    write_zero(tmp_path / "global_step1", stage, 2, {k: 3 * v for k, v in weights.items()})
    (tmp_path / "latest").write_text("global_step2\n")
    weights["head.weight"] = weights["3.weight"]
    assert_identical(dict(cf.Checkpoint(tmp_path)), weights)
    assert_identical(cf.average(tmp_path, weights=[0, 1]).state_dict(), weights)
    with pytest.raises(cf.FormatError, match="is one rank's file"):
        cf.Checkpoint(next(folder.glob("*model_states.pt" if stage == 3 else "bf16*")))
    (folder / f"bf16_zero_pp_rank_{ranks - 1}_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(
        FileNotFoundError, match=f"saved by {ranks} ranks, but has the files of {ranks - 1}"
    ):
        cf.Checkpoint(folder)


def test_a_trainers_folder_gives_its_model_and_config(saved, tmp_path):
    step = shutil.copytree(saved / "1" / "verl", tmp_path / "global_step_5")
    shutil.copytree(saved / "2" / "verl" / "actor", step / "critic")
    torch.save({"position": torch.ones(3)}, step / "data.pt")
    (step / "actor" / "huggingface").mkdir()
    (step / "actor" / "huggingface" / "config.json").write_text('{"a": 1}')
    cli("average", tmp_path, "-o", out := tmp_path / "out")
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]
    assert_identical(load(out), tensors(1))
    assert_identical(dict(cf.Checkpoint(step, key="critic")), tensors(2))
