"""Manifests: the signed entries of a stream's log. Each lists the next objects, and says how far the stream has got.

A manifest holds the digest of each of its objects, so objects need no signature of their own. It also holds the hash of
the manifest before it, so a reader notices if the producer's history has been rewritten.
"""

from hashlib import sha256
from operator import attrgetter
from typing import Annotated, NamedTuple, Self

import msgspec

from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.model.errors import Malformed
from iceflow.model.times import AFTER_ALL, BEFORE_ALL
from iceflow.net.fetching.content_keys import KEY_ID_BYTES
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.stream.protocol.rescaling import RescaleMarker

ENTRY_BYTES = 7000  # the largest manifest or progress update. It leaves room in a packet for a signature and two names
LEAST_SEGMENT_BYTES = 1024  # an object's segments can hold this much, however long its name is
ENTRY_COST = 512  # what a log entry counts for beside its objects, so that limits in bytes also bound empty ones
OBJECT_COST = 128  # what each object after its first counts for beside its size, for the same reason
FIRST_RECORDS = 64  # a stream's credit until its consumer has measured its speed
_SEGMENT_OVERHEAD = 256  # two sets of headers and digests, since a packet may be wrapped in another: see `Endpoint`


class ManifestEntry(NamedTuple):
    """One object, as a manifest lists it."""

    edge: Count  # the edge of the graph that it travels on; in a public manifest, the number of the output
    partition: Count
    number: Count  # within its partition
    tag: list[bytes]  # the values of the name components that hold the tag
    records: Count
    raw_bytes: Count  # its size after decompression, which is what the limits on memory count
    segments: Count
    digest: bytes  # SHA-256 of the payload
    inline: bytes | None  # the payload itself, if it is small
    # The content key, if the payload is encrypted. Otherwise this field is left out on the wire.
    key_id: Annotated[bytes, msgspec.Meta(min_length=KEY_ID_BYTES, max_length=KEY_ID_BYTES)] | None = None


_RECORDS, _RAW_BYTES = attrgetter("records"), attrgetter("raw_bytes")


Span = tuple[Count, Count]  # the numbers of the first and the last of some consecutive entries of a log


class StreamProgress(NamedTuple):
    """A manifest's frontier and watermark. No later manifest of the stream lists anything from before them."""

    frontier: int | None = 0
    watermark: int = BEFORE_ALL


class Manifest(Message, omit_defaults=True):
    """One entry in the log from a producer to one consumer, or in the producer's public log."""

    objects: list[ManifestEntry]
    frontier: Count | None  # no later manifest lists an earlier epoch; None when the stream has ended
    previous: bytes  # the `chain_hash` of the manifest before this one
    offset: Count | None = None  # in a public manifest, how many records the producer had sent before these
    # No later manifest lists a record with an earlier event time.
    watermark: Annotated[int, msgspec.Meta(lt=AFTER_ALL)] = BEFORE_ALL
    marker: RescaleMarker | None = msgspec.field(default=None, name="mark")
    committed: Count = 0  # when, in microseconds of Unix time on the producer's clock; 0 if that was not recorded
    since_source: Count = 0  # how many microseconds earlier the source read what these objects were made from
    earlier: Count = 0  # in a public manifest, the `committed` of the last record before these, listed or not

    def encode(self) -> bytes:
        objects = [entry if entry.key_id else entry[:-1] for entry in self.objects]
        watermark = max(BEFORE_ALL, self.watermark)  # msgspec omits only the default itself, not an equal number
        return encode(msgspec.structs.replace(self, objects=objects, watermark=watermark))

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raise `Malformed` also for a manifest that would make its reader fetch or hold without bound."""
        manifest = decode(content, cls)
        for entry in manifest.objects:
            if entry.raw_bytes > MAX_BATCH_BYTES:
                raise Malformed(f"an object of {entry.raw_bytes} bytes, over the limit of {MAX_BATCH_BYTES}")
            if not 1 <= entry.segments <= entry.raw_bytes // LEAST_SEGMENT_BYTES + 2:
                raise Malformed(f"{entry.segments} segments for an object of {entry.raw_bytes} bytes")
        return manifest

    @property
    def records(self) -> int:
        return sum(map(_RECORDS, self.objects))

    @property
    def cost_bytes(self) -> int:
        """The bytes that this manifest counts for in a backlog or a receive window."""
        return sum(map(_RAW_BYTES, self.objects), ENTRY_COST + OBJECT_COST * max(len(self.objects) - 1, 0))


def chain_hash(content: bytes) -> bytes:
    """Return the hash of an encoded log entry, which the next entry repeats."""
    return sha256(content).digest()[:8]


def segment_bytes(name: Name) -> int:
    """Return the size of the segments that an object of this name is cut into."""
    return min(8192, MAX_PACKET_BYTES - _SEGMENT_OVERHEAD - 2 * len(name))
