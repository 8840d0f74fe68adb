"""What a run would do, worked out from headers alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.tables import ABSENT, ITEM_SIZE
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Computed


def settings(plan: Plan) -> list[str]:
    """How each tensor is made."""
    layout = plan.layout
    shown = plan.parameters if plan.parameters or plan.solver else {"weights": plan.weights}
    lines = []
    for row in range(len(layout)):
        numbers = (
            f"{name} "
            + " ".join(f"{x:.6g}" for x in np.ravel(values[row if len(values) > 1 else 0]))
            for name, values in shown.items()
            if not name.startswith("_")
        )
        line = "; ".join(numbers) if dtypes.IS_FLOAT[layout.dtypes[row]] else "copied"
        if layout.roles[row] == _cpu.PICKED and line != "copied":
            line = "from the heaviest input"
        if layout.blended[row] < layout.lengths[row]:
            kept = f"kept from {layout.labels[-1]}"
            line = f"{line}; extra rows {kept}" if layout.blended[row] else kept
        lines.append(line or "weights from the data")
    return lines


def bytes_read(plans: Sequence[Plan]) -> int:
    """The tensor bytes that the plans read, counting what they share once."""
    sizes: dict[tuple[object, int, bool], int] = {}
    for plan in plans:
        layout = plan.layout
        read = np.broadcast_to((plan.weights != 0) | bool(plan.solver), layout.inputs.shape)
        blended = np.broadcast_to(layout.blended[:, None], read.shape)
        parts = (layout.inputs[read], blended[read]), (layout.kept, layout.lengths - layout.blended)
        for is_kept, (operands, counts) in enumerate(parts):
            for (offset, number, code), count in zip(operands.tolist(), counts.tolist()):
                if number == ABSENT:
                    continue
                store = layout.stores[number]
                size = (
                    store.stored_bytes
                    if isinstance(store, Computed)
                    else count * int(ITEM_SIZE[code])
                )
                key = (store if isinstance(store, SourceFile) else id(store), offset, bool(is_kept))
                sizes[key] = max(sizes.get(key, 0), size)
    return sum(sizes.values())
