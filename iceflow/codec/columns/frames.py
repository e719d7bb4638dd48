"""Making a table of what a user's code has given: a data frame, a series, or anything else with an Arrow stream."""

import json
from typing import Any

import pyarrow as pa

from iceflow.codec.columns.extra import is_series
from iceflow.codec.columns.layouts import is_usable_type, usable_array, with_one_dictionary_each
from iceflow.codec.columns.tables import ARROW_ERRORS, check_values
from iceflow.codec.columns.wire import copy_of
from iceflow.codec.types.extensions import loaded
from iceflow.model.errors import RecordError


def as_table(value: Any, *, is_plain: bool = False) -> pa.Table:
    """Return a valid table in layouts that the engine can use, or raise `RecordError`.

    It is a copy, since a table may point into an array that its maker goes on to change. A value that `is_plain` is
    known to be valid and to be nobody else's, and so is neither checked nor copied.
    """
    try:
        table = _converted(value)
    except ARROW_ERRORS as error:
        raise RecordError(f"this {type(value).__name__} cannot be turned into Arrow columns: {error}") from None
    if len(set(names := table.column_names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise RecordError(f"a table has several columns named {twice!r}; rename them")
    if table.num_rows and not names:
        raise RecordError("a table with rows needs at least one column")
    for n, field in enumerate(table.schema):
        if not is_plain:
            _validate(field.name, table.column(n))
        if not is_usable_type(field.type):
            column = _usable(field.name, table.column(n))
            table = table.set_column(n, field.with_type(column.type), column)
    table = _without_row_numbers(table)
    return with_one_dictionary_each(table) if is_plain else copy_of(table)


def _converted(value: Any) -> pa.Table:
    if isinstance(value, pa.Table):
        return value
    if isinstance(value, loaded("polars", "LazyFrame")):
        value = value.collect()
    if is_series(value):
        if value.name is None or value.name == "":
            raise RecordError('a Series needs a name to become a column; give it one with .rename("name")')
        value = value.to_frame()
    if isinstance(value, loaded("pandas", "DataFrame")):
        return _from_pandas(value)
    if isinstance(value, loaded("polars", "DataFrame")):
        if objects := [name for name, kind in value.schema.items() if kind.is_object()]:  # Arrow would get addresses
            raise RecordError(f"the column {objects[0]!r} has Python objects; convert them to a type of Polars")
        return value.to_arrow()
    return pa.RecordBatchReader.from_stream(value).read_all()


def _from_pandas(frame: Any) -> pa.Table:
    """A level of the index that has a name is data, and any other only numbers the rows."""
    levels = enumerate(frame.index.names)
    unused = [n for n, name in levels if name is None or _is_also_a_column(frame, n)]
    has_data = len(unused) < frame.index.nlevels
    for name, column in frame.items():
        if column.dtype == object:
            check_values(str(name), column.dropna().tolist())
    return pa.Table.from_pandas(frame.droplevel(unused) if has_data else frame, preserve_index=has_data, nthreads=1)


def _is_also_a_column(frame: Any, level: int) -> bool:
    values = frame.index.get_level_values(level)
    if values.name in frame.columns and not values.array.equals(frame[values.name].array):
        raise RecordError(f"a frame's index and one of its columns are both named {values.name!r}; rename one")
    return values.name in frame.columns


def _without_row_numbers(table: pa.Table) -> pa.Table:
    """Forget a range that pandas has noted as the index. It would be wrong once rows are picked or joined."""
    notes = table.schema.pandas_metadata
    if not notes or all(isinstance(index, str) for index in notes.get("index_columns", ())):
        return table
    return table.replace_schema_metadata(table.schema.metadata | {b"pandas": json.dumps(notes | {"index_columns": []})})


def _validate(name: str, column: pa.ChunkedArray) -> None:
    try:
        column.validate(full=True)
    except ARROW_ERRORS as error:
        raise RecordError(f"the column {name!r} has a value that is no valid {column.type}: {error}") from None


def _usable(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        usable = pa.chunked_array([usable_array(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]])
    except ARROW_ERRORS:
        usable = column
    if not is_usable_type(usable.type):
        raise RecordError(
            f"the column {name!r} has the type {column.type}, which cannot be sent; convert it to one without runs, "
            f"views or dense unions"
        )
    return usable
