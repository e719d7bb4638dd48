"""Early results: the running values of the open windows that have changed, sent on a schedule of the wall clock."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from iceflow.model.tags import Tag
from iceflow.model.times import SECOND
from iceflow.operators.timed import scope_name
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.timers.service import Due

EARLY = "early"  # the name of their output

_ROWS_AT_ONCE = 10_000  # the keys that are left then wait for the next callback


class EarlyResults:
    """Keeps *marks* that say which of a key's windows have changed, and a wall timer for each key that has any."""

    def __init__(self, context: Context, period: int) -> None:
        self._context, self._period = context, period
        self._marks: dict[tuple[Any, Tag], list[Any]] = {}
        for scope in context.state.tags("changed"):
            for key, mark in context.state.by_subkey("changed", tag=scope):
                self._marks.setdefault((key, scope), []).append(mark)

    def note(self, scope: Tag, changes: Iterable[tuple[Any, Any]]) -> None:
        """Take pairs of a key and a mark."""
        context, table = self._context, self._context.state.by_subkey("changed", tag=scope)
        due = (int(context.wall() * SECOND) // self._period + 1) * self._period
        for change in changes:
            if change not in table:
                table[change] = None
                marks = self._marks.setdefault((change[0], scope), [])
                marks.append(change[1])
                if len(marks) == 1:
                    context.timers.set_on_clock(change[0], due, EARLY + scope_name(scope), scope)

    def forget(self, key: Any, scope: Tag) -> list[Any]:
        """Remove and return a key's marks."""
        if marks := self._marks.pop((key, scope), []):
            self._context.state.by_subkey("changed", tag=scope).take([(key, mark) for mark in marks])
            self._context.timers.cancel(key, EARLY + scope_name(scope))
        return marks

    def marks_of(self, key: Any, scope: Tag) -> list[Any]:
        return self._marks.get((key, scope), [])

    def send(self, due: Iterator[Due], running: Callable[[Any, Tag, list[Any]], Iterable[Any]]) -> None:
        """Handle wall timers. `running(key, scope, marks)` gives the records to send."""
        context, rows, sent = self._context, dict[Tag, list[Any]](), 0
        for _, key, name, _, tag in due:
            scope = Tag(0, (), tag.dimensions)
            if sent >= _ROWS_AT_ONCE:
                context.timers.set_on_clock(key, int(context.wall() * SECOND) + 1, name, scope)
                continue
            results = list(running(key, scope, self.forget(key, scope)))
            rows.setdefault(tag, []).extend(results)
            sent += len(results)
        for tag, results in rows.items():
            context.send_by(EARLY, results, tag)
