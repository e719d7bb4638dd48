"""How long a source rests between reads while it keeps up with its input."""

_TRICKLE_RECORDS = 32
_COMMITS = 8
_LONGEST_SECONDS = 0.01


class PollInterval:
    """The pause after a read that has caught up with a steady trickle, so that the next commit carries more.

    A commit for every record or two would keep all actors behind the source busy with their fixed costs, and records
    would wait for a core longer than they wait here. A source that always gives the same number is never slowed.
    """

    def __init__(self) -> None:
        self._most = 0
        self._commit_seconds = 0.0

    def committed(self, seconds: float) -> None:
        """One slow commit counts for little."""
        self._commit_seconds += (min(seconds, 2 * self._commit_seconds + 1e-4) - self._commit_seconds) / 8

    def after(self, records: int) -> float:
        self._most = max(self._most, records)
        caught_up = 2 * records <= self._most and records < _TRICKLE_RECORDS
        return min(_COMMITS * self._commit_seconds, _LONGEST_SECONDS) if caught_up else 0.0
