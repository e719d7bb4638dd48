"""Time as protocol code sees it. A simulation passes in a clock of its own."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol


class TimerHandle(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """Callbacks run one at a time, and those given to `call_soon` in the order given."""

    def now(self) -> float:
        """Seconds from an arbitrary origin. Never falls; may be read from any thread."""

    def wall(self) -> float:
        """Unix time in seconds. May step in either direction."""

    def call_soon(self, callback: Callable[[], object]) -> TimerHandle: ...

    def call_later(self, delay: float, callback: Callable[[], object]) -> TimerHandle: ...


class LoopClock:
    """Real time on the running asyncio loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def now(self) -> float:
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def call_soon(self, callback: Callable[[], object]) -> TimerHandle:
        return self._loop.call_soon(callback)

    def call_later(self, delay: float, callback: Callable[[], object]) -> TimerHandle:
        return self._loop.call_later(delay, callback)


class Alarm:
    """One callback that is due at most once: of several requests, the earliest wins."""

    def __init__(self, clock: Clock, callback: Callable[[], object]) -> None:
        self._clock = clock
        self._callback = callback
        self._timer: TimerHandle | None = None
        self._due = 0.0

    def within(self, delay: float) -> None:
        due = self._clock.now() + delay
        if self._timer is not None:
            if self._due <= due:
                return
            self._timer.cancel()
        self._due = due
        self._timer = self._clock.call_later(delay, self._ring) if delay > 0 else self._clock.call_soon(self._ring)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        self._callback()
