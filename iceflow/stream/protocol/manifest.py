"""Windows: the signed manifests that tell a consumer its next objects and the producer's frontier."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from types import NoneType
from typing import Any, NamedTuple

from iceflow.codec.messages import read_message, write_message
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.model.errors import Malformed
from iceflow.model.times import AFTER_ALL, BEFORE_ALL
from iceflow.net.fetching.content_keys import KEY_ID_BYTES
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.stream.protocol.rescaling import RescaleMarker

ENTRY_BYTES = 7000  # the most content in a window or a progress entry; leaves room for signature and two names
_PACKET_COST = 512  # what a window counts for in budgets beside its objects, so that empty ones are bounded too
_SEGMENT_OVERHEAD = 256  # two sets of headers and digests: see `Endpoint` on wrapped packets
LEAST_SEGMENT_BYTES = 1024  # however long the name


class ManifestEntry(NamedTuple):
    """One object, as a window lists it."""

    edge: int  # the graph's edge that it travels on; in a public window, the number of the output
    partition: int
    number: int
    tag: list[bytes]  # the values of the name components that hold the tag
    records: int
    raw_bytes: int  # after decompression; this is what budgets count
    segments: int
    digest: bytes  # SHA-256 of the payload
    inline: bytes | None = None  # the payload itself, if it is small
    key_id: bytes | None = None  # of the content key, if the payload is encrypted; otherwise left out on the wire


def are_counts(values: Collection[Any]) -> bool:
    """Whether all are whole numbers from 0. For long lists this is much quicker than a message's shape."""
    return set(map(type, values)) <= {int} and min(values, default=0) >= 0


def _listings(rows: list[Any]) -> list[ManifestEntry]:
    if not rows:
        return []
    if set(map(type, rows)) == {list} and set(map(len, rows)) <= {
        len(ManifestEntry._fields) - 1,
        len(ManifestEntry._fields),
    }:
        listings = list(itertools.starmap(ManifestEntry, rows))
        edges, partitions, numbers, tags, records, sizes, segments, digests, inlines, keys = zip(*listings, strict=True)
        if (
            are_counts(edges + partitions + numbers + records + sizes + segments)
            and set(map(type, tags)) == {list}
            and set(map(type, itertools.chain(digests, *tags))) == {bytes}
            and set(map(type, inlines + keys)) <= {bytes, NoneType}
            and all(len(key_id) == KEY_ID_BYTES for key_id in set(keys) - {None})
        ):
            return listings
    raise Malformed("a message with a bad 'objects'")


class StreamProgress(NamedTuple):
    """What no later window of a stream goes back on. See `Manifest`."""

    frontier: int | None = 0
    watermark: int = BEFORE_ALL


@dataclass(frozen=True)
class Manifest:
    objects: list[ManifestEntry]
    frontier: int | None  # no later window lists an earlier epoch; None when the stream has ended
    previous: bytes  # `chain` of the window before, so that a history that was rewritten cannot go unnoticed
    offset: int | None = None  # in a public window, how many records the producer had sent before these
    watermark: int = BEFORE_ALL  # no later window lists a record with an earlier event time
    marker: RescaleMarker | None = None  # a step of a hand-over, which comes after all earlier windows

    def encode(self) -> bytes:
        extra: dict[str, Any] = {} if self.offset is None else {"offset": self.offset}
        if self.watermark > BEFORE_ALL:
            extra["watermark"] = self.watermark
        if self.marker is not None:
            extra["mark"] = self.marker
        objects = [listing if listing.key_id else listing[:-1] for listing in self.objects]
        return write_message(objects=objects, frontier=self.frontier, previous=self.previous, **extra)

    @classmethod
    def decode(cls, content: bytes) -> "Manifest":
        fields = read_message(content, objects=list, frontier=int | None, previous=bytes, offset=int | None)
        objects = _listings(fields["objects"])
        for listing in objects:
            if listing.raw_bytes > MAX_BATCH_BYTES:
                raise Malformed(f"an object of {listing.raw_bytes} bytes, over the limit of {MAX_BATCH_BYTES}")
            if not 1 <= listing.segments <= listing.raw_bytes // LEAST_SEGMENT_BYTES + 2:
                raise Malformed(f"{listing.segments} segments for an object of {listing.raw_bytes} bytes")
        if type(watermark := fields.get("watermark", BEFORE_ALL)) is not int or watermark >= AFTER_ALL:
            raise Malformed("a message with a bad 'watermark'")
        mark = RescaleMarker.read(fields["mark"]) if "mark" in fields else None
        return cls(objects, fields["frontier"], fields["previous"], fields["offset"], watermark, mark)

    @property
    def records(self) -> int:
        return sum(listing.records for listing in self.objects)

    @property
    def cost(self) -> int:
        """The bytes that this window counts for in a backlog or a receive window."""
        return _PACKET_COST + sum(listing.raw_bytes for listing in self.objects)


def chain_hash(content: bytes) -> bytes:
    return sha256(content).digest()[:8]


def segment_bytes(name: Name) -> int:
    return min(8192, MAX_PACKET_BYTES - _SEGMENT_OVERHEAD - 2 * len(name))
