"""Replicating the flowgraph between nodes.

Each node publishes its whole replica as a series of numbered states. PSync announces each node's latest number, and the
other nodes fetch that state and merge it. A node publishes its own changes at once. It also relays what it has learnt
from others, a little later, for the nodes that cannot reach the writer.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec

from iceflow.cluster.access import NodeServices, RunAccess
from iceflow.cluster.flowgraph.document import Flowgraph, Member, read_node
from iceflow.cluster.flowgraph.identity import IDENTITY_KEY, NodeIdentity
from iceflow.codec.messages import Message, decode, encode
from iceflow.model.errors import Malformed, StoreError
from iceflow.model.fingerprint import differences
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import DocumentFetcher, DocumentServer
from iceflow.net.packets.name import Name, digits, split, value_of
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.sync import FullSync

_RELAY_SECONDS = 1.0  # the delay before a node relays what it has learnt
_RELAY_NODES = 3  # every node fetches every state, so with more nodes than this the delay grows in proportion


class PublishedState(Message):
    """One state of a node's replica."""

    facts: dict[str, str]  # describes the node's flow, so that nodes with different flows refuse each other
    flowgraph: bytes
    origin: Annotated[float, msgspec.Meta(ge=0, le=2**53)] | None = None  # `NodeIdentity.origin`, for nodes that join


def fetch_state(
    access: RunAccess, node: str, store: str, number: int, on_state: Callable[[PublishedState], None]
) -> DocumentFetcher:
    """Start to fetch the state that a node has published under `number`."""
    name, hint = access.names.conf(node, store) + digits(number), access.names.hint(node)

    def on_document(content: bytes) -> None:
        on_state(decode(content, PublishedState))

    return DocumentFetcher(access.endpoint, access.trust, name, on_document, hint=hint, signed_by=node)


class Replica:
    """This node's copy of the flowgraph. It calls `on_news` when another node's state has changed the copy.

    Each state is committed with its number before it is published, so a number never stands for two states.
    """

    def __init__(
        self, services: NodeServices, network: RunNetwork, identity: NodeIdentity, on_news: Callable[[], None]
    ) -> None:
        endpoint, group = network.endpoint, network.names.group("conf")
        self.count_malformed = partial(endpoint.drops.count, "malformed", group)
        self.flowgraph = Flowgraph(endpoint.random.getrandbits(52), self.count_malformed)
        self.network = network
        self.identity = identity
        self._services = services
        self._on_news = on_news
        self._prefix = network.names.conf(identity.node, identity.store_id)
        self._documents = DocumentServer(network.trust, network.document_keys)
        self._fetchers: dict[Name, DocumentFetcher] = {}  # the latest for each other node
        self._publishing = Alarm(network.clock, self.publish)
        self._unsaved = False
        if identity.flowgraph is not None:
            self.flowgraph.merge(identity.flowgraph)
        self._sync = FullSync(endpoint, network.trust, group, self._on_announced, min_interval=0.005)
        endpoint.serve(self._prefix, self._documents.answer)
        network.registrar.register(network.names.sync, self._sync.refresh)

    @property
    def members(self) -> list[Member]:
        return self.flowgraph.trusted_members(self.network.trust)

    def write(self, key: str, value: bytes) -> None:
        """Set one of this node's entries, and publish the change as soon as the event loop is free."""
        if self.flowgraph.write(key, value):
            self._unsaved = True
            self._publishing.within(0)

    def commit(self) -> bool:
        """Store the node's identity together with the current flowgraph. Return whether that succeeded."""
        self._unsaved = False
        self.identity.flowgraph = self.flowgraph.encode()
        return self._services.commit(IDENTITY_KEY, self.identity)

    def publish(self) -> bool:
        """Commit the current state under the next number, and then announce it. Return whether that succeeded."""
        self._publishing.cancel()
        identity = self.identity
        identity.published += 1
        if committed := self.commit():
            content = encode(PublishedState(identity.fingerprint.facts(), identity.flowgraph or b"", identity.origin))
            self._documents.add(self._prefix + digits(identity.published), content)
            self._sync.publish(self._prefix, identity.published)
        return committed

    def close(self) -> None:
        self._publishing.cancel()
        self._sync.close()
        for fetcher in self._fetchers.values():
            fetcher.cancel()
        # Other nodes may have acknowledged the end of the run and left. A restart must not wait for them again.
        if self._unsaved:
            self.commit()

    def _on_announced(self, prefix: Name, number: int) -> None:
        network = self.network
        if prefix == self._prefix:
            if number > self.identity.published:
                self._services.halt(
                    StoreError(
                        f"node {self.identity.node!r} has published more than its state directory holds: it is an "
                        f"older copy, or a second copy is running. Put the current one back, or start afresh"
                    )
                )
            return
        try:
            _, node, _, _, store = split(prefix[len(network.names.app) :])
            writer = (read_node(value_of(node).decode()), value_of(store).decode())
            if prefix != network.names.conf(*writer):
                raise Malformed("of another form")
        except ValueError:
            network.endpoint.drops.count("malformed", prefix, "not a node's flowgraph")
            return
        if prefix in self._fetchers:
            self._fetchers[prefix].cancel()
        self._fetchers[prefix] = fetch_state(network, *writer, number, partial(self._on_state, writer[0]))

    def _on_state(self, node: str, state: PublishedState) -> None:
        if found := differences(self.identity.fingerprint.facts(), state.facts, f"at node {node!r}"):
            raise Malformed(f"another graph: {found}")
        if self.flowgraph.merge(state.flowgraph):
            self._unsaved = True
            self._publishing.within(_RELAY_SECONDS * max(len(self.flowgraph.members) / _RELAY_NODES, 1))
            self._on_news()
