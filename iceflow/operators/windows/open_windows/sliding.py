"""Sliding windows, which are stored as panes: each value is added to one accumulator, however many windows it is in.

A pane is known by its span, `(first, last)`: it is part of the windows whose ends are from `first` to `last`. A late
record has a pane of its own, with a later `first`. Once a pane's first window has closed, no record can change it.
"""

from collections.abc import Callable, Collection, Iterator
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, TypeAlias

from iceflow.codec.copying import IMMUTABLE, detached
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime, to_seconds
from iceflow.operators.windows.functions import Reducer
from iceflow.operators.windows.open_windows.base import Closed, OpenWindows, Record, Result, Schedule
from iceflow.operators.windows.shapes import SlidingAssigner, Span
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.state.containers import StateDict

Merge: TypeAlias = Callable[[Any, Any], Any]
_Pane: TypeAlias = tuple[int, int, Any]  # its `last`, its `first`, and its accumulator
_Stack: TypeAlias = list[tuple[_Pane, Any]]  # each pane with the total of itself and all below it

_LAST_AND_FIRST = itemgetter(0, 1)


class _PaneSweep:
    """Moves a window over one key's panes, at the cost of a few merges for each pane and each window.

    This is the usual queue of two stacks. Panes enter `recent`, which has one total. When one of those must leave, all
    go onto a stack, with the first to leave on top. Late panes can leave before those that entered earlier, so there
    may be several stacks. Each is made at most half as high as the one before, so they are few.

    Panes and totals are needed again, so `merge` only ever gets copies of them.
    """

    __slots__ = ("end", "recent", "recent_last", "recent_total", "stacks", "waiting")

    def __init__(self, end: int) -> None:
        self.end = end  # of the next window
        self.waiting: list[Span] = []  # a heap of the panes that have not entered
        self.recent: list[_Pane] = []
        self.recent_last = AFTER_ALL  # the least `last` in `recent`
        self.recent_total: Any = None
        self.stacks: list[_Stack] = []

    def enter(self, key: Any, table: StateDict, merge: Merge) -> None:
        """Take in the panes whose first window is the one at `end`, or an earlier one."""
        waiting = self.waiting
        while waiting and waiting[0][0] <= self.end:
            span = first, last = heappop(waiting)
            accumulator = table.peek((key, span))[1]
            copy = detached(accumulator)
            self.recent_total = merge(self.recent_total, copy) if self.recent else copy
            self.recent.append((last, first, accumulator))
            if last < self.recent_last:
                self.recent_last = last

    def total(self, merge: Merge) -> Any:
        if not self.stacks:
            return detached(self.recent_total)
        total = detached(self.stacks[0][-1][1])
        for stack in self.stacks[1:]:
            total = merge(total, detached(stack[-1][1]))
        return merge(total, detached(self.recent_total)) if self.recent else total

    def leave(self, merge: Merge) -> list[Span]:
        """Remove and return the panes whose last window is before the one at `end`."""
        end, gone = self.end, []
        for stack in self.stacks:
            while stack and stack[-1][0][0] < end:
                last, first, _ = stack.pop()[0]
                gone.append((first, last))
        if not all(self.stacks):
            self.stacks = [stack for stack in self.stacks if stack]
        if self.recent_last < end:
            staying = []
            for pane in self.recent:
                if pane[0] < end:
                    gone.append((pane[1], pane[0]))
                else:
                    staying.append(pane)
            if staying:
                self._stack(staying, merge)
            self.recent, self.recent_last, self.recent_total = [], AFTER_ALL, None
        return gone

    def all_spans(self) -> list[Span]:
        entered = [*self.recent, *(pane for stack in self.stacks for pane, _ in stack)]
        return self.waiting + [(first, last) for last, first, _ in entered]

    def _stack(self, panes: list[_Pane], merge: Merge) -> None:
        while self.stacks and len(self.stacks[-1]) < 2 * len(panes):
            panes += [pane for pane, _ in self.stacks.pop()]
        stack: _Stack = []
        for pane in sorted(panes, key=_LAST_AND_FIRST, reverse=True):
            stack.append((pane, merge(detached(pane[2]), detached(stack[-1][1])) if stack else pane[2]))
        self.stacks.append(stack)


class _ClosingSweep(_PaneSweep):
    """The sweep that closes a key's windows."""

    __slots__ = ("epoch", "last_epoch", "last_total", "same_until")

    def __init__(self, end: int, last_epoch: int) -> None:
        super().__init__(end)
        self.epoch = self.last_epoch = last_epoch  # of the next result, and of the one before
        # The windows that end before `same_until` have the last one's panes, and share its total, which is immutable.
        self.same_until, self.last_total = BEFORE_ALL, None

    def next_change(self) -> int:
        """Return the first end at which a pane enters, or after which one leaves."""
        leaving = min([self.recent_last, *(stack[-1][0][0] for stack in self.stacks)])
        return min(leaving, self.waiting[0][0]) if self.waiting else leaving


class SlidingWindows(OpenWindows):
    """`table` maps `(key, span)` to `(epoch, accumulator)`.

    Panes do not tell which of their windows have closed. So once one has, `progress` maps the key to the end of its
    next window and the epoch of its last. Each key holds the epoch of its next window.
    """

    def __init__(
        self, table: StateDict, progress: StateDict, holds: HeldEpochs, assigner: SlidingAssigner, reducer: Reducer
    ) -> None:
        self._table, self._progress, self._holds = table, progress, holds
        self._assigner, self._reducer = assigner, reducer
        self._peek: Callable[[Any], Any] = dict.get.__get__(table)  # `table.peek`, without a Python call
        self._sweeps: dict[Any, _ClosingSweep] = {}
        self._has_epochs = any(epoch for _, (epoch, _) in table.peek_items())  # other than 0
        for key, span in table:
            if key not in self._sweeps:
                self._sweeps[key] = _ClosingSweep(*progress.get(key, (0, 0)))
            heappush(self._sweeps[key].waiting, span)
        for key, sweep in self._sweeps.items():
            if key not in progress:
                sweep.end = sweep.waiting[0][0]
            holds[sweep.epoch] += 1
            self._find_epoch(key, sweep)
        self._schedule = Schedule((sweep.end, key) for key, sweep in self._sweeps.items())

    def add(self, records: list[Record], spans: list[Span], epoch: int) -> None:
        put, peek, sweeps, (first, add, _) = self._table.put, self._peek, self._sweeps, self._reducer
        self._has_epochs |= epoch > 0
        changed: dict[Any, _ClosingSweep] = {}  # the keys whose next window has
        for (key, (_, value)), span in zip(records, spans, strict=True):
            if (before := peek(pane := (key, span))) is None:
                put(pane, (epoch, first(value)))
                sweep = self._add_pane(key, span)
            elif before[0] < epoch:
                put(pane, (epoch, add(before[1], value)))
                sweep = sweeps[key]
            else:
                put(pane, (before[0], add(before[1], value)))
                continue
            if span[0] <= sweep.end:
                changed[key] = sweep
        for key, sweep in changed.items():
            self._find_epoch(key, sweep)

    def still_open(self, key: Any, span: Span, time: LateTime, closed_until: int) -> Span | None:
        first = max(span[0], self._assigner.first_end(time.watermark))
        return (first, span[1]) if first <= span[1] else None

    def next_end(self) -> int | None:
        return self._schedule.first_end()

    def close(self, watermark: int) -> Closed:
        """They all have the same end, so their totals together are no larger than the state."""
        schedule, sweeps, step = self._schedule, self._sweeps, self._assigner.step
        end, rows, epochs, progress = schedule.first_end(), [], [], {}
        assert end is not None
        bounds = (to_seconds(end - self._assigner.size), to_seconds(end))
        for key in schedule.take(end):
            if (sweep := sweeps.get(key)) is None or sweep.end != end:
                continue
            sweep.last_epoch = sweep.epoch
            epochs.append(sweep.epoch)
            if end < sweep.same_until:
                rows.append(((key, bounds), sweep.last_total))
                sweep.end += step
            else:
                rows.append(((key, bounds), self._move_on(key, sweep)))
                if key not in sweeps:
                    continue
            schedule.add(sweep.end, key)
            progress[key] = (sweep.end, sweep.last_epoch)
            if self._has_epochs:
                self._find_epoch(key, sweep)
        self._progress.update(progress)
        return Closed(rows, [end - 1] * len(rows), epochs)

    def mark_of(self, key: Any, span: Span) -> Any:
        return span

    def may_be_running(self, key: Any, marks: list[Any]) -> bool:
        return key in self._sweeps

    def running(self, key: Any, marks: Collection[Any]) -> Iterator[Result]:
        closing, merge = self._sweeps[key], self._reducer.merge
        sweep = _PaneSweep(closing.end)
        earliest, latest = min(first for first, _ in marks), max(last for _, last in marks)
        sweep.waiting = sorted(span for span in closing.all_spans() if span[0] <= latest and span[1] >= earliest)
        for first, last in sorted(marks):
            sweep.end = max(sweep.end, first)
            while sweep.end <= last:
                sweep.enter(key, self._table, merge)
                sweep.leave(merge)
                yield sweep.end - self._assigner.size, sweep.end, sweep.total(merge)
                sweep.end += self._assigner.step

    def _add_pane(self, key: Any, span: Span) -> _ClosingSweep:
        first = span[0]
        if (sweep := self._sweeps.get(key)) is None:
            sweep = self._sweeps[key] = _ClosingSweep(first, 0)
            self._schedule.add(first, key)
            self._holds[0] += 1
        elif first < sweep.end:
            sweep.end = first
            self._schedule.add(first, key)
            if key in self._progress:
                self._progress.put(key, (first, sweep.last_epoch))
        heappush(sweep.waiting, span)
        if first < sweep.same_until:
            sweep.same_until = first
        return sweep

    def _move_on(self, key: Any, sweep: _ClosingSweep) -> Any:
        """Return the total of the key's next window, and go on to the one after. Forget the key if it has none."""
        merge = self._reducer.merge
        sweep.enter(key, self._table, merge)
        total = sweep.total(merge)
        sweep.end += self._assigner.step
        if not (gone := sweep.leave(merge)):
            if type(total) in IMMUTABLE:
                sweep.same_until, sweep.last_total = sweep.next_change(), total
            return total
        for span in gone:
            self._table.remove((key, span))
        if not (sweep.recent or sweep.stacks):
            if sweep.waiting:
                sweep.end = sweep.waiting[0][0]
            else:
                del self._sweeps[key]
                self._progress.pop(key, None)
                self._holds[sweep.epoch] -= 1
        return total

    def _find_epoch(self, key: Any, sweep: _ClosingSweep) -> None:
        """Work out and hold the epoch of the key's next window."""
        if not self._has_epochs:
            return
        epoch, waiting, places = sweep.last_epoch, sweep.waiting, [0]
        for at in places:  # the panes that enter next are at the top of the heap
            if at < len(waiting) and waiting[at][0] <= sweep.end:
                epoch = max(epoch, self._peek((key, waiting[at]))[0])
                places += (2 * at + 1, 2 * at + 2)
        self._holds[sweep.epoch] -= 1
        self._holds[epoch] += 1
        sweep.epoch = epoch
