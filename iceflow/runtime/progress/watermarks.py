"""Watermarks. A watermark promises that no later record of a stream has an earlier event time, except a `LateTime`.

A watermark is made where `with_time` runs, by `SplitClocks`. Every other instance passes on the least of those that
reach it. An actor that keeps records until a notification sends them later, so it holds its output's watermark back
to the earliest event time among them. Timers that have yet to fire hold it back in the same way.
"""

from collections.abc import Iterable, Sequence

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag, parse_tag
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime, to_seconds
from iceflow.runtime.actors.program import Fused, Place, Stamp
from iceflow.runtime.progress.places import PlaceCounter
from iceflow.runtime.progress.spans import SavedSpan, Spans
from iceflow.runtime.progress.split_clocks import OriginClocks, SavedOrigins, SavedSplits, SplitClocks


class SavedWatermarks(msgspec.Struct, array_like=True, frozen=True):
    """It also travels between instances in a rescale, so the order of its fields is part of the protocol."""

    clocks: dict[str, SavedSplits] = {}  # by the output of each `with_time`
    input: int = BEFORE_ALL
    output: int = BEFORE_ALL  # never exceeds `input`
    latest_time: int = BEFORE_ALL  # of all records that have arrived
    spans: list[tuple[list[bytes], SavedSpan]] = []  # by each tag's words; a checkpoint leaves them to `Spans`
    origins: dict[str, SavedOrigins] = {}  # in place of `clocks`, for a `with_time` that has several origins
    places: dict[str, int] = {}  # the count of each `Place` step, by its output


class Watermarks:
    """The watermarks at one instance's input and output."""

    def __init__(self, steps: Sequence[Fused], saved: SavedWatermarks, spans: Spans, instance: int = 1) -> None:
        stamps = [step for step in steps if isinstance(step, Stamp)]
        self._split_clocks = {s.to: SplitClocks(s, saved.clocks.get(s.to)) for s in stamps if not s.by_origin}
        self._origin_clocks = {s.to: OriginClocks(s, saved.origins.get(s.to)) for s in stamps if s.by_origin}
        self.clocks: dict[str, SplitClocks | OriginClocks] = {**self._split_clocks, **self._origin_clocks}
        self.source_clocks = [self._split_clocks[stamp.to] for stamp in stamps if stamp.in_source]
        places = [step for step in steps if isinstance(step, Place)]
        self.places = {step.to: PlaceCounter(step, instance, saved.places.get(step.to, 0)) for step in places}
        self._makers: dict[str, SplitClocks | OriginClocks | PlaceCounter] = {**self.clocks, **self.places}
        self.input, self.output, self._latest_time = saved.input, saved.output, saved.latest_time
        self.spans = spans
        for words, span in saved.spans:
            spans.add(span.times(), parse_tag(words))
        self._sources = {step.to: step.source for step in steps} | {step.news: step.to for step in places if step.news}

    def saved(self, *, with_spans: bool = False) -> SavedWatermarks:
        clocks = {port: clock.saved() for port, clock in self._split_clocks.items()}
        spans = self.spans.saved() if with_spans else []
        origins = {port: clock.saved() for port, clock in self._origin_clocks.items()}
        places = {port: counter.count for port, counter in self.places.items()}
        return SavedWatermarks(clocks, self.input, self.output, self._latest_time, spans, origins, places)

    def received(self, times: Iterable[int], tag: Tag) -> None:
        self._latest_time = max(self._latest_time, int(self.spans.add(times, tag)))

    def adopt(self, other: SavedWatermarks) -> None:
        """Hold back whatever another instance did, since some of its keys have come here."""
        self.output = min(self.output, other.output)
        self._latest_time = max(self._latest_time, other.latest_time)
        for words, span in other.spans:
            self.received(span.times(), parse_tag(words))

    def stamp(self, batch: RecordBatch, time: int | None, callback_tag: Tag | None) -> RecordBatch:
        """Return what a callback has sent, with event times.

        Records without times get `time`. If that is None too, they get the greatest time that has arrived with the
        callback's tag, or else with any tag.
        """
        if batch.is_timed:
            times = batch.bounding_times()
            if (batch.columns is None and len(times) != len(batch)) or self._is_behind_output(times):
                raise RecordError(f"each record needs a time, and none before the watermark {to_seconds(self.output)}")
            return batch
        if time is None and callback_tag in self.spans.by_tag:
            _, time = self.spans.by_tag[callback_tag]
        elif time is None:
            time = max(self._latest_time, self.output)
        if time == BEFORE_ALL:
            raise RecordError("it sent records towards a window before it had received any that has an event time")
        return batch.at_time(time)

    def advance_input(self, watermark: int) -> None:
        self.input = max(self.input, watermark)

    def advance_output(self, held_by_timers: int) -> None:
        watermark = min(self.input, held_by_timers, self.spans.settle())
        if self.output < watermark < AFTER_ALL:  # only the end of the stream may say that nothing more comes
            self.output = int(watermark)

    def of_output(self, port: str) -> int:
        """Return the watermark of the nearest `with_time` or `Place` before this output, or else the actor's."""
        while port not in self._makers and port in self._sources:
            port = self._sources[port]
        return self._makers[port].watermark if port in self._makers else self.output

    def _is_behind_output(self, times: list[int]) -> bool:
        return min(times) < self.output and any(time < self.output and type(time) is not LateTime for time in times)
