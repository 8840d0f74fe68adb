"""Views of a model's layers, renumbered, and of the tensors before and after them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ckpt_fast.errors import ArgumentError, MismatchError
from ckpt_fast.methods.schedules import layer_of
from ckpt_fast.models import embeddings, names
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Catalog

_BEFORE = re.compile(r"emb|wte|wpe|shared")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


class Stack:
    """A model, split around its one main stack of numbered layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, catalog = checkpoint, checkpoint.catalog
        layers = [layer_of(name) for name in catalog.names]
        sizes: Counter[str] = Counter()
        for layer, count in zip(layers, catalog.counts.tolist()):
            if layer:
                sizes[layer.stack] += count
        ranked = sizes.most_common(2)
        if not ranked:
            raise ArgumentError(f"{checkpoint.label} has no numbered layers to slice")
        if len(ranked) > 1 and 2 * ranked[1][1] > ranked[0][1]:
            raise ArgumentError(
                f"{checkpoint.label} has two stacks of layers, {ranked[0][0]!r} and {ranked[1][0]!r}; "
                "slicing such a model is not implemented"
            )
        self.prefix = ranked[0][0]
        self._layers = [layer if layer and layer.stack == self.prefix else None for layer in layers]
        self.count = 1 + max(layer.number for layer in self._layers if layer)

    def layers(self, chosen: range, first: int, model: Stack) -> Checkpoint:
        """The chosen layers, numbered from `first` and named as in `model`."""
        if chosen.stop > self.count:
            raise ArgumentError(
                f"the layer_range [{chosen.start}, {chosen.stop}] is outside {self.checkpoint.label}, "
                f"which has {self.count} layers"
            )
        renamed = {
            row: f"{model.prefix}{first + layer.number - chosen.start}{layer.rest}"
            for row, layer in enumerate(self._layers)
            if layer and layer.number in chosen
        }
        return self._view(self.checkpoint.catalog.take(list(renamed), list(renamed.values())))

    def ends(self, model: Stack, with_head: bool) -> tuple[Checkpoint, Checkpoint]:
        """The tensors before the layers and those after, named as in `model`."""
        catalog = self._outside()
        theirs = model._outside().names
        found = names.match(
            catalog.names, theirs, (self.checkpoint.label, model.checkpoint.label)
        ).rows.tolist()
        catalog = catalog.take(
            range(len(catalog)),
            [theirs[row] if row >= 0 else own for own, row in zip(catalog.names, found)],
        )
        if with_head and (head := embeddings.omitted_head(self.checkpoint)):
            catalog = embeddings.with_head(catalog, head)
        before = {
            name
            for name in catalog.names
            if (_BEFORE.search(name) or layer_of(name)) and not embeddings.is_head(name)
        }
        after = [name for name in catalog.names if name not in before]
        return self._view(
            catalog.select(name for name in catalog.names if name in before)
        ), self._view(catalog.select(after))

    def _outside(self) -> Catalog:
        return self.checkpoint.catalog.take(
            [row for row, layer in enumerate(self._layers) if not layer]
        )

    def _view(self, catalog: Catalog) -> Checkpoint:
        return Checkpoint.from_catalog(catalog, self.checkpoint.origin)


def check_widths(stacks: Sequence[Stack]) -> None:
    """Layers of models with different hidden sizes cannot follow one another."""
    catalogs = {stack.checkpoint.label: stack.checkpoint.catalog for stack in stacks}
    widths = {
        label: c.shape(name)[1]
        for label, c in catalogs.items()
        if (name := embeddings.embedding_name(c))
    }
    if len(set(widths.values())) > 1:
        raise MismatchError(
            "the models' hidden sizes differ: "
            + ", ".join(f"{w} in {m}" for m, w in widths.items())
        )


def relayered(
    config: dict[str, Any], old_count: int, layers: Sequence[tuple[Any, int]]
) -> dict[str, Any]:
    """A config for layers that are each (the config of the model it is from, its number there)."""
    if isinstance(config.get("text_config"), dict):
        inner = [(source.get("text_config", source), number) for source, number in layers]
        return {**config, "text_config": relayered(config["text_config"], old_count, inner)}
    updated = dict(config)
    for key, value in config.items():
        if key in _LAYER_COUNTS and value == old_count:
            updated[key] = len(layers)
        elif key == "mlp_only_layers" and isinstance(value, list):
            updated[key] = [
                new for new, (source, old) in enumerate(layers) if old in source.get(key, ())
            ]
        elif (
            isinstance(value, list)
            and len(value) == old_count
            and not re.search("token|architectures", key)
        ):
            own = [(source.get(key), number) for source, number in layers]
            updated[key] = [
                v[n] if isinstance(v, list) and n < len(v) else value[n % old_count] for v, n in own
            ]
    return updated
