"""Hashing keys into key groups, which are the units that instances own and that a rescale moves.

Keys that are equal in Python have the same hash, in every process and every release, since routing and stored state
depend on it. docs/records.md defines the hash.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import cache, partial, reduce
from math import isnan
from operator import countOf, iadd, itemgetter
from typing import Any

from mmh3 import mmh3_32_uintdigest as _murmur

from iceflow.codec.keys.comparison import MISSING, simplifier_for
from iceflow.codec.types.class_layouts import Equality
from iceflow.codec.types.record_classes import layout_of, per_class
from iceflow.codec.types.standard_types import zone_name
from iceflow.model.errors import RecordError
from iceflow.model.limits import KEY_GROUPS

MAX_KEY_NESTING = 32  # tuples within tuples

ALWAYS_KEYS = frozenset({str, int, bytes, bool, type(None)})  # every value of these types is a valid key
_int64 = struct.Struct("<q").pack
_float64 = struct.Struct("<d").pack


def key_group(key: Any) -> int:
    return _hash(key, 0) % KEY_GROUPS


@cache
def group_owners(shares: int) -> tuple[int, ...]:
    """Return the owner of each key group when there are `shares` instances, which are counted from 0.

    Each further instance takes groups from those that have the most, so a rescale moves no more groups than it must.
    """
    owned = [list(range(KEY_GROUPS))]
    for count in range(2, shares + 1):
        owned.append([max(owned, key=len).pop() for _ in range(KEY_GROUPS // count)])
    owners = {group: share for share, groups in enumerate(owned) for group in groups}
    return tuple(owners[group] for group in range(KEY_GROUPS))


def check_keys(keys: Collection[Any]) -> None:
    """Raise `RecordError` if one of these cannot be a key. It is faster than hashing them."""
    for depth in range(MAX_KEY_NESTING + 1):
        all_kinds = set(map(type, keys))
        if not (kinds := all_kinds - ALWAYS_KEYS):
            return
        if kinds == {tuple} and depth < MAX_KEY_NESTING:
            keys = reduce(iadd, keys if all_kinds == kinds else [key for key in keys if type(key) is tuple], [])
            continue
        for key in keys:
            if type(key) not in ALWAYS_KEYS and (type(key) is not float or isnan(key)):
                _hash(key, depth)
        return


def split_by_key(records: list[Any], owners: Sequence[int], shares: int) -> list[list[Any]]:
    """Divide (key, value) pairs into `shares` lists, in order. A key group goes to the list `owners[group]`."""
    keys = keys_of(records)
    if shares == 1:
        check_keys(keys)
        return [records]
    split: list[list[Any]] = [[] for _ in range(shares)]
    if len(records) < KEY_GROUPS:
        for hashed, pair in zip(hashes_of(keys), records, strict=True):
            split[owners[hashed % KEY_GROUPS]].append(pair)
    else:
        by_group = [split[owner] for owner in owners]
        for hashed, pair in zip(hashes_of(keys), records, strict=True):
            by_group[hashed % KEY_GROUPS].append(pair)
    return split


def keys_of(records: list[Any]) -> list[Any]:
    """Return the keys of (key, value) pairs, which may be tuples or lists. The keys themselves are not checked."""
    if countOf(map(type, records), tuple) == len(records):
        try:
            return [key for key, _ in records]
        except ValueError:
            pass  # one has another length
    for pair in records:
        sized = isinstance(pair, tuple | list)
        if not sized or len(pair) != 2:
            found = type(pair).__name__ + (f" of {len(pair)}" if sized else "")
            raise RecordError(
                f"a keyed step takes (key, value) pairs, not a record of type {found}; add key_by(...) before it"
            )
    return list(map(itemgetter(0), records))


def hashes_of(keys: list[Any], depth: int = 0) -> Iterable[int]:
    """Return the hash of each key. Keys of one common type and shape are hashed without a Python call for each."""
    kind = type(keys[0]) if keys else None
    if countOf(map(type, keys), kind) == len(keys):
        try:
            if kind is str:
                return list(map(_murmur, map(str.encode, keys)))
            if kind is int:
                return list(map(_murmur, map(_int64, keys)))
        except (UnicodeEncodeError, struct.error):
            pass  # a lone surrogate, or an int beyond 64 bits
        if kind is bytes:
            return map(_murmur, keys)
        if kind is tuple and depth < MAX_KEY_NESTING:
            width = len(keys[0])
            if width and countOf(map(len, keys), width) == len(keys):
                return hashes_of_tuples([hashes_of(list(map(itemgetter(i), keys)), depth + 1) for i in range(width)])
    return [_hash(key, depth) for key in keys]


def hashes_of_tuples(parts: Sequence[Iterable[int]]) -> Iterable[int]:
    """Return the hashes of tuples of one length, given those of all their first items, all their second, and so on."""
    return map(_murmur, map(struct.Struct(f"<{len(parts)}I").pack, *parts))


def _hash(key: Any, depth: int) -> int:
    kind = type(key)
    if kind is str:
        return _murmur(key.encode("utf-8", "surrogatepass"))
    if kind is int or kind is bool:
        if -(2**63) <= key < 2**63:
            return _murmur(_int64(key))
        return _murmur(key.to_bytes(key.bit_length() // 8 + 1, "little", signed=True))
    if kind is tuple or kind is frozenset:
        if depth >= MAX_KEY_NESTING:
            raise RecordError(f"a key is nested deeper than the limit of {MAX_KEY_NESTING} levels; flatten it")
        parts = [_hash(part, depth + 1) for part in key]
        return _murmur(struct.pack(f"<{len(key)}I", *(parts if kind is tuple else sorted(parts))))
    if kind is bytes:
        return _murmur(key)
    if key is None:
        return _murmur(b"\xc0")
    if kind is float:
        if isnan(key):
            raise RecordError("NaN cannot be a key, since it equals nothing, not even itself; use None in its place")
        return _hash(int(key), depth) if key.is_integer() else _murmur(_float64(key))
    return _hash(_reducer(kind)(key), depth)


@per_class
def _reducer(kind: type) -> Callable[[Any], Any]:
    """Return the function that turns a key of this type into a simpler one to hash, or raise `RecordError`."""
    layout = layout_of(kind)
    if kind.__hash__ is None or (layout and not layout.frozen):
        raise _not_a_key(kind, "since it can be changed in place", layout.how_to_freeze if layout else "")
    if simplify := simplifier_for(kind):
        return partial(_simple_key, simplify)
    if layout and layout.equality is Equality.BY_PARTS:
        return layout.compared
    if layout and layout.equality is Equality.CUSTOM:
        # There is no telling which values the class's own __eq__ finds equal, so all go to one key group.
        return lambda key: ()
    raise _not_a_key(kind, "since it would not equal its own copy" if layout else "since it has no stable hash", "")


def _simple_key(simplify: Callable[[Any], Any], key: Any) -> Any:
    if isinstance(key, datetime) and key.fold and zone_name(key.tzinfo):
        key = key.replace(fold=0)  # Python takes both passes through a repeated hour for equal
    simple = simplify(key)
    if simple is MISSING:
        raise RecordError(f"{key!r} cannot be a key, since it equals nothing, not even itself; use None in its place")
    return simple


def _not_a_key(kind: type, cause: str, remedy: str) -> RecordError:
    remedy = remedy or "use a str, a number, a tuple or another immutable value that stands for it"
    return RecordError(f"a value of type {kind.__qualname__} cannot be a key, {cause}; {remedy}")
