"""Makes an output appear whole or not at all.

Files are written in a hidden staging folder on the output's file system, then renamed into place.
The folder holds:

    lock       held while a run uses the folder
    run.json   the fingerprint of the run, so that only the same run resumes it
    publishing present once all files are finished, so that a rerun knows an output as its own
    work/      files being written
    new/       finished files
    old/       files that an overwrite has moved out of the way
    swap.json  present only while an overwrite is moving files; it says how to undo that
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import resource
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

from ckpt_fast.errors import (
    ArgumentError,
    FormatError,
    OutputExistsError,
    StorageError,
    file_errors,
    warn,
)
from ckpt_fast.formats import directories
from ckpt_fast.formats.files import PathLike, encode_json, read_json_object
from ckpt_fast.sizes import format_size

STAGING = ".ckpt-fast-partial"
RESUME_VERSION = 1


def check_whole(directory: Path) -> None:
    if (directory / STAGING / "swap.json").exists():
        raise FormatError(
            f"{directory} is being overwritten, or an overwrite of it was killed. Rerun the command "
            "that was writing it, or call ckpt_fast.restore(path) to get the old checkpoint back"
        )


def restore(path: PathLike) -> None:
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
    index = path.with_name(f"{path.name}.index.json") if is_file else path
    if is_file and not overwrite and directories.is_standard(path.name) and os.path.exists(index):
        raise OutputExistsError(
            f"{path} would hide the shards of {index}. Write to {path.parent} instead"
        )
    if not os.path.lexists(path):
        return
    if is_file == path.is_dir():
        found, wanted = ("a directory", "a file") if is_file else ("a file", "a directory")
        raise OutputExistsError(
            f"{path} is {found}, and the output is {wanted}; choose another name"
        )
    if not overwrite and (is_file or set(os.listdir(path)) - {STAGING}):
        raise OutputExistsError(f"{path} exists. Pass overwrite=True (--force) to replace it")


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


def allow_locks(count: int) -> None:
    """Make room for one open lock per output."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256
    if count > 16 and 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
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


def was_published(path: Path, fingerprint: str | None) -> bool:
    """Whether this same run put the output in place, and was stopped before it could tidy up."""
    return os.path.exists(path) and any(
        _is_staged_for(folder, fingerprint)
        and (folder / "publishing").exists()
        and not (folder / "swap.json").exists()
        and not any(entry.is_file() for entry in (folder / "new").rglob("*"))
        for folder in _staging_folders(path)
    )


def discard_leftovers(path: Path) -> None:
    """Remove what a stopped run left beside or inside an output that is now whole."""
    for folder in _staging_folders(path):
        if os.path.exists(folder / "publishing"):
            shutil.rmtree(folder, ignore_errors=True)


class Stage:
    """The staging folder of one output. As a context manager it holds the lock and cleans up."""

    def __init__(self, path: Path, is_file: bool, overwrite: bool) -> None:
        self.path, self._is_file, self._overwrite = path, is_file, overwrite
        # An existing directory may be a mount point, or lie in a parent that we cannot write to.
        self._inside = not is_file and path.is_dir()
        self.folder = _staging_folders(path)[self._inside]
        self._scratch, self.new, self._old = (self.folder / name for name in ("work", "new", "old"))
        # Named anew by each run, so that a worker left over from another cannot write into it.
        self.work = self._scratch / os.urandom(8).hex()
        self._journal = self.folder / "swap.json"
        self._lock = -1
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
            if wanted and (
                any(self.new.rglob("*.safetensors")) or (self.folder / "publishing").exists()
            ):
                shutil.rmtree(self._scratch, ignore_errors=True)
            else:
                self._clear(ignore_errors=True)  # a cancelled Dask task may still be writing
                (self.folder / "lock").unlink(missing_ok=True)
        finally:
            self.unlock()
        with suppress(OSError):  # it holds work to resume, or the next run has already come
            self.folder.rmdir()

    def lock(self) -> None:
        path = self.folder / "lock"
        while self._lock < 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                try:
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self.unlock()
                    raise OutputExistsError(f"another run is writing {self.path}") from None
                except OSError as error:
                    # Lustre and others may be mounted without locks.
                    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                        raise
                if os.path.samestat(os.fstat(self._lock), path.stat()):
                    return
            self.unlock()  # a run that was finishing removed the file that we locked

    def unlock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1

    def begin(self, fingerprint: str | None) -> None:
        """Keep the finished files of an earlier run with this fingerprint, and nothing else."""
        self._resumable = fingerprint is not None
        self._inherited = _is_staged_for(self.folder, fingerprint)
        if not self._inherited:
            self._clear()
            (self.folder / "run.json").write_bytes(_record(fingerprint))
        (self.folder / "publishing").unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.work.mkdir(parents=True)
        self.new.mkdir(exist_ok=True)

    def _clear(self, ignore_errors: bool = False) -> None:
        for name in ("run.json", "publishing"):
            (self.folder / name).unlink(missing_ok=True)
        for folder in (self._scratch, self.new, self._old):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder, ignore_errors)

    def add(self, name: str, content: bytes | Path) -> None:
        """Stage a small file, from its bytes or as a copy."""
        path = self.new / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.copyfile(content, path)
        sync(path)

    def publish(self, names: Sequence[str]) -> None:
        """Move the finished files into place. `names` ends with those that make the output load."""
        check_vacant(self.path, self._is_file, self._overwrite)
        (self.folder / "publishing").touch()
        if self._inside:
            self._swap(names)
        elif self._is_file:
            os.replace(self.new / names[0], self.path)
        else:
            for folder in {(self.new / name).parent for name in names}:
                sync(folder)
            os.rename(self.new, self.path)
        sync(self.path if self._inside else self.path.parent)

    def _swap(self, names: Sequence[str]) -> None:
        """Every old weight leaves before any new file comes, so no mix of the two ever loads."""
        old = self._replaced(names)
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

    def _replaced(self, names: Sequence[str]) -> list[str]:
        """The old weights, then the other files that must make way for `names`."""
        weights, others = [], []
        folders = {"", *map(os.path.dirname, names), *directories.declared_folders(self.path)}
        # A model and an adapter are two checkpoints, though they may share a directory.
        adapter = any(name.startswith("adapter_model") for name in names)
        for folder in sorted(folders):
            incoming = [os.path.basename(name) for name in names if os.path.dirname(name) == folder]
            # Left in place, these would override the new tokenizer, or bring in old components.
            stale = directories.TOKENIZER_OVERRIDES * ("tokenizer_config.json" in incoming)
            stale += ("model_index.json", "modules.json") * (not adapter)
            present = os.listdir(self.path / folder) if (self.path / folder).is_dir() else []
            for name in sorted(present, key=lambda name: (".index" not in name, name)):
                relative = os.path.join(folder, name)
                if (self.path / relative).is_dir():
                    if name in incoming:
                        raise ArgumentError(
                            f"{self.path / relative} is a directory in the output's way"
                        )
                elif directories.is_standard(name) and name.startswith("adapter") == adapter:
                    weights.append(relative)
                elif name in incoming or name in stale:
                    others.append(relative)
                elif (
                    relative in ("config.json", "generation_config.json", "adapter_config.json")
                    and not adapter
                ):
                    warn(
                        f"{self.path / relative} is not part of the new checkpoint, but loaders will use it"
                    )
        return weights + others

    def undo_swap(self) -> None:
        """Safe to kill and repeat: each file's place shows whether it has been moved."""
        if not self._journal.exists():
            return
        journal = read_json_object(self._journal)
        new, old = (
            [directories.safe_relative(name, self._journal) for name in journal.get(side, [])]
            for side in ("new", "old")
        )
        for name in reversed(new):
            if not os.path.lexists(self.new / name) and os.path.lexists(self.path / name):
                move(self.path / name, self.new / name)
        for name in reversed(old):
            if os.path.lexists(self._old / name):
                move(self._old / name, self.path / name)
        self._journal.unlink()
