"""Generated checkpoints: one random base, plus a small random delta for each anchor."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from safetensors.torch import save_file

ROOT = Path(
    os.environ.get("CKPT_FAST_BENCH_DIR", Path(__file__).parents[1] / "build" / "workloads")
)
HIDDEN, MLP, VOCABULARY, HEADS, KV_HEADS = 1536, 4096, 32000, 12, 12
AT = [0.2, 0.4, 0.6, 0.8, 1.0]

Shapes = dict[str, tuple[int, ...]]


def llama(layers: int = 10) -> Shapes:
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        **{f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"},
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    return {
        "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
        **{
            f"model.layers.{i}.{name}.weight": shape
            for i in range(layers)
            for name, shape in layer.items()
        },
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (VOCABULARY, HIDDEN),
    }


SHAPES: dict[str, Shapes] = {
    "large": llama(),
    "adapter": {f"blocks.{i}.projection.weight": (16, 3072) for i in range(1000)},
    "tiny": {
        f"blocks.{i}.{part}": shape
        for i in range(1000)
        for part, shape in (("weight", (32, 32)), ("bias", (32,)))
    },
}


def write_config(folder: Path, layers: int = 10) -> None:
    from transformers import LlamaConfig

    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=False,
        dtype="bfloat16",
    ).save_pretrained(folder)


def anchor(
    shapes: Shapes, index: int, dtype: torch.dtype = torch.bfloat16
) -> dict[str, torch.Tensor]:
    base, delta = torch.Generator().manual_seed(0), torch.Generator().manual_seed(index + 1)
    return {
        name: torch.randn(shape, generator=base)
        .mul_(0.02)
        .add_(torch.randn(shape, generator=delta), alpha=0.002)
        .to(dtype)
        for name, shape in shapes.items()
    }


def anchors(
    name: str, count: int = 5, shapes: Shapes | None = None, dtype: torch.dtype = torch.bfloat16
) -> list[str]:
    """Paths of a workload's anchors, which are written on first use."""
    paths = [ROOT / name / str(index) / "model.safetensors" for index in range(count)]
    for index, path in enumerate(paths):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if name == "large":
                write_config(path.parent)
            partial = path.with_suffix(".partial")
            save_file(anchor(shapes or SHAPES[name], index, dtype), partial, {"format": "pt"})
            partial.rename(path)
    return [str(path) for path in paths]
