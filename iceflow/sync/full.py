"""A member of a PSync full-sync group."""

from collections.abc import Callable

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name, split, to_uri
from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.net.security.signing import SIGNATURE_BYTES, Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.sync.requester import SyncRequester
from iceflow.sync.responder import SyncResponder
from iceflow.sync.table import MAX_ENTRIES, SyncTable
from iceflow.sync.wire import IBLT_SLACK_BYTES, MAX_NUMBER, MAX_STATE_BYTES, SEGMENT_BYTES, Entry

_FRAMING_BYTES = 160  # in a reply: the count, version, segment, MetaInfo, a PitToken, and all types and lengths


class FullSync:
    """A member of a sync group. Every member learns the highest number that any member has published for each prefix.

    `on_update(prefix, seq)` reports the numbers that are learned from other members, and only from verified replies.
    The numbers of one prefix rise, and may skip values.

    The caller must register `group` with the forwarder, choose the multicast strategy for it, and then call `refresh`.
    All members must use the same `expected_entries`. It sets the size of the summary in each sync Interest, and does
    not limit the number of prefixes.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        group: Name,
        on_update: Callable[[Name, int], None],
        *,
        min_interval: float = 0.005,
        expected_entries: int = 80,
    ) -> None:
        if expected_entries < 1:
            raise ConfigError(f"sync group {to_uri(group)}: expected_entries must be at least 1")
        self._table = SyncTable(expected_entries)
        name_bytes = len(group) + self._table.iblt_bytes + IBLT_SLACK_BYTES
        excess = name_bytes + SEGMENT_BYTES + SIGNATURE_BYTES + _FRAMING_BYTES - MAX_PACKET_BYTES
        if excess > 0:
            raise ConfigError(
                f"sync group {to_uri(group)[:100]}: replies would be {excess} bytes too large for a packet; "
                "shorten the prefix or lower expected_entries"
            )
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._group = group
        self._on_update = on_update
        self.min_interval = min_interval
        self._closed = False
        # Numbers that are published but not yet in the table. The table's size is limited, so `publish` has already
        # reserved a row for each prefix, and announcing cannot fail.
        self._unannounced: dict[Name, int] = {}
        self._next_announcement = self._clock.now()
        self._announcing = Alarm(self._clock, self._announce)
        self._announcing.within(0)  # runs before the first Interest, which then includes what was published at once
        self._requester = SyncRequester(endpoint, trust, group, self._table.summary(), self._on_reply)
        self._responder = SyncResponder(endpoint, trust, group, self._table, self._requester.on_other_summary)
        endpoint.serve(group, self._responder.on_interest, locally=False)

    def publish(self, prefix: Name, seq: int) -> None:
        """Raise the number of `prefix`; a lower one is ignored. Changes are announced at most every `min_interval`."""
        if seq <= self.latest(prefix) or self._closed:
            return
        if seq > MAX_NUMBER:
            raise ValueError(f"the number {seq} of {to_uri(prefix)} does not fit in 64 bits")
        if prefix not in self._unannounced:
            self._reserve(prefix)
            self._announcing.within(self._next_announcement - self._clock.now())
        self._unannounced[prefix] = seq

    def latest(self, prefix: Name) -> int:
        """Return the highest number that was published here or learned for `prefix`, or 0."""
        return self._unannounced.get(prefix) or self._table.get(prefix)

    def refresh(self) -> None:
        """Send a sync Interest now. Call this when the routes to the group have just been set up."""
        if not self._closed:
            self._requester.refresh()

    def close(self) -> None:
        """Leave the group. Numbers that are not yet announced are sent once, without waiting for anyone to get them."""
        if not self._closed:
            self._announce()
            self._closed = True
            self._endpoint.unserve(self._group)
            self._announcing.cancel()
            self._requester.close()
            self._responder.close()

    def _reserve(self, prefix: Name) -> None:
        if self._table.get(prefix):
            return
        try:
            split(prefix)  # one malformed entry would make the others refuse every reply that includes it
        except Malformed:
            raise ValueError(f"{prefix[:40]!r} is not an encoded name; make one with from_uri") from None
        if not self._table.reserve(prefix):
            raise ConfigError(
                f"sync group {to_uri(self._group)} has no room for {to_uri(prefix)[:100]}: a group holds at most "
                f"{MAX_ENTRIES} prefixes and {MAX_STATE_BYTES} bytes; use several groups"
            )

    def _announce(self) -> None:
        if not self._unannounced:
            return
        entries = list(self._unannounced.items())
        self._unannounced.clear()
        self._next_announcement = self._clock.now() + self.min_interval
        for prefix, seq in entries:
            self._table.advance(prefix, seq, own=True)
        if self._requester.sent_at is not None:
            self._responder.announce(self._requester.name, entries)
        self._on_table_changed()

    def _on_reply(self, asked: Name, entries: list[Entry]) -> None:
        self._responder.answered(asked)
        revision = self._table.revision
        news: dict[Name, int] = {}
        for prefix, seq in entries:
            if seq <= self._table.get(prefix):
                continue
            if not self._table.reserve(prefix):
                self._endpoint.drops.count("sync group full", prefix)
                continue
            if seq > self.latest(prefix):
                news[prefix] = seq
            if seq >= self.latest(prefix):
                self._unannounced.pop(prefix, None)
            self._table.advance(prefix, seq, own=False)
        if self._table.revision != revision:
            self._on_table_changed()
        for prefix, seq in news.items():
            if not self._closed:
                self._on_update(prefix, seq)

    def _on_table_changed(self) -> None:
        self._requester.move_to(self._table.summary())
        self._responder.table_changed()
