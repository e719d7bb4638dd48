"""Event times, which are whole microseconds since 1970, and the news of splits from which watermarks are made."""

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
AFTER_ALL = 2**62  # the watermark of a stream that has ended

LONGEST = 2**61  # the longest duration, so that a time plus a duration stays below AFTER_ALL
UNIT_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

EXACT_FLOATS = 2**53  # below this, a float holds every whole number of microseconds
_EXACT_SECONDS = EXACT_FLOATS // SECOND
_PLAIN_NUMBERS = (int, float)
_ORIGIN = datetime(1970, 1, 1, tzinfo=UTC)
_TICK = timedelta(microseconds=1)
_YEAR_5001 = (datetime(5001, 1, 1, tzinfo=UTC) - _ORIGIN) // _TICK


class LateTime(int):
    """The event time of a late record: one that was behind its split's watermark. It is passed on like any time.

    A window takes the record only if it ends after `watermark`. No actor's watermark is ahead of any split's, so such a
    window is still open when the record arrives.
    """

    watermark: int  # of the record's split, when the record was read
    step: str  # the `with_time` that gave it this time

    def __new__(cls, time: int, watermark: int, step: str) -> Self:
        late = super().__new__(cls, time)
        late.watermark, late.step = watermark, step
        return late


def event_time(value: Any, unit: str = "s") -> int:
    """Return the event time for an aware datetime or a number in `unit`, or raise `RecordError`."""
    if type(value) in _PLAIN_NUMBERS and unit == "s" and -_EXACT_SECONDS < value < _EXACT_SECONDS:
        return (value * SECOND).__round__()  # type: ignore[no-any-return]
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
    """Return the `event_time` of each value, with fast paths for lists of only ints or only floats."""
    kinds, scale = set(map(type, values)), UNIT_NANOSECONDS[unit] // 1000
    if kinds == {int} and scale and min(values) * scale >= -LONGEST and max(values) * scale < _YEAR_5001:
        return [value * scale for value in values]
    if kinds == {float} and scale and min(values) * scale > -EXACT_FLOATS and max(values) * scale < EXACT_FLOATS:
        with suppress(ValueError):  # NaN
            factor = float(scale)
            return [(value * factor).__round__() for value in values]
    return [event_time(value, unit) for value in values]


def to_micros(value: Any, unit: str = "s") -> int | None:
    """Return the microseconds in a timedelta or in a finite number in `unit`, and None for anything else."""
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
    if abs(number) >= EXACT_FLOATS:  # a Decimal or a Fraction has digits that the float has lost
        return int(cast(float, value)) * nanoseconds // 1000
    return round(number * (nanoseconds / 1000)) if number % 1 else int(number) * nanoseconds // 1000


def to_seconds(micros: int) -> int | float:
    return micros / SECOND if micros % SECOND else micros // SECOND


SPLITS = "iceflow.splits"  # used in place of a port's name, which never contains a dot

_SPLIT_NEWS = b"\x00iceflow: splits"


class SplitNews(NamedTuple):
    """News of a source's splits, such as the files of a glob, for the `with_time` steps downstream.

    It is sent between the records, in order. On an edge it is a batch of one tuple that starts with `_SPLIT_NEWS`.
    """

    current: str | None = None  # the split that the following records come from, if that changes
    open: Collection[str] | None = None  # all the splits that may give more records, or None for no change
    origin: int | None = None  # after a `Reorder`: the origin of the following records and news, if that changes
    ended: bool = False  # the origin has no more records
    silent: Collection[str] = ()  # the splits that were just found to have nothing new
    # For a `with_time` outside the source: the seconds of silence since the last news that had this, and the Unix time.
    looked: tuple[float, float] | None = None
    repeats: bool = False  # it repeats earlier news, except for `silent`

    def as_batch(self) -> list[Any]:
        still_open, silent = None if self.open is None else list(self.open), list(self.silent if self.looked else ())
        return [(_SPLIT_NEWS, self.current, still_open, self.origin, self.ended, silent, self.looked)]

    @classmethod
    def from_batch(cls, batch: list[Any]) -> Self:
        return cls(*batch[0][1:])


def holds_split_news(batch: list[Any]) -> bool:
    """Whether a batch is the result of `SplitNews.as_batch`, and not ordinary records."""
    only = batch[0] if len(batch) == 1 and type(batch[0]) is tuple else ()
    return len(only) > 0 and type(only[0]) is bytes and only[0] == _SPLIT_NEWS
