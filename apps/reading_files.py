"""CSV files of readings: what can only be known of a row from its place in its file."""

from contextlib import suppress
from typing import Any

import iceflow as ice
from iceflow.io import csv
from iceflow.io.csv_reading import CsvRecords
from iceflow.io.text import LineReader

from .readings import MOMENT, PLACE, Parser, Row, column, sensor_name

_TOP_LINES = 100  # a reader that starts further down has had its top checked before
_TOP_ROWS = 1000


class CsvSource(csv.CsvSource):
    """The rows of `table`, each with its `PLACE`. Stored state knows a source by its class name, so that is kept."""

    def __init__(self, table: ice.io.Csv, parser: Parser) -> None:
        super().__init__(table.path, table.charset, table._options, follow=table.follow)
        self._parser = parser

    def records(self, reader: LineReader, notes: Any) -> "PlacedRows":
        latest = None
        if self._parser.timestamps.repeated_hour == "in-order":
            notes, latest = notes or (None, {})
        return PlacedRows(CsvRecords(reader, self._options, notes), self._parser, latest)


class PlacedRows:
    """The `Records` of one file. With `latest`, each sensor's last moment, it settles the hour that comes twice."""

    def __init__(self, rows: CsvRecords, parser: Parser, latest: dict[str, float] | None) -> None:
        self.reader = rows.reader
        self._rows = rows
        self._parser = parser
        self._latest = latest
        self._checked = False

    def read(self, *, wanted: bool) -> list[Row] | None:
        self._checked = self._checked or self.reader.mark.lines > _TOP_LINES
        rows = self._rows.read(wanted=wanted)
        return rows and self._placed(rows)

    def settle(self) -> list[Row]:
        rows = self._rows.settle()
        return rows and self._placed(rows)

    def notes(self) -> Any:
        return self._rows.notes() if self._latest is None else (self._rows.notes(), self._latest)

    def _placed(self, rows: list[Row]) -> list[Row]:
        name = self.reader.name
        for row, number in zip(rows, self._rows.line_numbers, strict=True):
            row[PLACE] = name, number
        if not self._checked:
            self._checked = True
            self._check_top(self._parser.require_columns(rows))
        if self._latest is not None:
            self._latest = self._follow_order(rows, dict(self._latest))
        return rows

    def _check_top(self, rows: list[Row]) -> None:
        """Times that need a parameter are a mistake in the parameters, as a missing column is, and not bad rows."""
        try:
            self._parser.timestamps.check_first(column(rows[:_TOP_ROWS], self._parser.time))
        except ice.InputError as error:
            raise ice.InputError("{}:{}: {!r} {}".format(*rows[0][PLACE], self._parser.time, error)) from None

    def _follow_order(self, rows: list[Row], latest: dict[str, float]) -> dict[str, float]:
        """An ambiguous time is the earlier of its two moments, unless the sensor's rows have already reached that."""
        sensors, times = column(rows, self._parser.sensor), column(rows, self._parser.time)
        for row, sensor, time in zip(rows, map(sensor_name, sensors), times, strict=True):
            with suppress(ice.InputError):  # the parser finds the same fault, and treats it as a bad row
                moments = self._parser.timestamps.candidates(time)
                if len(moments) > 1 and sensor in latest:
                    moments = [moment for moment in moments if moment > latest[sensor]]
                if moments:
                    latest[sensor] = row[MOMENT] = moments[0]
        return latest
