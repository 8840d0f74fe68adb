"""Which dtype each tensor of a model counts as, and which keep theirs when it is cast."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine.plan import Plan, copy_plan
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.layers import layer_of
from ckpt_fast.tensors.catalog import Catalog, unite
from ckpt_fast.tensors.expressions import Scaled


def natural(catalog: Catalog) -> Ints:
    """Scaled fp8 values are read as fp32, but are written as bf16 by default."""
    scaled = [number for number, store in enumerate(catalog.stores) if type(store) is Scaled]
    if not scaled:
        return catalog.dtypes
    return np.where(np.isin(catalog.store_ids, scaled), dtypes.BF16.code, catalog.dtypes)


def commonest(codes: Ints, counts: Ints) -> Dtype:
    totals = np.bincount(codes, counts, len(dtypes.ALL))
    return dtypes.ALL[int(totals[: len(dtypes.FLOATS)].argmax())]


def kept_wide(catalog: Catalog) -> set[str]:
    """The small tensors that a 16-bit model holds in fp32 on purpose, such as a router's.

    A part that is in fp32 throughout, such as a VAE, has none.
    """
    codes, counts = natural(catalog), catalog.counts
    wide = codes == dtypes.F32.code
    if not wide.any() or commonest(codes, counts).bits > 16:
        return set()
    narrow = dtypes.IS_FLOAT[codes] & (dtypes.BITS[codes] <= 16)
    parts = [re.split("[./]", name, maxsplit=1)[0] for name in catalog.names]
    stacks = [layer.stack if (layer := layer_of(name)) else "" for name in catalog.names]
    largest: Counter[str] = Counter()  # 16-bit tensor, by stack
    lead: Counter[str] = Counter()  # of 16-bit elements over those of fp32 matrices, by part
    for row, (part, stack, shape) in enumerate(zip(parts, stacks, catalog.shapes)):
        largest[stack] = max(largest[stack], counts[row] * narrow[row])
        lead[part] += counts[row] * (int(narrow[row]) - int(wide[row] and len(shape) > 1))
    return {
        catalog.names[row]
        for row in np.flatnonzero(wide).tolist()
        if lead[parts[row]] >= 0 and (largest[stacks[row]] or not stacks[row])
        if len(catalog.shapes[row]) < 2 or (stacks[row] and 2 * counts[row] <= largest[stacks[row]])
    }


def sparing(result: Catalog, dtype: Dtype | None) -> Ints:
    """Each tensor's dtype under a cast that spares what the result, or any input, keeps wide."""
    codes, wide = result.cast(dtype), result.dtypes == dtypes.F32.code
    if dtype is not None and dtype.bits < 32 and wide.any():
        kept = kept_wide(result)
        for plan in (store for store in result.stores if isinstance(store, Plan)):
            for own in {own.tobytes(): own for own in plan.inputs["dtype"].T}.values():
                kept |= kept_wide(replace(plan.tensors, dtypes=own))
        codes[wide & [name in kept for name in result.names]] = dtypes.F32.code
    return codes


def rounded(model: Checkpoint, dtype: Dtype) -> Checkpoint:
    """With floats rounded to `dtype`, apart from those that it holds exactly or that are kept wide."""
    catalog = model.catalog
    lossy = dtypes.IS_FLOAT[catalog.dtypes] & (catalog.dtypes != dtype.code)
    lossy &= (dtypes.BITS[catalog.dtypes] >= dtype.bits) & (natural(catalog) == catalog.dtypes)
    if dtype.bits < 32:
        lossy[[catalog.rows[name] for name in kept_wide(catalog)]] = False
    if not lossy.any():
        return model
    part = catalog.take(np.flatnonzero(lossy).tolist())
    return model.altered(unite([catalog, copy_plan(part, model.label, part.cast(dtype)).catalog()]))
