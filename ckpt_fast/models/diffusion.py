"""A diffusion model in its other layout: diffusers' if it is a single file, and the reverse.

Both come from diffusers' converters for single files, which are traced on meta tensors.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ckpt_fast.dtypes import Shape
from ckpt_fast.errors import MismatchError, needs_extra
from ckpt_fast.models import tracing
from ckpt_fast.models.conversions import Part
from ckpt_fast.tensors.catalog import Catalog
from ckpt_fast.tensors.expressions import Runs

State = dict[str, Any]

_IN_A_FILE = "model.diffusion_model."
_DENOISERS = ("unet/", "transformer/", _IN_A_FILE, "diffusion_model.", "")
_OPEN_CLIPS = {
    "cond_stage_model.model.": "text_encoder/",
    "conditioner.embedders.0.model.": "text_encoder_2/",
    "conditioner.embedders.1.model.": "text_encoder_2/",
}
# Flux's converter splits a tensor of exactly this many rows, and others in two and in three.
_PROBE = 21504
# kohya joins names with underscores. diffusers' LoRA converters put the dots back for only some
# modules, so we do, from the words that have an underscore of their own.
_COMPOUND = re.compile(
    r"(input|output|transformer|vace)_blocks|middle_block|(in|out|emb)_layers|skip_connection"
    r"|(time|label|img|text|patch)_(embedding|embed|emb|projection)|proj_(in|out)|to_([qkv]|out)"
    r"|(self|cross)_attn|norm_[qk](_img)?|[kv]_img|(before|after)_proj|vace_patch_embedding|[^_]+"
)


def _converters() -> Any:
    with needs_extra("diffusers", "diffusers"):
        from diffusers.loaders import single_file_utils
    return single_file_utils


def _unet(state: State) -> State:
    downsamplers = (re.fullmatch(r"input_blocks\.(\d+)\.0\.op\.weight", name) for name in state)
    blocks = {name.split(".")[1] for name in state if name.startswith("input_blocks.")}
    config = {
        "layers_per_block": min((int(own[1]) for own in downsamplers if own), default=len(blocks))
        - 1,
        "addition_embed_type": "text_time" if "label_emb.0.0.weight" in state else None,
    }
    prefixed = {_IN_A_FILE + name: tensor for name, tensor in state.items()}
    return dict(_converters().convert_ldm_unet_checkpoint(prefixed, config))


def _flux(state: State) -> State:
    return dict(_converters().convert_flux_transformer_checkpoint_to_diffusers(state))


def _wan(state: State) -> State:
    return dict(_converters().convert_wan_transformer_to_diffusers(state))


def _open_clip(state: State) -> State:
    model = SimpleNamespace(
        config=SimpleNamespace(hidden_size=state["positional_embedding"].shape[1])
    )
    return dict(_converters().convert_open_clip_checkpoint(model, state, prefix=""))


def _tensors_of(modules: Iterable[str]) -> list[str]:
    """The names that these modules' tensors may have."""
    dotted = (
        own if "." in own else ".".join(word[0] for word in _COMPOUND.finditer(own))
        for own in modules
    )
    return [own + leaf for own in dotted for leaf in ("", ".weight", ".bias")]


def _count(names: Sequence[str], stack: str) -> int:
    return len({name[len(stack) :].partition(".")[0] for name in names if name.startswith(stack)})


def _unet_names(modules: Sequence[str], names: Sequence[str]) -> list[str]:
    """The converter counts the blocks, and finds their size from the first downsampler."""
    size = _count(names, "down_blocks.0.resnets.") + 1
    blocks = range(_count(names, "down_blocks.") * size)
    stacks = {"input_blocks": blocks, "middle_block": range(3), "output_blocks": blocks}
    every = [f"{stack}.{number}.0" for stack, numbers in stacks.items() for number in numbers]
    return _tensors_of(
        [*modules, *every, f"input_blocks.{size}.0.op", "label_emb.0.0", "label_emb.0.2"]
    )


def _flux_names(_: Sequence[str], names: Sequence[str]) -> list[str]:
    """The converter needs them all, and asks for each."""
    import torch

    asked = []

    class Recorder(State):
        def pop(self, name: str, *_: Any) -> Any:
            asked.append(name)
            return torch.empty(_PROBE, device="meta")

    stacks = {"double_blocks": "transformer_blocks.", "single_blocks": "single_transformer_blocks."}
    lasts = [f"{stack}.{_count(names, own) - 1}." for stack, own in stacks.items()]
    _flux(Recorder.fromkeys([*lasts, "guidance_in."]))
    return asked


class _Family(NamedTuple):
    folder: str
    convert: Callable[[State], State]
    original: tuple[str, ...]  # tensors that it is known by, in each layout
    converted: tuple[str, ...]
    # Its original names, or enough of them: from some modules' and the converted model's.
    names: Callable[[Sequence[str], Sequence[str]], list[str]]


# Qwen-Image has one layout.
_FAMILIES = [
    _Family(
        "unet/",
        _unet,
        ("input_blocks.0.0.weight", "output_blocks.0.0.in_layers.2.weight"),
        ("conv_in.weight", "up_blocks.0.resnets.0.time_emb_proj.weight"),
        _unet_names,
    ),
    _Family(
        "transformer/",
        _flux,
        ("img_in.weight", "vector_in.in_layer.bias", "double_blocks.0.img_attn.qkv.weight"),
        (
            "x_embedder.weight",
            "time_text_embed.text_embedder.linear_1.bias",
            "single_transformer_blocks.0.proj_mlp.weight",
        ),
        _flux_names,
    ),
    _Family(
        "transformer/",
        _wan,
        ("head.modulation", "blocks.0.self_attn.q.weight"),
        ("condition_embedder.time_proj.weight", "blocks.0.attn1.to_q.weight"),
        lambda modules, _: _tensors_of(modules),
    ),
]


def other_layout(model: Catalog, modules: Sequence[str], label: str) -> dict[str, Part]:
    """Tensors under the names of a diffusers directory or a single file, as parts of the model's.

    Of a denoiser's original ones, only those of `modules` are sure to be there.
    """
    parts: dict[str, Part] = {}
    for prefix, folder in _OPEN_CLIPS.items():
        if f"{prefix}positional_embedding" in model.rows:
            parts |= _traced(_open_clip, prefix, _shapes_under(model, prefix), folder, label)
    for prefix in _DENOISERS if modules else ():
        for family in _FAMILIES:
            if all(prefix + name in model.rows for name in family.original):
                shapes = _shapes_under(model, prefix)
                return parts | _traced(family.convert, prefix, shapes, family.folder, label)
            if all(prefix + name in model.rows for name in family.converted):
                return parts | _original(family, model, prefix, modules, label)
    return parts


def _shapes_under(model: Catalog, prefix: str) -> dict[str, Shape]:
    return {name: own for name, own in zip(model.names, model.shapes) if name.startswith(prefix)}


def _traced(
    convert: Callable[[State], State],
    prefix: str,
    shapes: Mapping[str, Shape],
    folder: str,
    label: str,
) -> dict[str, Part]:
    _converters()  # an import is not to be traced
    try:
        parts = tracing.trace(partial(_marked, convert), prefix, shapes).parts
    except tracing.UntraceableError as error:
        raise MismatchError(
            f"the adapter is for another layout than that of {label}, which diffusers cannot convert: "
            f"{error.__cause__!r}"
        ) from None
    return {folder + name[len(prefix) + 1 :]: part for name, part in parts.items()}


def _marked(convert: Callable[[State], State], state: State) -> State:
    """So that a tensor that keeps its name is traced too."""
    return {f"/{name}": tensor for name, tensor in convert(state).items()}


def _original(
    family: _Family, model: Catalog, prefix: str, modules: Sequence[str], label: str
) -> dict[str, Part]:
    """Converts vectors in place of the original tensors, whose rows are split in the same ratios."""
    names = [name.removeprefix(prefix) for name in _shapes_under(model, prefix)]
    probes = dict.fromkeys(family.names(modules, names), (_PROBE,))
    # For each original: where a run starts in its probe, its length there, and what it becomes.
    found: dict[str, list[tuple[int, int, str, int, int]]] = defaultdict(list)
    for name, part in _traced(family.convert, "", probes, prefix, label).items():
        size = math.prod(model.shape(name)) if name in model.rows else 0
        columns = (own.tolist() for own in (*part.runs, part.runs.places))
        for source, start, count, place in zip(*columns) if size else ():
            run = (own * size // part.shape[0] for own in (place, count))
            found[part.sources[source]].append((start, count, name, *run))  # type: ignore[arg-type]
    parts = {}
    for original, runs in found.items():
        _, lengths, targets, starts, counts = zip(*sorted(runs))
        if sum(lengths) == _PROBE:
            sources, rest = list(dict.fromkeys(targets)), model.shape(targets[0])[1:]
            own = Runs(*np.array([[*map(sources.index, targets)], starts, counts]))
            parts[_IN_A_FILE + original] = Part(
                (sum(counts) // math.prod(rest), *rest), sources, own
            )
    return parts
