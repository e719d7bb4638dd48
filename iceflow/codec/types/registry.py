"""Finding the extension that encodes a type, and the reader for a type code. The builtin types' own are here too."""

from functools import reduce
from importlib import import_module
from itertools import compress
from operator import countOf, iadd
from typing import Any, NamedTuple

from iceflow.codec.types import extensions as ext
from iceflow.codec.types import numpy_types, standard_types
from iceflow.codec.types.extensions import TUPLE, Reader, Writer, expect, expect_all, library_name
from iceflow.codec.types.record_classes import check_findable, find_layout, layout_of, per_class
from iceflow.model.errors import RecordError
from iceflow.model.times import LateTime

_MIN_ROWS = 4  # fewer tuples are quicker one by one
_MIN_INNER_ROWS = 16  # likewise, for a list that is one value among many
_INNER_DEPTH = 2  # such a list is a record or a field of one; going deeper could follow a cycle very many times
_MAX_COLUMN_DEPTH = 8
_MAX_LENGTHS, _MIN_ROWS_PER_LENGTH = 12, 16  # each length takes a pass over all the tuples


class TimedRows(NamedTuple):
    """The records of a `RecordBatch` together with their event times, as they are encoded."""

    times: list[int]
    rows: list[Any]


class EncodedColumns(NamedTuple):
    """A `ColumnBatch` without its tag, as it is encoded. Numbers are little-endian and have 64 bits."""

    table: bytes  # an Arrow IPC stream
    times: bytes  # empty if it has none
    watermarks: bytes  # empty if no record is late
    late_step: str
    key_columns: int  # -1 if it has no key


def columns(values: list[Any], depth: int = 0, *, by_length: bool = False) -> list[Any]:
    """Return what to pack for a list. Tuples of one length are packed by column, which saves a type code for each.

    With `by_length`, so are tuples of a few different lengths, in a form that readers outside the flow do not know.
    Values that are themselves long lists of tuples, as the results of `gather` are, are each packed in this way.
    """
    if not values or depth == _MAX_COLUMN_DEPTH:
        return values
    first = values[0]
    if type(first) is list and depth < _INNER_DEPTH and len(first) >= _MIN_INNER_ROWS and type(first[0]) is tuple:
        return [columns(value, _INNER_DEPTH, by_length=by_length) if type(value) is list else value for value in values]
    if len(values) < _MIN_ROWS or type(first) is not tuple:
        return values
    # After a split by key the tuples lie far apart. Copying is a tight loop, so it overlaps their cache misses.
    values = values.copy()
    rows, width = len(values), len(first)
    if countOf(map(type, values), tuple) != rows:
        return values
    if countOf(map(len, values), width) != rows:
        return _by_length(values, depth) if by_length else values
    if not 2 <= width <= rows:
        return values
    fields: list[Any] = reduce(iadd, values, [])  # one pass over the tuples, however wide they are
    return [ext.COLUMNS, *(columns(fields[i::width], depth + 1, by_length=by_length) for i in range(width))]


def _by_length(values: list[Any], depth: int) -> list[Any]:
    """Return what to pack for tuples of several lengths: each one's length, and the columns for each length."""
    try:
        lengths = bytes(map(len, values))
    except ValueError:  # a length is over 255
        return values
    distinct = sorted(set(lengths))
    if len(distinct) > min(_MAX_LENGTHS, len(values) // _MIN_ROWS_PER_LENGTH):
        return values
    masks = (lengths.translate(bytes(length) + b"\1" + bytes(255 - length)) for length in distinct)
    groups = (columns(list(compress(values, mask)), depth + 1, by_length=True) for mask in masks)
    return [ext.BY_LENGTH, lengths, *groups]


def to_extension(value: Any) -> Any:
    """Return what to pack in place of a value that msgpack does not know."""
    kind = type(value)
    if kind is tuple:
        return [TUPLE, *value]
    return (_WRITERS.get(kind) or writer_for(kind))(value)


@per_class
def writer_for(kind: type) -> Writer:
    """Return the writer for the values of this type, or raise `RecordError` if they cannot be records."""
    if layout := layout_of(kind):
        check_findable(layout)
        signature, parts = layout.signature, layout.parts
        return lambda value: [ext.INSTANCE, signature, *parts(value)]
    name = library_name(kind)
    if write := standard_types.WRITERS.get(name) or numpy_types.writer_for(kind):
        return write
    package = name.partition(".")[0]
    of_library: Writer | None = _library_types(package).writer_for(kind) if package in ("pandas", "polars") else None
    if of_library is not None:
        return of_library
    if hasattr(kind, "__iceflow_plain__"):
        return _write_state
    raise RecordError(f"a value of type {kind.__qualname__} cannot be a record; {_remedy(kind)}")


def _library_types(package: str) -> Any:
    """Import `pandas_types` or `polars_types`. Each imports its library, so that is put off until it is needed."""
    return import_module(f"iceflow.codec.types.{package}_types")


def _write_state(container: Any) -> Any:
    """Encode a container of an actor's state as the builtin set, list or dict with the same contents."""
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
    set: lambda value: [ext.SET, *value],
    frozenset: lambda value: [ext.FROZENSET, *value],
    int: lambda value: [ext.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)],
    TimedRows: lambda value: [ext.TIMED, value.times, columns(value.rows)],
    EncodedColumns: lambda value: [ext.ARROW, *value],
    LateTime: lambda value: [ext.LATE_TIME, int(value), value.watermark, value.step],
}


def _read_columns(items: list[Any]) -> list[Any]:
    # With two columns or more, each tuple made here takes at least a byte of input, however columns nest.
    # So a short input cannot claim much memory.
    if len(items) < 2 or countOf(map(type, items), list) != len(items):
        raise ValueError("columns must be two or more arrays")
    return list(zip(*items, strict=True))


def _read_by_length(items: list[Any]) -> list[Any]:
    lengths, *groups = items
    readers: list[Any] = [None] * 256
    for length, group in zip(sorted(set(expect(bytes, lengths))), groups, strict=True):
        if len(expect(list, group)) != lengths.count(length):
            raise ValueError("a group needs one record for each mention of its length")
        readers[length] = iter(group)
    return list(map(next, map(readers.__getitem__, lengths)))


def _read_timed(items: list[Any]) -> TimedRows:
    times, records = items
    if len(expect(list, records)) != len(expect(list, times)) or not {int, LateTime}.issuperset(map(type, times)):
        raise ValueError("a batch needs one whole time for each record")
    return TimedRows(times, records)


# By type code.
READERS: dict[int, Reader] = {
    TUPLE.code: tuple,
    ext.COLUMNS.code: _read_columns,
    ext.BY_LENGTH.code: _read_by_length,
    ext.SET.code: set,
    ext.FROZENSET.code: frozenset,
    ext.BIG_INT.code: lambda items: int.from_bytes(*expect_all(items, bytes), signed=True),
    ext.INSTANCE.code: lambda items: find_layout(expect(str, items[0])).build(items[1:]),
    ext.TIMED.code: _read_timed,
    ext.ARROW.code: lambda items: EncodedColumns(*expect_all(items, bytes, bytes, bytes, str, int)),
    ext.LATE_TIME.code: lambda items: LateTime(*expect_all(items, int, int, str)),
    ext.PANDAS.code: lambda items: _library_types("pandas").read(items),
    ext.POLARS.code: lambda items: _library_types("polars").read(items),
    **standard_types.READERS,
    **numpy_types.READERS,
}
