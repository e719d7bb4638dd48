"""An instance's input streams, as a turn sees them: the batches that they bring, and how far they have got."""

from collections.abc import Iterator
from itertools import repeat

from iceflow.codec.batch import RecordBatch
from iceflow.codec.mixed import unmix
from iceflow.model.errors import OutdatedStore, StoreError
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.model.times import AFTER_ALL, SPLITS, holds_split_news
from iceflow.runtime.output.postponed import INPUT, PostponedWork
from iceflow.runtime.progress.loops import LoopProgress
from iceflow.runtime.progress.places import join_runs
from iceflow.runtime.rescale.machine import Rescaler
from iceflow.runtime.rescale.state import RescaleState
from iceflow.runtime.turn.checkpoint import Checkpoint, Position
from iceflow.runtime.turn.expiry import Expiry, InputObject
from iceflow.runtime.turn.tables import TableGate
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.protocol.rescaling import RescaleStage

MOVED_STATE = "iceflow.state"  # stands in for an input's name, in which there is never a dot
FORMATTED = "iceflow.formatted"  # the same, for a batch whose one row is the bytes that a sink is to write


def diverged(entry: str, instance: InstanceId) -> StoreError:
    return OutdatedStore(
        f"{entry} does not continue what {instance} read before: one of their stores was replaced by an older or "
        f"an empty one. Put the current one back, or start afresh"
    )


class Inputs:
    """Decodes deliveries, and keeps the checkpoint's positions up to date.

    Each manifest carries its producer's frontier and watermark. Those of producers in the same loop are ignored, since
    `loop` accounts for them; it is told of every object that is taken.
    """

    def __init__(
        self,
        graph: Graph,
        instance: InstanceId,
        checkpoint: Checkpoint,
        rescaler: Rescaler,
        loop: LoopProgress | None,
        expiry: Expiry | None,
        tables: TableGate | None,
        postponed: PostponedWork,
    ) -> None:
        self._id = instance
        self._checkpoint = checkpoint
        self._rescaler = rescaler
        self._loop = loop
        self._expiry = expiry
        self._tables = tables
        self._postponed = postponed.queues
        self._frontier: int | None = None
        self._frontier_is_for: RescaleState | None = None  # None when a stream's frontier has moved since
        self._edges = graph.edges_into(instance.actor)
        self._timed_actors = {edge.source for edge in self._edges.values() if edge.timed}
        self.timed = bool(self._timed_actors)  # some input carries event times
        self._inputs = {edge.input for edge in self._edges.values()}
        self.epochs_by_input: dict[str, int] = {}  # as `frontier`, for each of several inputs; it may lag behind

    def frontier(self) -> int | None:
        """Return the earliest epoch that may still arrive, or None if the input has ended.

        It never falls, although a producer that a rescale has added starts from epoch 0. It stands still while
        input is postponed.
        """
        if INPUT in self._postponed and not self._checkpoint.input_has_ended:
            return max(self._checkpoint.input_epoch, self._checkpoint.frontier or 0)
        if self._frontier_is_for is not self._rescaler.state:
            checkpoint, rescaling = self._checkpoint, self._rescaler.state
            epochs = [self._frontier_of(producer) for producer in self._rescaler.producers]
            epoch = min([rescaling.epoch_limit, *(epoch for epoch in epochs if epoch is not None)])
            self._frontier, self._frontier_is_for = None, rescaling
            checkpoint.input_has_ended = epoch > MAX_EPOCH
            if epoch <= MAX_EPOCH:
                self._frontier = checkpoint.input_epoch = max(epoch, checkpoint.input_epoch)
            if len(self._inputs) > 1 and rescaling.rescale is None:
                self.epochs_by_input = self._split_by_input(epochs)
        return self._frontier

    def watermark(self) -> int:
        """Return the least watermark of the streams that carry event times and have not ended."""
        positions = [self._checkpoint.position(p) for p in self._rescaler.producers if p.actor in self._timed_actors]
        watermarks = (position.watermark for position in positions if position.frontier is not None)
        return min([self._rescaler.state.watermark_limit, *watermarks])

    def batches(self, deliveries: list[Delivery], input_watermark: int) -> Iterator[tuple[str, RecordBatch]]:
        """Consume the deliveries, and yield their records with the name of the input that they are for.

        Neighbouring objects for one input and tag are joined into one batch, unless the step has a `max_age`.
        """
        objects = self._objects(deliveries, input_watermark)
        return _joined(objects) if self._expiry is None else self._expiry.fresh_batches(objects)

    def _split_by_input(self, epochs: list[int | None]) -> dict[str, int]:
        """Return the earliest epoch that may still arrive on each input, given that of each producer."""
        by_input = dict.fromkeys(self._inputs, self._rescaler.state.epoch_limit)
        for producer, epoch in zip(self._rescaler.producers, epochs, strict=True):
            for edge in self._edges.values():
                if edge.source == producer.actor and epoch is not None:
                    by_input[edge.input] = min(by_input[edge.input], epoch)
        return by_input

    def _frontier_of(self, producer: InstanceId) -> int | None:
        return self._tables.frontier_of(producer) if self._tables else self._checkpoint.position(producer).frontier

    def _objects(self, deliveries: list[Delivery], input_watermark: int) -> Iterator[InputObject]:
        for delivery in deliveries:
            self._advance(delivery, input_watermark)
            for place, entry in enumerate(delivery.manifest.objects):
                if (edge := self._edges.get(entry.edge)) is None:
                    delivery.left_out[place] = entry.records
                    yield MOVED_STATE, delivery.batch(place), delivery, place, None
                    continue
                if delivery.is_stale and self._expiry is not None and edge.max_age and not edge.split_news:
                    self._expiry.drop(delivery, place, entry.records)
                    continue
                value, tag = delivery.value(place), delivery.tags[place]
                if type(value) is dict:
                    parts = list(unmix(value, tag, entry.records))
                    if self._loop is not None:
                        self._loop.count_mixed_object(edge, [part.tag for part in parts], -1)
                    if _cross(edge, parts[0]) is not parts[0]:  # an edge treats all the parts alike
                        parts = [_cross(edge, part) for part in parts]
                    yield from zip(repeat(edge.input), parts, repeat(delivery), repeat(place), repeat(edge))
                    continue
                if self._loop is not None:
                    self._loop.count_objects(edge, tag.time, -1)
                if type(value) is bytes:
                    self._checkpoint.records_in += entry.records
                    yield FORMATTED, _cross(edge, RecordBatch([value], tag)), delivery, place, None
                    continue
                batch = _cross(edge, RecordBatch.from_value(value, tag, entry.records))
                if edge.split_news and batch.columns is None and holds_split_news(batch.rows):
                    delivery.left_out[place] = entry.records
                    yield SPLITS, batch, delivery, place, None
                else:
                    yield edge.input, batch, delivery, place, edge

    def _advance(self, delivery: Delivery, input_watermark: int) -> None:
        checkpoint, producer, manifest = self._checkpoint, delivery.producer, delivery.manifest
        before = checkpoint.position(producer)
        if manifest.previous != before.chain and (before.chain or not before.number):
            raise diverged(f"manifest {delivery.number} of {producer}", self._id)
        records = before.records + delivery.records
        position = Position(delivery.number, delivery.chain, manifest.frontier, manifest.watermark, records)
        checkpoint.positions[producer] = position
        if position.frontier != before.frontier:
            self._frontier_is_for = None
        if (marker := manifest.marker) is None:
            return
        if marker.stage == RescaleStage.SWITCHED:
            watermark = manifest.watermark if producer.actor in self._timed_actors else AFTER_ALL
            self._rescaler.on_switched(producer, marker.rescale, self._frontier_of(producer) or 0, watermark)
        else:
            self._rescaler.on_moved(producer, marker, checkpoint.input_epoch, input_watermark)


def _cross(edge: Edge, sent: RecordBatch) -> RecordBatch:
    """Return the batch as it arrives. An edge into, around or out of a loop changes the tag's loop counters."""
    tag = sent.tag
    if edge.keep != len(tag.loops) or edge.push or edge.feedback:
        sent = sent.with_tag(Tag(*edge.carry(tag.time), tag.dimensions))
    if not edge.timed:
        return sent.without_times()
    return sent.with_times(join_runs(sent.times, edge.joins_places)) if edge.joins_places and sent.times else sent


def _joined(objects: Iterator[InputObject]) -> Iterator[tuple[str, RecordBatch]]:
    """Columns of different producers stay apart, since an actor may file a whole batch by its range of event times."""
    port, producer = "", None
    waiting: list[RecordBatch] = []
    for to, batch, delivery, _, edge in objects:
        stays_apart = edge is None or (batch.columns is not None and delivery.producer != producer)
        if waiting and (to != port or stays_apart or not waiting[0].can_extend(batch)):
            yield port, waiting[0] if len(waiting) == 1 else RecordBatch.concat(waiting)
            waiting = []
        if edge is None:
            yield to, batch
        else:
            port, producer = to, delivery.producer
            waiting.append(batch)
    if waiting:
        yield port, RecordBatch.concat(waiting)
