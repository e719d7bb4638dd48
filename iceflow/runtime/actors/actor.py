"""`Actor`, the class that users subclass for a step of their own, and the `Context` that the engine gives it."""

from collections.abc import Awaitable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.errors import GraphError
from iceflow.model.kinds import kind_of
from iceflow.model.resuming.input_digests import InputDigests
from iceflow.model.tags import Tag
from iceflow.model.times import SplitNews
from iceflow.runtime.calls.pool import Background, CallLimits
from iceflow.runtime.timers.service import Due, Timers
from iceflow.state.actor_state import State
from iceflow.stream.pubsub.local_runs import LocalRun

T = TypeVar("T")
ClockName: TypeAlias = Literal["event", "wall"]
EventTimeUse: TypeAlias = Literal["none", "optional", "required"]


class Context(Protocol):
    """What an actor, a source or a sink knows about the instance that it runs in, and can ask of the engine."""

    name: str
    instance: int  # from 1
    instances: int
    state: State
    tag: Tag | None  # of the running callback, if it has one
    resumed: bool  # the instance has run before, and continues from its last commit
    durable: bool  # commits are flushed to disk, so files that they rely on must be flushed too
    scratch_directory: Path | None  # the same path as `directory`, for files that the instance can go on without
    generation: int  # rises with each move or takeover of the instance, so a sink can shut out an earlier owner
    has_backups: bool  # another node may take the instance over
    taken_over: bool  # this is the first turn after a takeover: the files are gone, and the old owner may still run
    loss_accepted: bool  # an admin has forced that takeover with --accept-loss, so go on with whatever there is
    forwarder: str | None  # the URI of the NDN forwarder, if the node was given one
    has_signing_keys: bool  # false if the node runs with --insecure
    local_run: LocalRun | None  # the `iceflow run` or `flow.run` that its node is part of
    started_at: float  # when the run began, in Unix seconds
    full: bool  # some consumer's buffer is full; only a wake-up that insists runs then
    allowance: float  # about how many records this turn should send, so that consumers do not fall behind
    room: float  # about how many records the next turn may be given; an actor that works between turns lowers it
    held_watermark: int  # its output's watermark goes no further, in microseconds. Set it again in `on_start`
    timed: bool  # some of its input has event times, which it or a later step needs
    on_error: str  # the step's policy for bad records
    input_digests: InputDigests  # of the bounded inputs that it has read; assign a new mapping to change it
    rejected: int  # how many bad records it has had since it started

    @property
    def directory(self) -> Path | None:
        """A path for the instance's own files, which is not yet created. It is None in a simulation.

        The files move with the instance, but a takeover loses them. So an instance that has ever asked for this path
        goes on after a takeover only if an admin accepts the loss.
        """

    @property
    def timers(self) -> Timers:
        """The instance's timers and deferred records, for a `BatchActor`. Other actors use `Actor.set_timer`."""

    def now(self) -> float:
        """Return the seconds on a monotonic clock. Use it to measure how long something takes."""

    def wall(self) -> float:
        """Return the Unix time in seconds."""

    def first_tag(self) -> Tag:
        """Return the tag of the earliest logical time at this actor, with every dimension at its default."""

    def send_by(self, port: str, records: Iterable[Any], tag: Tag | None = None) -> None: ...

    def set_timer(self, key: Any, at: float | datetime, name: str, clock: ClockName) -> None: ...

    def cancel_timer(self, key: Any, name: str) -> None: ...

    def send_batch(self, port: str, batch: RecordBatch) -> None:
        """Like `send_by`, but the batch is not copied, so its sender must leave it unchanged."""

    def take_later(self, port: str, batch: RecordBatch) -> None:
        """Have `on_batch(port, batch)` called once the output so far has found room, and before any other callback.

        An actor that makes much from little stops after some thousand results, and hands the rest of its batch to this.
        The batch is committed, and holds back its epoch and its event times. Leave it unchanged.
        """

    def announce_splits(self, news: SplitNews, tag: Tag) -> None:
        """Tell the `with_time` steps downstream about a source's splits, in order with the records sent so far."""

    def notify_at(self, tag: Tag) -> None: ...

    def is_first(self, tag: Tag) -> bool:
        """Whether all epochs and rounds before `tag` are complete, so that its records can be processed in order."""

    def notify_when_first(self, tag: Tag) -> None:
        """Have `on_first(tag)` called once, when `is_first(tag)` has become true. The request survives a crash."""

    def has_had_all(self, port: str, tag: Tag) -> bool:
        """Whether one of several inputs is known to bring no more records of this tag. In a loop it never is."""

    def hold(self, tag: Tag | None) -> None:
        """Keep the logical time of `tag` open, so that `on_wake` can still send at it or later. It survives a crash.

        Steps downstream wait for that time until the actor holds a later one, or lets go with `hold(None)`.
        """

    def wake_after(self, seconds: float, *, insist: bool = False) -> None:
        """Have `on_wake` called after `seconds`. A restart forgets the request.

        The call waits until there is room for output, unless `insist` is true. Several wake-ups may be pending, and
        those that are due together share one call.
        """

    def stop_early(self) -> None:
        """End the instance's output with this turn, and take no more input. Steps that only it needed stop too."""

    def start_background(self, limits: CallLimits) -> Background:
        """Return a place for calls that go on between turns. Close it in `on_stop`."""

    def count(self, counter: str, amount: int = 1) -> None:
        """Add to a counter, which `iceflow status` and the run's report show."""

    def count_loss(self, kind: str, step: str, cause: str, records: int = 1) -> None:
        """Count records that are missing from the results as "late", "dropped" or "skipped", and report a problem."""

    def report_problem(self, kind: str, message: str) -> None:
        """List a problem in the run's report until it is cleared. It replaces this instance's last one of that kind."""

    def clear_problem(self, kind: str) -> None:
        """Remove this instance's problem of that kind from the run's report, if it has one."""

    def reject(self, record: Any, error: BaseException, tag: Tag | None = None) -> None:
        """Treat a bad record as the step's `on_error` says: raise `error`, or else skip or divert the record.

        It is diverted with `tag`, or else with the running callback's.
        """

    def wait_for(self, result: Awaitable[T]) -> T:
        """Run a coroutine to its end and return its result. It is for callbacks that are not `async def`."""


class Actor:
    """A step that you write yourself. Each instance of the step runs its own copy, one callback at a time.

    A callback may be a `def`, which may block, or an `async def`. What it sends and what it changes in `state` are
    committed together. After a crash it may run again, but the effects of only one run are ever seen.
    """

    inputs: tuple[str, ...] = ("in",)
    outputs: tuple[str, ...] = ("out",)
    timed_inputs: tuple[str, ...] | None = None  # the inputs whose event times its results keep; None is all, () none
    # Its state never has to move, and so does not stand in the way of a rescale. An instance that is scaled away gets
    # its pending notifications early instead, unless its input is keyed.
    state_stays = False
    wakes_for_input = False  # `on_wake` only works off input that it has had, so `iceflow stop` waits for that
    sends_as: Sharing | None = None  # who else may hold the records that it sends; with None, `send_by` copies them

    _iceflow_context: Context | None = None

    @property
    def context(self) -> Context:
        if self._iceflow_context is None:
            raise GraphError(
                f"{type(self).__name__} used its state, or sent, before it was running; do that in on_start, "
                f"not in __init__"
            )
        return self._iceflow_context

    @property
    def state(self) -> State:
        """The instance's durable state. Ordinary attributes do not survive a crash."""
        return self.context.state

    def send_by(self, port: str, records: Iterable[Any], tag: Tag | None = None) -> None:
        """Send `records` on the output `port`, with the running callback's tag or one whose logical time is later."""
        self.context.send_by(port, records, tag)

    def notify_at(self, tag: Tag) -> None:
        """Have `on_notify(tag)` called once, when no more records can arrive at or before the tag's logical time."""
        self.context.notify_at(tag)

    def set_timer(self, key: Any, at: float | datetime, name: str = "", clock: ClockName = "event") -> None:
        """Have `on_timer` called once at the time `at`, in Unix seconds. This replaces the key's timer of that name.

        An event timer fires when the watermark has passed `at`, or when the input ends. A wall timer fires by the
        system clock, unless the input has ended. Timers are committed like state, and follow their key in a rescale.
        """
        self.context.set_timer(key, at, name, clock)

    def cancel_timer(self, key: Any, name: str = "") -> None:
        """Remove the key's timer of that name, if it has one."""
        self.context.cancel_timer(key, name)

    def on_start(self) -> Awaitable[None] | None:
        """Runs at each start, also after a crash. What it sends or requests counts only the first time."""

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        """Runs for each batch of records that arrives on the input `port`."""
        raise NotImplementedError(f"{type(self).__name__} has an input but defines no on_recv")

    def on_notify(self, tag: Tag) -> Awaitable[None] | None:
        """Runs when a logical time that the actor has asked about with `notify_at` is complete."""

    def on_timer(self, key: Any, name: str, at: float) -> Awaitable[None] | None:
        """Runs when a timer fires. Call `send_by` without a tag; the results of an event timer have the time `at`."""

    def on_first(self, tag: Tag) -> Awaitable[None] | None:
        """Runs when the actor has asked for it with `Context.notify_when_first`."""

    def on_wake(self) -> Awaitable[None] | None:
        """Runs when the actor has asked for it with `Context.wake_after`."""

    def before_commit(self) -> Awaitable[None] | None:
        """Runs just before each commit, and may still change `state`. Flush files here, and store their sizes."""

    def after_commit(self) -> Awaitable[None] | None:
        """Runs when all earlier callbacks are safe from a crash. Acknowledge outside input here."""

    def on_stop(self) -> Awaitable[None] | None:
        """Runs when the instance has finished or its node stops. It cannot send."""

    def awaits_commits(self) -> bool:
        """Whether each turn must be durable, and `after_commit` have run, before the next turn begins."""
        return type(self).after_commit is not Actor.after_commit

    def use_of_event_time(self) -> EventTimeUse:
        """Say whether its input must bring event times. With "optional" it does if a `with_time` comes before it."""
        return "none" if type(self).on_timer is Actor.on_timer else "optional"

    def check(self) -> None:
        """Runs before the flow starts, on the node that will host it. Raise `ConfigError` for what cannot work."""

    def why_fixed(self) -> str | None:
        """Return a reason to refuse rescaling this actor, or None. IceFlow checks its state by itself."""

    def why_rooted(self) -> str | None:
        """Return a reason to refuse moving an instance to another node, or None."""

    def why_no_takeover(self) -> str | None:
        """Return why an instance could not go on exactly without its host and its own files, or None.

        Any node may ask, and before `on_start`, so the answer must depend only on the actor's options. With a reason,
        an instance is taken over only if an admin accepts the loss.
        """
        return self.why_rooted()

    def stored_options(self) -> Mapping[str, object]:
        """Return the options that give its stored state its meaning. A run refuses to resume with other values."""
        return {}

    def describe(self) -> str:
        """Return the actor's kind. This text is its stored identity, not a label, so it must never change.

        A run refuses to resume, or to admit a node, with another kind.
        """
        return kind_of(type(self))


class BatchActor(Actor):
    """An actor that takes and sends whole `RecordBatch`es, and so looks after event times itself."""

    takes_columns = False  # it may be given batches that have `columns`; otherwise those are first turned into rows

    def on_batch(self, port: str, batch: RecordBatch) -> Awaitable[None] | None:
        return self.on_recv(port, batch.rows, batch.tag)

    def on_due(self, due: Iterator[Due]) -> Awaitable[None] | None:
        """Runs in place of `on_timer`, with some timers of one clock and some deferred records.

        It may send with the tag of any of them, and with the time that `context.timers.now` had at that one. Those that
        it does not take from `due` come in a later call.
        """
        raise NotImplementedError(f"{type(self).__name__} has a timer or a deferred record, but defines no on_due")

    def use_of_event_time(self) -> EventTimeUse:
        return super().use_of_event_time() if type(self).on_due is BatchActor.on_due else "optional"

    def finish_work(self) -> None:
        """Wait for what it does between turns, and send the results. It runs in a rescale."""

    def on_split_news(self, news: SplitNews, tag: Tag) -> None:
        """Pass the news on, after the results of all records that came before it."""
        self.finish_work()
        self.context.announce_splits(news, tag)

    def send_batch(self, port: str, batch: RecordBatch) -> None:
        self.context.send_batch(port, batch)


def attach(actor: Actor, context: Context) -> None:
    """Give an instance's copy of an actor its context."""
    actor._iceflow_context = context
