"""Detecting changes to state that are made through another reference.

A cell counts a mutable value as changed when it hands the value out. That misses a value which the actor keeps, say in
an attribute, and changes in a later callback. So each value that is saved is searched for mutable parts whose reference
count shows a second holder. Each later commit compares the digests of those parts, for as long as they stay shared.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from gc import get_referents
from itertools import chain
from sys import getrefcount
from types import MemberDescriptorType
from typing import Any
from weakref import ref

import msgspec

from iceflow.codec.copying import is_table
from iceflow.codec.digests import digest_of
from iceflow.codec.keys.comparison import is_immutable
from iceflow.codec.types.record_classes import per_class
from iceflow.codec.types.registry import writer_for
from iceflow.model.errors import RecordError
from iceflow.state.containers import Cell
from iceflow.state.containers.values import SCALARS, any_mutable

_BUILTINS = frozenset({list, dict, tuple, set, frozenset})


class _SharedValue(msgspec.Struct):
    """A mutable value, or a part of one, that is in the state and is also referred to from elsewhere."""

    value: Any
    digest: bytes  # as of the last commit
    name: str  # of the state in which it was found, for error messages
    places: dict[tuple[int, Any], "ref[Cell]"] = msgspec.field(default_factory=dict)  # by the cell's id and slot
    stored_twice: bool = False


class _DroppedCell(msgspec.Struct):
    """A cell that is no longer state. An actor that goes on changing it has a bug."""

    name: str
    cell: "ref[Cell]"
    digest: bytes | None = None  # as of the last commit, if there has been one since the drop


class SharedValues:
    """Watches the shared values of one instance's state.

    Each commit calls `find_changes`, then `note_saved` for each cell that it saves, and then `finish_commit`.
    """

    def __init__(self) -> None:
        self._shared: dict[int, _SharedValue] = {}  # by the id of the value
        self._changed: list[_SharedValue] = []
        self._saved: list[tuple[str, Any, Iterable[Any] | None]] = []
        self._dropped: list[_DroppedCell] = []

    def find_changes(self) -> None:
        """Mark the slots whose shared values have changed since the last commit, so that they are saved again."""
        for shared in self._shared.values():
            if (digest := digest_of(shared.value)) != shared.digest:
                shared.digest = digest
                self._changed.append(shared)
                for cell, slot in _live_places(shared):
                    cell.mark_slot_changed(slot)

    def note_saved(self, name: str, cell: Cell, slots: Iterable[Any] | None) -> None:
        """Note that these slots, which may hold mutable values, have been saved. None stands for all the slots."""
        self._saved.append((name, cell, slots))

    def note_dropped(self, name: str, cell: Cell) -> None:
        self._dropped.append(_DroppedCell(name, ref(cell)))

    def finish_commit(self) -> None:
        """Update the set of watched values. Raise `RecordError` for a change that a restart could not reproduce."""
        if self._saved:
            self._watch_saved_values()
        if self._dropped:
            self._check_dropped()
        if not self._shared:
            return
        changed, self._changed = self._changed, []
        for shared in changed:
            count = sum(_occurrences(shared.value, cell.values_at(slot)) for cell, slot in _live_places(shared))
            if count > 1 or (count and shared.stored_twice):
                raise RecordError(
                    f"one {type(shared.value).__name__} was stored in two places of the state, such as in "
                    f"{shared.name!r}, and has since been changed in place. After a restart each place would have "
                    f"its own; store a copy in each, or keep it in one place"
                )
            if not count:
                del self._shared[id(shared.value)]
        self._shared = {key: shared for key, shared in self._shared.items() if _is_still_shared(shared)}

    def _watch_saved_values(self) -> None:
        saved, self._saved = self._saved, []
        found = _shared_parts(list(chain.from_iterable(cell.values_in(slots) for _, cell, slots in saved)))
        if not found:
            return
        seen: set[int] = set()
        for name, cell, slots in saved:
            for slot, value in cell.items_in(slots):
                for part in _walk([value]) if type(value) not in SCALARS else ():
                    if id(part) in found:
                        shared = self._shared.get(id(part)) or _SharedValue(part, digest_of(part), name)
                        self._shared[id(part)] = shared
                        shared.places[id(cell), slot] = ref(cell)
                        shared.stored_twice |= id(part) in seen or (isinstance(part, Cell) and not part.dropped)
                        seen.add(id(part))

    def _check_dropped(self) -> None:
        kept: list[_DroppedCell] = []
        for dropped in self._dropped:
            cell = dropped.cell()
            if cell is not None and id(cell) not in self._shared:  # a shared one is inside another cell
                digest = digest_of(cell.__iceflow_plain__())
                if dropped.digest not in (None, digest) and cell:
                    raise RecordError(
                        f"the state {dropped.name!r} was dropped, but the actor still changes its old container, which "
                        f"is no longer stored; ask `self.state` for it again after `drop`, or use its `clear`"
                    )
                kept.append(_DroppedCell(dropped.name, dropped.cell, digest))
        self._dropped = kept


def _live_places(shared: _SharedValue) -> Iterator[tuple[Cell, Any]]:
    for (_, slot), reference in shared.places.items():
        if (cell := reference()) is not None and not cell.dropped:
            yield cell, slot


def _is_still_shared(shared: _SharedValue) -> bool:
    """Whether the value still has two holders. A live cell always counts, since the actor can ask for it again."""
    return _references(shared) > _ONE_HOLDER or (isinstance(shared.value, Cell) and not shared.value.dropped)


def _references(shared: _SharedValue) -> int:
    return getrefcount(shared.value)


def _most_references(values: list[Any]) -> int:
    return max(map(getrefcount, values))


# What the two functions above return for a value that has one holder. It depends on the version of Python.
_PROBE: list[Any] = [[]]
_ONE_HOLDER = _references(_SharedValue(_PROBE[0], b"", ""))
_ONLY_IN_STATE = _most_references(_PROBE.copy())


def _shared_parts(level: list[Any]) -> set[int]:
    """Return the ids of the mutable objects, among and inside the values of `level`, that have a second holder.

    The caller must keep no other reference to the values than the list itself, since it would count as a holder.
    """
    found: set[int] = set()
    while level:
        kinds = set(map(type, level))
        if kinds <= SCALARS:
            break
        if any(issubclass(kind, Cell) for kind in kinds):
            found.update(id(value) for value in level if isinstance(value, Cell))
        if not kinds <= _BUILTINS:
            level[:] = [value for value in level if type(value) not in SCALARS and _can_change(type(value))]
        if level and _most_references(level) > _ONLY_IN_STATE:
            counts = list(map(getrefcount, level))
            shared = [value for value, count in zip(level, counts, strict=True) if count > _ONLY_IN_STATE]
            if any_mutable(shared):
                level[:] = {id(value): value for value in level if id(value) not in found}.values()
                found.update(id(value) for value in shared if any_mutable([value]))
        are_builtins = kinds <= _BUILTINS | SCALARS
        level = get_referents(*level) if are_builtins else list(chain.from_iterable(map(_parts, level)))
    return found


@per_class
def _can_change(kind: type) -> bool:
    """Whether values of this type can be stored, and they or their parts can be changed in place."""
    if issubclass(kind, list | dict | tuple | set | bytearray):
        return True
    try:
        writer_for(kind)
    except RecordError:
        return False
    return not is_immutable(kind)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple | deque):
        return value
    if isinstance(value, set | Cell) or is_table(value):
        return ()
    if hasattr(value, "dtype"):  # the views of a reshaped array refer to its base, and not to it
        base: Any = getattr(value, "base", None)
        return [base] if type(base) is type(value) and base.nbytes == value.nbytes else ()
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in _slots(type(value)))]


@per_class
def _slots(kind: type) -> list[str]:
    return [name for cls in kind.__mro__ for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType]


def _walk(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values that can change, and all such parts. A repeated object is yielded again, but not its parts."""
    todo, entered = list(values), set[int]()
    while todo:
        if type(value := todo.pop()) not in SCALARS and _can_change(type(value)):
            yield value
            if id(value) not in entered:
                entered.add(id(value))
                todo += _parts(value)


def _occurrences(part: Any, values: Iterable[Any]) -> int:
    return sum(value is part for value in _walk(values))
