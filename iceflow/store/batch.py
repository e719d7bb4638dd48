"""What a store is, and the batches that change one."""

from collections.abc import Iterator
from enum import Enum
from typing import Protocol


class WriteKind(Enum):
    PUT = 1
    DELETE = 2
    DELETE_PREFIX = 3


class WriteBatch:
    """Changes that take effect together, in the order in which they were added. True if there are any."""

    def __init__(self) -> None:
        self.changes: list[tuple[WriteKind, bytes, bytes]] = []
        self.size_bytes = 0  # of keys and values

    def put(self, key: bytes, value: bytes) -> None:
        self._add(WriteKind.PUT, key, value)

    def delete(self, key: bytes) -> None:
        self._add(WriteKind.DELETE, key, b"")

    def delete_prefix(self, prefix: bytes) -> None:
        self._add(WriteKind.DELETE_PREFIX, prefix, b"")

    def _add(self, change: WriteKind, key: bytes, value: bytes) -> None:
        self.changes.append((change, key, value))
        self.size_bytes += len(key) + len(value)

    def __bool__(self) -> bool:
        return bool(self.changes)


class Store(Protocol):
    """One thread at a time commits and scans. Any thread may `get` meanwhile, and sees only whole commits.

    Every method returns what was committed or raises StoreError.
    """

    def get(self, key: bytes) -> bytes | None:
        """Does not wait for a commit's write to disk."""

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The entries whose keys start with `prefix`, in key order. A commit made meanwhile may or may not show."""

    def commit(self, batch: WriteBatch) -> None:
        """Apply all of the batch. After a crash or a StoreError, the store holds all of it or none."""

    def close(self) -> None: ...
