"""The modules of a model: its language tower, its vision tower, an encoder, and so on."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpt_fast.models import names, ties
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.tensors.catalog import Catalog

LANGUAGE, REST = "text_decoder", "default"

_OTHER_SENSES = re.compile(r"(^|[._])(vis(ual|ion)|audio|image|speech)[._]")
_PROJECTOR = re.compile(r"projector|merger|connector")
_VISION = re.compile(r"(^|\.)vis(ual|ion)")


def _is_head(name: str) -> bool:
    return ties.is_head(name.removesuffix(".bias"))


def language_tower(catalog: Catalog) -> list[str]:
    """What lies beside the word embedding, with the head and the layers that predict further."""
    own = [name for name in catalog.names if not _OTHER_SENSES.search(name)]
    if len(own) == len(catalog) or not (embedding := ties.embedding_name(catalog.select(own))):
        return own
    prefixes = re.sub(r"[^.]*(\.weight)?$", "", embedding, count=1), "mtp."
    own = [name for name in own if not _PROJECTOR.search(name)]
    return [name for name in own if name.startswith(prefixes) or _is_head(name)]


def is_multimodal(model: Checkpoint) -> bool:
    has_senses = any(map(_OTHER_SENSES.search, model.catalog.names))
    return has_senses and ties.embedding_name(model.catalog) is not None


def _members(catalog: Catalog, module: str) -> list[str]:
    """By mergekit's name for a role, or else by the parts of a dotted path."""
    if module == LANGUAGE:
        return language_tower(catalog)
    if module == "multi_modal_projector":
        return [name for name in catalog.names if _PROJECTOR.search(name)]
    if module in ("vision_tower", "vision_model"):
        return [n for n in catalog.names if _VISION.search(n) and not _PROJECTOR.search(n)]
    # transformers has moved the level "model" from release to release.
    levels = [
        re.escape(level) for level in module.split(".") if level != "model" or module == level
    ]
    path = re.compile(r"(^|\.)" + r"\.(\w*model\.)*".join(levels or ["model"]) + r"\.")
    return [n for n in catalog.names if path.search(n) or (module == "decoder" and _is_head(n))]


def split(model: Checkpoint, modules: Sequence[str]) -> dict[str, Checkpoint]:
    """Each tensor goes to the first module that has it, or else to REST."""
    parts, left = {}, dict.fromkeys(model.catalog.names)
    for module in (module for module in modules if module != REST):
        own = [name for name in _members(model.catalog, module) if name in left]
        parts[module] = model.altered(model.catalog.select(own))
        left = dict.fromkeys(name for name in left if name not in parts[module])
    return {**parts, REST: model.altered(model.catalog.select(left)) if parts else model}


def named_as(part: Checkpoint, lead: Checkpoint) -> Checkpoint:
    """With the names that its tensors have in `lead`, where it has them."""
    ours, theirs = part.catalog.names, lead.catalog.names
    rows = names.match(ours, theirs, (part.label, lead.label)).rows.tolist()
    renamed = [theirs[row] if row >= 0 else name for name, row in zip(ours, rows)]
    return part if renamed == ours else part.altered(part.catalog.take(range(len(ours)), renamed))
