"""Questions about many values at once, answered a level at a time so that few Python calls are made."""

from collections.abc import Collection, Set
from datetime import datetime
from functools import reduce
from operator import iadd, ne
from typing import Any

from iceflow.codec.keys.comparison import is_immutable
from iceflow.codec.types.record_classes import per_class

SCALARS = frozenset({type(None), bool, int, float, str, bytes, datetime})
_FROZEN = frozenset({tuple, frozenset})  # immutable themselves, but their contents may not be
_NEVER_NAN = frozenset({str, int, bytes, tuple})

_is_immutable = per_class(is_immutable)


def any_mutable(values: Collection[Any]) -> bool:
    """Whether one of the values, or a part of one, can be changed in place."""
    while not (kinds := set(map(type, values))) <= SCALARS:
        frozen = set(filter(_is_frozen, kinds))
        if not all(map(_is_immutable, kinds - frozen - SCALARS)):
            return True
        values = _nested(values, kinds, frozen)
    return False


def any_nan(keys: Collection[Any]) -> bool:
    """Whether a key is or contains NaN. An edit cannot refer to such a key, since a decoded NaN equals nothing."""
    while keys:
        kinds = set(map(type, keys))
        if not kinds <= _NEVER_NAN and any(map(ne, keys, keys)):
            return True
        keys = _nested(keys, kinds, _FROZEN)
    return False


@per_class
def _is_frozen(kind: type) -> bool:
    """Whether it is a tuple or a frozenset, or a subclass without attributes, as a named tuple is."""
    return (
        issubclass(kind, tuple | frozenset)
        and not kind.__dictoffset__
        and (kind in _FROZEN or hasattr(kind, "_fields"))
    )


def _nested(values: Collection[Any], kinds: set[type], frozen: Set[type]) -> list[Any]:
    """Return what is inside those of the values whose types are `frozen`. The types of all of them are `kinds`."""
    if kinds.isdisjoint(frozen):
        return []
    return reduce(iadd, values if kinds <= frozen else (value for value in values if type(value) in frozen), [])
