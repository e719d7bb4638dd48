"""A bounded flow that runs inside the instances of one actor: a worker program's action.

Its instances are ordinary `TurnRunner`s, so every step, loop and notification behaves as in any flow. But they have no
threads, stores or names of their own, which would cost many times what a short action does. They take their turns
inside the host's callbacks, commit into the host's next commit, and their windows travel as the host's records.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from iceflow.codec.messages import decode_row, encode
from iceflow.migration import migrate_instance_store
from iceflow.model.errors import ConfigError
from iceflow.model.fingerprint import differences
from iceflow.model.graph import ActorSpec, InstanceId
from iceflow.model.input_digests import after_action
from iceflow.model.tags import parse_tag
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import files_of
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.context import HostServices, RunningContext
from iceflow.runtime.progress.loops import parse_progress
from iceflow.runtime.turn.runner import TurnInput, TurnRunner
from iceflow.state.disk import DiskRows
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.producing.layout import PROGRESS, is_stream_key, object_keys
from iceflow.stream.producing.writer import Publication
from iceflow.stream.protocol.manifest import Manifest, chain_hash

_OPTIONS_KEY = b"O"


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

    def commit(self, batch: WriteBatch) -> None:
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
        self._stores: dict[InstanceId, Store] = {}
        self._cores: dict[InstanceId, TurnRunner] = {}
        for number, instance in enumerate(program.graph.ids):
            if self._host_of(instance) == host.instance:
                directory = host.directory and host.directory / f"{label}.{number}"
                store = self._stores[instance] = _StateOnly(rows.view(number.to_bytes(4)))
                migrate_instance_store(store, program, instance, directory)
                _keep_options(store, program.graph.actors[instance.actor])
                facts = HostServices(host.durable, directory, host.forwarder, host.keyed, host.local_run)
                core = self._cores[instance] = TurnRunner(
                    program, instance, host.names, store, host.clock, host.worker, facts
                )
                if core.checkpoint.writer is None:
                    program.check(instance.actor)
        self._work = {instance: TurnInput() for instance in self._cores}
        self._wakes: dict[InstanceId, float] = {}
        self._unsettled: dict[InstanceId, TurnRunner] = {}

    @property
    def finished(self) -> bool:
        return all(core.checkpoint.finished for core in self._cores.values())

    def deliver(self, parcel: Parcel) -> Parcel | None:
        """Take what is for this host and next in its log. Returns what has come too early, if anything."""
        producer, early = InstanceId(*parcel.producer), []
        for entry in parcel.entries:
            consumer, is_progress, number, content = InstanceId(*entry[0]), *entry[1:]
            if consumer not in self._cores or self._cores[consumer].checkpoint.finished:
                continue
            if number != self._next(consumer, producer, is_progress):
                early.append(entry)
                continue
            work = self._work.setdefault(consumer, TurnInput())
            if is_progress:
                depths = [len(spec.loops) for spec in self._graph.loop_members(consumer.actor)]
                work.progress.append((producer, number, parse_progress(depths, content)))
                work.must_commit = True  # it comes only once, so it must be committed even if nothing else changes
                continue
            manifest, apart = Manifest.decode(content), iter(parcel.payloads)
            tags = [parse_tag(listing.tag) for listing in manifest.objects]
            payloads = [next(apart) if listing.inline is None else listing.inline for listing in manifest.objects]
            work.deliveries.append(
                Delivery(producer, manifest, chain_hash(content), tags, payloads, manifest.cost, number)
            )
        return parcel._replace(entries=early) if early else None

    def run(self) -> float | None:
        """Take turns, upstream first, until nothing is under way here. Returns the seconds until more is due."""
        now, later = self._host.now(), {}
        for instance in [instance for instance, due in self._wakes.items() if due <= now]:
            del self._wakes[instance]
            self._work.setdefault(instance, TurnInput()).wake = True
        while self._work:
            instance = self.running = next(instance for instance in self._cores if instance in self._work)
            core = self._cores[instance]
            inputs = core.checkpoint.input_digests
            outcome = core.turn(self._work.pop(instance))
            if core.checkpoint.input_digests is not inputs:
                self._host.inputs = after_action(self._host.inputs, self._label, core.checkpoint.input_digests, ())
            if (wake_up := core.next_wake_up) is not None and not core.checkpoint.finished:
                self._wakes[instance] = wake_up.at
            if outcome.has_more:
                later[instance] = TurnInput()
            if outcome.commit is not None:
                self._stores[instance].commit(outcome.commit.writes)
                self._unsettled[instance] = core
                self._publish(instance, outcome.commit.publication)
        self._work = later
        return 0.0 if later else min((max(due - self._host.now(), 0) for due in self._wakes.values()), default=None)

    def after_commit(self) -> None:
        """The host has committed, and so the turns that were taken since it last did have too."""
        while self._unsettled:
            core = self._unsettled.popitem()[1]
            core.after_commit()

    def pass_on_counts(self) -> None:
        """Add the counters and the losses of a flow that has finished to the host's."""
        for checkpoint in (core.checkpoint for core in self._cores.values()):
            for counter, amount in checkpoint.counters.items():
                self._host.add_to_counter(counter, amount)
            for kind, steps in checkpoint.losses.items():
                for step, (records, cause) in steps.items():
                    self._host.problems.add_loss(kind, step, records, cause)

    def stop(self) -> None:
        for core in self._cores.values():
            core.stop()

    def _host_of(self, instance: InstanceId) -> int:
        return (instance.number - 1) % self._host.instances + 1

    def _next(self, consumer: InstanceId, producer: InstanceId, is_progress: bool) -> int:
        checkpoint, work = self._cores[consumer].checkpoint, self._work.get(consumer) or TurnInput()
        if is_progress:
            waiting = [number for member, number, _ in work.progress if member == producer]
        else:
            waiting = [delivery.number for delivery in work.deliveries if delivery.producer == producer]
        return 1 + max(
            waiting, default=(checkpoint.progress_position if is_progress else checkpoint.position)(producer).number
        )

    def _publish(self, producer: InstanceId, publication: Publication) -> None:
        parcels: dict[tuple[tuple[int, int], ...], Parcel] = {}
        for log, number, content, manifest in publication.entries:
            apart = [listing for listing in manifest.objects if listing.inline is None] if manifest else []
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


def _keep_options(store: Store, spec: ActorSpec) -> None:
    """Store a step's options, or refuse to resume with other ones. The node knows only the program, not its steps."""
    options = {f"`{option}` of step {spec.name!r}": value for option, value in spec.stored_options.items()}
    if (row := store.get(_OPTIONS_KEY)) is None:
        if options:
            writes = WriteBatch()
            writes.put(_OPTIONS_KEY, encode(options))
            store.commit(writes)
    elif found := differences(options, decode_row(row, dict[str, str]), "in the stored state"):
        raise ConfigError(f"the action under way has other options: {found}. Run it as it was, or use a new directory")
