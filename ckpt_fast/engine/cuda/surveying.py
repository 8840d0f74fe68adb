"""The passes that measure, for inputs that are all on a GPU. Only their results come back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ckpt_fast import _cpu
from ckpt_fast.dtypes import Floats, Ints
from ckpt_fast.engine.blocks import Survey
from ckpt_fast.engine.cuda.device import Gpu, editable
from ckpt_fast.engine.tables import Records, Work

Result = TypeVar("Result")


class DeviceMeasurer:
    def __init__(self, gpu: Gpu, extents: Records) -> None:
        self._gpu, self._extents = gpu, extents

    def stages(self, work: Work) -> bool:
        return False

    def survey(
        self, work: Work, kernel: Callable[[Survey, Ints], Result]
    ) -> Iterator[tuple[Ints, Result]]:
        origins = np.arange(len(work.jobs))
        yield origins, kernel(_DeviceSurvey(self._gpu, self._extents, work), origins)


class _DeviceSurvey:
    def __init__(self, gpu: Gpu, extents: Records, work: Work) -> None:
        self._gpu, self._extents, self._work = gpu, extents, work
        self._width = len(work.weights)

    def gram(self, relative: bool) -> Floats:
        matrices = np.zeros((len(self._work.jobs), self._width, self._width))
        self._run("gram", {"results": matrices}, relative=relative)
        return matrices

    def weigh(self) -> Records:
        masses = np.zeros((len(self._work.jobs), self._width), _cpu.MASSES)
        self._run("weigh", {"results": masses})
        return masses

    def count(self, ranges: Records, bins: Records, above: Ints) -> None:
        self._run("count", {"ranges": ranges, "results": bins, "above": above}, width=bins.shape[1])

    def locate(self, cuts: Records) -> Records:
        self._run("locate", {"results": (found := cuts.copy())})
        return found

    def _run(self, kernel: str, arrays: dict[str, Records], **fields: int) -> None:
        """The arrays follow the table to the device, and come back as the kernel leaves them."""
        if not len(self._work.jobs):
            return
        table = _cpu.GpuTable(self._work.table(), self._extents, survey=kernel)
        size = table.size + sum(array.nbytes for array in arrays.values())
        host, device = self._gpu.pinned(size), self._gpu.allocate(size)
        launches = table.write(buffer := host.numpy(), device.data_ptr(), self._extents)
        offset, places = table.size, []
        for field, array in arrays.items():
            fields[field] = device.data_ptr() + offset
            places.append(
                (array.reshape(-1).view(np.uint8), buffer[offset : offset + array.nbytes])
            )
            offset += array.nbytes
        edited = [*map(editable, launches)]
        for launch, (field, value) in itertools.product(edited, fields.items()):
            launch[field] = value
        for own, pinned in places:
            pinned[:] = own
        stream = self._gpu.current_stream()
        stream.copy([(device, host)])
        stream.launch([launch.tobytes() for launch in edited])
        stream.copy([(host[table.size :], device[table.size :])])
        stream.synchronize()
        for own, pinned in places:
            own[:] = pinned
