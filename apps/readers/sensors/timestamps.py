"""Turning the times that a file or a message holds into Unix seconds, without guessing what they mean."""

import re
import reprlib
import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal

import iceflow as ice
from iceflow.io.notation import Notation

Unit = Literal["s", "ms", "us", "ns", "spreadsheet"]
RepeatedHour = Literal["first", "second", "in-order"]

LATEST = 95_000_000_000  # in Unix seconds, late in the 50th century; in milliseconds it would be 1973
DAY_NUMBERS = (19_000_101, 20_991_231)  # the numbers that can be read as a year, a month and a day

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SPREADSHEET_ZERO = datetime(1899, 12, 30)
_SPREADSHEET_DAYS = (36_526, 54_789)  # the years 2000 to 2049
_ISO_DATE = re.compile(r"\d{4}(-\d\d-\d\d|\d{4}|-?W\d\d-?\d)($|[Tt _])")
_DIGITS_ONLY = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_SHORT_DIGITS_ONLY = ("%Y%m", "%y%m%d")
_DATES = [
    f"{a}{position}{b}{position}{year}"
    for year in ("%Y", "%y")
    for position in "/.-"
    for a, b in (("%d", "%m"), ("%m", "%d"))
]
_DATES += ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y"]
_CLOCKS = [
    "",
    *(gap + clock for gap in " T" for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")),
]
_MOST_SEARCHES = 100  # for a format to suggest, since each takes milliseconds


class NoZone(ice.InputError):
    """A time has no zone, and none was given."""


class Timestamps:
    """Parses times: Unix times in `unit` and ISO 8601, or else only the `strptime` pattern `time_format`."""

    def __init__(
        self,
        notation: Notation,
        timezone: str | None = None,
        unit: Unit | None = None,
        time_format: str | None = None,
        repeated_hour: RepeatedHour | None = None,
    ) -> None:
        if unit and time_format:
            raise ice.ConfigError("unit is for times that are numbers, and time_format for all others; give only one")
        if time_format is not None:
            _check_format(time_format)
        self.notation = notation
        self.zone = _zone_named(timezone)
        self.unit = unit
        self.time_format = time_format
        self.repeated_hour = repeated_hour
        self._searches = 0

    def seconds(self, field: Any, after: float) -> float:
        """Return the time in Unix seconds. The message of an `InputError` is written to follow the name of the field.

        With `repeated_hour="in-order"`, a local time that occurs twice means its first occurrence later than `after`.
        """
        moments = self.candidates(field)
        if len(moments) == 1 or self.repeated_hour == "first":
            return moments[0]
        if self.repeated_hour == "second":
            return moments[1]
        if self.repeated_hour is None:
            raise _fault(
                field,
                f"which is ambiguous: it comes twice in {self.zone} as the clocks go back; write times with offsets, "
                f"or pass -p repeated_hour=in-order if each sensor's rows are oldest first, or else first or second",
            )
        if moments[1] <= after:
            raise _fault(field, f"which comes twice in {self.zone}, but the sensor's rows are not in order; sort them")
        return moments[0] if moments[0] > after else moments[1]

    def candidates(self, field: Any) -> list[float]:
        """Return the moment that `field` stands for, or both moments if it is in the hour that local time repeats."""
        text = field.strip() if type(field) is str else repr(field)
        number = (self.notation if type(field) is str else Notation()).number(text)
        if self.time_format:
            try:
                moment = datetime.strptime(text, self.time_format)
            except ValueError:
                raise _fault(field, f"which does not fit -p time_format={self.time_format!r}") from None
        elif number is None:
            moment = self._iso(field, text)
        elif self.unit != "spreadsheet":
            return [self._unix(field, text, number)]
        elif 0 < number < 10**6:
            moment = _SPREADSHEET_ZERO + timedelta(milliseconds=round(number * 86_400_000))
        else:
            raise _fault(field, "which is no spreadsheet's date; correct it, or pass another -p unit")
        moments = [moment.timestamp()] if moment.tzinfo else self._local(field, moment)
        if abs(moments[0]) >= LATEST:
            raise _fault(field, "which is thousands of years away; correct it")
        return moments

    def are_plain_seconds(self, least: float, most: float) -> bool:
        """Return whether all numbers in this range can only be Unix seconds."""
        may_be_days = self.unit is None and least <= DAY_NUMBERS[1] and most >= DAY_NUMBERS[0]
        are_seconds = self.unit in (None, "s") and not self.time_format and not may_be_days
        return are_seconds and least > -LATEST and most < LATEST

    def check_first(self, texts: list[str]) -> None:
        """Given the first times of a file, raise if the parameters do not say how to read them all."""
        try:
            self.candidates(texts[0])
        except NoZone:
            raise
        except ice.InputError:
            return  # it is a bad row, like any other
        if self.unit or self.time_format:
            return
        texts = [text.strip() for text in texts]
        for pattern in (*_SHORT_DIGITS_ONLY, *_DIGITS_ONLY.values()):
            if all(_is_digits_only(text, pattern) for text in texts):
                raise _may_be_date(texts[0], f"time_format={pattern}")
        low, high = _SPREADSHEET_DAYS
        if all(low <= (self.notation.number(text) or 0) < high for text in texts):
            raise _may_be_date(texts[0], "unit=spreadsheet")

    def _unix(self, field: Any, text: str, number: float) -> float:
        seconds = number / _PER_SECOND[self.unit or "s"]
        pattern = _DIGITS_ONLY.get(len(text), "")
        # One real Unix time in a hundred also reads as a date of ten digits, so `check_first` judges those by many
        # rows.
        if self.unit is None and len(text) != 10 and pattern and _is_digits_only(text, pattern):
            raise _may_be_date(field, f"time_format={pattern}", _unit_for(number))
        if abs(seconds) >= LATEST:
            unit = _unit_for(number)
            name = {"ms": "milliseconds", "us": "microseconds"}.get(unit, "nanoseconds")
            raise _fault(field, f"too large for the unit {self.unit or 's'}; pass -p unit={unit} if it is in {name}")
        if self.unit not in (None, "s") and 10**9 <= number < LATEST:
            raise _fault(field, f"too small for a Unix time in the unit {self.unit}; write all times in one unit")
        return seconds

    def _iso(self, field: Any, text: str) -> datetime:
        if _ISO_DATE.match(text):
            with suppress(ValueError):
                return datetime.fromisoformat(text.replace(" UTC", "Z").replace("z", "Z"))
        remedy = "or describe it with -p time_format"
        if suggestion := self.notation.suggestion(text):
            remedy = f"or {suggestion}"
        elif text[:1].isalnum() and len(text) < 40 and self._searches < _MOST_SEARCHES:
            self._searches += 1
            fitting = [date + clock for date in _DATES for clock in _CLOCKS if _parsed(text, date + clock)]
            remedy = "or pass " + " or ".join(f"-p time_format={form!r}" for form in fitting) if fitting else remedy
            remedy += ", as the order of day and month is ambiguous" if len(fitting) > 1 else ""
        raise _fault(field, f"which is no time; write Unix seconds, or ISO 8601 as in 2030-01-31T12:00:00Z, {remedy}")

    def _local(self, field: Any, moment: datetime) -> list[float]:
        if self.zone is None:
            raise NoZone(
                f"is {reprlib.repr(field)}, which has no time zone; "
                f"pass -p timezone=UTC, or the zone of the clock, as in -p timezone=Europe/Paris"
            )
        first, second = (moment.replace(tzinfo=self.zone, fold=fold).timestamp() for fold in (0, 1))
        if first > second:
            raise _fault(
                field,
                f"which does not exist in {self.zone}: the clocks skip it; "
                f"if this clock keeps no summer time, give its offset, as in -p timezone=+01:00",
            )
        return [first] if first == second else [first, second]


def _fault(field: Any, fault: str) -> ice.InputError:
    return ice.InputError(f"is {field!r:.60}, {fault}")


def _may_be_date(field: Any, option: str, unit: str = "s") -> ice.InputError:
    return _fault(field, f"which could be a date or a Unix time; pass -p {option} for a date, or else -p unit={unit}")


def _unit_for(number: float) -> str:
    return next((unit for unit, count in _PER_SECOND.items() if abs(number) / count < LATEST), "ns")


def _parsed(text: str, pattern: str) -> datetime | None:
    try:
        return datetime.strptime(text, pattern)
    except ValueError:
        return None


def _is_digits_only(text: str, pattern: str) -> bool:
    """Return whether `text` is exactly how `pattern` writes some moment from 1900 to 2099."""
    moment = _parsed(text, pattern) if text.isdigit() else None
    return moment is not None and 1900 <= moment.year < 2100 and moment.strftime(pattern) == text


def _check_format(pattern: str) -> None:
    """Refuse a pattern that `strptime` would misread.

    It takes a missing year for 1900 and `%I` without `%p` for the morning, and it ignores the name of a zone.
    """
    moment = datetime(2031, 11, 1, tzinfo=UTC)
    with suppress(ValueError, re.error):
        dated = datetime.strptime(moment.strftime(pattern), pattern).year == moment.year
        if dated and "%Z" not in pattern and ("%I" not in pattern or "%p" in pattern):
            return
    raise ice.ConfigError(
        f"time_format is a pattern for strptime, such as '%d/%m/%Y %H:%M', that has a year, has %p if it has %I, "
        f"and has no %Z; it cannot be {pattern!r}"
    )


def _zone_named(name: str | None) -> tzinfo | None:
    if name is None or name == "UTC":
        return None if name is None else UTC
    try:
        return datetime.strptime(name, "%z").tzinfo if name.startswith(("+", "-")) else zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ice.ConfigError(
            f"timezone is a name such as UTC or Europe/Paris, or an offset such as +01:00, not {name!r}"
        ) from None
