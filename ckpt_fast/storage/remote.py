"""Paths and files at URLs, with as much of the interface of local ones as the readers use."""

from __future__ import annotations

import fnmatch
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, unquote

from ckpt_fast.errors import MissingFileError, StorageError, warn
from ckpt_fast.storage import urls
from ckpt_fast.storage.clients import CONNECTIONS, Entry, RefusedError, changed, client_for
from ckpt_fast.storage.files import Io, SourceFile

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUEST_BYTES, _HEAD_BYTES = 4 << 20, 256
# What is asked for by name, of a web server that has no index pages.
_USUAL = """
    model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json
    diffusion_pytorch_model.safetensors diffusion_pytorch_model.safetensors.index.json model_index.json
    adapter_model.safetensors adapter_config.json config.json generation_config.json processor_config.json
    preprocessor_config.json tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json
    added_tokens.json vocab.json vocab.txt merges.txt spiece.model spm.model sentencepiece.bpe.model
    tekken.json qwen.tiktoken tiktoken.model chat_template.jinja config_sentence_transformers.json
    modules.json sentence_bert_config.json router_config.json chat_template.json scheduler_config.json
    video_preprocessor_config.json hf_quant_config.json quantize_config.json
""".split()  # noqa: SIM905


def each(function: Callable[[Item], Result], items: Iterable[Item], place: object) -> list[Result]:
    """A map, whose calls wait side by side if they are about somewhere remote."""
    items = list(items)
    if not (isinstance(place, RemotePath | RemoteFile) or urls.is_url(place)) or len(items) < 2:
        return [*map(function, items)]
    pool = ThreadPoolExecutor(CONNECTIONS, "ckpt_fast")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


_Base = Path if TYPE_CHECKING else object


class RemotePath(_Base):  # type: ignore[valid-type,misc]
    """As text, it has no secrets. The paths that are made from one share all that any has found out."""

    def __init__(self, url: str, known: dict[Any, Any] | None = None) -> None:
        self._is_http = urls.is_http(url)
        stem, mark, query = url.partition("?") if self._is_http else (url, "", "")
        self._stem, self._query = stem.rstrip("/"), mark + query
        self._known = {} if known is None else known

    @property
    def url(self) -> str:
        return self._stem + self._query

    def __str__(self) -> str:
        return urls.shown(self._stem)

    __fspath__ = __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._stem == other._stem

    def __reduce__(self) -> Any:
        return RemotePath, (self.url,)

    def __hash__(self) -> int:
        return hash(self._stem)

    def __lt__(self, other: Any) -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: Any) -> RemotePath:
        name = quote(str(name)) if self._is_http else str(name)
        return RemotePath(f"{self._stem}/{name}{self._query}", self._known)

    @property
    def parent(self) -> RemotePath:
        above, _, _ = self._stem.rpartition("/")
        return self if above.endswith(":/") else RemotePath(above + self._query, self._known)

    @property
    def name(self) -> str:
        own = str(self).rpartition("/")[2]
        return unquote(own) if self._is_http else own

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def absolute(self) -> RemotePath:
        return self

    def afresh(self) -> RemotePath:
        return RemotePath(self.url)

    def _once(self, what: str, find: Callable[[], Any], missing: Any) -> Any:
        if (what, self._stem) not in self._known:
            try:
                self._known[what, self._stem] = find()
            except MissingFileError:
                self._known[what, self._stem] = missing
        return self._known[what, self._stem]

    def entry(self) -> Entry | None:
        listed = self._known.get(("children", self.parent._stem))
        found = listed and listed.get(self.name)
        if found and (found.is_folder or found.size is not None):
            return found
        # An index page may leave out what is hidden.
        is_on_page = self._known.get(("page", self.parent._stem)) and not self.name.startswith(".")
        if (
            listed is not None
            and not found
            and (is_on_page or not self._is_http)
            and self.parent != self
        ):
            return None
        client = client_for(self.url)
        return self._once("entry", lambda: client.ask(self.url, client.info, self.url), None)

    def children(self) -> dict[str, Entry]:
        def listed() -> dict[str, Entry]:
            client = client_for(self.url)
            if not self._is_http:
                return client.ask(self.url, client.children, self.url)
            with suppress(MissingFileError, RefusedError):
                if found := client.ask(self.url, client.children, self.url):
                    self._known["page", self._stem] = not found.keys().isdisjoint(_USUAL)
                    return found
            found = {
                name: own for name, own in zip(_USUAL, each(self._probed, _USUAL, self)) if own
            }
            if found and self._known.setdefault("guessed", self) is self:
                warn(f"{self} has no index page, so only the files with usual names are read")
            return found

        return self._once("children", listed, {})

    def _probed(self, name: str) -> Entry | None:
        def entry() -> Entry | None:
            with suppress(RefusedError):  # as a bucket says of what is not there
                return (self / name).entry()
            return None

        return self._once(f"probed {name}", entry, None)

    def exists(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        if self._is_http and not re.search(
            r"\.(safetensors|sft|json|bin|pth?|ckpt|tar|th)$", self.name
        ):
            found = self.parent._probed(self.name) if self.parent != self else None
            return found.is_folder if found else bool(self.children())
        return bool((found := self.entry()) and found.is_folder)

    def is_file(self) -> bool:
        # With no listing to go by, a web server's refusal is taken to mean that there is no such file.
        listed = self._known.get(("children", self.parent._stem)) or {}
        found = (
            self.parent._probed(self.name)
            if self._is_http and self.name not in listed
            else self.entry()
        )
        return bool(found and not found.is_folder)

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.file().size)

    def file(self) -> RemoteFile:
        if (found := self.entry()) is None or found.is_folder:
            raise MissingFileError(f"{self} {'is a directory' if found else 'does not exist'}")
        return RemoteFile.at(self.url, found)

    def read_bytes(self) -> bytes:
        file = self.file()
        if (data := self._once("bytes", lambda: file.read(0, file.size), None)) is None:
            raise changed(self.url)
        return data

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        first, _, rest = pattern.partition("/")
        names = (
            fnmatch.filter(sorted(self.children()), first)
            if re.search(r"[*?[]", first)
            else [first]
        )
        for own in (
            self / name for name in names if first.startswith(".") or not name.startswith(".")
        ):
            yield from own.glob(rest) if rest else [own] * own.exists()


class RemoteFile(SourceFile):
    """Its `path` has no secrets, and its `inode` stands for its place and version."""

    url: str
    version: str
    _head = b""  # its first bytes, which are read more than once

    @classmethod
    def at(cls, url: str, entry: Entry) -> RemoteFile:
        identity = hashlib.sha256(f"{urls.shown(url)} {entry.version}".encode()).digest()
        file = cls(
            urls.shown(url), entry.size or 0, 0, 0, int.from_bytes(identity[:16], "little"), "pread"
        )
        file.url, file.version = url, entry.version
        return file

    def is_current(self) -> bool:
        if client_for(self.url).pins_versions and self.version:
            return True
        return RemotePath(self.url).entry() == (False, self.size, self.version)

    def __getstate__(self) -> dict[str, str]:
        return {"url": self.url, "version": self.version}

    def keep_whole(self) -> None:
        self._head = self.read(0, self.size)

    def is_settled(self) -> bool:
        return bool(self.version)

    def beside(self, name: str) -> Path:
        return RemotePath(self.url).with_name(name)

    def read(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self.size)
        if end <= _HEAD_BYTES and offset < end:
            self._head = self._head or self.fetch(0, min(self.size, _HEAD_BYTES))
            return self._head[offset:end]
        starts = range(offset, end, REQUEST_BYTES)
        return b"".join(each(lambda at: self.fetch(at, min(at + REQUEST_BYTES, end)), starts, self))

    def fetch(self, start: int, end: int) -> bytes:
        """In one request."""
        if end <= len(self._head):
            return self._head[start:end]
        client = client_for(self.url)
        data = client.ask(self.url, client.read, self.url, self.version, start, end, self.size)
        if len(data) != end - start:
            raise StorageError(
                f"{self}: the server sent {len(data):,} bytes of the {end - start:,} that were asked for"
            )
        return data


def open_file(path: Path, io: Io = "auto") -> SourceFile:
    return path.file() if isinstance(path, RemotePath) else SourceFile.open(path, io)
