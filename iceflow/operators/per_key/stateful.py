"""`stateful`: a function with one state for each key, which may expire."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, repeat
from operator import itemgetter, length_hint, sub
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import IMMUTABLE, detached
from iceflow.model.errors import RecordError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.model.times import SECOND, LateTime, to_seconds
from iceflow.operators.calls import blocking, is_one_record
from iceflow.operators.per_key.ordering import WAITING, InEpochOrder
from iceflow.operators.per_key.states import DROP, UNUSED, KeyStates
from iceflow.runtime.actors.actor import EventTimeUse
from iceflow.runtime.actors.inspected import NO_STATE
from iceflow.runtime.timers.service import Due

_key_of = itemgetter(0)


@stored_as("Stateful")
class Stateful(InEpochOrder):
    """Calls `fn(state, value)` with one state for each key, in order of logical time and not of event time.

    With a `ttl`, a key's timer says the last moment of its state. A value finds the state if its own time is not after
    that. The timer only frees the state when no such value can come any more, so its firing changes no result.
    """

    step = "stateful"
    supports_on_error = True

    def __init__(self, fn: Callable[[Any, Any], Any], initial: Any, ttl: int | None) -> None:
        self._fn, self._initial, self._ttl = fn, initial, ttl

    def use_of_event_time(self) -> EventTimeUse:
        return "none" if self._ttl is None else "optional"

    def stored_options(self) -> Mapping[str, object]:
        return {} if self._ttl is None else {"ttl": to_seconds(self._ttl)}

    def on_start(self) -> None:
        self._call = blocking(self._fn, self.context.wait_for)
        self._states = KeyStates(self.state.by_key("state"))
        # Records that wait for their epoch are behind the watermark, and may need a state whose timer has fired.
        self._counts_waiting = self._ttl is not None and self.context.timed
        self._waiting: Counter[Any] = Counter()  # how many records each key has waiting
        if self._counts_waiting:
            for tag in self.state.tags(WAITING):
                self._waiting.update(map(_key_of, self.state.as_rows(WAITING, tag=tag).peek_items()))

    def before_commit(self) -> None:
        self._states.store()

    def keep_waiting(self, pairs: RecordBatch) -> None:
        super().keep_waiting(pairs)
        if self._counts_waiting:
            self._waiting.update(map(_key_of, pairs.rows))

    def take_waiting(self, tag: Tag) -> RecordBatch:
        pairs, waiting = super().take_waiting(tag), self._waiting
        if self._counts_waiting:
            for key, count in Counter(map(_key_of, pairs.rows)).items():
                if (left := waiting.pop(key, 0) - count) > 0:
                    waiting[key] = left
        return pairs

    def on_due(self, due: Iterator[Due]) -> None:
        for _, key, _, last_moment, _ in due:
            if key in self._waiting:
                self.state.by_key("overdue")[key] = last_moment
            else:
                self._states.used[key] = DROP

    def apply(self, pairs: RecordBatch) -> int:
        used, fn, ttl = self._states.used, self._call, self._ttl
        if self._counts_waiting:
            self._restore_timers(pairs)
        if ttl is not None:
            timers = self.context.timers
            set_timer, moments = timers.set if self.context.timed else timers.set_on_clock, self._moments(pairs)
        results: list[tuple[Any, Any]] = []
        ends = []  # where each record's outputs end in `results`, if they need event times
        rows, is_timed, most_results = iter(pairs.rows), pairs.is_timed, self.most_results
        for key, value in rows:
            if (state := used.get(key, UNUSED)) is UNUSED:
                state = self._states.fetch(key)
            if ttl is not None:
                time, last_moment = next(moments), timers.time_of(key)
                # A late value counts as having come at the watermark that it is behind, by when state may be freed.
                if last_moment is not None and (time.watermark if type(time) is LateTime else time) > last_moment:
                    state = used[key] = DROP
                    timers.cancel(key)
                    last_moment = None
            try:
                result = fn(detached(self._initial) if state is DROP else state, value)
                if type(result) is tuple and len(result) == 2 and type(result[1]) is list:
                    state, outputs = result
                    for output in outputs:  # one may be part of the state, which the next call is free to change
                        results.append((key, output if type(output) in IMMUTABLE else detached(output)))
                else:
                    state, outputs = _state_and_outputs(result)
                    results += zip(repeat(key), outputs)
            except Exception as error:
                self.context.reject((key, value), error)
            else:
                used[key] = state
                if ttl is not None:
                    if state is DROP:
                        timers.cancel(key)
                    elif last_moment is None or time + ttl - 1 > last_moment:
                        set_timer(key, time + ttl - 1)
            if is_timed:
                ends.append(len(results))
            if len(results) >= most_results:
                self.fit_portions(results)
                break
        times = pairs.times and list(chain.from_iterable(map(repeat, pairs.times, map(sub, ends, [0, *ends]))))
        self.context.send_batch("out", RecordBatch(results, pairs.tag, times))
        return len(pairs.rows) - length_hint(rows)

    def show_key(self, key: Any) -> Any:
        return self.state.by_key("state").peek(key, NO_STATE)

    def _moments(self, pairs: RecordBatch) -> Iterator[int]:
        """Yield each pair's event time, or else what the clock says when it is asked for."""
        wall = self.context.wall
        return iter(pairs.times or ()) if self.context.timed else (round(wall() * SECOND) for _ in pairs.rows)

    def _restore_timers(self, pairs: RecordBatch) -> None:
        """Set those timers of these keys again that fired while they had records waiting."""
        overdue = self.state.by_key("overdue")
        for key, _ in pairs.rows if overdue else ():
            if key in overdue:
                self.context.timers.set(key, overdue.pop(key))


def _state_and_outputs(result: Any) -> tuple[Any, list[Any]]:
    """Check a function's result, and list its outputs. A generator may yet fail, or change what it has yielded."""
    try:
        state, outputs = result
        outputs = None if is_one_record(outputs) else iter(outputs)
    except (TypeError, ValueError):
        outputs = None
    if outputs is not None:
        return state, [output if type(output) in IMMUTABLE else detached(output) for output in outputs]
    raise RecordError(
        f"the function of stateful must return (state, outputs), with the outputs in a list, not {reprlib.repr(result)}"
    )
