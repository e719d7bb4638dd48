"""How many Interests a fetcher may have in flight."""

import math

_FIRST = 16.0
_LEAST = 2.0
_MOST = 256.0
_DECREASE = 0.7
_QUEUED_SEGMENTS = 16  # of its own that a fetcher may keep waiting in queues
_QUEUED_SECONDS = 0.025  # a shorter wait is never too long: busy hosts cause as much
_TOLERATED_LOSS = 0.15  # of segments, which are six IP packets each
_LOSS_MEMORY = 32  # segments
_MEMORY_SECONDS = 30.0  # for the shortest round trip, which rises when the path changes


class Congestion:
    """A window that doubles each round trip at first, then grows by one, and shrinks at most once a round trip.

    A congestion mark, a Nack, lasting silence and a long queue each shrink it by a fixed factor. A loss takes only the
    share of the window that is queueing, so a link that loses packets while it is idle stays in use. Loss beyond the
    tolerated share counts in any case, as a policer or a very short queue drops without delaying.

    A queue is the shortest round trip of a round, less the path's own. If shrinking does not shorten the round trip,
    the delay is another flow's, or a cache gave a false idea of the path, and it counts as the path's from then on.
    """

    def __init__(self) -> None:
        self.window = _FIRST
        self._threshold = _MOST
        self._shrunk_at = -math.inf
        self._loss = 0.0  # the recent share of segments
        self._path = math.inf  # the round trip above which there is a queue that this window can shorten
        self._shortest = self._shortest_before = math.inf  # in this period of memory, and in the one before
        self._period_began = self._round_began = -math.inf
        self._round_trip = math.inf  # the shortest in this round
        self._round_lost = False
        self._round_flight = 0
        self._draining = 0  # rounds until it is known whether shrinking has shortened the queue
        self._peak = 0.0

    def answered(self, sent: float, now: float, flight: int, round_trip: float | None) -> None:
        """One of `flight` Interests was answered. `round_trip` is the smoothed one, or None if this was a repeat."""
        self._loss -= self._loss / _LOSS_MEMORY
        self._round_flight = max(self._round_flight, flight)
        if round_trip is not None:
            self._round_trip = min(self._round_trip, now - sent)
            self._path = min(self._path, now - sent)
        if 2 * self._round_flight >= self.window and sent >= self._shrunk_at and not self._too_long(now - sent, flight):
            self.window = min(self.window + (1 if self.window < self._threshold else 1 / self.window), _MOST)
        if round_trip is not None and sent >= self._round_began:
            self._end_round(now, round_trip)

    def lost(self, sent: float) -> None:
        """An Interest was passed over: later ones were answered."""
        self._loss += (1 - self._loss) / _LOSS_MEMORY
        self._round_lost |= sent >= self._shrunk_at

    def congested(self, sent: float, now: float) -> None:
        if sent >= self._shrunk_at:
            self._shrink(_DECREASE, now)

    def silent(self, now: float) -> None:
        """Probes go unanswered. Once they are, the window doubles its way back to near where it was."""
        self._threshold = max(self._threshold if self.window <= _LEAST else self.window * _DECREASE, _LEAST)
        self.window, self._shrunk_at = _LEAST, now

    def _too_long(self, round_trip: float, flight: float) -> bool:
        waited = round_trip - self._path
        return waited > _QUEUED_SECONDS and flight * waited > _QUEUED_SEGMENTS * round_trip

    def _end_round(self, now: float, smoothed: float) -> None:
        round_trip, flight = self._round_trip, min(self._round_flight, self.window)
        if now - self._period_began > _MEMORY_SECONDS:
            self._period_began, self._shortest_before, self._shortest = now, self._shortest, math.inf
        self._shortest = min(self._shortest, max(round_trip, 0.9 * smoothed))  # a few answers from a cache do not count
        if self._draining == 2:  # this round's Interests were sent before the window shrank
            self._peak = smoothed
        elif self._draining == 1 and round_trip > 0.95 * self._peak:
            self._path = round_trip
        self._draining = max(self._draining - 1, 0)
        if not self._draining and self._too_long(round_trip, flight):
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
        self.window = self._threshold = max(self.window * factor, _LEAST)
