"""Makes the blend of one document of a recipe."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.errors import ArgumentError, MismatchError, MissingFileError
from ckpt_fast.methods.inputs import announced
from ckpt_fast.methods.registry import make_plan
from ckpt_fast.methods.schedules import Tensors
from ckpt_fast.models import configs, layer_rules, ties, vocabulary
from ckpt_fast.models.alignment import Alignment, align
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import chat_template, conflict_notes
from ckpt_fast.models.layers import layer_of
from ckpt_fast.models.stacks import Stack, check_widths
from ckpt_fast.recipes.recipe_fields import Recipe
from ckpt_fast.recipes.spec import Member, Merge, merge_of
from ckpt_fast.sinks.results import Blend
from ckpt_fast.tensors.catalog import Catalog, unite

_ADVICE = "If only the vocabularies differ in size, name one of the models as tokenizer_source."


def build(recipe: Recipe, model_named: Callable[[str], Checkpoint], seed: int) -> Blend:
    return _Builder(recipe, model_named, seed).blend()


class _Builder:
    def __init__(self, recipe: Recipe, model_named: Callable[[str], Checkpoint], seed: int) -> None:
        self._recipe, self._open, self._seed = recipe, model_named, seed
        self._merges = [
            merge_of(
                recipe.method,
                [Member(model_named(name), settings, layers) for name, settings, layers in entries],
                None if base is None else model_named(base),
                {**recipe.settings, **own},
            )._replace(settings=own)
            for entries, base, own in recipe.slices
        ]
        self._models = list(dict.fromkeys(m.model for own in self._merges for m in own.members))
        self._template = model_named(recipe.template)
        self._tokenizer = model_named(recipe.tokenizer or recipe.template)
        self._notes: list[str] = []
        self._tensors: list[Tensors] = []

    def blend(self) -> Blend:
        recipe, model, first = self._recipe, self._template, self._merges[0]
        if first.members[0].layers is None:
            tensors = self._merged(first, self._aligned(first, [m.model for m in first.members]))
        else:
            tensors, model = self._sliced()
        self._check_filters()
        whose, whole = "", self._template
        if recipe.tokenizer is not None:
            self._check_tokenizer(tensors)
        if self._tokenizer is not self._template:
            whose = f"the config of {model.label} and the tokenizer of {self._tokenizer.label}"
            whole = vocabulary.with_tokenizer(self._template, self._tokenizer)
            sliced = model is not self._template
            model = vocabulary.with_tokenizer(model, self._tokenizer) if sliced else whole
        # Compared before slicing, which changes the config on purpose.
        others = [own for own in self._models if own is not self._template]
        self._notes += conflict_notes(whole.altered(label=self._tokenizer.label), others, whose)
        if recipe.chat_template:
            model = self._with_chat_template(model, recipe.chat_template)
        record = {"method": recipe.method, "seed": self._seed}
        return Blend(
            tensors, model, record, announced(self._notes), recipe.out_dtype or recipe.dtype
        )

    def _aligned(self, merge: Merge, views: Sequence[Checkpoint]) -> Alignment:
        """The tokenizer's model, if it is among them, decides the rows of the embedding."""
        own = (view for m, view in zip(merge.members, views) if m.model is self._tokenizer)
        source = next(own, None)
        resized = self._recipe.tokenizer and len({vocabulary.size(v.catalog) for v in views}) > 1
        decides = resized or (source is not views[0] and vocabulary.differing(views))
        return align(views, source if decides else None, advice=_ADVICE, may_untie=True)

    def _merged(
        self,
        merge: Merge,
        alignment: Alignment,
        positions: Floats | None = None,
        sources: Sequence[Tensors] = (),
    ) -> Catalog:
        plan, method = alignment.plan, self._recipe.method
        tensors = Tensors(plan.tensors.names, positions)
        self._notes += alignment.notes
        self._tensors += [tensors, *sources]
        if plan.width > 1 or method in ("passthrough", "linear"):
            own, overall = (
                [m.settings for m in merge.models],
                [merge.settings, self._recipe.settings],
            )
            plan = make_plan(method, plan, tensors, own, overall, self._seed, sources)
        return alignment.result(plan)

    def _sliced(self) -> tuple[Catalog, Checkpoint]:
        stacks = {model: Stack(model) for model in [self._template, *self._models]}
        check_widths(list(stacks.values()))
        lead, first, last = stacks[self._template], self._merges[0], self._merges[-1]
        middle: list[Catalog] = []
        taken: list[layer_rules.Taken] = []
        for merge in (own for own in self._merges if own.members[0].layers):
            middle.append(self._layers(merge, stacks, len(taken)))
            taken += map(stacks[merge.members[0].model].taken, merge.members[0].layers or ())
        # A tied head can stay so only if the last slice would make it as the first makes the embedding.
        how = [(own.settings, [member[:2] for member in own.members]) for own in (first, last)]
        untie = how[0] != how[1] or any(ties.has_own_head(model.catalog) for model in stacks)

        def end(merge: Merge, side: int) -> Catalog:
            views = [stacks[m.model].ends(lead, len(taken), untie)[side] for m in merge.members]
            alignment = self._aligned(merge, views)
            if vocabulary.size(alignment.model.catalog):
                vocabulary.check_same_order(self._tokenizer, alignment.model)
            return self._merged(merge, alignment, np.zeros(len(alignment.plan.tensors)))

        before, after = end(first, 0), end(last, 1)
        _check_vocabularies(before, after)
        tensors = unite([before, *middle, after])
        if ties.true_of(lead.model, tensors) is not lead.model:
            self._notes.append(
                "the output's head is untied, since the last slice makes it, and the first the embedding"
            )
        own = [*map(lead.taken, range(lead.count))]
        return tensors, configs.edited(
            lead.model, lambda _: layer_rules.relayered(own, taken, lead.model.label)
        )

    def _layers(self, merge: Merge, stacks: dict[Checkpoint, Stack], first: int) -> Catalog:
        """A slice, with its layers numbered from `first`."""
        lead, ranges = stacks[self._template], [m.layers or range(0) for m in merge.members]
        alignment = align(
            [stacks[m.model].layers(own, first, lead) for m, own in zip(merge.members, ranges)]
        )
        layers = list(filter(None, map(layer_of, alignment.plan.tensors.names)))
        places = np.array([layer.number - first for layer in layers])
        positions = places / (len(ranges[0]) - 1) if len(ranges[0]) > 1 else np.ones(len(places))
        # A model's filters see its own layer numbers, not the output's.
        sources = [
            Tensors([f"{x.stack}{own[x.number - first]}{x.rest}" for x in layers], positions)
            for own in ranges[len(ranges) - len(merge.models) :]
        ]
        return self._merged(merge, alignment, positions, sources)

    def _check_filters(self) -> None:
        levels = [self._recipe.settings, *(own.settings for own in self._merges)]
        levels += [member.settings for own in self._merges for member in own.members]
        schedules = [rules for level in levels for rules in level.values()]
        # mergekit passes over an idle filter. Patterns are ours, and as strict as they are elsewhere.
        if patterns := [rules for rules in schedules if rules and not rules[0].literal]:
            Tensors([n for own in self._tensors for n in own.names]).check_patterns(patterns)
        unused = set.intersection(*(set(tensors.unused(schedules)) for tensors in self._tensors))
        self._notes += [f"the filter {pattern!r} matches no tensor" for pattern in sorted(unused)]

    def _check_tokenizer(self, tensors: Catalog) -> None:
        source = self._tokenizer
        if not vocabulary.tokenizer_files(source):
            raise MissingFileError(f"the tokenizer_source {source.label} has no tokenizer files")
        for model in self._models if source not in self._models else ():
            if problem := vocabulary.disagreement(source, model):
                raise MismatchError(f"{problem}. List {source.label} among the merged models.")
        if max(vocabulary.tokens(source) or [-1]) >= (vocabulary.size(tensors) or 0) > 0:
            raise MismatchError(
                f"the tokenizer of {source.label} has more tokens than the merged models have rows"
            )

    def _with_chat_template(self, model: Checkpoint, choice: str) -> Checkpoint:
        if "{" in choice:
            return vocabulary.with_chat_template(model, choice, None)
        named = [entry.model for part in self._recipe.slices for entry in part.entries]
        if choice in ("alpaca", "chatml", "exaone", "llama3", "mistral") and choice not in named:
            raise ArgumentError(
                f"the built-in chat_template {choice!r} is not implemented; name a model that has it"
            )
        owners = self._models if choice == "auto" else [self._open(choice)]
        texts = {own: json.dumps(text) for own in owners if (text := chat_template(own))}
        if not texts and choice != "auto":
            raise ArgumentError(f"chat_template is {choice!r}, but there is none in {choice}")
        if not texts:
            return model
        counts = Counter(texts.values())
        owner = max(texts, key=lambda own: counts[texts[own]])
        return vocabulary.with_chat_template(model, json.loads(texts[owner]), owner)


def _check_vocabularies(before: Catalog, after: Catalog) -> None:
    rows = vocabulary.size(before)
    for name, shape in zip(after.names, after.shapes):
        if rows and ties.is_head(name) and len(shape) == 2 and rows not in shape:
            raise MismatchError(
                f"the first slice's embedding has {rows:,} rows, but the last slice's head has {shape[0]:,}"
            )
