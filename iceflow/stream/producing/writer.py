"""Making objects and windows, for one commit at a time. Nothing here touches the network."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from iceflow.codec.batch import RecordBatch
from iceflow.codec.payload import compress
from iceflow.codec.records import TooLarge, encode_records
from iceflow.model.graph import InstanceId
from iceflow.model.tags import tag_words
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

OBJECT_BYTES = 2**20
_OBJECT_RECORDS = 100_000  # small records take ten times their encoded size once decoded
_INLINE_BYTES = 5000
_INLINE_SHARED_BYTES = 512  # an object with several readers is better fetched by name, once for each link
_LISTING_BYTES = 96


@dataclass
class Publication:
    """What one commit stored, and what may be published once that commit has returned."""

    rows: dict[bytes, bytes] = field(default_factory=dict)  # the objects' payloads, by store key
    keys: list[ContentKey] = field(default_factory=list)  # those that it was the first to use, oldest first
    entries: list[tuple[LogId, int, bytes, Manifest | None]] = field(default_factory=list)


class LogEnd(NamedTuple):
    """The last entry of one of a producer's logs."""

    number: int = 0
    chain: bytes = b""  # its hash, which the next entry repeats
    progress: StreamProgress = StreamProgress()


_EMPTY = LogEnd()


class SavedWriter(NamedTuple):
    partitions: dict[str, tuple[int, int]]  # by name: the partition's number, and that of its last object
    log_ends: dict[LogId, LogEnd]


class Writer:
    """Numbers a producer's objects and log entries. Numbers only rise, provided that `saved` is committed with them.

    With `keys`, each object that is not `public` is encrypted: once, however many read it.
    """

    def __init__(
        self, names: RunNames, producer: InstanceId, saved: SavedWriter | None, object_bytes: int, keys: KeyMaker | None
    ) -> None:
        self.pending_bytes = 0  # put since the last `seal`
        self._names = names
        self._producer = producer
        self._object_bytes = object_bytes
        self._keys = keys
        self._last_key: ContentKey | None = None
        self._partitions = dict(saved.partitions) if saved else {}
        self._ends = dict(saved.log_ends) if saved else {}
        self._record_bytes: dict[str, float] = {}
        self._listed: dict[LogId, list[ManifestEntry]] = {}
        self._marks: dict[LogId, list[RescaleMarker]] = {}
        self._next = Publication()

    def saved(self) -> SavedWriter:
        return SavedWriter(dict(self._partitions), dict(self._ends))

    @property
    def last_numbers(self) -> dict[LogId, int]:
        return {log: end.number for log, end in self._ends.items()}

    def open(self, share: str) -> None:
        """Give a share of some output its partition, if it has none."""
        self._partitions.setdefault(share, (len(self._partitions) + 1, 0))

    def put(
        self, share: str, records: RecordBatch, *, shared: bool, public: bool = False, pieces: int = 1
    ) -> list[ManifestEntry]:
        """Make objects of `records`, of about equal size and if possible a multiple of `pieces` in number."""
        words = tag_words(records.tag)
        if len(records) == 1:
            return [self._store(share, words, records.encode(), 1, shared, public)]
        encoded: list[tuple[bytes, int]] = []
        at = 0
        record_bytes = self._record_bytes.get(share) or len(encode_records(records.rows[:1]))
        step = self._step(len(records), record_bytes, pieces)
        while at < len(records):
            chunk = records if step >= len(records) and not at else records.slice(at, at + step)
            try:
                raw = chunk.encode()
            except TooLarge:
                if len(chunk) == 1:
                    raise
                step = len(chunk) // 2
                continue
            self._record_bytes[share] = record_bytes = len(raw) / len(chunk)
            if len(raw) > 2 * self._object_bytes and len(chunk) > 1:
                step = self._step(len(chunk), record_bytes, 2)
                continue
            encoded.append((raw, len(chunk)))
            at += len(chunk)
            if 4 * len(raw) < self._object_bytes and pieces == 1:
                step = self._step(len(records) - at, record_bytes, 1)
        # Only now, so that a record that cannot be encoded leaves nothing behind.
        return [self._store(share, words, raw, count, shared, public) for raw, count in encoded]

    def add_to_manifest(self, log: LogId, edge: int, listing: ManifestEntry) -> None:
        self._listed.setdefault(log, []).append(ManifestEntry._make((edge, *listing[1:])))

    def mark(self, logs: Iterable[LogId], mark: RescaleMarker) -> None:
        """Add a window with this mark to each, after all that this commit lists."""
        for log in logs:
            self._marks.setdefault(log, []).append(mark)

    def add_progress(self, content: bytes) -> None:
        self._append(PROGRESS, content, None)

    def seal(self, promises: dict[LogId, StreamProgress], batch: WriteBatch, sent: int = 0) -> Publication:
        """Write windows for all that was listed and for each promise that moved, and add everything to `batch`.

        `sent` is how many records the public outputs have sent in all.
        """
        for log in {**self._listed, **self._marks, **promises}:
            listings, marks = self._listed.pop(log, []), self._marks.pop(log, [])
            before = self._ends.get(log, _EMPTY).progress
            promise = promises.get(log, before)
            if listings or (promise != before and not marks):
                offset = sent - sum(listing.records for listing in listings) if log == PUBLIC else None
                self._write_manifests(log, listings, before, before if marks else promise, offset)
            for mark in marks:
                frontier, watermark = promise if mark is marks[-1] else before
                manifest = Manifest([], frontier, self._ends.get(log, _EMPTY).chain, None, watermark, mark)
                self._append(log, manifest.encode(), manifest)
        sealed, self._next, self.pending_bytes = self._next, Publication(), 0
        for key, row in sealed.rows.items():
            batch.put(key, row)
        for key_id, secret in sealed.keys:
            batch.put(CONTENT_KEYS + key_id, secret)
        for log, number, content, _ in sealed.entries:
            batch.put(log.key(number), content)
        return sealed

    def _step(self, records: int, record_bytes: float, pieces: int) -> int:
        fitting = min(max(int(self._object_bytes / record_bytes), 1), _OBJECT_RECORDS)
        rounds = max(round(records / (fitting * pieces)), 1)
        return -(-records // (rounds * pieces))

    def _store(
        self, share: str, words: list[bytes], raw: bytes, records: int, shared: bool, public: bool
    ) -> ManifestEntry:
        self.open(share)
        partition, last = self._partitions[share]
        number = last + 1
        self._partitions[share] = (partition, number)
        payload, key_id = compress(raw), None
        if self._keys is not None and not public:
            payload, key_id = self._encrypt(payload, self._keys)
        size = LEAST_SEGMENT_BYTES
        if len(payload) > size:
            size = segment_bytes(self._names.object(self._producer, partition, number, words))
        segments = -(-len(payload) // size)
        size *= SEGMENTS_PER_ROW
        for row, at in enumerate(range(0, len(payload), size)):
            self._next.rows[object_key(partition, number, row)] = payload[at : at + size]
        self.pending_bytes += len(raw)
        inline = payload if len(payload) <= (_INLINE_SHARED_BYTES if shared else _INLINE_BYTES) else None
        digest = sha256(payload).digest()
        return ManifestEntry(0, partition, number, words, records, len(raw), segments, digest, inline, key_id)

    def _encrypt(self, payload: bytes, keys: KeyMaker) -> tuple[bytes, bytes]:
        key = keys.use()
        if key is not self._last_key:
            self._last_key = key
            self._next.keys.append(key)
        return encrypt(key.secret, payload, keys.entropy), key.id

    def _write_manifests(
        self,
        log: LogId,
        listings: list[ManifestEntry],
        before: StreamProgress,
        promise: StreamProgress,
        offset: int | None,
    ) -> None:
        """A window fits one packet, and is fetched and consumed whole, so it lists about one full object's worth."""
        groups: list[list[ManifestEntry]] = [[]]
        size = raw = 0
        for listing in listings:
            own = _LISTING_BYTES + sum(len(word) + 3 for word in listing.tag) + len(listing.inline or b"")
            if groups[-1] and (size + own > ENTRY_BYTES - 100 or raw + listing.raw_bytes > self._object_bytes):
                groups.append([])
                size = raw = 0
            groups[-1].append(listing)
            size += own
            raw += listing.raw_bytes
        for group in groups:
            previous = self._ends.get(log, _EMPTY).chain
            frontier, watermark = promise if group is groups[-1] else before
            manifest = Manifest(group, frontier, previous, offset, watermark)
            self._append(log, manifest.encode(), manifest)
            if offset is not None:
                offset += sum(listing.records for listing in group)

    def _append(self, log: LogId, content: bytes, manifest: Manifest | None) -> None:
        number = self._ends.get(log, _EMPTY).number + 1
        self._ends[log] = LogEnd(
            number,
            chain_hash(content),
            StreamProgress(manifest.frontier, manifest.watermark) if manifest else StreamProgress(),
        )
        self._next.entries.append((log, number, content, manifest))
