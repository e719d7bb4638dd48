"""Watermarks. A watermark promises that no later record of a stream has an earlier event time, but for a `LateTime`.

It is made where `with_time` runs, by `SplitClocks`, and each actor passes on the least of those that reach it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from iceflow.engine.agenda import Agenda
from iceflow.engine.program import Fused, Stamp
from iceflow.engine.split_clocks import SplitClocks
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag, parse_tag, tag_words
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime, Timed, at_time, to_seconds


class Watermarks:
    """One instance's. What leaves it is what has arrived, held back by each tag that awaits a notification."""

    def __init__(self, steps: Sequence[Fused], saved: Any = None) -> None:
        clocks, self.arrived, self.passed, self._latest, spans = saved or ({}, *[BEFORE_ALL] * 3, ())
        stamps = [step for step in steps if isinstance(step, Stamp)]
        self.clocks = {stamp.to: SplitClocks(stamp, clocks.get(stamp.to)) for stamp in stamps}
        self.spans = {parse_tag(list(words)): _loaded_span(*span) for words, span in spans}
        self._sources = {step.to: step.source for step in steps}

    @property
    def saved(self) -> Any:
        clocks = {port: clock.saved for port, clock in self.clocks.items()}
        spans = tuple((tuple(tag_words(tag)), _saved_span(*span)) for tag, span in self.spans.items())
        return clocks, self.arrived, self.passed, self._latest, spans

    def received(self, times: Iterable[int], tag: Tag) -> None:
        times = [*times, *self.spans.get(tag, ())]
        self.spans[tag] = (min(times), max(times))
        self._latest = max(self._latest, int(self.spans[tag][1]))

    def adopt(self, saved: Any) -> None:
        """Take over what another instance held back, with some of its keys."""
        other = Watermarks((), saved)
        self.passed, self._latest = min(self.passed, other.passed), max(self._latest, other._latest)
        for tag, span in other.spans.items():
            self.received(span, tag)

    def stamped(self, records: list[Any], time: int | None, tag: Tag | None) -> Timed:
        """What a callback has sent, with times: `time` if it has one, or else the latest of its tag or its instance."""
        if type(records) is Timed:
            if len(records.times) != len(records) or self._breaks_promise(records.times):
                raise RecordError(f"each record needs a time, and none before the watermark {to_seconds(self.passed)}")
            return records
        if time is None:
            time = self.spans[tag][1] if tag in self.spans else max(self._latest, self.passed)
        if time == BEFORE_ALL:
            raise RecordError("it sent records towards a window before it had received any that has an event time")
        return at_time(records, time)

    def settle(self, agenda: Agenda) -> None:
        awaited = {tag for tag, _ in agenda.requests} if self.spans else ()
        self.spans = {tag: span for tag, span in self.spans.items() if tag in awaited}
        least = min([self.arrived, *(span[0] for span in self.spans.values())])
        if self.passed < least < AFTER_ALL:  # only the end of the stream says that nothing more comes
            self.passed = int(least)

    def of(self, port: str) -> int:
        while port not in self.clocks and port in self._sources:
            port = self._sources[port]
        return self.clocks[port].watermark if port in self.clocks else int(self.passed)

    def _breaks_promise(self, times: list[int]) -> bool:
        return min(times) < self.passed and any(time < self.passed and type(time) is not LateTime for time in times)


def _saved_span(least: int, greatest: int) -> tuple[Any, ...]:
    """The least and the greatest event time of a tag's records. The greatest is passed on, so it stays late."""
    return int(least), int(greatest), *((greatest.watermark, greatest.step) if type(greatest) is LateTime else ())


def _loaded_span(least: int, greatest: int, *lateness: Any) -> tuple[int, int]:
    return least, LateTime(greatest, *lateness) if lateness else greatest
