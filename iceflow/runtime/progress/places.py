"""Numbering the records of one origin, so that they can be put back in order after they have been dealt out."""

from iceflow.codec.batch import RecordBatch
from iceflow.model.times import SplitNews
from iceflow.runtime.actors.program import Place
from iceflow.runtime.progress.split_clocks import IDLE_STEP_SECONDS

_TICK_SECONDS = 0.1  # a silent origin moves its count on this often, since each move is a commit
_COUNTS_PER_TICK = 2**19  # more than the records that an instance can read in that time
_SCATTER = 0x9E3779B97F4A7C15  # the multiplier of Fibonacci hashing


class PlaceCounter:
    """Gives out the places of one `Place` step in one instance. They only rise.

    A consumer learns only the least watermark of all origins. So where there are several, their counts follow the
    clock, and a slow or silent origin delays the others' records by no more than a tick. The clock never decides the
    order within an origin, and so never affects a result.
    """

    def __init__(self, step: Place, instance: int, count: int) -> None:
        self.step = step
        self.count = max(count, -(-step.first_watermark // step.origins))  # that of the next record
        self._origin = step.first_origin + instance - 1
        self._ticked_at: float | None = None
        self._looked_at: float | None = None  # when the source last looked for records, unless it has been busy since
        self._untold_seconds = 0.0  # between such looks

    @property
    def watermark(self) -> int:
        return self.count * self.step.origins

    def take(self, records: int) -> list[int]:
        first = self.watermark + self._origin
        self.count += records
        return list(range(first, self.watermark, self.step.origins))

    def heard(self) -> None:
        """See `SplitClocks.heard`."""
        if not self.step.has_splits:
            self._looked_at = None

    def to_tell(self, news: SplitNews, now: float, wall: float) -> SplitNews | None:
        """Return what a `Reorder` must learn of a source's news. It is told of silence only now and then."""
        if self.step.tells_silence and (news.silent or news.open == ()):
            self._untold_seconds += 0.0 if self._looked_at is None else now - self._looked_at
            self._looked_at = now
            if self._untold_seconds >= IDLE_STEP_SECONDS:
                news, self._untold_seconds = news._replace(looked=(self._untold_seconds, wall), repeats=False), 0.0
        return None if news.repeats else news

    def follow_clock(self, now: float, seconds_of_run: float) -> None:
        """Move the count on if a tick has passed. `now` is monotonic, and helps while the system clock is behind."""
        if self.step.origins == 1:
            return
        tick, due = self.count // _COUNTS_PER_TICK, int(seconds_of_run / _TICK_SECONDS)
        if self._ticked_at is None:
            self._ticked_at = now
        if due > tick or now - self._ticked_at > 1.5 * _TICK_SECONDS:
            self.count, self._ticked_at = max(due, tick + 1) * _COUNTS_PER_TICK, now


def split_by_place(batch: RecordBatch, shares: int) -> list[RecordBatch]:
    """Split a batch into about equal shares, so that the records of one place always fall into the same one."""
    owners = [(place * _SCATTER >> 32) % shares for place in batch.times or ()]
    return [batch.where([owner == share for owner in owners]) for share in range(shares)]


def join_runs(places: list[int], origins: int) -> list[int]:
    """Give each run of records that were neighbours in their origin the place of its first.

    A function that takes a list is called once for each place, so that its results can keep that place.
    """
    joined, first, last = [], 0, None
    for place in places:
        if place - origins != last:
            first = place
        joined.append(first)
        last = place
    return joined
