"""A stand-in for a GPU, whose streams do their work only when a wait forces it.

Device memory is CPU tensors, and a launch runs the real kernel body on the host. So a missing wait
in the staging code shows as a wrong result.
"""

import ctypes
import subprocess
from collections import deque
from pathlib import Path

import numpy as np
import torch

from ckpt_fast import _cpu

ROOT = Path(__file__).parents[1]


def compile_emulator(folder):
    library = folder / "emulator.so"
    flags = [
        "-std=c++17",
        "-O1",
        "-DCKPT_QUICK_BUILD",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-shared",
        "-fPIC",
    ]
    source = ROOT / "tests" / "native" / "emulator.cpp"
    subprocess.run(["c++", *flags, f"-I{ROOT / 'csrc'}", source, "-o", library], check=True)
    return ctypes.CDLL(str(library)).emulate_launch


def kernel_of(record):
    return _cpu.KERNELS[np.frombuffer(record, _cpu.LAUNCH)["kernel"][0]]


class LazyGpu:
    """Each contiguous tensor counts as on the device."""

    device = "an emulated GPU"

    def __init__(self, emulate):
        self.emulate = emulate
        self.launches = self.allocated = self.waits = 0
        self.streams, self.kernels_run = [], []
        self.current = self.new_stream()

    def address_of(self, store):
        plain = isinstance(store, torch.Tensor) and store.is_contiguous() and not store.is_conj()
        return store.data_ptr() if plain else 0

    def pinned(self, size):
        return torch.full((size,), 0xEE, dtype=torch.uint8)

    def allocate(self, size):
        """As with torch's allocator, queued work may still be writing to what this returns."""
        memory = self.pinned(size)
        self.allocated += size
        self.current.queue(lambda: memory.fill_(0xDD))
        return memory

    def new_stream(self):
        self.streams.append(LazyStream(self))
        return self.streams[-1]

    def current_stream(self):
        return self.current

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    @property
    def idle(self):
        return not any(stream.pending for stream in self.streams)


class LazyStream:
    def __init__(self, gpu):
        self._gpu, self.pending, self.queued = gpu, deque(), 0
        self.handle = id(self)

    def queue(self, operation):
        self.pending.append(operation)
        self.queued += 1

    def run_until(self, count):
        while self.queued - len(self.pending) < count:
            self.pending.popleft()()

    def wait_for(self, other):
        self.queue(lambda count=other.queued: other.run_until(count))

    def copy(self, pairs):
        for target, source in pairs:
            self.queue(lambda target=target, source=source: target.copy_(source))

    def launch(self, records):
        self._gpu.launches += 1
        for record in records:
            self._gpu.kernels_run.append(kernel_of(record))
            self.queue(lambda record=record: self._gpu.emulate(record))

    def keep_alive(self, tensor):
        pass

    def synchronize(self):
        self._gpu.waits += 1
        self.run_until(self.queued)
