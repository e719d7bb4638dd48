"""The stand-ins, on virtual time, for an instance's worker thread and for the event loop of its `async` callbacks."""

import asyncio
import selectors
from collections import deque
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, TypeVar

from iceflow.model.errors import IceFlowError
from iceflow.net.clock import Clock
from iceflow.runtime.actors import settings
from iceflow.runtime.calls.pool import Background, CallLimits
from iceflow.runtime.diagnostics.stacks import UserCall, fused_step_of_caller
from iceflow.runtime.diagnostics.watchdog import STALLED_SECONDS
from iceflow.testing.background import ENDLESS_WAIT, VirtualBackground

T = TypeVar("T")

_LONGEST_SLEEP_SECONDS = 1e7  # beyond this a float is coarser than asyncio's timers, and they would never be due


class Killed(BaseException):
    """Unwinds the job during which its process was killed."""


class _SkippingSelector(selectors.SelectSelector):
    """Returns at once from every wait, and adds the time that it should have waited to `elapsed`."""

    elapsed = 0.0
    longest = (0.0, 0.0)  # the length of the longest single wait, and when it began

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or self.elapsed > _LONGEST_SLEEP_SECONDS:
            raise IceFlowError(ENDLESS_WAIT)
        self.longest = max(self.longest, (timeout, self.elapsed))
        self.elapsed += timeout
        return []


class _SkippingLoop(asyncio.SelectorEventLoop):
    """An event loop that never waits: its time jumps to the next timer."""

    def __init__(self) -> None:
        self.waits = _SkippingSelector()
        super().__init__(self.waits)

    def time(self) -> float:
        return self.waits.elapsed

    def complete(self, result: Awaitable[T]) -> T:
        """Await `result`, starting at time 0. This works inside another loop too, as in a notebook or an async test."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        self.waits.elapsed, self.waits.longest = 0.0, (0.0, 0.0)
        task = asyncio.ensure_future(result, loop=self)
        try:
            return self.run_until_complete(task)
        finally:
            if task.cancel():
                self.stop()
                self.waits.elapsed = 0.0
                self.run_forever()  # one pass, which unwinds the cancelled task
            asyncio._set_running_loop(outer)

    def __del__(self, *_: object) -> None:
        self.close()


_shared_loop = cache(_SkippingLoop)


class VirtualWorker:
    """A `Worker` without a thread. A job runs in one instant, with a pause of `duration()` before it and after it.

    The time that the job's `async` callbacks sleep is added to the pause after it. During a job, the flow's code sees
    the `setting_values` of the worker's node.
    """

    fatal: tuple[type[BaseException], ...] = (KeyboardInterrupt,)  # these end the simulation, not just the job

    def __init__(
        self, clock: Clock, duration: Callable[[], float], setting_values: dict[str, Any] | None = None
    ) -> None:
        self._clock = clock
        self._setting_values = {} if setting_values is None else setting_values
        self._duration = duration
        self._jobs: deque[tuple[Callable[[], Any], Callable[[Any], None], Callable[[BaseException], None]]] = deque()
        self._slept = 0.0
        self._long_sleeps: list[tuple[float, float, UserCall]] = []  # the start and the end of each, in this job

    def submit(self, job: Callable[[], T], done: Callable[[T], None], failed: Callable[[BaseException], None]) -> None:
        self._jobs.append((job, done, failed))
        if len(self._jobs) == 1:
            self._clock.call_later(self._delay(), self._run)

    def wait_for(self, result: Awaitable[T]) -> T:
        loop = _shared_loop()
        try:
            return loop.complete(result)
        finally:
            seconds, offset = loop.waits.longest
            if seconds >= STALLED_SECONDS:
                start = self._clock.now() + self._slept + offset
                self._long_sleeps.append((start, start + seconds, UserCall(start, fused_step_of_caller())))
            self._slept += loop.time()

    def start_background(self, limits: CallLimits) -> Background:
        return VirtualBackground(limits, lambda: self._clock.now() + self._slept, self._sleep)

    def find_call(self) -> UserCall | None:
        """Return the user's call that is asleep at this moment, for the watchdog.

        There is no stack to look at, since a job returns before its time passes. So `wait_for` notes long sleeps.
        """
        return next((call for start, end, call in self._long_sleeps if start <= self._clock.now() < end), None)

    def close(self) -> None:
        pass

    def _sleep(self, seconds: float) -> None:
        self._slept += seconds

    def _delay(self) -> float:
        return self._duration()

    def _run(self) -> None:
        job, done, failed = self._jobs[0]
        self._slept, self._long_sleeps = 0.0, []
        try:
            with settings.using(self._setting_values):
                outcome = partial(done, job())
        except Killed:
            return
        except self.fatal:
            raise
        except BaseException as error:
            outcome = partial(failed, error)
        self._clock.call_later(self._duration() + self._slept, partial(self._end, outcome))

    def _end(self, outcome: Callable[[], None]) -> None:
        self._jobs.popleft()
        if self._jobs:
            self._clock.call_later(self._delay(), self._run)
        outcome()
