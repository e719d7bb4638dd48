"""`IdIndex`: a growing set of pairs of ids, in which many keys are looked up at once."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .ids import Ids, Indices, Words, runs_of

_GROWTH = 4  # each run has more than this many times the pairs of the next one
_FOUND_AT_ONCE = 2**16


class _SortedPairs(NamedTuple):
    """Pairs in the order of their keys' hashes."""

    hashes: Words
    keys: Ids
    values: Ids

    def sorted(self) -> "_SortedPairs":
        order = np.argsort(self.hashes, kind="stable")  # which is quick for stretches that are in order already
        return _SortedPairs(self.hashes[order], self.keys.take(order), self.values.take(order))

    def find(self, keys: Ids, places: Indices, starts: Indices, counts: Indices) -> tuple[Indices, Ids]:
        """Like `IdIndex.find`, for the keys at `places`, each of whose hashes is here `counts` times from `starts`."""
        ours, theirs = np.repeat(places, counts), runs_of(starts[counts > 0], counts[counts > 0])
        if len(by_chance := keys.take(ours).differing_from(self.keys, theirs)):
            ours, theirs = np.delete(ours, by_chance), np.delete(theirs, by_chance)
        return ours, self.values.take(theirs)


class IdIndex:
    """Keeps its pairs in a few sorted runs. Small runs are merged into larger ones, so adding costs little."""

    def __init__(self) -> None:
        self._runs: list[_SortedPairs] = []

    def add(self, keys: Ids, values: Ids) -> None:
        run = _SortedPairs(keys.hashes(), keys, values)
        while self._runs and len(self._runs[-1].hashes) <= _GROWTH * len(run.hashes):
            last = self._runs.pop()
            run = _SortedPairs(
                np.concatenate([last.hashes, run.hashes]), last.keys + run.keys, last.values + run.values
            )
        self._runs.append(run.sorted())

    def find(self, keys: Ids) -> Iterator[tuple[Indices, Ids]]:
        """Yield the values of all the pairs that have one of these keys, after the index in `keys` of each.

        They come in portions, since a few keys may have very many.
        """
        if not self._runs:
            return
        order = np.argsort(hashes := keys.hashes())  # searching in order is several times as quick
        hashes = hashes[order]
        starts = np.array([run.hashes.searchsorted(hashes) for run in self._runs])
        counts = np.array([run.hashes.searchsorted(hashes, "right") for run in self._runs]) - starts
        portions = np.cumsum(counts.sum(axis=0)) // _FOUND_AT_ONCE
        for first, last in pairwise([0, *np.flatnonzero(np.diff(portions)) + 1, len(keys)]):
            some = slice(first, last)
            found = [
                run.find(keys, order[some], starts[at, some], counts[at, some]) for at, run in enumerate(self._runs)
            ]
            yield np.concatenate([places for places, _ in found]), Ids.from_bytes(ids.to_bytes() for _, ids in found)
