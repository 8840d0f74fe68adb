"""Loading state dicts from files."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from ckpt_fast import dtypes
from ckpt_fast.arguments import is_list
from ckpt_fast.engine.backends import device_errors, resolve_device
from ckpt_fast.engine.memory import private_views
from ckpt_fast.engine.reading import load_tensors
from ckpt_fast.engine.settings import DeviceLike, Route, Settings
from ckpt_fast.errors import ArgumentError, NonFiniteError, listing, printable, warn
from ckpt_fast.formats import torch_files
from ckpt_fast.formats.sources import torch_file_at
from ckpt_fast.formats.state_dicts import catalog_of_tensors, is_dense
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.storage.files import PathLike, SourceFile
from ckpt_fast.storage.urls import shown
from ckpt_fast.tensors.catalog import Catalog

if TYPE_CHECKING:
    import torch

Paths: TypeAlias = PathLike | Sequence[PathLike]

_MAPPED_FROM = 16 << 20  # bytes; a smaller torch file is quicker to read than to index
_WRAPPERS = ("state_dict", "module", "model_state")


def each_path(paths: Paths) -> list[PathLike]:
    listed: list[Any] = list(paths) if is_list(paths) else [paths]  # type: ignore[arg-type]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"expected a path or a list of paths, not {type(path).__name__}")
    return listed


def unwrapped(content: Any) -> Any:
    if isinstance(content, Mapping) and len(content) == 1:
        [(name, inner)] = content.items()
        if name in _WRAPPERS and isinstance(inner, Mapping):
            return inner
    return content


def load_state_dict(
    file_path: Paths,
    torch_dtype: torch.dtype | None = None,
    device: DeviceLike = "cpu",
    *,
    pin_memory: bool = False,
    verbose: int = 0,
    mmap: bool = False,
    route: Route = "auto",
) -> dict[str, Any]:
    """Load a file, directory or `hf://` address, or a list of them in which the later wins.

    With `mmap`, tensors that need no cast or move are copy-on-write views of the file.
    """
    dtype = None if torch_dtype is None else dtypes.float_dtype(torch_dtype)
    settings = Settings(device=resolve_device(device), route=route)
    states = []
    for path in each_path(file_path):
        if verbose:
            print(f"Loading {printable(shown(os.fspath(path)))}")
        if file := torch_file_at(path):
            states.append(_load_torch_file(file, dtype, settings, mmap))
        else:
            states.append(
                _load(
                    Checkpoint.of_part(path).catalog,
                    shown(str(path)),
                    dtype,
                    settings,
                    mmap,
                    sort=True,
                )
            )
    if len(states) > 1 and not all(isinstance(state, Mapping) for state in states):
        raise ArgumentError("only files that hold dicts can be united")
    state = states[0] if len(states) == 1 else {k: v for part in states for k, v in part.items()}
    return _pinned(state) if pin_memory else state


def load_state_dict_from_safetensors(
    file_path: PathLike, torch_dtype: torch.dtype | None = None, device: DeviceLike = "cpu"
) -> dict[str, torch.Tensor]:
    """The file's tensors, sorted by name."""
    return load_state_dict(file_path, torch_dtype, device)


def load_state_dict_from_bin(
    file_path: PathLike, torch_dtype: torch.dtype | None = None, device: DeviceLike = "cpu"
) -> dict[str, Any]:
    """A weights-only torch load, unwrapped if its only key is `state_dict`, `module` or `model_state`."""
    return load_state_dict(file_path, torch_dtype, device)


def _load(
    catalog: Catalog,
    label: str,
    dtype: dtypes.Dtype | None,
    settings: Settings,
    mmap: bool,
    sort: bool,
) -> dict[str, torch.Tensor]:
    names = sorted(catalog.names) if sort else catalog.names
    state = private_views(catalog, dtype) if mmap and str(settings.device) == "cpu" else {}
    if len(state) < len(catalog):
        rest = (
            catalog.select(name for name in catalog.names if name not in state)
            if state
            else catalog
        )
        try:
            state.update(load_tensors(rest, dtype, settings, label))
        except NonFiniteError as error:
            warn(f"{label}: tensor {error.tensor!r} overflows {dtype}")
            state.update(load_tensors(rest, dtype, replace(settings, check_finite=False), label))
    return {name: state[name] for name in names}


def _load_torch_file(
    file: SourceFile, dtype: dtypes.Dtype | None, settings: Settings, mmap: bool
) -> Any:
    def report(untrusted: list[str]) -> None:
        warn(f"{file} holds pickled objects, which load as inert stand-ins:{listing(untrusted, 5)}")

    mappable = (mmap or file.size >= _MAPPED_FROM) and torch_files.is_mappable(file)
    content = unwrapped(torch_files.load_inertly(file, mmap=mappable, report=report))
    flat = isinstance(content, Mapping) and all(map(_is_ordinary, content.values()))
    keeps_views = mmap and str(settings.device) == "cpu"
    # The engine copies ordinary top-level tensors off the mapping; the rest is torch's to load.
    if not flat and not keeps_views and (mappable or str(settings.device) != "cpu"):
        with device_errors(settings.device):
            content = unwrapped(torch_files.load_inertly(file, device=str(settings.device)))
    if not isinstance(content, Mapping):
        return content
    owned = keeps_views or not flat or (not mappable and str(settings.device) == "cpu")
    chosen = {
        key: value
        for key, value in content.items()
        if is_dense(value) and (not owned or _needs_cast(value, dtype))
    }
    catalog = catalog_of_tensors(
        dict(zip(_distinct_names(list(chosen)), chosen.values())), str(file)
    )
    result: Any = copy.copy(content)  # an OrderedDict keeps its `_metadata`
    sparse = {
        k: v for k, v in content.items() if getattr(v, "is_sparse", False) and _needs_cast(v, dtype)
    }
    result.update({key: value.to(dtype and dtype.to_torch()) for key, value in sparse.items()})
    result.update(
        zip(chosen, _load(catalog, str(file), dtype, settings, mmap=False, sort=False).values())
    )
    return result


def _distinct_names(keys: list[Any]) -> list[str]:
    return [key if isinstance(key, str) else f"<key {key!r}>" for key in keys]


def _is_ordinary(value: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and is_dense(value) and value.is_contiguous()


def _needs_cast(tensor: torch.Tensor, dtype: dtypes.Dtype | None) -> bool:
    return (
        dtype is not None
        and tensor.is_floating_point()
        and dtypes.from_torch(tensor.dtype) is not dtype
    )


def _pinned(state: dict[str, Any]) -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        warn("pin_memory has no effect without a GPU")
        return state
    on_host = {id(value): value for value in state.values() if is_dense(value) and value.is_cpu}
    pinned = {identity: tensor.pin_memory() for identity, tensor in on_host.items()}
    state.update({key: pinned[id(value)] for key, value in state.items() if id(value) in pinned})
    return state
