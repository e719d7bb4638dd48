"""Measuring text and shortening it to fit, on a terminal and in an SVG drawing.

rich knows how wide each character is. It is imported only for text that is not ASCII, because `iceflow run` loads this
module for its progress line.
"""

from collections.abc import Sequence
from itertools import accumulate


def cells(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, columns: int) -> str:
    """Shorten the text to `columns` of a terminal, and end it with an ellipsis if that removes anything."""
    if cells(text) <= columns:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(columns - 1, 0)) + "…"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, padded so that the columns line up."""
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(text + " " * (width - cells(text)) for text, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def pixels(text: str, font_size: float) -> float:
    """Estimate the width of the text in the widest of the usual sans-serif fonts."""
    return font_size * sum(map(_ems, text))


def fit(text: str, font_size: float, width: float) -> str:
    """Shorten the text to `width` pixels, and end it with an ellipsis if that removes anything."""
    if pixels(text, font_size) <= width:
        return text
    return text[: sum((ems + 1) * font_size <= width for ems in accumulate(map(_ems, text)))] + "…"


def _ems(character: str) -> float:
    if character in "ijlftrI.,:;'|!/()[]- ":
        return 0.38
    if character in "mwMW@%&→…" or cells(character) == 2:
        return 1.0
    return 0.62 if character.islower() else 0.72 if character.isupper() or not character.isalnum() else 0.64
