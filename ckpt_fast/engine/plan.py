"""A plan makes each of its tensors as a weighted or masked sum of others. Methods write plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Dtype, Floats, Ints
from ckpt_fast.engine import tables
from ckpt_fast.engine.masks import Masks
from ckpt_fast.engine.statistics import Statistics
from ckpt_fast.engine.tables import ABSENT, Records
from ckpt_fast.errors import ArgumentError
from ckpt_fast.tensors.catalog import Catalog, Expression, Store, Stored, catalog_of, find_ties


class Coefficients(NamedTuple):
    """What a solver decides for some float tensors."""

    weights: Floats  # [rows, K]
    op: int | Ints = _cpu.SUM
    masks: Masks | None = None  # for every operation but a plain sum


# By name: [T] for a setting of the whole merge, and [T, N] for one that each model has.
Parameters: TypeAlias = Mapping[str, Records]
# Takes the statistics and the parameters of some tensors.
Solver: TypeAlias = Callable[[Statistics, Parameters], Coefficients]


@dataclass(frozen=True, eq=False)
class Plan(Expression):
    """T tensors of K inputs each. As a store it holds them packed, in their default dtypes."""

    tensors: Catalog  # tied where they are one tensor in every input
    inputs: Records  # [T, K]
    stores: list[Store]
    labels: list[str]  # of the inputs
    roles: Ints  # [T]
    weights: Floats  # [1, K] if all tensors share them, else [T, K]
    # For weights that depend on the data. It is asked about float tensors as their turn comes;
    # `weights` still chooses among the others.
    solver: Solver | None = None
    parameters: Parameters = field(default_factory=dict)
    # An input that is about to be overwritten is first copied, since a curve has other points.
    keeps_inputs: bool = False
    reads_rows: bool = False  # an element depends on others of its row, so none is safe in place
    note: str = ""  # for a preview, where the numbers would not say how the tensors are made

    @property
    def width(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return self.tensors.end

    def weighted(self, weights: Floats) -> Plan:
        tensors = self.tensors
        inert = dtypes.IS_INERT[tensors.dtypes]
        if inert.any():
            scaled = inert & (tensors.counts > 0) & (np.abs(weights.sum(axis=1) - 1) > 1e-12)
            if scaled.any():
                row = int(scaled.argmax())
                raise ArgumentError(
                    f"tensor {tensors.names[row]!r} is {tensors.dtype(row).name}, which can be "
                    "copied but not scaled by weights that do not sum to one"
                )
        return replace(self, weights=weights)

    def catalog(self) -> Catalog:
        return replace(self.tensors, stores=[self], ties=self.ties())

    def inputs_of(self, row: int) -> list[Stored]:
        """Those that a float tensor has."""
        return [
            Stored(self.tensors.shapes[row], dtypes.ALL[code], self.stores[store], offset)
            for offset, store, code in self.inputs[row].tolist()
            if store != ABSENT
        ]

    def prominence(self, rows: Ints) -> Floats:
        """[rows, K] weights to choose an input by, where a solver's own would depend on the data."""
        if "t" in self.parameters:
            return np.column_stack([1 - self.parameters["t"][rows], self.parameters["t"][rows]])
        if "weight" not in self.parameters:
            return np.ones((len(rows), self.width))
        own = self.parameters["weight"][rows]
        # A base is chosen only if no model has any weight.
        base = np.repeat(~own.any(axis=1, keepdims=True), self.width - own.shape[1], axis=1)
        return np.column_stack([base, own])

    def weights_of(self, rows: Ints) -> Floats:
        return self.weights if len(self.weights) == 1 else self.weights[rows]

    def parameters_of(self, rows: Ints) -> Parameters:
        return {name: values[rows] for name, values in self.parameters.items()}

    def take(self, rows: Ints) -> Plan:
        """Some of the tensors, with only the stores that they use."""
        inputs = self.inputs[rows]
        present = inputs["store"] != ABSENT
        used, inputs["store"][present] = np.unique(inputs["store"][present], return_inverse=True)
        tensors = replace(self.tensors, stores=[self]).take(rows.tolist())
        return replace(
            self,
            tensors=tensors.packed(tensors.dtypes),
            inputs=inputs,
            stores=[self.stores[number] for number in used.tolist()],
            roles=self.roles[rows],
            weights=self.weights_of(rows),
            parameters=self.parameters_of(rows),
        )

    def ties(self) -> Mapping[str, str]:
        """The inputs' ties, less those whose two names are given different settings."""
        tensors, settings = self.tensors, (self.weights, *self.parameters.values())
        if not tensors.ties or (len(self.weights) == 1 and not self.parameters):
            return tensors.ties
        tied = sorted({*tensors.ties, *tensors.ties.values()}, key=tensors.rows.__getitem__)
        identities = (
            (
                tensors.owner(name),
                *(own[tensors.rows[name] % len(own)].tobytes() for own in settings),
            )
            for name in tied
        )
        return find_ties(tied, identities)


def line_up(
    tensors: Catalog, inputs: Sequence[Catalog], rows: Sequence[Ints], labels: Sequence[str]
) -> Plan:
    """The mean that gives `tensors` from `rows` of each input, -1 where it has none."""
    stores: list[Store] = []
    operands = tables.operands(np.full((len(tensors), len(inputs)), ABSENT), 0, _cpu.BYTES)
    for column, (catalog, row) in enumerate(zip(inputs, rows)):
        present = np.flatnonzero(row >= 0)
        operands[present, column] = tables.operands_of(catalog, len(stores))[row[present]]
        stores += catalog.stores
    roles, weights = np.full(len(tensors), _cpu.WEIGHT), np.full((1, len(inputs)), 1 / len(inputs))
    return Plan(tensors.packed(tensors.dtypes), operands, stores, list(labels), roles, weights)


def copy_plan(catalog: Catalog, label: str, codes: Ints | None = None) -> Plan:
    """One checkpoint as it stands, or cast."""
    return Plan(
        catalog.packed(catalog.dtypes if codes is None else codes),
        tables.operands_of(catalog)[:, None],
        catalog.stores,
        [label],
        roles=np.full(len(catalog), _cpu.WEIGHT),
        weights=np.ones((1, 1)),
    )


def sum_of(
    terms: Sequence[Stored],
    weight: float | Sequence[float],
    dtype: Dtype,
    name: str,
    labels: list[str],
) -> Stored:
    """Some float tensors of one shape, added up with a weight for each, or one for all."""
    inputs = [catalog_of([(name, *term)]) for term in terms]
    tensors = replace(inputs[0], dtypes=np.array([dtype.code]))
    plan = line_up(tensors, inputs, [np.zeros(1, np.int64)] * len(terms), labels)
    return plan.weighted(np.full((1, len(terms)), weight, float)).catalog().tensor(name)
