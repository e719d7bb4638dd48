"""Partial aggregates as Arrow columns.

A table of *partials* has the key columns, then `END`, for sliding windows `LAST`, and then a column for each part of
the aggregates. Each of its rows stands for some records of one key and pane, and rows can be merged in any order.

Sums are wider than their results, so that whether one overflows does not depend on that order. A column for
`count_distinct` holds the values themselves, and counts as a part of the key until the window is complete.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.columns.arrays import Column, Numbers, comparable, from_numpy, to_numpy
from iceflow.codec.columns.engine import group
from iceflow.codec.columns.tables import (
    ARROW_ERRORS,
    common_schema,
    conformed,
)
from iceflow.operators.columns.grouping import SUM_DIGITS, Aggregate, Grouping, fits_64_bits

END = "end"  # of the first window that the row is still to be part of; 0 without windows
LAST = "last"  # the end of its last window

INT_SUM = pa.decimal128(38, 0)
_DECIMAL_SUM_DIGITS = 66  # far more than `SUM_DIGITS`, and few enough that adding up a table cannot wrap around
_IS_NAN_IF = {"min": "all", "max": "any"}  # of a group's values are
_MERGED_BY = {"count": "sum", "sum": "sum", "min": "min", "max": "max"}


def concat_partials(tables: Sequence[pa.Table]) -> pa.Table:
    """Do as `concat_tables` does, but do not round large ints among floats, since two keys could become one."""
    if len(tables) == 1:
        return tables[0]
    schema = common_schema(_with_one_scale([table.schema for table in tables]))
    return pa.concat_tables([conformed(table, schema, exact=True) for table in tables])


def _with_one_scale(schemas: list[pa.Schema]) -> list[pa.Schema]:
    """Give each sum of decimals its greatest scale. Arrow would add digits for that, and soon run out of them."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas
    scales: dict[str, int] = {}
    for field in chain.from_iterable(schemas):
        if _is_decimal_sum(field.type):
            scales[field.name] = max(field.type.scale, scales.get(field.name, field.type.scale))

    def rescaled(field: pa.Field) -> pa.Field:
        is_sum = field.name in scales and pa.types.is_decimal(field.type)
        return field.with_type(decimal_sum(scales[field.name])) if is_sum else field

    return [pa.schema(map(rescaled, schema)) for schema in schemas]


def decimal_sum(scale: int) -> pa.DataType:
    return pa.decimal256(_DECIMAL_SUM_DIGITS, scale)


def _is_decimal_sum(kind: pa.DataType) -> bool:
    return bool(pa.types.is_decimal256(kind) and kind.precision == _DECIMAL_SUM_DIGITS)


def merged(grouping: Grouping, partials: pa.Table) -> pa.Table:
    """Return the same partials in as few rows as can be."""
    functions = {part_name(part): _MERGED_BY[part.function] for part in grouping.parts if part.function in _MERGED_BY}
    keys = [name for name in partials.column_names if name not in functions]
    return _grouped(partials, keys, functions).select(partials.column_names)


def totals(grouping: Grouping, partials: pa.Table) -> pa.Table:
    """Return one row for each key and `END`, in which each part has its final value."""
    functions = {part_name(part): _MERGED_BY.get(part.function, part.function) for part in grouping.parts}
    return _grouped(partials, [*map(key_name, grouping.keys), END], functions)


def results(
    grouping: Grouping, totals: pa.Table, bounds: Mapping[str, Column]
) -> tuple[pa.Table, dict[int, dict[str, int | Decimal]]]:
    """Return the result rows for `totals`, with the columns in `bounds` between the keys and the aggregates.

    Also return the sums that overflow, by their row's position and their name. In the table they are None.
    """
    columns = {key: totals[key_name(key)] for key in grouping.keys} | dict(bounds)
    overflows: dict[int, dict[str, int | Decimal]] = {}
    for name, aggregate in grouping.results.items():
        value, *count = (totals[part_name(part)] for part in aggregate.parts)
        if aggregate.function == "mean":
            value = pc.divide(value.cast(pa.float64(), safe=False), count[0].cast(pa.float64(), safe=False))
        elif aggregate.function == "sum" and pa.types.is_decimal(value.type):
            value, too_great = _narrowed(value)
            for at, total in too_great.items():
                overflows.setdefault(at, {})[name] = total
        columns[name] = value
    return pa.table(columns), overflows


def _narrowed(sums: Column) -> tuple[Column, dict[int, int | Decimal]]:
    """Return wide sums in the type of the result, and by their positions those that it cannot hold."""
    kind = pa.int64() if sums.type == INT_SUM else pa.decimal128(SUM_DIGITS, sums.type.scale)
    with suppress(*ARROW_ERRORS):
        return sums.cast(kind), {}
    values = {at: value for at, value in enumerate(sums.to_pylist()) if value is not None}
    too_great: dict[int, int | Decimal]
    if sums.type == INT_SUM:
        too_great = {at: int(value) for at, value in values.items() if not fits_64_bits(value)}
    else:
        too_great = {at: value for at, value in values.items() if value.adjusted() >= SUM_DIGITS - kind.scale}
    fitting = [None if at in too_great else values.get(at) for at in range(len(sums))]
    return pa.array(fitting, sums.type).cast(kind), too_great


def _grouped(partials: pa.Table, keys: list[str], functions: Mapping[str, str]) -> pa.Table:
    """Group with Arrow, and mend where its rules differ from ours: for NaN, and for columns that have no type."""
    typed = {name: function for name, function in functions.items() if not pa.types.is_null(partials[name].type)}
    given = {name: comparable(partials[name]) for name in (*keys, *typed)}
    nan_functions = {}  # each for a further column, which says whether a group's result is NaN
    for name, function in typed.items():
        if function in _IS_NAN_IF and pa.types.is_floating(given[name].type):
            is_nan = pc.is_nan(given[name])
            if pc.any(is_nan).as_py():
                given[f"NaN in {name}"], nan_functions[f"NaN in {name}"] = is_nan, _IS_NAN_IF[function]
    grouped = group(pa.table(given), keys, typed | nan_functions)
    columns = {key: _as_type(grouped[key], partials[key].type) for key in keys}
    for name, function in functions.items():
        kind = partials[name].type
        if function == "count_distinct":
            columns[name] = grouped[name] if name in typed else from_numpy(np.zeros(len(grouped), np.int64))
        elif f"NaN in {name}" in nan_functions:
            columns[name] = pc.if_else(grouped[f"NaN in {name}"], float_scalar(np.nan, kind), grouped[name])
        else:
            columns[name] = _as_type(grouped[name], kind) if name in typed else pa.nulls(len(grouped))
    return pa.table(columns)


def _as_type(column: Column, kind: pa.DataType) -> Column:
    return column if column.type == kind else column.cast(kind)


def float_scalar(value: float, kind: pa.DataType) -> pa.Scalar:
    """Unlike `pyarrow.scalar`, this does not import pandas."""
    return from_numpy(np.array([value])).cast(kind)[0]


def ends_of(partials: pa.Table, column: str = END) -> Numbers:
    return to_numpy(partials[column])


def in_order_of_ends(partials: pa.Table) -> pa.Table:
    ends = ends_of(partials)
    return partials if (ends[:-1] <= ends[1:]).all() else partials.take(from_numpy(ends.argsort(kind="stable")))


def with_ends(partials: pa.Table, ends: Numbers) -> pa.Table:
    return partials.set_column(partials.schema.get_field_index(END), END, from_numpy(ends))


def key_name(key: str) -> str:
    return f"key {key}"


def part_name(part: Aggregate) -> str:
    return part.function if part.column is None else f"{part.function} of {part.column}"
