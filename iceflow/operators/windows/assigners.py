"""Window assigners, which work out the time windows that a record belongs to.

Each public kind of window in `shapes` has one. All times and lengths here are whole microseconds.

A *pane* is a stretch of time whose records all belong to the same windows. It is known by its earliest time. The
values of one pane can be reduced before they are shuffled, and then added to each of its windows just once.
"""

import msgspec

from iceflow.model.times import LateTime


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


class FixedAssigner(WindowAssigner):
    """Puts each record into the one window that starts at a multiple of `size`."""

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        start = time - time % self.size
        return [(start, start + self.size)]

    def panes_of(self, times: list[int]) -> list[int]:
        size = self.size
        return [time - time % size for time in times]


class SlidingAssigner(WindowAssigner):
    """Puts each record into every window that starts at a multiple of `step` and covers the record's time."""

    step: int

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        size, step = self.size, self.step
        return [(start, start + size) for start in range((time - size) // step * step + step, time + 1, step)]

    def panes_of(self, times: list[int]) -> list[int]:
        size, step = self.size, self.step
        return [time - min(time % step, (time - size) % step) for time in times]


class SessionAssigner(WindowAssigner):
    """Gives each record a window as long as the session gap. The window actor merges the windows that overlap."""

    merges = True

    def windows_of(self, time: int) -> list[tuple[int, int]]:
        return [(time, time + self.size)]
