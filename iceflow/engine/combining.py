"""Merging the values of equal keys over a whole commit, so that less goes through a keyed shuffle.

A reducer may change its left argument, so each key starts from a copy of its first value.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from iceflow.engine.program import Combine
from iceflow.model.copying import IMMUTABLE, detached
from iceflow.model.keys import check_keys, keys_of
from iceflow.model.tags import Tag
from iceflow.model.times import Timed

_COMBINED_KEYS = 200_000  # full: what has been combined so far is sent on


Ready = tuple[str, list[Any], Tag]  # an output, records for it, and their tag


class Combiner:
    """Holds the partial results of an instance's `Combine` steps."""

    def __init__(self) -> None:
        self._combined: dict[tuple[str, Tag], dict[Any, Any]] = {}
        self._panes: dict[tuple[str, Tag], defaultdict[int, dict[Any, Any]]] = {}
        self._paned = 0  # records that have gone into those

    def add(self, step: Combine, records: list[Any], tag: Tag) -> list[Ready]:
        """Merge the records, and return what must be sent now."""
        if type(records) is not Timed:
            return self._add_by_key(step, records, tag)
        if step.panes is None:  # merging would lose the times, and only saves bytes
            return [(step.to, records, tag)]
        return self._add_by_pane(step, records, *step.panes(records.times), tag)

    def take_all(self) -> Iterator[Ready]:
        while self._combined:
            yield self._take(next(iter(self._combined)))
        yield from self._take_panes()

    def _add_by_key(self, step: Combine, records: list[Any], tag: Tag) -> list[Ready]:
        values, merge = self._combined.setdefault((step.to, tag), {}), step.merge
        so_far, missing = values.get, object()
        with _explaining_bad_pairs(records):
            for key, value in records:
                if (left := so_far(key, missing)) is not missing:
                    values[key] = merge(left, value)
                else:
                    values[key] = value if type(value) in IMMUTABLE else detached(value)
        return [self._take((step.to, tag))] if len(values) >= _COMBINED_KEYS else []

    def _add_by_pane(self, step: Combine, records: Timed, times: list[int], apart: set[int], tag: Tag) -> list[Ready]:
        panes, merge = self._panes.setdefault((step.to, tag), defaultdict(dict)), step.merge
        rows: Iterator[tuple[Any, int]] = zip(records, times, strict=True)
        if apart:
            rows = compress(rows, (at not in apart for at in range(len(records))))
        with _explaining_bad_pairs(records):
            for (key, value), time in rows:
                values = panes[time]
                values[key] = merge(values[key], value) if key in values else detached(value)
            alone = [(key, (records.times[at], value)) for at in sorted(apart) for key, value in [records[at]]]
        self._paned += len(records)
        ready = self._take_panes() if self._paned >= _COMBINED_KEYS else []
        return [*ready, (step.to, alone, tag)] if alone else ready

    def _take(self, slot: tuple[str, Tag]) -> Ready:
        return slot[0], list(self._combined.pop(slot).items()), slot[1]

    def _take_panes(self) -> list[Ready]:
        waiting, self._panes, self._paned = self._panes, {}, 0
        return [
            (port, [(key, (time, value)) for time, values in panes.items() for key, value in values.items()], tag)
            for (port, tag), panes in waiting.items()
        ]


@contextmanager
def _explaining_bad_pairs(records: list[Any]) -> Iterator[None]:
    if type(records[0]) is not tuple:  # a str of two characters would unpack as well
        keys_of(records)
    try:
        yield
    except (TypeError, ValueError):
        check_keys(keys_of(records))  # says it better, if the fault is in the records
        raise
