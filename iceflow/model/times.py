"""Event times: whole microseconds since 1970, which travel beside the records of a batch."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import groupby
from numbers import Real
from typing import Any, Self

from iceflow.model.errors import RecordError

SECOND = 10**6
BEFORE_ALL = -(2**62)  # the watermark of a stream that has promised nothing
AFTER_ALL = 2**62  # and of one that has ended

_MOST_SECONDS = 2**61 // SECOND  # so that a time and a duration add up to less than AFTER_ALL
_ORIGIN = datetime(1970, 1, 1, tzinfo=UTC)
_TICK = timedelta(microseconds=1)


class Timed(list[Any]):
    """A batch whose record `i` has the event time `times[i]`."""

    __slots__ = ("times",)

    def __init__(self, records: Iterable[Any] = (), times: Iterable[int] = ()) -> None:
        super().__init__(records)
        self.times = list(times)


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


def cut(records: list[Any], start: int = 0, end: int | None = None) -> list[Any]:
    """A slice that keeps the times, if there are any."""
    return Timed(records[start:end], records.times[start:end]) if type(records) is Timed else records[start:end]


def extend(records: list[Any], more: list[Any]) -> None:
    """Both have times, or neither."""
    records += more
    if type(records) is Timed and type(more) is Timed:
        records.times += more.times


def like(records: list[Any], results: Iterable[Any]) -> list[Any]:
    """One result for each record, with that record's time if it has one."""
    return Timed(results, records.times) if type(records) is Timed else list(results)


def at_time(records: list[Any], time: int) -> Timed:
    return Timed(records, [time] * len(records))


def moments(records: Timed) -> Iterator[tuple[int, list[Any]]]:
    """The runs of neighbouring records that share a time."""
    at = 0
    for time, run in groupby(records.times):
        start, at = at, at + len(list(run))
        yield time, records[start:at]


def to_micros(value: Any) -> int:
    """Of Unix seconds, an aware datetime, or a timedelta."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise RecordError(
                f"the event time {value.isoformat()} has no time zone; give it one, as in .replace(tzinfo=datetime.UTC)"
            )
        value = value - _ORIGIN
    if isinstance(value, timedelta):
        value = value // _TICK
        if abs(value) <= _MOST_SECONDS * SECOND:
            return int(value)
    elif isinstance(value, int):
        if abs(value) <= _MOST_SECONDS and not isinstance(value, bool):
            return value * SECOND
    elif isinstance(value, Real) and abs(float(value)) <= _MOST_SECONDS:
        return round(float(value) * SECOND) if float(value) % 1 else int(float(value)) * SECOND
    hint = "convert text with float(...) or datetime.fromisoformat(...)" if isinstance(value, str | bytes) else ""
    raise RecordError(
        f"an event time is Unix seconds or an aware datetime, not {reprlib.repr(value)}" + (hint and f"; {hint}")
    )


def all_to_micros(values: list[Any]) -> list[int]:
    kinds = set(map(type, values))
    if kinds == {int} and max(map(abs, values)) <= _MOST_SECONDS:
        return [value * SECOND for value in values]
    if kinds == {float} and min(values) > -(2.0**33) and max(values) < 2.0**33:  # there whole seconds stay exact
        with suppress(ValueError):  # NaN
            return [(value * 1e6).__round__() for value in values]
    return list(map(to_micros, values))


def to_seconds(micros: int) -> int | float:
    return micros / SECOND if micros % SECOND else micros // SECOND
