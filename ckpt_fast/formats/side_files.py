"""Which of a model directory's other files go with its weights.

Loaders read more names than any list has. So small files go unless they are known not to belong.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ckpt_fast.errors import file_errors, listing, warn
from ckpt_fast.formats import directories
from ckpt_fast.formats.directories import matches
from ckpt_fast.storage.listing import Listing, join
from ckpt_fast.storage.remote import RemotePath

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model*", "vocab*.json", "vocab*.txt", "merges.txt"),
    *("*piece*.model", "spm*.model", "*.spm", "*.tiktoken", "bpe.codes", "dict.txt", "tekken.json"),
)
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_FILES = (
    *VOCABULARIES,
    *CHAT_TEMPLATES,
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
)
# These show that a folder is a model's, and not just a place where a checkpoint lies.
_CONFIGS = ("config.json", "adapter_config.json", "modules.json", "model_index.json", "params.json")
# Known to describe a model, and so copied from any folder and at any size.
KNOWN = (
    *TOKENIZER_FILES,
    *_CONFIGS,
    "*config.json",
    "config_*.json",
    "*.jinja",
    "LICENSE*",
    "NOTICE*",
)
DOCUMENTS = ("README*", "*.md", "*.pdf", "*.ipynb", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.webp")

SMALL_BYTES = 10_000_000
_MOST_IN_A_FOLDER = 200  # more than this are data
_DEPTH = 2  # of folders that nothing declares

_SPLITS = ("train*", "valid*", "val", "dev", "test*", "*dataset*")
_NOT_THE_MODELS = (
    # Logs and training state.
    *("*.log", "log.*", "log_*.txt", "*[_-]log.*", "*.out", "*.err", "stdout*", "stderr*"),
    *("*tfevents*", "*.wandb", "*results.json", "*results.txt", "trainer_*", "latest"),
    *("zero_to_fp32.py", "*.pyc", "*.lock", "*.tmp", "*~"),
    # Data.
    *(
        "*.jsonl",
        "*.parquet",
        "*.arrow",
        "data*.csv",
        "*metric*.csv",
        "*results*.csv",
        "*eval*.csv",
    ),
    *(f"{name}.{kind}" for name in _SPLITS for kind in ("json", "csv", "tsv")),
    # What is true of the inputs' weights alone.
    *("*.index*.json", "mergekit_config.y*ml", "*checksum*", "*sha256*", "*.md5", "*.chk", "*.sig"),
)
_PRIVATE = (
    *(".*", "*.pem", "*.key", "*.p12", "*.pfx", "*.env", "*netrc", "id_*sa*", "id_ed25519*"),
    *("*secret*", "*credential*", "*passw*", "*api?key*", "*apikey*", "*service?account*"),
    *("token", "token.*", "*[_-]token", "*[_-]token.txt", "stored_tokens", "kaggle.json"),
    *("*[_-]key", "*[_-]key.txt", "key.*", "keys.*", "auth.*", "cookies*"),
)
_HUB_TOKEN = rb"\bhf_[A-Za-z0-9]{30,}"
_SECRET = re.compile(
    _HUB_TOKEN + rb"|PRIVATE KEY-----|\bgh[pousr]_[A-Za-z0-9]{30}|\bAKIA[0-9A-Z]{16}\b"
    rb"|\bsk-(?=[A-Za-z_-]*\d)[\w-]{32}|://[\w.-]{1,64}:[\w+-]{8,}@"
    # A value with no digit is more likely a variable's name, or a placeholder.
    rb"|(?:_KEY|(?i:api_?key|secret(?:_access)?_key|password))[\"']?\s*[=:]\s*[\"']?"
    rb"(?=[A-Za-z/+]*\d)[A-Za-z0-9/+]{20}"
)


def candidates(files: Listing, read: set[str]) -> Iterator[tuple[str, bool]]:
    """Each side file, and whether it is small enough to go. `read` has the files of the weights."""
    declared = directories.declared_folders(files)
    is_model = not set(_CONFIGS).isdisjoint(files.files())
    folders = dict.fromkeys(["", *declared])
    for folder in list(folders):
        folders.update(dict.fromkeys(_folders_under(files, folder, is_model, _DEPTH)))
    # Beside weights of no standard name, a small torch file is more likely another checkpoint.
    standard = all(directories.is_standard(name.rpartition("/")[2]) for name in read)
    for folder in folders:
        for name in files.files(folder):
            relative = join(folder, name)
            if relative in read or (size := files.size(relative)) is None:
                continue
            if _is_private(name):
                continue
            if matches(name, KNOWN):
                yield relative, True
            elif is_model and not matches(name.lower(), _NOT_THE_MODELS):
                if not directories.is_weights(name):
                    yield relative, size <= SMALL_BYTES
                elif standard and directories.is_accessory(name) and size <= SMALL_BYTES:
                    yield relative, True


def _folders_under(files: Listing, parent: str, is_model: bool, depth: int) -> Iterator[str]:
    for name in files.folders(parent) if depth else ():
        folder = join(parent, name)
        known = re.fullmatch(rf"\d+_\w+|{TEMPLATE_FOLDER}|tokenizer\w*", name)
        if not known and (
            not is_model
            or directories.is_other_work(name)
            or files.is_link(folder)
            or len(files.files(folder)) + len(files.folders(folder)) > _MOST_IN_A_FOLDER
            or directories.has_weights(files, folder)
        ):
            continue
        yield folder
        yield from _folders_under(files, folder, is_model, depth - 1)


def _is_private(name: str) -> bool:
    """A model's code may be named like anything, and so is judged by its text alone."""
    return matches(name.lower(), [".*"] if name.endswith(".py") else _PRIVATE)


def without_token(config: bytes) -> bytes:
    return re.sub(_HUB_TOKEN, b"", config)


def held(path: Path) -> bytes | Path:
    """A side file's bytes if it is remote, and else its path."""
    return path.read_bytes() if isinstance(path, RemotePath) else path


def _public(path: Path) -> bytes | Path | None:
    """None for a secret. A model cannot do without its config, so a token in that is blanked."""
    if _is_private(os.path.basename(os.path.realpath(path))):
        return None
    if matches(path.name, ("tokenizer_config.json", *_CONFIGS)):
        content = path.read_bytes()
        blanked = without_token(content)
        return path if blanked == content else blanked
    return (
        path
        if matches(path.name, TOKENIZER_FILES) or not _SECRET.search(path.read_bytes())
        else None
    )


def side_files(directory: Path, read: set[str]) -> dict[str, bytes | Path]:
    """By their relative paths. What may be wanted, and is left out, is named in a note."""
    found, left_out = {}, []
    with file_errors(directory):
        for name, is_small in candidates(Listing(directory), read):
            if name == "README.md" and is_unedited(directory / name):
                continue  # it is true of the inputs' weights alone
            if not is_small:
                left_out.append(f"{name}, which is large")
            elif (content := _public(directory / name)) is None:
                left_out.append(f"{name}, which seems to hold a key or password")
            else:
                found[name] = content if isinstance(content, bytes) else held(content)
                if isinstance(content, bytes):
                    left_out.append(f"the Hugging Face token in {name}")
    if left_out:
        warn(f"did not copy these from {directory}:{listing(left_out, 10)}")
    return found


def is_tokenizers(name: str) -> bool:
    return matches(name, TOKENIZER_FILES) or name.startswith(f"{TEMPLATE_FOLDER}/")


def tokenizer_files(directory: Path) -> dict[str, bytes | Path]:
    files = Listing(directory)
    names = [name for name in files.files() if matches(name, TOKENIZER_FILES)]
    names += [join(TEMPLATE_FOLDER, name) for name in files.files(TEMPLATE_FOLDER)]
    with file_errors(directory):
        found = {name: _public(directory / name) for name in names if files.size(name) is not None}
    return {
        name: own if isinstance(own, bytes) else held(own)
        for name, own in found.items()
        if own is not None
    }


def signed(document: bytes) -> bytes:
    """With a last line by which a later save knows that we wrote it, and that nobody has edited it."""
    digest = hashlib.sha256(document).hexdigest()[:16]
    return document + f"\n<!-- ckpt_fast {digest} -->\n".encode()


def is_unedited(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > SMALL_BYTES:
        return False
    with file_errors(path):
        content = path.read_bytes()
    return content == signed(content[: -len(signed(b""))])
