"""The dict of an actor's state."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, Self

from iceflow.state.containers.cells import ATOMS, Cell, Edit, Edits, any_mutable, any_nan

_MISSING: Any = object()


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
            if self._whole or self._assigned or not folded:
                self.update(folded)
            else:  # the usual case, once in a turn: they are the changes, as they stand
                super().update(folded)
                self._assigned = folded
                self._touch()

    def take(self, keys: list[Any]) -> list[tuple[Any, Any]]:
        """Remove these keys, which are all there, and return them with their values."""
        pairs = list(zip(keys, map(super().pop, keys), strict=True))
        if not self._whole:
            for key in self._assigned.keys() & keys if self._assigned else ():
                del self._assigned[key]
            self._deleted.update(dict.fromkeys(keys))
            self._touch()
        return pairs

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
        if any_nan(deleted) or any_nan(keys):
            return None
        return [(Edit.DELETE, [deleted]), (Edit.ASSIGN, [keys, list(self._assigned.values())])]

    def _new_keys(self) -> Iterable[Any]:
        """At least those that were added since the last save. They are the last in the dict's order."""
        if self._whole:
            return dict.keys(self)
        return islice(reversed(self), len(self) - self._saved_items + len(self._deleted))

    def _unsaved_slots(self) -> Iterable[Any] | None:
        return None if self._whole else list(self._assigned)

    def _values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        return dict.values(self) if slots is None else map(super().get, slots)

    def _items_in(self, slots: Iterable[Any] | None) -> Iterable[tuple[Any, Any]]:
        return dict.items(self) if slots is None else zip(slots, self._values_in(slots), strict=True)

    def _values_at(self, slot: Any) -> Iterable[Any]:
        return [self.peek(slot)]

    def _touch_slot(self, slot: Any) -> None:
        if slot in self:
            self[slot] = self.peek(slot)

    def _saved(self) -> None:
        if self._whole:
            self.__class__ = _WatchedDict if any_mutable(dict.values(self)) else StateDict
        elif type(self) is StateDict and any_mutable(self._assigned.values()):
            self.__class__ = _WatchedDict
        self._assigned, self._deleted = {}, {}
        super()._saved()


class _WatchedDict(StateDict):
    """What a StateDict turns into once it has saved a value that can be changed in place."""

    _watched = True

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if not self._whole and type(value) not in ATOMS:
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
