"""The clock that protocol code is given, so that a simulation can run the same code on virtual time."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol


class TimerHandle(Protocol):
    """A scheduled callback."""

    def cancel(self) -> None: ...


class Clock(Protocol):
    """Tells the time and schedules callbacks. They run one at a time, and those of `call_soon` run in order."""

    def now(self) -> float:
        """Return seconds since an arbitrary origin. The value never falls, and may be read from any thread."""

    def wall(self) -> float:
        """Return Unix time in seconds. It may jump in either direction."""

    def call_soon(self, callback: Callable[[], object]) -> TimerHandle: ...

    def call_later(self, delay: float, callback: Callable[[], object]) -> TimerHandle: ...


class LoopClock:
    """The real `Clock`, on the running asyncio loop."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = time.monotonic
        self.wall: Callable[[], float] = time.time
        self.call_soon: Callable[..., TimerHandle] = loop.call_soon
        self.call_later: Callable[..., TimerHandle] = loop.call_later


class Alarm:
    """A timer for one callback. If it is set several times before it fires, it fires once, at the earliest time."""

    def __init__(self, clock: Clock, callback: Callable[[], object]) -> None:
        self._clock = clock
        self._callback = callback
        self._timer: TimerHandle | None = None
        self._due = 0.0

    def within(self, delay: float) -> None:
        """Make sure that the callback runs within `delay` seconds."""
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
