"""Calling a stateless step on a batch, with its policy for bad records."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from iceflow.engine.program import Transform
from iceflow.model.copying import all_detached
from iceflow.model.tags import Tag
from iceflow.model.times import Timed, at_time, cut, extend, like, moments

Reject = Callable[[Any, Exception], None]


def transformed(
    step: Transform, records: list[Any], tag: Tag, wait_for: Callable[[Awaitable[Any]], Any], reject: Reject | None
) -> Iterator[list[Any]]:
    """What `step` makes of a batch, in pieces. With `reject`, that gets each record for which the step raises.

    A step that works on whole lists gets the records of one event time at a time, so that its results have that time.
    """

    # A diverted record is passed on as it came, whatever the function did to it before it failed.
    keeps_originals = step.per_record and step.on_error != "skip"

    def call(some: list[Any]) -> list[Any]:
        results = step.apply(some, tag)
        return results if isinstance(results, list) else wait_for(results)

    def attempt(some: list[Any]) -> list[Any]:
        if reject is None:
            return call(some)
        if not step.per_record and len(some) > 1:
            try:
                return call(like(some, all_detached(some)))  # what it changes before it fails must not be tried again
            except Exception:
                pass  # find the records that are to blame
        made = cut(some, 0, 0)
        for at, record in enumerate(some):
            one = cut(some, at, at + 1)
            try:
                extend(made, call(like(one, all_detached(one)) if keeps_originals else one))
            except Exception as error:
                reject(record, error)
        return made

    if type(records) is Timed and not step.per_record:
        made = Timed()
        for time, run in moments(records):
            for piece in transformed(step, run, tag, wait_for, reject):
                extend(made, at_time(piece, time))
        yield made
        return
    if step.per_record and not step.batch:  # its function never sees the list, which therefore needs no copy
        yield attempt(records)
        return
    size = step.batch or len(records) or 1
    for at in range(0, len(records), size):
        yield attempt(cut(records, at, at + size))
