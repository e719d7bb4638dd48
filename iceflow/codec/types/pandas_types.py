"""The extension for pandas' scalars, indexes, series and frames: a word for the kind of value, and then its parts.

A column is encoded as a NumPy array if that loses nothing, and otherwise as a list that starts with a word for its
dtype.
"""

import re
from collections.abc import Callable
from datetime import UTC, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from iceflow.codec.types.extensions import PANDAS, Writer, expect, library
from iceflow.codec.types.standard_types import zone_name
from iceflow.model.errors import RecordError

pandas = library("pandas", "pandas")
numpy = library("numpy", "NumPy")

# Frequencies that their text describes in full, and that pandas checks in constant time for each row.
_FREQUENCY = re.compile(r"-?\d{0,9}(ns|us|ms|s|min|h|D|B|W-[A-Z]{3}|B?[MQY][SE](-[A-Z]{3})?)")
_MASKED = {"b": "BooleanArray", "i": "IntegerArray", "u": "IntegerArray", "f": "FloatingArray"}


def writer_for(kind: type) -> Writer | None:
    write = _write_index if issubclass(kind, pandas.Index) else _WRITERS.get(kind)
    return write and (lambda value: [PANDAS, *write(value)])


def read(items: list[Any]) -> Any:
    return _READERS[expect(str, items[0])](*items[1:])


def _write_zone(zone: Any, offset: timedelta | None) -> Any:
    """Return the zone's IANA name, or else its offset from UTC."""
    name = zone_name(zone) or getattr(zone, "zone", None)  # the second is pytz's
    if name is None and offset is None:
        raise RecordError(f"times in the zone {zone!r} cannot be a record; use tz_convert() with the zone's name")
    return name or offset


def _in_zone(naive_utc: Any, zone: Any) -> Any:
    try:
        found = timezone(zone) if type(zone) is timedelta else ZoneInfo(expect(str, zone))
    except ZoneInfoNotFoundError:
        return naive_utc.tz_localize(UTC)  # this host lacks the zone; the instants are still the same
    return naive_utc.tz_localize(UTC).tz_convert(found)


def _write_timestamp(value: Any) -> list[Any]:
    return ["timestamp", value.asm8, None if value.tzinfo is None else _write_zone(value.tzinfo, value.utcoffset())]


def _read_timestamp(instant: Any, zone: Any) -> Any:
    naive = pandas.Timestamp(expect(numpy.datetime64, instant))
    return naive if zone is None else _in_zone(naive, zone)


def _write_column(values: Any) -> Any:
    """Return the encoding of the values of a series or an index."""
    dtype, array = values.dtype, values.array
    if isinstance(dtype, numpy.dtype):
        return ["object", values.tolist()] if dtype.hasobject else values.to_numpy()
    if isinstance(dtype, pandas.StringDtype):
        return ["string", dtype.na_value is pandas.NA, array.to_numpy(dtype=object, na_value=None).tolist()]
    if isinstance(dtype, pandas.CategoricalDtype):
        return ["category", array.codes, _write_column(dtype.categories), bool(dtype.ordered)]
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return ["zoned", array.tz_convert(None).to_numpy(), _write_zone(dtype.tz, dtype.tz.utcoffset(None))]
    if isinstance(dtype, pandas.PeriodDtype):
        return ["period", array.asi8, dtype.name]
    if isinstance(dtype, pandas.IntervalDtype):
        return ["interval", _write_column(array.left), _write_column(array.right), array.closed]
    if type(array).__name__ in _MASKED.values():
        return ["masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), array.isna()]
    raise RecordError(f"a pandas column of dtype {dtype} cannot be a record; convert it with .astype()")


def _read_column(column: Any) -> Any:
    if type(column) is list:
        return _COLUMN_READERS[expect(str, column[0])](*column[1:])
    return _vector(column)


def _vector(array: Any, kinds: str = "biufcmMSU") -> Any:
    """Return `array` if it is a one-dimensional NumPy array whose dtype is of one of these kinds."""
    if expect(numpy.ndarray, array).ndim != 1 or array.dtype.kind not in kinds:
        raise ValueError("not the values of a column")
    return array


def _read_objects(values: Any) -> Any:
    return numpy.fromiter(expect(list, values), object, len(values))


def _read_strings(missing_is_na: Any, values: Any) -> Any:
    if not {str, type(None)}.issuperset(map(type, expect(list, values))):
        raise ValueError("a column of text that holds something else")
    dtype = pandas.StringDtype() if expect(bool, missing_is_na) else pandas.StringDtype(na_value=numpy.nan)
    return pandas.array(values, dtype=dtype)


def _read_categories(codes: Any, categories: Any, ordered: Any) -> Any:
    return pandas.Categorical.from_codes(_vector(codes, "i"), _as_index(categories), expect(bool, ordered))


def _read_masked(values: Any, mask: Any) -> Any:
    return getattr(pandas.arrays, _MASKED[_vector(values).dtype.kind])(values, _vector(mask, "b"))


def _as_index(column: Any, name: Any = None) -> Any:
    values = _read_column(column)
    return pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)


def _write_index(index: Any) -> list[Any]:
    if isinstance(index, pandas.RangeIndex):
        return ["range index", index.start, index.stop, index.step, index.name]
    if isinstance(index, pandas.MultiIndex):
        return [
            "multi-index",
            list(map(_write_column, index.levels)),
            list(map(numpy.array, index.codes)),
            [*index.names],
        ]
    frequency = index.freqstr if isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) else None
    return ["index", _write_column(index), index.name, frequency if _FREQUENCY.fullmatch(frequency or "") else None]


def _read_index(column: Any, name: Any, frequency: Any) -> Any:
    index = _as_index(column, name)
    if frequency is not None:
        if not _FREQUENCY.fullmatch(frequency):
            raise ValueError("not a frequency")
        index.freq = frequency
    return index


def _read_range_index(start: Any, stop: Any, step: Any, name: Any) -> Any:
    return pandas.RangeIndex(expect(int, start), expect(int, stop), expect(int, step), name=name)


def _read_multi_index(levels: Any, codes: Any, names: Any) -> Any:
    levels, codes = map(_as_index, expect(list, levels)), (_vector(level, "i") for level in expect(list, codes))
    return pandas.MultiIndex(list(levels), list(codes), names=expect(list, names))


def _as_series(column: Any, index: Any) -> Any:
    values = _read_column(column)
    if not isinstance(index, pandas.Index) or len(index) != len(values):
        raise ValueError("a column needs an index of its own length")
    return pandas.Series(values, dtype=values.dtype, copy=True)  # the copy is writable


def _read_series(column: Any, index: Any, name: Any, attributes: Any) -> Any:
    series = _as_series(column, index)
    series.index, series.name, series.attrs = index, name, expect(dict, attributes)
    return series


def _write_frame(frame: Any) -> list[Any]:
    return ["frame", [_write_column(column) for _, column in frame.items()], frame.index, frame.columns, frame.attrs]


def _read_frame(columns: Any, index: Any, labels: Any, attributes: Any) -> Any:
    if not (isinstance(index, pandas.Index) and isinstance(labels, pandas.Index)):
        raise ValueError("a frame needs an index for its rows and one for its columns")
    series = {position: _as_series(column, index) for position, column in enumerate(expect(list, columns))}
    frame = pandas.DataFrame(series) if series else pandas.DataFrame(index=index)
    frame.index, frame.columns, frame.attrs = index, labels, expect(dict, attributes)
    return frame


_WRITERS: dict[type, Writer] = {
    pandas.Timestamp: _write_timestamp,
    pandas.Timedelta: lambda value: ["timedelta", value.asm8],
    pandas.Period: lambda value: ["period", value.ordinal, value.freqstr],
    pandas.Interval: lambda value: ["interval", value.left, value.right, value.closed],
    type(pandas.NaT): lambda value: ["NaT"],
    type(pandas.NA): lambda value: ["NA"],
    pandas.Series: lambda series: ["series", _write_column(series), series.index, series.name, series.attrs],
    pandas.DataFrame: _write_frame,
}

_READERS: dict[str, Callable[..., Any]] = {
    "timestamp": _read_timestamp,
    "timedelta": lambda length: pandas.Timedelta(expect(numpy.timedelta64, length)),
    "period": lambda ordinal, frequency: pandas.Period(ordinal=expect(int, ordinal), freq=expect(str, frequency)),
    "interval": lambda left, right, closed: pandas.Interval(left, right, expect(str, closed)),
    "NaT": lambda: pandas.NaT,
    "NA": lambda: pandas.NA,
    "index": _read_index,
    "range index": _read_range_index,
    "multi-index": _read_multi_index,
    "series": _read_series,
    "frame": _read_frame,
}

_COLUMN_READERS: dict[str, Callable[..., Any]] = {
    "object": _read_objects,
    "string": _read_strings,
    "category": _read_categories,
    "zoned": lambda instants, zone: _in_zone(pandas.DatetimeIndex(_vector(instants, "M")), zone).array,
    "period": lambda ordinals, dtype: pandas.arrays.PeriodArray(
        _vector(ordinals, "i"), dtype=pandas.PeriodDtype(expect(str, dtype))
    ),
    "interval": lambda left, right, closed: pandas.arrays.IntervalArray.from_arrays(
        _as_index(left), _as_index(right), expect(str, closed)
    ),
    "masked": _read_masked,
}
