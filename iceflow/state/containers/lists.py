"""The list that actors keep state in."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from functools import total_ordering
from operator import index as as_index
from typing import Any, Self, SupportsIndex

from iceflow.state.containers.cell import Cell
from iceflow.state.containers.edits import Edit, Edits
from iceflow.state.containers.values import SCALARS, any_mutable


@total_ordering
class StateList(Cell, MutableSequence[Any]):
    """A list that tracks its changes. It is not a subclass of `list`, because `heapq` would then change it unseen.

    The list is always a slice of its saved items, some of them reassigned, followed by new items. So to append, to pop
    at either end or to assign saves only what changed. To insert or delete elsewhere saves all the items after that
    position again.
    """

    _popped_front = 0  # where that slice starts in the saved list
    _kept = 0  # its length
    _assigned: set[int]  # the reassigned items, by their positions in the saved list

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = list(items)

    def __iceflow_plain__(self) -> list[Any]:
        return self._items

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self._items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._hand_out_all())

    def __reversed__(self) -> Iterator[Any]:
        return self._hand_out_all().__reversed__()

    def __eq__(self, other: object) -> bool:
        return bool(self._items == (other._items if isinstance(other, StateList) else other))

    def __lt__(self, other: Any) -> bool:
        return bool(self._items < (other._items if isinstance(other, StateList) else other))

    def __add__(self, other: Any) -> Any:
        return self._hand_out_all() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._hand_out_all()

    def __mul__(self, times: SupportsIndex) -> list[Any]:
        return self._hand_out_all() * times

    __rmul__ = __mul__

    def __imul__(self, times: SupportsIndex) -> Self:
        self._items *= times
        self._mark_for_rewrite()
        return self

    def __getitem__(self, at: Any) -> Any:
        found = self._items[at]
        if self.holds_mutables and type(found) not in SCALARS:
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
        if last == len(gone) - 1:  # the deleted items were the first ones
            self._popped_front += min(len(gone), self._kept)
            first = max(self._kept - len(gone), 0)
        self._change_from(first)

    def append(self, value: Any) -> None:
        self._items.append(value)
        if self.clean:
            self._mark_changed()

    def extend(self, values: Iterable[Any]) -> None:
        self._mark_changed()
        self._items.extend(self._hand_out_all() if values is self else values)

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
        self._mark_for_rewrite()
        self._items.reverse()

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self._mark_for_rewrite()
        self._items.sort(key=key, reverse=reverse)

    def index(self, value: Any, *bounds: int) -> int:
        return self._items.index(value, *bounds)

    def count(self, value: Any) -> int:
        return self._items.count(value)

    def copy(self) -> list[Any]:
        return self._hand_out_all().copy()

    def peek_items(self) -> Iterator[Any]:
        """Like `iter`, but you promise not to change the items in place, so they need not be saved again."""
        return iter(self._items)

    def _hand_out_all(self) -> list[Any]:
        """Return the items for a caller that may change any of them in place."""
        if self.holds_mutables:
            self._mark_for_rewrite()
        return self._items

    def _positions(self, at: Any) -> range:
        found = range(len(self._items))[at]
        return found if isinstance(found, range) else range(found, found + 1)

    def _note_assigned(self, positions: range) -> None:
        if not self.rewrite:
            self._assigned.update(self._popped_front + at for at in positions if at < self._kept)
            self._mark_changed()

    def _change_from(self, start: int) -> None:
        """Count all the items from position `start` on as new."""
        self._kept = min(self._kept, start)
        self._mark_changed()

    def _reassigned(self) -> list[int]:
        """Return the present positions of the saved items that have been reassigned."""
        return sorted(at - self._popped_front for at in self._assigned if 0 <= at - self._popped_front < self._kept)

    def unsaved_edits(self) -> Edits | None:
        positions = self._reassigned()
        edits: Edits = [
            (Edit.ASSIGN, [positions, [self._items[at] for at in positions]]),
            (Edit.EXTEND, [self._items[self._kept :]]),
        ]
        if self._kept < self.saved_length:
            edits.insert(0, (Edit.SLICE, [[self._popped_front], [self._popped_front + self._kept]]))
        return edits

    def unsaved_slots(self) -> Iterable[Any] | None:
        return None if self.rewrite else [*self._reassigned(), *range(self._kept, len(self._items))]

    def values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        return self._items if slots is None else map(self._items.__getitem__, slots)

    def mark_saved(self) -> None:
        if self.rewrite:
            self.holds_mutables = any_mutable(self._items)
        elif not self.holds_mutables:
            self.holds_mutables = any_mutable(
                self._items[self._kept :] + [self._items[at] for at in self._reassigned()]
            )
        self._popped_front, self._kept, self._assigned = 0, len(self._items), set()
        super().mark_saved()
