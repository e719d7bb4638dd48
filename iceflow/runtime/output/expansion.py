"""Calling the function of a `flat_map` or a `map_batch`, and taking its results a piece at a time.

The loops here are coroutines, so that one of each serves both plain and `async` functions.
"""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from itertools import islice
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached, detached, detached_in_turn
from iceflow.codec.digests import RunningDigest
from iceflow.codec.sizes import approximate_size
from iceflow.model.errors import RecordError
from iceflow.runtime.actors.program import Expand
from iceflow.runtime.output.postponed import CallProgress

T = TypeVar("T")
WaitFor = Callable[[Awaitable[Any]], Any]
Reject = Callable[[Any, Exception], None]

# The results of one call are sent together unless there are more than this, so a crash cannot come between them.
WHOLE_RESULTS, WHOLE_BYTES = 2**17, 16 * 2**20
_FIRST_RESULTS = 64
_FEW_RESULTS = 8  # most generators end before this many, and need no `LazyResults`
_COPIED_RECORDS = 128  # are copied at once, in case a call must be made again after it has changed its record


class LazyResults:
    """The results of one call that are made only when they are asked for, as those of a generator are."""

    __slots__ = ("_copies", "_results", "has_ended")

    def __init__(self, step: Expand, results: Any) -> None:
        is_generator = type(results) is AsyncGeneratorType or (
            type(results) is GeneratorType and results.gi_code.co_name != "<genexpr>"
        )
        self._copies = step.copies_results or is_generator  # a generator function may go on to change what it yields
        self._results = results if is_generator else iter(results)
        self.has_ended = False

    async def take(self, most: int) -> list[Any]:
        """Return the next results, up to `most` and up to about `WHOLE_BYTES`."""
        piece: list[Any] = []
        count, size = min(_FIRST_RESULTS, most), 0
        while count > 0:
            if type(self._results) is AsyncGeneratorType:
                more = await self._await_next(count)
            elif self._copies:
                more = detached_in_turn(islice(self._results, count))
            else:
                more = list(islice(self._results, count))
            piece += more
            if len(more) < count:
                self.has_ended = True
                break
            size += approximate_size(more, depth=4)
            count = min(4 * len(piece), most - len(piece), (WHOLE_BYTES - size) * len(piece) // size)
        return piece

    async def _await_next(self, count: int) -> list[Any]:
        more = []
        async for result in self._results:
            more.append(detached(result))
            if len(more) == count:
                break
        return more


class LongCall:
    """A call with too many results to send together. After a crash it is made again, and must give the same ones."""

    def __init__(
        self, step: Expand, given: RecordBatch, first: list[Any], results: LazyResults | None, wait_for: WaitFor
    ) -> None:
        self.given = given  # as it was before the call
        self.has_ended = False
        self.progress = CallProgress(0, RunningDigest().hex())
        self._step, self._results, self._wait_for = step, results, wait_for
        self._first = first  # the results that have been taken, and not yet returned
        self._digest = RunningDigest()

    @staticmethod
    def interrupted(step: Expand, given: RecordBatch, sent: CallProgress, wait_for: WaitFor) -> "LongCall":
        """Return the call that had got this far before a restart. `next_piece` first repeats it up to there."""
        call = LongCall(step, given, [], None, wait_for)
        call.progress = sent
        return call

    def next_piece(self, reject: Reject | None) -> RecordBatch:
        """Return more results. If the call fails, its records are bad, and it ends with an empty piece."""
        try:
            results = self._results = self._results or self._repeat()
            piece, self._first = self._first or self._take(results, WHOLE_RESULTS), []
            self._digest.add(piece)
            self.progress = CallProgress(self.progress.results + len(piece), self._digest.hex())
            self.has_ended = results.has_ended
        except Exception as error:
            piece, self.has_ended = [], True
            _reject_call(self.given, error, reject)
        times = self.given.times
        return RecordBatch(piece, self.given.tag, times and times[:1] * len(piece))

    def _repeat(self) -> LazyResults:
        """Make the call again, and pass over the results that have been sent."""
        step, rows, sent, count = self._step, self.given.detached().rows, self.progress, 0
        made = step.apply(rows[0] if step.per_record else list(rows))
        results = LazyResults(step, self._wait_for(made) if type(made) is CoroutineType else made)
        while count < sent.results and not results.has_ended:
            piece = self._take(results, min(sent.results - count, WHOLE_RESULTS))
            count += len(piece)
            self._digest.add(piece)
        if CallProgress(count, self._digest.hex()) != sent:
            raise OtherResults(
                f"its function was interrupted after {sent.results:,} results of one call, and has now given other "
                f"ones for the same input. A generator with more than {WHOLE_RESULTS:,} results or {WHOLE_BYTES >> 20} "
                f"MiB must give the same in every run: seed it, sort what it takes from a set, or return a list. Then "
                f"start again with an empty state directory"
            )
        return results

    def _take(self, results: LazyResults, most: int) -> list[Any]:
        return _run(self._step, results.take(most), self._wait_for)


class OtherResults(RecordError):
    """A `LongCall` cannot be continued. No record is to blame, so `on_error` does not apply."""


class Expansion:
    """Applies a step to one batch. Each call of its function gets a *unit*: one record, or a list of one event time."""

    def __init__(self, step: Expand, batch: RecordBatch, wait_for: WaitFor, reject: Reject | None) -> None:
        self.long_call: LongCall | None = None  # if set, its results come next, and the caller must take it away
        self._step, self._batch, self._wait_for, self._reject = step, batch, wait_for, reject
        self._done = 0  # the records that the function has been given
        self._singly_until = 0  # up to here it gets lists of one record, since they have failed together

    @property
    def is_done(self) -> bool:
        return self._done >= len(self._batch.rows)

    def rest(self) -> RecordBatch:
        return self._batch.slice(self._done, len(self._batch.rows))

    def pieces(self, size: int) -> Iterator[RecordBatch]:
        """Yield all results that are left."""
        while not self.is_done:
            yield self.next_piece(size)
            call, self.long_call = self.long_call, None
            while call is not None and not call.has_ended:
                yield call.next_piece(self._reject)

    def next_piece(self, size: int) -> RecordBatch:
        """Call the function until there are `size` results, or a long call, or no more records."""
        piece = RecordBatch([], self._batch.tag, None if self._batch.times is None else [])
        while not self.is_done and len(piece.rows) < size and self.long_call is None:
            fill = self._fill_by_record if self._step.per_record else self._fill_by_list
            if failure := _run(self._step, fill(piece, size), self._wait_for):
                _reject_call(*failure, self._reject)
        return piece

    async def _fill_by_record(self, piece: RecordBatch, size: int) -> tuple[RecordBatch, Exception] | None:
        """Add results to `piece`. Stop at a record for which the function fails, and return it with the error."""
        step, rows, times, out = self._step, self._batch.rows, self._batch.times, piece.rows
        fn, is_plain = step.apply, not step.copies_results
        # A diverted record is passed on as it came, whatever the function did to it before it failed.
        gives_copies = self._reject is not None and step.on_error != "skip"
        originals: list[Any] = []  # of the records from `copied_from` up to `copied_to`
        copied_from = copied_to = 0
        for at in range(self._done, len(rows)):
            try:
                results: Any = fn(detached(rows[at]) if gives_copies else rows[at])
                if type(results) is GeneratorType:
                    if at >= copied_to:
                        copied_from, copied_to = at, at + min(_COPIED_RECORDS, 2 * (at - self._done) + 1)
                        originals = all_detached(rows[copied_from:copied_to])
                    generator, results = results, detached_in_turn(islice(results, _FEW_RESULTS))
                    if len(results) == _FEW_RESULTS:
                        results = await self._whole(generator, at, [originals[at - copied_from]], results)
                elif not (is_plain and (type(results) is list or type(results) is tuple)):
                    results = await self._listed(results, at, at + 1)
                if results is None:
                    return None
            except Exception as error:
                self._done = at + 1
                return self._batch.slice(at, at + 1), error
            out += results
            if times is not None:
                piece.times += [times[at]] * len(results)  # type: ignore[operator]
            if len(out) >= size:
                break
        self._done = at + 1
        return None

    async def _fill_by_list(self, piece: RecordBatch, size: int) -> tuple[RecordBatch, Exception] | None:
        start, end = self._done, self._end_of_list()
        given = self._batch.rows[start:end]  # the function may change its list
        may_retry = self._reject is not None and end - start > 1
        try:
            made = self._step.apply(all_detached(given) if may_retry else given)
            if (results := await self._listed(made, start, end)) is None:
                return None
        except Exception as error:
            if may_retry:
                self._singly_until = end
                return None
            self._done = end
            return self._batch.slice(start, end), error
        self._done = end
        piece.rows += results
        if piece.times is not None:
            piece.times += (self._batch.times or [])[start : start + 1] * len(results)
        return None

    def _end_of_list(self) -> int:
        start, records, times = self._done, len(self._batch.rows), self._batch.times
        end = start + 1 if start < self._singly_until else min(start + (self._step.batch or records), records)
        if times is None:
            return end
        if type(first := times[start]) is not int:  # a late record's time also says how late it was
            return start + 1
        return next((at for at in range(start, end) if times[at] != first or type(times[at]) is not int), end)

    async def _listed(self, results: Any, start: int, end: int) -> list[Any] | None:
        """Return what a call has given for these records as a list, or None if it has become the `long_call`."""
        step = self._step
        if type(results) is CoroutineType:
            results = await results if step.awaits else self._wait_for(results)
        if type(results) is not GeneratorType and type(results) is not AsyncGeneratorType:
            step.check_results(results)
            if isinstance(results, Collection) and type(results) is not range:
                if not step.copies_results:
                    return list(results)
                return list(map(detached, results)) if step.per_record else all_detached(list(results))
        rows = self._batch.rows
        given = [detached(rows[start])] if end - start == 1 else all_detached(rows[start:end])
        return await self._whole(results, start, given, [])

    async def _whole(self, results: Any, start: int, given: list[Any], first: list[Any]) -> list[Any] | None:
        """Do as `_listed` does for lazy results, of which the `first` have been taken. `given` copies the records."""
        step, end = self._step, start + len(given)
        lazy = LazyResults(step, results)
        first += await lazy.take(WHOLE_RESULTS - len(first))
        if lazy.has_ended:
            return first
        unit = self._batch.slice(start, end).with_rows(given)
        self.long_call, self._done = LongCall(step, unit, first, lazy, self._wait_for), end
        return None


def _reject_call(given: RecordBatch, error: Exception, reject: Reject | None) -> None:
    """Treat all records of a call that has failed as bad."""
    if reject is None or isinstance(error, OtherResults):
        raise error
    for record in given.rows:
        reject(record, error)


def _run(step: Expand, loop: Coroutine[Any, Any, T], wait_for: WaitFor) -> T:
    """Run one of this module's coroutines. For a plain function it never waits, and so needs no event loop."""
    if step.awaits:
        result: T = wait_for(loop)
        return result
    try:
        loop.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    loop.close()
    raise RecordError("its function returned an async generator that waits; make the function itself an async def")
