"""`Collection`: a multiset that changes from epoch to epoch, and steps whose results follow it."""

import copy
import operator
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from types import CoroutineType
from typing import Any, Generic, TypeVar, Unpack

from iceflow.api import keyed
from iceflow.api.tset import TSet
from iceflow.codec.keys.groups import keys_of
from iceflow.model.errors import GraphError, RecordError
from iceflow.model.options import StepOptions
from iceflow.operators.calls import check_function, is_async
from iceflow.operators.collections.actors import CollectionJoin, CollectionReduce, LoopVariable, check_records
from iceflow.operators.functions import several_records
from iceflow.runtime.actors.actor import Actor

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")

_Changes = list[tuple[Any, int]]
_PARCEL = 1024  # changes that enter a loop travel in records of this many


class Collection(Generic[T]):
    """The sum of a TSet's `(record, diff)` changes, up to each epoch. Steps pass on only what changes.

    Functions must give equal results for equal arguments: a removal is worked out by calling them again.
    """

    def __init__(self, changes: TSet[tuple[T, int]]) -> None:
        if not isinstance(changes, TSet):
            raise GraphError(f"a Collection is made of a TSet of (record, diff), not of {type(changes).__name__}")
        self._tset: TSet[Any] = changes.map_batch(_checked)
        self._loop: CollectionLoop | None = None

    def changes(self, **options: Unpack[StepOptions]) -> TSet[tuple[T, int]]:
        """For each epoch, once it is complete, one `(record, diff)` for each record whose multiplicity it changed."""
        if self._loop is not None:
            raise GraphError("changes() cannot be taken inside a loop; return the collection from the body")
        return self.consolidate(**options)._tset

    def map(self, fn: Callable[[T], U], **options: Unpack[StepOptions]) -> "Collection[U]":
        _check_plain("map", fn)
        return self._stateless(lambda batch: [(fn(record), diff) for record, diff in batch], options)

    def flat_map(self, fn: Callable[[T], Iterable[U]], **options: Unpack[StepOptions]) -> "Collection[U]":
        _check_plain("flat_map", fn)

        def expand(batch: _Changes) -> _Changes:
            return [(made, diff) for record, diff in batch for made in several_records("flat_map", fn(record))]

        return self._stateless(expand, options)

    def filter(self, fn: Callable[[T], object], **options: Unpack[StepOptions]) -> "Collection[T]":
        _check_plain("filter", fn)
        return self._stateless(lambda batch: [change for change in batch if _is_true(fn(change[0]))], options)

    def negate(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        return self._stateless(lambda batch: [(record, -diff) for record, diff in batch], options)

    def concat(self, *others: "Collection[T]", **options: Unpack[StepOptions]) -> "Collection[T]":
        """Multiplicities add up."""
        return self._of(self._open.merge(*(self._partner("concat", other) for other in others), **options))

    def consolidate(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        """The same collection, with the changes of each time added up, and those that cancel left out."""
        sums = keyed.reduce(self._open.map_batch(_of_keys), operator.add, options, any_epochs=True)
        return self._of(sums.filter(operator.itemgetter(1)))

    def join(
        self: "Collection[tuple[K, V]]", other: "Collection[tuple[K, U]]", **options: Unpack[StepOptions]
    ) -> "Collection[tuple[K, tuple[V, U]]]":
        """`(key, (ours, theirs))` for equal keys. Multiplicities multiply."""
        left = self._open.map_batch(lambda batch: [(k, (v, diff, True)) for (k, v), diff in _of_pairs(batch)])
        right = self._partner("join", other).map_batch(
            lambda batch: [(k, (v, diff, False)) for (k, v), diff in _of_pairs(batch)]
        )
        return self._keyed(left.merge(right), CollectionJoin(self._depth), options)

    def reduce(
        self: "Collection[tuple[K, V]]", fn: Callable[[K, dict[V, int]], Iterable[U]], **options: Unpack[StepOptions]
    ) -> "Collection[tuple[K, U]]":
        """`(key, output)` for each output of `fn(key, values)`.

        `values` has the key's values whose multiplicity is positive, each with that multiplicity, and is never empty.
        """
        _check_plain("reduce", fn)

        def logic(key: Any, values: dict[Any, int]) -> dict[Any, int]:
            if min(values.values()) < 0:
                values = {value: count for value, count in values.items() if count > 0}
            return _counted(key, fn(key, values)) if values else {}

        pairs = self._open.map_batch(lambda batch: [(k, (v, diff)) for (k, v), diff in _of_pairs(batch)])
        return self._keyed(pairs, CollectionReduce(self._depth, "reduce", logic), options)

    def distinct(self, **options: Unpack[StepOptions]) -> "Collection[T]":
        """Once, each record whose multiplicity is positive."""
        actor = CollectionReduce(self._depth, "distinct", lambda record, n: {record: 1} if n[None] > 0 else {})
        return self._keyed(self._open.map_batch(_by_record), actor, options)

    def count(self, **options: Unpack[StepOptions]) -> "Collection[tuple[T, int]]":
        """`(record, multiplicity)` for each record whose multiplicity is not 0."""
        actor = CollectionReduce(self._depth, "count", lambda record, n: {(record, n[None]): 1})
        return self._keyed(self._open.map_batch(_by_record), actor, options)

    def iterate(
        self, body: "Callable[[CollectionLoop, Collection[T]], Collection[T]]", **options: Unpack[StepOptions]
    ) -> "Collection[T]":
        """What is left when `body(loop, collection)`, applied to its own result again and again, changes nothing."""
        _check_plain("iterate", body)
        flow = self._open.flow

        def wire(_: object, nothing: TSet[Any]) -> tuple[TSet[Any], TSet[Any]]:
            name = flow.actor(LoopVariable(self._depth + 1), **_like(self._tset, options))
            loop = CollectionLoop(self, name)
            loop._feed(self._tset.map_batch(_of_keys).keyed_partition(), "start")
            loop._feed(nothing, "entering")  # an input must be connected, even if the body enters nothing
            variable = self._of(flow.output(f"{name}.out"))
            variable._loop = loop
            result = variable._partner("the end of iterate's body", body(loop, variable))
            flow.connect(result.map_batch(_of_keys), f"{name}.result", link="keyed_partition", feedback=True)
            loop._ended = True
            return nothing, variable._tset

        # The TSet's loop only gives the actors their counter. The changes go round by `LoopVariable`'s feedback edge.
        return self._of(self._tset.map_batch(lambda batch: list[Any]()).iterate(wire, instances=1))

    @property
    def _open(self) -> TSet[Any]:
        if self._loop is not None and self._loop._ended:
            raise GraphError("this collection belongs to a loop whose body has ended; use what iterate returned")
        return self._tset

    @property
    def _depth(self) -> int:
        return 0 if self._loop is None else self._loop._start._depth + 1

    def _of(self, tset: TSet[Any]) -> "Collection[Any]":
        made = copy.copy(self)
        made._tset = tset
        return made

    def _partner(self, step: str, other: "Collection[Any]") -> TSet[Any]:
        if not isinstance(other, Collection):
            raise GraphError(f"{step} takes a Collection, not {type(other).__name__}")
        if other._loop is not self._loop:
            raise GraphError(
                f"{step} needs collections of the same loop; bring one from outside in with loop.enter(...)"
            )
        return other._open

    def _stateless(self, step: Callable[[_Changes], _Changes], options: StepOptions) -> "Collection[Any]":
        return self._of(self._open.map_batch(step, **options))

    def _keyed(self, pairs: TSet[Any], actor: Actor, options: StepOptions) -> "Collection[Any]":
        return self._of(pairs.keyed_partition().apply(actor, **_like(pairs, options)))


class CollectionLoop:
    """What the body of `Collection.iterate` is given."""

    def __init__(self, start: Collection[Any], variable: str) -> None:
        self._start, self._variable, self._flow = start, variable, start._tset.flow
        self._entrants = 0
        self._ended = False

    def enter(self, collection: Collection[T]) -> Collection[T]:
        """A collection from outside the loop, which is the same in every round."""
        if not isinstance(collection, Collection):
            raise GraphError(f"loop.enter takes a Collection, not {type(collection).__name__}")
        outer = self._start._loop
        if collection._loop is not outer:
            if outer is None or self._ended:
                raise GraphError("loop.enter takes a collection from outside the loop; this one is inside a body")
            collection = outer.enter(collection)
        number = self._entrants = self._entrants + 1
        self._feed(collection._open.map_batch(lambda batch: [(number, batch)], _PARCEL), "entering")
        parcels = self._flow.output(f"{self._variable}.entered")
        entered = collection._of(parcels.flat_map(lambda parcel: parcel[1] if parcel[0] == number else ()))
        entered._loop = self
        return entered

    def _feed(self, tset: TSet[Any], port: str) -> None:
        """`direct` only lets the signal be made where the changes are, whatever link they take."""
        self._flow.connect(tset, f"{self._variable}.{port}")
        self._flow.connect(tset.direct().map_batch(lambda batch: [None]), f"{self._variable}.epochs", link="broadcast")


def _like(tset: TSet[Any], options: StepOptions) -> StepOptions:
    """An actor has one instance by default, but a step has as many as its input."""
    return options | {"instances": tset.instances} if options.get("instances") is None else options


def _check_plain(step: str, fn: object) -> None:
    check_function(step, fn)
    if is_async(fn):
        raise GraphError(f"{step} of a collection takes a plain def; await in a step of the TSet that it is made of")


def _is_true(result: object) -> bool:
    if type(result) is CoroutineType:
        result.close()
        raise RecordError("filter of a collection cannot await; await in a step of the TSet that it is made of")
    return bool(result)


def _checked(batch: list[Any]) -> _Changes:
    for change in batch:
        if not isinstance(change, tuple | list) or len(change) != 2 or type(change[1]) is not int:
            raise RecordError(
                f"a Collection is made of (record, diff), where diff is an int such as 1 or -1, "
                f"not of {reprlib.repr(change)}"
            )
    return [(record, diff) for record, diff in batch if diff]


def _of_keys(batch: _Changes) -> _Changes:
    check_records([record for record, _ in batch])
    return batch


def _of_pairs(batch: _Changes) -> _Changes:
    records = [record for record, _ in batch]
    check_records(records)
    try:
        keys_of(records)
    except RecordError:
        odd = next(record for record in records if not isinstance(record, tuple) or len(record) != 2)
        raise RecordError(f"join and reduce take (key, value) pairs, not {reprlib.repr(odd)}; map to pairs") from None
    return batch


def _by_record(batch: _Changes) -> list[Any]:
    return [(record, (None, diff)) for record, diff in _of_keys(batch)]


def _counted(key: Any, outputs: Iterable[Any]) -> dict[Any, int]:
    if isinstance(outputs, str | bytes) or not hasattr(outputs, "__iter__"):
        raise RecordError(f"reduce's function returns a list of outputs; put this {type(outputs).__name__} in one")
    records = [(key, output) for output in outputs]
    try:
        return {records[0]: 1} if len(records) == 1 else dict(Counter(records))
    except TypeError:
        check_records(records)  # says it better
        raise
