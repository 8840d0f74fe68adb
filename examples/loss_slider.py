"""Slides SmolLM2-135M into its Instruct model, and plots the loss on two texts against t.

python examples/loss_slider.py [loss.png] [steps]
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckpt_fast as cf

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "The river had risen in the night, and by morning the ferry could no longer reach the far bank."
)
CHAT = [
    {"role": "user", "content": "Give me one tip for sleeping better."},
    {"role": "assistant", "content": "Go to bed at the same time every night, even on weekends."},
]


def main(picture: str = "loss.png", steps: str = "11") -> None:
    model = AutoModelForCausalLM.from_pretrained(BASE).float()
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    texts = {"prose": PROSE, "chat": tokenizer.apply_chat_template(CHAT, tokenize=False)}
    tokens = {name: tokenizer(text, return_tensors="pt").input_ids for name, text in texts.items()}
    points, losses = np.linspace(0, 1, int(steps)), {name: [] for name in texts}

    with cf.Curve([f"hf://{BASE}", f"hf://{INSTRUCT}"]).bind(model) as slider, torch.no_grad():
        for t in points:
            slider.set(t)
            for name, ids in tokens.items():
                losses[name].append(model(ids, labels=ids).loss.item())
            print(f"t = {t:.2f}", *(f"{name} {values[-1]:.3f}" for name, values in losses.items()))

    axes = Figure(layout="constrained").subplots()
    for name, values in losses.items():
        axes.plot(points, values, marker="o", label=name)
    axes.set(xlabel="t, from base to Instruct", ylabel="loss")
    axes.legend()
    axes.figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
