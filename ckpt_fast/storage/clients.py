"""What we ask of a remote file system. fsspec's back ends do the protocols and the credentials.

S3, HTTP and the Hub read for themselves, since `cat_file` can neither pin a version, nor tell that a
server ignores a range before it has downloaded the whole file.
"""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from ckpt_fast.errors import (
    ArgumentError,
    ChangedError,
    CheckpointError,
    MissingFileError,
    MissingPackageError,
    StorageError,
    printable,
)
from ckpt_fast.storage.urls import is_http, scrubbed, shown

Result = TypeVar("Result")

CONNECTIONS = 32
ATTEMPTS, FIRST_WAIT_SECONDS, TIMEOUT_SECONDS = 5, 0.25, 60
_PACKAGES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "http": "aiohttp",
    "https": "aiohttp",
}


class Entry(NamedTuple):
    is_folder: bool
    size: int | None = None  # None if it has yet to be asked for
    version: str = ""


class BusyError(OSError):
    """The server asked us to try again."""


class RefusedError(StorageError):
    """For want of permission, which a server may also say of what is not there."""


class Client:
    pins_versions = False  # whether a read of a changed object fails by itself

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def key(self, url: str) -> str:
        return str(self.fs._strip_protocol(re.sub(r"^([\w+.-]+::)+", "", url)))

    def info(self, url: str) -> Entry:
        self.fs.invalidate_cache()
        return _entry(self.fs.info(self.key(url)))

    def children(self, url: str) -> dict[str, Entry]:
        self.fs.invalidate_cache()
        inside = self.key(url).rstrip("/") + "/"
        listed = ((own["name"].rstrip("/"), own) for own in self.fs.ls(self.key(url), detail=True))
        found = {
            name.rpartition("/")[2]: _entry(own) for name, own in listed if f"{name}/" != inside
        }
        # A listing may spell a version otherwise than `info` does, with which it is compared.
        return (
            found if self.pins_versions else {k: Entry(own.is_folder) for k, own in found.items()}
        )

    def read(self, url: str, version: str, start: int, end: int, size: int) -> bytes:
        with self.fs.open(self.key(url), "rb", cache_type="none") as file:
            file.seek(start)
            return bytes(file.read(end - start))

    def is_passing(self, error: Exception) -> bool:
        """Whether another attempt may work."""
        return isinstance(error, ConnectionError | TimeoutError | BusyError)

    def ask(
        self, url: str, request: Callable[..., Result], *arguments: Any, attempts: int = ATTEMPTS
    ) -> Result:
        """With a bounded number of attempts, and errors of ours that give no secret away."""
        for attempt in range(1, attempts + 1):
            try:
                return request(*arguments)
            except CheckpointError:
                raise
            except FileNotFoundError as error:
                whose = "the bucket of " * ("specified bucket" in str(error))
                failure: Exception = MissingFileError(f"{whose}{shown(url)} does not exist")
            except Exception as error:  # each back end has its own kinds
                if self.is_passing(error) and attempt < attempts:
                    time.sleep(FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
                    continue
                tries = f", after {attempt} attempts" * (attempt > 1)
                reason = printable(scrubbed(error) or type(error).__name__)
                kind = RefusedError if isinstance(error, PermissionError) else StorageError
                failure = kind(f"{shown(url)}: {reason}{tries}")
            break
        raise failure  # out here, so that the first error is not its context


def _entry(info: Mapping[str, Any]) -> Entry:
    stamps = (
        info.get(key) for key in ("ETag", "etag", "generation", "mtime", "last_modified", "created")
    )
    return Entry(info["type"] == "directory", info.get("size"), str(next(filter(None, stamps), "")))


def changed(url: str) -> ChangedError:
    return ChangedError(f"{shown(url)} changed or went away after it was opened; open it again")


def check_status(status: int) -> None:
    if status in (404, 410):
        raise FileNotFoundError
    if status in (408, 429) or status >= 500:
        raise BusyError(f"the server answered {status}")
    if status >= 300:
        raise (PermissionError if status in (400, 401, 403) else OSError)(
            f"the server answered {status}"
        )


def check_range(url: str, status: int, served: str | None, start: int, end: int, size: int) -> None:
    """`served` is the answer's Content-Range."""
    if status in (404, 412, 416):
        raise changed(url)
    check_status(status)
    if status != 206 and end - start == size:
        return
    if status != 206 or not (found := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", served or "")):
        raise StorageError(
            f"{shown(url)}: the server ignores Range, so it cannot be read in parts. Download it"
        )
    if found[3] not in ("*", str(size)):
        raise changed(url)
    if (int(found[1]), int(found[2]) + 1) != (start, end):
        raise StorageError(f"{shown(url)}: the server sent {served}, for bytes {start}-{end - 1}")


class _Asynchronous(Client):
    pins_versions = True

    def wait_for(self, call: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self.fs.loop, call, *arguments)

    def is_passing(self, error: Exception) -> bool:
        import aiohttp

        dropped = aiohttp.ClientPayloadError | aiohttp.ClientConnectionError
        return super().is_passing(error) or isinstance(error, dropped)


class S3(_Asynchronous):
    def call(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key, _ = self.fs.split_path(url)
        place = {"Prefix" if method.startswith("list") else "Key": key}
        return self.ask(
            url,
            lambda: self.fs.call_s3(
                method, self.fs.s3_additional_kwargs, Bucket=bucket, **place, **arguments
            ),
        )

    def read(self, url: str, version: str, start: int, end: int, size: int) -> bytes:
        async def get() -> Any:
            bucket, key, _ = self.fs.split_path(url)
            pinned = {"IfMatch": version} if version else {}
            try:
                answer = await self.fs._call_s3(
                    "get_object",
                    Bucket=bucket,
                    Key=key,
                    Range=f"bytes={start}-{end - 1}",
                    **pinned,
                    **self.fs.req_kw,
                )
            except OSError as error:
                if _s3_status(error) in (404, 412, 416):
                    raise changed(url) from None
                raise
            try:
                status = answer["ResponseMetadata"]["HTTPStatusCode"]
                check_range(url, status, answer.get("ContentRange"), start, end, size)
                return await answer["Body"].read()
            finally:
                answer["Body"].close()

        return bytes(self.wait_for(get))

    def is_passing(self, error: Exception) -> bool:
        from botocore import exceptions

        dropped = (
            exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
        )
        status = _s3_status(error)
        return (
            super().is_passing(error)
            or isinstance(error, dropped)
            or status in (408, 429)
            or status >= 500
        )


def _s3_status(error: Exception) -> int:
    answer = getattr(error.__cause__, "response", None) or {}
    return int(answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


class Http(_Asynchronous):
    async def _get(self, url: str, start: int, end: int, headers: Mapping[str, str]) -> Any:
        import aiohttp
        import yarl

        options = {
            "timeout": aiohttp.ClientTimeout(
                sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS
            ),
            **self.fs.kwargs,
        }
        ranged = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity", **headers}
        options["headers"] = {**options.get("headers", {}), **ranged}
        # A signature holds only for the very text of its query.
        stem, mark, query = url.partition("?")
        exact = yarl.URL(quote(stem, "%/:@!$&'()*+,;=[]") + mark + query, encoded=True)
        return await (await self.fs.set_session()).get(exact if mark else url, **options)

    def info(self, url: str) -> Entry:
        async def first_byte() -> Entry:  # a signed URL allows no HEAD
            async with await self._get(url, 0, 1, {}) as answer:
                if answer.status == 416:
                    return Entry(False, 0)
                check_status(answer.status)
                total = answer.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(total) if total.isdigit() else answer.content_length
                is_page = answer.content_type == "text/html" and answer.url.path.endswith("/")
                if size is None and not is_page:
                    raise StorageError(f"{shown(url)}: the server does not say how large it is")
                return Entry(is_page, size, _version_in(answer.headers))

        return self.wait_for(first_byte)

    def children(self, url: str) -> dict[str, Entry]:
        """From the server's index page."""
        import aiohttp

        inside = url.partition("?")[0].rstrip("/") + "/"
        try:
            every = self.fs.ls(inside, detail=False)
        except aiohttp.ClientResponseError as error:
            check_status(error.status)
            raise
        links = [own.removeprefix(inside) for own in every if own.startswith(inside)]
        direct = (own for own in links if re.fullmatch(r"[^/?#]+/?", own) and own.strip("./"))
        return {unquote(own.rstrip("/")): Entry(own.endswith("/")) for own in direct}

    def read(self, url: str, version: str, start: int, end: int, size: int) -> bytes:
        async def get() -> Any:
            async with await self._get(url, start, end, {}) as answer:
                check_range(
                    url, answer.status, answer.headers.get("Content-Range"), start, end, size
                )
                if _version_in(answer.headers) != version:
                    raise changed(url)
                return await answer.read()

        return bytes(self.wait_for(get))


def _version_in(headers: Mapping[str, str]) -> str:
    return headers.get("ETag") or headers.get("Last-Modified") or ""


def client_for(url: str) -> Client:
    return _client(os.getpid(), re.sub(r"(://[^/?]*).*", r"\1", url, flags=re.DOTALL))


@functools.cache
def _client(process: int, root: str) -> Client:
    import fsspec

    scheme = root.rpartition("::")[2].partition(":")[0].lower()
    if scheme == "hf":
        from ckpt_fast.storage.hub_client import Hub

        return Hub(None)
    try:
        if root.startswith("s3:"):
            given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            # We retry, also within a body. botocore's own pool would hold most requests back.
            ours = {"max_pool_connections": 2 * CONNECTIONS, "retries": {"total_max_attempts": 1}}
            fs = fsspec.filesystem(
                "s3", config_kwargs=ours | given, use_listings_cache=False, skip_instance_cache=True
            )
            fs.retries = 1
            return S3(fs)
        if is_http(root):
            return Http(fsspec.filesystem("http", use_listings_cache=False))
        return Client(fsspec.core.url_to_fs(root)[0])
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else printable(error)
        raise MissingPackageError(f"{scheme}:// needs another package: {remedy}") from None
    except Exception as error:
        reason = printable(scrubbed(error))
    raise ArgumentError(f"cannot use {shown(root)}: {reason}")
