"""The asking half of a member: which sync Interests go out, and when."""

from collections import deque
from collections.abc import Callable
from functools import partial
from zlib import crc32

from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name, segment, version
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending
from iceflow.sync.replies import ReplyFetcher, digest_version
from iceflow.sync.wire import SALT_BITS, Entry, SyncSummary

LIFETIME = 1.0
_RENEWAL = (0.6, 0.9)  # within the lifetime, and beyond the 500 ms for which NDNd suppresses a repeat
_MIN_PATIENCE = 0.002
_MAX_PATIENCE = 0.5
_FETCH_CHECK = 0.05
_OPEN_INTERESTS = 4  # full: the oldest is cancelled. A reply to an earlier state can still hold news
_FETCHES = 3  # full: the newest of the stalled ones is given up, or else the further reply
_SUSPICION = 2  # replies that fail verification before we take it that a stranger is answering
_LEADS = 8  # full: the oldest is forgotten


class SyncRequester:
    """Keeps an Interest for our state pending, and probes when that is not enough.

    Members in one state share that Interest's name, so a forwarder may hold it back or answer it from a cache. A
    probe asks the same under a salted name. Probes go out while another member is known to be ahead and after a
    reply that brought nothing, at intervals that double until our state changes.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        group: Name,
        summary: SyncSummary,
        on_reply: Callable[[Name, list[Entry]], None],
    ) -> None:
        """`on_reply` gets each verified reply and the name that it answers, and calls `move_to` if it was news."""
        self.name = summary.name(group)
        self.sent_at: float | None = None  # when `name` was last asked for
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._trust = trust
        self._group = group
        self._summary = summary
        self._on_reply = on_reply
        self._closed = False
        self._open: deque[Pending] = deque()
        self._fetches: list[ReplyFetcher] = []
        self._renewal = Alarm(self._clock, self._renew)
        self._probing = Alarm(self._clock, self._probe)
        self._round_trip = 0.005
        self._quiet_since = self._clock.now()  # the last probe, or the change to this state
        self._probes = 0
        self._refused = 0  # replies to this state that failed verification
        self._retry = False
        self._leads: dict[SyncSummary, float] = {}  # of members that are ahead, and when each was last seen
        self._behind_since = 0.0
        self._renewal.within(0)

    def move_to(self, summary: SyncSummary) -> None:
        self._summary = summary
        self.name = summary.name(self._group)
        self._quiet_since = self._clock.now()
        self._probes = self._refused = 0
        self._retry = False
        self._leads = {lead: seen for lead, seen in self._leads.items() if lead.total > summary.total}
        self._probing.cancel()
        self._renew()
        if self._leads:
            self._plan_probe()

    def refresh(self) -> None:
        if self.sent_at is not None:
            self._ask(self._salted())
        self._renew()

    def saw(self, other: SyncSummary, ahead: bool) -> None:
        """A member in the state `other` has entries that we lack: news for certain if it is `ahead`."""
        if not ahead and self._refused < _SUSPICION:
            return  # our reply lets it catch up, and then it is ahead if it has news
        if not self._leads:
            self._behind_since = self._clock.now()
        self._leads.pop(other, None)
        self._leads[other] = self._clock.now()
        if len(self._leads) > _LEADS:
            del self._leads[next(iter(self._leads))]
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
        self._ask(self.name)
        self._renewal.cancel()
        self._renewal.within(self._endpoint.random.uniform(*_RENEWAL))

    def _plan_probe(self) -> None:
        patience = min(max(_MIN_PATIENCE, 2 * self._round_trip) * 2 ** min(max(self._probes - 1, 0), 8), _MAX_PATIENCE)
        self._probing.within(self._quiet_since + patience - self._clock.now())

    def _probe(self) -> None:
        now = self._clock.now()
        self._leads = {lead: seen for lead, seen in self._leads.items() if now - seen < LIFETIME}
        if not (self._leads or self._retry):
            return
        if not all(fetch.stalled for fetch in self._fetches):
            self._probing.within(_FETCH_CHECK)
            return
        if self._leads and not self._probes and not self._retry:
            # All who saw the same lead choose the same salt, so that one reply serves them all.
            self._ask(self._summary.name(self._group, crc32(next(reversed(self._leads)).iblt)))
        else:
            self._ask(self._salted())
        if self._leads and self._refused >= _SUSPICION:
            # The first reply takes the Interest, so a near stranger would always win. Only `lead` answers this.
            lead = self._endpoint.random.choice(list(self._leads))
            self._ask(self._salted(), version(digest_version(lead.iblt)) + segment(0))
        self._probes += 1
        self._quiet_since = now
        self._retry = False
        if self._leads:
            self._plan_probe()

    def _salted(self) -> Name:
        return self._summary.name(self._group, self._endpoint.random.getrandbits(SALT_BITS))

    def _ask(self, name: Name, suffix: Name = b"") -> None:
        for pending in self._open:
            if pending.name == name:
                pending.cancel()
        self._open = deque(pending for pending in self._open if pending.waiting)
        if len(self._open) == _OPEN_INTERESTS:
            oldest = self._open[1] if self._open[0].name == self.name else self._open[0]
            oldest.cancel()
        self._open.append(
            self._endpoint.express(
                name + suffix,
                partial(self._on_data, name, self._summary, self._clock.now()),
                self._on_fail,
                lifetime=LIFETIME,
                can_be_prefix=not suffix,
                must_be_fresh=True,
            )
        )

    def _on_fail(self, why: Failure) -> None:
        if why == "reconnected":
            self._renewal.within(0)

    def _on_data(self, name: Name, asked: SyncSummary, sent_at: float, data: Data) -> None:
        if self._leads:  # only then was a reply due at once
            self._round_trip += (self._clock.now() - max(sent_at, self._behind_since) - self._round_trip) / 4
        self._trust.verify(data, partial(self._on_verified, name, asked, data))

    def _on_verified(self, name: Name, asked: SyncSummary, data: Data, signer: Signer | None) -> None:
        if self._closed:
            return
        if signer is None:
            self._refused += 1
            self._ask_again(asked)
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
            self._ask_again(asked)

    def _ask_again(self, asked: SyncSummary) -> None:
        """A reply used up an Interest. If that one was for the state we are still in, it needs a successor."""
        self._retry |= asked is self._summary
        if self._retry or self._leads:
            self._plan_probe()
