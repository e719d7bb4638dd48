"""Turning records into objects and manifests, for one commit at a time. Nothing here touches the network.

A producer calls `put` to make objects, `add_to_manifest` for each log that should list an object, and `seal` to write
the manifests into its commit. An object is stored once, however many consumers read it.
"""

from collections.abc import Iterable
from hashlib import sha256

import msgspec

from iceflow.codec.batch import Encoder, RecordBatch
from iceflow.codec.payload import compress
from iceflow.codec.records import TooLarge
from iceflow.model.graph import InstanceId
from iceflow.model.tags import Tag, tag_words
from iceflow.net.fetching.content_keys import ContentKey, KeyMaker
from iceflow.net.security.cipher import encrypt
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import CONTENT_KEYS, PROGRESS, PUBLIC, SEGMENTS_PER_ROW, LogId, object_key
from iceflow.stream.protocol.manifest import (
    ENTRY_BYTES,
    LEAST_SEGMENT_BYTES,
    Manifest,
    ManifestEntry,
    StreamProgress,
    chain_hash,
    segment_bytes,
)
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.rescaling import RescaleMarker

OBJECT_BYTES = 2**20  # the size that objects aim at, before compression
_OBJECT_RECORDS = 100_000  # records are bounded too, since small ones take ten times their encoded size once decoded
_INLINE_BYTES = 512  # a payload up to this size is stored, and travels, inside its manifest
_LISTED_BYTES = 96  # what an object takes in a manifest, apart from its tag and its inline payload
_MANIFEST_ROOM = ENTRY_BYTES - 160  # what is left for objects beside the manifest's other fields


class Publication(msgspec.Struct):
    """The output of one commit. It may be published only when that commit has been stored."""

    rows: dict[bytes, bytes] = {}  # the payloads that are not inline, by store key
    keys: list[ContentKey] = []  # the content keys that no earlier commit used, oldest first
    # The new log entries: the log, the entry's number, its content, and the manifest unless it is a progress update.
    entries: list[tuple[LogId, int, bytes, Manifest | None]] = []


class LogEnd(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The last entry of one of a producer's logs."""

    number: int = 0
    chain: bytes = b""  # its hash, which the next entry repeats
    progress: StreamProgress = StreamProgress()
    records: int = 0  # in all its manifests so far


_EMPTY = LogEnd()


class SavedWriter(msgspec.Struct, array_like=True, frozen=True):
    """What a `Writer` needs in order to go on after a restart."""

    partitions: dict[str, tuple[int, int]]  # by name: the partition's number, and that of its last object
    log_ends: dict[LogId, LogEnd]
    sent: int = 0  # the records on the public outputs
    sent_at: int = 0  # when the last of them was committed; see `Manifest.committed`
    first_number: int = 0  # if not 0, a lost store may have used the numbers up to this one


class Writer:
    """Numbers a producer's objects and log entries. No number is published twice if `saved` is part of each commit.

    Objects are numbered within partitions. A partition is a sequence of objects from one output, and the router names
    it. An output has one for the edges that take its batches whole, and on a keyed edge one for each consumer instance.
    Unlike in Kafka, nobody reads a partition in order: a consumer reads its log of manifests, which list the objects.

    With `keys`, each object is encrypted unless it is put as `unencrypted`. With `cheap_bytes`, objects cross no
    network and wait for no disk, so most are not worth compressing.
    """

    def __init__(
        self,
        names: RunNames,
        producer: InstanceId,
        saved: SavedWriter | None,
        object_bytes: int,
        keys: KeyMaker | None,
        *,
        cheap_bytes: bool = False,
    ) -> None:
        self.pending_bytes = 0  # put since the last `seal`
        self._names = names
        self._producer = producer
        self._object_bytes = object_bytes
        self._keys = keys
        self._cheap_bytes = cheap_bytes
        self._last_key: ContentKey | None = None
        self._partitions = dict(saved.partitions) if saved else {}
        self._ends = dict(saved.log_ends) if saved else {}
        self._first_number = saved.first_number if saved else 0
        if names.first_number:
            self._ends.setdefault(PUBLIC, LogEnd(names.first_number))
        self._sent, self._sent_at = (saved.sent, saved.sent_at) if saved else (0, 0)
        self._record_bytes: dict[str, float] = {}  # for each partition, the mean size of a record in its last object
        self._tag: Tag | None = None  # of the last object
        self._words: list[bytes] = []  # of that tag
        self._listed: dict[LogId, list[ManifestEntry]] = {}
        self._markers: dict[LogId, list[RescaleMarker]] = {}
        self._next = Publication()
        self._committed = self._since_source = 0  # of the commit that is being sealed

    def saved(self) -> SavedWriter:
        return SavedWriter(self._partitions.copy(), self._ends.copy(), self._sent, self._sent_at, self._first_number)

    @property
    def last_numbers(self) -> dict[LogId, int]:
        return {log: end.number for log, end in self._ends.items()}

    def open(self, partition: str) -> tuple[int, int]:
        """Give a partition its number if it has none. Return that number, and the number of its last object."""
        first_number = self._first_number or self._names.first_number
        return self._partitions.setdefault(partition, (len(self._partitions) + 1, first_number))

    def put(
        self,
        partition: str,
        records: RecordBatch,
        edge: int = 0,
        *,
        unencrypted: bool = False,
        pieces: int = 1,
        encode: Encoder = RecordBatch.encode,
    ) -> list[ManifestEntry]:
        """Make objects of about equal size from `records`, if possible a multiple of `pieces` in number.

        Return their entries for the edge with the number `edge`.
        """
        if len(records) == 1:
            return [self._add_object(partition, edge, encode(records), records, unencrypted)]
        # Encode everything first, so that a record that cannot be encoded leaves nothing behind.
        encoded = self._encode(partition, records, pieces, encode)
        return [self._add_object(partition, edge, raw, chunk, unencrypted) for raw, chunk in encoded]

    def add_to_manifest(self, log: LogId, edge: int, entry: ManifestEntry) -> None:
        listed = entry if entry.edge == edge else ManifestEntry._make((edge, *entry[1:]))
        self._listed.setdefault(log, []).append(listed)

    def mark(self, logs: Iterable[LogId], marker: RescaleMarker) -> None:
        """Send a rescale marker on each of these logs, after all the objects of this commit."""
        for log in logs:
            self._markers.setdefault(log, []).append(marker)

    def add_progress(self, content: bytes) -> None:
        self._append(PROGRESS, content, None, _EMPTY.progress)

    def seal(
        self, progress: dict[LogId, StreamProgress], writes: WriteBatch, sent: int, wall: float, since_source: float = 0
    ) -> Publication:
        """Write manifests for each log that has objects, markers or new `progress`, and add everything to `writes`.

        A log that is not in `progress` stays as far as it was. `sent` is how many records the public outputs have sent
        since the run began, and `wall` is the Unix time of the commit. `since_source` is in seconds: see `Manifest`.
        """
        self._committed, self._since_source = int(wall * 1e6), int(since_source * 1e6)
        for log in {**self._listed, **self._markers, **progress}:
            entries, markers = self._listed.pop(log, []), self._markers.pop(log, [])
            before = self._ends.get(log, _EMPTY).progress
            after = progress.get(log, before)
            # Only the last of a log's new manifests may advance its frontier and watermark.
            if entries or (after != before and not markers):
                offset = sent - sum(entry.records for entry in entries) if log == PUBLIC else None
                groups = self._group(entries) if len(entries) > 1 else [entries]
                for group in groups:
                    self._add_manifest(log, group, after if group is groups[-1] and not markers else before, offset)
                    if offset is not None:
                        offset += sum(entry.records for entry in group)
            for marker in markers:
                self._add_manifest(log, [], after if marker is markers[-1] else before, None, marker)
        if sent != self._sent:
            self._sent, self._sent_at = sent, self._committed
        sealed, self._next, self.pending_bytes = self._next, Publication(), 0
        for key, row in sealed.rows.items():
            writes.put(key, row)
        for key_id, secret in sealed.keys:
            writes.put(CONTENT_KEYS + key_id, secret)
        for log, number, content, _ in sealed.entries:
            writes.put(log.key(number), content)
        return sealed

    def _encode(
        self, partition: str, records: RecordBatch, pieces: int, encode: Encoder
    ) -> list[tuple[bytes, RecordBatch]]:
        """Cut records into chunks, and return each one with its encoding.

        The size of a record is known only once it has been encoded. So a chunk's length is a guess from the chunk
        before, and a chunk that turns out far too large is encoded again in smaller parts.
        """
        encoded: list[tuple[bytes, RecordBatch]] = []
        at, total = 0, len(records)
        record_bytes = self._record_bytes.get(partition) or records.record_bytes()
        length = self._chunk_length(total, record_bytes, pieces)
        while at < total:
            count = min(length, total - at)
            chunk = records if count == total else records.slice(at, at + count)
            try:
                raw = encode(chunk)
            except TooLarge:
                if count == 1:
                    raise
                length = count // 2
                continue
            self._record_bytes[partition] = record_bytes = len(raw) / count
            if len(raw) > 2 * self._object_bytes and count > 1:
                length = self._chunk_length(count, record_bytes, 2)
                continue
            encoded.append((raw, chunk))
            at += count
            if at < total and 4 * len(raw) < self._object_bytes and pieces == 1:
                length = self._chunk_length(total - at, record_bytes, 1)
        return encoded

    def _chunk_length(self, records: int, record_bytes: float, pieces: int) -> int:
        fitting = min(max(int(self._object_bytes / record_bytes), 1), _OBJECT_RECORDS)
        rounds = max(round(records / (fitting * pieces)), 1)
        return -(-records // (rounds * pieces))

    def _add_object(
        self, partition_name: str, edge: int, raw: bytes, batch: RecordBatch, unencrypted: bool
    ) -> ManifestEntry:
        if batch.tag is not self._tag:
            self._words, self._tag = tag_words(batch.tag), batch.tag
        partition, last = self._partitions.get(partition_name) or self.open(partition_name)
        number = last + 1
        self._partitions[partition_name] = (partition, number)
        payload, key_id = compress(raw, sparingly=self._cheap_bytes), None
        if self._keys is not None and not unencrypted:
            key = self._keys.use()
            if key is not self._last_key:
                self._last_key = key
                self._next.keys.append(key)
            payload, key_id = encrypt(key.secret, payload, self._keys.entropy), key.id
        segments, inline = 1, None
        if len(payload) <= _INLINE_BYTES:
            inline = payload
        elif len(payload) <= LEAST_SEGMENT_BYTES:  # building the name costs time, and this is one segment anyway
            self._next.rows[object_key(partition, number, 0)] = payload
        else:
            size = segment_bytes(self._names.object(self._producer, partition, number, self._words))
            segments, row_bytes = -(-len(payload) // size), size * SEGMENTS_PER_ROW
            for row, at in enumerate(range(0, len(payload), row_bytes)):
                self._next.rows[object_key(partition, number, row)] = payload[at : at + row_bytes]
        self.pending_bytes += len(raw)
        digest = sha256(payload).digest()
        return ManifestEntry(
            edge, partition, number, self._words, len(batch), len(raw), segments, digest, inline, key_id
        )

    def _group(self, entries: list[ManifestEntry]) -> list[list[ManifestEntry]]:
        """Divide a log's new objects among manifests.

        A manifest must fit one packet. A consumer fetches and processes all its objects together, so they add up to
        about one full object.
        """
        groups: list[list[ManifestEntry]] = [[]]
        listed_bytes = raw_bytes = 0
        for entry in entries:
            size = _LISTED_BYTES + sum(map(len, entry.tag)) + 3 * len(entry.tag) + len(entry.inline or b"")
            fits = listed_bytes + size <= _MANIFEST_ROOM and raw_bytes + entry.raw_bytes <= self._object_bytes
            if groups[-1] and not fits:
                groups.append([])
                listed_bytes = raw_bytes = 0
            groups[-1].append(entry)
            listed_bytes += size
            raw_bytes += entry.raw_bytes
        return groups

    def _add_manifest(
        self,
        log: LogId,
        entries: list[ManifestEntry],
        progress: StreamProgress,
        offset: int | None,
        marker: RescaleMarker | None = None,
    ) -> None:
        previous = self._ends.get(log, _EMPTY).chain
        (frontier, watermark), since_source = progress, self._since_source if entries else 0
        manifest = Manifest(entries, frontier, previous, offset, watermark, marker, self._committed, since_source)
        if offset:
            manifest.earlier = self._sent_at if offset == self._sent else self._committed
        self._append(log, manifest.encode(), manifest, progress)

    def _append(self, log: LogId, content: bytes, manifest: Manifest | None, progress: StreamProgress) -> None:
        before = self._ends.get(log, _EMPTY)
        number, records = before.number + 1, before.records + (manifest.records if manifest else 0)
        self._ends[log] = LogEnd(number, chain_hash(content), progress, records)
        self._next.entries.append((log, number, content, manifest))
