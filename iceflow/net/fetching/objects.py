"""Fetching segmented objects from one producer, under congestion control."""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from iceflow.net.clock import Alarm
from iceflow.net.fetching.congestion import Congestion
from iceflow.net.fetching.packets import is_own_turn
from iceflow.net.packets.name import Name, segment
from iceflow.net.packets.packet import Data
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending

_LIFETIME = 2.0
_FIRST_TIMEOUT = 0.5
_LEAST_REORDERING = 0.01  # seconds beyond the round trip, for an Interest that a later one has overtaken
_LEAST_SILENCE = 0.1  # and for one that none has
_LONGEST_PROBE = 0.6  # between probes, unless the round trip is longer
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


class _Attempt(Enum):
    FIRST = auto()
    REPAIR = auto()  # the Interest before was overtaken, so an answer is almost surely to this one
    REPEAT = auto()  # the Interest before may still be answered


class _Flight(NamedTuple):
    pending: Pending
    sent: float


class ObjectFetcher:
    """Fetches objects in the order given, and never gives up. Only content with the promised digest is delivered.

    `Congestion` bounds the Interests in flight. One is lost if a later one has been answered and it is a little
    overdue. Plain silence may be a process that has stalled, so after longer it gets one Interest sent again as a
    probe, and the rest only once that has been answered.
    """

    def __init__(self, endpoint: Endpoint, hint: Callable[[], Name | None]) -> None:
        self.round_trip = 0.0  # smoothed, in seconds
        self.retries = 0
        self.trouble: Failure | None = None  # why the last Interest failed, if none has succeeded since
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._hint = hint
        self._queue: deque[tuple[_Object, int, _Attempt]] = deque()  # object, segment
        self._flying: dict[tuple[_Object, int], _Flight] = {}  # oldest first
        self._congestion = Congestion()
        self._variation = 0.0
        self._timeout = _FIRST_TIMEOUT
        self._probes = 0  # since anything was heard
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
        self._queue.extend((wanted, n, _Attempt.FIRST) for n in range(len(wanted.parts)))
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
        while self._queue and len(self._flying) < self._congestion.window and not self._paused:
            self._send(*self._queue.popleft())

    def _send(self, wanted: _Object, number: int, attempt: _Attempt) -> None:
        now = self._clock.now()
        pending = self._endpoint.express(
            wanted.name + segment(number),
            partial(self._received, wanted, number, now, attempt),
            partial(self._failed, wanted, number, now),
            lifetime=_LIFETIME,
            hint=self._hint(),
            bypass_caches=wanted.suspicious or is_own_turn(wanted.losses.get(number, 0)),
        )
        self._flying[wanted, number] = _Flight(pending, now)
        self._overdue.within(self._timeout)

    def _look_for_losses(self) -> None:
        now = self._clock.now()
        patience = self.round_trip + max(2 * self._variation, self.round_trip / 4, _LEAST_REORDERING)
        timeout = max(min(self._timeout * 2 ** min(self._probes, 8), _LONGEST_PROBE), self._timeout)
        quiet = now - self._heard_at >= timeout / 4
        for (wanted, number), (pending, sent) in list(self._flying.items()):
            overtaken = sent < self._answered
            due = sent + (patience if overtaken else timeout)
            if due > now:
                self._overdue.within(max(due - now, 0.001))
                break
            if overtaken or (quiet and sent < self._probed_at < self._heard_at):
                pending.cancel()
                self._congestion.lost(sent)
                self._lose(wanted, number, "timeout", _Attempt.REPAIR if overtaken else _Attempt.REPEAT)
                continue
            if quiet and now - self._probed_at >= timeout:
                pending.cancel()
                self._lose(wanted, number, "timeout", _Attempt.REPEAT)
                self._send(*self._queue.popleft())
                self._probed_at = now
                self._probes += 1
                if self._probes > 2:
                    self._congestion.silent(now)
            self._overdue.within(timeout / 4)
            break
        self._pump()

    def _received(self, wanted: _Object, number: int, sent: float, attempt: _Attempt, data: Data) -> None:
        now, flight = self._clock.now(), len(self._flying)
        del self._flying[wanted, number]
        self.trouble, self._heard_at, self._probes = None, now, 0
        if attempt is _Attempt.FIRST:
            self._measure(now - sent)
        if attempt is _Attempt.FIRST or (attempt is _Attempt.REPAIR and now - sent > self.round_trip / 2):
            self._answered = max(self._answered, sent)
        if data.congested:
            self._congestion.congested(sent, now)
        self._congestion.answered(sent, now, flight, self.round_trip if attempt is _Attempt.FIRST else None)
        if self._flying and next(iter(self._flying.values())).sent < self._answered:
            self._overdue.within(_LEAST_REORDERING / 2)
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
        self._lose(wanted, number, why, _Attempt.REPEAT)
        self._congestion.congested(sent, self._clock.now())
        if why not in ("timeout", "reconnected"):
            self._back_off()
        self._pump()

    def _lose(self, wanted: _Object, number: int, why: Failure, attempt: _Attempt) -> None:
        del self._flying[wanted, number]
        self._queue.appendleft((wanted, number, attempt))
        wanted.losses[number] = wanted.losses.get(number, 0) + 1
        self.retries += 1
        self.trouble = why

    def _measure(self, sample: float) -> None:
        if self.round_trip:
            self._variation += (abs(sample - self.round_trip) - self._variation) / 4
            self.round_trip += (sample - self.round_trip) / 8
        else:
            self.round_trip, self._variation = sample, sample / 2
        self._timeout = min(self.round_trip + max(4 * self._variation, _LEAST_SILENCE), _LIFETIME)
