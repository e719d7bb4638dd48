"""A store for simulations and for runs that keep no state."""

import threading
from bisect import bisect_left, insort
from collections.abc import Iterator
from pathlib import Path

from iceflow.store.batch import DELETE_PREFIX, PUT, WriteBatch
from iceflow.store.pinning import PinnedStore


class MemoryStore:
    """A `Store` in memory. It keeps its contents when closed, so that a simulated restart can use the same object."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []  # sorted
        self._lock = threading.Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._values.get(key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        with self._lock:
            return iter([(key, self._values[key]) for key in self._keys[self._span(prefix)]])

    def commit(self, batch: WriteBatch) -> None:
        self.write(batch)

    def flush(self) -> None:
        pass

    def write(self, batch: WriteBatch) -> None:
        with self._lock:
            for change, key, value in batch.changes:
                if change is PUT:
                    if key not in self._values:
                        insort(self._keys, key)
                    self._values[key] = bytes(value)
                elif change is DELETE_PREFIX:
                    self._remove(self._span(key))
                elif key in self._values:
                    at = bisect_left(self._keys, key)
                    self._remove(slice(at, at + 1))

    def pin(self, directory: Path | None) -> PinnedStore:
        return PinnedStore(list(self.scan(b"")).__iter__, directory)

    def close(self) -> None:
        pass

    def _span(self, prefix: bytes) -> slice:
        start = end = bisect_left(self._keys, prefix)
        while end < len(self._keys) and self._keys[end].startswith(prefix):
            end += 1
        return slice(start, end)

    def _remove(self, span: slice) -> None:
        for key in self._keys[span]:
            del self._values[key]
        del self._keys[span]
