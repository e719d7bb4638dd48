"""The forms that values take where msgpack has no type for them.

A form is a msgpack array whose first item is a marker: an ext with no data, whose code says how to read the other
items. Forms nest as arrays do, so one pass of msgpack's own parser reads everything and bounds the depth.
"""

import dataclasses
import re
import sys
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from enum import Enum
from operator import countOf, itemgetter
from typing import Any

from msgpack import ExtType

from iceflow.model.errors import RecordError
from iceflow.model.record_classes import find_class, registration
from iceflow.model.times import LateTime, Timed

TUPLE, COLUMNS, SET, FROZENSET, BIG_INT, DATETIME, DATACLASS, ARRAY, SCALAR, COUNTER, TIMED, LATE_TIME = (
    ExtType(code, b"") for code in range(1, 13)
)

_MIN_ROWS = 4  # fewer tuples are quicker one by one
_MAX_COLUMN_DEPTH = 8
_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[\w{1,12}\])?")


def columns(values: list[Any], depth: int = 0) -> list[Any]:
    """What to pack for a list: its columns if it holds only tuples of one length, which spares a form for each."""
    if len(values) < _MIN_ROWS or type(values[0]) is not tuple or depth == _MAX_COLUMN_DEPTH:
        return values
    rows, width = len(values), len(values[0])
    if not 2 <= width <= rows or countOf(map(type, values), tuple) != rows or countOf(map(len, values), width) != rows:
        return values
    return [COLUMNS, *(columns(list(map(itemgetter(i), values)), depth + 1) for i in range(width))]


def to_form(value: Any) -> Any:
    """What to pack in place of a value that msgpack does not know."""
    kind = type(value)
    if kind is tuple:
        return [TUPLE, *value]
    if write := _WRITERS.get(kind):
        return write(value)
    if known := registration(kind):
        return [DATACLASS, known.signature, *(getattr(value, field) for field in known.fields)]
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray:
        return [ARRAY, _describe(value.dtype), list(value.shape), _buffer(value)]
    if numpy and isinstance(value, numpy.generic):
        array = numpy.asarray(value)
        return [SCALAR, _describe(array.dtype), array.tobytes()]
    if hasattr(kind, "__iceflow_plain__"):  # an actor's state travels as the builtin that it stands for
        plain = value.__iceflow_plain__()
        return plain if type(plain) in (list, dict) else to_form(plain)
    raise RecordError(f"a value of type {kind.__qualname__} cannot be a record; {_remedy(value)}")


def _remedy(value: Any) -> str:
    if dataclasses.is_dataclass(type(value)):
        return "mark the class with @ice.record"
    if isinstance(value, Enum):
        return "use its .value or its .name"
    for base in (tuple, list, dict, set, frozenset, str, bytes, int, float):
        if isinstance(value, base):
            return f"it would arrive without its class, so convert it with {base.__name__}(...)"
    return (
        "use None, bool, int, float, str, bytes, tuple, list, dict, set, datetime, "
        "NumPy arrays and scalars, or a dataclass marked with @ice.record"
    )


def _write_datetime(value: datetime) -> list[Any]:
    zoneinfo = sys.modules.get("zoneinfo")
    zone: Any = value.tzinfo
    return [DATETIME, value.isoformat(), value.fold, zone.key if zoneinfo and type(zone) is zoneinfo.ZoneInfo else None]


def _describe(dtype: Any) -> Any:
    if dtype.hasobject or not (dtype.names or _DTYPE.fullmatch(dtype.str)) or not dtype.itemsize:
        raise RecordError(f"a NumPy value of dtype {dtype} cannot be a record; convert it with .tolist() or .astype()")
    return dtype.descr if dtype.names else dtype.str


def _buffer(array: Any) -> Any:
    return array.reshape(-1).view("u1").data if array.flags.c_contiguous and array.size else array.tobytes()


_WRITERS: dict[type, Callable[[Any], list[Any]]] = {
    set: lambda value: [SET, *value],
    frozenset: lambda value: [FROZENSET, *value],
    int: lambda value: [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)],
    datetime: _write_datetime,
    Counter: lambda value: [COUNTER, *(part for item in value.items() for part in item)],
    Timed: lambda value: [TIMED, value.times, columns(list(value))],
    LateTime: lambda value: [LATE_TIME, int(value), value.watermark, value.step],
}


def _read_columns(items: list[Any]) -> list[Any]:
    # With two columns or more, every tuple made here is paid for by a byte of input, however columns nest.
    if len(items) < 2 or countOf(map(type, items), list) != len(items):
        raise ValueError("columns must be two or more arrays")
    return list(zip(*items, strict=True))


def _read_timed(items: list[Any]) -> Timed:
    times, records = items
    if len(_expect(list, records)) != len(_expect(list, times)) or not {int, LateTime}.issuperset(map(type, times)):
        raise ValueError("a batch needs one whole time for each record")
    return Timed(records, times)


def _read_late_time(items: list[Any]) -> LateTime:
    time, watermark, step = items
    return LateTime(_expect(int, time), _expect(int, watermark), _expect(str, step))


def _read_big_int(items: list[Any]) -> int:
    (digits,) = items
    return int.from_bytes(_expect(bytes, digits), "big", signed=True)


def _read_datetime(items: list[Any]) -> datetime:
    text, fold, zone = items
    value = datetime.fromisoformat(text)
    if zone is not None:
        import zoneinfo

        try:
            return value.replace(tzinfo=zoneinfo.ZoneInfo(zone), fold=fold)
        except zoneinfo.ZoneInfoNotFoundError:
            pass  # this host lacks the zone; the offset in the text still gives the same instant
    return value.replace(fold=fold) if fold else value


def _read_array(items: list[Any]) -> Any:
    description, shape, data = items
    try:
        import numpy
    except ImportError:
        raise RecordError("a NumPy record arrived, but NumPy is not installed here; install it on every node") from None
    _check_description(description)
    dtype = numpy.dtype(description) if type(description) is str else numpy.lib.format.descr_to_dtype(description)
    if min(_expect(list, shape), default=0) < 0:
        raise ValueError("a negative dimension")
    # The copy is aligned and writable, as the original was.
    return numpy.frombuffer(bytearray(_expect(bytes, data)), dtype).reshape(shape)


def _check_description(description: Any) -> None:
    if type(description) is list:
        for field in description:
            _check_description(field[1])
    elif not _DTYPE.fullmatch(description):
        raise ValueError("not a dtype of plain data")


def _read_scalar(items: list[Any]) -> Any:
    description, data = items
    return _read_array([description, [], data])[()]


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


# By marker code. Each takes the items after the marker, and may raise anything if they are wrong.
READERS: dict[int, Callable[[list[Any]], Any]] = {
    TUPLE.code: tuple,
    COLUMNS.code: _read_columns,
    SET.code: set,
    FROZENSET.code: frozenset,
    BIG_INT.code: _read_big_int,
    DATETIME.code: _read_datetime,
    DATACLASS.code: lambda items: find_class(_expect(str, items[0])).build(items[1:]),
    ARRAY.code: _read_array,
    SCALAR.code: _read_scalar,
    COUNTER.code: lambda items: Counter(dict(zip(items[::2], items[1::2], strict=True))),
    TIMED.code: _read_timed,
    LATE_TIME.code: _read_late_time,
}
