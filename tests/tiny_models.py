"""Small models of real architectures, with random weights."""

import torch


def llama(seed, layers=4, tied=False, vocabulary=64, spread=0.3, **config):
    """Models of different seeds are one base plus different deltas. Seed 0 is the base."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "vocab_size": vocabulary,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=tied, **sizes, **config)
    )
    return perturbed(model, seed, spread).eval()


def perturbed(model, seed, spread=0.3):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters() if seed else ():
            parameter += 0.02 * spread * torch.randn(parameter.shape, generator=generator)
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(12)[None]).logits


def load_causal(path, **options):
    """As transformers loads it, with nothing missing or left over."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
