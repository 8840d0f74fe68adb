"""The commands that write weighted sums."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_fast.cli.options import (
    Destination,
    Factors,
    IoMode,
    Key,
    Like,
    OneSource,
    Sources,
    Writer,
    by_pattern,
    parse_numbers,
    writes,
)
from ckpt_fast.cli.terminal import notice
from ckpt_fast.methods import linear
from ckpt_fast.methods.average import average as average_of
from ckpt_fast.methods.curve import Curve
from ckpt_fast.sinks.outputs import numbered_paths


@writes
def blend(
    writer: Writer,
    sources: Sources,
    output: Destination,
    weights: Annotated[
        str | None,
        typer.Option(
            help="One for each source, used as given: 0.3,0.7. 1:0,0:1 are gradients over the layers."
        ),
    ] = None,
    weights_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=WEIGHTS", help="For tensors whose names match: mlp=0,1. Repeatable."
        ),
    ] = None,
    like: Like = None,
    key: Key = None,
    io: IoMode = "auto",
    factors: Factors = False,
) -> None:
    """Write the weighted sum of checkpoints. The weights are equal by default."""
    rules = by_pattern("weights", weights, weights_for, [1 / len(sources)] * len(sources))
    writer.write(
        [linear.blend(sources, rules, like=like, key=key, io=io, factors=factors)], [output]
    )


@writes
def interpolate(
    writer: Writer,
    sources: Sources,
    output: Annotated[
        str,
        typer.Option("--output", "-o", help="A path in which {t} is the point and {i} its number."),
    ],
    at: Annotated[
        str | None, typer.Option(help="The anchors' positions; by default evenly on [0, 1].")
    ] = None,
    order: Annotated[int, typer.Option(help="1 is piecewise linear, and 3 cubic.")] = 1,
    points: Annotated[str | None, typer.Option(help="Where to evaluate: .25,.5")] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=2, max=100_000, help="This many points, from the first anchor to the last."
        ),
    ] = None,
    extrapolate: Annotated[
        bool, typer.Option("--extrapolate", help="Allow points outside the anchors.")
    ] = False,
    like: Like = None,
    key: Key = None,
    io: IoMode = "auto",
    factors: Factors = False,
) -> None:
    """Write points of a B-spline through checkpoints, reading each checkpoint once."""
    positions = None if at is None else parse_numbers(at, "--at")
    curve = Curve(
        sources,
        positions,
        order,
        extrapolate=extrapolate,
        like=like,
        key=key,
        io=io,
        factors=factors,
    )
    values = curve.points(None if points is None else parse_numbers(points, "--points"), steps)
    paths = numbered_paths(output, [{"t": t} for t in values])
    writer.prepare(paths)
    writer.write(curve.sweep(values), paths)


@writes
def convert(
    writer: Writer, source: OneSource, output: Destination, key: Key = None, io: IoMode = "auto"
) -> None:
    """Write a checkpoint in another format, dtype or shard size."""
    # A cast has to see through fp8 scales; without one, every tensor is copied as it is.
    result = (
        linear.blend([source], key=key, io=io)
        if writer.dtype
        else linear.copy(source, key=key, io=io)
    )
    writer.write([result], [output])


@writes
def average(
    writer: Writer,
    sources: Annotated[list[str], typer.Argument(help="Checkpoints, or the run's directory.")],
    output: Destination,
    last: Annotated[int | None, typer.Option(help="Use only this many of the newest.")] = None,
    best: Annotated[
        int | None,
        typer.Option(help="Use only this many of the best, by the metric that the run recorded."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="Another for --best to go by, such as eval_loss or max:score."),
    ] = None,
    ema: Annotated[
        float | None, typer.Option(help="The decay of an exponential moving average.")
    ] = None,
    weights: Annotated[str | None, typer.Option(help="Oldest first; scaled to sum to one.")] = None,
    like: Like = None,
    key: Key = None,
    io: IoMode = "auto",
    factors: Factors = False,
) -> None:
    """Write the mean of a training run's checkpoints, taken in the order of their steps."""
    given = None if weights is None else parse_numbers(weights, "--weights")
    result = average_of(
        sources,
        last,
        ema,
        best=best,
        metric=metric,
        weights=given,
        like=like,
        key=key,
        io=io,
        factors=factors,
    )
    notice(result.notes[-1])
    writer.write([result], [output])
