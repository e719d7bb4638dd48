"""All that one instance reads: its producers' windows and its loop's progress, and its reports on both."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iceflow.engine import budgets
from iceflow.engine.handover import state_edge
from iceflow.engine.progress import Changes, parse_changes
from iceflow.engine.record import Position, Record
from iceflow.engine.shape import Phase
from iceflow.engine.turn_size import TurnSize
from iceflow.model.change import Stage
from iceflow.model.errors import Malformed, StoreError
from iceflow.model.graph import Graph, InstanceId
from iceflow.net.ask import Ask
from iceflow.net.clock import Alarm
from iceflow.stream.head import Head, ask_head
from iceflow.stream.inlet import TARGET_SECONDS, Delivery, Inlet
from iceflow.stream.names import LogKind
from iceflow.stream.numbered import Reports
from iceflow.stream.reader import Reader
from iceflow.stream.site import Site

_TURN_SHARE = 0.25  # a turn takes input for about this part of the target time,
_TURN_BYTES = 4 * 2**20  # and at most this,
_TURN_RECORDS = 200_000  # and this
_TURN_STATE_BYTES = 2**15  # from each giver, in a turn that keys of its own wait for
_PROGRESS_ENTRIES = 1024  # fetched but not applied; full: no more are asked for
_STUCK_SECONDS = 5.0


class Intake:
    def __init__(
        self,
        site: Site,
        graph: Graph,
        instance: InstanceId,
        record: Record,
        on_ready: Callable[[], None],
        on_error: Callable[[StoreError], None],
    ) -> None:
        self.inlets: dict[InstanceId, Inlet] = {}  # of the streams that have not ended
        self.ended: dict[InstanceId, Inlet] = {}  # closed, and kept only for their figures
        self.members: dict[InstanceId, Reader[Changes]] = {}
        self._site = site
        self._graph = graph
        self._id = instance
        self._on_ready = on_ready
        self._on_error = on_error
        self._reports: dict[tuple[InstanceId, LogKind], Reports] = {}
        self._progress: list[tuple[InstanceId, int, Changes]] = []
        targets = [budgets.target_seconds(graph, e.source, e.target) for e in graph.edges_into(instance.actor).values()]
        self._turns = TurnSize(_TURN_SHARE * min((t for t in targets if t < math.inf), default=TARGET_SECONDS))
        self._closed_bytes = 0
        self._stuck: dict[tuple[InstanceId, LogKind], int] = {}
        self._questions: list[Ask] = []
        self._watch = Alarm(site.clock, self._look_for_stuck_streams)
        self._shape = record.shape
        self._unwatch: list[Callable[[], None]] = []
        for producer, position in record.windows.items():
            self._report_on(producer, "window", position)
        self._connect(record)
        loop = graph.loop_members(instance.actor)
        for member in (member for spec in loop for member in spec.ids if member != instance):
            applied, prefix = record.progress_of(member), site.names.progress(member)
            self._report_on(member, "progress", applied)
            self.members[member] = Reader(
                site,
                member,
                prefix,
                applied.number,
                parse=partial(parse_changes, [len(spec.loops) for spec in loop]),
                on_entry=partial(self._on_progress, member),
                room=lambda: _PROGRESS_ENTRIES - len(self._progress),
            )
            self._unwatch.append(site.group(loop[0].name).watch(prefix, self.members[member].announced))
            self.members[member].start()
        self._watch.within(_STUCK_SECONDS)

    @property
    def bytes_fetched(self) -> int:
        readers: list[Inlet | Reader[Changes]] = [*self.inlets.values(), *self.members.values()]
        return self._closed_bytes + sum(reader.bytes_fetched for reader in readers)

    def take_progress(self) -> list[tuple[InstanceId, int, Changes]]:
        taken, self._progress = self._progress, []
        if len(taken) >= _PROGRESS_ENTRIES // 2:
            for reader in self.members.values():
                reader.refill()
        return taken

    def take_windows(self, allowance: float) -> list[Delivery]:
        """A turn's worth of what is ready, from each stream in turn, and no more than `allowance` records if it can."""
        taken: list[Delivery] = []
        room, records = min(self._turns.size_bytes, _TURN_BYTES), min(allowance, _TURN_RECORDS)
        state_bytes = _TURN_BYTES if self._shape.is_joining(self._id) else _TURN_STATE_BYTES
        for giver in self._shape.givers(self._id):  # the keys of its state are waiting, so it goes by no rate
            inlet, size_bytes = self.inlets[giver], 0
            while inlet.ready and size_bytes < state_bytes:
                taken.append(inlet.take())
                size_bytes += taken[-1].cost
        while ready := [p for p, inlet in self.inlets.items() if inlet.ready and self._is_next(p, inlet)]:
            for producer in ready:
                inlet = self.inlets[producer] = self.inlets.pop(producer)  # it goes to the back of the queue
                taken.append(inlet.take())
                room -= taken[-1].cost
                records -= taken[-1].window.records
                if room <= 0 or records <= 0:
                    return taken
        return taken

    def _is_next(self, producer: InstanceId, inlet: Inlet) -> bool:
        moved_state = producer.actor == self._id.actor and self._shape.phase != Phase.STEADY
        return not moved_state and self._shape.may_take(producer, inlet.next.mark)

    def committed(self, record: Record, deliveries: list[Delivery], seconds: float) -> None:
        """Report what a commit holds, and make room for more. The turn took `seconds`."""
        turns = self._turns
        if deliveries:
            turns.took(sum(d.window.records for d in deliveries), sum(d.cost for d in deliveries), seconds)
        for (producer, log), report in self._reports.items():
            position = record.position(producer) if log == "window" else record.progress_of(producer)
            if position.number > report.last:
                report.chain, report.turn_seconds = position.chain, turns.seconds
                report.advance(position.number)
        for delivery in deliveries:
            inlet = self.inlets[delivery.producer]
            inlet.rate = None if delivery.producer in self._shape.givers(self._id) else turns.rate
            inlet.turn_seconds = max(turns.seconds, turns.last_seconds)
            inlet.release(delivery)
        if record.shape != self._shape or record.finished or any(d.window.frontier is None for d in deliveries):
            self._connect(record)

    def close(self) -> None:
        self._watch.cancel()
        for unwatch in self._unwatch:
            unwatch()
        for question in self._questions:
            question.cancel()
        for inlet in self.inlets.values():
            inlet.close()
        for reader in self.members.values():
            reader.close()
        for report in self._reports.values():
            report.close()

    def _connect(self, record: Record) -> None:
        """Read the streams that are open now, and no others. Reports on those that have closed are still served."""
        me, shape = self._id, record.shape
        graph, self._shape = self._graph.resized(shape.counts), shape
        known = [*graph.producers(me), *shape.givers(me)] if shape.is_active(self._graph, me) else []
        wanted = [p for p in known if record.position(p).frontier is not None and not record.finished]
        for producer in self.inlets.keys() - wanted:
            self._closed_bytes += self.inlets[producer].bytes_fetched
            self.ended[producer] = self.inlets.pop(producer)
            self.ended[producer].close()
        for producer in known:
            if (producer, "window") not in self._reports:
                self._report_on(producer, "window", record.position(producer))
        for producer in wanted:
            if producer not in self.inlets:
                self.inlets[producer] = Inlet(
                    self._site,
                    producer,
                    me,
                    record.position(producer).number,
                    budget_bytes=budgets.receive_budget(graph, producer, me),
                    on_ready=self._on_ready,
                    target_seconds=budgets.target_seconds(graph, producer.actor, me.actor),
                    prefetch=budgets.prefetches(graph, producer.actor, me.actor),
                    check=self._check,
                )
                self._watch.within(_STUCK_SECONDS)

    def _report_on(self, producer: InstanceId, log: LogKind, committed: Position) -> None:
        prefix = self._site.names.reports(self._id, producer, log)
        self._reports[producer, log] = Reports(self._site, prefix, committed.number, committed.chain)

    def _on_progress(self, member: InstanceId, number: int, changes: Changes) -> None:
        self._progress.append((member, number, changes))
        self._on_ready()

    def _check(self, delivery: Delivery) -> None:
        edges, depth = self._graph.edges, len(self._graph.actors[delivery.producer.actor].loops)
        mark, pair = delivery.window.mark, (delivery.producer.actor, self._id.actor)
        if mark is not None and mark.change.actor != pair[mark.stage == Stage.SWITCHED]:
            raise Malformed("a mark about another actor")
        if mark is not None and self._graph.actors[mark.change.actor].fixed:
            raise Malformed("a mark about an actor that cannot be rescaled")
        for listing, tag in zip(delivery.window.objects, delivery.tags, strict=True):
            if listing.edge == state_edge(self._graph) and pair[0] == pair[1] and self._shape.change is not None:
                continue
            edge = edges[listing.edge] if listing.edge < len(edges) else None
            if edge is None or (edge.source, edge.target) != pair:
                raise Malformed("a window that lists an object for another edge")
            if len(tag.loops) != depth:
                raise Malformed("a tag with the wrong number of loop counters")

    def _look_for_stuck_streams(self) -> None:
        """An entry that exists and never comes may have been collected, on a report that this store has forgotten."""
        for question in self._questions:
            question.cancel()
        readers: dict[tuple[InstanceId, LogKind], Reader[Any]] = {}
        readers |= {(producer, "window"): inlet.reader for producer, inlet in self.inlets.items()}
        readers |= {(member, "progress"): reader for member, reader in self.members.items()}
        behind = {log: r.position for log, r in readers.items() if r.known > r.position and log[0] in self._site.hosts}
        self._questions = [
            ask_head(self._site, log[0], partial(self._on_head, *log, readers[log]))
            for log, position in behind.items()
            if self._stuck.get(log) == position
        ]
        self._stuck = behind
        if readers:
            self._watch.within(_STUCK_SECONDS)

    def _on_head(self, producer: InstanceId, log: LogKind, reader: Reader[Any], head: Head) -> None:
        first = head.lanes.get(str(self._id), [0])[0] if log == "window" else head.progress
        if head.run == self._site.names.run and first > reader.position + 1:
            entry = "window" if log == "window" else "progress entry"
            self._on_error(
                StoreError(
                    f"the store of {self._id} ends at {entry} {reader.position} of {producer}, but it has reported "
                    f"{entry} {first - 1}: it is an older copy. Put the current one back, or start afresh"
                )
            )
