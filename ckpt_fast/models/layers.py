"""Numbered layers, as tensor names show them."""

from __future__ import annotations

import re
from typing import NamedTuple

_LAYER = re.compile(r"(?:^|(?<=[./]))(\d+)(?=\.)", re.ASCII)


class Layer(NamedTuple):
    """A name such as `model.layers.3.mlp.weight`, split at its first number."""

    stack: str
    number: int
    rest: str


def layer_of(name: str) -> Layer | None:
    found = _LAYER.search(name)
    return Layer(name[: found.start()], int(found[1]), name[found.end() :]) if found else None
