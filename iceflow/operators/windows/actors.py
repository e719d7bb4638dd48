"""The actors behind time windows. They take `(key, (time, value))`, and keep all their state by key."""

import heapq
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing, detached
from iceflow.model.errors import RecordError
from iceflow.model.kinds import kind_of, stored_as
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime, to_seconds
from iceflow.operators.basic import Operator
from iceflow.operators.calls import blocking
from iceflow.operators.windows.shapes import Sliding, Window, assigner_of
from iceflow.state.actor_state import State
from iceflow.state.containers.state_dict import StateDict


class KeyMarks:
    """A durable number for each key, such as a time or an epoch, which is forgotten once a rising bound passes it."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name, self._order = state, name, count()
        self._heap = [
            (mark, next(self._order), key, scope)
            for scope in state.tags(name)
            for key, mark in state.by_key(name, tag=scope).peek_items()
        ]
        heapq.heapify(self._heap)

    def get(self, key: Any, scope: Tag, default: int) -> int:
        mark: int = self._state.by_key(self._name, tag=scope).peek(key, default) if self._heap else default
        return mark

    def set(self, key: Any, scope: Tag, mark: int) -> None:
        marks = self._state.by_key(self._name, tag=scope)
        if marks.peek(key) != mark:
            marks[key] = mark
            heapq.heappush(self._heap, (mark, next(self._order), key, scope))

    def forget_up_to(self, bound: int) -> None:
        while self._heap and self._heap[0][0] <= bound:
            mark, _, key, scope = heapq.heappop(self._heap)
            marks = self._state.by_key(self._name, tag=scope)
            if marks.peek(key) == mark:
                del marks[key]


LATE = "late"  # the output for the records that no window takes

_STALLED_SECONDS = 60

_Closed = list[tuple[int, int, int, Any]]  # each window's start, end, epoch and value


@dataclass(slots=True)
class _Key:
    """One key's open windows. In the order of their starts they are also in the order of their ends."""

    key: Any
    scope: Tag  # the dimensions; windows span epochs
    windows: StateDict  # by start: the end, the greatest epoch of its records, and the value so far
    starts: list[int]
    due: int = AFTER_ALL  # the end that it is waiting for in the heap


class LatePolicy(NamedTuple):
    """What becomes of the late records that none of a step's windows takes."""

    heeded: bool = False  # something reads them
    droppable: frozenset[str] = frozenset()  # the `with_time` steps that allow theirs to be dropped
    expected: bool = False  # some `with_time` of the flow passes late records on


@stored_as("WindowReduce")
class WindowReduce(Operator):
    """A result has the greatest epoch of its records, so that epoch stays open for as long as the window does.

    A key's results must reach the next step in the order of their times. So none has an earlier epoch than the last.

    If it is `prompt`, for epochs that only tell when records came, none is kept open; a result has the current one.
    """

    timed_inputs = None
    keyed = True
    outputs, sides = ("out", LATE), (LATE,)
    late_policy = LatePolicy()  # worked out when the flow is compiled

    def __init__(self, window: Window, fn: Callable[[Any, Any], Any], *, prompt: bool) -> None:
        self._window, self._fn, self._prompt = window, fn, prompt
        self._assigner = assigner_of(window)

    def describe(self) -> str:
        return f"{kind_of(type(self))} in {self._window}"

    def on_start(self) -> None:
        self._merge = blocking(self._fn, self.context.wait_for)
        self._keys: dict[tuple[Any, Tag], _Key] = {}
        self._heap: list[tuple[int, int, _Key]] = []
        self._order = count()
        self._epochs = Counter[int]()  # of the open windows
        self._last_epochs = KeyMarks(self.state, "last epoch")  # of each key's results, while earlier ones are open
        self._session_ends = KeyMarks(self.state, "last end")  # while a late record could fall into that session
        self._newest = BEFORE_ALL  # the start of the latest window
        self._overdue: tuple[float, int] | None = None  # since when a window has awaited the watermark; `_newest` then
        for scope in self.state.tags("open"):
            for key in self.state.keys("open", scope):
                found = self._find(key, scope)
                self._epochs.update(epoch for _, (_, epoch, _) in found.windows.peek_items())
                self._await_first(found)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        scope = tag.with_(epoch=0)
        any_late = LateTime in map(type, map(itemgetter(0), map(itemgetter(1), records)))
        for key, events in _by_key(records).items():
            found = self._find(key, scope)
            for kind, run in groupby(events, lambda event: type(event[0])) if any_late else [(int, iter(events))]:
                if kind is LateTime:
                    for time, value in run:
                        self._enter_late(found, time, value, tag)
                else:
                    for time, value in self._take(found, list(run)):
                        self._enter(found, self._assigner.windows_of(time), value, tag)
            self._await_first(found)
        self._hold(tag)
        self._report_if_held_open()

    def on_watermark(self, watermark: int, tag: Tag) -> None:
        results: dict[Tag, list[tuple[int, Any]]] = {}
        earliest = tag.epoch if self._prompt else min([tag.epoch, *self._epochs])  # that a later result can have
        while self._heap and self._heap[0][0] <= watermark:
            due, _, found = heapq.heappop(self._heap)
            if due != found.due:
                continue
            last_epoch = self._last_epochs.get(found.key, found.scope, earliest)
            for start, end, epoch, value in self._close(found, watermark):
                last_epoch = max(last_epoch, epoch, earliest)
                row = ((found.key, (to_seconds(start), to_seconds(end))), value)
                results.setdefault(Tag(last_epoch, (), found.scope.dimensions), []).append((end - 1, row))
            if last_epoch > earliest:
                self._last_epochs.set(found.key, found.scope, last_epoch)
        for at in sorted(results, key=lambda result: result.epoch):
            rows = sorted(results[at], key=itemgetter(0))
            self.send_batch("out", RecordBatch([row for _, row in rows], at, [time for time, _ in rows]))
        self._last_epochs.forget_up_to(MAX_EPOCH if watermark == AFTER_ALL else earliest)
        self._session_ends.forget_up_to(watermark - self._assigner.size)
        self._hold(tag)
        self._overdue = None
        self.context.clear_problem("stalled")

    def on_wake(self) -> None:
        self._hold(self.context.first_tag())

    def _enter(self, found: _Key, spans: list[tuple[int, int]], value: Any, tag: Tag) -> None:
        add = self._join_sessions if self._assigner.merges else self._add
        copies = len(spans) > 1 and detached(value) is not value  # the function may change either argument
        for start, end in spans:
            add(found, start, end, tag.epoch, detached(value) if copies else value)

    def _enter_late(self, found: _Key, time: LateTime, value: Any, tag: Tag) -> None:
        """Add the value to those of its windows whose end had not passed in its own split."""
        spans = self._assigner.windows_of(time)
        if self._assigner.merges:
            still_open = spans if self._fits_open_session(found, time, spans[0][1]) else []
        else:
            still_open = [(start, end) for start, end in spans if end > time.watermark]
        if still_open:
            ((_, value),) = self._take(found, [(time, value)])
            self._enter(found, [(int(start), end) for start, end in still_open], value, tag)
        if spans and not still_open:
            self._turn_away(found.key, time, value, tag)
        elif len(still_open) < len(spans):
            self.context.count_loss("late", self.context.name, "its later sliding windows still took it")

    def _fits_open_session(self, found: _Key, time: LateTime, end: int) -> bool:
        """Whether the session that the record belongs to is open, and would be merged with none that has ended."""
        at = bisect_right(found.starts, time)
        if at and (end_before := found.windows.peek(found.starts[at - 1])[0]) > time:
            return bool(end_before > time.watermark)
        return end > time.watermark and self._session_ends.get(found.key, found.scope, BEFORE_ALL) <= time

    def _turn_away(self, key: Any, time: LateTime, value: Any, tag: Tag) -> None:
        if self.late_policy.heeded:
            self.context.count("late")
            self.send_by(LATE, [(key, self._as_given(value))], tag)
            return
        behind = f"the time {to_seconds(time)} came when its split's watermark was {to_seconds(time.watermark)}"
        if time.step not in self.late_policy.droppable:
            raise RecordError(
                f"a record is late, and its window has closed: {behind}. Give {time.step!r} a greater `lateness`, or "
                f'read `.late` of the window\'s result, or allow with_time to discard such records with late="drop"'
            )
        self.context.count_loss("late", self.context.name, behind)

    def _report_if_held_open(self) -> None:
        if not (self._prompt and self._heap and self._heap[0][0] <= self._newest):
            return
        since, newest = self._overdue = self._overdue or (self.context.now(), self._newest)
        if self._newest > newest and self.context.now() - since > _STALLED_SECONDS:
            self.context.report_problem(
                "stalled",
                "records keep coming, but no window closes, because a silent source or file holds the watermark back; "
                "give its with_time `idle`",
            )

    def _as_given(self, value: Any) -> Any:
        return value

    def _take(self, found: _Key, events: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        """The times and values to reduce."""
        return events

    def _finish(self, found: _Key, closed: _Closed) -> _Closed:
        return closed

    def _find(self, key: Any, scope: Tag) -> _Key:
        found = self._keys.get((key, scope))
        if found is None:
            windows = self.state.as_dict("open", key=key, tag=scope)
            found = self._keys[key, scope] = _Key(key, scope, windows, sorted(windows))
        return found

    def _add(self, found: _Key, start: int, end: int, epoch: int, value: Any) -> None:
        if (before := found.windows.peek(start)) is None:
            found.starts.insert(bisect_left(found.starts, start), start)
            self._newest = max(self._newest, start)
        else:
            self._epochs[before[1]] -= 1
            epoch, value = max(epoch, before[1]), self._merge(before[2], value)
        self._epochs[epoch] += 1
        found.windows[start] = (end, epoch, value)

    def _join_sessions(self, found: _Key, start: int, end: int, epoch: int, value: Any) -> None:
        starts, windows = found.starts, found.windows
        at = bisect_left(starts, end)
        while at and windows.peek(starts[at - 1])[0] > start:
            at -= 1
            other = starts.pop(at)
            other_end, other_epoch, other_value = windows.pop(other)
            self._epochs[other_epoch] -= 1
            start, end, epoch = min(start, other), max(end, other_end), max(epoch, other_epoch)
            value = self._merge(other_value, value)
        self._add(found, start, end, epoch, value)

    def _close(self, found: _Key, watermark: int) -> _Closed:
        starts, windows = found.starts, found.windows
        over = bisect_left(starts, watermark + 1, key=lambda start: windows.peek(start)[0])
        closed: list[Any] = [(start, *windows.pop(start)) for start in starts[:over]]
        del starts[:over]
        self._epochs.subtract(window[2] for window in closed)
        if closed and self._assigner.merges and self.late_policy.expected:
            self._session_ends.set(found.key, found.scope, closed[-1][1])
        closed = self._finish(found, closed)
        found.due = AFTER_ALL
        self._await_first(found)
        return closed

    def _await_first(self, found: _Key) -> None:
        if not found.starts:
            del self._keys[found.key, found.scope]
        elif (end := found.windows.peek(found.starts[0])[0]) < found.due:
            found.due = end
            heapq.heappush(self._heap, (end, next(self._order), found))

    def _hold(self, tag: Tag) -> None:
        self._epochs = +self._epochs
        if not self._prompt:
            self.context.hold(tag.with_(epoch=min(self._epochs)) if self._epochs else None)


@stored_as("WindowGather")
class WindowGather(WindowReduce):
    """A value is kept once, however many windows it is in, until the last of them closes."""

    def __init__(self, window: Window, *, prompt: bool, joins: bool = False) -> None:
        """If it `joins`, each value comes as `(side, value)`."""
        super().__init__(window, lambda ours, theirs: None, prompt=prompt)
        self._joins = joins
        self.sends_as = Sharing.SHARED if isinstance(window, Sliding) else Sharing.OWNED

    def _as_given(self, value: Any) -> Any:
        return value[1] if self._joins else value

    def _take(self, found: _Key, events: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        panes = self._assigner.panes_of([time for time, _ in events])
        used = dict.fromkeys(pane for pane in dict.fromkeys(panes) if self._assigner.windows_of(pane))
        kept = self.state.as_list("values", key=found.key, tag=found.scope)
        kept.extend(event for event, pane in zip(events, panes, strict=True) if pane in used)
        return list(used.items())

    def _finish(self, found: _Key, closed: _Closed) -> _Closed:
        if not closed:
            return closed
        events = sorted(self.state.as_list("values", key=found.key, tag=found.scope).peek_items(), key=itemgetter(0))
        times, values = [time for time, _ in events], [value for _, value in events]
        self.state.drop("values", key=found.key, tag=found.scope)
        if found.starts:
            needed = events[bisect_left(times, found.starts[0]) :]
            self.state.as_list("values", key=found.key, tag=found.scope).extend(needed)
        lists = [slice(bisect_left(times, start), bisect_left(times, end)) for start, end, _, _ in closed]
        if LateTime not in map(type, times):
            return [(*window[:3], values[part]) for window, part in zip(closed, lists, strict=True)]
        return [
            (start, end, epoch, [value for t, value in events[part] if type(t) is not LateTime or t.watermark < end])
            for (start, end, epoch, _), part in zip(closed, lists, strict=True)
        ]


def _by_key(records: list[Any]) -> dict[Any, list[Any]]:
    grouped: dict[Any, list[Any]] = {}
    for key, event in records:
        grouped.setdefault(key, []).append(event)
    return grouped
