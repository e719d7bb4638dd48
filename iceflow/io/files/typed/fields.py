"""What the text of a field means in a column of each type.

`Field.value` is the rule. Arrow's conversions are far quicker, but differ from it in places. So they are given only the
spellings that match a field's `usual` pattern, on which the two agree.
"""

import math
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.columns.arrays import Column
from iceflow.io.notation import Notation, as_argument
from iceflow.model.errors import ConfigError

_DIGITS_OF_UNIT = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DATE = r"[1-8]\d{3}-\d\d-\d\d"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d"
_OFFSET = r"(?:Z|[-+](?:[01]\d|2[0-3]):[0-5]\d)"
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:[.,](?P<fraction>\d+))?)?"
_TIMESTAMP = re.compile(
    rf"(?P<day>\d{{4}}-\d\d-\d\d)(?:[Tt ](?P<clock>{_TIME_OF_DAY}) ?(?P<zone>[Zz]|UTC|[-+]\d\d(?::?[0-5]\d)?)?)?"
)
_TRUTH = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # the least number that rounds to infinity
_EPOCH = datetime(1970, 1, 1)


class BadField(Exception):
    """A field is not a value of its column's type. The message follows the field's text, and reads "cause; remedy"."""


class Field:
    """Reads the fields of one column. `notation` is that of numbers, or None if the user named none."""

    usual = ""  # a pattern for RE2

    def __init__(self, kind: pa.DataType, notation: Notation | None = None, delimiter: str = "") -> None:
        self.type = kind
        self._notation = notation or Notation()
        self._is_delimited = bool(delimiter)  # only `Csv` has arguments for the notation
        self._is_notation_given = notation is not None
        self._has_either_mark = notation is None and delimiter == ";"

    @property
    def parsed_as(self) -> pa.DataType:
        """The type that Arrow's parsers are asked for. It is text, unless they can be trusted with the conversion."""
        return pa.string()

    def value(self, text: str) -> Any:
        """Return what `pyarrow.array` takes for a field, or raise `BadField`."""
        return self._parse(text) if (text := text.strip()) else None

    def column(self, parsed: Column) -> Column | None:
        """Convert a whole column, which is text or is `parsed_as`. Return None if any field needs `value`."""
        if parsed.type != pa.string():
            return parsed
        if pc.all(pc.match_substring_regex(parsed, f"^(?:{self.usual})?$")).as_py() is False:
            return None
        has_text = pc.binary_length(parsed).cast(pa.bool_())
        try:
            return self._cast(pc.if_else(has_text, parsed, pa.nulls(len(parsed), pa.string())))
        except pa.ArrowInvalid:
            return None

    def _parse(self, text: str) -> Any:
        raise NotImplementedError

    def _cast(self, texts: Column) -> Column:
        return texts.cast(self.type)

    def _not_a(self, what: str, remedy: str | None = None) -> BadField:
        return BadField(f"which is not {what}; {remedy or 'correct it, or read the column as str'}")

    def _does_not_fit(self, remedy: str = "give the column a wider type") -> BadField:
        return BadField(f"which does not fit the type {self.type}; {remedy}")


class Text(Field):
    def value(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self._not_a("valid Unicode", "correct it") from None
        return text

    def column(self, parsed: Column) -> Column:
        return parsed if parsed.type == self.type else parsed.cast(self.type)


class Truth(Field):
    usual = "true|false|True|False|TRUE|FALSE|1|0"

    def _parse(self, text: str) -> bool:
        if (truth := _TRUTH.get(text.lower())) is None:
            raise self._not_a("true, false, yes, no, 1 or 0")
        return truth


class Number(Field):
    """The base of the fields whose spelling depends on the notation."""

    @property
    def _is_plain(self) -> bool:
        """Whether a number in Python's notation always means what it does in Python."""
        return self._notation.decimal == "." and not self._has_either_mark

    @property
    def _digits(self) -> str:
        """A pattern for digits with perhaps a decimal mark, which cannot be taken for a mark between thousands."""
        if self._has_either_mark:
            return r"-?(?:\d{1,18}(?:[.,](?:\d\d?|\d{4,18}))?|(?:0|\d{4,18})[.,]\d{3})"
        return rf"-?\d{{1,18}}(?:[{self._notation.decimal}]\d{{1,18}})?"

    def _plain(self, text: str) -> str:
        """Return a number in Python's notation."""
        plain = Notation.only_reading(text) if self._has_either_mark else self._notation.plain(text)
        if plain is None:
            raise self._unclear(text)
        return plain

    def _unclear(self, text: str) -> BadField:
        if self._is_delimited and (suggestion := self._notation.suggestion(text, as_argument)):
            return BadField(f"whose meaning depends on how numbers are written; {suggestion}")
        return self._not_a("a number")

    def _with_points(self, texts: Column) -> Column:
        return texts if self._is_plain else pc.replace_substring(texts, ",", ".")


class Integer(Number):
    usual = r"-?\d{1,19}"

    @property
    def parsed_as(self) -> pa.DataType:
        return self.type

    def _parse(self, text: str) -> int:
        if not self._is_notation_given and "." in text and Notation.only_reading(text) is None:
            raise self._unclear(text)  # `1.000` is more likely a thousand than one
        if not (whole := re.fullmatch(r"([-+]?\d+)(?:\.0*)?", self._plain(text))):
            raise self._not_a("a whole number in digits", "correct it, or read the column as float")
        bits, number = self.type.bit_width, Decimal(whole[1])
        least = -(2 ** (bits - 1)) if pa.types.is_signed_integer(self.type) else 0
        if not least <= number < least + 2**bits:
            raise self._does_not_fit()
        return int(number)


class Float(Number):
    @property
    def usual(self) -> str:  # type: ignore[override]
        return rf"{self._digits}(?:[eE][-+]?\d\d?)?|nan|NaN|-?inf"

    @property
    def parsed_as(self) -> pa.DataType:
        return pa.float64() if self._is_plain else pa.string()

    def column(self, parsed: Column) -> Column | None:
        if parsed.type == pa.string():
            numbers = super().column(parsed)
        else:  # Arrow makes infinity of a number that is too large
            numbers = parsed if math.isfinite(pc.sum(parsed).as_py() or 0) else None
        if numbers is None or numbers.type == self.type:
            return numbers
        narrow = numbers.cast(self.type)
        return narrow if pc.is_inf(narrow).equals(pc.is_inf(numbers)) else None

    def _cast(self, texts: Column) -> Column:
        return self._with_points(texts).cast(pa.float64())

    def _parse(self, text: str) -> float:
        number = float(self._plain(text))
        if abs(number) >= (_FLOAT32_LIMIT if self.type == pa.float32() else math.inf) and "inf" not in text.lower():
            raise self._does_not_fit()
        return number


class Exact(Number):
    """A decimal number with a fixed number of places."""

    @property
    def usual(self) -> str:  # type: ignore[override]
        return self._digits

    def _cast(self, texts: Column) -> Column:
        return self._with_points(texts).cast(pa.decimal128(38, 18)).cast(self.type)

    def _parse(self, text: str) -> Decimal:
        exactly = Context(self.type.precision, traps=[Inexact, InvalidOperation])
        try:
            number = Decimal(self._plain(text)).quantize(Decimal(1).scaleb(-self.type.scale), context=exactly)
        except DecimalException:
            raise self._does_not_fit("give the column more digits or places, as in 'decimal(38, 18)'") from None
        if number.is_nan():
            raise self._not_a("a number")
        return number


class Day(Field):
    usual = _DATE

    def _parse(self, text: str) -> date:
        try:
            return date.fromisoformat(text)
        except ValueError:
            raise self._not_a("a date such as 2024-12-31", _PARSE_IT_YOURSELF) from None


class SecondsField(Field):
    """The base of the fields that count seconds, or parts of a second."""

    def _units(self, whole: timedelta, fraction: str | None) -> int:
        places, digits = _DIGITS_OF_UNIT[self.type.unit], (fraction or "").rstrip("0")
        if len(digits) > places:
            raise self._does_not_fit("give the column a finer unit")
        units: int = whole // timedelta(seconds=1) * 10**places + int(digits.ljust(places, "0") or 0)
        if not -(2**63) <= units < 2**63:
            raise self._does_not_fit("give the column a coarser unit")
        return units

    @property
    def _usual_clock(self) -> str:
        places = _DIGITS_OF_UNIT[self.type.unit]
        return _CLOCK + (rf"(?:\.\d{{1,{places}}})?" if places else "")


class TimeOfDay(SecondsField):
    @property
    def usual(self) -> str:  # type: ignore[override]
        return self._usual_clock

    def _cast(self, texts: Column) -> Column:
        on_a_day = pc.binary_replace_slice(texts, 0, 0, "1970-01-01T")
        return on_a_day.cast(pa.timestamp(self.type.unit)).cast(self.type)

    def _parse(self, text: str) -> int:
        try:
            if found := re.fullmatch(_TIME_OF_DAY, text):
                return self._units(datetime.combine(_EPOCH, _whole_seconds(text)) - _EPOCH, found["fraction"])
        except ValueError:
            pass
        raise self._not_a("a time such as 23:59:00", _PARSE_IT_YOURSELF)


class Timestamp(SecondsField):
    """A type with a zone holds instants, and a field without an offset is a time in that zone."""

    def __init__(self, kind: pa.DataType, notation: Notation | None = None, delimiter: str = "") -> None:
        super().__init__(kind, notation, delimiter)
        self._zone = _zone_named(kind.tz) if kind.tz else None

    @property
    def usual(self) -> str:  # type: ignore[override]
        day = r"(?:1[7-9]|2[01])\d\d-\d\d-\d\d" if self.type.unit == "ns" else _DATE
        return f"{day}[T ]{self._usual_clock}{_OFFSET}?"

    def _cast(self, texts: Column) -> Column:
        try:
            return texts.cast(self.type)
        except pa.ArrowInvalid:
            if self._zone is not UTC:
                raise
        return texts.cast(pa.timestamp(self.type.unit)).cast(self.type)

    def _parse(self, text: str) -> int:
        try:
            if found := _TIMESTAMP.fullmatch(text):
                written = datetime.combine(date.fromisoformat(found["day"]), _whole_seconds(found["clock"] or "0:00"))
                return self._units(written - self._offset(written, found["zone"]) - _EPOCH, found["fraction"])
        except (ValueError, OverflowError):
            pass
        raise self._not_a("a date and time such as 2024-12-31T23:59:00", _PARSE_IT_YOURSELF)

    def _offset(self, written: datetime, offset: str | None) -> timedelta:
        if self._zone is None:
            if offset:
                raise BadField(f"which has a time zone; give the column the type 'timestamp[{self.type.unit}, tz=UTC]'")
            return timedelta()
        zone = _zone_named("UTC" if offset in ("Z", "z") else offset) if offset else self._zone
        first, second = zone.utcoffset(written), zone.utcoffset(written.replace(fold=1))
        if first is None or first != second:
            raise BadField(f"which the clocks of {self.type.tz} skip or repeat; write the time with its offset")
        return first


_PARSE_IT_YOURSELF = "correct it, or read the column as str and convert it in a later step"


def _whole_seconds(clock: str) -> time:
    hour, minute, second, *_ = *map(int, re.split("[:.,]", clock)[:3]), 0
    return time(hour, minute, second)


def _zone_named(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    try:
        return time.fromisoformat(f"00:00{name}").tzinfo or UTC if name[0] in "+-" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UnknownZone(f"there is no time zone {name!r}; name one such as 'UTC' or 'Europe/Paris'") from None


class UnknownZone(ConfigError, ValueError):
    """A mistake in `types`, or an impossible offset in a field."""


def field_class(kind: pa.DataType) -> type[Field] | None:
    """Return the class that reads values of this type, or None if text cannot be read as that."""
    tests = {
        Text: kind in (pa.string(), pa.large_string()),
        Truth: pa.types.is_boolean(kind),
        Integer: pa.types.is_integer(kind),
        Float: kind in (pa.float32(), pa.float64()),
        Exact: pa.types.is_decimal128(kind),
        Day: pa.types.is_date32(kind),
        TimeOfDay: pa.types.is_time(kind),
        Timestamp: pa.types.is_timestamp(kind),
    }
    return next((field for field, fits in tests.items() if fits), None)
