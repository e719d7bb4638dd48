"""How much input a turn should take, estimated from how long the earlier turns took."""

_OVERHEADS = 3  # a turn lasts at least this many times its fixed overhead
_PROBE_TURNS = 3


class TurnSize:
    """Sizes turns so that each takes about the target time, or longer if much of that would be fixed overhead.

    A sink that waits for a database at each commit has such overhead. It is estimated from two turns, one with about
    twice the records of the other, by extending the line through them to zero records. One such estimate may be due to
    a change of speed, so the lesser of the last two counts. After a few long turns one takes double the input, so that
    there is a pair to compare.
    """

    def __init__(self, target_seconds: float) -> None:
        self.rate: float | None = None  # bytes a second
        self.last_seconds = 0.0
        self._target = target_seconds
        self._reference_turn: tuple[int, float] | None = None
        self._overhead = self._last_estimate = 0.0
        self._long_turns = self._last_bytes = 0

    @property
    def seconds(self) -> float:
        return max(self._target, _OVERHEADS * self._overhead)

    @property
    def size_bytes(self) -> float:
        return 2 * self._last_bytes if self._long_turns == _PROBE_TURNS else (self.rate or 0) * self.seconds

    def took(self, records: int, size_bytes: int, seconds: float) -> None:
        rate = size_bytes / max(seconds, 1e-5)
        self.rate = rate if self.rate is None else (self.rate + rate) / 2
        self.last_seconds, self._last_bytes = seconds, size_bytes
        if records:
            self._fit(records, seconds)
            self._long_turns = self._long_turns % _PROBE_TURNS + 1 if seconds > self.seconds else 0

    def _fit(self, records: int, seconds: float) -> None:
        self._overhead, self._last_estimate = min(self._overhead, seconds), min(self._last_estimate, seconds)
        (fewer, sooner), (more, later) = sorted((self._reference_turn or (records, seconds), (records, seconds)))
        if more >= 1.8 * fewer:
            overhead = min(sooner - fewer * (later - sooner) / (more - fewer), sooner, later)
            self._overhead, self._last_estimate = min(overhead, self._last_estimate), overhead
        elif self._reference_turn is not None:
            return
        self._reference_turn = records, seconds
