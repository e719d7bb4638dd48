"""The part of a turn that gives an actor its timers and deferred records."""

from collections.abc import Callable
from inspect import GEN_CREATED, getgeneratorstate

from iceflow.model.errors import GraphError
from iceflow.model.graph import ActorSpec
from iceflow.model.tags import LogicalTime
from iceflow.model.times import AFTER_ALL, SECOND
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import RunningContext, WakeUp
from iceflow.runtime.progress.watermarks import Watermarks
from iceflow.runtime.rescale.machine import Rescaler
from iceflow.runtime.rescale.state import Phase
from iceflow.runtime.timers.service import DuePortion, Timers
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.runtime.turn.inputs import Inputs

_TURN_SECONDS = 0.05  # for each clock
# A turn has more time for the records that it has just deferred, since those that it leaves must be stored.
_SECONDS_PER_RECORD, _LONGEST_TURN_SECONDS = 30e-6, 0.5
_LARGEST_PORTION = 2048  # of what is due, for one callback; its results then stay in the CPU's cache
_LONGEST_SLEEP = 5.0  # in seconds, before a wall timer, since the system clock may be set meanwhile


class Firing:
    """Fires what is due in portions that double, until the turn has taken long enough or has no room for output.

    An instance takes no input while it is behind with this. So wall timers fire in rounds, each of which ends with
    those that were due when it began. They then neither pile up nor keep the input waiting for ever.
    """

    def __init__(
        self,
        spec: ActorSpec,
        checkpoint: Checkpoint,
        context: RunningContext,
        caller: CallbackCaller,
        inputs: Inputs,
        watermarks: Watermarks,
        rescaler: Rescaler,
        send_on: Callable[[], bool],
    ) -> None:
        """`send_on()` sends on a portion's output, and returns whether the turn has room for more."""
        self.timers = context.timers = Timers(context.state, spec, context.first_tag().dimensions, timed=context.timed)
        context.has_timers = True
        self._checkpoint, self._context, self._caller, self._inputs = checkpoint, context, caller, inputs
        self._watermarks, self._rescaler, self._send_on = watermarks, rescaler, send_on
        self._has_input = bool(rescaler.producers)
        self._portion = 1  # the size to begin with
        self._round_wall = self._round_left = 0  # when the round of wall timers began, and how many more it may fire
        self._follow_watermarks()

    def in_event_time(self, *, full: bool) -> bool:
        """Fire what the watermark has made due, unless the turn is `full`. Return whether some of it is left."""
        timers, clock = self.timers, self._context.now
        self._follow_watermarks()
        if not self._may_fire():
            return False
        timers.resume_after_move()
        if not timers.any_due():
            return False
        if full:
            return True
        seconds = min(_TURN_SECONDS + _SECONDS_PER_RECORD * timers.deferred_in_turn(), _LONGEST_TURN_SECONDS)
        epoch, deadline = self._current_epoch(), clock() + seconds
        while True:
            has_room = self._fire(timers.take_due(self._portion, epoch, deadline, clock), epoch)
            if not timers.any_due():
                return False
            if not has_room or clock() > deadline:
                return True
            self._portion = min(2 * self._portion, _LARGEST_PORTION)

    def on_clock(self) -> bool:
        """Fire the wall timers that are due, at the earliest epoch that is open. Return whether the round goes on."""
        context, timers, clock = self._context, self.timers, self._context.now
        if not timers.count_on_clock() or context.full or not self._rescaler.state.has_all_keys:
            return False
        if not self._round_left:
            self._round_wall, self._round_left = round(context.wall() * SECOND), timers.count_on_clock()
        time, deadline = self._time_on_clock(), clock() + _TURN_SECONDS
        while time is not None and self._round_goes_on():
            most = min(self._portion, self._round_left)
            self._round_left -= most
            has_room = self._fire(timers.take_due_on_clock(most, time[0], self._round_wall, deadline, clock), time[0])
            if self._round_goes_on():
                if not has_room or clock() > deadline:
                    return True
                self._portion = min(2 * self._portion, _LARGEST_PORTION)
        self._round_left = 0
        return False

    def end_turn(self) -> bool:
        """Bring the stored tables up to date. Return whether something is due, as a timer that was just set may be."""
        self.timers.end_turn()
        held, output_epoch = self.timers.held_epoch(), self._context.output_epoch
        if held is not None and output_epoch is not None and held < output_epoch and self._rescaler.is_steady:
            raise GraphError(f"it set a timer with a tag of epoch {held}, which is complete; use the callback's tag")
        return self._may_fire() and self.timers.any_due()

    def held_times(self) -> list[LogicalTime]:
        """Return the logical times at which pending timers and deferred records may yet send."""
        timers = self.timers
        times: list[LogicalTime] = [] if (held := timers.held_epoch()) is None else [(held, ())]
        if timers.any_due() or (not self._has_input and timers.count_on_clock()):
            times.append((self._current_epoch(), ()))
        return times

    def next_wake_up(self) -> WakeUp | None:
        """Return when the instance needs a turn for its wall timers."""
        if (at := self.timers.next_on_clock()) == AFTER_ALL or self._time_on_clock() is None:
            return None
        return WakeUp(self._context.now() + min(at / SECOND - self._context.wall(), _LONGEST_SLEEP), False)

    def _follow_watermarks(self) -> None:
        """Without event times, the earliest epoch that may still arrive stands in for the input's watermark."""
        watermark = self._watermarks.input if self._inputs.timed else self._inputs.frontier()
        self.timers.watermark = AFTER_ALL if watermark is None else watermark
        self.timers.now = max(self.timers.now, self._watermarks.output)

    def _may_fire(self) -> bool:
        """Nothing fires once keys are on their way, since a timer may leave or come before the rest of its state."""
        return self._rescaler.state.phase not in (Phase.GIVING, Phase.TAKING)

    def _current_epoch(self) -> int:
        """Return the epoch for timers that hold none. It stays open while any is due."""
        return max(self._checkpoint.input_epoch, self._checkpoint.frontier or 0)

    def _time_on_clock(self) -> LogicalTime | None:
        """Return the logical time for wall timers. Once the input has ended, only a hold gives them one."""
        if self._context.frontier:
            return self._context.frontier[0]
        return self._context.held or (None if self._has_input else (self._current_epoch(), ()))

    def _round_goes_on(self) -> bool:
        return self._round_left > 0 and self.timers.next_on_clock() <= self._round_wall

    def _fire(self, due: DuePortion, epoch: int) -> bool:
        """Give the actor one portion. Return whether the turn has room for the output of another."""
        held = self.timers.held_epoch()
        self._caller.fire(due, self._context.first_tag().with_(epoch=epoch if held is None else min(held, epoch)))
        if getgeneratorstate(due) == GEN_CREATED:
            raise GraphError("its on_due has taken nothing from `due`; loop over it")
        due.close()
        if not (has_room := self._send_on()):
            self._portion = max(self._portion // 4, 1)
        return has_room
