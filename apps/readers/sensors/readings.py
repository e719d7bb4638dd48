"""Parsing sensor readings from CSV rows and MQTT messages."""

import math
import re
import reprlib
import unicodedata
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import iceflow as ice
from iceflow.io.notation import Notation

from .timestamps import Timestamps

Reading = tuple[str, float, float]  # sensor, Unix seconds, value
Row = dict[str, Any]

_NOT_IN_A_ROW = re.compile("[\t\r\n\ud800-\udfff]")
_JSON = Notation()


@dataclass
class ReadingParser:
    """Makes readings of rows or messages, and raises `InputError` for one that is not a valid reading."""

    sensor: str
    time: str
    value: str
    notation: Notation
    timestamps: Timestamps

    def require_columns(self, row: Row) -> None:
        for option, name in (("sensor", self.sensor), ("time", self.time), ("value", self.value)):
            if spelling(row, name) not in row:
                raise ice.InputError(
                    f"there is no column {name!r}; pass -p {option}=NAME, with one of {', '.join(map(repr, row))}, "
                    f"or -p skip=N if N lines stand above the header"
                )

    def of_rows(self, rows: list[Row], latest: dict[str, float] | None = None) -> list[Reading]:
        """Parse CSV rows.

        `latest` has each sensor's last time, and is updated. It resolves a time in the hour that repeats when the
        clocks go back.
        """
        sensors, times, values = (column(rows, name) for name in (self.sensor, self.time, self.value))
        spelled = {sensor: self.name(sensor) for sensor in set(sensors)}
        names, seconds = list(map(spelled.__getitem__, sensors)), self._plain_seconds(times)
        if latest is not None:
            seconds = []
            for name, time in zip(names, times, strict=True):
                latest[name] = self.seconds(time, after=latest.get(name, -math.inf))
                seconds.append(latest[name])
        amounts = self._plain(values) or map(self.amount, values)
        return list(zip(names, seconds or map(self.seconds, times), amounts, strict=True))

    def of_messages(self, messages: list[tuple[str, Any]]) -> list[Reading]:
        """Parse MQTT messages. If a payload names no sensor, its topic is the sensor's name."""
        payloads = [payload for _, payload in messages]
        if not all(isinstance(payload, dict) for payload in payloads):
            raise ice.InputError(f"a payload is a JSON object with the fields {self.time!r} and {self.value!r}")
        names = [self.name(payload.get(spelling(payload, self.sensor), topic)) for topic, payload in messages]
        times, values = column(payloads, self.time), column(payloads, self.value)
        return list(zip(names, map(self.seconds, times), map(self.amount, values), strict=True))

    def _plain(self, texts: list[str]) -> list[float] | None:
        """Parse a whole column at once. Return None unless it has only finite numbers in Python's notation."""
        if self.notation.decimal != "." or "_" in "".join(texts):
            return None
        try:
            numbers = list(map(float, texts))
        except ValueError:
            return None
        return numbers if math.isfinite(sum(numbers)) else None

    def _plain_seconds(self, texts: list[str]) -> list[float] | None:
        """Parse a whole column of times at once. Return None unless all of them can only be Unix seconds."""
        numbers = self._plain(texts)
        return numbers if numbers and self.timestamps.are_plain_seconds(min(numbers), max(numbers)) else None

    def name(self, field: Any) -> str:
        name = unicodedata.normalize("NFC", str(field).strip())
        if type(field) not in (str, int) or not name or _NOT_IN_A_ROW.search(name):
            raise ice.InputError(f"{self.sensor!r} is {reprlib.repr(field)}, which cannot name a sensor; correct it")
        return name

    def amount(self, field: Any) -> float:
        amount = self.notation.number(field) if type(field) is str else _JSON.number(repr(field))
        if amount is None:
            remedy = self.notation.suggestion(str(field)) or "correct it"
            raise ice.InputError(f"{self.value!r} is {reprlib.repr(field)}, and not a finite number; {remedy}")
        return amount

    def seconds(self, field: Any, after: float = -math.inf) -> float:
        try:
            return self.timestamps.seconds(field, after)
        except ice.InputError as error:
            raise ice.InputError(f"{self.time!r} {error}") from None


def spelling(row: Row, name: str) -> str:
    """Return the row's key that equals `name`, ignoring case if need be. Return `name` if there is none."""
    return name if name in row else next((key for key in row if key.casefold() == name.casefold()), name)


def column(rows: list[Row], name: str) -> list[Any]:
    try:
        return list(map(itemgetter(spelling(rows[0], name)), rows)) if len(rows) > 1 else [_field(rows[0], name)]
    except KeyError:  # the rows spell it differently
        return [_field(row, name) for row in rows]


def _field(row: Row, name: str) -> Any:
    if (key := spelling(row, name)) not in row:
        raise ice.InputError(f"there is no field {name!r}; -p sensor, time and value name the fields")
    return row[key]
