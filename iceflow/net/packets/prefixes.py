"""A table for longest-prefix matching on names."""

from bisect import insort
from collections.abc import Iterator
from operator import neg
from typing import Generic, TypeVar

from iceflow.net.packets.name import Name

V = TypeVar("V")


class PrefixTable(Generic[V]):
    """Maps prefixes to values. A look-up costs one probe for each distinct prefix length in the table."""

    def __init__(self) -> None:
        self.entries: dict[Name, V] = {}  # change it only through `put` and `remove`
        self._sizes: list[int] = []  # the distinct prefix lengths, longest first
        self._counts: dict[int, int] = {}  # the number of prefixes of each length

    def put(self, prefix: Name, value: V) -> None:
        if prefix not in self.entries:
            size = len(prefix)
            self._counts[size] = self._counts.get(size, 0) + 1
            if self._counts[size] == 1:
                insort(self._sizes, size, key=neg)
        self.entries[prefix] = value

    def remove(self, prefix: Name) -> None:
        del self.entries[prefix]
        size = len(prefix)
        self._counts[size] -= 1
        if not self._counts[size]:
            del self._counts[size]
            self._sizes.remove(size)

    def longest(self, name: Name) -> V | None:
        for size in self._sizes:
            value = self.entries.get(name[:size])
            if value is not None:
                return value
        return None

    def along(self, name: Name) -> Iterator[V]:
        """Yield the values of all prefixes of `name`, shortest first."""
        for size in reversed(self._sizes):
            if size > len(name):
                return
            if (value := self.entries.get(name[:size])) is not None:
                yield value
