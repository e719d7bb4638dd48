"""Reading CSV files of sensor readings.

The rows are parsed in the source, because only the source knows their line numbers and their order in a file.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import iceflow as ice
from iceflow.codec.columns.extra import require_arrow
from iceflow.io.files.csv.connector import CsvSource
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.decoding.text import LineReader, RecordReader
from iceflow.model.kinds import stored_as

from .readings import Reading, ReadingParser, Row, column
from .summaries import Windowing

if TYPE_CHECKING:
    from .columns import Summariser

_TOP_LINES = 100  # if reading resumes below this line, an earlier start has checked the first rows
_TOP_ROWS = 1000


@stored_as("CsvSource")
class ReadingsSource(CsvSource):
    """Gives the readings in the CSV files of `table`. With `windowing` and pyarrow, summaries may stand for some."""

    def __init__(self, table: ice.io.Csv, parser: ReadingParser, windowing: Windowing | None = None) -> None:
        source = table.as_source()
        assert isinstance(source, CsvSource)
        super().__init__(source.path, source.charset, source.options, follow=source.endless)
        self._parser = parser
        self._windowing = windowing

    def records(self, reader: LineReader, format_state: Any) -> "FileReadings":
        latest, windowing = None, self._windowing
        if self._parser.timestamps.repeated_hour == "in-order":
            format_state, latest = format_state or (None, {})
        rows = CsvRecords(reader, self.options, format_state)
        is_resumed = reader.position.offset or reader.position.handled  # so the file's greatest time is not known
        if windowing is None or latest is not None or (is_resumed and windowing.lateness is not None):
            return FileReadings(rows, self._parser, latest)
        return FileSummaries(rows, self._parser, windowing)


class FileReadings(RecordReader[Any]):
    """Makes readings of one file's rows. `latest` has each sensor's last time, if the order of the rows matters."""

    def __init__(self, rows: CsvRecords, parser: ReadingParser, latest: dict[str, float] | None) -> None:
        super().__init__(rows.reader)
        self._rows = rows
        self._parser = parser
        self._latest = latest
        self._checked = False
        self._line_numbers: Sequence[int] = ()  # of the rows that are being parsed

    def read(self, *, wanted: bool) -> list[Any] | None:
        self._checked = self._checked or self.reader.position.lines > _TOP_LINES
        return self._parse(self.reader.advance(), wanted=wanted)

    def release_held(self) -> list[Reading]:
        return self._readings(self._rows.release_held())

    def format_state(self) -> Any:
        return self._rows.format_state() if self._latest is None else (self._rows.format_state(), dict(self._latest))

    def _parse(self, ready: bool | None, *, wanted: bool) -> list[Any] | None:
        rows = self._rows.parse(ready, wanted=wanted)
        return None if rows is None else self._readings(rows)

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


class FileSummaries(FileReadings):
    """Gives summaries for the blocks that can be read as columns. The first is not, so small files are quick."""

    def __init__(self, rows: CsvRecords, parser: ReadingParser, windowing: Windowing) -> None:
        super().__init__(rows, parser, None)
        self._windowing = windowing
        self._newest = -math.inf

    def _parse(self, ready: bool | None, *, wanted: bool) -> list[Any] | None:
        records = None
        if ready and wanted and self._checked and self._summariser is not None:
            self._summariser.newest = self._newest
            records = self._summariser.read_clean(wanted=True)
        if records is None:
            records = super()._parse(ready, wanted=wanted)
        if records and self._windowing.lateness is not None:
            self._newest = max(self._newest, *map(itemgetter(1), records))
        return records

    @cached_property
    def _summariser(self) -> "Summariser | None":
        try:
            require_arrow("summarising")
        except ice.ConfigError:
            return None
        from .columns import Summariser

        return Summariser(self._rows, self._parser, self._windowing)
