"""The `Context` that a running actor is given."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached, detached, is_table
from iceflow.codec.records import encode_records
from iceflow.model.errors import OR_SKIP, GraphError, IceFlowError, RecordError, nearest
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.resuming.input_digests import InputDigests
from iceflow.model.secrets.redaction import redact_known
from iceflow.model.tags import MAX_EPOCH, LogicalTime, Tag, at_or_before, check_value, first_tag
from iceflow.model.times import AFTER_ALL, SPLITS, SplitNews
from iceflow.net.clock import Clock
from iceflow.runtime.actors.actor import ClockName
from iceflow.runtime.actors.problems import Losses, Problems
from iceflow.runtime.actors.program import ERRORS
from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.progress.notifications import NotificationKind, PendingNotifications, is_due
from iceflow.runtime.timers.service import Timers
from iceflow.state.actor_state import State
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.pubsub.local_runs import LocalRun

_FIRST, _COMPLETE = NotificationKind  # quicker to look up

Send = tuple[str, RecordBatch | SplitNews, Tag]  # an output, what was sent on it, and at which tag


class HostServices(NamedTuple):
    """What an instance is told about the node that it runs on. `Context` explains the fields."""

    durable: bool = False
    directory: Path | None = None
    forwarder: str | None = None
    has_signing_keys: bool = False
    local_run: LocalRun | None = None
    labels: tuple[str, ...] | None = None  # the node's; None stands for all. This is not part of `Context`
    # Nor is this. It converts the state that a rescale has brought, if it has an earlier format, and says if it did.
    migrate_moved_state: "Callable[[RunningContext], bool] | None" = None
    generation: int = 1
    taken_over: bool = False
    loss_accepted: bool = False
    has_backups: bool = False


class WakeUp(msgspec.Struct, frozen=True, order=True):
    """A call of `on_wake` that the actor has asked for with `wake_after`."""

    at: float  # on the instance's clock
    insists: bool  # it runs even while there is no room for output


class RunningContext:
    """Implements `Context`, and collects what the callbacks send and request.

    A callback may only send at its own logical time or later, or at one that the actor holds. Anything earlier is
    refused, since someone downstream may already have been told that it is complete.
    """

    def __init__(
        self,
        graph: Graph,
        instance: InstanceId,
        outputs: tuple[str, ...],
        state: State,
        notifications: PendingNotifications,
        names: RunNames,
        clock: Clock,
        worker: Worker,
        host: HostServices,
    ) -> None:
        self.name, self.instance = instance
        self.instances = graph.actors[self.name].instances
        self.state = state
        self.resumed = False
        self.durable, self.scratch_directory, self.forwarder = host.durable, host.directory, host.forwarder
        self.has_signing_keys, self.local_run, self.labels = host.has_signing_keys, host.local_run, host.labels
        self.generation, self.has_backups = host.generation, host.has_backups
        self.taken_over, self.loss_accepted = host.taken_over, host.taken_over and host.loss_accepted
        self.started_at = names.origin
        self.now, self.wall, self.wait_for = clock.now, clock.wall, worker.wait_for
        self.full = False
        self.allowance = self.room = math.inf
        self.held_watermark = AFTER_ALL
        self.start_background = worker.start_background
        self.on_error: str = graph.actors[self.name].on_error
        self.rejected = 0
        self.input_digests: InputDigests = {}
        self.timed = any(edge.timed for edge in graph.edges_into(self.name).values())
        self.tag: Tag | None = None
        # The rest is not part of `Context`.
        self.names, self.clock, self.worker = names, clock, worker
        self.needs_files = False  # its code has asked for `directory`, in this start or an earlier one
        self.has_timers = False  # see `timers`
        self.muted = False  # ignore what is sent or requested, since it was committed before a restart
        self.stops_early = False
        self.read_at = math.inf  # when a source read the oldest records of this turn
        self.frontier: list[LogicalTime] = []  # the earliest logical times at which records may still arrive
        self.epochs_by_input: dict[str, int] = {}  # the same for each of several inputs, outside loops
        self.held: LogicalTime | None = None
        self.is_being_rescaled = False
        self.output_epoch: int | None = None  # outside loops, the earliest epoch that consumers still take to be open
        self.sends: list[Send] = []
        self.later_input: list[tuple[str, RecordBatch]] = []  # see `take_later`
        self.copy_sends = True  # so that the actor may go on changing what it has sent
        self.edges_out: Sequence[Edge] = list(graph.edges_from(self.name).values())
        self.read_outputs = {edge.output for edge in self.edges_out}  # fused steps add those that they read
        self.wake_ups: list[WakeUp] = []  # a heap
        self.counters: dict[str, int | float] = {}
        self.problems = Problems(self.name, {})
        self._outputs = outputs
        self.notifications = notifications
        self._first = first_tag(graph.dimensions, len(graph.actors[self.name].loops))
        self._first = self._first.with_(epoch=graph.actors[self.name].first_epoch)
        self._checked = self._first  # the last tag that was found to be complete and valid

    @property
    def directory(self) -> Path | None:
        self.needs_files |= self.scratch_directory is not None
        return self.scratch_directory

    @cached_property
    def timers(self) -> Timers:
        """`Firing` assigns this, if the actor can have timers."""
        if self._first.loops:
            raise GraphError("a timer cannot be set in a loop; move this step before the loop or after it")
        raise GraphError("it used its timers, but defines neither on_timer nor on_due")

    def resume(self, held: LogicalTime | None, counters: dict[str, Any], losses: Losses, digests: InputDigests) -> None:
        """Continue from what the last commit stored."""
        self.held, self.counters, self.input_digests, self.resumed = held, counters, digests, True
        self.problems = Problems(self.name, losses)

    def prepare_restart(self) -> None:
        """Make the actor's next start look like one after a crash."""
        self.resumed = True
        self.wake_ups.clear()

    def begin_turn(self, allowance: float, output_epoch: int | None, *, full: bool) -> None:
        self.allowance, self.output_epoch, self.full, self.read_at = allowance, output_epoch, full, math.inf

    def first_tag(self) -> Tag:
        return self._first

    def send_by(self, port: str, records: Iterable[Any], tag: Tag | None = None) -> None:
        if port not in self._outputs:
            raise GraphError(f"actor {self.name!r} has no output {port!r}; {nearest(str(port), self._outputs)}")
        if type(records) is not list and (isinstance(records, str | bytes | dict) or is_table(records)):
            raise RecordError(f"send_by takes a list of records; put this {type(records).__name__} in one")
        if tag is None and (tag := self.tag) is None:
            raise GraphError(f"actor {self.name!r} sent from a callback without a tag; give send_by one that it holds")
        tag = self._allowed(tag, "send to")
        if not self.muted and (rows := list(records)):
            self.sends.append((port, RecordBatch(all_detached(rows) if self.copy_sends else rows, tag), tag))

    def send_batch(self, port: str, batch: RecordBatch) -> None:
        tag = self._allowed(batch.tag, "send to")
        if not self.muted and batch:
            self.sends.append((port, batch if tag is batch.tag else batch.with_tag(tag), tag))

    def take_later(self, port: str, batch: RecordBatch) -> None:
        tag = self._allowed(batch.tag, "take records later at")
        if not self.muted and batch:
            self.later_input.append((port, batch if tag is batch.tag else batch.with_tag(tag)))

    def announce_splits(self, news: SplitNews, tag: Tag) -> None:
        self.sends.append((SPLITS, news, self._allowed(tag, "send to")))

    def notify_at(self, tag: Tag) -> None:
        self._request(tag, _COMPLETE)

    def notify_when_first(self, tag: Tag) -> None:
        self._request(tag, _FIRST)

    def set_timer(self, key: Any, at: float | datetime, name: str, clock: ClockName) -> None:
        if not self.muted:
            self.timers.set_checked(key, at, name, clock, self.tag)

    def cancel_timer(self, key: Any, name: str) -> None:
        if not self.muted:
            self.timers.cancel(key, name)

    def is_first(self, tag: Tag) -> bool:
        time = tag.epoch, tag.loops
        return is_due(time, _FIRST, self.frontier) and not self.notifications.has_before(time)

    def has_had_all(self, port: str, tag: Tag) -> bool:
        return self.epochs_by_input.get(port, 0) > tag.epoch

    def hold(self, tag: Tag | None) -> None:
        if not self.muted:
            self.held = None if tag is None else self._allowed(tag, "hold").time

    def wake_after(self, seconds: float, *, insist: bool = False) -> None:
        heapq.heappush(self.wake_ups, WakeUp(self.now() + seconds, insist))

    def stop_early(self) -> None:
        self.stops_early = True

    def forget_due_wake_ups(self) -> None:
        """Forget all that are due, since they share one call of `on_wake`."""
        now = self.now()
        while self.wake_ups and self.wake_ups[0].at <= now:
            heapq.heappop(self.wake_ups)

    def count(self, counter: str, amount: int = 1) -> None:
        if not isinstance(counter, str):
            raise RecordError(f"a counter's name is text, not {type(counter).__name__}; give str({counter!r})")
        if not isinstance(amount, (int, Real)) or not math.isfinite(amount):
            raise RecordError(f"the counter {counter!r} can only rise by a finite number, not by {amount!r}")
        if counter not in ("dropped", "skipped"):
            self.add_to_counter(str(counter), int(amount) if isinstance(amount, (int, Integral)) else float(amount))
        elif amount:
            self.count_loss(counter, self.name, "", int(amount))

    def count_loss(self, kind: str, step: str, cause: str, records: int = 1) -> None:
        self.add_to_counter(kind, records)
        self.problems.add_loss(kind, step, records, cause)

    def report_problem(self, kind: str, message: str) -> None:
        self.problems.report(str(kind), str(message))

    def clear_problem(self, kind: str) -> None:
        self.problems.clear(kind)

    def reject(self, record: Any, error: BaseException, tag: Tag | None = None) -> None:
        if self.on_error == "fail":
            raise error
        self.rejected += 1
        times = [time for time in (self.held, *self.frontier) if time is not None]
        times += [] if self.output_epoch is None else [(self.output_epoch, ())]
        if tag is not None:
            tag = self._allowed(tag, "divert a record to")
        tag = tag or self.tag or (Tag(*times[0], self._first.dimensions) if times else None)
        diverted = self.on_error == "divert" and tag is not None and not self.full
        described = self.bad_record(self.name, record, error, ERRORS if diverted else None)
        if diverted and tag is not None:
            self.sends.append((ERRORS, RecordBatch([described], tag), tag))

    def bad_record(self, step: str, record: Any, error: BaseException, errors: str | None) -> dict[str, Any]:
        """Count a bad record, and return its description for the output `errors`. With None it is skipped."""
        cause = str(error) if isinstance(error, IceFlowError) else f"{type(error).__name__}: {error}"
        cause = cause.removesuffix(f", {OR_SKIP}")
        if errors is None:
            self.count_loss("skipped", step, cause)
            return {}
        self.count("diverted")
        if errors not in self.read_outputs:
            self.problems.add_loss("skipped", step, 1, f"nothing reads its `errors`; {cause}")
        try:
            encode_records([record])
        except RecordError:  # between fused steps, any object may pass for a record
            record = f"{record!r:.1000}"
        return {"step": step, "record": detached(record), "error": redact_known(cause)}

    def add_to_counter(self, counter: str, amount: Any) -> None:
        self.counters[counter] = self.counters.get(counter, 0) + amount

    def _request(self, tag: Tag, when: NotificationKind) -> None:
        tag = self._allowed(tag, "ask for a notification at")
        if not self.muted:
            self.notifications.request(tag, when)

    def _allowed(self, tag: Tag, action: str) -> Tag:
        """Return the tag, completed, if the running callback may use it. `action` is for the error message."""
        if tag is (running := self.tag) and tag is not None:
            return tag
        if tag is not self._checked:
            tag = self._checked = self._completed(tag)
        if running is not None and running.epoch <= tag.epoch and running.loops <= tag.loops:
            return tag
        time, held = (tag.epoch, tag.loops), self.held
        if not (held and at_or_before(held, time)):
            current = running and running.time
            right = current or held
            limit = f"is before {_words(right)}, which it is at" if right else "it holds no right to"
            remedy = "keep it open with context.hold(tag) in the callback that gets the tag"
            remedy = "use the running callback's tag, which is context.tag" if current else remedy
            raise GraphError(f"actor {self.name!r} tried to {action} {_words(time)}, a time that {limit}; {remedy}")
        return tag

    def _completed(self, tag: Tag) -> Tag:
        """Check a tag that was made by hand, such as `Tag(3)`, and add the loop counters and dimensions."""
        first = self._first
        if not isinstance(tag, Tag):
            raise RecordError(f"a tag is an ice.Tag, not {type(tag).__name__}; use the callback's, or tag.with_(...)")
        if type(tag.loops) is not tuple or len(tag.loops) != len(first.loops):
            if tag.loops and len(tag.loops) != len(first.loops):
                raise RecordError(f"actor {self.name!r} is in {len(first.loops)} loops; this tag has {len(tag.loops)}")
            tag = Tag(tag.epoch, tuple(tag.loops) or first.loops, tag.dimensions)
        checked = self._checked
        for n in () if tag.epoch is checked.epoch and tag.loops is checked.loops else (tag.epoch, *tag.loops):
            if type(n) is not int or not 0 <= n <= MAX_EPOCH:
                raise RecordError(f"an epoch or a loop counter is an int from 0 to {MAX_EPOCH}; got {_words(tag.time)}")
        if tag.dimensions is checked.dimensions:
            return tag
        if type(tag.dimensions) is tuple and len(tag.dimensions) == len(first.dimensions):
            for (name, value), (declared, _) in zip(tag.dimensions, first.dimensions, strict=True):
                if name != declared:
                    break
                check_value(name, value)
            else:
                return tag
        return Tag(tag.epoch, tag.loops, first.with_(**dict(tag.dimensions)).dimensions)  # type: ignore[arg-type]


def _words(time: LogicalTime) -> str:
    return f"epoch {time[0]!r}" + (f", loop counters {time[1]}" if time[1] else "")
