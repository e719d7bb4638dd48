"""`iterate` and `loop.enter`."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from iceflow.api.side_inputs import once
from iceflow.api.tset import TSet
from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.kinds import stored_as
from iceflow.model.options import StepOptions
from iceflow.model.tags import Tag
from iceflow.operators.basic import Forward, Operator
from iceflow.operators.calls import check_function
from iceflow.runtime.actors.program import Transform

if TYPE_CHECKING:
    from iceflow.api.flow import Flow

T = TypeVar("T")


class Loop:
    """What the body of an `iterate` is given."""

    def __init__(self, head: TSet[Any], outer: "Loop | None") -> None:
        self._head = head
        self._outer = outer
        self._is_input = False  # the body uses the loop's TSet as a side input, in which copies must count once

    def enter(self, tset: TSet[T]) -> TSet[T]:
        """A TSet from outside the loop, present in every round of its own epoch."""
        inside = self._head._loops
        if not isinstance(tset, TSet) or tset._flow is not self._head._flow:
            raise GraphError("loop.enter takes a TSet of the same flow")
        if len(tset._loops) >= len(inside) or tset._loops != inside[: len(tset._loops)]:
            raise GraphError("loop.enter takes a TSet from outside the loop; this one is already inside a body")
        if self._outer is not None and len(tset._loops) < len(inside) - 1:
            tset = self._outer.enter(tset)
        return _Entered(tset, self._head)


class _Entered(TSet[T]):
    """The actor that repeats it is added only if some step needs that; a join does not."""

    def __init__(self, outside: TSet[T], head: TSet[Any]) -> None:
        super().__init__(head._flow, (), outside._link, head._loops, copies=outside._copies)
        self._rounds_of = outside._rounds_of
        self._outside = outside
        self._head = head

    def _constant(self) -> TSet[T]:
        return self._outside

    @cached_property
    def _ports(self) -> tuple[Port, ...]:
        records = self._at(self._outside._ports)
        name = records._add(Repeat(), "enter", {})
        records._feed(self._flow, Port(name, "records"))
        signal = self._head._fused(
            lambda source, to: Transform(name, source, to, _one_signal, None, role="route"), "signal"
        )
        signal._feed(self._flow, Port(name, "rounds"), "broadcast")
        return (Port(name, "out"),)


class _NoResult(TSet[Any]):
    """What a loop without `rounds` or `out` gives. It may run for what its body writes, but this cannot be used."""

    def __init__(self, flow: "Flow", name: str, loops: tuple[int, ...]) -> None:
        super().__init__(flow, (), loops=loops)
        self._refusal = GraphError(
            f"the loop {name!r} can never give a record, since it runs until `again` is empty and has no `out`; "
            f"return `(again, out)` from its body, or give iterate `rounds`",
            name,
        )

    @property
    def _ports(self) -> tuple[Port, ...]:
        raise self._refusal


def _one_signal(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([None])


@stored_as("Repeat")
class Repeat(Operator):
    """Sends what entered the loop in round 0, and again in every later round that it hears of.

    No round is complete while something may still enter, so the open rounds are all that a late arrival has missed.
    """

    inputs = ("records", "rounds")
    per_tag = "loop.enter"
    sends_as = Sharing.SHARED

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        now = self.context.first_tag().with_(epoch=tag.epoch, loops=tag.loops)  # rounds know no dimensions
        first = now.in_round(0)
        rounds, entered = self.state.as_set("rounds", tag=first), self.state.as_set("dimensions", tag=first)
        if port == "records":
            entered.add(tag.dimensions)
            self.state.as_list("records", tag=tag).extend(records)
            for counter in (0, *sorted(rounds)):
                self.send_by("out", records, tag.in_round(counter))
            self.notify_at(now.after_rounds())
        elif now != first and now.loops[-1] not in rounds:
            rounds.add(now.loops[-1])
            for dimensions in sorted(entered, key=repr):
                kept = self.state.as_list("records", tag=Tag(*first.time, dimensions))
                self.send_by("out", kept.peek_items(), Tag(*now.time, dimensions))
            self.notify_at(now)

    def on_notify(self, tag: Tag) -> None:
        first = tag.in_round(0)
        self.state.as_set("rounds", tag=first).discard(tag.loops[-1])
        if tag == tag.after_rounds():
            for dimensions in self.state.as_set("dimensions", tag=first):
                self.state.drop("records", tag=Tag(*first.time, dimensions))
            self.state.drop("dimensions", tag=first)


def iterate(start: TSet[Any], body: Callable[..., Any], rounds: int | None, options: StepOptions) -> TSet[Any]:
    check_function("iterate", body)
    if rounds is not None and (type(rounds) is not int or rounds < 0):
        raise GraphError(f"`rounds` of iterate is a whole number from 0, or None, not {rounds!r}")
    flow, wiring = start._flow, start._wiring
    inside = (*start._loops, wiring.number())
    name = TSet(flow, start._ports, loops=inside)._add(Forward(), "iterate", options)
    head = TSet[Any](flow, (Port(name, "out"),), loops=inside)
    loop = flow._loops[inside] = Loop(head, flow._loops.get(start._loops))
    head._rounds_of = (inside, *start._rounds_of)
    around, wiring.open_loops = wiring.open_loops, inside
    try:
        result = body(loop, head)
    finally:
        wiring.open_loops = around
    parts = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    if not all(isinstance(part, TSet) for part in parts):
        raise GraphError(f"the body of {name!r} must return the TSet `again`, or `(again, out)`, not {result!r}", name)
    again, *out = (head._partner(f"the result of {name!r}", part) for part in parts)
    if rounds is not None and wiring.has_feedback_in(inside):
        raise GraphError(
            f"a feedback edge in the body of {name!r} would count as one of its `rounds`; put that cycle in an "
            f"inner iterate",
            name,
        )
    last = -1 if rounds is None else rounds - 1  # without `rounds`, the last pass is the one whose `again` is empty
    fed_back = again if rounds is None else _in_rounds(again, lambda counter: counter < last, f"before round {rounds}")
    first = start if rounds != 0 else start._fused(_nothing, "nothing")
    for tset, feedback in ((first, False), (fed_back, True)):
        (once(tset) if loop._is_input and tset._copies else tset)._feed(flow, Port(name, "in"), feedback=feedback)
    if rounds == 0:
        return TSet(flow, out[0]._fused(_nothing, "nothing")._ports, loops=start._loops) if out else start
    leaving = out[0] if out else _in_rounds(again, lambda counter: counter == last, "last round")
    if not out and rounds is None:
        return _NoResult(flow, name, start._loops)
    return TSet(flow, leaving._ports, loops=start._loops, copies=leaving._copies)


def _nothing(source: str, to: str) -> Transform:
    return Transform(to, source, to, lambda batch: batch.with_rows([]), None, role="route")


def _in_rounds(tset: TSet[T], wanted: Callable[[int], bool], kind: str) -> TSet[T]:
    """The records of some rounds of the TSet's own loop. Its actors may lie in deeper ones, and have more counters."""
    wiring, ports = tset._wiring, []
    for actor, port in tset._ports:
        place = len(tset._loops) - len(wiring.specs[actor].loops) - 1  # from the end: a cycle may yet enclose all

        def select(batch: RecordBatch, place: int = place) -> RecordBatch:
            return batch if wanted(batch.tag.loops[place]) else batch.with_rows([])

        step = Transform(actor, port, wiring.fresh_name("rounds"), select, None, role="route")
        ports.append(wiring.fuse(actor, step, kind))
    return tset._at(tuple(ports), tset._link, copies=tset._copies)
