"""What the neighbours of an instance know of it, which is all that is left if its only store is lost.

Both ends of a stream count its records. An instance that has no state and no backup leaves its counts in a note with
the neighbouring nodes whenever it falls idle. If its neighbours have the same counts after its loss, then all that it
had acknowledged has arrived, and nothing more. A new instance can then go on exactly.
"""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from iceflow.cluster.inquiries import Topic
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.codec.messages import Count, NodeMessage, decode, encode
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.tags import parse_tag
from iceflow.net.clock import Alarm
from iceflow.runtime.instance import Instance
from iceflow.runtime.turn.checkpoint import Position
from iceflow.stream.envelopes.exchange import Exchange
from iceflow.stream.producing.layout import LogId
from iceflow.stream.producing.outlet import Outlet
from iceflow.stream.producing.writer import LogEnd

_IDLE_SECONDS = 0.1


class RestNote(msgspec.Struct, frozen=True):
    """How many records an instance had taken from and sent to each other, when it held nothing else."""

    generation: Count = 0
    taken: dict[InstanceId, Count] = {}  # without the streams that have had none, like the next
    sent: dict[InstanceId, Count] = {}
    records_in: Count = 0
    records_out: Count = 0


class ProducedStream(msgspec.Struct, frozen=True):
    """A stream to a lost instance."""

    acknowledged: Position
    # For each epoch that records in the backlog have, the position after the last entry with any of those.
    epoch_ends: dict[Count, Position]
    has_left: bool  # the lost instance had stopped early


class ConsumedStream(msgspec.Struct, frozen=True):
    """A stream from a lost instance."""

    committed: Position
    is_pending: bool  # more has arrived, and may still be committed


class Neighbour(msgspec.Struct, frozen=True):
    """One running instance's streams, by the lost instance at the other end."""

    produced: dict[InstanceId, ProducedStream]
    consumed: dict[InstanceId, ConsumedStream]


class EvidenceQuestion(NodeMessage):
    """Asks about the instances of these nodes."""

    nodes: list[str]


class Evidence(NodeMessage):
    """One node's answer."""

    neighbours: dict[InstanceId, Neighbour]
    notes: dict[InstanceId, RestNote]


EVIDENCE = Topic("evidence", EvidenceQuestion, Evidence)


def keeps_no_state(graph: Graph, actor: str) -> bool:
    traits = graph.actors[actor].traits
    deals_by_room = all(edge.deals == "by room" for edge in graph.edges_from(actor).values())
    return deals_by_room and not (traits.has_state or traits.clocks or traits.places)


class Witness:
    """Leaves the notes of this node's `instances`, which is a live view, and answers about those of other nodes."""

    def __init__(self, plans: PlanTracker, exchange: Exchange, instances: Mapping[InstanceId, Instance]) -> None:
        self._plans, self._exchange, self._instances = plans, exchange, instances
        self._records = 0  # that its instances had taken at the last look
        self._looking = Alarm(exchange.network.clock, self._look)

    def on_records(self) -> None:
        self._looking.within(_IDLE_SECONDS)

    def evidence(self, question: EvidenceQuestion) -> Evidence:
        lost = {instance for instance, owner in self._plans.current.owners.items() if owner.node in question.nodes}
        notes: dict[InstanceId, RestNote] = {}
        for note in filter(None, map(self._exchange.note_of, question.nodes)):
            with suppress(Malformed):
                notes |= decode(note, dict[InstanceId, RestNote])
        running = (instance for instance in self._instances.values() if instance.has_committed)
        return Evidence({instance.id: _as_neighbour(instance, lost) for instance in running}, notes)

    def close(self) -> None:
        self._looking.cancel()

    def _look(self) -> None:
        plan, graph, notes = self._plans.current, self._plans.graph, {}
        unprotected = [i for i in self._instances.values() if not plan.owners[i.id].backups]
        stateless = [
            i for i in unprotected if i.checkpoint.finished or not i.active or keeps_no_state(graph, i.id.actor)
        ]
        before, self._records = self._records, sum(instance.checkpoint.records_in for instance in stateless)
        if self._records != before:
            self._looking.within(_IDLE_SECONDS)
            return
        for instance in stateless:
            if not instance.has_work_under_way:
                notes[instance.id] = _note_of(instance, plan.owners[instance.id].generation)
        if notes and (encoded := encode(notes)) != self._exchange.note:
            self._exchange.post_note(encoded)


def _note_of(instance: Instance, generation: int) -> RestNote:
    checkpoint = instance.checkpoint
    ends = checkpoint.writer.log_ends if checkpoint.writer else {}
    taken = {producer: position.records for producer, position in checkpoint.positions.items() if position.records}
    sent = {InstanceId(*log): end.records for log, end in ends.items() if log.number and end.records}
    return RestNote(generation, taken, sent, checkpoint.records_in, checkpoint.records_out)


def _as_neighbour(instance: Instance, lost: set[InstanceId]) -> Neighbour:
    checkpoint, outlet = instance.checkpoint, instance.outlet
    assert outlet is not None and checkpoint.writer is not None
    ends = checkpoint.writer.log_ends
    produced = {c: _produced(outlet, c, ends.get(LogId.of(c), LogEnd())) for c in outlet.backlogs if c in lost}
    consumed = {p: ConsumedStream(checkpoint.position(p), instance.holds_input_of(p)) for p in sorted(lost)}
    return Neighbour(produced, consumed)


def _produced(outlet: Outlet, consumer: InstanceId, end: LogEnd) -> ProducedStream:
    """How far a deleted entry said that the stream had got is known only if it is the last. A later one says again."""
    backlog, epoch_ends = outlet.backlogs[consumer], {}
    records = max(end.records - backlog.records, 0)
    acknowledged = Position(backlog.first - 1, records=records)
    if not len(backlog):
        acknowledged = Position(end.number, b"", *end.progress, records)
    for number, manifest in outlet.unacknowledged(consumer):
        records += manifest.records
        for entry in manifest.objects:
            epoch_ends[parse_tag(entry.tag).epoch] = Position(
                number, b"", manifest.frontier, manifest.watermark, records
            )
    return ProducedStream(acknowledged, epoch_ends, bool(backlog.left))
