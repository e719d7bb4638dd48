"""The actor behind `join(within=...)`, which matches the pairs of equal key that are near each other in event time."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count, repeat
from typing import Any, TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag
from iceflow.model.times import AFTER_ALL, to_seconds
from iceflow.operators.joins.portions import PortionedJoin
from iceflow.operators.joins.sides import LEFT, OTHER_SIDE, OUTER_SIDES, RIGHT, SIDES, kind_of_join, unmatched
from iceflow.operators.joins.timeline import Entry, Timeline
from iceflow.operators.timed import Results, TimedOperator, scope_name
from iceflow.runtime.timers.service import Due, Timers
from iceflow.state.containers import StateDict

UNLIMITED = 2 * AFTER_ALL  # a bound that is longer than the distance between any two times
_SWEEP = ""  # the name of that timer

_KeyAndScope: TypeAlias = tuple[Any, str]


class _Side:
    """The values of one input. Each is stored by itself, so a commit holds only those that came or went."""

    def __init__(self, stored: StateDict, least: int, most: int) -> None:
        """A partner's time is from `least` to `most` later than a value's own. Either may be negative."""
        self.stored = stored  # the entries, by key and number
        self.least, self.most = least, most
        self.lifetime = max(most, 0)  # from a value's time to its deadline
        self.timelines: dict[_KeyAndScope, Timeline] = {}
        # A heap with the deadline of each timeline's first entry. The second number only breaks ties.
        self.deadlines: list[tuple[int, int, _KeyAndScope]] = []
        self._tie_breakers = count()
        self._index([key for key, _ in stored], [entry for _, entry in stored.peek_items()])

    def add(self, keys: list[Any], entries: list[Entry]) -> None:
        self.stored.update({(key, entry[1]): entry for key, entry in zip(keys, entries, strict=True)})
        self._index(keys, entries)

    def between(self, pairs: RecordBatch, scope: str, least: int, most: int) -> Iterator[Sequence[Entry]]:
        """Yield for each pair the entries of its key whose times are from `least` to `most` later than its own."""
        timeline_of = self.timelines.get
        for (key, _), time in zip(pairs.rows, pairs.times or (), strict=True):
            timeline = timeline_of((key, scope))
            yield () if timeline is None else timeline.between(time + least, time + most)

    def free_before(self, time: int) -> None:
        """Remove the values whose deadlines are before `time`."""
        deadlines, timelines, lifetime = self.deadlines, self.timelines, self.lifetime
        freed: list[tuple[Any, int]] = []
        while deadlines and deadlines[0][0] < time:
            _, tie_breaker, place = heappop(deadlines)
            if (timeline := timelines.get(place)) is None or not (taken := timeline.take_before(time - lifetime)):
                continue  # an earlier entry has arrived since, and this one was freed with it
            for entry in taken:
                freed.append((place[0], entry[1]))
            if timeline:
                heappush(deadlines, (timeline.first_time + lifetime, tie_breaker, place))
            else:
                del timelines[place]
        if freed:
            self.stored.take(freed)

    def _index(self, keys: list[Any], entries: list[Entry]) -> None:
        timelines, lifetime, expires = self.timelines, self.lifetime, self.lifetime != UNLIMITED
        for key, entry in zip(keys, entries, strict=True):
            time, _, _, _, scope = entry
            if (timeline := timelines.get(place := (key, scope))) is None:
                timeline = timelines[place] = Timeline([[entry]])
            else:
                timeline.add(entry)
            if expires and timeline[0][0] is entry:
                heappush(self.deadlines, (time + lifetime, next(self._tie_breakers), place))


class IntervalJoin(PortionedJoin, TimedOperator):
    """Matches the values for which `left time - before <= right time <= left time + after`.

    A match is sent as soon as its second half arrives. It has the later time and the later epoch of its two halves, so
    nothing about it depends on which came first.

    A value's *deadline* is the last time that a partner can have, or its own time if that is later. There are two kinds
    of timer:

    - A value that must be sent if it stays unmatched has an *alarm* at its deadline, until it is matched. The alarm's
      name is the value's number. It holds the value's epoch, and the result has the deadline as its time.
    - A *sweep* frees the values of all keys whose deadlines are before it, and whose alarms have therefore fired. It
      sends nothing, so one timer serves all keys. It borrows the key of one value, and is set anew at each start.
    """

    inputs = SIDES
    why_too_late = "the values that it could match may have been freed"

    def __init__(self, how: str, before: int, after: int) -> None:
        self._how, self._outer = how, OUTER_SIDES[how]
        self._before, self._after = before, after
        if (LEFT in self._outer and after == UNLIMITED) or (RIGHT in self._outer and before == UNLIMITED):
            self.timed_inputs = ()  # an unmatched value without a deadline is sent after all times

    def describe(self) -> str:
        return kind_of_join(self._how, "interval join")

    def stored_options(self) -> Mapping[str, object]:
        bounds = (self._before, self._after)
        return {"within": tuple("unlimited" if bound == UNLIMITED else to_seconds(bound) for bound in bounds)}

    def on_start(self) -> None:
        self._sides = {
            LEFT: _Side(self.state.by_subkey(LEFT), -self._before, self._after),
            RIGHT: _Side(self.state.by_subkey(RIGHT), -self._after, self._before),
        }
        self._next_number = max((number + 1 for side in self._sides.values() for _, number in side.stored), default=0)
        self._next_sweep = AFTER_ALL
        self._plan_sweep()

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        if matched is None:
            batch = self.admit(batch)
        ours, scope = self._sides[side], scope_name(batch.tag)
        found = self._sides[OTHER_SIDE[side]].between(batch, scope, ours.least, ours.most)
        partners, done = self.portion(side, batch, matched, found)
        pairs = batch.rows[: len(partners)]
        keys, values = [key for key, _ in pairs], [value for _, value in pairs]
        entries = list(zip(batch.times or (), count(self._next_number), values, repeat(batch.tag.epoch), repeat(scope)))
        self._next_number += done
        self._send_matches(side, keys, entries, partners, batch.tag)
        ours.add(keys[:done], entries[:done])
        self._plan_sweep()

    def on_due(self, due: Iterator[Due]) -> None:
        results = Results()
        for _, key, name, at, tag in due:
            if name == _SWEEP:
                self._sweep(at)
                continue
            side = LEFT if (key_and_number := (key, int(name))) in self._sides[LEFT].stored else RIGHT
            _, _, value, _, _ = self._sides[side].stored.peek(key_and_number)
            rows, times = results[tag]
            rows.append((key, unmatched(side, value)))
            times.append(at)
        for batch in results.batches():
            self.send_batch("out", batch)

    def _send_matches(
        self, side: str, keys: list[Any], entries: list[Entry], partners: list[Sequence[Entry]], tag: Tag
    ) -> None:
        """Send the matches that the new entries complete, and set or cancel the alarms."""
        timers, results, is_left = self.context.timers, Results(), side == LEFT
        sets_alarms, cancels_alarms = side in self._outer, OTHER_SIDE[side] in self._outer
        in_own_epoch, lifetime = results[tag], self._sides[side].lifetime
        for key, (time, number, value, epoch, _), some in zip(keys, entries, partners, strict=True):
            if sets_alarms and not some:
                timers.set(key, min(time + lifetime, Timers.AT_THE_END), str(number), tag)
            for their_time, their_number, their_value, their_epoch, _ in some:
                rows, times = in_own_epoch if their_epoch <= epoch else results[Tag(their_epoch, (), tag.dimensions)]
                rows.append((key, (value, their_value) if is_left else (their_value, value)))
                times.append(time if time > their_time else their_time)
                if cancels_alarms:
                    timers.cancel(key, str(their_number))
        for batch in results.batches():
            self.send_batch("out", batch)

    def _sweep(self, at: int) -> None:
        for side in self._sides.values():
            side.free_before(at)
        self._next_sweep = AFTER_ALL
        self._plan_sweep()

    def _plan_sweep(self) -> None:
        """Set a sweep after the first deadline. If the watermark has passed several, one sweep serves them all."""
        timers = self.context.timers
        for side in self._sides.values():
            if side.deadlines:
                deadline, _, (key, _) = side.deadlines[0]
                if (at := max(deadline + 1, timers.watermark - 1)) < self._next_sweep:
                    self._next_sweep = at
                    timers.set(key, at, _SWEEP)
