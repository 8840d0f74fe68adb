"""How a save knows a run that was stopped for its own, to resume it or to see that it is done."""

from __future__ import annotations

import hashlib
import os
import pickle
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckpt_fast.engine.plan import Plan
from ckpt_fast.errors import OutputExistsError
from ckpt_fast.sinks.outputs import Output
from ckpt_fast.storage import publish
from ckpt_fast.storage.files import SourceFile
from ckpt_fast.storage.remote import RemoteFile, RemotePath
from ckpt_fast.tensors.catalog import Catalog, Expression, everything_under, reads_only_files
from ckpt_fast.tensors.expressions import Called
from ckpt_fast.version import VERSION


class _Pickler(pickle.Pickler):
    known: dict[int, str]  # the digests of expressions, which many others may read

    def reducer_override(self, value: Any) -> Any:
        if type(value) is RemoteFile:
            return tuple, ([*value],)  # without its signature, which may be renewed
        if not isinstance(value, Catalog | Expression):
            return NotImplemented
        if id(value) not in self.known:  # of its fields, and not of what it has cached
            own = (getattr(value, field.name) for field in fields(value))  # type: ignore[arg-type]
            self.known[id(value)] = digest_of(type(value).__name__, *own, known=self.known)
        return str, (self.known[id(value)],)


def digest_of(*facts: object, known: dict[int, str] | None = None) -> str:
    digest = hashlib.sha256()
    pickler = _Pickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.known = {} if known is None else known
    pickler.fast = True  # by value alone, whichever objects happen to be shared
    pickler.dump((VERSION, *facts))
    return digest.hexdigest()


class Run:
    """The saving of one output."""

    def __init__(self, output: Output, check_finite: bool, resumable: bool) -> None:
        self.output, tensors = output, output.result.tensors
        under = everything_under(tensors.stores)
        # Of all that decides the shards' bytes. That cannot be known of what is only in memory, nor
        # of a function, whose result may depend on anything.
        self._fingerprint = None
        unknown = (
            isinstance(own, Called) or (type(own) is RemoteFile and not own.version)
            for own in under
        )
        if reads_only_files(under) and not any(unknown):
            self._fingerprint = digest_of(check_finite, output.metadata, output.shards, tensors)
        self.resumed_by = self._fingerprint if resumable else None
        # A new output cannot be among its own inputs, which spares a large batch the looking.
        inside = (
            {file for file in output.inputs if type(file) is SourceFile and self._is_inside(file)}
            if os.path.exists(output.path)
            else set()
        )
        self._in_place = bool(inside)
        copied = [
            content if isinstance(content, bytes) else SourceFile.open(content).stamp
            for content in output.side_files.values()
        ]
        # What the run was asked to do. In place, that must read the same once the inputs are replaced.
        self.intent = (
            digest_of(
                sorted(output.result.recipe.items()),
                [check_finite, str(output.dtype), *(shard.name for shard in output.shards)],
                [file.stamp for file in output.inputs if file not in inside],
                [_outline(plan, inside) for plan in under if isinstance(plan, Plan)],
            )
            if inside
            else digest_of(self._fingerprint, str(output.dtype), copied)
        )

    def _is_inside(self, file: SourceFile) -> bool:
        """By its name, which stays what it is when a link on the way is replaced; or by its place."""
        folder, name = os.path.split(file.path)
        places = Path(os.path.realpath(folder), name), Path(os.path.realpath(file.path))
        named = Path(os.path.abspath(file.path)).is_relative_to(self.output.path)
        return named or any(place.is_relative_to(self.output.path.resolve()) for place in places)

    def is_done(self) -> bool:
        """Whether this same run was killed after it had put the output in place."""
        if isinstance(self.output.path, RemotePath) or not publish.was_published(
            self.output.path, self.intent
        ):
            return False
        if self._fingerprint is None and self._in_place:
            raise OutputExistsError(
                f"a run like this one was killed just after it had replaced {self.output.path}, which "
                f"is also an input. To blend the result again, first remove its {publish.STAGING} folder"
            )
        return self._fingerprint is not None  # what is in memory may have changed


def _outline(plan: Plan, inside: set[SourceFile]) -> list[bytes]:
    """The numbers of a plan and where it reads other files, in no order, since a save may reorder tensors."""
    outside = [isinstance(store, SourceFile) and store not in inside for store in plan.stores]
    offsets = plan.inputs["offset"][np.append(outside, False).astype(bool)[plan.inputs["store"]]]
    return [np.unique(x).tobytes() for x in (offsets, plan.weights, *plan.parameters.values())]
