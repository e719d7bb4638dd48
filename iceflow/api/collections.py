"""`Collection`: incremental computation on a multiset that changes from epoch to epoch, as in differential dataflow."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from iceflow.api.flow import TSet, point_of
from iceflow.compile.points import FlowPoint
from iceflow.compile.steps.collections import CollectionPoint, FixedPointLoop, map_batch
from iceflow.compile.steps.stateless import add_function
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.collections.changes import (
    Changes,
    counted,
    filtered,
    flat_mapped,
    mapped,
    negated,
    present,
    reduced,
    validated,
)

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")


class Collection(Generic[T]):
    """A multiset that changes over time, like a dynamic table in Flink.

    It is made from a TSet of `(record, diff)` changes, where `diff` is the number of copies added, or removed if it is
    negative. Its contents in an epoch are the sum of all changes up to that epoch. Write the computation for the whole
    multiset: each step passes on only the changes to its result.

    Functions must be plain `def` and deterministic, because a removal is worked out by calling them again. Records must
    be usable as keys, except between `map`, `flat_map` and `filter`. Steps take the same options as those of a `TSet`.
    """

    def __init__(self, changes: TSet[tuple[T, int]]) -> None:
        if not isinstance(changes, TSet):
            raise GraphError(f"a Collection is made of a TSet of (record, diff), not of {type(changes).__name__}")
        self._flow = changes.flow
        self._changes = CollectionPoint(map_batch(point_of(changes), validated, role="select"))

    def changes(self, **options: Unpack[StepOptions]) -> TSet[tuple[T, int]]:
        """Return the changelog: when an epoch is complete, one `(record, diff)` for each record that it changed."""
        if self._changes.loop is not None:
            raise GraphError("changes() cannot be taken inside a loop; return the collection from the body")
        return TSet(self._flow, self._changes.consolidate(options))

    def map(self, fn: Callable[[T], U], **options: Unpack[StepOptions]) -> "Collection[U]":
        """Replace each record by `fn(record)`."""
        _check_plain("map", fn)
        return self._stateless(partial(mapped, fn), options)

    def flat_map(self, fn: Callable[[T], Iterable[U]], **options: Unpack[StepOptions]) -> "Collection[U]":
        """Replace each record by all those in `fn(record)`."""
        _check_plain("flat_map", fn)
        return self._stateless(partial(flat_mapped, fn), options)

    def filter(self, fn: Callable[[T], object], **options: Unpack[StepOptions]) -> "Collection[T]":
        """Keep the records for which `fn(record)` is true."""
        _check_plain("filter", fn)
        return self._stateless(partial(filtered, fn), options)

    def negate(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        """Change the sign of each multiplicity, so that `a.concat(b.negate())` subtracts `b` from `a`."""
        return self._stateless(negated, options)

    def concat(self, *others: "Collection[T]", **options: Unpack[StepOptions]) -> "Collection[T]":
        """Return the union with `others`, in which the multiplicities of equal records add up."""
        return self._at(self._changes.concat([_changes_of("concat", other) for other in others], options))

    def consolidate(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        """Return the same collection with each time's changes added up, so that those which cancel go no further."""
        return self._at(self._changes.consolidate(options), is_summed=True)

    def join(
        self: "Collection[tuple[K, V]]", other: "Collection[tuple[K, U]]", **options: Unpack[StepOptions]
    ) -> "Collection[tuple[K, tuple[V, U]]]":
        """Give `(key, (left, right))` for each two pairs with equal keys. Their multiplicities multiply.

        Both sides are kept in durable state, so a change to either updates the result.
        """
        return self._at(self._changes.join(_changes_of("join", other), options))

    def reduce(
        self: "Collection[tuple[K, V]]", fn: Callable[[K, dict[V, int]], Iterable[U]], **options: Unpack[StepOptions]
    ) -> "Collection[tuple[K, U]]":
        """Give `(key, output)` for each output in `fn(key, values)`, which is called again when the values change.

        `values` maps each of the key's values whose multiplicity is positive to that multiplicity. It is never empty.
        """
        _check_plain("reduce", fn)
        return self._at(self._changes.reduce(partial(reduced, fn), options), is_summed=True)

    def distinct(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        """Keep one copy of each record whose multiplicity is positive."""
        return self._at(self._changes.tally("distinct", present, options), is_summed=True)

    def count(self, **options: Unpack[StepOptions]) -> "Collection[tuple[T, int]]":
        """Give `(record, multiplicity)` for each record whose multiplicity is not 0."""
        return self._at(self._changes.tally("count", counted, options), is_summed=True)

    def iterate(
        self, body: "Callable[[CollectionLoop, Collection[T]], Collection[T]]", **options: Unpack[StepOptions]
    ) -> "Collection[T]":
        """Apply `body(loop, collection)` to its own result until nothing changes, and return that fixed point.

        Later changes to the inputs, removals included, update it. A body that never settles runs for ever, so most
        bodies need a `distinct` or a `reduce`. Use `loop.enter` for other collections from outside the loop.
        """
        _check_plain("iterate", body)

        def add_body(loop: FixedPointLoop, variable: CollectionPoint) -> CollectionPoint:
            result = body(CollectionLoop(loop, self._wrap), self._wrap(variable))
            return _changes_of("the end of iterate's body", result)

        return self._at(self._changes.iterate(add_body, options))

    def __iceflow_changes__(self) -> CollectionPoint:
        return self._changes

    def _wrap(self, changes: CollectionPoint) -> "Collection[Any]":
        made: Collection[Any] = copy.copy(self)
        made._changes = changes
        return made

    def _at(self, point: FlowPoint, *, is_summed: bool = False) -> "Collection[Any]":
        return self._wrap(CollectionPoint(point, self._changes.loop, is_summed))

    def _stateless(self, step: Callable[[Changes], Changes], options: StepOptions) -> "Collection[Any]":
        return self._at(add_function(self._changes.usable(), "map_batch", step, options))


class CollectionLoop:
    """The first argument of the body of `Collection.iterate`."""

    def __init__(self, loop: FixedPointLoop, wrap: Callable[[CollectionPoint], Collection[Any]]) -> None:
        self._loop, self._wrap = loop, wrap

    def enter(self, collection: Collection[T], *, at: Callable[[T], int] | None = None) -> Collection[T]:
        """Bring in a collection from outside the loop. It has the same contents in every round.

        With `at`, each record is there only from the round `at(record)` on. That saves work if the records that come
        first make the later ones pointless. If the loop iterates on this very collection, it starts from the records of
        round 0 alone.
        """
        if at is not None:
            _check_plain("`at` of loop.enter", at)
        return self._wrap(self._loop.enter(_changes_of("loop.enter", collection), at))


def _changes_of(step: str, collection: Collection[Any]) -> CollectionPoint:
    if not isinstance(collection, Collection):
        raise GraphError(f"{step} takes a Collection, not {type(collection).__name__}")
    return collection.__iceflow_changes__()


def _check_plain(step: str, fn: object) -> None:
    check_function(step, fn)
    if is_async(fn):
        raise GraphError(f"{step} of a collection takes a plain def; await in a step of the TSet that it is made of")
