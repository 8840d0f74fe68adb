"""What a checkpoint holds."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.engine.reading import read_into, statistics_of
from ckpt_fast.models.checkpoint import Checkpoint, Source
from ckpt_fast.storage.files import Io
from ckpt_fast.tensors.catalog import Catalog, Stored

STATISTICS = ("min", "max", "mean", "norm", "nans", "infs")

_NUMBERED = re.compile(r"(?<![^./])\d+(?=\.)")
_INTEGER_BLOCK = 1 << 20


def inspect(
    source: Source, *, stats: bool = False, key: str | None = None, io: Io = "auto"
) -> dict[str, Any]:
    """A JSON-ready description, from headers alone unless `stats` asks for a pass over the data.

    Totals count a tied tensor once. Statistics other than the counts are of the finite elements.
    """
    checkpoint = Checkpoint(source, key, io="stream" if io == "auto" and not stats else io)
    catalog = checkpoint.catalog
    columns = (
        catalog.names,
        catalog.dtypes.tolist(),
        catalog.shapes,
        catalog.counts.tolist(),
        catalog.sizes.tolist(),
    )
    tensors = [
        {
            "name": name,
            "dtype": str(dtypes.ALL[code]),
            "shape": list(shape),
            "parameters": count,
            "bytes": size,
        }
        for name, code, shape, count, size in zip(*columns)
    ]
    if stats:
        for tensor, found in zip(tensors, _statistics(catalog)):
            tensor.update(zip(STATISTICS, found))
    distinct = [tensor for tensor in tensors if tensor["name"] not in catalog.ties]
    files = () if catalog.is_computed else checkpoint.origin.files
    shards = [file for file in files if not file.path.endswith(".index.json")]
    root = checkpoint.origin.directory
    return {
        "source": checkpoint.label,
        "parameters": sum(tensor["parameters"] for tensor in distinct),
        "bytes": sum(tensor["bytes"] for tensor in distinct),
        "dtypes": _totals((tensor["dtype"], tensor) for tensor in distinct),
        "shards": [
            {
                "name": os.path.relpath(file.path, root or os.path.dirname(file.path)),
                "bytes": file.size,
            }
            for file in shards
        ],
        "metadata": checkpoint.metadata,
        "config": dict(checkpoint.config),
        "ties": dict(catalog.ties),
        "largest": sorted(distinct, key=lambda tensor: -tensor["parameters"])[:10],
        "modules": _totals((_module(tensor["name"]), tensor) for tensor in distinct),
        "tensors": tensors,
    }


def _module(name: str) -> str:
    """The module that holds a tensor, with * for layer numbers so that like modules add up."""
    return _NUMBERED.sub("*", name).rpartition(".")[0] or name


def _totals(tensors: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for group, tensor in tensors:
        total = totals.setdefault(group, {"tensors": 0, "parameters": 0, "bytes": 0})
        total["tensors"] += 1
        total["parameters"] += tensor["parameters"]
        total["bytes"] += tensor["bytes"]
    return totals


def _statistics(catalog: Catalog) -> list[tuple[float | None, ...]]:
    results: list[tuple[float | None, ...]] = [(None,) * len(STATISTICS)] * len(catalog)
    floats = np.flatnonzero(dtypes.IS_FLOAT[catalog.dtypes])
    summary = statistics_of([catalog.take(floats.tolist())]).summary()
    for row, (least, most, total, squares, nans, finite) in zip(floats.tolist(), summary.tolist()):
        spread = (least, most, total / finite) if finite else (None, None, None)
        results[row] = (*spread, math.sqrt(squares), nans, int(catalog.counts[row]) - nans - finite)
    for row in np.flatnonzero(dtypes.IS_INTEGER[catalog.dtypes] & (catalog.counts > 0)).tolist():
        results[row] = _integer_statistics(catalog.tensor(catalog.names[row]))
    catalog.check_files()
    return results


def _integer_statistics(tensor: Stored) -> tuple[float, ...]:
    count, blocks = math.prod(tensor.shape), []
    for start in range(0, count, _INTEGER_BLOCK):
        values = np.empty(min(_INTEGER_BLOCK, count - start), str(tensor.dtype))
        read_into(tensor, values, start * values.itemsize, None)
        wide = values.astype(np.float64)
        blocks.append((int(values.min()), int(values.max()), float(wide.sum()), float(wide @ wide)))
    least, most, totals, squares = zip(*blocks)
    return min(least), max(most), sum(totals) / count, math.sqrt(sum(squares)), 0, 0
