"""The row in which a node stores who it is, which flow it runs, and what it knows of its run."""

from random import Random
from typing import Self

import msgspec

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.codec.messages import Count, decode_row, encode
from iceflow.model.errors import ConfigError
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.parameters.settings import StoredSetting
from iceflow.model.resuming.fingerprint import Fingerprint, differences
from iceflow.net.packets.name import Name, to_uri
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.protocol.names import run_started_at

IDENTITY_KEY = b"node"
AS_IT_WAS = "Run it as it was, or use a new directory"
OR_UPGRADE = (
    "Run it as it was, use a new directory, or keep the state with --upgrade; `iceflow check TARGET --state DIR` shows "
    "what that would do"
)


class ProposedGraph(msgspec.Struct, frozen=True):
    """A changed graph that a node has been told to upgrade to. It takes effect only with a plan that says so."""

    fingerprint: Fingerprint
    drop: tuple[str, ...]


class NodeIdentity(msgspec.Struct):
    """What a node needs to rejoin its run after a restart.

    The names of the fields are stored, so renaming one needs a migration.
    """

    app: Name
    node: str
    # A random id of the state directory, which tells it from another one of a node with the same name.
    store_id: str = msgspec.field(name="store")
    fingerprint: Fingerprint
    run: Count | None = None  # the run's id, which is in all its names; None until the node has found or started one
    # When the run first began, in Unix seconds. Timed epochs count from it, and MQTT client ids derive from it. It is
    # stored apart from the id, so that state can be given a new id without changing either of those.
    origin: float | None = None
    coordinator: str | None = None  # by the latest plan or, before the first, the node that began the run
    starts: Count = 0  # how often this node has joined the run
    published: Count = 0  # the number of this node's last change to the flowgraph
    heard: dict[str, Count] = {}  # by store, the last change of each other node that `flowgraph` holds
    flowgraph: bytes | None = None  # this node's copy of the CRDT
    plan: bytes | None = None  # the latest plan that it has accepted
    ballot: bytes | None = None  # its latest `Ballot`
    warrant: bytes | None = None  # the `Warrant` by which it has last decided without a majority
    is_spare: bool = False  # it has been replaced once, and so no longer has the offer that it is started with
    started: list[InstanceId] = []  # the instances that it owns, and whose stores hold a commit
    copies: list[InstanceId] = []  # the other instances of which it may have a store
    received: dict[InstanceId, Count] = {}  # see `Outcome`, for the next too
    copied: dict[InstanceId, Count] = {}
    taken_over: dict[InstanceId, Count] = {}  # the last generation that began here without files, and has had a turn
    settings: dict[str, StoredSetting] = {}  # the latest value that has been set for each live setting
    edition: Count = 0  # of the graph that `fingerprint` describes; see `RunNames.edition`
    # The numbers of instances and the links that this edition began with. None means those in `fingerprint`.
    first_outline: GraphOutline | None = None
    proposal: ProposedGraph | None = None
    dropped: tuple[str, ...] = ()  # the `--drop` of this edition, until the node is started without it
    upgraded_at: float = 0.0  # the Unix time at which it was last started with `--upgrade`
    restored_from: str | None = None  # the id of the snapshot that the run began from

    @property
    def outline(self) -> GraphOutline:
        return self.first_outline or GraphOutline.of(self.fingerprint)

    @classmethod
    def new(cls, app: Name, node: str, graph: Graph, random: Random) -> Self:
        return cls(app, node, random.randbytes(8).hex(), Fingerprint.of(graph))

    @classmethod
    def load(cls, store: Store) -> Self | None:
        row = store.get(IDENTITY_KEY)
        return None if row is None else decode_row(row, cls)

    def commit(self, store: Store) -> None:
        batch = WriteBatch()
        batch.put(IDENTITY_KEY, encode(self))
        store.commit(batch)

    def enter_run(self, run: int, coordinator: str, origin: float | None = None) -> None:
        """Become a member of a run. By default its origin is the time at which its id was drawn."""
        self.run, self.coordinator = run, coordinator
        self.origin = run_started_at(run) if origin is None else origin

    def resume_as(self, app: Name, node: str, graph: Graph) -> None:
        """Raise `ConfigError` unless this state belongs to the given node and flow. Then adopt its fingerprint.

        The two may differ where that does no harm, such as in a new parameter that is left unset.
        """
        fingerprint = Fingerprint.of(graph)
        self.require_node(app, node)
        require_same_flow("the state directory", fingerprint.facts(), self.fingerprint.facts())
        self.fingerprint = fingerprint

    def require_node(self, app: Name, node: str) -> None:
        ours, stored = facts_of_node(app, node), facts_of_node(self.app, self.node)
        require_same_flow("the state directory", ours, stored, AS_IT_WAS)


def facts_of_node(app: Name, node: str) -> dict[str, str]:
    return {"the application": to_uri(app), "the node's name": node}


def require_same_flow(
    directory: object, ours: dict[str, str], stored: dict[str, str], remedy: str = OR_UPGRADE
) -> None:
    """Raise `ConfigError` if the facts that are stored in `directory` are those of another flow."""
    if found := differences(ours, stored, "in the stored state"):
        raise ConfigError(f"{directory} belongs to another flow: {found}. {remedy}")
