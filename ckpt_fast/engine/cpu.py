"""Runs job tables on the CPU, staging whatever native code cannot address."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Ints
from ckpt_fast.engine import memory, tables
from ckpt_fast.engine.settings import Settings, isa
from ckpt_fast.engine.tables import (
    ITEM_SIZE,
    AnyStore,
    Bytes,
    Derived,
    Drained,
    Fault,
    Filled,
    OutputFile,
    Product,
    Progress,
    Records,
    Work,
    decode_fault,
    first_fault,
)
from ckpt_fast.engine.windows import windows, work_of
from ckpt_fast.errors import ChangedError, file_errors
from ckpt_fast.formats.state_dicts import is_plain
from ckpt_fast.storage.fetching import Fetcher
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.remote import RemoteFile

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

_NOTHING = np.empty(0, np.uint8)


class Host:
    """Some stores as the CPU sees them.

    One that native code cannot address is staged: copied through a buffer, a window at a time. The
    buffers for reading and for writing are numbered as two further stores.
    """

    def __init__(self, stores: Sequence[AnyStore], settings: Settings) -> None:
        self.stores, self.settings = list(stores), settings
        self._files: list[tuple[int, bytes, bool]] = []
        self._staged = np.zeros(len(stores), dtype=bool)
        self._buffers = [_NOTHING] * 2
        self._inner: dict[int, tuple[Host, Work]] = {}  # for each derived store
        addresses, sizes = [0] * (len(stores) + 2), [0] * (len(stores) + 2)
        to_map, products = {}, {}
        for index, store in enumerate(stores):
            if type(store) is RemoteFile:
                sizes[index], self._staged[index] = store.size, True
            elif isinstance(store, tuple):
                sizes[index] = store.size
                if isinstance(store, SourceFile) and _is_mapped(store, settings):
                    to_map[index] = store
                else:
                    self._files.append((index, os.fsencode(store.path), type(store) is OutputFile))
            elif type(store) is np.ndarray:
                if store.size:
                    addresses[index], sizes[index] = store.ctypes.data, store.nbytes
            elif type(store) is Product:
                products[index] = store.extent(store.factors.ctypes.data)
            elif type(store) is Derived:
                inner = Host([*store.work.stores, _NOTHING], settings)
                self._inner[index] = inner, store.work
                sizes[index], self._staged[index] = store.nbytes, inner.stages_any
            else:
                addresses[index], sizes[index] = host_address(store), store.nbytes
                if not addresses[index] and sizes[index]:
                    self._staged[index] = True
        self.stages_any: bool = bool(self._staged.any())
        self._mappings = memory.map_files(list(to_map.values()))
        for (index, file), mapping in zip(to_map.items(), self._mappings):
            if mapping is None:
                self._files.append((index, os.fsencode(file.path), False))
            else:
                addresses[index] = mapping.address
        self._extents = np.zeros(len(addresses), _cpu.EXTENT)
        self._extents["address"], self._extents["size"] = addresses, sizes
        if products:
            self._extents[list(products)] = list(products.values())

    def replace_store(self, index: int, array: Bytes) -> None:
        self.stores[index] = array
        self._extents[index] = tables.extent(array.ctypes.data, array.nbytes)

    def mix(self, work: Work, progress: Progress | None = None) -> Fault | None:
        strict = self.settings.check_finite
        for part, origins, faults in self._passes(
            work, lambda native, _: native.mix(strict), progress
        ):
            if fault := first_fault(part, faults, strict):
                return fault._replace(job=int(origins[fault.job]))
        return None

    def repeatable(self, work: Work) -> Callable[[], Fault | None]:
        """`mix`, set up once. The work's weights may be changed in place, unless they are zero now."""
        if self._files or self.stages(work):
            return lambda: self.mix(work)
        native, strict = self._pass(work, None), self.settings.check_finite
        native.make_schedule()

        def again() -> Fault | None:
            native.threads = self.settings.threads
            return first_fault(work, native.mix(strict), strict)

        return again

    def stages(self, work: Work) -> bool:
        """Whether the work touches a store that native code cannot address."""
        if not self.stages_any:
            return False
        staged = np.append(self._staged, False)
        return bool(staged[work.inputs["store"]].any() or staged[work.jobs["out"]["store"]].any())

    def measurer(self, inputs: Records) -> Host:
        return self

    def on_cpu(self) -> Host:
        return self

    def survey(
        self, work: Work, kernel: Callable[[_cpu.Pass, Ints], Result]
    ) -> Iterator[tuple[Ints, Result]]:
        """Results, each with the jobs that it is for. No job is split."""
        longest = int(work.jobs["count"].max(initial=1))

        def within_memory(native: _cpu.Pass, origins: Ints) -> Result:
            if (self._files or self._inner) and len(work.jobs):
                # A thread holds a block of each input that it reads from a file.
                widest = ITEM_SIZE[work.inputs["dtype"].min()] * int(work.jobs["inputs"].max())
                held = int(widest) * longest
                native.threads = min(self.settings.threads, self.settings.memory // 3 // held or 1)
            return kernel(native, origins)

        for _, origins, found in self._passes(work, within_memory, granule=longest):
            yield origins, found

    def _passes(
        self,
        work: Work,
        kernel: Callable[[_cpu.Pass, Ints], Result],
        progress: Progress | None = None,
        granule: int = 64,
    ) -> Iterator[tuple[Work, Ints, Result]]:
        """Run a kernel over the work in one pass or, if some of it is staged, in one per window.

        Yields what was run, the original job of each of its jobs, and the kernel's result.
        """
        if not self.stages(work):
            origins = np.arange(len(work.jobs))
            yield work, origins, self._call(work, origins, kernel, progress)
            return
        budgets = repeat(self.settings.staging_bytes)
        for window in windows(work, self._staged, self._staged, budgets, granule):
            loaded, saved = self._buffer(0, window.load_bytes), self._buffer(1, window.save_bytes)
            self._load_all(window.loads.tolist(), loaded)
            part, origins = work_of(window), window.origins
            result = self._call(part, origins, kernel, None)
            for store, offset, size, start in window.saves.tolist():
                _save(self.stores[store], offset, saved[start : start + size])
            if progress:
                progress(window.done)
            yield part, origins, result

    def _load_all(self, loads: list[tuple[int, int, int, int]], buffer: Bytes) -> None:
        remote: dict[Any, list[tuple[int, int]]] = {}
        for index, offset, size, _ in loads:
            if type(self.stores[index]) is RemoteFile:
                remote.setdefault(self.stores[index], []).append((offset, offset + size))
        with ExitStack() as stack:
            fetcher: Any = self.settings.fetcher
            if remote:  # what was not fetched ahead is at least fetched all at once
                fetcher = fetcher or stack.enter_context(Fetcher(self.settings.memory // 3))
                stack.callback(fetcher.release, fetcher.hold(remote))
            for index, offset, size, start in loads:
                if type(store := self.stores[index]) is RemoteFile:
                    fetcher.copy(store, offset, buffer[start : start + size])
                else:
                    self._load(index, offset, buffer[start : start + size])

    def _load(self, index: int, offset: int, buffer: Bytes) -> None:
        if index in self._inner:
            inner, work = self._inner[index]
            inner._work_out(work, offset, buffer)
        elif isinstance(store := self.stores[index], Filled):
            store.fill(buffer, offset)
        else:
            _load(store, offset, buffer)

    def _work_out(self, work: Work, offset: int, buffer: Bytes) -> None:
        """A range of a derived store that has staged inputs. The last store here is for the buffer."""
        jobs = work.jobs
        sizes, shifted = ITEM_SIZE[jobs["out"]["dtype"]], jobs["out"]["offset"] - offset
        starts = np.maximum(jobs["start"], -shifted // sizes)
        ends = np.minimum(jobs["start"] + jobs["count"], (len(buffer) - shifted) // sizes)
        jobs = jobs[chosen := np.flatnonzero(starts < ends)]
        jobs["start"], jobs["count"] = starts[chosen], (ends - starts)[chosen]
        jobs["out"]["store"], jobs["out"]["offset"] = len(work.stores), shifted[chosen]
        self.replace_store(len(work.stores), buffer)
        fault = self.mix(replace(work, jobs=jobs))
        self._buffers = [_NOTHING] * 2  # or each of many inputs would hold its own
        if fault:
            raise work.explain(fault._replace(job=int(chosen[fault.job])))

    def _buffer(self, slot: int, size: int) -> Bytes:
        if len(self._buffers[slot]) < size:
            self._buffers[slot] = np.frombuffer(_cpu.Block(1 << (size - 1).bit_length()), np.uint8)
        buffer = self._buffers[slot]
        self._extents[len(self.stores) + slot] = tables.extent(buffer.ctypes.data, buffer.nbytes)
        return buffer

    def _pass(self, work: Work, progress: Progress | None) -> _cpu.Pass:
        threads = self.settings.threads
        native = _cpu.Pass(work.table(), self._extents, self._files, isa(), threads, progress)
        for index, (inner, own) in self._inner.items():
            if not self._staged[index]:
                strict = self.settings.check_finite
                native.derive(index, inner._pass(own, None), strict, partial(_raise_fault, own))
        return native

    def _call(
        self,
        work: Work,
        origins: Ints,
        kernel: Callable[[_cpu.Pass, Ints], Result],
        progress: Progress | None,
    ) -> Result:
        native = self._pass(work, progress)
        try:
            with file_errors("a file"):
                return kernel(native, origins)
        except EOFError as error:
            raise ChangedError(f"{os.fsdecode(error.args[0])} shrank while being read") from None


def _is_mapped(file: SourceFile, settings: Settings) -> bool:
    return file.io == "mmap" or (file.io == "auto" and not settings.streaming)


def _raise_fault(work: Work, job: int, packed: int) -> None:
    raise work.explain(decode_fault(job, packed))


def host_address(store: Any) -> int:
    """0 unless the store is a tensor whose bytes lie in order in host memory."""
    return store.data_ptr() if getattr(store, "is_cpu", False) and is_plain(store) else 0


def _load(store: Any, offset: int, buffer: Bytes) -> None:
    if not store.untyped_storage().nbytes():
        raise ChangedError("an input tensor's memory was freed after it was opened")
    flat, first = _covering(store, offset, len(buffer))
    part = flat.resolve_conj().resolve_neg().reshape(-1)[first:]
    staged = _as_tensor(buffer, store)
    staged.copy_(part[: len(staged)])


def _save(tensor: Any, offset: int, buffer: Bytes) -> None:
    if isinstance(tensor, Drained):
        return tensor.drain(buffer, offset)
    region, first = _covering(tensor, offset, len(buffer))
    staged = _as_tensor(buffer, tensor)
    with _writable(tensor):
        if len(staged) < region.numel():
            whole = region.reshape(-1).cpu().clone()
            whole[first : first + len(staged)] = staged
            staged = whole
        region.copy_(staged.view(region.shape))


def _covering(tensor: torch.Tensor, offset: int, size: int) -> tuple[torch.Tensor, int]:
    """A small view that holds a range of the tensor's bytes, and the element where they start."""
    first, count = offset // tensor.element_size(), size // tensor.element_size()
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.view(-1)[first : first + count], 0
    while True:
        row = tensor.numel() // len(tensor)
        top, bottom = first // row, -(-(first + count) // row)
        first -= top * row
        if bottom - top > 1 or tensor.ndim == 1:
            return tensor[top:bottom], first
        tensor = tensor[top]


def _as_tensor(buffer: Bytes, like: torch.Tensor) -> torch.Tensor:
    import torch

    return torch.frombuffer(buffer, dtype=like.dtype)


def _writable(tensor: torch.Tensor) -> AbstractContextManager[object]:
    import torch

    return torch.inference_mode(tensor.is_inference())
