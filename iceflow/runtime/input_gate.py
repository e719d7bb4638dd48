"""An instance's input on the event loop: fetching its streams, choosing a turn's input, and acknowledging it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iceflow.model.errors import Malformed, StoreError
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.flow_control.turn_size import TurnSize
from iceflow.runtime.progress.loops import ProgressUpdate, parse_progress
from iceflow.runtime.rescale.handover import state_edge
from iceflow.runtime.rescale.state import Phase
from iceflow.runtime.turn.checkpoint import Checkpoint, Position
from iceflow.stream.consuming.inlet import TARGET_SECONDS, Delivery, Inlet
from iceflow.stream.consuming.log_reader import LogReader
from iceflow.stream.protocol.head import Head, ask_head
from iceflow.stream.protocol.log_server import AcknowledgementServer
from iceflow.stream.protocol.names import MANIFEST_LOG, LogKind
from iceflow.stream.protocol.rescaling import RescaleStage
from iceflow.stream.protocol.run_network import RunNetwork

_TURN_SHARE = 0.25  # a turn takes input for about this part of `buffer_seconds`
_TURN_BYTES = 4 * 2**20  # the most that a turn takes
_TURN_RECORDS = 200_000
_TURN_STATE_BYTES = 2**15  # of moved state from each giver, in an instance that also has records to process
_PROGRESS_ENTRIES = 1024  # while this many are fetched and not yet applied, no more are asked for
_STUCK_SECONDS = 5.0


class InputGate:
    """Reads the manifests of an instance's producers, and the progress logs of the other members of its loop.

    It calls `on_ready` when there is something to take. An entry is acknowledged only after the commit that consumed
    it.
    """

    def __init__(
        self,
        network: RunNetwork,
        graph: Graph,
        instance: InstanceId,
        checkpoint: Checkpoint,
        on_ready: Callable[[], None],
        on_error: Callable[[StoreError], None],
    ) -> None:
        self.inlets: dict[InstanceId, Inlet] = {}  # of the streams that have not ended
        self.ended: dict[InstanceId, Inlet] = {}  # closed, and kept only for their figures
        self.members: dict[InstanceId, LogReader[ProgressUpdate]] = {}
        self._network = network
        self._graph = graph
        self._id = instance
        self._on_ready = on_ready
        self._on_error = on_error
        self._acknowledgements: dict[tuple[InstanceId, LogKind], AcknowledgementServer] = {}
        self._progress: list[tuple[InstanceId, int, ProgressUpdate]] = []
        targets = [budgets.target_seconds(graph, e.source, e.target) for e in graph.edges_into(instance.actor).values()]
        self._turn_size = TurnSize(_TURN_SHARE * min((t for t in targets if t < math.inf), default=TARGET_SECONDS))
        self._closed_bytes = 0
        self._stuck: dict[tuple[InstanceId, LogKind], int] = {}
        self._questions: list[PacketFetcher] = []
        self._watch = Alarm(network.clock, self._look_for_stuck_streams)
        self._rescaling = checkpoint.rescaling
        for producer, position in checkpoint.positions.items():
            self._serve_acknowledgements(producer, MANIFEST_LOG, position)
        self._connect(checkpoint)
        loop = graph.loop_members(instance.actor)
        for member in (member for spec in loop for member in spec.ids if member != instance):
            applied, prefix = checkpoint.progress_position(member), network.names.progress(member)
            self._serve_acknowledgements(member, "progress", applied)
            self.members[member] = LogReader(
                network,
                member,
                prefix,
                applied.number,
                parse=partial(parse_progress, [len(spec.loops) for spec in loop]),
                on_entry=partial(self._on_progress, member),
                room=lambda: _PROGRESS_ENTRIES - len(self._progress),
                group=network.group(loop[0].name),
            )
        self._watch.within(_STUCK_SECONDS)

    @property
    def bytes_fetched(self) -> int:
        readers: list[Inlet | LogReader[ProgressUpdate]] = [*self.inlets.values(), *self.members.values()]
        return self._closed_bytes + sum(reader.bytes_fetched for reader in readers)

    def take_progress(self) -> list[tuple[InstanceId, int, ProgressUpdate]]:
        """Return the progress updates that have arrived, each with its member and its number."""
        taken, self._progress = self._progress, []
        if len(taken) >= _PROGRESS_ENTRIES // 2:
            for reader in self.members.values():
                reader.refill()
        return taken

    def take_manifests(self, allowance: float) -> list[Delivery]:
        """Return input for one turn, taken round robin from the streams, up to about `allowance` records."""
        taken: list[Delivery] = []
        room, records = min(self._turn_size.size_bytes, _TURN_BYTES), min(allowance, _TURN_RECORDS)
        state_bytes = _TURN_BYTES if self._rescaling.is_joining(self._id) else _TURN_STATE_BYTES
        # Moved state is not limited by the measured rate, since records are waiting for it.
        for giver in self._rescaling.awaited_givers(self._id):
            inlet, size_bytes = self.inlets[giver], 0
            while inlet.ready and size_bytes < state_bytes:
                taken.append(inlet.take())
                size_bytes += taken[-1].cost_bytes
        while ready := [p for p, inlet in self.inlets.items() if inlet.ready and self._is_next(p, inlet)]:
            for producer in ready:
                inlet = self.inlets[producer] = self.inlets.pop(producer)  # it goes to the back of the queue
                taken.append(inlet.take())
                room -= taken[-1].cost_bytes
                records -= taken[-1].manifest.records
                if room <= 0 or records <= 0:
                    return taken
        return taken

    def _is_next(self, producer: InstanceId, inlet: Inlet) -> bool:
        """Whether a stream's next manifest may be taken as ordinary input, which moved state is not."""
        moved_state = producer.actor == self._id.actor and self._rescaling.phase != Phase.STEADY
        return not moved_state and self._rescaling.may_take(producer, inlet.next.marker)

    def committed(self, checkpoint: Checkpoint, deliveries: list[Delivery], seconds: float) -> None:
        """Acknowledge what a commit has consumed, and make room for more input. The turn took `seconds`."""
        turn_size = self._turn_size
        if deliveries:
            turn_size.took(sum(d.manifest.records for d in deliveries), sum(d.cost_bytes for d in deliveries), seconds)
        for (producer, log), server in self._acknowledgements.items():
            position = checkpoint.position(producer) if log == MANIFEST_LOG else checkpoint.progress_position(producer)
            if position.number > server.last:
                server.chain, server.turn_seconds = position.chain, turn_size.seconds
                server.advance(position.number)
        for delivery in deliveries:
            inlet = self.inlets[delivery.producer]
            inlet.rate = None if delivery.producer in self._rescaling.awaited_givers(self._id) else turn_size.rate
            inlet.turn_seconds = max(turn_size.seconds, turn_size.last_seconds)
            inlet.release(delivery)
        a_stream_has_ended = any(delivery.manifest.frontier is None for delivery in deliveries)
        if a_stream_has_ended or checkpoint.finished or checkpoint.rescaling != self._rescaling:
            self._connect(checkpoint)

    def close(self) -> None:
        self._watch.cancel()
        for question in self._questions:
            question.cancel()
        for parts in (self.inlets, self.members, self._acknowledgements):
            for part in parts.values():
                part.close()

    def _connect(self, checkpoint: Checkpoint) -> None:
        """Read the streams that are open now, and no others. Acknowledgements of closed ones are still served."""
        me, rescaling = self._id, checkpoint.rescaling
        graph, self._rescaling = self._graph.resized(rescaling.counts), rescaling
        known = [*graph.producers(me), *rescaling.awaited_givers(me)] if rescaling.is_active(self._graph, me) else []
        wanted = [p for p in known if not (checkpoint.has_ended(p) or checkpoint.finished)]
        for producer in self.inlets.keys() - wanted:
            self._closed_bytes += self.inlets[producer].bytes_fetched
            self.ended[producer] = self.inlets.pop(producer)
            self.ended[producer].close()
        for producer in known:
            if (producer, MANIFEST_LOG) not in self._acknowledgements:
                self._serve_acknowledgements(producer, MANIFEST_LOG, checkpoint.position(producer))
        for producer in wanted:
            if producer not in self.inlets:
                self.inlets[producer] = Inlet(
                    self._network,
                    producer,
                    me,
                    checkpoint.position(producer).number,
                    budget_bytes=budgets.receive_budget(graph, producer, me),
                    on_ready=self._on_ready,
                    target_seconds=budgets.target_seconds(graph, producer.actor, me.actor),
                    prefetch=budgets.prefetches(graph, producer.actor, me.actor),
                    check=self._check,
                )
                self._watch.within(_STUCK_SECONDS)

    def _serve_acknowledgements(self, producer: InstanceId, log: LogKind, committed: Position) -> None:
        prefix = self._network.names.acknowledgements(self._id, producer, log)
        self._acknowledgements[producer, log] = AcknowledgementServer(
            self._network, prefix, committed.number, committed.chain
        )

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

    def _look_for_stuck_streams(self) -> None:
        """Ask the producer about each log whose next entry exists but does not arrive.

        If this instance's store was replaced by an older copy, the producer may have deleted that entry on an
        acknowledgement which the copy knows nothing of. The instance would then wait for ever.
        """
        for question in self._questions:
            question.cancel()
        readers: dict[tuple[InstanceId, LogKind], LogReader[Any]] = {}
        readers |= {(producer, MANIFEST_LOG): inlet.reader for producer, inlet in self.inlets.items()}
        readers |= {(member, "progress"): reader for member, reader in self.members.items()}
        behind = {
            log: r.position for log, r in readers.items() if r.known > r.position and log[0] in self._network.hosts
        }
        self._questions = [
            ask_head(self._network, log[0], partial(self._on_head, *log, readers[log]))
            for log, position in behind.items()
            if self._stuck.get(log) == position
        ]
        self._stuck = behind
        if readers:
            self._watch.within(_STUCK_SECONDS)

    def _on_head(self, producer: InstanceId, log: LogKind, reader: LogReader[Any], head: Head) -> None:
        first = head.consumers.get(str(self._id), [0])[0] if log == MANIFEST_LOG else head.progress
        if head.run == self._network.names.run and first > reader.position + 1:
            entry = "manifest" if log == MANIFEST_LOG else "progress entry"
            self._on_error(
                StoreError(
                    f"the store of {self._id} ends at {entry} {reader.position} of {producer}, but it has acknowledged "
                    f"{entry} {first - 1}: it is an older copy. Put the current one back, or start afresh"
                )
            )
