"""A producer's logs: served until every reader has reported, then collected."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.model.messages import read_message
from iceflow.net.ask import Ask
from iceflow.net.clock import Alarm
from iceflow.net.name import Name, digits, generic
from iceflow.net.packet import Data
from iceflow.net.signing import Signer
from iceflow.stream.layout import PROGRESS, LogId
from iceflow.stream.names import LogKind
from iceflow.stream.numbered import WHERE, Numbered
from iceflow.stream.shelf import Rows, Shelf
from iceflow.stream.site import Site
from iceflow.stream.window import Window, chain

_REPORT_INTERVAL = 0.1  # while the backlog is small, one report covers all the entries of this many seconds


class _Entry(NamedTuple):
    cost: int
    objects: list[tuple[int, int]]
    added_at: float


class Log:
    """The entries `first` to `last`, all committed. Earlier ones were collected; `first` is `last + 1` if all were."""

    def __init__(self, site: Site, log: LogId, prefix: Name, first: int, rows: Rows, shelf: Shelf) -> None:
        self.first = first
        self.backlog_bytes = 0
        self.served = Numbered(site, prefix, first - 1, self._content)
        self._site = site
        self._id = log
        self._rows = rows
        self._shelf = shelf
        self._entries: deque[_Entry] = deque()

    @property
    def last(self) -> int:
        return self.first + len(self._entries) - 1

    def append(self, content: bytes, window: Window | None) -> None:
        objects = [self._shelf.keep(listing) for listing in window.objects] if window else []
        self._entries.append(_Entry(window.cost if window else len(content), objects, self._site.clock.now()))
        self.backlog_bytes += self._entries[-1].cost

    def publish(self) -> None:
        self.served.advance(self.last)

    def collect(self, through: int) -> None:
        while self.first <= through:
            entry = self._entries.popleft()
            self._rows.discard(self._id.key(self.first))
            self.first += 1
            self.backlog_bytes -= entry.cost
            for key in entry.objects:
                self._shelf.release(key)

    def expire(self, seconds: float, size_bytes: float) -> float | None:
        """Collect what is older, or more, than given. Returns the seconds until the next entry is too old."""
        now = self._site.clock.now()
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


class ReportedLog(Log):
    """A log whose entries stay until each of its readers has reported them. Only a signed report counts.

    With `on_stale`, for a store that was loaded, each reader is first asked where it is. If it has read what this log
    does not hold, the store is an older copy, and would give the same names other contents.
    """

    def __init__(
        self,
        site: Site,
        log: LogId,
        prefix: Name,
        first: int,
        rows: Rows,
        shelf: Shelf,
        *,
        producer: InstanceId,
        readers: Sequence[InstanceId],
        limit_bytes: int,
        on_collected: Callable[[], None],
        on_stale: Callable[[InstanceId, int], None] | None = None,
    ) -> None:
        super().__init__(site, log, prefix, first, rows, shelf)
        self.limit_bytes = limit_bytes
        self.asking: dict[InstanceId, Ask] = {}
        self._producer = producer
        self._reported = dict.fromkeys(readers, first - 1)
        self._on_collected = on_collected
        self._on_stale = on_stale
        self._unchecked = set(readers if on_stale else ())
        self._alarm = Alarm(site.clock, self._ask)
        self._closed = False
        for reader in readers:
            site.when_placed(reader, self._plan)

    @property
    def full(self) -> bool:
        return self.backlog_bytes >= self.limit_bytes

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
        if (self._entries or self._unchecked) and len(self.asking) < len(self._reported) and not self._closed:
            urgent = self._unchecked or 4 * self.backlog_bytes >= self.limit_bytes
            self._alarm.within(0 if urgent else _REPORT_INTERVAL)

    def _ask(self) -> None:
        """Ask for the report that frees a quarter of the limit, so that room comes back before the reader runs dry."""
        for reader, reported in self._reported.items():
            if reader in self.asking or reader not in self._site.hosts:
                continue
            if reader in self._unchecked:
                question = WHERE + self._site.endpoint.random.randbytes(8).hex().encode()
                self._ask_reader(reader, generic(question), partial(self._on_position, reader))
            elif reported < self.last:
                target, freed = reported, 0
                while target < self.last and 4 * freed < self.limit_bytes:
                    target += 1
                    freed += self._entries[target - self.first].cost
                self._ask_reader(reader, digits(target), partial(self._on_report, reader, target))

    def _ask_reader(self, reader: InstanceId, what: Name, on_data: Callable[[Data, Signer], None]) -> None:
        kind: LogKind = "progress" if self._id == PROGRESS else "window"
        name = self._site.names.reports(reader, self._producer, kind) + what
        self.asking[reader] = self._site.ask(reader, name, on_data, patient=True)

    def _on_position(self, reader: InstanceId, data: Data, signer: Signer) -> None:
        position = read_message(data.content, number=int, chain=bytes)
        number, theirs = position["number"], position["chain"]
        if number > self.last or (theirs and number >= self.first and chain(self._content(number) or b"") != theirs):
            assert self._on_stale is not None
            self._on_stale(reader, number)
            return
        del self.asking[reader]
        self._unchecked.remove(reader)
        self._plan()

    def _on_report(self, reader: InstanceId, number: int, data: Data, signer: Signer) -> None:
        del self.asking[reader]
        self._reported[reader] = number
        self.collect(min(self._reported.values()))
        self._plan()
        self._on_collected()
