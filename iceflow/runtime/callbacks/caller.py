"""Calling an actor's callbacks, and passing on what they send."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.errors import GraphError, Malformed
from iceflow.model.tags import Tag
from iceflow.model.times import SplitNews, to_seconds
from iceflow.runtime.actors.actor import Actor, BatchActor, attach
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.callbacks import randomness
from iceflow.runtime.callbacks.context import RunningContext, Send
from iceflow.runtime.output.formatting import FormattedInputActor
from iceflow.runtime.output.fusion import Fusion
from iceflow.runtime.progress.notifications import NotificationKind
from iceflow.runtime.progress.watermarks import Watermarks
from iceflow.runtime.timers.service import EVENT_TIMER, WALL_TIMER, Due

_FIRST = NotificationKind.FIRST  # quicker to look up


class CallbackCaller:
    """Runs one instance's own copy of `prototype`. Records that it sends on `timed_outputs` get event times."""

    def __init__(
        self,
        prototype: Actor,
        context: RunningContext,
        fusion: Fusion,
        watermarks: Watermarks,
        timed_outputs: Collection[str],
    ) -> None:
        self.batches_sent = 0
        self.has_run_outside_turn = False  # some callback has, since the last turn
        self._prototype = prototype
        self._context = context
        self._fusion = fusion
        self._watermarks = watermarks
        self._timed_outputs = timed_outputs
        self._sharing = prototype.sends_as or Sharing.OWNED
        self._actor: Actor | None = None
        # Every commit would call these two, so each is None unless the running actor has overridden it.
        self._before_commit: Callable[[], Any] | None = None
        self._after_commit: Callable[[], Any] | None = None

    @property
    def actor(self) -> Actor:
        assert self._actor is not None
        return self._actor

    def start(self, *, muted: bool) -> None:
        """Copy and start the actor, unless it is running. If `muted`, what `on_start` sends or requests is ignored."""
        if self._actor is not None:
            return
        copies: dict[int, Any] = {}
        try:
            actor = copy.deepcopy(self._prototype, copies)
        except Exception as error:
            raise GraphError(
                f"each instance runs a copy of the actor, and it cannot be copied ({error}); "
                f"create such things in on_start"
            ) from None
        context = self._context
        attach(actor, context)
        context.muted, context.copy_sends = muted, actor.sends_as is None
        self.call(context.first_tag(), actor.on_start)
        context.muted = False
        # Instances may set themselves up alike from a seed, but must not then draw the same numbers for their records.
        for generator in randomness.generators_among(copies.values()) if context.instance > 1 else ():
            randomness.branch(generator, f"instance {context.instance}")
        self._actor = actor
        self._before_commit = _unless_inherited(actor.before_commit, Actor.before_commit)
        self._after_commit = _unless_inherited(actor.after_commit, Actor.after_commit)

    def before_commit(self) -> None:
        self.has_run_outside_turn = False
        if self._before_commit is not None:
            self.call(None, self._before_commit)

    def after_commit(self) -> None:
        if self._after_commit is not None:
            self._call_outside_turn(self._after_commit)

    def stop(self) -> None:
        actor = self._actor
        self._actor = self._before_commit = self._after_commit = None
        if actor is not None:
            if on_stop := _unless_inherited(actor.on_stop, Actor.on_stop):
                self._call_outside_turn(on_stop)
            self._context.prepare_restart()

    def receive(self, port: str, batch: RecordBatch) -> None:
        """Give the actor a batch. A user's actor gets one event time's records at a time, and its results keep that."""
        actor, tag = self._actor, batch.tag
        assert actor is not None
        if batch.is_timed:
            self._watermarks.received(batch.bounding_times(), tag)
        if batch.columns is not None and not (isinstance(actor, BatchActor) and actor.takes_columns):
            batch = batch.as_rows()
        if isinstance(actor, BatchActor):
            self.call(tag, actor.on_batch, port, batch)
        elif batch.times is None:
            self.call(tag, actor.on_recv, port, batch.rows, tag)
        else:
            for time, run in batch.by_time():
                self.call(tag, actor.on_recv, port, run.rows, tag, time=time)

    def receive_formatted(self, batch: RecordBatch) -> None:
        if not isinstance(actor := self.actor, FormattedInputActor):
            raise Malformed("a batch that is a bytes, not a list")
        self.call(batch.tag, actor.on_formatted, *batch.rows)

    def receive_news(self, news: SplitNews, tag: Tag) -> None:
        """Pass on the news of a source's splits. A `BatchActor` may have results to send first."""
        if isinstance(actor := self.actor, BatchActor):
            self.call(tag, actor.on_split_news, news, tag)
        else:
            self._fusion.announce(news, tag)

    def fire(self, due: Iterator[Due], earliest: Tag) -> None:
        """Give the actor what has come due. None of it has a tag whose logical time is before `earliest`."""
        actor = self.actor
        if isinstance(actor, BatchActor) and type(actor).on_due is not BatchActor.on_due:
            self.call(earliest, actor.on_due, due)
        else:
            self.call(earliest, self._call_on_timer, due)

    def _call_on_timer(self, due: Iterator[Due]) -> None:
        """Call `on_timer` for each timer, and join what the calls send, since a batch costs as much as many records."""
        context, timers, on_timer = self._context, self._context.timers, self.actor.on_timer
        joined: list[Send] = []
        latest: dict[str, RecordBatch] = {}  # on each output
        for clock, key, name, at, tag in due:
            if clock != EVENT_TIMER and clock != WALL_TIMER:
                raise GraphError("it deferred records, but defines no on_due")
            context.tag = tag
            if (result := on_timer(key, name, to_seconds(at))) is not None and hasattr(result, "__await__"):
                context.wait_for(result)
            for port, sent, sent_at in context.sends:
                assert isinstance(sent, RecordBatch)
                sent = sent.as_rows()
                times = sent.times or ([timers.now] * len(sent.rows) if clock == EVENT_TIMER else None)
                batch = latest.get(port)
                if batch is None or batch.tag is not sent_at or (batch.times is None) != (times is None):
                    batch = latest[port] = RecordBatch([], sent_at, times and [])
                    joined.append((port, batch, sent_at))
                batch.rows += sent.rows
                if batch.times is not None:
                    batch.times += times or ()
            context.sends.clear()
        context.sends = joined

    def notify(self, tag: Tag, kind: NotificationKind) -> None:
        actor = self._actor
        assert actor is not None
        self.call(tag, actor.on_first if kind is _FIRST else actor.on_notify, tag)
        self._context.notifications.done(tag, kind)  # only now, so that asking again in the callback adds nothing

    def notify_all(self) -> None:
        """Deliver every pending notification in order of logical time, whether or not it is due."""
        for tag, kind in sorted(
            self._context.notifications.requests, key=lambda request: (request[0].time, request[1])
        ):
            self.notify(tag, kind)

    def finish_work(self) -> None:
        if isinstance(actor := self.actor, BatchActor):
            self.call(None, actor.finish_work)

    def wake_if_holding(self) -> None:
        """Let an actor that holds a logical time decide whether it still needs to."""
        if self._context.held is not None:
            self.call(None, self.actor.on_wake)

    def call(self, tag: Tag | None, callback: Callable[..., Any], *arguments: Any, time: int | None = None) -> None:
        """Run a callback that may send at `tag` or later. What it sends gets the event time `time`, if there is one."""
        context = self._context
        context.tag = tag
        try:
            if (result := callback(*arguments)) is not None and hasattr(result, "__await__"):
                context.wait_for(result)
        except StepError:  # from an action of a worker program, and it names its own step
            raise
        except BaseException as error:
            raise StepError(context.name, error) from None
        while context.sends:  # a fused step may add more, by diverting a bad record
            sends, context.sends = context.sends, []
            for port, sent, sent_at in sends:
                if not isinstance(sent, RecordBatch):
                    self._fusion.announce(sent, sent_at)
                    continue
                self.batches_sent += 1
                batch = self._watermarks.stamp(sent, time, tag) if port in self._timed_outputs else sent.without_times()
                self._fusion.send(port, batch, self._sharing)

    def _call_outside_turn(self, callback: Callable[[], Any]) -> None:
        """Run a callback that must not send, since no commit would hold its records."""
        context, self.has_run_outside_turn = self._context, True
        held, output_epoch = context.held, context.output_epoch
        context.held = context.output_epoch = None
        self.call(None, callback)
        context.held, context.output_epoch = held, output_epoch


def _unless_inherited(callback: Callable[[], Any], default: Callable[..., Any]) -> Callable[[], Any] | None:
    return None if getattr(callback, "__func__", None) is default else callback
