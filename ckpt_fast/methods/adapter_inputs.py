"""Opens adapters, with what their trainers left beside them."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list
from ckpt_fast.engine.reading import read_into
from ckpt_fast.engine.settings import DEFAULT_MEMORY
from ckpt_fast.errors import ArgumentError, FormatError, MismatchError, unknown
from ckpt_fast.formats import directories, hub
from ckpt_fast.formats.adapters import Adapter, read_adapter
from ckpt_fast.methods.adapter_names import component_of
from ckpt_fast.models import tokenizers, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint, open_all
from ckpt_fast.models.conflicts import chat_template
from ckpt_fast.storage.files import Io
from ckpt_fast.storage.listing import Listing
from ckpt_fast.storage.locations import anywhere
from ckpt_fast.storage.remote import RemoteFile, each
from ckpt_fast.storage.urls import is_url
from ckpt_fast.tensors.catalog import unite

_MLX_FILE = "adapters.safetensors"


class Applied(NamedTuple):
    adapter: Adapter
    source: Checkpoint
    weight: float = 1.0


def open_adapters(sources: Any, io: Io) -> list[Applied]:
    """A lone adapter need not be in a list."""
    listed = sources if is_list(sources) and not hasattr(sources, "state_dict") else [sources]
    if any(hasattr(source, "peft_config") for source in listed):
        raise ArgumentError("give an adapter as the directory that its save_pretrained writes")
    opened = [_with_trained_tensors(own, io) for own in open_all([*map(_final_file, listed)], io)]
    # Factors are read again by checks and decompositions.
    remote = [file for own in opened for file in own.origin.files if isinstance(file, RemoteFile)]
    for file in remote if sum(own.size for own in remote) <= DEFAULT_MEMORY // 4 else ():
        file.keep_whole()
    applied = [Applied(read_adapter(own.catalog, own.origin), own) for own in opened]
    for adapter, source, _ in applied:
        # From a URL, a thousand alphas would take minutes one by one.
        if isinstance(first := next(iter(source.origin.files), None), RemoteFile):
            names = [name for name, own in adapter.modules.items() if "alpha" in own.parts]
            each(functools.partial(_alpha, adapter), names, first)
    return applied


def with_only(opened: Sequence[Applied], components: Sequence[str]) -> list[Applied]:
    """Less the modules of a diffusion model's other components."""

    def kept(named: dict[str, Any]) -> dict[str, Any]:
        return {name: own for name, own in named.items() if component_of(name)[0] in components}

    held = {component_of(name)[0] for own in opened for name in own.adapter.modules}
    if odd := [name for name in components if name not in held]:
        raise unknown("component of the adapters", odd[0], sorted(held))
    return [
        own._replace(
            adapter=replace(
                whole, modules=kept(whole.modules), replacements=kept(whole.replacements)
            )
        )
        for own in opened
        for whole in [own.adapter]
    ]


def _final_file(source: Any) -> Any:
    """An MLX adapter's directory holds its checkpoints too."""
    if is_url(source) and not source.startswith(hub.PREFIX):
        return own if (own := anywhere(source) / _MLX_FILE).is_file() else source
    path = os.path.join(source, _MLX_FILE) if isinstance(source, str | os.PathLike) else ""
    return path if os.path.isfile(os.path.expanduser(path)) else source


def _with_trained_tensors(source: Checkpoint, io: Io) -> Checkpoint:
    folder = source.origin.directory
    if folder is None or source.origin.stems.get("") != "adapter_model":
        return source
    names = sorted(filter(directories.is_trained_beside_adapter, Listing(folder).files()))
    more = [Checkpoint(folder / name, io=io) for name in names]
    files = (*source.origin.files, *(file for own in more for file in own.origin.files))
    return source.altered(unite([source.catalog, *(own.catalog for own in more)]), files=files)


def scale_of(adapter: Adapter, name: str) -> float:
    if "alpha" not in adapter.modules[name].parts:
        return adapter.configured_scale(name)
    alpha, rank = _alpha(adapter, name), adapter.rank(name)
    # kohya and LyCORIS read an alpha of zero as the rank, and do not scale a LoKr that has none.
    return alpha / rank if alpha and rank else 1.0


def _alpha(adapter: Adapter, name: str) -> float:
    tensor = adapter.tensor(name, "alpha")
    if (place := (id(tensor.store), tensor.offset)) in adapter.numbers:
        return adapter.numbers[place]
    if tensor.dtype.kind not in ("float", "integer"):
        raise FormatError(f"{adapter.label}: the alpha of {name!r} is {tensor.dtype}")
    is_float = tensor.dtype.kind == "float"
    values = np.empty(math.prod(tensor.shape), np.float64 if is_float else str(tensor.dtype))
    read_into(tensor, values, 0, dtypes.F64 if is_float else None)
    if len(values) != 1 or not math.isfinite(values[0]):
        raise FormatError(f"{adapter.label}: the alpha of {name!r} is not one finite number")
    return adapter.numbers.setdefault(place, float(values[0]))


def notes_on_scales(adapter: Adapter) -> list[str]:
    scaled = [name for name, module in adapter.modules.items() if module.kind != "none"]
    stated = [name for name in scaled if "alpha" in adapter.modules[name].parts]
    if stated and not _alpha(adapter, stated[0]):
        return [
            f"{adapter.label} has an alpha of 0, which is taken to mean its rank, as kohya takes it"
        ]
    if scaled and not stated and not any(map(adapter.configured_scale, scaled)):
        return [f"{adapter.label} has a lora_alpha of 0, so its factors change nothing, as in PEFT"]
    return []


def with_their_tokenizer(
    model: Checkpoint, opened: Sequence[Applied]
) -> tuple[Checkpoint, list[str]]:
    """With the tokenizer, chat template and stop tokens of the first adapter that has any."""
    owners = [
        own.source
        for own in opened
        if own.weight and own.source.origin.stems.get("") == "adapter_model"
    ]
    if not (owners := [own for own in owners if tokenizers.tokenizer_files(own)]):
        return model, []
    for other in owners[1:]:
        if problem := vocabulary.disagreement(owners[0], other):
            raise MismatchError(f"{problem}, so they cannot be baked together")
    # The largest vocabulary has the others' tokens too.
    owner = max(owners, key=lambda own: len(vocabulary.tokens(own))) if owners[1:] else owners[0]
    others = [own.label for own in owners if chat_template(own) not in (None, chat_template(owner))]
    notes = [
        f"the output takes the chat template of {owner.label}, and not that of {label}"
        for label in others
    ]
    return tokenizers.with_files_of(model, owner), notes
