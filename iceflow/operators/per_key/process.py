"""`process`: two functions, for a key's values and for its timers, and the `KeyContext` that they are given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import repeat
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol, TypeVar

from iceflow.codec.copying import IMMUTABLE, detached
from iceflow.codec.digests import digest_of
from iceflow.model.errors import GraphError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.model.times import SECOND, to_seconds
from iceflow.operators.functions import several_records
from iceflow.operators.per_key.ordering import InTimeOrder, PairsInOrder
from iceflow.operators.per_key.states import DROP, UNUSED, KeyStates
from iceflow.runtime.actors.actor import ClockName, Context
from iceflow.runtime.actors.inspected import NO_STATE
from iceflow.runtime.timers.service import Due, Timers

K = TypeVar("K", covariant=True)

_EXPIRY = "\U0010ffff"  # the name of the timer for `ttl`; it sorts last, so the key's other timers of its time fire
_UNCHANGED: Any = object()
_UNREAD: Any = None  # stands for the clock's time, which is read only if a function asks for it


class KeyContext(Protocol[K]):
    """The first argument of the functions of `process`: one key's state and timers, for the length of one call.

    Its changes take effect when the function has returned. So a call that fails leaves the timers as they were, and
    also the state, unless it has changed that in place.
    """

    state: Any  # durable, and at first a copy of `initial`; assign to it, or change it in place

    @property
    def key(self) -> K: ...

    @property
    def time(self) -> float:
        """The time of the value or the timer, in Unix seconds. A value without an event time has that of the clock."""

    def clear(self) -> None:
        """Forget the key's state, and cancel all its timers."""

    def set_timer(self, at: float | datetime, name: str = "", clock: ClockName = "event") -> None:
        """Have `on_timer(ctx, name)` called at the time `at`, in Unix seconds. This replaces the timer of that name."""

    def cancel_timer(self, name: str = "") -> None:
        """Remove the key's timer of that name, if it has one."""


class RunningKeyContext:
    """Implements `KeyContext`, and collects what a function changes. One object serves many calls in turn."""

    # A function that assigns to any other attribute gets an error, since that would not be kept.
    __slots__ = (
        "_expires",
        "_initial",
        "_states",
        "_timers",
        "_wall",
        "is_cleared",
        "is_copy",
        "key",
        "micros",
        "new",
        "timer_changes",
    )

    def __init__(
        self, states: KeyStates, initial: Any, timers: Timers | None, wall: Callable[[], float], *, expires: bool
    ) -> None:
        """`timers` is None if the step has no `on_timer`, and `expires` says whether it has a `ttl`."""
        self._states, self._initial, self._timers, self._expires = states, initial, timers, expires
        self._wall = wall
        self.key: Any = None
        self.micros = 0
        self.new = _UNCHANGED  # or a state that is not the stored one, which notes changes in place by itself
        self.is_copy = False  # that is a copy of `initial`, which the function may have left as it was
        self.is_cleared = False
        self.timer_changes: list[tuple[str, int, ClockName | None]] = []  # the clock None cancels

    @property
    def time(self) -> float:
        if self.micros is _UNREAD:
            self.micros = round(self._wall() * SECOND)
        return to_seconds(self.micros)

    @property
    def state(self) -> Any:
        if self.new is _UNCHANGED:
            if (state := self._states.used.get(self.key, UNUSED)) is UNUSED:
                state = self._states.fetch(self.key)
            if state is not DROP and not self.is_cleared:
                return state
            self.new, self.is_copy = detached(self._initial), True
        return self.new

    @state.setter
    def state(self, state: Any) -> None:
        if state is DROP:
            self.new, self.is_copy = detached(self._initial), True
        else:
            self.new, self.is_copy = state, False

    def clear(self) -> None:
        self.new, self.is_cleared = _UNCHANGED, True
        self.timer_changes.clear()

    def set_timer(self, at: float | datetime, name: str = "", clock: ClockName = "event") -> None:
        if self._timers is None:
            raise GraphError("its function has set a timer, but there is none to call for it; give process `on_timer`")
        self.timer_changes.append((name, self._timers.checked_time(at, name, clock, self._expires), clock))

    def cancel_timer(self, name: str = "") -> None:
        if self._timers is not None and type(name) is str:
            self.timer_changes.append((name, 0, None))


@stored_as("Process")
class KeyedProcess(InTimeOrder):
    """A key's state is stored only once it is not `initial`, and its expiry only if it has a state or a timer."""

    step = "process"
    supports_on_error = True

    def __init__(
        self, on_value: Callable[..., Any], on_timer: Callable[..., Any] | None, initial: Any, ttl: int | None
    ) -> None:
        self._on_value, self._on_timer, self._initial, self._ttl = on_value, on_timer, initial, ttl
        self._has_timers = on_timer is not None or ttl is not None

    def stored_options(self) -> Mapping[str, object]:
        return {} if self._ttl is None else {"ttl": to_seconds(self._ttl)}

    def on_start(self) -> None:
        self._states = KeyStates(self.state.by_key("state"))
        self._initial_digest = None if type(self._initial) in IMMUTABLE else digest_of(self._initial)
        if self._has_timers:  # in a loop it has none, and may not ask for them
            self._timers = self.context.timers
            self._set_expiry = self._timers.set if self.context.timed else self._timers.set_on_clock

    def before_commit(self) -> None:
        super().before_commit()
        self._states.store()

    def clock_times(self) -> Iterator[int]:
        return repeat(_UNREAD) if self._ttl is None else super().clock_times()

    def on_due(self, due: Iterator[Due]) -> None:
        results, ttl = PairsInOrder(), self._ttl
        timers = None if self._on_timer is None else self._timers
        ctx = RunningKeyContext(self._states, self._initial, timers, self.context.wall, expires=ttl is not None)
        rows, times, timer_changes = results.rows, results.times, ctx.timer_changes
        used, initial, most_results, expires = self._states.used, self._initial, self.most_results, None
        digest = self._initial_digest
        for port, key, value, time, tag in due:
            if port == "in":
                fn, result_time = self._on_value, time
                if ttl is not None:
                    if (expires := self._timers.time_of(key, _EXPIRY)) is not None and expires <= time:
                        self._forget(key)
                    expires = time + ttl
            elif value == _EXPIRY:
                self._forget(key)
                continue
            elif self._on_timer is None:  # the run has resumed with a flow that has dropped it
                continue
            else:
                fn, result_time = self._on_timer, self._timers.now
                if ttl is not None:
                    expires = self._timers.time_of(key, _EXPIRY)
            ctx.key, ctx.micros, ctx.new, ctx.is_cleared = key, time, _UNCHANGED, False
            try:
                outputs = fn(ctx, value)
                if outputs is not None and type(outputs) is not list:
                    outputs = _listed(outputs, self.context)
            except GraphError:
                raise
            except Exception as error:
                timer_changes.clear()
                self.context.reject((key, value), error, tag)
                continue
            if ctx.is_cleared:
                self._forget(key)
            if (state := ctx.new) is not _UNCHANGED:
                is_initial = state is initial if digest is None else ctx.is_copy and digest_of(state) == digest
                used[key] = DROP if is_initial else state
            if timer_changes:
                self._change_timers(ctx, tag)
            if expires is not None and (key in self._states or self._timers.names_of(key)):
                self._set_expiry(key, expires, _EXPIRY)
            if outputs:
                if tag is not results.tag:
                    results.turn_to(tag)
                for output in outputs:  # one may be part of the state, which may yet change
                    rows.append((key, output if type(output) in IMMUTABLE else detached(output)))
                    times.append(result_time)
                if len(rows) >= most_results:
                    self.fit_portions(rows)
                    break
        for batch in results.batches():
            self.send_batch("out", batch)

    def show_key(self, key: Any) -> Any:
        return self.state.by_key("state").peek(key, NO_STATE)

    def _change_timers(self, ctx: RunningKeyContext, tag: Tag) -> None:
        key, timers = ctx.key, self._timers
        for name, at, clock in ctx.timer_changes:
            if clock == "event":
                timers.set(key, at, name, tag)
            elif clock == "wall":
                timers.set_on_clock(key, at, name, tag)
            else:
                timers.cancel(key, name)
        ctx.timer_changes.clear()

    def _forget(self, key: Any) -> None:
        self._states.used[key] = DROP
        if self._has_timers:
            self._timers.cancel_all(key)


def _listed(outputs: Any, context: Context) -> Iterable[Any]:
    """Return the outputs in a function's result. A generator may go on to change what it has yielded."""
    if type(outputs) is GeneratorType:
        return [output if type(output) in IMMUTABLE else detached(output) for output in outputs]
    if type(outputs) is CoroutineType:
        return () if (result := context.wait_for(outputs)) is None else _listed(result, context)
    if type(outputs) is AsyncGeneratorType:
        return context.wait_for(_awaited_one_by_one(outputs))
    return list(several_records("process", outputs))


async def _awaited_one_by_one(outputs: Any) -> list[Any]:
    return [detached(output) async for output in outputs]
