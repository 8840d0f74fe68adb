"""Fetches `hf://org/name[@revision][/path]` sources: one set of weights, and the side files."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from ckpt_fast.errors import ArgumentError, MissingFileError, StorageError, printable
from ckpt_fast.formats import directories

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)(?:@(refs/\w+/[^/]+|[^/]+))?(?:/(.*))?")

# Repositories often hold the same weights several times over. Each row is tried only if the rows
# above it found nothing.
_WEIGHT_PATTERNS = (
    [f"{stem}{shard}.safetensors" for stem in directories.STEMS for shard in ("", "-*[0-9]")],
    ["*.safetensors"],
    [f"{stem}{shard}.bin" for stem in directories.STEMS for shard in ("", "-*[0-9]")],
    [f"*{suffix}" for suffix in directories.TORCH_SUFFIXES],
)


def fetch(address: str) -> Path:
    """The local file or directory for an address, downloaded if it is not in the Hub cache."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None or ".." in address.split("/"):
        raise ArgumentError(f"{address!r} is not of the form hf://org/name[@revision][/path]")
    repository, revision, inner = parts[1], parts[2], (parts[3] or "").strip("/")

    def download(folder: str, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HfHubHTTPError, HFValidationError

        place = PurePosixPath(folder)
        try:
            return Path(
                snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=[str(place / pattern) for pattern in patterns],
                    ignore_patterns=[str(place / "*/*")],
                )
            )
        except (HfHubHTTPError, HFValidationError, FileNotFoundError) as error:
            reason = printable(str(error).strip().splitlines()[0])
            raise MissingFileError(f"cannot fetch {address}: {reason}") from None
        except Exception as error:  # the HTTP client, and so its errors, varies by release
            raise StorageError(f"cannot fetch {address}: {printable(error)}") from error

    def download_model(folder: str) -> Path:
        local = download(folder, [*directories.SIDE_FILES, "*.py", "*.index*.json"]) / folder
        for patterns in _WEIGHT_PATTERNS:
            if (local / "model_index.json").exists():
                break  # loose weights beside a pipeline are single-file copies of it
            download(folder, patterns)
            if any(directories.matches(path.name, patterns) for path in local.glob("*")):
                break
        return local

    if inner.lower().endswith(directories.SAFETENSORS_SUFFIXES + directories.TORCH_SUFFIXES):
        folder, _, name = inner.rpartition("/")
        return download(folder, [name, "adapter_config.json"]) / inner
    root = download_model(inner)
    fetched: set[str] = set()
    # A folder may declare more folders.
    while wanted := set(directories.declared_folders(root)) - fetched:
        for folder in sorted(wanted):
            download_model(str(PurePosixPath(inner, folder)))
        fetched |= wanted
    return root
