"""What the operators that work in event time have in common: late records, and results with tags and times."""

import ast
from functools import cached_property
from typing import Any, NamedTuple

from iceflow.codec.batch import RecordBatch
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime, to_seconds
from iceflow.operators.basic import Operator
from iceflow.operators.stalls import StallWatch
from iceflow.runtime.actors.actor import EventTimeUse

LATE = "late"  # the output for the records that came too late


def scope_name(tag: Tag) -> str:
    """Return a name for the tag's dimensions, by which a step that spans epochs keeps state and timers apart."""
    return repr(tag.dimensions) if tag.dimensions else ""


def scope_called(name: str) -> Tag:
    """Return the scope that has this `scope_name`."""
    return Tag(0, (), ast.literal_eval(name) if name else ())


class LatePolicy(NamedTuple):
    """What a step does with a late record that it can no longer use."""

    is_read: bool = False  # some step reads the `late` output
    droppable: frozenset[str] = frozenset()  # the `with_time` steps that allow their late records to be dropped
    # All of them do. A record that has waited in a step through an upgrade may then have any name of one.
    drops_all: bool = False
    expected: bool = False  # some `with_time` of the flow passes late records on


class TimedOperator(Operator):
    """A keyed operator that needs event times, and has an output for late records."""

    timed_inputs: tuple[str, ...] | None = None
    state_is_keyed = True
    outputs: tuple[str, ...] = ("out", LATE)
    side_outputs: tuple[str, ...] = (LATE,)
    late_policy = LatePolicy()  # set when the flow is compiled
    why_too_late = "its turn has passed"

    def use_of_event_time(self) -> EventTimeUse:
        return "required"

    def before_commit(self) -> None:
        self._stalls.follow_watermark()

    @cached_property
    def _stalls(self) -> StallWatch:
        return StallWatch(self.context)

    def admit(self, batch: RecordBatch) -> RecordBatch:
        """Return the records that are not late, and reject the others. Report a problem if records pile up."""
        self._stalls.on_records(batch.times)
        if batch.times is None or LateTime not in map(type, batch.times):
            return batch
        for record, time in zip(batch.rows, batch.times, strict=True):
            if type(time) is LateTime:
                self.reject_late(record, time, batch.tag)
        return batch.where([type(time) is not LateTime for time in batch.times])

    def count_partly_late(self) -> None:
        """Count a record that has missed some of its sliding windows, and not all."""
        self.context.count_loss("late", self.context.name, "its later sliding windows still took it")

    def reject_late(self, record: Any, time: LateTime, tag: Tag) -> None:
        """Send the record to the `late` output if that is read, drop it if its `with_time` allows, or else fail."""
        if self.late_policy.is_read:
            self.context.count("late")
            self.send_by(LATE, [record], tag)
            return
        behind = f"the time {to_seconds(time)} came when its split's watermark was {to_seconds(time.watermark)}"
        if not (self.late_policy.drops_all or time.step in self.late_policy.droppable):
            raise RecordError(
                f"a record is late, and {self.why_too_late}: {behind}. Give {time.step!r} a greater `lateness`, or "
                f'read `.late` of this step\'s result, or allow with_time to discard such records with late="drop"'
            )
        self.context.count_loss("late", self.context.name, behind)


class Results(dict[Tag, tuple[list[Any], list[int]]]):
    """Collects records and their event times by tag. Looking a tag up is slow, so do that only when it changes."""

    def __missing__(self, tag: Tag) -> tuple[list[Any], list[int]]:
        rows_and_times = self[tag] = ([], [])
        return rows_and_times

    def batches(self) -> list[RecordBatch]:
        """Return a batch for each tag, earliest epoch first. One for which no times were collected has none."""
        batches = (RecordBatch(rows, tag, times or None) for tag, (rows, times) in self.items())
        return sorted(batches, key=lambda batch: batch.tag.epoch)
