"""Tables as bytes, in Arrow's IPC stream format. It holds only data, and is validated in full before it is used."""

import pyarrow as pa

from iceflow.model.errors import Malformed


def encode_table(table: pa.Table) -> bytes:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    encoded: bytes = stream.getvalue().to_pybytes()
    return encoded


def decode_table(raw: bytes) -> pa.Table:
    """Return a table that points into `raw`, or raise `Malformed`. The bytes may come from the network."""
    try:
        table = pa.ipc.open_stream(raw, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise Malformed(f"bad columns: {str(error)[:200]}") from None
    return table
