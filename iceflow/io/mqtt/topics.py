"""Validating MQTT topics and filters, and finding which topics a filter matches."""

import re
from collections.abc import Iterable
from itertools import combinations, zip_longest
from typing import Any

_NONCHARACTERS = "".join(chr(plane * 0x10000 + last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_FORBIDDEN = re.compile(f"[\0-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")  # brokers hang up on these
_LEVEL = r"(\+|[^/+#]*)"
_FILTER = re.compile(rf"({_LEVEL}/)*({_LEVEL}|#)")
_MAX_TEXT_BYTES = 65_535


def text_fault(text: object) -> str | None:
    """Return why `text` cannot be a topic or a client id, or None if it can."""
    if not isinstance(text, str) or not text:
        return "it must be text, and not empty"
    if found := _FORBIDDEN.search(text):
        return f"MQTT does not allow the character {found[0]!a}"
    return f"it is longer than {_MAX_TEXT_BYTES} bytes" if len(text.encode()) > _MAX_TEXT_BYTES else None


def topic_fault(topic: Any) -> str | None:
    return text_fault(topic) or ("+ and # are only for subscribing" if "+" in topic or "#" in topic else None)


def filter_fault(pattern: str) -> str | None:
    rule = "+ and # each stand for a whole level, and # comes last"
    return text_fault(pattern) or (None if _FILTER.fullmatch(pattern) else rule)


def may_match(pattern: str, topic: str) -> bool:
    """Return whether a broker may send `topic` for this filter. One like `$queue/a` means what the broker says."""
    return pattern.startswith("$") or (not topic.startswith("$") and _common_filter(pattern, topic) is not None)


def without_overlaps(patterns: Iterable[str]) -> list[str]:
    """Return filters that match all that `patterns` do, and perhaps more, such that no topic matches two of them."""
    merged = list(dict.fromkeys(patterns))
    for first, second in combinations(merged, 2):
        if (common := _common_filter(first, second)) is not None:
            return without_overlaps([common, *(pattern for pattern in merged if pattern not in (first, second))])
    return merged


def _common_filter(first: str, second: str) -> str | None:
    """Return the narrowest filter that covers both, or None if no topic matches both."""
    if first.startswith("$") != second.startswith("$"):
        return None  # a wildcard does not match a first level that starts with $
    levels: list[str] = []
    for one, other in zip_longest(first.split("/"), second.split("/")):
        if "#" in (one, other):
            return "/".join([*levels, "#"])
        if None in (one, other) or (one != other and "+" not in (one, other)):
            return None
        levels.append(one if one == other else "+")
    return "/".join(levels)
