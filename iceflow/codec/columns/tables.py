"""Making tables of rows and of other tables, and making rows of tables.

Each function raises `RecordError`, and names the column, for values that the other form cannot hold.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, time, timedelta
from itertools import chain
from numbers import Real
from operator import countOf
from typing import Any

import pyarrow as pa

from iceflow.codec.columns.arrays import Column
from iceflow.codec.columns.dicts import dict_builder, no_column, not_a_row
from iceflow.codec.columns.layouts import changed_type, types_in, with_one_dictionary_each
from iceflow.codec.types.extensions import loaded
from iceflow.model.errors import RecordError

# What Arrow raises for values and types that it cannot handle. A lack of memory is not among them.
ARROW_ERRORS = (ValueError, TypeError, ArithmeticError, NotImplementedError, KeyError, IndexError)

_ABSENT = object()  # stands for the value of a column that a row lacks
_NONE = type(None)
_TEXT_TYPES, _BYTES_TYPES = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())
_FINE_TIME = pa.time64("ns")


def column_of(table: pa.Table, name: str) -> Column:
    if (index := table.schema.get_field_index(name)) < 0:
        raise no_column(name, table.column_names)
    return table.column(index)


def rows_of(table: pa.Table) -> list[dict[str, Any]]:
    """Return a new dict for each row."""
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    columns = map(values_of, table.column_names, table.columns)
    return dict_builder(tuple(table.column_names))(zip(*columns, strict=True))


def values_of(name: str, column: Column) -> list[Any]:
    try:
        if isinstance(column.type, pa.DictionaryType):
            return _looked_up(name, column)
        if _FINE_TIME in types_in(column.type):  # Arrow would drop the nanoseconds, and this cast refuses to
            column = column.cast(changed_type(column.type, lambda t: pa.time64("us") if t == _FINE_TIME else t))
        values: list[Any] = column.to_pylist()
    except ARROW_ERRORS as error:
        raise RecordError(f"the column {name!r} has a {column.type} that Python cannot hold: {error}") from None
    return values


def _looked_up(name: str, column: Column) -> list[Any]:
    """Return the values of a column with a dictionary. Each is made once, however many rows have it."""
    values: list[Any] = []
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        used = chunk.indices.unique()
        value_at = dict(zip(used.to_pylist(), values_of(name, chunk.dictionary.take(used)), strict=True))
        values += map(value_at.__getitem__, chunk.indices.to_pylist())
    return values


def table_of(rows: list[Any]) -> pa.Table:
    """Return dict rows as one table. A row has None in a column that it lacks, and ints among floats become floats."""
    names = names_in(rows)
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise RecordError(f"a column's name is text, not {reprlib.repr(wrong[0])}; convert the row's keys with str")
    if rows and not names:
        raise RecordError("a row needs at least one column")
    return pa.table({name: array_of(name, [row.get(name) for row in rows]) for name in names})


def names_in(rows: list[Any]) -> list[Any]:
    """Return the keys of dict rows, in the order in which they first occur."""
    if countOf(map(type, rows), dict) < len(rows):
        for row in rows:
            if not isinstance(row, Mapping):
                raise not_a_row(row)
    return list(dict.fromkeys(chain.from_iterable(rows)))


def alike_rows(rows: list[Any], names: Iterable[str]) -> list[tuple[Sequence[int], dict[str, list[Any]]]]:
    """Group dict rows so that, of the named columns, those of a group have the same ones, with values of one type.

    Return each group's positions and columns. What a step makes of a row then does not depend on its neighbours, as it
    would if its int became a float because another row has one.
    """
    columns = {name: [row.get(name, _ABSENT) for row in rows] for name in names}
    kinds = {name: set(map(type, values)) for name, values in columns.items()}
    mixed = [columns[name] for name, found in kinds.items() if object in found or len(found - {_NONE}) > 1]
    if not mixed:
        return [(range(len(rows)), columns)]
    positions: dict[tuple[type, ...], list[int]] = {}
    for at, shape in enumerate(zip(*(map(type, values) for values in mixed), strict=True)):
        positions.setdefault(shape, []).append(at)
    return [
        (
            group,
            {name: [values[at] for at in group] for name, values in columns.items() if values[group[0]] is not _ABSENT},
        )
        for group in positions.values()
    ]


def array_of(name: str, values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    fine_type = _type_with_nanoseconds(values, kinds)
    check_values(name, values, kinds, keeps_nanoseconds=True)
    try:
        return pa.array(values, fine_type)
    except OverflowError:
        raise RecordError(f"the column {name!r} has an int of more than 64 bits; convert it to a Decimal") from None
    except ARROW_ERRORS as error:
        raise RecordError(f"the column {name!r} has a value that Arrow cannot hold: {str(error)[:200]}") from None


def check_values(
    name: str, values: list[Any], kinds: set[type] | None = None, *, keeps_nanoseconds: bool = False
) -> None:
    """Refuse what Arrow would change in silence, at any depth, such as dates among datetimes, or text among bytes."""
    kinds = (kinds or set(map(type, values))) - {_NONE}
    families = {_family(kind) for kind in kinds}
    if len(families) > 1:
        raise two_types(name, *sorted(families)[:2])
    if families <= {"number", "str", "bool"}:
        return
    family, values = families.pop(), [value for value in values if value is not None]
    if family == "datetime" and len({value.tzinfo is None for value in values}) > 1:
        raise two_types(name, "datetime", "datetime without a time zone")
    if family == "time" and any(value.tzinfo for value in values):
        raise _changed(name, "a time of day with a time zone", "a datetime or text")
    if family in ("set", "NaTType"):
        raise _changed(name, *(("a set", "a list") if family == "set" else ("NaT", "None")))
    if not keeps_nanoseconds and _type_with_nanoseconds(values, kinds):
        raise _changed(name, "nanoseconds within Python objects", "a column of its own type")
    if family == "list":
        check_values(name, list(chain.from_iterable(values)))
    elif family == "dict":
        for key in names_in(values):
            if not isinstance(key, str):
                raise _changed(name, f"a dict with the key {reprlib.repr(key)}", "one whose keys are text")
            check_values(f"{name}.{key}", [value.get(key) for value in values])


def _family(kind: type) -> str:
    if kind is not bool and issubclass(kind, Real):
        return "number"
    if kind.__name__ == "NaTType":  # it is a subclass of `datetime`
        return kind.__name__
    bases = (base.__name__ for base in (datetime, time, timedelta, str, dict, set) if issubclass(kind, base))
    return next(bases, "list" if issubclass(kind, list | tuple) else kind.__name__)


def _type_with_nanoseconds(values: list[Any], kinds: set[type]) -> pa.DataType | None:
    """Return the type for pandas' times or durations if one has nanoseconds. Arrow would choose microseconds."""
    if not any(kind.__module__.startswith("pandas") for kind in kinds):
        return None
    for value in values:
        if isinstance(value, loaded("pandas", "Timestamp")) and value.nanosecond:
            return pa.timestamp("ns", value.tzinfo)
        if isinstance(value, loaded("pandas", "Timedelta")) and value.nanoseconds:
            return pa.duration("ns")
    return None


def _changed(name: str, what: str, remedy: str) -> RecordError:
    return RecordError(f"the column {name!r} has {what}, which Arrow would change; convert it to {remedy}")


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Join one or more tables. A column that some lack has None there, and one of several types gets the widest."""
    if len(tables) == 1:
        return tables[0]
    schema = common_schema([table.schema for table in tables])
    return pa.concat_tables([conformed(table, schema) for table in tables])


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the schema of the result of `concat_tables`.

    It keeps the metadata in which pandas and Polars note their own types, wherever that is still true.
    """
    first = schemas[0]
    if all(schema.equals(first, check_metadata=True) for schema in schemas):
        return first
    fields: dict[str, pa.Field] = {}
    for field in chain.from_iterable(schemas):
        if not (known := fields.setdefault(field.name, field.with_nullable(True))).equals(field, check_metadata=True):
            fields[field.name] = _common_field(known, field)
    still_true = (s.metadata for s in schemas if all(fields[field.name].type.id == field.type.id for field in s))
    return pa.schema(fields.values(), next(still_true, None))


def _common_field(one: pa.Field, other: pa.Field) -> pa.Field:
    kinds = [one.type, other.type]
    if one.type.id != other.type.id and pa.null() not in kinds:
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    if any(kind in _TEXT_TYPES for kind in kinds) and any(kind in _BYTES_TYPES for kind in kinds):
        raise two_types(one.name, *kinds)  # Arrow would encode the text in silence
    both = [pa.schema([(one.name, _to_meet(*pair))]) for pair in (kinds, kinds[::-1])]
    try:
        kind = pa.unify_schemas(both, promote_options="permissive").types[0]
    except ARROW_ERRORS:
        raise two_types(one.name, one.type, other.type) from None
    return pa.field(one.name, kind, metadata=one.metadata if one.metadata == other.metadata else None)


def _to_meet(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type for the same values that Arrow can unify with `other`, in two cases where it fails by itself."""
    if pa.types.is_integer(kind) and pa.types.is_decimal(other):
        return pa.decimal128(20)
    if pa.types.is_timestamp(kind) and pa.types.is_timestamp(other) and kind.tz and other.tz not in (None, kind.tz):
        return pa.timestamp(kind.unit, "UTC")
    return kind


def conformed(table: pa.Table, schema: pa.Schema, *, exact: bool = False) -> pa.Table:
    """Return the table with the columns of a `common_schema` that its own was part of.

    A large int is rounded where it becomes a float, or with `exact` refused.
    """
    if table.schema.equals(schema, check_metadata=True):
        return table
    columns = []
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(table.num_rows, field.type)
        try:
            columns.append(column.cast(field.type, safe=exact or not pa.types.is_floating(field.type)))
        except ARROW_ERRORS:
            raise two_types(field.name, column.type, field.type) from None
    return pa.table(columns, schema=schema)


def whole_table(parts: Sequence[pa.Table | list[Any]], schema: pa.Schema | None) -> pa.Table:
    """Join any number of tables and lists of dict rows. `schema` is that of the result, if it is known."""
    tables = [table_of(part) if isinstance(part, list) else part for part in parts]
    if not tables:
        return pa.table({}) if schema is None else empty_table(schema)
    if schema is None or all(table.schema.equals(schema) for table in tables):
        schema = common_schema([table.schema for table in tables])
    return with_one_dictionary_each(pa.concat_tables([conformed(table, schema, exact=True) for table in tables]))


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def two_types(name: str, one: object, other: object) -> RecordError:
    return RecordError(f"the column {name!r} has values of two types, {one} and {other}; convert them to one")
