"""Ranged reads of `hf://models/org/name@commit/path`, which leave nothing in the Hub's cache."""

from __future__ import annotations

import functools
import re
from typing import Any
from urllib.parse import urlsplit

from ckpt_fast.storage import clients
from ckpt_fast.storage.clients import BusyError, Client, Entry, check_range


def url_of(kind: str, repository: str, commit: str, path: str) -> str:
    return f"hf://{kind}s/{repository}@{commit}/{path}".rstrip("/")


def _parsed(url: str) -> tuple[tuple[str, str, str], str]:
    if (found := re.fullmatch(r"hf://(\w+)s/([^@]+)@(\w+)/?(.*)", url)) is None:
        raise FileNotFoundError
    return (found[1], found[2], found[3]), found[4]


@functools.lru_cache(32)
def _sizes(kind: str, repository: str, commit: str) -> dict[str, int]:
    from huggingface_hub import HfApi

    entries = HfApi().list_repo_tree(repository, repo_type=kind, revision=commit, recursive=True)
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


class Hub(Client):
    pins_versions = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # The Hub limits how often it is asked where a file is. The places that it names are not limited.
        self._places: dict[str, str] = {}

    def info(self, url: str) -> Entry:
        which, path = _parsed(url)
        if path in _sizes(*which):
            return Entry(False, _sizes(*which)[path], which[2])
        if not self.children(url):
            raise FileNotFoundError
        return Entry(True)

    def children(self, url: str) -> dict[str, Entry]:
        which, path = _parsed(url)
        prefix = f"{path}/" if path else ""
        inside = (
            (n[len(prefix) :], size) for n, size in _sizes(*which).items() if n.startswith(prefix)
        )
        return {name.partition("/")[0]: Entry("/" in name, size, which[2]) for name, size in inside}

    def read(self, url: str, version: str, start: int, end: int, size: int) -> bytes:
        from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        (kind, repository, commit), path = _parsed(url)
        own = hf_hub_url(repository, path, repo_type=kind, revision=commit)
        is_fresh = url not in self._places
        place = self._places[url] = self._places.get(url) or get_hf_file_metadata(own).location
        headers = build_hf_headers() if urlsplit(place).netloc == urlsplit(own).netloc else {}
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", place, headers=headers, timeout=clients.TIMEOUT_SECONDS
        ) as answer:
            if answer.status_code in (401, 403) and not is_fresh:
                self._places.pop(url, None)
                raise BusyError("its signed address expired")
            check_range(
                url, answer.status_code, answer.headers.get("Content-Range"), start, end, size
            )
            return bytes(answer.read())

    def is_passing(self, error: Exception) -> bool:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        dropped = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        return super().is_passing(error) or dropped or status == 429 or status >= 500
