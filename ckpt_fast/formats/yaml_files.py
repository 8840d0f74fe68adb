"""Reads recipes and job files, within limits, and checks their field names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckpt_fast.errors import ArgumentError, file_errors, unknown
from ckpt_fast.storage.files import PathLike
from ckpt_fast.storage.locations import local

MAX_BYTES = 1_000_000
MAX_VALUES = 500_000  # with aliases expanded


def read_yaml(path: PathLike) -> Any:
    documents = read_documents(path)
    if documents[1:]:
        raise ArgumentError(f"{path} has {len(documents)} YAML documents, and should have one")
    return documents[0] if documents else None


def read_documents(path: PathLike) -> list[Any]:
    """Scalars are text, or None. As numbers, the names 1.10 and 000100 would be 1.1 and 64."""
    import yaml

    with file_errors(path), open(local(path), "rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{path} is over 1 MB, the limit for a recipe or job file")
    try:
        loader = yaml.SafeLoader(data)
        loader.yaml_implicit_resolvers = {
            start: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
            for start, rules in loader.yaml_implicit_resolvers.items()
        }
        roots = []
        while loader.check_node():
            roots.append(loader.get_node())
        if sum(_expanded_size(root, {}) for root in roots) > MAX_VALUES:
            raise ValueError(f"its aliases expand to over {MAX_VALUES:,} values")
        return [own for own in map(loader.construct_document, roots) if own is not None]
    except RecursionError:
        raise ArgumentError(f"{path} is nested too deeply, or an alias contains itself") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('in "<byte string>", ', "at ")
        raise ArgumentError(f"{path} is not valid YAML: {reason}") from None


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """It also refuses a repeated key, of which YAML would silently keep the last."""
    if id(node) not in sizes:
        children = node.value if node.id == "sequence" else []
        if node.id == "mapping":
            seen = set()
            for key, value in node.value:
                if key.id == "scalar" and key.value != "<<":
                    if key.value in seen:
                        raise ValueError(
                            f"{key.value!r} is given twice, again on line {key.start_mark.line + 1}"
                        )
                    seen.add(key.value)
                children += [key, value]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def fields(
    value: Any, what: str, known: Collection[str], refused: Collection[str] = ()
) -> dict[str, Any]:
    """The fields of a mapping that are not left empty."""
    if not isinstance(value, Mapping):
        raise ArgumentError(
            f"{what} must be a mapping with fields such as {next(iter(known))!r}, not {value!r:.60}"
        )
    given = {name: content for name, content in value.items() if content is not None}
    for name in value:
        if name in refused and name in given:
            raise ArgumentError(f"the field {name!r} of {what} is not implemented")
        if name not in known and name not in refused:
            raise unknown(f"field of {what}", name, known)
    return given


def entries(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ArgumentError(f"{what} must be a list with at least one entry")
    return value
