"""What the files of a model directory are for, told by their names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from ckpt_fast.errors import FormatError, MissingFileError, listing
from ckpt_fast.storage.listing import Listing, join
from ckpt_fast.storage.locations import safe_relative

SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".th", ".pth.tar", ".pt.tar")

# In the order that transformers, diffusers and PEFT prefer them.
STEMS = ("model", "diffusion_pytorch_model", "adapter_model", "pytorch_model")

_DEFAULTS = [f"{stem}{suffix}" for suffix in (".safetensors", ".bin") for stem in STEMS]
_ARRAY_SUFFIXES = (".npy", ".npz", ".pkl")
# Formats that we do not read, which beside a model's weights are usually conversions of them.
_CONVERSION_SUFFIXES = (
    *(".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".ggml", ".tflite", ".pb"),
    *(".mlmodel", ".engine", ".nemo", ".keras", ".distcp"),
)
PIPELINE = "model_index.json"

_SHARD = re.compile(r"-(\d{5,6})-of-(\d{5,6})")
# With a variant such as `.fp16`, which diffusers and transformers put in different places.
_STANDARD = re.compile(
    rf"({'|'.join(STEMS)})(\.(fp|bf)\d+)?(-\d+-of-\d+)?(\.(fp|bf)\d+)?\.(safetensors|bin)"
    r"(\.index(\.(fp|bf)\d+)?\.json)?",
    re.IGNORECASE,
)
_VARIANT = re.compile(r"\.(fp|bf)\d+", re.IGNORECASE)
_TRAINING_STATE = re.compile(
    r"training_(args|state)|trainer|optim(izer|\b|_)|(lr_)?scheduler|rng|random_states|scaler|sampler"
    r"|custom_checkpoint|extra_state|data(loader.*)?\.pt$"
)
_TABLE = re.compile(r"spk|speaker|voice|stats|mel|filter|kmeans|codebook|vocab|table|schema|label")
_LIKE_WEIGHTS = re.compile(r"model|weight|ckpt|checkpoint|head|lora|adapter|encoder|decoder")
_OTHER_WORK = re.compile(
    r"(tmp.)?checkpoints?([-_].*)?|(global_)?step.?\d+|(epoch.?)?\d+|runs|wandb|.*logs?|tensorboard|data(sets?)?"
    r"|__pycache__|v?env|node_modules|onnx|openvino|coreml|original|gguf|metal"
)


def is_standard(name: str) -> bool:
    """Whether loaders take a file of this name for a directory's weights, or their index."""
    return _STANDARD.fullmatch(name) is not None


def is_default(name: str) -> bool:
    """Whether loaders take it without being asked for a variant."""
    return is_standard(name) and not _VARIANT.search(name)


def ahead_of(name: str) -> list[str]:
    """The weights, or their index, that loaders prefer to a torch file of this name."""
    safe = f"{_family(name)}.safetensors"
    return [safe, f"{safe}.index.json"] if name in _DEFAULTS and name.endswith(".bin") else []


def stands_for_directory(name: str) -> bool:
    """Whether a file, named as a source, brings its directory's config and tokenizer with it."""
    return is_standard(name) or name.endswith(".index.json")


def is_readable(name: str) -> bool:
    return name.lower().endswith(SAFETENSORS_SUFFIXES + TORCH_SUFFIXES)


def is_weights(name: str) -> bool:
    return is_readable(name) or name.lower().endswith(_ARRAY_SUFFIXES + _CONVERSION_SUFFIXES)


def is_training_state(name: str) -> bool:
    return is_weights(name) and _TRAINING_STATE.match(name) is not None


def is_accessory(name: str) -> bool:
    """Whether a file of tensors is named like a loader's table, such as of speakers, and not like weights."""
    kind = name.lower().endswith((".pt", ".pth", ".bin", *_ARRAY_SUFFIXES))
    return kind and bool(_TABLE.search(name.lower())) and not _LIKE_WEIGHTS.search(name.lower())


def is_other_work(folder: str) -> bool:
    """Whether a folder is named like a run's steps, logs or data, or like a conversion of the model."""
    return _OTHER_WORK.fullmatch(folder.lower()) is not None


def is_whole_checkpoint(name: str) -> bool:
    """Whether a file is named like one step of a run, rather than a directory's weights or state."""
    other = is_standard(name) or _SHARD.search(name) or is_training_state(name)
    return is_readable(name) and not name.startswith(".") and not other


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def weight_files(files: Listing, folder: str = "") -> list[str]:
    """The index, or else the files, that hold the weights directly inside a folder."""
    names = files.files(folder)
    sets: dict[str, list[str]] = {}
    for name in names:
        if is_readable(name) and not is_training_state(name):
            sets.setdefault(shard_set(name), []).append(name)
    for name in names:
        # diffusers puts a variant inside the name: x.safetensors.index.fp16.json.
        if index := re.fullmatch(r"(.+)(\.\w+)\.index(\.\w+)?\.json", name):
            whole = index[1] + (index[3] or "") + index[2]
            if is_readable(whole) and whole not in sets.get(whole, []):
                sets[whole] = [name]
    if set(sets).difference(_DEFAULTS):
        with suppress(FormatError):
            named = files.settings(join(folder, "config.json")).get("transformers_weights")
            if named in names:
                return [named]
    place = files.describe(folder)
    return [name for whole in _choose(place, sets) for name in _complete(place, whole, sets)]


def weights_by_folder(files: Listing) -> dict[str, list[str]]:
    """Loose weights beside a pipeline are single-file copies of it."""
    folders = [""] * (not files.has(PIPELINE)) + declared_folders(files)
    return {folder: names for folder in folders if (names := weight_files(files, folder))}


def indexed_files(files: Listing, index: str) -> list[str]:
    """The shards that an index names, relative to the directory."""
    content = files.json(index)
    shards = content.get("weight_map") if isinstance(content, dict) else None
    folder = index.rpartition("/")[0]
    listed = (
        {shard for shard in shards.values() if isinstance(shard, str)}
        if isinstance(shards, dict)
        else ()
    )
    return [join(folder, safe_relative(shard, files.describe(index))) for shard in sorted(listed)]


def has_weights(files: Listing, folder: str) -> bool:
    names = files.files(folder)
    return any(is_readable(n) and not is_training_state(n) and not is_accessory(n) for n in names)


def is_trained_beside_adapter(name: str) -> bool:
    """Whether it is a file in which a trainer keeps what it trained outside the adapter, as LLaVA's does."""
    return is_readable(name) and matches(name, ("*trainable*", "mm_projector.*", "vit.*"))


def holds_checkpoint(files: Listing) -> bool:
    """Whether a directory is a model's, rather than a place where some weights happen to lie."""
    if files.has(PIPELINE) or any(map(is_standard, files.files())):
        return True
    return (
        files.has("config.json")
        and "model_type" in _readable_settings(files)
        and has_weights(files, "")
    )


def _readable_settings(files: Listing) -> Collection[str]:
    try:
        return files.settings("config.json")
    except FormatError:
        return ()


def _family(name: str) -> str | None:
    """The same for the standard names of one model, in whatever format or variant."""
    found = _STANDARD.fullmatch(name)
    return found and found[1].lower().removeprefix("pytorch_")


def passed_over(files: Listing, read: Collection[str]) -> list[str]:
    """Unread files and folders that may hold more of the model, or another model, and not a copy."""
    by_folder: dict[str, set[str]] = {}
    for name in read:
        folder, _, base = name.rpartition("/")
        by_folder.setdefault(folder, set()).add(base)
    unread = []
    for folder, own in sorted(by_folder.items()):
        copies = set(filter(None, map(_family, own)))
        unread += [
            join(folder, name)
            for name in files.files(folder)
            if name not in own and is_readable(name) and not is_training_state(name)
            if _family(name) not in copies and not (copies and name.startswith("consolidated"))
            if not ("adapter_model" in copies and is_trained_beside_adapter(name))
        ]
    others = (name for name in files.folders() if name not in by_folder and not is_other_work(name))
    return unread + [f"{name}/" for name in others if has_weights(files, name)]


def partial_sets(names: Iterable[str]) -> list[str]:
    """For each set of shards of which only some are among the names, a phrase that says so."""
    sets: dict[tuple[str, int], list[str]] = {}
    for name in dict.fromkeys(names):
        if shard := _SHARD.search(name.rpartition("/")[2]):
            sets.setdefault((shard_set(name), int(shard[2])), []).append(name)
    return [
        f"read only {len(own)} of the {total} shards that {own[0]} is among"
        for (_, total), own in sets.items()
        if len(own) < total
    ]


def shard_set(name: str) -> str:
    """The same for the shards of one checkpoint."""
    return _SHARD.sub("", name)


def _choose(directory: str, sets: dict[str, list[str]]) -> list[str]:
    """What loaders would read by default; failing that, safetensors ahead of torch files."""
    if default := [whole for whole in _DEFAULTS if whole in sets]:
        return default[:1]
    safe = {
        whole: names
        for whole, names in sets.items()
        if whole.lower().endswith(SAFETENSORS_SUFFIXES)
    }
    sets, separable = safe or sets, bool(safe)
    for stem in STEMS:
        if exact := [name for name in sets if name.rpartition(".")[0] == stem]:
            return exact[:1]
    variants = [name for name in sets if name.partition(".")[0] in STEMS]
    if len(variants) == 1:
        return variants
    if len(sets) <= 1 or (separable and not variants):
        return list(sets)
    raise FormatError(
        f"{directory} holds several checkpoints:{listing(list(sets), 10)}\nName the one you mean."
    )


def _complete(directory: str, whole: str, sets: dict[str, list[str]]) -> list[str]:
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


def _is_component(entry: object) -> bool:
    """[library, class], perhaps with options for loading. Any other list is a setting."""
    if not isinstance(entry, list) or not all(isinstance(part, dict) for part in entry[2:]):
        return False
    named = len(entry) >= 2 and all(isinstance(part, str) for part in entry[:2])
    return named and entry[1].isidentifier() and not entry[1].islower()


def declared_folders(files: Listing) -> list[str]:
    """The components of a diffusers pipeline, or the modules of a sentence-transformers model."""
    folders = [
        safe_relative(name, files.describe(PIPELINE))
        for name, entry in files.settings(PIPELINE).items()
        if _is_component(entry) and not name.startswith("_")
    ]
    if isinstance(listed := files.json("modules.json"), list):
        origin = files.describe("modules.json")
        folders += [safe_relative(m.get("path", ""), origin) for m in listed if isinstance(m, dict)]
    for folder in list(folders):
        router = join(folder, "router_config.json")
        routes = files.settings(router).get("types") or ()
        folders += [join(folder, safe_relative(name, files.describe(router))) for name in routes]
    return [folder for folder in dict.fromkeys(folders) if folder]
