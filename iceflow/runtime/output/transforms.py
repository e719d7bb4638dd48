"""Applying a stateless step to a batch, under the step's policy for bad records."""

from collections.abc import Iterator
from types import CoroutineType
from typing import Any

from iceflow.codec.batch import RecordBatch
from iceflow.model.errors import BadRows
from iceflow.runtime.actors.program import Expand, RecordCalls, Transform
from iceflow.runtime.output.expansion import WHOLE_RESULTS, Expansion, Reject, WaitFor


def apply_step(step: Transform, batch: RecordBatch, wait_for: WaitFor, reject: Reject | None) -> Iterator[RecordBatch]:
    """Yield the step's results, a piece at a time. `reject` gets each record for which the step raises.

    Without `reject`, the exception passes on. A step that works on whole lists is called with the records of one event
    time at a time, so that its results can be given that time.
    """
    if isinstance(step, Expand):
        yield from Expansion(step, batch, wait_for, reject).pieces(WHOLE_RESULTS)
        return
    if not step.per_record and batch.is_timed:
        runs = batch.by_time()
        pieces = (piece.at_time(time) for time, run in runs for piece in apply_step(step, run, wait_for, reject))
        yield from RecordBatch.joined(pieces)
        return
    records = len(batch)
    size = step.batch or records or 1
    for start in range(0, records, size):
        # A step that works on whole lists may change its list, so it always gets a new one.
        part = batch if step.per_record and records <= size else batch.slice(start, start + size)
        if reject is not None and step.takes_columns:
            yield from RecordBatch.joined(_call_halving(step, part, wait_for, reject))
        elif (results := apply_to_rows(step, part, wait_for, reject)) or reject is None:
            yield results


def apply_to_rows(step: Transform, batch: RecordBatch, wait_for: WaitFor, reject: Reject | None) -> RecordBatch:
    """Return all results of a batch at once. The step's function sees each record only once, even if some fail."""
    if reject is None:
        return _call(step, batch, wait_for)
    # A diverted record is passed on as it came, whatever the function did to it before it failed.
    given = batch if step.on_error == "skip" else batch.detached()
    if isinstance(step.apply, RecordCalls):
        return _call_each(step.apply, given, batch.rows, wait_for, reject)
    return _call_singly(step, given, batch.rows, wait_for, reject)


def _call(step: Transform, batch: RecordBatch, wait_for: WaitFor) -> RecordBatch:
    result = step.apply(batch)
    made: RecordBatch = result if isinstance(result, RecordBatch) else wait_for(result)
    return made


def _call_halving(step: Transform, batch: RecordBatch, wait_for: WaitFor, reject: Reject) -> list[RecordBatch]:
    """Find the bad records of a step that is quick only on whole batches. Unless it names them, try each half."""
    try:
        return [_call(step, batch, wait_for)] if batch else []
    except BadRows as bad:
        errors: dict[int, Exception] = dict(bad.errors)
    except Exception as error:
        errors = {0: error} if len(batch) == 1 else {}
    for record, cause in zip(batch.take(list(errors)).rows, errors.values(), strict=True) if errors else ():
        reject(record, cause)
    middle = len(batch) // 2
    parts = [batch.without(errors)] if errors else [batch.slice(0, middle), batch.slice(middle, len(batch))]
    return [result for part in parts for result in _call_halving(step, part, wait_for, reject)]


def _call_each(
    apply: RecordCalls, given: RecordBatch, originals: list[Any], wait_for: WaitFor, reject: Reject
) -> RecordBatch:
    call, check = apply.call, apply.check
    results: list[Any] = []
    failed: list[int] = []
    for record in given.rows:
        try:
            if type(result := call(record)) is CoroutineType:
                result = wait_for(result)
            results.append(result if check is None else check(result))
        except Exception as error:
            failed.append(len(results) + len(failed))
            reject(originals[failed[-1]], error)
    made: RecordBatch = apply.finish(given.without(failed) if failed else given, results)
    return made


def _call_singly(
    step: Transform, given: RecordBatch, originals: list[Any], wait_for: WaitFor, reject: Reject
) -> RecordBatch:
    results = []
    for at, record in enumerate(originals):
        try:
            results.append(_call(step, given.slice(at, at + 1), wait_for))
        except Exception as error:
            reject(record, error)
    return RecordBatch.concat(results) if results else given.slice(0, 0)
