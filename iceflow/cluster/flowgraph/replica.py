"""A node's copy of the flowgraph: storing it, serving it, and merging what other nodes serve.

A node publishes what it has written as a log of numbered *changes*. Only the coordinator's changes also relay what it
has learnt. All readers ask for a change by one name, so it crosses each link once. A reader that cannot follow a log
asks any node for its *state*, which holds all that this node knows and the reader lacks.
`gossip` decides what to fetch.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec

from iceflow.cluster.access import NodeServices, RunAccess
from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline, Member
from iceflow.cluster.flowgraph.gossip import Gossip, Notice
from iceflow.cluster.flowgraph.identity import IDENTITY_KEY, NodeIdentity
from iceflow.codec.messages import Count, NodeMessage, decode, encode
from iceflow.model.errors import Malformed, StoreError
from iceflow.model.parameters.settings import StoredSetting
from iceflow.model.resuming.fingerprint import differences, digest_of_facts
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import DocumentFetcher, DocumentServer
from iceflow.net.packets.name import Name, digits, generic, split, value_of
from iceflow.net.transport.endpoint import Request
from iceflow.stream.protocol.run_network import RunNetwork

# In place of a change's number, this, a nonce and a state vector ask for a state. It says which of the node's starts
# is meant, so that a later process never makes other segments under the same name.
_STATE = b"state-%d-"
_NONCE_BYTES = 8
_MAX_VECTOR_BYTES = 1000  # a longer state vector is left out of the name, so the whole document is sent
_KEPT_DOCUMENTS = 64  # of each kind; every other node may ask for a state at once, and needs its later segments
_SAVE_SECONDS = 1.0  # what was learnt from others is stored within this time
_PAUSE_SECONDS, _LONGEST_PAUSE = 0.0005, 0.1  # between two changes; the first is multiplied by the pairs of members


class Change(NodeMessage):
    """What a node has written or relayed since its previous change."""

    facts: bytes  # a digest of `ReplicaState.shape`
    update: bytes
    relayed: dict[str, Count]  # by store, the last of the other nodes' changes that `update` brings


class ReplicaState(NodeMessage):
    """The part of a node's replica that the asker lacks."""

    facts: dict[str, str]  # describes the node's flow, for a node that joins to compare its own with
    flowgraph: bytes
    changes: dict[str, Count]  # by store, the last change that the replica holds
    origin: Annotated[float, msgspec.Meta(ge=0, le=2**53)] | None = None  # `NodeIdentity.origin`, for nodes that join
    settings: dict[str, StoredSetting] = msgspec.field(default_factory=dict)  # likewise
    outline: GraphOutline | None = None  # likewise
    restored_from: str | None = None  # likewise
    plan: bytes | None = None  # likewise, and for commands. Only a state that is asked for whole has it
    shape: dict[str, str] = msgspec.field(default_factory=dict)  # the facts that all nodes of an edition agree on
    edition: Count = 0


def fetch_state(
    access: RunAccess, node: str, store: str, starts: int, on_state: Callable[[ReplicaState], None], vector: bytes = b""
) -> DocumentFetcher:
    """Start to fetch a node's present state: all of it, or what a replica with this state vector lacks."""
    question = generic(_STATE % starts + access.endpoint.random.randbytes(_NONCE_BYTES) + vector)
    return _fetch(access, node, store, question, lambda content: on_state(decode(content, ReplicaState)))


def _fetch(access: RunAccess, node: str, store: str, suffix: Name, done: Callable[[bytes], None]) -> DocumentFetcher:
    name, hint = access.names.conf(node, store) + suffix, access.names.hint(node)
    return DocumentFetcher(access.endpoint, access.trust, name, done, hint=hint, signed_by=node)


class Replica:
    """This node's copy of the flowgraph. It calls `on_news` when another node has changed the copy.

    Each change is committed with its number before it is served, so a number never stands for two changes.
    """

    def __init__(
        self, services: NodeServices, network: RunNetwork, identity: NodeIdentity, on_news: Callable[[], None]
    ) -> None:
        endpoint = network.endpoint
        self.count_malformed = partial(endpoint.drops.count, "malformed", network.names.notices)
        self.flowgraph = Flowgraph(endpoint.random.getrandbits(52), self.count_malformed)
        self.network = network
        self.identity = identity
        self.is_campaigning = False  # it has proposed a plan, and needs the other voters' ballots
        self._services = services
        self._on_news = on_news
        self.follow_fingerprint()
        self._prefix = network.names.conf(identity.node, identity.store_id)
        self._changes = DocumentServer(network.trust, network.document_keys, kept=_KEPT_DOCUMENTS)
        self._states = DocumentServer(network.trust, network.document_keys, kept=_KEPT_DOCUMENTS)
        self._publishing = Alarm(network.clock, self.publish)
        self._next_change_at = network.clock.now()
        self._saving = Alarm(network.clock, self.commit)
        self._unsaved = False
        if identity.flowgraph is not None:
            self.flowgraph.merge(identity.flowgraph)
        # An earlier process may have stored writes that it never published, and later writes build on those. So its
        # successor leaves a gap in the log, which makes every reader fetch a state.
        self._first_change = identity.published + (2 if identity.starts > 1 else 1)
        self._relays = identity.coordinator == identity.node
        self._relayed: dict[str, int] = {}  # for the next change
        self._gossip = Gossip(network, self)
        endpoint.serve(self._prefix, self._on_request)

    @property
    def members(self) -> list[Member]:
        return self.flowgraph.trusted_members(self.network.trust)

    @property
    def leads(self) -> bool:
        return self.is_campaigning or self.identity.coordinator == self.identity.node

    @property
    def pause(self) -> float:
        """The seconds for which changes are gathered. Their number and their readers both grow with the run."""
        return min(_PAUSE_SECONDS * len(self.flowgraph.members) ** 2, _LONGEST_PAUSE)

    def follow_fingerprint(self) -> None:
        """Call this when the fingerprint in the node's identity has changed."""
        self._shape = self.identity.fingerprint.shape()
        self._facts_digest = digest_of_facts(self._shape)

    def write(self, key: str, value: bytes) -> None:
        """Set one of this node's entries, and publish the change soon."""
        if self.flowgraph.write(key, value):
            self._unsaved = True
            self._publish_soon()

    def commit(self) -> bool:
        """Store the node's identity together with the current flowgraph. Return whether that succeeded."""
        self._saving.cancel()
        self._unsaved = False
        self.identity.flowgraph = self.flowgraph.encode()
        return self._services.commit(IDENTITY_KEY, self.identity)

    def publish(self) -> bool:
        """Commit and announce a change, if there is anything to put in it. Return False if the commit failed."""
        self._publishing.cancel()
        if (update := self.flowgraph.take_change()) is None:
            return True
        identity = self.identity
        self._follow_role()
        identity.published = max(identity.published + 1, self._first_change)
        if not self.commit():
            return False
        self._next_change_at = self.network.clock.now() + self.pause
        change, self._relayed = Change(self._facts_digest, update, self._relayed), {}
        self._changes.add(self._prefix + digits(identity.published), encode(change))
        self._gossip.announce_change()
        return True

    def notice(self) -> Notice | None:
        """Describe this replica, or return None if it has writes that are about to be published."""
        me = self.identity
        if self.flowgraph.has_change:
            return None
        log = (self._first_change, me.published)
        return Notice(me.node, me.store_id, me.starts, *log, *self.flowgraph.version, leads=self.leads)

    def fetch_change(self, notice: Notice, done: Callable[[], None]) -> DocumentFetcher:
        """Start to fetch the next change of the node that sent `notice`, and call `done` once it has come."""
        number = self.identity.heard.get(notice.store_id, 0) + 1

        def on_change(content: bytes) -> None:
            change = decode(content, Change)
            if change.facts == self._facts_digest:  # otherwise only a state can tell whether the difference matters
                self._merge(change.update, change.relayed | {notice.store_id: number})
            done()

        return _fetch(self.network, notice.node, notice.store_id, digits(number), on_change)

    def fetch_state(self, notice: Notice, done: Callable[[], None]) -> DocumentFetcher:
        """Start to fetch all that the sender of `notice` knows and this one lacks, and call `done` once it has come."""

        def on_state(state: ReplicaState) -> None:
            found = differences(self._shape, state.shape, f"at node {notice.node!r}")
            if found and state.edition == self.identity.edition:
                self.count_malformed(f"another graph: {found}")
            else:
                self._merge(state.flowgraph, state.changes)
            done()

        vector = self.flowgraph.vector if len(self.flowgraph.vector) <= _MAX_VECTOR_BYTES else b""
        return fetch_state(self.network, notice.node, notice.store_id, notice.starts, on_state, vector)

    def close(self) -> None:
        self._publishing.cancel()
        self._saving.cancel()
        self._gossip.close()
        # Other nodes may have acknowledged the end of the run and left. A restart must not wait for them again.
        if self._unsaved:
            self.commit()

    def _follow_role(self) -> None:
        """A new coordinator leaves a gap in its log, since what it relays builds on what it learnt before."""
        me = self.identity
        if me.coordinator == me.node and not self._relays:
            self._first_change = me.published + 2
        self._relays = me.coordinator == me.node

    def _publish_soon(self) -> None:
        self._publishing.within(self._next_change_at - self.network.clock.now())

    def _merge(self, update: bytes, changes: dict[str, int]) -> None:
        me = self.identity
        if changes.pop(me.store_id, 0) > me.published:
            self._services.halt(_older_copy(me.node))
            return
        self._follow_role()
        has_news = self.flowgraph.merge(update, relay=self._relays)
        advanced = {store: number for store, number in changes.items() if number > me.heard.get(store, 0)}
        me.heard |= advanced
        if self._relays:
            self._relayed |= advanced
        if self.flowgraph.has_change:  # it is relayed, or an entry of this node has been restored
            self._publish_soon()
        if has_news:
            self._unsaved = True
            self._saving.within(_SAVE_SECONDS)
            self._on_news()

    def _on_request(self, request: Request) -> None:
        components = split(request.name[len(self._prefix) :])
        if len(components) != 2:
            raise Malformed("a question for the flowgraph of another form")
        question, state = value_of(components[0]), _STATE % self.identity.starts
        if not question.startswith(state):
            self._changes.answer(request)
        elif not self._unsaved or self.commit():
            self._states.answer(request, partial(self._encode_state, question[len(state) + _NONCE_BYTES :]))

    def _encode_state(self, vector: bytes) -> bytes:
        me = self.identity
        changes = me.heard | {me.store_id: me.published}
        for_joining = (me.origin, me.settings, me.outline, me.restored_from, None if vector else me.plan)
        flowgraph = self.flowgraph.encode(vector)
        return encode(ReplicaState(me.fingerprint.facts(), flowgraph, changes, *for_joining, self._shape, me.edition))


def _older_copy(node: str) -> StoreError:
    return StoreError(
        f"node {node!r} has published more than its state directory holds: it is an older copy, or a second copy is "
        f"running. Put the current one back, or start afresh"
    )
