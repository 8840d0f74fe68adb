"""Gives several models a row for each token of one vocabulary, so that any method can merge them.

A model that lacks a token takes the base's row for it, or else the mean of the models' that have it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints
from ckpt_fast.engine.plan import sum_of
from ckpt_fast.errors import MismatchError
from ckpt_fast.models import precision, ties, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Catalog, Stored
from ckpt_fast.tensors.expressions import MeanRow, Runs, gather

_EMBEDDING, _HEAD = "the embedding", "the head"


class Override(NamedTuple):
    """Where a token's row is from, in the models that lack it or, with `force`, in all."""

    model: Checkpoint | None  # None for zeros
    row: int
    force: bool


@dataclass(frozen=True)
class Vocabulary:
    tokens: Mapping[int, str]  # empty if they cannot be read, and rows then go by their place
    count: int
    padded: int  # the rows from `count` up to this are the mean of the others
    overrides: Mapping[int, Override]

    def rows_in(self, model: Checkpoint) -> Ints:
        """The model's row for each id, or -1."""
        ours, theirs, rows = self.tokens, vocabulary.tokens(model), np.arange(self.count)
        if ours and theirs and ours != theirs:
            ids: dict[str | None, int] = {token: index for index, token in theirs.items()}
            found = (
                i if (t := ours.get(i)) == theirs.get(i) else ids.get(t, -1)
                for i in range(self.count)
            )
            rows = np.fromiter(found, np.int64, self.count)
        return np.where(rows < (vocabulary.size(model.catalog) or 0), rows, -1)


def _tables(catalog: Catalog) -> dict[str, str]:
    """The name of each tensor that has an entry for each token, by a role that models share."""
    size, embedding, found = vocabulary.size(catalog), ties.embedding_name(catalog), {}
    layered = (
        s for n, s in zip(catalog.names, catalog.shapes) if not vocabulary.may_be_by_token(n)
    )
    unique = all(size not in shape for shape in layered) and (
        vocabulary.table_shape(catalog) or ()
    )[1:] != (size,)
    for name, shape, code in zip(catalog.names, catalog.shapes, catalog.dtypes.tolist()):
        if not shape or shape[vocabulary.token_axis(shape)] != size or not dtypes.IS_FLOAT[code]:
            continue
        if vocabulary.has_token_name(name) or (
            unique and embedding and vocabulary.may_be_by_token(name)
        ):
            is_head = ties.is_head(name) and len(shape) == 2
            found[_EMBEDDING if name == embedding else _HEAD if is_head else name] = name
    return found


@dataclass(eq=False)
class _Input:
    model: Checkpoint
    rows: Ints

    @cached_property
    def names(self) -> dict[str, str]:
        return _tables(self.model.catalog)

    def table(self, role: str) -> Stored | None:
        """As a matrix. A model with no head has it tied to the embedding."""
        name = self.names.get(role) or (role == _HEAD and self.names.get(_EMBEDDING))
        if not name:
            return None
        tensor = self.model.catalog.tensor(name)
        count = tensor.shape[vocabulary.token_axis(tensor.shape)]
        return tensor._replace(shape=(count, math.prod(tensor.shape) // count))


def matched(
    models: Sequence[Checkpoint], base: int | None, wanted: Vocabulary, dtype: Dtype | None
) -> tuple[list[Checkpoint], Ints]:
    """The models with the vocabulary's rows; and the ids that are zeros, since none of them has one.

    Rows that are worked out are rounded to `dtype`, or else to the models' own.
    """
    if not any(vocabulary.size(model.catalog) for model in models):
        return list(models), np.zeros(0, np.int64)
    vocabulary.differing(models)  # which refuses those that differ and cannot be read
    inputs = [_Input(model, wanted.rows_in(model)) for model in models]
    matcher = _Matcher(inputs, base, wanted, dtype)
    lacking = np.flatnonzero(np.all([own.rows < 0 for own in inputs], axis=0))
    return [*map(matcher.rewritten, inputs)], np.setdiff1d(lacking, list(wanted.overrides))


class _Matcher:
    def __init__(
        self, inputs: list[_Input], base: int | None, wanted: Vocabulary, dtype: Dtype | None
    ) -> None:
        self._inputs, self._base, self._wanted, self._dtype = inputs, base, wanted, dtype
        named = dict.fromkeys(own.model for own in wanted.overrides.values() if own.model)
        self._named = {model: _Input(model, np.zeros(0, np.int64)) for model in named}
        catalogs = [model.catalog for model in (*(own.model for own in inputs), *named)]
        self._own_head = next((ties.head_name(c) for c in catalogs if ties.has_own_head(c)), None)

    def rewritten(self, own: _Input) -> Checkpoint:
        forced = [index for index, how in self._wanted.overrides.items() if how.force]
        rows = own.rows.copy()
        rows[forced] = -1
        # Rows that are borrowed from an untied model differ between its head and its embedding.
        unties = self._own_head is not None and bool((rows < 0).any())
        if unties and not ties.head_name(own.model.catalog):
            own = _Input(ties.with_head(own.model, self._own_head), own.rows)
        catalog, tensors = own.model.catalog, {}
        kept_ties = {
            n: first for n, first in catalog.ties.items() if not unties or not ties.is_head(n)
        }
        made: dict[str, Stored] = {}
        for role, name in sorted(own.names.items(), key=lambda entry: entry[0] != _EMBEDDING):
            shape, first = catalog.shape(name), kept_ties.get(name, name)
            made[first] = made.get(first) or self._table(own, role, name, rows)
            axis = vocabulary.token_axis(shape)
            tensors[name] = made[first]._replace(
                shape=(*shape[:axis], self._wanted.padded, *shape[axis + 1 :])
            )
        tensors = {
            name: new for name, new in tensors.items() if not _is_same(new, catalog.tensor(name))
        }
        # With no tokenizer, its rows are taken as they now stand.
        config = {"config.json": own.model.origin.side_file("config.json")}
        catalog = replace(catalog.with_tensors(tensors), ties=kept_ties)
        return own.model.altered(catalog, directory=None, edits=config)

    def _table(self, own: _Input, role: str, name: str, rows: Ints) -> Stored:
        table, (count, padded) = own.table(role), (self._wanted.count, self._wanted.padded)
        assert table is not None
        width, label = table.shape[1], [own.model.label]
        if (rows >= 0).all() and count == padded:
            return _rows_of(table, rows)
        dtype = self._dtype or self._promoted(role)
        parts = [table if table.dtype is dtype else sum_of([table], 1, dtype, name, label)]
        sources, starts = np.zeros_like(rows), rows.copy()
        for ids, donors in self._donors(role, np.flatnonzero(rows < 0), width):
            terms = [_rows_of(tensor, places) for _, tensor, places in donors]
            labels = [donor.model.label for donor, _, _ in donors]
            sources[ids], starts[ids] = len(parts), np.arange(len(ids)) * bool(donors)
            parts.append(
                sum_of(terms, 1 / len(terms), dtype, name, labels)
                if donors
                else sum_of([table._replace(shape=(1, width))], 0, dtype, name, label)
            )
        whole = gather(parts, Runs.of(sources, starts * width, width), (count, width))
        if count == padded:
            return whole
        wide = dtypes.F64 if dtype is dtypes.F64 else dtypes.F32
        mean = sum_of([MeanRow((whole,), (width,), wide).tensor], 1, dtype, name, label)
        sources, starts = (np.pad(column, (0, padded - count)) for column in (sources, starts))
        sources[count:] = len(parts)
        return gather([*parts, mean], Runs.of(sources, starts * width, width), (padded, width))

    def _promoted(self, role: str) -> Dtype:
        seen = 0
        for own in self._inputs:
            if name := own.names.get(role):
                seen |= 1 << int(precision.natural(own.model.catalog)[own.model.catalog.rows[name]])
        return dtypes.ALL[dtypes.PROMOTED[seen]] if seen else dtypes.F32

    def _donors(
        self, role: str, missing: Ints, width: int
    ) -> list[tuple[Ints, list[tuple[_Input, Stored, Ints]]]]:
        """The missing ids in groups, each with the rows whose mean it takes."""
        inputs = [*self._inputs, *self._named.values()]
        places = np.full((len(inputs), len(missing)), -1)
        places[: len(self._inputs)] = [own.rows[missing] for own in self._inputs]
        if self._base is not None:
            places[np.ix_(np.arange(len(inputs)) != self._base, places[self._base] >= 0)] = -1
        for column in np.flatnonzero(np.isin(missing, list(self._wanted.overrides))).tolist():
            model, row, _ = self._wanted.overrides[missing[column]]
            places[:, column] = [
                row if model and own is self._named[model] else -1 for own in inputs
            ]
        tables = [own.table(role) for own in inputs]
        for own, table, rows in zip(inputs, tables, places):
            if (rows >= 0).any() and (table is None or table.shape[1] != width):
                raise MismatchError(
                    f"{own.model.label} has no rows of {width:,} to give for {role}"
                )
        patterns, groups = np.unique(places >= 0, axis=1, return_inverse=True)
        found = []
        for number, pattern in enumerate(patterns.T):
            columns = groups.ravel() == number
            donors = zip(inputs, tables, places[:, columns], pattern)
            found.append(
                (missing[columns], [(own, t, rows) for own, t, rows, has in donors if has and t])
            )
        return found


def _rows_of(table: Stored, rows: Ints) -> Stored:
    width = table.shape[1]
    return gather([table], Runs.of(0, rows * width, width), (len(rows), width))


def _is_same(a: Stored, b: Stored) -> bool:
    return a.store is b.store and (a.shape, a.offset) == (b.shape, b.offset)
