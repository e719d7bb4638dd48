"""`iterate` and `loop.enter`.

A loop starts with a `Forward` actor, its head, which has two inputs: the records from outside and a feedback edge from
the end of the body. Edges change the loop counters in tags, so entering and leaving a loop take no further actor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.stateless import one_copy
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.operators.basic import Forward
from iceflow.operators.loops import Repeat, no_records, one_signal, select_rounds
from iceflow.runtime.actors.program import FeedBack, Transform


def iterate(
    start: FlowPoint, body: Callable[[FlowPoint], Sequence[FlowPoint]], rounds: int | None, options: StepOptions
) -> FlowPoint:
    """Build a loop. `body(head)` adds its steps, and returns the point to feed back and optionally one to give out.

    `options` apply to the head, except that every step of the body requires the labels that the head does, and has
    the head's `replicas` unless it has its own.
    """
    if rounds is not None and (type(rounds) is not int or rounds < 0):
        raise GraphError(f"`rounds` of iterate is a whole number from 0, or None, not {rounds!r}")
    builder = start.builder
    inside = (*start.loops, start.wiring.number())
    name = FlowPoint(builder, start.ports, loops=inside).add(Forward(), "iterate", options)
    head = FlowPoint(builder, (Port(name, "out"),), loops=inside, head_of=(inside, *start.head_of))
    builder.loop_heads[inside] = head
    around, builder.open_loops = builder.open_loops, inside
    try:
        again, *out = body(head)
    finally:
        builder.open_loops = around
    head_spec = start.wiring.specs[name]
    for member in [spec.name for spec in start.wiring.specs.values() if spec.loops[: len(inside)] == inside]:
        start.wiring.require(member, head_spec.requires)
        start.wiring.inherit_replicas(member, head_spec.replicas)
    for part in (again, *out):
        head.check_compatible(f"the result of {name!r}", part)
    if rounds is not None and start.wiring.has_feedback_in(inside):
        raise GraphError(
            f"a feedback edge in the body of {name!r} would count as one of its `rounds`; put that cycle in an "
            f"inner iterate",
            name,
        )
    last = -1 if rounds is None else rounds - 1  # without `rounds`, no round is known to be the last
    stays_in = name if again.link is None and not again.replicated and start.wiring.are_paired(name, name) else None
    fed_back = again if rounds is None else _in_rounds(again, range(last), f"before round {rounds}", stays_in)
    first = _emptied(start) if rounds == 0 else start
    for point, feedback in ((first, False), (fed_back, True)):
        # A side input must have each record once, also where every instance has a copy.
        needs_one_copy = point.replicated and inside in builder.loops_used_as_input
        (one_copy(point) if needs_one_copy else point).feed(name, feedback=feedback)
    if rounds == 0:
        return start.at(*_emptied(out[0]).ports) if out else start
    leaving = out[0] if out else _in_rounds(again, range(last, last + 1), "last round")
    if not out and rounds is None:
        return _NoResult(builder, (), loops=start.loops, head=head)
    return start.at(*leaving.ports, replicated=leaving.replicated)


def enter(head: FlowPoint, point: FlowPoint) -> FlowPoint:
    """Return a point that has the records of `point` in every round of the loop that starts at `head`."""
    builder, inside, depth = head.builder, head.loops, len(point.loops)
    if depth >= len(inside) or point.loops != inside[:depth]:
        raise GraphError("loop.enter takes a TSet from outside the loop; this one is already inside a body")
    if depth < len(inside) - 1:
        point = enter(builder.loop_heads[inside[:-1]], point)
    entered = _Entered(
        builder, (), point.link, inside, point.replicated, head_of=point.head_of, outside=point, head=head
    )
    return entered.with_schema_of(point)


@dataclass(eq=False, kw_only=True)
class _Entered(FlowPoint):
    """The result of `loop.enter`. A join reads `outside` directly; any other step makes it add a `Repeat` actor."""

    head: FlowPoint
    outside: FlowPoint

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        records = self.at(*self.outside.ports)
        name = records.add(Repeat(), "enter", {})
        records.feed(name, "records")
        signals = self.head.transform("signal", name, one_signal, batch=None, role="route", takes_columns=True)
        signals.feed(name, "rounds", "broadcast")
        return (Port(name, "out"),)


@dataclass(eq=False, kw_only=True)
class _NoResult(FlowPoint):
    """The result of a loop with neither `rounds` nor `out`. The loop may run for its sinks, but no step can follow."""

    head: FlowPoint

    @property
    def ports(self) -> tuple[Port, ...]:
        name = self.head.ports[0].actor
        raise GraphError(
            f"the loop {name!r} can never give a record, since it runs until `again` is empty and has no `out`; "
            f"return `(again, out)` from its body, or give iterate `rounds`",
            name,
        )


def _emptied(point: FlowPoint) -> FlowPoint:
    return point.fuse(
        "nothing", lambda source, to: Transform(to, source, to, no_records, None, role="route", takes_columns=True)
    )


def _in_rounds(point: FlowPoint, rounds: range, kind: str, head: str | None = None) -> FlowPoint:
    """Keep only the records of some rounds of the point's own loop. Those that `head` makes go straight back to it."""
    wiring, ports = point.wiring, []
    for actor, port in point.ports:
        # The actor may be in deeper loops than the point. Its counter is found from the end of a tag's counters,
        # because a cycle that is closed later may put one more in front.
        index = len(point.loops) - len(wiring.specs[actor].loops) - 1
        select = partial(select_rounds, index, rounds)
        make = FeedBack if actor == head else Transform
        step = make(actor, port, wiring.fresh_name("rounds"), select, None, role="route", takes_columns=True)
        ports.append(wiring.fuse(actor, step, kind))
    return point.at(*ports, link=point.link, replicated=point.replicated)
