"""One instance's steps in a change of an actor's instance count. docs/scaling.md tells the whole of it.

Each step is part of one commit, together with the marks that tell the neighbours of it.
"""

from dataclasses import replace
from typing import Any

from iceflow.engine.handover import Handover
from iceflow.engine.inputs import Inputs
from iceflow.engine.record import Record
from iceflow.engine.router import Router
from iceflow.engine.shape import Order, Phase
from iceflow.model.change import Change, Mark, Stage
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.tags import Tag
from iceflow.stream.layout import LogId
from iceflow.stream.window import Promise

_GIVE_SECONDS = 0.015  # of each turn, or as long as its callbacks took; the keys that stay are served in between


class Rescaling:
    def __init__(
        self,
        graph: Graph,
        instance: InstanceId,
        record: Record,
        inputs: Inputs,
        router: Router,
        handover: Handover,
        *,
        state_stays: bool,
    ) -> None:
        self._graph = graph
        self._id = instance
        self._record = record
        self._inputs = inputs
        self._router = router
        self._handover = handover
        self._state_stays = state_stays

    def join(self, order: Order) -> bool:
        """Begin, if this is an instance that the change adds. Those that were there learn of it from their input."""
        change, record = order.change, self._record
        added = change.actor == self._id.actor and change.old < self._id.number <= change.new
        if not added or record.finished or record.shape.change is not None or record.shape.settled >= change.version:
            return False
        record.shape = record.shape.joined(order)
        self._router.rewire(self._graph.resized(record.shape.counts))
        return True

    def follow(self, order: Order, promises: dict[LogId, Promise], *, running: bool) -> dict[LogId, Promise]:
        """At the end of a turn, switch to the new instances if this feeds them. Returns the promises that adds.

        A stream that has ended counts as switched. If they all have, nothing is handed over and nobody sends a mark.
        """
        change, record = order.change, self._record
        if record.shape.settled >= change.version:
            return {}
        if any(edge.target == change.actor for edge in self._graph.edges_from(self._id.actor).values()):
            record.shape = record.shape.switched(change)
            self._router.rewire(self._graph.resized(record.shape.counts))
            logs = [LogId(change.actor, number) for number in range(1, change.width + 1)]
            if not record.finished:
                self._router.writer.mark(logs, Mark(Stage.SWITCHED, change))
            return dict.fromkeys(logs if running else logs[change.old :], promises.get(logs[0], Promise(None)))
        reads = change.actor != self._id.actor and record.shape.change is None
        if record.finished or (reads and self._inputs.have_ended(change.actor)):
            record.shape = replace(record.shape, settled=change.version)
        return {}

    def sift(self, port: str, records: list[Any], tag: Tag) -> list[Any]:
        return self._handover.sift(self._change, port, records, tag)

    def must_wind_up(self) -> bool:
        """Whether it is being scaled away, has had its last record, and has state that no other instance can use."""
        shape, edges = self._record.shape, self._graph.edges_into(self._id.actor).values()
        if shape.phase != Phase.ALIGNING or self._id.number <= self._change.new or self._state_stays:
            return False
        keyed = any(edge.link == "keyed_partition" for edge in edges)
        return not keyed and self._inputs.have_switched() and self._handover.why_stuck() is not None

    def advance(self, started: float, now: float, *, caught_up: bool) -> bool:
        """Go as far as may be, in a turn that `started` then. Returns whether the next step needs no input.

        It is `caught_up` if it has delivered all that is due. Then all that it hands over is of later times.
        """
        change, me, writer = self._change, self._id, self._router.writer
        if self._phase == Phase.ALIGNING and self._inputs.have_switched():
            if not caught_up:
                return True
            if me.number <= change.old and not self._state_stays:
                self._handover.check_giving(change)
            self._enter(Phase.GIVING if me.number <= change.old else Phase.TAKING)
        if self._phase == Phase.GIVING:
            if not self._handover.give(change, now + max(_GIVE_SECONDS, now - started)):
                return True
            writer.mark([*self._router.leaving, *map(LogId.of, change.takers(me.number))], Mark(Stage.GAVE, change))
            if me.number > change.new:
                self._handover.retire()
                self.end()
                return False
            self._enter(Phase.TAKING)
        if self._phase == Phase.TAKING and not self._record.shape.givers(me):
            self._handover.adopt_holds()
            writer.mark(self._router.leaving, Mark(Stage.TOOK, change))
            self._enter(Phase.REPLAYING)
        return self._phase == Phase.REPLAYING

    def end(self) -> None:
        self._record.shape = self._record.shape.done(self._change)

    @property
    def _change(self) -> Change:
        assert self._record.shape.change is not None
        return self._record.shape.change

    @property
    def _phase(self) -> int:
        return self._record.shape.phase

    def _enter(self, phase: Phase) -> None:
        self._record.shape = replace(self._record.shape, phase=phase)
