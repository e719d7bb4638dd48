"""One schema for tables whose types differ, such as the files of a glob, or batches of rows with inferred types."""

import pyarrow as pa

from iceflow.codec.columns.layouts import types_in
from iceflow.codec.columns.tables import common_schema, conformed, two_types


def widened(known: pa.Schema, new: pa.Schema) -> pa.Schema:
    """Return a schema for the rows of both, or raise `RecordError`."""
    if not known.names or known.equals(new):
        return known if known.names else new
    schema = common_schema([known, new])
    for name in set(known.names) & set(new.names):
        ours, theirs = known.field(name).type, new.field(name).type
        if _exact_parts(schema.field(name).type) < max(_exact_parts(ours), _exact_parts(theirs)):
            raise two_types(name, ours, theirs)
    return schema


def converted(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with a schema that was `widened` for it. Raise `RecordError` if a value would change."""
    return conformed(table, schema, exact=True)


def _exact_parts(kind: pa.DataType) -> int:
    """Count the texts and decimals in a type. Arrow would make bytes and floats of them to fit another type."""
    return sum(part in (pa.string(), pa.large_string()) or pa.types.is_decimal(part) for part in types_in(kind))
