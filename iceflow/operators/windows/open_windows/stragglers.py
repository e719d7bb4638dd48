"""Records that came far out of order, and wait to be sorted into their key's sessions all at once."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from iceflow.state.containers import StateDict

Straggler: TypeAlias = tuple[int, Any]  # its time and its value


class Stragglers:
    """`table` maps `(key, number)` to a *run*: the times and the values of stragglers that came together.

    A key's runs are numbered from 0, and are only ever taken together.
    """

    def __init__(self, table: StateDict) -> None:
        self._table = table
        self.counts: dict[Any, tuple[int, int]] = {}  # how many runs and how many records each key has
        for (key, _), (times, _) in table.peek_items():
            self._count(key, len(times))

    def add(self, key: Any, stragglers: list[Straggler]) -> int:
        """Store a run. Return how many stragglers the key has now."""
        self._table.put((key, self.counts.get(key, (0, 0))[0]), tuple(zip(*stragglers, strict=True)))
        return self._count(key, len(stragglers))

    def take(self, key: Any) -> Iterator[Straggler]:
        """Remove the key's stragglers, and return them in order of time."""
        times: list[int] = []
        values: list[Any] = []
        for number in range(self.counts.pop(key)[0]):
            run = self._table.remove((key, number))
            times += run[0]
            values += run[1]
        values.sort(key=partial(next, iter(times)))  # it asks for each value's key once, and in order
        times.sort()
        return zip(times, values, strict=True)

    def first_times(self) -> Iterable[tuple[int, Any]]:
        """Return the earliest time of each run, with its key."""
        return ((min(times), key) for (key, _), (times, _) in self._table.peek_items())

    def _count(self, key: Any, more: int) -> int:
        runs, records = self.counts.get(key, (0, 0))
        self.counts[key] = (runs + 1, records + more)
        return records + more
