"""The values that `gather` keeps for sessions and sliding windows. Each is stored once, and never written again."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, TypeAlias

from iceflow.codec.copying import detached
from iceflow.operators.windows.open_windows.base import Record, Result
from iceflow.operators.windows.shapes import SessionAssigner, SlidingAssigner, Span, WindowAssigner
from iceflow.state.containers import StateDict

Event: TypeAlias = tuple[int, Any]  # a time and a value

_FIRST = itemgetter(0)


class GatheredValues:
    """Keeps *chunks*: lists of one key's events that arrived together, and belong to the same windows.

    `table` maps `(key, number)` to `(first, last, events)`. The chunk is part of the key's first window that ends at or
    after `first`, and of the later ones until one has ended at or after `last`. The numbers rise in order of arrival.
    """

    def __init__(self, table: StateDict) -> None:
        self.table = table
        self._heaps: dict[Any, list[tuple[int, int]]] = {}  # the `first` and the number of each key's chunks
        for (key, number), chunk in table.peek_items():
            heappush(self._heaps.setdefault(key, []), (chunk[0], number))
        self._next_number = max((number for _, number in table), default=-1) + 1

    def add_all(self, assigner: WindowAssigner, records: list[Record], spans: list[Span]) -> list[tuple[Any, Span]]:
        """Store records `(key, event)`, each of which has one of the `spans`. Return the key and span of each chunk."""
        in_sessions, slides = isinstance(assigner, SessionAssigner), isinstance(assigner, SlidingAssigner)
        # Records whose times have the same quotient by the gap are in one session.
        panes: list[Any] = [start // assigner.size for start, _ in spans] if in_sessions else spans
        chunks: defaultdict[tuple[Any, Any], list[Event]] = defaultdict(list)
        for (key, event), pane in zip(records, panes, strict=True):
            chunks[key, pane].append(event)
        added = []
        for number, ((key, span), events) in enumerate(chunks.items(), self._next_number):
            if in_sessions:
                span = (min(events, key=_FIRST)[0], max(events, key=_FIRST)[0] + assigner.size)
            first = span[0] if slides else span[1]
            self.table.put((key, number), (first, span[1], events))
            heappush(self._heaps.setdefault(key, []), (first, number))
            added.append((key, span))
        self._next_number += len(chunks)
        return added

    def close(self, key: Any, end: int) -> list[Any]:
        """Return the values of the key's first window, and remove those that no later one has."""
        heap, numbers, events = self._heaps[key], [], []
        while heap and heap[0][0] <= end:
            numbers.append(heappop(heap)[1])
        numbers.sort()
        for number in numbers:
            first, last, chunk = self.table.peek(place := (key, number))
            events += chunk
            if last > end:
                heappush(heap, (first, number))
            else:
                self.table.remove(place)
        if not heap:
            del self._heaps[key]
        return in_order(events)

    def running(self, key: Any, windows: Iterable[Result]) -> Iterator[Result]:
        """Yield these open windows with a copy of their values."""
        entries = sorted(self._heaps[key])
        for start, end, _ in windows:
            near = entries[bisect_right(entries, start, key=_FIRST) : bisect_right(entries, end, key=_FIRST)]
            chunks = [self.table.peek((key, number))[2] for number in sorted(number for _, number in near)]
            events = [event for chunk in chunks if chunk[0][0] >= start for event in chunk]
            yield start, end, detached(in_order(events))


def in_order(events: list[Event]) -> list[Any]:
    """Sort the events by time, and return their values."""
    events.sort(key=_FIRST)
    return [value for _, value in events]
