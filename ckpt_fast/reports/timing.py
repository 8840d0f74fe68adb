"""Times ckpt_fast beside the plain path, on a user's own checkpoints."""

from __future__ import annotations

import os
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpt_fast.dropin.interpolate import bspline_interpolate_states
from ckpt_fast.dtypes import ALL, IS_FLOAT, Dtype
from ckpt_fast.engine.reading import load_tensors
from ckpt_fast.errors import ArgumentError, WorkerError
from ckpt_fast.formats.sources import local_path
from ckpt_fast.methods.curve import fit
from ckpt_fast.models.alignment import align_exactly
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import kind_of

if TYPE_CHECKING:
    import torch

_PATIENCE_SECONDS = 10  # a path that takes longer is not repeated


class Timing(NamedTuple):
    name: str
    first_seconds: float
    seconds: float  # the median of the later calls
    gigabytes_per_second: float  # of anchors that have weight, and result
    peak_bytes: int
    error: float  # the largest difference from a float64 result


def peak_memory() -> int:
    """This process's peak resident bytes, mapped file pages among them."""
    if sys.platform == "linux":  # where getrusage would also count the parent's, from before exec
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compare(
    sources: Sequence[str], order: int, t: float, dtype: Dtype | None, repeats: int
) -> list[Timing]:
    """Each path runs in a new process, so that its first call and its memory are its own."""
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    paths = [str(local_path(source)) for source in sources]
    plan = align_exactly(paths)
    if len(paths) < 2 or not 0 <= t <= 1 or not IS_FLOAT[plan.tensors.dtypes].any():
        raise ArgumentError(
            "a comparison needs two or more checkpoints with floats, and t from 0 to 1"
        )
    at = [index / (len(paths) - 1) for index in range(len(paths))]
    weights = fit(at, order, len(paths)).weights(t)
    dtype = (
        dtype
        or ALL[plan.tensors.dtypes[(plan.tensors.counts * IS_FLOAT[plan.tensors.dtypes]).argmax()]]
    )
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the plain path's best setting
    timings = []
    for name in ("ckpt_fast", "plain"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                timings.append(
                    process.submit(
                        _time, name, paths, at, order, t, weights, dtype, repeats
                    ).result()
                )
            except BrokenExecutor:
                raise WorkerError(
                    f"the {name} path was killed, probably for lack of memory"
                ) from None
    return timings


def _time(
    name: str,
    paths: list[str],
    at: list[float],
    order: int,
    t: float,
    weights: list[float],
    dtype: Dtype,
    repeats: int,
) -> Timing:
    from ckpt_fast import reference

    anchors, target = [Checkpoint(path) for path in paths], dtype.to_torch()
    read = [(anchor, weight) for anchor, weight in zip(anchors, weights) if weight]

    def run() -> dict[str, torch.Tensor]:
        if name == "ckpt_fast":
            return bspline_interpolate_states(paths, t, at, "cpu", target, order)
        if order == 1 and len(read) == 2 and all(min(_bits(anchor)) > 8 for anchor, _ in read):
            (a, _), (b, weight) = read
            return reference.plain_lerp(_load_plainly(a), _load_plainly(b), weight, target)
        return reference.bspline_interpolate_states(
            [*map(_load_plainly, anchors)], t, at, "cpu", target, order
        )

    seconds: list[float] = []
    while len(seconds) <= repeats and sum(seconds[:1]) < _PATIENCE_SECONDS:
        result, start = {}, time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    peak, typical = peak_memory(), statistics.median(seconds[1:] or seconds)
    moved = sum(anchor.nbytes for anchor, _ in read) + sum(
        tensor.nbytes for tensor in result.values()
    )
    error = 0.0
    for key, tensor in result.items():
        if tensor.is_floating_point() and tensor.numel():
            exact = reference.blend(
                [{key: anchor[key]} for anchor, _ in read], [w for _, w in read]
            )[key]
            error = max(error, float((tensor.double() - exact).nan_to_num(0, 0, 0).abs().max()))
    return Timing(name, seconds[0], typical, moved / typical / 1e9, peak, error)


def _bits(anchor: Checkpoint) -> list[int]:
    return [ALL[code].bits for code in set(anchor.catalog.dtypes.tolist()) if IS_FLOAT[code]]


def _load_plainly(anchor: Checkpoint) -> dict[str, Any]:
    """With safetensors itself where it can; it knows nothing of torch files or components."""
    from safetensors.torch import load_file

    files = [file for file in anchor.origin.files if kind_of(file) != "index"]
    if any(kind_of(file) != "safetensors" for file in files) or any(anchor.origin.stems):
        return load_tensors(anchor.catalog)
    return {name: tensor for file in files for name, tensor in load_file(file.path).items()}
