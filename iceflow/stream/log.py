"""A producer's logs: served until every reader has reported, then collected."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.net.ask import Ask
from iceflow.net.clock import Alarm
from iceflow.net.name import Name, digits
from iceflow.net.packet import Data
from iceflow.net.signing import Signer
from iceflow.stream.layout import PROGRESS, LogId
from iceflow.stream.names import LogKind
from iceflow.stream.numbered import Numbered
from iceflow.stream.shelf import Rows, Shelf
from iceflow.stream.site import Site
from iceflow.stream.window import Window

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
    """A log whose entries stay until each of its readers has reported them. Only a signed report counts."""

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
    ) -> None:
        super().__init__(site, log, prefix, first, rows, shelf)
        self.limit_bytes = limit_bytes
        self.asking: dict[InstanceId, Ask] = {}
        self._producer = producer
        self._reported = dict.fromkeys(readers, first - 1)
        self._on_collected = on_collected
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
        if self._entries and len(self.asking) < len(self._reported) and not self._closed:
            self._alarm.within(0 if 4 * self.backlog_bytes >= self.limit_bytes else _REPORT_INTERVAL)

    def _ask(self) -> None:
        """Ask for the report that frees a quarter of the limit, so that room comes back before the reader runs dry."""
        for reader, reported in self._reported.items():
            if reader in self.asking or reported >= self.last or reader not in self._site.hosts:
                continue
            target, freed = reported, 0
            while target < self.last and 4 * freed < self.limit_bytes:
                target += 1
                freed += self._entries[target - self.first].cost
            kind: LogKind = "progress" if self._id == PROGRESS else "window"
            name = self._site.names.reports(reader, self._producer, kind) + digits(target)
            self.asking[reader] = self._site.ask(reader, name, partial(self._on_report, reader, target), patient=True)

    def _on_report(self, reader: InstanceId, number: int, data: Data, signer: Signer) -> None:
        del self.asking[reader]
        self._reported[reader] = number
        self.collect(min(self._reported.values()))
        self._plan()
        self._on_collected()
