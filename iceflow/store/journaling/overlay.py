"""What the commits in one journal have changed, indexed in memory. The values themselves stay in the file."""

from bisect import bisect_left, insort
from itertools import islice
from operator import itemgetter

from iceflow.store.batch import DELETE, DELETE_PREFIX, PUT, end_of_prefix
from iceflow.store.journaling.journal import CommitJournal, Entry

_ENTRY_BYTES = 200  # the memory that an entry takes beside its key


class Overlay:
    """Lies over all earlier commits, and hides the keys that it has an entry for or whose prefix it has deleted.

    Its effect is that of deleting the prefixes first, and then making the change in each entry.
    """

    def __init__(self, journal: CommitJournal) -> None:
        self.journal = journal
        self.entries: dict[bytes, Entry] = {}  # the latest of each key. No key is ever removed
        self.deleted_prefixes: set[bytes] = set()
        self.memory_bytes = 0  # an upper bound, since it also counts the entries that were replaced
        self._prefix_lengths: frozenset[int] = frozenset()
        self._sorted_keys: list[bytes] = []  # brought up to date only when order matters

    def add(self, entries: list[Entry]) -> None:
        latest, memory_bytes = self.entries, _ENTRY_BYTES * len(entries)
        for entry in entries:
            key = entry[1]
            memory_bytes += len(key)
            if entry[0] is DELETE_PREFIX:
                self._delete_prefix(key)
            else:
                latest[key] = entry
        self.memory_bytes += memory_bytes

    def hides(self, key: bytes) -> bool:
        return key in self.entries or self.has_deleted_prefix_of(key)

    def has_deleted_prefix_of(self, key: bytes) -> bool:
        return bool(self._prefix_lengths) and any(key[:n] in self.deleted_prefixes for n in self._prefix_lengths)

    def keys(self, prefix: bytes) -> list[bytes]:
        """Return the keys of the entries that have this prefix, in order."""
        keys = self._sorted_keys
        added = len(self.entries) - len(keys)
        newest = islice(reversed(self.entries), added)
        if added > len(keys) // 32:  # fewer are cheaper to insert one by one
            keys.extend(newest)
            keys.sort()
        else:
            for key in newest:
                insort(keys, key)
        end = end_of_prefix(prefix)
        return keys[bisect_left(keys, prefix) : bisect_left(keys, end) if end else None]

    def live_puts(self, newer: "Overlay") -> list[Entry]:
        """Return the entries that put a value which `newer` does not hide, in the order of the file."""
        puts = [entry for key, entry in self.entries.items() if entry[0] is PUT and not newer.hides(key)]
        return sorted(puts, key=itemgetter(2))

    def deleted_keys(self) -> list[bytes]:
        return [key for key, entry in self.entries.items() if entry[0] is DELETE]

    def _delete_prefix(self, prefix: bytes) -> None:
        for key in self.keys(prefix):
            self.entries[key] = (DELETE_PREFIX, prefix, 0, 0, 0)
        self.deleted_prefixes.add(prefix)
        self._prefix_lengths |= {len(prefix)}
