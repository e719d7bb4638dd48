"""Formatting whole Arrow columns as the fields of a text format, exactly as the format writes the same values in rows.

Only ordinary values are formatted here: numbers, times, and text that needs no quoting or escaping. All others go to
the format's own code for rows, so its rules are not repeated.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.columns.arrays import Column, Numbers, contiguous, from_numpy, to_numpy
from iceflow.codec.columns.tables import values_of
from iceflow.io.json_text import EXPONENT_FROM, EXPONENT_UNDER

_TEXT = pa.large_string()
_PYTHON_SECONDS = (-62135596800, 253402300800)  # the years 1 to 9999, which Python's dates can hold
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class FieldStyle(NamedTuple):
    """How a format writes single values."""

    spell: Callable[[list[Any]], list[str]]  # the code for rows: it returns each value's field, or raises
    unusual_text: str  # a pattern that finds all text which `spell` may change, and perhaps more
    quote: str = ""  # is put around all other text


def fields_of(column: Column, style: FieldStyle) -> pa.Array:
    """Return the field for each value. It raises whatever `style.spell` raises."""
    values = contiguous(column)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not values.null_count:
        return _fields_without_nulls(values, style)
    missing = to_numpy(values.is_null())
    fields = _fields_without_nulls(values.drop_null(), style) if not missing.all() else text_array([])
    positions = np.where(missing, len(fields), np.cumsum(~missing) - 1)
    return pa.concat_arrays([fields, text_array(style.spell([None]))]).take(from_numpy(positions))


def lines_of(parts: Sequence[pa.Array | str], separator: str, end: str) -> str:
    """Return one text that has, for each row in turn, all its parts and then `end`. A `str` is the same in each row."""
    lines = _joined(parts, separator)
    all_lines = pa.LargeListArray.from_arrays(from_numpy(np.array([0, len(lines)])), lines)
    text: str = pc.binary_join(all_lines, text_array([end])[0])[0].as_py()
    return text + end


def has_row_of_only(columns: Sequence[pa.Array | str], fields: list[str]) -> bool:
    """Whether some row has nothing but these fields. A `str` stands for a column of that one field."""
    wanted, rows = text_array(fields), np.array(True)
    for column in columns:
        rows = rows & (column in fields if isinstance(column, str) else to_numpy(pc.is_in(column, wanted)))
        if not rows.any():
            return False
    return True


def text_array(texts: Sequence[str]) -> pa.Array:
    """Do as `pyarrow.array` does, which would import pandas."""
    encoded = [text.encode() for text in texts]
    return _cut(b"".join(encoded), np.fromiter(accumulate(map(len, encoded), initial=0), np.int64))


def _fields_without_nulls(values: pa.Array, style: FieldStyle) -> pa.Array:
    kind = values.type
    if pa.types.is_integer(kind):
        return values.cast(_TEXT)
    if kind in (pa.float32(), pa.float64()):
        return _float_fields(values, style)
    if kind in (pa.string(), _TEXT, pa.string_view()):
        texts = values.cast(_TEXT)
        unusual = to_numpy(pc.match_substring_regex(texts, style.unusual_text))
        return _respelled(_quoted(texts, style), texts, unusual, style)
    if (times := _iso_times(values)) is not None:
        return _quoted(times, style)
    return _spelled(values, style)


def _float_fields(values: pa.Array, style: FieldStyle) -> pa.Array:
    """Cut the fields out of a JSON array, since msgspec writes floats several times as fast as Python."""
    numbers = to_numpy(values.cast(pa.float64()))
    listed = msgspec.json.encode(numbers.tolist())[1:-1] + b","
    commas = np.flatnonzero(np.frombuffer(listed, np.uint8) == ord(","))
    fields = _cut(listed.replace(b",", b""), np.append(0, commas - np.arange(len(commas))))
    sizes = np.abs(numbers)
    ordinary = ((sizes >= EXPONENT_UNDER) & (sizes < EXPONENT_FROM)) | (sizes == 0)
    return _respelled(fields, values, ~ordinary, style)


def _iso_times(values: pa.Array) -> pa.Array | None:
    """Return dates, or times that are in UTC or in no zone, as `isoformat` writes them. Return None for all else."""
    kind = values.type
    if kind == pa.date32():
        seconds = to_numpy(values.view(pa.int32())).astype(np.int64) * 86400
    elif pa.types.is_timestamp(kind) and kind.tz in (None, "UTC", "+00:00"):
        seconds, fractions = np.divmod(to_numpy(values.view(pa.int64())), _PER_SECOND[kind.unit])
        if kind.unit == "ns" and (fractions % 1000).any():
            return None
    else:
        return None
    if seconds.min() < _PYTHON_SECONDS[0] or seconds.max() >= _PYTHON_SECONDS[1]:
        return None
    if kind == pa.date32():
        return values.cast(_TEXT)
    texts = values.view(pa.timestamp(kind.unit)).cast(pa.timestamp("us")).cast(_TEXT)
    texts = pc.replace_substring(pc.binary_replace_slice(texts, 10, 11, "T"), ".000000", "")
    return _joined([texts, "+00:00"]) if kind.tz else texts


def _spelled(values: pa.Array, style: FieldStyle) -> pa.Array:
    """Format values with the code for rows. Those of a type in which equal values look the same are formatted once."""
    kind = values.type
    is_calendar = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    if not (is_calendar or kind in (pa.bool_(), _TEXT)):
        return text_array(style.spell(values_of("", values)))
    distinct = values.dictionary_encode()
    return text_array(style.spell(values_of("", distinct.dictionary))).take(distinct.indices)


def _respelled(fields: pa.Array, values: pa.Array, unusual: Numbers, style: FieldStyle) -> pa.Array:
    if not unusual.any():
        return fields
    mask = from_numpy(unusual)
    return pc.replace_with_mask(fields, mask, _spelled(values.filter(mask), style))


def _quoted(texts: pa.Array, style: FieldStyle) -> pa.Array:
    return _joined([style.quote, texts, style.quote]) if style.quote else texts


def _joined(parts: Sequence[pa.Array | str], separator: str = "") -> pa.Array:
    return pc.binary_join_element_wise(*(text_array([p])[0] if isinstance(p, str) else p for p in (*parts, separator)))


def _cut(data: bytes, offsets: Numbers) -> pa.Array:
    return pa.Array.from_buffers(_TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
