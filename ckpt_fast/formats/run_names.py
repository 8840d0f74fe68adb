"""What a training checkpoint's name says of it."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from ckpt_fast.formats import directories
from ckpt_fast.formats.run_records import METRIC

Role = Literal["step", "last", "best", "average"]

_WORDS: dict[Role, str] = {
    "average": r"(ave?|avg|averaged?)(?!_[a-z_/]+=-?\d+\.\d)|swa|soup|merged",  # not avg_loss=0.3
    "best": "best",
    "last": "last|latest|final|^checkpoint$",
}
_MARKS = {"epoch": "epochs?|ep|e", "step": "steps?|iters?|iteration|it|updates?|batch|ba|s"}
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_DATE = re.compile(r"(?<!\d)20\d\d(-?\d\d){2}([_T-]\d\d([-:_]?\d\d){1,2})?(?!\d)")


class Name(NamedTuple):
    role: Role
    series: str  # the name without the numbers that vary along a run
    clocks: dict[str, float]
    numbers: tuple[int, ...]  # those that are neither marked nor metrics
    metrics: dict[str, float]


def name_of(text: str) -> Name:
    suffixes = (*directories.SAFETENSORS_SUFFIXES, *directories.TORCH_SUFFIXES)
    text = text.lower()
    text = next((text.removesuffix(own) for own in suffixes if text.endswith(own)), text)
    roles = (
        role for role, words in _WORDS.items() if re.search(f"(?<![a-z])({words})(?![a-z])", text)
    )
    role: Role = next(roles, "step")
    clocks, metrics = {}, {}
    text = _DATE.sub(lambda date: re.sub(r"\D", "", date[0]), text)
    for clock, words in _MARKS.items():
        for form in (
            rf"(?<![a-z])(?:{words})[-_=]?(\d+)(?![\dk])",
            rf"(?<![\d.])(\d+)(?:{words})(?![a-z\d])",
        ):
            if clock not in clocks and (found := re.search(form, text)):
                clocks[clock] = float(found[1])
                text = f"{text[: found.start()]}<{clock}>{text[found.end() :]}"

    def blanked(found: re.Match[str]) -> str:
        if not (found[2] == "=" or METRIC.search(found[1]) or "." in found[3]):
            return found[0]
        metrics[found[1].strip("_")] = float(found[3])
        return f"{found[1]}="

    text = re.sub(rf"([a-z][a-z_/]*(?:\d(?==))?)([-=]?)({_NUMBER})", blanked, text)
    text = re.sub(r"\d+\.\d+", "", text)
    # Lightning's -v1 marks another run's file of the same name.
    numbers = re.compile(r"(?<!-v)(?<!\d)\d+")
    return Name(
        role, numbers.sub("#", text), clocks, tuple(map(int, numbers.findall(text))), metrics
    )
