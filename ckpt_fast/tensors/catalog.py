"""The tensors of a checkpoint, in columns: what each is and where its bytes lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints, Shape
from ckpt_fast.errors import ArgumentError, FormatError
from ckpt_fast.storage.files import SourceFile

if TYPE_CHECKING:
    import torch

MAX_TENSORS = 1_000_000
_ALIGNMENT = 64


class Expression:
    """A store whose bytes are worked out from other stores, when they are read."""

    stores: list[Store]
    is_stored: ClassVar[bool] = False  # it only puts in order what a checkpoint's files hold

    @property
    def nbytes(self) -> int:
        raise NotImplementedError


Store: TypeAlias = "SourceFile | torch.Tensor | Expression"


class Stored(NamedTuple):
    """One tensor: a run of bytes in a store."""

    shape: Shape
    dtype: Dtype
    store: Store
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8


@dataclass(frozen=True, eq=False)
class Catalog:
    names: list[str]
    shapes: list[Shape]
    dtypes: Ints
    counts: Ints  # elements
    store_ids: Ints
    offsets: Ints  # bytes, within the store
    stores: list[Store]
    metadata: Mapping[str, str] = field(default_factory=dict)
    # Names that share one tensor in memory or in a torch file: {later name: first name}.
    ties: Mapping[str, str] = field(default_factory=dict)
    key: str | None = None  # the dict of a training checkpoint that was asked for, and found

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names))))

    @cached_property
    def sizes(self) -> Ints:
        return self.counts * dtypes.BITS[self.dtypes] // 8

    def dtype(self, row: int) -> Dtype:
        return dtypes.ALL[self.dtypes[row]]

    def shape(self, name: str) -> Shape:
        return self.shapes[self.rows[name]]

    def tensor(self, name: str) -> Stored:
        row = self.rows[name]
        store = self.stores[self.store_ids[row]]
        return Stored(self.shapes[row], self.dtype(row), store, int(self.offsets[row]))

    def owner(self, name: str) -> str:
        """The first of a tensor's names."""
        return self.ties.get(name, name)

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(store, Expression) for store in self.stores)

    @property
    def is_computed(self) -> bool:
        return any(isinstance(own, Expression) and not own.is_stored for own in self.stores)

    def check_files(self) -> None:
        for file in files_under(self.stores):
            file.check()

    def take(self, rows: Sequence[int], names: Sequence[str] | None = None) -> Catalog:
        """Some of the tensors, in a new order and perhaps under new names."""
        old_names = [self.names[row] for row in rows]
        new_names = old_names if names is None else list(names)
        index = np.asarray(rows, dtype=np.int64)
        used, store_ids = np.unique(self.store_ids[index], return_inverse=True)
        owners = map(self.owner, old_names)
        return Catalog(
            new_names,
            [self.shapes[row] for row in rows],
            self.dtypes[index],
            self.counts[index],
            store_ids,
            self.offsets[index],
            [self.stores[store] for store in used.tolist()],
            self.metadata,
            find_ties(new_names, owners) if self.ties else {},
            self.key,
        )

    def select(self, names: Iterable[str]) -> Catalog:
        return self.take([self.rows[name] for name in names])

    def cast(self, dtype: Dtype | None) -> Ints:
        """Each tensor's dtype, if floats are given this one."""
        if dtype is None:
            return self.dtypes
        if (exotic := dtypes.IS_EXOTIC[self.dtypes]).any():
            row = int(exotic.argmax())
            raise ArgumentError(
                f"tensor {self.names[row]!r} is {self.dtype(row).name}, which can be copied but not "
                f"cast to {dtype}"
            )
        return np.where(dtypes.IS_FLOAT[self.dtypes], dtype.code, self.dtypes)

    def with_tensors(self, tensors: Mapping[str, Stored]) -> Catalog:
        """With some tensors replaced or added. They are tied to nothing."""
        if not tensors:
            return self
        return unite([self, catalog_of([(name, *tensor) for name, tensor in tensors.items()])])

    def packed(self, codes: Ints) -> Catalog:
        """The same names and shapes in some dtypes, one after another in a store yet to be named."""
        # An empty tensor takes room too, so that an offset tells which tensor it is in.
        rooms = (self.counts * dtypes.BITS[codes] // 8 // _ALIGNMENT + 1) * _ALIGNMENT
        return Catalog(
            self.names,
            self.shapes,
            codes,
            self.counts,
            store_ids=np.zeros(len(codes), np.int64),
            offsets=rooms.cumsum() - rooms,
            stores=[],
            ties=self.ties,
        )

    @property
    def end(self) -> int:
        """Of the last tensor, within its store."""
        return int(self.offsets[-1] + self.sizes[-1]) if self.names else 0


def catalog_of(
    tensors: Sequence[tuple[str, Shape, Dtype, Store, int]], ties: Mapping[str, str] | None = None
) -> Catalog:
    """From a (name, shape, dtype, store, offset) for each tensor."""
    ids: dict[int, int] = {}
    stores = list({id(tensor[3]): tensor[3] for tensor in tensors}.values())
    columns = [
        (dtype.code, math.prod(shape), ids.setdefault(id(store), len(ids)), offset)
        for _, shape, dtype, store, offset in tensors
    ]
    codes, counts, store_ids, offsets = np.array(columns, dtype=np.int64).reshape(-1, 4).T
    names, shapes = [tensor[0] for tensor in tensors], [tensor[1] for tensor in tensors]
    return Catalog(names, shapes, codes, counts, store_ids, offsets, stores, {}, ties or {})


def find_ties(names: Iterable[str], identities: Iterable[Any]) -> dict[str, str]:
    """{later name: first name} among names with the same identity. None ties with nothing."""
    first: dict[Any, str] = {}
    pairs = (
        (name, first.setdefault(identity, name))
        for name, identity in zip(names, identities)
        if identity is not None
    )
    return {name: owner for name, owner in pairs if name != owner}


def unite(parts: Sequence[Catalog]) -> Catalog:
    """The tensors of all the parts. Of two with one name, the later wins."""
    if len(parts) == 1:
        return parts[0]
    names = [name for part in parts for name in part.names]
    firsts = np.cumsum([0, *(len(part.stores) for part in parts)])
    whole = Catalog(
        names,
        [shape for part in parts for shape in part.shapes],
        np.concatenate([part.dtypes for part in parts]),
        np.concatenate([part.counts for part in parts]),
        np.concatenate([part.store_ids + first for part, first in zip(parts, firsts)]),
        np.concatenate([part.offsets for part in parts]),
        [store for part in parts for store in part.stores],
        {key: value for part in parts for key, value in part.metadata.items()},
        key=next((part.key for part in parts if part.key), None),
    )
    if len(whole.rows) > MAX_TENSORS:
        raise FormatError(f"the checkpoint has more than {MAX_TENSORS:,} tensors, the limit")
    rows = list(whole.rows.values())
    united = whole if len(rows) == len(names) else whole.take(rows)
    if not any(part.ties for part in parts):
        return united
    owners = [(i, part.owner(name)) for i, part in enumerate(parts) for name in part.names]
    return replace(united, ties=find_ties(united.names, (owners[row] for row in rows)))


def everything_under(stores: Iterable[Store]) -> list[Store]:
    """These stores, and all that they are worked out from."""
    found, seen = list(stores), set()
    for store in found:
        if isinstance(store, Expression) and id(store.stores) not in seen:
            seen.add(id(store.stores))  # the results of a sweep share one list
            found += store.stores
    return found


def files_under(stores: Iterable[Store]) -> list[SourceFile]:
    return list({store: 0 for store in everything_under(stores) if isinstance(store, SourceFile)})


def reads_only_files(stores: Iterable[Store]) -> bool:
    return all(isinstance(store, SourceFile | Expression) for store in everything_under(stores))
