"""An instance's input on the event loop: fetching its streams, choosing a turn's input, and acknowledging it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iceflow.model.errors import Malformed, StoreError
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.transport.endpoint import Failure
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.flow_control.turn_size import TurnSize
from iceflow.runtime.progress.loops import ProgressUpdate, parse_progress
from iceflow.runtime.rescale.handover import state_edge
from iceflow.runtime.rescale.state import Phase
from iceflow.runtime.stuck_logs import StuckLogs
from iceflow.runtime.turn.checkpoint import Checkpoint, Position
from iceflow.stream.consuming.credit import CreditTerms, Grantor
from iceflow.stream.consuming.inlet import Delivery, Inlet
from iceflow.stream.consuming.log_reader import Arrival, LogReader
from iceflow.stream.envelopes.exchange import Exchange
from iceflow.stream.envelopes.format import StreamId
from iceflow.stream.protocol.manifest import ENTRY_COST
from iceflow.stream.protocol.names import MANIFEST_LOG, LogKind
from iceflow.stream.protocol.rescaling import RescaleStage

_TURNS_OF_CREDIT = 2.5  # at least: a manifest waits for the turn that is under way, and then needs one of its own
_TURN_BYTES = 4 * 2**20  # the most that a turn takes
_TURN_RECORDS = 200_000
_TURN_STATE_BYTES = 2**15  # of moved state from each giver, in an instance that also has records to process
_PROGRESS_ENTRIES = 1024  # the credit for the progress log of each member
_JUDGING_SECONDS = 0.02  # between looks at a manifest's age, while it cannot be taken


class InputGate:
    """Reads the manifests of an instance's producers, and the progress logs of the other members of its loop.

    It calls `on_ready` when there is something to take. An entry is acknowledged only after the commit that consumed
    it.
    """

    def __init__(
        self,
        exchange: Exchange,
        graph: Graph,
        instance: InstanceId,
        checkpoint: Checkpoint,
        on_ready: Callable[[], None],
        on_error: Callable[[StoreError], None],
    ) -> None:
        self.inlets: dict[InstanceId, Inlet] = {}  # of the streams that have not ended
        self.ended: dict[InstanceId, Inlet] = {}  # closed, and kept only for their figures
        self.members: dict[InstanceId, LogReader[ProgressUpdate]] = {}
        self._exchange = exchange
        self._network = network = exchange.network
        self._graph = graph
        self._id = instance
        self._on_ready = on_ready
        self._grantors: dict[InstanceId, Grantor] = {}  # of every stream that it has ever read
        self._progress_grantors: dict[InstanceId, Grantor] = {}
        self._progress: list[tuple[InstanceId, int, ProgressUpdate]] = []
        self._ready: dict[InstanceId, Inlet] = {}  # the inlets that have something to take, in the order of their turn
        self._closed_bytes = 0
        self._max_age = graph.actors[instance.actor].max_age
        self._judging = Alarm(network.clock, self._judge_again)
        # An object on an edge with split news has to be read, since it may be that news.
        edges = graph.edges_into(instance.actor)
        self._unread_if_stale = {number for number, edge in edges.items() if edge.max_age and not edge.split_news}
        self._rescaling = checkpoint.rescaling
        self._awaited_givers: list[InstanceId] = []
        for producer, position in checkpoint.positions.items():
            self._grantors[producer] = self._new_grantor(producer, MANIFEST_LOG, position)
        self._connect(checkpoint)
        loop = graph.loop_members(instance.actor)
        depths, credit = [len(spec.loops) for spec in loop], _PROGRESS_ENTRIES * ENTRY_COST
        for member in (member for spec in loop for member in spec.ids if member != instance):
            applied = checkpoint.progress_position(member)
            self.members[member] = LogReader(
                network,
                member,
                network.names.progress(member),
                applied.number,
                parse=lambda content, _: parse_progress(depths, content),
                on_entry=partial(self._on_progress, member),
                room=lambda: _PROGRESS_ENTRIES * len(self.members) - len(self._progress),
                group=network.group(loop[0].name),
                arrival=Arrival.ENVELOPES,
            )
            self._progress_grantors[member] = self._new_grantor(member, "progress", applied)
            self._progress_grantors[member].read(self.members[member], CreditTerms(credit, credit // 4))
        self._stuck_logs = StuckLogs(network, instance, self._starved_readers, on_error)
        self._leave_if_stopped(checkpoint)

    @property
    def has_input(self) -> bool:
        return bool(self._progress or self._ready)

    @property
    def bytes_fetched(self) -> int:
        readers: list[Inlet | LogReader[ProgressUpdate]] = [*self.inlets.values(), *self.members.values()]
        return self._closed_bytes + sum(reader.bytes_fetched for reader in readers)

    def trouble(self, producer: InstanceId) -> Failure | None:
        """Return why a stream's input does not come, if the network has given a reason."""
        peer = self._grantors[producer].peer
        return self.inlets[producer].trouble or (peer.receiver.trouble if peer and peer.receiver else None)

    def grantor(self, producer: InstanceId) -> Grantor:
        return self._grantors[producer]

    def round_trip(self, producer: InstanceId) -> float:
        inlet, peer = self.inlets.get(producer) or self.ended[producer], self._grantors[producer].peer
        return inlet.fetcher.round_trip or (peer.sender.round_trip if peer else 0.0)

    def take_progress(self) -> list[tuple[InstanceId, int, ProgressUpdate]]:
        """Return the progress updates that have arrived, each with its member and its number."""
        taken, self._progress = self._progress, []
        return taken

    def take_manifests(self, records: float, stretch: float = 1) -> list[Delivery]:
        """Return input for one turn, taken round robin from the streams, up to about this many records.

        The turn may be `stretch` times as large as any other.
        """
        taken: list[Delivery] = []
        if not self._ready:
            return taken
        # Moved state is not limited by the measured rate, since records are waiting for it.
        for giver in self._awaited_givers:
            room = _TURN_BYTES if self._rescaling.is_joining(self._id) else _TURN_STATE_BYTES
            while giver in self._ready and room > 0:
                taken.append(self._take(giver))
                room -= taken[-1].cost_bytes
        room, records = round(stretch * _TURN_BYTES), min(records, stretch * _TURN_RECORDS)
        while self._ready and (ready := [p for p, inlet in self._ready.items() if self._is_next(p, inlet)]):
            for producer in ready:
                taken.append(self._take(producer))
                room -= taken[-1].cost_bytes
                records -= taken[-1].records
                if room <= 0 or records <= 0:
                    return taken
        return taken

    def _take(self, producer: InstanceId) -> Delivery:
        inlet = self._ready.pop(producer)
        delivery = inlet.take()
        self._date(delivery)
        if inlet.ready:
            self._ready[producer] = inlet  # at the back of the queue
        return delivery

    def _date(self, delivery: Delivery) -> None:
        """Work out when a manifest was committed, by this node's clock. If nothing says when, its arrival counts."""
        peer, committed = self._grantors[delivery.producer].peer, delivery.manifest.committed
        clock = delivery.clock = None if peer is None else peer.clock
        delivery.committed_at = arrived_at = delivery.arrived_at
        if committed and clock is not None and clock.error < math.inf:
            if (moment := clock.moment_of(committed / 1e6, arrived_at)) is None:
                delivery.is_stale = True  # nothing shows that it is fresh
            elif moment < arrived_at:
                delivery.committed_at = moment

    def _judge_again(self) -> None:
        for inlet in self.inlets.values():
            inlet.admit()

    def _need_not_fetch(self, delivery: Delivery) -> bool | None:
        """Return None while the producer's clock is unknown, as it is for a round trip after either end has started."""
        assert self._max_age is not None
        if (peer := self._grantors[delivery.producer].peer) is None or not peer.clock.is_known:
            self._judging.within(_JUDGING_SECONDS)
            return None
        if any(entry.edge not in self._unread_if_stale for entry in delivery.manifest.objects):
            return False
        self._date(delivery)
        left = delivery.committed_at + self._max_age - self._network.clock.now()
        if delivery.is_stale or left < 0:
            return True
        if not all(delivery.payloads):  # its fetch may be cut off, and is then given up
            self._judging.within(left + _JUDGING_SECONDS)
        return False

    def _on_inlet_ready(self, producer: InstanceId) -> None:
        self._ready[producer] = self.inlets[producer]
        self._on_ready()

    def _is_next(self, producer: InstanceId, inlet: Inlet) -> bool:
        """Whether a stream's next manifest may be taken as ordinary input, which moved state is not."""
        moved_state = producer.actor == self._id.actor and self._rescaling.phase != Phase.STEADY
        return not moved_state and self._rescaling.may_take(producer, inlet.next.marker)

    def committed(self, checkpoint: Checkpoint, deliveries: list[Delivery], turn_size: TurnSize) -> None:
        """Acknowledge what a durable commit has consumed, and grant credit for more."""
        by_producer: dict[InstanceId, list[Delivery]] = {}
        a_stream_has_ended = False
        for delivery in deliveries:
            by_producer.setdefault(delivery.producer, []).append(delivery)
            self.inlets[delivery.producer].release(delivery)
            a_stream_has_ended |= delivery.manifest.frontier is None
        now, least_horizon = self._network.clock.now(), _TURNS_OF_CREDIT * turn_size.seconds
        for producer, taken in by_producer.items():
            self._grantors[producer].acknowledge_deliveries(taken, now, least_horizon, turn_size.downstream_rate)
        for member, grantor in self._progress_grantors.items():
            position = checkpoint.progress_position(member)
            if entries := position.number - grantor.acknowledged:
                grantor.acknowledge(position.number, position.chain, entries * ENTRY_COST)
        if a_stream_has_ended or checkpoint.finished or checkpoint.rescaling != self._rescaling:
            self._connect(checkpoint)
            self._leave_if_stopped(checkpoint)

    def close(self) -> None:
        self._stuck_logs.close()
        self._judging.cancel()
        for parts in (self.inlets, self.members, self._grantors, self._progress_grantors):
            for part in parts.values():
                part.close()

    def _leave_if_stopped(self, checkpoint: Checkpoint) -> None:
        if checkpoint.stopped_early:
            self._stuck_logs.close()  # the others now delete entries that it has not read
            for grantor in (*self._grantors.values(), *self._progress_grantors.values()):
                grantor.leave()

    def _connect(self, checkpoint: Checkpoint) -> None:
        """Read the streams that are open now, and no others. Closed ones are still acknowledged."""
        me, rescaling = self._id, checkpoint.rescaling
        graph, self._rescaling = self._graph.resized(rescaling.counts), rescaling
        self._awaited_givers = rescaling.awaited_givers(me)
        takes_part = rescaling.is_active(self._graph, me) or checkpoint.stopped_early
        known = [*graph.producers(me), *self._awaited_givers] if takes_part else []
        if checkpoint.stopped_early and rescaling.counts:  # a sibling may have sent it state
            known += [
                other for other in (*graph.actors[me.actor].ids, *self._graph.actors[me.actor].ids) if other != me
            ]
        wanted = [p for p in known if not (checkpoint.has_ended(p) or checkpoint.finished)]
        for producer in sorted(self.inlets.keys() - wanted):
            self._closed_bytes += self.inlets[producer].bytes_fetched
            self.ended[producer] = self.inlets.pop(producer)
            self.ended[producer].close()
            self._ready.pop(producer, None)
            self._grantors[producer].read(None)
        for producer in known:
            if producer not in self._grantors:
                self._grantors[producer] = self._new_grantor(producer, MANIFEST_LOG, checkpoint.position(producer))
        for producer in wanted:
            if producer not in self.inlets:
                terms = budgets.credit_terms(graph, producer, me)
                inlet = self.inlets[producer] = Inlet(
                    self._network,
                    producer,
                    me,
                    checkpoint.position(producer).number,
                    receive_window=budgets.receive_budget(graph, producer, me),
                    on_ready=partial(self._on_inlet_ready, producer),
                    arrival=Arrival.ENVELOPES if terms.size_bytes else Arrival.ANNOUNCED,
                    check=self._check,
                    is_stale=self._need_not_fetch if self._max_age else None,
                )
                self._grantors[producer].read(inlet.reader, terms._replace(max_age=self._max_age or 0.0))

    def _new_grantor(self, producer: InstanceId, log: LogKind, committed: Position) -> Grantor:
        return Grantor(self._exchange, StreamId(producer, self._id, log), committed.number, committed.chain)

    def _starved_readers(self) -> dict[tuple[InstanceId, LogKind], LogReader[Any]]:
        """Return the readers that have room for an entry that is known to exist."""
        readers: dict[tuple[InstanceId, LogKind], LogReader[Any]] = {}
        readers |= {(p, MANIFEST_LOG): inlet.reader for p, inlet in self.inlets.items() if not inlet.held_bytes}
        readers |= {(member, "progress"): reader for member, reader in self.members.items() if not self._progress}
        return {log: reader for log, reader in readers.items() if reader.known > reader.position}

    def _on_progress(self, member: InstanceId, number: int, changes: ProgressUpdate) -> None:
        self._progress.append((member, number, changes))
        self._on_ready()

    def _check(self, delivery: Delivery) -> None:
        """Raise `Malformed` for a manifest that does not fit this flow's graph."""
        edges, depth = self._graph.edges, len(self._graph.actors[delivery.producer.actor].loops)
        marker, ends = delivery.manifest.marker, (delivery.producer.actor, self._id.actor)
        if marker is not None:
            rescaled = self._id.actor if marker.stage == RescaleStage.SWITCHED else delivery.producer.actor
            if marker.rescale.actor != rescaled:
                raise Malformed("a marker about another actor")
            if self._graph.actors[rescaled].fixed:
                raise Malformed("a marker about an actor that cannot be rescaled")
        may_bring_state = delivery.producer.actor == self._id.actor and self._rescaling.rescale is not None
        for entry, tag in zip(delivery.manifest.objects, delivery.tags, strict=True):
            if may_bring_state and entry.edge == state_edge(self._graph):
                continue
            edge = edges[entry.edge] if entry.edge < len(edges) else None
            if edge is None or (edge.source, edge.target) != ends:
                raise Malformed("a manifest that lists an object for another edge")
            if len(tag.loops) != depth:
                raise Malformed("a tag with the wrong number of loop counters")
