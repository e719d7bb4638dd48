"""Event times: whole microseconds since 1970, which travel beside the records of a batch."""

import math
import reprlib
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from numbers import Integral, Number
from typing import Any, NamedTuple, Self, cast

from iceflow.model.errors import RecordError

SECOND = 10**6
BEFORE_ALL = -(2**62)  # the watermark of a stream that has promised nothing
AFTER_ALL = 2**62  # and of one that has ended

LONGEST = 2**61  # of a length of time, so that a time and a length add up to less than AFTER_ALL
UNIT_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_EXACT_FLOATS = 2**53  # below this, a float holds every whole number of microseconds
_ORIGIN = datetime(1970, 1, 1, tzinfo=UTC)
_TICK = timedelta(microseconds=1)
_YEAR_5001 = (datetime(5001, 1, 1, tzinfo=UTC) - _ORIGIN) // _TICK


class LateTime(int):
    """The event time of a record that was behind its split's watermark. It travels wherever a time does.

    A window takes the record only if it ends after `watermark`. Since no actor's watermark is ahead of any split's,
    such a window is still open when the record arrives.
    """

    watermark: int  # of the record's split, when the record was read
    step: str  # the `with_time` that gave it this time

    def __new__(cls, time: int, watermark: int, step: str) -> Self:
        late = super().__new__(cls, time)
        late.watermark, late.step = watermark, step
        return late


def event_time(value: Any, unit: str = "s") -> int:
    """The microseconds since 1970 of an aware datetime, or of a number in `unit`."""
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise RecordError(
            f"the event time {value.isoformat()} has no time zone; give it one, as in .replace(tzinfo=datetime.UTC)"
        )
    micros = to_micros(value - _ORIGIN if isinstance(value, datetime) else value, unit)
    if micros is None:
        hint = "; convert text with float(...) or datetime.fromisoformat(...)" if isinstance(value, str | bytes) else ""
        raise RecordError(f"an event time is Unix seconds or an aware datetime, not {reprlib.repr(value)}{hint}")
    if micros >= _YEAR_5001:
        units = 'if it counts milliseconds or less, give with_time unit="ms", "us" or "ns"'
        remedy = "correct it" if isinstance(value, datetime) else f'it was read with unit="{unit}"; {units}'
        raise RecordError(f"the event time {reprlib.repr(value)} is past the year 5000; {remedy}")
    if micros < -LONGEST:
        raise RecordError(f"the event time {reprlib.repr(value)} is more than 70,000 years before 1970; correct it")
    return micros


def all_to_micros(values: list[Any], unit: str = "s") -> list[int]:
    """`event_time` of each."""
    kinds, scale = set(map(type, values)), UNIT_NANOSECONDS[unit] // 1000
    if kinds == {int} and scale and min(values) * scale >= -LONGEST and max(values) * scale < _YEAR_5001:
        return [value * scale for value in values]
    if kinds == {float} and scale and min(values) * scale > -_EXACT_FLOATS and max(values) * scale < _EXACT_FLOATS:
        with suppress(ValueError):  # NaN
            factor = float(scale)
            return [(value * factor).__round__() for value in values]
    return [event_time(value, unit) for value in values]


def to_micros(value: Any, unit: str = "s") -> int | None:
    """The microseconds in a timedelta, or in a finite number in `unit`. None for anything else."""
    nanoseconds = UNIT_NANOSECONDS[unit]
    if isinstance(value, timedelta):
        return value // _TICK
    if isinstance(value, bool) or not isinstance(value, Number) or isinstance(value, complex):
        return None
    if getattr(getattr(value, "dtype", None), "kind", None) == "m":  # NumPy's timedelta64 passes for an integer
        return to_micros(cast(Any, value).astype("timedelta64[us]").item(), "us")
    if isinstance(value, Integral):
        return int(value) * nanoseconds // 1000
    if not math.isfinite(number := float(cast(float, value))):
        return None
    if abs(number) >= _EXACT_FLOATS:  # a Decimal or a Fraction has digits that the float has lost
        return int(cast(float, value)) * nanoseconds // 1000
    return round(number * (nanoseconds / 1000)) if number % 1 else int(number) * nanoseconds // 1000


def to_seconds(micros: int) -> int | float:
    return micros / SECOND if micros % SECOND else micros // SECOND


SPLITS = "iceflow.splits"  # stands in for a port's name, in which there is never a dot

_MARKER = b"\x00iceflow: splits"


class SplitNews(NamedTuple):
    current: str | None = None  # the split that the records after this come from, if that changes
    open: Collection[str] | None = None  # all the splits that may give more, if that is told
    silent: Collection[str] = ()  # those that have just been found to have nothing new. This crosses no edge
    repeats: bool = False  # it has nothing new but `silent`

    def as_batch(self) -> list[Any]:
        return [(_MARKER, self.current, None if self.open is None else list(self.open))]

    @classmethod
    def from_batch(cls, batch: list[Any]) -> Self:
        return cls(*batch[0][1:])


def split_news_in(batch: list[Any]) -> SplitNews | None:
    if len(batch) == 1 and type(news := batch[0]) is tuple and news and type(news[0]) is bytes and news[0] == _MARKER:
        return SplitNews.from_batch(batch)
    return None
