"""The set that actors keep state in."""

from collections.abc import Callable, Iterable, Set
from typing import Any

from iceflow.state.containers.cell import Cell
from iceflow.state.containers.edits import Edit, Edits
from iceflow.state.containers.values import any_nan


def _in_place(change: Callable[[Any, Any], None]) -> Any:
    """Return the operator, such as `|=`, for a method such as `update`. Unlike the method, it takes only sets."""

    def operator(cell: "StateSet", other: object) -> "StateSet":
        if not isinstance(other, Set):
            raise TypeError(f"a set cannot be combined with a {type(other).__name__}")
        change(cell, other)
        return cell

    return operator


class StateSet(set[Any], Cell):
    """A set that tracks its changes. Reading it is as fast as reading any set."""

    _added: set[Any]
    _removed: set[Any]  # saved items only

    __reduce_ex__ = Cell.__reduce_ex__
    __repr__ = Cell.__repr__

    def __iceflow_plain__(self) -> set[Any]:
        return set(self)

    def add(self, item: Any, /) -> None:
        if self.rewrite:
            set.add(self, item)
        elif item not in self:
            set.add(self, item)
            self._added.add(item)
            self._mark_changed()

    def update(self, *others: Iterable[Any]) -> None:
        if self.rewrite:
            set.update(self, *others)
        elif new := set().union(*others) - self:
            set.update(self, new)
            self._added |= new
            self._mark_changed()

    def discard(self, item: Any, /) -> None:
        if item in self:
            self.remove(item)

    def remove(self, item: Any, /) -> None:
        set.remove(self, item)
        self._note_removed({frozenset(item) if isinstance(item, set) else item})

    def pop(self) -> Any:
        item = set.pop(self)
        self._note_removed({item})
        return item

    def clear(self) -> None:
        if self:
            set.clear(self)
            self._mark_for_rewrite()

    def difference_update(self, *others: Iterable[Any]) -> None:
        if gone := set().union(*others) & self:
            set.difference_update(self, gone)
            self._note_removed(gone)

    def intersection_update(self, *others: Iterable[Any]) -> None:
        self.difference_update(self - self.intersection(*others))

    def symmetric_difference_update(self, other: Iterable[Any], /) -> None:
        items = set(other)
        new = items - self
        self.difference_update(items)
        self.update(new)

    __ior__ = _in_place(update)
    __iand__ = _in_place(intersection_update)
    __isub__ = _in_place(difference_update)
    __ixor__ = _in_place(symmetric_difference_update)

    def _note_removed(self, items: set[Any]) -> None:
        if not self.rewrite:
            self._removed |= items - self._added
            self._added -= items
            self._mark_changed()

    def unsaved_edits(self) -> Edits | None:
        if any_nan(self._removed):
            return None
        return [(Edit.DISCARD, [list(self._removed)]), (Edit.ADD, [list(self._added)])]

    def mark_saved(self) -> None:
        self._added, self._removed = set(), set()
        super().mark_saved()
