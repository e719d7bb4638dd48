"""CSV files of readings. Rows are parsed in the source, which alone knows their lines and their order in a file."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import iceflow as ice
from iceflow.io.files.csv import connector as csv
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.decoding.text import LineReader

from .readings import Parser, Reading, Row, column

_TOP_LINES = 100  # a reader that starts further down has had its top checked before
_TOP_ROWS = 1000


class CsvSource(csv.CsvSource):
    """The readings in `table`. Stored state knows a source by its class name, so that is kept."""

    def __init__(self, table: ice.io.Csv, parser: Parser) -> None:
        super().__init__(table.path, table.charset, table._options, follow=table.follow)
        self._parser = parser

    def records(self, reader: LineReader, notes: Any) -> "FileReadings":
        latest = None
        if self._parser.timestamps.repeated_hour == "in-order":
            notes, latest = notes or (None, {})
        return FileReadings(CsvRecords(reader, self._options, notes), self._parser, latest)


class FileReadings:
    """The `Records` of one file. `latest` is each sensor's last moment, if the order of the rows counts."""

    def __init__(self, rows: CsvRecords, parser: Parser, latest: dict[str, float] | None) -> None:
        self.reader = rows.reader
        self._rows = rows
        self._parser = parser
        self._latest = latest
        self._checked = False
        self._line_numbers: Sequence[int] = ()  # of the rows that are being parsed

    def read(self, *, wanted: bool) -> list[Reading] | None:
        self._checked = self._checked or self.reader.mark.lines > _TOP_LINES
        rows = self._rows.read(wanted=wanted)
        return None if rows is None else self._readings(rows)

    def settle(self) -> list[Reading]:
        return self._readings(self._rows.settle())

    def notes(self) -> Any:
        return self._rows.notes() if self._latest is None else (self._rows.notes(), dict(self._latest))

    def _readings(self, rows: list[Row]) -> list[Reading]:
        self._line_numbers = self._rows.line_numbers
        if rows and (empty := dict.fromkeys(rows[0], "")) in rows:  # a spreadsheet's empty row holds no reading
            self._line_numbers = [line for line, row in zip(self._line_numbers, rows, strict=True) if row != empty]
            rows = [row for row in rows if row != empty]
        if not rows:
            return []
        if not self._checked:
            self._check_top(rows[:_TOP_ROWS])
            self._checked = True
        if self._latest is None:
            with suppress(ice.InputError):
                return self._parser.of_rows(rows)
        readings = []
        for index, row in enumerate(rows):
            try:
                readings += self._parser.of_rows([row], self._latest)
            except ice.InputError as error:
                self.reader.context.reject(row, self._error(index, error))
        return readings

    def _check_top(self, rows: list[Row]) -> None:
        """A file that needs another parameter fails the run, rather than having all its rows set aside."""
        parser = self._parser
        try:
            parser.require_columns(rows[0])
        except ice.InputError as error:
            raise ice.InputError(f"{self.reader.name}: {error}") from None
        try:
            parser.timestamps.check_first(column(rows, parser.time))
        except ice.InputError as error:
            raise self._error(0, f"{parser.time!r} {error}") from None
        delimiter = self._rows.notes()[0]
        if doubt := parser.notation.doubt(column(rows, parser.value), delimiter):
            raise self._error(*doubt)

    def _error(self, index: int, fault: object) -> ice.InputError:
        return ice.InputError(f"{self.reader.name}:{self._line_numbers[index]}: {fault}")
