"""Summarising a block of rows on Arrow columns. Only this module of the app needs pyarrow.

The summaries take the place of the block's readings, in the same flow and as plain records. So nothing that is stored
or sent depends on whether a process has pyarrow.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import iceflow as ice
from iceflow.codec.columns.arrays import Column, Numbers, contiguous, from_numpy, to_numpy
from iceflow.io.files.csv.blocks import CleanBlock, CsvBlocks
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.model.times import EXACT_FLOATS, SECOND
from iceflow.operators.columns.times import event_times_in, window_ends
from iceflow.operators.windows.shapes import assigner_of

from .readings import ReadingParser, spelling
from .summaries import NO_READINGS, Summarised, Summary, Windowing

_USUAL_ISO = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+]\d\d:\d\d)$"


class Summariser(CsvBlocks):
    """Summarises the clean blocks of one file. It declines any block with a bad reading, or one that may be late."""

    newest = -math.inf  # set this to the greatest time that the file has before the block

    def __init__(self, rows: CsvRecords, parser: ReadingParser, windowing: Windowing) -> None:
        super().__init__(rows)
        self._parser = deepcopy(parser)  # it counts its errors, and those that it raises here are never shown
        self._assigner = assigner_of(ice.Fixed(windowing.window))
        self._lateness = windowing.lateness

    def of_block(self, block: CleanBlock) -> list[Summarised] | None:
        header, parser = dict.fromkeys(block.layout.names or ()), self._parser
        wanted = [spelling(header, name) for name in (parser.sensor, parser.time, parser.value)]
        table = block.columns(dict.fromkeys(wanted, pa.string())) if header.keys() >= set(wanted) else None
        if table is None:
            return None
        texts = [table[name] for name in wanted]
        try:
            names, name_of_row = self._names(texts[0])
            seconds, values = self._seconds(texts[1]), self._values(texts[2])
        except ice.InputError:
            return None
        times = _micros(seconds)
        if self._lateness is not None:
            reached = np.maximum(np.maximum.accumulate(seconds), self.newest)
            if (_micros(reached) - times).max() > self._lateness * SECOND:
                return None
        _, window_of_row = _distinct(from_numpy(window_ends(self._assigner, times)[1]))
        groups, group_of_row = _distinct(from_numpy(window_of_row.astype(np.int64) * len(names) + name_of_row))
        # Each summary has the place and the time of its first reading, so none is late. An empty one at the end moves
        # the watermark as far as the readings would have.
        firsts = _reduced(np.minimum, len(times), np.arange(len(times)), group_of_row, len(groups))
        rows = np.append(firsts, times.argmax())
        summaries = [*_summaries(values, group_of_row, len(groups)), NO_READINGS]
        sensors = map(names.__getitem__, name_of_row[rows].tolist())
        return list(zip(sensors, seconds[rows].tolist(), summaries, strict=True))

    def _names(self, texts: Column) -> tuple[list[str], Numbers]:
        """Return the sensors' names, and each row's position among them. Several spellings may give one name."""
        spellings, spelling_of_row = _distinct(texts)
        names: dict[str, int] = {}
        positions = [names.setdefault(self._parser.name(text), len(names)) for text in spellings.to_pylist()]
        return list(names), np.array(positions)[spelling_of_row]

    def _seconds(self, texts: Column) -> Numbers:
        timestamps, numbers = self._parser.timestamps, self._plain(texts)
        if numbers is not None and timestamps.are_plain_seconds(numbers.min(), numbers.max()):
            return numbers
        if not timestamps.time_format and pc.all(pc.match_substring_regex(texts, _USUAL_ISO)).as_py():
            with suppress(pa.ArrowInvalid):
                micros = to_numpy(texts.cast(pa.timestamp("us", "UTC")).cast(pa.int64()))
                if np.abs(micros).max() < EXACT_FLOATS:
                    return micros / SECOND
        return _parse_distinct(texts, self._parser.seconds)

    def _values(self, texts: Column) -> Numbers:
        numbers = self._plain(texts)
        return _parse_distinct(texts, self._parser.amount) if numbers is None else numbers

    def _plain(self, texts: Column) -> Numbers | None:
        """Return None unless the column has only finite numbers with decimal points."""
        if self._parser.notation.decimal == ".":
            with suppress(pa.ArrowInvalid):
                if np.isfinite(numbers := to_numpy(texts.cast(pa.float64()))).all():
                    return numbers
        return None


def _micros(seconds: Numbers) -> Numbers:
    return event_times_in(pa.table({"time": from_numpy(seconds)}), "time", "s")


def _distinct(column: Column) -> tuple[pa.Array, Numbers]:
    """Return the distinct values in order of their first appearance, and each row's position among them."""
    encoded = contiguous(column).dictionary_encode()
    return encoded.dictionary, to_numpy(encoded.indices)


def _parse_distinct(texts: Column, parse: Callable[[str], float]) -> Numbers:
    distinct, positions = _distinct(texts)
    numbers: Numbers = np.fromiter(map(parse, distinct.to_pylist()), np.float64)[positions]
    return numbers


def _summaries(values: Numbers, group_of_row: Numbers, groups: int) -> Iterator[Summary]:
    """Return what `merge` would make of each group's values in their order, down to the sign of a zero."""
    with np.errstate(over="ignore"):
        least, total, greatest = (
            _reduced(function, initial, values, group_of_row, groups)
            for function, initial in zip((np.minimum, np.add, np.maximum), NO_READINGS[1:], strict=True)
        )
    last_zero = np.zeros(groups)
    last_zero[group_of_row[values == 0]] = values[values == 0]
    least, greatest = (np.where(bound == 0, last_zero, bound) for bound in (least, greatest))
    return zip(*(part.tolist() for part in (np.bincount(group_of_row), least, total, greatest)), strict=True)


def _reduced(function: np.ufunc, initial: float, values: Numbers, group_of_row: Numbers, groups: int) -> Numbers:
    results = np.full(groups, initial)
    function.at(results, group_of_row, values)
    return results
