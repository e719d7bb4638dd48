"""The event times in a column, and the windows that they fall into. All times and lengths are microseconds."""

from typing import Any, cast

import numpy as np
import pyarrow as pa

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.arrays import Column, Numbers, to_numpy
from iceflow.codec.columns.tables import column_of, values_of
from iceflow.model.errors import BadRows, RecordError
from iceflow.model.times import BEFORE_ALL, EXACT_FLOATS, UNIT_NANOSECONDS, LateTime, event_time
from iceflow.operators.windows.shapes import SlidingAssigner, WindowAssigner, ZonedAssigner

_TYPES_OF_TIMES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_timestamp,
    pa.types.is_duration,
    pa.types.is_null,
)


def event_times_in(table: pa.Table, name: str, unit: str) -> Numbers:
    """Return the `event_time` of each value in a column, or raise `BadRows`."""
    try:
        column = column_of(table, name)
        _check_type(name, column.type)
    except RecordError as error:
        raise BadRows(dict.fromkeys(range(len(table) or 1), error)) from None
    if (times := _usual_times(column, unit)) is not None:
        return times
    if column.null_count:  # the other rows are then tried again, and most likely as a whole
        missing = RecordError(f"in the column {name!r}, an event time is Unix seconds or an aware datetime, not None")
        raise BadRows(dict.fromkeys(np.flatnonzero(to_numpy(column.is_null())).tolist(), missing))
    micros, errors = [], {}
    for at, value in enumerate(values_of(name, column)):
        try:
            micros.append(event_time(value, unit))
        except RecordError as error:
            errors[at] = RecordError(f"in the column {name!r}, {error}")
    if errors:
        raise BadRows(errors)
    return np.array(micros, np.int64)


def _check_type(name: str, kind: pa.DataType) -> None:
    """Refuse a column in which no value can be a time."""
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    with_zone = "in the source's `types`, give it 'timestamp[us, tz=UTC]', which reads times with or without offsets"
    if pa.types.is_timestamp(kind) and not kind.tz:
        raise RecordError(
            f"the event times in the column {name!r} have no time zone; {with_zone}, or add a zone before this step, "
            f'as in select(..., {name}=pc.assume_timezone(pc.field({name!r}), "UTC"))'
        )
    if not any(is_of_type(kind) for is_of_type in _TYPES_OF_TIMES):
        raise RecordError(
            f"an event time is a number or a timestamp with a zone, and the column {name!r} has {kind}; {with_zone}, "
            f"or float for numbers, or convert it with select"
        )


def _usual_times(column: Column, unit: str) -> Numbers | None:
    """Convert a whole column at once, if it has only numbers or aware timestamps within 285 years of 1970."""
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.tz:
        column, kind, unit = column.cast(pa.int64()), pa.int64(), kind.unit
    if column.null_count or not len(column) or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    values, scale = to_numpy(column), UNIT_NANOSECONDS[unit] / 1000
    if not -EXACT_FLOATS < float(values.min()) * scale <= float(values.max()) * scale < EXACT_FLOATS:  # or NaN
        return None
    if pa.types.is_floating(kind):
        return np.rint(np.multiply(values, scale, dtype=np.float64)).astype(np.int64) if scale >= 1 else None
    return values.astype(np.int64) * int(scale) if scale >= 1 else (values // np.uint16(1000)).astype(np.int64)


def window_ends(assigner: WindowAssigner, times: Numbers) -> tuple[Numbers, Numbers]:
    """Return the end of the first and of the last window of each time. If it has none, the first is the greater."""
    if isinstance(assigner, ZonedAssigner):
        ends = _zoned_bounds(assigner, times)[1]
        return ends, ends
    as_one_time: Any = [times]  # the arithmetic of these two methods suits an array too
    if isinstance(assigner, SlidingAssigner):
        return cast(tuple[Numbers, Numbers], assigner.spans_of(as_one_time)[0])
    ends = cast(Numbers, assigner.panes_of(as_one_time)[0] + assigner.size)
    return ends, ends


def window_starts(assigner: WindowAssigner, ends: Numbers) -> Numbers:
    return _zoned_bounds(assigner, ends - 1)[0] if isinstance(assigner, ZonedAssigner) else ends - assigner.size


def _zoned_bounds(assigner: ZonedAssigner, times: Numbers) -> tuple[Numbers, Numbers]:
    """Return the start and the end of each time's window. The zone is asked only once for each window."""
    in_order, at, windows = np.sort(times), 0, []
    while at < len(in_order):
        windows.append(assigner.grid.window_of(int(in_order[at])))
        at = int(in_order.searchsorted(windows[-1][1]))
    starts, ends = np.array(windows, np.int64).reshape(-1, 2).T
    window_of_time = ends.searchsorted(times, "right")
    return starts[window_of_time], ends[window_of_time]


def open_window_ends(assigner: WindowAssigner, batch: RecordBatch) -> tuple[Numbers, Numbers]:
    """Do as `window_ends` does, but leave out the windows that had closed when a late record was read."""
    times, watermarks = _times_and_watermarks(batch)
    first, last = window_ends(assigner, times)
    if watermarks is None:
        return first, last
    late = np.flatnonzero(first <= watermarks)
    first = first.copy()
    first[late] = window_ends(assigner, watermarks[late])[0]
    return first, last


def too_late(assigner: WindowAssigner, batch: RecordBatch) -> list[int]:
    """Return the positions of the late records that have missed one or more of their windows."""
    times, watermarks = _times_and_watermarks(batch)
    if watermarks is None:
        return []
    first, last = window_ends(assigner, times)
    positions: list[int] = np.flatnonzero((first <= watermarks) & (first <= last)).tolist()
    return positions


def _times_and_watermarks(batch: RecordBatch) -> tuple[Numbers, Numbers | None]:
    """See `ColumnBatch.watermarks`."""
    if not isinstance(batch, ColumnBatch):
        times = batch.times or []
        if LateTime not in map(type, times):
            return np.array(times, np.int64), None
        watermarks = [time.watermark if type(time) is LateTime else BEFORE_ALL for time in times]
        return np.array(times, np.int64), np.array(watermarks, np.int64)
    assert batch.time_array is not None
    return batch.time_array, batch.watermarks
