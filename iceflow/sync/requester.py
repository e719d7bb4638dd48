"""The half of a member that sends sync Interests and receives the replies."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from zlib import crc32

from iceflow.net.clock import Alarm
from iceflow.net.drops import put_bounded
from iceflow.net.packets.name import Name, segment, version
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending
from iceflow.sync.replies import ReplyFetcher, digest_version
from iceflow.sync.wire import SALT_BITS, Entry, SyncSummary

LIFETIME = 1.0
_RENEWAL = (0.6, 0.9)  # seconds; within the lifetime, and beyond the 500 ms for which NDNd holds a repeat back
_MIN_PROBE_SECONDS = 0.002
_MAX_PROBE_SECONDS = 0.5
_FETCH_CHECK = 0.05
_OPEN_INTERESTS = 4  # when full, the oldest is cancelled; a reply to an earlier summary can still have news
_FETCHES = 3  # when full, the newest stalled fetch is given up, or else the new reply is ignored
_REFUSALS_TO_SUSPECT = 2  # after this many replies fail verification, we assume that an outsider is answering
_MEMBERS_AHEAD = 8  # remembered summaries of members that are ahead; when full, the oldest is forgotten


@dataclass(eq=False, repr=False)
class SyncRequester:
    """Keeps a sync Interest for our current summary pending, and sends probes when that is not enough.

    Members with equal tables send Interests with the same name, so a forwarder may hold ours back or answer it from its
    cache. A *probe* is the same Interest under a salted name, which prevents both. Probes are sent while another member
    is known to be ahead, and after a reply that brought no news. Their interval doubles until our table changes.
    """

    _endpoint: Endpoint
    _trust: Trust
    _group: Name
    _summary: SyncSummary
    # This is given each verified reply, and the name that it answers. It calls `move_to` if there was news.
    _on_reply: Callable[[Name, list[Entry]], None]

    def __post_init__(self) -> None:
        self.name = self._summary.name(self._group)
        self.sent_at: float | None = None  # when `name` was last asked for
        self._clock = self._endpoint.clock
        self._closed = False
        self._open: deque[Pending] = deque()
        self._fetches: list[ReplyFetcher] = []
        self._renewal = Alarm(self._clock, self._renew)
        self._probing = Alarm(self._clock, self._probe)
        self._round_trip = 0.005
        self._quiet_since = self._clock.now()  # the time of the last probe, or of the last change to our table
        self._probes = 0
        self._refused = 0  # replies to the current summary that failed verification
        self._retry = False  # whether a reply without news has used up the Interest for the current summary
        self._ahead: dict[SyncSummary, float] = {}  # the summaries of members ahead of us, with when each was seen
        self._behind_since = 0.0
        self._renewal.within(0)

    def move_to(self, summary: SyncSummary) -> None:
        """Ask with this summary from now on, because our table has changed."""
        self._summary = summary
        self.name = summary.name(self._group)
        self._quiet_since = self._clock.now()
        self._probes = self._refused = 0
        self._retry = False
        self._ahead = {other: seen for other, seen in self._ahead.items() if other.total > summary.total}
        self._probing.cancel()
        self._renew()
        if self._ahead:
            self._plan_probe()

    def refresh(self) -> None:
        if self.sent_at is not None:
            self._send(self._salted())
        self._renew()

    def on_other_summary(self, other: SyncSummary, ahead: bool) -> None:
        """Note that another member has entries that we lack. If it is `ahead`, some of them are certainly newer."""
        if not ahead and self._refused < _REFUSALS_TO_SUSPECT:
            return  # our reply will let it catch up, and then it shows as ahead if it has any news
        if not self._ahead:
            self._behind_since = self._clock.now()
        self._ahead.pop(other, None)
        put_bounded(self._ahead, other, self._clock.now(), _MEMBERS_AHEAD)
        self._plan_probe()

    def close(self) -> None:
        self._closed = True
        self._renewal.cancel()
        self._probing.cancel()
        for pending in self._open:
            pending.cancel()
        for fetch in self._fetches:
            fetch.cancel()

    def _renew(self) -> None:
        self.sent_at = now = self._clock.now()
        if now - self._quiet_since > 2 * LIFETIME:
            self._probes = self._refused = 0
        self._send(self.name)
        self._renewal.cancel()
        self._renewal.within(self._endpoint.random.uniform(*_RENEWAL))

    def _plan_probe(self) -> None:
        doublings = min(max(self._probes - 1, 0), 8)
        delay = min(max(_MIN_PROBE_SECONDS, 2 * self._round_trip) * 2**doublings, _MAX_PROBE_SECONDS)
        self._probing.within(self._quiet_since + delay - self._clock.now())

    def _probe(self) -> None:
        now = self._clock.now()
        self._ahead = {other: seen for other, seen in self._ahead.items() if now - seen < LIFETIME}
        if not (self._ahead or self._retry):
            return
        if not all(fetch.stalled for fetch in self._fetches):
            self._probing.within(_FETCH_CHECK)
            return
        if self._ahead and not self._probes and not self._retry:
            # All members that saw the same summary choose the same salt, so that one reply serves them all.
            self._send(self._summary.name(self._group, crc32(next(reversed(self._ahead)).iblt)))
        else:
            self._send(self._salted())
        if self._ahead and self._refused >= _REFUSALS_TO_SUSPECT:
            # The first reply uses up an Interest, so a nearby outsider would always win. Ask for a version of the reply
            # that only members which had the summary `other` will give.
            other = self._endpoint.random.choice(list(self._ahead))
            self._send(self._salted(), version(digest_version(other.iblt)) + segment(0))
        self._probes += 1
        self._quiet_since = now
        self._retry = False
        if self._ahead:
            self._plan_probe()

    def _salted(self) -> Name:
        return self._summary.name(self._group, self._endpoint.random.getrandbits(SALT_BITS))

    def _send(self, name: Name, suffix: Name = b"") -> None:
        for pending in self._open:
            if pending.name == name:
                pending.cancel()
        self._open = deque(pending for pending in self._open if pending.waiting)
        if len(self._open) == _OPEN_INTERESTS:
            oldest = self._open[1] if self._open[0].name == self.name else self._open[0]
            oldest.cancel()
        on_data = partial(self._on_data, name, self._summary, self._clock.now())
        pending = self._endpoint.express(
            name + suffix, on_data, self._on_fail, lifetime=LIFETIME, can_be_prefix=not suffix, must_be_fresh=True
        )
        self._open.append(pending)

    def _on_fail(self, why: Failure) -> None:
        if why == "reconnected":
            self._renewal.within(0)

    def _on_data(self, name: Name, asked: SyncSummary, sent_at: float, data: Data) -> None:
        if self._ahead:  # otherwise no reply was due, and the wait says nothing about the round trip
            self._round_trip += (self._clock.now() - max(sent_at, self._behind_since) - self._round_trip) / 4
        self._trust.verify(data, partial(self._on_verified, name, asked, data))

    def _on_verified(self, name: Name, asked: SyncSummary, data: Data, signer: Signer | None) -> None:
        if self._closed:
            return
        if signer is None:
            self._refused += 1
            self._replace_interest(asked)
        elif data.final_block == segment(0) or self._make_room():
            fetch = ReplyFetcher(self._endpoint, self._trust, partial(self._on_fetched, name, asked))
            self._fetches.append(fetch)
            fetch.start(name, data)

    def _make_room(self) -> bool:
        if len(self._fetches) == _FETCHES and (stalled := [fetch for fetch in self._fetches if fetch.stalled]):
            stalled[-1].cancel()
            self._fetches.remove(stalled[-1])
        return len(self._fetches) < _FETCHES

    def _on_fetched(self, name: Name, asked: SyncSummary, fetch: ReplyFetcher, entries: list[Entry] | None) -> None:
        self._fetches.remove(fetch)
        if entries is not None:
            self._on_reply(name, entries)
        if not self._closed:
            self._replace_interest(asked)

    def _replace_interest(self, asked: SyncSummary) -> None:
        """Plan a probe if a reply has used up the Interest for our current summary, or if a member is still ahead."""
        self._retry |= asked is self._summary
        if self._retry or self._ahead:
            self._plan_probe()
