"""What the open windows of every kind have in common.

The order in which they close is kept only in memory, and is worked out from the state at each start.
"""

from collections.abc import Collection, Iterable, Iterator
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from iceflow.model.times import LateTime
from iceflow.operators.windows.shapes import Span

Record: TypeAlias = tuple[Any, tuple[int, Any]]  # a key, and an event: a time and a value
Result: TypeAlias = tuple[int, int, Any]  # a window's start, its end and its accumulator

CLOSED_AT_ONCE = 256  # windows


class Closed(NamedTuple):
    """Some windows that have closed, in the order of their ends."""

    rows: list[Any]  # `((key, (start, end)), accumulator)`, with the bounds in seconds
    times: list[int]  # the last moment of each window
    epochs: list[int]


class Schedule:
    """Keys, each under the end of a window. A key may be there several times, and need no longer have that window."""

    def __init__(self, entries: Iterable[tuple[int, Any]]) -> None:
        """`entries` are the ends and keys to begin with. Sorting them at once is far quicker than adding each."""
        self._sorted = sorted(entries, key=itemgetter(0))[::-1]  # the first is last
        self._ends: list[int] = []  # a heap of those that were added later
        self._keys: dict[int, list[Any]] = {}

    def add(self, end: int, key: Any) -> None:
        if (keys := self._keys.get(end)) is None:
            self._keys[end] = [key]
            heappush(self._ends, end)
        else:
            keys.append(key)

    def first_end(self) -> int | None:
        if self._ends and not (self._sorted and self._sorted[-1][0] < self._ends[0]):
            return self._ends[0]
        return self._sorted[-1][0] if self._sorted else None

    def take(self, end: int) -> list[Any]:
        """Remove and return up to `CLOSED_AT_ONCE` keys of the `first_end`."""
        if not self._ends or self._ends[0] != end:
            entries = self._sorted
            taken: list[Any] = []
            while entries and entries[-1][0] == end and len(taken) < CLOSED_AT_ONCE:
                taken.append(entries.pop()[1])
            return taken
        if len(keys := self._keys[end]) <= CLOSED_AT_ONCE:
            return self._keys.pop(heappop(self._ends))
        taken = keys[-CLOSED_AT_ONCE:]
        del keys[-CLOSED_AT_ONCE:]
        return taken


class OpenWindows:
    """Windows close in the order of their ends. A window's epoch is the greatest of its records'.

    Each kind counts, in the `HeldEpochs` that it is given, the epochs in which it has yet to give a result.
    """

    def add(self, records: list[Record], spans: list[Span], epoch: int) -> None:
        """Add each record's value to the windows of its span."""
        raise NotImplementedError

    def settle(self) -> None:
        """Add the records of epoch 0 that `add` has put off, since they would keep that epoch open."""

    def still_open(self, key: Any, span: Span, time: LateTime, closed_until: int) -> Span | None:
        """Return what was open of a late record's span when it was read. The key's last result ended `closed_until`."""
        raise NotImplementedError

    def next_end(self) -> int | None:
        """Return a time before which no window ends, or None once `close` has nothing more to do."""
        raise NotImplementedError

    def close(self, watermark: int) -> Closed:
        """Remove and return some of the first windows that end by the watermark, which has reached `next_end`."""
        raise NotImplementedError

    def mark_of(self, key: Any, span: Span) -> Any:
        """Return a hashable value by which `running` finds the windows to which this span has just been added."""
        raise NotImplementedError

    def may_be_running(self, key: Any, marks: list[Any]) -> bool:
        """Whether any marked window may still be open. Only then may `running` be called."""
        raise NotImplementedError

    def running(self, key: Any, marks: Collection[Any]) -> Iterator[Result]:
        """Yield, in order, a copy of each marked window that is still open."""
        raise NotImplementedError
