"""The state machine that takes one instance through a rescale, which changes the number of an actor's instances.

The coordinator only signs a plan with the new number. The rest is driven by markers in the streams, much like the
checkpoint barriers of Flink. A transition and the markers that it sends are one commit, so a crash simply repeats it.

An instance has one of three parts in a rescale:

    A producer of the actor      STEADY ── sees the plan; sends SWITCHED, routes by the new number ──> STEADY

    An instance of the actor     STEADY
                                   │ gets a SWITCHED, or is added by the plan
                                   v
                                 ALIGNING ─────────────────────────────┐
                                   │ every producer has switched       │ the same, in an added instance,
                                   v                                   │ which has nothing to give
          ┌───────────────────── GIVING                                │
          │ the same, in an        │ the state that leaves has gone;   │
          │ instance that is       v sends GAVE                        │
          │ scaled away          TAKING <──────────────────────────────┘
          │                        │ every giver's GAVE has come; sends TOOK
          │                        v
          │                      REPLAYING
          │                        │ the records that came before their state have been processed
          v                        v
        inactive                 STEADY

    A consumer of the actor      STEADY ── first GAVE or TOOK; holds its frontier and watermark ──┐
                                 STEADY <── has the last marker of every instance ────────────────┘

The coordinator begins a rescale only when every instance has settled the one before. So no instance is ever in two,
and a stream that one rescale closes has been read to its end before another opens it again.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from iceflow.codec.batch import RecordBatch
from iceflow.model.graph import Graph, InstanceId
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.output.router import Router
from iceflow.runtime.rescale.handover import Handover
from iceflow.runtime.rescale.state import Phase, RescaleCommand, RescaleState
from iceflow.stream.producing.layout import LogId
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.rescaling import Rescale, RescaleMarker, RescaleStage

# Each turn gives state away for this long, or for as long as its callbacks took. Keys that stay are served in between.
_GIVE_SECONDS = 0.015


class Rescaler:
    """Makes every transition of `state`. `has_ended` tells whether a producer's stream has been read to its end."""

    def __init__(
        self,
        graph: Graph,
        instance: InstanceId,
        state: RescaleState,
        context: RunningContext,
        caller: CallbackCaller,
        router: Router,
        handover: Handover,
        has_ended: Callable[[InstanceId], bool],
    ) -> None:
        self._graph = graph  # with the numbers of instances that the run began with
        self._id = instance
        self._context = context
        self._caller = caller
        self._router = router
        self._handover = handover
        self._has_ended = has_ended
        self._enter(state)

    # Transitions that the plan causes

    def join_if_added(self, command: RescaleCommand) -> None:
        """Start aligning if the rescale adds this instance. Those that were there learn of it from their input."""
        rescale, state = command.rescale, self.state
        is_added = rescale.actor == self._id.actor and rescale.old < self._id.number <= rescale.new
        if is_added and state.rescale is None and state.settled < rescale.version:
            self._update(counts=dict(command.counts), rescale=rescale, phase=Phase.ALIGNING)
            self._router.rewire(self._graph.resized(self.state.counts))
            self._context.instances = rescale.new

    def follow_plan(
        self, rescale: Rescale, progress: dict[LogId, StreamProgress], *, was_running: bool, finished: bool
    ) -> None:
        """At the end of a turn, switch to the new instances if this one feeds them, and add them to `progress`.

        A stream that has ended counts as switched. If all have, nothing is handed over and nobody sends a marker, so
        an instance that has finished, or whose input from the actor has, settles the rescale at once.
        """
        if self.state.settled >= rescale.version:
            return
        if any(edge.target == rescale.actor for edge in self._graph.edges_from(self._id.actor).values()):
            self._update(counts=self._counts_with(rescale.actor, rescale.new), settled=rescale.version)
            self._router.rewire(self._graph.resized(self.state.counts))
            logs = [LogId(rescale.actor, number) for number in range(1, rescale.width + 1)]
            if not finished:
                self._router.writer.mark(logs, RescaleMarker(RescaleStage.SWITCHED, rescale))
            uninformed = logs if was_running else logs[rescale.old :]
            progress |= dict.fromkeys(uninformed, progress.get(logs[0], StreamProgress(None)))
            return
        if self._context.stops_early:
            self._settle_after_stop(rescale)
            return
        awaits_marker = rescale.actor != self._id.actor and self.state.rescale is None
        input_has_ended = all(self._has_ended(p) for p in self.producers if p.actor == rescale.actor)
        if finished or (awaits_marker and input_has_ended):
            self._update(settled=rescale.version)

    def _settle_after_stop(self, rescale: Rescale) -> None:
        """Settle a rescale of this actor or of a producer at once, in an instance that has stopped early.

        It takes on the new number all the same: the run's end depends on its own, and added producers need its grant.
        """
        count = rescale.new if rescale.actor == self._id.actor else rescale.width
        self._enter(RescaleState(self._counts_with(rescale.actor, count), settled=rescale.version))

    # Transitions that markers cause

    def on_switched(self, producer: InstanceId, rescale: Rescale, epoch: int, watermark: int) -> None:
        """Note that a producer routes by the new number of instances, from this epoch and watermark on.

        All instances of the actor get the same two values, so their inputs all stop at the same place.
        """
        self._update(
            counts=self._counts_with(rescale.actor, rescale.width),
            rescale=rescale,
            phase=Phase.ALIGNING,
            markers={**self.state.markers, producer: RescaleStage.SWITCHED},
            epoch_limit=min(self.state.epoch_limit, epoch),
            watermark_limit=min(self.state.watermark_limit, watermark),
        )

    def on_moved(self, producer: InstanceId, marker: RescaleMarker, input_epoch: int, input_watermark: int) -> None:
        """Note a GAVE or TOOK marker. The other two arguments say how far this instance's input was before it."""
        rescale, markers = marker.rescale, {**self.state.markers, producer: marker.stage}
        if rescale.actor == self._id.actor:
            self._update(markers=markers)
        elif all(markers.get(instance) == stage for instance, stage in _last_markers(rescale).items()):
            self._settle(rescale)
        else:
            if self.state.rescale is None:
                self._update(epoch_limit=input_epoch, watermark_limit=input_watermark)
            self._update(counts=self._counts_with(rescale.actor, rescale.width), rescale=rescale, markers=markers)

    # What a turn does for an instance of the actor that is rescaled

    def hold_back_early_records(self, port: str, batch: RecordBatch) -> RecordBatch:
        """Return the records that the actor can take now. Those whose keys' state has yet to come are stored."""
        return batch if self.state.has_all_keys else self._handover.hold_back(self._rescale, port, batch)

    def replay(self, receive: Callable[[str, RecordBatch], None], deadline: float) -> None:
        """In the phase REPLAYING, give the stored records to `receive` until they run out or the deadline passes."""
        if self.state.phase != Phase.REPLAYING:
            return
        for port, batch in self._handover.stored_batches():
            receive(port, batch)
            if self._context.now() > deadline:
                return
        self._settle(self._rescale)
        self._context.instances = self.state.counts[self._id.actor]
        self._caller.wake_if_holding()  # it may hold a time only for keys that it no longer has

    @property
    def is_aligned(self) -> bool:
        """Whether every producer has switched, and no key has moved yet."""
        return self.state.phase == Phase.ALIGNING and self._all_have_switched()

    def abandon(self) -> None:
        """Go back to the old number of instances without moving any key. All instances must do so, and then stop."""
        self._enter(RescaleState(self._counts_with(self._id.actor, self._rescale.old), settled=self.state.settled))

    def wind_up_if_leaving(self) -> bool:
        """Let an instance that is scaled away, with state that no other can use, send its results. Return if it did.

        That happens once it has had its last record. All its notifications are then due, as at the end of its input.
        """
        is_leaving = self.state.phase == Phase.ALIGNING and self._id.number > self._rescale.new
        if not (is_leaving and self._all_have_switched() and self._handover.would_strand_state()):
            return False
        self._caller.notify_all()
        self._caller.wake_if_holding()
        return True

    def advance(self, turn_started: float, *, caught_up: bool) -> bool:
        """Make every transition that is possible at the end of a turn. Return whether the next one needs no input.

        The instance is `caught_up` if it has delivered all notifications that are due. Only then may it give keys
        away, since their new owners take them to have nothing pending for earlier times.
        """
        rescale, number = self._rescale, self._id.number
        if self.is_aligned:
            if not caught_up:
                return True
            if number <= rescale.old:
                self._handover.check_giving(rescale)
            self._update(phase=Phase.GIVING if number <= rescale.old else Phase.TAKING)
        if self.state.phase == Phase.GIVING:
            now = self._context.now()
            if not self._handover.give(rescale, deadline=now + max(_GIVE_SECONDS, now - turn_started)):
                return True
            self._send_marker(RescaleStage.GAVE, *map(LogId.of, rescale.takers(number)))
            if number > rescale.new:
                self._handover.retire()
                self._settle(rescale)
                return False
            self._update(phase=Phase.TAKING)
        if self.state.phase == Phase.TAKING and not self.state.awaited_givers(self._id):
            self._handover.adopt_holds()
            self._send_marker(RescaleStage.TOOK)
            self._update(phase=Phase.REPLAYING)
        return self.state.phase == Phase.REPLAYING

    @property
    def _rescale(self) -> Rescale:
        assert self.state.rescale is not None
        return self.state.rescale

    def _all_have_switched(self) -> bool:
        markers = self.state.markers
        return bool(markers) and all(producer in markers or self._has_ended(producer) for producer in self.producers)

    def _send_marker(self, stage: RescaleStage, *siblings: LogId) -> None:
        self._router.writer.mark([*self._router.consumers, *siblings], RescaleMarker(stage, self._rescale))

    def _counts_with(self, actor: str, count: int) -> dict[str, int]:
        return {**self.state.counts, actor: count}

    def _settle(self, rescale: Rescale) -> None:
        self._enter(RescaleState(self._counts_with(rescale.actor, rescale.new), settled=rescale.version))

    def _update(self, **fields: Any) -> None:
        self._enter(replace(self.state, **fields))

    def _enter(self, state: RescaleState) -> None:
        """Change the state, and work out what every turn needs to know of it."""
        self.state = state
        self.is_active = state.is_active(self._graph, self._id)
        self.is_steady, self.is_giving = state.phase == Phase.STEADY, state.phase == Phase.GIVING
        self._context.is_being_rescaled = not self.is_steady
        inside = self._graph.loop_or_self(self._id.actor)
        producers = self._graph.resized(self.state.counts).producers(self._id)
        # The instances that feed this one from outside its own actor and loop.
        self.producers = [producer for producer in producers if producer.actor not in inside]


def _last_markers(rescale: Rescale) -> dict[InstanceId, RescaleStage]:
    """Return the marker with which each instance ends its part: TOOK if it stays, and GAVE if it is scaled away."""
    return {
        InstanceId(rescale.actor, number): RescaleStage.TOOK if number <= rescale.new else RescaleStage.GAVE
        for number in range(1, rescale.width + 1)
    }
