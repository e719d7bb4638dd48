"""Turning a source's reports on its splits into news that goes between its records."""

from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

from iceflow.model.splits import SplitNews
from iceflow.runtime.actors.connectors import SplitReport

_KEY = "splits"


class SplitTeller:
    """A large read is sent over several turns, so what is still to be told of it is kept in `saved`, which is state."""

    def __init__(self, saved: MutableMapping[Any, Any]) -> None:
        self._saved = saved
        self._silent: Collection[str] = ()
        self._told: tuple[str, ...] | None = None  # the open splits, as last told in this life
        self._report: tuple[tuple[tuple[str, int], ...], tuple[str, ...]] | None = saved.get(_KEY)

    def note(self, report: SplitReport | None) -> None:
        """Take the report on a read whose records are to be given to `by_split` next."""
        if report is not None:
            self._report, self._silent = (tuple(report.runs), tuple(report.open)), report.silent

    def by_split(self, records: list[Any]) -> Iterator[list[Any] | SplitNews]:
        """Yield the records in runs, each after the news that it needs."""
        if self._report is None:
            yield records
            return
        runs, still_open = self._report
        during = tuple(dict.fromkeys([*still_open, *(split for split, _ in runs)]))
        if runs and during != self._told:
            self._told = during
            yield SplitNews(open=during)
        at, left = 0, []
        for split, count in runs:
            if run := records[at : at + count]:
                yield SplitNews(current=split)
                yield run
            at += len(run)
            left += [(split, count - len(run))] if len(run) < count else []
        if left:
            self._report = self._saved[_KEY] = (tuple(left), still_open)
            return
        self._report = None
        self._saved.pop(_KEY, None)
        yield SplitNews(open=still_open, silent=self._silent, repeats=still_open == self._told)
        self._told, self._silent = still_open, ()
