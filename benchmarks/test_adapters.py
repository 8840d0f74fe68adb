import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpt_fast as cf
from benchmarks.measuring import command
from benchmarks.merges import CHECKED
from benchmarks.test_merging import memory, peer, remover
from benchmarks.workloads import SHAPES, anchor, anchors

SECTION = "LoRA on every linear layer"


def write_adapter(folder, shapes, rank):
    """Gives a check of a model that has it at some strength."""
    layers = {name.removesuffix(".weight"): own for name, own in shapes.items() if "_proj" in name}
    sides = {
        f"base_model.model.{name}.lora_{side}.weight": shape
        for name, (rows, columns) in layers.items()
        for side, shape in (("A", (rank, columns)), ("B", (rows, rank)))
    }
    folder.mkdir()
    save_file(factors := anchor(sides, 0, torch.float32), folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-1] for name in layers})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    def check(result, base, strength):
        module = CHECKED.removesuffix("weight")
        a, b = (factors[f"base_model.model.{module}lora_{side}.weight"].double() for side in "AB")
        exact = cf.Checkpoint(base)[CHECKED].double() + 2 * strength * b @ a
        assert ((result[CHECKED].double() - exact).abs() <= exact.abs() * 2**-8 + 1e-6).all()

    return check


@pytest.mark.parametrize("rank", [16, 128])
def test_baking(rank, compare, scratch):
    base, adapter, out = Path(anchors("large")[0]).parent, scratch / "adapter", scratch / "out"
    check = write_adapter(adapter, SHAPES["large"], rank)
    peft, peaks = peer("peft", "peft", base, adapter, out)
    row = compare(
        f"Bake a rank-{rank} LoRA, large",
        lambda: cf.lora(base, adapter).save(out),
        lambda _: check(cf.Checkpoint(out), base, 1),
        {"PEFT": peft},
        {"PEFT": 3},
        rounds=3,
        before=remover(out),
        charted=rank == 16,
    )
    row.remark = memory(command("lora", base, adapter, "-o", out, "--force").peak, PEFT=peaks)


@pytest.mark.parametrize(("name", "rank"), [("large", 16), ("large", 128), ("SmolLM2", 16)])
def test_a_strength_step(name, rank, compare, scratch):
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    def unmerge_and_merge():
        wrapped.unmerge_adapter()
        for layer in layers:
            layer.set_scale("default", 0.7)
        wrapped.merge_adapter()

    source = anchors("large")[0] if name == "large" else "hf://HuggingFaceTB/SmolLM2-135M"
    base, adapter = cf.Checkpoint(source), scratch / "adapter"
    check = write_adapter(adapter, base.shapes, rank)
    ours, theirs = (LlamaForCausalLM.from_pretrained(base.origin.directory) for _ in range(2))
    (wrapped := PeftModel.from_pretrained(theirs, adapter)).merge_adapter()
    layers = [own for own in wrapped.modules() if hasattr(own, "set_scale")]
    slider = cf.lora(ours, adapter).bind(ours)
    compare(
        f"A strength step at rank {rank}, {name}",
        lambda: slider.set(0.7),
        lambda _: check(ours.state_dict(), base, 0.7),
        {"PEFT's unmerge and merge": unmerge_and_merge},
        {"PEFT's unmerge and merge": 4} if rank == 16 else None,
    )
