"""`Timeline`: the values of one key on one side of a join, in order of event time."""

from bisect import bisect_left, bisect_right, insort
from operator import itemgetter
from typing import Any, TypeAlias

# Its time, a number that no other entry of its key has, its value, its epoch, and its scope.
Entry: TypeAlias = tuple[int, int, Any, int, str]

_LONGEST_RUN = 1024
_FIRST = itemgetter(0)


class Timeline(list[list[Entry]]):
    """Sorted entries, cut into runs that are not empty. A change moves only one run, however hot the key is.

    Make one from its first entry, as `Timeline([[entry]])`, and discard it when it is empty.
    """

    __slots__ = ()

    @property
    def first_time(self) -> int:
        return self[0][0][0]

    def add(self, entry: Entry) -> None:
        at = len(self) - 1
        if entry > self[at][-1]:
            self[at].append(entry)
        else:
            at = at and max(bisect_right(self, entry, key=_FIRST) - 1, 0)
            insort(self[at], entry)
        if len(run := self[at]) > _LONGEST_RUN:
            self[at : at + 1] = run[: _LONGEST_RUN // 2], run[_LONGEST_RUN // 2 :]

    def between(self, least: int, most: int) -> list[Entry]:
        """Return the entries with times from `least` to `most`, both included."""
        start, end = (least,), (most + 1,)  # a tuple is less than all that begin with it
        if len(self) == 1:
            run = self[0]
            if run[-1][0] < least:  # as when the other side is ahead
                return []
            first = bisect_left(run, start)
            return [] if run[first][0] > most else run[first : bisect_left(run, end, first)]
        runs = self[max(bisect_left(self, start, key=_FIRST) - 1, 0) : bisect_left(self, end, key=_FIRST)]
        return [entry for run in runs for entry in run[bisect_left(run, start) : bisect_left(run, end)]]

    def take_before(self, time: int) -> list[Entry]:
        """Remove and return the entries that are earlier than `time`."""
        taken: list[Entry] = []
        while self and self[0][-1][0] < time:
            taken += self.pop(0)
        if self:
            end = bisect_left(self[0], (time,))
            taken += self[0][:end]
            del self[0][:end]
        return taken
