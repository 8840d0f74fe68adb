import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_fast as cf

SECTION = "Extracting a LoRA of rank 32"
# The number of layers, the shapes in each, and the speed-up to reach.
MODELS = {
    "SmolLM2-135M's shapes": (30, [*[(576, 576), (192, 576), (1536, 576)] * 2, (576, 1536)], 4),
    "One matrix of width 4096": (1, [(4096, 4096)], 30),
}


def tuned_and_base(shape):
    """The change has a slowly falling spectrum, as a fine-tune's does."""
    base, weights = 0.02 * torch.randn(shape), 1e-3 / torch.arange(1, 129)
    change = torch.randn(shape[0], 128) * weights @ torch.randn(128, shape[1])
    return (base + change + 1e-3 * torch.randn(shape)).bfloat16(), base.bfloat16()


@pytest.mark.parametrize("model", MODELS)
def test_extraction(model, compare, scratch):
    layers, shapes, target = MODELS[model]
    torch.manual_seed(0)
    pairs = {
        f"layers.{layer}.fc{number}": tuned_and_base(shape)
        for layer in range(layers)
        for number, shape in enumerate(shapes)
    }
    paths = [scratch / f"{side}.safetensors" for side in range(2)]
    for side, path in enumerate(paths):
        save_file({f"{name}.weight": pair[side] for name, pair in pairs.items()}, path)

    def exact():
        tuned, base = map(load_file, paths)
        for name in tuned:
            torch.linalg.svd(tuned[name].float() - base[name].float(), full_matrices=False)

    def ours():
        with pytest.warns(cf.CheckpointWarning, match="relative error"):
            return cf.extract_lora(*paths, rank=32).state_dict()

    def check(adapter):
        name, (tuned, base) = next(iter(pairs.items()))
        a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        delta = tuned.float() - base.float()
        assert (delta - b @ a).norm() <= 1.02 * torch.linalg.svdvals(delta)[32:].norm()

    compare(model, ours, check, {"exact SVDs": exact}, {"exact SVDs": target}, rounds=3)
