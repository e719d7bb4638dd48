"""`StateDict`, the dict that `State.as_dict` and `State.by_key` return."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, Self

from iceflow.state.containers.cells import SCALARS, Cell, Edit, Edits, any_mutable, any_nan

_MISSING: Any = object()


class StateDict(dict[Any, Any], Cell):
    """A dict that tracks its changes. While all its saved values are immutable, reading it runs no Python code."""

    assigned: dict[Any, Any]  # the entries set since the last save; new keys are in the order of their insertion
    _deleted: dict[Any, None]  # the keys removed since the last save

    __reduce_ex__ = Cell.__reduce_ex__

    def __iceflow_plain__(self) -> dict[Any, Any]:
        return dict(dict.items(self))

    @classmethod
    def fromkeys(cls, keys: Iterable[Any], value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if not self.rewrite:
            self.assigned[key] = value
            if self.clean:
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
            if self.rewrite or self.assigned or not folded:
                self.update(folded)
            else:  # usually this is the first change since the save, so `folded` is the whole list of changes
                super().update(folded)
                self.assigned = folded
                self._mark_changed()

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

    def peek_items(self) -> Collection[tuple[Any, Any]]:
        """Like `items`, but you promise not to change the values in place, so they need not be saved again."""
        return dict.items(self)

    def _note_deleted(self, key: Any) -> None:
        if not self.rewrite:
            self.assigned.pop(key, None)
            self._deleted[key] = None
            self._mark_changed()

    def unsaved_edits(self) -> Edits | None:
        deleted, keys = list(self._deleted), list(self.assigned)
        if any_nan(deleted) or any_nan(keys):
            return None
        return [(Edit.DELETE, [deleted]), (Edit.ASSIGN, [keys, list(self.assigned.values())])]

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
        self.assigned, self._deleted = {}, {}
        super().mark_saved()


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
