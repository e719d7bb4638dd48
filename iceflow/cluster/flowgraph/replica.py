"""Spreading the flowgraph: each node publishes whole states, and PSync says which are the latest."""

from collections.abc import Callable
from functools import partial

from iceflow.cluster.flowgraph.document import Flowgraph, Member, read_node
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import read_message, write_message
from iceflow.model.errors import Malformed, StoreError
from iceflow.model.fingerprint import differences
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import DocumentFetcher, DocumentServer
from iceflow.net.packets.name import Name, digits, split, value_of
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.store import Store
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.sync import FullSync

_RELAY_SECONDS = 1.0  # others' news is passed on this much later, for those who cannot reach its writer
_RELAY_NODES = 3  # every node fetches each state, so beyond this many it is later in proportion


def ask_state(
    endpoint: Endpoint,
    trust: Trust,
    names: RunNames,
    node: str,
    store: str,
    number: int,
    on_state: Callable[[dict[str, str], bytes], None],
) -> DocumentFetcher:
    """Fetch one of a node's states: the facts of its graph, and the CRDT."""

    def on_content(content: bytes) -> None:
        fields = read_message(content, facts={str: str}, flowgraph=bytes)
        on_state(fields["facts"], fields["flowgraph"])

    name = names.conf(node, store) + digits(number)
    return DocumentFetcher(endpoint, trust, name, on_content, hint=names.hint(node), signed_by=node)


class Replica:
    """This node's copy of the flowgraph. Each state is committed, with its number, before it is published."""

    def __init__(
        self,
        network: RunNetwork,
        identity: NodeIdentity,
        store: Store,
        on_news: Callable[[], None],
        on_error: Callable[[StoreError], None],
    ) -> None:
        on_malformed = partial(network.endpoint.drops.count, "malformed", network.names.group("conf"))
        self.flowgraph = Flowgraph(network.endpoint.random.getrandbits(52), on_malformed)
        self._network = network
        self._identity = identity
        self._store = store
        self._on_news = on_news
        self._on_error = on_error
        self._prefix = network.names.conf(identity.node, identity.store)
        self._documents = DocumentServer(network.trust, network.document_keys)
        self._fetching: dict[Name, DocumentFetcher] = {}
        self._publishing = Alarm(network.clock, self.publish)
        self._unsaved = False
        if identity.flowgraph is not None:
            self.flowgraph.merge(identity.flowgraph)
        group = network.names.group("conf")
        self._sync = FullSync(network.endpoint, network.trust, group, self._on_update, min_interval=0.005)
        network.endpoint.serve(self._prefix, self._documents.answer)
        network.registrar.register(network.names.sync, self._sync.refresh)

    @property
    def members(self) -> list[Member]:
        """Those whose keys are not revoked."""
        return [m for m in self.flowgraph.members.values() if not self._network.trust.is_revoked(m.certificate)]

    def write(self, key: str, value: bytes) -> None:
        if self.flowgraph.write(key, value):
            self._unsaved = True
            self._publishing.within(0)

    def commit(self) -> bool:
        """Save the node's identity with the flowgraph as it is now. Returns whether that worked."""
        self._unsaved = False
        self._identity.flowgraph = self.flowgraph.encode()
        try:
            self._identity.commit(self._store)
        except StoreError as error:
            self._on_error(error)
            return False
        return True

    def publish(self) -> None:
        self._publishing.cancel()
        identity = self._identity
        identity.published += 1
        if self.commit():
            content = write_message(facts=identity.fingerprint.facts(), flowgraph=identity.flowgraph)
            self._documents.add(self._prefix + digits(identity.published), content)
            self._sync.publish(self._prefix, identity.published)

    def close(self) -> None:
        self._publishing.cancel()
        self._sync.close()
        for fetch in self._fetching.values():
            fetch.cancel()
        if self._unsaved:  # such as the others' word that they know the end, which a restart would wait for in vain
            self.commit()

    def _on_update(self, prefix: Name, number: int) -> None:
        network = self._network
        if prefix == self._prefix:
            if number > self._identity.published:
                self._on_error(
                    StoreError(
                        f"node {self._identity.node!r} has published more than its state directory holds: it is an "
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
        if prefix in self._fetching:
            self._fetching[prefix].cancel()
        on_state = partial(self._on_state, writer[0])
        self._fetching[prefix] = ask_state(network.endpoint, network.trust, network.names, *writer, number, on_state)

    def _on_state(self, node: str, facts: dict[str, str], state: bytes) -> None:
        if found := differences(self._identity.fingerprint.facts(), facts, f"at node {node!r}"):
            raise Malformed(f"another graph: {found}")
        if self.flowgraph.merge(state):
            self._unsaved = True
            self._publishing.within(_RELAY_SECONDS * max(len(self.flowgraph.members) / _RELAY_NODES, 1))
            self._on_news()
