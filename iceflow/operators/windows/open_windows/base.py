"""What the open windows of every kind have in common.

The order in which they close is kept only in memory, and is worked out from the state at each start.
"""

from collections.abc import Collection, Iterator
from heapq import heappop, heappush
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

    def __init__(self) -> None:
        self.ends: list[int] = []  # a heap
        self._keys: dict[int, list[Any]] = {}

    def add(self, end: int, key: Any) -> None:
        if (keys := self._keys.get(end)) is None:
            self._keys[end] = [key]
            heappush(self.ends, end)
        else:
            keys.append(key)

    def take(self) -> list[Any]:
        """Remove and return up to `CLOSED_AT_ONCE` keys of the first end."""
        keys = self._keys[self.ends[0]]
        if len(keys) <= CLOSED_AT_ONCE:
            return self._keys.pop(heappop(self.ends))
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
