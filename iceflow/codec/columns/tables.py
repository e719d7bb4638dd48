"""Making tables of rows, of frames and of other tables, and making rows of tables.

Each function raises `RecordError`, and names the column, for values that the other form cannot hold.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import chain
from numbers import Real
from operator import countOf
from typing import Any

import pyarrow as pa

from iceflow.codec.columns.arrays import Column
from iceflow.codec.columns.dicts import dict_builder, no_column, not_a_row
from iceflow.codec.types.extensions import library_name
from iceflow.model.errors import RecordError

# What Arrow raises for values and types that it cannot handle. A lack of memory is not among them.
ARROW_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError, KeyError, IndexError)

_ABSENT = object()  # stands for the value of a column that a row lacks
_NONE = type(None)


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
        values: list[Any] = column.to_pylist()
    except ARROW_ERRORS as error:
        raise RecordError(f"the column {name!r} has a {column.type} that Python cannot hold: {error}") from None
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
    """Refuse the mixtures that Arrow would convert in silence, such as dates and datetimes, or text and bytes."""
    kinds = set(map(type, values)) - {_NONE}
    families = {_family(kind) for kind in kinds}
    if families == {"datetime"}:
        families = {"datetime" if v.tzinfo else "datetime without a time zone" for v in values if v is not None}
    if len(families) > 1:
        raise _two_types(name, *sorted(families)[:2])
    try:
        return pa.array(values)
    except OverflowError:
        raise RecordError(f"the column {name!r} has an int of more than 64 bits; convert it to a Decimal") from None
    except ARROW_ERRORS as error:
        raise RecordError(f"the column {name!r} has a value that Arrow cannot hold: {str(error)[:200]}") from None


def _family(kind: type) -> str:
    if kind is not bool and issubclass(kind, Real):
        return "number"
    bases = (base.__name__ for base in (datetime, str, dict) if issubclass(kind, base))
    return next(bases, "list" if kind is tuple else kind.__name__)


def as_table(value: Any) -> pa.Table:
    """Return anything that has the Arrow stream interface as a table."""
    name = library_name(type(value))
    try:
        if name == "pandas.DataFrame":  # an index that has a name is data, and any other only numbers the rows
            table = pa.Table.from_pandas(value, preserve_index=any(level is not None for level in value.index.names))
        elif name == "polars.DataFrame":  # its stream has views of strings, from which Arrow cannot pick rows
            table = value.to_arrow()
        else:
            table = value if isinstance(value, pa.Table) else pa.table(value)
    except ARROW_ERRORS as error:
        raise RecordError(f"this {type(value).__name__} cannot be turned into Arrow columns: {error}") from None
    if len(set(names := table.column_names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise RecordError(f"a table has several columns named {twice!r}; rename them")
    return table


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Join one or more tables. A column that some lack has None there, and one of several types gets the widest."""
    if len(tables) == 1:
        return tables[0]
    schema = common_schema([table.schema for table in tables])
    return pa.concat_tables([conformed(table, schema) for table in tables])


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the schema of the result of `concat_tables`."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas[0]
    types: dict[str, pa.DataType] = {}
    for field in chain.from_iterable(schemas):
        if (known := types.setdefault(field.name, field.type)) != field.type:
            both = [pa.schema([(field.name, kind)]) for kind in (known, field.type)]
            try:
                types[field.name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except ARROW_ERRORS:
                raise _two_types(field.name, known, field.type) from None
    return pa.schema(types)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with the columns of a `common_schema` that its own was part of."""
    if table.schema.equals(schema):
        return table
    columns = []
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(table.num_rows, field.type)
        try:
            columns.append(column.cast(field.type, safe=not pa.types.is_floating(field.type)))
        except ARROW_ERRORS:
            raise _two_types(field.name, column.type, field.type) from None
    return pa.table(columns, schema=schema)


def whole_table(parts: Sequence[pa.Table | list[Any]], schema: pa.Schema | None) -> pa.Table:
    """Join any number of tables and lists of dict rows. `schema` is that of the result, if it is known."""
    tables = [table_of(part) if isinstance(part, list) else part for part in parts]
    if schema is None:
        return concat_tables(tables) if tables else pa.table({})
    return pa.concat_tables([conformed(table, schema) for table in tables]) if tables else empty_table(schema)


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def _two_types(name: str, one: object, other: object) -> RecordError:
    return RecordError(f"the column {name!r} has values of two types, {one} and {other}; convert them to one")
