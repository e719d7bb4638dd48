"""Snapshots of large values, from which a later commit can tell how they have changed.

The values stay the builtins that a user's function made, and nothing watches them, so no way of changing one is missed.
A snapshot has a *mark* for each item, and an item is unchanged if its mark is the very same object as before:

- In a container with only immutable items, an item is its own mark. The snapshot is then a shallow copy.
- In any other container the mark is the item's encoding, or for a large item a snapshot of its own.

So a snapshot never refers to anything mutable, which `sharing` would take for a second holder.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, islice
from operator import is_not
from typing import Any

import msgpack

from iceflow.codec.records import pack, unpack
from iceflow.codec.types.class_layouts import DataclassLayout, NamedTupleLayout
from iceflow.codec.types.record_classes import layout_of, per_class
from iceflow.codec.types.registry import to_extension
from iceflow.state.containers.alignment import align, differences, left_over
from iceflow.state.containers.patches import Patch
from iceflow.state.containers.values import any_mutable

LARGE_BYTES = 512  # a value with a shorter encoding is quicker to write than to compare
_DEEPEST = 4  # snapshots within snapshots
_PLAIN_KEYS = frozenset({str, int, bytes})


class NoPatch(Exception):
    """A value has changed in a way that no patch can express, or none that is worth it. Its snapshot is now useless."""


class _Marks:
    """The marks of a list of items."""

    def __init__(self, items: list[Any]) -> None:
        self.are_encoded = any_mutable(items)
        self.saved: list[Any] = []
        self.saved = self.of(items)

    def of(self, items: list[Any]) -> list[Any]:
        """Return the marks of these items. Equal encodings become one object, the saved one if there is one."""
        if not self.are_encoded:
            return items
        encodings = _encodings(items)
        return list(map(dict(zip(self.saved, self.saved, strict=True)).setdefault, encodings, encodings))

    def items_of(self, marks: list[Any]) -> list[Any]:
        """Return the removed keys or members that had these marks."""
        items = list(map(unpack, marks)) if self.are_encoded else marks
        check_patchable_keys(items)
        return items

    def save(self, marks: list[Any], new_items: list[Any]) -> None:
        if not self.are_encoded and any_mutable(new_items):
            raise NoPatch
        self.saved = marks


class ValueSnapshot(ABC):
    """The contents of one container when it was last saved."""

    def __init__(self, value: Any, depth: int) -> None:
        self._shape, self._depth = _shape_of(value), depth

    def patch_to(self, value: Any) -> Patch | None:
        """Become a snapshot of `value`, and return the patch that leads there, or None if nothing has changed."""
        if _shape_of(value) != self._shape:
            raise NoPatch
        patch = self._compare(value)
        return patch if any(patch) else None

    @abstractmethod
    def _compare(self, value: Any) -> Patch: ...


class _SetSnapshot(ValueSnapshot):
    def __init__(self, value: Any, depth: int) -> None:
        super().__init__(value, depth)
        self._members = _Marks(list(value))

    def _compare(self, value: Any) -> Patch:
        members = list(value)
        old, new = self._members.saved, self._members.of(members)
        # A set keeps its order until it is resized, so this mostly finds just the added members.
        unmatched = left_over(new, old)
        if gone := old[len(new) - len(unmatched) :]:
            gone_by_id = dict(zip(map(id, gone), gone, strict=True))
            unmatched = [at for at in unmatched if gone_by_id.pop(id(new[at]), self) is self]
            gone = list(gone_by_id.values())
        added = [members[at] for at in unmatched]
        # The counts disagree if several members have one encoding, and so differ only in their identity.
        if len(gone) > len(new) or len(old) - len(gone) + len(added) != len(new):
            raise NoPatch
        removed = self._members.items_of(gone)
        self._members.save(new, added)
        return [removed, added]


class _NestingSnapshot(ValueSnapshot):
    """The snapshot of a container whose large values have snapshots of their own, which are their marks."""

    def __init__(self, value: Any, depth: int, values: list[Any]) -> None:
        super().__init__(value, depth)
        self._values = _Marks(values)
        self._has_nested = False
        self._nest(values, self._values.saved, range(len(values)))

    def _marks_and_patches(self, values: list[Any], old: list[Any]) -> tuple[list[Any], dict[int, Patch]]:
        """Return the marks of the values, and the patches of those at whose position `old` has a snapshot."""
        if not self._has_nested:
            return self._values.of(values), {}
        patches, kept, others = {}, [], values.copy()
        for at in [at for at, mark in enumerate(old[: len(values)]) if type(mark) is not bytes]:
            with suppress(NoPatch):
                if (patch := old[at].patch_to(values[at])) is not None:
                    patches[at] = patch
                others[at] = None
                kept.append(at)
        marks = self._values.of(others)
        for at in kept:
            marks[at] = old[at]
        return marks, patches

    def _nest(self, values: list[Any], marks: list[Any], written: Iterable[int]) -> None:
        """Take snapshots of the large values among those at the `written` positions."""
        if not self._values.are_encoded or self._depth == _DEEPEST:
            return
        for at in written:
            if type(marks[at]) is bytes and len(marks[at]) >= LARGE_BYTES and can_snapshot(type(values[at])):
                marks[at], self._has_nested = snapshot_of(values[at], self._depth + 1), True


class _DictSnapshot(_NestingSnapshot):
    def __init__(self, value: Any, depth: int) -> None:
        super().__init__(value, depth, list(value.values()))
        self._keys = _Marks(list(value))

    def _compare(self, value: Any) -> Patch:
        are_flat = not (self._keys.are_encoded or self._values.are_encoded)
        if are_flat and len(value) >= len(self._keys.saved) and not any(map(is_not, self._keys.saved, value)):
            return self._compare_grown(value)
        keys, values = list(value), list(value.values())
        key_marks = self._keys.of(keys)
        # The keys that have stayed come first, in their old order. One that has moved was removed and added again.
        gone = left_over(self._keys.saved, key_marks)
        stayed, old = len(self._keys.saved) - len(gone), self._values.saved
        if len(gone) > len(keys):
            raise NoPatch
        removed = self._keys.items_of([self._keys.saved[at] for at in gone])
        if gone:
            keep = bytearray(b"\1") * len(old)
            for at in gone:
                keep[at] = 0
            old = list(compress(old, keep))
        marks, patches = self._marks_and_patches(values, old)
        changed = differences(old, marks)
        check_patchable_keys([keys[at] for at in (*changed, *patches)])
        written_keys, written = ([items[at] for at in changed] + items[stayed:] for items in (keys, values))
        self._keys.save(key_marks, keys[stayed:])
        self._values.save(marks, written)
        self._nest(values, marks, (*changed, *range(stayed, len(keys))))
        return [removed, written_keys, written, [[keys[at], patch] for at, patch in patches.items()]]

    def _compare_grown(self, value: Any) -> Patch:
        """Compare a dict of immutables that has lost no key. Without copies, that takes less than half the time."""
        keys, values = self._keys.saved, self._values.saved
        changed = differences(values, value.values())
        changed_keys = [keys[at] for at in changed]
        check_patchable_keys(changed_keys)
        changed_values = [value[key] for key in changed_keys]
        added = len(value) - len(keys)
        new_keys, new_values = (list(islice(reversed(view), added))[::-1] for view in (value, value.values()))
        for at, item in zip(changed, changed_values, strict=True):
            values[at] = item
        keys += new_keys
        values += new_values
        self._keys.save(keys, new_keys)
        self._values.save(values, written := changed_values + new_values)
        return [[], changed_keys + new_keys, written, []]


class _SequenceSnapshot(_NestingSnapshot):
    def __init__(self, value: Any, depth: int) -> None:
        super().__init__(value, depth, _items_of(value))

    def _compare(self, value: Any) -> Patch:
        items, old = _items_of(value), self._values.saved
        marks, patches = self._marks_and_patches(items, old)
        cuts, spans, assigned = align(old, marks)
        positions = [*assigned, *(at for start, end in spans for at in range(start, end))]
        if patches:  # one whose neighbours have moved may be written whole with them
            for at in positions:
                patches.pop(at, None)
        written = [items[at] for at in positions]
        insertions = [[start, items[start:end]] for start, end in spans]
        self._values.save(marks, written)
        self._nest(items, marks, positions)
        return [cuts, insertions, assigned, written[: len(assigned)], [[at, patch] for at, patch in patches.items()]]


def can_snapshot(kind: type) -> bool:
    return _snapshot_class(kind) is not None


def snapshot_of(value: Any, depth: int = 1) -> ValueSnapshot:
    """Return a snapshot of a value that has just been encoded, and for whose type `can_snapshot` is true."""
    snapshot: ValueSnapshot = _snapshot_class(type(value))(value, depth)
    return snapshot


def check_patchable_keys(keys: list[Any]) -> None:
    """Raise `NoPatch` unless a patch can refer to these keys. One such as NaN equals nothing once it is decoded."""
    if not _PLAIN_KEYS.issuperset(map(type, keys)):
        encoded = pack(keys)
        if not unpack(encoded) == unpack(encoded) == keys:
            raise NoPatch


@per_class
def _snapshot_class(kind: type) -> Any:
    if (layout := layout_of(kind)) is not None:
        return _SequenceSnapshot if isinstance(layout, DataclassLayout | NamedTupleLayout) else None
    if kind in (dict, Counter, defaultdict, OrderedDict):
        return _DictSnapshot
    return _SetSnapshot if kind is set else _SequenceSnapshot if kind in (list, deque, tuple) else None


def _shape_of(value: Any) -> tuple[type, Any]:
    """Return all that is stored about a container, other than its items."""
    kind = type(value)
    if kind is defaultdict:
        return kind, pack(defaultdict(value.default_factory))
    return kind, value.maxlen if kind is deque else None


def _items_of(sequence: Any) -> list[Any]:
    layout = layout_of(type(sequence))
    return list(sequence if layout is None else layout.parts(sequence))


def _encodings(items: list[Any]) -> list[bytes]:
    try:
        return list(map(msgpack.Packer(default=to_extension, strict_types=True, buf_size=1024).pack, items))
    except Exception:  # `pack` is slower, but knows all that is unusual, and says what is wrong
        return list(map(pack, items))
