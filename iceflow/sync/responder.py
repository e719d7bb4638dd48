"""The answering half of a member: which of the others' sync Interests get a reply, and when."""

from collections.abc import Callable
from dataclasses import dataclass

from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm, Clock
from iceflow.net.packets.name import Name, version
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint, Request
from iceflow.sync.replies import ReplyCache, digest_version
from iceflow.sync.table import Comparison, SyncTable
from iceflow.sync.wire import Entry, SyncSummary, read_interest, read_segment

_HELD_INTERESTS = 64  # full: the oldest is forgotten, and its sender renews it
_MAX_HOLD = 4.0  # whatever lifetime an Interest claims
_DOUBT = 0.25  # how long an offer that may be stale waits for us to catch up
_COMPARISONS = 4  # in one go; older Interests that would need one are forgotten
_OWN_REPLIES = (4, 400.0)  # a burst and a rate a second, for replies that hold something published here
_RELAYED_REPLIES = (3, 20.0)  # the same for those that others can give too


class _Ration:
    def __init__(self, clock: Clock, burst: int, per_second: float) -> None:
        self._clock = clock
        self.interval = 1 / per_second
        self._credit = (burst - 0.5) * self.interval
        self._spent_until = clock.now()

    def take(self) -> bool:
        now = self._clock.now()
        if self._spent_until > now + self._credit:
            return False
        self._spent_until = max(self._spent_until, now) + self.interval
        return True


@dataclass(slots=True)
class _Held:
    request: Request
    summary: SyncSummary
    arrived: float
    revision: int = -1  # of our table when `comparison` was made
    comparison: Comparison | None = None


class SyncResponder:
    """Holds Interests until we have something for them.

    The first reply uses up an Interest for everyone, so one that may hold no news is put off. Every member hears
    every Interest, so replies are rationed. Beyond the ration only the newest Interest waits; the other askers see
    from our own Interest that they are behind, and ask again.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        group: Name,
        table: SyncTable,
        on_foreign: Callable[[SyncSummary, bool], None],
    ) -> None:
        self._endpoint = endpoint
        self._clock = endpoint.clock
        self._group = group
        self._table = table
        self._on_foreign = on_foreign
        self._replies = ReplyCache(trust)
        self._held: dict[Name, _Held] = {}
        self._review = Alarm(self._clock, self._answer)
        self._own = _Ration(self._clock, *_OWN_REPLIES)
        self._relayed = _Ration(self._clock, *_RELAYED_REPLIES)

    def on_interest(self, request: Request) -> None:
        name = request.name
        summary, rest = read_interest(name[len(self._group) :], self._table.iblt_bytes)
        if rest:
            self._on_segment_interest(request, name[: -len(rest)], summary, *read_segment(rest))
            return
        now = self._clock.now()
        request.expires = min(request.expires, now + _MAX_HOLD)
        self._held.pop(name, None)
        self._held[name] = _Held(request, summary, now)
        if len(self._held) > _HELD_INTERESTS:
            del self._held[next(iter(self._held))]
        if summary.iblt != self._table.summary().iblt:
            self._review.within(0)

    def announce(self, name: Name, entries: list[Entry]) -> None:
        """Answer our own last Interest. Others in that state wait under its name, even if we never heard them ask."""
        held = self._held.pop(name, None)
        wire = self._replies.make(name, entries)
        if held and held.request.expires > self._clock.now():
            held.request.reply(wire)  # with its PitToken
        else:
            self._endpoint.put(wire)

    def answered(self, name: Name) -> None:
        """Another member has replied to `name`."""
        self._held.pop(name, None)

    def table_changed(self) -> None:
        if self._held:
            self._review.within(0)

    def close(self) -> None:
        self._review.cancel()
        self._held.clear()

    def _on_segment_interest(
        self, request: Request, asked: Name, summary: SyncSummary, number: int, index: int
    ) -> None:
        wire = self._replies.segment(asked + version(number), index)
        if wire is None and index == 0 and number in map(digest_version, self._table.recent()) and self._own.take():
            wire = self._replies.make(asked, self._table.compare(summary).offer, number)
        if wire is not None:
            request.reply(wire)

    def _answer(self) -> None:
        now = self._clock.now()
        current = self._table.summary().iblt
        deferred = False
        comparisons = 0
        for held in reversed(list(self._held.values())):  # the newest is the least likely to have had a reply
            name = held.request.name
            due = held.revision != self._table.revision and held.summary.iblt != current
            comparisons += due
            if held.request.expires <= now or (due and comparisons > _COMPARISONS):
                del self._held[name]
                continue
            comparison = self._compare(held)
            if comparison is None:
                del self._held[name]
            elif not comparison.offer:
                continue
            elif not comparison.useful and now < held.arrived + _DOUBT:
                self._review.within(max(held.arrived + _DOUBT - now, 0.001))
            elif (ration := self._own if comparison.own else self._relayed).take():
                del self._held[name]
                held.request.reply(self._replies.make(name, comparison.offer))
            elif deferred:
                del self._held[name]
            else:
                deferred = True
                self._review.within(ration.interval)

    def _compare(self, held: _Held) -> Comparison | None:
        if held.revision != self._table.revision:
            try:
                held.comparison = self._table.compare(held.summary)
            except Malformed as error:
                self._endpoint.drops.count("malformed", held.request.name, str(error))
                return None
            held.revision = self._table.revision
            if held.comparison.foreign:
                self._on_foreign(held.summary, held.comparison.behind)
        return held.comparison
