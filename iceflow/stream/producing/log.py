"""A producer's logs on the network: serving committed entries, and deleting those that nobody needs any more.

The decisions are made in `iceflow.stream.producing.backlog`. The classes here own the timers and the packets.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

import msgspec

from iceflow.model.errors import OutdatedStore, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name
from iceflow.stream.producing.backlog import AcknowledgedBacklog, Backlog, BacklogEntry
from iceflow.stream.producing.layout import PROGRESS, PUBLIC, LogId, object_keys
from iceflow.stream.producing.object_server import ObjectServer
from iceflow.stream.protocol.log_server import LogServer
from iceflow.stream.protocol.manifest import ENTRY_COST, Manifest, ManifestEntry, chain_hash
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.stream.protocol.sync_group import SyncGroup

B = TypeVar("B", bound=Backlog)

_MOST_WAITING = 64  # callbacks that await a public manifest; when full, the oldest is dropped


class ReaderLink(Protocol):
    """Joins a log to one of its readers. It passes what the reader says to `check_position` and `acknowledge`."""

    @property
    def is_local(self) -> bool:
        """Whether the reader is in this process."""

    def on_published(self) -> None:
        """The log has new entries."""

    def close(self) -> None: ...


class LogOwner(msgspec.Struct):
    """What all the logs of one producer share."""

    network: RunNetwork
    producer: InstanceId
    objects: ObjectServer
    new_link: Callable[["AcknowledgedLog", InstanceId], ReaderLink]
    on_change: Callable[[], None]  # called when entries may have been deleted
    on_error: Callable[[StoreError], None]
    crowded: set[LogId] = set()  # the streams whose backlog is full or behind
    left: set[LogId] = set()  # the streams whose consumer has stopped early


class ProducerLog(LogServer, Generic[B]):
    """Serves the entries in `backlog`, and keeps the objects that they list. A subclass decides when entries go."""

    def __init__(self, owner: LogOwner, log: LogId, prefix: Name, backlog: B) -> None:
        super().__init__(owner.network, prefix, 0)
        self.id = log
        self.producer = owner.producer
        self.backlog = backlog
        self._owner = owner

    def start(self, stored_rows: Iterable[tuple[bytes, bytes]] = (), last: int = 0) -> None:
        """Take up the entries that the store still has, which end with the number `last`, and publish them."""
        for _, content in stored_rows:
            self.append(None if self.id == PROGRESS else Manifest.decode(content))
        self.backlog.first = last + 1 - len(self.backlog)
        self.publish()

    def append(self, manifest: Manifest | None) -> BacklogEntry:
        """Add a committed manifest, or with None a progress update. It is not served before `publish`."""
        added = BacklogEntry(manifest.cost_bytes if manifest else ENTRY_COST, self.network.clock.now())
        for entry in manifest.objects if manifest else ():
            added.records += entry.records
            added.objects.append(self._owner.objects.keep(entry))
            if entry.inline is None:
                added.separate.append(entry)
        self.backlog.add(added)
        return added

    def publish(self) -> None:
        self.advance(self.backlog.last)

    def content(self, number: int) -> bytes | None:
        if number < self.backlog.first:
            return None
        return self.backlog[number].content or self._owner.objects.rows.get(self.id.key(number))

    def payload(self, entry: ManifestEntry) -> bytes:
        """Return the whole of an object that one of the backlog's manifests lists."""
        rows = self._owner.objects.rows
        return b"".join([rows.get(key) or b"" for key in object_keys(entry.partition, entry.number, entry.segments)])

    def _delete(self, number: int, entry: BacklogEntry) -> None:
        self._owner.objects.rows.discard(self.id.key(number))
        for key in entry.objects:
            self._owner.objects.release(key)


class PublicLog(ProducerLog[Backlog]):
    """The manifests for observers. Nobody acknowledges them, so they expire by age and size, as in a Kafka topic."""

    def __init__(self, owner: LogOwner, retain: Retain) -> None:
        super().__init__(owner, PUBLIC, owner.network.names.manifests(owner.producer, None), Backlog())
        self._retain = retain
        self._expiry = Alarm(owner.network.clock, self._expire)
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque(maxlen=_MOST_WAITING)

    def publish(self) -> None:
        super().publish()
        self._expiry.within(0)
        for _ in range(len(self._waiting)):
            self.when_published(*self._waiting.popleft())

    def when_published(self, number: int, callback: Callable[[], None]) -> None:
        """Call back once this manifest can be seen. The caller must allow for never being called."""
        if number <= self.last:
            callback()
        else:
            self._waiting.append((number, callback))

    def first_since(self, time: int) -> tuple[int, Manifest] | None:
        """Return the oldest kept manifest that was committed at this time or later, with its number."""

        def manifest(number: int) -> Manifest:
            return Manifest.decode(self.content(number) or b"")

        numbers = range(self.backlog.first, self.last + 1)
        at = bisect_left(numbers, time, key=lambda number: manifest(number).committed)
        return (numbers[at], manifest(numbers[at])) if at < len(numbers) else None

    def close(self) -> None:
        super().close()
        self._expiry.cancel()

    def _expire(self) -> None:
        now = self.network.clock.now()
        while (seconds := self.backlog.seconds_to_expiry(now, self._retain)) <= 0:
            self._delete(*self.backlog.remove_first())
        if seconds < math.inf:
            self._expiry.within(max(seconds, 0.1))
        self._owner.on_change()


class AcknowledgedLog(ProducerLog[AcknowledgedBacklog]):
    """A log that announces its entries in a sync group, and deletes them only when they are acknowledged."""

    def __init__(
        self, owner: LogOwner, log: LogId, prefix: Name, backlog: AcknowledgedBacklog, group: SyncGroup
    ) -> None:
        super().__init__(owner, log, prefix, backlog)
        self.links: list[ReaderLink] = []
        self._group = group
        self._unwatch: Callable[[], None] = lambda: None

    def start(self, stored_rows: Iterable[tuple[bytes, bytes]] = (), last: int = 0) -> None:
        super().start(stored_rows, last)
        if self.id != PROGRESS:
            self._unwatch = self._group.watch(self.prefix, self._on_announced)

    def connect(self) -> None:
        """Link the log to its readers, who may acknowledge at once. Call it when all other logs have started."""
        self.links = [self._owner.new_link(self, reader) for reader in self.backlog.acknowledged]

    def publish(self) -> None:
        super().publish()
        for link in self.links:
            link.on_published()
        if self.last:
            self._group.announce(self.prefix, self.last)

    def check_position(self, reader: InstanceId, number: int, chain: bytes) -> bool:
        """Return whether the log has written the entry that a reader has last read, and fail the producer if not.

        The store is then an older copy, which would give the same names other contents. `chain` may be empty.
        """
        can_compare = bool(chain) and number >= self.backlog.first
        if number > self.last or (can_compare and chain_hash(self.content(number) or b"") != chain):
            self._fail_as_older_copy(reader, number)
            return False
        return True

    def acknowledge(self, reader: InstanceId, number: int) -> None:
        for removed in self.backlog.acknowledge(reader, number):
            self._delete(*removed)
        self.update_crowded()
        self._owner.on_change()

    def note_left(self, reader: InstanceId) -> None:
        """Note that a reader wants no more entries. Its link acknowledges each as soon as it is published."""
        self.backlog.left.add(reader)
        if self.id != PROGRESS:
            self._owner.left.add(self.id)

    def update_crowded(self) -> None:
        if self.id != PROGRESS and (self.backlog.full or self.backlog.behind) and not self.backlog.left:
            self._owner.crowded.add(self.id)
        else:
            self._owner.crowded.discard(self.id)

    def close(self) -> None:
        super().close()
        self._unwatch()
        for link in self.links:
            link.close()

    def _on_announced(self, number: int) -> None:
        """The sync group also knows of manifests that were published, and that the consumer has not committed yet."""
        if number > self.last:
            self._fail_as_older_copy(InstanceId(*self.id), number)

    def _fail_as_older_copy(self, reader: InstanceId, number: int) -> None:
        entry, producer = "progress entry" if self.id == PROGRESS else "manifest", self._owner.producer
        message = (
            f"{reader} was sent a {entry} {number} of {producer} that the store of {producer} does not know: that "
            f"store is an older copy. Put the current one back, or start afresh"
        )
        self._owner.on_error(OutdatedStore(message))
