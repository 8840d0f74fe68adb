"""Blend and Batch: results that are described, and computed only when a sink is chosen."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ckpt_fast.dtypes import Dtype, DtypeLike, Floats, float_dtype
from ckpt_fast.engine.plan import Plan
from ckpt_fast.engine.settings import DEFAULT_MEMORY, DeviceLike, Route, Settings
from ckpt_fast.errors import ArgumentError
from ckpt_fast.models.alignment import Alignment
from ckpt_fast.sinks import loading, saving, targets
from ckpt_fast.sinks.outputs import Model, Output, Request, lay_out
from ckpt_fast.sinks.saving import ByteProgress
from ckpt_fast.sizes import parse_size
from ckpt_fast.storage.files import PathLike

if TYPE_CHECKING:
    import torch

DEFAULT_SHARD_SIZE = "5GB"


class Blend:
    """A model that is made from others. Nothing is read until it is asked for."""

    def __init__(self, model: Model, notes: Sequence[str] = ()) -> None:
        self.model = model
        self.notes = list(notes)  # what was renamed, kept, left out or in conflict

    @classmethod
    def weighted(
        cls, alignment: Alignment, weights: Floats, /, keeps_inputs: bool = False, **recipe: Any
    ) -> Blend:
        plan = Plan(alignment.layout, weights)
        return cls(
            Model(
                (plan,),
                alignment.template,
                {**alignment.recipe, **recipe},
                keeps_inputs=keeps_inputs,
            ),
            alignment.notes,
        )

    def __repr__(self) -> str:
        tensors = sum(len(plan.layout) for plan in self.model.plans)
        return f"Blend({self.model.recipe['method']}, {tensors} tensors)"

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
        self, target: targets.Target, *, check_finite: bool = True, route: Route = "auto"
    ) -> None:
        """Overwrite the tensors of a module or dict, in their own dtypes and on their devices."""
        if self.model.review:
            self.model.review(targets.main_dtype(target))
        settings = Settings(check_finite, route=route)
        model = self.model
        targets.write_into(
            model.plans, target, model.template.ties_head, settings, keeps_inputs=model.keeps_inputs
        )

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

    def request(
        self, path: PathLike, dtype: DtypeLike | None, max_shard_size: int | str
    ) -> Request:
        return Request(self.model, path, self.output_dtype(dtype), parse_size(max_shard_size))

    def output_dtype(self, dtype: DtypeLike | None) -> Dtype | None:
        chosen = self.model.dtype if dtype is None else float_dtype(dtype)
        if self.model.review:
            self.model.review(chosen)
        return chosen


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
        models = [(blend.model.plans, blend.output_dtype(dtype)) for blend in self]
        return loading.state_dicts(models, Settings(check_finite, device, route))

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
        if outputs := self.outputs(paths, dtype, max_shard_size):
            saving.save(outputs, settings, overwrite, progress, executor)

    def outputs(
        self, paths: Sequence[PathLike], dtype: DtypeLike | None, max_shard_size: int | str
    ) -> list[Output]:
        if isinstance(paths, str | os.PathLike) or len(paths) != len(self):
            raise ArgumentError(f"give a list of {len(self)} paths, one for each blend")
        return lay_out(
            blend.request(path, dtype, max_shard_size) for blend, path in zip(self, paths)
        )
