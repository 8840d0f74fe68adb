"""Tells URLs from paths, and keeps their secrets out of all that we show or save."""

from __future__ import annotations

import re

_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_SECRETS = re.compile(
    r"(?<=://)[^\s/@]+:[^\s/]*@|(?:(?<=http://)|(?<=https://))[^\s/@]+@|(?<=[^\s?])\?(?=[\w%.-]+=)[^\s'\"]*"
)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def shown(location: str) -> str:
    """A URL without its user, password and query; a path as it is."""
    if not is_url(location) or location.startswith("hf://"):
        return location
    return scrubbed(location.partition("?")[0] if is_http(location) else location)


def scrubbed(text: object) -> str:
    """For what another library says, which may quote a URL."""
    return _SECRETS.sub("", str(text))


def parts_of(name: str) -> list[str]:
    """Of a recipe's `model+adapter`. Within a query, a plus joins only another URL."""
    return re.split(r"\+(?=\w+://)" if is_url(name) and "?" in name else r"\+", name)
