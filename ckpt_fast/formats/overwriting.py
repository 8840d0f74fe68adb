"""What has to leave a directory so that a new checkpoint can take the place of its old one.

Only what belongs to the old model, and would conflict with the new, is removed. Nothing is reached
through a link, since what it points to is not the output's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckpt_fast.errors import FormatError, OutputExistsError, listing
from ckpt_fast.formats import directories, side_files
from ckpt_fast.formats.directories import matches
from ckpt_fast.storage.listing import Listing, join
from ckpt_fast.storage.locations import is_taken

# Loaders would apply these to the new weights, whatever their config says.
_LAYOUTS = ("model_index.json", "modules.json", "hf_quant_config.json", "quant*_config.json")
# A loader may take an old one of these ahead of a new one.
_PROCESSORS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# Stop tokens and prompts, which are those of the model that the old config describes.
_USAGE = ("generation_config.json", "config_sentence_transformers.json", "sentence_*_config.json")
_OTHER_COPIES = ("consolidated*", "*.non_ema*", "*model.ema*", "tf_model*", "flax_model*")

Contents = Mapping[str, bytes | Path]


class Clearance(NamedTuple):
    leaving: list[str]  # in order: a directory no longer loads once the first has gone
    notes: list[str]


def shadows(path: Path) -> list[str]:
    """A note, if a loader of a file's directory would take older weights ahead of that file."""
    rivals = [name for name in directories.ahead_of(path.name) if (path.parent / name).exists()]
    return [f"a loader of {path.parent} takes {name}, and not {path.name}" for name in rivals[:1]]


def clearance(
    directory: Path, names: Sequence[str], small_files: Contents, read: set[str]
) -> Clearance:
    """For an output of the files `names`, of which all but the weights are in `small_files`.

    `read` has the names of its inputs that lie in the directory.
    """
    old = Listing(directory)
    links = {link for name in names if (link := _link_above(directory, name))}
    incoming: dict[str, set[str]] = {}
    for name in names:
        if not _link_above(directory, name):
            folder, _, own = name.rpartition("/")
            incoming.setdefault(folder, set()).add(own)
    replaced = [n for n in names if not _link_above(directory, n) and is_taken(directory / n)]
    for name in replaced:
        if (directory / name).is_dir() and not (directory / name).is_symlink():
            raise OutputExistsError(f"{directory / name} is a directory in the output's way")
    changed = [
        n for n in replaced if n not in small_files or not _holds(directory / n, small_files[n])
    ]
    if not directories.holds_checkpoint(old):
        if clashes := [*sorted(links), *changed]:
            raise OutputExistsError(
                f"{directory} holds no checkpoint, so the output would replace files that are not "
                f"a model's:{listing(clashes, 10)}\nWrite to another directory, or move them"
            )
        return Clearance(replaced, [])
    # A model and an adapter are two checkpoints, though they may share a directory.
    adapter = any(name.startswith("adapter_model") for name in names)
    _check_neighbors(old, adapter, changed, small_files, read)
    conflicts = {
        _link_above(directory, name) or name
        for folder in {"", *incoming}
        for name in _conflicts(old, folder, incoming.get(folder, set()), adapter, small_files)
    }
    removed = sorted(conflicts.difference(names, links))
    leaving = sorted({*replaced, *removed, *links}, key=_turn_to_leave)
    unusual = [
        n
        for n in changed
        if not _is_usual(PurePosixPath(n).name) and not side_files.is_unedited(directory / n)
    ]
    sections = {
        "removes what would conflict with the new model": removed,
        "replaces these links with folders, and leaves what they point to": sorted(links),
        "replaces these files with the model's own": unusual,
        "leaves these, which are not part of the new checkpoint, though loaders may use them": [
            name
            for folder in incoming
            for name in _misleading(old, folder, adapter)
            if name not in leaving
        ],
    }
    notes = [
        f"overwriting {directory} {what}:{listing(items)}"
        for what, items in sections.items()
        if items
    ]
    return Clearance(leaving, notes)


def _check_neighbors(
    old: Listing, adapter: bool, changed: list[str], small_files: Contents, read: set[str]
) -> None:
    """Refuse to spoil the other checkpoint of a directory, or to be hidden by it."""
    weights = [name for name in old.files() if directories.is_standard(name)]
    has_model = old.has(directories.PIPELINE) or not all(map(_is_adapters, weights))
    if adapter and has_model and (clashes := [n for n in changed if not _is_adapters(n)]):
        raise OutputExistsError(
            f"the adapter would replace these files of the model in {old.directory}:"
            f"{listing(clashes, 10)}\nWrite to another directory"
        )
    if adapter:
        return
    if old.has("adapter_config.json") and (not has_model or any(map(_is_adapters, read))):
        raise OutputExistsError(
            f"{old.directory} holds an adapter, which loaders would apply on top of the new model. "
            "Write to another directory, or remove the adapter"
        )
    with suppress(FormatError):
        named = old.settings("config.json").get("transformers_weights")
        if named and "config.json" not in small_files:
            raise OutputExistsError(
                f"the config in {old.directory} sends loaders to {named!r}, and the new model has "
                "no config to replace it. Write to that file, or to another directory"
            )


def _is_adapters(name: str) -> bool:
    return name.startswith(("adapter_model", "adapter_config"))


def _link_above(directory: Path, name: str) -> str | None:
    """The outermost of a file's folders that is a link."""
    for folder in reversed(PurePosixPath(name).parents[:-1]):
        if (directory / folder).is_symlink():
            return str(folder)
        if (directory / folder).is_file():
            raise OutputExistsError(f"{directory / folder} is a file in the output's way")
    return None


def _holds(path: Path, content: bytes | Path) -> bool:
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    return path.is_file() and path.stat().st_size == size and path.read_bytes() == _read(content)


def _read(content: bytes | Path) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


def _is_usual(name: str) -> bool:
    return directories.is_standard(name) or matches(
        name, (*side_files.KNOWN, "mergekit_config.yml")
    )


def _turn_to_leave(name: str) -> tuple[bool, bool, str]:
    own = PurePosixPath(name).name
    return not directories.is_standard(own), ".index" not in own, name


def _conflicts(
    old: Listing, folder: str, incoming: set[str], adapter: bool, small_files: Contents
) -> Iterator[str]:
    if any(map(directories.is_standard, incoming)):
        yield from _old_weights(old, folder, adapter)
    if adapter and any(directories.is_standard(n) and not _is_adapters(n) for n in old.files()):
        return  # all the rest is the model's
    patterns: list[str] = [] if adapter else [*_LAYOUTS]
    if incoming.intersection(_PROCESSORS):
        patterns += _PROCESSORS
    # With no vocabulary of its own, the new model has only the old tokenizer to go by.
    config = small_files.get(join(folder, "tokenizer_config.json"), b"")
    has_vocabulary = any(matches(name, side_files.VOCABULARIES) for name in incoming)
    has_template = b'"chat_template"' in _read(config) or incoming & {*side_files.CHAT_TEMPLATES}
    if has_vocabulary:
        patterns += side_files.TOKENIZER_FILES
    if has_vocabulary or has_template:
        patterns += side_files.CHAT_TEMPLATES
        templates = join(folder, side_files.TEMPLATE_FOLDER)
        yield from (join(templates, name) for name in old.files(templates))
    if "config.json" in incoming and not _holds(
        old.directory / folder / "config.json", small_files[join(folder, "config.json")]
    ):
        patterns += _USAGE
    yield from (join(folder, name) for name in old.files(folder) if matches(name, patterns))


def _old_weights(old: Listing, folder: str, adapter: bool) -> Iterator[str]:
    """A variant such as model.fp16.safetensors is loaded only when asked for, and so may stay."""
    for name in old.files(folder):
        if directories.is_default(name) and name.startswith("adapter") == adapter:
            yield join(folder, name)
            if name.endswith(".json"):
                with suppress(FormatError):
                    shards = directories.indexed_files(old, join(folder, name))
                    yield from (s for s in shards if old.has(s) and directories.is_weights(s))


def _misleading(old: Listing, folder: str, adapter: bool) -> Iterator[str]:
    configs = () if adapter or folder else ("config.json", "adapter_config.json")
    for name in old.files(folder):
        variant = directories.is_standard(name) and not directories.is_default(name)
        if name in configs or variant or (not adapter and matches(name, _OTHER_COPIES)):
            yield join(folder, name)
