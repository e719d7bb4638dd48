"""Fetches large objects from one producer, segment by segment, under congestion control.

The segments are not signed. The caller knows each object's digest from a signed manifest.
"""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import msgspec

from iceflow.net.clock import Alarm
from iceflow.net.fetching.congestion import CongestionWindow
from iceflow.net.fetching.packets import should_bypass_caches
from iceflow.net.packets.name import Name, segment
from iceflow.net.packets.packet import Data
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending

_LIFETIME = 2.0
_FIRST_TIMEOUT = 0.5
_LEAST_REORDERING = 0.01  # an overtaken Interest is lost no sooner than this long after its round trip
_LEAST_SILENCE = 0.1  # the same for an Interest that has not been overtaken
_LONGEST_PROBE = 0.6  # the longest time between probes, unless the round trip is longer
_LONGEST_PAUSE = 0.5


class _WantedObject(msgspec.Struct, eq=False):
    """An object that is being fetched, and the segments that have arrived."""

    name: Name
    digest: bytes
    done: Callable[[bytes], None]
    parts: list[bytes]  # one for each segment; empty until it has arrived
    missing: int
    distrusts_caches: bool = False
    losses: dict[int, int] = {}  # how often each segment has been lost


class _Attempt(Enum):
    """Why an Interest was sent. This decides what its answer says about the round trip."""

    FIRST = auto()
    REPAIR = auto()  # the previous Interest was overtaken, so an answer almost surely belongs to this one
    REPEAT = auto()  # the previous Interest may still be answered


class _InFlight(NamedTuple):
    """An Interest for a segment, and the time at which it was sent."""

    pending: Pending
    sent: float


class ObjectFetcher:
    """Fetches objects in the order given, and never gives up. It delivers only content with the expected digest.

    An Interest is *overtaken* when a later one has been answered, and then counts as lost once it is slightly overdue.
    Complete silence may only mean that the producer has stalled. So after a longer timeout the fetcher repeats one
    Interest as a probe, and repeats the others only when the probe has been answered.
    """

    def __init__(self, endpoint: Endpoint, hint: Callable[[], Name | None]) -> None:
        self.round_trip = 0.0  # smoothed, in seconds
        self.retries = 0
        self.trouble: Failure | None = None  # why the last Interest failed, if none has succeeded since
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._hint = hint
        self._queue: deque[tuple[_WantedObject, int, _Attempt]] = deque()  # with segment numbers
        self._in_flight: dict[tuple[_WantedObject, int], _InFlight] = {}  # oldest first
        self._congestion = CongestionWindow()
        self._variation = 0.0
        self._timeout = _FIRST_TIMEOUT
        self._probes = 0  # probes sent since the last answer
        self._newest_answered = -1.0  # the send time of the newest Interest that has certainly been answered
        self._heard_at = -1.0
        self._probed_at = -1.0
        self._overdue = Alarm(self._clock, self._look_for_losses)
        self._pause = 0.0
        self._paused = False
        self._resume = Alarm(self._clock, self._unpause)

    def fetch(self, name: Name, segments: int, digest: bytes, done: Callable[[bytes], None]) -> None:
        self._enqueue(_WantedObject(name, digest, done, [b""] * segments, missing=segments))

    def clear(self) -> None:
        """Cancel all fetches."""
        self._queue.clear()
        self._resume.cancel()
        self._paused = False
        self._overdue.cancel()
        for flight in self._in_flight.values():
            flight.pending.cancel()
        self._in_flight.clear()

    def _enqueue(self, wanted: _WantedObject) -> None:
        self._queue.extend((wanted, n, _Attempt.FIRST) for n in range(len(wanted.parts)))
        self._fill_window()

    def _unpause(self) -> None:
        self._paused = False
        self._fill_window()

    def _back_off(self) -> None:
        if not self._paused:
            self._paused = True
            self._pause = min(max(self._pause * 2, 0.005), _LONGEST_PAUSE)
            self._resume.within(self._pause)

    def _fill_window(self) -> None:
        while self._queue and len(self._in_flight) < self._congestion.window and not self._paused:
            self._send(*self._queue.popleft())

    def _send(self, wanted: _WantedObject, number: int, attempt: _Attempt) -> None:
        now = self._clock.now()
        pending = self._endpoint.express(
            wanted.name + segment(number),
            partial(self._received, wanted, number, now, attempt),
            partial(self._failed, wanted, number, now),
            lifetime=_LIFETIME,
            hint=self._hint(),
            bypass_caches=wanted.distrusts_caches or should_bypass_caches(wanted.losses.get(number, 0)),
        )
        self._in_flight[wanted, number] = _InFlight(pending, now)
        self._overdue.within(self._timeout)

    def _look_for_losses(self) -> None:
        now = self._clock.now()
        reordering_timeout = self.round_trip + max(2 * self._variation, self.round_trip / 4, _LEAST_REORDERING)
        timeout = max(min(self._timeout * 2 ** min(self._probes, 8), _LONGEST_PROBE), self._timeout)
        quiet = now - self._heard_at >= timeout / 4
        for (wanted, number), (pending, sent) in list(self._in_flight.items()):
            overtaken = sent < self._newest_answered
            due = sent + (reordering_timeout if overtaken else timeout)
            if due > now:
                self._overdue.within(max(due - now, 0.001))
                break
            probe_was_answered = sent < self._probed_at < self._heard_at
            if overtaken or (quiet and probe_was_answered):
                pending.cancel()
                self._congestion.lost(sent)
                self._requeue(wanted, number, "timeout", _Attempt.REPAIR if overtaken else _Attempt.REPEAT)
                continue
            if quiet and now - self._probed_at >= timeout:
                pending.cancel()
                self._requeue(wanted, number, "timeout", _Attempt.REPEAT)
                self._send(*self._queue.popleft())
                self._probed_at = now
                self._probes += 1
                if self._probes > 2:
                    self._congestion.silent(now)
            self._overdue.within(timeout / 4)
            break
        self._fill_window()

    def _received(self, wanted: _WantedObject, number: int, sent: float, attempt: _Attempt, data: Data) -> None:
        now, flight = self._clock.now(), len(self._in_flight)
        del self._in_flight[wanted, number]
        self.trouble, self._heard_at, self._probes = None, now, 0
        if attempt is _Attempt.FIRST:
            self._measure(now - sent)
        if attempt is _Attempt.FIRST or (attempt is _Attempt.REPAIR and now - sent > self.round_trip / 2):
            self._newest_answered = max(self._newest_answered, sent)
        if data.congested:
            self._congestion.congested(sent, now)
        self._congestion.answered(sent, now, flight, self.round_trip if attempt is _Attempt.FIRST else None)
        if self._in_flight and next(iter(self._in_flight.values())).sent < self._newest_answered:
            self._overdue.within(_LEAST_REORDERING / 2)
        wanted.parts[number] = data.content
        wanted.missing -= 1
        if not wanted.missing:
            self._complete(wanted)
        self._fill_window()

    def _complete(self, wanted: _WantedObject) -> None:
        content = b"".join(wanted.parts)
        wanted.parts = [b""] * len(wanted.parts)
        if sha256(content).digest() == wanted.digest:
            self._pause = 0.0
            wanted.done(content)
            return
        self._endpoint.drops.count("bad digest", wanted.name, "a segment was altered; fetching it past the caches")
        wanted.missing = len(wanted.parts)
        wanted.distrusts_caches = True
        self._back_off()
        self._enqueue(wanted)

    def _failed(self, wanted: _WantedObject, number: int, sent: float, why: Failure) -> None:
        self._requeue(wanted, number, why, _Attempt.REPEAT)
        self._congestion.congested(sent, self._clock.now())
        if why not in ("timeout", "reconnected"):
            self._back_off()
        self._fill_window()

    def _requeue(self, wanted: _WantedObject, number: int, why: Failure, attempt: _Attempt) -> None:
        del self._in_flight[wanted, number]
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
