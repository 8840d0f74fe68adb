"""Tiny models of current architectures, made and loaded by transformers."""

import torch
import transformers

from tests.tiny_models import perturbed

TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
HEADS = {**TEXT, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {**EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
CONFIGS = {
    # Dense.
    "llama": TEXT,
    "qwen3": {**HEADS, "tie_word_embeddings": True},
    "gemma2": {**HEADS, "sliding_window": 3},
    "smollm3": {**TEXT, "no_rope_layer_interval": 2},
    "gpt_neox": TEXT,
    # Experts.
    "mixtral": {**TEXT, "num_local_experts": 4},
    "qwen3_moe": {**TEXT, **EXPERTS, "num_experts": 4, "mlp_only_layers": [1]},
    "deepseek_v3": {
        **TEXT,
        **ROUTED,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    },
    "glm4_moe": {**HEADS, **ROUTED},
    "gpt_oss": {**HEADS, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3},
    "llama4_text": {
        **HEADS,
        "num_local_experts": 4,
        "intermediate_size_mlp": 16,
        "interleave_moe_layer_step": 2,
    },
    # Hybrid.
    "qwen3_next": {
        **HEADS,
        **EXPERTS,
        **LINEAR,
        "num_experts": 4,
        "shared_expert_intermediate_size": 16,
    },
    "lfm2": {**TEXT, "full_attn_idxs": [1, 3]},
    "jamba": {
        **TEXT,
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "use_mamba_kernels": False,
    },
    # Multimodal.
    "llava": {
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": VISION,
        "image_token_index": 95,
    },
    "gemma3": {
        "text_config": {**HEADS, "sliding_window": 3, "sliding_window_pattern": 2},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}


def _maker(config):
    multimodal = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if multimodal else 'CausalLM'}")


def make(kind, seed=0, **changes):
    config = transformers.AutoConfig.for_model(kind, **{**CONFIGS[kind], **changes})
    torch.manual_seed(0)
    return perturbed(_maker(config).from_config(config), seed, spread=1).eval()


def loaded(path, **options):
    """With nothing missing or left over."""
    maker = _maker(transformers.AutoConfig.from_pretrained(path))
    model, report = maker.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 15)[None], use_cache=False).logits


def decoder(model):
    """The module that holds the language model's layers."""
    owners = [
        own for own in model.modules() if isinstance(getattr(own, "layers", 0), torch.nn.ModuleList)
    ]
    return max(owners, key=lambda own: len(own.layers))
