"""Making a table of the records that a Parquet sink takes."""

from typing import Any

import pyarrow as pa

from iceflow.codec.columns.tables import table_of
from iceflow.codec.plain_values import named_fields
from iceflow.model.errors import RecordError


def table_of_records(records: list[Any], columns: tuple[str, ...] | None) -> pa.Table:
    """Return a row for each record, or raise `RecordError`. `columns` names the fields of tuples and lists."""
    return table_of([record if type(record) is dict else _as_dict(record, columns) for record in records])


def _as_dict(record: Any, columns: tuple[str, ...] | None) -> dict[Any, Any]:
    if (fields := named_fields(record)) is not None:
        named = dict(fields)
        # A named tuple that shares no name with the columns is written by position.
        if not (columns and isinstance(record, tuple) and named.keys().isdisjoint(columns)):
            return named
    if not isinstance(record, tuple | list):
        raise RecordError("a row is a dict, a dataclass, a tuple or a list; convert it in a step before the sink")
    if columns is None:
        raise RecordError("its fields have no names; name them with columns=[...]")
    if len(record) != len(columns):
        raise RecordError(f"there are {len(columns)} columns; convert it in a step before the sink")
    return dict(zip(columns, record, strict=True))
