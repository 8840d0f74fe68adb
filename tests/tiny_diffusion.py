"""Small diffusion models with the real names, and their single files.

No library writes a single file, so these rules are our own; tests hold them to diffusers' way back.
"""

import re

import torch

from tests.tiny_models import perturbed

IN_A_FILE = "model.diffusion_model."


def pipeline(xl, seed=0):
    """SDXL's, or SD 1.5's: it has their blocks, and so their numbers."""
    import diffusers
    from transformers import (
        CLIPTextConfig,
        CLIPTextModel,
        CLIPTextModelWithProjection,
        CLIPTokenizer,
    )

    torch.manual_seed(0)
    attends = [False, True, True] if xl else [True, True, True, False]
    sdxl = {
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 20,
    }
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=[8, 16, 16, 16][: len(attends)],
        down_block_types=["CrossAttn" * own + "DownBlock2D" for own in attends],
        up_block_types=["CrossAttn" * own + "UpBlock2D" for own in attends[::-1]],
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
        **(sdxl if xl else {}),
    )
    sizes = {"hidden_size": 8, "projection_dim": 8, "intermediate_size": 12, "vocab_size": 20}
    text = CLIPTextConfig(
        num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=2, **sizes
    )
    parts = {
        "unet": perturbed(unet, seed),
        "vae": diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2),
        "text_encoder": perturbed(CLIPTextModel(text), seed),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        "tokenizer": CLIPTokenizer(),
    }
    if xl:
        second = perturbed(CLIPTextModelWithProjection(text), seed)
        return diffusers.StableDiffusionXLPipeline(
            **parts, text_encoder_2=second, tokenizer_2=CLIPTokenizer()
        )
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def weights_of(pipe):
    """Of the components that adapters change, as in a directory, with any PEFT layers' names undone."""
    return {
        f"{folder}/{name.removeprefix('text_model.').replace('.base_layer', '')}": tensor.clone()
        for folder in ("unet", "text_encoder", "text_encoder_2")
        if hasattr(pipe, folder)
        for name, tensor in getattr(pipe, folder).state_dict().items()
        if "lora_" not in name
    }


def renamed(name, pairs):
    for old, new in pairs.items():
        name = re.sub(old, new, name)
    return name


def in_ldm(name, xl):
    """The name that a UNet's tensor or module has in a single file."""
    if "resnets" in name:
        inner = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
        inner |= {
            "norm2": "out_layers.0",
            "conv2": "out_layers.3",
            "conv_shortcut": "skip_connection",
        }
        name = renamed(name, inner)
    return renamed(
        name,
        {
            r"^down_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
                f"input_blocks.{3 * int(m[1]) + int(m[3]) + 1}.{int(m[2] != 'resnets')}"
            ),
            r"^up_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
                f"output_blocks.{3 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
            ),
            r"^down_blocks.(\d).downsamplers.0.conv": lambda m: (
                f"input_blocks.{3 * int(m[1]) + 3}.0.op"
            ),
            r"^up_blocks.(\d).upsamplers.0": lambda m: (
                f"output_blocks.{3 * int(m[1]) + 2}.{2 if xl or int(m[1]) else 1}"
            ),
            r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
            r"^mid_block.attentions.0": "middle_block.1",
            r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
            r"^add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
            "^conv_in": "input_blocks.0.0",
            "^conv_norm_out": "out.0",
            "^conv_out": "out.2",
        },
    )


_IN_OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token": "token",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
    r"q_proj\.": "in_proj_",
    "text_projection.weight": "text_projection",
}


def single_file(weights):
    """From `weights_of` a pipeline."""
    xl, result = "text_encoder_2/text_projection.weight" in weights, {}
    clip = "conditioner.embedders.0." if xl else "cond_stage_model."
    for whole, tensor in weights.items():
        folder, name = whole.split("/")
        if folder == "unet":
            result[IN_A_FILE + in_ldm(name, xl)] = tensor
        elif folder == "text_encoder":
            result[f"{clip}transformer.text_model.{name}"] = tensor
        elif not re.search("[kv]_proj", name):
            if "q_proj" in name:
                tensor = torch.cat([weights[whole.replace("q_proj", f"{x}_proj")] for x in "qkv"])
            tensor = tensor.T.contiguous() if "text_projection" in name else tensor
            result[f"conditioner.embedders.1.model.{renamed(name, _IN_OPEN_CLIP)}"] = tensor
    return result


def flux_file(columns=8):
    """Two blocks of each kind. Rows are at full width, as diffusers' converters need them."""
    double = {"mod.lin": 6, "attn.qkv": 3, "attn.proj": 1, "mlp.0": 4, "mlp.2": 1}
    widths = {
        **{
            f"double_blocks.{i}.{x}_{k}": v
            for i in "01"
            for x in ("img", "txt")
            for k, v in double.items()
        },
        **{
            f"single_blocks.{i}.{k}": v
            for i in "01"
            for k, v in (("modulation.lin", 3), ("linear1", 7), ("linear2", 1))
        },
        **{
            f"{x}_in.{side}_layer": 1
            for x in ("time", "vector", "guidance")
            for side in ("in", "out")
        },
        **{"img_in": 1, "txt_in": 1, "final_layer.adaLN_modulation.1": 2, "final_layer.linear": 1},
    }
    norms = [f"double_blocks.{i}.{x}_attn" for i in "01" for x in ("img", "txt")]
    norms += ["single_blocks.0", "single_blocks.1"]
    shapes = {
        **{f"{name}.weight": (3072 * width, columns) for name, width in widths.items()},
        **{f"{name}.bias": (3072 * width,) for name, width in widths.items()},
        **{f"{name}.norm.{x}_norm.scale": (128,) for name in norms for x in ("query", "key")},
    }
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def wan():
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 12, "image_dim": 4, "added_kv_proj_dim": 24}
    return WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, **sizes
    )


IN_WAN = {
    r"condition_embedder.(time|text)_embedder.linear_(\d)": lambda m: (
        f"{m[1]}_embedding.{2 * int(m[2]) - 2}"
    ),
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_([qkv])": r"\1",
    "add_([kv])_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"ffn.net.(\d)(.proj)?": r"ffn.\1",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
}


def qwen_image():
    from diffusers import QwenImageTransformer2DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "joint_attention_dim": 8}
    return QwenImageTransformer2DModel(num_layers=2, axes_dims_rope=(4, 2, 2), **sizes)
