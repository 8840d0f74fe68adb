"""Views of a model's layers, renumbered, and of the tensors before and after them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ckpt_fast.errors import ArgumentError, MismatchError
from ckpt_fast.models import layer_rules, names, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.layer_rules import Taken
from ckpt_fast.models.layers import layer_of

_BEFORE = re.compile(r"emb(?!edding_norm)|wte|wpe|shared")


class Stack:
    """A model, split around its one main stack of numbered layers."""

    def __init__(self, model: Checkpoint) -> None:
        self.model = model
        layers = [layer_of(name) for name in model]
        sizes: Counter[str] = Counter()
        for layer, count in zip(layers, model.catalog.counts.tolist()):
            if layer:
                sizes[layer.stack] += count
        ranked = sizes.most_common(2)
        if not ranked:
            raise ArgumentError(f"{model.label} has no numbered layers to slice")
        if len(ranked) > 1 and 2 * ranked[1][1] > ranked[0][1]:
            raise ArgumentError(
                f"{model.label} has two stacks of layers, {ranked[0][0]!r} and {ranked[1][0]!r}; "
                "give the slices of each under `modules`"
            )
        self.prefix = ranked[0][0]
        self._layers = {r: x for r, x in enumerate(layers) if x and x.stack == self.prefix}
        self._kinds: dict[int, set[str]] = {}
        for layer in self._layers.values():
            self._kinds.setdefault(layer.number, set()).add(layer.rest)
        # Layers that predict further tokens are numbered after the rest, but are not among them.
        self.count = layer_rules.main_count(model.config, 1 + max(self._kinds))

    def taken(self, number: int) -> Taken:
        return Taken(self.model.config, number, frozenset(self._kinds.get(number, ())))

    def layers(self, chosen: range, first: int, lead: Stack) -> Checkpoint:
        """The chosen layers, numbered from `first` and named as in `lead`."""
        if chosen.stop > self.count:
            raise ArgumentError(
                f"the layer_range [{chosen.start}, {chosen.stop}] is outside {self.model.label}, "
                f"which has {self.count} layers"
            )
        renamed = self._renumbered(chosen, first, lead)
        return self.model.altered(self.model.catalog.take(list(renamed), list(renamed.values())))

    def _renumbered(self, chosen: range, first: int, lead: Stack) -> dict[int, str]:
        return {
            row: f"{lead.prefix}{first + layer.number - chosen.start}{layer.rest}"
            for row, layer in self._layers.items()
            if layer.number in chosen
        }

    def ends(self, lead: Stack, count: int, with_head: bool) -> tuple[Checkpoint, Checkpoint]:
        """The tensors before the output's `count` layers and those after, named as in `lead`."""
        ours, theirs = self._outside(), list(lead._outside().values())
        found = names.match([*ours.values()], theirs, (self.model.label, lead.model.label)).rows
        renamed = {
            row: theirs[match] if match >= 0 else name
            for (row, name), match in zip(ours.items(), found.tolist())
        }
        extra = self._renumbered(range(self.count, 1 + max(self._kinds)), count, lead)
        renamed.update(extra)
        model = self.model.altered(self.model.catalog.take(list(renamed), list(renamed.values())))
        catalog = (ties.with_head(model) if with_head else model).catalog
        before = {
            name
            for name in catalog.names
            if (_BEFORE.search(name) or layer_of(name)) and not ties.is_head(name)
        } - set(extra.values())
        if not with_head:  # a tied head goes with its embedding
            before.update(name for name, first in catalog.ties.items() if first in before)
        sides = ([n for n in catalog.names if (n in before) == side] for side in (True, False))
        start, end = (model.altered(catalog.select(own)) for own in sides)
        return start, end

    def _outside(self) -> dict[int, str]:
        return {row: name for row, name in enumerate(self.model) if row not in self._layers}


def check_widths(stacks: Sequence[Stack]) -> None:
    """Layers of models with different hidden sizes cannot follow one another."""
    catalogs = {stack.model.label: stack.model.catalog for stack in stacks}
    widths = {
        label: c.shape(name)[1] for label, c in catalogs.items() if (name := ties.embedding_name(c))
    }
    if len(set(widths.values())) > 1:
        raise MismatchError(
            "the models' hidden sizes differ: "
            + ", ".join(f"{w} in {m}" for m, w in widths.items())
        )
