"""An input file as it was when opened, and what kind of file it is."""

from __future__ import annotations

import json
import os
import stat
import time
from io import RawIOBase
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ckpt_fast.errors import ChangedError, FormatError, file_errors

PathLike: TypeAlias = str | os.PathLike[str]
Io: TypeAlias = Literal["auto", "mmap", "pread", "stream"]
Kind: TypeAlias = Literal["safetensors", "torch-zip", "torch-legacy", "index"]

_LEGACY_TORCH_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the weights",
    b"<": "an HTML or XML page, perhaps a login or error page. Download the file again",
    b"GGUF": "a GGUF file, which ckpt_fast does not read. Use the model's safetensors files",
    b"\x89HDF": "an HDF5 file, which ckpt_fast does not read",
    b"\x1f\x8b": "gzip-compressed. Decompress it first",
}


class SourceFile(NamedTuple):
    """Equal only for the same path with the same contents, so it can key a cache."""

    path: str  # absolute
    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    io: Io = "auto"

    @classmethod
    def open(cls, path: PathLike, io: Io = "auto") -> SourceFile:
        try:
            status = os.stat(path)
        except OSError:
            with file_errors(path):  # entered only now, since it costs as much as the call
                raise
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        # Not abspath, which would resolve `link/..` differently from the system.
        absolute = os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        return cls(absolute, *_stamp(status), "auto" if io == "stream" else io)

    def __str__(self) -> str:
        return self.path

    @property
    def stamp(self) -> tuple[int, ...]:
        """Equal for one file with the same contents, by whatever path."""
        return self[1:5]

    def is_current(self) -> bool:
        try:
            return _stamp(os.stat(self.path)) == self.stamp
        except OSError:
            return False

    def check(self) -> None:
        if not self.is_current():
            raise ChangedError(
                f"{self.path} changed or went away after it was opened; open it again"
            )

    def is_settled(self) -> bool:
        """Whether a further write is sure to show: file times advance in ticks of up to 10 ms."""
        return abs(time.time_ns() - self.changed_ns) > 20_000_000

    def beside(self, name: str) -> Path:
        return Path(self.path).with_name(name)

    def stream(self, start: int = 0, size: int | None = None) -> Window:
        return Window(self, start, self.size - start if size is None else size)

    def read(self, offset: int, size: int) -> bytes:
        with file_errors(self.path):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)


class Window(RawIOBase):
    """Some bytes of a file, as a stream with no buffer."""

    def __init__(self, file: SourceFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._at, 0)
        data = self._file.read(self._start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def _stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def kind_of(file: SourceFile) -> Kind:
    """Tell a file's format from its first bytes, or say what else it is."""
    head = file.read(0, 256)
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "torch-zip"
    if head.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in head[:32]:
        return "torch-legacy"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"{") and b"\0" not in head:
        return "index"
    if not head:
        raise FormatError(f"{file} is empty; its download or save did not finish")
    if head[8:9] == b"{" or (len(head) == 8 and head[4:] == bytes(4)):
        return "safetensors"  # with a length that the header reader will explain
    for start, description in _OTHER_FILES.items():
        if text.startswith(start):
            raise FormatError(f"{file} is not a checkpoint: it is {description}")
    if len(head) < 8:
        raise FormatError(f"{file} is truncated: it has only {len(head)} bytes")
    raise FormatError(f"{file} is not a safetensors or torch file: it starts with {head[:16]!r}")


def read_json(path: PathLike) -> Any:
    with file_errors(path):
        data = (path if hasattr(path, "read_bytes") else Path(path)).read_bytes()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None


def read_json_object(path: Path | bytes) -> dict[str, Any]:
    """The object in a JSON file or its bytes, or an empty one if there is no such file."""
    if isinstance(path, bytes):
        return dict(json.loads(path))
    content = read_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise FormatError(f"{path} must hold a JSON object")
    return content


def encode_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
