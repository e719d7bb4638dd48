"""The table behind an `Items` that was given a data frame or an Arrow table."""

from typing import Any

import mmh3
import pyarrow as pa
import pyarrow.compute as pc

from iceflow.codec.columns.arrays import contiguous, to_numpy
from iceflow.codec.columns.frames import as_table
from iceflow.codec.columns.tables import values_of
from iceflow.codec.digests import digest_of
from iceflow.model.errors import ConfigError, RecordError

_READ_BYTES = 2 * 2**20
_DIGEST_ROWS = 2**16  # it is part of what a digest means, so it must not change


class TableItems:
    """Holds a copy of the rows, so later changes to a frame do not reach the flow."""

    def __init__(self, frame: Any) -> None:
        try:
            self.table = as_table(frame)
        except RecordError as error:
            raise ConfigError(f"Items cannot take this {type(frame).__name__}: {error}") from None
        self._rows_at_once = _READ_BYTES * len(self) // max(self.table.nbytes, len(self), 1) + 1

    def __len__(self) -> int:
        return len(self.table)

    def read(self, start: int, end: int) -> pa.Table:
        """Return the first of these rows, as many as suit one read."""
        return self.table[start : min(start + self._rows_at_once, end)]

    def digest(self) -> str:
        """Return a digest of the names and values. It does not depend on how they are laid out in memory."""
        digest = mmh3.mmh3_x64_128(digest_of(self.table.column_names))
        for column in self.table.columns:
            for start in range(0, len(column), _DIGEST_ROWS):
                _add_values(digest, contiguous(column[start : start + _DIGEST_ROWS]))
        return digest.digest().hex()


def _add_values(digest: mmh3.mmh3_x64_128, values: pa.Array) -> None:
    """Nulls are taken out first, since the bytes in their places may be anything."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    digest.update(to_numpy(values.is_null()).tobytes())
    values, kind = values.drop_null(), values.type
    if not len(values):
        return
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        values = values.cast(pa.large_binary())
        lengths = to_numpy(pc.binary_length(values))
        digest.update(lengths.tobytes())
        digest.update(pa.concat_arrays([values]).buffers()[2][: int(lengths.sum())])  # that copy begins at offset 0
    elif pa.types.is_boolean(kind):
        digest.update(to_numpy(values).tobytes())
    elif pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        digest.update(str(kind).encode())
        digest.update(values.buffers()[1].slice(values.offset * kind.byte_width, len(values) * kind.byte_width))
    else:
        digest.update(digest_of(values_of("", values)))
