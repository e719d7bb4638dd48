"""Stateless steps, as functions on batches. They run inside the actor that makes their input."""

from collections.abc import Awaitable, Callable, Iterable
from itertools import chain, compress
from typing import Any, TypeAlias

from iceflow.api.calls import is_async
from iceflow.model.tags import Tag

BatchStep: TypeAlias = Callable[[list[Any], Tag], list[Any] | Awaitable[list[Any]]]
_Assemble: TypeAlias = Callable[[list[Any], Iterable[Any]], Iterable[Any]]

# How each step makes its output of its input and of the function's result for each record.
PER_RECORD: dict[str, _Assemble] = {
    "map": lambda records, results: results,
    "flat_map": lambda records, results: chain.from_iterable(results),
    "filter": compress,
    "key_by": lambda records, results: zip(results, records, strict=True),
}


def per_record(kind: str, fn: Callable[[Any], Any]) -> BatchStep:
    assemble = PER_RECORD[kind]

    def step(records: list[Any], tag: Tag) -> list[Any]:
        # Not `map`: it would take a StopIteration from `fn` for the end of the batch, and lose the rest.
        return list(assemble(records, [fn(record) for record in records]))

    async def async_step(records: list[Any], tag: Tag) -> list[Any]:
        return list(assemble(records, [await fn(record) for record in records]))

    return async_step if is_async(fn) else step


def per_batch(fn: Callable[[list[Any]], Any]) -> BatchStep:
    def step(records: list[Any], tag: Tag) -> list[Any]:
        return list(fn(records))

    async def async_step(records: list[Any], tag: Tag) -> list[Any]:
        return list(await fn(records))

    return async_step if is_async(fn) else step
