"""The fuzz target for batches of columns."""

from contextlib import suppress

import pyarrow as pa

from iceflow.codec.batch import RecordBatch
from iceflow.codec.records import pack
from iceflow.codec.types.registry import EncodedColumns
from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag
from tests.codec.tables import arrow_table

MAX_ARROW_BYTES = 2**20  # `tracemalloc` does not see what Arrow allocates


def columns(data):
    """The first byte says whether a whole batch follows, or only its Arrow stream."""
    before = pa.total_allocated_bytes()
    raw = data[1:] if data[:1] == b"\0" else pack(EncodedColumns(data[1:], b"", b"", "", -1))
    with suppress(RecordError):  # a value that Python cannot hold
        batch = RecordBatch.decode(raw, Tag(0))
        assert pa.total_allocated_bytes() - before < MAX_ARROW_BYTES and len(batch) <= 8 * len(data)
        if batch.columns is not None:
            assert len(RecordBatch.decode(batch.encode(), Tag(0))) == len(batch)
            assert len(batch.take(range(min(len(batch), 2)))) == min(len(batch), 2) or not batch.columns.num_columns
        assert len(batch.rows) == len(batch)


def columns_samples():
    table = arrow_table()
    batches = [RecordBatch.from_arrow(table.select([name]), Tag(0)) for name in table.column_names]
    late = batches[0].with_times([1, 2, 3]).marked_late({1: 5}, "with_time-1")
    return [*(b"\1" + batch.to_value().table for batch in batches), b"\0" + late.encode()]
