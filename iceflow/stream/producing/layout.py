"""Where a producer's logs, objects and content keys lie in its store."""

from functools import lru_cache
from typing import NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import digits, generic

SEGMENTS_PER_ROW = 128  # a large object is stored in rows, so that serving one segment never reads all of it
CONTENT_KEYS = b"K"  # the rows that hold a secret, each under this and the key's id


class LogId(NamedTuple):
    """One of a producer's numbered logs: a consumer's windows, the public windows, or its progress."""

    actor: str
    number: int

    @classmethod
    def of(cls, consumer: InstanceId) -> "LogId":
        return cls(*consumer)

    @property
    def prefix(self) -> bytes:
        return _prefix(*self)

    def key(self, entry: int) -> bytes:
        return self.prefix + entry.to_bytes(8)


@lru_cache(maxsize=4096)
def _prefix(actor: str, number: int) -> bytes:
    return b"w" + generic(actor) + digits(number)


PUBLIC = LogId("public", 0)  # instances count from 1, so these two stand for no consumer
PROGRESS = LogId("progress", 0)


def object_key(partition: int, number: int, row: int) -> bytes:
    return b"o" + partition.to_bytes(4) + number.to_bytes(8) + row.to_bytes(4)


def object_keys(partition: int, number: int, segments: int) -> list[bytes]:
    return [object_key(partition, number, row) for row in range(-(-segments // SEGMENTS_PER_ROW))]


def is_stream_key(key: bytes) -> bool:
    return key.startswith((b"w", b"o", CONTENT_KEYS))
