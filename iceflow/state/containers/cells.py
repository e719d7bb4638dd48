"""Cells: what the sets, lists and dicts of an actor's state share. Each remembers what changed since it was saved.

A value that can be changed in place counts as changed when it is handed out. Cells that hold no such values, which
is known from what they have saved, skip that bookkeeping.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from enum import IntEnum
from itertools import chain
from typing import Any, SupportsIndex, TypeAlias

ATOMS = frozenset({type(None), bool, int, float, str, bytes, datetime})
_FROZEN = frozenset({tuple, frozenset})


class Edit(IntEnum):
    """A change to one cell, given by columns of equal length. The numbers are stored."""

    EXTEND = 1  # list: items
    ASSIGN = 2  # list or dict: indices or keys, values
    DELETE = 3  # dict: keys
    ADD = 4  # set: items
    DISCARD = 5  # set: items
    SLICE = 6  # list: [start], [end]; only that part is kept


Edits: TypeAlias = list[tuple[Edit, list[list[Any]]]]


def apply_edit(cell: Any, edit: Edit, columns: list[list[Any]]) -> None:
    """Replay an edit on a plain set, list or dict."""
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


def filling(cell: Any) -> tuple[Any, Edit, list[list[Any]]]:
    """An empty builtin of the kind of a cell or a builtin, and the edit that fills it with the same contents."""
    if isinstance(cell, dict):
        return {}, Edit.ASSIGN, [list(dict.keys(cell)), list(dict.values(cell))]
    if isinstance(cell, set):
        return set(), Edit.ADD, [list(cell)]
    return [], Edit.EXTEND, [cell if type(cell) is list else cell.__iceflow_plain__()]


def _leaves(values: Collection[Any]) -> Iterator[tuple[set[type], Collection[Any]]]:
    """The values, then the contents of the tuples and frozensets among them, and so on; each with their types."""
    while values:
        kinds = set(map(type, values))
        yield kinds, values
        if kinds.isdisjoint(_FROZEN):
            return
        nested = values if kinds <= _FROZEN else (value for value in values if type(value) in _FROZEN)
        values = list(chain.from_iterable(nested))


def any_mutable(values: Collection[Any]) -> bool:
    return any(kinds - ATOMS - _FROZEN for kinds, _ in _leaves(values))


def any_nan(keys: Collection[Any]) -> bool:
    """A NaN that is read back is not found again, so an edit cannot refer to one."""
    return any(kinds - {str, int, bytes, tuple} and any(key != key for key in level) for kinds, level in _leaves(keys))


class Cell:
    """What the three kinds share. Names with an underscore are hidden from actors, and used by the cell's table.

    A cell is clean, or has told its owner that it is not. It is `_whole` when it is to be saved in full, and then
    keeps no account of its changes; a cell that was dropped stays so for good.
    """

    _owner: Callable[[Any, "Cell"], None]
    _key: Any
    _clean = False
    _whole = True
    _dropped = False
    _watched = False  # whether a saved value can be changed in place
    _saved_items = 0

    def __iceflow_plain__(self) -> Any:
        """The contents as a builtin, for encoding at once."""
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

    def _edits(self) -> Edits | None:
        """What changed since `_saved`, or None if the cell must be saved in full. Only if not `_whole`."""
        raise NotImplementedError

    def _saved(self) -> None:
        """Start a new account of changes."""
        self._clean, self._whole, self._saved_items = True, False, len(self)

    # For `SharedValues`. A slot is a dict's key. A list's positions shift, so it is one slot, None, once it is saved.

    def _unsaved_slots(self) -> Iterable[Any] | None:
        """The keys or positions whose values the next save writes, or None for all of them."""
        return None

    def _values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        raise NotImplementedError

    def _items_in(self, slots: Iterable[Any] | None) -> Iterable[tuple[Any, Any]]:
        return ((None, value) for value in self._values_in(slots))

    def _values_at(self, slot: Any) -> Iterable[Any]:
        return self._values_in(None)

    def _touch_slot(self, slot: Any) -> None:
        self._touch_all()

    def _touch(self) -> None:
        if self._clean:
            self._clean = False
            self._owner(self._key, self)

    def _touch_all(self) -> None:
        self._whole = True
        self._touch()
