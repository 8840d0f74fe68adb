"""Checkpoints whose tensors are worked out from another's as they are read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype
from ckpt_fast.engine.reading import Mixed, Stored
from ckpt_fast.engine.tables import ABSENT
from ckpt_fast.models import embeddings
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.quantized import dequantized
from ckpt_fast.sinks.outputs import Model
from ckpt_fast.tensors.catalog import catalog_of


def cast(checkpoint: Checkpoint, dtype: Dtype) -> Checkpoint:
    """With floats rounded to `dtype`. Those that it holds exactly, and fp8 scales, are left."""
    catalog = checkpoint.catalog
    lossy = (
        dtypes.IS_FLOAT[catalog.dtypes]
        & (catalog.dtypes != dtype.code)
        & (dtypes.BITS[catalog.dtypes] >= dtype.bits)
    )
    if not lossy.any() or dequantized(checkpoint).scaled:
        return checkpoint
    names = [catalog.names[row] for row in np.flatnonzero(lossy).tolist()]
    rounded = catalog.with_computed(
        {
            name: (Mixed((Stored.of(catalog, name),), (1.0,), dtype, name, checkpoint.label), dtype)
            for name in names
        }
    )
    return Checkpoint.from_catalog(replace(rounded, ties=catalog.ties), checkpoint.origin)


def baked(model: Model, label: str, dtype: Dtype | None) -> Checkpoint:
    """A result with one plan of fixed weights, as an input to another."""
    [plan], base = model.plans, model.template.model
    layout, entries = plan.layout, []
    for row, (name, shape) in enumerate(zip(layout.names, layout.shapes)):
        own = dtypes.ALL[layout.dtypes[row]]
        terms = [
            (
                Stored(
                    layout.stores[store],
                    offset,
                    dtypes.ALL[code] if own.kind == "float" else own,
                    shape,
                ),
                weight,
            )
            for (offset, store, code), weight in zip(
                layout.inputs[row].tolist(), plan.weights[row].tolist()
            )
            if store != ABSENT
        ]
        tensor = terms[0][0]
        if own.kind == "float" and (len(terms) > 1 or tensor.dtype is not own):
            inputs, weights = zip(*terms)
            tensor = Stored(
                Mixed(inputs, weights, dtype or own, name, label), 0, dtype or own, shape
            )
        entries.append((name, shape, tensor.dtype, tensor.store, tensor.offset))
    result = Checkpoint.from_catalog(
        catalog_of(entries, plan.ties()), replace(base.origin, label=label)
    )
    if model.template.untie:
        result.origin = replace(result.origin, config=embeddings.untied(base.config))
    return result
