"""Records that came far out of order, and wait to be sorted into their key's sessions all at once."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from iceflow.state.containers import StateDict

Straggler: TypeAlias = tuple[int, int, Any]  # the start and the end of its span, and its value


class Stragglers:
    """`table` maps `(key, number)` to a *run*: the starts, the ends and the values of stragglers that came together.

    A key's runs are numbered from 0, and are only ever taken together.
    """

    def __init__(self, table: StateDict) -> None:
        self._table = table
        self.counts: dict[Any, tuple[int, int]] = {}  # how many runs and how many records each key has
        for (key, _), (starts, _, _) in table.peek_items():
            self._count(key, len(starts))

    def add(self, key: Any, stragglers: list[Straggler]) -> int:
        """Store a run. Return how many stragglers the key has now."""
        self._table.put((key, self.counts.get(key, (0, 0))[0]), tuple(zip(*stragglers, strict=True)))
        return self._count(key, len(stragglers))

    def take(self, key: Any) -> list[Straggler]:
        stragglers: list[Straggler] = []
        for number in range(self.counts.pop(key)[0]):
            stragglers += zip(*self._table.remove((key, number)), strict=True)
        return stragglers

    def first_ends(self) -> Iterable[tuple[int, Any]]:
        """Return the earliest end of each run, with its key."""
        return ((min(ends), key) for (key, _), (_, ends, _) in self._table.peek_items())

    def _count(self, key: Any, more: int) -> int:
        runs, records = self.counts.get(key, (0, 0))
        self.counts[key] = (runs + 1, records + more)
        return records + more
