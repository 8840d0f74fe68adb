"""Which dtype each tensor of a model counts as, and which keep theirs when it is cast."""

from __future__ import annotations

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine.plan import copy_plan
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
    stacks = [layer.stack if (layer := layer_of(name)) else "" for name in catalog.names]
    largest: dict[str, int] = {}
    for row in np.flatnonzero(narrow).tolist():
        largest[stacks[row]] = max(largest.get(stacks[row], 0), counts[row])
    return {
        catalog.names[row]
        for row in np.flatnonzero(wide).tolist()
        if (not stacks[row] or stacks[row] in largest)
        if len(catalog.shapes[row]) < 2 or (stacks[row] and 2 * counts[row] <= largest[stacks[row]])
    }


def sparing(catalog: Catalog, dtype: Dtype | None, model: Catalog) -> Ints:
    """Each tensor's dtype under a cast that spares what it, or its model, keeps wide."""
    codes = catalog.cast(dtype)
    if dtype is not None and dtype.bits < 32 and dtypes.F32.code in catalog.dtypes:
        rows = [catalog.rows[n] for n in kept_wide(catalog) | kept_wide(model) if n in catalog.rows]
        codes[rows] = np.where(
            catalog.dtypes[rows] == dtypes.F32.code, dtypes.F32.code, codes[rows]
        )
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
