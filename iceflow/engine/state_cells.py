"""Cells: the set, list and dict that an actor keeps its state in. Each remembers what changed since it was saved.

A value that can be changed in place counts as changed when it is handed out. Cells that hold no such values, which
is known from what they have saved, skip that bookkeeping.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Set
from datetime import datetime
from enum import IntEnum
from functools import total_ordering
from itertools import chain
from operator import index as as_index
from typing import Any, Self, SupportsIndex, TypeAlias

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, datetime})
_FROZEN = frozenset({tuple, frozenset})
_MISSING: Any = object()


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


def _any_mutable(values: Collection[Any]) -> bool:
    return any(kinds - _ATOMS - _FROZEN for kinds, _ in _leaves(values))


def _any_nan(keys: Collection[Any]) -> bool:
    """A NaN that is read back is not found again, so an edit cannot refer to one."""
    return any(kinds - {str, int, bytes, tuple} and any(key != key for key in level) for kinds, level in _leaves(keys))


class Cell:
    """What the three kinds share. The methods with two underscores at each end that are not Python's are the state's.

    A cell is clean, or has told its owner that it is not. It is `_whole` when it is to be saved in full, and then
    keeps no account of its changes; a cell that was dropped stays so for good.
    """

    _owner: Callable[[Any, "Cell"], None]
    _key: Any
    _clean = False
    _whole = True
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

    def _touch(self) -> None:
        if self._clean:
            self._clean = False
            self._owner(self._key, self)

    def _touch_all(self) -> None:
        self._whole = True
        self._touch()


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
        if _any_nan(self._removed):
            return None
        return [(Edit.DISCARD, [list(self._removed)]), (Edit.ADD, [list(self._added)])]

    def _saved(self) -> None:
        self._added, self._removed = set(), set()
        super()._saved()


class StateDict(dict[Any, Any], Cell):
    """A dict. While its saved values are all immutable, reading it runs no Python code."""

    _assigned: dict[Any, Any]  # new keys are in the order of their insertion
    _deleted: dict[Any, None]

    __reduce_ex__ = Cell.__reduce_ex__

    def __iceflow_plain__(self) -> dict[Any, Any]:
        return dict(dict.items(self))

    @classmethod
    def fromkeys(cls, keys: Iterable[Any], value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if not self._whole:
            self._assigned[key] = value
            if self._clean:
                self._touch()

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key in self:
            return self[key]
        self[key] = default
        return default

    def pop(self, key: Any, default: Any = _MISSING, /) -> Any:
        if default is not _MISSING and key not in self:
            return default
        value = dict.pop(self, key)
        self._note_deleted(key)
        return value

    def popitem(self) -> tuple[Any, Any]:
        item = dict.popitem(self)
        self._note_deleted(item[0])
        return item

    def clear(self) -> None:
        if self:
            dict.clear(self)
            self._touch_all()

    def update(self, other: Any = (), /, **more: Any) -> None:
        if self._whole:
            dict.update(self, other, **more)
        elif new := other if type(other) is dict and not more else dict(other, **more):
            dict.update(self, new)
            self._assigned.update(new)
            self._touch()

    def fold(self, pairs: Iterable[tuple[Any, Any]], fn: Callable[[Any, Any], Any]) -> None:
        """For each (key, value) in turn, `self[key] = fn(self[key], value)`, or `value` if the key is new."""
        folded: dict[Any, Any] = {}
        stored, missing = super().get, _MISSING
        try:
            for key, value in pairs:
                if key in folded:
                    folded[key] = fn(folded[key], value)
                else:
                    old = stored(key, missing)
                    folded[key] = value if old is missing else fn(old, value)
        finally:
            self.update(folded)

    def peek(self, key: Any, default: Any = None, /) -> Any:
        """`get` for a caller that will not change the value in place, which then need not be saved again."""
        return dict.get(self, key, default)

    def peek_items(self) -> Collection[tuple[Any, Any]]:
        """`items` for a caller that will not change the values in place."""
        return dict.items(self)

    def _note_deleted(self, key: Any) -> None:
        if not self._whole:
            self._assigned.pop(key, None)
            self._deleted[key] = None
            self._touch()

    def _edits(self) -> Edits | None:
        deleted, keys = list(self._deleted), list(self._assigned)
        if _any_nan(deleted) or _any_nan(keys):
            return None
        return [(Edit.DELETE, [deleted]), (Edit.ASSIGN, [keys, list(self._assigned.values())])]

    def _saved(self) -> None:
        if self._whole:
            self.__class__ = _WatchedDict if _any_mutable(dict.values(self)) else StateDict
        elif type(self) is StateDict and _any_mutable(self._assigned.values()):
            self.__class__ = _WatchedDict
        self._assigned, self._deleted = {}, {}
        super()._saved()


class _WatchedDict(StateDict):
    """What a StateDict turns into once it has saved a value that can be changed in place."""

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if not self._whole and type(value) not in _ATOMS:
            self._assigned[key] = value
            if self._clean:
                self._touch()
        return value

    def __iter__(self) -> Iterator[Any]:
        # Defining this makes dict(cell), {**cell}, copy() and | fetch each value through __getitem__.
        return dict.__iter__(self)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self) -> Any:
        self._touch_all()
        return dict.values(self)

    def items(self) -> Any:
        self._touch_all()
        return dict.items(self)


@total_ordering
class StateList(Cell, MutableSequence[Any]):
    """A list. It is no subclass of `list`, because `heapq` would then change it unseen.

    The first `_kept` items are the saved ones from `_cut` on, but for those in `_assigned`. So appending, popping at
    either end and assigning cost only what they change; inserting or deleting elsewhere costs the items after it.
    """

    _cut = 0
    _kept = 0
    _assigned: set[int]  # positions in the saved list
    _watched = False  # whether a saved item can be changed in place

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
        return reversed(self._lend())

    def __eq__(self, other: object) -> bool:
        return bool(self._items == (other._items if isinstance(other, StateList) else other))

    def __lt__(self, other: Any) -> bool:
        return bool(self._items < (other._items if isinstance(other, StateList) else other))

    def __add__(self, other: Any) -> Any:
        return self._lend() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._lend() if not isinstance(other, list) else list.__add__(other, self._lend())

    def __mul__(self, times: SupportsIndex) -> list[Any]:
        return self._lend() * times

    __rmul__ = __mul__

    def __imul__(self, times: SupportsIndex) -> Self:
        self._items *= times
        self._touch_all()
        return self

    def __getitem__(self, at: Any) -> Any:
        found = self._items[at]
        if self._watched and type(found) not in _ATOMS:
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

    def index(self, value: Any, *bounds: int) -> int:  # type: ignore[override]
        return self._items.index(value, *bounds)

    def count(self, value: Any) -> int:
        return self._items.count(value)

    def copy(self) -> list[Any]:
        return self._lend().copy()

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

    def _saved(self) -> None:
        if self._whole:
            self._watched = _any_mutable(self._items)
        elif not self._watched:
            self._watched = _any_mutable(self._items[self._kept :] + [self._items[at] for at in self._reassigned()])
        self._cut, self._kept, self._assigned = 0, len(self._items), set()
        super()._saved()
