"""Run as a script: four gloo ranks on this machine save checkpoints, and load blends into their shards."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import MixtralConfig, MixtralForCausalLM

import ckpt_fast as cf

# Each has the axes that the mesh's two cut. Some are uneven, or leave a rank nothing.
CUTS = {
    "rows": ((7, 5), 0, 0),
    "columns": ((3, 10), None, 1),
    "both": ((5, 6), 0, 1),
    "inner": ((2, 3, 9), 2, 1),
    "few": ((1, 4), 0, 0),
    "everywhere": ((6,), None, None),
    "counts": ((9,), 0, None),
    "none": ((0, 3), 0, 0),
}


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    own = {name: torch.randn(shape, generator=generator) for name, (shape, *_) in CUTS.items()}
    return own | {"counts": torch.arange(9), "both": own["both"].bfloat16()}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


def sharded(seed, mesh):
    """FSDP2 over tensor parallelism, if the mesh has two axes."""
    model = network(seed)
    if mesh.ndim == 2:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        mesh = mesh["dp"]
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def save_in_each_way(state, folder, group=None):
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    dcp.save(
        {"model": state, "train_state": {"step": 7}},
        checkpoint_id=folder / "dcp",
        process_group=group,
    )
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True)
    dcp.save(
        {k: v for k, v in state.items() if v.numel()}, storage_writer=writer, process_group=group
    )
    (actor := folder / "verl" / "actor").mkdir(parents=True, exist_ok=True)
    torch.save(state, actor / f"model_world_size_{world}_rank_{rank}.pt")
    torch.save({"state": {}}, actor / f"optim_world_size_{world}_rank_{rank}.pt")


def whole(model):
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }


def load_blends(mesh, root):
    def check(seed):
        torch.testing.assert_close(whole(model), network(seed).state_dict(), rtol=0, atol=0)

    anchors, model = [network(1), root / "network" / "dcp"], sharded(0, mesh).eval()
    with torch.no_grad():
        model(torch.ones(2, 5))  # which leaves the root gathered
        cf.blend(anchors, [1, 0]).into(model)
        torch.testing.assert_close(model(torch.ones(2, 5)), network(1).eval()(torch.ones(2, 5)))
        with cf.Curve(anchors).bind(model) as slider:
            for t in 0.3, 1:
                slider.set(t)
                model(torch.ones(2, 5))
            check(2)
    check(1)
    adapter = {
        "1.lora_A.weight": torch.ones(2, 12),
        "1.lora_B.weight": torch.arange(14.0).view(7, 2),
    }
    cf.lora(anchors[0], adapter).bind(model).set(1)
    torch.testing.assert_close(
        whole(model), cf.lora(anchors[0], adapter).state_dict(), rtol=0, atol=0
    )


def load_experts(mesh):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 12, "num_local_experts": 2}
    config = MixtralConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    torch.manual_seed(0)
    source, model = MixtralForCausalLM(config), MixtralForCausalLM(config)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    cf.copy(source).into(fully_shard(model, mesh=mesh))
    torch.testing.assert_close(whole(model), source.state_dict(), rtol=0, atol=0)


def run(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(root / "store"), 4), rank=rank, world_size=4
    )
    grid, line = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        init_device_mesh("cpu", (4,)),
    )
    three = DeviceMesh("cpu", [0, 1, 2])
    for seed, mesh in (1, grid), (2, three):
        if mesh.get_coordinate() is not None:
            state = {
                name: distribute_tensor(
                    tensor,
                    mesh,
                    [Replicate() if a is None else Shard(a) for a in CUTS[name][1:][-mesh.ndim :]],
                )
                for name, tensor in tensors(seed).items()
            }
            save_in_each_way(state, root / str(seed), three.get_group() if mesh is three else None)
    save_in_each_way(sharded(2, grid).state_dict(), root / "network")
    optimizer = torch.optim.Adam((model := sharded(3, line)).parameters())
    model(torch.randn(4, 5)).square().sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=root / "adam")
    # torchtitan has the weights at the top.
    dcp.save(
        {**weights, "optimizer": moments, "train_state": {"step": torch.tensor(5)}},
        checkpoint_id=root / "titan",
    )
    for mesh in grid, line:
        load_blends(mesh, root)
    load_experts(line)
    rows = distribute_tensor(torch.ones(8, 2), line, [Shard(0)])
    dcp.save({"w": rows}, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "overwritten")))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 4, start_method="fork")
