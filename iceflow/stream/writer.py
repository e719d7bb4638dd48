"""Making objects and windows, for one commit at a time. Nothing here touches the network."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from iceflow.model.change import Mark
from iceflow.model.graph import InstanceId
from iceflow.model.records import TooLarge, compress, encode_batch
from iceflow.model.tags import Tag, tag_words
from iceflow.model.times import cut
from iceflow.net.cipher import encrypt
from iceflow.net.content_keys import ContentKey, KeyMaker
from iceflow.store import Batch
from iceflow.stream.layout import CONTENT_KEYS, PROGRESS, PUBLIC, SEGMENTS_PER_ROW, LogId, object_key
from iceflow.stream.names import RunNames
from iceflow.stream.window import ENTRY_BYTES, LEAST_SEGMENT_BYTES, Listing, Promise, Window, chain, segment_bytes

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
    entries: list[tuple[LogId, int, bytes, Window | None]] = field(default_factory=list)


class Writer:
    """Numbers a producer's objects and log entries. Numbers only rise, provided that `saved` is committed with them.

    With `keys`, each object that is not `public` is encrypted: once, however many read it.
    """

    def __init__(
        self, names: RunNames, producer: InstanceId, saved: Any, object_bytes: int, keys: KeyMaker | None
    ) -> None:
        self.pending_bytes = 0  # put since the last `seal`
        self._names = names
        self._producer = producer
        self._object_bytes = object_bytes
        self._keys = keys
        self._last_key: ContentKey | None = None
        partitions, heads = saved or ({}, [])
        self._partitions = {share: list(at) for share, at in partitions.items()}  # its partition and last object
        self._heads: dict[LogId, tuple[int, bytes, Promise]] = {
            LogId(actor, number): (last, previous, Promise(*made)) for actor, number, last, previous, made in heads
        }
        self._record_bytes: dict[str, float] = {}
        self._listed: dict[LogId, list[Listing]] = {}
        self._marks: dict[LogId, list[Mark]] = {}
        self._next = Publication()

    @property
    def saved(self) -> Any:
        return self._partitions, [(*log, *head) for log, head in self._heads.items()]

    @property
    def lasts(self) -> dict[LogId, int]:
        return {log: head[0] for log, head in self._heads.items()}

    def open(self, share: str) -> None:
        """Give a share of some output its partition, if it has none."""
        self._partitions.setdefault(share, [len(self._partitions) + 1, 0])

    def put(
        self, share: str, tag: Tag, records: list[Any], *, shared: bool, public: bool = False, pieces: int = 1
    ) -> list[Listing]:
        """Make objects of `records`, of about equal size and if possible a multiple of `pieces` in number."""
        words = tag_words(tag)
        if len(records) == 1:
            return [self._store(share, words, encode_batch(records), 1, shared, public)]
        encoded: list[tuple[bytes, int]] = []
        at = 0
        record_bytes = self._record_bytes.get(share) or len(encode_batch(records[:1]))
        step = self._step(len(records), record_bytes, pieces)
        while at < len(records):
            chunk = cut(records, at, at + step)
            try:
                raw = encode_batch(chunk)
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

    def list_for(self, log: LogId, edge: int, listing: Listing) -> None:
        self._listed.setdefault(log, []).append(Listing._make((edge, *listing[1:])))

    def mark(self, logs: Iterable[LogId], mark: Mark) -> None:
        """Add a window with this mark to each, after all that this commit lists."""
        for log in logs:
            self._marks.setdefault(log, []).append(mark)

    def add_progress(self, content: bytes) -> None:
        self._append(PROGRESS, content, None)

    def seal(self, promises: dict[LogId, Promise], batch: Batch, sent: int = 0) -> Publication:
        """Write windows for all that was listed and for each promise that moved, and add everything to `batch`.

        `sent` is how many records the public outputs have sent in all.
        """
        for log in {**self._listed, **self._marks, **promises}:
            listings, marks = self._listed.pop(log, []), self._marks.pop(log, [])
            before = self._heads.get(log, (0, b"", Promise()))[2]
            promise = promises.get(log, before)
            if listings or (promise != before and not marks):
                offset = sent - sum(listing.records for listing in listings) if log == PUBLIC else None
                self._write_windows(log, listings, before, before if marks else promise, offset)
            for mark in marks:
                frontier, watermark = promise if mark is marks[-1] else before
                window = Window([], frontier, self._heads.get(log, (0, b""))[1], None, watermark, mark)
                self._append(log, window.encode(), window)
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

    def _store(self, share: str, words: list[bytes], raw: bytes, records: int, shared: bool, public: bool) -> Listing:
        self.open(share)
        self._partitions[share][1] += 1
        partition, number = self._partitions[share]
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
        return Listing(0, partition, number, words, records, len(raw), segments, digest, inline, key_id)

    def _encrypt(self, payload: bytes, keys: KeyMaker) -> tuple[bytes, bytes]:
        key = keys.use()
        if key is not self._last_key:
            self._last_key = key
            self._next.keys.append(key)
        return encrypt(key.secret, payload, keys.entropy), key.id

    def _write_windows(
        self, log: LogId, listings: list[Listing], before: Promise, promise: Promise, offset: int | None
    ) -> None:
        """A window fits one packet, and is fetched and consumed whole, so it lists about one full object's worth."""
        groups: list[list[Listing]] = [[]]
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
            previous = self._heads.get(log, (0, b""))[1]
            frontier, watermark = promise if group is groups[-1] else before
            window = Window(group, frontier, previous, offset, watermark)
            self._append(log, window.encode(), window)
            if offset is not None:
                offset += sum(listing.records for listing in group)

    def _append(self, log: LogId, content: bytes, window: Window | None) -> None:
        number = self._heads.get(log, (0,))[0] + 1
        self._heads[log] = (number, chain(content), Promise(window.frontier, window.watermark) if window else Promise())
        self._next.entries.append((log, number, content, window))
