"""What the messages of an Arrow IPC stream claim, which must be known before Arrow allocates anything for them.

`pyarrow` does not tell, so this reads the few fields that matter from each message's header, which is a FlatBuffer.
The fields' numbers are those of Arrow's `Message.fbs` and `Schema.fbs`. A damaged header raises `struct.error`.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from iceflow.model.errors import Malformed

_TIMESTAMP = 10  # among the types of a field
_PICKLED_TYPE = b"arrow.py_extension_type"


class BatchClaims(NamedTuple):
    rows: int
    values: int  # in all columns, at every depth
    buffer_bytes: int  # more than the message's body has if buffers overlap
    is_compressed: bool


class _Table(NamedTuple):
    """A table in a FlatBuffer. Its fields have numbers, and any of them may be absent."""

    data: bytes
    at: int

    def number(self, field: int, code: str) -> int:
        return self._read(at, code) if (at := self._find(field)) else 0

    def has(self, field: int) -> bool:
        return self._find(field) > 0

    def table(self, field: int) -> "_Table":
        if not self.has(field):
            raise Malformed("columns whose header lacks a part")
        return _Table(self.data, self._follow(self._find(field)))

    def tables(self, field: int) -> Iterator["_Table"]:
        start, length = self._vector(field)
        return (_Table(self.data, self._follow(start + 4 * n)) for n in range(length))

    def text(self, field: int) -> bytes:
        start, length = self._vector(field)
        return self.data[start : start + length]

    def pairs(self, field: int) -> tuple[int, ...]:
        """Return the numbers in a vector of pairs. A negative one is read as a huge one."""
        start, length = self._vector(field)
        return struct.unpack_from(f"<{2 * length}Q", self.data, start)

    def _vector(self, field: int) -> tuple[int, int]:
        if not (at := self._find(field)):
            return 0, 0
        return self._follow(at) + 4, self._read(self._follow(at), "I")

    def _find(self, field: int) -> int:
        offsets, entry = self.at - self._read(self.at, "i"), 4 + 2 * field
        offset = self._read(offsets + entry, "H") if entry < self._read(offsets, "H") else 0
        return offset and self.at + offset

    def _follow(self, at: int) -> int:
        return at + self._read(at, "I")

    def _read(self, at: int, code: str) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])


def _content(header: bytes) -> _Table:
    return _Table(header, int.from_bytes(header[:4], "little")).table(2)


def claims_of(header: bytes, *, is_dictionary: bool) -> BatchClaims:
    """Read the header of a record batch, or of a dictionary's batch."""
    batch = _content(header).table(1) if is_dictionary else _content(header)
    return BatchClaims(batch.number(0, "Q"), sum(batch.pairs(1)[::2]), sum(batch.pairs(2)[1::2]), batch.has(3))


@lru_cache(8)
def check_schema(header: bytes) -> None:
    """Refuse a schema that names a pickled type, or that grows as it is read because it uses a part many times."""
    size = 0
    for text in _texts_in_schema(_content(header)):
        if text == _PICKLED_TYPE:
            raise Malformed("a column whose type is pickled Python")
        if (size := size + 4 + len(text)) > len(header):
            raise Malformed("columns whose schema claims more than it brings")


def _texts_in_schema(schema: _Table) -> Iterator[bytes]:
    """Yield the name of each field at any depth, and all time zones and metadata."""
    yield from (pair.text(part) for pair in schema.tables(2) for part in (0, 1))
    unread = [schema.tables(1)]
    while unread:
        for field in unread.pop():
            yield field.text(0)
            yield from (pair.text(part) for pair in field.tables(6) for part in (0, 1))
            if field.number(2, "B") == _TIMESTAMP:
                yield field.table(3).text(1)
            unread.append(field.tables(5))
