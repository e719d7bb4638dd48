"""A producer's logs: served until every reader has reported, then collected."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from iceflow.codec.messages import read_message
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, digits, generic
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer
from iceflow.stream.producing.layout import PROGRESS, LogId
from iceflow.stream.producing.object_server import ObjectServer, Rows
from iceflow.stream.producing.pace import Pace
from iceflow.stream.protocol.log_server import WHERE, LogServer
from iceflow.stream.protocol.manifest import Manifest, chain_hash
from iceflow.stream.protocol.names import LogKind
from iceflow.stream.protocol.run_network import RunNetwork

_SILENT_SECONDS = 2.0  # a reader that is up asks for a window, or reports, more often
_STARTING_SECONDS = 5.0  # and one that has not been heard of yet may still be starting
_ACKNOWLEDGEMENT_INTERVAL = 0.1  # while the backlog is small, one report covers all the entries of this many seconds
_PROMPT_SECONDS = 0.5  # twice what was reported within this time is still reported before the reader seems silent


class _Entry(NamedTuple):
    cost: int
    objects: list[tuple[int, int]]
    added_at: float
    records: int
    under_way: int  # the records of the backlog when it was added, its own included
    spread: float  # the seconds in which those were added


class Log:
    """The entries `first` to `last`, all committed. Earlier ones were collected; `first` is `last + 1` if all were."""

    def __init__(
        self, network: RunNetwork, log: LogId, prefix: Name, first: int, rows: Rows, shelf: ObjectServer
    ) -> None:
        self.first = first
        self.backlog_bytes = self.backlog_records = 0
        self.records = 0  # in all that was appended
        self.served = LogServer(network, prefix, first - 1, self._content)
        self._network = network
        self._id = log
        self._rows = rows
        self._shelf = shelf
        self._entries: deque[_Entry] = deque()

    @property
    def last(self) -> int:
        return self.first + len(self._entries) - 1

    def append(self, content: bytes, manifest: Manifest | None) -> None:
        objects = [self._shelf.keep(listing) for listing in manifest.objects] if manifest else []
        cost, records = (manifest.cost, manifest.records) if manifest else (len(content), 0)
        self.records += records
        self.backlog_bytes += cost
        self.backlog_records += records
        now = self._network.clock.now()
        spread = now - self._entries[0].added_at if self._entries else 0.0
        self._entries.append(_Entry(cost, objects, now, records, self.backlog_records, spread))

    def publish(self) -> None:
        self.served.advance(self.last)

    def collect(self, through: int) -> None:
        while self.first <= through:
            entry = self._entries.popleft()
            self._rows.discard(self._id.key(self.first))
            self.first += 1
            self.backlog_bytes -= entry.cost
            self.backlog_records -= entry.records
            for key in entry.objects:
                self._shelf.release(key)

    def expire(self, seconds: float, size_bytes: float) -> float | None:
        """Collect what is older, or more, than given. Returns the seconds until the next entry is too old."""
        now = self._network.clock.now()
        while self._entries:
            left = self._entries[0].added_at + seconds - now
            if left > 0 and (self.backlog_bytes <= size_bytes or len(self._entries) == 1):
                return left
            self.collect(self.first)
        return None

    def close(self) -> None:
        self.served.close()

    def _content(self, number: int) -> bytes | None:
        return self._rows.get(self._id.key(number)) if number >= self.first else None


class AcknowledgedLog(Log):
    """A log whose entries stay until each of its readers has reported them. Only a signed report counts.

    With `on_stale`, for a store that was loaded, each reader is first asked where it is. If it has read what this log
    does not hold, the store is an older copy, and would give the same names other contents.
    """

    def __init__(
        self,
        network: RunNetwork,
        log: LogId,
        prefix: Name,
        first: int,
        rows: Rows,
        shelf: ObjectServer,
        *,
        producer: InstanceId,
        readers: Sequence[InstanceId],
        limit_bytes: int,
        on_collected: Callable[[], None],
        on_stale: Callable[[InstanceId, int], None] | None = None,
    ) -> None:
        super().__init__(network, log, prefix, first, rows, shelf)
        self.limit_bytes = limit_bytes
        self.pace: Pace | None = None
        self.asking: dict[InstanceId, PacketFetcher] = {}
        self._producer = producer
        self._quarters = 1  # of the limit, that the next report is to free
        self._acknowledged_at = -math.inf
        self._round_trip = math.inf  # the least so far: a question may have been lost, or met a stalled node
        self._acknowledged = dict.fromkeys(readers, first - 1)
        self._on_collected = on_collected
        self._on_stale = on_stale
        self._unchecked = set(readers if on_stale else ())
        self._alarm = Alarm(network.clock, self._ask)
        self._closed = False
        for reader in readers:
            network.when_placed(reader, self._plan)

    @property
    def full(self) -> bool:
        return self.backlog_bytes >= self.limit_bytes

    @property
    def behind(self) -> bool:
        """Whether the backlog is more than its reader gets through in the target time."""
        return self.pace is not None and self.backlog_records >= self.pace.limit

    @property
    def silent(self) -> bool:
        """Whether its reader seems to be down."""
        oldest = self._entries[0].added_at if self._entries else math.inf
        asked_at, now = self.served.asked_at, self._network.clock.now()
        return now - oldest > _STARTING_SECONDS if asked_at is None else now - max(oldest, asked_at) > _SILENT_SECONDS

    def _quarter(self, size_bytes: int, records: int) -> bool:
        return 4 * size_bytes >= self.limit_bytes or (self.pace is not None and 4 * records >= self.pace.limit)

    def publish(self) -> None:
        super().publish()
        self._plan()

    def close(self) -> None:
        super().close()
        self._closed = True
        self._alarm.cancel()
        for ask in self.asking.values():
            ask.cancel()

    def _plan(self) -> None:
        if (self._entries or self._unchecked) and len(self.asking) < len(self._acknowledged) and not self._closed:
            urgent = self._unchecked or self._quarter(self.backlog_bytes, self.backlog_records)
            self._alarm.within(0 if urgent else _ACKNOWLEDGEMENT_INTERVAL)

    def _ask(self) -> None:
        """Ask for the report that frees a quarter of the limit, so that room comes back before the reader runs dry."""
        now = self._network.clock.now()
        for reader, acknowledged in self._acknowledged.items():
            if reader in self.asking or reader not in self._network.hosts:
                continue
            if reader in self._unchecked:
                self._ask_where(reader, partial(self._on_position, reader))
            elif self.pace is not None and self.pace.should_ask(now):
                self._ask_where(reader, partial(self._on_timing, reader, now))
            elif acknowledged < self.last:
                target, size_bytes, records = acknowledged, 0, 0
                while target < self.last and not self._quarter(size_bytes, records // self._quarters):
                    target += 1
                    entry = self._entries[target - self.first]
                    size_bytes, records = size_bytes + entry.cost, records + entry.records
                self._ask_reader(reader, digits(target), partial(self._on_acknowledgement, reader, target, now))

    def _ask_where(self, reader: InstanceId, on_data: Callable[[Data, Signer], None]) -> None:
        """Unlike a report, it is answered at once, and by no cache."""
        self._ask_reader(reader, generic(WHERE + self._network.endpoint.random.randbytes(8).hex().encode()), on_data)

    def _ask_reader(self, reader: InstanceId, what: Name, on_data: Callable[[Data, Signer], None]) -> None:
        kind: LogKind = "progress" if self._id == PROGRESS else "window"
        name = self._network.names.acknowledgements(reader, self._producer, kind) + what
        self.asking[reader] = self._network.ask(reader, name, on_data, long_poll=True)

    def _on_position(self, reader: InstanceId, data: Data, signer: Signer) -> None:
        position = read_message(data.content, number=int, chain=bytes)
        number, theirs = position["number"], position["chain"]
        if number > self.last or (
            theirs and number >= self.first and chain_hash(self._content(number) or b"") != theirs
        ):
            assert self._on_stale is not None
            self._on_stale(reader, number)
            return
        del self.asking[reader]
        self._unchecked.remove(reader)
        self._plan()

    def _on_timing(self, reader: InstanceId, asked_at: float, data: Data, signer: Signer) -> None:
        turn_ms, now = read_message(data.content, turn_ms=int)["turn_ms"], self._network.clock.now()
        del self.asking[reader]
        self._round_trip = min(self._round_trip, now - asked_at)
        if self.pace is not None:
            self.pace.told(now, self._round_trip, turn_ms / 1000)
        self._plan()

    def _on_acknowledgement(self, reader: InstanceId, number: int, asked_at: float, data: Data, signer: Signer) -> None:
        del self.asking[reader]
        self._acknowledged[reader] = number
        entry, now = self._entries[number - self.first], self._network.clock.now()
        self.served.asked_at, self._round_trip = now, min(self._round_trip, now - asked_at)
        before = self.backlog_records
        self.collect(min(self._acknowledged.values()))
        if self.pace is not None and entry.under_way:
            # Some of the backlog had been committed already, unreported, but none before it was added.
            seconds = max(now - entry.added_at, entry.spread)
            self.pace.acknowledged(now, before - self.backlog_records, entry.under_way, seconds)
        # A backlog far over the limit, as after a cut, may have been read long ago: go through it in doubling steps.
        self._quarters = 2 * self._quarters if self.behind and now - self._acknowledged_at < _PROMPT_SECONDS else 1
        self._acknowledged_at = now
        self._plan()
        self._on_collected()
