"""Stateless steps, as functions on batches. They run inside the actor that makes their input."""

import inspect
import reprlib
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import reduce
from itertools import chain, compress, repeat
from operator import countOf, iadd
from sys import getrefcount
from types import CoroutineType, GeneratorType
from typing import Any, TypeAlias, cast

from iceflow.api.calls import is_async, is_one_record
from iceflow.engine.program import Role
from iceflow.model.copying import IMMUTABLE, all_detached, detached, is_table
from iceflow.model.equality import as_key
from iceflow.model.errors import RecordError
from iceflow.model.keys import ALWAYS_KEYS
from iceflow.model.tags import Tag
from iceflow.model.times import Timed, like

BatchStep: TypeAlias = Callable[[list[Any], Tag], list[Any] | Awaitable[list[Any]]]
_Assemble: TypeAlias = Callable[[list[Any], Iterable[Any]], Iterable[Any]]


def _count_sole_reference() -> int:
    """What `getrefcount` gives for an object that only one local variable holds. It depends on Python's version."""
    unshared = object()
    return getrefcount(unshared)


_SOLE_REFERENCE = _count_sole_reference()
_PLAIN_LISTS = frozenset({list, tuple})

ROLES: dict[str, Role] = {"filter": "select", "with_time": "select", "flat_map": "expand", "map_batch": "expand"}

# How each step makes its output of its input and of the function's result for each record.
PER_RECORD: dict[str, _Assemble] = {
    "map": lambda records, results: results,
    "flat_map": lambda records, results: reduce(iadd, results, []),
    "filter": compress,
    "key_by": lambda records, results: zip(results, records, strict=True),
}


def listing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, or, if it is an `async def` that yields, one that returns the list of what it yields."""

    async def listed(*arguments: Any, **inputs: Any) -> list[Any]:
        return [detached(record) async for record in fn(*arguments, **inputs)]

    return listed if inspect.isasyncgenfunction(fn) else fn


def detaching(kind: str, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`fn`, with its results copied at once, since they may be objects that it keeps, such as rows of a table."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)

    def copy_of(result: Any) -> Any:
        if kind == "map":
            return detached(result)
        records = list(several_records(kind, result))
        return all_detached(records) if kind == "map_batch" else list(map(detached, records))

    async def awaiting(result: Awaitable[Any]) -> Any:
        return copy_of(await result)

    async def async_copying(given: Any) -> Any:
        return copy_of(await fn(given))

    def copying(given: Any) -> Any:
        result = fn(given)
        return awaiting(result) if type(result) is CoroutineType else copy_of(result)

    def copying_one(record: Any) -> Any:
        result = fn(record)
        # Most functions that keep an array only compute with it. A new one, which nobody else holds, needs no copy.
        if type(result) is array:
            if getrefcount(result) == _SOLE_REFERENCE and result.base is None and not result.dtype.hasobject:
                return result
        elif type(result) in IMMUTABLE:
            return result
        return awaiting(result) if type(result) is CoroutineType else detached(result)

    return async_copying if is_async(fn) else copying_one if kind == "map" else copying


def per_record(kind: str, fn: Callable[[Any], Any]) -> BatchStep:
    assemble = PER_RECORD[kind]

    def finish(records: list[Any], results: list[Any]) -> list[Any]:
        if kind == "flat_map" and not _PLAIN_LISTS.issuperset(map(type, results)):
            results = [list(several_records(kind, result)) for result in results]
        if kind == "filter" and countOf(map(type, results), bool) < len(results):
            results = [bool(result) for result in results]  # `compress` would take a StopIteration for the end
        if type(records) is not Timed:
            made = assemble(records, results)
            return made if type(made) is list else list(made)
        times: Iterable[int] = records.times
        if kind == "flat_map":
            times = chain.from_iterable(map(repeat, times, map(len, results)))
        return Timed(assemble(records, results), compress(times, results) if kind == "filter" else times)

    async def finish_awaiting(records: list[Any], results: list[Any]) -> list[Any]:
        return finish(records, [await result if type(result) is CoroutineType else result for result in results])

    def step(records: list[Any], tag: Tag) -> list[Any] | Awaitable[list[Any]]:
        # Not `map`: it would take a StopIteration from `fn` for the end of the batch, and lose the rest.
        results = [fn(record) for record in records]
        # A plain function may return a coroutine. A map's is loud enough, as a record that cannot be sent or used.
        awaits = CoroutineType in map(type, results[:1] if kind == "map" else results)
        return finish_awaiting(records, results) if awaits else finish(records, results)

    async def async_step(records: list[Any], tag: Tag) -> list[Any]:
        return finish(records, [await fn(record) for record in records])

    return async_step if is_async(fn) else step


def per_batch(fn: Callable[[list[Any]], Any]) -> BatchStep:
    async def awaiting(result: Awaitable[Any]) -> list[Any]:
        return list(several_records("map_batch", await result))

    def step(records: list[Any], tag: Tag) -> list[Any] | Awaitable[list[Any]]:
        result = fn(records)
        return awaiting(result) if type(result) is CoroutineType else list(several_records("map_batch", result))

    return step


def several_records(kind: str, result: Any) -> Iterable[Any]:
    """The records that a function of `flat_map` or `map_batch` has given."""
    if type(result) is GeneratorType and result.gi_code.co_name != "<genexpr>":
        # It may go on to change what it has yielded.
        return [record if type(record) in IMMUTABLE else detached(record) for record in result]
    if type(result) not in _PLAIN_LISTS and is_one_record(result):
        parts = 'its rows, as with .to_dict("records") or .to_dicts()' if is_table(result) else "list(...) of its parts"
        raise RecordError(
            f"the function of {kind} has returned a {type(result).__name__}, which may be meant as one record or as "
            f"several; put it in a list to keep it whole, or return {parts}"
        )
    if not (hasattr(result, "__iter__") or hasattr(result, "__getitem__")):
        shown = reprlib.repr(result)
        raise RecordError(f"the function of {kind} must return a list or another iterable, not {shown}") from None
    return cast(Iterable[Any], result)


def keyed_by_value(records: list[Any], tag: Tag) -> list[Any]:
    """`(record, None)` for a record that can be a key, and else `(a key that stands for it, (record,))`."""
    if set(map(type, records)) <= ALWAYS_KEYS:
        return like(records, [(record, None) for record in records])
    keys = [as_key(record) for record in records]
    return like(records, [(k, None if k is record else (record,)) for k, record in zip(keys, records, strict=True)])


def keep_first(first: Any, second: Any) -> Any:
    return first
