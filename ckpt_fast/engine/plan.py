"""A plan says what each output tensor is made of. Methods write plans; sinks carry them out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ckpt_fast import _cpu, dtypes
from ckpt_fast.dtypes import Dtype, Floats, Ints, Shape
from ckpt_fast.engine import tables
from ckpt_fast.engine.tables import ABSENT, Records
from ckpt_fast.errors import ArgumentError
from ckpt_fast.models.roles import roles_of
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Store, catalog_of, files_under, find_ties, leaves

if TYPE_CHECKING:
    from ckpt_fast.engine.statistics import Statistics


@dataclass(frozen=True, eq=False)
class Layout:
    """T output tensors, each lined up with its K inputs."""

    names: list[str]
    shapes: list[Shape]
    dtypes: Ints  # [T], what each is written as by default
    lengths: Ints  # [T], elements of a float tensor, bytes of any other
    inputs: Records  # [T, K]
    # The first `blended` elements come from the inputs, and the rest are copied from `kept`.
    blended: Ints
    kept: Records
    stores: list[Store]
    labels: list[str]  # of the K inputs, and then of the model that `kept` is from
    files: list[SourceFile]  # must not change while the plan is in use
    # Names that are one tensor in every input, and so in the output: {later name: first name}.
    ties: Mapping[str, str]
    roles: Ints  # [T]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def width(self) -> int:
        return int(self.inputs.shape[1])

    def reads_only_files(self) -> bool:
        return all(isinstance(leaf, SourceFile) for leaf in leaves(self.stores))

    def output_dtypes(self, dtype: Dtype | None) -> Ints:
        if dtype is None:
            return self.dtypes
        for row in np.flatnonzero(dtypes.IS_EXOTIC[self.dtypes])[:1]:
            raise ArgumentError(
                f"tensor {self.names[row]!r} is {dtypes.ALL[self.dtypes[row]].name}, which can be "
                f"copied but not cast to {dtype}"
            )
        return np.where(dtypes.IS_FLOAT[self.dtypes], dtype.code, self.dtypes)

    def output_sizes(self, codes: Ints) -> Ints:
        return self.lengths * tables.ITEM_SIZE[np.minimum(codes, _cpu.BYTES)]

    def take(self, rows: Ints) -> Layout:
        """Some of the tensors, with only the stores that they use and no ties."""
        inputs, kept = self.inputs[rows], self.kept[rows]
        used = np.setdiff1d(np.append(inputs["store"], kept["store"]), [ABSENT])
        for operands in (inputs, kept):
            present = operands["store"] != ABSENT
            operands["store"][present] = np.searchsorted(used, operands["store"][present])
        stores = [self.stores[number] for number in used.tolist()]
        names, shapes = (
            [column[row] for row in rows.tolist()] for column in (self.names, self.shapes)
        )
        columns = self.dtypes[rows], self.lengths[rows], inputs, self.blended[rows], kept
        return Layout(
            names, shapes, *columns, stores, self.labels, files_under(stores), {}, self.roles[rows]
        )

    def inputs_of(self, row: int) -> Catalog:
        """The bytes of each input that one tensor is made from."""
        operands = [*self.inputs[row].tolist(), self.kept[row].tolist()]
        counts = [self.blended[row]] * self.width + [self.lengths[row]]
        return catalog_of(
            [
                (
                    str(column),
                    (int(count * tables.ITEM_SIZE[code]),),
                    dtypes.U8,
                    self.stores[store],
                    offset,
                )
                for column, ((offset, store, code), count) in enumerate(zip(operands, counts))
                if store != ABSENT
            ]
        )

    def check_files(self) -> None:
        for file in self.files:
            file.check()


def line_up(
    model: Catalog,
    inputs: Sequence[Catalog],
    rows: Sequence[Ints],
    labels: Sequence[str],
    blended: Ints | None = None,
    default_dtypes: Sequence[Ints] | None = None,
    has_roles: bool = True,
) -> Layout:
    """The layout that gives `model`'s tensors from `rows` of each input, -1 where it has none.

    Where `blended` is less than a tensor's length, the rest of it is copied from `model`.
    `default_dtypes` stands in for the inputs' own when the output's are worked out.
    """
    lengths = tables.lengths(model)
    blended = lengths if blended is None else blended
    keeps = blended < lengths
    stores = list(model.stores) if keeps.any() else []
    kept = tables.operands(np.where(keeps, model.store_ids, ABSENT), model.offsets, model.dtypes)
    operands = tables.operands(np.full((len(model), len(inputs)), ABSENT), 0, _cpu.BYTES)
    seen = np.zeros(len(model), np.int64)  # a bit for each float dtype among a tensor's inputs
    for column, (catalog, row) in enumerate(zip(inputs, rows)):
        present = np.flatnonzero((row >= 0) & ((blended > 0) | ~keeps))
        operands[present, column] = tables.operands_of(catalog, len(stores))[row[present]]
        stores += catalog.stores
        own = (default_dtypes[column] if default_dtypes else catalog.dtypes)[row[present]]
        seen[present] |= np.where(dtypes.IS_FLOAT[own], 1 << own, 0)
    codes = np.where(seen > 0, dtypes.PROMOTED[seen], model.dtypes)
    ties = _common_ties(model, inputs, rows, keeps)
    roles = roles_of(model.names) if has_roles else np.full(len(model), _cpu.WEIGHT)
    parts = model.names, model.shapes, codes, lengths, operands, blended, kept
    return Layout(*parts, stores, list(labels), files_under(stores), ties, roles)


def _common_ties(
    model: Catalog, inputs: Sequence[Catalog], rows: Sequence[Ints], keeps: Records
) -> dict[str, str]:
    if not model.ties and not any(catalog.ties for catalog in inputs):
        return {}
    own_rows = np.where(keeps, np.arange(len(model)), -1)
    owners = []
    for catalog, row in zip([*inputs, model], [*rows, own_rows]):
        owner = np.append(np.arange(len(catalog)), -1)
        for alias, first in catalog.ties.items():
            owner[catalog.rows[alias]] = catalog.rows[first]
        owners.append(owner[row].tolist())
    return find_ties(model.names, zip(*owners))


def layout_of(catalog: Catalog, label: str) -> Layout:
    """One checkpoint as it stands."""
    return line_up(catalog, [catalog], [np.arange(len(catalog))], [label], has_roles=False)


class Coefficients(NamedTuple):
    """What a solver decides for some float tensors."""

    weights: Floats  # [rows, K]
    op: int | Ints = _cpu.SUM
    masks: Records | None = None  # [rows, K], for the sparse operations


# By name: [T] for a setting of the whole merge, and [T, N] for one that each model has.
Parameters: TypeAlias = Mapping[str, Records]
# Takes the statistics and the parameters of some tensors.
Solver: TypeAlias = "Callable[[Statistics, Parameters], Coefficients]"


@dataclass(frozen=True, eq=False)
class Plan:
    layout: Layout
    weights: Floats  # [1, K] if all tensors share them, else [T, K]
    # For weights that depend on the data. It is asked about float tensors as their turn comes;
    # `weights` still chooses among the others.
    solver: Solver | None = None
    parameters: Parameters = field(default_factory=dict)

    def __post_init__(self) -> None:
        layout = self.layout
        inert = ~(dtypes.IS_FLOAT | dtypes.IS_INTEGER)[layout.dtypes] & (layout.blended > 0)
        if inert.any():
            for row in np.flatnonzero(inert & (np.abs(self.weights.sum(axis=1) - 1) > 1e-12))[:1]:
                raise ArgumentError(
                    f"tensor {layout.names[row]!r} is {dtypes.ALL[layout.dtypes[row]].name}, which "
                    "can be copied but not scaled by weights that do not sum to one"
                )

    def prominence(self, rows: Ints) -> Floats:
        """[rows, K] weights to choose an input by, where a solver's own would depend on the data."""
        if "t" in self.parameters:
            return np.column_stack([1 - self.parameters["t"][rows], self.parameters["t"][rows]])
        if "weight" not in self.parameters:
            return np.ones((len(rows), self.layout.width))
        own = self.parameters["weight"][rows]
        # A base is chosen only if no model has any weight.
        base = np.repeat(~own.any(axis=1, keepdims=True), self.layout.width - own.shape[1], axis=1)
        return np.column_stack([base, own])

    def parameters_of(self, rows: Ints) -> Parameters:
        return {name: values[rows] for name, values in self.parameters.items()}

    def take(self, rows: Ints) -> Plan:
        weights = self.weights if len(self.weights) == 1 else self.weights[rows]
        return Plan(self.layout.take(rows), weights, self.solver, self.parameters_of(rows))

    def settings_of(self, row: int) -> tuple[float, ...]:
        """The weights and parameters of one tensor, to compare with another's."""
        settings = (self.weights, *self.parameters.values())
        return tuple(
            np.concatenate([np.ravel(t[row if len(t) > 1 else 0]) for t in settings]).tolist()
        )

    def ties(self) -> Mapping[str, str]:
        """The layout's ties, less those whose two names are given different settings."""
        ties = self.layout.ties
        if not ties or (len(self.weights) == 1 and not self.parameters):
            return ties
        tied = {*ties, *ties.values()}
        identities = (
            (ties.get(name, name), self.settings_of(row)) if name in tied else None
            for row, name in enumerate(self.layout.names)
        )
        return find_ties(self.layout.names, identities)


def copy_plan(catalog: Catalog, label: str) -> Plan:
    return Plan(layout_of(catalog, label), np.ones((1, 1)))
