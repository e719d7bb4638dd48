"""Copying records, so that one function's changes to a record never reach anybody else who holds it.

Users' functions may change their records, their state and the left argument of a reduction in place. So a record is
*detached*, which means copied, wherever two parties would otherwise hold one mutable object. Immutable records are
never copied, and a whole batch of them is recognised at once.
"""

import copy
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain
from operator import countOf
from typing import Any

from iceflow.codec.keys.comparison import is_immutable
from iceflow.codec.types.record_classes import per_class

# Other types that cannot be changed in place, such as Decimal and enums, are added when they are first met.
IMMUTABLE: set[type] = {type(None), bool, int, float, complex, str, bytes, range, object}

_are_immutable = IMMUTABLE.issuperset
_FEW = 8  # this many records are quicker to look at one by one
_DEEPEST_SCAN = 8  # records that are nested deeper are copied without being looked at


class Sharing(Enum):
    """Who else may hold the mutable parts of a batch's records."""

    PLAIN = auto()  # nobody, and the records are certain to be encodable
    OWNED = auto()  # nobody
    REPEATED = auto()  # other records of the batch
    SHARED = auto()  # anybody


def detached(value: Any) -> Any:
    """Return an equal value that shares nothing mutable with `value`."""
    if (kind := type(value)) in IMMUTABLE:
        return value
    if kind is tuple and len(value) == 2 and type(value[0]) in IMMUTABLE and type(value[1]) in IMMUTABLE:
        return value  # the usual record
    try:
        return value if kind is tuple and is_frozen_tuple(value) else _copied(value)
    except RecursionError:
        return _deep_copied(value)


def all_detached(records: list[Any]) -> list[Any]:
    """Return `records` if none of them can be changed in place, or else a list of copies."""
    if records and type(records[0]) is numpy_array_class():
        return list(map(detached, records))
    if (len(records) <= _FEW and all(map(_is_flat, records))) or next(_mutable_levels(records), None) is None:
        return records
    return list(map(detached, records))


def detached_in_turn(values: Iterable[Any]) -> list[Any]:
    """Return a copy of each value, made before the next is asked for. A pair, the usual record, takes no call."""
    copies, immutable = [], IMMUTABLE
    for value in values:
        if type(value) is tuple and len(value) == 2 and type(value[0]) in immutable and type(value[1]) in immutable:
            copies.append(value)
        else:
            copies.append(value if type(value) in immutable else detached(value))
    return copies


def without_repeats(records: list[Any]) -> list[Any]:
    """Return `records` if no mutable object, and no array's memory, occurs in them twice, or else a list of copies."""
    seen: set[int] = set()
    count = 0
    for level in _mutable_levels(records):
        seen.update(map(id, _owners_of_memory(level)))
        count += len(level)
        if len(seen) < count:
            return list(map(detached, records))
    return records


def is_frozen_tuple(parts: tuple[Any, ...]) -> bool:
    """Whether a tuple holds only immutable values and such tuples. For the usual short one, a loop is the quickest."""
    try:
        for part in parts:
            if type(part) not in IMMUTABLE and not (type(part) is tuple and is_frozen_tuple(part)):
                return False
    except RecursionError:
        return False
    return True


def is_table(value: Any) -> bool:
    """Whether `value` is a data frame or the like, which gives its columns and not its rows when it is iterated."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def numpy_array_class() -> Any:
    """Return `numpy.ndarray`, or None if this process has not imported NumPy and so has no arrays."""
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_flat(value: Any) -> bool:
    """Whether `value` is immutable and has no parts, or is a tuple of such values."""
    return _are_immutable(map(type, value)) if type(value) is tuple else type(value) in IMMUTABLE


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is tuple:
        return value if is_frozen_tuple(value) else tuple([_copied(part) for part in value])
    if kind is dict:
        flat = _are_immutable(map(type, value.values()))
        return value.copy() if flat else {key: _copied(part) for key, part in value.items()}
    if kind is list:
        return value.copy() if _are_immutable(map(type, value)) else [_copied(part) for part in value]
    if kind is set:
        return value.copy()
    if kind is numpy_array_class() and not value.dtype.hasobject:
        return value.copy("K")
    if hasattr(kind, "__iceflow_plain__"):  # a container of an actor's state is copied as a builtin
        return _copied(value.__iceflow_plain__())
    if _learn_immutable(kind):
        return value
    if isinstance(value, tuple) and not hasattr(value, "__dict__") and _are_immutable(map(type, value)):
        return value  # a named tuple
    return _deep_copied(value)


@per_class
def _learn_immutable(kind: type) -> bool:
    if is_immutable(kind):
        IMMUTABLE.add(kind)
    return kind in IMMUTABLE


def _deep_copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # a handle, such as a file or a lock, may pass between fused steps; it is meant to be shared


def _mutable_levels(values: list[Any]) -> Iterator[list[Any]]:
    """Yield the objects that may be mutable: first those among `values`, then those one level inside, and so on."""
    for _ in range(_DEEPEST_SCAN):
        kinds = _kinds(values)
        if not {kind for kind in kinds - IMMUTABLE if not _learn_immutable(kind)}:
            return
        if not kinds.isdisjoint(IMMUTABLE):
            values = [value for value in values if type(value) not in IMMUTABLE]
            kinds -= IMMUTABLE
        if kinds != {tuple}:
            yield [value for value in values if type(value) is not tuple] if tuple in kinds else values
        if kinds == {tuple}:
            values = gc.get_referents(*values)  # their items, in half the time that chaining them takes
        elif kinds == {dict}:
            values = list(chain.from_iterable(map(dict.values, values)))
        else:
            values = list(chain.from_iterable(values if kinds <= {tuple, list} else map(_parts, values)))
    yield values * 2  # what lies deeper may be mutable, and may repeat


def _owners_of_memory(values: list[Any]) -> list[Any]:
    """Return `values`, with each NumPy view replaced by the array that owns its memory."""
    ndarray = numpy_array_class()
    if ndarray is None or ndarray not in map(type, values):
        return values
    return [value.base if type(value) is ndarray and value.base is not None else value for value in values]


def _kinds(values: list[Any]) -> set[type]:
    """Return the types of `values`. Usually there is only one, and counting it is quicker than building a set."""
    ends = set(map(type, values[:2] + values[-1:]))
    if len(ends) == 1 and countOf(map(type, values), *ends) == len(values):
        return ends
    return set(map(type, values))


def _parts(value: Any) -> Any:
    if isinstance(value, tuple | list | deque):
        return value
    if isinstance(value, dict):
        return value.values()
    if hasattr(value, "__dict__"):
        return vars(value).values()
    return [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]
