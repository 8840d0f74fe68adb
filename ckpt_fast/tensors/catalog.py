"""The tensors of a checkpoint, in columns: what each is and where its bytes lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, Ints, Shape
from ckpt_fast.errors import FormatError
from ckpt_fast.storage.files import SourceFile

if TYPE_CHECKING:
    import torch

MAX_TENSORS = 1_000_000


class Computed:
    """A tensor that is worked out piece by piece when it is read, and never held whole."""

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    @property
    def sources(self) -> Sequence[Store]:
        """What it is computed from."""
        raise NotImplementedError

    @property
    def stored_bytes(self) -> int:
        """How much is read to compute all of it."""
        raise NotImplementedError

    def fill(self, out: NDArray[np.uint8], offset: int, strict: bool) -> None:
        """Write the bytes from `offset` on to `out`. Both cover whole elements.

        With `strict`, a value that overflows here is an error, as it would be in a result.
        """
        raise NotImplementedError


Store: TypeAlias = "SourceFile | torch.Tensor | Computed"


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

    def check_files(self) -> None:
        for file in files_under(self.stores):
            file.check()

    def take(self, rows: Sequence[int], names: Sequence[str] | None = None) -> Catalog:
        """Some of the tensors, in a new order and perhaps under new names."""
        old_names = [self.names[row] for row in rows]
        new_names = old_names if names is None else list(names)
        index = np.asarray(rows, dtype=np.int64)
        used, store_ids = np.unique(self.store_ids[index], return_inverse=True)
        owners = (self.ties.get(name, name) for name in old_names)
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

    def with_computed(self, computed: Mapping[str, tuple[Computed, Dtype]]) -> Catalog:
        """The same names and shapes, with some tensors replaced by computed ones."""
        rows = [self.rows[name] for name in computed]
        codes, store_ids, offsets = self.dtypes.copy(), self.store_ids.copy(), self.offsets.copy()
        codes[rows] = [dtype.code for _, dtype in computed.values()]
        store_ids[rows] = len(self.stores) + np.arange(len(rows))
        offsets[rows] = 0
        stores = [*self.stores, *(store for store, _ in computed.values())]
        ties = {
            alias: first
            for alias, first in self.ties.items()
            if alias not in computed and first not in computed
        }
        return replace(
            self, dtypes=codes, store_ids=store_ids, offsets=offsets, stores=stores, ties=ties
        )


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
    owners = [(i, part.ties.get(name, name)) for i, part in enumerate(parts) for name in part.names]
    return replace(united, ties=find_ties(united.names, (owners[row] for row in rows)))


def leaves(stores: Iterable[Store]) -> Iterator[Store]:
    """The files and tensors that these stores are, or are computed from."""
    for store in stores:
        if isinstance(store, Computed):
            yield from leaves(store.sources)
        else:
            yield store


def files_under(stores: Iterable[Store]) -> list[SourceFile]:
    return list(dict.fromkeys(leaf for leaf in leaves(stores) if isinstance(leaf, SourceFile)))
