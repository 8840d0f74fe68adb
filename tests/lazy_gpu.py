"""A stand-in for a GPU, whose streams do their work only when a wait forces it.

Device memory is CPU tensors, and a launch runs the real kernel body on the host. So a missing wait
in the staging code shows as a wrong result.
"""

import ctypes
import subprocess
from collections import deque
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def compile_emulator(folder):
    library = folder / "emulator.so"
    flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
    source = ROOT / "tests" / "native" / "emulator.cpp"
    subprocess.run(["c++", *flags, f"-I{ROOT / 'csrc'}", source, "-o", library], check=True)
    return ctypes.CDLL(str(library)).emulate_launch


class LazyGpu:
    """With `everything_resident`, each contiguous tensor counts as on the device."""

    device = "an emulated GPU"

    def __init__(self, emulate, everything_resident=True):
        self.emulate, self._everything = emulate, everything_resident
        self.launches = self.allocated = self.waits = 0
        self.streams = []
        self.current = self.new_stream()

    def address_of(self, store):
        plain = isinstance(store, torch.Tensor) and store.is_contiguous() and not store.is_conj()
        return store.data_ptr() if self._everything and plain else 0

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

    @property
    def idle(self):
        return not any(stream.pending for stream in self.streams)


class LazyStream:
    def __init__(self, gpu):
        self._gpu, self.pending, self._queued = gpu, deque(), 0
        self.handle = id(self)

    def queue(self, operation):
        self.pending.append(operation)
        self._queued += 1

    def run_until(self, count):
        while self._queued - len(self.pending) < count:
            self.pending.popleft()()

    def wait_for(self, other):
        self.queue(lambda count=other._queued: other.run_until(count))

    def copy(self, target, source):
        self.queue(lambda: target.copy_(source))

    def launch(self, record):
        self._gpu.launches += 1
        arguments = record.tobytes()
        self.queue(lambda: self._gpu.emulate(arguments))

    def keep_alive(self, tensor):
        pass

    def synchronize(self):
        self._gpu.waits += 1
        self.run_until(self._queued)
