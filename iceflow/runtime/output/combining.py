"""Combiners: merging the values of equal keys over a whole commit, so that less goes through a keyed shuffle.

A reducer may change its left argument, so each key starts from a copy of its first value.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import IMMUTABLE, detached
from iceflow.model.tags import Tag
from iceflow.runtime.actors.program import Combine

_COMBINED_KEYS = 200_000  # at this many, what has been combined so far is sent on
_MISSING = object()

Ready = tuple[str, RecordBatch]  # an output, and a batch to send on it


class Combiner:
    """Holds the partial results of an instance's `Combine` steps, for each step's output and tag."""

    def __init__(self) -> None:
        self.holds_results = False  # false only if `take_all` would give nothing
        self._by_key: dict[tuple[str, Tag], dict[Any, Any]] = {}
        self._by_pane: dict[tuple[str, Tag], defaultdict[int, dict[Any, Any]]] = {}  # then by key
        self._records_in_panes = 0
        self._folding: set[str] = set()  # the outputs of the steps that make accumulators

    def add(self, step: Combine, batch: RecordBatch) -> list[Ready]:
        """Merge the records, and return what must be sent now."""
        self.holds_results = True
        if batch.times is None:
            return self._add_by_key(step, batch)
        if step.panes is None:  # merging would lose the event times, and would only save bytes
            return [(step.to, batch)]
        return self._add_by_pane(step, batch, *step.panes(batch.times))

    def take_all(self) -> Iterator[Ready]:
        while self._by_key:
            held, self._by_key = self._by_key, {}
            for (port, tag), values in held.items():
                yield port, RecordBatch(list(values.items()), tag)
        self.holds_results = False
        yield from self._take_panes()

    def _add_by_key(self, step: Combine, batch: RecordBatch) -> list[Ready]:
        values, merge = self._by_key.setdefault((step.to, batch.tag), {}), step.merge
        so_far, missing = values.get, _MISSING
        _check_first_pair(batch)
        try:
            for key, value in batch.rows:
                if (left := so_far(key, missing)) is not missing:
                    values[key] = merge(left, value)
                else:
                    values[key] = value if type(value) in IMMUTABLE else detached(value)
        except (TypeError, ValueError):
            batch.check_keys()  # if a record is to blame, this says what to do
            raise
        return [self._take(step.to, batch.tag)] if len(values) >= _COMBINED_KEYS else []

    def _add_by_pane(self, step: Combine, batch: RecordBatch, pane_times: list[int], apart: set[int]) -> list[Ready]:
        """The records whose indices are in `apart` are not merged, and go on at once with their own times."""
        assert batch.times is not None
        panes, merge = self._by_pane.setdefault((step.to, batch.tag), defaultdict(dict)), step.merge
        mergeable: Iterator[tuple[Any, int]] = zip(batch.rows, pane_times, strict=True)
        if apart:
            mergeable = compress(mergeable, (at not in apart for at in range(len(batch))))
        unmerged, first = [], step.first or detached
        if step.first is not None:
            self._folding.add(step.to)
        _check_first_pair(batch)
        try:
            for (key, value), time in mergeable:
                values = panes[time]
                values[key] = merge(values[key], value) if key in values else first(value)
            for at in sorted(apart):
                key, value = batch.rows[at]
                unmerged.append((key, (batch.times[at], value if step.first is None else (0, value))))
        except (TypeError, ValueError):
            batch.check_keys()
            raise
        self._records_in_panes += len(batch)
        ready = self._take_panes() if self._records_in_panes >= _COMBINED_KEYS else []
        return [*ready, (step.to, RecordBatch(unmerged, batch.tag))] if unmerged else ready

    def _take(self, port: str, tag: Tag) -> Ready:
        return port, RecordBatch(list(self._by_key.pop((port, tag)).items()), tag)

    def _take_panes(self) -> list[Ready]:
        ready = []
        for (port, tag), panes in self._by_pane.items():
            pairs = [(key, (time, value)) for time, values in panes.items() for key, value in values.items()]
            if port in self._folding:
                pairs = [(key, (time, (1, accumulator))) for key, (time, accumulator) in pairs]
            ready.append((port, RecordBatch(pairs, tag)))
        self._by_pane, self._records_in_panes = {}, 0
        return ready


def _check_first_pair(batch: RecordBatch) -> None:
    if type(batch.rows[0]) is not tuple:  # a str of two characters would unpack as if it were a pair
        batch.keys()
