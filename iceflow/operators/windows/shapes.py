"""The kinds of time window that users choose from: `Fixed`, `Sliding` and `Sessions`.

Those classes only check and describe a choice, and have no public members. Each holds an *assigner*, which works out
the windows that a record belongs to. An assigner's times and lengths are whole microseconds.

A *pane* is a stretch of time whose records all belong to the same windows. It is known by its earliest time. The
values of one pane can be reduced before they are shuffled, and then added to each of its windows just once.
"""

from datetime import timedelta
from typing import TypeAlias

import msgspec

from iceflow.model.errors import GraphError
from iceflow.model.times import LONGEST, LateTime, to_micros, to_seconds

Duration: TypeAlias = float | timedelta

_MAX_WINDOWS_PER_RECORD = 100_000


class WindowAssigner(msgspec.Struct, frozen=True):
    """The arithmetic of one kind of window."""

    size: int  # of the window that a single record opens
    merges = False  # whether overlapping windows of a key become one, as sessions do

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        """Return the start and the end of each window that a record with this event time opens."""
        raise NotImplementedError

    def panes_of(self, times: list[int]) -> list[int]:
        """Return the pane of each event time."""
        return times

    def panes_for_combining(self, times: list[int]) -> tuple[list[int], set[int]]:
        """Return the pane of each time, and the indices of the records that must not be combined with their pane.

        Those are the late records for which at least one window has already closed.
        """
        if LateTime not in map(type, times):
            return self.panes_of(times), set()
        late = [(at, time) for at, time in enumerate(times) if type(time) is LateTime]
        too_late = {at for at, time in late if any(end <= time.watermark for _, end in self.windows_of(time))}
        return self.panes_of(times), too_late


class FixedAssigner(WindowAssigner, frozen=True):
    """Puts each record into the one window that starts at a multiple of `size`."""

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        start = time - time % self.size
        return [(start, start + self.size)]

    def panes_of(self, times: list[int]) -> list[int]:
        size = self.size
        return [time - time % size for time in times]


class SlidingAssigner(WindowAssigner, frozen=True):
    """Puts each record into every window that starts at a multiple of `step` and covers the record's time."""

    step: int

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        size, step = self.size, self.step
        return [(start, start + size) for start in range((time - size) // step * step + step, time + 1, step)]

    def panes_of(self, times: list[int]) -> list[int]:
        size, step = self.size, self.step
        return [time - min(time % step, (time - size) % step) for time in times]


class SessionAssigner(WindowAssigner, frozen=True):
    """Gives each record a window as long as the session gap. The window actor merges the windows that overlap."""

    merges = True

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        return [(time, time + self.size)]


def duration(what: str, value: Duration, least: int = 1) -> int:
    """Return a user's length of time in microseconds, or raise a `GraphError` that calls it `what`."""
    if (micros := to_micros(value)) is not None and least <= micros <= LONGEST:
        return micros
    raise GraphError(f"{what} is a number of seconds from {to_seconds(least):g}, or a timedelta, not {value!r}")


class Window:
    """The base of the kinds of window. Its `repr` is part of a window step's stored identity, and must not change."""

    __iceflow_assigner__: WindowAssigner  # its fields are the constructor's arguments, in microseconds

    def __repr__(self) -> str:
        lengths = msgspec.structs.astuple(assigner_of(self))
        return f"{type(self).__name__}({', '.join(str(to_seconds(length)) for length in lengths)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and assigner_of(other) == assigner_of(self)

    def __hash__(self) -> int:
        return hash(assigner_of(self))


def assigner_of(window: Window) -> WindowAssigner:
    return window.__iceflow_assigner__


class Fixed(Window):
    """Tumbling windows: each is `size` long, and one starts at every multiple of `size`."""

    def __init__(self, size: Duration) -> None:
        self.__iceflow_assigner__ = FixedAssigner(duration("the size of a window", size))


class Sliding(Window):
    """Sliding windows: each is `size` long, and one starts at every multiple of `step`."""

    def __init__(self, size: Duration, step: Duration) -> None:
        assigner = SlidingAssigner(duration("the size of a window", size), duration("the step of a window", step))
        self.__iceflow_assigner__ = assigner
        if assigner.size > _MAX_WINDOWS_PER_RECORD * assigner.step:
            raise GraphError(
                f"{self} would put each record in over {_MAX_WINDOWS_PER_RECORD:,} windows; take a longer step"
            )


class Sessions(Window):
    """Session windows: a key's records that are less than `gap` apart. A session ends `gap` after its last record."""

    def __init__(self, gap: Duration) -> None:
        self.__iceflow_assigner__ = SessionAssigner(duration("the gap of a session", gap))
