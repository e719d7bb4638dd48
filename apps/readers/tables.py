"""The base of the sources for edge, change and number files, which have one row on each line and `#` comments.

The lines come from the connectors' `FileSource`, and the fields from their CSV parser. What differs from `Csv` is the
top of a file: these files have no header by default, and may separate their fields with runs of spaces.
"""

import re
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import iceflow as ice
from iceflow.io.files.csv.rows import BadQuotes, reader_of, without_empty_end
from iceflow.io.files.decoding.text import Charset, LineReader, RecordReader
from iceflow.io.files.reading.source import FileSource

T = TypeVar("T")

SPACE = " "  # as a delimiter, any run of white space

_NAMED = {"auto": None, "space": SPACE, "tab": "\t", "\\t": "\t"}
# This matches comments and empty rows. A spreadsheet writes an empty row as bare delimiters. It writes a cell that it
# could not compute as #DIV/0! or the like, which must not pass for a comment.
NO_ROW = re.compile(r'\s*(#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)|[,;"]*\s*$|sep=.$)')
_QUOTED = re.compile(r'"[^"]*"')


class TableSource(FileSource[T]):
    """A source whose subclasses make records of rows. It leaves out empty rows, comments and the first `skip` lines."""

    skip_option = "skip"  # the parameter that sets `skip`, for messages

    def __init__(self, path: str, encoding: str = "utf-8", skip: int = 0, delimiter: str = "auto") -> None:
        super().__init__(path, Charset.checked(encoding, "strict"))
        if skip < 0:
            raise ice.ConfigError(f"{self.skip_option} is the number of lines above the first row, not {skip}")
        if delimiter not in _NAMED and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ice.ConfigError(f"delimiter is one character, or tab, space or auto, not {delimiter!r}")
        self.skip = skip
        self.delimiter = _NAMED.get(delimiter, delimiter)

    def stored_options(self) -> Mapping[str, object]:
        return {**super().stored_options(), "skip": self.skip, "delimiter": self.delimiter}

    def records(self, reader: LineReader, format_state: Any) -> "TableRows[T]":
        return TableRows(self, reader, format_state)

    def convert(self, rows: "TableRows[T]") -> list[T]:
        """Return the records of `rows.texts`, which has at least one row."""
        raise NotImplementedError


class TableRows(RecordReader[T]):
    """Reads one file. `texts` has the rows of the current batch, and `line_numbers` their places in the file."""

    def __init__(self, table: TableSource[T], reader: LineReader, layout: Any) -> None:
        super().__init__(reader)
        self.layout = layout  # what the source detected in the first row, or None before that; it is stored
        self.texts: list[str] = []
        self.line_numbers: list[int] = []
        self._table = table

    def read(self, *, wanted: bool) -> list[T] | None:
        if not (ready := self.reader.advance()):
            return self.finish() if ready is None else []
        return self.read_batch()

    def read_batch(self) -> list[T]:
        """Return the records of the reader's current batch."""
        (lines, faults), first = self.reader.decode(), self.reader.first
        self.line_numbers = self.find_rows(lines, first)
        self.texts = [lines[n - first] for n in self.line_numbers]
        for index, number in enumerate(self.line_numbers if faults else ()):
            if number in faults:
                cause = faults[number].partition(";")[0]
                self.fail(index, f"{cause}; name the file's encoding, as in -p encoding=cp1252")
        return self.convert() if self.texts else []

    def find_rows(self, lines: list[str], first: int) -> list[int]:
        """Return the line numbers of the `lines` that are rows. The first of the lines has the number `first`."""
        skip = self._table.skip
        return [n for n, line in enumerate(lines, first) if n > skip and not NO_ROW.match(line)]

    def convert(self) -> list[T]:
        return self._table.convert(self)

    def finish(self) -> list[T] | None:
        """Return any records that follow the last row. It is called at the end of the file until it returns None."""
        return None

    def format_state(self) -> Any:
        return self.layout

    def fail(self, index: int, fault: str) -> NoReturn:
        self.fail_at(self.line_numbers[index], fault)

    def fail_at(self, line_number: int, fault: str) -> NoReturn:
        raise self.reader.error_at(line_number, fault)

    def skip_option_for(self, index: int) -> str:
        """Return the command-line option that would skip this row and all lines above it."""
        return f"-p {self._table.skip_option}={self.line_numbers[index]}"


def delimiter_in(text: str, choices: str = "\t;,") -> str | None:
    """Return the first of `choices` that occurs in `text` outside quotes."""
    bare = _QUOTED.sub("", text)
    return next((choice for choice in choices if choice in bare), None)


def fields(text: str, delimiter: str) -> list[str]:
    """Split a row into fields, without surrounding spaces or empty fields at the end. Broken quotes give one field."""
    if '"' not in text:
        found = text.split(None if delimiter == SPACE else delimiter)
    else:
        try:
            found = next(reader_of([text.strip()], delimiter, '"', spaced=True))
        except BadQuotes:
            return [text]
    found = list(map(str.strip, found))
    return found if found and found[-1] else without_empty_end(found)


def delimiter_name(delimiter: str) -> str:
    return {SPACE: "spaces or a tab", "\t": "a tab"}.get(delimiter, repr(delimiter))
