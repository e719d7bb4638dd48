"""The actor behind `join(within=...)`, which matches the pairs of equal key that are near each other in event time."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby, islice, repeat
from operator import itemgetter
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag
from iceflow.model.times import AFTER_ALL, to_seconds
from iceflow.operators.joins.portions import PortionedJoin
from iceflow.operators.joins.sides import LEFT, OTHER_SIDE, OUTER_SIDES, RIGHT, SIDES, kind_of_join, unmatched
from iceflow.operators.joins.timeline import Entry, Timeline
from iceflow.operators.timed import Results, TimedOperator, scope_called, scope_name
from iceflow.runtime.actors.inspected import for_each_scope
from iceflow.runtime.timers.service import Due, Timers
from iceflow.state.containers import StateList

UNLIMITED = 2 * AFTER_ALL  # a bound that is longer than the distance between any two times
_SWEEP = ""  # the name of that timer
_SAMPLES = 256  # of the times of a side, to find the middle one


class _Side:
    """The values of one input. They are stored as a list, to which a commit adds only the new ones."""

    def __init__(self, stored: StateList, least: int, most: int, *, is_outer: bool) -> None:
        """A partner's time is from `least` to `most` later than a value's own. Either may be negative."""
        self.stored, self.least, self.most, self._is_outer = stored, least, most, is_outer
        self.lifetime = max(most, 0)  # from a value's time to its deadline
        self.by_number: dict[tuple[Any, int], Entry] = {}  # and by key; only if it is an outer side
        self._timelines: dict[str, dict[Any, Timeline]] = {}  # by scope and key
        self._sampled, self._middle_time = 0, AFTER_ALL  # how many entries there were when that time was estimated
        for scope, entries in groupby(stored.peek_items(), itemgetter(5)):
            self._index(scope, list(entries))

    def add(self, scope: str, entries: list[Entry]) -> None:
        self.stored.extend(entries)
        self._index(scope, entries)

    def between(self, pairs: RecordBatch, scope: str, least: int, most: int) -> Iterator[Sequence[Entry]]:
        """Yield for each pair the entries of its key whose times are from `least` to `most` later than its own."""
        timeline_of = self._timelines.get(scope, {}).get
        for (key, _), time in zip(pairs.rows, pairs.times or (), strict=True):
            timeline = timeline_of(key)
            yield () if timeline is None else timeline.between(time + least, time + most)

    def next_sweep(self) -> int:
        """Return a time before which about half of the values have their deadlines, or `AFTER_ALL`."""
        if self.lifetime == UNLIMITED or not (length := len(self.stored)):
            return AFTER_ALL
        if length > 2 * self._sampled:
            times = sorted(entry[1] for entry in islice(self.stored.peek_items(), 0, None, length // _SAMPLES + 1))
            self._sampled, self._middle_time = length, times[len(times) // 2]
        return self._middle_time + self.lifetime + 1

    def free_before(self, time: int) -> None:
        """Remove the values whose deadlines are before `time`. This looks at all values, and stores the others anew."""
        least = time - self.lifetime
        self.stored[:] = kept = [entry for entry in self.stored.peek_items() if entry[1] >= least]
        self._sampled = 0
        if self._is_outer:
            self.by_number = {(entry[0], entry[2]): entry for entry in kept}
        scopes, self._timelines = self._timelines, {}
        for scope, timelines in scopes.items():
            for timeline in timelines.values():
                timeline.remove_before(least)
            if left := {key: timeline for key, timeline in timelines.items() if timeline.runs}:
                self._timelines[scope] = left

    def _index(self, scope: str, entries: list[Entry]) -> None:
        if not entries:
            return
        timelines = self._timelines.setdefault(scope, {})
        for entry in entries:
            if (timeline := timelines.get(entry[0])) is None:
                timelines[entry[0]] = Timeline(entry)
            else:
                timeline.add(entry)
        if self._is_outer:
            self.by_number.update({(entry[0], entry[2]): entry for entry in entries})


class IntervalJoin(PortionedJoin, TimedOperator):
    """Matches the values for which `left time - before <= right time <= left time + after`.

    A match is sent as soon as its second half arrives. It has the later time and the later epoch of its two halves, so
    nothing about it depends on which came first.

    A value's *deadline* is the last time that a partner can have, or its own time if that is later. There are two kinds
    of timer:

    - A value that must be sent if it stays unmatched has an *alarm* at its deadline, until it is matched. The alarm's
      name is the value's number. It holds the value's epoch, and the result has the deadline as its time.
    - A *sweep* frees the values of all keys whose deadlines are before it, and whose alarms have therefore fired. It
      waits until those are about half of a side's values, which pays for looking at the others. It sends nothing, so
      one timer serves all keys. That is set anew at each start.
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
            LEFT: _Side(self.state.as_rows(LEFT), -self._before, self._after, is_outer=LEFT in self._outer),
            RIGHT: _Side(self.state.as_rows(RIGHT), -self._after, self._before, is_outer=RIGHT in self._outer),
        }
        numbers = (entry[2] for side in self._sides.values() for entry in side.stored.peek_items())
        self._next_number = max(numbers, default=-1) + 1
        self._plan_sweep()

    def match(self, side: str, batch: RecordBatch, matched: int | None) -> None:
        if matched is None:
            batch = self.admit(batch)
        ours, scope = self._sides[side], scope_name(batch.tag)
        found = self._sides[OTHER_SIDE[side]].between(batch, scope, ours.least, ours.most)
        partners, done = self.portion(side, batch, matched, found)
        pairs = batch.rows[: len(partners)]
        keys, values = [key for key, _ in pairs], [value for _, value in pairs]
        numbers, epochs = count(self._next_number), repeat(batch.tag.epoch)
        entries = list(zip(keys, batch.times or (), numbers, values, epochs, repeat(scope)))
        self._next_number += done
        self._send_matches(side, entries, partners, batch.tag)
        ours.add(scope, entries[:done])
        self._plan_sweep()

    def on_due(self, due: Iterator[Due]) -> None:
        results = Results()
        for _, key, name, at, tag in due:
            if name == _SWEEP:
                self._sweep(at)
                continue
            side = LEFT if (key_and_number := (key, int(name))) in self._sides[LEFT].by_number else RIGHT
            value = self._sides[side].by_number[key_and_number][3]
            rows, times = results[tag]
            rows.append((key, unmatched(side, value)))
            times.append(at)
        for batch in results.batches():
            self.send_batch("out", batch)

    def show_key(self, key: Any) -> Any:
        kept: dict[str, dict[str, list[Any]]] = {}
        for side in SIDES:
            for _, time, _, value, _, scope in sorted(self.state.as_rows(side), key=itemgetter(1, 2)):
                sides = kept.setdefault(scope, {name: [] for name in SIDES})
                sides[side].append({"time": to_seconds(time), "value": value})
        return for_each_scope((scope_called(scope), sides) for scope, sides in kept.items())

    def _send_matches(self, side: str, entries: list[Entry], partners: list[Sequence[Entry]], tag: Tag) -> None:
        """Send the matches that the new entries complete, and set or cancel the alarms."""
        timers, results, is_left = self.context.timers, Results(), side == LEFT
        sets_alarms, cancels_alarms = side in self._outer, OTHER_SIDE[side] in self._outer
        in_own_epoch, lifetime = results[tag], self._sides[side].lifetime
        for (key, time, number, value, epoch, _), some in zip(entries, partners, strict=True):
            if sets_alarms and not some:
                timers.set(key, min(time + lifetime, Timers.AT_THE_END), str(number), tag)
            for _, their_time, their_number, their_value, their_epoch, _ in some:
                rows, times = in_own_epoch if their_epoch <= epoch else results[Tag(their_epoch, (), tag.dimensions)]
                rows.append((key, (value, their_value) if is_left else (their_value, value)))
                times.append(time if time > their_time else their_time)
                if cancels_alarms:
                    timers.cancel(key, str(their_number))
        for batch in results.batches():
            self.send_batch("out", batch)

    def _sweep(self, at: int) -> None:
        for side in self._sides.values():
            if side.next_sweep() <= at:
                side.free_before(at)
        self._plan_sweep()

    def _plan_sweep(self) -> None:
        """Set the next sweep. If the watermark is beyond its time, it frees all that the watermark has passed."""
        timers = self.context.timers
        if (at := min(side.next_sweep() for side in self._sides.values())) < AFTER_ALL:
            timers.set(None, max(at, timers.watermark - 1), _SWEEP)
