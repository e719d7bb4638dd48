"""The outlet: all that one producer serves. It holds the producer's logs and objects, and answers for its head."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.net.packets.name import value_of
from iceflow.net.transport.endpoint import Request
from iceflow.store import Store
from iceflow.stream.producing.backlog import AcknowledgedBacklog
from iceflow.stream.producing.layout import PROGRESS, PUBLIC, LogId
from iceflow.stream.producing.log import AcknowledgedLog, LogOwner, ProducerLog, PublicLog, ReaderLink
from iceflow.stream.producing.object_server import ObjectServer
from iceflow.stream.producing.writer import Publication
from iceflow.stream.protocol.head import OBSERVING, Head, LogRange, StartingPoint, time_asked_for
from iceflow.stream.protocol.manifest import FIRST_RECORDS, Manifest
from iceflow.stream.protocol.run_network import RunNetwork

_WORTH_SHARING_BYTES = 1024  # a smaller object costs little more to copy to each reader than to ask for by name
_OBSERVED_SECONDS = 10.0  # an observer that has not asked for the head for this long counts as gone
_RETAIN_FOR_OBSERVERS = Retain(_OBSERVED_SECONDS, 64 * 2**20)  # for an actor that has no `retain`


class StreamLimits(NamedTuple):
    """How the stream to one consumer instance is bounded."""

    limit_bytes: int
    prefetch: bool = True  # if not, the consumer learns of manifests only by sync
    paced: bool = False  # the consumer grants credit in records


# For a stream that is not open for records: it carries state in a rescale, or awaits its last acknowledgements.
_CLOSED_STREAM = StreamLimits(16 * 2**20)


class Outlet:
    """Serves what a producer has committed, and nothing else, until nobody needs it any more.

    `last_numbers` gives the last entry of each log in the store. `on_change` is called when a backlog shrinks, when
    there is garbage, and when an observer arrives. `on_error` is called if the store proves to be an older copy.

    `new_link` joins a log to one of its readers. `observed` says that the producer had an observer when it stopped, so
    it starts as if that observer had just asked for its head.
    """

    def __init__(
        self,
        network: RunNetwork,
        producer: InstanceId,
        store: Store,
        last_numbers: Mapping[LogId, int],
        *,
        streams: Mapping[InstanceId, StreamLimits],
        new_link: Callable[[AcknowledgedLog, InstanceId], ReaderLink],
        on_change: Callable[[], None],
        on_error: Callable[[StoreError], None],
        loop_members: Sequence[InstanceId] = (),
        retain: Retain | None = None,
        indexed: bool = False,
        observed: bool = False,
    ) -> None:
        # The producer keeps these four up to date, for its head.
        self.ended = False
        self.sent = 0
        self.sent_at = 0  # see `SavedWriter`
        self.instances = 1
        self.backlogs: dict[InstanceId, AcknowledgedBacklog] = {}  # of every stream, open or closed, by its consumer
        self.retains = retain is not None or indexed  # its output is listed in the public log, even if unobserved
        self._network = network
        self._observed_at = network.clock.now() if observed else -math.inf
        self._objects = ObjectServer(network, producer, store)
        self._owner = owner = LogOwner(network, producer, self._objects, new_link, on_change, on_error)
        self.crowded = owner.crowded  # the consumers that should get no more for now
        self.left = owner.left  # those that have stopped early
        self.garbage = self._objects.rows.garbage
        self._streams: dict[LogId, AcknowledgedLog] = {}
        self.public = PublicLog(owner, retain or _RETAIN_FOR_OBSERVERS)
        self._logs: dict[LogId, ProducerLog[Any]] = {PUBLIC: self.public}
        if readers := [member for member in loop_members if member != producer]:
            backlog, group = AcknowledgedBacklog(readers, 0), network.group(loop_members[0].actor)
            self._logs[PROGRESS] = AcknowledgedLog(owner, PROGRESS, network.names.progress(producer), backlog, group)
        for consumer in dict.fromkeys([*streams, *(InstanceId(*log) for log in last_numbers if log.number)]):
            self._add_stream(consumer, streams.get(consumer, _CLOSED_STREAM))
        for log in self._logs.values():
            log.start(store.scan(log.id.prefix), last_numbers.get(log.id, 0))
        self._objects.update_keys([])
        self.connect(streams)
        for log in self._logs.values():
            if isinstance(log, AcknowledgedLog):
                log.connect()
        network.endpoint.serve(network.names.head(producer), self._on_head)

    def connect(self, streams: Mapping[InstanceId, StreamLimits]) -> None:
        """Make these the open streams. A new stream starts with the credit of another one to the same actor."""
        credits = {c.actor: backlog.credit for c, backlog in self.backlogs.items() if backlog.credit < math.inf}
        self.open_streams = streams
        for consumer, limits in streams.items():
            log = self._stream(LogId.of(consumer), limits)
            log.backlog.limit_bytes = limits.limit_bytes
            self._network.group(consumer.actor, urgent=not limits.prefetch)
            if limits.paced and log.backlog.credit == math.inf:
                log.backlog.credit = credits.get(consumer.actor, FIRST_RECORDS)
            log.update_crowded()

    @property
    def observed(self) -> bool:
        """Whether an observer has asked for the head lately."""
        return self._network.clock.now() - self._observed_at < _OBSERVED_SECONDS

    @property
    def bytes_served(self) -> int:
        return self._objects.bytes_served + sum(log.bytes_served for log in self._logs.values())

    @property
    def is_drained(self) -> bool:
        """Whether it holds nothing for any instance, not even rows that are yet to be deleted."""
        return not self.garbage and not any(len(log.backlog) for log in self._logs.values() if log is not self.public)

    def unacknowledged(self, consumer: InstanceId) -> Iterator[tuple[int, Manifest]]:
        """Yield the manifests in one stream's backlog, with their numbers."""
        log = self._streams[LogId.of(consumer)]
        for number in range(log.backlog.first, log.last + 1):
            yield number, Manifest.decode(log.content(number) or b"")

    def take_garbage(self) -> list[bytes]:
        """Return the store keys that the next commit should delete."""
        garbage = self.garbage.copy()
        self.garbage.clear()
        return garbage

    def reserve(self, written: Publication) -> dict[AcknowledgedBacklog, int]:
        """Count a commit's output against the streams' limits, and return how many records each stream gets.

        Call it when the commit has been written, since the next turn may begin before it is published.
        """
        added: dict[AcknowledgedBacklog, int] = {}
        for log_id, _, _, manifest in written.entries:
            if manifest is not None and log_id != PUBLIC:
                log, records = self._stream(log_id), manifest.records
                log.backlog.reserved_bytes += manifest.cost_bytes
                log.backlog.reserved_records += records
                log.update_crowded()
                if not log.backlog.left:
                    added[log.backlog] = added.get(log.backlog, 0) + records
        return added

    def publish(self, committed: Publication) -> None:
        """Start serving the output of a commit, which must have been reserved and be durable."""
        rows, entries = self._objects.rows, committed.entries
        shared = self._shared_objects(committed) if len(entries) > 1 else ()
        for key, row in committed.rows.items():
            rows.remember(key, row)
        grown = {}
        for log_id, _, content, manifest in entries:
            log = grown[log_id] = self._logs[log_id]
            added = log.append(manifest)
            if log_id not in self.crowded and log_id != PUBLIC:
                added.content = content
            added.shared = bool(shared) and any(key in shared for key in added.objects)
            if log_id in self._streams:
                log.backlog.reserved_bytes -= added.cost_bytes
                log.backlog.reserved_records -= added.records
        if committed.keys:
            self._objects.update_keys(committed.keys)
        for log in grown.values():
            log.publish()

    def close(self) -> None:
        self._network.endpoint.unserve(self._network.names.head(self._owner.producer))
        self._objects.close()
        for log in self._logs.values():
            log.close()

    def _shared_objects(self, committed: Publication) -> set[tuple[int, int]]:
        """Return the objects that are worth sharing, and that several readers outside this process will want."""
        readers = Counter(
            (entry.partition, entry.number)
            for log_id, _, _, manifest in committed.entries
            if manifest is not None and (log_id == PUBLIC or not self._streams[log_id].links[0].is_local)
            for entry in manifest.objects
            if entry.raw_bytes > _WORTH_SHARING_BYTES
        )
        return {key for key, count in readers.items() if count > 1}

    def _stream(self, log_id: LogId, limits: StreamLimits = _CLOSED_STREAM) -> AcknowledgedLog:
        """Return the log of a stream, which is started if it is new."""
        if (log := self._streams.get(log_id)) is None:
            log = self._add_stream(InstanceId(*log_id), limits)
            log.start()
            log.connect()
        return log

    def _add_stream(self, consumer: InstanceId, limits: StreamLimits) -> AcknowledgedLog:
        group = self._network.group(consumer.actor)
        log_id, prefix = LogId.of(consumer), self._network.names.manifests(self._owner.producer, consumer)
        backlog = self.backlogs[consumer] = AcknowledgedBacklog([consumer], limits.limit_bytes)
        log = self._logs[log_id] = self._streams[log_id] = AcknowledgedLog(self._owner, log_id, prefix, backlog, group)
        return log

    def _on_head(self, request: Request) -> None:
        names = self._network.names
        question = value_of(request.name[len(names.head(self._owner.producer)) :])
        if question.startswith(OBSERVING):
            was_observed, self._observed_at = self.observed, self._network.clock.now()
            if not was_observed:
                self._owner.on_change()
        public = self.public.backlog
        consumers = {str(c): LogRange(backlog.first, backlog.last) for c, backlog in self.backlogs.items()}
        progress = self._logs[PROGRESS].backlog.first if PROGRESS in self._logs else 1
        head = Head(names.run, public.first, public.last, self.sent, self.ended, consumers, progress, self.instances)
        head.clock = int(self._network.clock.wall() * 1e6)
        if (since := time_asked_for(question)) is not None:
            head.start = self._starting_point(since)
        request.reply(self._network.trust.sign(request.name, head.encode()))

    def _starting_point(self, since: int) -> StartingPoint:
        if (found := self.public.first_since(since)) is None:
            return StartingPoint(self.public.last + 1, self.sent, self.sent_at < since)
        number, manifest = found
        return StartingPoint(number, manifest.offset or 0, manifest.earlier < since)
