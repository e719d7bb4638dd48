"""Congestion control, which limits how many Interests a fetcher has in flight.

One Interest brings one Data packet, so in NDN the receiver runs the congestion window that a TCP sender would.
"""

import math

_FIRST_WINDOW = 16.0
_MIN_WINDOW = 2.0
_MAX_WINDOW = 256.0
_DECREASE = 0.7
_QUEUED_SEGMENTS = 16  # how many of its segments a fetcher may keep waiting in queues
_QUEUED_SECONDS = 0.025  # a shorter delay is never blamed on queues, since a busy host causes as much
_TOLERATED_LOSS = 0.15  # a share of segments; each is six IP packets, so they are lost more often
_LOSS_MEMORY = 32  # the number of segments over which the loss rate is averaged
_MEMORY_SECONDS = 30.0  # how long the shortest round trip is remembered; it rises if the path changes


class CongestionWindow:
    """A window that at first doubles every round trip, later grows by one, and shrinks at most once a round trip.

    A congestion mark, a Nack, lasting silence and a long queue each shrink it by a fixed factor. A loss shrinks it only
    by the share that is waiting in queues, so that a lossy but idle link stays in use. Loss above the tolerated rate
    always shrinks it, since a rate limiter or a very short queue drops packets without delaying them.

    Time is divided into rounds of one round trip. The queueing delay is a round's shortest round trip minus the base
    round trip of the path. If shrinking the window does not reduce that delay, then another flow causes it, or answers
    from a cache made the path look shorter than it is. The delay then becomes part of the base round trip.
    """

    def __init__(self) -> None:
        self.window = _FIRST_WINDOW
        self._threshold = _MAX_WINDOW  # the window doubles up to this size
        self._shrunk_at = -math.inf
        self._loss = 0.0  # the recent share of lost segments
        self._base_round_trip = math.inf  # any delay above this is a queue that a smaller window would shorten
        # Round trips in this period of _MEMORY_SECONDS, and in the last.
        self._shortest = self._shortest_before = math.inf
        self._period_began = self._round_began = -math.inf
        self._round_trip = math.inf  # the shortest in this round
        self._round_lost = False
        self._round_flight = 0  # the most Interests in flight in this round
        self._draining = 0  # rounds until it is known whether shrinking has shortened the queue
        self._peak = 0.0  # the smoothed round trip before the shrinking took effect

    def answered(self, sent: float, now: float, flight: int, round_trip: float | None) -> None:
        """Note an answer while `flight` Interests were out. `round_trip` is the smoothed time, or None for a retry."""
        self._loss -= self._loss / _LOSS_MEMORY
        self._round_flight = max(self._round_flight, flight)
        if round_trip is not None:
            self._round_trip = min(self._round_trip, now - sent)
            self._base_round_trip = min(self._base_round_trip, now - sent)
        window_is_used = 2 * self._round_flight >= self.window
        if window_is_used and sent >= self._shrunk_at and not self._is_queue_too_long(now - sent, flight):
            self.window = min(self.window + (1 if self.window < self._threshold else 1 / self.window), _MAX_WINDOW)
        if round_trip is not None and sent >= self._round_began:
            self._end_round(now, round_trip)

    def lost(self, sent: float) -> None:
        """Note that an Interest was lost, as shown by the answers to later ones."""
        self._loss += (1 - self._loss) / _LOSS_MEMORY
        self._round_lost |= sent >= self._shrunk_at

    def congested(self, sent: float, now: float) -> None:
        if sent >= self._shrunk_at:
            self._shrink(_DECREASE, now)

    def silent(self, now: float) -> None:
        """Note that probes go unanswered. When answers resume, the window doubles back to near its earlier size."""
        self._threshold = max(self._threshold if self.window <= _MIN_WINDOW else self.window * _DECREASE, _MIN_WINDOW)
        self.window, self._shrunk_at = _MIN_WINDOW, now

    def _is_queue_too_long(self, round_trip: float, flight: float) -> bool:
        waited = round_trip - self._base_round_trip
        return waited > _QUEUED_SECONDS and flight * waited > _QUEUED_SEGMENTS * round_trip

    def _end_round(self, now: float, smoothed: float) -> None:
        round_trip, flight = self._round_trip, min(self._round_flight, self.window)
        if now - self._period_began > _MEMORY_SECONDS:
            self._period_began, self._shortest_before, self._shortest = now, self._shortest, math.inf
        self._shortest = min(self._shortest, max(round_trip, 0.9 * smoothed))  # a few answers from a cache do not count
        if self._draining == 2:  # this round's Interests were sent before the window shrank
            self._peak = smoothed
        elif self._draining == 1 and round_trip > 0.95 * self._peak:
            self._base_round_trip = round_trip
        self._draining = max(self._draining - 1, 0)
        if not self._draining and self._is_queue_too_long(round_trip, flight):
            self.window, self._draining = flight, 2
            self._shrink(_DECREASE, now)
        elif self._round_lost:
            unqueued = min(self._shortest, self._shortest_before) / round_trip if round_trip else 1.0
            factor = min(unqueued if unqueued < 0.9 else 1.0, 1 + _TOLERATED_LOSS - self._loss)
            if factor < 1:
                self._shrink(max(factor, _DECREASE), now)
        self._round_began, self._round_trip, self._round_lost, self._round_flight = now, math.inf, False, 0

    def _shrink(self, factor: float, now: float) -> None:
        self._shrunk_at, self._round_lost = now, False
        self.window = self._threshold = max(self.window * factor, _MIN_WINDOW)
