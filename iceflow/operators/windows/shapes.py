"""The kinds of window that users choose from: `Fixed`, `Sliding`, `Sessions` and `Count`.

Those classes only check and describe a choice, and have no public members. Each kind of time window holds an
*assigner*, which works out the windows that a record belongs to. Its times and lengths are whole microseconds.

A *pane* is a stretch of time whose records all belong to the same windows, so that their values can be reduced
together, even before they are shuffled. A *span* says in two numbers which windows those are.
"""

from datetime import timedelta, tzinfo
from numbers import Integral
from typing import TypeAlias

import msgspec

from iceflow.model.errors import GraphError
from iceflow.model.times import LONGEST, SECOND, LateTime, to_micros, to_seconds
from iceflow.operators.windows.zones import WallClockGrid, time_zone, zone_name

Duration: TypeAlias = float | timedelta
# The start and the end of a window. For sliding windows it is the end of the first and the end of the last.
Span: TypeAlias = tuple[int, int]

_MAX_WINDOWS_PER_RECORD = 100_000


class WindowAssigner(msgspec.Struct, frozen=True):
    """The arithmetic of one kind of time window."""

    size: int  # of the window that a single record opens

    def spans_of(self, times: list[int]) -> list[Span]:
        raise NotImplementedError

    def panes_of(self, times: list[int]) -> list[int]:
        """Return the earliest time of each time's pane."""
        return [start for start, _ in self.spans_of(times)]

    def first_end(self, time: int) -> int:
        """Return the end of the first window that a record with this time opens."""
        return self.spans_of([time])[0][1]

    def panes_for_combining(self, times: list[int]) -> tuple[list[int], set[int]]:
        """Return the pane of each time, and the indices of the records that must not be combined with their pane.

        Those are the late records for which at least one window has already closed.
        """
        if LateTime not in map(type, times):
            return self.panes_of(times), set()
        late = [(at, time) for at, time in enumerate(times) if type(time) is LateTime]
        return self.panes_of(times), {at for at, time in late if self.first_end(time) <= time.watermark}


class FixedAssigner(WindowAssigner, frozen=True):
    """Puts each record into the one window that starts at `offset` plus a multiple of `size`."""

    offset: int

    def spans_of(self, times: list[int]) -> list[Span]:
        size, offset, spans = self.size, self.offset, []
        span = start, end = 0, 0
        for time in times:
            if not start <= time < end:
                start = time - (time - offset) % size
                span = (start, end := start + size)
            spans.append(span)
        return spans

    def panes_of(self, times: list[int]) -> list[int]:
        size, offset = self.size, self.offset  # `operators.columns` passes a NumPy array as one of the times
        if not offset:
            return [time - time % size for time in times]
        return [time - (time - offset) % size for time in times]


class ZonedAssigner(WindowAssigner, frozen=True):
    """Puts each record into one window on a time zone's wall clock."""

    grid: WallClockGrid

    def spans_of(self, times: list[int]) -> list[Span]:
        spans, window_of = [], self.grid.window_of
        span = start, end = 0, 0
        for time in times:
            if not start <= time < end:
                span = start, end = window_of(time)
            spans.append(span)
        return spans


class SlidingAssigner(WindowAssigner, frozen=True):
    """Puts each record into every window that starts at a multiple of `step` and covers the record's time.

    If `step` is greater than `size`, a record may be in none. The first number of its span is then the greater.
    """

    step: int

    def spans_of(self, times: list[int]) -> list[Span]:
        size, step = self.size, self.step  # `operators.columns` passes a NumPy array as one of the times
        return [(time - (time - size) % step + step, time - time % step + size) for time in times]

    def panes_of(self, times: list[int]) -> list[int]:
        size, step = self.size, self.step
        if size % step == 0:  # windows end where others start
            return [time - time % step for time in times]
        return [time - min(time % step, (time - size) % step) for time in times]

    def first_end(self, time: int) -> int:
        return self.spans_of([time])[0][0]


class SessionAssigner(WindowAssigner, frozen=True):
    """Gives each record a window as long as the session gap. The window actor merges the windows that overlap."""

    def spans_of(self, times: list[int]) -> list[Span]:
        size = self.size
        return [(+time, time + size) for time in times]  # the sign makes a plain int of a `LateTime`


def duration(what: str, value: Duration, least: int = 1) -> int:
    """Return a user's length of time in microseconds, or raise a `GraphError` that calls it `what`."""
    if (micros := to_micros(value)) is not None and least <= micros <= LONGEST:
        return micros
    raise GraphError(f"{what} is a number of seconds from {to_seconds(least):g}, or a timedelta, not {value!r}")


class Window:
    """The base of the kinds of window. Its `repr` is part of a window step's stored identity, and must not change."""

    __iceflow_assigner__: WindowAssigner  # `Count` has none
    _arguments: tuple[object, ...]  # as its `repr` shows them

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self._arguments))})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


def assigner_of(window: Window) -> WindowAssigner:
    return window.__iceflow_assigner__


def has_whole_seconds(window: Window) -> bool:
    """Whether the bounds of all such windows are whole numbers, whatever the records' times."""
    if isinstance(window, Count | Sessions):
        return isinstance(window, Count)
    assigner = assigner_of(window)
    lengths = assigner.grid.lengths if isinstance(assigner, ZonedAssigner) else msgspec.structs.astuple(assigner)
    return not any(length % SECOND for length in lengths)


class Fixed(Window):
    """Tumbling windows: each is `size` long, and one starts at `offset` plus every multiple of `size`.

    With `tz`, which is a zone's name or a `tzinfo`, they follow that zone's wall clock: a day may have 23 or 25 hours.
    """

    def __init__(self, size: Duration, offset: Duration = 0, tz: str | tzinfo | None = None) -> None:
        length = duration("the size of a window", size)
        if (shift := to_micros(offset)) is None:
            raise GraphError(f"the offset of a window is a number of seconds or a timedelta, not {offset!r}")
        shift %= length
        self._arguments = (to_seconds(length), f"offset={to_seconds(shift)}") if shift else (to_seconds(length),)
        if tz is None:
            self.__iceflow_assigner__ = FixedAssigner(length, shift)
        else:
            zone = time_zone(tz)
            self.__iceflow_assigner__ = ZonedAssigner(length, WallClockGrid(length, shift, zone))
            self._arguments += (f"tz={zone_name(zone)!r}",)


class Sliding(Window):
    """Sliding windows: each is `size` long, and one starts at every multiple of `step`."""

    def __init__(self, size: Duration, step: Duration) -> None:
        assigner = SlidingAssigner(duration("the size of a window", size), duration("the step of a window", step))
        self.__iceflow_assigner__, self._arguments = assigner, (to_seconds(assigner.size), to_seconds(assigner.step))
        if assigner.size > _MAX_WINDOWS_PER_RECORD * assigner.step:
            raise GraphError(
                f"{self} would put each record in over {_MAX_WINDOWS_PER_RECORD:,} windows; take a longer step"
            )


class Sessions(Window):
    """Session windows: a key's records that are less than `gap` apart. A session ends `gap` after its last record."""

    def __init__(self, gap: Duration) -> None:
        assigner = SessionAssigner(duration("the gap of a session", gap))
        self.__iceflow_assigner__, self._arguments = assigner, (to_seconds(assigner.size),)


class Count(Window):
    """Windows of `n` values of a key. Their bounds are positions from 0, and the last of an input may be short."""

    __iceflow_length__: int

    def __init__(self, n: int) -> None:
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
            raise GraphError(f"Count takes the number of values in a window, a whole number from 1, not {n!r}")
        self.__iceflow_length__ = int(n)
        self._arguments = (int(n),)
