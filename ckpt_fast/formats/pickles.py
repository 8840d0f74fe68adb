"""Reads a pickle as a tree of what it would call, and writes such a tree back. Nothing is imported or run."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

from ckpt_fast.caches import collection_paused
from ckpt_fast.errors import printable, warn

_RUNS_COMMANDS = re.compile(
    r"(os|posix|nt|sys|subprocess|runpy|socket)\.|_*builtins?_*\.(eval|exec|__import__)$"
)
_GETATTR = ("builtins.getattr", "__builtin__.getattr")


class Named(type):
    """A class or function that a pickle names."""

    module: str
    name: str
    stands_for: str
    lookup: Any = None  # the call that finds it, if it is within a class

    def __call__(cls, *args: Any) -> Any:
        if cls.stands_for in _GETATTR and len(args) == 2 and isinstance(outer := args[0], Named):
            return named(outer.module, f"{outer.name}.{args[1]}", (cls, args))
        node: Any = Pickled.__new__(cls, *args)  # type: ignore[arg-type]
        node.callee = cls
        return node


class Pickled(metaclass=Named):
    """An object as a pickle describes it: a call or a new instance, and what is then put into it."""

    stands_for = ""
    callee: Any = None  # None for a new instance of its class
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = {}
    state: Any = None
    entries: dict[Any, Any] | None = None  # of a dict's subclass
    elements: list[Any] | None = None  # of a list's

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        node = object.__new__(cls)
        node.args = args
        if kwargs:
            node.kwargs = kwargs
        return node

    def __call__(self, *args: Any) -> Any:
        node = Pickled(*args)
        node.callee = self
        return node

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries = {} if self.entries is None else self.entries
        self.entries[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements = [] if self.elements is None else self.elements
        self.elements += elements


@functools.lru_cache(4096)
def named(module: str, name: str, lookup: Any = None) -> Any:
    facts = {"module": module, "name": name, "stands_for": f"{module}.{name}", "lookup": lookup}
    return Named("Pickled", (Pickled,), facts)


def attributes(node: Any) -> Mapping[str, Any]:
    """Those of an object that was pickled in the usual way; none, of anything else."""
    state = node.state if isinstance(node, Pickled) else None
    if (
        isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    ):  # with __slots__
        return {**(state[0] or {}), **state[1]}
    return state if isinstance(state, dict) else {}


def sequence(node: Any) -> tuple[Any, ...]:
    """The items of a list or tuple, or of a set or torch.Size, which are pickled as calls."""
    return tuple(node.args[0] if isinstance(node, Pickled) else node)


class _Unpickler(pickle.Unpickler):
    known: Mapping[tuple[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.known.get((module, name)) or named(module, name)


@collection_paused()
def load(
    stream: IO[bytes],
    persistent: Callable[[Any], Any] | None = None,
    known: Mapping[tuple[str, str], type] = {},
) -> Any:
    """`known` has built-in types to make in place of some names."""
    # Python 2's strings hold numpy's bytes too, which only this encoding keeps.
    unpickler = _Unpickler(stream, encoding="latin1")
    unpickler.known = {("collections", "OrderedDict"): OrderedDict, **known}
    if persistent:
        unpickler.persistent_load = persistent  # type: ignore[method-assign]
    return unpickler.load()


class _Pickler(pickle._Pickler):
    """The pure Python one, since the other imports each name to check it."""

    def reducer_override(self, node: Any) -> Any:
        if not isinstance(node, Pickled):
            return NotImplemented
        registry: Any = copyreg
        if node.callee is not None:
            call = node.callee, node.args
        elif node.kwargs:
            call = registry.__newobj_ex__, (type(node), node.args, node.kwargs)
        else:
            call = registry.__newobj__, (type(node), *node.args)
        return *call, node.state, iter(node.elements or ()), iter((node.entries or {}).items())

    def save_global(self: Any, obj: Any, name: str | None = None) -> None:
        if not isinstance(obj, Named):
            return super().save_global(obj, name)  # type: ignore[misc]
        if _RUNS_COMMANDS.match(obj.stands_for):
            warn(
                f"the output carries over a use of {printable(obj.stands_for)}, which loading it may run"
            )
        if obj.lookup:
            return self.save_reduce(*obj.lookup, obj=obj)
        self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
        self.memoize(obj)


def dumps(tree: Any, protocol: int, persistent: Callable[[Any], Any]) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), protocol)
    pickler.persistent_id = persistent  # type: ignore[method-assign,assignment]
    pickler.dump(tree)
    return stream.getvalue()
