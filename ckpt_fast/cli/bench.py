"""The command that compares ckpt_fast with the plain path."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_fast.cli.options import Json, Sources
from ckpt_fast.cli.terminal import print_json, print_table
from ckpt_fast.dtypes import float_dtype
from ckpt_fast.sizes import format_size


def bench(
    sources: Sources,
    order: Annotated[
        int | None, typer.Option(help="Of the spline; by default 3, or the most there is room for.")
    ] = None,
    t: Annotated[float, typer.Option("--t", help="The point, from 0 to 1.")] = 0.4,
    dtype: Annotated[
        str | None, typer.Option(help="Of the result; by default the checkpoints'.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Calls to time after the first.")] = 3,
    as_json: Json = False,
) -> None:
    """Interpolate between your checkpoints with ckpt_fast and with plain torch and scipy, and compare."""
    from ckpt_fast.reports.timing import compare

    order = min(len(sources) - 1, 3) if order is None else order
    timings = compare(sources, order, t, float_dtype(dtype) if dtype else None, repeats)
    if as_json:
        print_json([timing._asdict() for timing in timings])
        return
    rows = [
        [
            name,
            f"{first * 1e3:,.1f} ms",
            f"{typical * 1e3:,.1f} ms",
            f"{rate:.2f}",
            format_size(peak),
            f"{error:.2e}",
        ]
        for name, first, typical, rate, peak, error in timings
    ]
    print_table(
        [["", "first call", "repeated", "GB/s", "peak memory", "max error"], *rows], "<>>>>>", ""
    )
    ours, plain = timings
    print(
        f"At order {order}, ckpt_fast is {plain.seconds / ours.seconds:.1f}x the plain path's speed, "
        f"and {plain.first_seconds / ours.first_seconds:.1f}x on the first call."
    )
