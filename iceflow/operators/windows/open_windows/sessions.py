"""Session windows."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from iceflow.codec.copying import detached
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime, to_seconds
from iceflow.operators.windows.functions import Reducer
from iceflow.operators.windows.open_windows.base import CLOSED_AT_ONCE, Closed, OpenWindows, Record, Result, Schedule
from iceflow.operators.windows.open_windows.stragglers import Straggler, Stragglers
from iceflow.operators.windows.shapes import Span
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.state.containers import StateDict

_LONGEST_BLOCK = 1024
_SHORTEST_RUN = 32  # if a batch has fewer stragglers of a key, they are added at once
_STRAGGLERS_PER_SESSION = 2  # when a key has more, they are merged into its sessions

_first = itemgetter(0)


class _SortedStarts:
    """Different numbers in order, at least one. They are in blocks, so that inserting one shifts only a few."""

    __slots__ = ("blocks", "bounds")

    def __init__(self, starts: list[int]) -> None:
        self.blocks = [starts]
        self.bounds: list[int] = []  # each is the least number that the next block may have
        if len(starts) > _LONGEST_BLOCK:
            self.blocks = [starts[at : at + _LONGEST_BLOCK] for at in range(0, len(starts), _LONGEST_BLOCK)]
            self.bounds = starts[_LONGEST_BLOCK::_LONGEST_BLOCK]

    def last_before(self, bound: int) -> int | None:
        block = self.blocks[number := bisect_left(self.bounds, bound)]
        if at := bisect_left(block, bound):
            return block[at - 1]
        return self.blocks[number - 1][-1] if number else None

    def add(self, start: int) -> None:
        insort(block := self.blocks[number := bisect_right(self.bounds, start)], start)
        if len(block) > _LONGEST_BLOCK:
            self.blocks.insert(number + 1, upper := block[_LONGEST_BLOCK // 2 :])
            self.bounds.insert(number, upper[0])
            del block[_LONGEST_BLOCK // 2 :]

    def discard(self, start: int) -> None:
        block = self.blocks[number := bisect_right(self.bounds, start)]
        del block[bisect_left(block, start)]
        if not block:
            del self.blocks[number]
            if self.bounds:
                del self.bounds[max(number - 1, 0)]


class SessionWindows(OpenWindows):
    """A key's sessions never overlap. Most records belong to its latest one, and most keys have no other.

    `latest` maps a key to `(start, end, epoch, accumulator)`, and `earlier` maps `(key, start)` to the last three of
    those. A key may also have all its sessions in `earlier`.

    Each key is in the schedule at the end of its first session, or before. So a session that grows leaves that alone.

    A *straggler* is a record that is before its key's latest session, and whose span is one gap long. Finding the place
    of each is slow, so many of one key wait until its sessions are needed, or until they outnumber those. Only records
    of epoch 0 wait, and only until a later epoch comes, so that they keep no epoch open.
    """

    def __init__(
        self,
        latest: StateDict,
        earlier: StateDict,
        stragglers: Stragglers,
        holds: HeldEpochs,
        gap: int,
        reducer: Reducer,
    ) -> None:
        self._stragglers, self._gap = stragglers, gap
        self._latest, self._earlier, self._holds, self._reducer = latest, earlier, holds, reducer
        self._peek_latest: Callable[[Any], Any] = dict.get.__get__(latest)  # `peek`, without a Python call
        self._peek_earlier: Callable[[Any], Any] = dict.get.__get__(earlier)
        self._starts: dict[Any, _SortedStarts] = {}  # of the sessions in `earlier`
        for (key, start), (_, epoch, _) in earlier.peek_items():
            self._add_start(key, start)
            holds[epoch] += 1
        for _, (_, _, epoch, _) in latest.peek_items():
            holds[epoch] += 1
        holds[0] += len(stragglers.counts)
        self._schedule = self._exact_schedule()
        self._has_ended = False  # the input has, and the schedule has been made anew

    def add(self, records: list[Record], spans: list[Span], epoch: int) -> None:
        stragglers: defaultdict[Any, list[Straggler]] = defaultdict(list)
        self._add_each(records, spans, epoch, None if epoch else stragglers)
        for key, run in stragglers.items():
            if len(run) >= _SHORTEST_RUN:
                self._keep_waiting(key, run)
            else:
                self._add_one_by_one(key, run)

    def _add_each(
        self, records: list[Record], spans: list[Span], epoch: int, stragglers: dict[Any, list[Straggler]] | None
    ) -> None:
        """Add the records, except for those that are put into `stragglers`."""
        put, peek, all_starts, holds = self._latest.put, self._peek_latest, self._starts, self._holds
        first, add, _ = self._reducer
        for (key, (_, value)), (start, end) in zip(records, spans, strict=True):
            if (session := peek(key)) is None:
                if key in all_starts:
                    self._add_to_earlier(key, start, end, epoch, value)
                else:
                    put(key, (start, end, epoch, first(value)))
                    self._schedule.add(end, key)
                    holds[epoch] += 1
                continue
            since, until, greatest, accumulator = session
            if start >= until:
                put(key, (start, end, epoch, first(value)))
                self._earlier.put((key, since), session[1:])
                self._add_start(key, since)
                holds[epoch] += 1
            elif end <= since:
                if stragglers is None or key not in all_starts or end - start != self._gap:
                    self._add_to_earlier(key, start, end, epoch, value)
                else:
                    stragglers[key].append((start, value))
            else:
                accumulator = add(accumulator, value)
                if greatest < epoch:
                    holds[greatest] -= 1
                    holds[greatest := epoch] += 1
                if start < since:
                    since = start
                    if key in all_starts:
                        since, greatest, accumulator = self._absorb(key, start, end, greatest, accumulator)
                put(key, (since, end if end > until else until, greatest, accumulator))

    def settle(self) -> None:
        for key in list(self._stragglers.counts):
            self._settle(key)

    def still_open(self, key: Any, span: Span, time: LateTime, closed_until: int) -> Span | None:
        """A late record is taken if its session is still open, and would not be merged with one that has closed."""
        if (session := self._session_at(key, time)) is not None:
            return span if session[1] > time.watermark else None
        return span if span[1] > time.watermark and closed_until <= time else None

    def next_end(self) -> int | None:
        return self._schedule.first_end()

    def close(self, watermark: int) -> Closed:
        if watermark == AFTER_ALL and not self._has_ended:
            self._schedule, self._has_ended = self._exact_schedule(), True
        closed = rows, times, epochs = Closed([], [], [])
        schedule, peek, all_starts, holds = self._schedule, self._peek_latest, self._starts, self._holds
        looked_at, waiting = 0, self._stragglers.counts
        while looked_at < CLOSED_AT_ONCE and (end := schedule.first_end()) is not None and end <= watermark:
            keys, end_in_seconds = schedule.take(end), to_seconds(end)
            looked_at += len(keys)
            for key in keys if len(keys) == 1 else dict.fromkeys(keys):
                if waiting and key in waiting:
                    self._settle(key)
                if key in all_starts:
                    session = self._close_earlier(key, end)
                elif (session := peek(key)) is not None:
                    if session[1] > end:
                        schedule.add(session[1], key)
                        continue
                    self._latest.remove(key)
                if session is not None:
                    start, _, epoch, accumulator = session
                    rows.append(((key, (to_seconds(start), end_in_seconds)), accumulator))
                    times.append(end - 1)
                    epochs.append(epoch)
                    holds[epoch] -= 1
        return closed

    def mark_of(self, key: Any, span: Span) -> Any:
        session = self._session_at(key, span[0])
        assert session is not None
        return session[0]

    def may_be_running(self, key: Any, marks: list[Any]) -> bool:
        return key in self._latest or key in self._starts

    def running(self, key: Any, marks: Collection[Any]) -> Iterator[Result]:
        sessions = {session[0]: session for time in marks if (session := self._session_at(key, time)) is not None}
        for start in sorted(sessions):
            yield start, sessions[start][1], detached(sessions[start][2])

    def _keep_waiting(self, key: Any, run: list[Straggler]) -> None:
        self._holds[0] += key not in self._stragglers.counts
        self._schedule.add(min(map(_first, run)) + self._gap, key)
        if self._stragglers.add(key, run) > _STRAGGLERS_PER_SESSION * self._count_earlier(key):
            self._settle(key)

    def _settle(self, key: Any) -> None:
        """Add the key's waiting stragglers to its sessions."""
        self._holds[0] -= 1
        if 2 * self._stragglers.counts[key][1] < self._count_earlier(key):
            self._add_one_by_one(key, list(self._stragglers.take(key)))
        else:
            self._merge_in_one_pass(key)

    def _add_one_by_one(self, key: Any, stragglers: list[Straggler]) -> None:
        records: list[Record] = list(zip(repeat(key), stragglers))
        self._add_each(records, [(time, time + self._gap) for time, _ in stragglers], 0, None)

    def _merge_in_one_pass(self, key: Any) -> None:
        """Go through the key's sessions and stragglers in order of time. Meanwhile all its sessions are `earlier`."""
        earlier, holds, gap, (first, add, merge) = self._earlier, self._holds, self._gap, self._reducer
        latest = self._peek_latest(key)
        earlier.put((key, latest[0]), latest[1:])
        self._add_start(key, latest[0])
        old_starts = chain.from_iterable(self._starts[key].blocks)
        sessions = ((start, *self._peek_earlier((key, start))) for start in old_starts)
        starts: list[int] = []
        until, epoch, accumulator, has_changed = BEFORE_ALL, 0, None, False  # of the session at the last of `starts`
        for part in heapq.merge(sessions, self._stragglers.take(key), key=_first):
            start, is_session = part[0], len(part) == 4
            if start >= until:
                if has_changed:
                    earlier.put((key, starts[-1]), (until, epoch, accumulator))
                starts.append(start)
                until, epoch, accumulator = part[1:] if is_session else (start + gap, 0, first(part[1]))
                if has_changed := not is_session:
                    holds[0] += 1
            elif is_session:
                earlier.remove((key, start))
                holds[min(epoch, part[2])] -= 1
                until, epoch, accumulator, has_changed = part[1], max(epoch, part[2]), merge(accumulator, part[3]), True
            else:
                until, accumulator, has_changed = max(until, start + gap), add(accumulator, part[1]), True
        self._latest.put(key, (since := starts.pop(), until, epoch, accumulator))
        earlier.pop((key, since), None)
        if starts:
            self._starts[key] = _SortedStarts(starts)
        else:
            del self._starts[key]

    def _count_earlier(self, key: Any) -> int:
        return sum(map(len, self._starts[key].blocks)) if key in self._starts else 0

    def _add_to_earlier(self, key: Any, start: int, end: int, epoch: int, value: Any) -> None:
        starts, holds = self._starts.get(key), self._holds
        found = None if starts is None else starts.last_before(end)
        if found is None or (session := self._peek_earlier((key, found)))[0] <= start:
            self._earlier.put((key, start), (end, epoch, self._reducer.first(value)))
            self._add_start(key, start)
            holds[epoch] += 1
            if found is None:
                self._schedule.add(end, key)
            return
        until, greatest, accumulator = session
        accumulator = self._reducer.add(accumulator, value)
        if greatest < epoch:
            holds[greatest] -= 1
            holds[greatest := epoch] += 1
        if start < found:
            self._remove_earlier(key, found)
            found, greatest, accumulator = self._absorb(key, start, found, greatest, accumulator)
            self._add_start(key, found)
        self._earlier.put((key, found), (end if end > until else until, greatest, accumulator))

    def _absorb(self, key: Any, start: int, bound: int, epoch: int, accumulator: Any) -> tuple[int, int, Any]:
        """Let a session grow back to `start`, and take in those that it reaches, which start before `bound`.

        Return its start, its epoch and its accumulator.
        """
        while key in self._starts and (found := self._starts[key].last_before(bound)) is not None:
            until, their_epoch, theirs = self._peek_earlier((key, found))
            if until <= start:
                break
            self._remove_earlier(key, found)
            self._holds[min(epoch, their_epoch)] -= 1
            epoch, accumulator = max(epoch, their_epoch), self._reducer.merge(theirs, accumulator)
            if found <= start:
                return found, epoch, accumulator
        return start, epoch, accumulator

    def _close_earlier(self, key: Any, end: int) -> tuple[int, int, int, Any] | None:
        """Remove and return the key's first session if it ends at `end`. Put the key back into the schedule."""
        start = self._starts[key].blocks[0][0]
        until, epoch, accumulator = self._peek_earlier((key, start))
        if until > end:
            self._schedule.add(until, key)
            return None
        self._remove_earlier(key, start)
        if key in self._starts:
            self._schedule.add(self._first_earlier_end(key), key)
        elif (latest := self._peek_latest(key)) is not None:
            self._schedule.add(latest[1], key)
        return start, end, epoch, accumulator

    def _exact_schedule(self) -> Schedule:
        entries = [(session[1], key) for key, session in self._latest.peek_items() if key not in self._starts]
        entries += [(self._first_earlier_end(key), key) for key in self._starts]
        entries += [(time + self._gap, key) for time, key in self._stragglers.first_times()]
        return Schedule(entries)

    def _first_earlier_end(self, key: Any) -> int:
        end: int = self._peek_earlier((key, self._starts[key].blocks[0][0]))[0]
        return end

    def _add_start(self, key: Any, start: int) -> None:
        if key in self._starts:
            self._starts[key].add(start)
        else:
            self._starts[key] = _SortedStarts([start])

    def _remove_earlier(self, key: Any, start: int) -> None:
        self._earlier.remove((key, start))
        (starts := self._starts[key]).discard(start)
        if not starts.blocks:
            del self._starts[key]

    def _session_at(self, key: Any, time: int) -> Result | None:
        """Return the open session that covers this time."""
        if key in self._stragglers.counts:
            self._settle(key)
        if (latest := self._peek_latest(key)) is not None and latest[0] <= time:
            start, end, _, accumulator = latest
        elif key in self._starts and (start := self._starts[key].last_before(time + 1)) is not None:
            end, _, accumulator = self._peek_earlier((key, start))
        else:
            return None
        return (start, end, accumulator) if end > time else None
