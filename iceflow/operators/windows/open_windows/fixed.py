"""Fixed windows. Each has one dict of state for all its keys, so a record costs one look-up, and a window one drop."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import filterfalse, repeat
from operator import itemgetter
from typing import Any, TypeAlias

from iceflow.codec.copying import detached
from iceflow.codec.keys.groups import split_by_key
from iceflow.model.tags import Tag
from iceflow.model.times import LateTime, to_seconds
from iceflow.operators.windows.functions import NO_ACCUMULATOR, Reducer
from iceflow.operators.windows.open_windows.base import CLOSED_AT_ONCE, Closed, OpenWindows, Record, Result
from iceflow.operators.windows.open_windows.values import Event, in_order
from iceflow.operators.windows.shapes import Span, WindowAssigner
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.state.actor_state import State
from iceflow.state.containers import StateDict
from iceflow.state.containers.values import any_mutable
from iceflow.state.moves import OWN_CELLS

# The names of the state. Each has a cell for a window, under the window's end.
ACCUMULATORS, _EPOCHS, _ARRIVALS = OWN_CELLS + "accumulators", OWN_CELLS + "epochs", OWN_CELLS + "arrivals"

Moved: TypeAlias = tuple[Any, int, int, Any]  # a key, and the end, the epoch and the accumulator of one of its windows

_MOVED_AT_ONCE = 2048  # keys, and the events in one `Moved`
_MISSING: Any = object()
_KEY = itemgetter(0)


class FixedWindows(OpenWindows):
    """`ACCUMULATORS` maps a window's keys to their accumulators, and `_EPOCHS` to their epochs unless those are 0."""

    def __init__(self, state: State, scope: Tag, holds: HeldEpochs, assigner: WindowAssigner, reducer: Reducer) -> None:
        self._state, self._scope, self._holds, self._assigner, self._reducer = state, scope, holds, assigner, reducer
        self._ends: list[int] = sorted(state.keys(ACCUMULATORS, scope))  # a heap
        self._windows = {end: state.as_dict(ACCUMULATORS, key=end, tag=scope) for end in self._ends}
        self._epochs = {end: state.as_dict(_EPOCHS, key=end, tag=scope) for end in state.keys(_EPOCHS, scope)}
        # What is left of the first window once it is due: keys and their accumulators, the next one last.
        self._closing: tuple[list[Any], list[Any]] = ([], [])
        for end, window in self._windows.items():
            self._count_holds(self._epochs_of(end, window), 1)

    def add(self, records: list[Record], spans: list[Span], epoch: int) -> None:
        for end, group in _by_end(records, spans):
            window = self._window(end)
            if epoch:
                self._add_with_epoch(end, window, group, epoch)
            else:
                keys_before = len(window)
                self._add(end, window, group)
                self._holds[0] += len(window) - keys_before

    def still_open(self, key: Any, span: Span, time: LateTime, closed_until: int) -> Span | None:
        return span if span[1] > time.watermark else None

    def next_end(self) -> int | None:
        return self._ends[0] if self._ends else None

    def close(self, watermark: int) -> Closed:
        closed = Closed([], [], [])
        while self._ends and self._ends[0] <= watermark and len(closed.rows) < CLOSED_AT_ONCE:
            self._close_some_keys(self._ends[0], closed)
        return closed

    def mark_of(self, key: Any, span: Span) -> Any:
        return span

    def may_be_running(self, key: Any, marks: list[Any]) -> bool:
        return any(key in self._windows.get(end, ()) for _, end in reversed(marks))

    def running(self, key: Any, marks: Collection[Any]) -> Iterator[Result]:
        for start, end in sorted(marks):
            if key in self._windows.get(end, ()):
                (result,) = self._results([self._settled(end).peek(key)])
                yield start, end, detached(result)

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Moved]]]:
        """Remove the keys that leave in a rescale, a few at a time. They go on holding their epochs."""
        for end in list(self._windows):
            keys = list(window := self._settled(end))
            for at in range(0, len(keys), _MOVED_AT_ONCE):
                some = [(key, None) for key in keys[at : at + _MOVED_AT_ONCE]]
                yield {
                    owner: self._take_for_move(end, window, list(map(_KEY, part)))
                    for owner, part in enumerate(split_by_key(some, owners, max(own_index, *owners) + 1))
                    if part and owner != own_index
                }

    def put_in(self, key: Any, end: int, epoch: int, accumulator: Any) -> None:
        """Add what `take_out` has given. Its epoch is counted only at the next start."""
        self._window(end).put(key, accumulator)
        if epoch:
            self._epochs_to_change(end).put(key, epoch)

    # What gathering differs in

    def _add(self, end: int, window: StateDict, records: list[Record]) -> None:
        put, peek, (first, add, _), missing = window.put, dict.get.__get__(window), self._reducer, _MISSING
        for key, (_, value) in records:
            put(key, first(value) if (so_far := peek(key, missing)) is missing else add(so_far, value))

    def _settled(self, end: int) -> StateDict:
        """Return a window's accumulators, with all its values in them."""
        return self._windows[end]

    def _for_closing(self, end: int) -> dict[Any, Any]:
        """Like `_settled`, but the dict need not be state."""
        return self._windows[end]

    def _drop(self, end: int) -> None:
        del self._windows[end]
        self._state.drop(ACCUMULATORS, key=end, tag=self._scope)
        if self._epochs.pop(end, None) is not None:
            self._state.drop(_EPOCHS, key=end, tag=self._scope)

    def _results(self, accumulators: Iterable[Any]) -> Iterable[Any]:
        return accumulators

    def _pieces(self, accumulator: Any) -> Iterable[Any]:
        """Divide an accumulator for a move."""
        return [accumulator]

    # The rest

    def _window(self, end: int) -> StateDict:
        if end not in self._windows:
            self._windows[end] = self._state.as_dict(ACCUMULATORS, key=end, tag=self._scope)
            heappush(self._ends, end)
        return self._windows[end]

    def _epochs_to_change(self, end: int) -> StateDict:
        if end not in self._epochs:
            self._epochs[end] = self._state.as_dict(_EPOCHS, key=end, tag=self._scope)
        return self._epochs[end]

    def _add_with_epoch(self, end: int, window: StateDict, records: list[Record], epoch: int) -> None:
        epochs, holds = self._epochs_to_change(end), self._holds
        keys = [key for key in dict.fromkeys(map(_KEY, records)) if epochs.get(key, 0) < epoch]
        keys_before = len(window)
        self._add(end, window, records)
        holds[0] += len(window) - keys_before
        for key in keys:
            holds[epochs.get(key, 0)] -= 1
            epochs.put(key, epoch)
        holds[epoch] += len(keys)

    def _epochs_of(self, end: int, keys: Collection[Any]) -> list[int]:
        return list(map(epochs.get, keys, repeat(0))) if (epochs := self._epochs.get(end)) else [0] * len(keys)

    def _count_holds(self, epochs: list[int], sign: int) -> None:
        holds = self._holds
        if not any(epochs):
            holds[0] += sign * len(epochs)
        else:
            for epoch in epochs:
                holds[epoch] += sign

    def _close_some_keys(self, end: int, closed: Closed) -> None:
        if not self._closing[0]:
            window = self._for_closing(end)
            self._closing = (list(window)[::-1], list(dict.values(window))[::-1])
        keys_left, accumulators_left = self._closing
        keys, accumulators = keys_left[: -CLOSED_AT_ONCE - 1 : -1], accumulators_left[: -CLOSED_AT_ONCE - 1 : -1]
        del keys_left[-CLOSED_AT_ONCE:], accumulators_left[-CLOSED_AT_ONCE:]
        epochs = self._epochs_of(end, keys)
        if keys_left:
            self._windows[end].take(keys)
        else:
            self._drop(heappop(self._ends))
        self._count_holds(epochs, -1)
        bounds = (to_seconds(self._assigner.panes_of([end - 1])[0]), to_seconds(end))
        closed.rows.extend(zip(zip(keys, repeat(bounds)), self._results(accumulators), strict=True))
        closed.times.extend(repeat(end - 1, len(keys)))
        closed.epochs.extend(epochs)

    def _take_for_move(self, end: int, window: StateDict, keys: list[Any]) -> list[Moved]:
        epochs: dict[Any, int] = self._epochs.get(end, {})
        taken = [(key, epochs.pop(key, 0), accumulator) for key, accumulator in window.take(keys)]
        return [(key, end, epoch, piece) for key, epoch, accumulator in taken for piece in self._pieces(accumulator)]


class GatheringFixedWindows(FixedWindows):
    """An accumulator is a list of events, or None for none.

    Records wait in their window's list of `_ARRIVALS`, which a commit only appends to. They are *settled* into the
    accumulators only for early results, for a rescale, and when the window closes.
    """

    def __init__(self, state: State, scope: Tag, holds: HeldEpochs, assigner: WindowAssigner) -> None:
        super().__init__(state, scope, holds, assigner, NO_ACCUMULATOR)
        self._arrivals = {end: state.as_list(_ARRIVALS, key=end, tag=scope) for end in state.keys(_ARRIVALS, scope)}

    def put_in(self, key: Any, end: int, epoch: int, accumulator: Any) -> None:
        """A key's events may come in several pieces."""
        super().put_in(key, end, epoch, self._window(end).peek(key))
        if accumulator:
            self._add(end, self._windows[end], list(zip(repeat(key), accumulator)))

    def _add(self, end: int, window: StateDict, records: list[Record]) -> None:
        window.update(dict.fromkeys(filterfalse(window.__contains__, map(_KEY, records))))
        if end not in self._arrivals:
            self._arrivals[end] = self._state.as_list(_ARRIVALS, key=end, tag=self._scope)
        self._arrivals[end].extend(records)

    def _settled(self, end: int) -> StateDict:
        if end in self._arrivals:
            self._windows[end].update(self._with_arrivals(end))
            self._drop_arrivals(end)
        return self._windows[end]

    def _for_closing(self, end: int) -> dict[Any, Any]:
        """Closing may take several commits. The arrivals stay stored meanwhile, unless a later step may change them."""
        if end not in self._arrivals or any_mutable([event[1] for _, event in self._arrivals[end].peek_items()]):
            return self._settled(end)
        return dict(self._windows[end].peek_items()) | self._with_arrivals(end)

    def _drop(self, end: int) -> None:
        super()._drop(end)
        self._drop_arrivals(end)

    def _with_arrivals(self, end: int) -> dict[Any, list[Event]]:
        """Return all the events of each key that has arrivals, and has not been closed."""
        window = self._windows[end]
        events: defaultdict[Any, list[Event]] = defaultdict(list)
        for key, event in self._arrivals[end].peek_items():
            events[key].append(event)
        peek = dict.get.__get__(window)
        return {key: earlier + new if (earlier := peek(key)) else new for key, new in events.items() if key in window}

    def _drop_arrivals(self, end: int) -> None:
        if self._arrivals.pop(end, None) is not None:
            self._state.drop(_ARRIVALS, key=end, tag=self._scope)

    def _results(self, accumulators: Iterable[Any]) -> Iterable[Any]:
        return [[events[0][1]] if len(events) == 1 else in_order(events) for events in accumulators]

    def _pieces(self, accumulator: Any) -> Iterable[Any]:
        if not accumulator:
            return [None]
        return [accumulator[at : at + _MOVED_AT_ONCE] for at in range(0, len(accumulator), _MOVED_AT_ONCE)]


def _by_end(records: list[Record], spans: list[Span]) -> Iterable[tuple[int, list[Record]]]:
    """Group records by the ends of their windows."""
    if spans and spans[0] == spans[-1] and spans.count(spans[0]) == len(spans):
        return [(spans[0][1], records)]
    groups: defaultdict[int, list[Record]] = defaultdict(list)
    for record, (_, end) in zip(records, spans, strict=True):
        groups[end].append(record)
    return groups.items()
