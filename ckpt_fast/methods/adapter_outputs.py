"""What the adapters that we make have in common: PEFT's rank settings, and a report of what was lost."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpt_fast.errors import warn
from ckpt_fast.sinks.results import Blend


class MadeAdapter(Blend):
    """`error` is the relative Frobenius error of the truncated deltas; `errors` is each module's."""

    error: float
    errors: dict[str, float]

    def _record(self, energies: Mapping[str, tuple[float, float]], rank: int | None) -> None:
        """From the squared norms of what each module lost, and of its whole delta."""
        self.errors = {name: _relative(*own) for name, own in energies.items()}
        self.error = _relative(*(sum(own[side] for own in energies.values()) for side in (0, 1)))
        if self.error:
            worst = max(self.errors, key=self.errors.__getitem__)
            self.notes.append(
                f"truncating to rank {rank} gives a relative error of {self.error:.3g}; the worst "
                f"module, at {self.errors[worst]:.3g}, is {worst!r}"
            )
            warn(self.notes[-1])


def _relative(lost: float, whole: float) -> float:
    return math.sqrt(lost / whole) if whole else 0.0


def unscaled_config(ranks: Mapping[str, int]) -> dict[str, Any]:
    """Every alpha equals its rank, so that a delta is just B @ A."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    unusual = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != usual}
    return {
        "peft_type": "LORA",
        "inference_mode": True,
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": unusual,
        "alpha_pattern": unusual,
    }
