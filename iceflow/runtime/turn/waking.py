"""The part of a turn that wakes an actor. For a source, each wake-up is a read, and may show that it is silent."""

from iceflow.model.graph import ActorSpec
from iceflow.model.tags import Tag
from iceflow.model.times import SplitNews
from iceflow.net.clock import Clock
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.output.fusion import Fusion
from iceflow.runtime.output.postponed import PostponedWork
from iceflow.runtime.output.router import Router
from iceflow.runtime.progress.watermarks import Watermarks
from iceflow.runtime.turn.reads import Reads


class Waking:
    """Calls `on_wake`, and tells each `with_time` and `Reorder` after a source how time passes there."""

    def __init__(
        self,
        spec: ActorSpec,
        context: RunningContext,
        caller: CallbackCaller,
        fusion: Fusion,
        router: Router,
        watermarks: Watermarks,
        postponed: PostponedWork,
    ) -> None:
        self._context, self._caller, self._fusion, self._router = context, caller, fusion, router
        self._watermarks, self._postponed = watermarks, postponed.queues
        self._clock: Clock = context.clock
        self._has_input_at_hand = spec.has_input_at_hand and not spec.commits_each_read

    def wake_while_due(self, joined_reads: int, *, was_full: bool) -> None:
        """Wake the actor, and again while it asks for that at once and the turn has room for another read."""
        context, reads = self._context, None
        if joined_reads > 1 or (self._has_input_at_hand and not context.full):
            reads = Reads(joined_reads, context.allowance, self._router, self._clock, at_hand=self._has_input_at_hand)
        self._wake(was_full=was_full)
        while (
            reads
            and context.wake_ups
            and not self._postponed
            and reads.make_room_for_another(due_at=context.wake_ups[0].at)
        ):
            self._wake(was_full=was_full)

    def _wake(self, *, was_full: bool) -> None:
        """Call `on_wake`, and tell each `with_time` whether the source had anything, since silence may make it idle."""
        sent_before = self._router.sent
        self._context.forget_due_wake_ups()
        self._caller.call(None, self._caller.actor.on_wake)
        has_sent = self._router.sent > sent_before
        for clock in self._watermarks.source_clocks:
            if was_full or has_sent:
                clock.heard()
            if not (has_sent or self._context.full):
                clock.found_nothing(self._clock.now(), self._clock.wall())
        if self._watermarks.places:
            for counter in self._watermarks.places.values() if was_full or has_sent else ():
                counter.heard()
            if not (has_sent or self._context.full):
                self._fusion.found_nothing(self._open_tag())

    def advance_places(self, *, has_ended: bool, is_stopping: bool) -> None:
        """Tell each `Reorder` that time has passed at this origin, or that it has ended.

        Time stands still in a stop. Otherwise the turn that deletes one such message could send the next, for ever.
        """
        context = self._context
        for counter in () if is_stopping else self._watermarks.places.values():
            counter.follow_clock(self._clock.now(), self._clock.wall() - context.started_at)
        if has_ended:
            self._fusion.announce(SplitNews(ended=True), self._open_tag())

    def _open_tag(self) -> Tag:
        """Return a tag of the earliest epoch that consumers still take to be open."""
        return self._context.first_tag().with_(epoch=self._context.output_epoch or 0)
