"""What one simulated process has in place of an event loop, threads and files."""

import asyncio
import selectors
from collections import deque
from functools import cache, partial

from iceflow.store import Batch, MemoryStore


class Killed(BaseException):
    """Unwinds the job during which its process was killed."""


class Violation(AssertionError):
    """An invariant does not hold."""


class ProcessClock:
    """One process's view of the virtual clock. Once it is not `alive`, nothing that it has planned happens."""

    def __init__(self, clock, skew=0.0):
        self.alive = True
        self.skew = skew  # of its wall clock, in seconds
        self.now = clock.now
        self._clock = clock

    def wall(self):
        return self._clock.wall() + self.skew

    def call_soon(self, callback):
        return self._clock.call_later(0, callback, self)

    def call_later(self, delay, callback):
        return self._clock.call_later(delay, callback, self)


class _HastyLoop(asyncio.SelectorEventLoop):
    """An event loop that never waits: its time jumps to the next timer."""

    def __init__(self):
        self.elapsed = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def time(self):
        return self.elapsed

    def _skip(self, timeout):
        assert timeout is not None, "an async callback waits for something outside the simulation"
        self.elapsed += timeout
        return []


_hasty_loop = cache(_HastyLoop)


class SimWorker:
    """A `Worker`. A job runs in one instant, with a pause from `duration()` before it and another after it.

    The time that its `async` callbacks sleep is added to the second pause.
    """

    def __init__(self, clock, duration):
        self._clock = clock
        self._duration = duration
        self._jobs = deque()
        self._slept = 0.0

    def submit(self, job, done, failed):
        self._jobs.append((job, done, failed))
        if len(self._jobs) == 1:
            self._clock.call_later(self._duration(), self._run)

    def wait_for(self, result):
        loop = _hasty_loop()
        loop.elapsed = 0.0
        try:
            return loop.run_until_complete(result)
        finally:
            self._slept += loop.elapsed

    def close(self):
        pass

    def _run(self):
        job, done, failed = self._jobs[0]
        self._slept = 0.0
        try:
            outcome = partial(done, job())
        except Killed:
            return
        except (Violation, KeyboardInterrupt):
            raise
        except BaseException as error:
            outcome = partial(failed, error)
        self._clock.call_later(self._duration() + self._slept, partial(self._end, outcome))

    def _end(self, outcome):
        self._jobs.popleft()
        if self._jobs:
            self._clock.call_later(self._duration(), self._run)
        outcome()


class OpenStore:
    """A process's handle on a `MemoryStore` that outlives it. `commit` does the committing, and may kill."""

    def __init__(self, disk, commit):
        self.get, self.scan, self.close = disk.get, disk.scan, disk.close
        self.commit = commit


def copy_of(disk):
    """A backup of a store."""
    batch, backup = Batch(), MemoryStore()
    for key, value in disk.scan(b""):
        batch.put(key, value)
    backup.commit(batch)
    return backup
