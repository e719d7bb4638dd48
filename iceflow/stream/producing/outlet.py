"""The outlet: all that one producer serves. It holds the producer's logs and objects, and answers for its head."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.net.packets.name import value_of
from iceflow.net.transport.endpoint import Request
from iceflow.store import Store
from iceflow.stream.producing.backlog import AcknowledgedBacklog
from iceflow.stream.producing.layout import PROGRESS, PUBLIC, LogId
from iceflow.stream.producing.log import AcknowledgedLog, LogOwner, ProducerLog, PublicLog
from iceflow.stream.producing.object_server import ObjectServer
from iceflow.stream.producing.pace import FIRST_RECORDS, Pace
from iceflow.stream.producing.writer import Publication
from iceflow.stream.protocol.head import OBSERVING, Head, LogRange
from iceflow.stream.protocol.run_network import RunNetwork

_OBSERVED_SECONDS = 10.0  # an observer that has not asked for the head for this long counts as gone
_RETAIN_FOR_OBSERVERS = Retain(_OBSERVED_SECONDS, 64 * 2**20)  # for an actor that has no `retain`
_PROGRESS_LIMIT_BYTES = 2**16  # only decides when acknowledgements are asked for: progress never waits for room


class StreamLimits(NamedTuple):
    """How the stream to one consumer instance is bounded."""

    limit_bytes: int
    prefetch: bool = True  # whether the consumer keeps Interests waiting for the next manifests
    target_seconds: float | None = None  # if set, the backlog is also kept to this much work for the consumer


# For a stream that is not open for records: it carries state in a rescale, or awaits its last acknowledgements.
_CLOSED_STREAM = StreamLimits(16 * 2**20)


class Outlet:
    """Serves what a producer has committed, and nothing else, until nobody needs it any more.

    `last_numbers` gives the last entry of each log in the store. `on_change` is called when a backlog shrinks, when
    there is garbage, and when an observer arrives. `on_error` is called if the store proves to be an older copy.

    `resumed` says that the store is from an earlier process: see `AcknowledgedLog`. `observed` says that the producer
    had an observer when it stopped, so it starts as if that observer had just asked for its head.
    """

    def __init__(
        self,
        network: RunNetwork,
        producer: InstanceId,
        store: Store,
        last_numbers: Mapping[LogId, int],
        *,
        streams: Mapping[InstanceId, StreamLimits],
        on_change: Callable[[], None],
        on_error: Callable[[StoreError], None],
        loop_members: Sequence[InstanceId] = (),
        retain: Retain | None = None,
        resumed: bool = False,
        observed: bool = False,
    ) -> None:
        # The producer keeps these three up to date, for its head.
        self.ended = False
        self.sent = 0
        self.instances = 1
        self.backlogs: dict[InstanceId, AcknowledgedBacklog] = {}  # of every stream, open or closed, by its consumer
        self._network = network
        self._retain = retain
        self._observed_at = network.clock.now() if observed else -math.inf
        self._objects = ObjectServer(network, producer, store)
        self._owner = owner = LogOwner(network, producer, self._objects, on_change, on_error)
        self._logs: dict[LogId, ProducerLog[Any]] = {PUBLIC: PublicLog(owner, retain or _RETAIN_FOR_OBSERVERS)}
        if readers := [member for member in loop_members if member != producer]:
            backlog, group = AcknowledgedBacklog(readers, _PROGRESS_LIMIT_BYTES), network.group(loop_members[0].actor)
            prefix = network.names.progress(producer)
            self._logs[PROGRESS] = AcknowledgedLog(owner, PROGRESS, prefix, backlog, group, resumed)
        for consumer in dict.fromkeys([*streams, *(InstanceId(*log) for log in last_numbers if log.number)]):
            self._add_stream(consumer, streams.get(consumer, _CLOSED_STREAM), resumed=resumed)
        for log in self._logs.values():
            log.start(store.scan(log.id.prefix), last_numbers.get(log.id, 0))
        self._objects.update_keys([])
        self.connect(streams)
        network.endpoint.serve(network.names.head(producer), self._on_head)

    def connect(self, streams: Mapping[InstanceId, StreamLimits]) -> None:
        """Make these the open streams. A new stream starts at the pace of another one to the same actor."""
        paces = {c.actor: backlog.pace.limit for c, backlog in self.backlogs.items() if backlog.pace is not None}
        self.open_streams = streams
        for consumer, limits in streams.items():
            if consumer not in self.backlogs:
                self._add_stream(consumer, limits).start()
            backlog = self.backlogs[consumer]
            backlog.limit_bytes = limits.limit_bytes
            if backlog.pace is None and limits.target_seconds is not None:
                backlog.pace = Pace(limits.target_seconds, paces.get(consumer.actor, FIRST_RECORDS))

    @property
    def observed(self) -> bool:
        """Whether an observer has asked for the head lately."""
        return self._network.clock.now() - self._observed_at < _OBSERVED_SECONDS

    @property
    def wants_public(self) -> bool:
        """Whether the next commit should list its output in the public log too."""
        return self._retain is not None or self.observed

    @property
    def bytes_served(self) -> int:
        return self._objects.bytes_served + sum(log.bytes_served for log in self._logs.values())

    @property
    def garbage_rows(self) -> int:
        return len(self._objects.rows.garbage)

    def take_garbage(self) -> list[bytes]:
        """Return the store keys that the next commit should delete."""
        garbage, self._objects.rows.garbage = self._objects.rows.garbage, []
        return garbage

    def publish(self, committed: Publication) -> None:
        """Start serving the output of a commit, which must have been stored."""
        for key, row in committed.rows.items():
            self._objects.rows.remember(key, row)
        for log, number, content, manifest in committed.entries:
            self._objects.rows.remember(log.key(number), content)
            if log not in self._logs:
                self._add_stream(InstanceId(*log), _CLOSED_STREAM).start()
            self._logs[log].append(content, manifest)
        if committed.keys:
            self._objects.update_keys(committed.keys)
        for log in dict.fromkeys(entry[0] for entry in committed.entries):
            self._logs[log].publish()

    def close(self) -> None:
        self._network.endpoint.unserve(self._network.names.head(self._owner.producer))
        self._objects.close()
        for log in self._logs.values():
            log.close()

    def _add_stream(self, consumer: InstanceId, limits: StreamLimits, *, resumed: bool = False) -> AcknowledgedLog:
        group = self._network.group(consumer.actor, urgent=not limits.prefetch)
        log_id, prefix = LogId.of(consumer), self._network.names.manifests(self._owner.producer, consumer)
        backlog = self.backlogs[consumer] = AcknowledgedBacklog([consumer], limits.limit_bytes)
        log = self._logs[log_id] = AcknowledgedLog(self._owner, log_id, prefix, backlog, group, resumed)
        return log

    def _on_head(self, request: Request) -> None:
        names = self._network.names
        if value_of(request.name[len(names.head(self._owner.producer)) :]).startswith(OBSERVING):
            was_observed, self._observed_at = self.observed, self._network.clock.now()
            if not was_observed:
                self._owner.on_change()
        public = self._logs[PUBLIC].backlog
        consumers = {str(c): LogRange(backlog.first, backlog.last) for c, backlog in self.backlogs.items()}
        progress = self._logs[PROGRESS].backlog.first if PROGRESS in self._logs else 1
        head = Head(names.run, public.first, public.last, self.sent, self.ended, consumers, progress, self.instances)
        request.reply(self._network.trust.sign(request.name, head.encode()))
