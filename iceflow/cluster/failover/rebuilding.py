"""Working out where the instances whose only stores are lost can begin again, and what that loses."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from iceflow.cluster.coordination.changes import NotYet, Refused
from iceflow.cluster.failover.evidence import Evidence, Neighbour, RestNote, keeps_no_state
from iceflow.cluster.failover.takeover import Outage
from iceflow.cluster.plan.owners import Owner, Rebuild
from iceflow.model.graph import InstanceId
from iceflow.model.times import BEFORE_ALL
from iceflow.monitor.figures import some
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.turn.checkpoint import Position
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.names import first_number_after_loss

_NO_WAY = "put its node back, or restore a snapshot"


class Rebuilder:
    """Plans to rebuild all the orphans of an outage. It raises `Refused` if any cannot be, not even with a loss."""

    def __init__(self, outage: Outage, evidence: Iterable[Evidence]) -> None:
        self.owners: dict[InstanceId, Owner] = {}
        self.losses: dict[InstanceId, str] = {}
        self._outage, self._plan, self._graph = outage, outage.view.plan, outage.view.graph
        self._neighbours: dict[InstanceId, Neighbour] = {}
        self._notes = dict.fromkeys(outage.orphans, RestNote())
        self._rebuilds: dict[InstanceId, Rebuild] = {}
        self._number = first_number_after_loss(self._plan.version + 1)
        for answer in evidence:
            self._neighbours |= {i: n for i, n in answer.neighbours.items() if self._notes.keys() <= n.consumed.keys()}
            for instance, note in answer.notes.items():
                if instance in self._notes and note.generation == self._plan.owners[instance].generation:
                    self._notes[instance] = max(self._notes[instance], note, key=lambda one: one.records_in)
        order = list(self._graph.actors)
        for instance in sorted(outage.orphans, key=lambda one: (-order.index(one.actor), one.number)):
            self._require_possible(instance)
            self._rebuilds[instance] = self._rebuild(instance)  # its consumers come first, since it depends on them
        for instance, rebuild in self._rebuilds.items():
            self._grant(instance, replace(rebuild, positions=self._positions(instance, rebuild.epoch)))

    def _grant(self, instance: InstanceId, rebuild: Rebuild) -> None:
        before = self._plan.owners[instance]
        member = self._outage.view.choose_host(instance, {**self._plan.owners, **self.owners})
        if loss := self._loss_of(instance, rebuild):
            self.losses[instance] = loss
        owner = Owner(
            member.node, member.store_id, before.generation + 1, former_store=before.store_id, rebuild=rebuild
        )
        self.owners[instance] = replace(owner, origin="forced" if loss else "takeover")

    def _require_possible(self, instance: InstanceId) -> None:
        plan, graph, actor = self._plan, self._graph, instance.actor
        if graph.actors[actor].loops or any(edge.feedback for edge in graph.edges_from(actor).values()):
            raise Refused(f"{instance} has no backup, and the others in its loop cannot go on without it; {_NO_WAY}")
        if plan.rescale is not None and actor in (plan.rescale.actor, *graph.neighbours(plan.rescale.actor)):
            raise Refused(f"{instance} has no backup, and is in the middle of a rescale; {_NO_WAY}")
        if unplaced := [other for other in plan.ids if other not in plan.owners]:
            raise Refused(f"{instance} can be rebuilt only when all instances have a node, and {unplaced[0]} has none")
        for other in (*self._producers(instance), *self._consumers(instance)):
            node = plan.owners[other].node
            if other not in self._notes and not self._outage.view.statuses.get(node):
                raise Refused(f"node {node!r} is down too, and hosts {other}; start it, or replace both nodes at once")
            if other not in self._notes and other not in self._neighbours:
                raise NotYet(f"{other} must be running on node {node!r}, since it knows how far {instance} had got")

    def _producers(self, instance: InstanceId) -> list[InstanceId]:
        return self._placed(instance, {edge.source for edge in self._graph.edges_into(instance.actor).values()})

    def _consumers(self, instance: InstanceId) -> list[InstanceId]:
        return self._placed(instance, {edge.target for edge in self._graph.edges_from(instance.actor).values()})

    def _placed(self, instance: InstanceId, actors: set[str]) -> list[InstanceId]:
        """Return the instances of `actors`, and the siblings with which a rescale may have had it exchange state."""
        actors = actors if self._graph.actors[instance.actor].fixed else {*actors, instance.actor}
        return [other for other in self._plan.owners if other.actor in actors and other != instance]

    def _rebuild(self, instance: InstanceId) -> Rebuild:
        plan, note, consumers = self._plan, self._notes[instance], {}
        for consumer in self._consumers(instance):
            if consumer in self._neighbours:
                committed = self._neighbours[consumer].consumed[instance].committed
                consumers[consumer] = StreamProgress(committed.frontier, committed.watermark)
            else:
                lost = self._rebuilds.get(consumer) if consumer.actor != instance.actor else None
                consumers[consumer] = StreamProgress(lost.epoch, lost.watermark) if lost else StreamProgress()
        streams = (neighbour.produced.get(instance) for neighbour in self._neighbours.values())
        is_finished = plan.has_finished(instance, self._outage.flowgraph) or any(s and s.has_left for s in streams)
        return Rebuild(
            number=self._number,
            positions={},
            consumers=consumers,
            epoch=max((progress.frontier or 0 for progress in consumers.values()), default=0),
            watermark=max((progress.watermark for progress in consumers.values()), default=BEFORE_ALL),
            is_finished=is_finished or any(progress.frontier is None for progress in consumers.values()),
            counts={name: n for name, n in plan.counts.items() if n != self._graph.actors[name].instances},
            settled=plan.version,
            records_in=note.records_in,
            records_out=note.records_out,
        )

    def _positions(self, instance: InstanceId, epoch: int) -> dict[InstanceId, Position]:
        """The lost instance had taken all input before `epoch`, since it said so. A new one must not take it again."""
        positions = {}
        for producer in self._producers(instance):
            if producer in self._rebuilds:
                positions[producer] = Position(self._number)
            elif (stream := self._neighbours[producer].produced.get(instance)) is not None:
                taken = (position for of, position in stream.epoch_ends.items() if of < epoch)
                positions[producer] = max([stream.acknowledged, *taken], key=lambda position: position.number)
        return positions

    def _loss_of(self, instance: InstanceId, rebuild: Rebuild) -> str | None:
        spec, actor, note = (
            self._graph.actors[instance.actor],
            self._outage.program.actors[instance.actor],
            self._notes[instance],
        )
        if spec.retain or spec.index:
            return "the output that it had retained, and any state and output of its own"
        readers = self._graph.resized(rebuild.counts)
        consumers = [c for c in rebuild.consumers if instance in readers.producers(c) and c in self._plan.ids]
        if rebuild.is_finished and all(rebuild.consumers[consumer].frontier is None for consumer in consumers):
            return None
        taken, sent = self._counted_by_neighbours(instance)
        streams = (
            self._neighbours[consumer].consumed[instance] for consumer in consumers if consumer in self._neighbours
        )
        has_same_counts = (taken, sent) == (note.taken, note.sent) and not any(stream.is_pending for stream in streams)
        if rebuild.is_finished:
            return None if has_same_counts and note.generation else "its last output, which had not all arrived"
        if isinstance(actor, SourceActor):
            return "its position, so it would begin again as in a new run, and its unsent output"
        if isinstance(actor, SinkActor):
            return "its position, so its output may lack or repeat records"
        is_stateless = keeps_no_state(self._graph, instance.actor)
        if has_same_counts and (note.generation or (spec.built_in and is_stateless)):
            return None
        if is_stateless:
            records = some(max(sum(taken.values()) - sum(note.taken.values()), 0), "record")
            return (
                f"the output that it had under way, or that may be repeated; it had taken {records} since it was idle"
            )
        # The counts of a stream begin again with an upgrade or a rebuild, while the state stays.
        size = f", made from at least {some(sum(taken.values()), 'record')}," if taken else ""
        return f"its state{size} and the output that it had under way"

    def _counted_by_neighbours(self, instance: InstanceId) -> tuple[dict[InstanceId, int], dict[InstanceId, int]]:
        """Return what the others say that it had taken and sent. The note stands for one that is lost too."""
        taken = {other: note.sent.get(instance, 0) for other, note in self._notes.items()}
        sent = {other: note.taken.get(instance, 0) for other, note in self._notes.items()}
        for other, neighbour in self._neighbours.items():
            if instance in neighbour.produced:
                taken[other] = neighbour.produced[instance].acknowledged.records
            sent[other] = neighbour.consumed[instance].committed.records
        return _without_zeros(taken), _without_zeros(sent)


def _without_zeros(counts: Mapping[InstanceId, int]) -> dict[InstanceId, int]:
    return {instance: count for instance, count in counts.items() if count}
