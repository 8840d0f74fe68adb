"""Model packages: a class, the arguments it was built with, and its state, in one file."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ckpt_fast.dropin.states import get_state, set_state
from ckpt_fast.errors import ArgumentError, FormatError, file_errors, needs_extra, warn
from ckpt_fast.formats import plain_values, torch_files
from ckpt_fast.formats.sources import local_path
from ckpt_fast.storage import locations, publish
from ckpt_fast.storage.files import PathLike, SourceFile, kind_of

if TYPE_CHECKING:
    import torch

Init = TypeVar("Init", bound=Callable[..., None])

_CAPTURES = "_ckpt_fast_captures_init"
_QUANTIZERS = ("diffq.diffq.DiffQuantizer", "diffq.uniform.UniformQuantizer", "diffq.lsq.LSQ")


def capture_init(init: Init) -> Init:
    """Make `__init__` store its `(args, kwargs)` as `_init_args_kwargs`."""

    @functools.wraps(init)
    def capturing(self: Any, *args: Any, **kwargs: Any) -> None:
        # A subclass's __init__ starts first, and it is the one that rebuilds the object.
        if "_init_args_kwargs" not in vars(self):
            self._init_args_kwargs = (args, kwargs)
        init(self, *args, **kwargs)

    setattr(capturing, _CAPTURES, True)
    return cast(Init, capturing)


def serialize_model(
    model: torch.nn.Module, training_args: Any, quantizer: Any = None, half: bool = True
) -> dict[str, Any]:
    # An undecorated subclass would be rebuilt from its parent's arguments.
    if not hasattr(model, "_init_args_kwargs") or not hasattr(type(model).__init__, "__wrapped__"):
        raise ArgumentError(f"decorate {type(model).__name__}.__init__ with @capture_init first")
    args, kwargs = cast(Any, model)._init_args_kwargs
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(training_args):
        training_args = omegaconf.OmegaConf.to_container(training_args, resolve=True)
    return {
        "klass": type(model),
        "args": args,
        "kwargs": dict(kwargs),
        "state": get_state(model, quantizer, half),
        "training_args": copy.deepcopy(training_args),
    }


def load_model(
    path_or_package: PathLike | Mapping[str, Any],
    strict: bool = False,
    *,
    allowed: Iterable[Any] = (),
) -> torch.nn.Module:
    """Rebuild a model from `serialize_model`'s dict, or from a file of it.

    A file may name only classes that are in `allowed`, or are imported and use `capture_init`.
    """
    if isinstance(path_or_package, Mapping):
        package = _checked(path_or_package, "the dict")
    elif isinstance(path_or_package, str | os.PathLike):
        package = _read_package(path_or_package, list(allowed))
    else:
        raise ArgumentError(
            f"load_model takes a dict or a path, not {type(path_or_package).__name__}"
        )
    klass, kwargs = package["klass"], dict(package["kwargs"])
    parameters = inspect.signature(klass).parameters
    if not strict and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for name in [name for name in kwargs if name not in parameters]:
            warn(f"dropping the keyword {name!r}, which {klass.__name__} does not take")
            del kwargs[name]
    model: torch.nn.Module = klass(*package["args"], **kwargs)
    set_state(model, package["state"])
    return model


def _checked(package: Any, label: object) -> Mapping[str, Any]:
    if (
        not isinstance(package, Mapping)
        or not {"klass", "args", "kwargs", "state"} <= package.keys()
    ):
        raise FormatError(f"{label} is not a model package: it needs klass, args, kwargs and state")
    return package


def _read_package(path: PathLike, allowed: list[Any]) -> Mapping[str, Any]:
    file = SourceFile.open(local_path(os.fspath(path)))
    if not kind_of(file).startswith("torch"):
        raise FormatError(f"{file} is not a torch file, so not a model package")
    named = {f"{entry.__module__}.{entry.__qualname__}": entry for entry in allowed}
    if "numpy.ndarray" in named:
        named.update(plain_values.FOR_ARRAYS)
    trusted = {
        name: named.get(name) or _trusted(name) for name in torch_files.untrusted_names(file)
    }
    if refused := [name for name, found in trusted.items() if found is None]:
        raise _refusal(file, refused)
    package = _checked(torch_files.load(file, {**named, **trusted}), file)
    klass = package["klass"]
    if not _captures(klass) and not any(klass is entry for entry in allowed):
        raise _refusal(file, [getattr(klass, "__qualname__", repr(klass))])
    return package


def _refusal(file: SourceFile, names: list[str]) -> FormatError:
    return FormatError(
        f"{file} would run {', '.join(map(repr, names))}. If you trust that, import it and call "
        f"load_model(path, allowed=[{', '.join(name for name in names if name.isprintable())}])"
    )


def _captures(klass: Any) -> bool:
    return isinstance(klass, type) and hasattr(inspect.getattr_static(klass, "__init__"), _CAPTURES)


def _trusted(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if name in _QUANTIZERS:
        with needs_extra("diffq", "diffq"):
            import diffq
        return getattr(diffq, attribute)
    # vars, since a lazy module would import something to answer getattr.
    found = vars(sys.modules[module]).get(attribute) if sys.modules.get(module) else None
    return found if _captures(found) else plain_values.BY_NAME.get(name)


def save_with_checksum(content: Any, path: PathLike) -> Path:
    """torch.save to `<stem>-<first 8 digits of its SHA-256><suffix>` beside `path`; returns that."""
    path, digest = locations.writable(path), hashlib.sha256()
    with file_errors(path), publish.scratch_file(path) as scratch:
        torch_files.write(content, scratch, digest.update)
        final = path.with_name(f"{path.stem}-{digest.hexdigest()[:8]}{path.suffix}")
        os.replace(scratch, final)
    return final
