import pickle

import pytest
import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckpt_fast as cf
from benchmarks.measuring import assert_blend, command
from benchmarks.test_merging import memory, remover
from benchmarks.workloads import anchor, llama

SECTION = "Averaging three distributed checkpoints that hold Adam state"


def write_checkpoint(folder, weights, ranks, axis):
    """As that many ranks would, with torch's own records. The moments are copies of the weights."""
    folder.mkdir(parents=True)
    paths = {f"model.{name}": ("model", name) for name in weights}
    for moment in "exp_avg", "exp_avg_sq":
        paths |= {
            f"optim.state.{name}.{moment}": ("optim", "state", name, moment) for name in weights
        }
    tensors = {key: weights[path[1 if len(path) == 2 else 2]] for key, path in paths.items()}
    entries = {
        k: meta.TensorStorageMetadata(meta.TensorProperties(t.dtype), t.shape, [])
        for k, t in tensors.items()
    }
    places = {}
    for rank in range(ranks):
        with open(folder / (name := f"__{rank}_0.distcp"), "wb") as file:
            for key, tensor in tensors.items():
                cut, corner, start = min(axis, tensor.ndim - 1), [0] * tensor.ndim, file.tell()
                each = -(-tensor.shape[cut] // ranks)
                corner[cut] = min(rank * each, tensor.shape[cut])
                piece = tensor.narrow(cut, corner[cut], min(each, tensor.shape[cut] - corner[cut]))
                torch.save(piece.clone(memory_format=torch.contiguous_format), file)
                entries[key].chunks.append(
                    meta.ChunkStorageMetadata(torch.Size(corner), piece.shape)
                )
                places[meta.MetadataIndex(key, corner)] = _StorageInfo(
                    name, start, file.tell() - start
                )
    (folder / ".metadata").write_bytes(
        pickle.dumps(meta.Metadata(entries, paths, places, version="1.0.0"))
    )


@pytest.mark.parametrize(("ranks", "axis"), [(8, 0), (8, 1), (128, 0), (1024, 0)])
def test_averaging(ranks, axis, compare, scratch, in_memory):
    def consolidate():
        for step in steps:
            dcp_to_torch_save(step, in_memory / "whole.pt")

    weights = [anchor(llama(2), k, torch.float32) for k in range(3)]
    steps, out = [scratch / "run" / f"step-{k}" for k in range(3)], in_memory / "out"
    for step, own in zip(steps, weights):
        write_checkpoint(step, own, ranks, axis)
    baseline = "`dcp_to_torch_save` on each"
    row = compare(
        f"{ranks:,} ranks, cut by {'columns' if axis else 'rows'}",
        lambda: cf.average(scratch / "run").save(out),
        lambda _: assert_blend(out, weights, [1 / 3] * 3),
        {baseline: consolidate},
        {baseline: 10},
        rounds=3,
        before=remover(out),
    )
    row.remark = memory(command("average", scratch / "run", "-o", out, "--force").peak)
