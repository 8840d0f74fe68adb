"""Draws per-tensor distances as a grid of layers by modules."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.errors import ArgumentError, file_errors, needs_extra, printable
from ckpt_fast.models.layers import layer_of
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import PathLike

with needs_extra("plot", "matplotlib"):
    import matplotlib
    from matplotlib.figure import Figure

_MAX_INCHES = 40


def _grid(distances: Mapping[str, float | None]) -> tuple[list[str], list[str], Floats]:
    """Modules, layers, and the mean distance of each pair. Experts count as one module."""
    cells: dict[tuple[str, tuple[str, int]], list[float]] = {}
    layers = {name: layer_of(name) for name, distance in distances.items() if distance is not None}
    for name, layer in layers.items():
        if layer or not any(layers.values()):
            module = re.sub(r"\.\d+\.", ".*.", layer.rest).strip(".") if layer else name
            place = layer[:2] if layer else ("", 0)
            cells.setdefault((module.removesuffix(".weight"), place), []).append(
                distances[name] or 0
            )
    modules = {module: i for i, module in enumerate(sorted({module for module, _ in cells}))}
    places = {place: i for i, place in enumerate(sorted({place for _, place in cells}))}
    grid = np.full((max(len(modules), 1), max(len(places), 1)), np.nan)
    for (module, place), values in cells.items():
        grid[modules[module], places[place]] = np.mean(values)
    one_stack = len({stack for stack, _ in places}) == 1
    return (
        list(modules),
        [f"{'' if one_stack else stack}{number}" for stack, number in places],
        grid,
    )


def draw(panels: Sequence[tuple[str, Mapping[str, float | None]]], path: PathLike) -> None:
    grids = [_grid(distances) for _, distances in panels]
    heights = [1.4 + 0.26 * len(modules) for modules, _, _ in grids]
    width = 5 + 0.26 * max(max(len(layers) for _, layers, _ in grids), 14)
    # A $ in a name must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(
            (min(width, _MAX_INCHES), min(sum(heights), _MAX_INCHES)), layout="constrained"
        )
        if Path(path).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise ArgumentError(f"cannot draw to {path}; name it like out.png or out.svg")
        all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, _), (modules, layers, grid) in zip(all_axes, panels, grids):
            image = axes.imshow(grid, aspect="auto", vmin=0, cmap="viridis")
            upright = all(label.isdigit() for label in layers)
            axes.set_xticks(
                range(len(layers)), map(printable, layers), rotation=0 if upright else 90
            )
            axes.set_yticks(range(len(modules)), map(printable, modules))
            axes.set(xlabel="layer")
            axes.set_title(printable(title).replace(" against ", "\nagainst "))
            figure.colorbar(image, ax=axes, label="relative distance")
        with file_errors(path):
            figure.savefig(locations.writable(path), dpi=130)
