"""Writing to the terminal. Text that came from a file is never markup or an escape sequence."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckpt_fast.errors import printable
from ckpt_fast.sinks.saving import ByteProgress


def notice(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def print_json(content: Any) -> None:
    """NaN and Infinity, which some configs hold and strict JSON cannot, become strings."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=str), indent=2))


def print_table(rows: Sequence[Sequence[object]], align: str = "", indent: str = "  ") -> None:
    """`align` has < or > for each column. Lines are never wrapped, so that grep finds names."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = []
    for row in cells:
        padded = []
        for cell, width, side in zip(row, widths, align.ljust(len(row), "<")):
            gap = " " * (width - _width(cell))
            padded.append(cell + gap if side == "<" else gap + cell)
        lines.append((indent + "  ".join(padded)).rstrip())
    if lines:
        print("\n".join(lines))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


@contextmanager
def progress_bar() -> Iterator[ByteProgress | None]:
    """Bytes, rate and time left, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
