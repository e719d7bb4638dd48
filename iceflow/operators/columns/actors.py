"""The actors behind `aggregate`. They get partial aggregates as columns, and send their results as columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.arrays import Numbers, from_numpy
from iceflow.model.kinds import kind_of, stored_as
from iceflow.model.tags import Tag
from iceflow.model.times import AFTER_ALL, SECOND
from iceflow.operators.basic import Operator
from iceflow.operators.columns.chunks import ChunkStore
from iceflow.operators.columns.grouping import END, START, Grouping, overflow
from iceflow.operators.columns.partials import LAST, ends_of, in_order_of_ends, results, totals, with_ends
from iceflow.operators.columns.times import window_starts
from iceflow.operators.timed import TimedOperator, scope_name
from iceflow.operators.windows.shapes import SlidingAssigner, Window, assigner_of, has_whole_seconds
from iceflow.runtime.actors.inspected import NO_STATE, for_each_tag, labelled
from iceflow.runtime.rescale.own_state import MovesOwnState
from iceflow.runtime.timers.service import Due

_ROWS_AT_ONCE = 2**16  # about this many partials are turned into results before backpressure can act


class _Aggregator(Operator, MovesOwnState):
    """What the two actors share."""

    takes_columns = supports_on_error = state_is_keyed = keys_are_tuples = True

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping

    def stored_options(self) -> Mapping[str, object]:
        return self._grouping.stored_options()

    def on_start(self) -> None:
        self._chunks = ChunkStore(self.state, self._grouping)

    def before_commit(self) -> None:
        super().before_commit()
        self._chunks.save()

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Any]]]:
        for parts in self._chunks.take_out(owners, own_index):
            yield {owner: [part] for owner, part in parts.items()}

    def put_in(self, part: Any) -> None:
        self._chunks.put_in(part)

    def _partials_by_scope(self, is_wanted: Callable[[Any], bool]) -> list[tuple[Tag, pa.Table]]:
        chunks = ChunkStore(self.state, self._grouping)
        found = ((scope, chunks.partials_of(scope, is_wanted)) for scope in sorted(chunks.scopes, key=repr))
        return [(scope, partials) for scope, partials in found if len(partials)]

    def _as_shown(self, finished: pa.Table, bounds: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the result rows for some `totals`, with sums that overflow as they are."""
        table, overflows = results(self._grouping, finished, bounds)
        return [row | overflows.get(at, {}) for at, row in enumerate(table.to_pylist())]

    def _send(self, finished: pa.Table, bounds: Mapping[str, Any], tag: Tag, times: Numbers | None = None) -> None:
        """Send the results for some `totals`."""
        table, overflows = results(self._grouping, finished, bounds)
        batch: RecordBatch = ColumnBatch(table, tag, times)
        if overflows:
            for row, sums in zip(batch.take(list(overflows)).rows, overflows.values(), strict=True):
                name = next(iter(sums))
                self.context.reject(row | sums, overflow(name, self._grouping.results[name], sums[name]), tag)
            batch = batch.without(overflows)
        self.send_batch("out", batch)


@stored_as("TagAggregate")
class TagAggregate(_Aggregator):
    """Sends the result of each key when its tag is complete."""

    per_tag_step = "aggregate"

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        self.notify_at(batch.tag)
        self._chunks.add(batch.tag, batch.columns, batch.tag.epoch)

    def on_notify(self, tag: Tag) -> None:
        if numbers := list(self._chunks.scopes.get(tag, ())):  # a rescale may have taken them all
            parts = self._chunks.take_in_parts(tag, numbers)[0]
            while parts:
                self._send(totals(self._grouping, parts.pop()), {}, tag)

    def search_for_key(self, is_wanted: Callable[[Any], bool]) -> Any:
        found = self._partials_by_scope(is_wanted)
        return for_each_tag((tag, self._as_shown(totals(self._grouping, partials), {})[0]) for tag, partials in found)


@stored_as("WindowAggregate")
class WindowAggregate(_Aggregator, TimedOperator):
    """Sends the result of each key and fixed or sliding window when the watermark reaches the window's end.

    A scope is a tag's dimensions without its time. Each has one timer, for its first window, whatever that one's key.
    Beside partials, the actor gets the notices of `missed_windows`.
    """

    why_too_late = "its window has closed"
    results_share_times = True

    def __init__(self, grouping: Grouping, window: Window) -> None:
        super().__init__(grouping)
        self._window, self._assigner = window, assigner_of(window)

    def describe(self) -> str:
        return f"{kind_of(type(self))} in {self._window}"

    def on_start(self) -> None:
        super().on_start()
        for scope in self._chunks.scopes:
            self._await_first_window(scope)

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if batch.columns is None:
            for _, (time, row, is_taken) in batch.rows:
                if is_taken:
                    self.count_partly_late()
                else:
                    self.reject_late(row, time, batch.tag)
            return
        scope, timers = Tag(0, (), batch.tag.dimensions), self.context.timers
        self._chunks.add(scope, batch.columns, batch.tag.epoch if timers.keeps_epochs else 0)
        self._await_first_window(scope)
        if (newest_start := int(ends_of(batch.columns).max()) - self._assigner.size) > timers.next_in_event_time():
            self._stalls.on_records([newest_start])

    def on_due(self, due: Iterator[Due]) -> None:
        """Close some windows of one scope. If more are due, its timer then fires again."""
        if (timer := next(due, None)) is None or (scope := Tag(0, (), timer[4].dimensions)) not in self._chunks.scopes:
            return
        numbers, limit = self._first_chunks(scope)
        if numbers:
            parts, epoch = self._chunks.take_in_parts(scope, numbers)
            if len(parts) > 1:  # their one window closes in all of them before the next does in any
                limit = min(limit, int(ends_of(parts[0])[0]))
            tag = Tag(max(epoch, timer[4].epoch), (), scope.dimensions)
            while parts:
                closing, still_open = self._divide(parts.pop(), limit)
                self._chunks.put_back(scope, still_open, epoch)
                self._send_windows(totals(self._grouping, closing), tag)
        self._await_first_window(scope)

    def search_for_key(self, is_wanted: Callable[[Any], bool]) -> Any:
        shown = []
        for scope, partials in self._partials_by_scope(is_wanted):
            while len(partials):
                closing, partials = self._divide(partials, AFTER_ALL)
                finished = in_order_of_ends(totals(self._grouping, closing))
                shown += [labelled(scope, row) for row in self._as_shown(finished, self._bounds_of(finished))]
        return shown or NO_STATE

    def _first_chunks(self, scope: Tag) -> tuple[list[int], int]:
        """Choose the chunks to close windows from. Return them, and a time up to which they have all windows' ends."""
        in_order = sorted(self._chunks.scopes[scope].items(), key=lambda entry: entry[1].first_end)
        numbers: list[int] = []
        rows, watermark = 0, self.context.timers.watermark
        for number, chunk in in_order:
            if chunk.first_end > watermark or (rows >= _ROWS_AT_ONCE and chunk.first_end > in_order[0][1].first_end):
                return numbers, min(watermark, chunk.first_end - 1)
            numbers.append(number)
            rows += chunk.rows
        return numbers, watermark

    def _divide(self, partials: pa.Table, limit: int) -> tuple[pa.Table, pa.Table]:
        """Return the partials of some first windows that end by `limit`, once for each window, and those to keep."""
        ends = ends_of(partials)
        if not isinstance(assigner := self._assigner, SlidingAssigner):
            return partials.filter(from_numpy(ends <= limit)), partials.filter(from_numpy(ends > limit))
        if (most := _ROWS_AT_ONCE * min(assigner.step, assigner.size) // assigner.size) < len(ends):
            limit = min(limit, int(np.partition(ends, most)[most]))
        lasts, step = ends_of(partials, LAST), assigner.step
        windows = np.maximum((np.minimum(lasts, limit) - ends) // step + 1, 0)  # how many of each row's now close
        row_of = np.repeat(np.arange(len(ends)), windows)
        place_in_row = np.arange(len(row_of)) - (np.cumsum(windows) - windows)[row_of]
        closing = with_ends(partials.take(from_numpy(row_of)), ends[row_of] + place_in_row * step)
        next_ends = ends + windows * step
        return closing, with_ends(partials, next_ends).filter(from_numpy(next_ends <= lasts))

    def _send_windows(self, finished: pa.Table, tag: Tag) -> None:
        finished = in_order_of_ends(finished)
        self._send(finished, self._bounds_of(finished), tag, ends_of(finished) - 1)

    def _bounds_of(self, finished: pa.Table) -> dict[str, Any]:
        """Return the columns with the start and the end of each row's window, in seconds."""
        ends, is_whole = ends_of(finished), has_whole_seconds(self._window)
        bounds = {START: window_starts(self._assigner, ends), END: ends}
        return {name: from_numpy(times // SECOND if is_whole else times / SECOND) for name, times in bounds.items()}

    def _await_first_window(self, scope: Tag) -> None:
        if chunks := self._chunks.scopes.get(scope, {}).values():
            at, epoch = min(chunk.first_end for chunk in chunks) - 1, min(chunk.epoch for chunk in chunks)
            self.context.timers.set(None, at, scope_name(scope), Tag(epoch, (), scope.dimensions))
