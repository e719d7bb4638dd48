"""Writing tables as one Parquet file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from iceflow.codec.columns.tables import empty_table
from iceflow.io.files.parquet.schemas import converted
from iceflow.model.errors import RecordError

_GROUP_ROWS = 2**18  # a row group ends at this many rows or bytes, and is held in memory until then
_GROUP_BYTES = 32 * 2**20
_MOST_PIECES = 256  # more tables than this are joined while they wait, since each has a cost of its own


def write_parquet(
    file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], notes: Mapping[bytes, bytes] | None = None
) -> None:
    """Write a whole file. `schema` has been `widened` for all the tables, and `notes` go into the footer."""
    with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
        for group in _row_groups(converted(table, schema) for table in tables):
            writer.write_table(group)
        if notes:
            writer.add_key_value_metadata(notes)


def require_storable(schema: pa.Schema) -> None:
    """Raise `RecordError` if Parquet cannot hold the type of some column."""
    if _is_storable(schema):
        return
    field = next(field for field in schema if not _is_storable(pa.schema([field])))
    raise RecordError(f"the column {field.name!r} has a {field.type}, which Parquet cannot hold; convert it")


def _is_storable(schema: pa.Schema) -> bool:
    try:
        pq.write_table(empty_table(schema), pa.MockOutputStream())
    except (pa.ArrowException, OSError):
        return False
    return True


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    rows = size = joined = 0
    for table in tables:
        waiting.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, rows, size, joined = [], 0, 0, 0
        elif len(waiting) - joined > _MOST_PIECES:
            waiting[joined:] = [pa.concat_tables(waiting[joined:]).combine_chunks()]
            joined += 1
    if rows:
        yield pa.concat_tables(waiting).combine_chunks()
