"""The two orders in which a step can take each key's values: that of their epochs, and that of their event times."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise, repeat
from operator import itemgetter, length_hint, mul
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag
from iceflow.model.times import SECOND
from iceflow.operators.basic import Operator, as_state_rows, batch_of_state_rows
from iceflow.operators.timed import TimedOperator
from iceflow.runtime.actors.actor import EventTimeUse
from iceflow.runtime.timers.service import Due

WAITING = "waiting"  # the name of the state with the records that wait for their tag
_REST = ".rest"  # the port of the records that `apply` has left for later


class InEpochOrder(Operator, ABC):
    """The pairs of a tag wait until all earlier epochs and loop rounds are complete, and then go to `apply`."""

    timed_inputs: tuple[str, ...] | None = None
    state_is_keyed = True
    step: str  # its name in errors

    @abstractmethod
    def apply(self, pairs: RecordBatch) -> int:
        """Take the first pairs, until they have had `most_results`. Return how many those were."""

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if port == _REST or self.context.is_first(batch.tag):
            self._apply_some(batch)
        else:
            self.keep_waiting(batch)

    def keep_waiting(self, pairs: RecordBatch) -> None:
        context = self.context
        context.state.draft(WAITING, pairs.tag, list).extend(as_state_rows(pairs))
        context.notify_when_first(pairs.tag)

    def on_first(self, tag: Tag) -> None:
        self._apply_some(self.take_waiting(tag))

    def take_waiting(self, tag: Tag) -> RecordBatch:
        return batch_of_state_rows(self.context.state.take(WAITING, tag), tag)

    def _apply_some(self, pairs: RecordBatch) -> None:
        if (done := self.apply(pairs)) < len(pairs.rows):
            self.context.take_later(_REST, pairs.slice(done, len(pairs)))


class InTimeOrder(TimedOperator, InEpochOrder):
    """All pairs go to `on_due`: in order of their event times, or else of their epochs and with the clock's time."""

    @abstractmethod
    def on_due(self, due: Iterator[Due]) -> None: ...

    def use_of_event_time(self) -> EventTimeUse:
        return "optional"

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if self.context.timed:
            self.context.timers.defer(port, self.admit(batch))
        else:
            super().on_batch(port, batch)

    def apply(self, pairs: RecordBatch) -> int:
        rows, times = iter(pairs.rows), self.clock_times()
        keys, values = map(itemgetter(0), rows), map(itemgetter(1), pairs.rows)
        self.on_due(zip(repeat("in"), keys, values, times, repeat(pairs.tag)))
        return len(pairs) - length_hint(rows)

    def clock_times(self) -> Iterator[int]:
        """Yield the time of each pair that has no event time."""
        return map(round, map(mul, iter(self.context.wall, None), repeat(SECOND)))


class PairsInOrder:
    """Collects pairs and their event times, and makes batches of them in which the pairs of each key keep their order.

    Append to `rows` and `times`, and call `turn_to` first whenever the tag is another object than `tag`.
    """

    def __init__(self) -> None:
        self.rows: list[tuple[Any, Any]] = []
        self.times: list[int] = []
        self.tag: Tag | None = None
        self._starts: list[tuple[int, Tag]] = []  # where each run of one tag begins

    def turn_to(self, tag: Tag) -> None:
        self.tag = tag
        self._starts.append((len(self.rows), tag))

    def batches(self) -> list[RecordBatch]:
        """Where tags take turns, a pair joins the latest batch of its tag unless its key is in a later one."""
        if len(self._starts) == 1:
            return [RecordBatch(self.rows, self._starts[0][1], self.times)]
        parts: list[tuple[list[Any], Tag, list[int]]] = []
        latest_of_tag: dict[Tag, int] = {}
        latest_of_key: dict[Any, int] = {}
        for (start, tag), (end, _) in pairwise([*self._starts, (len(self.rows), Tag())]):
            place = latest_of_tag.get(tag, -1)
            for pair, time in zip(self.rows[start:end], self.times[start:end], strict=True):
                if place < latest_of_key.get(pair[0], 0):
                    place = latest_of_tag[tag] = len(parts)
                    parts.append(([], tag, []))
                latest_of_key[pair[0]] = place
                parts[place][0].append(pair)
                parts[place][2].append(time)
        return [RecordBatch(*part) for part in parts]
