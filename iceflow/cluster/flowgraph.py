"""The flowgraph that all nodes share, as a CRDT.

It is one flat pycrdt map of opaque bytes. Each key has one writer, and replicas exchange whole states, because
pycrdt can lose updates that arrive out of order. It holds offers and facts, and signed grants; never a lock.

    run                  the founder: the static graph
    grant/<actor>/<n>    the founder: a signed packet that gives the instance to one store
    member/<store>       each node: its name, certificate and offer
    outcome/<store>      each node: its finished instances, its failure, and the endings that it knows of
"""

from dataclasses import dataclass, field
from typing import Any, Self

from pycrdt import Doc, Map

from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.keys import KEY_GROUPS
from iceflow.model.messages import read_message, write_message


def facts_of(graph: Graph) -> dict[str, str]:
    return graph.facts() | {"the number of key groups": str(KEY_GROUPS)}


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
        return cls(fields["founder"], fields["facts"], fields["actors"])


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
        return cls(fields["node"], fields["store"], Offer(listed, fields["spare"]), fields["certificate"])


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
    """One replica. `client_id` must never have been used before: pycrdt diverges silently if one is reused."""

    def __init__(self, client_id: int) -> None:
        self.run: Run | None = None
        self.members: dict[str, Member] = {}  # by store
        self.outcomes: dict[str, Outcome] = {}
        self.grants: dict[str, bytes] = {}  # by instance; not yet verified
        self._doc: Doc[Any] = Doc(client_id=client_id)
        self._map: Map[bytes] = self._doc.get("flowgraph", type=Map)
        self._values: dict[str, bytes] = {}

    def encode(self) -> bytes:
        return self._doc.get_update()

    def write(self, key: str, value: bytes) -> bool:
        """Returns whether that changed anything."""
        if self._values.get(key) == value:
            return False
        self._map[key] = value
        self._read(key, value)
        return True

    def merge(self, state: bytes) -> bool:
        """Take in another replica's whole, verified state. Returns whether it held news."""
        try:
            self._doc.apply_update(state)
        except ValueError as error:
            raise Malformed(f"not a flowgraph: {error}") from None
        values = {key: bytes(value) for key, value in self._map.items() if isinstance(value, bytes | bytearray)}
        news = [key for key in sorted(values) if self._values.get(key) != values[key]]
        for key in news:
            self._read(key, values[key])
        return bool(news)

    def failures(self) -> dict[str, str]:
        """The failures that stand: those after which no node has been started again."""
        dismissed = {failure for outcome in self.outcomes.values() for failure in outcome.dismissed}
        found = (item for _, outcome in sorted(self.outcomes.items()) for item in outcome.failures.items())
        return {failure: message for failure, message in found if failure not in dismissed}

    def _read(self, key: str, value: bytes) -> None:
        self._values[key] = value
        kind, _, rest = key.partition("/")
        if kind == "run":
            self.run = Run.decode(value)
        elif kind == "member":
            self.members[rest] = Member.decode(value)
        elif kind == "outcome":
            self.outcomes[rest] = Outcome.decode(value)
        elif kind == "grant":
            self.grants[rest] = value
