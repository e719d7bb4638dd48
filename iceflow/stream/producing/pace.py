"""Limiting a stream's backlog to what its consumer processes in a target time, like Flink's buffer debloating."""

import math

FIRST_RECORDS = 64  # the limit before anything has been measured

_LEAST_RECORDS = 2
_ROUND_TRIPS = 8  # two to fetch a manifest and its objects, four for four acknowledgements in turn, two to grow
_TURNS = 2.5  # a manifest waits for the consumer's turn that is under way, and then needs a turn of its own
_ASK_SECONDS = 2.0  # between questions about the consumer's timing
# A consumer may be quick only because its own backlog is not full yet. So the limit rises to at most this many times
# the records that were acknowledged lately.
_GROWTH_UNTIL_LATE = 16.0
_GROWTH_ONCE_LATE = 1.2


class Pace:
    """Estimates `limit`: the number of records that the consumer processes within the horizon.

    The horizon is the target time, or a few round trips or turns if those take longer. Round trips and turns take
    their time however small the backlog is, so a shorter horizon would shrink the limit for ever.
    """

    def __init__(self, target_seconds: float, limit: float) -> None:
        self.limit = limit
        self._target = self._horizon = target_seconds
        self._horizon_in_doubt = False
        self._ask_at = self._acknowledged_at = -math.inf
        self._recent_records = 0.0  # a decaying sum of acknowledged records, with the horizon as its time constant
        self._growth = _GROWTH_UNTIL_LATE

    def on_acknowledged(self, now: float, freed: int, records: int, seconds: float) -> None:
        """Note an acknowledgement of `freed` records, which shows that the consumer took `seconds` for `records`."""
        late = seconds > self._horizon
        self._horizon_in_doubt = late or self._horizon > self._target
        self._growth = _GROWTH_ONCE_LATE if late else self._growth
        self._recent_records = self._recent_records * math.exp((self._acknowledged_at - now) / self._horizon) + freed
        self._acknowledged_at = now
        fitting = max(records / max(seconds, 1e-4) * self._horizon, _LEAST_RECORDS)
        if fitting > self.limit:
            self.limit = min(fitting, max(self.limit, self._growth * self._recent_records))
        elif 2 * records >= self.limit or late:  # otherwise the consumer had too few records to show its speed
            self.limit = fitting

    def needs_timing(self, now: float) -> bool:
        """Whether it is time to measure the round trip to the consumer, and to ask how long its turns are."""
        return self._horizon_in_doubt and now >= self._ask_at

    def on_timing(self, now: float, round_trip: float, turn_seconds: float) -> None:
        self._horizon = max(self._target, _ROUND_TRIPS * round_trip, _TURNS * turn_seconds)
        self._horizon_in_doubt, self._ask_at = False, now + max(_ASK_SECONDS, 2 * _ROUND_TRIPS * round_trip)
