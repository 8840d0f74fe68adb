"""What a run would do, worked out from headers alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine import tables
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.ranges import ranges_read
from ckpt_fast.engine.tasks import Pieces, Task, tasks_of
from ckpt_fast.tensors.catalog import Catalog


def sections(result: Catalog) -> Iterator[tuple[Plan, list[tuple[str, str]]]]:
    """Each plan of a result, with how it makes each of its tensors."""
    for plan, pieces in _tasks(result):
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
    tasks = [task for result in results for task in _tasks(result)]
    return sum(end - start for own in ranges_read(tasks).values() for start, end in own)


def _tasks(result: Catalog) -> list[Task]:
    rows = np.arange(len(result))
    return tasks_of(result, Pieces.whole(result, rows, tables.operands(rows, 0, result.dtypes)))
