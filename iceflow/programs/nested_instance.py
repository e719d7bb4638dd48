"""One instance of a nested flow: the input that waits for it, and when it takes a turn."""

from collections.abc import Container
from pathlib import Path
from typing import TypeAlias

from iceflow.codec.messages import decode_row, encode
from iceflow.migration import migrate_instance_store
from iceflow.model.errors import ConfigError
from iceflow.model.graph import ActorSpec, InstanceId
from iceflow.model.labels import label_flags, missing, the_labels
from iceflow.model.resuming.fingerprint import differences
from iceflow.operators.basic import GlobalGather, KeyedReduce, Operator
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.programs.nested_store import NestedStore
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.context import HostServices, RunningContext
from iceflow.runtime.demand import is_needed
from iceflow.runtime.progress.loops import parse_progress
from iceflow.runtime.turn.runner import TurnInput, TurnRunner
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.producing.writer import Publication

_OPTIONS_KEY, _WAITING_KEY = b"O", b"W"

_POSTPONED_BYTES = 64 * 1024  # the most input that waits only in order to share a turn with later input

# Entries of logs. The key is the producer, whether the log is its loop progress, and the entry's number. The value is
# the entry's content, and the payloads of its objects that are not inline.
_Entries: TypeAlias = dict[tuple[InstanceId, bool, int], tuple[bytes, list[bytes]]]


class NestedInstance:
    """Keeps log entries until they are next in their logs, and then gives them to a turn.

    A turn has a fixed cost, and one that leaves the instance unfinished has its state to store too. So an instance that
    nobody is waiting for until its input is complete puts off its turns, while its input is small, until it has heard
    from every producer. In a short action it then takes a single turn.
    """

    def __init__(
        self, program: Program, instance: InstanceId, store: NestedStore, directory: Path | None, host: RunningContext
    ) -> None:
        self.id = instance
        self.store = store
        self.due_at: float | None = None  # when it needs a turn even without input
        self._graph = program.graph
        _check_labels(program.graph.actors[instance.actor], host)
        migrate_instance_store(store, program, instance, directory)
        services = HostServices(
            host.durable,
            directory,
            host.forwarder,
            host.has_signing_keys,
            host.local_run,
            generation=host.generation,
            taken_over=host.taken_over,
            loss_accepted=host.loss_accepted,
            has_backups=host.has_backups,
        )
        self.runner = TurnRunner(program, instance, host.names, store, host.clock, host.worker, services)
        checkpoint, stored = self.runner.checkpoint, store.get(_WAITING_KEY)
        _check_options(store, program.graph.actors[instance.actor])
        if checkpoint.writer is None:  # it has never committed
            program.check(instance.actor)
        self.finished = checkpoint.finished
        # Its `on_start` needs no turn if it sends nothing, or if what it sends is ignored.
        is_connector = isinstance(program.actors[instance.actor], SourceActor | SinkActor)
        self.can_start_early = is_connector or checkpoint.writer is not None
        self._has_work = True
        self._wakes = False  # its next turn calls `on_wake`
        self._is_unneeded = False
        self._waiting: _Entries = decode_row(stored, _Entries) if stored else {}
        self._stored_keys = list(self._waiting)
        producers = program.graph.producers(instance) if _can_wait(program, instance.actor) else ()
        self._not_heard = set(producers).difference(checkpoint.positions, [key[0] for key in self._waiting])
        self._postponed_bytes = 0

    @property
    def ready(self) -> bool:
        return self._has_work and not self._not_heard

    def receive(self, producer: InstanceId, is_progress: bool, number: int, content: bytes, parts: list[bytes]) -> None:
        """Take an entry of a producer's log. `parts` are the payloads of its objects that are not inline."""
        if self.finished:
            return
        self._waiting[producer, is_progress, number] = (content, parts)
        self._has_work = True
        if self._not_heard:
            self._not_heard.discard(producer)
            self._postponed_bytes += len(content) + sum(map(len, parts))
            if self._postponed_bytes > _POSTPONED_BYTES:
                self._not_heard.clear()

    def follow_demand(self, left: Container[tuple[str, int]]) -> None:
        """Become ready to stop early, if only the instances that have `left` needed its output."""
        graph, me = self._graph, self.id
        edges = graph.edges_from(me.actor).values()
        consumers = [c for edge in edges for c in graph.actors[edge.target].ids if edge.joins(me.number, c.number)]
        if not is_needed(graph, me.actor, consumers, left, observed=False):
            self._is_unneeded = self._has_work = True
            self._not_heard.clear()

    def check_clock(self, now: float) -> None:
        """Become ready if `due_at` has come."""
        if self.due_at is not None and self.due_at <= now:
            wake_up = self.runner.next_wake_up
            self._has_work, self._wakes = True, wake_up is not None and wake_up.at <= now

    def take_turn(self) -> Publication | None:
        """Return what the turn has published, or None if it has changed nothing."""
        given = self._take_input()
        self._has_work = self._wakes = False
        result = self.runner.turn(given)
        commit, has_more = result.commit, result.has_more
        self.finished, wake_up = self.runner.checkpoint.finished, self.runner.next_wake_up
        self.due_at = float("-inf") if has_more else None if wake_up is None else wake_up.at
        if commit is None:
            return None
        self.store.write(commit.writes)
        return commit.publication

    def save(self) -> None:
        """Add its turns so far, and the entries that are still waiting, to the host's next commit."""
        if (keys := list(self._waiting)) != self._stored_keys:
            writes = WriteBatch()
            writes.put(_WAITING_KEY, encode(self._waiting))
            self.store.write(writes)
            self._stored_keys = keys
        self.store.flush()

    def _take_input(self) -> TurnInput:
        given, checkpoint = TurnInput(wake=self._wakes, unneeded=self._is_unneeded), self.runner.checkpoint
        for producer, is_progress in dict.fromkeys([key[:2] for key in self._waiting]):
            position = checkpoint.progress_position(producer) if is_progress else checkpoint.position(producer)
            number = position.number
            while entry := self._waiting.pop((producer, is_progress, number := number + 1), None):
                if is_progress:
                    depths = [len(spec.loops) for spec in self._graph.loop_members(self.id.actor)]
                    given.progress.append((producer, number, parse_progress(depths, entry[0])))
                    given.must_commit = True  # it is never sent again, so commit it even if nothing else changes
                else:
                    given.deliveries.append(Delivery.of(producer, *entry, number))
        return given


def _can_wait(program: Program, name: str) -> bool:
    """Whether the actor has nothing to send before a tag is complete, or no consumers. Loops count on every turn."""
    actor, graph = program.actors[name], program.graph
    if graph.actors[name].loops or not isinstance(actor, Operator):
        return False
    return isinstance(actor, KeyedReduce | GlobalGather) or not graph.edges_from(name)


def _check_labels(spec: ActorSpec, host: RunningContext) -> None:
    """A step's instance is bound to its worker, which was placed before the step was known."""
    if host.labels is not None and (lacking := missing(spec.requires, host.labels)):
        raise ConfigError(
            f"step {spec.name!r} requires {the_labels(lacking)}, which the node of worker {host.instance - 1} lacks; "
            f"give that node {label_flags(lacking)}, or keep the workers to such nodes with "
            f"@ice.program(requires={list(spec.requires)})"
        )


def _check_options(store: NestedStore, spec: ActorSpec) -> None:
    """Store a step's options, or refuse to resume with other ones. The node cannot, since it sees only the host."""
    options = {f"`{option}` of step {spec.name!r}": value for option, value in spec.stored_options.items()}
    if (row := store.get(_OPTIONS_KEY)) is None:
        if options:
            writes = WriteBatch()
            writes.put(_OPTIONS_KEY, encode(options))
            store.write(writes)
    elif found := differences(options, decode_row(row, dict[str, str]), "in the stored state"):
        raise ConfigError(f"the action under way has other options: {found}. Run it as it was, or use a new directory")
