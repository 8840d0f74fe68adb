"""How checkpoints differ: what would stop a blend, and how far apart their weights are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.reading import first_difference, statistics_of
from ckpt_fast.errors import ArgumentError, MismatchError, counted, listing, printable
from ckpt_fast.models import alignment, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint, Source, open_all
from ckpt_fast.models.conflicts import conflicts
from ckpt_fast.models.layers import layer_of
from ckpt_fast.models.pairing import Pairing, pair_up
from ckpt_fast.storage.files import Io, PathLike

# Fine-tunes of one base lie near 1, and separately trained models near 0.
_RELATED_FROM = 0.5


@dataclass(frozen=True)
class Distance:
    """Between a and b: their cosine, and |b - a| / |a|. None where that is undefined."""

    cosine: float | None
    relative_distance: float | None

    @classmethod
    def of(cls, sums: Floats) -> Distance:
        """From a.a, a.d and d.d, where d = b - a."""
        aa, ad, dd = sums.tolist()
        if not math.isfinite(aa + ad + dd):
            return cls(None, None)
        if dd == 0:
            return cls(1.0, 0.0)
        norms = math.sqrt(aa) * math.sqrt(max(aa + 2 * ad + dd, 0))
        cosine = max(-1.0, min(1.0, (aa + ad) / norms)) if norms else None
        return cls(cosine, math.sqrt(dd / aa) if aa else None)

    def __str__(self) -> str:
        cosine = "-" if self.cosine is None else f"{self.cosine:.6f}"
        distance = "-" if self.relative_distance is None else f"{self.relative_distance:.3g}"
        return f"cosine {cosine:>9}  distance {distance}"


@dataclass
class Comparison:
    """One checkpoint against the first."""

    first: str
    other: str
    blockers: list[str] = field(default_factory=list)  # what would stop a blend
    conflicts: list[str] = field(default_factory=list)  # in config, tokenizer and chat template
    notes: list[str] = field(default_factory=list)
    # The median over matrices: norms' gains are alike in any two models.
    cosine: float | None = None
    related: bool | None = None
    layers: dict[str, Distance] = field(default_factory=dict)
    tensors: dict[str, Distance] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{self.other} against {self.first}"]
        if self.cosine is None:
            lines.append("No weights line up, so the models look unrelated.")
        else:
            verdict = "related" if self.related else "unrelated, and blending them would give noise"
            lines.append(
                f"The models look {verdict}: the median cosine of their matrices is {self.cosine:.4f}."
            )
        furthest = sorted(
            self.tensors, key=lambda name: -(self.tensors[name].relative_distance or 0)
        )[:5]
        sections = {
            "What would stop a blend": self.blockers,
            "Conflicts": self.conflicts,
            "Notes": self.notes,
            "By layer": _aligned(self.layers),
            "Furthest tensors": _aligned({name: self.tensors[name] for name in furthest}),
        }
        if not self.blockers:
            lines.append("Nothing would stop a blend.")
        for heading, entries in sections.items():
            if entries:
                lines += [
                    "",
                    f"{heading}:",
                    *(f"  {line}" for entry in entries for line in entry.split("\n")),
                ]
        return "\n".join(map(printable, lines))


def _aligned(distances: dict[str, Distance]) -> list[str]:
    names = list(map(printable, distances))
    width = max(map(len, names), default=0)
    return [f"{name:{width}}  {distance}" for name, distance in zip(names, distances.values())]


@dataclass(frozen=True)
class Diff:
    comparisons: list[Comparison]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.comparisons))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(comparison) for comparison in self.comparisons]

    def plot(self, path: PathLike) -> None:
        """Draw each tensor's relative distance as a heat map of layers by modules."""
        from ckpt_fast.reports.heat_map import draw

        panels = [
            (
                f"{c.other} against {c.first}",
                {name: d.relative_distance for name, d in c.tensors.items()},
            )
            for c in self.comparisons
        ]
        draw(panels, path)


def diff(sources: Sequence[Source], *, key: str | None = None, io: Io = "auto") -> Diff:
    """Compare each checkpoint with the first."""
    first, *others = open_all(sources, io, key)
    if not others:
        raise ArgumentError("a diff needs at least two checkpoints")
    return Diff([_compare(first, other) for other in others])


def _compare(first: Checkpoint, other: Checkpoint) -> Comparison:
    result = Comparison(first.label, other.label, conflicts=[*map(str, conflicts(first, other))])
    try:
        alignment.refuse_adapters([first, other])
    except MismatchError as error:
        result.blockers.append(str(error))
    try:
        if problem := vocabulary.disagreement(first, other):
            result.conflicts.append(problem)
        pairings = pair_up([first, other], None)
    except MismatchError as error:
        result.blockers.append(str(error))
        return result
    result.blockers += pairings[1].problems() + _unequal_integers(pairings[1])
    result.notes = [note for pairing in pairings for note in pairing.notes]
    _measure(pairings[1], result)
    return result


def _unequal_integers(pairing: Pairing) -> list[str]:
    ours, theirs = pairing.model.catalog, pairing.input.catalog
    counters = dtypes.IS_INTEGER[ours.dtypes] & (ours.counts == 1)
    exact = (pairing.rows >= 0) & ~pairing.misfits() & ~dtypes.IS_FLOAT[ours.dtypes] & ~counters
    names = [
        ours.names[row]
        for row in np.flatnonzero(exact).tolist()
        if first_difference(ours.take([row]), theirs.take([pairing.rows[row]])) is not None
    ]
    return (
        [f"{counted(len(names), 'tensor')} cannot be blended, and differ:{listing(names)}"]
        if names
        else []
    )


def _measure(pairing: Pairing, result: Comparison) -> None:
    ours, theirs = pairing.model.catalog, pairing.input.catalog
    usable = (
        (pairing.rows >= 0) & ~pairing.misfits() & dtypes.IS_FLOAT[ours.dtypes] & (ours.counts > 0)
    )
    rows = np.flatnonzero(usable)
    shared = ours.take(rows.tolist())
    gram = statistics_of([shared, theirs.take(pairing.rows[rows].tolist())]).gram(relative=True)
    ours.check_files()
    theirs.check_files()
    sums = np.column_stack([gram[:, 0, 0], gram[:, 0, 1], gram[:, 1, 1]])
    result.tensors = {name: Distance.of(row) for name, row in zip(shared.names, sums)}

    finite = np.isfinite(sums).all(axis=1)
    suspects = [shared.names[row] for row in np.flatnonzero(~finite).tolist()]
    # A mask of -inf is harmless if both hold the same one.
    if broken := [
        name
        for name in suspects
        if first_difference(ours.select([name]), theirs.take([pairing.rows[ours.rows[name]]]))
        is not None
    ]:
        result.blockers.append(
            f"NaN or infinity is in {counted(len(broken), 'tensor')}:{listing(broken)}"
        )

    by_layer: dict[tuple[str, int], Floats] = {}
    for row in np.flatnonzero(finite).tolist():
        if layer := layer_of(shared.names[row]):
            by_layer[layer[:2]] = by_layer.get(layer[:2], 0) + sums[row]
    result.layers = {
        f"{stack}{number}": Distance.of(by_layer[stack, number])
        for stack, number in sorted(by_layer)
    }

    cosines = [
        (len(shape) > 1, d.cosine) for shape, d in zip(shared.shapes, result.tensors.values())
    ]
    known = [(matrix, cosine) for matrix, cosine in cosines if cosine is not None]
    if chosen := [cosine for matrix, cosine in known if matrix] or [cosine for _, cosine in known]:
        result.cosine = float(np.median(chosen))
    result.related = result.cosine is not None and result.cosine >= _RELATED_FROM
