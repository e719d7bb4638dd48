"""`Timers`: the timers and deferred records of one instance. All times here are microseconds since 1970."""

from collections.abc import Callable, Generator, Iterable
from datetime import timedelta
from itertools import chain
from typing import Any, TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import GraphError, RecordError
from iceflow.model.graph import ActorSpec
from iceflow.model.tags import Tag
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, event_time
from iceflow.runtime.timers.deferred import DeferredRecords
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.runtime.timers.names import TimerNames
from iceflow.runtime.timers.queue import Dimensions, TimerQueue
from iceflow.state.actor_state import State

# These two stand in for an input's name, in which there is never a dot. They are also the names of the stored tables.
EVENT_TIMER, WALL_TIMER = "iceflow.event-timers", "iceflow.wall-timers"
_DEFERRED_RUNS, _DEFERRED_MOVING = "iceflow.deferred-runs", "iceflow.deferred"

# What has come due: `(input, key, value, time, tag)` for a deferred record, and `(clock, key, name, at, tag)` for a
# timer, where the clock is `EVENT_TIMER` or `WALL_TIMER`.
Due: TypeAlias = tuple[str, Any, Any, int, Tag]
DuePortion: TypeAlias = Generator[Due, None, None]

# While event time cannot move on, timers may set this many more, and this many for each that was pending.
_CHAINED, _CHAINED_EACH = 100_000, 100
_PLAIN_KEYS = (str, int, bytes)


class Timers:
    """Durable timers, each known by a record key and a name, and records that wait for their turn in event time.

    An event timer is due once the watermark has passed its time, and so after all the records of that time. Until it
    has fired, it holds back the instance's watermark and keeps the epoch of its tag open. If the epochs only say when
    records arrived, no epoch is kept open for long: what comes due then has the current one, as wall timers always do.
    """

    EVENT, WALL = EVENT_TIMER, WALL_TIMER
    AT_THE_END = AFTER_ALL - 1  # an event timer for this time fires when the input ends, even one without event times

    def __init__(self, state: State, spec: ActorSpec, dimensions: Dimensions, *, timed: bool) -> None:
        """`dimensions` are the flow's defaults, for the timers that were set without a tag."""
        self.watermark = BEFORE_ALL  # of the input
        # The event time for the results of what came due last. It is that of the record or the timer, unless the timer
        # was set for the past or is a wall timer.
        self.now = BEFORE_ALL
        self._state, self._spec, self._dimensions, self._timed = state, spec, dimensions, timed
        self.keeps_epochs = not spec.has_live_epochs  # false if epochs only say when records arrived
        # These are told the keys of records that are deferred, and of those that have come due.
        self.on_keys_deferred: Callable[[Iterable[Any]], None] | None = None
        self.on_keys_due: Callable[[Iterable[Any]], None] | None = None
        self._is_firing = False  # an event timer's callback is running
        self._chain_time, self._chained_left = BEFORE_ALL, 0  # see `_count_chained_timer`
        self.load()

    def set(self, key: Any, at: int, name: str = "", tag: Tag | None = None) -> None:
        """Set or replace a timer in event time. Give the `tag` of its results, or None if it will send nothing."""
        timer_id = (key, name)
        if tag is None:
            self._event.set(timer_id, (at, None, None))
        else:
            self._event.set(timer_id, (at, tag.epoch if self.keeps_epochs else None, tag.dimensions or None))
        if self._names is not None and name not in self._names.common:
            self._names.add(key, name)
        if self._wall.table and timer_id in self._wall.table:
            self._wall.remove(timer_id)

    def set_on_clock(self, key: Any, at: int, name: str = "", tag: Tag | None = None) -> None:
        """Set or replace a timer on the wall clock. It keeps only the dimensions of `tag`."""
        timer_id = (key, name)
        self._wall.set(timer_id, (at, None, (tag and tag.dimensions) or None))
        if self._names is not None and name not in self._names.common:
            self._names.add(key, name)
        if self._event.table and timer_id in self._event.table:
            self._event.remove(timer_id)

    def checked_time(self, at: Any, name: str, clock: str, expires: bool = False) -> int:
        """Check the arguments that a user has given to a `set_timer`, and return `at` in microseconds.

        If the key `expires`, that ends any chain of its timers.
        """
        if type(name) is not str:
            raise RecordError(f"a timer's name is text, not {type(name).__name__}; give str({name!r})")
        if isinstance(at, timedelta):
            raise GraphError("`at` of set_timer is a moment, not a length of time; add it to one, as in ctx.time + 30")
        time = event_time(at)
        if clock == "event":
            if not self._timed:
                raise _no_event_time()
            if self._is_firing:
                has_ended = self.watermark == AFTER_ALL and not (expires or self._deferred.count)
                if has_ended or time <= self.now:
                    self._count_chained_timer(has_ended=has_ended)
        elif clock != "wall":
            raise GraphError(f'`clock` of set_timer is "event" or "wall", not {clock!r}')
        return time

    def time_of(self, key: Any, name: str = "") -> int | None:
        """Return the time for which a timer is set, on either clock, or None if there is no such timer."""
        timer_id = (key, name)
        timer = self._event.get(timer_id) or self._wall.get(timer_id)
        return None if timer is None else timer[0]

    def next_in_event_time(self) -> int:
        """Return the time of the first event timer, or `AFTER_ALL`."""
        return self._event.earliest()

    def names_of(self, key: Any) -> list[str]:
        """Return the names of the key's timers, on either clock."""
        return [name for name in self._possible_names(key) if self.time_of(key, name) is not None]

    def cancel(self, key: Any, name: str = "") -> None:
        timer_id = (key, name)
        if timer_id in self._event.table:
            self._event.remove(timer_id)
        elif timer_id in self._wall.table:
            self._wall.remove(timer_id)
        if self._names is not None and name not in self._names.common:
            self._names.discard(key, name)

    def cancel_all(self, key: Any) -> None:
        for name in self._possible_names(key):
            self.cancel(key, name)

    def defer(self, port: str, pairs: RecordBatch) -> None:
        """Keep `(key, value)` pairs, none of which is late, until all earlier records and timers have come due.

        Records of one time come in the order of the actor's `inputs`, and before the timers of that time. Those of the
        first input are due as soon as the watermark reaches their time, and the others when it has passed.
        An input without event times has its earliest open epoch as its watermark, so give epochs as the times.
        """
        if not pairs.rows:
            return
        if pairs.times is None:
            raise GraphError("it deferred records that have no event time; call with_time(...) before this step")
        if self.on_keys_deferred is not None:
            self.on_keys_deferred(pair[0] for pair in pairs.rows)
        self._deferred.add(self._spec.inputs.index(port), pairs, pairs.tag.epoch if self.keeps_epochs else None)

    # The rest is for the engine.

    def set_checked(self, key: Any, at: Any, name: str, clock: str, tag: Tag | None) -> None:
        """Set a timer from the arguments of `Actor.set_timer`."""
        if type(key) not in _PLAIN_KEYS:
            check_keys((key,))
        (self.set if clock == "event" else self.set_on_clock)(key, self.checked_time(at, name, clock), name, tag)

    def load(self) -> None:
        """Order what the state holds. Call it again when keys have come or gone."""
        holds = self._holds = HeldEpochs()
        self._event = TimerQueue(self._state.by_subkey(EVENT_TIMER), holds)
        self._wall = TimerQueue(self._state.by_subkey(WALL_TIMER), holds)
        runs, moving = self._state.as_dict(_DEFERRED_RUNS), self._state.by_subkey(_DEFERRED_MOVING)
        self._deferred = DeferredRecords(runs, moving, holds)
        self._names: TimerNames | None = None  # made when it is first needed, which for most actors is never

    def end_turn(self) -> None:
        if not self._timed and self._event.any_before(self.AT_THE_END):
            raise _no_event_time()
        self._deferred.end_turn()
        self._event.tidy()
        self._wall.tidy()
        self._holds.tidy()

    def store_by_key(self) -> None:
        """Turn all pending work into keyed state. Call it before keys leave, and `resume_after_move` afterwards."""
        self._deferred.store_by_key()

    def resume_after_move(self) -> None:
        self._deferred.resume_after_move()

    def deferred_in_turn(self) -> int:
        return self._deferred.added_in_turn

    def count_on_clock(self) -> int:
        return len(self._wall.table)

    def held_epoch(self) -> int | None:
        return self._holds.earliest()

    def held_watermark(self) -> int:
        """Return an event time that no result of pending work will be before. Only the input's watermark is beyond."""
        first_timer = self._event.not_before if self._event.any_before(self.watermark) else self.watermark
        return max(self.now, min(first_timer, self._deferred.earliest()))

    def next_on_clock(self) -> int:
        """Return the time of the first wall timer, or `AFTER_ALL`."""
        return self._wall.earliest()

    def any_due(self) -> bool:
        """Whether a deferred record or an event timer is due."""
        return self._event.any_before(self.watermark) or self._deferred.any_due(self.watermark)

    def take_due(self, most: int, epoch: int, deadline: float, clock: Callable[[], float]) -> DuePortion:
        """Remove and yield up to `most` deferred records and event timers, in order, until `clock()` passes `deadline`.

        Each is chosen only when it is asked for, so timers that are set or cancelled meanwhile count. `epoch` is the
        current one. Close the generator before any other method of the engine's is called.
        """
        timers, watermark, ports = self._event, self.watermark, self._spec.inputs
        records = self._deferred.next_due(watermark, most)
        offered = len(records)
        tag = Tag(epoch, (), self._dimensions)
        tag_held: int | None = None
        tag_dimensions: Dimensions | None = None
        try:
            for _ in range(most):
                bound = records[-1][0] if records else watermark
                if timers.not_before < bound and (fired := timers.pop_before(bound)):
                    (key, value), (time, held, dimensions) = fired
                    port, self._is_firing = EVENT_TIMER, True
                    if self._names is not None and value not in self._names.common:
                        self._names.discard(key, value)
                elif records:
                    time, index, _, (key, value), held, dimensions = records.pop()
                    port, self._is_firing = ports[index], False
                else:
                    return
                if time > self.now:
                    self.now = time
                if held != tag_held or dimensions != tag_dimensions:
                    tag_held, tag_dimensions = held, dimensions
                    tag = Tag(epoch if held is None else held, (), dimensions or self._dimensions)
                yield port, key, value, time, tag
                if clock() > deadline:
                    return
        finally:
            self._is_firing = False
            taken = self._deferred.remove(offered - len(records))
            if self.on_keys_due is not None:
                self.on_keys_due(record[3][0] for record in taken)

    def take_due_on_clock(
        self, most: int, epoch: int, wall: int, deadline: float, clock: Callable[[], float]
    ) -> DuePortion:
        """Like `take_due`, for the wall timers that are set for `wall` or earlier."""
        plain = Tag(epoch, (), self._dimensions)
        for _ in range(most):
            if (fired := self._wall.pop_before(wall + 1)) is None:
                return
            (key, name), (at, _, dimensions) = fired
            if self._names is not None and name not in self._names.common:
                self._names.discard(key, name)
            yield WALL_TIMER, key, name, at, Tag(epoch, (), dimensions) if dimensions else plain
            if clock() > deadline:
                return

    def _possible_names(self, key: Any) -> Iterable[str]:
        if self._names is None:
            self._names = TimerNames(chain(self._event.table, self._wall.table))
        return self._names.of(key)

    def _count_chained_timer(self, *, has_ended: bool) -> None:
        """Fail if timers go on setting timers after the input has ended, or for their own time, as that never ends."""
        if (time := AFTER_ALL if has_ended else self.now) != self._chain_time:
            self._chain_time, self._chained_left = time, _CHAINED + _CHAINED_EACH * len(self._event.table)
        self._chained_left -= 1
        if self._chained_left >= 0:
            return
        if has_ended:
            raise GraphError(
                "its input has ended, but its timers keep setting new timers, so it would never finish. Give process a "
                "`ttl`; or keep the time of a key's last value in its state, and set no timer long after that"
            )
        raise GraphError("its timers keep setting timers for their own time or the past, so time would never move on")


def _no_event_time() -> GraphError:
    return GraphError(
        "it set a timer in event time, and its records have none; call with_time(...) before this step, or give "
        'set_timer clock="wall"'
    )
