"""The flowgraph that all nodes share, as a CRDT.

It is one flat pycrdt map of opaque bytes. Each key has one writer, and replicas exchange whole states, because
pycrdt can lose updates that arrive out of order. It holds offers and facts, and signed grants; never a lock.

    run                  the founder: the static graph
    grant/<actor>/<n>    the founder: a signed packet that gives the instance to one store
    member/<store>       each node: its name, certificate and offer
    outcome/<store>      each node: its finished instances, its failure, and the endings that it knows of
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from pycrdt import Doc, Map

from iceflow.model.errors import ConfigError, Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.keys import KEY_GROUPS
from iceflow.model.messages import read_message, write_message
from iceflow.model.options import MAX_INSTANCES
from iceflow.net.keys import check_node

_STORE_CHARACTERS = 64


def facts_of(graph: Graph) -> dict[str, str]:
    return graph.facts() | {"the number of key groups": str(KEY_GROUPS)}


def read_node(name: str) -> str:
    """A node's name from the network. It goes into names and logs, so it must be one that a key could be issued to."""
    try:
        check_node(name)
    except ConfigError:
        raise Malformed(f"{name[:40]!r} cannot be a node's name") from None
    return name


@dataclass(frozen=True)
class Run:
    founder: str
    facts: dict[str, str]
    actors: dict[str, int]  # the number of instances of each

    @property
    def ids(self) -> list[InstanceId]:
        return [InstanceId(actor, n) for actor, count in self.actors.items() for n in range(1, count + 1)]

    def encode(self) -> bytes:
        return write_message(**vars(self))

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = read_message(value, founder=str, facts={str: str}, actors={str: int})
        if not all(1 <= count <= MAX_INSTANCES for count in fields["actors"].values()):
            raise Malformed(f"an actor with no instances, or more than {MAX_INSTANCES}")
        return cls(read_node(fields["founder"]), fields["facts"], fields["actors"])


@dataclass(frozen=True)
class Offer:
    """What a node is willing to host: the `listed` instances, or with no list anything, or as a `spare` the rest."""

    listed: tuple[InstanceId, ...] | None = None
    spare: bool = False


@dataclass(frozen=True)
class Member:
    node: str
    store: str  # drawn when the node's state directory was made
    offer: Offer
    certificate: bytes = b""

    def encode(self) -> bytes:
        listed = self.offer.listed
        return write_message(
            node=self.node,
            store=self.store,
            certificate=self.certificate,
            listed=listed or (),
            open=listed is None,
            spare=self.offer.spare,
        )

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = read_message(value, node=str, store=str, certificate=bytes, listed=[(str, int)], open=bool, spare=bool)
        listed = None if fields["open"] else tuple(InstanceId(*row) for row in fields["listed"])
        return cls(read_node(fields["node"]), fields["store"], Offer(listed, fields["spare"]), fields["certificate"])


@dataclass
class Outcome:
    finished: list[InstanceId] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # a message by a unique id
    dismissed: list[str] = field(default_factory=list)  # failures after which this node was started again
    seen: list[str] = field(default_factory=list)  # "done", and the failures, that this node knows of

    def encode(self) -> bytes:
        return write_message(**vars(self))

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = read_message(value, finished=[(str, int)], failures={str: str}, dismissed=[str], seen=[str])
        return cls(
            [InstanceId(*row) for row in fields["finished"]], fields["failures"], fields["dismissed"], fields["seen"]
        )


class Flowgraph:
    """One replica. `client_id` must never have been used before: pycrdt diverges silently if one is reused.

    A signed state may still come from a faulty node. A value that does not parse is told to `on_malformed` and leaves
    the last good one in force, and a key that this replica wrote is written again if another has changed it.
    """

    def __init__(self, client_id: int = 0, on_malformed: Callable[[str], None] = lambda why: None) -> None:
        self.run: Run | None = None
        self.members: dict[str, Member] = {}  # by store
        self.outcomes: dict[str, Outcome] = {}
        self.grants: dict[str, bytes] = {}  # by instance; not yet verified
        self._on_malformed = on_malformed
        self._doc: Doc[Any] = Doc(client_id=client_id)
        self._map: Map[bytes] = self._doc.get("flowgraph", type=Map)
        self._values: dict[str, bytes] = {}
        self._own: dict[str, bytes] = {}

    def encode(self) -> bytes:
        return self._doc.get_update()

    def write(self, key: str, value: bytes) -> bool:
        """Returns whether that changed anything."""
        self._own[key] = value
        if self._values.get(key) == value:
            return False
        self._map[key] = self._values[key] = value
        self._read(key, value)
        return True

    def merge(self, state: bytes) -> bool:
        """Take in another replica's whole, verified state. Returns whether it held news."""
        _apply(Doc(client_id=0), state)  # a failure halfway must not touch the real document
        _apply(self._doc, state)
        values = {key: bytes(v) if isinstance(v, bytes | bytearray) else b"" for key, v in self._map.items()}
        news = [key for key in sorted(values | self._own) if self._values.get(key) != values.get(key)]
        for key in news:
            if key in self._own:
                self._on_malformed(f"another node changed this one's entry {key!r}")
                self._map[key] = self._own[key]
                continue
            self._values[key] = values[key]
            try:
                self._read(key, values[key])
            except Malformed as error:
                self._on_malformed(f"the entry {key[:100]!r}: {error}")
        return bool(news)

    def failures(self) -> dict[str, str]:
        """The failures that stand: those after which no node has been started again."""
        dismissed = {failure for outcome in self.outcomes.values() for failure in outcome.dismissed}
        found = (item for _, outcome in sorted(self.outcomes.items()) for item in outcome.failures.items())
        return {failure: message for failure, message in found if failure not in dismissed}

    def _read(self, key: str, value: bytes) -> None:
        kind, _, rest = key.partition("/")
        if kind == "run":
            self.run = Run.decode(value)
        elif kind == "member":
            member = Member.decode(value)
            if member.store != rest or len(rest) > _STORE_CHARACTERS:
                raise Malformed("a member that does not name its store")
            self.members[rest] = member
        elif kind == "outcome":
            self.outcomes[rest] = Outcome.decode(value)
        elif kind == "grant":
            self.grants[rest] = value


def _apply(doc: Doc[Any], state: bytes) -> None:
    try:
        doc.apply_update(state)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in pycrdt's Rust is no Exception
        raise Malformed(f"not a flowgraph: {error}") from None
