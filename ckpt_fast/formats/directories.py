"""What the files of a model directory are for, told by their names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ckpt_fast.errors import FormatError, MissingFileError, listing
from ckpt_fast.formats.files import read_json, read_json_object

SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".th")

# In the order that transformers, diffusers and PEFT prefer them.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model", "pytorch_model")

# Loaders let these take the place of parts of tokenizer_config.json.
TOKENIZER_OVERRIDES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
TOKENIZER_FILES = (
    *TOKENIZER_OVERRIDES,
    *("tokenizer*.json", "tokenizer.model*", "vocab*.json", "vocab*.txt", "merges.txt"),
    *("*piece*.model", "spm*.model", "*.spm", "*.tiktoken", "bpe.codes", "dict.txt"),
    *("normalizer.json", "tekken.json"),
)
# Only files known to describe a model are copied, since a run's folder also holds data and logs.
SIDE_FILES = (
    *TOKENIZER_FILES,
    *("*config.json", "config_*.json", "modules.json", "model_index.json", "params.json"),
    *("*.jinja", "LICENSE*", "NOTICE*"),
)

_SHARD = re.compile(r"-(\d{5,6})-of-(\d{5,6})")
# With a variant such as `.fp16`, which diffusers and transformers put in different places.
_STANDARD = re.compile(
    rf"({'|'.join(STEMS)})(\.(fp|bf)\d+)?(-\d+-of-\d+)?(\.(fp|bf)\d+)?\.(safetensors|bin)"
    r"(\.index(\.(fp|bf)\d+)?\.json)?",
    re.IGNORECASE,
)
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|rng_state|random_states|scaler")


def is_standard(name: str) -> bool:
    """Whether loaders take a file of this name for a directory's weights, or their index."""
    return _STANDARD.fullmatch(name) is not None


def is_whole_checkpoint(name: str) -> bool:
    """Whether a file is named like one step of a run, rather than a directory's weights or state."""
    weights = name.lower().endswith(SAFETENSORS_SUFFIXES + TORCH_SUFFIXES) and not name.startswith(
        "."
    )
    return weights and not (is_standard(name) or _SHARD.search(name) or _TRAINING_STATE.match(name))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def safe_relative(name: object, origin: Path) -> str:
    """A path given inside a file, provided that it stays within that file's directory."""
    path = PurePosixPath(name) if isinstance(name, str) and "\0" not in name else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise FormatError(f"{origin} points to {name!r}, which is not inside its directory")
    return "/".join(path.parts)


def _names(directory: Path) -> list[str]:
    return sorted(name for name in os.listdir(directory) if not name.startswith("."))


def weight_files(directory: Path) -> list[Path]:
    """The index, or else the files, that hold the weights directly inside a directory."""
    names = [name for name in _names(directory) if not (directory / name).is_dir()]
    for suffixes in (SAFETENSORS_SUFFIXES, TORCH_SUFFIXES):
        sets: dict[str, list[str]] = {}
        for name in names:
            if name.lower().endswith(suffixes) and not _TRAINING_STATE.match(name):
                sets.setdefault(_SHARD.sub("", name), []).append(name)
        for name in names:
            # diffusers puts a variant inside the name: x.safetensors.index.fp16.json.
            if index := re.fullmatch(r"(.+)(\.\w+)\.index(\.\w+)?\.json", name):
                whole = index[1] + (index[3] or "") + index[2]
                if index[2] in suffixes and whole not in sets.get(whole, []):
                    sets[whole] = [name]
        if sets:
            chosen = _choose(directory, sets, separable=suffixes is SAFETENSORS_SUFFIXES)
            return [
                directory / name for whole in chosen for name in _complete(directory, whole, sets)
            ]
    return []


def holds_model(directory: Path) -> bool:
    return (directory / "model_index.json").exists() or bool(weight_files(directory))


def passed_over(directory: Path, read: Iterable[str]) -> list[str]:
    """Unread files that may hold more of the model, as a value head does, not another copy of it."""
    others = set(_names(directory)).difference(read)
    if (directory / "model_index.json").exists():
        return []
    copies = (*STEMS, "consolidated")
    return sorted(
        n for n in others if n.endswith(SAFETENSORS_SUFFIXES) and not n.startswith(copies)
    )


def shard_set(name: str) -> str:
    """The same for the shards of one checkpoint."""
    return _SHARD.sub("", name)


def _choose(directory: Path, sets: dict[str, list[str]], separable: bool) -> list[str]:
    for stem in STEMS:
        if exact := [name for name in sets if name.rpartition(".")[0] == stem]:
            return exact[:1]
    variants = [name for name in sets if name.partition(".")[0] in STEMS]
    if len(variants) == 1:
        return variants
    if len(sets) == 1 or (separable and not variants):
        return list(sets)
    raise FormatError(
        f"{directory} holds several checkpoints:{listing(list(sets), 10)}\nName the one you mean."
    )


def _complete(directory: Path, whole: str, sets: dict[str, list[str]]) -> list[str]:
    names = sets[whole]
    if whole in names:
        return [whole]
    for shard in filter(None, map(_SHARD.search, names)):
        before, after, width = (
            shard.string[: shard.start()],
            shard.string[shard.end(1) :],
            len(shard[1]),
        )
        first = 0 if f"{before}-{0:0{width}}{after}" in names else 1
        expected = [f"{before}-{first + i:0{width}}{after}" for i in range(int(shard[2]))]
        if missing := sorted(set(expected) - set(names)):
            raise MissingFileError(f"{directory} lacks shards:{listing(missing, 10)}")
        if len(names) > len(expected) + (not first):
            raise FormatError(
                f"{directory} holds shards of more than one save:{listing(names, 10)}"
            )
        break
    return names


def declared_folders(directory: Path) -> list[str]:
    """The components of a diffusers pipeline, or the modules of a sentence-transformers model."""
    pipeline, modules = directory / "model_index.json", directory / "modules.json"
    entries = read_json_object(pipeline).items()
    folders = [
        safe_relative(name, pipeline)
        for name, entry in entries
        if isinstance(entry, list) and entry and entry[0] is not None and not name.startswith("_")
    ]
    if modules.is_file() and isinstance(listed := read_json(modules), list):
        folders += [
            safe_relative(m.get("path", ""), modules) for m in listed if isinstance(m, dict)
        ]
    for folder in list(folders):
        router = directory / folder / "router_config.json"
        routes = read_json_object(router).get("types")
        folders += [f"{folder}/{safe_relative(name, router)}".lstrip("/") for name in routes or ()]
    return [folder for folder in dict.fromkeys(folders) if folder]


def side_files(directory: Path) -> dict[str, Path]:
    """The configs, tokenizers and templates of a model directory, by their relative paths."""
    folders = ["", *declared_folders(directory)]
    folders += [
        name
        for name in _names(directory)
        if re.fullmatch(r"\d+_\w+|additional_chat_templates|tokenizer\w*", name)
    ]
    found = {}
    for folder in dict.fromkeys(folders):
        if not (directory / folder).is_dir():
            continue
        patterns = SIDE_FILES + (("*.py",) if _has_custom_code(directory / folder) else ())
        for name in _names(directory / folder):
            if matches(name, patterns) and (path := directory / folder / name).is_file():
                found[str(PurePosixPath(folder, name))] = path
    return found


def _has_custom_code(directory: Path) -> bool:
    configs = ("config.json", "tokenizer_config.json")
    return any("auto_map" in read_json_object(directory / name) for name in configs)
