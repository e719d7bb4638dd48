"""One schema for tables whose types differ, such as the files of a glob, or batches of rows with inferred types."""

import pyarrow as pa

from iceflow.codec.columns.layouts import types_in
from iceflow.codec.columns.tables import ARROW_ERRORS, common_schema, two_types
from iceflow.model.errors import RecordError


def widened(known: pa.Schema, new: pa.Schema) -> pa.Schema:
    """Return a schema for the rows of both, or raise `RecordError`. Times in several zones get the known zone."""
    if not known.names or known.equals(new):
        return known if known.names else new
    ours, theirs = dict(zip(known.names, known.types, strict=True)), dict(zip(new.names, new.types, strict=True))
    for name in ours.keys() & theirs.keys():
        ours[name], theirs[name] = _comparable(ours[name], theirs[name])
    schema = common_schema([pa.schema(ours), pa.schema(theirs)])
    for name in ours.keys() & theirs.keys():
        if _exact_parts(schema.field(name).type) < max(_exact_parts(ours[name]), _exact_parts(theirs[name])):
            raise two_types(name, ours[name], theirs[name])
    return schema


def converted(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with a schema that was `widened` for it. Raise `RecordError` if a value would change."""
    if table.schema.equals(schema):
        return table.replace_schema_metadata(schema.metadata)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for field in schema:
        try:
            has_it = field.name in columns
            columns[field.name] = columns[field.name].cast(field.type) if has_it else pa.nulls(len(table), field.type)
        except ARROW_ERRORS as error:
            raise RecordError(
                f"the column {field.name!r} has values of two types, and {field.type} cannot hold one of its "
                f"{columns[field.name].type} values ({error}); convert them to one"
            ) from None
    return pa.table([columns[name] for name in schema.names], schema=schema)


def _exact_parts(kind: pa.DataType) -> int:
    """Count the texts and decimals in a type. Arrow would make bytes and floats of them to fit another type."""
    return sum(part in (pa.string(), pa.large_string()) or pa.types.is_decimal(part) for part in types_in(kind))


def _comparable(one: pa.DataType, other: pa.DataType) -> tuple[pa.DataType, pa.DataType]:
    """Remove the differences between two types that Arrow will not bridge, although they do not change any value."""
    if pa.types.is_dictionary(one) != pa.types.is_dictionary(other) and pa.null() not in (one, other):
        one, other = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (one, other))
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and one.tz and other.tz:
        other = pa.timestamp(other.unit, one.tz)
    return one, other
