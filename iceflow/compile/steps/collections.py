"""The steps of incremental collections. A collection travels as `(record, diff)` changes, at an ordinary point."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps import actors, keyed, loops, stateless
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions, helper_options
from iceflow.operators.collections import changes
from iceflow.operators.collections.join import CollectionJoin
from iceflow.operators.collections.reduce import AlreadySummed, CollectionReduce, Logic, Tallied, Tally, TallyInLoop
from iceflow.operators.collections.variable import Delay, LoopVariable
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Combine, Role, Transform

_CHANGES_PER_RECORD = 1024  # changes that enter a loop are packed into records of at most this many
_PACKED_PER_CALL = 8


class CollectionPoint(msgspec.Struct, frozen=True):
    """The point with a collection's changes, and the innermost loop that it is in. Each `Collection` wraps one."""

    point: FlowPoint
    loop: "FixedPointLoop | None" = None
    is_summed: bool = False  # no record has more than one change at one time

    @property
    def depth(self) -> int:
        return 0 if self.loop is None else self.loop.start.depth + 1

    def usable(self) -> FlowPoint:
        """Return the point, or refuse if it is inside a loop to which no more steps can be added."""
        if self.loop is not None and self.loop.ended:
            raise GraphError("this collection belongs to a loop whose body has ended; use what iterate returned")
        return self.point

    def beside(self, step: str, other: "CollectionPoint") -> FlowPoint:
        """Return the point of `other` as a further input of `step`, or refuse if it is in another loop."""
        if other.loop is not self.loop:
            raise GraphError(
                f"{step} needs collections of the same loop; bring one from outside in with loop.enter(...)"
            )
        return other.usable()

    def concat(self, others: Sequence["CollectionPoint"], options: StepOptions) -> FlowPoint:
        return stateless.merge(self.usable(), [self.beside("concat", other) for other in others], options)

    def consolidate(self, options: StepOptions) -> FlowPoint:
        """The graph is the same whether or not the changes are summed already, since stored state knows it."""
        if self.is_summed:
            point = map_batch(self.usable(), _unchanged)
            name = point.add(AlreadySummed(), "keyed_reduce", options)
            point.transform("combine", name, _unchanged, batch=None, per_record=True, role="key").feed_by_key(name)
            sums = point.output_of(name)
        else:
            sums = keyed.reduce(map_batch(self.usable(), changes.of_keys), operator.add, options, any_epochs=True)
        return map_batch(sums, changes.nonzero, kind="filter")

    def join(self, other: "CollectionPoint", options: StepOptions) -> FlowPoint:
        left = map_batch(self.usable(), partial(changes.join_side, True))
        right = map_batch(self.beside("join", other), partial(changes.join_side, False))
        return _by_key(stateless.merge(left, [right], {}), CollectionJoin(self.depth), "collectionjoin", options)

    def reduce(self, logic: Logic, options: StepOptions) -> FlowPoint:
        pairs = map_batch(self.usable(), changes.by_key)
        return _by_key(pairs, CollectionReduce(self.depth, "reduce", logic), "collectionreduce", options)

    def tally(self, step: str, tallied: Tallied, options: StepOptions) -> FlowPoint:
        """Add the step "distinct" or "count". The changes of equal records are added up before they are sent to it."""
        sums = stateless.add_transform(self.usable(), "map_batch", _summing, {})
        actor = TallyInLoop(self.depth, step, tallied) if self.depth else Tally(step, tallied)
        return _by_key(sums, actor, "collectionreduce", options)

    def iterate(
        self, body: "Callable[[FixedPointLoop, CollectionPoint], CollectionPoint]", options: StepOptions
    ) -> FlowPoint:
        """The changes go round on the feedback edge of a `LoopVariable` actor.

        That actor lies inside an ordinary loop through which no record passes, and which only provides the counter.
        """
        start = self.usable()

        def add_body(empty: FlowPoint) -> tuple[FlowPoint, FlowPoint]:
            actor = LoopVariable(self.depth + 1)
            name = start.builder.add_actor(actor, "variable", _as_wide_as(start, options))
            loop = FixedPointLoop(self, name, actor)
            loop.feed(map_batch(start, changes.of_keys).linked("keyed_partition"), "start")
            loop.feed(empty, "entering")  # every input must be connected, even if the body enters nothing
            variable = CollectionPoint(start.builder.point_at(Port(name, "out")), loop)
            result = variable.beside("the end of iterate's body", body(loop, variable))
            map_batch(result, changes.of_keys).feed(name, "result", "keyed_partition", feedback=True)
            loop.ended = True
            return empty, variable.point

        head = helper_options("iterate", options) | {"instances": 1}
        return loops.iterate(map_batch(start, lambda batch: []), add_body, None, head)


@dataclass(eq=False)
class FixedPointLoop:
    """A loop over a collection, while it is being built. Each `CollectionLoop` wraps one."""

    start: CollectionPoint
    variable: str  # the name of its `LoopVariable` actor
    actor: LoopVariable
    entered: int = 0  # how many collections have entered it
    ended: bool = False  # its body has returned

    def enter(self, collection: CollectionPoint, delay: Delay | None = None) -> CollectionPoint:
        """All entering collections share one input and one output of the variable, and are told apart by a number."""
        outer, builder = self.start.loop, self.start.point.builder
        if collection.loop is not outer:
            if outer is None or self.ended:
                raise GraphError("loop.enter takes a collection from outside the loop; this one is inside a body")
            collection = outer.enter(collection)
        number = self.entered = self.entered + 1
        if delay is not None:
            self.actor.delays[number] = delay
            if collection is self.start:
                self.actor.start_delay = delay
        self.feed(map_batch(collection.usable(), lambda batch: [(number, batch)], _CHANGES_PER_RECORD), "entering")
        packed = builder.point_at(Port(self.variable, "entered"))
        own = map_batch(packed, partial(changes.unpacked, number), _PACKED_PER_CALL, kind="flat_map")
        return CollectionPoint(own, self)

    def feed(self, point: FlowPoint, port: str) -> None:
        """Connect `point` to an input of the variable, and signal each of its epochs to all the instances.

        A signal is a record None, of which only the tag matters.
        """
        point.check_flow(self.start.point.builder, self.variable)
        point.feed(self.variable, port)
        # The direct link lets the step that makes the signal be fused, whatever link the changes take.
        map_batch(point.linked("direct"), lambda batch: [None]).feed(self.variable, "epochs", "broadcast")


def map_batch(
    point: FlowPoint,
    fn: Callable[[list[Any]], list[Any]],
    size: int | None = None,
    *,
    kind: str = "map_batch",
    role: Role = "route",
) -> FlowPoint:
    """Add one of our own functions on lists, which changes no record and so needs no copies. `kind` is stored."""

    def make(name: str, source: str, to: str, **_: Any) -> Transform:
        return Transform(name, source, to, lambda batch: RecordBatch(fn(batch.rows), batch.tag), size, role=role)

    return stateless.add_transform(point, kind, make, {})


def _summing(name: str, source: str, to: str, **_: Any) -> Any:
    return Combine(name, source, to, operator.add)


def _unchanged(batch: Any) -> Any:
    return batch


def _by_key(pairs: FlowPoint, actor: Actor, name_prefix: str, options: StepOptions) -> FlowPoint:
    return actors.apply(pairs.linked("keyed_partition"), actor, name_prefix, _as_wide_as(pairs, options))


def _as_wide_as(point: FlowPoint, options: StepOptions) -> StepOptions:
    """Return `options` with a step's default number of instances, which is its input's. An actor's would be 1."""
    return options | {"instances": point.instances} if options.get("instances") is None else options
