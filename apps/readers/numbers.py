"""The source that reads files of numbers as NumPy arrays, for `k_means` and `svm`."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import iceflow as ice
from iceflow.io.files.paths import input_name
from iceflow.io.notation import NO_BREAK_SPACES, Notation

from . import libsvm
from .tables import SPACE, TableRows, TableSource, delimiter_in, delimiter_name, fields

Block = NDArray[np.float64]  # consecutive rows of a file

SPARSE = -1  # the value of `columns` for LIBSVM rows, which have no fixed number of columns

_BLOCK_NUMBERS = 2**17
_MOST_PARTS = 8  # beyond this many, blocks grow no larger, since an unfinished one is stored with every commit
_LEAST_BLOCK_ROWS = 16
_LEADING_ZERO = re.compile(r"\d,0\d")


class Numbers(TableSource[Any]):
    """Gives blocks of rows, in order. The `layout` of a file is its delimiter.

    There must be at least one row, every number must be finite, and every row must have `columns` numbers, or as many
    as the first row. All blocks but the last have the same number of rows, so a restart does not change which rows are
    together. If the rows are `labelled`, they may also be in LIBSVM's format, and the records are then
    `libsvm.Entries`. Blocks that are to be cut into several `parts` are that many times as large.
    """

    def __init__(
        self,
        path: str,
        encoding: str = "utf-8",
        skip: int = 0,
        delimiter: str = "auto",
        decimal: str = ".",
        thousands: str | None = None,
        *,
        labelled: bool = False,
        columns: int | None = None,
        skip_option: str = "skip",
        parts: int = 1,
    ) -> None:
        self.skip_option = skip_option
        super().__init__(path, encoding, skip, delimiter)
        self.many_splits = False  # a block may have rows of several files
        self.notation = Notation(decimal, thousands)
        self.labelled = labelled
        self.columns = columns
        self._parts = min(parts, _MOST_PARTS)
        self._rows = 0
        self._unsent: list[Block] = []  # the rows that do not fill a block yet; they are stored in the position

    def stored_options(self) -> Mapping[str, object]:
        return {**super().stored_options(), "decimal": self.notation.decimal, "thousands": self.notation.thousands}

    def open(self, context: ice.Context, position: Any) -> None:
        if position is not None:
            position, self.columns, self._rows, *self._unsent = position
        super().open(context, position)

    def position(self) -> Any:
        return super().position(), self.columns, self._rows, *self._unsent

    def read(self) -> list[Any] | None:
        blocks: list[Any] | None = super().read()
        if blocks is None and not self._rows:
            raise ice.InputError(f"{input_name(self.path)} has no rows of numbers; give a file with at least one")
        if self.columns == SPARSE or blocks == []:
            return blocks
        if blocks is None:
            rest, self._unsent = self._unsent, []
            return [np.concatenate(rest)] if rest else None
        self._unsent = [*self._unsent, *blocks]
        size = max(_BLOCK_NUMBERS * self._parts // blocks[0].shape[1], _LEAST_BLOCK_ROWS)
        if not (whole := sum(map(len, self._unsent)) // size):
            return []
        *full, last = np.split(np.concatenate(self._unsent), range(size, whole * size + 1, size))
        self._unsent = [last] if len(last) else []
        return full

    def convert(self, rows: TableRows[Any]) -> list[Any]:
        if at_top := rows.layout is None:
            self._begin_file(rows)
        first_row, self._rows = self._rows, self._rows + len(rows.texts)
        if self.columns == SPARSE:
            return [libsvm.entries_of(rows, first_row, self.notation, at_top=at_top)]
        self.columns = self.columns or len(fields(rows.texts[0], rows.layout))
        plain = self.notation.decimal == "." and not self.notation.thousands
        block = _parsed(rows.texts, rows.layout) if plain else None
        if block is None or block.shape[1] != self.columns:
            block = np.array([self._row(rows, index, at_top and not index) for index in range(len(rows.texts))])
        return [block]

    def _begin_file(self, rows: TableRows[Any]) -> None:
        first = rows.texts[0]
        sparse = self.labelled and libsvm.is_row(first)
        if self.columns is not None and sparse != (self.columns == SPARSE) and any(map(str.isdigit, first)):
            rows.fail(
                0,
                f"{reprlib.repr(first)} is {'' if sparse else 'not '}a LIBSVM row, unlike the rows read before it; "
                f"give all files one format, or pass {rows.skip_option_for(0)} if it is a title",
            )
        if sparse or self.columns == SPARSE:
            rows.layout, self.columns = SPACE, SPARSE
            return
        comma_in_numbers = "," in (self.notation.decimal, self.notation.thousands) and '"' not in first
        space_in_numbers = self.notation.thousands == "space" or any(space in first for space in NO_BREAK_SPACES)
        found = delimiter_in(first.strip(), "\t;" if comma_in_numbers else "\t;,")
        rows.layout = self.delimiter or found or ("\t" if space_in_numbers else SPACE)
        self._refuse_ambiguous_start(rows)

    def _refuse_ambiguous_start(self, rows: TableRows[Any]) -> None:
        """Refuse a file that would parse, but perhaps not as it was meant."""
        names = fields(rows.texts[0], rows.layout)
        if len(names) > 1 and names == list(map(str, range(len(names)))):
            last_cells = [fields(text, rows.layout)[-1] for text in rows.texts[1:20]]
            if len(names) > 3 or (last_cells and all(self.notation.decimal in cell for cell in last_cells)):
                rows.fail(
                    0,
                    f"{reprlib.repr(rows.texts[0])} may be a header that numbers the columns; "
                    f"pass {rows.skip_option_for(0)} if it is one, "
                    f"or write its 0 as 0{self.notation.decimal}0 if it is a row",
                )
        cells = (
            [(at, cell) for at, text in enumerate(rows.texts[:1000]) for cell in fields(text, rows.layout)]
            if rows.layout == ";"
            else []
        )
        if ambiguity := self.notation.ambiguity([cell for _, cell in cells], rows.layout):
            rows.fail(cells[ambiguity[0]][0], ambiguity[1])
        if rows.layout == "," and self.delimiter is None and not any("." in text or '"' in text for text in rows.texts):
            for index, text in enumerate(rows.texts):
                if _LEADING_ZERO.search(text):
                    rows.fail(
                        index,
                        f"a comma in {reprlib.repr(text)} may be part of a number; pass -p decimal=, or -p thousands=, "
                        f"if it is, or -p delimiter=, if it separates columns",
                    )

    def _row(self, rows: TableRows[Any], index: int, first: bool) -> list[float]:
        """Parse one row field by field, or fail with the field and a remedy. This is the slow path."""
        text, row = rows.texts[index], []
        cells = fields(text, rows.layout)
        for column, field in enumerate(cells, 1):
            if (value := self.notation.number(field)) is None:
                if suggestion := self.notation.suggestion(field):
                    remedy = f"{suggestion}, or else correct the line"
                elif rows.layout == "," and re.fullmatch(r"\d+\s+[-+]?\d+", field):
                    remedy = "pass -p decimal=, if commas are decimal marks, or else correct the line"
                elif first and not field and column == 1:
                    remedy = f"if the first column numbers the rows, remove it, and pass {rows.skip_option_for(index)}"
                elif first:
                    remedy = (
                        f"if this is a header or a title, pass {rows.skip_option_for(index)}, or else correct the line"
                    )
                else:
                    remedy = "correct the line, or start it with # to leave it out"
                rows.fail(
                    index,
                    f"column {column} is {reprlib.repr(field)}, but rows are finite numbers separated by "
                    f"{delimiter_name(rows.layout)}; {remedy}",
                )
            row.append(value)
        if len(row) != self.columns:
            commas = ", or pass -p decimal=, if commas are decimal marks" if rows.layout == "," else ""
            rows.fail(
                index,
                f"{reprlib.repr(text)} has {len(row)} columns where the rows read before it have {self.columns}; "
                f"give all rows the same columns{commas}",
            )
        return row


def _parsed(texts: list[str], delimiter: str) -> Block | None:
    """Parse all rows in one call. Return None unless all are finite numbers in NumPy's own notation."""
    try:
        block = np.loadtxt(texts, delimiter=None if delimiter == SPACE else delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return block if np.isfinite(block).all() else None
