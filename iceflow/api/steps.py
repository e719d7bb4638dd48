"""Stateless steps, as functions on batches. They run inside the actor that makes their input."""

import inspect
import reprlib
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain, compress, repeat
from typing import Any, TypeAlias

from iceflow.api.calls import is_async
from iceflow.model.equality import as_key
from iceflow.model.errors import RecordError
from iceflow.model.keys import ALWAYS_KEYS
from iceflow.model.tags import Tag
from iceflow.model.times import Timed, like

BatchStep: TypeAlias = Callable[[list[Any], Tag], list[Any] | Awaitable[list[Any]]]
_Assemble: TypeAlias = Callable[[list[Any], Iterable[Any]], Iterable[Any]]


# How each step makes its output of its input and of the function's result for each record.
PER_RECORD: dict[str, _Assemble] = {
    "map": lambda records, results: results,
    "flat_map": lambda records, results: chain.from_iterable(results),
    "filter": compress,
    "key_by": lambda records, results: zip(results, records, strict=True),
}


def listing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, or, if it is an `async def` that yields, one that returns the list of what it yields."""

    async def listed(*arguments: Any, **inputs: Any) -> list[Any]:
        return [record async for record in fn(*arguments, **inputs)]

    return listed if inspect.isasyncgenfunction(fn) else fn


def per_record(kind: str, fn: Callable[[Any], Any]) -> BatchStep:
    assemble = PER_RECORD[kind]

    def timed(records: Timed, results: list[Any]) -> Timed:
        if kind == "flat_map":
            results = [list(result) for result in results]
            return Timed(assemble(records, results), chain.from_iterable(map(repeat, records.times, map(len, results))))
        return Timed(
            assemble(records, results), compress(records.times, results) if kind == "filter" else records.times
        )

    def finish(records: list[Any], results: list[Any]) -> list[Any]:
        try:
            return timed(records, results) if type(records) is Timed else list(assemble(records, results))
        except TypeError:
            for result in results if kind == "flat_map" else ():
                _iterable(kind, result)
            raise

    def step(records: list[Any], tag: Tag) -> list[Any]:
        # Not `map`: it would take a StopIteration from `fn` for the end of the batch, and lose the rest.
        results = [fn(record) for record in records]
        return results if kind == "map" and type(records) is not Timed else finish(records, results)

    async def async_step(records: list[Any], tag: Tag) -> list[Any]:
        return finish(records, [await fn(record) for record in records])

    return async_step if is_async(fn) else step


def per_batch(fn: Callable[[list[Any]], Any]) -> BatchStep:
    def step(records: list[Any], tag: Tag) -> list[Any]:
        return list(_iterable("map_batch", fn(records)))

    async def async_step(records: list[Any], tag: Tag) -> list[Any]:
        return list(_iterable("map_batch", await fn(records)))

    return async_step if is_async(fn) else step


def _iterable(kind: str, result: Any) -> Any:
    if not (hasattr(result, "__iter__") or hasattr(result, "__getitem__")):
        shown = reprlib.repr(result)
        raise RecordError(f"the function of {kind} must return a list or another iterable, not {shown}") from None
    return result


def keyed_by_value(records: list[Any], tag: Tag) -> list[Any]:
    """`(record, None)` for a record that can be a key, and else `(a key that stands for it, (record,))`."""
    if set(map(type, records)) <= ALWAYS_KEYS:
        return like(records, [(record, None) for record in records])
    keys = [as_key(record) for record in records]
    return like(records, [(k, None if k is record else (record,)) for k, record in zip(keys, records, strict=True)])


def keep_first(first: Any, second: Any) -> Any:
    return first
