"""Makes an output appear whole or not at all.

Files are written in a hidden staging folder on the output's file system, then renamed into place.
The folder holds:

    lock       held while a run uses the folder
    run.json   the fingerprint of the run, so that only the same run resumes it
    publishing what the run set out to do and the files that it made, so that a rerun knows it is done
    work/      files being written
    new/       finished files
    old/       files that an overwrite has moved out of the way
    swap.json  present only while an overwrite is moving files; it says how to undo that
"""

from __future__ import annotations

import errno
import fcntl
import functools
import hashlib
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType

from ckpt_fast import _cpu
from ckpt_fast.errors import (
    FormatError,
    OutputExistsError,
    StorageError,
    file_errors,
    warn,
)
from ckpt_fast.sizes import format_size
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import PathLike, encode_json, read_json_object
from ckpt_fast.storage.remote import RemotePath

STAGING = ".ckpt-fast-partial"
RESUME_VERSION = 1
KEPT_DAYS = 7  # for what a stopped run left, after which the next save beside it clears it away


def check_whole(directory: Path) -> None:
    if not (marker := directory / STAGING / "swap.json").is_file():
        return
    if isinstance(directory, RemotePath):
        if read_json_object(marker).get("whole"):
            return
        raise FormatError(
            f"{directory} is being written, or a save to it was stopped. Rerun the command that was "
            "writing it; or, if that read it too, call ckpt_fast.restore(url) to finish the save"
        )
    raise FormatError(
        f"{directory} is being overwritten, or an overwrite of it was killed. Rerun the command "
        "that was writing it, or call ckpt_fast.restore(path) to get the old checkpoint back"
    )


def undo_overwrite(path: PathLike) -> None:
    """Put back the old checkpoint of a directory whose overwrite was killed among its renames."""
    if os.path.exists(Path(path) / STAGING / "swap.json"):
        stage = Stage(Path(path), is_file=False, overwrite=True)
        with file_errors(path):
            stage.lock()
            try:
                stage.undo_swap()
            finally:
                stage.unlock()


def check_vacant(path: Path, is_file: bool, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.exists() or not overwrite:
        may_replace = overwrite or (not is_file and _is_empty_folder(path))
        refuse_occupied(path, is_file, path.is_dir(), may_replace)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and set(os.listdir(path)) <= {STAGING}


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def refuse_occupied(path: Path, is_file: bool, is_folder: bool, may_replace: bool) -> None:
    if is_file == is_folder:
        found, wanted = ("a directory", "a file") if is_file else ("a file", "a directory")
        raise OutputExistsError(
            f"{path} is {found}, and the output is {wanted}; choose another name"
        )
    if not may_replace:
        raise OutputExistsError(f"{path} exists. Pass overwrite=True (--force) to replace it")


def is_replaced_link(path: Path) -> bool:
    """A link to another model is replaced. One to an empty directory only says where to write."""
    return path.is_symlink() and not _is_empty_folder(path)


def check_space(needs: Iterable[tuple[Path, int]]) -> None:
    """`needs` gives the bytes to be written in each of some existing folders."""
    by_disk: dict[int, tuple[Path, int]] = {}
    for folder, size in needs:
        first, total = by_disk.get(disk := folder.stat().st_dev, (folder, 0))
        by_disk[disk] = first, total + size
    for folder, size in by_disk.values():
        usage = shutil.disk_usage(folder)
        # Some network file systems report no size at all.
        if usage.total and size > usage.free:
            raise StorageError(
                f"the output needs {format_size(size)}, but the disk of {folder.parent} has "
                f"{format_size(usage.free)} free"
            )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


@contextmanager
def scratch_file(beside: Path) -> Iterator[Path]:
    """A hidden name to write to and then rename. If it is still there at the end, it is removed."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    path = beside.with_name(f".{os.urandom(8).hex()}{STAGING}")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _staging_folders(path: Path) -> tuple[Path, Path]:
    """Beside an output, and inside it."""
    name = path.name
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return path.parent / f".{name}{STAGING}", path / STAGING


def _is_staged_for(folder: Path, fingerprint: str | None) -> bool:
    record = folder / "run.json"
    return (
        fingerprint is not None
        and os.path.isfile(record)
        and record.read_bytes() == _record(fingerprint)
    )


def _record(fingerprint: str | None) -> bytes:
    return encode_json({"version": RESUME_VERSION, "run": fingerprint})


def _stamp(path: Path) -> list[int] | None:
    """A rename changes none of these."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def was_published(path: Path, intent: str) -> bool:
    """Whether a run with this intent put the output in place, and was stopped before it could say so."""
    for folder in _staging_folders(path):
        if not os.path.isfile(folder / "publishing") or (folder / "swap.json").exists():
            continue
        with suppress(FormatError):  # the kill came as it was being written
            receipt = read_json_object(folder / "publishing")
            stamps = receipt.get("files", {}).items()
            if receipt.get("intent") == intent and all(
                _stamp(path / n) == own for n, own in stamps
            ):
                return True
    return False


class _Lock:
    """On a staging folder. It holds no descriptor where it can help it, as a batch takes thousands."""

    def __init__(self, folder: Path) -> None:
        """Raises BlockingIOError if another run has it, and FileNotFoundError if one took the folder away."""
        if folder.is_symlink():
            raise OutputExistsError(
                f"{folder} is a link, where ckpt_fast needs a folder of its own"
            )
        self._path = folder / "lock"
        self._holder: object = None
        with ExitStack() as stack:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            stream = stack.enter_context(open(os.open(self._path, flags, 0o666), "rb", buffering=0))
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Lustre and others may be mounted without locks.
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    return
                raise
            if not os.path.samestat(os.fstat(stream.fileno()), self._path.stat()):
                raise FileNotFoundError
            try:
                # A lock lasts as long as anything refers to the open file, as a mapping does.
                self._holder = _cpu.Mapping(stream.fileno(), 1)
            except OSError:
                self._holder = stack.pop_all()

    def release(self) -> None:
        """The file goes too, or a forked worker would go on holding it. So does an empty folder."""
        with suppress(OSError):
            self._path.unlink()
        if isinstance(self._holder, ExitStack):
            self._holder.close()
        self._holder = None
        with suppress(OSError):
            self._path.parent.rmdir()


def _discard_unless_in_use(folder: Path, wanted: Callable[[], bool] = lambda: True) -> None:
    with suppress(OSError):
        lock = _Lock(folder)
        try:
            if not (folder / "swap.json").exists() and wanted():
                _clear(folder, ignore_errors=True)
        finally:
            lock.release()


def _clear(folder: Path, ignore_errors: bool = False) -> None:
    """The receipt goes last: removing the old weights takes long enough to be killed in."""
    (folder / "run.json").unlink(missing_ok=True)
    for name in ("work", "new", "old"):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder / name, ignore_errors)
    (folder / "publishing").unlink(missing_ok=True)


def discard_leftovers(path: Path) -> None:
    """Remove what a stopped run left beside or inside an output that is now whole."""
    for folder in filter(os.path.isdir, _staging_folders(path)):
        _discard_unless_in_use(folder)


def sweep_beside(paths: Sequence[Path]) -> None:
    """Clear away what runs to other outputs in the same folders left long ago, and name the rest."""
    own = {_staging_folders(path)[0] for path in paths}
    notes: list[str] = []

    def is_abandoned(leftover: Path) -> bool:
        files = [
            file.lstat()
            for file in (leftover, *leftover.rglob("*"))
            if file.name != "lock" and file.is_file()
        ]
        idle = time.time() - max((status.st_mtime for status in files), default=0)
        size, abandoned = sum(status.st_size for status in files), idle > KEPT_DAYS * 86400
        if files:
            fate = (
                "is removed"
                if abandoned
                else f"stays for {KEPT_DAYS} days, in case it is run again"
            )
            notes.append(
                f"{leftover} holds {format_size(size)} from a run that was stopped, and {fate}"
            )
        return abandoned

    for parent in dict.fromkeys(path.parent for path in paths):
        for leftover in parent.glob(f".*{STAGING}"):
            with suppress(OSError):
                if leftover in own or leftover.lstat().st_uid != os.getuid():
                    continue
                if leftover.is_dir():
                    _discard_unless_in_use(leftover, functools.partial(is_abandoned, leftover))
                elif time.time() - leftover.stat().st_mtime > KEPT_DAYS * 86400 and is_abandoned(
                    leftover
                ):
                    leftover.unlink()
    for note in notes:
        warn(note)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """From the first rename on, a run finishes and reports success, or it would be run again."""
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    # Only the handler that raises KeyboardInterrupt; a program's own is its own business.
    held = [number for number in numbers if signal.getsignal(number) is signal.default_int_handler]

    def too_late(*_: object) -> None:
        pass

    for number in held:
        signal.signal(number, too_late)
    try:
        yield
    finally:
        for number in held:
            if signal.getsignal(number) is too_late:
                signal.signal(number, signal.default_int_handler)


class Stage:
    """The staging folder of one output. As a context manager it holds the lock and cleans up."""

    def __init__(self, path: Path, is_file: bool, overwrite: bool) -> None:
        self.path, self._is_file, self._overwrite = path, is_file, overwrite
        # An existing directory may be a mount point, or lie in a parent that we cannot write to.
        self._inside = not is_file and path.is_dir() and not is_replaced_link(path)
        self.folder = _staging_folders(path)[self._inside]
        self._scratch, self.new, self._old = (self.folder / name for name in ("work", "new", "old"))
        # Named anew by each run, so that a worker left over from another cannot write into it.
        self.work = self._scratch / os.urandom(8).hex()
        self._journal = self.folder / "swap.json"
        self._lock: _Lock | None = None
        self._resumable = False
        self._inherited = True  # whether what is staged may be an earlier run's work

    def __enter__(self) -> Stage:
        self.lock()
        try:
            self.undo_swap()
            check_vacant(self.path, self._is_file, self._overwrite)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self.undo_swap()
            # Finished shards outlast an interruption or a fault of the machine. Bad input takes with
            # it only the work of the run that met it.
            bad_input = isinstance(error, ValueError | FileExistsError)
            wanted = error is not None and (self._inherited or (self._resumable and not bad_input))
            finished = any(self.new.rglob("*.safetensors"))
            if (wanted and finished) or (
                error is not None and (self.folder / "publishing").exists()
            ):
                shutil.rmtree(self._scratch, ignore_errors=True)
            else:
                _clear(
                    self.folder, ignore_errors=True
                )  # a cancelled Dask task may still be writing
        finally:
            self.unlock()

    def lock(self) -> None:
        while self._lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock = _Lock(self.folder)
            except BlockingIOError:
                raise OutputExistsError(f"another run is writing {self.path}") from None
            except FileNotFoundError:
                pass  # a run that was finishing removed what we were about to lock
            except OSError:
                with suppress(OSError):
                    self.folder.rmdir()
                raise

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None

    def begin(self, fingerprint: str | None) -> None:
        """Keep the finished files of an earlier run with this fingerprint, and nothing else."""
        self._resumable = fingerprint is not None
        self._inherited = _is_staged_for(self.folder, fingerprint)
        if not self._inherited:
            _clear(self.folder)
            (self.folder / "run.json").write_bytes(_record(fingerprint))
        (self.folder / "publishing").unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.work.mkdir(parents=True)
        self.new.mkdir(exist_ok=True)

    def is_whole(self, name: str, size: int) -> bool:
        return has_size(self.new / name, size)

    def add(self, name: str, content: bytes | Path) -> None:
        """Stage a small file, from its bytes or as a copy."""
        path = self.new / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.copyfile(content, path)
        sync(path)

    def publish(self, names: Sequence[str], leaving: Sequence[str], intent: str) -> None:
        """Move the finished files into place. `names` ends with those that make the output load."""
        check_vacant(self.path, self._is_file, self._overwrite)
        stamps = {"" if self._is_file else name: _stamp(self.new / name) for name in names}
        (self.folder / "publishing").write_bytes(encode_json({"intent": intent, "files": stamps}))
        if self._inside:
            sync(self.folder / "publishing")
            self._swap(names, leaving)
        elif self._is_file:
            os.replace(self.new / names[0], self.path)
        else:
            for folder in {(self.new / name).parent for name in names}:
                sync(folder)
            if self.path.is_symlink():
                self.path.unlink()
            os.rename(self.new, self.path)
        sync(self.path if self._inside else self.path.parent)

    def _swap(self, names: Sequence[str], old: Sequence[str]) -> None:
        """Every old weight leaves before any new file comes, so no mix of the two ever loads."""
        (self.work / "swap.json").write_bytes(encode_json({"old": old, "new": names}))
        sync(self.work / "swap.json")
        os.replace(self.work / "swap.json", self._journal)
        sync(self.folder)
        for name in old:
            move(self.path / name, self._old / name)
        for name in names:
            move(self.new / name, self.path / name)
        for folder in {(self.path / name).parent for name in names}:
            sync(folder)
        self._journal.unlink()

    def undo_swap(self) -> None:
        """Safe to kill and repeat: each file's place shows whether it has been moved."""
        if not self._journal.exists():
            return
        journal = read_json_object(self._journal)
        new, old = (
            [locations.safe_relative(name, self._journal) for name in journal.get(side, [])]
            for side in ("new", "old")
        )
        for name in reversed(new):
            if not os.path.lexists(self.new / name) and os.path.lexists(self.path / name):
                move(self.path / name, self.new / name)
        for name in reversed(old):
            if os.path.lexists(self._old / name):
                if (self._old / name).is_symlink() and not (self.path / name).is_symlink():
                    _remove_empty_folders(self.path / name)  # which were made in the link's place
                move(self._old / name, self.path / name)
        self._journal.unlink()
