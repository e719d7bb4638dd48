"""The forms that values take where msgpack has no type for them.

A form is a msgpack array whose first item is a marker: an ext with no data, whose code says how to read the other
items. Forms nest as arrays do, so one pass of msgpack's own parser reads everything and bounds the depth.
"""

from importlib import import_module
from operator import countOf, itemgetter
from typing import Any, NamedTuple

from iceflow.codec.types import numpy_types as numpy_forms
from iceflow.codec.types import standard_types as standard_forms
from iceflow.codec.types.extensions import (
    BIG_INT,
    COLUMNS,
    FROZENSET,
    INSTANCE,
    LATE_TIME,
    PANDAS,
    POLARS,
    SET,
    TIMED,
    TUPLE,
    Reader,
    Writer,
    expect,
    library_name,
)
from iceflow.codec.types.record_classes import check_findable, find_layout, layout_of, per_class
from iceflow.model.errors import RecordError
from iceflow.model.times import LateTime

_MIN_ROWS = 4  # fewer tuples are quicker one by one
_MAX_COLUMN_DEPTH = 8


class TimedRows(NamedTuple):
    """The records of a `RecordBatch` together with their event times, as they are encoded."""

    times: list[int]
    rows: list[Any]


def columns(values: list[Any], depth: int = 0) -> list[Any]:
    """What to pack for a list: its columns if it holds only tuples of one length, which spares a form for each."""
    if len(values) < _MIN_ROWS or type(values[0]) is not tuple or depth == _MAX_COLUMN_DEPTH:
        return values
    rows, width = len(values), len(values[0])
    if not 2 <= width <= rows or countOf(map(type, values), tuple) != rows or countOf(map(len, values), width) != rows:
        return values
    return [COLUMNS, *(columns(list(map(itemgetter(i), values)), depth + 1) for i in range(width))]


def to_extension(value: Any) -> Any:
    """What to pack in place of a value that msgpack does not know."""
    kind = type(value)
    if kind is tuple:
        return [TUPLE, *value]
    return (_WRITERS.get(kind) or writer_for(kind))(value)


@per_class
def writer_for(kind: type) -> Writer:
    """Return what makes the forms of this type's values, or raise RecordError if they cannot be records."""
    if layout := layout_of(kind):
        check_findable(layout)
        signature, parts = layout.signature, layout.parts
        return lambda value: [INSTANCE, signature, *parts(value)]
    name = library_name(kind)
    if write := standard_forms.WRITERS.get(name) or numpy_forms.writer_for(kind):
        return write
    package = name.partition(".")[0]
    of_library: Writer | None = _forms_of(package).writer_for(kind) if package in ("pandas", "polars") else None
    if of_library is not None:
        return of_library
    if hasattr(kind, "__iceflow_plain__"):
        return _write_state
    raise RecordError(f"a value of type {kind.__qualname__} cannot be a record; {_remedy(kind)}")


def _forms_of(package: str) -> Any:
    return import_module(f"iceflow.codec.types.{package}_types")


def _write_state(container: Any) -> Any:
    """A container of an actor's state travels as the builtin that it stands for."""
    plain = container.__iceflow_plain__()
    return plain if type(plain) in (list, dict) else to_extension(plain)


def _remedy(kind: type) -> str:
    register = f"call ice.register({kind.__name__}, encode, decode) to say how it travels"
    if library_name(kind) == "polars.LazyFrame":
        return "call its collect() first"
    for base in (tuple, list, dict, set, frozenset, str, bytes, int, float):
        if issubclass(kind, base):
            return f"it would arrive without its class, so convert it with {base.__name__}(...), or {register}"
    if hasattr(kind, "__next__") or kind is range or kind.__name__ in ("dict_keys", "dict_values", "dict_items"):
        return "convert it with list(...)"
    return f"convert it to plain data or a dataclass, or {register}"


_WRITERS: dict[type, Writer] = {
    set: lambda value: [SET, *value],
    frozenset: lambda value: [FROZENSET, *value],
    int: lambda value: [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)],
    TimedRows: lambda value: [TIMED, value.times, columns(value.rows)],
    LateTime: lambda value: [LATE_TIME, int(value), value.watermark, value.step],
}


def _read_columns(items: list[Any]) -> list[Any]:
    # With two columns or more, every tuple made here is paid for by a byte of input, however columns nest.
    if len(items) < 2 or countOf(map(type, items), list) != len(items):
        raise ValueError("columns must be two or more arrays")
    return list(zip(*items, strict=True))


def _read_timed(items: list[Any]) -> TimedRows:
    times, records = items
    if len(expect(list, records)) != len(expect(list, times)) or not {int, LateTime}.issuperset(map(type, times)):
        raise ValueError("a batch needs one whole time for each record")
    return TimedRows(times, records)


def _read_late_time(items: list[Any]) -> LateTime:
    time, watermark, step = items
    return LateTime(expect(int, time), expect(int, watermark), expect(str, step))


def _read_big_int(items: list[Any]) -> int:
    (digits,) = items
    return int.from_bytes(expect(bytes, digits), "big", signed=True)


# By marker code.
READERS: dict[int, Reader] = {
    TUPLE.code: tuple,
    COLUMNS.code: _read_columns,
    SET.code: set,
    FROZENSET.code: frozenset,
    BIG_INT.code: _read_big_int,
    INSTANCE.code: lambda items: find_layout(expect(str, items[0])).build(items[1:]),
    TIMED.code: _read_timed,
    LATE_TIME.code: _read_late_time,
    PANDAS.code: lambda items: _forms_of("pandas").read(items),
    POLARS.code: lambda items: _forms_of("polars").read(items),
    **standard_forms.READERS,
    **numpy_forms.READERS,
}
