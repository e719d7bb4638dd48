"""The part of an actor's state that is not held in memory: rows of bytes in the instance's store.

key    "d", the length of the name (2 bytes), the name, the row's own key
value  the row's own
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from heapq import merge
from itertools import chain
from typing import Self

from iceflow.store import Store
from iceflow.store.batch import WriteBatch, WriteKind

_PREFIX = b"d"
_MAX_RANGES = 4096  # of stored keys that are remembered; beyond that, neighbours are joined


class DiskRows:
    """A `Store` whose commits are seen at once, and become durable with the instance's next commit.

    Only what was put since then is in memory. Use it from the actor's callbacks alone.
    """

    __slots__ = ("_prefix", "_stage")

    def __init__(self, stage: "StagedRows", prefix: bytes) -> None:
        self._stage = stage
        self._prefix = prefix

    def view(self, prefix: bytes) -> "DiskRows":
        """The rows whose keys start with `prefix`, with that taken off their keys."""
        return DiskRows(self._stage, self._prefix + prefix)

    def get(self, key: bytes) -> bytes | None:
        return self._stage.get(self._prefix + key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        start = len(self._prefix)
        return ((key[start:], value) for key, value in self._stage.scan(self._prefix + prefix))

    def commit(self, batch: WriteBatch) -> None:
        for change, key, value in batch.changes:
            if change is WriteKind.PUT:
                self._stage.put(self._prefix + key, bytes(value))
            else:
                self._stage.delete(change, self._prefix + key)

    def close(self) -> None:
        pass


class StagedRows:
    """The changes to one name's rows that no save has taken yet. Deletions come first, and the puts overrule them."""

    def __init__(self, store: Store, name: str) -> None:
        encoded = name.encode(errors="surrogatepass")
        prefix = _PREFIX + len(encoded).to_bytes(2) + encoded
        self.rows = DiskRows(self, prefix)
        self._store = store
        self._puts: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []  # of the puts, sorted
        self._deletions = WriteBatch()
        # A stored row outside these has been deleted. So looking at what is empty seldom needs the store.
        self._stored = _Ranges()
        if next(store.scan(prefix), None):
            self._stored.mark(prefix, _after(prefix), inside=True)

    def get(self, key: bytes) -> bytes | None:
        value = self._puts.get(key)
        return self._store.get(key) if value is None and key in self._stored else value

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        end = _after(prefix)
        staged = [(key, self._puts[key]) for key in self._keys[self._span(prefix, end)]]
        if not self._stored.meets(prefix, end):
            return iter(staged)
        rows = self._store.scan(prefix)
        if (first := next(rows, None)) is None:
            self._stored.mark(prefix, end, inside=False)
            return iter(staged)
        live, overruled = self._stored.within(prefix, end), {key for key, _ in staged}
        return merge(staged, (row for row in chain([first], rows) if row[0] in live and row[0] not in overruled))

    def put(self, key: bytes, value: bytes) -> None:
        if key not in self._puts:
            insort(self._keys, key)
        self._puts[key] = value

    def delete(self, change: WriteKind, key: bytes) -> None:
        whole_prefix = change is WriteKind.DELETE_PREFIX
        end = _after(key) if whole_prefix else key + b"\0"
        span = self._span(key, end)
        unsaved = self._keys[span]
        for put in unsaved:
            del self._puts[put]
        del self._keys[span]
        if not self._stored.meets(key, end):
            return
        self._stored.mark(key, end, inside=False)
        if whole_prefix:
            if not unsaved or next(self._store.scan(key), None):
                self._deletions.delete_prefix(key)
        elif not unsaved or self._store.get(key) is not None:
            self._deletions.delete(key)

    def save(self, batch: WriteBatch) -> None:
        if not (self._keys or self._deletions):
            return
        for change, key, _ in self._deletions.changes:
            (batch.delete if change is WriteKind.DELETE else batch.delete_prefix)(key)
        for key in self._keys:
            batch.put(key, self._puts[key])
            self._stored.mark(key, key + b"\0", inside=True)
        self._stored.coarsen(_MAX_RANGES)
        self._puts, self._keys, self._deletions = {}, [], WriteBatch()

    def _span(self, start: bytes, end: bytes) -> slice:
        return slice(bisect_left(self._keys, start), bisect_left(self._keys, end))


class _Ranges:
    """A set of keys, as half-open ranges: the start of the first, its end, the start of the second, and so on."""

    def __init__(self) -> None:
        self._bounds: list[bytes] = []

    def __contains__(self, key: bytes) -> bool:
        return bisect_right(self._bounds, key) % 2 == 1

    def meets(self, start: bytes, end: bytes) -> bool:
        at = bisect_right(self._bounds, start)
        return at % 2 == 1 or (at < len(self._bounds) and self._bounds[at] < end)

    def within(self, start: bytes, end: bytes) -> Self:
        """A copy that is right for the keys from `start` to `end`."""
        part = type(self)()
        part._bounds = self._bounds[bisect_right(self._bounds, start) // 2 * 2 : bisect_left(self._bounds, end)]
        return part

    def mark(self, start: bytes, end: bytes, *, inside: bool) -> None:
        low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        self._bounds[low:high] = [bound for bound, at in ((start, low), (end, high)) if at % 2 != inside]

    def coarsen(self, most: int) -> None:
        while len(self._bounds) > 2 * most:
            *bounds, last = self._bounds
            self._bounds = [*(bound for at, bound in enumerate(bounds) if at % 4 in (0, 3)), last]


def _after(prefix: bytes) -> bytes:
    """The least key above all those with this prefix, which begins with `_PREFIX`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])
