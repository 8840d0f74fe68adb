"""The float tensors that are not weights, and so cannot be summed as freely. Told by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Ints

VARIANCE = ("running_var", "moving_variance")
POSITIONS = "position_ids"

# Spectral norm's power iteration, as torch's parametrization keeps it.
_PARAMETRIZED = re.compile(r"parametrizations\.\w+\.\d+\._[uv]$")


def roles_of(names: Sequence[str]) -> Ints:
    """A variance may not be negative. A unit vector or a position is taken whole from one input."""
    roles = np.full(len(names), _cpu.WEIGHT)
    endings = (*VARIANCE, POSITIONS, "_u", "_v")
    special = [(row, name) for row, name in enumerate(names) if name.endswith(endings)]
    present = set(names) if special else set()
    for row, name in special:
        # Weight norm has a `weight_v` too, which is a weight; it has `weight_g` beside it instead.
        spectral = not present.isdisjoint((f"{name[:-2]}_orig", f"{name[:-2]}_bar"))
        if name.endswith(VARIANCE):
            roles[row] = _cpu.VARIANCE
        elif name.endswith(POSITIONS) or spectral or _PARAMETRIZED.search(name):
            roles[row] = _cpu.PICKED
    return roles
