"""A tuned model and its base as PEFT sees them: under their live names, and by kind of module."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ckpt_fast.dtypes import F64, Shape
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.engine.reading import first_difference
from ckpt_fast.errors import ArgumentError, MismatchError, counted, listing
from ckpt_fast.methods.adapter_names import conv1d_weights
from ckpt_fast.models import names, ties, tracing, vocabulary
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Catalog, find_ties

_TABLE = re.compile(r"(emb[^.]*|wte|wpe|shared|_bias)\.weight$")


class Target(NamedTuple):
    """A tensor that LoRA factors can change."""

    kind: Literal["module", "experts"]
    transposed: bool


class Pair(NamedTuple):
    tuned: Catalog
    base: Catalog  # with the same names, in the same order
    targets: dict[str, Target]
    ignored: list[str]  # tensors that differ, but that the architecture does not load


def as_peft_sees(tuned: Checkpoint, base: Checkpoint) -> Pair:
    if any("/" in name for name in (*base, *tuned)):
        raise ArgumentError(
            "an adapter is for one model: give one component's folder, such as unet"
        )
    modules = (own.origin.module for own in (base, tuned))
    root = next((own for own in modules if hasattr(own, "named_modules")), None)
    if root is None:
        root = next((own for _, own in tracing.model_of(base.config)), None)
    if root is None:
        tuned, base = ties.with_head(tuned), ties.with_head(base)
        shapes, targets = base.shapes, _targets_by_name(base.catalog)
    else:
        shapes = {name: tuple(tensor.shape) for name, tensor in root.state_dict().items()}
        targets = dict(_targets_in(root))
    (ours, our_rest), (theirs, their_rest) = (
        _renamed(own, shapes, tracing.models_in(root), base.label) for own in (tuned, base)
    )
    if odd := sorted({*ours.names, *our_rest.names} ^ {*theirs.names, *their_rest.names}):
        raise MismatchError(
            f"only one of {tuned.label} and {base.label} has {counted(len(odd), 'tensor')}:"
            f"{listing(odd, 10)}"
        )
    for name, own, other in zip(ours.names, ours.shapes, theirs.shapes):
        if own != other and not (vocabulary.has_token_name(name) and own[1:] == other[1:]):
            raise MismatchError(
                f"{name!r} is {list(own)} in {tuned.label}, but {list(other)} in {base.label}"
            )
    # A head is the embedding's counterpart, and may be tied to it or resized with it.
    targets = {name: own for name, own in targets.items() if not ties.is_head(name)}
    ignored = [name for name in our_rest.names if differs(our_rest, their_rest, name)]
    return Pair(ours, theirs, targets, ignored)


def differs(a: Catalog, b: Catalog, name: str) -> bool:
    """By value, if it is a float."""
    pair = [own.select([name]) for own in (a, b)]
    if pair[0].dtype(0) is not pair[1].dtype(0) and {own.dtype(0).kind for own in pair} == {
        "float"
    }:
        pair = [copy_plan(own, "the model", own.cast(F64)).catalog() for own in pair]
    return first_difference(*pair) is not None


def _renamed(
    model: Checkpoint, shapes: dict[str, Shape], live: list[tuple[str, Any]], label: str
) -> tuple[Catalog, Catalog]:
    """Its tensors that have one of these names when loaded, and the rest."""
    catalog, wanted = model.catalog, list(shapes)
    if not shapes.keys() <= catalog.rows.keys():
        conversions = (own for own in tracing.conversions(live, shapes) if own.parts)
        loaded = (own.reverted(catalog, catalog.dtypes) for own in conversions)
        catalog = next(filter(None, loaded), catalog)
    found = names.match(wanted, catalog.names, (label, model.label)).rows.tolist()
    rows = {name: row for name, row in zip(wanted, found) if row >= 0}
    for prefix, own in live:
        for alias, first in getattr(own, "all_tied_weights_keys", {}).items():
            if prefix + first in rows:
                rows.setdefault(prefix + alias, rows[prefix + first])
    held = [name for name in wanted if name in rows]
    rest = sorted(set(range(len(catalog))).difference(rows.values()))
    owners = (catalog.owner(catalog.names[rows[name]]) for name in held)
    renamed = catalog.take([rows[name] for name in held], held)
    return replace(renamed, ties=find_ties(held, owners)), catalog.take(rest)


def _targets_in(root: Any) -> Iterator[tuple[str, Target]]:
    from torch import nn

    # These read the weights of some of their layers, and never call them.
    uncalled = {
        getattr(own, name, None)
        for own in root.modules()
        if isinstance(own, nn.MultiheadAttention) or type(own).__name__.endswith("Mixer")
        for name in ("out_proj", "dt_proj")
    }
    for name, module in root.named_modules():
        if not name or module in uncalled:
            continue
        is_gpt2s = type(module).__name__ == "Conv1D"
        is_convolution = isinstance(module, nn.Conv2d) and module.groups == 1
        if is_gpt2s or is_convolution or isinstance(module, nn.Linear):
            yield f"{name}.weight", Target("module", is_gpt2s)
        elif name.endswith("experts"):
            for own, parameter in module.named_parameters(name, recurse=False):
                if parameter.ndim == 3:
                    yield own, Target("experts", getattr(module, "is_transposed", False))


def _targets_by_name(catalog: Catalog) -> dict[str, Target]:
    transposed = conv1d_weights(catalog)
    return {
        name: Target("module", name in transposed)
        for name, shape in zip(catalog.names, catalog.shapes)
        if name.endswith(".weight") and len(shape) in (2, 4) and shape[1] > 1
        if not _TABLE.search(name) and not ties.is_embedding(name)
        if name.removesuffix("out_proj.weight") + "in_proj_weight" not in catalog.rows
    }
