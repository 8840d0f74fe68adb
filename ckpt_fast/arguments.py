"""Numbers as callers pass them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ckpt_fast.errors import ArgumentError

_FLAGS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


def number(value: Any, what: str) -> float:
    """A finite number, also from a numpy or torch scalar or from text such as "1e-3" or "true"."""
    try:
        result = float(
            _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value
        )
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ArgumentError(f"{what} must be a number, not {value!r:.80}") from None
    if not math.isfinite(result):
        raise ArgumentError(f"{what} must be finite, not {'NaN' if math.isnan(result) else result}")
    return result


def whole_number(value: Any, what: str, least: int, most: float = math.inf) -> int:
    # A seed may have more digits than a float does.
    exact = type(value) is int or (
        isinstance(value, str) and value.isdecimal() and len(value) < 100
    )
    result = int(value) if exact else number(value, what)
    if result != int(result) or not least <= result <= most:
        span = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
        raise ArgumentError(f"{what} must be a whole number {span}, not {value!r:.80}")
    return int(result)


def typed(value: Any) -> Any:
    """Text that spells a number or a flag, as that; anything else as it is."""
    if not isinstance(value, str):
        return value
    if value.lower() in _FLAGS:
        return bool(_FLAGS[value.lower()])
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return value


def is_list(value: Any) -> bool:
    """True for lists, tuples, OmegaConf lists, and arrays or tensors with a dimension."""
    if isinstance(value, str | bytes | Mapping):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def numbers(values: Any, what: str) -> list[float]:
    if not is_list(values):
        raise ArgumentError(f"{what} must be a list of numbers, not {values!r:.80}")
    return [number(value, f"each of {what}") for value in values]
