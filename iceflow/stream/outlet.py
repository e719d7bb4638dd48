"""The producer's side of its streams."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain
from iceflow.net.clock import Alarm
from iceflow.net.endpoint import Request
from iceflow.net.name import Name, value_of
from iceflow.store import Store
from iceflow.stream.head import Head
from iceflow.stream.layout import PROGRESS, PUBLIC, LogId
from iceflow.stream.log import Log, ReportedLog
from iceflow.stream.shelf import Rows, Shelf
from iceflow.stream.site import Group, Site
from iceflow.stream.window import Window
from iceflow.stream.writer import Publication

_OBSERVED_SECONDS = 10.0  # an observer asks for the head every second; this long after, it counts as gone
_FOR_OBSERVERS = Retain(_OBSERVED_SECONDS, 64 * 2**20)
_PROGRESS_LIMIT_BYTES = 2**16  # only paces reports: progress never waits for room


class Lane(NamedTuple):
    """The terms of the stream to one consumer instance."""

    limit_bytes: int
    prefetch: bool = True


class Outlet:
    """Serves what a producer has committed, and nothing else, until it is no longer needed.

    `on_change` is called when a backlog shrinks or there is garbage; `on_error` when the store proves to be an older
    copy. If it was `resumed`, each reader is asked where it is before any of its reports counts.
    """

    def __init__(
        self,
        site: Site,
        producer: InstanceId,
        store: Store,
        lasts: Mapping[LogId, int],
        *,
        lanes: Mapping[InstanceId, Lane],
        on_change: Callable[[], None],
        on_error: Callable[[StoreError], None],
        loop_members: Sequence[InstanceId] = (),
        retain: Retain | None = None,
        resumed: bool = False,
    ) -> None:
        self.ended = False  # the producer has finished
        self.sent = 0  # records on its public outputs, in all
        self.lanes: dict[InstanceId, ReportedLog] = {}
        self._site = site
        self._producer = producer
        self._retain = retain
        self._on_change = on_change
        self._on_error = on_error
        self._observed_at = -math.inf
        self._rows = Rows(store)
        self._shelf = Shelf(site, producer, self._rows)
        self._expiry = Alarm(site.clock, self._expire)
        self._groups: dict[LogId, Group] = {}
        self._logs: dict[LogId, Log] = {}

        def first(log: LogId) -> int:
            key = next((key for key, _ in store.scan(log.prefix)), None)
            return lasts.get(log, 0) + 1 if key is None else int.from_bytes(key[-8:])

        def reported(log: LogId, prefix: Name, readers: list[InstanceId], limit_bytes: int) -> ReportedLog:
            return ReportedLog(
                site,
                log,
                prefix,
                first(log),
                self._rows,
                self._shelf,
                producer=producer,
                readers=readers,
                limit_bytes=limit_bytes,
                on_collected=on_change,
                on_stale=partial(self._on_stale, log) if resumed else None,
            )

        for consumer, lane in lanes.items():
            log, prefix = LogId.of(consumer), site.names.windows(producer, consumer)
            self._logs[log] = self.lanes[consumer] = reported(log, prefix, [consumer], lane.limit_bytes)
            self._groups[log] = site.group(consumer.actor, urgent=not lane.prefetch)
        if readers := [member for member in loop_members if member != producer]:
            self._groups[PROGRESS] = site.group(loop_members[0].actor)
            self._logs[PROGRESS] = reported(PROGRESS, site.names.progress(producer), readers, _PROGRESS_LIMIT_BYTES)
        self._logs[PUBLIC] = Log(
            site, PUBLIC, site.names.windows(producer, None), first(PUBLIC), self._rows, self._shelf
        )
        for log, kept in self._logs.items():
            for _, content in store.scan(log.prefix):
                kept.append(content, None if log == PROGRESS else Window.decode(content))
            self._announce(log)
        for consumer in lanes:  # sync also knows of windows that a reader has not committed
            log = LogId.of(consumer)
            self._groups[log].watch(self._logs[log].served.prefix, partial(self._on_announced, log, consumer))
        site.endpoint.serve(site.names.head(producer), self._on_head)

    @property
    def observed(self) -> bool:
        """Whether an observer has been here lately."""
        return self._site.clock.now() - self._observed_at < _OBSERVED_SECONDS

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
        for log, number, content, window in committed.entries:
            self._rows.remember(log.key(number), content)
            self._logs[log].append(content, window)
        for log in dict.fromkeys(entry[0] for entry in committed.entries):
            self._announce(log)

    def close(self) -> None:
        self._site.endpoint.unserve(self._site.names.head(self._producer))
        self._expiry.cancel()
        self._shelf.close()
        for log in self._logs.values():
            log.close()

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
        question = value_of(request.name[len(self._site.names.head(self._producer)) :])
        if question.startswith(Head.OBSERVING):
            self._observed_at = self._site.clock.now()
        public = self._logs[PUBLIC]
        lanes = {str(consumer): [log.first, log.last] for consumer, log in self.lanes.items()}
        progress = self._logs[PROGRESS].first if PROGRESS in self._logs else 1
        head = Head(self._site.names.run, public.first, public.last, self.sent, self.ended, lanes, progress)
        request.reply(self._site.trust.sign(request.name, head.encode()))
