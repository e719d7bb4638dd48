"""The stateless parts of a collection's steps: functions on batches of `(record, diff)` changes, and reducers."""

import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from operator import countOf
from types import CoroutineType
from typing import Any

from iceflow.codec.keys.groups import check_keys
from iceflow.model.errors import RecordError
from iceflow.operators.functions import several_records

Changes = list[tuple[Any, int]]


def check_records(records: Collection[Any]) -> None:
    try:
        check_keys(records)
    except RecordError as error:
        raise RecordError(f"a collection matches removals to additions, so its records must be keys: {error}") from None


def validated(batch: list[Any]) -> Changes:
    """Check that a user's records are changes, and leave out those whose diff is 0."""
    if countOf(map(type, batch), tuple) == len(batch):
        with suppress(ValueError):  # one is no pair
            if len([None for _, diff in batch if type(diff) is int and diff]) == len(batch):
                return batch
    for change in batch:
        if not isinstance(change, tuple | list) or len(change) != 2 or type(change[1]) is not int:
            raise RecordError(
                f"a Collection is made of (record, diff), where diff is an int such as 1 or -1, "
                f"not of {reprlib.repr(change)}"
            )
    return [(record, diff) for record, diff in batch if diff]


def mapped(fn: Callable[[Any], Any], batch: Changes) -> Changes:
    return [(fn(record), diff) for record, diff in batch]


def flat_mapped(fn: Callable[[Any], Any], batch: Changes) -> Changes:
    return [(made, diff) for record, diff in batch for made in several_records("flat_map", fn(record))]


def filtered(fn: Callable[[Any], Any], batch: Changes) -> Changes:
    return [change for change in batch if _is_true(fn(change[0]))]


def negated(batch: Changes) -> Changes:
    return [(record, -diff) for record, diff in batch]


def of_keys(batch: Changes) -> Changes:
    """Check that each record can be used as a key."""
    check_records([record for record, _ in batch])
    return batch


def by_key(batch: Changes) -> list[Any]:
    _check_pairs(batch)
    return [(key, (value, diff)) for (key, value), diff in batch]


def join_side(is_left: bool, batch: Changes) -> list[Any]:
    _check_pairs(batch)
    return [(key, (value, diff, is_left)) for (key, value), diff in batch]


def unpacked(number: int, packed: list[tuple[int, Changes]]) -> Changes:
    """Return the changes of one of the collections that have entered a loop."""
    return [change for owner, some in packed if owner == number for change in some]


def nonzero(batch: Iterable[tuple[Any, int]]) -> Changes:
    return [change for change in batch if change[1]]


def present(counts: Iterable[tuple[Any, int]]) -> list[Any]:
    """Return the output of `distinct` for these records and their multiplicities."""
    return [record for record, count in counts if count > 0]


def counted(counts: Iterable[tuple[Any, int]]) -> list[Any]:
    """Return the output of `count` for these records and their multiplicities."""
    return [pair for pair in counts if pair[1]]


def reduced(fn: Callable[[Any, dict[Any, int]], Any], key: Any, values: dict[Any, int]) -> dict[Any, int]:
    """Call a user's reducer on the values whose multiplicity is positive, and count its `(key, output)` pairs."""
    if min(values.values()) < 0:
        values = {value: count for value, count in values.items() if count > 0}
    outputs = fn(key, values) if values else ()
    if isinstance(outputs, str | bytes) or not hasattr(outputs, "__iter__"):
        raise RecordError(f"reduce's function returns a list of outputs; put this {type(outputs).__name__} in one")
    records = [(key, output) for output in outputs]
    try:
        return {records[0]: 1} if len(records) == 1 else dict(Counter(records))
    except TypeError:
        check_records(records)  # raises a clearer error
        raise


def _is_true(result: object) -> bool:
    if type(result) is CoroutineType:
        result.close()
        raise RecordError("filter of a collection cannot await; await in a step of the TSet that it is made of")
    return bool(result)


def _check_pairs(batch: Changes) -> None:
    records = [record for record, _ in batch]
    check_records(records)
    if countOf(map(type, records), tuple) == len(records) == countOf(map(len, records), 2):
        return
    for record in records:
        if not isinstance(record, tuple) or len(record) != 2:
            raise RecordError(f"join and reduce take (key, value) pairs, not {reprlib.repr(record)}; map to pairs")
