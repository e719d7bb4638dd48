"""The steps before the shuffle, which turn records into partial aggregates, and notice those that are too late.

To *lift* a record is to make partials that stand for it alone. That is where a bad record shows.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.arrays import Column, Numbers, from_numpy
from iceflow.codec.columns.dicts import no_column
from iceflow.codec.columns.tables import (
    ARROW_ERRORS,
    alike_rows,
    array_of,
    column_of,
    empty_table,
    names_in,
)
from iceflow.model.errors import BadRows, RecordError
from iceflow.operators.columns.expressions import wrong_types
from iceflow.operators.columns.grouping import SUM_DIGITS, Aggregate, Grouping, cannot_add, cannot_compare
from iceflow.operators.columns.partials import (
    END,
    INT_SUM,
    LAST,
    concat_partials,
    decimal_sum,
    float_scalar,
    key_name,
    merged,
    part_name,
    results,
    totals,
)
from iceflow.operators.columns.times import open_window_ends, too_late
from iceflow.operators.windows.shapes import SlidingAssigner, WindowAssigner

_LEAST_TO_MERGE = 32  # fewer rows are sent as they are, since merging has a fixed cost


def partials_of(
    grouping: Grouping, assigner: WindowAssigner | None, batch: RecordBatch, *, merges: bool
) -> RecordBatch:
    """Return the partials of the records that are in an open window."""
    panes: dict[str, Numbers] = {END: np.zeros(len(batch), np.int8)}
    is_taken = None
    if assigner is not None:
        first, last = open_window_ends(assigner, batch)
        panes = {END: first, LAST: last} if isinstance(assigner, SlidingAssigner) else {END: first}
        is_taken = None if first is last else first <= last
    tables = []
    for positions, lifted in _lifted_groups(grouping, batch, panes):
        keep = None if is_taken is None else from_numpy(_at(positions, is_taken))
        tables += lifted if keep is None else [table.filter(keep) for table in lifted]
    partials = concat_partials(tables)
    if merges and len(partials) >= _LEAST_TO_MERGE:
        partials = merged(grouping, partials)
    return ColumnBatch(partials, batch.tag, key_columns=len(grouping.keys))


def missed_windows(grouping: Grouping, assigner: WindowAssigner, batch: RecordBatch) -> RecordBatch:
    """Return `(None, (time, row, is_taken))` for each late record that has missed a window, and whether any took it.

    Bad records are left out, since `partials_of` rejects them.
    """
    if not (positions := too_late(assigner, batch)):
        return RecordBatch([], batch.tag)
    late = batch.take(positions)
    if not _can_lift(grouping, late):
        late = late.where([_can_lift(grouping, late.slice(at, at + 1)) for at in range(len(late))])
    first, last = open_window_ends(assigner, late)
    notices = zip(late.times or (), late.rows, (first <= last).tolist(), strict=True)
    return RecordBatch([(None, notice) for notice in notices], batch.tag)


def result_schema(grouping: Grouping, schema: pa.Schema, bounds: Mapping[str, pa.DataType]) -> pa.Schema:
    """Return the schema of the results for input of this schema, or raise `RecordError` if they cannot be computed."""
    partials = concat_partials(_lifted(grouping, empty_table(schema), {END: pa.nulls(0, pa.int64())}))
    empty_bounds = {name: pa.nulls(0, kind) for name, kind in bounds.items()}
    return results(grouping, totals(grouping, partials), empty_bounds)[0].schema


def _can_lift(grouping: Grouping, batch: RecordBatch) -> bool:
    try:
        _lifted_groups(grouping, batch, {})
    except RecordError:
        return False
    return True


def _lifted_groups(
    grouping: Grouping, batch: RecordBatch, panes: Mapping[str, Numbers]
) -> list[tuple[Sequence[int], list[pa.Table]]]:
    """Lift the records in groups whose values have the same types, and return each group with its positions."""
    groups = []
    for positions, table in _tables_of(grouping, batch):
        try:
            own_panes = {name: from_numpy(_at(positions, ends)) for name, ends in panes.items()}
            groups.append((positions, _lifted(grouping, table, own_panes)))
        except _TooManyDigits:
            raise
        except RecordError as error:
            if batch.columns is None:
                raise wrong_types(positions, table, error) from None
            raise BadRows(dict.fromkeys(positions, error)) from None
    return groups


def _at(positions: Sequence[int], values: Numbers) -> Numbers:
    return values if len(positions) == len(values) else values[positions]


def _tables_of(grouping: Grouping, batch: RecordBatch) -> list[tuple[Sequence[int], pa.Table]]:
    """Return the columns that are needed, for groups of records with their positions."""
    if batch.columns is not None:
        return [(range(len(batch)), batch.columns)]
    rows, tables = batch.rows, []
    names_in(rows)  # refuses what is no dict row
    for positions, columns in alike_rows(rows, grouping.columns):
        if missing := [name for name in grouping.columns if name not in columns]:
            raise BadRows({at: no_column(missing[0], rows[at]) for at in positions})
        arrays = {name: array_of(name, values) for name, values in columns.items()}
        tables.append((positions, pa.table(arrays or {"": pa.nulls(len(positions))})))
    return tables


def _lifted(grouping: Grouping, table: pa.Table, panes: Mapping[str, Column]) -> list[pa.Table]:
    """Return partials with a row for each record, and with another for each `count_distinct` after the first."""
    keys = {key_name(key): _as_key(key, column_of(table, key)) for key in grouping.keys} | dict(panes)
    values = {part_name(part): _lifted_part(part, table) for part in grouping.parts}
    # In one row, the values of several such columns would be kept in all their combinations.
    apart = [part_name(part) for part in grouping.parts if part.function == "count_distinct"][1:]
    further = [pa.table(keys | {name: values.pop(name)}) for name in apart]
    return [pa.table(keys | values), *further]


def _lifted_part(part: Aggregate, table: pa.Table) -> Column:
    if part.column is None:
        return _ones(len(table))
    column = column_of(table, part.column)
    if part.function == "count":
        has_nulls = column.null_count or pa.types.is_dictionary(column.type)  # its dictionary may have one
        return column.is_valid().cast(pa.int64()) if has_nulls else _ones(len(table))
    if part.function == "sum":
        return _widened(part.column, _plain(column))
    return _as_key(part.column, column) if part.function == "count_distinct" else _ordered(part.column, column)


def _ones(count: int) -> Column:
    return from_numpy(np.ones(count, np.int64))


def _plain(column: Column) -> Column:
    if pa.types.is_dictionary(column.type):
        return _plain(column.cast(column.type.value_type))
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def _ordered(name: str, column: Column) -> Column:
    column = _plain(column)
    if pa.types.is_nested(getattr(column.type, "storage_type", column.type)) or pa.types.is_interval(column.type):
        raise cannot_compare(name, column.type)
    return column


def _as_key(name: str, column: Column) -> Column:
    """Arrow compares keys by their bytes, so floats that are to be equal must be made the same."""
    if not pa.types.is_floating(kind := (column := _ordered(name, column)).type):
        return column
    return pc.if_else(pc.is_nan(column), float_scalar(np.nan, kind), pc.add(column, float_scalar(0.0, kind)))


def _widened(name: str, column: Column) -> Column:
    kind = column.type
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return (column.cast(pa.int8()) if pa.types.is_boolean(kind) else column).cast(INT_SUM)
    if pa.types.is_decimal(kind):
        try:
            return column.cast(decimal_sum(kind.scale))
        except ARROW_ERRORS:
            raise _TooManyDigits(
                f"the column {name!r} has a decimal of more than {SUM_DIGITS} digits, which sum and mean cannot add "
                f"up; round it, or cast it to a float"
            ) from None
    if not pa.types.is_null(kind):
        raise cannot_add(name, kind)
    return column


class _TooManyDigits(RecordError):
    """Unlike the other errors of lifting, this is about some values of a column, and not about its type."""
