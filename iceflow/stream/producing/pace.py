"""Debloating: how many records a stream may have under way, going by how fast its reader gets through them."""

import math

FIRST_RECORDS = 64

_LEAST_RECORDS = 2
_ROUND_TRIPS = 8  # two for a window and its objects, four for as many reports in turn, and room to grow
_TURNS = 2.5  # a window waits for the turn under way, and then has its own
_ASK_SECONDS = 2.0
# A reader may be quick only because its own backlog is not full yet. So a limit rises to at most this many times what
# the reader has lately got through: the first until it has been late, and the second from then on.
_FIRST_TRUST, _TRUST = 16.0, 1.2


class Pace:
    """`limit` is what the reader takes in the target time, or in a few round trips or turns if that is longer.

    Those pass however little is under way, so aiming below them would shrink the limit for ever.
    """

    def __init__(self, target_seconds: float, limit: float = FIRST_RECORDS) -> None:
        self.limit = limit
        self._target = self._horizon = target_seconds
        self._in_doubt = False
        self._ask_at = self._acknowledged_at = -math.inf
        self._lately = 0.0  # records reported; they fade within about a horizon
        self._trust = _FIRST_TRUST

    def acknowledged(self, now: float, freed: int, records: int, seconds: float) -> None:
        """A report has freed some records. It shows that the reader got through `records` in `seconds`."""
        late = seconds > self._horizon
        self._in_doubt, self._trust = late or self._horizon > self._target, _TRUST if late else self._trust
        self._lately = self._lately * math.exp((self._acknowledged_at - now) / self._horizon) + freed
        self._acknowledged_at = now
        fitting = max(records / max(seconds, 1e-4) * self._horizon, _LEAST_RECORDS)
        if fitting > self.limit:
            self.limit = min(fitting, max(self.limit, self._trust * self._lately))
        elif 2 * records >= self.limit or late:  # else it had too little to show what it can do
            self.limit = fitting

    def should_ask(self, now: float) -> bool:
        """Whether it is time to find out the reader's round trip and how long its turns are."""
        return self._in_doubt and now >= self._ask_at

    def told(self, now: float, round_trip: float, turn_seconds: float) -> None:
        self._horizon = max(self._target, _ROUND_TRIPS * round_trip, _TURNS * turn_seconds)
        self._in_doubt, self._ask_at = False, now + max(_ASK_SECONDS, 2 * _ROUND_TRIPS * round_trip)
