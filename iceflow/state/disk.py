"""The part of an actor's state that is not held in memory: rows of bytes in the instance's store.

The actor's writes are *staged* in memory until the instance's next commit, and reads combine the staged writes with the
store. A stored row's key is "d", the length of the state's name (2 bytes), that name, and the actor's own key.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain

from iceflow.store import Store
from iceflow.store.batch import WriteBatch, WriteKind

_PREFIX = b"d"
_MAX_RANGES = 4096  # in `StagedRows._stored`; beyond this many, neighbouring ranges are joined


class DiskRows:
    """A `Store` whose commits can be read at once, and become durable with the instance's next commit.

    Only the rows that were put since the instance's last commit are in memory. Use it only in the actor's callbacks.
    """

    __slots__ = ("_prefix", "_stage")

    def __init__(self, stage: "StagedRows", prefix: bytes) -> None:
        self._stage = stage
        self._prefix = prefix

    def view(self, prefix: bytes) -> "DiskRows":
        """Return a view of the rows whose keys start with `prefix`, in which the keys lack that prefix."""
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
    """The unsaved changes to the rows of one name. A save applies the deletions first, and then the puts."""

    def __init__(self, store: Store, name: str) -> None:
        encoded = name.encode(errors="surrogatepass")
        prefix = _PREFIX + len(encoded).to_bytes(2) + encoded
        self.rows = DiskRows(self, prefix)
        self._store = store
        self._puts: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []  # the keys of `_puts`, sorted
        self._deletions = WriteBatch()
        # The key ranges that may hold stored rows which have not been deleted. Reading elsewhere skips the store.
        self._stored = _Ranges()
        if next(store.scan(prefix), None):
            self._stored.mark(prefix, _after(prefix), inside=True)

    def get(self, key: bytes) -> bytes | None:
        value = self._puts.get(key)
        return self._store.get(key) if value is None and key in self._stored else value

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        end = _after(prefix)
        staged = [(key, self._puts[key]) for key in self._keys[self._span(prefix, end)]]
        if not self._stored.overlaps(prefix, end):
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
        if not self._stored.overlaps(key, end):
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
    """A set of keys, kept as a sorted list of bounds: the start of a half-open range, its end, the next start, ..."""

    def __init__(self, bounds: Iterable[bytes] = ()) -> None:
        self._bounds = list(bounds)

    def __contains__(self, key: bytes) -> bool:
        return bisect_right(self._bounds, key) % 2 == 1

    def overlaps(self, start: bytes, end: bytes) -> bool:
        at = bisect_right(self._bounds, start)
        return at % 2 == 1 or (at < len(self._bounds) and self._bounds[at] < end)

    def within(self, start: bytes, end: bytes) -> "_Ranges":
        """Return a copy that agrees with this set on the keys from `start` up to `end`."""
        return _Ranges(self._bounds[bisect_right(self._bounds, start) // 2 * 2 : bisect_left(self._bounds, end)])

    def mark(self, start: bytes, end: bytes, *, inside: bool) -> None:
        """Add the keys from `start` up to `end` to the set if `inside` is true, and otherwise remove them."""
        low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        self._bounds[low:high] = [bound for bound, at in ((start, low), (end, high)) if at % 2 != inside]

    def coarsen(self, most: int) -> None:
        """Join neighbouring ranges, together with the gaps between them, until there are at most `most`."""
        while len(self._bounds) > 2 * most:
            *bounds, last = self._bounds
            self._bounds = [*(bound for at, bound in enumerate(bounds) if at % 4 in (0, 3)), last]


def _after(prefix: bytes) -> bytes:
    """Return the least key that is greater than all keys with this prefix. The prefix must start with `_PREFIX`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])
