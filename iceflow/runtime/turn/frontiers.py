"""How far an instance has got: which logical times may still reach it, and what its consumers may be promised."""

from collections.abc import Collection
from typing import TypeAlias

from iceflow.model.graph import InstanceId
from iceflow.model.tags import LogicalTime, earliest
from iceflow.model.times import AFTER_ALL
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.output.fusion import Fusion
from iceflow.runtime.output.postponed import PostponedWork
from iceflow.runtime.output.router import Router
from iceflow.runtime.progress.loops import LoopProgress, ProgressUpdate
from iceflow.runtime.progress.watermarks import Watermarks
from iceflow.runtime.rescale.machine import Rescaler
from iceflow.runtime.turn.checkpoint import Checkpoint, Position
from iceflow.runtime.turn.firing import Firing
from iceflow.runtime.turn.inputs import Inputs, diverged
from iceflow.runtime.turn.tables import TableGate
from iceflow.stream.producing.layout import PUBLIC, LogId
from iceflow.stream.protocol.manifest import StreamProgress

NumberedUpdates: TypeAlias = list[tuple[InstanceId, int, ProgressUpdate]]  # each with its member, and its number


class Frontiers:
    """Keeps the input's frontier in the context, and the output's frontier and watermark in the checkpoint.

    The output stays behind the input, and behind all that may yet make the actor send: its hold, its notifications,
    its timers, the records that wait for its tables, and postponed work.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        context: RunningContext,
        inputs: Inputs,
        watermarks: Watermarks,
        rescaler: Rescaler,
        fusion: Fusion,
        router: Router,
        postponed: PostponedWork,
        *,
        loop: LoopProgress | None,
        firing: Firing | None,
        tables: TableGate | None,
        timed_outputs: Collection[str],
    ) -> None:
        self._id = InstanceId(context.name, context.instance)
        self._checkpoint, self._context, self._notifications = checkpoint, context, context.notifications
        self._inputs, self._watermarks, self._rescaler = inputs, watermarks, rescaler
        self._fusion, self._router, self._postponed = fusion, router, postponed
        self._loop, self._firing, self._tables = loop, firing, tables
        self._has_event_time = bool(timed_outputs or inputs.timed or watermarks.clocks)
        self._told: tuple[object, ...] = ()  # all that the progress which consumers were last told depends on

    def learn_progress(self, updates: NumberedUpdates) -> bool:
        """Apply a loop's progress without a turn, and return whether the instance should take one because of it.

        It should if a notification has come due, an epoch has ended, or changes that it kept back must be published.
        This runs none of the actor's code, so another thread may call it, but only between turns. The next commit
        stores the positions. Raises `StoreError` for an update that does not continue its log.
        """
        assert self._loop is not None
        frontier, before = self.apply_loop_progress(updates), self._context.frontier
        if self._loop.must_publish():
            return True
        if frontier == before:
            return False
        return not (frontier and before and frontier[0][0] == before[0][0]) or bool(self._notifications.peek(frontier))

    def apply_loop_progress(self, updates: NumberedUpdates) -> list[LogicalTime]:
        """Add the updates to the loop's counts, and return the frontier that follows."""
        assert self._loop is not None
        for member, number, update in updates:
            if update.previous != self._checkpoint.progress_position(member).chain:
                raise diverged(f"progress entry {number} of {member}", self._id)
            self._loop.learn(update.changes)
            self._checkpoint.progress_positions[member] = Position(number, update.chain)
        return self._loop.frontier()

    def update_input(self) -> None:
        """Work out which logical times may still reach the actor. Output is flushed first, since a loop counts it."""
        self._fusion.flush()
        if self._router.waiting_records:
            self._router.flush()
        if self._firing is not None and self._context.timers.any_due():
            return
        epoch = self._inputs.frontier()
        if self._loop is None:
            self._context.frontier = [] if epoch is None else [(epoch, ())]
            self._context.epochs_by_input = self._inputs.epochs_by_input
        else:
            waiting = self._postponed.open_input_times(self._context.frontier) if self._postponed.queues else []
            self._loop.claim(epoch, self.held_times(), waiting)
            self._context.frontier = self._loop.frontier()

    def held_times(self) -> list[LogicalTime]:
        """Return the earliest logical times at which the actor may send without any further input."""
        held, awaited = self._context.held, self._notifications.earliest_times()
        if self._postponed.queues:
            awaited = earliest([*awaited, *self._postponed.earliest_times()])
        if self._firing is not None:
            awaited = earliest([*awaited, *self._firing.held_times()])
        if self._tables is not None and self._tables.held_epoch is not None:
            awaited = earliest([*awaited, (self._tables.held_epoch, ())])
        return awaited if held is None else earliest([held, *awaited])

    def advance_output(self, *, list_publicly: bool) -> dict[LogId, StreamProgress]:
        """Move the output's frontier and watermark on, and return what each consumer is to be told, if it is news."""
        checkpoint, watermarks = self._checkpoint, self._watermarks
        open_times = self._context.frontier + self.held_times()
        checkpoint.stopped_early = self._context.stops_early
        frontier = min(open_times)[0] if open_times and not checkpoint.stopped_early else None
        checkpoint.frontier = frontier
        postponed_time = self._postponed.least_event_time() if self._postponed.queues else AFTER_ALL
        if self._has_event_time:
            held = AFTER_ALL if self._firing is None else self._context.timers.held_watermark()
            if self._tables is not None:
                held = min(held, self._tables.held_watermark)
            watermarks.advance_output(min(held, self._context.held_watermark, postponed_time))
            if (saved := watermarks.saved()) != checkpoint.watermarks:
                checkpoint.watermarks = saved
        told, self._told = (
            self._told,
            (frontier, checkpoint.watermarks, postponed_time, self._rescaler.state, list_publicly),
        )
        if self._told == told:
            return {}
        progress = {PUBLIC: StreamProgress(frontier)} if list_publicly else {}
        if self._rescaler.state.has_all_keys and self._rescaler.is_active:
            for log, timed_outputs in self._router.consumers.items():
                if timed_outputs and frontier is not None:
                    progress[log] = StreamProgress(
                        frontier, min(postponed_time, *map(watermarks.of_output, timed_outputs))
                    )
                else:
                    progress[log] = StreamProgress(frontier)
        return progress

    def end_again(self) -> dict[LogId, StreamProgress]:
        """Have a finished instance say so in a later edition, in which its streams and its loop have begun anew."""
        if self._loop is not None:
            self._loop.leave()
        return dict.fromkeys(self._router.consumers, StreamProgress(None))

    def tell_again(self) -> None:
        """Make the next `advance_output` return every consumer's progress, even if it is no news."""
        self._told = ()
