"""Fetching segmented objects from one producer, under congestion control."""

from collections import deque
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from iceflow.net.ask import is_own_turn
from iceflow.net.clock import Alarm
from iceflow.net.endpoint import Endpoint, Failure, Pending
from iceflow.net.name import Name, segment
from iceflow.net.packet import Data

_FIRST_WINDOW = 16.0
_LEAST_WINDOW = 2.0
_MOST_WINDOW = 256.0  # Interests in flight; full: nothing more is asked for until one resolves
_DECREASE = 0.7
_LEAST_TIMEOUT = 0.2
_MOST_TIMEOUT = 2.0
_LONGEST_PAUSE = 0.5


class _Object:
    __slots__ = ("digest", "done", "losses", "missing", "name", "parts", "suspicious")

    def __init__(self, name: Name, segments: int, digest: bytes, done: Callable[[bytes], None]) -> None:
        self.name = name
        self.digest = digest
        self.done = done
        self.parts = [b""] * segments
        self.missing = segments
        self.suspicious = False
        self.losses: dict[int, int] = {}  # by segment


class _Flight(NamedTuple):
    pending: Pending
    sent: float


class Fetcher:
    """Fetches objects in the order given, and never gives up. Only content with the promised digest is delivered.

    The number of Interests in flight grows additively, and shrinks multiplicatively, once a round trip, on a loss or
    a congestion mark. An overdue Interest is lost if a later one has been answered. Plain silence may be a process that
    has stalled, so it gets one Interest sent again as a probe, and the rest only once that has been answered.
    """

    def __init__(self, endpoint: Endpoint, hint: Callable[[], Name | None]) -> None:
        self.round_trip = 0.0  # smoothed, in seconds
        self.retries = 0
        self.trouble: Failure | None = None  # why the last Interest failed, if none has succeeded since
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._hint = hint
        self._queue: deque[tuple[_Object, int, bool]] = deque()  # object, segment, whether it was asked before
        self._flying: dict[tuple[_Object, int], _Flight] = {}  # oldest first
        self._window = _FIRST_WINDOW
        self._threshold = _MOST_WINDOW
        self._variation = 0.0
        self._timeout = 0.5
        self._decreased_at = -1.0
        self._answered = -1.0  # when the latest Interest that was surely answered had been sent
        self._heard_at = -1.0
        self._probed_at = -1.0
        self._overdue = Alarm(self._clock, self._look_for_losses)
        self._pause = 0.0
        self._paused = False
        self._resume = Alarm(self._clock, self._unpause)

    def fetch(self, name: Name, segments: int, digest: bytes, done: Callable[[bytes], None]) -> None:
        self._enqueue(_Object(name, segments, digest, done))

    def clear(self) -> None:
        """Forget all that was asked for."""
        self._queue.clear()
        self._resume.cancel()
        self._paused = False
        self._overdue.cancel()
        for flight in self._flying.values():
            flight.pending.cancel()
        self._flying.clear()

    def _enqueue(self, wanted: _Object) -> None:
        self._queue.extend((wanted, n, False) for n in range(len(wanted.parts)))
        self._pump()

    def _unpause(self) -> None:
        self._paused = False
        self._pump()

    def _back_off(self) -> None:
        if not self._paused:
            self._paused = True
            self._pause = min(max(self._pause * 2, 0.005), _LONGEST_PAUSE)
            self._resume.within(self._pause)

    def _pump(self) -> None:
        while self._queue and len(self._flying) < self._window and not self._paused:
            self._send(*self._queue.popleft())

    def _send(self, wanted: _Object, number: int, repeated: bool) -> None:
        now = self._clock.now()
        pending = self._endpoint.express(
            wanted.name + segment(number),
            partial(self._received, wanted, number, now, repeated),
            partial(self._failed, wanted, number, now),
            lifetime=_MOST_TIMEOUT,
            hint=self._hint(),
            past_caches=wanted.suspicious or is_own_turn(wanted.losses.get(number, 0)),
        )
        self._flying[wanted, number] = _Flight(pending, now)
        self._overdue.within(self._timeout)

    def _look_for_losses(self) -> None:
        now, timeout = self._clock.now(), self._timeout
        quiet = now - self._heard_at >= timeout / 4
        for (wanted, number), (pending, sent) in list(self._flying.items()):
            if sent + timeout > now:
                self._overdue.within(max(sent + timeout - now, 0.001))
                break
            if sent < self._answered or (quiet and sent < self._probed_at < self._heard_at):
                pending.cancel()
                self._lose(wanted, number, sent, "timeout")
                continue
            if quiet and now - self._probed_at >= timeout:
                pending.cancel()
                self._lose(wanted, number, sent, "timeout")
                self._send(*self._queue.popleft())
                self._probed_at = now
            self._overdue.within(timeout / 4)
            break
        self._pump()

    def _received(self, wanted: _Object, number: int, sent: float, repeated: bool, data: Data) -> None:
        del self._flying[wanted, number]
        self.trouble = None
        self._heard_at = self._clock.now()
        if not repeated:  # else it is not known which Interest was answered
            self._answered = max(self._answered, sent)
            self._measure(self._heard_at - sent)
        if data.congested:
            self._decrease(sent)
        elif self._window < _MOST_WINDOW:
            self._window += 1 if self._window < self._threshold else 1 / self._window
        wanted.parts[number] = data.content
        wanted.missing -= 1
        if not wanted.missing:
            self._complete(wanted)
        self._pump()

    def _complete(self, wanted: _Object) -> None:
        content = b"".join(wanted.parts)
        wanted.parts = [b""] * len(wanted.parts)
        if sha256(content).digest() == wanted.digest:
            self._pause = 0.0
            wanted.done(content)
            return
        self._endpoint.drops.count("bad digest", wanted.name, "a segment was altered; fetching it past the caches")
        wanted.missing = len(wanted.parts)
        wanted.suspicious = True
        self._back_off()
        self._enqueue(wanted)

    def _failed(self, wanted: _Object, number: int, sent: float, why: Failure) -> None:
        self._lose(wanted, number, sent, why)
        self._pump()

    def _lose(self, wanted: _Object, number: int, sent: float, why: Failure) -> None:
        del self._flying[wanted, number]
        self._queue.appendleft((wanted, number, True))
        wanted.losses[number] = wanted.losses.get(number, 0) + 1
        self.retries += 1
        self.trouble = why
        if self._decrease(sent) and why == "timeout":
            self._timeout = min(self._timeout * 2, _MOST_TIMEOUT)
        if why not in ("timeout", "reconnected"):
            self._back_off()

    def _decrease(self, sent: float) -> bool:
        if sent < self._decreased_at:
            return False
        self._decreased_at = self._clock.now()
        self._window = self._threshold = max(self._window * _DECREASE, _LEAST_WINDOW)
        return True

    def _measure(self, sample: float) -> None:
        if self.round_trip:
            self._variation += (abs(sample - self.round_trip) - self._variation) / 4
            self.round_trip += (sample - self.round_trip) / 8
        else:
            self.round_trip, self._variation = sample, sample / 2
        self._timeout = min(self.round_trip + max(4 * self._variation, _LEAST_TIMEOUT), _MOST_TIMEOUT)
