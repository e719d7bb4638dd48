"""Cells: the base of the sets, lists and dicts in an actor's state.

A cell tracks what has changed since it was last saved, so that a commit writes only those edits. It cannot see a value
being changed in place, so it counts a mutable value as changed as soon as it hands that value out. A cell whose saved
values are all immutable skips this.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from enum import IntEnum
from itertools import chain
from typing import Any, SupportsIndex, TypeAlias

SCALARS = frozenset({type(None), bool, int, float, str, bytes, datetime})
_FROZEN = frozenset({tuple, frozenset})  # immutable themselves, but their contents may not be


class Edit(IntEnum):
    """A kind of change to one cell. Its arguments are columns of equal length. These numbers are stored."""

    EXTEND = 1  # list: items
    ASSIGN = 2  # list or dict: indices or keys, values
    DELETE = 3  # dict: keys
    ADD = 4  # set: items
    DISCARD = 5  # set: items
    SLICE = 6  # list: [start], [end]; only that part is kept


Edits: TypeAlias = list[tuple[Edit, list[list[Any]]]]


def apply_edit(cell: Any, edit: Edit, columns: list[list[Any]]) -> None:
    """Replay a stored edit on a builtin set, list or dict."""
    first = columns[0]
    if edit is Edit.EXTEND:
        cell.extend(first)
    elif edit is Edit.ASSIGN and type(cell) is dict:
        cell.update(zip(first, columns[1], strict=True))
    elif edit is Edit.ASSIGN:
        for at, value in zip(first, columns[1], strict=True):
            cell[at] = value
    elif edit is Edit.DELETE:
        for key in first:
            cell.pop(key, None)
    elif edit is Edit.ADD:
        cell.update(first)
    elif edit is Edit.DISCARD:
        cell.difference_update(first)
    else:
        del cell[columns[1][0] :], cell[: first[0]]


def as_edit(cell: Any) -> tuple[Any, Edit, list[list[Any]]]:
    """Return an empty builtin like `cell`, and the edit and columns that would fill it with the contents of `cell`."""
    if isinstance(cell, dict):
        return {}, Edit.ASSIGN, [list(dict.keys(cell)), list(dict.values(cell))]
    if isinstance(cell, set):
        return set(), Edit.ADD, [list(cell)]
    return [], Edit.EXTEND, [cell if type(cell) is list else cell.__iceflow_plain__()]


def _levels(values: Collection[Any]) -> Iterator[tuple[set[type], Collection[Any]]]:
    """Yield the values and their types, then those inside the tuples and frozensets among them, and so on."""
    while values:
        kinds = set(map(type, values))
        yield kinds, values
        if kinds.isdisjoint(_FROZEN):
            return
        nested = values if kinds <= _FROZEN else (value for value in values if type(value) in _FROZEN)
        values = list(chain.from_iterable(nested))


def any_mutable(values: Collection[Any]) -> bool:
    return any(kinds - SCALARS - _FROZEN for kinds, _ in _levels(values))


def any_nan(keys: Collection[Any]) -> bool:
    """Whether a key is or contains NaN. An edit cannot refer to such a key, since a decoded NaN equals nothing."""
    return any(kinds - {str, int, bytes, tuple} and any(key != key for key in level) for kinds, level in _levels(keys))


class Cell:
    """A container that tracks its changes. The members defined here are for the state package, and not for actors.

    A *slot* says where in a cell a value is. In a dict it is the key. In a list it is the position, but only until the
    next change, since positions shift. So `items_in` gives a list's values all the slot None, meaning "anywhere".
    """

    on_change: Callable[[Any, "Cell"], None]  # tells its table of the first change after each save
    table_key: Any
    clean = False  # it has not changed since it was saved
    rewrite = True  # the next save writes all of it, so it need not track its edits
    dropped = False  # it is no longer state; `rewrite` then stays true
    holds_mutables = False  # some saved value can be changed in place
    saved_length = 0

    def __iceflow_plain__(self) -> Any:
        """Return the contents as a builtin. It may be the cell's own storage, so read it at once, and only read it."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.__iceflow_plain__())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        plain = self.copy()
        return type(plain), (plain,)

    def copy(self) -> Any:
        raise NotImplementedError

    def unsaved_edits(self) -> Edits | None:
        """Return the edits since the last save, or None if edits cannot express them. `rewrite` must be false."""
        raise NotImplementedError

    def mark_saved(self) -> None:
        """Note that the contents have been saved, and track changes from here."""
        self.clean, self.rewrite, self.saved_length = True, False, len(self)

    def unsaved_slots(self) -> Iterable[Any] | None:
        """Return the slots whose values the next save writes, or None for all of them."""
        return None

    def values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        raise NotImplementedError

    def items_in(self, slots: Iterable[Any] | None) -> Iterable[tuple[Any, Any]]:
        """Return the values in these slots, each with the slot in which `values_at` will find it later."""
        return ((None, value) for value in self.values_in(slots))

    def values_at(self, slot: Any) -> Iterable[Any]:
        return self.values_in(None)

    def mark_slot_changed(self, slot: Any) -> None:
        """Have the next save write this slot, whose value has been changed in place."""
        self._mark_for_rewrite()

    def _mark_changed(self) -> None:
        if self.clean:
            self.clean = False
            self.on_change(self.table_key, self)

    def _mark_for_rewrite(self) -> None:
        self.rewrite = True
        self._mark_changed()
