"""Blend and Batch: results that are described, and computed only when a sink is chosen."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckpt_fast import dtypes
from ckpt_fast.dtypes import Dtype, DtypeLike, float_dtype
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.settings import DEFAULT_MEMORY, DeviceLike, Route, Settings
from ckpt_fast.errors import ArgumentError, counted, listing, warn
from ckpt_fast.formats.state_dicts import identity
from ckpt_fast.models.alignment import Alignment
from ckpt_fast.models.closing import Result
from ckpt_fast.sinks import loading, local_parts, placing, saving, targets
from ckpt_fast.sinks.outputs import lay_out
from ckpt_fast.sinks.saving import ByteProgress
from ckpt_fast.sizes import parse_size
from ckpt_fast.storage.files import PathLike

if TYPE_CHECKING:
    import torch

DEFAULT_SHARD_SIZE = "5GB"


class Blend(Result):
    """A model that is made from others, and a source for more. Nothing is read until it is asked for."""

    # How it last went into a target, and what decided that.
    _placed: tuple[object, placing.Placement] | None = None

    @classmethod
    def of(cls, alignment: Alignment, plan: Plan, /, **recipe: Any) -> Blend:
        tensors = alignment.result(plan)
        return cls(tensors, alignment.model, {**alignment.recipe, **recipe}, alignment.notes)

    def __repr__(self) -> str:
        return f"Blend({self.recipe['method']}, {len(self.tensors)} tensors)"

    def state_dict(
        self,
        dtype: DtypeLike | None = None,
        device: DeviceLike = "cpu",
        *,
        check_finite: bool = True,
        route: Route = "auto",
    ) -> dict[str, torch.Tensor]:
        """New tensors that own their memory. `dtype` applies to floats; None keeps theirs."""
        return Batch([self]).state_dicts(dtype, device, check_finite=check_finite, route=route)[0]

    def into(
        self, target: placing.Target, *, check_finite: bool = True, route: Route = "auto"
    ) -> None:
        """Overwrite the tensors of a module or dict, in their own dtypes and on their devices."""
        settings, tensors = Settings(check_finite, route=route), placing.tensors_of(target)
        placed = self._placed
        if placed is None or placed[0] != _form_of(target, tensors, placed[1]):
            placement = placing.place(self.tensors, target, self.model)
            self._review_target(target, tensors, placement)
            self._placed = placed = _form_of(target, tensors, placement), placement
        targets.write_into(placed[1], tensors, settings)

    def _review_target(
        self, target: Any, tensors: Mapping[str, torch.Tensor], placement: placing.Placement
    ) -> None:
        written = [tensors[name] for name in placement.names]
        if floats := [tensor for tensor in written if tensor.is_floating_point()]:
            self.review(dtypes.from_torch(max(floats, key=lambda tensor: tensor.numel()).dtype))
        if hasattr(target, "named_parameters"):
            ids = set(map(id, written))
            left = [name for name, own in target.named_parameters() if id(own) not in ids]
            if left := [*left, *placement.unfilled]:
                count = counted(len(left), "parameter")
                warn(f"left {count} of the target unchanged:{listing(left, 5)}")

    def save(
        self,
        path: PathLike,
        dtype: DtypeLike | None = None,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        """Write a model directory, or one file if `path` has a suffix such as `.safetensors`.

        The output appears whole or not at all. The options are those of `Batch.save`.
        """
        Batch([self]).save([path], dtype, max_shard_size, overwrite, **options)


def _form_of(
    target: Any, tensors: Mapping[str, torch.Tensor], placement: placing.Placement
) -> object:
    used = (
        identity(local_parts.local(tensors[name])) for name in placement.names if name in tensors
    )
    return type(target), list(tensors), list(used)


class Batch(Sequence[Blend]):
    """Blends that are computed together, so that an input they share is read once."""

    def __init__(self, blends: Iterable[Blend]) -> None:
        self._blends = list(blends)
        if not all(isinstance(blend, Blend) for blend in self._blends):
            raise ArgumentError("a Batch is made from a list of Blends")

    def __len__(self) -> int:
        return len(self._blends)

    def __iter__(self) -> Iterator[Blend]:
        return iter(self._blends)

    def __getitem__(self, index: Any) -> Any:
        return Batch(self._blends[index]) if isinstance(index, slice) else self._blends[index]

    def __repr__(self) -> str:
        return f"Batch({len(self)} blends)"

    def state_dicts(
        self,
        dtype: DtypeLike | None = None,
        device: DeviceLike = "cpu",
        *,
        check_finite: bool = True,
        route: Route = "auto",
    ) -> list[dict[str, torch.Tensor]]:
        asked: Dtype | None = None if dtype is None else float_dtype(dtype)
        results = []
        for blend in self:
            blend.review(asked or blend.dtype)
            codes = blend.output_dtypes(asked or blend.dtype, sparing=asked is None)
            results.append(blend.as_in_memory(codes))
        return loading.state_dicts(results, Settings(check_finite, device, route))

    def save(
        self,
        paths: Sequence[PathLike],
        dtype: DtypeLike | None = None,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        overwrite: bool = False,
        *,
        check_finite: bool = True,
        device: DeviceLike = "cpu",
        route: Route = "auto",
        memory: int | str = DEFAULT_MEMORY,
        executor: Any = None,
        progress: ByteProgress | None = None,
    ) -> None:
        """Write each blend to its path. After a kill, the same call redoes only unfinished shards.

        `executor` is a concurrent.futures.Executor or a Dask client, to spread shards over workers.
        `progress` is called with the bytes written and the total.
        """
        settings = Settings(check_finite, device, route, memory=parse_size(memory))
        if isinstance(paths, str | os.PathLike) or len(paths) != len(self):
            raise ArgumentError(f"give a list of {len(self)} paths, one for each blend")
        if outputs := lay_out((own, path, dtype, max_shard_size) for own, path in zip(self, paths)):
            saving.save(outputs, settings, overwrite, progress, executor)
