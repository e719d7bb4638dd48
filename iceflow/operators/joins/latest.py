"""The actors behind `join_asof` and `lookup`, which match each left value with the latest right value of its key.

A result has the tag and the event time of its left half.
"""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.tags import Tag
from iceflow.model.times import to_seconds
from iceflow.operators.basic import Operator
from iceflow.operators.joins.sides import LEFT, RIGHT, kind_of_join
from iceflow.operators.timed import Results, TimedOperator, scope_called, scope_name
from iceflow.runtime.actors.inspected import for_each_scope
from iceflow.runtime.timers.service import Due

RECORDS, TABLE = "records", "table"  # the inputs of a lookup
_NO_ENTRY = (-1, None)  # an entry of its table is an epoch and a value


class AsOfJoin(TimedOperator):
    """Takes both sides in order of event time, and so keeps only one right value for each key and scope.

    Right values of one time come in their order of arrival, and before the left values of that time. With `within`, a
    timer that is named after the scope frees a right value when it has become too old.
    """

    inputs = (RIGHT, LEFT)  # the order in which deferred records of one time come
    sends_as = Sharing.SHARED
    why_too_late = "later records have been matched"

    def __init__(self, how: str, within: int | None) -> None:
        self._how, self._within = how, within

    def describe(self) -> str:
        return kind_of_join(self._how, "as-of join")

    def stored_options(self) -> Mapping[str, object]:
        return {"within": "unlimited" if self._within is None else to_seconds(self._within)}

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        self.context.timers.defer(port, self.admit(batch))

    def on_due(self, due: Iterator[Due]) -> None:
        latest, timers, within = self.state.by_subkey("latest"), self.context.timers, self._within
        results, keeps_unmatched = Results(), self._how == "left"
        last_tag: Tag | None = None
        for port, key, value, time, tag in due:
            if tag is not last_tag:
                last_tag, scope, (rows, times) = tag, scope_name(tag), results[tag]
            if port == LEFT:
                if keeps_unmatched or (key, scope) in latest:
                    rows.append((key, (value, latest.peek((key, scope)))))
                    times.append(time)
            elif port == RIGHT:
                latest.put((key, scope), value)
                if within is not None:
                    timers.set(key, time + within, scope)
            else:
                latest.remove((key, value))  # a timer, whose name is the scope's
        for batch in results.batches():
            self.send_batch("out", batch)

    def show_key(self, key: Any) -> Any:
        latest = self.state.by_subkey("latest").peek_items()
        return for_each_scope((scope_called(scope), value) for (_, scope), value in latest)


class TableLookup(Operator):
    """Keeps the last value of each key and scope of a table. The engine holds the records back until that is loaded.

    A value never replaces one of a later epoch, since an instance may get the epochs of its producers in any order.
    """

    inputs, tables, timed_inputs = (RECORDS, TABLE), (TABLE,), (RECORDS,)
    expands = False
    state_is_keyed = True
    sends_as = Sharing.SHARED

    def __init__(self, how: str) -> None:
        self._how = how

    def describe(self) -> str:
        return kind_of_join(self._how, "lookup")

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        epoch, table = batch.tag.epoch, self.state.by_key(TABLE, tag=batch.tag.with_(epoch=0))
        entries = list(table.peek_each(map(itemgetter(0), batch.rows), _NO_ENTRY))
        found = zip(batch.rows, entries, strict=True)
        if port == TABLE:
            table.update({key: (epoch, value) for (key, value), (since, _) in found if since <= epoch})
            return
        results = batch.with_rows([(key, (value, partner)) for (key, value), (_, partner) in found])
        if self._how == "inner":
            results = results.where([entry is not _NO_ENTRY for entry in entries])
        self.send_batch("out", results)

    def show_key(self, key: Any) -> Any:
        return for_each_scope((scope, value) for scope, (_, value) in self.entries_by_tag(TABLE, key))
