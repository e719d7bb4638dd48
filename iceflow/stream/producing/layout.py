"""The keys under which a producer's logs, objects and content keys lie in its store.

w <actor> <instance> <entry number>     a manifest or a progress update
o <partition> <object number> <row>     a part of an object
K <key id>                              the secret of a content key
"""

from functools import lru_cache
from typing import NamedTuple, Self

from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import digits, generic
from iceflow.stream.protocol.names import MANIFEST_LOG, LogKind

# A large object takes several rows, so that serving one segment never reads all of it. This is a multiple of
# `BUNDLE_SEGMENTS`, since a bundle is cut from one row.
SEGMENTS_PER_ROW = 128
LOGS, _OBJECTS, CONTENT_KEYS = STREAM_PREFIXES = (b"w", b"o", b"K")


class LogId(NamedTuple):
    """Names one of a producer's logs: by the consumer instance that reads it, or as `PUBLIC` or `PROGRESS`."""

    actor: str
    number: int

    @classmethod
    def of(cls, consumer: InstanceId) -> Self:
        return cls(*consumer)

    @property
    def kind(self) -> LogKind:
        return "progress" if self == PROGRESS else MANIFEST_LOG

    @property
    def prefix(self) -> bytes:
        return _prefix(*self)

    def key(self, entry: int) -> bytes:
        return self.prefix + entry.to_bytes(8)


@lru_cache(maxsize=4096)
def _prefix(actor: str, number: int) -> bytes:
    return LOGS + generic(actor) + digits(number)


# Instances count from 1, so these two cannot be mistaken for the log of a consumer.
PUBLIC = LogId("public", 0)  # the manifests for observers
PROGRESS = LogId("progress", 0)  # the progress updates for the other members of a loop


def object_key(partition: int, number: int, row: int) -> bytes:
    return _OBJECTS + partition.to_bytes(4) + number.to_bytes(8) + row.to_bytes(4)


def object_keys(partition: int, number: int, segments: int) -> list[bytes]:
    return [object_key(partition, number, row) for row in range(-(-segments // SEGMENTS_PER_ROW))]


def is_stream_key(key: bytes) -> bool:
    return key.startswith(STREAM_PREFIXES)
