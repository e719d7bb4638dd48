"""Tables as bytes, in Arrow's IPC stream format. It holds only data, and is validated in full before it is used.

A stream must bring a bit for each value that it claims. Some values take no room, such as those of a column of the type
null, so the writer adds zeros after the end of the stream where that is needed. See docs/records.md.
"""

from typing import Any

import pyarrow as pa

from iceflow.codec.columns.claims import BatchClaims, check_schema, claims_of
from iceflow.codec.columns.layouts import is_usable, with_one_dictionary_each, with_short_dictionaries
from iceflow.model.errors import Malformed

_VALUES_PER_BYTE = 8
_WRITING = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V5, use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)


def encode_table(table: pa.Table) -> bytes:
    stream = _stream_of(table)
    least_bytes = -(-_values_in(_claims_in(stream)) // _VALUES_PER_BYTE)
    encoded: bytes = stream.to_pybytes()
    return encoded.ljust(least_bytes, b"\0")


def decode_table(raw: bytes, rows: int | None = None) -> pa.Table:
    """Return a table that points into `raw`, or raise `Malformed`. The bytes may come from the network.

    `rows` is how many it should have, if that is known.
    """
    try:
        claims = _claims_in(raw)
        if _values_in(claims) > _VALUES_PER_BYTE * len(raw):
            raise Malformed(f"columns that claim {_values_in(claims)} values, and bring only {len(raw)} bytes")
        found = sum(batch.rows for kind, batch in claims if kind == "record batch")
        if rows is not None and found != rows:
            raise Malformed(f"columns of {found} rows, while their manifest lists {rows}")
        table = pa.ipc.open_stream(raw, options=_READING).read_all()
        if len(set(table.column_names)) < table.num_columns or not is_usable(table.schema):
            raise Malformed("columns with the same name, or of a type that is never sent")
        table.validate(full=True)
    except (Malformed, MemoryError):
        raise
    except Exception as error:  # Arrow raises several kinds, and an extension type that a library has registered any
        raise Malformed(f"bad columns: {str(error)[:200]}") from None
    return table


def copy_of(table: pa.Table) -> pa.Table:
    """Return an equal table that shares no memory with this one."""
    return pa.ipc.open_stream(_stream_of(table), options=_READING).read_all()


def _stream_of(table: pa.Table) -> pa.Buffer:
    table = with_one_dictionary_each(with_short_dictionaries(table)).combine_chunks()
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema, options=_WRITING) as writer:
        writer.write_table(table)
    return stream.getvalue()


def _claims_in(stream: Any) -> list[tuple[str, BatchClaims]]:
    """Return the kind and the claims of each message but the schema. Refuse all that `encode_table` never writes."""
    claims: list[tuple[str, BatchClaims]] = []
    for message in pa.ipc.MessageReader.open_stream(stream):
        kind, header = message.type, message.metadata.to_pybytes()
        if message.metadata_version != pa.ipc.MetadataVersion.V5:  # V4 has another way to announce compression
            raise Malformed("columns in another version of Arrow's format than V5")
        if kind == "schema":
            check_schema(header)
            continue
        batch = claims_of(header, is_dictionary=kind == "dictionary")
        if batch.is_compressed or batch.buffer_bytes > message.body.size:
            raise Malformed("columns whose buffers are compressed or overlap")
        claims.append((kind, batch))
    return claims


def _values_in(claims: list[tuple[str, BatchClaims]]) -> int:
    return sum(max(batch.rows, batch.values) for _, batch in claims)
