"""CSV files of numbers, for the learning apps."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import iceflow as ice
from iceflow.engine.actor import Context
from iceflow.io.paths import input_name
from iceflow.io.reading import FileSource
from iceflow.io.text import Charset, LineReader

Block = NDArray[np.float64]  # some rows


class Numbers(FileSource[Block]):
    """Blocks of rows, in order. Blank lines and `#` comments are passed over.

    There is at least one row, every number is finite, and every row has `columns` of them, or as many as the first.
    """

    def __init__(self, path: str, columns: int | None = None) -> None:
        super().__init__(path, Charset.checked("utf-8", "strict"))
        self.columns = columns
        self._rows = 0

    def open(self, context: Context, position: Any) -> None:
        if position is not None:
            position, self.columns, self._rows = position
        super().open(context, position)

    def position(self) -> Any:
        return super().position(), self.columns, self._rows

    def read(self) -> list[Block] | None:
        blocks = super().read()
        if blocks is None and not self._rows:
            raise ice.InputError(f"{input_name(self.path)} has no rows of numbers; give a file with at least one")
        return blocks and [np.concatenate(blocks)]

    def parse(self, lines: list[str], reader: LineReader) -> list[Block]:
        rows = _rows_among(lines)
        if not rows:
            return []
        columns = self.columns = self.columns or rows[0].count(",") + 1
        block = _parsed(rows)
        if block is None or block.shape[1] != columns:
            index = next(index for index, line in enumerate(lines) if not _fits(line, columns))
            first = not self._rows and lines[index] == rows[0]
            raise ice.InputError(f"{reader.place(index)}: {_fault(lines[index], columns, first)}")
        self._rows += len(block)
        return [block]


def _rows_among(lines: list[str]) -> list[str]:
    return [line for line in lines if line.lstrip()[:1] not in ("", "#")]


def _parsed(rows: list[str]) -> Block | None:
    try:
        block = np.loadtxt(rows, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    return block if np.isfinite(block).all() else None


def _fits(line: str, columns: int) -> bool:
    return not _rows_among([line]) or (line.count(",") + 1 == columns and _parsed([line]) is not None)


def _fault(line: str, columns: int, first: bool) -> str:
    fields = line.split(",")
    for number, field in enumerate(fields, 1):
        if not field.strip() or _parsed([field]) is None:
            remedy = "if this is a header," if first else "correct the line, or"
            return (
                f"column {number} is {reprlib.repr(field)}, but rows are finite numbers separated by commas; "
                f"{remedy} start it with # to leave it out"
            )
    return (
        f"{reprlib.repr(line)} has {len(fields)} columns where the rows read before it have {columns}; "
        f"give all rows the same columns"
    )
