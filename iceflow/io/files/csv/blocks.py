"""Splitting a clean block of CSV with Arrow's parser, into just the fields that `CsvRecords` would find."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from iceflow.io.files.csv.layout import CsvLayout
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.typed.blocks import BlockReader, has_match, utf8_of

# A header of such names cannot be among rows in which Arrow has found a number.
_NO_NUMBER = re.compile(r"(?!nan|inf)[^\W\d]", re.IGNORECASE)


class CleanBlock:
    """Whole rows of a file that has named columns. No quote in them is broken or holds a line break."""

    def __init__(self, rows: CsvRecords, layout: CsvLayout, data: bytes | bytearray, quote: str | None) -> None:
        self.layout = layout
        self._rows = rows
        self._data = data
        self._quote = quote

    def columns(self, types: Mapping[str, pa.DataType]) -> pa.Table | None:
        """Return these columns, each as `string`, `float64` or integers. An empty number is None.

        Return None if a row is bad or may be a header, or if a number is not in plain digits. A float may come out as
        infinity or NaN where Python would refuse it.
        """
        names, data = self.layout.names or (), self._data
        has_integers = any(map(pa.types.is_integer, types.values()))
        if has_integers and (b"x" in data or b"X" in data) and has_match("0[xX]", data):  # Arrow reads hexadecimal
            return None
        if (table := self._parse({names.index(name): kind for name, kind in types.items()})) is None:
            return None
        has_numbers = any(kind != pa.string() for kind in types.values())
        if not (has_numbers and all(map(_NO_NUMBER.match, self.layout.header))) and self._rows.has_header_words():
            firsts = self._parse({0: pa.string()})
            if firsts is None or self._rows.may_start_header(firsts.column(0).unique().to_pylist()):
                return None
        columns = table.columns[: len(types)]
        if self.layout.spaced:
            columns = [pc.ascii_ltrim(column, " ") if column.type == pa.string() else column for column in columns]
        return pa.Table.from_arrays(columns, list(types))

    def _parse(self, types: dict[int, pa.DataType]) -> pa.Table | None:
        """Return the columns at these positions, followed by any that only pad the table."""
        width = max(self.layout.width, len(self.layout.header))
        padding = dict.fromkeys(range(self.layout.width, width), pa.null())
        wanted = {str(position): kind for position, kind in (types | padding).items()}
        names = list(map(str, range(width)))
        try:
            return csv.read_csv(
                pa.BufferReader(pa.py_buffer(self._data)),
                csv.ReadOptions(use_threads=False, block_size=len(self._data) + 1, column_names=names),
                csv.ParseOptions(delimiter=self.layout.delimiter, quote_char=self._quote or False),
                csv.ConvertOptions(
                    column_types=wanted, include_columns=list(wanted), null_values=[""], check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None


class CsvBlocks(BlockReader):
    """Reads one CSV file as tables. A subclass makes them of clean blocks, and of the `rows` of all other lines."""

    def __init__(self, rows: CsvRecords) -> None:
        super().__init__(rows.reader)
        self.rows = rows

    def of_block(self, block: CleanBlock) -> pa.Table | None:
        """Return the block's records. Return None, and reject nothing, to be given its rows in `of_rows`."""
        raise NotImplementedError

    def of_rows(self, rows: list[dict[str, str]]) -> Any:
        """Return the records of these rows, as a table or as []. `self.rows.line_numbers` says where the rows are."""
        raise NotImplementedError

    def read_clean(self, *, wanted: bool) -> Any:
        if (layout := self.rows.layout_of_plain_batch()) is None:
            return None
        quote = self.rows.quote_in_batch()
        if not wanted and not quote:
            return []
        if not "\0" < layout.delimiter < "\x7f" or (data := utf8_of(self.reader)) is None:
            return None
        if quote and (layout.spaced or not has_match(_well_quoted(layout.delimiter, quote), data)):
            return None
        return self.of_block(CleanBlock(self.rows, layout, data, quote)) if wanted else []

    def read_lines(self, ready: bool | None, *, wanted: bool) -> Any:
        rows = self.rows.parse(ready, wanted=wanted)
        return None if rows is None else self.of_rows(rows)

    def is_enough(self, start: str) -> bool:
        return self.rows.is_enough(start)

    def release_held(self) -> Any:
        return self.of_rows(self.rows.release_held())

    def format_state(self) -> Any:
        return self.rows.format_state()


def _well_quoted(delimiter: str, quote: str) -> str:
    """Return a pattern for lines in which each quote that opens a field is closed at the field's end."""
    ends, mark = rf"\x{ord(delimiter):02x}\r\n", rf"\x{ord(quote):02x}"
    field = rf"(?:{mark}(?:[^{mark}\r\n]|{mark}{mark})*{mark}|[^{mark}{ends}][^{ends}]*)?"
    return rf"\A{field}(?:[{ends}]{field})*\z"
