"""What edge, change and number files share: a row on each line, and `#` comments."""

import csv
import re
from collections.abc import Mapping
from typing import Any, Generic, NoReturn, TypeVar

import iceflow as ice
from iceflow.io.files.decoding.text import Charset, LineReader
from iceflow.io.files.reading.source import FileSource

T = TypeVar("T")

SPACE = " "  # as a delimiter, any run of white space

_NAMED = {"auto": None, "space": SPACE, "tab": "\t", "\\t": "\t"}
# A spreadsheet writes an empty row as its delimiters, and a cell that it could not compute as, say, #DIV/0!.
NO_ROW = re.compile(r'\s*(#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)|[,;"]*\s*$|sep=.$)')
_QUOTED = re.compile(r'"[^"]*"')


class Table(FileSource[T]):
    """Subclasses make records of rows. The first `skip` lines of each file, empty rows and comments are no rows."""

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

    def records(self, reader: LineReader, notes: Any) -> "TableRows[T]":
        return TableRows(self, reader, notes)

    def convert(self, rows: "TableRows[T]") -> list[T]:
        """The records of `rows.texts`, of which there is at least one."""
        raise NotImplementedError


class TableRows(Generic[T]):
    """One file's rows, a batch at a time."""

    def __init__(self, table: Table[T], reader: LineReader, layout: Any) -> None:
        self.reader = reader
        self.layout = layout  # what the table has made of the first row; None until then. It survives a restart
        self.texts: list[str] = []
        self.line_numbers: list[int] = []
        self._table = table

    def read(self, *, wanted: bool) -> list[T] | None:
        if not (ready := self.reader.advance()):
            return self.finish() if ready is None else []
        (lines, faults), first = self.reader.decode(), self.reader.first
        self.line_numbers = self.find_rows(lines, first)
        self.texts = [lines[n - first] for n in self.line_numbers]
        for index, number in enumerate(self.line_numbers if faults else ()):
            if number in faults:
                cause = faults[number].partition(";")[0]
                self.fail(index, f"{cause}; name the file's encoding, as in -p encoding=cp1252")
        return self.convert() if self.texts else []

    def find_rows(self, lines: list[str], first: int) -> list[int]:
        """The numbers of those `lines` that are rows. The first line has the number `first`."""
        skip = self._table.skip
        return [n for n, line in enumerate(lines, first) if n > skip and not NO_ROW.match(line)]

    def convert(self) -> list[T]:
        return self._table.convert(self)

    def finish(self) -> list[T] | None:
        """Called at the end of the file, until it gives None."""
        return None

    def settle(self) -> list[T]:
        return []

    def notes(self) -> Any:
        return self.layout

    def fail(self, index: int, fault: str) -> NoReturn:
        self.fail_at(self.line_numbers[index], fault)

    def fail_at(self, line_number: int, fault: str) -> NoReturn:
        raise self.error_at(line_number, fault)

    def error_at(self, line_number: int, fault: str) -> ice.InputError:
        return ice.InputError(f"{self.reader.name}:{line_number}: {fault}")

    def skipping(self, index: int) -> str:
        """The option that leaves out this row and all above it."""
        return f"-p {self._table.skip_option}={self.line_numbers[index]}"


def delimiter_in(text: str, choices: str = "\t;,") -> str | None:
    """The first of `choices` that is in `text` outside quotes."""
    bare = _QUOTED.sub("", text)
    return next((choice for choice in choices if choice in bare), None)


def fields(text: str, delimiter: str) -> list[str]:
    """Without quotes, the spaces around them, or the empty ones at the end. Broken quotes leave it one field."""
    if '"' not in text:
        found = text.split(None if delimiter == SPACE else delimiter)
    else:
        try:
            found = next(csv.reader([text.strip()], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return [text]
    found = [field.strip() for field in found]
    while found and not found[-1]:
        found.pop()
    return found


def named(delimiter: str) -> str:
    return {SPACE: "spaces or a tab", "\t": "a tab"}.get(delimiter, repr(delimiter))
