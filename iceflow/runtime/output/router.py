"""Deciding which consumer instances get which records."""

from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec

from iceflow.codec.batch import Encoder, RecordBatch
from iceflow.codec.keys.groups import group_owners
from iceflow.codec.mixed import MixedBatch, mix_small
from iceflow.model.errors import RecordError
from iceflow.model.graph import Edge, Graph, InstanceId, Link
from iceflow.model.tags import Tag
from iceflow.model.times import SplitNews
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.key_types import KeyTypes
from iceflow.runtime.output.formatting import encode_privately, encoder_for
from iceflow.runtime.progress.loops import LoopProgress
from iceflow.runtime.progress.places import split_by_place
from iceflow.stream.producing.layout import PUBLIC, LogId
from iceflow.stream.producing.writer import Writer
from iceflow.stream.protocol.manifest import ManifestEntry

_WAITING_RECORDS = 100_000  # at this many they are encoded, and wait for the commit as bytes
_WAITING_BYTES = 16 * 2**20  # likewise
_MEASURED_EVERY = 8  # records


class _OutgoingEdge(NamedTuple):
    number: int
    edge: Edge
    logs: list[LogId]  # one for each instance that this edge leads to
    encode: Encoder  # for the objects that nobody else reads


class _Output(msgspec.Struct):
    """One output of the instance. Edges that need the same objects share them, so each is encoded and stored once."""

    name: str
    public_number: int | None  # its place among the outputs that observers can read
    unencrypted: bool
    whole: list[_OutgoingEdge] = []  # the edges that take batches as they are
    keyed: dict[tuple[Link, int], list[_OutgoingEdge]] = {}  # the others, by their link and number of consumers
    waiting: list[RecordBatch] = []
    waiting_records: int = 0
    maker: str = ""  # the step that made the waiting records, and is to blame if they cannot be encoded
    shared: bool = False  # the actor may still change the waiting records


class Router:
    """Turns what an instance sends into objects, and lists each in the manifests of the consumers that are to read it.

    Batches on one edge keep their order. Small ones of many tags share an object, unless it may be read from outside
    the flow. In a loop, `loop` counts every object once for each consumer.
    """

    def __init__(
        self,
        graph: Graph,
        producer: InstanceId,
        writer: Writer,
        loop: LoopProgress | None,
        sent: int,
        actors: Mapping[str, Actor],
        key_types: KeyTypes,
    ) -> None:
        self.sent = sent  # records on the public outputs, since the run began
        self.consumers: dict[LogId, list[str]] = {}  # those outside its loop, each with the timed outputs that it reads
        self.waiting_records = 0  # those that have been sent and not yet flushed
        self.writer = writer
        self.key_types = key_types
        self._producer = producer
        self._loop = loop
        self._actors = actors
        self._crowded: Collection[LogId] = ()
        self._list_publicly = False
        self._next_consumer: dict[int, int] = {}  # for each partition edge, the index of the one whose turn it is
        self.rewire(graph)

    def rewire(self, graph: Graph) -> None:
        """Route by this graph from now on. Call it only while no records are waiting."""
        producer, spec = self._producer, graph.actors[self._producer.actor]
        inside = graph.loop_or_self(spec.name)
        self.consumers = {}
        self._outputs = {
            port: _Output(
                port, spec.observable.index(port) if port in spec.observable else None, port in (spec.unencrypted or ())
            )
            for port in spec.outputs
        }
        for number, edge in graph.edges_from(producer.actor).items():
            logs = [LogId.of(c) for c in graph.actors[edge.target].ids if edge.joins(producer.number, c.number)]
            for log in logs if edge.target not in inside else ():
                self.consumers.setdefault(log, []).extend([edge.output] if edge.timed else [])
            # Formatting loses the tags of a mixed batch, which a loop counts.
            encode = encode_privately if edge.target in inside else encoder_for(edge, self._actors[edge.target])
            outgoing = _OutgoingEdge(number, edge, logs, encode)
            output = self._outputs[edge.output]
            if (edge.link == "keyed_partition" or edge.deals == "by place") and len(logs) > 1:
                output.keyed.setdefault((edge.link, len(logs)), []).append(outgoing)
                for share in range(len(logs)):
                    self.writer.open(_partition_name(edge.output, share, len(logs)))
            else:
                output.whole.append(outgoing)
                self.writer.open(edge.output)

    def begin_turn(self, crowded: Collection[LogId], *, list_publicly: bool) -> None:
        """See `TurnInput` for the arguments."""
        self._crowded, self._list_publicly = crowded, list_publicly

    def send(self, port: str, batch: RecordBatch, maker: str, *, shared: bool) -> bool:
        """Keep the batch until `flush`, unless it is empty or nobody reads this output. Return whether it was kept.

        Records are `shared` if their sender may change them later. It must call `detach` or `flush` before it does.
        """
        output, records = self._outputs[port], len(batch.rows if batch.columns is None else batch)
        is_public = output.public_number is not None
        if is_public:
            self.sent += records
        if not (records and (output.whole or output.keyed or (is_public and self._list_publicly))):
            return False
        output.maker, output.shared = maker, shared
        output.waiting.append(batch)
        output.waiting_records += records
        self.waiting_records += records
        if output.waiting_records % _MEASURED_EVERY < records and _is_enough(output.waiting_records, batch):
            self._flush(output)
        return True

    def send_split_news(self, news: SplitNews, tag: Tag) -> None:
        """Send the news, after all records so far, on the edges that lead to a `with_time`."""
        for output in self._outputs.values():
            if edges := [outgoing for outgoing in output.whole if outgoing.edge.split_news]:
                self._flush(output)
                (entry,) = self.writer.put(output.name, RecordBatch(news.as_batch(), tag))
                for outgoing in edges:
                    self.writer.add_to_manifest(outgoing.logs[0], outgoing.number, entry)
                    if self._loop is not None:
                        self._loop.count_objects(outgoing.edge, tag.time, 1)

    def detach(self) -> None:
        """Replace the waiting records that are shared by copies."""
        for output in self._outputs.values():
            if output.shared:
                output.waiting = [batch.detached() for batch in output.waiting]
                output.shared = False

    def flush(self) -> None:
        """Encode all waiting records, and list their objects."""
        for output in self._outputs.values():
            if output.waiting:
                self._flush(output)

    def _flush(self, output: _Output) -> None:
        self.waiting_records -= output.waiting_records
        waiting, output.waiting, output.waiting_records = output.waiting, [], 0
        is_listed = self._list_publicly and output.public_number is not None
        batches = waiting if len(waiting) == 1 else list(RecordBatch.joined(waiting))
        try:
            for batch in batches if is_listed or output.unencrypted else mix_small(batches):
                if output.whole or is_listed:
                    self._send_whole(output, batch)
                for (_, shares), edges in output.keyed.items():
                    self._send_by_key(output, shares, edges, batch)
        except RecordError as error:
            raise StepError(output.maker, error) from None

    def _send_whole(self, output: _Output, batch: RecordBatch) -> None:
        pieces = 1
        for _, edge, logs, _ in output.whole:
            if edge.link == "partition":
                pieces = max(pieces, len(logs))
            elif edge.link == "keyed_partition":  # one instance takes every key, but refuses what several would
                try:
                    batch.check_keys()
                except RecordError as error:
                    raise StepError(edge.target, error) from None
            self.key_types.note(edge, batch)
        first_edge = output.whole[0].number if output.whole else 0
        is_listed = self._list_publicly and output.public_number is not None
        encode: Encoder = RecordBatch.encode
        if not is_listed:
            encode = output.whole[0].encode if len(output.whole) == 1 else encode_privately
        put = self.writer.put
        entries = put(output.name, batch, first_edge, unencrypted=output.unencrypted, pieces=pieces, encode=encode)
        for entry in entries:
            for outgoing in output.whole:
                number, edge, logs, _ = outgoing
                if edge.link == "partition" and len(logs) > 1:
                    logs = [self._deal(outgoing)]
                for log in logs:
                    self.writer.add_to_manifest(log, number, entry)
            if self._list_publicly and output.public_number is not None:
                self.writer.add_to_manifest(PUBLIC, output.public_number, entry)
        if self._loop is not None:
            for _, edge, logs, _ in output.whole:
                _count(self._loop, edge, batch, entries, 1 if edge.link == "partition" else len(logs))

    def _send_by_key(self, output: _Output, shares: int, edges: list[_OutgoingEdge], batch: RecordBatch) -> None:
        try:
            by_place = edges[0].edge.deals == "by place"
            parts = split_by_place(batch, shares) if by_place else batch.split_by_key(group_owners(shares), shares)
        except RecordError as error:
            raise StepError(edges[0].edge.target, error) from None
        for outgoing in edges:
            self.key_types.note(outgoing.edge, batch)
        for share, part in enumerate(parts):
            if part:
                partition = _partition_name(output.name, share, shares)
                entries = self.writer.put(
                    partition, part, edges[0].number, unencrypted=output.unencrypted, encode=encode_privately
                )
                for entry in entries:
                    for number, _, logs, _ in edges:
                        self.writer.add_to_manifest(logs[share], number, entry)
                if self._loop is not None:
                    for outgoing in edges:
                        _count(self._loop, outgoing.edge, part, entries, 1)

    def _deal(self, outgoing: _OutgoingEdge) -> LogId:
        """Choose the next consumer of a partition edge, round robin. It may pass over crowded ones, unless all are."""
        logs = outgoing.logs
        first = self._next_consumer.get(outgoing.number, self._producer.number - 1) % len(logs)
        if (chosen := logs[first]) in self._crowded and outgoing.edge.any_consumer_will_do:
            chosen = next((log for log in logs[first:] + logs[:first] if log not in self._crowded), chosen)
        self._next_consumer[outgoing.number] = chosen.number  # numbers count from 1, so this is the next one's index
        return chosen


def _count(loop: LoopProgress, edge: Edge, batch: RecordBatch, entries: list[ManifestEntry], readers: int) -> None:
    """Count the objects that were made from a batch, each of which has this many readers on the edge."""
    if type(batch) is not MixedBatch:
        loop.count_objects(edge, batch.tag.time, len(entries) * readers)
        return
    for start, end in pairwise(accumulate((entry.records for entry in entries), initial=0)):
        loop.count_mixed_object(edge, batch.tags[start:end], readers)


def _partition_name(port: str, share: int, shares: int) -> str:
    return f"{port}.{share}.{shares}"


def _is_enough(waiting_records: int, last: RecordBatch) -> bool:
    """Whether so many records, if they are as large as those of the last batch, should wait no longer."""
    return waiting_records >= _WAITING_RECORDS or waiting_records * last.memory_of_record() >= _WAITING_BYTES
