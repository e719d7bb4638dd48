"""The history of changes that the operators on collections keep, like a trace in differential dataflow.

A change has a time, which is an epoch and one round for each enclosing loop. Times are in the product order: a
collection at some time is the sum of the changes whose epoch and whose every round are at or before that time's.

An operator starts an epoch only when all earlier epochs are complete. No future time can then tell those epochs apart,
so their changes are added together and whatever cancels out is gone. Rounds are kept apart, which lets a removal undo
what the record once led to.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import Any, TypeAlias

from iceflow.model.errors import GraphError
from iceflow.model.tags import Tag
from iceflow.operators.collections.log import CHUNK_CHANGES, Columns, Diffs, LoggedChanges, Rounds, add_diffs
from iceflow.state.actor_state import State

# The diffs of one key in one round. Most keys have a single value, and a tuple of that item is half as large as a dict.
Values: TypeAlias = Diffs | tuple[tuple[Any, int], ...]


def check_depth(tag: Tag, depth: int) -> None:
    if len(tag.loops) != depth:
        raise GraphError(
            "a collection cannot be part of a TSet's loop or of a cycle of actors; loop with Collection.iterate"
        )


@lru_cache(maxsize=4096)
def upper_bound(a: Rounds, b: Rounds) -> Rounds:
    """Return the earliest time that is at or after both. It equals `b` exactly when `a` is at or before `b`."""
    return tuple(map(max, a, b))


def minimal(times: Iterable[Rounds]) -> list[Rounds]:
    """Return the times that have no other time before them."""
    kept: list[Rounds] = []
    for time in sorted(times):
        if all(upper_bound(earlier, time) != time for earlier in kept):
            kept.append(time)
    return kept


class CollectionHistory(LoggedChanges):
    """The changes to each key's values, by round. It keeps no zero and no key without values."""

    def __init__(self, state: State, name: str, tag: Tag) -> None:
        self._layers: dict[Rounds, dict[Any, Values]] = {}  # then by key; outside loops there is only the layer ()
        self._rounds_of: dict[Any, tuple[Rounds, ...]] = {}  # in a loop, the layers that have each key
        super().__init__(state, name, tag)

    def __bool__(self) -> bool:
        return bool(self._layers)

    def add(self, rounds: Rounds, keys: list[Any], values: list[Any], diffs: list[int]) -> None:
        """No diff may be 0."""
        if keys:
            self._add(rounds, keys, values, diffs)

    def add_records(self, rounds: Rounds, records: list[Any]) -> None:
        """Add changes that have the form `(key, (value, diff, ...))`."""
        keys = [key for key, _ in records]
        self.add(rounds, keys, [rest[0] for _, rest in records], [rest[1] for _, rest in records])

    def at(self, key: Any, now: Rounds, later: set[Rounds]) -> Diffs:
        """Return a new dict of a key's values at `now`, and add to `later` the times when they may change."""
        if not now:
            return dict(self._layers[now].get(key, ())) if self._layers else {}
        values: Diffs = {}
        for rounds in self._rounds_of.get(key, ()):
            if (time := upper_bound(rounds, now)) != now:
                later.add(time)
            elif values:
                add_diffs(values, _items(self._layers[rounds][key]))
            else:
                values.update(self._layers[rounds][key])
        return values

    def matches(self, pairs: list[Any]) -> list[tuple[Rounds, list[Any], list[Values]]]:
        """Look up the keys of these pairs. For each round, return the pairs that may match, and what each key has."""
        if () in self._layers:
            layer = self._layers[()]
            return [((), pairs, [layer.get(key, ()) for key, _ in pairs])]
        by_round: defaultdict[Rounds, list[Any]] = defaultdict(list)
        for pair in pairs if self._layers else ():
            for rounds in self._rounds_of.get(pair[0], ()):
                by_round[rounds].append(pair)
        return [(rounds, some, [self._layers[rounds][key] for key, _ in some]) for rounds, some in by_round.items()]

    def _apply(self, rounds: Rounds, *columns: list[Any]) -> None:
        layer, rounds_of, only_these = self._layers.setdefault(rounds, {}), self._rounds_of, (rounds,)
        find = layer.get
        for key, value, diff in zip(*columns, strict=True):
            if (values := find(key)) is None:
                layer[key] = ((value, diff),)
                if rounds:
                    rounds_of[key] = rounds_of.get(key, ()) + only_these
                continue
            if isinstance(values, tuple):
                values = layer[key] = dict(values)
            if value not in values:
                values[value] = diff
                continue
            if total := values[value] + diff:
                values[value] = total
            else:
                del values[value]
            if len(values) == 1:
                layer[key] = tuple(values.items())
            elif not values:
                del layer[key]
                if rounds and (others := tuple(other for other in rounds_of.pop(key) if other != rounds)):
                    rounds_of[key] = others
        if not layer:
            del self._layers[rounds]

    def _count_entries(self) -> int:
        return sum(sum(map(len, layer.values())) for layer in self._layers.values())

    def _entries(self) -> Iterator[tuple[Rounds, Columns]]:
        for rounds, layer in self._layers.items():
            keys = chain.from_iterable(map(repeat, layer, map(len, layer.values())))
            items = chain.from_iterable(map(_items, layer.values()))
            while part := list(islice(items, CHUNK_CHANGES)):
                yield rounds, (list(islice(keys, len(part))), [value for value, _ in part], [diff for _, diff in part])


def _items(values: Values) -> Iterable[tuple[Any, int]]:
    return values if isinstance(values, tuple) else values.items()
