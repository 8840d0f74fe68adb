"""Opens anything that a user can name as a checkpoint."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpt_fast.errors import (
    ArgumentError,
    FormatError,
    MissingFileError,
    file_errors,
    listing,
    warn,
)
from ckpt_fast.formats import dcp, directories, hub, ranks, sharded, side_files, trainer_folders
from ckpt_fast.formats.sharded import Repeat
from ckpt_fast.formats.state_dicts import catalog_of_tensors, components_of, find_weights
from ckpt_fast.formats.weight_files import kind, read_weights, read_with_place
from ckpt_fast.formats.wrappers import Wrapper
from ckpt_fast.storage import locations
from ckpt_fast.storage.files import (
    Io,
    PathLike,
    SourceFile,
    encode_json,
    read_json,
    read_json_object,
)
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.publish import check_whole
from ckpt_fast.storage.remote import RemotePath, each, open_file
from ckpt_fast.storage.urls import shown
from ckpt_fast.tensors.catalog import Catalog, unite


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint came from."""

    label: str  # for messages, as the user wrote it
    name: str  # for saved metadata, which holds no absolute path
    files: tuple[SourceFile, ...] = ()
    directory: Path | None = None  # where its config and tokenizer are
    # The folders that hold weights, "" being the top, and what their files are called. Tensors of
    # other folders are named "folder/name".
    stems: Mapping[str, str] = field(default_factory=dict)
    # Side files that replace or add to the directory's. None removes one.
    edits: Mapping[str, bytes | Path | None] = field(default_factory=dict)
    module: Any = None  # the live one, which knows how it would be saved
    # Names that occur in two files with no index to choose between them; they must be equal.
    repeats: tuple[Repeat, ...] = ()
    named: tuple[str, ...] = ()  # the files that the user named one by one
    wrapper: Wrapper | None = None  # the torch file whose other entries a torch output keeps

    def side_file(self, name: str) -> bytes | Path | None:
        if name in self.edits or self.directory is None:
            return self.edits.get(name)
        return side_files.held(path) if (path := self.directory / name).is_file() else None

    def read(self, name: str) -> bytes | None:
        with file_errors(self.directory):
            return found.read_bytes() if isinstance(found := self.side_file(name), Path) else found

    def settings(self, name: str) -> dict[str, Any]:
        """The object in a JSON side file, or an empty one."""
        return read_json_object(found) if (found := self.side_file(name)) else {}


def open_source(
    source: object, key: str | None, io: Io, whole: bool = True
) -> tuple[Catalog, Origin]:
    """Without `whole`, one rank's file may be read as it is."""
    if isinstance(source, str | os.PathLike):
        return _open_path(source, key, io, whole)
    if isinstance(source, Sequence) and not isinstance(source, bytes):
        return _open_list(source, key, io)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        return _open_module(source, key)
    if isinstance(source, Mapping):
        return _open_mapping(source, "a state dict", key)
    if components := components_of(source):
        return _open_pipeline(source, components)
    raise ArgumentError(
        f"a {type(source).__name__} is not a checkpoint. Give a path, a list of shard paths, "
        "a dict of tensors, a module or a diffusers pipeline"
    )


def _open_mapping(
    content: Mapping[str, Any], label: str, key: str | None
) -> tuple[Catalog, Origin]:
    weights = find_weights(content, label, key)
    return replace(catalog_of_tensors(weights.tensors, label), key=weights.key), Origin(
        label, label
    )


def _open_module(module: Any, key: str | None) -> tuple[Catalog, Origin]:
    def as_json(holder: Any) -> bytes | None:
        to_json = getattr(holder, "to_json_string", None)
        return to_json().encode() if callable(to_json) else None

    catalog, origin = _open_mapping(module.state_dict(), type(module).__name__, key)
    if own := as_json(module):  # a diffusers model, which is its own config
        stems = {"": "diffusion_pytorch_model"}
        return catalog, replace(origin, edits={"config.json": own}, stems=stems)
    edits = {
        f"{name}.json": as_json(getattr(module, name, None))
        for name in ("config", "generation_config")
    }
    if edits["config.json"] and type(module).__module__.startswith("transformers."):
        # As in save_pretrained: the config may be that of a model with another head.
        config = json.loads(edits["config.json"])
        edits["config.json"] = encode_json({**config, "architectures": [type(module).__name__]})
    return catalog, replace(origin, edits=edits, module=module)


def _open_pipeline(pipeline: Any, components: Mapping[str, Any]) -> tuple[Catalog, Origin]:
    """As its directory would be opened."""
    import tempfile

    import torch

    parts, stems = [], {}
    edits: dict[str, bytes | Path | None] = {
        directories.PIPELINE: pipeline.to_json_string().encode()
    }
    for folder, component in components.items():
        if isinstance(component, torch.nn.Module):
            part, origin = _open_module(getattr(component, "_orig_mod", component), None)
            parts.append(_in_folder(_without_adapters(part, folder), folder))
            stems[folder], files = origin.stems.get("", "model"), origin.edits
        else:  # tokenizers and schedulers can write only to files
            with tempfile.TemporaryDirectory() as scratch:
                component.save_pretrained(scratch)
                paths = filter(Path.is_file, Path(scratch).rglob("*"))
                files = {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
        edits.update({f"{folder}/{name}": content for name, content in files.items()})
    label = type(pipeline).__name__
    return unite(parts), Origin(label, label, stems=stems, edits=edits, module=pipeline)


def _without_adapters(part: Catalog, folder: str) -> Catalog:
    """load_lora_weights wraps a component's layers, and save_pretrained is not meant for those."""
    if not any(".base_layer." in name for name in part.names):
        return part
    warn(f"left out the adapters that are loaded in the pipeline's {folder}, unless they are fused")
    rows = [
        row for row, name in enumerate(part.names) if not re.search(r"\.(lora|lokr|hada)_", name)
    ]
    return part.take(rows, [part.names[row].replace(".base_layer.", ".") for row in rows])


def _in_folder(part: Catalog, folder: str) -> Catalog:
    return (
        part.take(range(len(part)), [f"{folder}/{name}" for name in part.names]) if folder else part
    )


def _open_list(paths: Sequence[Any], key: str | None, io: Io) -> tuple[Catalog, Origin]:
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ArgumentError("a checkpoint given as a list must be one or more paths")
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    if more and (own := sharded.ranks_named(paths)):
        catalog, origin = _open_ranks(
            folder := locations.anywhere(paths[0]).parent, own, key, io, folder
        )
        return catalog, replace(
            origin,
            label=shown(os.fspath(paths[0])) + more,
            name=f"{folder.absolute().name}/{own[0]}{more}",
        )
    catalogs, origins = zip(*(_open_path(path, key, io) for path in paths))
    return unite(catalogs), replace(
        origins[0],
        label=origins[0].label + more,
        name=origins[0].name + more,
        files=tuple(file for origin in origins for file in origin.files),
        repeats=tuple(pair for origin in origins for pair in origin.repeats),
        named=tuple(name for origin in origins for name in origin.named),
    )


def _open_ranks(
    folder: Path, names: Sequence[str], key: str | None, io: Io, configs: Path
) -> tuple[Catalog, Origin]:
    catalog, files, repeats = sharded.open_ranks(folder, names, key, io, configs)
    return catalog, Origin("", "", files, configs.absolute(), {"": "model"}, repeats=repeats)


def local_path(location: str) -> Path:
    return hub.fetch(location) if location.startswith(hub.PREFIX) else locations.local(location)


def _place_of(location: PathLike, io: Io) -> Path:
    if isinstance(location, str) and location.startswith(hub.PREFIX):
        return hub.stream(location) if io == "stream" else hub.fetch(location)
    return locations.anywhere(location)


def torch_file_at(location: PathLike, io: Io = "auto") -> SourceFile | None:
    """The file at a path or address, if it is a single torch file."""
    path = _place_of(location, io)
    if path.is_dir() if isinstance(path, RemotePath) else os.path.isdir(path):
        return None
    return file if kind(file := open_file(path)).startswith("torch") else None


def _open_path(
    given: PathLike, key: str | None, io: Io, whole: bool = True
) -> tuple[Catalog, Origin]:
    path, location = _place_of(given, io), shown(os.fspath(given))
    with file_errors(path):
        if path.is_dir():
            catalog, origin = _open_within(path, key, io)
            name = Path(os.path.abspath(path)).name
        else:
            standard = directories.stands_for_directory(path.name)
            if standard:
                if isinstance(path, RemotePath):
                    path.parent.children()  # which spares asking for each side file
                check_whole(path.parent)
            catalog, files, wrapper = _open_file(path, key, io)
            repeats = (
                sharded.unless_one_rank(path, catalog, key, io) if whole and len(files) == 1 else ()
            )
            directory, stems = (
                (path.parent.absolute(), {"": _stem(path)}) if standard else (None, {})
            )
            origin = Origin(
                "", "", files, directory, stems, repeats=repeats, named=(location,), wrapper=wrapper
            )
            name = (
                f"{Path(os.path.abspath(path)).parent.name}/{path.name}" if standard else path.name
            )
    return catalog, replace(
        origin, label=location, name=location if location.startswith(hub.PREFIX) else name
    )


def relative_names(files: Iterable[SourceFile], directory: Path) -> set[str]:
    return {os.path.relpath(file.path, directory) for file in files}


def _stem(path: Path) -> str:
    known = (stem for stem in ("diffusion_pytorch_model", "adapter_model") if stem in path.name)
    return next(known, "model")


def _open_file(
    path: Path, key: str | None, io: Io
) -> tuple[Catalog, tuple[SourceFile, ...], Wrapper | None]:
    if kind(file := open_file(path, io)) == "index":
        return *_open_index(path, file, key, io), None
    catalog, weights = read_with_place(file, key)
    return catalog, (file,), weights and Wrapper(file, weights.path)


def _open_index(
    path: Path, index: SourceFile, key: str | None, io: Io
) -> tuple[Catalog, tuple[SourceFile, ...]]:
    content = read_json(path)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise FormatError(f"{index} is JSON with no weight_map: not a checkpoint or a shard index")
    shards: dict[str, set[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise FormatError(f"{index} gives no file name for the tensor {name!r}")
        shards.setdefault(shard, set()).add(name)
    paths = {shard: path.parent / locations.safe_relative(shard, path) for shard in sorted(shards)}
    found = each(lambda place: place.exists(), paths.values(), path)
    if missing := [shard for shard, exists in zip(paths, found) if not exists]:
        raise MissingFileError(f"{index} names shards that are missing:{listing(missing, 10)}")
    files = {shard: open_file(place, io) for shard, place in paths.items()}
    headers, parts = each(lambda file: read_weights(file, key), files.values(), path), []
    sharded.check_not_parts(dict(zip(files.values(), headers)))
    for (shard, file), part in zip(files.items(), headers):
        if absent := sorted(shards[shard] - part.rows.keys()):
            raise FormatError(f"{file} lacks tensors that its index lists:{listing(absent, 10)}")
        # The index decides between copies. A tensor that it leaves out loads, as in transformers.
        rows = [row for row, name in enumerate(part.names) if weight_map.get(name, shard) == shard]
        parts.append(part if len(rows) == len(part) else part.take(rows))
    return unite(parts), (index, *files.values())


def _open_within(directory: Path, key: str | None, io: Io) -> tuple[Catalog, Origin]:
    """The model that is in a directory, or in one of its folders."""
    check_whole(directory)
    listed = Listing(directory)
    if inner := trainer_folders.model_folder(listed, key):
        check_whole(directory / inner)
        listed = Listing(directory / inner)
    names, configs = listed.files(), trainer_folders.side_files_of(directory, inner)
    own_key = None if key == inner else key
    is_plain = any(map(directories.is_default, names)) or listed.has(directories.PIPELINE)
    if not is_plain and trainer_folders.is_distributed(listed):
        catalog, files = dcp.Index(listed.directory, io).read(own_key)
        origin = Origin("", "", files, configs.absolute(), {"": "model"})
        if trainer_folders.is_lightnings(listed):
            state = open_file(listed.path(trainer_folders.LIGHTNING_STATE))
            origin = replace(origin, wrapper=Wrapper(state, "state_dict"))
    elif not is_plain and (sets := ranks.sets_among(names)):
        if len(sets) > 1:
            raise FormatError(
                f"{listed.directory} holds several checkpoints:{listing([s[0] for s in sets], 10)}"
                "\nList the ranks' files of the one you mean."
            )
        catalog, origin = _open_ranks(listed.directory, sets[0], own_key, io, configs)
    else:
        catalog, origin = _open_directory(listed, own_key, io)
    return replace(catalog, key=key) if inner and key == inner else catalog, origin


def _open_directory(listed: Listing, key: str | None, io: Io) -> tuple[Catalog, Origin]:
    directory = listed.directory
    if listed.has(directories.PIPELINE):
        for folder in directories.declared_folders(listed):
            if not (directory / folder).is_dir():
                raise MissingFileError(
                    f"{directory} lacks {folder!r}, which model_index.json lists"
                )
    parts: list[Catalog] = []
    files: list[SourceFile] = []
    stems, repeats = {}, []
    for folder, chosen in directories.weights_by_folder(listed).items():
        paths = [directory / folder / name for name in chosen]
        opened = each(lambda path: _open_file(path, key, io), paths, directory)
        for path, found in zip(paths, opened):
            part, part_files, wrapper = found
            if len(part_files) == 1:
                sharded.check_not_parts({part_files[0]: part})
            parts.append(_in_folder(part, folder))
            files += part_files
            stems[folder] = _stem(path)
    if not parts:
        raise MissingFileError(f"{directory} holds no safetensors or torch weights")
    if passed_over := directories.passed_over(listed, relative_names(files, directory)):
        warn(f"did not read these files in {directory}:{listing(passed_over, 5)}")
    whole = unite(parts)
    if len(whole) < sum(map(len, parts)):
        holder = {name: part for part in parts for name in part.names}
        for part in parts:
            if names := [name for name in part.names if holder[name] is not part]:
                repeats.append(Repeat(part.select(names), whole.select(names)))
    return whole, Origin(
        "",
        "",
        tuple(files),
        directory.absolute(),
        stems,
        repeats=tuple(repeats),
        wrapper=wrapper if len(files) == 1 else None,
    )
