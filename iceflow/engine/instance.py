"""One running instance: decides when it takes a turn, and publishes what each turn has committed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from iceflow.engine import budgets, metrics
from iceflow.engine.backpressure import Backpressure
from iceflow.engine.context import Host
from iceflow.engine.core import Core, Outcome, Work
from iceflow.engine.intake import Intake
from iceflow.engine.problems import loss_rows
from iceflow.engine.program import Program
from iceflow.engine.record import Record
from iceflow.engine.shape import Order, Phase
from iceflow.engine.stacks import Call, call_in_thread
from iceflow.engine.watchdog import Watchdog
from iceflow.engine.worker import Worker
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.content_keys import KeyMaker
from iceflow.store import Store
from iceflow.stream.layout import LogId
from iceflow.stream.outlet import Outlet
from iceflow.stream.site import Site

_TIDY_SECONDS = 0.25  # garbage and progress positions wait this long for a commit that they can join
_JOINING_SECONDS = 0.04  # between the turns of a new instance, which only stores things until it has its share
_LOOK_SECONDS = 1.0  # whether a consumer that it waits for has fallen silent, or its observers have left


@dataclass(frozen=True)
class Home:
    """What a node provides for one instance."""

    open_store: Callable[[], Store]
    worker: Worker
    host: Host = field(default_factory=Host)
    erase: Callable[[], None] = lambda: None  # removes its store, which is not open, and its files
    find_call: Callable[[], Call | None] | None = None  # for a worker that has no thread to look at


class Watcher(Protocol):
    def on_committed(self, instance: InstanceId, record: Record) -> None:
        """Its store has a commit, or it has finished, settled a change or read new input. Called before publishing."""

    def on_failed(self, instance: InstanceId, error: BaseException) -> None: ...


@dataclass
class _Parts:
    core: Core
    outlet: Outlet
    intake: Intake


class Instance:
    """Takes one turn at a time, and none that could make output while it has no room for any.

    Progress, reports, collection and the switch to another actor's new instances go on whether or not there is room.
    """

    def __init__(self, program: Program, instance: InstanceId, site: Site, home: Home, watcher: Watcher) -> None:
        self.id = instance
        self.record = Record()  # as last committed
        self._program = program
        self._site = site
        self._clock = site.clock
        self._home = home
        self._watcher = watcher
        self._store: Store | None = None
        self._core: Core | None = None
        self._parts: _Parts | None = None
        self._busy = True
        self._halted = False
        self._more = True
        self._known = False
        self._was_full = False
        self._reads = 1
        self._order: Order | None = None
        self._ordered = False  # no turn has seen the order yet
        self._untidy_since: float | None = None
        self._wake: tuple[float, bool] | None = None
        self._alarm = Alarm(self._clock, self._schedule)
        self._soon = Alarm(self._clock, self._schedule)
        self._pressure = Backpressure()
        self._stopwatch = metrics.Stopwatch(self._clock)
        self._turn_started = self._clock.now()
        self._watchdog = Watchdog(
            instance.actor,
            home.find_call or partial(call_in_thread, str(instance)),
            is_source=not program.graph.edges_into(instance.actor),
        )
        site.endpoint.reserve(site.names.instance(instance))
        home.worker.submit(self._load, self._on_loaded, self._fail)

    @property
    def loaded(self) -> bool:
        return self._parts is not None

    @property
    def observed(self) -> bool:
        return self._parts is not None and self._parts.outlet.observed

    @property
    def active(self) -> bool:
        return self.record.shape.is_active(self._program.graph, self.id)

    @property
    def directory(self) -> Path | None:
        """Where its store and its files are, if they are on a disk."""
        return self._home.host.directory and self._home.host.directory.parent

    @property
    def _is_joining(self) -> bool:
        return self.record.shape.is_joining(self.id)

    def obey(self, order: Order) -> None:
        """Take part in a change, of its own actor or of a neighbour."""
        if order != self._order:
            self._order, self._ordered = order, True
            self._nudge()

    def awaited(self) -> dict[InstanceId, str]:
        """The instances that this one cannot go on without, and why."""
        if self._parts is None or self._halted or self.record.finished:
            return {}
        outlet, intake = self._parts.outlet, self._parts.intake
        if self._pressure.full:
            return {c: "to take its backlog" for c, log in outlet.lanes.items() if log.full or log.behind}
        return {
            producer: f"for input ({inlet.trouble})" if inlet.trouble else "for input"
            for producer, inlet in intake.inlets.items()
            if not self._busy
        } | {member: "for progress" for member in intake.members if not self._busy}

    def look_for_problems(self) -> None:
        """Call it every few seconds."""
        now = self._clock.now()
        self._watchdog.look_at_turn(self._turn_started if self._busy and not self._halted else None, now)
        if self._parts is not None and not self._halted:
            self._watchdog.look_at_streams(self._parts.intake.inlets, self._parts.outlet.lanes, now)

    def status(self) -> dict[str, Any]:
        parts, watchdog = self._parts, self._watchdog
        intake, outlet = (parts.intake, parts.outlet) if parts else (None, None)
        conditions = [*watchdog.conditions(), *(parts.core.problems.conditions() if parts else ())]
        return metrics.status(self.id, self.record, self._stopwatch, watchdog, intake, outlet) | {
            "problems": conditions if self.active and not self.record.finished else [],
            "losses": loss_rows(parts.core.problems.losses) if parts else [],
        }

    def stop(self, stopped: Callable[[], None]) -> None:
        """Stop at the end of the turn under way, run `on_stop`, and close the store."""

        def finish(_: object) -> None:
            self._home.worker.close()
            stopped()

        self._halted = True
        self._alarm.cancel()
        self._site.endpoint.unserve(self._site.names.instance(self.id))
        if self._parts is not None:
            self._parts.outlet.close()
            self._parts.intake.close()
        self._home.worker.submit(self._unload, finish, finish)

    def _load(self) -> Core:
        home, site = self._home, self._site
        self._store = store = home.open_store()
        keys = KeyMaker(site.trust) if site.trust.encrypts else None
        self._core = Core(self._program, self.id, site.names, store, self._clock, home.worker, home.host, keys=keys)
        return self._core

    def _unload(self) -> None:
        try:
            if self._core is not None:
                self._core.stop()
        finally:
            if self._store is not None:
                self._store.close()

    def _on_loaded(self, core: Core) -> None:
        if self._halted:
            return
        assert self._store is not None
        graph, record = self._program.graph, core.record.snapshot()
        spec = graph.actors[self.id.actor]
        outlet = Outlet(
            self._site,
            self.id,
            self._store,
            core.writer.lasts,
            lanes=budgets.open_lanes(graph, self.id, record.shape),
            on_change=self._nudge,
            on_error=self._fail,
            loop_members=[m for other in graph.loop_members(spec.name) for m in other.ids],
            retain=spec.retain,
            resumed=record.writer is not None,
            observed=core.observed,
        )
        self._parts = _Parts(core, outlet, Intake(self._site, graph, self.id, record, self._nudge, self._fail))
        self._rewire(record, outlet)
        if record.writer is not None:
            self._note(record, outlet)
        self._busy = False
        self._schedule()

    def _rewire(self, record: Record, outlet: Outlet) -> None:
        static = self._program.graph
        graph = static.resized(record.shape.counts)
        outlet.connect(budgets.open_lanes(static, self.id, record.shape))
        outlet.instances = graph.actors[self.id.actor].instances
        self._pressure, self._reads = Backpressure(), budgets.reads(graph, self.id.actor)
        if record.shape.is_active(static, self.id):
            self._pressure.rewire(graph, self.id, outlet.lanes)

    def _nudge(self) -> None:
        """Look again once the packets that arrived together have all been handled, so that they share a turn."""
        if not self._busy:
            self._soon.within(_JOINING_SECONDS if self._is_joining else 0)

    def _schedule(self) -> None:
        if self._busy or self._halted or self._parts is None:
            return
        outlet, intake, now = self._parts.outlet, self._parts.intake, self._clock.now()
        work = Work(progress=intake.take_progress(), full=self._pressure.full, publicly=outlet.wants_public)
        work.was_full = self._was_full = self._was_full or work.full
        work.observed = outlet.observed
        if work.full or work.observed:
            self._alarm.within(_LOOK_SECONDS)
        if not work.full:
            work.allowance, work.reads = self._pressure.begin_turn(), self._reads
            if self.record.shape.phase != Phase.REPLAYING:
                work.deliveries = intake.take_windows(work.allowance)
        if self._wake is not None and (self._wake[1] or not work.full) and self.record.shape.promises:
            if self._wake[0] <= now:
                work.wake, self._wake, self._was_full = True, None, False
            else:
                self._alarm.within(max(self._wake[0] - now, 1e-4))
        if self._untidy_since is None and (work.progress or outlet.garbage_rows):
            self._untidy_since = now
        if self._untidy_since is not None:
            work.tidy = now >= self._untidy_since + _TIDY_SECONDS
            if not work.tidy:
                self._alarm.within(max(self._untidy_since + _TIDY_SECONDS - now, 1e-4))
        due = work.wake or work.tidy or self._ordered or (self._more and not work.full)
        due |= work.observed != self._parts.core.observed
        if not (work.deliveries or work.progress or due):
            self._stopwatch.turn_to("blocked" if work.full and not self.record.finished else "starved")
            return
        if work.deliveries or work.tidy or outlet.garbage_rows > 8:
            work.garbage = outlet.take_garbage()
        work.crowded = [LogId.of(consumer) for consumer, log in outlet.lanes.items() if log.full or log.behind]
        work.order, self._ordered, self._busy = self._order, False, True
        self._stopwatch.turn_to("busy")
        self._turn_started = now
        self._home.worker.submit(partial(self._parts.core.turn, work), partial(self._on_turn, work, now), self._fail)

    def _on_turn(self, work: Work, started: float, outcome: Outcome) -> None:
        if self._halted:
            return
        assert self._parts is not None
        outlet, before = self._parts.outlet, self.record
        self._more = outcome.more or (self._more and work.full)
        self._wake = outcome.wake or self._wake
        if outcome.committed is not None:
            record, publication = outcome.committed
            self._note(record, outlet)
            if record.shape != before.shape:
                self._rewire(record, outlet)
            outlet.publish(publication)
            self._parts.intake.committed(record, work.deliveries, self._clock.now() - started)
            taken = (
                record.records_in - before.records_in if work.deliveries else record.records_out - before.records_out
            )
            self._pressure.end_turn(0 if work.full else taken)
            if work.garbage or not outlet.garbage_rows:
                self._untidy_since = None
        self._busy = False
        if self._is_joining and not self._more:
            self._nudge()
        else:
            self._schedule()

    def _note(self, record: Record, outlet: Outlet) -> None:
        before, self.record = self.record, record
        news = not self._known or (record.finished, record.shape.settled) != (before.finished, before.shape.settled)
        news |= record.inputs != before.inputs
        self._known = True
        outlet.sent, outlet.ended = record.records_out, record.finished
        if record.finished or not self.active:
            self._wake = None
        if news:
            self._watcher.on_committed(self.id, record)

    def _fail(self, error: BaseException) -> None:
        """The turn that failed is not committed. What earlier ones committed is still served."""
        if not self._halted:
            self._halted = True
            self._watcher.on_failed(self.id, error)
