"""The `Store` interface, and the `WriteBatch` by which a store is changed."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Protocol

from iceflow.store.pinning import PinnedStore


class WriteKind(Enum):
    """The kind of one change in a batch."""

    PUT = 1
    DELETE = 2
    DELETE_PREFIX = 3


PUT, DELETE, DELETE_PREFIX = WriteKind.PUT, WriteKind.DELETE, WriteKind.DELETE_PREFIX  # quicker to look up


class WriteBatch:
    """Changes that take effect together, in the order in which they were added. An empty batch is false."""

    def __init__(self) -> None:
        self.changes: list[tuple[WriteKind, bytes, bytes]] = []
        self.size_bytes = 0  # of keys and values

    def put(self, key: bytes, value: bytes) -> None:
        self.changes.append((PUT, key, value))
        self.size_bytes += len(key) + len(value)

    def delete(self, key: bytes) -> None:
        self.changes.append((DELETE, key, b""))
        self.size_bytes += len(key)

    def delete_prefix(self, prefix: bytes) -> None:
        self.changes.append((DELETE_PREFIX, prefix, b""))
        self.size_bytes += len(prefix)

    def __bool__(self) -> bool:
        return bool(self.changes)


class Store(Protocol):
    """An ordered map from bytes to bytes. Every method either gives committed data or raises `StoreError`.

    Only one thread at a time may commit or scan. Any thread may call `get` meanwhile, and sees only whole commits.
    """

    def get(self, key: bytes) -> bytes | None:
        """Return the key's value, or None. This does not wait while a commit is being written to disk."""

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries whose keys start with `prefix`, in key order. They may or may not show later commits."""

    def commit(self, batch: WriteBatch) -> None:
        """Apply the batch atomically. After a crash or a `StoreError`, the store holds either all of it or none."""

    def write(self, batch: WriteBatch) -> None:
        """Do the first half of `commit`. Reads show the batch at once, but a power cut may undo it until `flush`."""

    def flush(self) -> None:
        """Make all that has been written durable. Another thread may call this while later batches are written."""

    def pin(self, directory: Path | None) -> PinnedStore:
        """Keep the rows, and the files in `directory`, as they are between two commits. Any thread may call this."""

    def close(self) -> None:
        """Flush, and let go of the files."""


def end_of_prefix(prefix: bytes) -> bytes:
    """Return the lowest key above all keys with this prefix, or empty bytes if there is none."""
    stem = prefix.rstrip(b"\xff")
    return stem and stem[:-1] + bytes([stem[-1] + 1])
