"""What the operators on collections remember.

Changes are timed by epoch and rounds, under the product order: a collection at some time is the sum of the changes
whose epoch and whose every counter are at or before that time's. An operator takes up an epoch only when all earlier
ones are complete. No time that is still to come can then tell those epochs from this one, so their changes are added
together, and what cancels is gone. Rounds stay apart, which is what lets a removal undo what it once led to.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from iceflow.model.tags import Tag
from iceflow.state.actor_state import State

Rounds: TypeAlias = tuple[int, ...]  # one counter for each enclosing loop
Diffs: TypeAlias = dict[Any, int]  # by value

_SMALL = 64  # more values than this, of one key and round, get a container, so that commits need not rewrite them


@lru_cache(maxsize=4096)
def upper_bound(a: Rounds, b: Rounds) -> Rounds:
    """The earliest time that is at or after both. It is `b` just if `a` is at or before `b`."""
    return tuple(map(max, a, b))


def minimal(times: Iterable[Rounds]) -> list[Rounds]:
    """The times that no other is before."""
    kept: list[Rounds] = []
    for time in sorted(times):
        if all(upper_bound(earlier, time) != time for earlier in kept):
            kept.append(time)
    return kept


class CollectionHistory:
    """The changes to each key's values, by round, for `tag`'s dimensions. Nothing in it is 0 or empty."""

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
        """A key's values and their multiplicities. The times after `now` when they can differ are added to `later`."""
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
