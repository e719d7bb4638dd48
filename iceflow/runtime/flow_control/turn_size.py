"""The rule for the size of a turn: a quarter of what may be under way, on the input side and on the output side."""

import math
from collections.abc import Mapping

from iceflow.runtime.flow_control.budgets import TURNS_UNDER_WAY
from iceflow.stream.producing.backlog import AcknowledgedBacklog
from iceflow.stream.protocol.manifest import FIRST_RECORDS

_GROWTH = 16  # the most that a turn grows by, since a few records say little about their output
_OVERHEADS = 3  # a turn lasts at least this many times its fixed overhead
_KNOWN_OVERHEADS = 6  # and this many times the part of it that needs no estimate
_PROBE_TURNS = 3


class TurnSize:
    """Says how many records the next turn should take, from what the earlier turns took and made.

    A turn should last a quarter of `buffer_seconds`, and its output should use a quarter of a consumer's credit. Four
    turns' worth is then under way to each consumer, so that neither end waits for the other.

    A turn lasts longer if much of its time would be fixed overhead, as when a sink waits for a database at each commit.
    The overhead is estimated from two turns, one with about twice the records of the other, by extending the line
    through them to zero records. One such estimate may be due to a change of speed, so the lesser of the last two
    counts. After a few long turns one takes double the input, so that there is a pair to compare.
    """

    def __init__(self, buffer_seconds: float) -> None:
        self.seconds = self._target = buffer_seconds / TURNS_UNDER_WAY
        self.turns_under_way: float = TURNS_UNDER_WAY  # on each output stream
        self.for_time: float = FIRST_RECORDS  # the records that fit `seconds`
        self.for_credit: float = FIRST_RECORDS  # the records whose output fits the consumers' credit
        self.stretch = 1.0  # how many times the usual length a turn should have, because of its known overhead
        self.downstream_rate = math.inf  # the input records a second whose output the consumers can take
        self._rate: float | None = None  # records a second
        self._reference_turn: tuple[int, float] | None = None
        self._overhead = self._last_estimate = 0.0
        self._long_turns = 0

    def took(self, records: int, seconds: float, fixed_seconds: float = 0.0) -> None:
        """Note how long a turn took for the records that it received, and how much of that is known to be overhead."""
        rate = records / max(seconds, 1e-5)
        self._rate = rate if self._rate is None else (self._rate + rate) / 2
        self._fit(records, seconds)
        self.stretch = max(_KNOWN_OVERHEADS * fixed_seconds / self._target, 1)
        self.seconds = max(self.stretch * self._target, _OVERHEADS * self._overhead)
        self._long_turns = self._long_turns % _PROBE_TURNS + 1 if seconds > self.seconds else 0
        self.for_time = 2 * records if self._long_turns == _PROBE_TURNS else self._rate * self.seconds

    def made(self, records: int, output: Mapping[AcknowledgedBacklog, int], now: float) -> None:
        """Note how many records these have become in each stream. Consumers that are down do not count."""
        fitting = self.downstream_rate = math.inf
        for backlog, added in output.items():
            if added and backlog.credit < math.inf and not (backlog.behind and backlog.is_down(now)):
                whole_credit = records * backlog.credit / added
                fitting = min(fitting, whole_credit / self.turns_under_way)
                self.downstream_rate = min(self.downstream_rate, whole_credit / backlog.credit_seconds)
        self.for_credit = max(min(fitting, max(self.for_credit, _GROWTH * records)), 1)

    def _fit(self, records: int, seconds: float) -> None:
        self._overhead, self._last_estimate = min(self._overhead, seconds), min(self._last_estimate, seconds)
        (fewer, sooner), (more, later) = sorted((self._reference_turn or (records, seconds), (records, seconds)))
        if more >= 1.8 * fewer:
            overhead = min(sooner - fewer * (later - sooner) / (more - fewer), sooner, later)
            self._overhead, self._last_estimate = min(overhead, self._last_estimate), overhead
        elif self._reference_turn is not None:
            return
        self._reference_turn = records, seconds
