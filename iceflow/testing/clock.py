"""Virtual time: a queue of callbacks, in which the clock jumps from each one to the next."""

import heapq
import itertools
from collections.abc import Callable

import msgspec


class VirtualTimer(msgspec.Struct, eq=False):
    """The handle of a scheduled callback."""

    callback: Callable[[], object] | None  # None once it has been cancelled

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """A clock whose time moves only while it is run. Callbacks that are due together run in the order given.

    `wall` is the Unix time at which the clock starts.
    """

    def __init__(self, wall: float = 1_800_000_000.0) -> None:
        self.time = 0.0
        self.wall_offset = wall
        self._queue: list[tuple[float, int, VirtualTimer, ProcessClock | None]] = []
        self._order = itertools.count()

    def now(self) -> float:
        """Return the seconds since the start. They never fall."""
        return self.time

    def wall(self) -> float:
        """Return the system clock, in Unix seconds."""
        return self.time + self.wall_offset

    def step_wall(self, seconds: float) -> None:
        """Set the system clock forward or, if `seconds` is negative, back. No time passes."""
        self.wall_offset += seconds

    def call_soon(self, callback: Callable[[], object]) -> VirtualTimer:
        return self.call_later(0, callback)

    def call_later(
        self, delay: float, callback: Callable[[], object], owner: "ProcessClock | None" = None
    ) -> VirtualTimer:
        """Schedule a callback. With an `owner`, it is dropped if that process has died by then."""
        timer = VirtualTimer(callback)
        heapq.heappush(self._queue, (self.time + max(delay, 0), next(self._order), timer, owner))
        return timer

    def run_until(self, condition: Callable[[], object], limit: float = 60.0) -> bool:
        """Run until `condition()` holds, for at most `limit` seconds. Return whether it holds."""
        end = self.time + limit
        queue = self._queue
        while not condition():
            if not queue or queue[0][0] > end:
                self.time = end
                return False
            self.time, _, timer, owner = heapq.heappop(queue)
            if timer.callback is not None and (owner is None or owner.alive):
                timer.callback()
        return True

    def run(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds)


class ProcessClock:
    """One process's view of the virtual clock. Once the process is not `alive`, none of its callbacks runs."""

    def __init__(self, clock: VirtualClock, skew: float = 0.0) -> None:
        self.alive = True
        self.skew = skew  # of its wall clock, in seconds
        self._clock = clock

    def now(self) -> float:
        return self._clock.time

    def wall(self) -> float:
        return self._clock.wall() + self.skew

    def call_soon(self, callback: Callable[[], object]) -> VirtualTimer:
        return self._clock.call_later(0, callback, self)

    def call_later(self, delay: float, callback: Callable[[], object]) -> VirtualTimer:
        return self._clock.call_later(delay, callback, self)
