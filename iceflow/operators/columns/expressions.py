"""Evaluating `pyarrow.compute` expressions, on columns and on dict rows."""

from collections.abc import Mapping, Sequence
from itertools import compress, islice, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.arrays import Column, from_numpy, to_numpy
from iceflow.codec.columns.engine import project
from iceflow.codec.columns.tables import ARROW_ERRORS, alike_rows, array_of, column_of, empty_table, names_in, values_of
from iceflow.model.errors import BadRows, RecordError

# A column that has only None has no type, and most functions refuse it. It is then tried with each of these.
_STAND_INS = (pa.float64(), pa.string(), pa.bool_(), pa.timestamp("us", "UTC"), pa.int64(), pa.list_(pa.null()))
_MOST_TRIES = len(_STAND_INS) ** 3


def keep_where(condition: Any, batch: RecordBatch) -> RecordBatch:
    """Return the records for which the condition is true. As in SQL, those for which it is None are left out."""
    if isinstance(batch, ColumnBatch):
        keep = evaluate(condition, batch.columns)
        if not (pa.types.is_boolean(keep.type) or pa.types.is_null(keep.type)):
            raise _no_condition(condition, keep.type)
        keep = keep.cast(pa.bool_())
        return batch.where(to_numpy(pc.and_kleene(keep, keep.is_valid()) if keep.null_count else keep))
    values = evaluate_on_rows(condition, batch.rows)
    if others := set(map(type, values)) - {bool, type(None)}:
        raise _no_condition(condition, others.pop().__name__)
    return batch.where(values)


def projected(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Return a table with these columns, each of which is given as the name of an old one or as an expression."""
    arrays = [column_of(table, c) if isinstance(c, str) else evaluate(c, table) for c in columns.values()]
    return pa.table(arrays, names=list(columns))


def evaluate(expression: Any, table: pa.Table) -> Column:
    """Return the expression's value in each row, or raise `RecordError`."""
    try:
        return project(table, expression)
    except ARROW_ERRORS as error:
        failure = _failed(expression, error)
    try:
        project(empty_table(table.schema), expression)
    except ARROW_ERRORS:  # it is the types that do not fit, and not some of the values
        if (values := _with_stand_in_types(expression, table)) is not None:
            return values
        raise BadRows(dict.fromkeys(range(len(table) or 1), failure)) from None
    raise failure


def evaluate_on_rows(expression: Any, rows: list[Any]) -> list[Any]:
    """Do as `evaluate` does. Only the columns whose names are in the expression's text are turned into Arrow's."""
    text, results = str(expression), [None] * len(rows)
    names = [name for name in names_in(rows) if isinstance(name, str) and (name in text or "FieldPath" in text)]
    for positions, columns in alike_rows(rows, names):
        arrays, refusal = {}, None
        for name, values in columns.items():
            try:
                arrays[name] = array_of(name, values)
            except RecordError as error:  # that matters only if the expression does use the column
                refusal = error
        table = pa.table(arrays or {"": from_numpy(np.zeros(len(positions), bool))})
        try:
            values = values_of(text, evaluate(expression, table))
        except BadRows as bad:
            # A column that Arrow cannot hold as a whole may have only a few values that are to blame.
            raise refusal or wrong_types(positions, table, bad.errors[0]) from None
        for at, value in zip(positions, values, strict=True):
            results[at] = value
    return results


def wrong_types(positions: Sequence[int], table: pa.Table, error: Exception) -> Exception:
    """Return what to raise if a step cannot use the types of a table that was made of the dict rows at `positions`.

    A row's None has its type only from the other rows, so such a row is not blamed: it must be tried without them.
    """
    is_complete = np.ones(len(positions), bool)
    for column in table.columns:
        if not pa.types.is_null(column.type):
            is_complete &= to_numpy(column.is_valid())
    blamed = list(compress(positions, is_complete))
    return BadRows(dict.fromkeys(blamed, error)) if blamed else error


def _with_stand_in_types(expression: Any, table: pa.Table) -> Column | None:
    text = str(expression)
    untyped = [n for n, field in enumerate(table.schema) if pa.types.is_null(field.type) and field.name in text]
    for types in islice(product(_STAND_INS, repeat=len(untyped)), _MOST_TRIES) if untyped else ():
        for n, kind in zip(untyped, types, strict=True):
            table = table.set_column(n, table.column_names[n], pa.nulls(len(table), kind))
        try:
            return project(table, expression)
        except ARROW_ERRORS:
            continue
    return None


def _failed(expression: Any, error: Exception) -> RecordError:
    cause = str(error).partition("\n")[0]
    if cause.startswith("No match for"):
        path = cause.partition("FieldRef.Name(")[2].partition(") in ")[0]
        name = path[:-1].replace(") FieldRef.Name(", ".") if "FieldRef.Nested(" in cause else path
        cause = f"there is no column {name!r}"
    elif "has no kernel matching input types" in cause:
        cause += "; read the columns as other types with the source's `types`, or convert them with .cast(...)"
    return RecordError(f"the expression {expression!s:.200} cannot be computed: {cause:.300}")


def _no_condition(condition: Any, kind: object) -> RecordError:
    return RecordError(f"the expression of filter must give true or false, and {condition!s:.200} gives {kind}")
