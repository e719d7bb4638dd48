"""Making the watermark of one `with_time` step, from the event times in the splits that its instance reads.

A split's watermark is its greatest event time less the step's `lateness`. So which records are late depends only on
their order in their own split. The step's watermark is the least of those of the open splits, and never falls.
"""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from iceflow.model.times import BEFORE_ALL, SECOND, SplitNews
from iceflow.runtime.actors.program import Stamp

if TYPE_CHECKING:
    from iceflow.codec.columns.arrays import Numbers

IDLE_STEP_SECONDS = 0.25  # the time of an idle split moves this often, since each move is a commit
ONLY_SPLIT = ""  # until a source tells of several


class _SplitClock(msgspec.Struct):
    """Event time in one split. Only the first two fields are committed."""

    greatest: int = BEFORE_ALL
    watermark: int = BEFORE_ALL
    looked_at: float | None = None  # when it was last found empty, if it has had no record since
    quiet: float = 0.0  # seconds of silence that have not yet been added to its event time
    idle: bool = False


class Lateness(NamedTuple):
    """The indices of the records in a batch that are not on time."""

    late: dict[int, int]  # each with the watermark that it is behind
    too_far_ahead: list[int]


class SavedSplit(NamedTuple):
    greatest: int = BEFORE_ALL
    watermark: int = BEFORE_ALL


class SavedSplits(NamedTuple):
    current: str  # the split that records now come from
    splits: dict[str, SavedSplit]


class SavedOrigins(NamedTuple):
    current: int  # the origin that records now come from
    origins: dict[int, SavedSplits]  # apart from those that have ended


class SplitClocks:
    """The event time of each split, for one `with_time` step in one instance."""

    def __init__(self, stamp: Stamp, saved: SavedSplits | None = None) -> None:
        self._stamp = stamp
        first = SavedSplit()
        if stamp.first_watermark > BEFORE_ALL:
            first = SavedSplit(stamp.first_watermark + (stamp.lateness or 0), stamp.first_watermark)
        self._current, splits = saved or SavedSplits(ONLY_SPLIT, {ONLY_SPLIT: first})
        self._splits = {
            name: _SplitClock(*(first if own.watermark < first.watermark else own)) for name, own in splits.items()
        }
        self._told_seconds = 0.0  # outside the source, this sum of all `SplitNews.looked` stands in for the clock

    def saved(self) -> SavedSplits:
        splits = {name: SavedSplit(split.greatest, split.watermark) for name, split in self._splits.items()}
        return SavedSplits(self._current, splits)

    @property
    def watermark(self) -> int:
        return min(split.watermark for split in self._splits.values())

    def judge(self, times: list[int], wall: float) -> Lateness:
        """Advance the current split by its next records' times, and find those out of place. `wall` is Unix time."""
        split, found = self._split(self._current), Lateness({}, [])
        lateness, max_ahead = self._stamp.lateness, self._stamp.max_ahead
        greatest, watermark, now = split.greatest, split.watermark, int(wall * SECOND)
        if times and watermark == BEFORE_ALL and not self._stamp.needs_order:
            self._splits[self._current] = _SplitClock(max(greatest, max(times)))
            return found
        for at, time in enumerate(times):
            if time > greatest:
                if max_ahead is not None and time > now and time - max_ahead > max(now, greatest):
                    found.too_far_ahead.append(at)
                    continue
                greatest = time
                if lateness is not None and time - lateness > watermark:
                    watermark = time - lateness
            elif time < watermark:
                found.late[at] = watermark
        if len(found.too_far_ahead) < len(times):
            self._splits[self._current] = _SplitClock(greatest, watermark)
        return found

    def judge_array(self, times: "Numbers", wall: float) -> Lateness:
        """Do as `judge` does, for the times of a batch of columns."""
        import numpy as np

        lateness, max_ahead, newest = self._stamp.lateness, self._stamp.max_ahead, int(times.max())
        if max_ahead is not None and newest - max_ahead > wall * SECOND:
            return self.judge(times.tolist(), wall)
        watermark = self._split(self._current).watermark
        watermarks = np.full(len(times), watermark) if lateness is None else np.maximum.accumulate(times) - lateness
        late = np.flatnonzero((times < watermarks) | (times < watermark))
        self.judge([newest], wall)
        return Lateness(dict(zip(late.tolist(), np.maximum(watermarks[late], watermark).tolist(), strict=True)), [])

    def learn(self, news: SplitNews, now: float, wall: float) -> None:
        """Follow a source's news of which splits are open, current and silent."""
        if news.open:
            newcomer = self._times_of_new_split()
            self._splits = {name: self._splits.get(name) or _SplitClock(*newcomer) for name in news.open}
        if news.current is not None:
            self._current = news.current
        if news.looked is not None:
            self._told_seconds += news.looked[0]
            now, wall = self._told_seconds, news.looked[1]
        if news.open is not None and self._stamp.idle is not None and (self._stamp.in_source or news.looked):
            # While no split is open, the last ones stand in for those to come.
            for name in news.silent if news.open else self._splits:
                self._advance_if_idle(self._splits[name], now, wall)

    def heard(self) -> None:
        """Note that the source had records, or could not look for any, so the time just past was no silence."""
        if not self._stamp.told_of_splits:
            self._split(self._current).looked_at = None

    def found_nothing(self, now: float, wall: float) -> None:
        """Note that the source looked for records, and found none."""
        if not self._stamp.told_of_splits:
            self._advance_if_idle(self._split(self._current), now, wall)

    def _split(self, name: str) -> _SplitClock:
        return self._splits.get(name) or self._splits.setdefault(name, _SplitClock(*self._times_of_new_split()))

    def _times_of_new_split(self) -> tuple[int, int]:
        """Return the times for a new split: those of the slowest one, since earlier windows may have closed."""
        return min(split.greatest for split in self._splits.values()), self.watermark

    def _advance_if_idle(self, split: _SplitClock, now: float, wall: float) -> None:
        """Let a silent split's event time advance with the clock, once it has been silent for the step's `idle`."""
        idle, lateness = self._stamp.idle, self._stamp.lateness
        if idle is None or lateness is None:
            return
        if split.looked_at is not None:
            split.quiet += now - split.looked_at
        split.looked_at = now
        if (quiet := split.quiet) < (IDLE_STEP_SECONDS if split.idle else idle):
            return
        split.quiet, split.idle = 0.0, True
        if split.greatest > BEFORE_ALL:
            split.greatest += int(quiet * SECOND)
        elif not self._stamp.alone or len(self._splits) > 1:  # it would hold the other splits back for ever
            split.greatest = int(wall * SECOND)
        split.watermark = max(split.watermark, split.greatest - lateness)


class OriginClocks:
    """For a `with_time` that gets the records of several origins: the clocks that it would have in each of them."""

    def __init__(self, stamp: Stamp, saved: SavedOrigins | None) -> None:
        self._current = saved.current if saved else 0
        known = saved.origins if saved else dict.fromkeys(stamp.by_origin)
        self._origins = {n: SplitClocks(own, known[n]) for n, own in stamp.by_origin.items() if n in known}

    def saved(self) -> SavedOrigins:
        return SavedOrigins(self._current, {origin: clocks.saved() for origin, clocks in self._origins.items()})

    @property
    def watermark(self) -> int:
        return min(clocks.watermark for clocks in self._origins.values())

    def judge(self, times: list[int], wall: float) -> Lateness:
        return self._origins[self._current].judge(times, wall)

    def judge_array(self, times: "Numbers", wall: float) -> Lateness:
        return self._origins[self._current].judge_array(times, wall)

    def learn(self, news: SplitNews, now: float, wall: float) -> None:
        if news.origin is not None:
            self._current = news.origin
        elif not news.ended:
            self._origins[self._current].learn(news, now, wall)
        elif len(self._origins) > 1:
            del self._origins[self._current]
