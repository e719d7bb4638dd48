"""The history of changes that the operators on collections keep, like a trace in differential dataflow.

A change has a time, which is an epoch and one round for each enclosing loop. Times are in the product order: a
collection at some time is the sum of the changes whose epoch and whose every round are at or before that time's.

An operator starts an epoch only when all earlier epochs are complete. No future time can then tell those epochs apart,
so their changes are added together and whatever cancels out is gone. Rounds are kept apart, which lets a removal undo
what the record once led to.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from iceflow.model.tags import Tag
from iceflow.state.actor_state import State

Rounds: TypeAlias = tuple[int, ...]  # one counter for each enclosing loop
Diffs: TypeAlias = dict[Any, int]  # for each value, the change in its multiplicity

_SMALL = 64  # a key with more values in one round gets a container for them, so that commits write only changes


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


class CollectionHistory:
    """The changes to each key's values, by round, for the dimensions of `tag`. It keeps no zero and no empty entry."""

    def __init__(self, state: State, name: str, tag: Tag) -> None:
        self._state, self._large, self._tag = state, f"large {name}", Tag(dimensions=tag.dimensions)
        self._keys = state.by_key(name, tag=self._tag)  # key -> rounds -> diffs, or None if they have a container

    def of(self, key: Any) -> Iterator[tuple[Rounds, Diffs]]:
        for rounds, diffs in self._keys.peek(key, {}).items():
            yield rounds, diffs or self._container(key, rounds)

    def add(self, key: Any, rounds: Rounds, changes: Iterable[tuple[Any, int]]) -> None:
        by_round = self._keys.peek(key, {})
        small = by_round.get(rounds, {})
        diffs = self._container(key, rounds) if small is None else small
        _add(diffs, changes)
        if not diffs:
            by_round.pop(rounds, None)
        elif small is not None and len(small) <= _SMALL:
            by_round[rounds] = small
        elif small is not None:
            self._container(key, rounds).update(small)
            by_round[rounds] = None
        if by_round:
            self._keys[key] = by_round
        else:
            self._keys.pop(key, None)

    def at(self, key: Any, now: Rounds, later: set[Rounds]) -> Diffs:
        """Return a key's values at `now` with their counts, and add to `later` the times when they may change."""
        values: Diffs = {}
        for rounds, diffs in self.of(key):
            if (time := upper_bound(rounds, now)) != now:
                later.add(time)
            elif values:
                _add(values, diffs.items())
            else:
                values.update(diffs)
        return values

    def _container(self, key: Any, rounds: Rounds) -> Diffs:
        return self._state.as_dict(f"{self._large} {rounds}", key=key, tag=self._tag)


def _add(sums: Diffs, changes: Iterable[tuple[Any, int]]) -> None:
    for value, diff in changes:
        if total := sums.get(value, 0) + diff:
            sums[value] = total
        else:
            sums.pop(value, None)
