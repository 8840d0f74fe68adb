"""Byte counts as people type and read them."""

from __future__ import annotations

import numbers
import re

from ckpt_fast.errors import ArgumentError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?)B?|B?)")


def parse_size(size: int | str) -> int:
    """Read 5_000_000, "5MB" or "4.5 GiB"."""
    value = 0
    if isinstance(size, numbers.Real):
        value = int(size)
    elif match := _SIZE.fullmatch(str(size).strip().upper()):
        number, prefix, binary = match.groups()
        power = " KMGT".index(prefix or " ")
        value = int(float(number) * (1024 if binary else 1000) ** power)
    if value <= 0:
        raise ArgumentError(f"{size!r} is not a size; write it like 500MB, 5GB or 2GiB")
    return value


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"
