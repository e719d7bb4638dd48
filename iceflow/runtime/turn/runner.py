"""A turn: an instance takes some input, runs its actor's callbacks, and returns one commit with all that they did.

The commit holds the input positions, the state changes, the pending notifications, the progress counts, the new
objects and the manifests that list them. Whoever drives the turn makes the commit durable, and only then publishes it.
So after a crash a turn has either happened as a whole, or not at all. The driver calls `after_commit` before it
publishes, but may leave that out while `may_run_ahead` is true.
"""

import copy
import math
from collections.abc import Collection

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.model.errors import FlowError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.tags import LogicalTime, Tag
from iceflow.model.times import SPLITS
from iceflow.net.clock import Clock
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import HostServices, RunningContext, WakeUp
from iceflow.runtime.callbacks.feeder import BatchFeeder
from iceflow.runtime.callbacks.takeover import require_exact_takeover
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.key_types import KeyTypes
from iceflow.runtime.output.fusion import Fusion
from iceflow.runtime.output.postponed import INPUT, PostponedWork
from iceflow.runtime.output.router import Router
from iceflow.runtime.progress.loops import LoopProgress
from iceflow.runtime.progress.notifications import PendingNotifications
from iceflow.runtime.progress.spans import Spans
from iceflow.runtime.progress.watermarks import Watermarks
from iceflow.runtime.rescale.handover import Handover
from iceflow.runtime.rescale.key_usage import KeyUsageCheck
from iceflow.runtime.rescale.machine import Rescaler
from iceflow.runtime.rescale.state import Phase, RescaleCommand
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.runtime.turn.expiry import Expiry
from iceflow.runtime.turn.firing import Firing
from iceflow.runtime.turn.frontiers import Frontiers, NumberedUpdates
from iceflow.runtime.turn.inputs import FORMATTED, MOVED_STATE, Inputs
from iceflow.runtime.turn.tables import TableGate
from iceflow.runtime.turn.timing import TurnTiming
from iceflow.runtime.turn.waking import Waking
from iceflow.state.actor_state import State
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.producing.layout import LogId
from iceflow.stream.producing.writer import Publication, Writer
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.names import RunNames

# A turn stops delivering notifications at the first of these limits, so that backpressure can act.
_TURN_SECONDS = 0.05
_TURN_NOTIFICATIONS = 1000
_TURN_OUTPUT_BYTES = 4 * 2**20
# It has more time for those that it has just asked for, since any that it leaves must be stored with their state.
_SECONDS_PER_REQUEST, _LONGEST_TURN_SECONDS = 30e-6, 0.5

_OBSERVED_KEY = b"l"  # this row exists while someone observes the output, so that a restart does not forget them


class TurnInput(msgspec.Struct):
    """All that a turn is told about the world outside the instance."""

    deliveries: list[Delivery] = []
    progress: NumberedUpdates = []
    rescale: RescaleCommand | None = None
    wake: bool = False  # a wake-up is due
    reads: int = 1  # how many wake-ups may share this turn's objects, if each asks for the next at once
    full: bool = False  # there is no room for output, so notifications wait
    was_full: bool = False  # there has been none at some moment since the last wake-up
    allowance: float = math.inf  # see `Context.allowance`
    crowded: Collection[LogId] = ()  # the consumers that a partition link should pass over if it can
    list_publicly: bool = False  # the public outputs need manifests, for observers or for `retain`
    observed: bool = False  # someone outside the flow is reading those outputs
    unneeded: bool = False  # nobody needs its output any more, so it stops early
    is_stopping: bool = False  # the run is being stopped, so no wall timer fires
    garbage: list[bytes] = []  # the keys of stored output that nobody needs any more
    must_commit: bool = False  # commit even if only positions in the loop's progress have changed


class Commit(msgspec.Struct):
    writes: WriteBatch
    publication: Publication  # what consumers may see once the writes are stored


class TurnResult(msgspec.Struct):
    commit: Commit | None  # None if nothing has changed
    has_more: bool  # there is work that needs no input, such as notifications that this turn did not deliver


class TurnRunner:
    """Takes the turns of one instance, on the instance's worker thread. It reads `store`, but never writes to it."""

    def __init__(
        self,
        program: Program,
        instance: InstanceId,
        names: RunNames,
        store: Store,
        clock: Clock,
        worker: Worker,
        host: HostServices,
        *,
        keys: KeyMaker | None = None,
    ) -> None:
        stored = Checkpoint.load(store)  # None before the first commit
        # The checkpoint that is being prepared for the next commit: turns change it in place. In this constructor it
        # still equals the last one saved, or is empty. `Instance.checkpoint` is the committed one.
        saved = self.checkpoint = stored or Checkpoint(edition=names.edition)
        graph = program.graph.resized(saved.rescaling.counts)
        spec, prototype = graph.actors[instance.actor], program.actors[instance.actor]
        steps, timed_outputs = program.fused.get(spec.name, ()), program.timed.get(spec.name, ())
        self.observed = store.get(_OBSERVED_KEY) is not None  # as of the last commit
        self._postponed = postponed = PostponedWork(store)
        # The last turn has postponed work or, outside rescales, left notifications or timers that are due.
        self.is_behind = bool(postponed.queues)
        self.fixed_seconds = 0.0  # of the last turn, what is known not to depend on the amount of its input
        self._id = instance
        self._prototype = prototype
        self._clock = clock
        self._migrate_moved_state = host.migrate_moved_state
        self._changed = stored is None  # something has happened that no commit holds yet
        self._is_rescaling = False
        self._was_added = instance.number > program.graph.actors[spec.name].instances

        self._notifications = PendingNotifications(store)
        self._watermarks = Watermarks(steps, saved.watermarks, Spans(store, self._notifications), instance.number)
        self._loop = LoopProgress(graph, instance, saved.loop) if spec.loops else None

        cheap_bytes = host.local_run is not None and host.local_run.embedded and not host.durable
        self._state = State(
            store, saved.first_unkeyed_name, saved.first_keyed_name, trusted=spec.built_in, cheap_bytes=cheap_bytes
        )
        self._key_usage = KeyUsageCheck(graph, instance, self._state, saved.first_stray_name)
        context = self._context = RunningContext(
            graph, instance, tuple(prototype.outputs), self._state, self._notifications, names, clock, worker, host
        )
        if stored is not None:
            context.resume(saved.held, saved.counters, saved.losses, saved.input_digests)
        context.frontier = self._loop.frontier() if self._loop else [(saved.input_epoch, ())]
        context.stops_early, context.needs_files = saved.stopped_early, saved.needs_files
        self.problems = context.problems

        object_bytes = budgets.object_bytes(graph, instance)
        self.writer = Writer(names, instance, saved.writer, object_bytes, keys, cheap_bytes=cheap_bytes)
        key_types = KeyTypes(program, spec.name, saved.key_types)
        self._router = Router(graph, instance, self.writer, self._loop, saved.records_out, program.actors, key_types)
        self._fusion = Fusion(steps, timed_outputs, self._watermarks, self._router, context, postponed)
        self._caller = CallbackCaller(prototype, context, self._fusion, self._watermarks, timed_outputs)
        on_receiving = self._key_usage.receiving if self._key_usage.is_needed else None
        self._feeder = BatchFeeder(context, self._caller, self._fusion, self._router, postponed, on_receiving)

        edges = graph.edges_into(spec.name).values()
        self._tables = TableGate(edges, saved, store) if any(edge.loaded_at is not None for edge in edges) else None
        self._handover = Handover(
            program,
            instance,
            store,
            context,
            self._caller,
            self._watermarks,
            self.writer,
            self._key_usage,
            self._tables,
        )
        self._rescaler = Rescaler(
            program.graph,
            instance,
            saved.rescaling,
            context,
            self._caller,
            self._router,
            self._handover,
            saved.has_ended,
        )
        expiry = Expiry(program, context, spec.max_age, clock) if spec.max_age else None
        self._inputs = Inputs(graph, instance, saved, self._rescaler, self._loop, expiry, self._tables, postponed)
        has_timers = prototype.use_of_event_time() != "none" and not spec.loops
        parts = (spec, saved, context, self._caller, self._inputs, self._watermarks, self._rescaler, self._send_on)
        self._firing = Firing(*parts) if has_timers else None
        if has_timers and self._key_usage.is_needed:
            context.timers.on_keys_deferred = self._key_usage.deferring
            context.timers.on_keys_due = self._key_usage.trust
        self._waking = Waking(spec, context, self._caller, self._fusion, self._router, self._watermarks, postponed)
        self.frontiers = Frontiers(
            saved,
            context,
            self._inputs,
            self._watermarks,
            self._rescaler,
            self._fusion,
            self._router,
            postponed,
            loop=self._loop,
            firing=self._firing,
            tables=self._tables,
            timed_outputs=timed_outputs,
        )
        self.timing = TurnTiming(graph, spec.name, clock)
        self._state_names: tuple[str | None, ...] = ()  # those that the checkpoint's `why_fixed` was worked out from

    @property
    def next_wake_up(self) -> WakeUp | None:
        asked = self._context.wake_ups[0] if self._context.wake_ups else None
        if asked is not None and self._postponed.queues:
            asked = WakeUp(asked.at, insists=False)
        if self._firing is None or self.checkpoint.finished:
            return asked
        return min(filter(None, (asked, self._firing.next_wake_up())), default=None)

    @property
    def room(self) -> float:
        """About how many records the actor can take in the next turn."""
        return self._context.room

    @property
    def may_run_ahead(self) -> bool:
        """Whether the next turn may begin before the last commit is durable, with no `after_commit` between them."""
        is_running = not self.checkpoint.finished and self._rescaler.is_active
        return is_running and not self._is_rescaling and not self._caller.actor.awaits_commits()

    def turn(self, given: TurnInput) -> TurnResult:
        checkpoint, rescaler, finished = self.checkpoint, self._rescaler, self.checkpoint.finished
        self._context.begin_turn(given.allowance, None if self._loop else checkpoint.frontier, full=given.full)
        self._fusion.expander.results_in_turn = 0
        self._router.begin_turn(given.crowded, list_publicly=given.list_publicly)
        if self._loop is not None:
            self._context.frontier = self.frontiers.apply_loop_progress(given.progress)
        sent_before = self._caller.batches_sent
        command = given.rescale
        if command is not None and command.rescale.version <= rescaler.state.settled:
            command = None
        if command is not None:
            self.frontiers.tell_again()  # `follow_plan` needs every consumer's progress
            if not finished:
                rescaler.join_if_added(command)

        running = not finished and rescaler.is_active
        if given.unneeded and running:
            self._context.stop_early()
        try:
            has_more = running and not given.unneeded and self._run_actor(given) and not self._context.stops_early
        except (StepError, StoreError, FlowError):
            raise
        except Exception as error:  # most often a record or a state that cannot be encoded
            raise StepError(self._id.actor, error) from None

        progress: dict[LogId, StreamProgress] = {}
        if running:
            watermarks = checkpoint.watermarks
            progress = self.frontiers.advance_output(list_publicly=given.list_publicly)
            has_moved = checkpoint.watermarks is not watermarks or checkpoint.held != self._context.held
            self._changed |= has_moved or checkpoint.frontier is None
        if checkpoint.finished and checkpoint.edition and rescaler.is_active and rescaler.state.has_all_keys:
            progress |= self.frontiers.end_again()
        if command is not None:
            rescaler.follow_plan(command.rescale, progress, was_running=running, finished=checkpoint.finished)
        rescale_has_moved = rescaler.state != checkpoint.rescaling
        self._is_rescaling = rescale_has_moved or rescaler.state.rescale is not None
        if given.deliveries or rescale_has_moved or self._caller.batches_sent > sent_before:
            self._changed = True
        return TurnResult(self._make_commit(given, progress), has_more or (running and rescale_has_moved))

    def after_commit(self) -> None:
        """Tell the actor that the commits so far are stored, and stop it if it has no more to do."""
        self._caller.after_commit()
        if self.checkpoint.finished or not self._rescaler.is_active:
            self.stop()
        elif self._handover.state_has_moved and self._rescaler.state.has_all_keys:
            self._handover.state_has_moved = False
            self.stop()  # the next turn starts it again on the state that it has now, as after a crash

    def written_context(self, store: Store) -> RunningContext:
        """Between turns, return a copy of the actor's context whose state is that of the last commit."""
        context = copy.copy(self._context)
        if self._caller.has_run_outside_turn:  # and may have changed the state in memory
            context.state = State(store, trusted=True)
        return context

    def start(self) -> None:
        """Start the actor, unless it is running. The first turn does so too."""
        context = self._context
        if context.taken_over:
            require_exact_takeover(self._prototype, context)
        # What `on_start` sends was committed before a restart, or was sent by the siblings of an added instance.
        self._caller.start(muted=context.resumed or self._was_added)

    def stop(self) -> None:
        self._caller.stop()

    def _run_actor(self, given: TurnInput) -> bool:
        """Run the callbacks that are due. Return whether more would be due without further input."""
        context, rescaler = self._context, self._rescaler
        self.timing.started = self._clock.now()
        self.start()
        # While keys leave, the actor must not let go of a logical time that it holds for them.
        held_for_leaving_keys = context.held if rescaler.is_giving else None
        self._give_input(given)
        has_more, input_may_wait = self._give_what_is_due(given)
        held, has_more = self._prepare_commit(given, has_more=has_more, input_may_wait=input_may_wait)
        context.taken_over = context.loss_accepted = False
        self._changed |= context.needs_files != self.checkpoint.needs_files
        if held_for_leaving_keys is not None:
            context.held = min(held_for_leaving_keys, context.held or held_for_leaving_keys)
        self.frontiers.update_input()
        if context.held != held:  # `before_commit` may have let go of all that kept a notification back
            has_more |= self._notifications.peek(context.frontier) is not None
        return has_more if rescaler.is_steady else self._advance_rescale(given, has_more=has_more)

    def _give_input(self, given: TurnInput) -> None:
        """Postponed work comes first. While any is left, new input only joins it, and the actor is not woken."""
        context, rescaler, postponed, started = (
            self._context,
            self._rescaler,
            self._postponed.queues,
            self.timing.started,
        )
        if postponed and not given.full:
            self._changed = True
            self._feeder.go_on()
        if given.deliveries:
            self._take(given.deliveries)
        if not (rescaler.is_steady or given.full or postponed):
            rescaler.replay(self._receive, deadline=started + _TURN_SECONDS)
        if self._key_usage.is_needed:
            self._key_usage.received(context.instances)
        if given.wake and context.wake_ups and context.wake_ups[0].at <= started and not postponed:
            self._waking.wake_while_due(given.reads, was_full=given.was_full)
        if self._inputs.timed and INPUT not in postponed:
            self._watermarks.advance_input(self._inputs.watermark())

    def _give_what_is_due(self, given: TurnInput) -> tuple[bool, bool]:
        """Give the actor its event timers, stored records, notifications and wall timers, until work is postponed.

        Return whether some of those are left, and whether new input may wait for them.
        """
        firing, postponed = self._firing, self._postponed.queues
        has_more = firing is not None and firing.in_event_time(full=given.full or bool(postponed))
        if self._tables is not None and not postponed:
            has_more |= self._pass_waiting_records(self._tables, full=given.full)
        self.frontiers.update_input()
        moments = self._notifications.moments
        has_more |= bool(moments) and self._deliver_notifications(full=given.full)
        # In a loop a notification may ask for the next for ever, so input waits only while their number falls.
        input_may_wait = self._loop is None or self._notifications.moments < moments
        if has_more or postponed:
            return True, input_may_wait
        return firing is not None and not given.is_stopping and firing.on_clock(), input_may_wait

    def _prepare_commit(
        self, given: TurnInput, *, has_more: bool, input_may_wait: bool
    ) -> tuple[LogicalTime | None, bool]:
        """Run the turn's last callbacks. Return what the actor held before `before_commit`, and the new `has_more`."""
        caller, context, rescaler, postponed = self._caller, self._context, self._rescaler, self._postponed.queues
        if not (rescaler.is_steady or given.full):
            caller.finish_work()  # it gets no wake-ups while keys move
        if not (rescaler.is_steady or has_more or given.full):
            self._changed |= rescaler.wind_up_if_leaving()
        if context.later_input:
            self._feeder.give_later_input()
        held = context.held
        caller.before_commit()
        if postponed and context.stops_early:
            context.stops_early = not self._fusion.postpone_stop(Tag(*self._postponed.earliest_times()[0]))
        self.is_behind = bool(postponed) or (has_more and input_may_wait and rescaler.is_steady)
        has_more |= bool(postponed)
        if self._watermarks.places:
            has_ended = context.stops_early or not self.frontiers.held_times()
            self._waking.advance_places(has_ended=has_ended, is_stopping=given.is_stopping)
        has_more |= self._firing is not None and self._firing.end_turn()
        if self._key_usage.is_needed:
            self._key_usage.review(context.instances)
        return held, has_more

    def _advance_rescale(self, given: TurnInput, *, has_more: bool) -> bool:
        context, rescaler = self._context, self._rescaler
        caught_up = not (has_more or given.full or self._notifications.peek(context.frontier))
        has_more |= rescaler.advance(self.timing.started, caught_up=caught_up)
        if rescaler.state.phase == Phase.REPLAYING and self._migrate_moved_state is not None:
            self._handover.state_has_moved |= self._migrate_moved_state(context)
        if self._firing is not None and self._handover.state_has_moved and rescaler.state.has_all_keys:
            context.timers.load()
        return has_more

    def _take(self, deliveries: list[Delivery]) -> None:
        rescaler = self._rescaler
        for port, batch in self._inputs.batches(deliveries, self._watermarks.input):
            if port == MOVED_STATE:
                self._handover.take(batch.rows)
            elif port == FORMATTED:
                self._caller.receive_formatted(batch)
            elif port == SPLITS:
                self._feeder.give(SPLITS, batch)
            else:
                self._receive(port, batch if rescaler.is_steady else rescaler.hold_back_early_records(port, batch))

    def _receive(self, port: str, batch: RecordBatch) -> None:
        if records := len(batch):
            self.checkpoint.records_in += records
            if self._tables is None or self._tables.lets_pass(port):
                self._feeder.give(port, batch)
            else:
                self._tables.keep(port, batch)

    def _pass_waiting_records(self, tables: TableGate, *, full: bool) -> bool:
        """Give the actor what has waited for its tables, within the turn's limits. Return whether more is ready."""
        rescaler = self._rescaler
        if rescaler.is_aligned and tables.may_be_done_elsewhere(rescaler.state):
            rescaler.abandon()
        if not rescaler.is_steady:
            return False
        is_settled = rescaler.state.rescale is None  # or else records may be on their way between two producers
        if is_settled:
            tables.follow(rescaler.producers)
        deadline, has_room = self._clock.now() + _TURN_SECONDS, not full
        while has_room and tables.has_ready_records:
            port, batch = tables.pop()
            if batch:
                self._feeder.give(port, batch)
            self._fusion.flush()
            has_room = self._send_on() and self._clock.now() <= deadline
        if is_settled and INPUT not in self._postponed.queues and tables.may_stop(rescaler.producers):
            self._context.stop_early()
        return tables.has_ready_records

    def _send_on(self) -> bool:
        """Encode the output of some timers or stored records, and return whether this turn has room for more."""
        self._changed = True
        if self._context.later_input:
            self._feeder.give_later_input()
        self._router.flush()
        return self.writer.pending_bytes <= _TURN_OUTPUT_BYTES and not self._postponed.queues

    def _deliver_notifications(self, *, full: bool) -> bool:
        """Deliver those that are due, within the turn's limits. Return whether some may be left."""
        context, notifications, now = self._context, self._notifications, self._clock.now
        new = notifications.requests_since_save
        deadline = now() + min(_TURN_SECONDS + _SECONDS_PER_REQUEST * new, _LONGEST_TURN_SECONDS)
        for delivered in range(_TURN_NOTIFICATIONS + new):
            due = notifications.peek(context.frontier)
            if due is None and delivered and self._loop is not None:
                self.frontiers.update_input()  # the last notification may have been all that held the loop back
                due = notifications.peek(context.frontier)
            if due is None:
                return False
            is_full = full or self._postponed.queues or self.writer.pending_bytes > _TURN_OUTPUT_BYTES
            if is_full or now() > deadline:
                break
            self._changed = True
            self._caller.notify(*due)
            if context.later_input:
                self._feeder.give_later_input()
            self._fusion.flush()
            if self._router.waiting_records > _TURN_NOTIFICATIONS:
                self._router.flush()
        return True

    def _make_commit(self, given: TurnInput, progress: dict[LogId, StreamProgress]) -> Commit | None:
        writes = WriteBatch()
        for entry in self._loop.take_entries() if self._loop else ():
            self.writer.add_progress(entry)
        self._handover.save(writes)
        self._postponed.save(writes)
        if self._tables is not None:
            self._tables.save(writes)
        try:
            self._notifications.save(writes)
            self._watermarks.spans.save(writes)
            self.fixed_seconds = self._state.save(writes, shrinking=self._rescaler.is_giving, clock=self._clock.now)
        except Exception as error:
            raise StepError(self._id.actor, error) from None
        since_source = self.timing.seal(given.deliveries, self._context.read_at)
        publication = self.writer.seal(progress, writes, self._router.sent, self.timing.sealed_wall, since_source)
        if given.observed and not self.observed:
            writes.put(_OBSERVED_KEY, b"1")
        elif self.observed and not given.observed:
            writes.delete(_OBSERVED_KEY)
        for key in given.garbage:
            writes.delete(key)
        has_new_losses = self.problems.losses != self.checkpoint.losses
        if not (self._changed or writes or has_new_losses or given.must_commit):
            return None
        self._update_checkpoint()
        self.checkpoint.save(writes)
        if self._key_usage.is_needed:
            self._key_usage.committed()
        self._changed, self.observed = False, given.observed
        return Commit(writes, publication)

    def _update_checkpoint(self) -> None:
        checkpoint, context = self.checkpoint, self._context
        checkpoint.held, checkpoint.input_digests = context.held, context.input_digests
        checkpoint.records_out, checkpoint.counters = self._router.sent, context.counters
        checkpoint.losses, checkpoint.key_types = self.problems.losses, self._router.key_types.known
        checkpoint.writer = self.writer.saved()
        checkpoint.loop = self._loop.saved() if self._loop else None
        checkpoint.rescaling, checkpoint.needs_files = self._rescaler.state, context.needs_files
        names = (self._state.first_unkeyed_name, self._state.first_keyed_name, self._key_usage.stray)
        if names != self._state_names:
            checkpoint.first_unkeyed_name, checkpoint.first_keyed_name, checkpoint.first_stray_name = names
            checkpoint.why_fixed, self._state_names = self._handover.why_fixed(), names
