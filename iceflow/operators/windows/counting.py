"""The actor behind `Count` windows. Its records are `(key, value)`, with or without event times."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import detached
from iceflow.model.kinds import kind_of, stored_as
from iceflow.model.tags import Tag
from iceflow.operators.timed import Results, TimedOperator, scope_name
from iceflow.operators.windows.early import EARLY, EarlyResults
from iceflow.operators.windows.functions import NO_ACCUMULATOR, BadValue, Fold, Reduce
from iceflow.operators.windows.shapes import Count
from iceflow.operators.windows.showing import AsRows, show_windows
from iceflow.runtime.actors.actor import EventTimeUse
from iceflow.runtime.timers.service import EVENT_TIMER, WALL_TIMER, Due, Timers

_NO_VALUES = (0, 0, None)


@stored_as("CountWindows")
class CountWindows(TimedOperator):
    """Takes each key's values in order of event time, or else of epochs, and sends a result for every `n` of them.

    The state `"counts"` has, for each key, how many values it has had, their greatest epoch, and the accumulator of its
    open window. Each key has a timer for the end of the input, which sends what is left and frees the state.

    Results have no event time, since a short last window would need one that the watermark has long passed.
    """

    timed_inputs = ()
    as_rows: AsRows | None = None

    def __init__(self, window: Count, early: int | None, how: Reduce | Fold | None, *, endless: bool) -> None:
        """Without `how`, it gathers. If the input is `endless`, an open window may never fill, and holds no epoch."""
        self._window, self._length = window, window.__iceflow_length__
        self._early_period, self._how, self._endless = early, how, endless
        self.supports_on_error = isinstance(how, Fold)
        if early is not None:
            self.outputs, self.side_outputs = (*self.outputs, EARLY), (*self.side_outputs, EARLY)

    def describe(self) -> str:
        how = "gather" if self._how is None else "fold" if isinstance(self._how, Fold) else "reduce"
        return f"{kind_of(type(self))} {how} in {self._window}"

    def use_of_event_time(self) -> EventTimeUse:
        return "optional"

    def on_start(self) -> None:
        self._reducer = NO_ACCUMULATOR if self._how is None else self._how.reducer(self.context)
        self._early = None if self._early_period is None else EarlyResults(self.context, self._early_period)
        self._scopes = {scope_name(scope): scope for scope in self.state.tags("counts")}  # by their timers' name

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        timers, tag = self.context.timers, batch.tag
        if batch.times:
            timers.defer(port, self.admit(batch))
        elif tag.epoch > timers.watermark or timers.any_due():
            timers.defer(port, batch.at_time(tag.epoch))
        else:  # no record can come before these
            self._add(batch.rows, tag, results := Results())
            self._send(results)

    def on_due(self, due: Iterator[Due]) -> None:
        results, pairs = Results(), list[tuple[Any, Any]]()
        current = self.context.first_tag()
        for item in due:
            port, key, value, _, tag = item
            if port == WALL_TIMER:
                if self._early is not None:
                    self._early.send(chain([item], due), self._running_results)
                continue
            if port == EVENT_TIMER or (tag is not current and tag != current):
                self._add(pairs, current, results)
                pairs, current = [], tag
            if port == EVENT_TIMER:
                self._finish(key, value, tag, results)
            else:
                pairs.append((key, value))
        self._add(pairs, current, results)
        self._send(results)

    def show_key(self, key: Any) -> Any:
        """The bounds are those of the values so far, as in an early result."""
        scopes = [scope for scope, _ in self.entries_by_tag("counts", key)]
        return show_windows(self.as_rows, [(scope, self._running_results(key, scope, [])) for scope in scopes])

    def _send(self, results: Results) -> None:
        for batch in results.batches():
            self.send_batch("out", batch)

    def _add(self, pairs: list[tuple[Any, Any]], tag: Tag, results: Results) -> None:
        if not pairs:
            return
        scope = self._scopes.setdefault(name := scope_name(tag), tag.with_(epoch=0))
        counts, values = self.state.by_key("counts", tag=scope), self.state.by_subkey("values", tag=scope)
        length, (first, add, _) = self._length, self._reducer
        peek, gathers, own_epoch = dict.get.__get__(counts), self._how is None, tag.epoch
        changed: dict[Any, tuple[int, int, Any]] = {}  # the new counts; a builtin dict is much quicker to assign to
        rows, timers = results[tag][0], self.context.timers
        holds_epochs = timers.keeps_epochs and not self._endless
        new_timers: dict[Any, None] = {}  # the keys that need a timer, or whose timer must hold another epoch
        for key, value in pairs:
            count, epoch, accumulator = changed.get(key) or peek(key, _NO_VALUES)
            try:
                accumulator = add(accumulator, value) if (place := count % length) else first(value)
            except BadValue as bad:
                self.context.reject((key, value), bad.args[0], tag)
                continue
            if gathers:
                values.put((key, count), value)
            if epoch < own_epoch:
                epoch, new_timers[key] = own_epoch, None
            elif not place:
                new_timers[key] = None
            if place + 1 < length:
                changed[key] = (count + 1, epoch, accumulator)
                continue
            changed[key] = (count + 1, epoch, None)
            new_timers[key] = None
            result = self._close(key, scope, count + 1, accumulator)
            (rows if epoch == own_epoch else results[tag.with_(epoch=epoch)][0]).append(result)
        counts.update(changed)
        holding = Tag(own_epoch)
        for key in new_timers:
            count, epoch, _ = changed[key]
            if epoch != holding.epoch:
                holding = Tag(epoch)
            timers.set(key, Timers.AT_THE_END, name, holding if holds_epochs and count % length else None)
        if self._early is not None:
            self._early.note(scope, [(key, None) for key, _ in pairs if key in counts])

    def _finish(self, key: Any, name: str, tag: Tag, results: Results) -> None:
        scope, timers = self._scopes[name], self.context.timers
        timers.cancel(key, name)  # the key's last values may have set it again
        count, epoch, accumulator = self.state.by_key("counts", tag=scope).pop(key)
        if count % self._length:
            is_held = timers.keeps_epochs and not self._endless
            at = scope.with_(epoch=epoch if is_held else max(epoch, tag.epoch))
            results[at][0].append(self._close(key, scope, count, accumulator))
        if self._early is not None:
            self._early.forget(key, scope)

    def _close(self, key: Any, scope: Tag, end: int, accumulator: Any) -> Any:
        """Return the result of the window whose last value is the one before the position `end`."""
        start = (end - 1) // self._length * self._length
        if self._how is None:
            values = self.state.by_subkey("values", tag=scope).take([(key, at) for at in range(start, end)])
            accumulator = [value for _, value in values]
        elif isinstance(self._how, Fold):
            self._how.checked("add", accumulator)
        return (key, (start, end)), accumulator

    def _running_results(self, key: Any, scope: Tag, marks: list[Any]) -> list[Any]:
        end, _, accumulator = self.state.by_key("counts", tag=scope).peek(key)
        start = end - end % self._length
        if self._how is None:
            values = self.state.by_subkey("values", tag=scope)
            accumulator = [values.peek((key, at)) for at in range(start, end)]
        return [((key, (start, end)), detached(accumulator))] if start < end else []
