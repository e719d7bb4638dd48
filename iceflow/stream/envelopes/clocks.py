"""Reading another node's clock, from stamps that ride in the envelopes which the two nodes exchange anyway.

As in NTP, a round trip bounds the offset between two clocks: a stamp cannot arrive before it was sent, in either
direction. The bounds are kept for the nodes' monotonic clocks, which nobody sets. Each stamp also says how the sender's
Unix time relates to its monotonic clock, so a step of either node's Unix time loses nothing that has been measured.
"""

import math
from collections import deque
from typing import NamedTuple

from iceflow.net.clock import Clock
from iceflow.stream.envelopes.format import ClockStamp

_STAMP_SECONDS = 0.25  # the least time between two stamps that have no special cause
_FIRST_STAMPS = 16  # these go with every envelope, since a node that is starting answers late
_WIDE_SECONDS = 0.05  # bounds that are further apart are worth a few envelopes of their own
_MOST_ANSWERS = 8
_DRIFT = 1e-4  # how much faster one clock may run than another
_STEP_SECONDS = 0.02  # a smaller change of a clock is not treated as a step
_STEPS_KEPT = 8


class _ClockOffset(NamedTuple):
    """How the peer's Unix time was set during an interval of this node's monotonic clock."""

    ahead: float  # of that monotonic clock
    since: float
    until: float


class PeerClock:
    """What this process knows of the clock of `node`. `process` tells this process from the node's earlier ones."""

    def __init__(self, clock: Clock, process: float, node: str) -> None:
        self.node = node
        self.is_known = False  # a round trip with the node's present process has been measured
        self.error = math.inf  # the most that `moment_of` was off by when the last stamp came, in seconds
        self._clock = clock
        self._process = process
        self._peer_process: float | None = None
        self._least, self._most = -math.inf, math.inf  # how far its monotonic clock is ahead of this one
        self._heard_at = 0.0
        self._answers = 0
        self._ahead, self._since = 0.0, -math.inf  # the present setting
        self._confirmed_at = 0.0
        self._earlier: deque[_ClockOffset] = deque(maxlen=_STEPS_KEPT)  # newest first
        self._stamps = 0
        self._due_at = -math.inf
        self._told = 0.0  # how far this node's Unix time was ahead of its monotonic clock, in the last stamp

    def stamp_next(self) -> None:
        self._due_at = -math.inf

    def take_stamp(self, *, rides: bool) -> ClockStamp | None:
        """Return a stamp to send now, if one is due. It `rides` if an envelope is leaving in any case."""
        wall, now = self._clock.wall(), self._clock.now()
        if rides and self._stamps < _FIRST_STAMPS:
            self._stamps += 1
        elif now < self._due_at and -_STEP_SECONDS < wall - now - self._told < _STEP_SECONDS:
            return None
        self._due_at, self._told = now + _STAMP_SECONDS, wall - now
        if self._peer_process is None:
            return ClockStamp(self._process, now, wall)
        least = self._least - _DRIFT * (now - self._heard_at)
        return ClockStamp(self._process, now, wall, self._peer_process, now + least)

    def hear(self, stamp: ClockStamp) -> bool:
        """Take a stamp that has just arrived. Return whether to answer it even if there is nothing else to send."""
        wall, now = self._clock.wall(), self._clock.now()
        is_new, is_echo = stamp.process != self._peer_process, stamp.heard_process == self._process
        least = stamp.now - now
        most = stamp.now - stamp.heard_now if is_echo and stamp.heard_now <= now else math.inf
        drift = _DRIFT * (now - self._heard_at)
        narrowed = max(least, self._least - drift), min(most, self._most + drift)
        if is_new or narrowed[0] > narrowed[1]:  # a host that is suspended stops its monotonic clock
            narrowed, self._answers, self._stamps = (least, most), 0, 0
        (self._least, self._most), self._peer_process, self._heard_at = narrowed, stamp.process, now
        self.is_known = self._most < math.inf
        if self.is_known:
            self._estimate(stamp.wall - stamp.now, wall - now, now)
        is_wanted = is_new or not is_echo or self._most - self._least > _WIDE_SECONDS
        self._answers += is_wanted
        return is_wanted and self._answers <= _MOST_ANSWERS

    def moment_of(self, wall: float, now: float) -> float | None:
        """Return when, on this node's monotonic clock, the peer's Unix time was `wall`.

        Return None if that would be in the future, because the peer's clock was set back before it was first heard.
        """
        moment, slack = wall - self._ahead, self.error + _STEP_SECONDS
        if self._since - slack <= moment <= now + slack:
            return moment
        for ahead, since, until in self._earlier:
            if since - slack <= wall - ahead <= until + slack:
                return wall - ahead
        return moment if moment <= now else None

    def _estimate(self, peer_setting: float, own_setting: float, now: float) -> None:
        """If the two Unix times may be equal, they are taken to be: on one host, or with NTP, that is the best guess.

        Each setting says how far a node's Unix time is ahead of its own monotonic clock.
        """
        least, most = peer_setting + self._least, peer_setting + self._most
        ahead = own_setting if least <= own_setting <= most else (least + most) / 2
        error = max(ahead - least, most - ahead)
        if abs(ahead - self._ahead) > self.error + error + _STEP_SECONDS:
            self._earlier.appendleft(_ClockOffset(self._ahead, self._since, now))
            self._since = self._confirmed_at
        self._ahead, self.error, self._confirmed_at = ahead, error, now
