"""How the values of a window become its result, and the fused steps before and after a window."""

from collections.abc import Callable, Iterable
from itertools import product, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import IMMUTABLE, detached
from iceflow.model.errors import RecordError
from iceflow.operators.calls import blocking
from iceflow.operators.joins.sides import LEFT, RIGHT
from iceflow.runtime.actors.actor import Context

_LISTED_MATCHES = 1024  # a few matches are quicker to list than to take from an iterator


class Reducer(NamedTuple):
    """Makes an *accumulator* of a window's values. Each function may change its arguments, and return one of them."""

    first: Callable[[Any], Any]  # from a value
    add: Callable[[Any, Any], Any]  # from an accumulator and a value
    merge: Callable[[Any, Any], Any]  # from two accumulators


NO_ACCUMULATOR = Reducer(lambda value: None, lambda accumulator, value: None, lambda ours, theirs: None)


class BadValue(Exception):
    """The `add` of a fold has failed, and the step's `on_error` is to decide. The user's error is the only argument."""


class Reduce(NamedTuple):
    """The argument of `reduce`."""

    fn: Callable[[Any, Any], Any]

    def reducer(self, context: Context) -> Reducer:
        fn = blocking(self.fn, context.wait_for)
        return Reducer(lambda value: value, fn, fn)


class Fold(NamedTuple):
    """The arguments of `fold`."""

    initial: Any
    add: Callable[[Any, Any], Any]
    merge: Callable[[Any, Any], Any]

    def first(self, value: Any) -> Any:
        return self.checked("add", self.add(detached(self.initial), value))

    def reducer(self, context: Context) -> Reducer:
        add = blocking(self.add, context.wait_for)
        fold = self._replace(add=add if context.on_error == "fail" else _raising_bad_value(add))
        merge = blocking(self.merge, context.wait_for)
        return Reducer(fold.first, fold.add, lambda ours, theirs: self.checked("merge", merge(ours, theirs)))

    def checked(self, function: str, accumulator: Any) -> Any:
        """Return the accumulator, unless it is None because a function has changed it in place and not returned it."""
        if accumulator is None and type(self.initial) not in IMMUTABLE:
            raise RecordError(f"`{function}` of fold gave None; return the accumulator, even if it changed in place")
        return accumulator


def _raising_bad_value(add: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def guarded(accumulator: Any, value: Any) -> Any:
        try:
            return add(accumulator, value)
        except Exception as error:
            raise BadValue(error) from None

    return guarded


def with_times(mark: int | None, pairs: RecordBatch) -> RecordBatch:
    """Turn `(key, value)` into `(key, (time, value))`. With a `mark`, the value becomes `(mark, value)`."""
    keys, values = pairs.keys(), map(itemgetter(1), pairs.rows)
    events = zip(pairs.times or (), values if mark is None else zip(repeat(mark), values), strict=True)
    return RecordBatch(list(zip(keys, events, strict=True)), pairs.tag)


def join_matches(outer: tuple[str, ...], result: tuple[Any, list[tuple[int, Any]]]) -> Iterable[Any]:
    """Pair each left value of one key and window with each right value. Those on the left have the mark 0."""
    key_and_window, values = result
    sides: tuple[list[Any], list[Any]] = ([], [])
    lefts, rights = sides
    for side, value in values:
        sides[side].append(value)
    if not lefts:
        return [(key_and_window, (None, right)) for right in rights] if RIGHT in outer else []
    if not rights:
        return [(key_and_window, (left, None)) for left in lefts] if LEFT in outer else []
    if len(lefts) * len(rights) > _LISTED_MATCHES:
        return zip(repeat(key_and_window), product(lefts, rights))
    return [(key_and_window, match) for match in product(lefts, rights)]
