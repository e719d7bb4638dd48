"""Stateless steps that name columns, as functions from one batch to another. Only `map_arrow` makes columns of rows."""

import reprlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from iceflow.codec.batch import ColumnBatch, RecordBatch
from iceflow.codec.columns.dicts import value_in
from iceflow.codec.columns.extra import has_arrow_stream
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag
from iceflow.operators.calls import then


def times_in_column(name: str, unit: str, batch: RecordBatch) -> RecordBatch:
    """The step of a `with_time` that was given a column's name. For what it returns, see `Stamp`."""
    if not isinstance(batch, ColumnBatch):
        return batch.with_times([value_in(row, name) for row in batch.rows])
    from iceflow.operators.columns.times import event_times_in

    return ColumnBatch(batch.columns, batch.tag, event_times_in(batch.columns, name, unit))


def select(columns: Mapping[str, Any], batch: RecordBatch) -> RecordBatch:
    """Return a batch with these columns, each of which is given as the name of an old one or as an expression."""
    if isinstance(batch, ColumnBatch):
        from iceflow.operators.columns.expressions import projected

        return batch.with_columns(projected(batch.columns, columns))
    values = [_values_for_rows(column, batch.rows) for column in columns.values()]
    return batch.with_rows([dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)])


def _values_for_rows(column: Any, rows: list[Any]) -> list[Any]:
    if isinstance(column, str):
        return [value_in(row, column) for row in rows]
    from iceflow.operators.columns.expressions import evaluate_on_rows

    return evaluate_on_rows(column, rows)


def map_arrow(fn: Callable[[Any], Any], batch: RecordBatch) -> RecordBatch | Awaitable[RecordBatch]:
    from iceflow.codec.columns.tables import table_of

    return then(fn(table_of(batch.rows) if batch.columns is None else batch.columns), partial(_as_columns, batch.tag))


def _as_columns(tag: Tag, result: Any) -> RecordBatch:
    if not has_arrow_stream(result):
        raise RecordError(
            f"the function of map_arrow must return a pyarrow.Table, or a Polars or pandas DataFrame, not "
            f"{type(result).__name__} {reprlib.repr(result):.100}"
        )
    return RecordBatch.from_arrow(result, tag)
