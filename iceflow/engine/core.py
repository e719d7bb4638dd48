"""One instance's turns: take input, run callbacks, commit. All of it runs on the instance's worker.

A turn ends in at most one commit, which holds the input positions, the state changes, the pending notifications, the
progress counts, the new objects and the windows that list them. Nothing of a turn is seen before that has returned.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from iceflow.engine import budgets
from iceflow.engine.agenda import Agenda
from iceflow.engine.callbacks import Callbacks
from iceflow.engine.context import Host, RunningContext
from iceflow.engine.failure import StepError
from iceflow.engine.fusion import Fusion
from iceflow.engine.handover import Handover
from iceflow.engine.inputs import Inputs, diverged
from iceflow.engine.key_watch import KeyWatch
from iceflow.engine.problems import losses_in_counters
from iceflow.engine.program import Program
from iceflow.engine.progress import Changes, LoopProgress
from iceflow.engine.record import Position, Record, keep_options
from iceflow.engine.rescaling import Rescaling
from iceflow.engine.router import Router
from iceflow.engine.shape import Order, Phase
from iceflow.engine.state import State
from iceflow.engine.watermarks import Watermarks
from iceflow.engine.worker import Worker
from iceflow.model.errors import FlowError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.splits import SPLITS
from iceflow.model.tags import Tag, Time
from iceflow.net.clock import Clock
from iceflow.net.content_keys import KeyMaker
from iceflow.store import Batch, Store
from iceflow.stream.inlet import Delivery
from iceflow.stream.layout import PUBLIC, LogId
from iceflow.stream.names import RunNames
from iceflow.stream.window import Promise
from iceflow.stream.writer import Publication, Writer

# A turn stops delivering notifications at the first of these, so that it commits, and can be held back.
_TURN_SECONDS = 0.05
_TURN_NOTIFICATIONS = 1000
_TURN_OUTPUT_BYTES = 4 * 2**20

_READ_SECONDS = 0.02  # a turn that may have several reads stops after this long for each, so slow ones are not held up

_OBSERVED_KEY = b"l"  # a row that is there while someone listens, so that a restart or a move does not forget them


@dataclass
class Work:
    deliveries: list[Delivery] = field(default_factory=list)
    progress: list[tuple[InstanceId, int, Changes]] = field(default_factory=list)
    garbage: list[bytes] = field(default_factory=list)
    wake: bool = False
    full: bool = False  # there is no room for output, so notifications wait
    was_full: bool = False  # there was none at some moment since the last wake-up
    allowance: float = math.inf  # see `Context`
    reads: int = 1  # wake-ups that may share this turn, if each asks for the next at once
    crowded: Collection[LogId] = ()
    publicly: bool = False
    observed: bool = False
    tidy: bool = False  # commit even if only garbage and progress positions would change
    order: Order | None = None


@dataclass
class Outcome:
    committed: tuple[Record, Publication] | None
    wake: tuple[float, bool] | None
    more: bool  # there is work that needs no input, such as notifications that this turn did not deliver


class Core:
    def __init__(
        self,
        program: Program,
        instance: InstanceId,
        names: RunNames,
        store: Store,
        clock: Clock,
        worker: Worker,
        host: Host,
        *,
        keys: KeyMaker | None = None,
        nested: bool = False,
    ) -> None:
        self._nested = nested
        self._id = instance
        self._store = store
        self._clock = clock
        saved = Record.load(store)
        record = self.record = saved or Record()
        self.observed = store.get(_OBSERVED_KEY) is not None  # as last committed
        self._static = program.graph
        graph = program.graph.resized(record.shape.counts)
        self._state = State(store, *record.state_kinds, trusted=graph.actors[instance.actor].built_in)
        self._keys = KeyWatch(graph, instance, self._state, record.stray_state)
        self._agenda = Agenda(store)
        self._loop = LoopProgress(graph, instance, record.loop) if graph.actors[instance.actor].loops else None
        self._alone = sum(spec.instances for spec in graph.loop_members(instance.actor)) == 1  # nobody reads progress
        self.writer = Writer(names, instance, record.writer, budgets.object_bytes(graph, instance), keys)
        # Not a method: with no cycle of references, a nested instance and what its steps hold are freed at once.
        count_objects = self._loop.count_objects if self._loop else lambda edge, sent_at, change: None
        self._router = Router(graph, instance, self.writer, count_objects)
        self._router.sent = record.records_out
        self._inputs = Inputs(program.graph, instance, record, count_objects)
        prototype = program.actors[instance.actor]
        context = self._context = RunningContext(
            graph,
            instance,
            tuple(prototype.outputs),
            self._state,
            self._agenda,
            names,
            clock,
            worker,
            host,
            resumed=saved is not None,
        )
        context.held, context.counters = record.held, record.counters
        context.inputs = record.inputs
        self.problems = context.problems
        if record.losses is None:
            record.losses = losses_in_counters(program, instance.actor, record.counters)
        self.problems.losses = record.losses
        context.frontier = self._loop.frontier() if self._loop else [(record.entering, ())]
        steps, timed = program.fused.get(instance.actor, ()), program.timed.get(instance.actor, ())
        self._watermarks = Watermarks(steps, record.watermarks)
        self._has_time = bool(timed or self._inputs.timed or self._watermarks.clocks)
        self._fusion = Fusion(steps, timed, self._watermarks.clocks, self._router.send, context)
        self._callbacks = Callbacks(prototype, context, self._fusion, self._watermarks, timed)
        self._handover = Handover(
            graph, instance, store, context, self._agenda, self._watermarks, self.writer, self._keys
        )
        self._state_stays = prototype.state_stays
        self._rescaling = Rescaling(
            program.graph, instance, record, self._inputs, self._router, self._handover, state_stays=self._state_stays
        )
        if nested:
            keep_options(store, graph.actors[instance.actor])
        self._changed = saved is None  # something has happened that no commit holds

    def turn(self, work: Work) -> Outcome:
        context, record = self._context, self.record
        context.full, context.allowance = work.full, work.allowance
        context.floor = None if self._loop else record.frontier
        self._router.crowded, self._router.publicly = work.crowded, work.publicly
        for member, number, changes in work.progress:
            assert self._loop is not None
            if changes.previous != record.progress_of(member).chain:
                raise diverged(f"progress entry {number} of {member}", self._id)
            self._loop.learn(changes)
            record.progress[member] = Position(number, changes.chain)
        before, more = (record.shape, self._callbacks.sends), False
        if work.order is not None and self._rescaling.join(work.order):
            context.instances = work.order.change.new
        running = not record.finished and record.shape.is_active(self._static, self._id)
        if running:
            try:
                more = self._run_callbacks(work)
            except (StepError, StoreError, FlowError):
                raise
            except Exception as error:  # most often a record or a state that cannot be encoded
                raise StepError(self._id.actor, error) from None
        promises = self._promise(running=running, publicly=work.publicly)
        if work.order is not None:
            promises |= self._rescaling.follow(work.order, promises, running=running)
        self._changed |= bool(work.deliveries) or before != (record.shape, self._callbacks.sends)
        committed = self._commit(work, promises)
        return Outcome(committed, context.wake_ups.next, more or (running and before[0] != record.shape))

    def after_commit(self) -> None:
        """The last commit is safe. For a `nested` instance that is only so when its host has committed."""
        record = self.record
        self._callbacks.after_commit()
        if record.finished or not record.shape.is_active(self._static, self._id):
            self.stop()
        elif self._handover.moved and record.shape.promises:
            self._handover.moved = False
            self.stop()  # the next turn starts it afresh on the state that it has now, as after a crash

    def stop(self) -> None:
        self._callbacks.stop()

    def _run_callbacks(self, work: Work) -> bool:
        callbacks, record, started = self._callbacks, self.record, self._clock.now()
        added = self._id.number > self._static.actors[self._id.actor].instances  # its siblings have started for it
        callbacks.start(muted=self._context.resumed or added)
        giving = self._context.held if record.shape.phase == Phase.GIVING else None  # also for the keys that have left
        for port, records, tag in self._inputs.batches(work.deliveries, self._watermarks.arrived):
            if port is None:
                self._handover.take(records)
            elif port == SPLITS:
                callbacks.receive(port, records, tag)
            elif record.shape.promises:
                self._receive(port, records, tag)
            else:
                self._receive(port, self._rescaling.sift(port, records, tag), tag)
        if record.shape.phase == Phase.REPLAYING and not work.full:
            self._replay(started + _TURN_SECONDS)
        self._keys.received(self._context.instances)
        if work.wake:
            self._wake_while_due(work)
        if self._inputs.timed and not work.full:
            self._follow_watermark()
        more = self._notify(blocked=work.full)
        if not (more or work.full) and self._rescaling.must_wind_up():
            self._wind_up()
        callbacks.call(None, callbacks.actor.before_commit)
        self._keys.review(self._context.instances)
        if giving is not None:
            self._context.held = min(giving, self._context.held or giving)
        self._settle()
        if record.shape.phase != Phase.STEADY:
            caught_up = not (more or work.full or self._agenda.peek(self._context.frontier))
            more |= self._rescaling.advance(started, self._clock.now(), caught_up=caught_up)
        return more

    def _receive(self, port: str, records: list[Any], tag: Tag) -> None:
        if records:
            self.record.records_in += len(records)
            self._keys.receiving(port, records, self._context.instances)
            self._callbacks.receive(port, records, tag)

    def _wind_up(self) -> None:
        """No record can reach this instance any more, so all that it waits for is due, as at the end of its input."""
        self._changed = True
        for due in sorted(self._agenda.requests, key=lambda request: (request[0].time, request[1])):
            self._callbacks.notify(*due)
            self._agenda.done(*due)
        if self._context.held is not None:
            self._callbacks.call(None, self._callbacks.actor.on_wake)

    def _replay(self, deadline: float) -> None:
        for batch in self._handover.replay():
            self._receive(*batch)
            if self._clock.now() > deadline:
                return
        self._rescaling.end()
        self._context.instances = self.record.shape.counts[self._id.actor]
        if self._context.held is not None:  # perhaps for keys that it does not have; only the actor can tell
            self._callbacks.call(None, self._callbacks.actor.on_wake)

    def _wake_while_due(self, work: Work) -> None:
        first, deadline = self._router.sent, self._clock.now() + _READ_SECONDS * work.reads
        for done in range(1, work.reads + 1):
            self._wake(held_back=work.was_full)
            now, wake, sent = self._clock.now(), self._context.wake_ups.next, self._router.sent - first
            if done == work.reads or wake is None or not wake[0] <= now < deadline:
                return
            if not 0 < sent * (done + 1) / done <= work.allowance:
                return
            self._router.detach()  # a source may fill the same objects again

    def _wake(self, *, held_back: bool) -> None:
        sent = self._router.sent
        self._context.wake_ups.remove_due(self._clock.now())
        self._callbacks.call(None, self._callbacks.actor.on_wake)
        for clock in self._watermarks.clocks.values():
            if held_back or self._router.sent > sent:
                clock.heard()
            if self._router.sent == sent and not self._context.full:
                clock.found_nothing(self._clock.now(), self._clock.wall())

    def _follow_watermark(self) -> None:
        if (watermark := self._inputs.watermark()) > self._watermarks.arrived:
            self._watermarks.arrived = watermark
            if self.record.shape.is_joining(self._id):  # its givers have acted on it, and its frontier may be stale
                return
            # The frontier is still that of the last commit, so no consumer has been told of a later one.
            tag = self._context.first_tag().with_(epoch=self.record.entering)
            self._callbacks.call(tag, self._callbacks.actor.on_watermark, watermark, tag)

    def _notify(self, *, blocked: bool) -> bool:
        deadline = self._clock.now() + _TURN_SECONDS
        self._settle()
        for _ in range(_TURN_NOTIFICATIONS):
            due = self._agenda.peek(self._context.frontier)
            if due is None and self._loop is not None:
                self._settle()  # what has just been delivered may have been all that held the loop back
                due = self._agenda.peek(self._context.frontier)
            if due is None:
                return False
            if blocked or self._clock.now() > deadline or self.writer.pending_bytes > _TURN_OUTPUT_BYTES:
                break
            self._changed = True
            self._callbacks.notify(*due)
            self._agenda.done(*due)  # only now, so that asking again from within the callback adds nothing
            self._fusion.flush()
            if self._router.waiting_records > _TURN_NOTIFICATIONS:
                self._router.flush()
        return True

    def _settle(self) -> None:
        """Count all that has been sent, and work out the frontier at this instance's input."""
        self._fusion.flush()
        self._router.flush()
        if self._context.full and self._inputs.timed and self._inputs.watermark() > self._watermarks.arrived:
            return  # on_watermark comes first, and that needs room
        entering = self._inputs.frontier()
        if self._loop is None:
            self._context.frontier = [] if entering is None else [(entering, ())]
        else:
            self._loop.claim(entering, self._held_times())
            self._context.frontier = self._loop.frontier()

    def _held_times(self) -> list[Time]:
        held = self._context.held
        return [*self._agenda.times, *([] if held is None else [held])]

    def _promise(self, *, running: bool, publicly: bool) -> dict[LogId, Promise]:
        """Work out how far the output is, and what each consumer is to be told of that."""
        record, watermarks = self.record, self._watermarks
        if not running:
            return {}
        frontier = min((epoch for epoch, _ in (*self._context.frontier, *self._held_times())), default=None)
        self._changed |= frontier is None or record.held != self._context.held
        record.frontier, record.finished = frontier, frontier is None
        if self._has_time:
            watermarks.settle(self._agenda)
            self._changed |= watermarks.saved != record.watermarks
            record.watermarks = watermarks.saved
        promises = {PUBLIC: Promise(frontier)} if publicly else {}
        if record.shape.promises and record.shape.is_active(self._static, self._id):
            for log, ports in self._router.leaving.items():
                timed = ports and frontier is not None
                promises[log] = Promise(frontier, min(map(watermarks.of, ports))) if timed else Promise(frontier)
        return promises

    def _commit(self, work: Work, promises: dict[LogId, Promise]) -> tuple[Record, Publication] | None:
        record, batch = self.record, Batch()
        for entry in self._loop.take_entries() if self._loop else ():
            if not self._alone:
                self.writer.add_progress(entry)
        self._agenda.save(batch)
        self._handover.save(batch)
        try:
            self._state.save(batch, shrinking=record.shape.phase == Phase.GIVING)
        except Exception as error:
            raise StepError(self._id.actor, error) from None
        publication = self.writer.seal(promises, batch, self._router.sent)
        if work.observed and not self.observed:
            batch.put(_OBSERVED_KEY, b"1")
        elif self.observed and not work.observed:
            batch.delete(_OBSERVED_KEY)
        self._changed |= record.losses is not self.problems.losses
        if not (batch or self._changed or work.tidy or work.garbage):
            return None
        record.held, record.records_out = self._context.held, self._router.sent
        record.losses, record.inputs = self.problems.losses, self._context.inputs
        record.writer, record.loop = self.writer.saved, self._loop and self._loop.saved
        record.state_kinds = (self._state.unkeyed, self._state.keyed)
        record.stray_state = self._keys.stray
        self._keys.committed()
        record.fixed = None if self._state_stays else self._handover.why_fixed()
        record.save(batch)
        for key in work.garbage:
            batch.delete(key)
        self._store.commit(batch)
        self._changed, self.observed = False, work.observed
        if not self._nested:
            self.after_commit()
        return record.snapshot(), publication
