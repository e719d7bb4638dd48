"""`Timeline`: the values of one key on one side of a join, in order of event time."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, TypeAlias

# Its key, its time, a number that no other entry of its key has, its value, its epoch, and its scope.
Entry: TypeAlias = tuple[Any, int, int, Any, int, str]

_LONGEST_RUN = 1024


class Timeline:
    """Entries in order of time, and then of arrival. They are cut into runs, so that a change moves only a few.

    Each run's times are also in an array, so that a search need not fetch the entries, which lie all over the memory.
    """

    __slots__ = ("_bounds", "_times", "runs")

    def __init__(self, entry: Entry) -> None:
        self.runs = [[entry]]  # none is empty; discard the timeline when there are none
        self._times = [array("q", entry[1:2])]
        self._bounds: tuple[int, ...] = ()  # the first time of each run after the first

    def add(self, entry: Entry) -> None:
        number = bisect_right(self._bounds, time := entry[1])
        run, times = self.runs[number], self._times[number]
        times.insert(at := bisect_right(times, time), time)
        run.insert(at, entry)
        if len(run) > _LONGEST_RUN:
            half = _LONGEST_RUN // 2
            self.runs[number : number + 1] = run[:half], run[half:]
            self._times[number : number + 1] = times[:half], times[half:]
            self._bounds = (*self._bounds[:number], times[half], *self._bounds[number:])

    def between(self, least: int, most: int) -> Sequence[Entry]:
        """Return the entries with times from `least` to `most`, both included."""
        if not self._bounds:
            times = self._times[0]
            start = bisect_left(times, least)
            return () if start == len(times) or times[start] > most else self.runs[0][start : bisect_right(times, most)]
        found = []
        for number in range(bisect_left(self._bounds, least), bisect_right(self._bounds, most) + 1):
            times = self._times[number]
            found += self.runs[number][bisect_left(times, least) : bisect_right(times, most)]
        return found

    def remove_before(self, time: int) -> None:
        number = bisect_left(self._bounds, time)
        end = bisect_left(self._times[number], time)
        del self.runs[number][:end], self._times[number][:end]
        gone = number if self.runs[number] else number + 1
        del self.runs[:gone], self._times[:gone]
        self._bounds = self._bounds[gone:]
