"""Measuring text, and cutting it to size."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate


def cells(text: str) -> int:
    """How many columns of a terminal it takes."""
    return len(text) if text.isascii() else sum(map(_cells, text))


def cut(text: str, columns: int) -> str:
    if cells(text) <= columns:
        return text
    return text[: sum(width < columns for width in accumulate(map(_cells, text)))] + "…"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, in columns."""
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(text + " " * (width - cells(text)) for text, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def pixels(text: str, font_size: float) -> float:
    """About its width in the widest of the usual sans-serif fonts."""
    return font_size * sum(map(_ems, text))


def fit(text: str, font_size: float, width: float) -> str:
    if pixels(text, font_size) <= width:
        return text
    return text[: sum((ems + 1) * font_size <= width for ems in accumulate(map(_ems, text)))] + "…"


def _cells(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


def _ems(character: str) -> float:
    if character in "ijlftrI.,:;'|!/()[]- ":
        return 0.38
    if character in "mwMW@%&→…" or _cells(character) == 2:
        return 1.0
    return 0.62 if character.islower() else 0.72 if character.isupper() or not character.isalnum() else 0.64
