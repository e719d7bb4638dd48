"""The set of an actor's state."""

from collections.abc import Callable, Iterable, Set
from typing import Any, Self

from iceflow.state.containers.cells import Cell, Edit, Edits, any_nan


class StateSet(set[Any], Cell):
    """A set. Reading it is as fast as reading any set."""

    _added: set[Any]
    _removed: set[Any]  # of the saved items

    __reduce_ex__ = Cell.__reduce_ex__
    __repr__ = Cell.__repr__

    def __iceflow_plain__(self) -> set[Any]:
        return set(self)

    def add(self, item: Any, /) -> None:
        if self._whole:
            set.add(self, item)
        elif item not in self:
            set.add(self, item)
            self._added.add(item)
            self._touch()

    def update(self, *others: Iterable[Any]) -> None:
        if self._whole:
            set.update(self, *others)
        elif new := set().union(*others) - self:
            set.update(self, new)
            self._added |= new
            self._touch()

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
            self._touch_all()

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

    def __ior__(self, other: Set[Any]) -> Self:  # type: ignore[misc]
        return self._in_place(self.update, other)

    def __iand__(self, other: Set[object]) -> Self:
        return self._in_place(self.intersection_update, other)

    def __isub__(self, other: Set[object]) -> Self:
        return self._in_place(self.difference_update, other)

    def __ixor__(self, other: Set[Any]) -> Self:  # type: ignore[misc]
        return self._in_place(self.symmetric_difference_update, other)

    def _in_place(self, change: Callable[[Any], None], other: object) -> Self:
        if not isinstance(other, Set):
            raise TypeError(f"a set cannot be combined with a {type(other).__name__}")
        change(other)
        return self

    def _note_removed(self, items: set[Any]) -> None:
        if not self._whole:
            self._removed |= items - self._added
            self._added -= items
            self._touch()

    def _edits(self) -> Edits | None:
        if any_nan(self._removed):
            return None
        return [(Edit.DISCARD, [list(self._removed)]), (Edit.ADD, [list(self._added)])]

    def _saved(self) -> None:
        self._added, self._removed = set(), set()
        super()._saved()
