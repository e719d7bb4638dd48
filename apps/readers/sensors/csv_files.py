"""Reading CSV files of sensor readings.

The rows are parsed in the source, because only the source knows their line numbers and their order in a file.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import iceflow as ice
from iceflow.io.files.csv.connector import CsvSource
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.decoding.text import LineReader, RecordReader
from iceflow.model.kinds import stored_as

from .readings import Reading, ReadingParser, Row, column

_TOP_LINES = 100  # if reading resumes below this line, an earlier start has checked the first rows
_TOP_ROWS = 1000


@stored_as("CsvSource")
class ReadingsSource(CsvSource):
    """Gives the readings in the CSV files of `table`."""

    def __init__(self, table: ice.io.Csv, parser: ReadingParser) -> None:
        source = table.as_source()
        assert isinstance(source, CsvSource)
        super().__init__(source.path, source.charset, source.options, follow=source.endless)
        self._parser = parser

    def records(self, reader: LineReader, format_state: Any) -> "FileReadings":
        latest = None
        if self._parser.timestamps.repeated_hour == "in-order":
            format_state, latest = format_state or (None, {})
        return FileReadings(CsvRecords(reader, self.options, format_state), self._parser, latest)


class FileReadings(RecordReader[Reading]):
    """Makes readings of one file's rows. `latest` has each sensor's last time, if the order of the rows matters."""

    def __init__(self, rows: CsvRecords, parser: ReadingParser, latest: dict[str, float] | None) -> None:
        super().__init__(rows.reader)
        self._rows = rows
        self._parser = parser
        self._latest = latest
        self._checked = False
        self._line_numbers: Sequence[int] = ()  # of the rows that are being parsed

    def read(self, *, wanted: bool) -> list[Reading] | None:
        self._checked = self._checked or self.reader.position.lines > _TOP_LINES
        rows = self._rows.read(wanted=wanted)
        return None if rows is None else self._readings(rows)

    def release_held(self) -> list[Reading]:
        return self._readings(self._rows.release_held())

    def format_state(self) -> Any:
        return self._rows.format_state() if self._latest is None else (self._rows.format_state(), dict(self._latest))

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
                self.reader.context.reject(row, self._error(index, str(error)))
        return readings

    def _check_top(self, rows: list[Row]) -> None:
        """Fail the run if the first rows show that a parameter is missing. Otherwise every row would be rejected."""
        parser = self._parser
        try:
            parser.require_columns(rows[0])
        except ice.InputError as error:
            raise ice.InputError(f"{self.reader.name}: {error}") from None
        try:
            parser.timestamps.check_first(column(rows, parser.time))
        except ice.InputError as error:
            raise self._error(0, f"{parser.time!r} {error}") from None
        delimiter = self._rows.format_state().layout.delimiter
        if ambiguity := parser.notation.ambiguity(column(rows, parser.value), delimiter):
            raise self._error(*ambiguity)

    def _error(self, index: int, fault: str) -> ice.InputError:
        return self.reader.error_at(self._line_numbers[index], fault)
