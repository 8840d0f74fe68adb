"""Makes the blend of one document of a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ckpt_fast.dtypes import Floats
from ckpt_fast.engine.plan import copy_plan
from ckpt_fast.errors import ArgumentError, MismatchError, counted
from ckpt_fast.methods.registry import METHODS, make_plan
from ckpt_fast.methods.schedules import Rule, Tensors
from ckpt_fast.models import configs, layer_rules, ties, token_rows, tokenizers, towers, vocabulary
from ckpt_fast.models.alignment import Alignment, align
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.models.conflicts import conflict_notes
from ckpt_fast.models.layer_rules import Taken
from ckpt_fast.models.layers import layer_of
from ckpt_fast.models.stacks import Stack, check_widths
from ckpt_fast.models.towers import LANGUAGE, REST
from ckpt_fast.recipes import tokenizing
from ckpt_fast.recipes.recipe_fields import Recipe, Slice
from ckpt_fast.recipes.spec import Member, Merge, merge_of
from ckpt_fast.sinks.results import Blend
from ckpt_fast.tensors.catalog import Catalog, unite

_ADVICE = "If only the vocabularies differ in size, set tokenizer_source to union or to one model."

Parts = dict[Checkpoint, Checkpoint]  # each model's tensors of one module


def build(recipe: Recipe, model_named: Callable[[str], Checkpoint], seed: int) -> Blend:
    """Its notes are yet to be announced."""
    return _Builder(recipe, model_named, seed).blend()


class _Builder:
    def __init__(self, recipe: Recipe, model_named: Callable[[str], Checkpoint], seed: int) -> None:
        self._recipe, self._open, self._seed = recipe, model_named, seed
        self._modules = {name: [*map(self._merge_of, own)] for name, own in recipe.modules.items()}
        self._merges = [merge for own in self._modules.values() for merge in own]
        self._models = list(dict.fromkeys(m.model for own in self._merges for m in own.members))
        self._template = self._tokenizer = model_named(recipe.template)
        self._vocabulary: token_rows.Vocabulary | None = None
        if recipe.tokenizer:
            self._tokenizer, self._vocabulary = tokenizing.chosen(
                recipe.tokenizer, self._template, self._models, model_named
            )
        self._notes: list[str] = []
        self._tensors: list[Tensors] = []
        self._model = self._template  # with the config of the output's layers

    def _merge_of(self, part: Slice) -> Merge:
        members = [
            Member(self._open(name), settings, layers) for name, settings, layers in part.entries
        ]
        base = None if part.base is None else self._open(part.base)
        settings = {**self._recipe.settings, **part.settings}
        return merge_of(self._recipe.method, members, base, settings)._replace(
            settings=part.settings
        )

    def blend(self) -> Blend:
        recipe, whose, whole = self._recipe, "", self._template
        tensors = unite(self._merged_modules())
        self._check_filters()
        model = self._model
        if self._tokenizer is not self._template:
            whose = f"the config of {model.label} and the tokenizer of {self._tokenizer.label}"
            whole = tokenizers.with_tokenizer(self._template, self._tokenizer)
            sliced = model is not self._template
            model = tokenizers.with_tokenizer(model, self._tokenizer) if sliced else whole
        # Compared before slicing, which changes the config on purpose.
        others = [own for own in self._models if own is not self._template]
        whole = whole.altered(label=self._tokenizer.label)
        self._notes += conflict_notes(whole, others, whose, by_token=bool(recipe.tokenizer))
        model, notes = tokenizing.with_chat_template(model, recipe, self._models, self._open)
        record = {"method": recipe.method, "seed": self._seed}
        return Blend(tensors, model, record, self._notes + notes, recipe.out_dtype or recipe.dtype)

    def _merged_modules(self) -> list[Catalog]:
        modules, template = dict(self._modules), self._template
        models = list(dict.fromkeys([template, *self._models]))
        if list(modules) == [REST]:
            multimodal = [*map(towers.is_multimodal, models)]
            is_sliced = modules[REST][0].members[0].layers is not None
            if any(multimodal) and (is_sliced or not all(multimodal)):
                modules = {LANGUAGE: modules[REST]}
                if others := self._of_other_towers(modules[LANGUAGE][0]):
                    modules[REST] = [others]
        split = {model: towers.split(model, list(modules)) for model in models}
        results: list[Catalog] = []
        for name, merges in modules.items():
            lead = split[template][name]
            if not len(lead) and name != REST:
                raise ArgumentError(f"{template.label} has no module {name!r}")
            parts = {model: split[model][name] for model in models}
            if lead is not template:
                parts = {model: towers.named_as(own, lead) for model, own in parts.items()}
            results += [self._module(merges, parts)] if len(lead) or not results else []
        if REST not in modules and len(rest := split[template][REST]):
            self._notes.append(
                f"kept {counted(len(rest), 'tensor')} from {template.label} unmerged, such as "
                f"{rest.catalog.names[0]!r}, since the recipe does not merge their module"
            )
            results.append(copy_plan(rest.catalog, template.label).catalog())
        return results

    def _of_other_towers(self, merge: Merge) -> Merge | None:
        """The same merge of whole models, among those that have more than a language tower."""
        method, whole = (
            METHODS[self._recipe.method],
            [m._replace(layers=None) for m in merge.members],
        )
        kept = [member for member in whole if towers.is_multimodal(member.model)]
        base = whole[0] if merge.base else None
        models = [member for member in kept if member is not base]
        if len(kept) == len(whole) and towers.is_multimodal(self._template):
            return Merge(base, models, merge.settings)
        can_merge = len(kept) > 1 and len(models) >= method.models[0] and (not base or base in kept)
        if not can_merge or not towers.is_multimodal(self._template):
            return None
        # Weights that were meant for more models would scale a plain sum.
        normalized = {"normalize": (Rule("*", (1.0,)),)} if method.base == "none" else {}
        return Merge(base, models, {**merge.settings, **normalized})

    def _module(self, merges: Sequence[Merge], parts: Parts) -> Catalog:
        if any(merge.members[0].layers for merge in merges):
            return self._sliced(merges, parts)
        merge = merges[0]
        return self._merged(merge, self._aligned(merge, [parts[m.model] for m in merge.members]))

    def _aligned(self, merge: Merge, views: Sequence[Checkpoint]) -> Alignment:
        """With the rows of the recipe's vocabulary; or else those of the config's model, if it is here."""
        own = (k for k, member in enumerate(merge.members) if member.model is self._template)
        place = next(own, None)
        if self._vocabulary is None:
            decides = place and vocabulary.differing(views)
            alignment = align(
                views, views[place or 0] if decides else None, advice=_ADVICE, may_untie=True
            )
            if vocabulary.size(alignment.model.catalog):
                vocabulary.check_same_order(self._template, alignment.model)
            return alignment
        base = place if self._recipe.base else None
        views, zeros = token_rows.matched(views, base, self._vocabulary, self._recipe.dtype)
        self._notes += tokenizing.notes_on_zeros(self._vocabulary, zeros, self._tokenizer)
        return align(
            views, advice="The models differ in more than their vocabularies.", may_untie=True
        )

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

    def _sliced(self, merges: Sequence[Merge], parts: Parts) -> Catalog:
        used = [self._template, *(member.model for merge in merges for member in merge.members)]
        stacks = {model: Stack(parts[model]) for model in used}
        check_widths(list(stacks.values()))
        lead, first, last = stacks[self._template], merges[0], merges[-1]
        middle: list[Catalog] = []
        taken: list[Taken] = []
        for merge in (own for own in merges if own.members[0].layers):
            middle.append(self._layers(merge, stacks, len(taken)))
            taken += map(stacks[merge.members[0].model].taken, merge.members[0].layers or ())
        # A tied head can stay so only if the last slice would make it as the first makes the embedding.
        how = [(own.settings, [member[:2] for member in own.members]) for own in (first, last)]
        untie = how[0] != how[1] or any(ties.has_own_head(parts[model].catalog) for model in stacks)

        def end(merge: Merge, side: int) -> Catalog:
            views = [stacks[m.model].ends(lead, len(taken), untie)[side] for m in merge.members]
            alignment = self._aligned(merge, views)
            return self._merged(merge, alignment, np.zeros(len(alignment.plan.tensors)))

        before, after = end(first, 0), end(last, 1)
        _check_vocabularies(before, after)
        tensors = unite([before, *middle, after])
        if ties.true_of(lead.model, tensors) is not lead.model:
            self._notes.append(
                "the output's head is untied, since the last slice makes it, and the first the embedding"
            )
        self._describe_layers(lead, taken)
        return tensors

    def _describe_layers(self, lead: Stack, taken: Sequence[Taken]) -> None:
        own, label = [*map(lead.taken, range(lead.count))], lead.model.label
        is_main = set(lead.model) <= set(towers.language_tower(self._template.catalog))
        if lead.model is self._template or (
            is_main and not self._template.config.get("is_encoder_decoder")
        ):
            self._model = configs.edited(
                self._template, lambda _: layer_rules.relayered(own, taken, label)
            )
        elif [layer.number for layer in taken] != list(range(lead.count)):
            raise ArgumentError(
                f"the slices of {lead.prefix!r} must keep its {lead.count} layers in their places. Only "
                "those of a decoder-only language model, or of a language tower, can be moved"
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


def _check_vocabularies(before: Catalog, after: Catalog) -> None:
    rows = vocabulary.size(before)
    for name, shape in zip(after.names, after.shapes):
        if rows and ties.is_head(name) and len(shape) == 2 and rows not in shape:
            raise MismatchError(
                f"the first slice's embedding has {rows:,} rows, but the last slice's head has "
                f"{shape[0]:,}. Set tokenizer_source to union or to one model"
            )
