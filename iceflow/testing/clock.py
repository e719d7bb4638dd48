"""Virtual time."""

import heapq
from collections.abc import Callable


class VirtualTimer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """A `Clock` whose time moves only when it is run. Callbacks due at one time run in the order given.

    `wall` is the Unix time at which it starts.
    """

    def __init__(self, wall: float = 1_800_000_000.0) -> None:
        self.time = 0.0
        self.wall_offset = wall
        self._queue: list[tuple[float, int, VirtualTimer, ProcessClock | None]] = []
        self._count = 0

    def now(self) -> float:
        """Seconds since the start. Never falls."""
        return self.time

    def wall(self) -> float:
        """The system clock, in Unix seconds."""
        return self.time + self.wall_offset

    def step_wall(self, seconds: float) -> None:
        """Set the system clock forward or, if `seconds` is negative, back. No time passes."""
        self.wall_offset += seconds

    def call_soon(self, callback: Callable[[], object]) -> VirtualTimer:
        return self.call_later(0, callback)

    def call_later(
        self, delay: float, callback: Callable[[], object], owner: "ProcessClock | None" = None
    ) -> VirtualTimer:
        """The callback is dropped if by then it has an `owner` that is not `alive`."""
        timer = VirtualTimer(callback)
        self._count += 1
        heapq.heappush(self._queue, (self.time + max(delay, 0), self._count, timer, owner))
        return timer

    def run_until(self, condition: Callable[[], object], limit: float = 60.0) -> bool:
        """Run until `condition()` holds, for at most `limit` seconds. Returns whether it holds."""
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
    """One process's view of the virtual clock. Once it is not `alive`, nothing that it has planned happens."""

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
