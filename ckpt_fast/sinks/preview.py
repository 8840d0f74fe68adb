"""What a run would do, worked out from headers alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE
from ckpt_fast.engine.tasks import Pieces, tasks_of
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Store, Stored
from ckpt_fast.tensors.expressions import Derivation, Gathered, Rounded


def sections(result: Catalog) -> Iterator[tuple[Plan, list[tuple[str, str]]]]:
    """Each plan of a result, with how it makes each of its tensors."""
    rows = np.arange(len(result))
    for plan, pieces in tasks_of(
        result, Pieces.whole(result, rows, tables.operands(rows, 0, result.dtypes))
    ):
        own = np.unique(pieces.rows).tolist()
        yield plan, [(plan.tensors.names[row], plan.note or _settings(plan, row)) for row in own]


def _settings(plan: Plan, row: int) -> str:
    if not dtypes.IS_FLOAT[plan.tensors.dtypes[row]]:
        return "copied"
    if plan.roles[row] == _cpu.PICKED:
        return "from the heaviest input"
    shown = plan.parameters if plan.parameters or plan.solver else {"weights": plan.weights}
    numbers = (
        f"{name} " + " ".join(f"{x:.6g}" for x in np.ravel(values[row % len(values)]))
        for name, values in shown.items()
        if not name.startswith("_")
    )
    return "; ".join(numbers) or "weights from the data"


def bytes_read(results: Sequence[Catalog]) -> int:
    """The tensor bytes that the results read, counting what they share once."""
    sizes: dict[tuple[object, int], int] = {}

    def visit(tensor: Stored) -> None:
        read(tensor.store, tensor.offset, tensor.nbytes)

    def read(store: Store, offset: int, size: int) -> None:
        if isinstance(store, Plan):
            row = int(store.tensors.offsets.searchsorted(offset, "right")) - 1
            floats = dtypes.IS_FLOAT[store.tensors.dtypes[row]]
            count = size // (store.tensors.dtype(row).bits // 8 if floats else 1)
            for (at, number, code), weight in zip(
                store.inputs[row].tolist(), store.weights[row % len(store.weights)]
            ):
                if number != ABSENT and (weight or store.solver):
                    read(store.stores[number], at, count * int(ITEM_SIZE[code]))
        elif isinstance(store, Rounded):
            visit(
                store.result.tensor(
                    store.result.names[store.tensors.offsets.searchsorted(offset, "right") - 1]
                )
            )
        elif isinstance(store, Derivation):
            for tensor in store.inputs:
                visit(tensor)
        elif isinstance(store, Gathered):
            for name, count in zip(
                store.parts.names, np.bincount(store.runs.parts, store.runs.counts)
            ):
                visit(store.parts.tensor(name)._replace(shape=(int(count),)))
        else:
            key = store if isinstance(store, SourceFile) else id(store), offset
            sizes[key] = max(sizes.get(key, 0), size)

    for result in results:
        for name in result.names:
            visit(result.tensor(name))
    return sum(sizes.values())
