"""Turns the benchmarks' rows into the tables and chart of docs/benchmarks.md."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from benchmarks import peers
from ckpt_fast.engine import settings

DOCS = Path(__file__).parents[1] / "docs"


@dataclass
class Row:
    section: str
    work: str
    seconds: float | None = None
    # Each baseline's seconds, or None if it is not installed; and the speed-up to reach.
    baselines: dict[str, float | None] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    remark: str = ""
    charted: bool = False
    multiples: set[str] = field(default_factory=set)  # baselines that are a floor, not a rival

    def ratio(self, name: str) -> float:
        return self.baselines[name] / self.seconds

    def as_multiple_of(self, name: str, most: float) -> None:
        self.multiples.add(name)
        self.targets[name] = 1 / most


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def _against(row: Row, name: str) -> str:
    if row.baselines[name] is None:
        return f"{name}: missing"
    verdict = "target" if row.ratio(name) >= row.targets.get(name, 0) else "MISSED target"
    if name in row.multiples:
        text = f"{name} {duration(row.baselines[name])}: **{times(1 / row.ratio(name))} its time**"
        return f"{text} ({verdict} {1 / row.targets[name]:.3g}x)"
    text = f"{name} {duration(row.baselines[name])}: **{times(row.ratio(name))}**"
    if name not in row.targets:
        return text
    return f"{text} ({verdict} {row.targets[name]:.3g}x)"


def tables(rows: list[Row]) -> str:
    lines = []
    for section in dict.fromkeys(row.section for row in rows):
        lines += [f"### {section}", "", "| Work | ckpt_fast | Compared with |", "|---|--:|---|"]
        for row in (row for row in rows if row.section == section):
            notes = [*(_against(row, name) for name in row.baselines), *filter(None, [row.remark])]
            lines.append(
                f"| {row.work} | {duration(row.seconds) if row.seconds else ''} | {'; '.join(notes)} |"
            )
        lines.append("")
    return "\n".join(lines)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [f"{name} {metadata.version(name)}" for name in ("torch", "scipy", "safetensors")]
    for name in ("mergekit", "sd_mecha", "peft"):
        found = peers.ENVIRONMENT.glob(f"lib/*/site-packages/{name}-*.dist-info")
        versions += [path.stem.replace("-", " ") for path in found]
    return (
        f"{named[1] if named else platform.machine()}, {settings.thread_count()} cores, {settings.isa()}, "
        f"{memory:.0f} GiB; Python {platform.python_version()}, {', '.join(versions)}."
    )


def write_docs(rows: list[Row]) -> None:
    page, start, end = (
        DOCS / "benchmarks.md",
        "<!-- make bench: start -->",
        "<!-- make bench: end -->",
    )
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n{machine()}\n\n{tables(rows)}{end}{rest.partition(end)[2]}")
    _chart([row for row in rows if row.charted and any(row.baselines.values())])


def _chart(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    bars = [(row, name) for row in rows for name in row.targets if row.baselines[name]]
    colours = {"torch": "#3b6fb6", "plain": "#9aa5b1", "mergekit": "#d9822b", "PEFT": "#4c9f70"}
    figure = Figure((8, 1 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for name, colour in colours.items():
        places = [place for place, (_, own) in enumerate(bars) if own == name]
        ratios = [bars[place][0].ratio(name) for place in places]
        drawn = axes.barh(
            places, [ratio - 1 for ratio in ratios], left=1, color=colour, label=f"against {name}"
        )
        axes.bar_label(drawn, [times(ratio) for ratio in ratios], padding=3, fontsize=9)
    axes.set_yticks(range(len(bars)), [row.work.replace("`", "") for row, _ in bars], fontsize=9)
    axes.set(xscale="log", xlabel="times faster", ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlim(1, 2 * max(row.ratio(name) for row, name in bars))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(DOCS / "benchmarks.png", dpi=110)
