"""Tensors of which models share a part: rows for the same tokens, or the first input channels."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Flags, Ints, Shape
from ckpt_fast.models import ties, vocabulary
from ckpt_fast.models.pairing import Pairing
from ckpt_fast.tensors.catalog import Catalog

_MOST_INPUT_LAYERS = 2  # a checkpoint may hold a model and its moving average
# Any other linear layer may read flattened features, whose places mean nothing across sizes.
_LINEAR_INPUT = re.compile(
    r"(x_embedder|img_in|proj_in|in_proj|patch_embed\w*|input_proj)(\.proj)?\.weight$"
)


class Overlap(NamedTuple):
    axis: int
    places: Ints  # for each of the model's entries along the axis, the input's, or -1
    what: str  # the entries


def overlaps(pairings: Sequence[Pairing], misfits: Sequence[Flags]) -> list[dict[int, Overlap]]:
    """For each input, by the model's row. `misfits` marks the tensors that have another shape there."""
    model, inputs = pairings[0].model, [pairing.input for pairing in pairings]
    found = [_input_channels(own, np.flatnonzero(flags)) for own, flags in zip(pairings, misfits)]
    for folder in [own for own in model.origin.stems if own.startswith("text_encoder")] or [""]:
        ours, *theirs = (
            vocabulary.text_encoder(own, folder) if folder else own for own in (model, *inputs)
        )
        matches, by_token = vocabulary.rows_by_token(ours, theirs)
        for own, pairing, other, places in zip(found, pairings, theirs, matches):
            if places is not None:
                what = "rows, matched by token," if by_token else "rows"
                axes = _token_axes(pairing, ours.catalog, vocabulary.size(other.catalog))
                own.update({row: Overlap(axis, places, what) for row, axis in axes})
    return found


def _float_shapes(pairing: Pairing, rows: Iterable[int]) -> dict[int, tuple[Shape, Shape]]:
    ours, theirs = pairing.model.catalog, pairing.input.catalog
    return {
        row: (ours.shapes[row], theirs.shapes[match])
        for row in rows
        if (match := pairing.rows[row]) >= 0
        if dtypes.IS_FLOAT[ours.dtypes[row]] and dtypes.IS_FLOAT[theirs.dtypes[match]]
    }


def _token_axes(
    pairing: Pairing, part: Catalog, their_size: int | None
) -> Iterator[tuple[int, int]]:
    """The tensors of a part of the model that have an entry for each token, and on which axis."""
    catalog, (size, width) = pairing.model.catalog, vocabulary.table_shape(part) or (0, 0)
    # Where some other dimension has the vocabulary's size, only a name can tell.
    unique = size != their_size or size != width
    for row, (own, its) in _float_shapes(
        pairing, map(catalog.rows.__getitem__, part.names)
    ).items():
        name, axis = catalog.names[row], vocabulary.token_axis(own)
        fits = _differ_only_on(axis, own, its) and (own[axis], its[axis]) == (size, their_size)
        if fits and (
            vocabulary.has_token_name(name) or (unique and vocabulary.may_be_by_token(name))
        ):
            yield row, axis


def _input_channels(pairing: Pairing, misfits: Ints) -> dict[int, Overlap]:
    """An input layer reads channels that no tensor makes, and there is only one."""
    shapes, found = _float_shapes(pairing, misfits.tolist()), {}
    made = {(own[0], its[0]) for own, its in shapes.values() if own and its}
    read = Counter((own[1:2], its[1:2]) for own, its in shapes.values())
    for row, (own, its) in shapes.items():
        name = pairing.model.catalog.names[row]
        if (
            not _differ_only_on(1, own, its)
            or not name.endswith("weight")
            or ties.is_embedding(name)
        ):
            continue
        alone = read[own[1:2], its[1:2]] <= _MOST_INPUT_LAYERS and (own[1], its[1]) not in made
        if alone and (len(own) > 2 or _LINEAR_INPUT.search(name)):
            channels = np.arange(own[1])
            found[row] = Overlap(1, np.where(channels < its[1], channels, -1), "input channels")
    return found


def _differ_only_on(axis: int, a: Shape, b: Shape) -> bool:
    return len(a) == len(b) > axis and (a[:axis], a[axis + 1 :]) == (b[:axis], b[axis + 1 :])


def starts_of(shape: Shape, axis: int, entries: Ints) -> Ints:
    """Where each of some entries along an axis starts, for each index before that axis."""
    outer = np.arange(math.prod(shape[:axis]))[:, None]
    return (outer * shape[axis] + entries).ravel() * math.prod(shape[axis + 1 :])
