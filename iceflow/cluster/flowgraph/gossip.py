"""Telling the other nodes how far this node's flowgraph is, and fetching what they have and this node lacks.

A node multicasts a *notice* when it has published a change. The coordinator *follows* every node, which means that it
fetches their changes at once, and passes them on in its own. The others follow only the coordinator. So the work grows
with the number of nodes, and not with the number of pairs. A voter that asks to be the next coordinator *leads* in the
same way, but passes nothing on.

Nothing depends on the coordinator but speed, because notices also compare whole replicas, in the manner of Trickle
(RFC 6206). A node sends one when it has not heard of a replica equal to its own for a while. A node that stays behind a
notice fetches the state of its sender, whoever that is. Nodes that agree send about one notice a second between them.

A notice is an Interest that nobody answers. It is not signed, so it only ever decides what is fetched.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, Protocol

import msgspec

from iceflow.cluster.flowgraph.document import MAX_STORE_CHARACTERS, Flowgraph, read_node
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import Count, decode, encode
from iceflow.net.clock import Alarm
from iceflow.net.drops import put_bounded
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.packets.name import generic, value_of
from iceflow.net.transport.endpoint import Request
from iceflow.stream.protocol.run_network import RunNetwork

_IDLE_SECONDS = (1.0, 2.0)  # without a notice of an equal replica; then this node sends its own
_REPEAT_SECONDS = 0.1  # a change's notice is sent again after this and two pauses, in case it was lost
_PATIENCE_SECONDS = 0.1  # for each member: how long a node stays behind, without any news, before it fetches a state
_LONGEST_PATIENCE = 8.0  # the patience doubles with each such fetch that has not ended, since the network may be full
_FETCH_SECONDS = 10.0  # a fetch that brings no segment for this long is given up; a later notice starts another
_MOST_CHANGES = 4  # a node that lacks more changes of one log fetches a state
_MOST_FOLLOWED = 1024  # when there are more, the oldest is forgotten


class Notice(msgspec.Struct, array_like=True):
    """What a node says about its replica."""

    node: str
    store_id: Annotated[str, msgspec.Meta(max_length=MAX_STORE_CHARACTERS)]
    starts: Count
    first: Count  # the first change after the latest gap in the node's log
    last: Count
    size: Count  # this and the next are `Flowgraph.version`
    digest: bytes
    is_new: bool = False  # the node has just connected, so it has missed earlier notices
    nonce: bytes = b""  # keeps forwarders from holding a notice back as a repeat
    leads: bool = False  # it follows all nodes, and they are to follow it


class _Fetch(NamedTuple):
    """A fetch that is under way."""

    fetcher: DocumentFetcher
    notice: Notice  # that caused it


class GossipingReplica(Protocol):
    """What `Gossip` needs from `Replica`, which documents these members."""

    flowgraph: Flowgraph
    identity: NodeIdentity

    @property
    def pause(self) -> float: ...

    @property
    def leads(self) -> bool: ...

    def notice(self) -> Notice | None: ...

    def fetch_change(self, notice: Notice, done: Callable[[], None]) -> DocumentFetcher: ...

    def fetch_state(self, notice: Notice, done: Callable[[], None]) -> DocumentFetcher: ...


class Gossip:
    """Sends this node's notices, and acts on those of the others."""

    def __init__(self, network: RunNetwork, replica: GossipingReplica) -> None:
        self._endpoint = network.endpoint
        self._clock = network.clock
        self._prefix = network.names.notices
        self._replica = replica
        self._followed: dict[str, Notice] = {}  # by store, the latest notice that has not been acted on in full
        self._fetches: dict[str, _Fetch] = {}  # by store
        self._ahead: Notice | None = None  # of the best replica to fetch, among those that may have news
        self._repair: _Fetch | None = None  # the state of such a replica
        self._unended_repairs: dict[str, int] = {}  # by store, how many have begun since one last ended
        self._is_new = self._closed = False
        self._announcing = Alarm(self._clock, self._announce)
        self._greeting = Alarm(self._clock, self._announce)
        self._impatience = Alarm(self._clock, self._start_repair)
        self._expiry = Alarm(self._clock, self._give_up_old_fetches)
        self._endpoint.serve(self._prefix, self._on_notice, locally=False)
        self._endpoint.on_up(partial(self._register, network))
        self._register(network)

    def announce_change(self) -> None:
        self._announce()
        self._announcing.within(_REPEAT_SECONDS + 2 * self._replica.pause)

    def close(self) -> None:
        self._closed = True
        self._endpoint.unserve(self._prefix)
        for alarm in (self._announcing, self._greeting, self._impatience, self._expiry):
            alarm.cancel()
        for fetch in filter(None, (*self._fetches.values(), self._repair)):
            fetch.fetcher.cancel()

    def _register(self, network: RunNetwork) -> None:
        if not self._closed:
            network.registrar.register(network.names.sync, self._on_registered)

    def _on_registered(self) -> None:
        if not self._closed:
            self._is_new = True
            self._greeting.within(0)

    def _announce(self) -> None:
        self._keep_quiet()
        self._greeting.cancel()
        if (notice := self._replica.notice()) is not None:
            notice.is_new, notice.nonce, self._is_new = self._is_new, self._endpoint.random.randbytes(2), False
            self._endpoint.express(self._prefix + generic(encode(notice)), lambda _: None, lambda _: None)

    def _keep_quiet(self) -> None:
        self._announcing.cancel()
        self._announcing.within(self._endpoint.random.uniform(*_IDLE_SECONDS))

    def _on_notice(self, request: Request) -> None:
        notice, replica = decode(value_of(request.name[len(self._prefix) :]), Notice), self._replica
        read_node(notice.node)
        me = replica.identity
        if notice.store_id == me.store_id:
            return
        if (notice.size, notice.digest) == replica.flowgraph.version:
            self._keep_quiet()
            return
        if replica.leads or notice.leads:
            if notice.is_new:
                self._greeting.within(replica.pause)
            put_bounded(self._followed, notice.store_id, notice, _MOST_FOLLOWED)
            self._follow(notice.store_id)
        # A smaller replica may have news too. Its node will hear of this one, fetch it, and then be the larger.
        if notice.size >= replica.flowgraph.version[0]:
            self._ahead = max(notice, self._ahead or notice, key=self._rank)
            self._impatience.within(self._patience())

    def _rank(self, notice: Notice) -> tuple[int, int]:
        """Prefer the largest replica, unless fetches of it fail, as they do if its node has been revoked."""
        return -self._unended_repairs.get(notice.store_id, 0), notice.size

    def _follow(self, store: str) -> None:
        """Fetch the next change of a store or, if its log cannot be followed from here, its state."""
        replica, notice, fetch = self._replica, self._followed.get(store), self._fetches.get(store)
        if notice is None or (fetch and fetch.notice.starts == notice.starts):
            return
        self._cancel(store)  # a node that has restarted no longer has the documents of before
        heard = replica.identity.heard.get(store, 0)
        if heard >= notice.last:
            del self._followed[store]
            return
        can_follow = notice.first <= heard + 1 and notice.last <= heard + _MOST_CHANGES
        start = replica.fetch_change if can_follow else replica.fetch_state
        self._fetches[store] = _Fetch(start(notice, partial(self._on_fetched, store, heard)), notice)
        if len(self._fetches) > _MOST_FOLLOWED:
            self._cancel(next(iter(self._fetches)))
        self._expiry.within(_FETCH_SECONDS)

    def _on_fetched(self, store: str, heard_before: int) -> None:
        self._fetches.pop(store, None)
        if not self._closed and self._replica.identity.heard.get(store, 0) > heard_before:
            self._impatience.cancel()
            self._impatience.within(self._patience())
            self._follow(store)

    def _patience(self) -> float:
        members = max(len(self._replica.flowgraph.members), 2)
        return min(_PATIENCE_SECONDS * members * 2.0 ** min(sum(self._unended_repairs.values()), 8), _LONGEST_PATIENCE)

    def _start_repair(self) -> None:
        notice, self._ahead = self._ahead, None
        size, digest = self._replica.flowgraph.version
        if notice is None or notice.digest == digest or notice.size < size:
            return
        if self._repair is not None:
            if self._repair.fetcher.is_answered:
                return
            self._repair.fetcher.cancel()
        unended = self._unended_repairs
        put_bounded(unended, notice.store_id, unended.get(notice.store_id, 0) + 1, _MOST_FOLLOWED)
        self._repair = _Fetch(self._replica.fetch_state(notice, self._on_repaired), notice)
        self._expiry.within(_FETCH_SECONDS)

    def _on_repaired(self) -> None:
        self._repair, self._unended_repairs = None, {}

    def _cancel(self, store: str) -> None:
        if fetch := self._fetches.pop(store, None):
            fetch.fetcher.cancel()

    def _give_up_old_fetches(self) -> None:
        too_old = self._clock.now() - _FETCH_SECONDS + 0.001
        for store in [store for store, fetch in self._fetches.items() if fetch.fetcher.advanced_at < too_old]:
            self._cancel(store)
        if self._repair is not None and self._repair.fetcher.advanced_at < too_old:
            self._repair.fetcher.cancel()
            self._repair = None
        for fetch in filter(None, (*self._fetches.values(), self._repair)):
            self._expiry.within(fetch.fetcher.advanced_at - too_old + 0.001)
