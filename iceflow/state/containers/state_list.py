"""The list of an actor's state."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from functools import total_ordering
from operator import index as as_index
from typing import Any, Self, SupportsIndex

from iceflow.state.containers.cells import ATOMS, Cell, Edit, Edits, any_mutable


@total_ordering
class StateList(Cell, MutableSequence[Any]):
    """A list. It is no subclass of `list`, because `heapq` would then change it unseen.

    The first `_kept` items are the saved ones from `_cut` on, but for those in `_assigned`. So appending, popping at
    either end and assigning cost only what they change; inserting or deleting elsewhere costs the items after it.
    """

    _cut = 0
    _kept = 0
    _assigned: set[int]  # positions in the saved list

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = list(items)

    def __iceflow_plain__(self) -> list[Any]:
        return self._items

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self._items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._lend())

    def __reversed__(self) -> Iterator[Any]:
        return self._lend().__reversed__()

    def __eq__(self, other: object) -> bool:
        return bool(self._items == (other._items if isinstance(other, StateList) else other))

    def __lt__(self, other: Any) -> bool:
        return bool(self._items < (other._items if isinstance(other, StateList) else other))

    def __add__(self, other: Any) -> Any:
        return self._lend() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._lend()

    def __mul__(self, times: SupportsIndex) -> list[Any]:
        return self._lend() * times

    __rmul__ = __mul__

    def __imul__(self, times: SupportsIndex) -> Self:
        self._items *= times
        self._touch_all()
        return self

    def __getitem__(self, at: Any) -> Any:
        found = self._items[at]
        if self._watched and type(found) not in ATOMS:
            self._note_assigned(self._positions(at))
        return found

    def __setitem__(self, at: Any, value: Any) -> None:
        if isinstance(at, slice):
            start, _, step = at.indices(len(self._items))
            self._items[at] = value
            self._change_from(start if step > 0 else 0)
        else:
            self._items[at] = value
            self._note_assigned(self._positions(at))

    def __delitem__(self, at: Any) -> None:
        gone = self._positions(at)
        del self._items[at]
        if not gone:
            return
        first, last = sorted((gone[0], gone[-1]))
        if last == len(gone) - 1:  # from the front
            self._cut += min(len(gone), self._kept)
            first = max(self._kept - len(gone), 0)
        self._change_from(first)

    def append(self, value: Any) -> None:
        self._items.append(value)
        if self._clean:
            self._touch()

    def extend(self, values: Iterable[Any]) -> None:
        self._touch()
        self._items.extend(self._lend() if values is self else values)

    def insert(self, index: int, value: Any) -> None:
        start = slice(index, None).indices(len(self._items))[0]
        self._items.insert(index, value)
        self._change_from(start)

    def pop(self, index: int = -1) -> Any:
        value = self._items[as_index(index)]
        del self[index]
        return value

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        self._touch_all()
        self._items.reverse()

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self._touch_all()
        self._items.sort(key=key, reverse=reverse)

    def index(self, value: Any, *bounds: int) -> int:
        return self._items.index(value, *bounds)

    def count(self, value: Any) -> int:
        return self._items.count(value)

    def copy(self) -> list[Any]:
        return self._lend().copy()

    def peek_items(self) -> Iterator[Any]:
        """Iteration for a caller that will not change the items in place, which then need not be saved again."""
        return iter(self._items)

    def _lend(self) -> list[Any]:
        if self._watched:
            self._touch_all()
        return self._items

    def _positions(self, at: Any) -> range:
        found = range(len(self._items))[at]
        return found if isinstance(found, range) else range(found, found + 1)

    def _note_assigned(self, positions: range) -> None:
        if not self._whole:
            self._assigned.update(self._cut + at for at in positions if at < self._kept)
            self._touch()

    def _change_from(self, start: int) -> None:
        self._kept = min(self._kept, start)
        self._touch()

    def _reassigned(self) -> list[int]:
        return sorted(at - self._cut for at in self._assigned if 0 <= at - self._cut < self._kept)

    def _edits(self) -> Edits | None:
        positions = self._reassigned()
        edits: Edits = [
            (Edit.ASSIGN, [positions, [self._items[at] for at in positions]]),
            (Edit.EXTEND, [self._items[self._kept :]]),
        ]
        if self._kept < self._saved_items:
            edits.insert(0, (Edit.SLICE, [[self._cut], [self._cut + self._kept]]))
        return edits

    def _unsaved_slots(self) -> Iterable[Any] | None:
        return None if self._whole else [*self._reassigned(), *range(self._kept, len(self._items))]

    def _values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        return self._items if slots is None else map(self._items.__getitem__, slots)

    def _saved(self) -> None:
        if self._whole:
            self._watched = any_mutable(self._items)
        elif not self._watched:
            self._watched = any_mutable(self._items[self._kept :] + [self._items[at] for at in self._reassigned()])
        self._cut, self._kept, self._assigned = 0, len(self._items), set()
        super()._saved()
