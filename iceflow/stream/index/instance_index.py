"""One instance's index: a row in its store for each key, with a copy of the key's latest record.

The index is derived from the public log. It is written after each commit and before that commit's flush, in batches of
its own, so that a large commit takes no more memory for being indexed. If a crash comes between the two, or the option
is new, it catches up from the log when the instance starts. It keeps nothing in memory.

i p                     how far it has followed the log
i k <spelling>          the latest record of a key, or with an empty spelling of all
i x <manifest number>   the keys in that manifest, whose rows go when it expires
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.messages import Count, decode_row, encode
from iceflow.codec.records import encode_records
from iceflow.model.errors import RecordError
from iceflow.model.graph import ActorSpec, InstanceId
from iceflow.model.options import Retain
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.index.keys import LATEST, spell_key
from iceflow.stream.producing.layout import CONTENT_KEYS, PUBLIC, object_keys
from iceflow.stream.producing.log import PublicLog

MAX_RECORD_BYTES = 14_000_000  # an answer is a document, and that holds little more

_INDEX, _POSITION, _RECORDS, _KEY_LISTS = b"i", b"ip", b"ik", b"ix"
_BATCH_CHANGES = 20_000


class IndexedRecord(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A record, with what is needed to tell whether another instance has a later one."""

    instance: Count
    manifest: Count  # the public manifest that lists it
    era: Count  # see `RescaleState.era`
    committed: Count  # see `Manifest.committed`
    version: Count  # the same, but raised where the clock has not risen since the instance's previous manifest
    encrypted: bool  # it was sent while the step was not public
    tag: list[bytes]
    size_bytes: Count
    encoded: bytes  # empty if the record is larger than `MAX_RECORD_BYTES`


class _IndexPosition(msgspec.Struct, frozen=True):
    """The names of the fields are stored."""

    expires: bool  # whether records go with their manifests
    indexed: int = 0  # the last manifest whose records have been added
    expired: int = 0  # the last manifest whose records have been removed
    era: int = 0  # of the next commit's records
    version: int = 0  # of the last manifest's records


class InstanceIndex:
    """The constructor and `follow` run on the instance's worker thread, and `find` runs on the event loop.

    Under a `retain` with a limit, a record can be found as long as its manifest is kept. Otherwise it stays until a
    later one of its key replaces it, as in a compacted Kafka topic.
    """

    def __init__(self, store: Store, instance: InstanceId, spec: ActorSpec) -> None:
        self.log: PublicLog | None = None  # given once the instance serves its output
        self._store = store
        self._instance = instance
        self._writes = WriteBatch()
        expires, row = spec.retain not in (None, Retain()), store.get(_POSITION)
        self._stored = stored = None if row is None else decode_row(row, _IndexPosition)
        if stored is None or stored.expires != expires:
            self._writes.delete_prefix(_INDEX)
            oldest = next((int.from_bytes(key[-8:]) for key, _ in store.scan(PUBLIC.prefix)), 1)
            stored = _IndexPosition(expires, oldest - 1, oldest - 1)
        self._position = stored

    @staticmethod
    def remove(store: Store) -> None:
        """Delete the index of a step that no longer has the option, since it would miss what is sent from now on."""
        if store.get(_POSITION) is not None:
            writes = WriteBatch()
            writes.delete_prefix(_INDEX)
            store.commit(writes)

    def follow(self, last: int, era: int) -> None:
        """Bring the index up to the store's public log, which ends with `last`. The next commit is in this `era`."""
        store, replace = self._store, msgspec.structs.replace
        while self._position.expires and (number := self._position.expired + 1) <= self._position.indexed:
            if store.get(PUBLIC.key(number)) is not None:
                break
            self._expire(number)
            self._position = replace(self._position, expired=number)
        while self._position.indexed < last:
            number = self._position.indexed + 1
            if (content := store.get(PUBLIC.key(number))) is None:  # the index is new, and the log is empty
                self._position = replace(self._position, indexed=last, expired=last)
            else:
                self._position = replace(self._position, indexed=number, version=self._add(number, content))
        if era != self._position.era:
            self._position = replace(self._position, era=era)
        if self._position is not self._stored:
            self._write()

    def find(self, spelling: bytes, done: Callable[[IndexedRecord | None], None]) -> None:
        """Call `done` with the key's latest record, or with None. If its commit is not released yet, this waits."""
        assert self.log is not None
        found = self._read(spelling)
        if found is None or (self._position.expires and found.manifest < self.log.backlog.first):
            done(None)
        else:
            self.log.when_published(found.manifest, partial(done, found))

    def _read(self, spelling: bytes) -> IndexedRecord | None:
        row = self._store.get(_RECORDS + spelling)
        return None if row is None else decode_row(row, IndexedRecord)

    def _add(self, number: int, content: bytes) -> int:
        """Add the records of a manifest, and return their version."""
        delivery, position = stored_delivery(self._store, self._instance, content), self._position
        manifest, spellings = delivery.manifest, []
        version = max(manifest.committed, position.version + 1)
        for at, entry in enumerate(manifest.objects):
            facts = (self._instance.number, number, position.era, manifest.committed, version, bool(entry.key_id))
            for spelling, record in _latest_records(_indexed_records(delivery.batch(at))):
                encoded = encode_records([record])[1:]  # without the header of the array around it
                kept = encoded if len(encoded) <= MAX_RECORD_BYTES else b""
                self._writes.put(_RECORDS + spelling, encode(IndexedRecord(*facts, entry.tag, len(encoded), kept)))
                spellings.append(spelling)
                self._write_if_large()
        if position.expires and spellings:
            self._writes.put(_KEY_LISTS + number.to_bytes(8), encode(spellings))
        return version

    def _expire(self, number: int) -> None:
        """Delete the records of a manifest, apart from those that later ones have replaced."""
        key = _KEY_LISTS + number.to_bytes(8)
        if (row := self._store.get(key)) is None:
            return
        for spelling in decode_row(row, list[bytes]):
            if (found := self._read(spelling)) is not None and found.manifest == number:
                self._writes.delete(_RECORDS + spelling)
                self._write_if_large()
        self._writes.delete(key)

    def _write_if_large(self) -> None:
        if len(self._writes.changes) >= _BATCH_CHANGES or self._writes.size_bytes >= MAX_RECORD_BYTES:
            self._write()

    def _write(self) -> None:
        """Write the changes with the position. Those beyond the position are made again after a crash."""
        self._writes.put(_POSITION, encode(self._position))
        self._store.write(self._writes)
        self._writes, self._stored = WriteBatch(), self._position


def stored_delivery(store: Store, producer: InstanceId, content: bytes) -> Delivery:
    """Return a manifest with its objects and their content keys, from the producer's own store."""
    delivery = Delivery.of(producer, content, [])
    for at, entry in enumerate(delivery.manifest.objects):
        if entry.inline is None:
            rows = object_keys(entry.partition, entry.number, entry.segments)
            delivery.payloads[at] = b"".join([store.get(row) or b"" for row in rows])
        if entry.key_id is not None and entry.key_id not in delivery.secrets:
            delivery.secrets[entry.key_id] = store.get(CONTENT_KEYS + entry.key_id) or b""
    return delivery


def _indexed_records(batch: RecordBatch) -> list[Any]:
    """Rows of columns are dicts, which have no key. So only the last counts, and only if Python can hold it."""
    if batch.columns is None:
        return batch.rows
    try:
        return batch.slice(len(batch) - 1, len(batch)).rows
    except RecordError:
        return []


def _latest_records(records: list[Any]) -> Iterator[tuple[bytes, Any]]:
    """Yield the last pair of each key with the key's spelling, and then the last record of all."""
    by_key = {}
    for record in records:
        if isinstance(record, tuple | list) and len(record) == 2:
            try:
                by_key[record[0]] = record
            except TypeError:  # it cannot be hashed, so it is no key
                continue
    for key, record in by_key.items():
        if (spelling := spell_key(key)) is not None:
            yield spelling, record
    if records:
        yield LATEST, records[-1]
