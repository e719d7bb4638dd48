"""A bounded flow that runs inside the instances of one actor: a worker program's action.

Its instances are ordinary `Core`s, so every step, loop and notification behaves as in any flow. But they have no
threads, stores or names of their own, which would cost many times what a short action does. They take their turns
inside the host's callbacks, commit into the host's next commit, and their windows travel as the host's records.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from iceflow.engine.actor import Context
from iceflow.engine.connectors import files_of
from iceflow.engine.context import Host, RunningContext
from iceflow.engine.core import Core, Work
from iceflow.engine.program import Program
from iceflow.engine.progress import parse_changes
from iceflow.engine.state_disk import DiskRows
from iceflow.model.graph import InstanceId
from iceflow.model.input_digests import after_action
from iceflow.model.tags import parse_tag
from iceflow.store import Batch
from iceflow.stream.inlet import Delivery
from iceflow.stream.layout import PROGRESS, is_stream_key, object_keys
from iceflow.stream.window import Window, chain
from iceflow.stream.writer import Publication


class Parcel(NamedTuple):
    """Log entries of one producer that list the same objects, so that those travel once. It is plain data."""

    producer: tuple[str, int]
    entries: list[tuple[tuple[str, int], bool, int, bytes]]  # for whom, whether it is progress, its number, its content
    payloads: list[bytes]  # of the objects that are not inside the windows


class _StateOnly:
    """A nested instance's store. What it publishes is kept by the host's streams, so it is left out here."""

    def __init__(self, rows: DiskRows) -> None:
        self._rows = rows

    def get(self, key: bytes) -> bytes | None:
        return self._rows.get(key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._rows.scan(prefix)

    def commit(self, batch: Batch) -> None:
        batch.changes = [change for change in batch.changes if not is_stream_key(change[1])]
        self._rows.commit(batch)

    def close(self) -> None:
        pass


class Nested:
    """One host instance's share of the flow: the instances whose number is its own, modulo the number of hosts.

    `send(hosts, parcel)` must get the parcel to those hosts, numbered from 1, who `deliver` it. Whatever was delivered
    must be `run` before the host commits.
    """

    def __init__(
        self, program: Program, label: str, context: Context, rows: DiskRows, send: Callable[[list[int], Parcel], None]
    ) -> None:
        self.running: InstanceId | None = None  # whose turn it is
        host = self._host = cast(RunningContext, context)
        self._graph = program.graph
        self._send = send
        self._label = label
        sinks = (getattr(actor, "sink", None) for actor in program.actors.values())
        host.inputs = after_action(host.inputs, label, {}, [file for sink in sinks for file in files_of(sink)])
        self._cores: dict[InstanceId, Core] = {}
        for number, instance in enumerate(program.graph.ids):
            if self._host_of(instance) == host.instance:
                directory = host.directory and host.directory / f"{label}.{number}"
                store = _StateOnly(rows.view(number.to_bytes(4)))
                facts = Host(host.durable, directory, host.forwarder, host.keyed, host.local_run)
                core = self._cores[instance] = Core(
                    program, instance, host.names, store, host.clock, host.worker, facts, nested=True
                )
                if core.record.writer is None:
                    program.check(instance.actor)
        self._work = {instance: Work() for instance in self._cores}
        self._wakes: dict[InstanceId, float] = {}
        self._unsettled: dict[InstanceId, Core] = {}

    @property
    def finished(self) -> bool:
        return all(core.record.finished for core in self._cores.values())

    def deliver(self, parcel: Parcel) -> Parcel | None:
        """Take what is for this host and next in its log. Returns what has come too early, if anything."""
        producer, early = InstanceId(*parcel.producer), []
        for entry in parcel.entries:
            consumer, is_progress, number, content = InstanceId(*entry[0]), *entry[1:]
            if consumer not in self._cores or self._cores[consumer].record.finished:
                continue
            if number != self._next(consumer, producer, is_progress):
                early.append(entry)
                continue
            work = self._work.setdefault(consumer, Work())
            if is_progress:
                depths = [len(spec.loops) for spec in self._graph.loop_members(consumer.actor)]
                work.progress.append((producer, number, parse_changes(depths, content)))
                work.tidy = True  # it comes only once, so it must be committed even if nothing else changes
                continue
            window, apart = Window.decode(content), iter(parcel.payloads)
            tags = [parse_tag(listing.tag) for listing in window.objects]
            payloads = [next(apart) if listing.inline is None else listing.inline for listing in window.objects]
            work.deliveries.append(Delivery(producer, window, chain(content), tags, payloads, window.cost, number))
        return parcel._replace(entries=early) if early else None

    def run(self) -> float | None:
        """Take turns, upstream first, until nothing is under way here. Returns the seconds until more is due."""
        now, later = self._host.now(), {}
        for instance in [instance for instance, due in self._wakes.items() if due <= now]:
            del self._wakes[instance]
            self._work.setdefault(instance, Work()).wake = True
        while self._work:
            instance = self.running = next(instance for instance in self._cores if instance in self._work)
            core = self._cores[instance]
            inputs = core.record.inputs
            outcome = core.turn(self._work.pop(instance))
            if core.record.inputs is not inputs:
                self._host.inputs = after_action(self._host.inputs, self._label, core.record.inputs, ())
            if outcome.wake is not None and not core.record.finished:
                self._wakes[instance] = outcome.wake[0]
            if outcome.more:
                later[instance] = Work()
            if outcome.committed is not None:
                self._unsettled[instance] = core
                self._publish(instance, outcome.committed[1])
        self._work = later
        return 0.0 if later else min((max(due - self._host.now(), 0) for due in self._wakes.values()), default=None)

    def after_commit(self) -> None:
        """The host has committed, and so the turns that were taken since it last did have too."""
        while self._unsettled:
            core = self._unsettled.popitem()[1]
            core.after_commit()

    def pass_on_counts(self) -> None:
        """Add the counters and the losses of a flow that has finished to the host's."""
        for record in (core.record for core in self._cores.values()):
            for counter, amount in record.counters.items():
                self._host.add_to_counter(counter, amount)
            for kind, steps in (record.losses or {}).items():
                for step, (records, cause) in steps.items():
                    self._host.problems.add_loss(kind, step, records, cause)

    def stop(self) -> None:
        for core in self._cores.values():
            core.stop()

    def _host_of(self, instance: InstanceId) -> int:
        return (instance.number - 1) % self._host.instances + 1

    def _next(self, consumer: InstanceId, producer: InstanceId, is_progress: bool) -> int:
        record, work = self._cores[consumer].record, self._work.get(consumer) or Work()
        if is_progress:
            waiting = [number for member, number, _ in work.progress if member == producer]
        else:
            waiting = [delivery.number for delivery in work.deliveries if delivery.producer == producer]
        return 1 + max(waiting, default=(record.progress_of if is_progress else record.position)(producer).number)

    def _publish(self, producer: InstanceId, publication: Publication) -> None:
        parcels: dict[tuple[tuple[int, int], ...], Parcel] = {}
        for log, number, content, window in publication.entries:
            apart = [listing for listing in window.objects if listing.inline is None] if window else []
            key = tuple((listing.partition, listing.number) for listing in apart)
            if key not in parcels:
                keys = (object_keys(listing.partition, listing.number, listing.segments) for listing in apart)
                payloads = [b"".join(publication.rows[row] for row in rows) for rows in keys]
                parcels[key] = Parcel(tuple(producer), [], payloads)  # type: ignore[arg-type]
            members = (m for spec in self._graph.loop_members(producer.actor) for m in spec.ids if m != producer)
            readers = members if log == PROGRESS else [log]
            parcels[key].entries.extend(((r.actor, r.number), log == PROGRESS, number, content) for r in readers)
        waiting = list(parcels.values())
        for parcel in waiting:
            hosts = {self._host_of(InstanceId(*entry[0])) for entry in parcel.entries} - {self._host.instance}
            if hosts:
                self._send(sorted(hosts), parcel)
        while waiting:  # grouping may have changed their order
            before, waiting = waiting, [early for parcel in waiting if (early := self.deliver(parcel))]
            assert waiting != before, f"a gap in a log of {producer}"
