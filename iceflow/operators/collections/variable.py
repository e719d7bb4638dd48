"""The actor at the head of a loop over a collection."""

import operator
import reprlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

from iceflow.model.errors import RecordError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator
from iceflow.operators.collections.changes import Changes, nonzero
from iceflow.operators.collections.history import check_depth

Delay: TypeAlias = Callable[[Any], int]  # from a record to the round in which it enters a loop

_LATEST_ENTRY = 2**62  # this leaves room for the rounds that follow


@stored_as("Variable")
class LoopVariable(Operator):
    """The collection that a loop iterates on: `start` in round 0, and then the body's result of the round before.

    It sums the changes of each round, so the loop ends when a round changes nothing. Other collections enter the loop
    through it too, from `entering` to `entered`. That lets an outermost loop admit an epoch only when the previous one
    has converged. So that all instances admit the same epochs, each is told on `epochs` of every epoch in which
    anything enters.

    The records on `entering` and `entered` are `(number, changes)`, where the number tells the collections apart.
    """

    inputs = ("start", "entering", "epochs", "result")
    outputs = ("out", "entered")

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.delays: dict[int, Delay] = {}  # by number, for the collections that enter with `at`
        self.start_delay: Delay | None = None  # if `start` is one of those

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        check_depth(tag, self._depth)
        if port == "entering":
            self.state.as_list("entering", tag=tag).extend(records)
        elif port != "epochs":
            self.state.by_key("sums", tag=tag).fold(records, operator.add)
        self.notify_at(tag)

    def on_notify(self, tag: Tag) -> None:
        if tag == tag.after_rounds():
            self._admit_next()
        elif tag.loops[-1]:
            self.send_by("out", self._take_sums(tag), tag)
        elif self._depth > 1 or tag.epoch in self.state.as_set("running"):
            self._begin(tag)
        else:
            waiting = self.state.as_list("waiting")
            waiting.append((tag.epoch, tag.dimensions))
            if not self.state.as_set("running"):
                self._admit_next()
            elif len(waiting) == 1:
                self.context.hold(tag)

    def _admit_next(self) -> None:
        """Start the earliest waiting epoch, if there is one, and hold the time of the one after it."""
        running, waiting, first = self.state.as_set("running"), self.state.as_list("waiting"), self.context.first_tag()
        running.clear()
        if waiting:
            epoch = waiting[0][0]
            running.add(epoch)
            self.notify_at(first.with_(epoch=epoch).after_rounds())
            while waiting and waiting[0][0] == epoch:
                self._begin(Tag(epoch, first.loops, waiting.pop(0)[1]))
        self.context.hold(first.with_(epoch=waiting[0][0]) if waiting else None)

    def _begin(self, tag: Tag) -> None:
        entered: defaultdict[int, list[Any]] = defaultdict(list)  # by round
        for number, changes in self.take_list("entering", tag=tag):
            by_round = _by_round(changes, self.delays[number]) if number in self.delays else {0: changes}
            for counter, some in by_round.items():
                entered[counter].append((number, some))
        for counter, records in entered.items():
            self.send_by("entered", records, tag.in_round(counter))
        start = self._take_sums(tag)
        if self.start_delay is not None:
            start = _by_round(start, self.start_delay)[0]
        if start:  # round 1 retracts it, since the body's first result replaces it
            self.send_by("out", start, tag)
            self.state.by_key("sums", tag=tag.in_round(1)).fold([(r, -diff) for r, diff in start], operator.add)
            self.notify_at(tag.in_round(1))

    def _take_sums(self, tag: Tag) -> Changes:
        changes = nonzero(self.state.by_key("sums", tag=tag).peek_items())
        self.state.drop("sums", tag=tag)
        return changes


def _by_round(changes: Changes, delay: Delay) -> defaultdict[int, Changes]:
    by_round: defaultdict[int, Changes] = defaultdict(list)
    for change in changes:
        if type(counter := delay(change[0])) is not int or not 0 <= counter <= _LATEST_ENTRY:
            raise RecordError(
                f"`at` of loop.enter returns a round, which is an int from 0 to 2**62, "
                f"not {reprlib.repr(counter)} as for {reprlib.repr(change[0])}"
            )
        by_round[counter].append(change)
    return by_round
