"""Durable sums of changes: plain dicts in memory, and in the actor's state a log of the batches that made them.

A commit writes each batch as it came, by column. So its cost does not depend on how many values the batch's keys
already have, and the dicts need not track their changes. A restart replays the log.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

from iceflow.codec.records import TooLarge, decode_records, pack
from iceflow.codec.types.registry import columns as packable
from iceflow.model.tags import Tag
from iceflow.state.actor_state import State

Rounds: TypeAlias = tuple[int, ...]  # one counter for each enclosing loop
Diffs: TypeAlias = dict[Any, int]  # for each value, the change in its multiplicity
Columns: TypeAlias = tuple[list[Any], ...]  # of equal length; the last has the diffs

CHUNK_CHANGES = 8192  # about the most that one item of a log holds
_CHUNK_BYTES = 16 * 2**20  # only an item with a single change is larger
_SHORT_LOG = 16  # in changes; it is not worth compacting


class LoggedChanges(ABC):
    """The base of the structures that are stored as a log. It compacts the log when over half is out of date."""

    def __init__(self, state: State, name: str, tag: Tag) -> None:
        self.chunks = state.as_list(name, tag=tag)
        self.logged = self._next_check = 0  # in changes
        for chunk in self.chunks.peek_items():
            rounds, *columns = decode_records(chunk)
            self._apply(tuple(rounds), *columns)
            self.logged += len(columns[0])

    @abstractmethod
    def __bool__(self) -> bool: ...

    @abstractmethod
    def _apply(self, rounds: Rounds, *columns: list[Any]) -> None:
        """Add changes to the dicts in memory."""

    @abstractmethod
    def _count_entries(self) -> int: ...

    @abstractmethod
    def _entries(self) -> Iterator[tuple[Rounds, Columns]]:
        """Yield the fewest changes that make the present contents."""

    def _add(self, rounds: Rounds, *columns: list[Any]) -> None:
        self._apply(rounds, *columns)
        self._write(rounds, columns)
        if self.logged > self._next_check or not self:
            entries = self._count_entries()
            if self.logged > 2 * entries + _SHORT_LOG or not entries:
                self.chunks.clear()
                self.logged = 0
                for entry_rounds, entry_columns in self._entries():
                    self._write(entry_rounds, entry_columns)
            self._next_check = self.logged + entries // 2  # so that counting takes constant time for each change

    def _write(self, rounds: Rounds, columns: Columns, most: int = CHUNK_CHANGES) -> None:
        for start in range(0, len(columns[0]), most):
            part = tuple(column[start : start + most] for column in columns)
            changes = len(part[0])
            try:
                chunk = pack([list(rounds), *map(packable, part)])
            except TooLarge:
                if changes == 1:
                    raise
                chunk = None
            if chunk is None or (len(chunk) > _CHUNK_BYTES and changes > 1):
                self._write(rounds, part, max(changes // 8, 1))
            else:
                self.chunks.append(chunk)
                self.logged += changes


class Multiset(LoggedChanges):
    """The multiplicity of each record. It keeps no zero."""

    def __init__(self, state: State, name: str, tag: Tag) -> None:
        self.counts: Diffs = {}
        super().__init__(state, name, tag)

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, records: list[Any], diffs: list[int]) -> None:
        self._add((), records, diffs)

    def absorb(self, other: "Multiset") -> None:
        """Add all of `other`, which must not be used again."""
        if self.counts:
            self.add(list(other.counts), list(other.counts.values()))
        else:
            self.counts = other.counts
            self.chunks.extend(other.chunks.peek_items())
            self.logged += other.logged

    def _apply(self, rounds: Rounds, *columns: list[Any]) -> None:
        add_diffs(self.counts, zip(*columns, strict=True))

    def _count_entries(self) -> int:
        return len(self.counts)

    def _entries(self) -> Iterator[tuple[Rounds, Columns]]:
        yield (), (list(self.counts), list(self.counts.values()))


L = TypeVar("L", bound=LoggedChanges)


class Loaded(Generic[L]):
    """The structures of one name that an actor has in memory, by tag. Each is read from the state on first use."""

    def __init__(self, kind: type[L], state: State, name: str) -> None:
        self._kind, self._state, self._name = kind, state, name
        self._by_tag: dict[Tag, L] = {}
        self._sweep_at = 0

    def at(self, tag: Tag) -> L:
        if (found := self._by_tag.get(tag)) is None:
            if len(self._by_tag) > self._sweep_at:  # values of dimensions may come and go
                self._by_tag = {other: kept for other, kept in self._by_tag.items() if kept}
                self._sweep_at = 2 * len(self._by_tag)
            found = self._by_tag[tag] = self._kind(self._state, self._name, tag)
        return found

    def of_dimensions(self, tag: Tag) -> L:
        """Return the one that lasts over all the epochs and rounds of these dimensions."""
        return self.at(Tag(dimensions=tag.dimensions))

    def drop(self, tag: Tag) -> None:
        self._by_tag.pop(tag, None)
        self._state.drop(self._name, tag=tag)


def add_diffs(sums: Diffs, changes: Iterable[tuple[Any, ...]]) -> None:
    so_far = sums.get
    for value, diff in changes:
        if total := so_far(value, 0) + diff:
            sums[value] = total
        else:
            sums.pop(value, None)
