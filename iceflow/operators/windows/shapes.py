"""The kinds of time window. Lengths are seconds or timedeltas, and all arithmetic is on whole microseconds."""

from datetime import timedelta
from typing import TypeAlias

from iceflow.model.errors import GraphError
from iceflow.model.times import LONGEST, LateTime, to_micros, to_seconds

Duration: TypeAlias = float | timedelta

_MOST_OVERLAP = 100_000  # windows that one record is in


def duration(what: str, value: Duration, least: int = 1) -> int:
    """In microseconds."""
    if (micros := to_micros(value)) is not None and least <= micros <= LONGEST:
        return micros
    raise GraphError(f"{what} is a number of seconds from {to_seconds(least):g}, or a timedelta, not {value!r}")


class Window:
    """What `Fixed`, `Sliding` and `Sessions` share."""

    _lengths: tuple[int, ...]
    _merges = False  # whether windows that overlap become one

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(to_seconds(length)) for length in self._lengths)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._lengths == self._lengths

    def __hash__(self) -> int:
        return hash(self._lengths)

    def _spans(self, time: int) -> list[tuple[int, int]]:
        """The start and the end of each window that a record of this time opens."""
        raise NotImplementedError

    def _panes(self, times: list[int]) -> list[int]:
        """For each time the earliest one that has the same windows, so that values can be merged ahead."""
        return times

    def _mergeable_panes(self, times: list[int]) -> tuple[list[int], set[int]]:
        """The panes, and the indices of the late records that some of their windows must not take."""
        if LateTime not in map(type, times):
            return self._panes(times), set()
        late = [(at, time) for at, time in enumerate(times) if type(time) is LateTime]
        return self._panes(times), {at for at, time in late if any(e <= time.watermark for _, e in self._spans(time))}


class Fixed(Window):
    """Windows of `size`, end to end, of which one starts at 0."""

    def __init__(self, size: Duration) -> None:
        self._lengths = (duration("the size of a window", size),)

    def _spans(self, time: int) -> list[tuple[int, int]]:
        (size,) = self._lengths
        return [(time - time % size, time - time % size + size)]

    def _panes(self, times: list[int]) -> list[int]:
        (size,) = self._lengths
        return [time - time % size for time in times]


class Sliding(Window):
    """Windows of `size`, of which one starts at every multiple of `step`."""

    def __init__(self, size: Duration, step: Duration) -> None:
        self._lengths = (duration("the size of a window", size), duration("the step of a window", step))
        if self._lengths[0] > _MOST_OVERLAP * self._lengths[1]:
            raise GraphError(f"{self} would put each record in over {_MOST_OVERLAP:,} windows; take a longer step")

    def _spans(self, time: int) -> list[tuple[int, int]]:
        size, step = self._lengths
        return [(start, start + size) for start in range((time - size) // step * step + step, time + 1, step)]

    def _panes(self, times: list[int]) -> list[int]:
        size, step = self._lengths
        return [time - min(time % step, (time - size) % step) for time in times]


class Sessions(Window):
    """A key's records that follow each other by less than `gap`. A session ends `gap` after its last record."""

    _merges = True

    def __init__(self, gap: Duration) -> None:
        self._lengths = (duration("the gap of a session", gap),)

    def _spans(self, time: int) -> list[tuple[int, int]]:
        return [(time, time + self._lengths[0])]
