"""Partial aggregates as Arrow columns.

A table of *partials* has the key columns, then `END`, for sliding windows `LAST`, and then a column for each part of
the aggregates. Each of its rows stands for some records of one key and pane, and rows can be merged in any order.

Sums are wider than their results, so that whether one overflows does not depend on that order. A column for
`count_distinct` holds the values themselves, and counts as a part of the key until the window is complete.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.arrays import Column, Numbers, from_numpy, to_numpy
from iceflow.codec.columns.dicts import no_column
from iceflow.codec.columns.engine import group
from iceflow.codec.columns.tables import (
    ARROW_ERRORS,
    alike_rows,
    array_of,
    column_of,
    concat_tables,
    empty_table,
    names_in,
)
from iceflow.model.errors import BadRows, RecordError
from iceflow.operators.columns.grouping import SUM_DIGITS, Aggregate, Grouping, cannot_add, cannot_compare, overflow
from iceflow.operators.columns.times import open_window_ends
from iceflow.operators.windows.shapes import SlidingAssigner, WindowAssigner

END = "end"  # of the first window that the row is still to be part of; 0 without windows
LAST = "last"  # the end of its last window

_INT_SUM = pa.decimal128(38, 0)
_DECIMAL_SUM_DIGITS = 58  # enough for 2**64 values of `SUM_DIGITS`, and few enough to be widened to another scale
_MERGED_BY = {"count": "sum", "sum": "sum", "min": "min", "max": "max"}


def partials_of(
    grouping: Grouping, assigner: WindowAssigner | None, batch: RecordBatch, *, merges: bool
) -> RecordBatch:
    """The step before the shuffle. It leaves out the records that are in no open window."""
    panes: dict[str, Numbers] = {END: np.zeros(len(batch), np.int8)}
    is_taken = None
    if assigner is not None:
        first, last = open_window_ends(assigner, batch)
        panes = {END: first, LAST: last} if isinstance(assigner, SlidingAssigner) else {END: first}
        is_taken = None if first is last else first <= last
    tables = []
    for positions, table in _tables_of(grouping, batch):
        own = {name: from_numpy(ends if len(table) == len(ends) else ends[positions]) for name, ends in panes.items()}
        try:
            lifted = _lifted(grouping, table, own)
        except RecordError as error:
            raise BadRows(dict.fromkeys(positions or [0], error)) from None
        keep = None if is_taken is None else from_numpy(is_taken if len(table) == len(batch) else is_taken[positions])
        tables += lifted if keep is None else [part.filter(keep) for part in lifted]
    partials = concat_tables(tables)
    return ColumnBatch(merged(grouping, partials) if merges else partials, batch.tag, key_columns=len(grouping.keys))


def merged(grouping: Grouping, partials: pa.Table) -> pa.Table:
    """Return the same partials in as few rows as can be."""
    functions = {_name(part): _MERGED_BY[part.function] for part in grouping.parts if part.function in _MERGED_BY}
    keys = [name for name in partials.column_names if name not in functions]
    return _grouped(partials, keys, functions).select(partials.column_names)


def totals(grouping: Grouping, partials: pa.Table) -> pa.Table:
    """Return one row for each key and `END`, in which each part has its final value."""
    functions = {_name(part): _MERGED_BY.get(part.function, part.function) for part in grouping.parts}
    return _grouped(partials, [*map(_key_name, grouping.keys), END], functions)


def results(
    grouping: Grouping, totals: pa.Table, bounds: Mapping[str, Column]
) -> tuple[pa.Table, dict[int, Exception]]:
    """Return the result rows for `totals`, with the columns in `bounds` between the keys and the aggregates.

    Also return, by position, the errors of the rows in which a sum overflows. There the sum is None.
    """
    columns = {key: totals[_key_name(key)] for key in grouping.keys} | dict(bounds)
    errors: dict[int, Exception] = {}
    for name, aggregate in grouping.results.items():
        value, *count = (totals[_name(part)] for part in aggregate.parts)
        if aggregate.function == "mean":
            value = pc.divide(value.cast(pa.float64(), safe=False), count[0].cast(pa.float64(), safe=False))
        elif aggregate.function == "sum" and pa.types.is_decimal(value.type):
            value = _narrowed(name, aggregate, value, errors)
        columns[name] = value
    return pa.table(columns), errors


def _tables_of(grouping: Grouping, batch: RecordBatch) -> list[tuple[Sequence[int], pa.Table]]:
    """Return the columns that are needed, for groups of records with their positions."""
    if batch.columns is not None:
        return [(range(len(batch)), batch.columns)]
    names, tables = names_in(batch.rows), []
    for positions, columns in alike_rows(batch.rows, grouping.columns):
        if missing := [name for name in grouping.columns if name not in columns]:
            raise BadRows(dict.fromkeys(positions, no_column(missing[0], set(names) - set(missing))))
        arrays = {name: array_of(name, values) for name, values in columns.items()}
        tables.append((positions, pa.table(arrays or {"": pa.nulls(len(positions))})))
    return tables


def _lifted(grouping: Grouping, table: pa.Table, panes: Mapping[str, Column]) -> list[pa.Table]:
    """Return partials with a row for each record, and with another for each `count_distinct` after the first."""
    keys = {_key_name(key): _as_key(key, column_of(table, key)) for key in grouping.keys} | dict(panes)
    values = {_name(part): _lifted_part(part, table) for part in grouping.parts}
    # In one row, the values of several such columns would be kept in all their combinations.
    apart = [_name(part) for part in grouping.parts if part.function == "count_distinct"][1:]
    further = [pa.table(keys | {name: values.pop(name)}) for name in apart]
    return [pa.table(keys | values), *further]


def _lifted_part(part: Aggregate, table: pa.Table) -> Column:
    column = None if part.column is None else column_of(table, part.column)
    if column is None or part.function == "count":
        has_nulls = column is not None and column.null_count
        return column.is_valid().cast(pa.int64()) if has_nulls else from_numpy(np.ones(len(table), np.int64))  # type: ignore[union-attr]
    if part.function == "sum":
        return _widened(part.column, _plain(column))
    return _as_key(part.column, column) if part.function == "count_distinct" else _comparable(part.column, column)


def _plain(column: Column) -> Column:
    if pa.types.is_dictionary(column.type):
        return _plain(column.cast(column.type.value_type))
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def _comparable(name: str | None, column: Column) -> Column:
    if pa.types.is_nested((column := _plain(column)).type):
        raise cannot_compare(name, column.type)
    return column


def _as_key(name: str | None, column: Column) -> Column:
    """Arrow compares keys by their bytes, so floats that are to be equal must be made the same."""
    if not pa.types.is_floating((column := _comparable(name, column)).type):
        return column
    return pc.if_else(pc.is_nan(column), pa.scalar(np.nan, column.type), pc.add(column, pa.scalar(0.0, column.type)))


def _widened(name: str | None, column: Column) -> Column:
    kind = column.type
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return (column.cast(pa.int8()) if pa.types.is_boolean(kind) else column).cast(_INT_SUM)
    if pa.types.is_decimal(kind) and kind.precision <= SUM_DIGITS:
        return column.cast(pa.decimal256(_DECIMAL_SUM_DIGITS, kind.scale))
    if not pa.types.is_null(kind):
        raise cannot_add(name, kind)
    return column


def _narrowed(name: str, aggregate: Aggregate, total: Column, errors: dict[int, Exception]) -> Column:
    of_ints = total.type == _INT_SUM
    kind = pa.int64() if of_ints else pa.decimal128(SUM_DIGITS, total.type.scale)
    try:
        return total.cast(kind)
    except ARROW_ERRORS:
        values = total.to_pylist()
    for at, value in enumerate(values):
        if value is not None and not (
            -(2**63) <= value < 2**63 if of_ints else value.adjusted() < SUM_DIGITS - kind.scale
        ):
            errors[at], values[at] = overflow(name, aggregate, value, of_ints=of_ints), None
    return pa.array(values, total.type).cast(kind)


def _grouped(partials: pa.Table, keys: list[str], functions: Mapping[str, str]) -> pa.Table:
    """Group with Arrow, and mend where its rules differ from ours: for NaN, and for columns that have no type."""
    typed = {name: function for name, function in functions.items() if not pa.types.is_null(partials[name].type)}
    floats = [
        name for name, function in typed.items() if function == "max" and pa.types.is_floating(partials[name].type)
    ]
    are_nan = {name: is_nan for name in floats if pc.any(is_nan := pc.is_nan(partials[name])).as_py()}
    given = {name: partials[name] for name in (*keys, *typed)} | {f"NaN in {name}": c for name, c in are_nan.items()}
    for name, function in typed.items():
        if function in ("min", "max") and pa.types.is_duration(given[name].type):  # Arrow cannot compare those
            given[name] = given[name].cast(pa.int64())
    grouped = group(pa.table(given), keys, typed | {f"NaN in {name}": "any" for name in are_nan})
    columns = {key: grouped[key] for key in keys}
    for name, function in functions.items():
        kind = partials[name].type
        if function == "count_distinct":
            columns[name] = grouped[name] if name in typed else from_numpy(np.zeros(len(grouped), np.int64))
        elif name in are_nan:
            columns[name] = pc.if_else(grouped[f"NaN in {name}"], pa.scalar(np.nan, kind), grouped[name])
        else:
            columns[name] = grouped[name].cast(kind) if name in typed else pa.nulls(len(grouped))
    return pa.table(columns)


def ends_of(partials: pa.Table, column: str = END) -> Numbers:
    return to_numpy(partials[column])


def with_ends(partials: pa.Table, ends: Numbers) -> pa.Table:
    return partials.set_column(partials.schema.get_field_index(END), END, from_numpy(ends))


def result_schema(grouping: Grouping, schema: pa.Schema, bounds: Mapping[str, pa.DataType]) -> pa.Schema:
    """Return the schema of the results for input of this schema, or raise `RecordError` if they cannot be computed."""
    partials = concat_tables(_lifted(grouping, empty_table(schema), {END: pa.nulls(0, pa.int64())}))
    empty_bounds = {name: pa.nulls(0, kind) for name, kind in bounds.items()}
    return results(grouping, totals(grouping, partials), empty_bounds)[0].schema


def _key_name(key: str) -> str:
    return f"key {key}"


def _name(part: Aggregate) -> str:
    return part.function if part.column is None else f"{part.function} of {part.column}"
