"""Where builds of the kernels are kept, and their failures, so that no process repeats either."""

from __future__ import annotations

import fcntl
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from ckpt_fast.engine.cuda import toolchain
from ckpt_fast.errors import DeviceError

Built = TypeVar("Built")

# Some causes, such as a full disk, pass by themselves.
_RETRY_SECONDS = 24 * 3600


def _root() -> Path:
    """That of torch's extensions, without the import of its builder, which takes a while."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(caches, "torch_extensions"))


def forget_failures() -> None:
    for record in _root().glob("ckpt_fast-*/failed"):
        if os.access(record.parent, os.W_OK):
            record.unlink(missing_ok=True)


def built_once(
    compiler: str,
    facts: object,
    read: Callable[[Path], Built | None],
    build: Callable[[Path], Built],
) -> Built:
    """What `read` finds in the folder for these facts, or else what `build` makes there."""
    key = hashlib.sha256(repr((toolchain.source_digest(), compiler, facts)).encode()).hexdigest()
    folder = _root() / f"ckpt_fast-{key[:16]}"
    if (found := read(folder)) is not None:
        return found
    with _locked(folder) as folder:
        if (found := read(folder)) is not None:
            return found
        failed = folder / "failed"
        if failed.exists() and time.time() - failed.stat().st_mtime < _RETRY_SECONDS:
            raise DeviceError(f"{failed.read_text()}. `ckpt-fast doctor` tries again")
        print(f"ckpt_fast: compiling the CUDA kernels with {compiler}, once", file=sys.stderr)
        try:
            return build(folder)
        except (OSError, RuntimeError, ImportError, ValueError) as error:
            lines = str(error).strip("\0\n ").splitlines() or [repr(error)]
            cause = next((line for line in lines if "error" in line or "fatal" in line), lines[-1])
            failed.write_text(reason := f"it did not build in {folder}: {cause}")
            raise DeviceError(reason) from error


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """The folder, for this process alone; or a temporary one, as for a home that is read-only."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(folder / "building", "w")), fcntl.LOCK_EX)
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckpt_fast-")))
        yield folder
