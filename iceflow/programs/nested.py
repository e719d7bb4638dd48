"""Runs a bounded flow, which is one action of a worker program, inside the instances of a host actor.

The nested instances are ordinary `TurnRunner`s, so every step, loop and notification behaves as in any flow. But they
have no threads, stores or NDN names of their own, because setting those up would cost far more than a short action.
They take their turns inside the host's callbacks, and their commits become part of the host's next commit. Their
manifests and objects travel between hosts as the host's records.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from iceflow.model.graph import InstanceId
from iceflow.model.resuming.input_digests import after_action
from iceflow.operators.basic import Operator
from iceflow.programs.nested_instance import NestedInstance
from iceflow.programs.nested_store import NestedStore
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import files_of
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.state.disk import DiskRows
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import PROGRESS, object_keys
from iceflow.stream.producing.writer import Publication

_LEFT = "left"  # in the host's state: the instances that have stopped early, on whichever host


class LogBatch(NamedTuple):
    """Entries of one producer's logs that list the same objects, together with one copy of those objects.

    Each entry is `[consumer, is_progress, number, content]`, where the content is an encoded manifest or progress
    update, and the number is its position in its log. An instance is `[actor, number]`. The batch and its parts travel
    as lists, which are the quickest to encode, but any sequence is read.

    A batch without entries says that its producer has stopped early; see `iceflow.runtime.demand`.
    """

    producer: Sequence[Any]
    entries: list[Sequence[Any]]
    payloads: list[bytes]  # of the objects that are not inline in the manifests


class NestedFlow:
    """One host instance's share of a nested flow. Instance n of each step runs on host n, modulo the number of hosts.

    `send(hosts, batch)` must get a `LogBatch` to those hosts, numbered from 1, and each must pass it to `deliver`.
    Until the flow has finished, a host must call `save` before each of its commits. The flow is stored in `rows`, which
    are empty unless it has `resumed`.
    """

    def __init__(
        self,
        program: Program,
        label: str,
        context: Context,
        rows: DiskRows,
        send: Callable[[list[int], LogBatch], None],
        *,
        resumed: bool,
    ) -> None:
        self.running: InstanceId | None = None  # the instance whose turn it is
        host = self._host = cast(RunningContext, context)
        self._graph = program.graph
        self._rows = rows
        self._send = send
        self._label = label
        sinks = [sink for actor in program.actors.values() if (sink := getattr(actor, "sink", None)) is not None]
        if written := [file for sink in sinks for file in files_of(sink)]:
            host.input_digests = after_action(host.input_digests, label, {}, written)
        self._instances: dict[tuple[Any, ...], NestedInstance] = {}  # upstream first
        for number, instance in enumerate(program.graph.ids):
            if self._host_of(instance) == host.instance:
                store = NestedStore(rows.view(number.to_bytes(4)), empty=not resumed)
                may_keep_files = not isinstance(program.actors[instance.actor], Operator)
                parent = host.scratch_directory  # each nested instance knows for itself whether it needs its files
                directory = parent / f"{label}.{number}" if parent and may_keep_files else None
                self._instances[instance] = NestedInstance(program, instance, store, directory, host)
        self._unfinished = [instance for instance in self._instances.values() if not instance.finished]
        self._uncommitted: dict[NestedInstance, None] = {}  # those that took a turn since the host last committed
        self._left = set(host.state.as_set(_LEFT)) if resumed else set()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def open(self) -> None:
        """Start the instances that a takeover may hold up, so that they raise now and not in some later turn."""
        for instance in self._unfinished:
            if instance.can_start_early:
                instance.runner.start()

    def deliver(self, batch: LogBatch) -> None:
        """Hand the entries that are for this host to their consumers. They may come in any order."""
        producer = InstanceId(*batch.producer)
        if not batch.entries:
            self._note_left(producer)
        for consumer, is_progress, number, content in batch.entries:
            if instance := self._instances.get(tuple(consumer)):
                instance.receive(producer, is_progress, number, content, batch.payloads)

    def run(self) -> float | None:
        """Take turns, upstream first, until no input is left. Return the seconds until `run` is due again, or None."""
        now = self._host.now()
        for instance in self._unfinished:
            instance.check_clock(now)
        while ready := next((instance for instance in self._unfinished if instance.ready), None):
            self._take_turn(ready)
        due = min((instance.due_at for instance in self._unfinished if instance.due_at is not None), default=None)
        return None if due is None else max(due - self._host.now(), 0)

    def save(self) -> None:
        for instance in self._instances.values():
            instance.save()

    def after_commit(self) -> None:
        """Tell the instances that their turns are durable. Call it after each of the host's commits."""
        while self._uncommitted:
            self._uncommitted.popitem()[0].runner.after_commit()

    def close(self) -> None:
        """Add the finished flow's counters, and its counts of lost records, to the host's, and delete its rows."""
        for instance in self._instances.values():
            checkpoint = instance.runner.checkpoint
            for counter, amount in checkpoint.counters.items():
                self._host.add_to_counter(counter, amount)
            for kind, steps in checkpoint.losses.items():
                for step, (records, cause) in steps.items():
                    self._host.problems.add_loss(kind, step, records, cause)
        if self._left:
            self._host.state.drop(_LEFT)
        if not all(instance.store.empty for instance in self._instances.values()):
            leftovers = WriteBatch()
            leftovers.delete_prefix(b"")
            self._rows.commit(leftovers)
        for instance in self._instances.values():
            instance.store.close()

    def stop(self) -> None:
        for instance in self._instances.values():
            instance.runner.stop()

    def _host_of(self, instance: Sequence[Any]) -> int:
        return (int(instance[1]) - 1) % self._host.instances + 1

    def _take_turn(self, instance: NestedInstance) -> None:
        self.running, inputs = instance.id, instance.runner.checkpoint.input_digests
        publication = instance.take_turn()
        if (read := instance.runner.checkpoint.input_digests) and read is not inputs:
            self._host.input_digests = after_action(self._host.input_digests, self._label, read, ())
        if instance.finished:
            self._unfinished.remove(instance)
        if publication is not None:
            self._uncommitted[instance] = None
            self._publish(instance.id, publication)
        if instance.runner.checkpoint.stopped_early:
            self._note_left(instance.id)
            others = [host for host in range(1, self._host.instances + 1) if host != self._host.instance]
            self._send(others, LogBatch(list(instance.id), [], []))

    def _note_left(self, left: InstanceId) -> None:
        self._left.add(tuple(left))
        self._host.state.as_set(_LEFT).add(tuple(left))
        for instance in self._unfinished:
            instance.follow_demand(self._left)

    def _publish(self, producer: InstanceId, publication: Publication) -> None:
        """Send the log entries of a commit to the other hosts that need them, and deliver those for this host."""
        batches: dict[tuple[tuple[int, int], ...], LogBatch] = {}
        for log, number, content, manifest in publication.entries:
            separate = [listing for listing in manifest.objects if listing.inline is None] if manifest else []
            key = tuple([(listing.partition, listing.number) for listing in separate])
            if key not in batches:
                keys = [object_keys(listing.partition, listing.number, listing.segments) for listing in separate]
                payloads = [b"".join([publication.rows[row] for row in rows]) for rows in keys]
                batches[key] = LogBatch(list(producer), [], payloads)
            if log == PROGRESS:
                members = (m for spec in self._graph.loop_members(producer.actor) for m in spec.ids if m != producer)
                batches[key].entries.extend([list(member), True, number, content] for member in members)
            else:
                batches[key].entries.append([list(log), False, number, content])
        for batch in batches.values():
            self.deliver(batch)
            if remote := [entry for entry in batch.entries if tuple(entry[0]) not in self._instances]:
                hosts = sorted({self._host_of(entry[0]) for entry in remote})
                self._send(hosts, LogBatch(batch.producer, remote, batch.payloads))
