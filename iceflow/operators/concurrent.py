"""The actor behind a `map`, `flat_map` or `filter` with `concurrency`, `timeout` or `retries`."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.sizes import approximate_size
from iceflow.model.tags import Tag, tag_fields
from iceflow.model.times import AFTER_ALL, SplitNews, holds_split_news
from iceflow.operators.calls import is_async
from iceflow.operators.side_inputs import MakeStep, WithInputs
from iceflow.runtime.actors.program import Transform
from iceflow.runtime.calls.pool import CallLimits, CallPool
from iceflow.runtime.diagnostics.watchdog import STALLED_SECONDS

# It takes input until one call for each lane is waiting, and as many more as begin in this time. So no lane runs dry
# between two turns, and yet little is out of the reach of siblings, of `max_age` and of a source that drops.
_AHEAD_SECONDS = 0.15
# Records pile up behind a slow call. Full: it takes only as much input as gives every lane a record.
_MOST_RECORDS, _MOST_BYTES = 100_000, 64 * 2**20
_PART_RECORDS = 256  # records are stored, and freed, in parts of this size


class _QueuedPart(msgspec.Struct):
    """Stored records, some of whose results have not been sent; or `SplitNews` that waits for the parts before it."""

    batch: RecordBatch
    size_bytes: int
    earliest_time: int


class ConcurrentCalls(WithInputs):
    """Stores its input, has a `CallPool` call the function between turns, and sends the results in the input's order.

    A record stays in the state until the commit that sends its results, so a restart only calls again for those. Until
    then it holds back the epoch and the watermark. In a rescale each turn ends with `finish_work`, so no state moves.
    """

    state_stays = wakes_for_input = True

    def __init__(
        self,
        kind: str,
        fn: Callable[..., Any],
        make: MakeStep,
        forms: Mapping[str, Callable[[list[Any]], Any] | None],
        limits: CallLimits,
    ) -> None:
        super().__init__(kind, fn, make, forms)
        self._limits = limits

    def describe(self) -> str:
        return f"concurrent {super().describe() if len(self.inputs) > 1 else self._kind}"

    def why_fixed(self) -> str | None:
        return super().why_fixed() if len(self.inputs) > 1 else None

    def on_start(self) -> None:
        super().on_start()
        self._background = self.context.start_background(self._limits)
        self._pool = CallPool(self._background, self._limits, _size_of, is_async=is_async(self._fn))
        self._parts: deque[_QueuedPart] = deque()
        self._size_bytes = 0
        self._held = self.context.first_tag()  # of the part with the earliest epoch, if there are any
        self._wakes_at = math.inf
        self._sent_at = self._planned_at = self.context.now()
        self._begun = 0  # how many calls had begun at `_planned_at`
        self._begun_lately = 0.0  # about how many began in the `_AHEAD_SECONDS` before that
        self._sent: int = self.state.as_dict("first part").get("sent", 0)  # the records of that part that are done
        for *fields, values, stored in self.state.as_list("parts").peek_items():
            self._begin(values, RecordBatch.from_value(stored, Tag(*fields)), 0 if self._parts else self._sent)
        self._plan_next_turn()

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        if len(self.inputs) > 1:
            super().on_batch(port, batch)
        else:
            self._apply({}, batch)

    def on_split_news(self, news: SplitNews, tag: Tag) -> None:
        if self._parts:
            self._store({}, RecordBatch(news.as_batch(), tag))
        else:
            self.context.announce_splits(news, tag)

    def on_wake(self) -> None:
        if self.context.now() >= self._wakes_at:
            self._wakes_at = math.inf
        self._send_results(max(self.context.allowance, self._limits.concurrency))
        self._plan_next_turn()

    def finish_work(self) -> None:
        self._send_results(math.inf)
        while self._pool:
            self._background.sleep(0 if self._pool.has_outcome else self._background.pause())
            self._send_results(math.inf)
        self._plan_next_turn()

    def on_stop(self) -> None:
        self._background.close()

    def _apply(self, values: Mapping[str, Any], batch: RecordBatch) -> None:
        by_tag = {name: values[name] for name in self.by_tag.values()}
        size = max([_PART_RECORDS, *map(len, by_tag.values())])  # these inputs are stored with each part
        if not self._parts:
            self._sent_at = self.context.now()
        for start in range(0, len(batch), size):
            self._store(by_tag, batch.slice(start, start + size))
        if batch.tag.loops:  # the tags in a loop have no one earliest that it could hold
            self.finish_work()
        else:
            self._plan_next_turn()

    def _store(self, by_tag: Mapping[str, Any], batch: RecordBatch) -> None:
        self.state.as_list("parts").append((*tag_fields(batch.tag), by_tag, batch.to_value()))
        self._begin(by_tag, batch, 0)
        self.context.hold(self._held)

    def _begin(self, by_tag: Mapping[str, Any], batch: RecordBatch, start: int) -> None:
        """Queue a stored part, and the calls for its records from `start` on."""
        part = _QueuedPart(batch, _size_of(batch), int(min(batch.times or [AFTER_ALL])))
        if not self._parts or batch.tag.epoch < self._held.epoch:
            self._held = batch.tag
        self._parts.append(part)
        self._size_bytes += part.size_bytes
        self.context.held_watermark = min(self.context.held_watermark, part.earliest_time)
        if not holds_split_news(batch.rows):
            step = self._make(partial(self._fn, **self._values, **by_tag))(self.context.name, "records", "out")
            self._pool.add(partial(_call, step, batch, at) for at in range(start, len(batch)))

    def _send_results(self, most: float) -> None:
        context, parts = self.context, self._parts
        if not (outcomes := self._pool.take(most)):
            return
        results: list[RecordBatch] = []
        parts_before = len(parts)
        for outcome in outcomes:
            batch = parts[0].batch
            if isinstance(outcome, RecordBatch):
                results.append(outcome)
            elif isinstance(outcome, Exception):
                context.reject(batch.rows[self._sent], outcome, batch.tag)
            else:
                raise outcome
            self._sent += 1
            if self._sent == len(batch):
                self._pop_part()
                while parts and holds_split_news(parts[0].batch.rows):
                    self._flush(results)
                    news = self._pop_part()
                    context.announce_splits(SplitNews.from_batch(news.rows), news.tag)
        self._flush(results)
        self._sent_at = context.now()
        self.state.as_dict("first part")["sent"] = self._sent
        if finished_parts := parts_before - len(parts):
            del self.state.as_list("parts")[:finished_parts]
            self._release()

    def _pop_part(self) -> RecordBatch:
        part, self._sent = self._parts.popleft(), 0
        self._size_bytes -= part.size_bytes
        return part.batch

    def _flush(self, results: list[RecordBatch]) -> None:
        """Send the results in as few batches as possible, and empty the list."""
        for _, run in groupby(results, lambda made: (made.tag, made.times is None)):
            self.send_batch("out", RecordBatch.concat(list(run)))
        results.clear()

    def _release(self) -> None:
        """Hold back only what the remaining parts need."""
        parts = self._parts
        self.context.held_watermark = min((part.earliest_time for part in parts), default=AFTER_ALL)
        if parts:
            self._held = min((part.batch.tag for part in parts), key=lambda tag: tag.epoch)
        self.context.hold(self._held if parts else None)

    def _plan_next_turn(self) -> None:
        """Say how much input it can take, and ask to be woken when results may be ready."""
        context, pool, lanes = self.context, self._pool, self._limits.concurrency
        now, begun = context.now(), pool.begun
        kept = math.exp((self._planned_at - now) / _AHEAD_SECONDS)
        self._begun_lately, self._begun, self._planned_at = self._begun_lately * kept + begun - self._begun, begun, now
        if len(pool) > _MOST_RECORDS or self._size_bytes > _MOST_BYTES:
            context.room = lanes - len(pool)
        else:
            context.room = lanes + int(self._begun_lately) - pool.waiting
        may_stall = self._limits.timeout is None
        if may_stall and pool and not pool.has_outcome and now - self._sent_at >= STALLED_SECONDS:
            context.report_problem("stalled", f"a call has not returned for {now - self._sent_at:.0f} s")
        else:
            context.clear_problem("stalled")
        if pool:
            pause = 0 if pool.has_outcome else min(self._background.pause(), STALLED_SECONDS if may_stall else math.inf)
            if now + pause < self._wakes_at:
                self._wakes_at = now + pause
                context.wake_after(pause)


def _size_of(batch: RecordBatch) -> int:
    return approximate_size(batch.rows, depth=4)


def _call(step: Transform, batch: RecordBatch, at: int) -> Any:
    """Each attempt gets its own copy of the record, which it is free to change."""
    return step.apply(batch.slice(at, at + 1).detached())
