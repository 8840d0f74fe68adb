"""DeepSpeed's ZeRO checkpoints, whose fp32 weights lie flat across the ranks' optimizer files.

The moments beside them are never read.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ckpt_fast.caches import collection_paused
from ckpt_fast.dtypes import Shape
from ckpt_fast.errors import FormatError, MissingFileError
from ckpt_fast.formats.assembly import Assembly, Piece
from ckpt_fast.formats.pickles import Pickled, sequence
from ckpt_fast.formats.torch_archives import Archive, understood
from ckpt_fast.formats.torch_tensors import one_rank_alone, plain_view, tensor_in
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.tensors.catalog import Catalog, Stored


def key_of_lone_file(content: Any, label: object) -> str | None:
    """For one of DeepSpeed's files, the dict of its weights; or an error, if they are not whole."""
    if not isinstance(content, Mapping) or "ds_version" not in content:
        return None
    module = content.get("module") or {}
    shapes = {
        name: own for group in content.get("param_shapes") or () for name, own in group.items()
    }
    if not module or any(
        name in module and module[name].shape != sequence(shapes[name]) for name in shapes
    ):
        raise one_rank_alone(label)
    return "module"


class _Flat:
    """Vectors, one after another."""

    def __init__(self, vectors: Sequence[Stored]) -> None:
        self._vectors = vectors
        self._starts = [0, *itertools.accumulate(math.prod(own.shape) for own in vectors)]
        self.size = self._starts[-1]

    def pieces(self, start: int, count: int, corner: int = 0) -> list[Piece]:
        found, end = [], start + count
        for number in range(bisect.bisect(self._starts, start) - 1, len(self._vectors)):
            first, last = max(start, self._starts[number]), min(end, self._starts[number + 1])
            if first >= end:
                break
            _, dtype, store, offset = self._vectors[number]
            offset += (first - self._starts[number]) * dtype.bits // 8
            found.append(
                Piece((corner + first - start,), Stored((last - first,), dtype, store, offset))
            )
        return found or [Piece((0,), self._vectors[0]._replace(shape=(0,)))]


def _stored(node: Any, name: str, file: object) -> Stored:
    return plain_view(tensor_in(node), name, file).stored()


@collection_paused()
def read(
    models: Sequence[SourceFile], optimizers: Sequence[SourceFile], label: object
) -> Catalog | None:
    """From each kind of file, in the order of their ranks; None if these are not ZeRO's."""
    with understood(label, "a ZeRO checkpoint"):
        model = Archive(models[0]).content
        if unknown := [key for key in model if "autoep" in key and model[key]] + ["experts"] * bool(
            model.get("num_experts")
        ):
            raise FormatError(f"{label} has {unknown[0]}, and expert parallelism is not supported")
        groups = []
        for file in optimizers:
            state = Archive(file).content["optimizer_state_dict"]
            if "zero_stage" not in state:
                return None
            stage, count = state["zero_stage"], state["partition_count"]
            stage = stage.args[0] if isinstance(stage, Pickled) else stage
            flats = state["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
            groups.append([_stored(own, "a partition", file) for own in flats])
            if len(groups) == 1:
                paddings = state.get("param_alignment_paddings")
        ranks = max(count) if isinstance(count, list) else count
        frozen = {
            name: sequence(own) for name, own in (model.get("frozen_param_shapes") or {}).items()
        }
        if ranks != len(optimizers) or (stage == 3 and frozen and ranks != len(models)):
            held = len(optimizers) if ranks != len(optimizers) else len(models)
            raise MissingFileError(
                f"{label} was saved by {ranks} ranks, but has the files of {held}"
            )
        shapes = [
            {name: sequence(own) for name, own in group.items()} for group in model["param_shapes"]
        ]
        assembly = Assembly(label)
        for name in filter(model["module"].__contains__, model["buffer_names"]):
            assembly.add_whole(name, _stored(model["module"][name], name, models[0]))
        if stage == 3:
            _add_frozen(assembly, frozen, models if frozen else [])
            fits = _add_interleaved(assembly, shapes, groups)
        else:
            for name in frozen:
                assembly.add_whole(
                    name, _stored(model["frozen_param_fragments"][name], name, models[0])
                )
            fits = _add_consecutive(assembly, shapes, groups, paddings)
        if not fits:
            raise FormatError(
                f"the partitions in {label} are not of the size that its parameters need"
            )
        return assembly.catalog(model.get("shared_params"))


def _add_consecutive(
    assembly: Assembly, shapes: list[dict[str, Shape]], groups: list[list[Stored]], paddings: Any
) -> bool:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank a part of that."""
    unit = 2 * len(groups)
    for number, group in enumerate(shapes):
        flat, start = _Flat([own[number] for own in groups]), 0
        for place, (name, shape) in enumerate(group.items()):
            assembly.add(name, (count := math.prod(shape),), flat.pieces(start, count), shape)
            start += count + (paddings[number][place] if paddings else 0)
        if -(-start // unit) != -(-flat.size // unit):
            return False
    return True


def _add_split(assembly: Assembly, name: str, shape: Shape, flats: list[_Flat], start: int) -> int:
    """Stage 3 gives each rank an equal part of each parameter, padded. Returns that part's size."""
    count = math.prod(shape)
    each = -(-count // len(flats))
    corners = range(0, count, each) if count else [0]
    pieces = [
        own
        for flat, at in zip(flats, corners)
        for own in flat.pieces(start, min(each, count - at), at)
    ]
    assembly.add(name, (count,), pieces, shape)
    return each


def _add_interleaved(
    assembly: Assembly, shapes: list[dict[str, Shape]], groups: list[list[Stored]]
) -> bool:
    flats, start = [*map(_Flat, groups)], 0
    for name, shape in (entry for group in shapes for entry in group.items()):
        start += _add_split(assembly, name, shape, flats, start)
    return all(flat.size == start for flat in flats)


def _add_frozen(assembly: Assembly, shapes: dict[str, Shape], models: Sequence[SourceFile]) -> None:
    flats: dict[str, list[_Flat]] = {name: [] for name in shapes}
    for file in models:
        for name, node in Archive(file).content["frozen_param_fragments"].items():
            flats[name].append(_Flat([_stored(node, name, file)]))
    for name, shape in shapes.items():
        _add_split(assembly, name, shape, flats[name], 0)
