"""The fused steps around `reduce` and `gather`. They put records under the key None, so that all reach one instance."""

from collections.abc import Awaitable, Callable
from functools import reduce
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import detached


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


def values_only(batch: RecordBatch) -> RecordBatch:
    return batch.with_rows([value for _, value in batch.rows])
