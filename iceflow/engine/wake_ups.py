"""The wake-ups that an actor has asked for. They are not durable."""

import heapq


class WakeUps:
    """Each is a moment on the instance's clock, and whether it insists. Those that are due together share one call."""

    def __init__(self) -> None:
        self._pending: list[tuple[float, bool]] = []  # a heap

    @property
    def next(self) -> tuple[float, bool] | None:
        return self._pending[0] if self._pending else None

    def add(self, at: float, *, insist: bool) -> None:
        heapq.heappush(self._pending, (at, insist))

    def remove_due(self, now: float) -> None:
        while self._pending and self._pending[0][0] <= now:
            heapq.heappop(self._pending)

    def clear(self) -> None:
        self._pending.clear()
