"""Virtual time."""

import heapq


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class VirtualClock:
    """A `Clock` whose time moves only when it is run. Callbacks due at one time run in the order given."""

    def __init__(self, wall=1_800_000_000.0):
        self.time = 0.0
        self.wall_offset = wall
        self._queue = []
        self._count = 0

    def now(self):
        return self.time

    def wall(self):
        return self.time + self.wall_offset

    def call_soon(self, callback):
        return self.call_later(0, callback)

    def call_later(self, delay, callback, owner=None):
        """The callback is dropped if by then it has an `owner` that is not `alive`."""
        timer = Timer(callback)
        self._count += 1
        heapq.heappush(self._queue, (self.time + max(delay, 0), self._count, timer, owner))
        return timer

    def run_until(self, condition, limit=60.0):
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

    def run(self, seconds):
        self.run_until(lambda: False, seconds)
