"""Deciding which consumer instances get which records."""

from collections.abc import Callable, Collection
from typing import Any

from iceflow.engine.failure import StepError
from iceflow.model.copying import all_detached
from iceflow.model.errors import RecordError
from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.model.keys import check_keys, group_owners, keys_of, split_by_key
from iceflow.model.splits import SPLITS
from iceflow.model.tags import Tag, Time
from iceflow.model.times import cut, extend, like
from iceflow.stream.layout import PUBLIC, LogId
from iceflow.stream.window import Listing
from iceflow.stream.writer import Writer

_WAITING_RECORDS = 100_000  # full: they are encoded now, and wait for the commit as bytes


class _Output:
    """All edges of one output that take whole batches share one partition; keyed edges of one width share theirs."""

    def __init__(self, public: int | None) -> None:
        self.public = public  # its number among the public outputs
        self.whole: list[tuple[int, Edge, list[LogId]]] = []
        self.keyed: dict[int, list[tuple[int, Edge, list[LogId]]]] = {}
        self.waiting: list[tuple[Tag, list[Any]]] = []
        self.waiting_records = 0
        self.maker = ""  # the step that made the waiting records
        self.shared = False  # the actor may still change them


class Router:
    """Turns what an instance sends into objects, and lists each in the windows of those who are to read it.

    Batches on one edge keep their order. `on_listed` hears of every object, once for each consumer.
    """

    def __init__(
        self, graph: Graph, producer: InstanceId, writer: Writer, on_listed: Callable[[Edge, Time, int], None]
    ) -> None:
        self.sent = 0  # records on the public outputs
        self.publicly = False  # whether public windows are wanted
        self.crowded: Collection[LogId] = ()  # consumers that a partition link should pass over if it can
        self.leaving: dict[LogId, list[str]] = {}  # those who are told its frontier, and the timed outputs of each
        self.writer = writer
        self._producer = producer
        self._on_listed = on_listed
        self._turn: dict[int, int] = {}
        self.rewire(graph)

    def rewire(self, graph: Graph) -> None:
        """Route by this graph from now on. Only when nothing is waiting."""
        producer, writer, spec = self._producer, self.writer, graph.actors[self._producer.actor]
        inside = {spec.name, *(member.name for member in graph.loop_members(spec.name))}
        self.leaving, self._unencrypted = {}, spec.unencrypted or ()
        self._outputs = {
            port: _Output(spec.public.index(port) if port in spec.public else None) for port in spec.outputs
        }
        for number, edge in graph.edges_from(producer.actor).items():
            logs = [LogId.of(c) for c in graph.actors[edge.target].ids if edge.joins(producer.number, c.number)]
            for log in logs if edge.target not in inside else ():
                self.leaving.setdefault(log, []).extend([edge.output] * edge.timed)
            output = self._outputs[edge.output]
            if edge.link == "keyed_partition" and len(logs) > 1:
                output.keyed.setdefault(len(logs), []).append((number, edge, logs))
                for share in range(len(logs)):
                    writer.open(_share(edge.output, share, len(logs)))
            else:
                output.whole.append((number, edge, logs))
                writer.open(edge.output)

    @property
    def waiting_records(self) -> int:
        return sum(output.waiting_records for output in self._outputs.values())

    def send(self, port: str, records: list[Any], tag: Tag, maker: str, shared: bool) -> bool:
        """Return whether the records are kept. Whoever has sent `shared` ones calls `detach` before they may change."""
        if port == SPLITS:
            self._send_split_news(records, tag)
            return False
        output = self._outputs[port]
        if output.public is not None:
            self.sent += len(records)
        if not (output.whole or output.keyed or (self.publicly and output.public is not None)):
            return False
        output.maker, output.shared = maker, shared
        if output.waiting and output.waiting[-1][0] == tag:
            extend(output.waiting[-1][1], records)
        else:
            output.waiting.append((tag, cut(records)))
        output.waiting_records += len(records)
        if output.waiting_records >= _WAITING_RECORDS:
            self._flush(port, output)
        return True

    def detach(self) -> None:
        for output in self._outputs.values():
            if output.shared:
                output.waiting = [(tag, like(records, all_detached(records))) for tag, records in output.waiting]
                output.shared = False

    def flush(self) -> None:
        for port, output in self._outputs.items():
            if output.waiting:
                self._flush(port, output)

    def _flush(self, port: str, output: _Output) -> None:
        waiting, output.waiting, output.waiting_records = output.waiting, [], 0
        public = output.public if self.publicly else None
        try:
            for tag, records in waiting:
                if output.whole or public is not None:
                    self._send_whole(port, output.whole, public, records, tag)
                for shares, edges in output.keyed.items():
                    self._send_keyed(port, shares, edges, records, tag)
        except RecordError as error:
            raise StepError(output.maker, error) from None

    def _send_split_news(self, news: list[Any], tag: Tag) -> None:
        for port, output in self._outputs.items():
            if edges := [way for way in output.whole if way[1].split_news]:
                self._flush(port, output)
                (listing,) = self.writer.put(port, tag, news, shared=len(edges) > 1)
                for number, edge, (log,) in edges:
                    self._list(log, number, edge, listing, tag)

    def _send_whole(
        self, port: str, edges: list[tuple[int, Edge, list[LogId]]], public: int | None, records: list[Any], tag: Tag
    ) -> None:
        readers = pieces = 0
        for _, edge, logs in edges:
            readers += len(logs) if edge.link == "broadcast" else 1
            pieces = max(pieces, len(logs) if edge.link == "partition" else 1)
            if edge.link == "keyed_partition":  # one instance takes every key, but must refuse what several would
                _keyed(edge, lambda: check_keys(keys_of(records)))
        plain = port in self._unencrypted
        for listing in self.writer.put(port, tag, records, shared=readers != 1, public=plain, pieces=pieces or 1):
            for number, edge, logs in edges:
                for log in [self._next_in_turn(number, logs)] if edge.link == "partition" else logs:
                    self._list(log, number, edge, listing, tag)
            if public is not None:
                self.writer.list_for(PUBLIC, public, listing)

    def _send_keyed(
        self, port: str, shares: int, edges: list[tuple[int, Edge, list[LogId]]], records: list[Any], tag: Tag
    ) -> None:
        owners, plain = group_owners(shares), port in self._unencrypted
        for share, part in enumerate(_keyed(edges[0][1], lambda: split_by_key(records, owners, shares))):
            if part:
                for listing in self.writer.put(
                    _share(port, share, shares), tag, part, shared=len(edges) > 1, public=plain
                ):
                    for number, edge, logs in edges:
                        self._list(logs[share], number, edge, listing, tag)

    def _next_in_turn(self, edge: int, logs: list[LogId]) -> LogId:
        turn = self._turn.get(edge, self._producer.number - 1)
        order = logs[turn % len(logs) :] + logs[: turn % len(logs)]
        chosen = next((log for log in order if log not in self.crowded), order[0])
        self._turn[edge] = chosen.number
        return chosen

    def _list(self, log: LogId, number: int, edge: Edge, listing: Listing, tag: Tag) -> None:
        self.writer.list_for(log, number, listing)
        self._on_listed(edge, tag.time, 1)


def _share(port: str, share: int, shares: int) -> str:
    return f"{port}.{share}.{shares}"


def _keyed(edge: Edge, look_at_keys: Callable[[], Any]) -> Any:
    try:
        return look_at_keys()
    except RecordError as error:
        raise StepError(edge.target, error) from None
