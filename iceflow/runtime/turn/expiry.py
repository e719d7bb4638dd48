"""The option `max_age` within a turn: judging the age of input just before the flow's code gets it."""

from collections.abc import Iterator
from typing import TypeAlias

from iceflow.codec.batch import RecordBatch
from iceflow.model.graph import Edge
from iceflow.net.clock import Clock
from iceflow.runtime.actors.actor import BatchActor
from iceflow.runtime.actors.program import Program, Transform, takes_batches
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.stream.consuming.inlet import Delivery

_LEAST_SLICES = 64  # of an object whose records are handled one by one, however quick they have been
_SLICE_SECONDS = 0.001
_ANY_SIZE = 2**62

# A decoded object: the input that it is for, its records, its delivery, its place among that delivery's objects, and
# its edge. The edge is None for moved state, split news and formatted records.
InputObject: TypeAlias = tuple[str, RecordBatch, Delivery, int, Edge | None]


class Expiry:
    """Drops and counts the input of one instance that is too old, and passes the rest on in the right portions.

    A turn can outlast `max_age`, so each portion is judged when the one before it has been processed. A function that
    takes one record gets an object in slices of about a millisecond's work. An actor or a sink, which takes a list,
    gets one object at a time. Only for `map_batch` are objects joined, up to its `size`.
    """

    def __init__(self, program: Program, context: RunningContext, max_age: float, clock: Clock) -> None:
        actor = context.name
        steps, prototype = program.fused.get(actor, ()), program.actors[actor]
        own = steps[0] if steps and steps[0].step == actor else None
        self._context = context
        self._max_age = max_age
        self._clock = clock
        self._cause = f"older than its max_age of {max_age:g} s"
        self._joined = (own.batch or _ANY_SIZE) if isinstance(own, Transform) and takes_batches(own) else 0
        self._is_sliced = isinstance(prototype, BatchActor) and not getattr(prototype, "takes_batches", False)
        self._quick_records = 1  # how many have lately been processed within `_SLICE_SECONDS`

    def drop(self, delivery: Delivery, place: int, records: int) -> None:
        delivery.left_out[place] = delivery.left_out.get(place, 0) + records
        self._context.count_loss("dropped", self._context.name, self._cause, records)

    def fresh_batches(self, objects: Iterator[InputObject]) -> Iterator[tuple[str, RecordBatch]]:
        """Yield batches with the names of their inputs. The caller must process each before it asks for the next."""
        waiting: list[InputObject] = []  # for one call of a `map_batch`
        room = 0
        for given in objects:
            port, batch, _, _, edge = given
            if waiting and not (edge and len(batch) <= room and waiting[0][1].can_extend(batch)):
                yield from self._join(waiting)
                waiting = []
            if edge is None or edge.max_age is None:
                yield port, batch
            elif len(batch) <= self._joined:
                room = (room if waiting else self._joined) - len(batch)
                waiting.append(given)
            else:
                yield from self._slice(given)
        yield from self._join(waiting)

    def _join(self, objects: list[InputObject]) -> Iterator[tuple[str, RecordBatch]]:
        if fresh := [given[:2] for given in objects if self._keep(given)]:
            yield fresh[0][0], RecordBatch.concat([batch for _, batch in fresh])

    def _slice(self, given: InputObject) -> Iterator[tuple[str, RecordBatch]]:
        (port, batch), at = given[:2], 0
        while at < len(batch) and self._keep(given, at):
            size = min(self._quick_records, -(-len(batch) // _LEAST_SLICES)) if self._is_sliced else len(batch)
            size, started = self._joined or size, self._clock.now()
            yield port, batch.slice(at, at + size)
            at += size
            seconds = max(self._clock.now() - started, _SLICE_SECONDS / 2)
            self._quick_records = max(int(size * _SLICE_SECONDS / seconds), 1)

    def _keep(self, given: InputObject, done: int = 0) -> bool:
        """Return whether the object is still fresh. If it is not, drop all but the first `done` of its records."""
        _, batch, delivery, place, _ = given
        is_fresh = not delivery.is_stale and self._clock.now() - delivery.committed_at <= self._max_age
        if not is_fresh:
            self.drop(delivery, place, len(batch) - done)
        return is_fresh
