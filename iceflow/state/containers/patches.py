"""Patches, which say how the contents of one large value have changed, and replaying them.

A patch is a list, or None for no change. Its form is stored, and depends on the value that it is for:

    a dict of any kind   [removed keys, assigned keys, their values, nested]
    a set                [removed members, added members]
    a sequence           [cuts, insertions, assigned positions, their items, nested]

A sequence is a list, a deque, a tuple, or the fields of a dataclass. A cut is `[start, end]` in the old sequence. All
other positions are in the new one, and an insertion is `[position, items]`. `nested` has a `[key or position, patch]`
for each part that is itself patched.
"""

from collections import deque
from typing import Any, TypeAlias

from iceflow.codec.types.record_classes import layout_of

Patch: TypeAlias = list[Any]


def patched(value: Any, patch: Patch | None) -> Any:
    """Return the value with the patch applied. It is changed in place, if it can be."""
    if patch is None:
        return value
    if isinstance(value, dict):
        removed, *changes = patch
        for key in removed:
            del value[key]
        _assign(value, *changes)
    elif type(value) is set:
        value.difference_update(patch[0])
        value.update(patch[1])
    elif type(value) is list or type(value) is deque:
        cuts, insertions, *changes = patch
        for start, end in reversed(cuts):
            _splice(value, start, end, [])
        for at, items in insertions:
            _splice(value, at, at, items)
        _assign(value, *changes)
    elif (layout := layout_of(type(value))) is not None:
        return layout.build(patched(list(layout.parts(value)), patch))
    else:
        return tuple(patched(list(value), patch))
    return value


def _assign(container: Any, places: list[Any], values: list[Any], nested: list[list[Any]]) -> None:
    for place, value in zip(places, values, strict=True):
        container[place] = value
    for place, patch in nested:
        container[place] = patched(container[place], patch)


def _splice(sequence: list[Any] | deque[Any], start: int, end: int, items: list[Any]) -> None:
    if isinstance(sequence, list):
        sequence[start:end] = items
        return
    sequence.rotate(-start)
    for _ in range(end - start):
        sequence.popleft()
    sequence.extend(items)
    sequence.rotate(start + len(items))
