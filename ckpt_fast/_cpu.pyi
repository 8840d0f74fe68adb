from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

OPERAND: np.dtype[Any]
JOB: np.dtype[Any]
EXTENT: np.dtype[Any]
CUT: np.dtype[Any]
MASK: np.dtype[Any]
SUMMARY: np.dtype[Any]
RANGE: np.dtype[Any]
BIN: np.dtype[Any]
MASSES: np.dtype[Any]
COLLECTED: np.dtype[Any]
LAUNCH: np.dtype[Any]

F64: int
F32: int
BF16: int
F16: int
E4M3: int
E5M2: int
BYTES: int

SUM: int
EQUAL: int
PICK: int
DELTAS: int
ELECTED_SUM: int
ELECTED_MEAN: int
BY_LINE: int
CLAMPED: int
VARIED: int
SHARED: int

WEIGHT: int
VARIANCE: int
PICKED: int

NO_FAULT: int
NON_FINITE_INPUT: int
OVERFLOW: int
UNEQUAL: int
NEGATIVE: int
FAULT_INPUT_SHIFT: int
FAULT_ELEMENT_SHIFT: int
MAX_INPUTS: int
STATISTICS_BLOCK: int
PANEL: int
RANK_MULTIPLE: int
COLUMN_MULTIPLE: int
MAX_BINS: int
LONGEST_DUEL_ROW: int
IDLE_SECONDS: int
BLOCK_THREADS: int
KERNELS: list[str]

def address_space_is_limited() -> bool: ...
def isas() -> list[str]: ...
def copies(
    transfers: NDArray[Any], buffer: int, offset: int, inward: bool
) -> tuple[NDArray[Any], NDArray[Any]]: ...

class Table:
    def __init__(
        self,
        jobs: NDArray[Any],
        inputs: NDArray[Any],
        weights: NDArray[np.float64],
        masks: NDArray[Any],
        /,
    ) -> None: ...

class Pass:
    def __init__(
        self,
        table: Table,
        extents: NDArray[Any],
        files: Sequence[tuple[int, bytes, bool]],
        isa: str,
        threads: int,
        progress: Callable[[float], None] | None,
        /,
    ) -> None: ...
    threads: int
    def derive(
        self, store: int, inner: Pass, strict: bool, report: Callable[[int, int], None]
    ) -> None: ...
    def make_schedule(self) -> None: ...
    def mix(self, strict: bool) -> NDArray[np.uint64]: ...
    def gram(self, relative: bool) -> NDArray[np.float64]: ...
    def gram_by_row(self, length: int, relative: bool) -> NDArray[np.float64]: ...
    def gram_by_column(self, length: int, relative: bool) -> NDArray[np.float64]: ...
    def softmaxes(self, length: int) -> NDArray[Any]: ...
    def collect(
        self, ranges: NDArray[Any], pool: NDArray[np.uint32], used: NDArray[np.int64]
    ) -> NDArray[Any]: ...
    def summarize(self) -> NDArray[Any]: ...
    def weigh(self) -> NDArray[Any]: ...
    def count(self, ranges: NDArray[Any], bins: NDArray[Any], above: NDArray[np.int64]) -> None: ...
    def locate(self, cuts: NDArray[Any]) -> NDArray[Any]: ...

class Window:
    origins: NDArray[np.int64]
    loads: NDArray[Any]
    saves: NDArray[Any]
    load_bytes: int
    save_bytes: int
    done: float
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.float64], NDArray[Any]]: ...
    def __len__(self) -> int: ...

class Windows:
    def __init__(
        self, table: Table, loaded: NDArray[np.bool_], saved: NDArray[np.bool_], granule: int, /
    ) -> None: ...
    def next(self, budget: int) -> Window | None: ...

class GpuTable:
    def __init__(
        self,
        table: Table | Window,
        extents: NDArray[Any],
        curve: Spline | None = None,
        survey: str | None = None,
    ) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def faults_offset(self) -> int: ...
    def write(
        self, buffer: NDArray[np.uint8], address: int, extents: NDArray[Any]
    ) -> list[bytes]: ...

class Watch:
    def __init__(
        self, holders: list[Any], keys: list[set[str]], tensors: list[Any], tensor_type: type, /
    ) -> None: ...
    def changed(self) -> bool: ...

class Spline:
    def __init__(self, at: Sequence[float], order: int) -> None: ...
    def weights(self, t: float) -> list[float]: ...
    def from_f32(self, t: float, /) -> float: ...
    def covers(self, t: float) -> bool: ...
    @property
    def at(self) -> list[float]: ...
    @property
    def order(self) -> int: ...
    @property
    def knots(self) -> list[float]: ...
    @property
    def inverse(self) -> list[float]: ...

# These two are not really bytes, but buffers, which typing has no name for before Python 3.12.
class Mapping(bytes):
    def __init__(self, descriptor: int, size: int) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...

class Block(bytearray):
    def __init__(self, size: int, /) -> None: ...
    @staticmethod
    def pooled_bytes() -> int: ...
    @staticmethod
    def limit_pool(bytes: int) -> None: ...
    @staticmethod
    def empty_pool() -> None: ...
