"""Aggregating row by row, with the ordinary window steps, wherever windows need a state of their own for each key.

A record becomes `(key, accumulator)`. The accumulator is a list with the value of each part of the aggregates. At its
end is the row itself if that is late, since it may have to come out as it went in, and otherwise None.
"""

from collections.abc import Callable
from decimal import MAX_PREC, Context, Decimal
from itertools import product, repeat
from math import nan
from numbers import Integral, Real
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.columns.dicts import value_in
from iceflow.model.errors import RecordError
from iceflow.model.times import LateTime
from iceflow.operators.columns.grouping import (
    END,
    START,
    SUM_DIGITS,
    Aggregate,
    Grouping,
    cannot_add,
    cannot_compare,
    fits_64_bits,
    overflow,
)

_NAN = ()  # stands for NaN in keys and in sets, where it must equal itself
_exact = Context(prec=MAX_PREC)


def _add(a: Any, b: Any) -> Any:
    if type(a) is not Decimal and type(b) is not Decimal:
        return a + b
    return float(a) + float(b) if float in (type(a), type(b)) else _exact.add(a, b)


_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "count": int.__add__,
    "sum": _add,
    "min": lambda a, b: b if b < a or a != a else a,
    "max": lambda a, b: b if b > a or b != b else a,
    "count_distinct": set.__ior__,
}


def as_pairs(grouping: Grouping, batch: RecordBatch) -> RecordBatch:
    pairs = []
    for row, time in zip(batch.rows, batch.times or repeat(None), strict=False):
        key = tuple([_as_key(column, value_in(row, column)) for column in grouping.keys])
        pairs.append((key, [*[_first(part, row) for part in grouping.parts], row if type(time) is LateTime else None]))
    return batch.with_rows(pairs)


def merge(grouping: Grouping, ours: list[Any], theirs: list[Any]) -> list[Any]:
    for at, part in enumerate(grouping.parts):
        if (value := theirs[at]) is not None:
            try:
                ours[at] = value if ours[at] is None else _MERGES[part.function](ours[at], value)
            except TypeError:
                kinds = f"{type(ours[at]).__name__} and {type(value).__name__}"
                raise RecordError(
                    f"the column {part.column!r} has values of two types, {kinds}; convert them to one"
                ) from None
    ours[-1] = None
    return ours


def as_results(grouping: Grouping, bound_type: type, batch: RecordBatch) -> RecordBatch:
    """Turn the results of a window step into dict rows."""
    rows = []
    for (key, (start, end)), accumulator in batch.rows:
        row = {name: nan if type(value) is tuple else value for name, value in zip(grouping.keys, key, strict=True)}
        row[START], row[END] = bound_type(start), bound_type(end)
        values = dict(zip(grouping.parts, accumulator, strict=False))
        for name, aggregate in grouping.results.items():
            row[name] = _result(aggregate, *(values[part] for part in aggregate.parts))
        rows.append(row)
    return batch.with_rows(rows)


def check_sums(grouping: Grouping, results: RecordBatch) -> RecordBatch:
    """Pass the dict rows on, or raise `RecordError` if a sum overflows in one."""
    sums = [(name, aggregate) for name, aggregate in grouping.results.items() if aggregate.function == "sum"]
    for row, (name, aggregate) in product(results.rows, sums):
        if _overflows(row[name]):
            raise overflow(name, aggregate, row[name])
    return results


def as_late_rows(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([accumulator[-1] for _, accumulator in batch.rows])


def _first(part: Aggregate, row: Any) -> Any:
    if part.column is None:
        return 1
    value = value_in(row, part.column)
    if part.function == "count":
        return int(value is not None)
    if part.function == "count_distinct":
        return set() if value is None else {_as_key(part.column, value)}
    if part.function != "sum" or value is None:
        return _comparable(part.column, value)
    if not isinstance(value, Real | Decimal):
        raise cannot_add(part.column, type(value).__name__)
    if isinstance(value, Decimal):
        return _comparable(part.column, value)
    return int(value) if isinstance(value, Integral) else float(value)


def _comparable(column: str, value: Any) -> Any:
    if isinstance(value, list | tuple | dict | set):
        raise cannot_compare(column, type(value).__name__)
    if isinstance(value, Decimal) and not value.is_finite():
        raise RecordError(f"the column {column!r} has {value!r}, which Arrow cannot hold; convert it to a float")
    return value


def _as_key(column: str, value: Any) -> Any:
    if _comparable(column, value) != value:
        return _NAN
    return value + 0.0 if isinstance(value, float) else value  # the sum turns -0.0 into 0.0


def _result(aggregate: Aggregate, value: Any, count: int = 0) -> Any:
    if aggregate.function == "mean":
        return float(value) / count if count else None
    return len(value) if aggregate.function == "count_distinct" else value


def _overflows(total: object) -> bool:
    if isinstance(total, Decimal):
        return len(total.as_tuple().digits) > SUM_DIGITS
    return isinstance(total, int) and not fits_64_bits(total)
