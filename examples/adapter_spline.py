"""A strength slider: a cubic B-spline through five checkpoints of one adapter's training.

Each checkpoint is trained on from the one before, to a greater strength. They share an origin, so
their factors can be interpolated directly, which `factors=True` allows.
"""

import copy
import tempfile

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

import ckpt_fast as cf

STRENGTHS = [0.2, 0.4, 0.6, 0.8, 1.0]


def main() -> None:
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(16, 16))
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, target_modules=["0"]))
    inputs = torch.randn(256, 16)
    plain, style = base(inputs).detach(), inputs @ torch.randn(16, 1) @ torch.randn(1, 16) / 10
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    with tempfile.TemporaryDirectory() as folder:
        for strength in STRENGTHS:
            for _ in range(300):
                optimizer.zero_grad()
                (model(inputs) - plain - strength * style).square().mean().backward()
                optimizer.step()
            model.save_pretrained(f"{folder}/{strength}")

        curve = cf.Curve([f"{folder}/{s}" for s in STRENGTHS], STRENGTHS, order=3, factors=True)
        # The adapter's live tensors, under the names that PEFT saves them by.
        with curve.bind(get_peft_model_state_dict(model)) as slider, torch.no_grad():
            for t in (0.2, 0.3, 0.5, 0.75, 0.9):
                slider.set(t)
                seen = ((model(inputs) - plain) * style).sum() / style.square().sum()
                print(f"asked for {t:.2f}, measured {seen:.3f}")


if __name__ == "__main__":
    main()
