"""The producer's side of its streams."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name, value_of
from iceflow.net.transport.endpoint import Request
from iceflow.store import MemoryStore, Store
from iceflow.stream.producing.content_key_store import ContentKeyStore
from iceflow.stream.producing.layout import PROGRESS, PUBLIC, LogId
from iceflow.stream.producing.log import AcknowledgedLog, Log
from iceflow.stream.producing.object_server import ObjectServer, Rows
from iceflow.stream.producing.pace import FIRST_RECORDS, Pace
from iceflow.stream.producing.writer import Publication
from iceflow.stream.protocol.head import Head
from iceflow.stream.protocol.manifest import Manifest
from iceflow.stream.protocol.run_network import RunNetwork, SyncGroup

_OBSERVED_SECONDS = 10.0  # an observer asks for the head every second; this long after, it counts as gone
_FOR_OBSERVERS = Retain(_OBSERVED_SECONDS, 64 * 2**20)
_PROGRESS_LIMIT_BYTES = 2**16  # only paces reports: progress never waits for room


class StreamLimits(NamedTuple):
    """The terms of the stream to one consumer instance."""

    limit_bytes: int
    prefetch: bool = True
    target_seconds: float | None = None  # its backlog is kept to what the consumer gets through in this time


_CLOSED = StreamLimits(16 * 2**20)  # of a stream that carries moved state, or only waits for its last reports


class Outlet:
    """Serves what a producer has committed, and nothing else, until it is no longer needed.

    `on_change` is called when a backlog shrinks, there is garbage or an observer has come; `on_error` when the store
    proves to be an older copy. If it was `resumed`, each reader is asked where it is before any of its reports counts.
    If it was `observed` when it stopped, it starts as if an observer had just been here.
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
        self.ended = False  # the producer has finished
        self.sent = 0  # records on its public outputs, in all
        self.instances = 1  # of its actor
        self.consumer_logs: dict[InstanceId, AcknowledgedLog] = {}
        self.open_streams: Mapping[InstanceId, StreamLimits] = {}
        self._network = network
        self._producer = producer
        self._store = store
        self._lasts = last_numbers
        self._retain = retain
        self._resumed = resumed
        self._on_change = on_change
        self._on_error = on_error
        self._observed_at = network.clock.now() if observed else -math.inf
        self._rows = Rows(store)
        self._shelf = ObjectServer(network, producer, self._rows)
        self._keys = ContentKeyStore(network, producer, store, self._rows)
        self._expiry = Alarm(network.clock, self._expire)
        self._groups: dict[LogId, SyncGroup] = {}
        self._logs: dict[LogId, Log] = {}
        self._watches: list[Callable[[], None]] = []
        public = network.names.manifests(producer, None)
        self._load(PUBLIC, Log(network, PUBLIC, public, self._first(PUBLIC), self._rows, self._shelf))
        if readers := [member for member in loop_members if member != producer]:
            self._groups[PROGRESS] = network.group(loop_members[0].actor)
            self._load(PROGRESS, self._acknowledged(PROGRESS, network.names.progress(producer), readers))
        for consumer in dict.fromkeys([*streams, *(InstanceId(*log) for log in last_numbers if log.number)]):
            self._add_lane(consumer, streams.get(consumer, _CLOSED))
        self._keys.keep_only(self._shelf.key_ids)
        self._store, self._resumed = MemoryStore(), False  # a lane that is added later has nothing stored
        self.connect(streams)
        network.endpoint.serve(network.names.head(producer), self._on_head)

    def connect(self, streams: Mapping[InstanceId, StreamLimits]) -> None:
        """These are the streams in use from now on. A new one starts at the pace of its siblings."""
        paces = {consumer.actor: log.pace.limit for consumer, log in self.consumer_logs.items() if log.pace is not None}
        self.open_streams = streams
        for consumer, lane in streams.items():
            log = self.consumer_logs.get(consumer) or self._add_lane(consumer, lane)
            log.limit_bytes = lane.limit_bytes
            if log.pace is None and lane.target_seconds is not None:
                log.pace = Pace(lane.target_seconds, paces.get(consumer.actor, FIRST_RECORDS))

    @property
    def observed(self) -> bool:
        """Whether an observer has been here lately."""
        return self._network.clock.now() - self._observed_at < _OBSERVED_SECONDS

    @property
    def wants_public(self) -> bool:
        return self._retain is not None or self.observed

    @property
    def bytes_served(self) -> int:
        return self._shelf.bytes_served + sum(log.served.bytes_served for log in self._logs.values())

    @property
    def garbage_rows(self) -> int:
        return len(self._rows.garbage)

    def take_garbage(self) -> list[bytes]:
        """The store keys that the next commit should delete."""
        garbage, self._rows.garbage = self._rows.garbage, []
        return garbage

    def publish(self, committed: Publication) -> None:
        for key, row in committed.rows.items():
            self._rows.remember(key, row)
        for log, number, content, manifest in committed.entries:
            self._rows.remember(log.key(number), content)
            (self._logs.get(log) or self._add_lane(InstanceId(*log), _CLOSED)).append(content, manifest)
        if committed.keys:  # the writer goes on with the last of these, and never returns to an earlier one
            self._keys.add(committed.keys)
            self._keys.keep_only({committed.keys[-1].id, *self._shelf.key_ids})
        for log in dict.fromkeys(entry[0] for entry in committed.entries):
            self._announce(log)

    def close(self) -> None:
        self._network.endpoint.unserve(self._network.names.head(self._producer))
        self._expiry.cancel()
        self._shelf.close()
        self._keys.close()
        for unwatch in self._watches:
            unwatch()
        for log in self._logs.values():
            log.close()

    def _add_lane(self, consumer: InstanceId, lane: StreamLimits) -> AcknowledgedLog:
        log, prefix = LogId.of(consumer), self._network.names.manifests(self._producer, consumer)
        group = self._groups[log] = self._network.group(consumer.actor, urgent=not lane.prefetch)
        kept = self.consumer_logs[consumer] = self._acknowledged(log, prefix, [consumer], lane.limit_bytes)
        self._load(log, kept)
        # Sync also knows of windows that a reader has not committed.
        self._watches.append(group.watch(prefix, partial(self._on_announced, log, consumer)))
        return kept

    def _first(self, log: LogId) -> int:
        key = next((key for key, _ in self._store.scan(log.prefix)), None)
        return self._lasts.get(log, 0) + 1 if key is None else int.from_bytes(key[-8:])

    def _acknowledged(
        self, log: LogId, prefix: Name, readers: list[InstanceId], limit_bytes: int = _PROGRESS_LIMIT_BYTES
    ) -> AcknowledgedLog:
        return AcknowledgedLog(
            self._network,
            log,
            prefix,
            self._first(log),
            self._rows,
            self._shelf,
            producer=self._producer,
            readers=readers,
            limit_bytes=limit_bytes,
            on_collected=self._on_change,
            on_stale=partial(self._on_stale, log) if self._resumed else None,
        )

    def _load(self, log: LogId, kept: Log) -> None:
        self._logs[log] = kept
        for _, content in self._store.scan(log.prefix):
            kept.append(content, None if log == PROGRESS else Manifest.decode(content))
        self._announce(log)

    def _announce(self, log: LogId) -> None:
        kept = self._logs[log]
        kept.publish()
        if log == PUBLIC:
            self._expiry.within(0)
        elif log in self._groups and kept.last:
            self._groups[log].announce(kept.served.prefix, kept.last)

    def _expire(self) -> None:
        retain = self._retain or _FOR_OBSERVERS
        left = self._logs[PUBLIC].expire(retain.seconds, retain.size_bytes)
        if left is not None and left < math.inf:
            self._expiry.within(max(left, 0.1))
        self._on_change()

    def _on_announced(self, log: LogId, reader: InstanceId, number: int) -> None:
        if number > self._logs[log].last:
            self._on_stale(log, reader, number)

    def _on_stale(self, log: LogId, reader: InstanceId, number: int) -> None:
        entry = "progress entry" if log == PROGRESS else "window"
        self._on_error(
            StoreError(
                f"{reader} was sent a {entry} {number} of {self._producer} that the store of {self._producer} does "
                f"not know: that store is an older copy. Put the current one back, or start afresh"
            )
        )

    def _on_head(self, request: Request) -> None:
        question = value_of(request.name[len(self._network.names.head(self._producer)) :])
        if question.startswith(Head.OBSERVING):
            known, self._observed_at = self.observed, self._network.clock.now()
            if not known:
                self._on_change()
        public = self._logs[PUBLIC]
        streams = {str(consumer): [log.first, log.last] for consumer, log in self.consumer_logs.items()}
        progress = self._logs[PROGRESS].first if PROGRESS in self._logs else 1
        head = Head(
            self._network.names.run, public.first, public.last, self.sent, self.ended, streams, progress, self.instances
        )
        request.reply(self._network.trust.sign(request.name, head.encode()))
