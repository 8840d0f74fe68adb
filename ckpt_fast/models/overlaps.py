"""Tensors of which models share a part: rows for the same tokens, or the first input channels."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Ints, Shape
from ckpt_fast.models import ties, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.layers import layer_of

_MOST_INPUT_LAYERS = 2  # a checkpoint may hold a model and its moving average


class Overlap(NamedTuple):
    axis: int
    places: Ints  # for each of the model's entries along the axis, the input's, or -1
    what: str  # the entries


def overlaps(model: Checkpoint, other: Checkpoint, rows: Ints, misfits: Ints) -> dict[int, Overlap]:
    """By the model's row. `rows` has the other's for each, and `misfits` those of another shape."""
    ours, theirs = model.catalog, other.catalog
    by_token = vocabulary.rows_by_token(model, other)
    shapes = {
        row: (ours.shapes[row], theirs.shapes[rows[row]])
        for row in (misfits if by_token is None else np.flatnonzero(rows >= 0)).tolist()
        if dtypes.IS_FLOAT[ours.dtypes[row]] and dtypes.IS_FLOAT[theirs.dtypes[rows[row]]]
    }
    found = {}
    if by_token is not None:
        embedding = ours.shape(ties.embedding_name(ours) or "")
        sizes = embedding[0], vocabulary.size(theirs)
        # Where some other dimension has the vocabulary's size, only a name can tell.
        unique = sizes[0] != sizes[1] or sizes[0] != embedding[1]
        for row, (own, its) in shapes.items():
            name, axis = ours.names[row], int(len(own) == 2 and own[0] == 1)
            if own and _differ_only_on(axis, own, its) and (own[axis], its[axis]) == sizes:
                module = name.removesuffix(".bias")
                named = (
                    ties.is_embedding(name) or ties.is_head(module) or "predictions.bias" in name
                )
                if named or (unique and not layer_of(name) and "pos" not in name):
                    found[row] = Overlap(axis, by_token, "rows")
    # An input layer reads channels that no tensor makes, and there is only one.
    made = {(own[0], its[0]) for own, its in shapes.values() if own and its}
    read = Counter((own[1:2], its[1:2]) for own, its in shapes.values())
    for row, (own, its) in shapes.items():
        if row in found or own == its or not _differ_only_on(1, own, its) or own[0] == 1:
            continue
        alone = read[own[1:2], its[1:2]] <= _MOST_INPUT_LAYERS and (own[1], its[1]) not in made
        if alone and ours.names[row].endswith("weight") and not ties.is_embedding(ours.names[row]):
            channels = np.arange(own[1])
            found[row] = Overlap(1, np.where(channels < its[1], channels, -1), "input channels")
    return found


def _differ_only_on(axis: int, a: Shape, b: Shape) -> bool:
    return len(a) == len(b) > axis and (a[:axis], a[axis + 1 :]) == (b[:axis], b[axis + 1 :])


def starts_of(shape: Shape, axis: int, entries: Ints) -> Ints:
    """Where each of some entries along an axis starts, for each index before that axis."""
    outer = np.arange(math.prod(shape[:axis]))[:, None]
    return (outer * shape[axis] + entries).ravel() * math.prod(shape[axis + 1 :])
