"""The actors behind time windows. Their records are `(key, (time, value))`.

A *scope* is a tag's dimensions without its time. Windows are kept apart by scope, but span epochs. Each scope has one
event timer, for its first window, whatever that one's key. When some windows have closed, it is set for the next.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, Protocol, cast

from iceflow.codec.copying import IMMUTABLE, Sharing
from iceflow.model.kinds import kind_of, stored_as
from iceflow.model.tags import MAX_EPOCH, LogicalTime, Tag
from iceflow.model.times import AFTER_ALL, LateTime, to_seconds
from iceflow.operators.joins.sides import SIDES
from iceflow.operators.timed import Results, TimedOperator, scope_name
from iceflow.operators.windows.early import EARLY, EarlyResults
from iceflow.operators.windows.functions import NO_ACCUMULATOR, BadValue, Fold, Reduce, Reducer
from iceflow.operators.windows.last_results import LastResults
from iceflow.operators.windows.open_windows.base import Closed, OpenWindows, Record, Result
from iceflow.operators.windows.open_windows.fixed import ACCUMULATORS, FixedWindows, GatheringFixedWindows
from iceflow.operators.windows.open_windows.sessions import SessionWindows
from iceflow.operators.windows.open_windows.sliding import SlidingWindows
from iceflow.operators.windows.open_windows.stragglers import Stragglers
from iceflow.operators.windows.open_windows.values import GatheredValues
from iceflow.operators.windows.shapes import Fixed, SessionAssigner, SlidingAssigner, Span, Window, assigner_of
from iceflow.operators.windows.showing import MOST_SHOWN, AsRows, show_windows
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.diagnostics.key_state import StateTooLarge
from iceflow.runtime.rescale.own_state import MovesOwnState
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.runtime.timers.service import WALL_TIMER, Due

# The names of the state that is kept by key.
WINDOWS, CHUNKS, _STRAGGLERS = "windows", "chunks", "stragglers"
_LATEST_SESSIONS, _NEXT_WINDOWS, _LAST_RESULTS = "latest sessions", "next windows", "last results"

_ADDED_AT_ONCE = 20_000  # records; what is worked out for each then takes little memory, and stays in the CPU's cache
_SENT_AT_ONCE = 2048  # results, or gathered values; the windows that are left then wait for the next callback


class _WindowContext(Context, Protocol):
    """What windows need of their `RunningContext`, beyond what any actor gets."""

    held: LogicalTime | None
    frontier: list[LogicalTime]
    is_being_rescaled: bool


class _Scope:
    """The state of one scope."""

    def __init__(self, tag: Tag, windows: OpenWindows, values: GatheredValues, last_results: LastResults) -> None:
        self.tag, self.name = tag, scope_name(tag)
        self.windows = windows
        self.values = values  # only `gather` has any, unless its windows are fixed
        self.last_results = last_results


class TimeWindows(TimedOperator, MovesOwnState):
    """Sends the result of each key and window when the watermark reaches the window's end.

    A result gets the greatest epoch of its records, which is held open until then. A key's results must reach the next
    step in the order of their times, so none gets an earlier epoch than the last. If epochs only say when records
    arrived, none is held, and a result gets the current one.
    """

    why_too_late = "its window has closed"
    results_share_times = True
    marks_values = False  # each value arrives as `(mark, value)`
    as_rows: AsRows | None = None

    def __init__(self, window: Window, early: int | None) -> None:
        """`early` is the period of early results, in microseconds."""
        self._window, self.assigner, self._early_period = window, assigner_of(window), early
        self.are_fixed = isinstance(window, Fixed)
        if early is not None:
            self.outputs, self.side_outputs = (*self.outputs, EARLY), (*self.side_outputs, EARLY)

    def describe(self) -> str:
        return f"{kind_of(type(self))} in {self._window}"

    def on_start(self) -> None:
        self._timers, self._reducer = self.context.timers, self._make_reducer()
        self._early = None if self._early_period is None else EarlyResults(self.context, self._early_period)
        self._progress, self._holds = cast(_WindowContext, self.context), HeldEpochs()
        self._scopes: dict[str, _Scope] = {}  # by the name of their timers
        self._with_last_results: dict[str, _Scope] = {}
        self._tidied_at: tuple[int, int] | None = None  # the watermark and the least epoch then
        for name in (ACCUMULATORS, WINDOWS, _LATEST_SESSIONS, _LAST_RESULTS):
            for tag in self.state.tags(name):
                self._await_first_window(self._scope(tag))

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        for start in range(0, len(records), _ADDED_AT_ONCE):
            self._receive(records[start : start + _ADDED_AT_ONCE], tag)

    def _receive(self, records: list[Any], tag: Tag) -> None:
        scope, times = self._scope(tag), [event[0] for _, event in records]
        if tag.epoch and self._timers.keeps_epochs and not self._progress.is_being_rescaled:  # keys may be elsewhere
            scope.windows.settle()
        if LateTime not in map(type, times):
            self._add_on_time(scope, records, times, tag)
        else:
            for kind, run in groupby(records, lambda record: type(record[1][0])):
                if kind is LateTime:
                    for record in run:
                        self._add_late(scope, record, tag)
                else:
                    on_time = list(run)
                    self._add_on_time(scope, on_time, [event[0] for _, event in on_time], tag)
        self._await_first_window(scope)
        if not self._timers.keeps_epochs:
            if (newest_pane := self.assigner.panes_of([max(times)]))[0] > self._timers.next_in_event_time():
                self._stalls.on_records(newest_pane)
        elif (held := self._progress.held) is None or tag.epoch < held[0]:
            self.context.hold(tag)

    def on_due(self, due: Iterator[Due]) -> None:
        if (first := next(due, None)) is None:
            return
        due = chain([first], due)
        if first[0] != WALL_TIMER:
            self._close_windows(due)
        elif self._early is not None:
            self._early.send(due, self._running_results)

    def before_commit(self) -> None:
        """Let go of the epochs in which no window is open."""
        super().before_commit()
        context = self._progress
        earliest = self._holds.earliest() if self._timers.keeps_epochs else None
        self._holds.tidy()
        if context.held is not None and (earliest is None or earliest > context.held[0]):
            context.hold(None if earliest is None else Tag(earliest))
        if self._with_last_results and not context.is_being_rescaled:  # a key's windows may be elsewhere
            self._tidy_last_results()

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Any]]]:
        for scope in list(self._scopes.values()):
            if isinstance(scope.windows, FixedWindows):
                for parts in scope.windows.take_out(owners, own_index):
                    yield {owner: [(scope.tag.dimensions, *moved) for moved in part] for owner, part in parts.items()}

    def put_in(self, part: Any) -> None:
        windows = self._scope(Tag(0, (), part[0])).windows
        assert isinstance(windows, FixedWindows)
        windows.put_in(*part[1:])

    def show_key(self, key: Any) -> Any:
        """Close all of the key's windows in this copy of its state."""
        self._reducer, self._holds, self._scopes = self._make_reducer(), HeldEpochs(), {}
        results = []
        for tag in {tag for name in (ACCUMULATORS, WINDOWS, _LATEST_SESSIONS) for tag in self.state.tags(name)}:
            scope, rows = self._scope(tag), list[Any]()
            while scope.windows.next_end() is not None:
                self._finish(scope, closed := scope.windows.close(AFTER_ALL))
                rows += [(window, self._shown(value)) for window, value in closed.rows]
                if len(rows) > MOST_SHOWN:
                    raise StateTooLarge
            results.append((tag, rows))
        return show_windows(self.as_rows, results)

    # What the kinds of result differ in

    def _shown(self, result: Any) -> Any:
        return result

    def _make_reducer(self) -> Reducer:
        raise NotImplementedError

    def _fixed_windows(self, scope: Tag) -> FixedWindows:
        return FixedWindows(self.state, scope, self._holds, self.assigner, self._reducer)

    def _add(self, scope: _Scope, records: list[Record], spans: list[Span], tag: Tag) -> None:
        windows = scope.windows
        windows.add(records, spans, tag.epoch if self._timers.keeps_epochs else 0)
        if self._early is not None:
            marks = [(key, windows.mark_of(key, span)) for (key, _), span in zip(records, spans, strict=True)]
            self._early.note(scope.tag, marks)

    def _finish(self, scope: _Scope, closed: Closed) -> int:
        """Turn the accumulators into results, in place. Return how many values those have."""
        return len(closed.rows)

    def _running(self, scope: _Scope, key: Any, marks: list[Any]) -> Iterable[Result]:
        return scope.windows.running(key, marks)

    # Adding records

    def _add_on_time(self, scope: _Scope, records: list[Record], times: list[int], tag: Tag) -> None:
        assigner = self.assigner
        spans = assigner.spans_of(times)
        if isinstance(assigner, SlidingAssigner) and assigner.step > assigner.size:  # some records are in no window
            records = [record for record, (first, last) in zip(records, spans, strict=True) if first <= last]
            spans = [(first, last) for first, last in spans if first <= last]
        self._add(scope, records, spans, tag)

    def _add_late(self, scope: _Scope, record: Any, tag: Tag) -> None:
        """Add a late record to those of its windows that were still open by the watermark of its own split."""
        key, (time, value) = record
        (span,) = self.assigner.spans_of([time])
        if span[0] > span[1]:
            return
        still_open = scope.windows.still_open(key, span, time, scope.last_results.end_of(key))
        if still_open is None:
            self.reject_late((key, value[1] if self.marks_values else value), time, tag)
            return
        self._add(scope, [(key, (int(time), value))], [still_open], tag)
        if still_open != span:
            self.count_partly_late()

    def _await_first_window(self, scope: _Scope) -> None:
        """Set the scope's timer for its first window, or forget the scope if it has no state."""
        if (end := scope.windows.next_end()) is not None:
            self._timers.set(None, end - 1, scope.name)
        if scope.last_results.table:
            self._with_last_results[scope.name] = scope
        elif end is None and scope.name:
            del self._scopes[scope.name]

    # Sending results

    def _close_windows(self, due: Iterator[Due]) -> None:
        results, watermark, values = Results(), self._timers.watermark, 0
        for _, _, name, _, tag in due:
            if (scope := self._scopes.get(name)) is None:  # a rescale may bring a timer without its windows
                continue
            end = scope.windows.next_end()
            if end is not None and end <= watermark and (closed := scope.windows.close(watermark)).rows:
                values += self._finish(scope, closed)
                self._collect(scope, closed, tag.epoch, results)
            self._await_first_window(scope)
            if values >= _SENT_AT_ONCE:
                break
        for batch in results.batches():
            self.send_batch("out", batch)

    def _collect(self, scope: _Scope, closed: Closed, current_epoch: int, results: Results) -> None:
        """Give the results their tags."""
        scope.last_results.note(closed, self._timers.watermark)
        epochs, start = closed.epochs if self._timers.keeps_epochs else [current_epoch] * len(closed.rows), 0
        for epoch, run in groupby(epochs):
            rows, times = results[Tag(epoch, (), scope.tag.dimensions) if epoch else scope.tag]
            end = start + len(list(run))
            rows += closed.rows[start:end]
            times += closed.times[start:end]
            start = end
        if self._early is not None:
            for (key, _), _ in closed.rows:
                if not scope.windows.may_be_running(key, self._early.marks_of(key, scope.tag)):
                    self._early.forget(key, scope.tag)

    def _tidy_last_results(self) -> None:
        times = filter(None, (self._progress.held, *self._progress.frontier))
        progress = (self._timers.watermark, min((time[0] for time in times), default=MAX_EPOCH))
        if progress == self._tidied_at:
            return
        self._tidied_at, scopes, self._with_last_results = progress, self._with_last_results, {}
        for name, scope in scopes.items():
            if self._scopes.get(name) is scope:
                scope.last_results.tidy(*progress)
                self._await_first_window(scope)

    def _running_results(self, key: Any, tag: Tag, marks: list[Any]) -> list[Any]:
        scope = self._scope(tag)
        windows = self._running(scope, key, marks) if scope.windows.may_be_running(key, marks) else ()
        return [((key, (to_seconds(start), to_seconds(end))), value) for start, end, value in windows]

    # Scopes

    def _scope(self, tag: Tag) -> _Scope:
        name = scope_name(tag)
        if name not in self._scopes:
            state, tag = self.state, Tag(0, (), tag.dimensions)
            late_may_join_closed = isinstance(self.assigner, SessionAssigner) and self.late_policy.expected
            gap = self.assigner.size if late_may_join_closed else None
            values, last_results = state.by_subkey(CHUNKS, tag=tag), state.by_key(_LAST_RESULTS, tag=tag)
            windows = self._open_windows(tag)
            self._scopes[name] = _Scope(tag, windows, GatheredValues(values), LastResults(last_results, gap))
        return self._scopes[name]

    def _open_windows(self, scope: Tag) -> OpenWindows:
        if self.are_fixed:
            return self._fixed_windows(scope)
        state, table = self.state, self.state.by_subkey(WINDOWS, tag=scope)
        if isinstance(self.assigner, SlidingAssigner):
            progress = state.by_key(_NEXT_WINDOWS, tag=scope)
            return SlidingWindows(table, progress, self._holds, self.assigner, self._reducer)
        latest = state.by_key(_LATEST_SESSIONS, tag=scope)
        stragglers = Stragglers(state.by_subkey(_STRAGGLERS, tag=scope))
        return SessionWindows(latest, table, stragglers, self._holds, self.assigner.size, self._reducer)


@stored_as("WindowReduce")
class WindowReduce(TimeWindows):
    """Reduces the values of each key and window."""

    def __init__(self, window: Window, early: int | None, reduce: Reduce) -> None:
        super().__init__(window, early)
        self._reduce = reduce

    def _make_reducer(self) -> Reducer:
        return self._reduce.reducer(self.context)


@stored_as("WindowFold")
class WindowFold(TimeWindows):
    """Folds the values of each key and window. One with the mark 1 is an accumulator, made before the shuffle."""

    supports_on_error = marks_values = True

    def __init__(self, window: Window, early: int | None, fold: Fold) -> None:
        super().__init__(window, early)
        self._fold = fold

    def _make_reducer(self) -> Reducer:
        first, add, merge = self._fold.reducer(self.context)
        return Reducer(
            lambda marked: marked[1] if marked[0] else first(marked[1]),
            lambda accumulator, marked: (merge if marked[0] else add)(accumulator, marked[1]),
            merge,
        )

    def _add(self, scope: _Scope, records: list[Record], spans: list[Span], tag: Tag) -> None:
        if self.context.on_error == "fail":
            super()._add(scope, records, spans, tag)
            return
        for record, span in zip(records, spans, strict=True):
            try:
                super()._add(scope, [record], [span], tag)
            except BadValue as bad:
                key, (_, (_, value)) = record
                self.context.reject((key, value), bad.args[0])

    def _finish(self, scope: _Scope, closed: Closed) -> int:
        if type(self._fold.initial) not in IMMUTABLE:
            for _, accumulator in closed.rows:
                self._fold.checked("add", accumulator)
        return len(closed.rows)


@stored_as("WindowGather")
class WindowGather(TimeWindows):
    """Collects the values of each key and window into a list, in the order of their times.

    Sessions and sliding windows only track their bounds and epochs, and the values are kept apart from them.
    """

    def __init__(self, window: Window, early: int | None, *, joins: bool = False) -> None:
        """With `joins`, each value is marked with its side."""
        super().__init__(window, early)
        self.marks_values = joins
        self.sends_as = Sharing.SHARED if isinstance(self.assigner, SlidingAssigner) else Sharing.OWNED

    def _make_reducer(self) -> Reducer:
        return NO_ACCUMULATOR

    def _fixed_windows(self, scope: Tag) -> FixedWindows:
        return GatheringFixedWindows(self.state, scope, self._holds, self.assigner)

    def _add(self, scope: _Scope, records: list[Record], spans: list[Span], tag: Tag) -> None:
        if not self.are_fixed:
            chunks = scope.values.add_all(self.assigner, records, spans)
            records, spans = [(key, (0, None)) for key, _ in chunks], [span for _, span in chunks]
        super()._add(scope, records, spans, tag)

    def _finish(self, scope: _Scope, closed: Closed) -> int:
        rows, times, _ = closed
        if not self.are_fixed:
            close = scope.values.close
            rows[:] = [(window, close(window[0], time + 1)) for (window, _), time in zip(rows, times, strict=True)]
        return sum(len(values) for _, values in rows)

    def _shown(self, result: Any) -> Any:
        if not self.marks_values:
            return result
        return {side: [value for mark, value in result if mark == number] for number, side in enumerate(SIDES)}

    def _running(self, scope: _Scope, key: Any, marks: list[Any]) -> Iterable[Result]:
        windows = scope.windows.running(key, marks)
        return windows if self.are_fixed else scope.values.running(key, windows)
