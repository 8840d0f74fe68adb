"""The commands that read checkpoints and print."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from ckpt_fast.cli.options import IoMode, Json, Key, OneSource, Sources
from ckpt_fast.cli.terminal import print_json, print_table
from ckpt_fast.errors import ArgumentError, counted, printable
from ckpt_fast.formats.csv_text import write_csv
from ckpt_fast.reports import comparison, digests, overview
from ckpt_fast.sizes import format_size
from ckpt_fast.storage import urls

_SHOWN_MODULES = 40


def inspect(
    source: OneSource,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV row for each tensor.")] = False,
    stats: Annotated[
        bool,
        typer.Option(
            "--stats", help="Read the data, for each tensor's range, mean, norm, NaNs and infs."
        ),
    ] = False,
    key: Key = None,
    io: IoMode = "auto",
) -> None:
    """Show what a checkpoint holds, from its headers."""
    if as_json and as_csv:
        raise ArgumentError("give either --json or --csv")
    report = overview.inspect(source, stats=stats, key=key, io=io)
    columns = [
        "name",
        "dtype",
        "shape",
        "parameters",
        "bytes",
        *(overview.STATISTICS if stats else ()),
    ]
    if as_json:
        print_json(report)
    elif as_csv:
        write_csv(
            sys.stdout, [columns, *([row[name] for name in columns] for row in report["tensors"])]
        )
    else:
        _print_overview(report)
        if stats:
            shown = [columns[0], *overview.STATISTICS]
            rows = [[_brief(row[name]) for name in shown] for row in report["tensors"]]
            _section("statistics", [shown, *rows], "<>>>>>>")


def _brief(value: Any) -> Any:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else value


def _section(title: str, rows: list[Any], align: str = "") -> None:
    if rows:
        print(f"\n{title}")
        print_table(rows, align)


def _print_overview(report: dict[str, Any]) -> None:
    def sized(entry: dict[str, Any]) -> list[str]:
        share = entry["parameters"] / max(report["parameters"], 1)
        return [f"{entry['parameters']:,}", f"{share:.1%}", format_size(entry["bytes"])]

    def totals(groups: dict[str, Any]) -> list[list[str]]:
        return [
            [name, counted(entry["tensors"], "tensor"), *sized(entry)]
            for name, entry in groups.items()
        ]

    def settings(entries: dict[str, Any]) -> list[list[str]]:
        texts = {name: str(value) for name, value in entries.items()}
        return [
            [name, text if len(text) <= 80 else f"{text[:77]}..."] for name, text in texts.items()
        ]

    counts = (
        f"{counted(len(report['tensors']), 'tensor')}, {counted(report['parameters'], 'parameter')}"
    )
    print(f"{printable(report['source'])}: {counts}, {format_size(report['bytes'])}")
    _section("dtypes", totals(report["dtypes"]), "<>>>>")
    _section(
        "shards", [[shard["name"], format_size(shard["bytes"])] for shard in report["shards"]], "<>"
    )
    for title in ("metadata", "config", "ties"):
        _section(title, settings(report[title]))
    _section(
        "largest tensors", [[t["name"], t["shape"], *sized(t)] for t in report["largest"]], "<<>>>"
    )
    modules = sorted(report["modules"].items(), key=lambda item: -item[1]["parameters"])
    title = (
        "modules"
        if len(modules) <= _SHOWN_MODULES
        else f"the {_SHOWN_MODULES} largest of {len(modules):,} modules"
    )
    _section(title, totals(dict(modules[:_SHOWN_MODULES])), "<>>>>")


def hash_(
    sources: Sources,
    as_json: Json = False,
    blake3: Annotated[bool, typer.Option("--blake3", help="Add the file's BLAKE3.")] = False,
    key: Key = None,
    io: IoMode = "auto",
) -> None:
    """Hash checkpoints by their keys, their content and their file."""
    results = []
    for source in sources:
        found = digests.hashes(source, blake3=blake3, key=key, io=io)
        results.append({"source": urls.shown(source), **found})
        if not as_json:
            print(printable(urls.shown(source)))
            print_table(list(found.items()))
    if as_json:
        print_json(results)


def diff(
    sources: Sources,
    as_json: Json = False,
    plot: Annotated[
        str | None, typer.Option(help="Draw a heat map of layers by modules to this image.")
    ] = None,
    key: Key = None,
    io: IoMode = "auto",
) -> None:
    """Compare checkpoints with the first: can they be blended, and are they related?"""
    report = comparison.diff(sources, key=key, io=io)
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    if plot:
        report.plot(plot)
