"""What users write: actors, and what the engine offers them."""

from collections.abc import Awaitable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.errors import GraphError
from iceflow.model.input_digests import InputDigests
from iceflow.model.kinds import kind_of
from iceflow.model.splits import SplitNews
from iceflow.model.tags import Tag
from iceflow.state.actor_state import State
from iceflow.stream.pubsub.local_runs import LocalRun

T = TypeVar("T")


class Context(Protocol):
    """One running instance, as its actor, source or sink sees it."""

    name: str
    instance: int  # from 1
    instances: int
    state: State
    resumed: bool  # this start continues from a commit
    durable: bool  # commits are flushed to disk, so files that they rely on must be too
    directory: Path | None  # for the instance's own files; created by whoever first needs it. None in simulation
    forwarder: str | None  # the URI that its node was given, if any
    keyed: bool  # its node has keys, and is not --insecure
    local_run: LocalRun | None  # the `iceflow run` or `flow.run` that its node is part of
    started_at: float  # when the run was founded, in Unix seconds
    full: bool  # some consumer's backlog is full. Only an insistent wake-up ever runs then
    allowance: float  # about how many records this turn should send, for its consumers to keep to their target time
    timed: bool  # some of its input has event times, which a window further on needs
    on_error: str  # the step's policy for bad records
    inputs: InputDigests  # the bounded inputs that it has read. It is committed; replace it rather than change it
    rejected: int  # how many of those it has had since it started

    def now(self) -> float:
        """Seconds on a clock that never falls."""

    def wall(self) -> float:
        """Unix seconds."""

    def first_tag(self) -> Tag:
        """The earliest time at this actor, with every dimension at its default."""

    def send_by(self, port: str, records: Iterable[Any], tag: Tag) -> None: ...

    def send_batch(self, port: str, batch: RecordBatch) -> None:
        """Like `send_by`, but the batch is not copied, so its sender must leave it unchanged."""

    def announce_splits(self, news: SplitNews, tag: Tag) -> None:
        """Tell the `with_time` steps that follow, after all that has been sent so far."""

    def notify_at(self, tag: Tag) -> None: ...

    def is_first(self, tag: Tag) -> bool:
        """Whether all times before `tag`'s are known to be complete."""

    def notify_when_first(self, tag: Tag) -> None:
        """Have `on_first(tag)` called once, when all times before `tag`'s are complete. Durable."""

    def hold(self, tag: Tag | None) -> None:
        """Keep the right to send at `tag`'s time from `on_wake`, until another is held. None lets go. Durable."""

    def wake_after(self, seconds: float, *, insist: bool = False) -> None:
        """Have `on_wake` called after `seconds`, when there is room for output or at once if it `insist`s.

        Each call asks for a wake-up of its own, and those that are due together share one call. Not durable.
        """

    def count(self, counter: str, amount: int = 1) -> None:
        """Add to a counter that status and reports show."""

    def count_loss(self, kind: str, step: str, cause: str, records: int = 1) -> None:
        """Count records that are missing from the results as "late", "dropped" or "skipped", and report a problem."""

    def report_problem(self, kind: str, message: str) -> None:
        """List a problem in the run's report until it is cleared. It replaces this instance's last one of `kind`."""

    def clear_problem(self, kind: str) -> None:
        """Take this instance's problem of `kind`, if it has one, off the run's report."""

    def reject(self, record: Any, error: BaseException) -> None:
        """Treat a record by the step's `on_error`: raise `error`, or count the record and perhaps divert it."""

    def wait_for(self, result: Awaitable[T]) -> T:
        """From a `def` callback: run a coroutine to its end."""


class Actor:
    """A vertex of the flowgraph. Each instance is a copy that runs one callback at a time.

    Every callback may be `def`, and block, or `async def`. What a callback sends and what it changes in `state`
    take effect together or not at all: after a crash it may run again, but only one run of it is ever seen.
    """

    inputs: tuple[str, ...] = ("in",)
    outputs: tuple[str, ...] = ("out",)
    timed_inputs: tuple[str, ...] | None = None  # those whose event times its outputs keep; None for all
    state_stays = False  # its state is each instance's own affair, and no reason not to add or remove instances
    sends_as: Sharing | None = None  # who else holds the records that it sends; with None, `send_by` copies them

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
        """All that survives a crash."""
        return self.context.state

    def send_by(self, port: str, records: Iterable[Any], tag: Tag) -> None:
        """Send `records` on an output. `tag` may have any dimensions, but no time before this callback's."""
        self.context.send_by(port, records, tag)

    def notify_at(self, tag: Tag) -> None:
        """Have `on_notify(tag)` called once, when no record at or before its time can still arrive."""
        self.context.notify_at(tag)

    def on_start(self) -> Awaitable[None] | None:
        """Runs at every start where the instance is hosted. What it sends or requests counts the first time only."""
        return None

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        raise NotImplementedError(f"{type(self).__name__} has an input but defines no on_recv")

    def on_notify(self, tag: Tag) -> Awaitable[None] | None:
        return None

    def on_first(self, tag: Tag) -> Awaitable[None] | None:
        """See `Context.notify_when_first`."""
        return None

    def on_watermark(self, watermark: int, tag: Tag) -> Awaitable[None] | None:
        """No record with an event time before `watermark`, in microseconds, can still arrive. It may send at `tag`."""
        return None

    def on_wake(self) -> Awaitable[None] | None:
        """See `Context.wake_after`."""
        return None

    def before_commit(self) -> Awaitable[None] | None:
        """The last chance to change `state` before a commit: flush files here, and store their sizes."""
        return None

    def after_commit(self) -> Awaitable[None] | None:
        """All earlier callbacks are now safe from a crash: acknowledge input here."""
        return None

    def on_stop(self) -> Awaitable[None] | None:
        """Runs when the instance has finished, or its node stops. It can no longer send."""
        return None

    def check(self) -> None:
        """Runs before the flow starts, where it is to be hosted. Raise `ConfigError` for what cannot work."""

    def why_fixed(self) -> str | None:
        """Why the number of its instances must not change while it runs, if there is a reason beside its state."""
        return None

    def why_rooted(self) -> str | None:
        """Why an instance must not move to another node, if there is a reason."""
        return None

    def stored_options(self) -> Mapping[str, object]:
        """The options that give its stored state its meaning. A run does not resume with other ones."""
        return {}

    def describe(self) -> str:
        """What this actor is. Nodes and stored state that disagree about it are refused."""
        return kind_of(type(self))


class BatchActor(Actor):
    """An actor that takes and sends whole `RecordBatch`es, and so looks after event times itself."""

    def on_batch(self, port: str, batch: RecordBatch) -> Awaitable[None] | None:
        return self.on_recv(port, batch.rows, batch.tag)

    def send_batch(self, port: str, batch: RecordBatch) -> None:
        self.context.send_batch(port, batch)


def attach(actor: Actor, context: Context) -> None:
    """Give an instance's copy of an actor its context."""
    actor._iceflow_context = context
