"""The dict that actors keep state in."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, Self

from iceflow.state.containers.cell import Cell
from iceflow.state.containers.edits import Edit, Edits
from iceflow.state.containers.large_values import LargeValues
from iceflow.state.containers.values import SCALARS, any_mutable, any_nan

_MISSING: Any = object()
_set_item, _pop_item = dict.__setitem__, dict.pop


class StateDict(dict[Any, Any], Cell):
    """A dict that tracks its changes. While all its saved values are immutable, reading it runs no Python code."""

    assigned: dict[Any, Any]  # the entries set since the last save; new keys are in the order of their insertion
    _deleted: dict[Any, None]  # the keys removed since the last save
    _appended: list[tuple[Any, Any]]  # the pairs given to `append_pairs` since the last save, before any other change
    _patches: dict[Any, bytes] | None = None
    large_values: LargeValues | None = None
    has_record_keys = False  # its table has checked the keys, or trusts them, so none is or contains NaN
    most_assigned = sys.maxsize  # with more, it is quicker to save it whole than to go on tracking; its table sets this

    __reduce_ex__ = Cell.__reduce_ex__

    def __iceflow_plain__(self) -> dict[Any, Any]:
        return dict(dict.items(self))

    @classmethod
    def fromkeys(cls, keys: Iterable[Any], value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.clean and type(value) in SCALARS and dict.get(self, key, _MISSING) is value:
            return  # as when each commit stores the position None of a source or a sink that has none
        _set_item(self, key, value)
        if self.rewrite:
            self.__class__ = _UntrackedDict
            return
        self.assigned[key] = value
        if len(self.assigned) > self.most_assigned:
            self._mark_for_rewrite()
        elif self.clean:
            self._mark_changed()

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
        return self.remove(key)

    def popitem(self) -> tuple[Any, Any]:
        key, value = dict.popitem(self)
        _set_item(self, key, value)
        return key, self.remove(key)

    def clear(self) -> None:
        if self:
            dict.clear(self)
            self._mark_for_rewrite()

    def update(self, other: Any = (), /, **more: Any) -> None:
        if self.rewrite:
            dict.update(self, other, **more)
        elif new := other if type(other) is dict and not more else dict(other, **more):
            dict.update(self, new)
            self.assigned.update(new)
            self._mark_changed()

    def fold(self, pairs: Iterable[tuple[Any, Any]], fn: Callable[[Any, Any], Any]) -> None:
        """For each `(key, value)` in turn, set `self[key]` to `fn(self[key], value)`, or to `value` for a new key."""
        # Each key is visited once. A large dict does not fit the CPU's cache, so a second pass costs as much again.
        stored, store, missing = super().get, super().__setitem__, _MISSING
        assigned = None if self.rewrite else self.assigned
        try:
            for key, value in pairs:
                if (old := stored(key, missing)) is not missing:
                    value = fn(old, value)
                if assigned is not None:
                    assigned[key] = value
                store(key, value)
        finally:
            if assigned and not self.rewrite:
                self._mark_changed()

    def append_pairs(self, pairs: list[tuple[Any, Any]]) -> None:
        """For each `(key, item)`, do `self.setdefault(key, []).append(item)`, but save only the item.

        This is for IceFlow's own actors, whose keys have been checked and who never change an item in place.
        """
        if not self.rewrite and (self.assigned or self._deleted):
            for key, item in pairs:
                self.setdefault(key, []).append(item)
            return
        stored, store = super().get, super().__setitem__
        for key, item in pairs:
            if (items := stored(key)) is None:
                store(key, [item])
            else:
                items.append(item)
        self.large_values = None  # the snapshots lack these items
        if pairs and not self.rewrite:
            self._appended += pairs
            self.__class__ = _DictOfMutables
            self._mark_changed()

    def put(self, key: Any, value: Any) -> None:
        """Like assigning to `self[key]`, but quicker, since Python calls a method more directly than an operator."""
        _set_item(self, key, value)
        if not self.rewrite:
            self.assigned[key] = value
            if self.clean:
                self._mark_changed()

    def remove(self, key: Any) -> Any:
        """Like `pop`, but quicker, for a key that is present."""
        value = _pop_item(self, key)
        if not self.rewrite:
            self.assigned.pop(key, None)
            self._deleted[key] = None
            if self.clean:
                self._mark_changed()
        return value

    def take(self, keys: list[Any]) -> list[tuple[Any, Any]]:
        """Remove these keys, which must all be present, and return them with their values."""
        pairs = list(zip(keys, map(super().pop, keys), strict=True))
        if not self.rewrite:
            for key in self.assigned.keys() & keys if self.assigned else ():
                del self.assigned[key]
            self._deleted.update(dict.fromkeys(keys))
            self._mark_changed()
        return pairs

    def peek(self, key: Any, default: Any = None, /) -> Any:
        """Like `get`, but you promise not to change the value in place, so it need not be saved again."""
        return dict.get(self, key, default)

    def peek_each(self, keys: Iterable[Any], default: Any = None) -> Iterator[Any]:
        """Do `peek` for each of the keys in turn."""
        return map(super().get, keys, repeat(default))

    def peek_items(self) -> Collection[tuple[Any, Any]]:
        """Like `items`, but you promise not to change the values in place, so they need not be saved again."""
        return dict.items(self)

    def unsaved_edits(self) -> Edits | None:
        if not self.has_record_keys and ((self._deleted and any_nan(self._deleted)) or any_nan(self.assigned)):
            return None
        edits: Edits = []
        if self._appended:
            edits.append((Edit.APPEND, [[key for key, _ in self._appended], [item for _, item in self._appended]]))
        if self._deleted:
            edits.append((Edit.DELETE, [list(self._deleted)]))
        whole = self.assigned
        if self.large_values is not None and (patches := self.patches()):
            edits.append((Edit.PATCH, [list(patches), list(patches.values())]))
            whole = {key: value for key, value in whole.items() if key not in patches}
        return [*edits, (Edit.ASSIGN, [list(whole), list(whole.values())])]

    def patches(self) -> dict[Any, bytes]:
        """Compare the large values that may have changed with their snapshots, once for each save."""
        if self._patches is None:
            large = None if self.rewrite else self.large_values
            self._patches = {} if large is None else large.patches(self.assigned, self._deleted)
        return self._patches

    def look_for_large_values(self) -> None:
        """Call this between writing the changes and `mark_saved`, if they took many bytes for their number."""
        if self.large_values is None:
            self.large_values = LargeValues()
        self.large_values.note_written(dict.items(self) if self.rewrite else self.assigned.items())

    def new_keys(self) -> Iterable[Any]:
        """Return the keys added since the last save, and perhaps some others. New keys come last in a dict's order."""
        if self.rewrite:
            return dict.keys(self)
        return islice(reversed(self), len(self) - self.saved_length + len(self._deleted))

    def unsaved_slots(self) -> Iterable[Any] | None:
        return None if self.rewrite else list(self.assigned)

    def values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        return dict.values(self) if slots is None else map(super().get, slots)

    def items_in(self, slots: Iterable[Any] | None) -> Iterable[tuple[Any, Any]]:
        return dict.items(self) if slots is None else zip(slots, self.values_in(slots), strict=True)

    def values_at(self, slot: Any) -> Iterable[Any]:
        return [self.peek(slot)]

    def mark_slot_changed(self, slot: Any) -> None:
        if slot in self:
            self[slot] = self.peek(slot)

    def mark_saved(self) -> None:
        if self.rewrite:
            self.__class__ = _DictOfMutables if any_mutable(dict.values(self)) else StateDict
        elif type(self) is StateDict and any_mutable(self.assigned.values()):
            self.__class__ = _DictOfMutables
        self.assigned, self._deleted, self._appended, self._patches = {}, {}, [], None
        super().mark_saved()


class _UntrackedDict(StateDict):
    """The class that a `StateDict` takes on until a save that writes all of it. Assigning runs no Python code."""

    # Python has one slot for the two, and fills it with the builtin's code only if both are the builtin's.
    __setitem__, __delitem__ = dict.__setitem__, dict.__delitem__


class _DictOfMutables(StateDict):
    """The class that a `StateDict` takes on once it has saved a mutable value. Reading a value marks it as changed."""

    holds_mutables = True

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if not self.rewrite and type(value) not in SCALARS:
            self.assigned[key] = value
            if self.clean:
                self._mark_changed()
        return value

    def __iter__(self) -> Iterator[Any]:
        # Defining this makes dict(cell), {**cell}, copy() and | fetch each value through __getitem__.
        return dict.__iter__(self)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self) -> Any:
        self._mark_for_rewrite()
        return dict.values(self)

    def items(self) -> Any:
        self._mark_for_rewrite()
        return dict.items(self)
