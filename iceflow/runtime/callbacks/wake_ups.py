"""The wake-ups that an actor has asked for with `Context.wake_after`. A restart forgets them."""

import heapq
from typing import NamedTuple


class WakeUp(NamedTuple):
    at: float  # on the instance's clock
    insists: bool  # it runs even while there is no room for output


class WakeUps:
    def __init__(self) -> None:
        self._heap: list[WakeUp] = []

    @property
    def next(self) -> WakeUp | None:
        return self._heap[0] if self._heap else None

    def add(self, at: float, *, insist: bool) -> None:
        heapq.heappush(self._heap, WakeUp(at, insist))

    def remove_due(self, now: float) -> None:
        """Forget all that are due, since they share one call of `on_wake`."""
        while self._heap and self._heap[0].at <= now:
            heapq.heappop(self._heap)

    def clear(self) -> None:
        self._heap.clear()
