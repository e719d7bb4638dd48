"""An instance's positions in its input streams: what their windows bring, and how far they say the input is."""

from collections.abc import Callable, Iterator
from typing import Any

from iceflow.engine.record import Position, Record
from iceflow.model.change import Stage
from iceflow.model.errors import StoreError
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.splits import SPLITS, split_news_in
from iceflow.model.tags import MAX_EPOCH, Tag, Time
from iceflow.model.times import AFTER_ALL, Timed, extend
from iceflow.stream.inlet import Delivery


def diverged(entry: str, instance: InstanceId) -> StoreError:
    return StoreError(
        f"{entry} does not continue what {instance} read before: one of their stores was replaced by an older or "
        f"an empty one. Put the current one back, or start afresh"
    )


class Inputs:
    """Frontiers and watermarks travel in windows, except between the members of a loop, or peers."""

    def __init__(
        self, graph: Graph, instance: InstanceId, record: Record, on_taken: Callable[[Edge, Time, int], None]
    ) -> None:
        self._graph = graph
        self._id = instance
        self._record = record
        self._on_taken = on_taken
        self._edges = graph.edges_into(instance.actor)
        self._timed = {edge.source for edge in self._edges.values() if edge.timed}
        self._inside = {instance.actor, *(spec.name for spec in graph.loop_members(instance.actor))}
        self._known: tuple[object, list[InstanceId]] = (None, [])

    @property
    def timed(self) -> bool:
        return bool(self._timed)

    @property
    def producers(self) -> list[InstanceId]:
        counts = self._record.shape.counts
        if counts is not self._known[0]:
            producers = self._graph.resized(counts).producers(self._id)
            self._known = (counts, [producer for producer in producers if producer.actor not in self._inside])
        return self._known[1]

    def frontier(self) -> int | None:
        """The earliest epoch that may still come. It never falls, though a producer that is new starts from 0."""
        record = self._record
        epochs = (record.position(producer).frontier for producer in self.producers)
        epoch = min([record.shape.cap[0], *(epoch for epoch in epochs if epoch is not None)])
        if epoch > MAX_EPOCH:
            return None
        record.entering = max(epoch, record.entering)
        return record.entering

    def watermark(self) -> int:
        positions = [self._record.position(p) for p in self.producers if p.actor in self._timed]
        return min([self._record.shape.cap[1], *(at.watermark for at in positions if at.frontier is not None)])

    def have_ended(self, actor: str) -> bool:
        return all(self._record.position(p).frontier is None for p in self.producers if p.actor == actor)

    def have_switched(self) -> bool:
        """Whether some producer has, and all that have not ended."""
        marks = self._record.shape.marks
        return bool(marks) and all(p in marks or self._record.position(p).frontier is None for p in self.producers)

    def batches(self, deliveries: list[Delivery], watermark: int) -> Iterator[tuple[str | None, list[Any], Tag]]:
        """Neighbouring objects for one input and tag make one batch. Moved state is for the input None."""
        port, records, tag = "", list[Any](), Tag()
        for delivery in deliveries:
            self._accept(delivery, watermark)
            for index, (listing, sent) in enumerate(zip(delivery.window.objects, delivery.tags, strict=True)):
                more, edge = delivery.records(index), self._edges.get(listing.edge)
                if edge is None:
                    yield None, more, sent
                    continue
                self._on_taken(edge, sent.time, -1)
                same_time = edge.keep == len(sent.loops) and not (edge.push or edge.feedback)
                arrived = sent if same_time else Tag(*edge.carry(sent.time), sent.dimensions)
                more = list(more) if type(more) is Timed and not edge.timed else more
                to = SPLITS if edge.split_news and split_news_in(more) else edge.input
                if to != SPLITS and (to, arrived, type(more)) == (port, tag, type(records)):
                    extend(records, more)
                    continue
                if records:
                    yield port, records, tag
                port, records, tag = to, more, arrived
        if records:
            yield port, records, tag

    def _accept(self, delivery: Delivery, watermark: int) -> None:
        record, producer, window = self._record, delivery.producer, delivery.window
        if window.previous != record.position(producer).chain:
            raise diverged(f"window {delivery.number} of {producer}", self._id)
        record.windows[producer] = Position(delivery.number, delivery.chain, window.frontier, window.watermark)
        if window.mark is not None:
            promise = (record.entering, watermark)
            if window.mark.stage == Stage.SWITCHED:
                promise = (window.frontier or 0, window.watermark if producer.actor in self._timed else AFTER_ALL)
            record.shape = record.shape.heard(self._id, producer, window.mark, promise)
