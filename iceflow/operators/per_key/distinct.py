"""`distinct` with a `key`, and across epochs with `within`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.equality import as_key
from iceflow.codec.keys.groups import ALWAYS_KEYS
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime, to_seconds
from iceflow.operators.calls import then
from iceflow.operators.functions import BatchStep, per_record, unboxed
from iceflow.operators.per_key.ordering import InTimeOrder, PairsInOrder
from iceflow.operators.timed import scope_name
from iceflow.runtime.timers.service import Due


def keyed_by_function(key: Callable[[Any], Any]) -> BatchStep:
    """Return the step that gives each record the form that `keyed_by_value` does, but with the key `key(record)`."""
    key_by = per_record("key_by", key)

    def boxed(pairs: RecordBatch) -> RecordBatch:
        return pairs.with_rows([(k if type(k) in ALWAYS_KEYS else as_key(k), (row, None)) for k, row in pairs.rows])

    return lambda batch: then(key_by(batch), boxed)


@stored_as("DistinctWithin")
class DistinctWithin(InTimeOrder):
    """Drops a record if one with its key was passed on less than `within` before. See `keyed_by_value` for its input.

    A key's timer is all its state: it is set for the last moment at which a record is dropped. Records that differ in a
    dimension have timers of different names.
    """

    step = "distinct"
    adjustable_options = ("within",)

    def __init__(self, within: int) -> None:
        self._within = within

    def stored_options(self) -> Mapping[str, object]:
        return {"within": to_seconds(self._within)}

    def on_due(self, due: Iterator[Due]) -> None:
        timers, results, name = self.context.timers, PairsInOrder(), ""
        set_timer = timers.set if self.context.timed else timers.set_on_clock
        for port, key, boxed, time, tag in due:
            if port != "in":
                continue
            if tag is not results.tag:
                results.turn_to(tag)
                name = scope_name(tag)
            if (last_moment := timers.time_of(key, name)) is None or time > last_moment:
                set_timer(key, time + self._within - 1, name)
                results.rows.append((key, boxed))
                results.times.append(time)
        for pairs in results.batches():
            self.send_batch("out", pairs.with_rows(unboxed(pairs.rows)))

    def reject_late(self, record: Any, time: LateTime, tag: Tag) -> None:
        super().reject_late(unboxed([record])[0], time, tag)
