"""How much input a turn takes, going by how long the earlier ones took."""

_OVERHEADS = 3  # so what a turn costs however little it takes is at most a third of its time
_PROBE_TURNS = 3


class TurnSize:
    """A turn aims for the target time, unless much of that is overhead, such as a sink's round trip for each commit.

    The overhead is where the line through two turns, one with about twice the other's records, meets zero. One such
    line may come from a change of speed, so the lesser of the last two counts. After a few long turns one takes
    double, to give such a line.
    """

    def __init__(self, target_seconds: float) -> None:
        self.rate: float | None = None  # bytes a second
        self.last_seconds = 0.0
        self._target = target_seconds
        self._anchor: tuple[int, float] | None = None
        self._overhead = self._latest = 0.0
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
        self._overhead, self._latest = min(self._overhead, seconds), min(self._latest, seconds)
        (fewer, sooner), (more, later) = sorted((self._anchor or (records, seconds), (records, seconds)))
        if more >= 1.8 * fewer:
            overhead = min(sooner - fewer * (later - sooner) / (more - fewer), sooner, later)
            self._overhead, self._latest = min(overhead, self._latest), overhead
        elif self._anchor is not None:
            return
        self._anchor = records, seconds
