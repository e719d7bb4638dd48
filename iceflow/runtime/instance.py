"""One running instance of an actor, as the event loop sees it.

The event loop fetches input and serves output. Turns run in a `TurnThread`, where user code may block.
This module joins the two: it decides when to take a turn and with what, and releases each commit once it is durable.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.callbacks.context import HostServices, RunningContext, WakeUp
from iceflow.runtime.committer import Committer, Copies, WrittenCommit
from iceflow.runtime.demand import is_needed
from iceflow.runtime.diagnostics.stacks import UserCall, call_in_thread
from iceflow.runtime.diagnostics.status import Doing, Stopwatch, instance_status, rest_status
from iceflow.runtime.diagnostics.trace import TraceFile, Tracer
from iceflow.runtime.diagnostics.watchdog import Watchdog
from iceflow.runtime.flights import Flights
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.flow_control.backpressure import Backpressure
from iceflow.runtime.flow_control.turn_size import TurnSize
from iceflow.runtime.input_gate import InputGate
from iceflow.runtime.rescale.state import Phase, RescaleCommand
from iceflow.runtime.start_gate import Readiness, StartGate
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.runtime.turn.runner import TurnInput, TurnRunner
from iceflow.runtime.turn_thread import LoadedStore, TakenTurn, TurnThread
from iceflow.store import Store
from iceflow.store.pinning import PinnedStore
from iceflow.stream.envelopes.exchange import Exchange
from iceflow.stream.index.instance_index import InstanceIndex
from iceflow.stream.producing.feed import Feed
from iceflow.stream.producing.outlet import Outlet

T = TypeVar("T")

_MOST_READERS = 8  # of its state, that wait for a turn to end; further ones are turned away
_HOUSEKEEPING_SECONDS = 0.25  # garbage and progress positions wait this long for a commit that they can join
_GARBAGE_ROWS = 8  # any turn deletes garbage once there is more than this
_JOINING_SECONDS = 0.04  # between the turns of an added instance, which only stores things until it has its keys
_RECHECK_SECONDS = 0.25  # how often it looks whether a full consumer has fallen silent, or its observers have left
_LEAST_DELAY_SECONDS = 1e-4


class InstanceResources(msgspec.Struct, frozen=True):
    """What a node provides for one instance."""

    open_store: Callable[[], Store]
    worker: Worker
    host: HostServices = HostServices()
    erase: Callable[[], None] = lambda: None  # removes its store, which must be closed, and its files
    find_call: Callable[[], UserCall | None] | None = None  # for a simulated worker, which has no thread to look at
    new_flusher: Callable[[], Worker] | None = None  # see `Committer`
    trace: TraceFile | None = None
    copies: Copies | None = None


class InstanceListener(Protocol):
    def on_committed(self, instance: InstanceId, checkpoint: Checkpoint) -> None:
        """Called, before publishing, for the first commit and for any that finishes, rescales or reads a new input."""

    def on_readiness(self, instance: InstanceId) -> None:
        """Called when the instance has loaded its store, and after its first turn, which runs `on_start`."""

    def on_records(self) -> None:
        """Called when it has released a commit that took some input."""

    def on_failed(self, instance: InstanceId, error: BaseException) -> None: ...


class _RunningParts(NamedTuple):
    """The parts of an instance that exist only once its store has been read."""

    runner: TurnRunner
    outlet: Outlet
    input_gate: InputGate
    committer: Committer


class Instance:
    """Takes one turn at a time. While there is no room for output, it takes none that could make any.

    Loop progress, acknowledgements, garbage collection and the rescaling of a consumer go on even without room.
    """

    def __init__(
        self,
        program: Program,
        instance: InstanceId,
        exchange: Exchange,
        resources: InstanceResources,
        listener: InstanceListener,
    ) -> None:
        self.id = instance
        self.checkpoint = Checkpoint()  # as last released
        self.start_gate = StartGate(waits=program.graph.actors[instance.actor].starts_when_ready)
        self._written = self.checkpoint  # as last written
        self._program = program
        self._exchange = exchange
        self._network = network = exchange.network
        self._clock = network.clock
        self._resources = resources
        self._listener = listener
        self._store: Store | None = None  # this and the next two are None until it has been loaded
        self._index: InstanceIndex | None = None
        self._loaded: _RunningParts | None = None
        self._uncopied: LoadedStore | None = None  # it is not served until the backups have all its commits
        self._flights: Flights | None = None  # only in and after a source that drops
        self._busy = True  # the worker thread is loading, or taking a turn
        self._halted = False  # it has stopped or failed
        self._readers = 0
        self._has_more = True  # see `TurnResult`
        self._milestones: tuple[object, ...] = ()  # the parts of a checkpoint that the listener was last told of
        self._was_full = False  # see `TurnInput`
        self._reads_per_turn = 1  # see `TurnInput.reads`
        self._rescale: RescaleCommand | None = None
        self._is_joining = False  # it has been added, and has no keys yet
        self._rescale_is_new = False  # no turn has seen it yet
        self._is_stopping = False  # see `follow_stop`
        self._housekeeping_at: float | None = None
        self._wake_up: WakeUp | None = None
        self._later = Alarm(self._clock, self._schedule)
        edges = program.graph.edges_into(instance.actor).values()
        seconds = (budgets.buffer_seconds(program.graph, edge.source, edge.target) for edge in edges)
        self._turn_size = TurnSize(min((s for s in seconds if s < math.inf), default=budgets.DEFAULT_BUFFER_SECONDS))
        self._stopwatch = Stopwatch(self._clock)
        tracer = None if resources.trace is None else Tracer(resources.trace, network.names, instance)
        self._thread = TurnThread(program, instance, network, tracer, resources.copies)
        self._turn_started = self._clock.now()
        self._watchdog = Watchdog(
            instance.actor,
            resources.find_call or partial(call_in_thread, str(instance)),
            is_source=not program.graph.edges_into(instance.actor),
        )
        network.endpoint.reserve(network.names.instance(instance))
        load = partial(self._thread.load, resources.open_store, resources.worker, resources.host)
        resources.worker.submit(load, self._on_opened, self._fail)

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    @property
    def has_failed(self) -> bool:
        return self._halted

    @property
    def has_committed(self) -> bool:
        """Whether it has been loaded, and its store holds a commit."""
        return self.checkpoint.writer is not None

    @property
    def observed(self) -> bool:
        """Whether someone outside the flow is reading its output."""
        return self._loaded is not None and self._loaded.outlet.observed

    @property
    def index(self) -> InstanceIndex | None:
        """None if its actor has no index, and until it has been loaded."""
        return self._index

    @property
    def active(self) -> bool:
        return self.checkpoint.rescaling.is_active(self._program.graph, self.id)

    @property
    def directory(self) -> Path | None:
        """Where its store and its files are, if they are on a disk."""
        return self._resources.host.directory and self._resources.host.directory.parent

    @property
    def outlet(self) -> Outlet | None:
        return None if self._loaded is None else self._loaded.outlet

    @property
    def has_work_under_way(self) -> bool:
        """Whether its released commits leave anything to do for the input that they have taken."""
        if self._loaded is None or self._busy or self._has_more:
            return True
        return bool(self._loaded.committer.unreleased or self._loaded.runner.frontiers.held_times())

    def holds_input_of(self, producer: InstanceId) -> bool:
        inlet = self._loaded and self._loaded.input_gate.inlets.get(producer)
        return bool(inlet and inlet.held_bytes)

    def follow_rescale(self, command: RescaleCommand) -> None:
        """Take part in a rescale of its own actor, or of a producer or consumer."""
        if command != self._rescale:
            self._rescale, self._rescale_is_new = command, True
            self._schedule_soon()

    def follow_readiness(self, unready: Mapping[InstanceId, Readiness]) -> None:
        """Learn which instances of the flow have yet to start."""
        awaited_before = self.start_gate.awaited
        self.start_gate.follow(unready)
        if awaited_before:
            self._schedule_soon()

    def follow_stop(self, *, is_stopping: bool) -> None:
        """While the run is being stopped, only input leads to turns: no source reads, and no wall timer fires."""
        if is_stopping != self._is_stopping:
            self._is_stopping, self._was_full = is_stopping, True
            self._schedule_soon()

    def pin(self) -> PinnedStore:
        """Return its store and its files as they are now. It must be loaded, and any thread may call this."""
        assert self._store is not None
        return self._store.pin(self._resources.host.directory)

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call back once all that it has written is released, unless it stops or fails first. It must be loaded."""
        assert self._loaded is not None
        wait = partial(self._loaded.committer.when_released, callback)
        self._resources.worker.submit(lambda: None, lambda _: wait(), self._fail)

    def hold_releases(self, *, holds: bool) -> None:
        """Let nobody see a new commit until this is called again, and take no turn meanwhile."""
        assert self._loaded is not None
        self._loaded.committer.hold(holds=holds)
        self._schedule_soon()

    def awaited(self) -> dict[InstanceId, str]:
        """Return the instances that this one is waiting for, each with the words that say why."""
        if self._loaded is None or self._halted or self.checkpoint.finished:
            return {}
        if self.start_gate.awaited:
            return dict.fromkeys(self.start_gate.awaited, "to start")
        _, outlet, input_gate, _ = self._loaded
        if self._backpressure.is_full(self._clock.now()):
            return {InstanceId(*log): "to take its backlog" for log in sorted(outlet.crowded)}
        if self._busy:
            return {}
        return {
            producer: f"for input ({trouble})" if (trouble := input_gate.trouble(producer)) else "for input"
            for producer in input_gate.inlets
        } | dict.fromkeys(input_gate.members, "for progress")

    def look_for_problems(self) -> None:
        """Let the watchdog look for a turn or a stream that is stuck. The node calls this every few seconds."""
        now = self._clock.now()
        is_working = self._busy and not self._halted and self._uncopied is None
        self._watchdog.look_at_turn(self._turn_started if is_working else None, now)
        if self._loaded is not None and not self._halted:
            self._watchdog.look_at_streams(self._loaded.input_gate, self._loaded.outlet.backlogs, now)

    def status(self) -> dict[str, Any]:
        runner, outlet, input_gate, _ = self._loaded or (None, None, None, None)
        conditions = [*self._watchdog.conditions(), *(runner.problems.conditions() if runner else ())]
        checkpoint = self._thread.final or self.checkpoint
        return instance_status(self.id, checkpoint, self._stopwatch, self._watchdog, input_gate, outlet) | {
            "problems": conditions if self.active and not self.checkpoint.finished else [],
            "awaits_start_of": [str(other) for other in self.start_gate.awaited if other != self.id],
            "losses": loss_rows(runner.problems.losses) if runner else [],
            "latency": runner.timing.status() if runner else None,
            **({"at_rest": self._rest_status(checkpoint)} if self._is_stopping and self._is_at_rest() else {}),
        }

    def read_committed(
        self, read: Callable[[RunningContext, Checkpoint], T], done: Callable[[T | BaseException], None]
    ) -> bool:
        """Have `read` look at the actor's state between two turns. Return False if that cannot be done now.

        `done` gets the result or the error once the last commit before it is released, and never after a failed turn.
        """
        loaded, store = self._loaded, self._store
        if loaded is None or store is None or self._halted or self._readers >= _MOST_READERS:
            return False

        def on_read(outcome: T | BaseException) -> None:
            self._readers -= 1
            if not self._halted:
                loaded.committer.when_released(partial(done, outcome))

        self._readers += 1
        runner = loaded.runner
        self._resources.worker.submit(lambda: read(runner.written_context(store), runner.checkpoint), on_read, on_read)
        return True

    def stop(self, stopped: Callable[[], None]) -> None:
        """Let the turn under way end, run `on_stop`, close the store, and then call `stopped`."""

        def finish(_: object) -> None:
            self._resources.worker.close()
            stopped()

        self._halted = True
        self._later.cancel()
        if self._flights is not None:
            self._flights.close()
        self._network.endpoint.unserve(self._network.names.instance(self.id))
        if self._loaded is not None:
            self._loaded.committer.close()
            self._loaded.outlet.close()
            self._loaded.input_gate.close()
        self._resources.worker.submit(self._thread.unload, finish, finish)

    def _on_opened(self, loaded: LoadedStore) -> None:
        if self._halted:
            return
        if (copies := self._resources.copies) is None:
            self._on_loaded(loaded)
        else:
            self._uncopied = loaded
            copies.start(partial(self._on_safe, copies))

    def _on_safe(self, copies: Copies) -> None:
        if self._loaded is not None:
            self._loaded.committer.release_due()
        elif (loaded := self._uncopied) is not None and loaded.number <= copies.safe and not self._halted:
            self._uncopied = None
            self._on_loaded(loaded)

    def _on_loaded(self, loaded: LoadedStore) -> None:
        self._store, runner, self._index, _ = loaded
        graph, checkpoint = self._program.graph, runner.checkpoint.snapshot()
        outlet = Outlet(
            self._network,
            self.id,
            self._store,
            runner.writer.last_numbers,
            streams=budgets.open_streams(graph, self.id, checkpoint.rescaling),
            new_link=partial(Feed, self._exchange),
            on_change=self._schedule_soon,
            on_error=self._fail,
            loop_members=[member for spec in graph.loop_members(self.id.actor) for member in spec.ids],
            retain=graph.actors[self.id.actor].retain,
            indexed=self._index is not None,
            observed=runner.observed,
        )
        if self._index is not None:
            self._index.log = outlet.public
        input_gate = InputGate(self._exchange, graph, self.id, checkpoint, self._schedule_soon, self._fail)
        new_flusher, copies = self._resources.new_flusher, self._resources.copies
        committer = Committer(self._store, new_flusher, self._release, self._fail, copies, self._call_after_commit)
        self._loaded, self._written = _RunningParts(runner, outlet, input_gate, committer), checkpoint
        self._connect_consumers(checkpoint, outlet)
        if checkpoint.writer is not None:  # it has committed before
            self._note_commit(checkpoint, outlet)
        if Flights.are_needed(graph, self.id.actor):
            self._flights = Flights(self._clock, graph, self.id, input_gate, outlet)
        self.start_gate.on_loaded(has_read=bool(checkpoint.records_out) or checkpoint.finished)
        self._listener.on_readiness(self.id)
        self._busy = False
        self._schedule()

    def _rest_status(self, checkpoint: Checkpoint) -> dict[str, Any]:
        assert self._loaded is not None
        first_epoch = self._program.graph.actors[self.id.actor].first_epoch
        return rest_status(checkpoint, first_epoch, holds_records=bool(self._loaded.runner.frontiers.held_times()))

    def _is_at_rest(self) -> bool:
        """Whether all that it has sent is acknowledged and deleted, and only input could make it do more."""
        if self._loaded is None or self._busy or self._halted or self._has_more or self._next_wake_up() is not None:
            return False
        _, outlet, input_gate, committer = self._loaded
        return outlet.is_drained and not (
            input_gate.has_input or committer.unreleased or self._housekeeping_at is not None
        )

    def _next_wake_up(self) -> WakeUp | None:
        if self._is_stopping and not self._program.actors[self.id.actor].wakes_for_input:
            return None
        return self._wake_up if self.checkpoint.rescaling.has_all_keys else None

    def _connect_consumers(self, checkpoint: Checkpoint, outlet: Outlet) -> None:
        """Open the output streams that fit the numbers of instances in this checkpoint."""
        initial, rescaling = self._program.graph, checkpoint.rescaling
        graph = initial.resized(rescaling.counts)
        outlet.connect(budgets.open_streams(initial, self.id, rescaling))
        outlet.instances = graph.actors[self.id.actor].instances
        self._backpressure, self._is_joining = Backpressure(graph, self.id, outlet), rescaling.is_joining(self.id)
        self._reads_per_turn = budgets.reads(graph, self.id.actor)
        self._turn_size.turns_under_way = budgets.turns_under_way(graph, self.id.actor)

    def _schedule_soon(self) -> None:
        """Schedule once the packets that arrived together have all been handled, so that they share a turn."""
        if self._busy:
            return
        if self._is_joining:
            self._later.within(_JOINING_SECONDS)
        else:
            self._exchange.call_afterwards(self._schedule)

    def _schedule(self) -> None:
        """Start a turn if there is anything to do, or else set an alarm for when there will be."""
        if self._busy or self._halted or self._loaded is None or self.start_gate.awaited:
            return
        runner, outlet, input_gate, committer = self._loaded
        if not committer.allows_turn:
            self._stopwatch.turn_to("blocked", self._clock.now())
            return
        now, rescaling, observed = self._clock.now(), self.checkpoint.rescaling, outlet.observed
        full = bool(outlet.crowded) and self._backpressure.is_full(now)
        self._was_full |= full
        if full or observed:
            self._later.within(_RECHECK_SECONDS)
        progress = input_gate.take_progress() if input_gate.members else []
        try:
            has_news = bool(progress) and runner.frontiers.learn_progress(progress)
        except StoreError as error:
            self._fail(error)
            return
        has_news = has_news or self._rescale_is_new or observed != runner.observed
        unneeded = bool(outlet.left) and not self._is_stopping and self._is_unneeded(outlet)
        if self._housekeeping_at is None and (progress or outlet.garbage):
            self._housekeeping_at = now if self._is_stopping else now + _HOUSEKEEPING_SECONDS
        must_commit = self._housekeeping_at is not None and self._is_due(self._housekeeping_at, now)
        wake_up = self._wake_up and self._next_wake_up()
        wake = wake_up is not None and (wake_up.insists or not full) and self._is_due(wake_up.at, now)

        allowance, deliveries = self._turn_size.for_credit if self._backpressure.is_paced else math.inf, []
        if self._flights is not None:
            allowance = min(allowance, self._flights.allowance(now))
            self._was_full |= not allowance
        # Stored records come before new input. So do notifications that are due, or they would pile up without limit.
        room = 0 if unneeded or self._written.stopped_early else runner.room
        is_behind = rescaling.phase is Phase.REPLAYING or (self._has_more and runner.is_behind)
        if room > 0 and not (full or is_behind):
            deliveries = input_gate.take_manifests(
                min(allowance, self._turn_size.for_time, room), self._turn_size.stretch
            )
        if not (deliveries or wake or has_news or must_commit or unneeded or (self._has_more and not full)):
            doing: Doing = "blocked" if full else "busy" if room <= 0 else "starved"
            self._stopwatch.turn_to("starved" if self.checkpoint.finished else doing, now)
            return
        given = TurnInput(
            deliveries=deliveries,
            rescale=self._rescale,
            wake=wake,
            reads=1 if full else self._reads_per_turn,
            full=full,
            was_full=self._was_full,
            allowance=math.inf if full else allowance,
            crowded=frozenset(outlet.crowded),
            list_publicly=observed or outlet.retains,
            observed=observed,
            unneeded=unneeded,
            must_commit=must_commit,
            is_stopping=self._is_stopping,
        )
        if outlet.garbage and (deliveries or must_commit or len(outlet.garbage) > _GARBAGE_ROWS):
            given.garbage = outlet.take_garbage()
        self._start_turn(self._loaded, given, now)

    def _is_unneeded(self, outlet: Outlet) -> bool:
        graph = self._program.graph
        if self._written.finished or not self._written.rescaling.is_active(graph, self.id):
            return False
        return not is_needed(graph, self.id.actor, outlet.open_streams, outlet.left, observed=outlet.observed)

    def _start_turn(self, loaded: _RunningParts, given: TurnInput, now: float) -> None:
        can_run_ahead, has_flusher = loaded.committer.can_run_ahead, loaded.committer.has_flusher
        has_input = has_flusher and loaded.input_gate.has_input
        if given.wake:
            self._wake_up, self._was_full = None, False
        self._rescale_is_new, self._busy, self._turn_started = False, True, now
        self._stopwatch.turn_to("busy", now)
        turn = partial(
            self._thread.take_turn, given, can_run_ahead=can_run_ahead, has_flusher=has_flusher, has_input=has_input
        )
        self._resources.worker.submit(turn, partial(self._on_turn, given), self._fail)

    def _is_due(self, moment: float, now: float) -> bool:
        """Whether the moment has come. If it has not, this sets an alarm for it."""
        if moment > now:
            self._later.within(max(moment - now, _LEAST_DELAY_SECONDS))
        return moment <= now

    def _on_turn(self, given: TurnInput, turn: TakenTurn) -> None:
        if self._halted:
            return
        self._has_more = turn.has_more or (self._has_more and given.full)
        self._wake_up = turn.wake_up or self._wake_up
        if self._flights is not None:
            self._flights.on_turn(turn.commit, has_more=self._has_more)
        if turn.commit is not None:
            self._on_written(given, turn.commit)
        if not self.start_gate.has_started:
            self.start_gate.on_started()
            self._stopwatch.turn_to("starved", self._clock.now())  # it may now be held back
            self._listener.on_readiness(self.id)
        self._busy = False
        if self._is_joining and not self._has_more:
            self._schedule_soon()
        else:
            self._schedule()

    def _on_written(self, given: TurnInput, commit: WrittenCommit) -> None:
        """Size the next turn by this one, and hand its commit to the committer."""
        assert self._loaded is not None
        _, outlet, _, committer = self._loaded
        now, before, after = self._clock.now(), self._written, commit.checkpoint
        self._written, received = after, after.records_in - before.records_in
        if received and given.deliveries:
            self._turn_size.took(received, now - self._turn_started, self._loaded.runner.fixed_seconds)
        added = outlet.reserve(commit.publication)
        # A turn without deliveries, such as a source's, counts as having taken the records that it sent.
        taken = received if given.deliveries else after.records_out - before.records_out
        if taken and not given.full:
            self._turn_size.made(taken, added, now)
        committer.add(commit)
        if given.garbage or not outlet.garbage:
            self._housekeeping_at = None

    def _call_after_commit(self, done: Callable[[], None]) -> None:
        def on_told(wake_up: WakeUp | None) -> None:
            self._wake_up = wake_up or self._wake_up
            done()
            self._schedule()

        self._resources.worker.submit(self._thread.after_commit, on_told, self._fail)

    def _release(self, commit: WrittenCommit) -> None:
        """Let others see a commit that is durable: publish its output, and acknowledge its input."""
        assert self._loaded is not None
        _, outlet, input_gate, _ = self._loaded
        before, checkpoint = self.checkpoint, commit.checkpoint
        self._note_commit(checkpoint, outlet)
        if checkpoint.rescaling != before.rescaling:
            self._connect_consumers(checkpoint, outlet)
        outlet.publish(commit.publication)
        input_gate.committed(checkpoint, commit.deliveries, self._turn_size)
        self._exchange.flush()
        if commit.deliveries:
            self._listener.on_records()

    def _note_commit(self, checkpoint: Checkpoint, outlet: Outlet) -> None:
        self.checkpoint = checkpoint
        finished = checkpoint.frontier is None
        outlet.sent, outlet.ended = checkpoint.records_out, finished
        outlet.sent_at = checkpoint.writer.sent_at if checkpoint.writer else 0
        if self._wake_up is not None and (finished or not self.active):
            self._wake_up = None
        milestones = (finished, checkpoint.rescaling.settled, checkpoint.input_digests)
        if milestones != self._milestones:
            self._milestones = milestones
            self._listener.on_committed(self.id, checkpoint)

    def _fail(self, error: BaseException) -> None:
        """Take no more turns. The one that failed is not committed, and what earlier ones committed is still served."""
        if not self._halted:
            self._halted = True
            self._listener.on_failed(self.id, error)
