"""A store whose commits are numbered, so that they can be copied to backups.

Each such commit adds a *record*: a row that lists the keys which it changed. A record is deleted once all backups have
its commit, except for the last. So a copy's last record says how far it has got. And after a restart, the present
values of the recorded keys make up the *tail*, which brings any current backup level with the owner.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from iceflow.codec.messages import decode, decode_row, encode
from iceflow.store import Store
from iceflow.store.batch import DELETE_PREFIX, WriteBatch, WriteKind

_RECORDS = b"R"


class _CommitRecord(NamedTuple):
    prefixes: list[bytes]  # that the commit deleted
    keys: list[bytes]  # that it put or deleted


def last_recorded(store: Store) -> int:
    return max((_number_of(key) for key, _ in store.scan(_RECORDS)), default=0)


def encode_changes(batch: WriteBatch) -> bytes:
    return encode(batch.changes)


def decode_changes(content: bytes) -> WriteBatch:
    batch = WriteBatch()
    batch.changes, batch.size_bytes = decode(content, list[tuple[WriteKind, bytes, bytes]]), len(content)
    return batch


class RecordingStore:
    """A `Store` that gives each commit and its number to `on_written`, for as long as it `is_recording`."""

    def __init__(self, store: Store, on_written: Callable[[int, WriteBatch], None]) -> None:
        self.get, self.scan, self.pin = store.get, store.scan, store.pin
        self.flush, self.close = store.flush, store.close
        self.is_recording = False
        numbers = [_number_of(key) for key, _ in store.scan(_RECORDS)]
        self.last = max(numbers, default=0)
        self.forgotten = min(numbers, default=1) - 1  # the last commit whose record has been deleted
        self.safe = 0  # all backups have the commits up to this one; any thread may raise it
        self._store, self._on_written = store, on_written

    def commit(self, batch: WriteBatch) -> None:
        self.write(batch)
        self.flush()

    def write(self, batch: WriteBatch) -> None:
        if self.is_recording and batch:
            self.record(batch)
        else:
            self._store.write(batch)

    def record(self, batch: WriteBatch) -> None:
        """Write a batch as the next commit, even if it is empty."""
        prefixes = [key for kind, key, _ in batch.changes if kind is DELETE_PREFIX]
        keys = [key for kind, key, _ in batch.changes if kind is not DELETE_PREFIX]
        number, safe = self.last + 1, self.safe
        batch.put(_key_of(number), encode(_CommitRecord(prefixes, keys)))
        for old in range(self.forgotten + 1, safe + 1):
            batch.delete(_key_of(old))
        self._store.write(batch)
        self._on_written(number, batch)
        self.last, self.forgotten = number, max(self.forgotten, safe)

    def tail(self) -> WriteBatch:
        """Return the changes that turn a copy at any commit from `forgotten` on into a copy at `last`."""
        records = [decode_row(row, _CommitRecord) for _, row in self.scan(_RECORDS)]
        tail = WriteBatch()
        for prefix in _distinct([[_RECORDS], *(prefixes for prefixes, _ in records)]):
            tail.delete_prefix(prefix)
            for key, row in self.scan(prefix):
                tail.put(key, row)
        for key in _distinct(keys for _, keys in records):
            if (value := self.get(key)) is None:
                tail.delete(key)
            else:
                tail.put(key, value)
        return tail


def _distinct(lists: Iterable[list[bytes]]) -> list[bytes]:
    return sorted({key for keys in lists for key in keys})


def _key_of(number: int) -> bytes:
    return _RECORDS + number.to_bytes(8)


def _number_of(key: bytes) -> int:
    return int.from_bytes(key[len(_RECORDS) :])
