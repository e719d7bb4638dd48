"""The stateless steps, such as `map` and `filter`, as functions from one batch to another.

They need no actor of their own: the runtime fuses them into the actor that produces their input. A step returns a
coroutine instead of a batch when the user's function has to be awaited.

The module ends with the steps that prepare records for `distinct`, `reduce` and `gather`. The last two put all records
under the key None, so that they reach one instance.
"""

from __future__ import annotations  # or those of the inner functions would be evaluated for each new step

import inspect
import reprlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial, reduce
from itertools import chain, compress, repeat
from operator import countOf, iadd
from sys import getrefcount
from types import CoroutineType, GeneratorType
from typing import Any, TypeAlias, cast

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import IMMUTABLE, detached, detached_in_turn, is_frozen_tuple, is_table, numpy_array_class
from iceflow.codec.keys.equality import as_key
from iceflow.codec.keys.groups import ALWAYS_KEYS
from iceflow.model.errors import RecordError
from iceflow.operators.calls import is_async, is_one_record, later, then
from iceflow.runtime.actors.program import Expand, RecordCalls, Role

BatchStep: TypeAlias = Callable[[RecordBatch], RecordBatch | Awaitable[RecordBatch]]
_Assemble: TypeAlias = Callable[[list[Any], Iterable[Any]], Iterable[Any]]


def _count_sole_reference() -> int:
    """Return `getrefcount` of an object that only one local variable holds. It depends on the version of Python."""
    unshared = object()
    return getrefcount(unshared)


_SOLE_REFERENCE = _count_sole_reference()
_PLAIN_LISTS = frozenset({list, tuple})

ROLES: dict[str, Role] = {
    "filter": "select",
    "branch": "select",
    "inspect": "select",
    "with_time": "select",
    "select": "select",
    "map_arrow": "expand",
    "flat_map": "expand",
    "map_batch": "expand",
}

# How each step assembles its output from the input records and the function's result for each.
PER_RECORD: dict[str, _Assemble] = {
    "map": lambda records, results: results,
    "flat_map": lambda records, results: reduce(iadd, results, []),
    "filter": compress,
    "key_by": lambda records, results: zip(results, records, strict=True),
    "branch": lambda records, results: zip([bool(result) for result in results], records, strict=True),
    "inspect": lambda records, results: records,
}
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "filter": bool,
    "branch": bool,
    "flat_map": lambda result: list(several_records("flat_map", result)),
}


def collecting_yields(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, or if it is an async generator, an `async def` that returns the list of what it yields."""

    async def listed(*arguments: Any, **inputs: Any) -> list[Any]:
        return [detached(record) async for record in fn(*arguments, **inputs)]

    return listed if inspect.isasyncgenfunction(fn) else fn


def given_copies(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `fn` so that it gets a copy of each record, which it may keep or change."""
    return lambda record: fn(detached(record))


def copying_results(kind: str, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `fn` so that each result is copied at once, for a function that may return objects that it also keeps."""
    # A map's result is one record, which often needs no copy. The other steps' results must be checked and listed.
    is_map, array = kind == "map", numpy_array_class()
    copy_of = detached if is_map else partial(_copied_records, kind)

    async def async_copying(given: Any) -> Any:
        return copy_of(await fn(given))

    def copying(given: Any) -> Any:
        result = fn(given)
        if is_map and (is_frozen_tuple(result) if type(result) is tuple else type(result) in IMMUTABLE):
            return result
        # Most functions that keep an array only compute with it, and return a new one that nobody else holds.
        is_new_array = is_map and type(result) is array and getrefcount(result) == _SOLE_REFERENCE
        if is_new_array and result.base is None and not result.dtype.hasobject:
            return result
        return later(result, copy_of) if type(result) is CoroutineType else copy_of(result)

    return async_copying if is_async(fn) else copying


def _copied_records(kind: str, result: Any) -> list[Any]:
    return list(map(detached, list(several_records(kind, result))))


def per_record(kind: str, fn: Callable[[Any], Any]) -> BatchStep:
    """Return the step of a kind that is in `PER_RECORD`. Each result keeps its record's event time."""
    assemble = PER_RECORD[kind]

    def finish(batch: RecordBatch, results: list[Any]) -> RecordBatch:
        if kind == "flat_map" and not _PLAIN_LISTS.issuperset(map(type, results)):
            results = [list(several_records(kind, result)) for result in results]
        if kind == "filter":
            results = [bool(result) for result in results]  # `compress` would take a StopIteration for the end
        rows, times = assemble(batch.rows, results), batch.times
        if times is not None and kind == "flat_map":
            times = list(chain.from_iterable(map(repeat, times, map(len, results))))
        elif times is not None and kind == "filter":
            times = list(compress(times, results))
        return RecordBatch(rows if type(rows) is list else list(rows), batch.tag, times)

    async def finish_awaiting(batch: RecordBatch, results: list[Any]) -> RecordBatch:
        return finish(batch, [await result if type(result) is CoroutineType else result for result in results])

    def step(batch: RecordBatch) -> RecordBatch | Awaitable[RecordBatch]:
        # Not `map`: it would take a StopIteration from `fn` for the end of the batch, and lose the rest.
        return finish_any(batch, [fn(record) for record in batch.rows])

    def finish_any(batch: RecordBatch, results: list[Any]) -> RecordBatch | Awaitable[RecordBatch]:
        if kind == "filter" and countOf(map(type, results), bool) == len(results):
            return batch.where(results)
        # A plain function may return a coroutine. For speed, a map checks only its first result. A coroutine among
        # its other results is not lost in silence, since it can be neither sent nor used as a record.
        awaits = CoroutineType in map(type, results[:1] if kind == "map" else results)
        return finish_awaiting(batch, results) if awaits else finish(batch, results)

    def filter_step(batch: RecordBatch) -> RecordBatch | Awaitable[RecordBatch]:
        """Take one pass for as long as `fn` returns True or False."""
        if batch.times is not None:
            return step(batch)
        kept: list[Any] = []
        records = iter(batch.rows)
        for record in records:
            if (keep := fn(record)) is False:
                continue
            if keep is not True:
                rest = list(records)
                results = [*repeat(True, len(kept)), keep, *[fn(other) for other in rest]]
                return finish_any(batch.with_rows([*kept, record, *rest]), results)
            kept.append(record)
        return RecordBatch(kept, batch.tag)

    async def async_step(batch: RecordBatch) -> RecordBatch:
        return finish(batch, [await fn(record) for record in batch.rows])

    whole = async_step if is_async(fn) else filter_step if kind == "filter" else step
    return RecordCalls(whole, fn, finish, _CHECKS.get(kind))


def expanding(kind: str, fn: Callable[[Any], Any], *, copies_results: bool = False) -> Callable[..., Expand]:
    """Return what makes the step of a "flat_map" or a "map_batch", given its name and its outputs."""
    return partial(
        Expand,
        apply=fn,
        per_record=kind == "flat_map",
        check_results=partial(check_several, kind),
        awaits=is_async(fn) or inspect.isasyncgenfunction(fn),
        copies_results=copies_results,
    )


def event_times(fn: Callable[[Any], Any]) -> BatchStep:
    """Return the step of a `with_time`, which puts what `fn` returns for each record into the batch's `times`."""
    times_of = per_record("map", fn)

    def step(batch: RecordBatch) -> RecordBatch | Awaitable[RecordBatch]:
        return then(times_of(batch), lambda times: batch.with_times(times.rows))

    return RecordCalls(step, fn, RecordBatch.with_times)


def several_records(kind: str, result: Any) -> Iterable[Any]:
    """Return the records in a result that should hold several, such as that of `flat_map`, or raise `RecordError`."""
    if type(result) is GeneratorType and result.gi_code.co_name != "<genexpr>":
        # A generator function may go on to change what it has yielded.
        return detached_in_turn(result)
    check_several(kind, result)
    return cast(Iterable[Any], result)


def check_several(kind: str, result: Any) -> None:
    if type(result) not in _PLAIN_LISTS and is_one_record(result):
        parts = 'its rows, as with .to_dict("records") or .to_dicts()' if is_table(result) else "list(...) of its parts"
        raise RecordError(
            f"the function of {kind} has returned a {type(result).__name__}, which may be meant as one record or as "
            f"several; put it in a list to keep it whole, or return {parts}"
        )
    if not (hasattr(result, "__iter__") or hasattr(result, "__getitem__")):
        shown = reprlib.repr(result)
        raise RecordError(f"the function of {kind} must return a list or another iterable, not {shown}") from None


def keyed_by_value(batch: RecordBatch) -> RecordBatch:
    """Key each record by its own value, so that equal records meet in `distinct`.

    A record that can be a key becomes `(record, None)`. Any other becomes `(as_key(record), (record, None))`.
    Its box has a second field since tuples of one field are not packed by column, which is far quicker.
    """
    records = batch.rows
    if set(map(type, records)) <= ALWAYS_KEYS:
        return batch.with_rows([(record, None) for record in records])
    keys = [as_key(record) for record in records]
    return batch.with_rows([(k, None if k is row else (row, None)) for k, row in zip(keys, records, strict=True)])


def unboxed(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Return the records that `keyed_by_value` has made these pairs from."""
    return [key if boxed is None else boxed[0] for key, boxed in pairs]


def keep_first(first: Any, second: Any) -> Any:
    return first


def fold(fn: Callable[[Any, Any], Any], batch: RecordBatch) -> RecordBatch:
    """Reduce a batch to one pair. The first record is copied, since `fn` may change its left argument in place."""
    rest = iter(batch.rows)
    return batch.with_rows([(None, reduce(fn, rest, detached(next(rest))))])


async def fold_awaiting(fn: Callable[[Any, Any], Awaitable[Any]], batch: RecordBatch) -> RecordBatch:
    value = detached(batch.rows[0])
    for record in batch.rows[1:]:
        value = await fn(value, record)
    return batch.with_rows([(None, value)])


def under_one_key(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([(None, record) for record in batch.rows])


def one_side(side: bool, batch: RecordBatch) -> RecordBatch:
    """Return the records of those `(side, record)` pairs of a `branch` that have this side."""
    return values_only(batch.where([found is side for found, _ in batch.rows]))


def values_only(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([value for _, value in batch.rows])
