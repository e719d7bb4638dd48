"""The flowgraph that all nodes share, as a CRDT.

It is one flat pycrdt map of opaque bytes. Each key has one writer, and replicas exchange whole states, because
pycrdt can lose updates that arrive out of order. It holds offers and facts, and signed plans; never a lock.

    run                  the first founder: the static graph
    plan/<term>          each founder: its latest signed plan
    member/<store>       each node: its name, certificate and offer
    outcome/<store>      each node: what its instances have done, its failure, and the endings that it knows of
    inputs/<store>       each node: digests of the bounded inputs that its instances have read
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pycrdt import Doc, Map

from iceflow.codec.messages import fits, read_message, write_message
from iceflow.model.errors import ConfigError, Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.input_digests import InputDigest, InputDigests
from iceflow.model.options import MAX_INSTANCES
from iceflow.net.security.keys import check_node
from iceflow.runtime.actors.problems import LossRow

_STORE_CHARACTERS = 64
_BY_INSTANCE = ("finished", "settled", "received")
_EDGE = {"source": str, "output": str, "target": str, "input": str, "link": str, "feedback": bool}


def read_node(name: str) -> str:
    """A node's name from the network. It goes into names and logs, so it must be one that a key could be issued to."""
    try:
        check_node(name)
    except ConfigError:
        raise Malformed(f"{name[:40]!r} cannot be a node's name") from None
    return name


@dataclass(frozen=True)
class GraphOutline:
    """The graph, for those who look at a run without having its code."""

    actors: dict[str, int]  # the number of instances that each starts with
    edges: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        edges = [{key: getattr(edge, key) for key in _EDGE} for edge in graph.edges]
        return cls({name: spec.instances for name, spec in graph.actors.items()}, edges)

    def encode(self) -> bytes:
        return write_message(**vars(self))

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = read_message(value, actors={str: int}, edges=[dict])
        if not all(1 <= count <= MAX_INSTANCES for count in fields["actors"].values()):
            raise Malformed(f"an actor with no instances, or more than {MAX_INSTANCES}")
        edges = [{key: edge.get(key) for key in _EDGE} for edge in fields["edges"]]
        shaped = all(type(edge[key]) is kind for edge in edges for key, kind in _EDGE.items())
        if not shaped or not all(edge[end] in fields["actors"] for edge in edges for end in ("source", "target")):
            raise Malformed("an edge of another form")
        return cls(fields["actors"], edges)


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
    starts: int = 0

    def encode(self) -> bytes:
        listed = self.offer.listed
        return write_message(
            node=self.node,
            store=self.store,
            certificate=self.certificate,
            starts=self.starts,
            listed=listed or (),
            open=listed is None,
            spare=self.offer.spare,
        )

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = read_message(
            value, node=str, store=str, certificate=bytes, starts=int, listed=[(str, int)], open=bool, spare=bool
        )
        listed = None if fields["open"] else tuple(InstanceId(*row) for row in fields["listed"])
        offer = Offer(listed, fields["spare"])
        return cls(read_node(fields["node"]), fields["store"], offer, fields["certificate"], fields["starts"])


@dataclass
class Outcome:
    finished: dict[InstanceId, int] = field(default_factory=dict)  # and how many instances its actor then had
    settled: dict[InstanceId, int] = field(default_factory=dict)  # the last change in which it has done its part
    received: dict[InstanceId, int] = field(default_factory=dict)  # the generation in which it moved here
    failures: dict[str, str] = field(default_factory=dict)  # a message by a unique id
    dismissed: list[str] = field(default_factory=list)  # failures after which this node was started again
    seen: list[str] = field(default_factory=list)  # "done", and the failures, that this node knows of
    losses: dict[InstanceId, list[LossRow]] = field(default_factory=dict)  # of the finished instances that had any

    def encode(self) -> bytes:
        return write_message(
            **vars(self) | {key: list(getattr(self, key).items()) for key in (*_BY_INSTANCE, "losses")}
        )

    @classmethod
    def decode(cls, value: bytes) -> Self:
        shapes = {key: [((str, int), int)] for key in _BY_INSTANCE}
        fields = read_message(value, failures={str: str}, dismissed=[str], seen=[str], **shapes)
        finished, settled, received = ({InstanceId(*i): number for i, number in fields[key]} for key in _BY_INSTANCE)
        if not fits(fields.setdefault("losses", []), [((str, int), [(str, str, int, str)])]):  # 0.1.0 wrote none
            raise Malformed("an outcome with bad losses")
        losses = {InstanceId(*i): [tuple(row) for row in rows] for i, rows in fields["losses"]}
        return cls(finished, settled, received, fields["failures"], fields["dismissed"], fields["seen"], losses)


def encode_inputs(inputs: Mapping[InstanceId, InputDigests]) -> bytes:
    return write_message(inputs=[(instance, list(read.values())) for instance, read in sorted(inputs.items())])


def _decode_inputs(value: bytes) -> dict[InstanceId, InputDigests]:
    rows = read_message(value, inputs=[((str, int), [(str, str, str, str)])])["inputs"]
    return {InstanceId(*instance): {row[1]: InputDigest(*row) for row in read} for instance, read in rows}


class Flowgraph:
    """One replica. `client_id` must never have been used before: pycrdt diverges silently if one is reused.

    A signed state may still come from a faulty node. A value that does not parse is told to `on_malformed` and leaves
    the last good one in force, and a key that this replica wrote is written again if another has changed it.
    """

    def __init__(self, client_id: int = 0, on_malformed: Callable[[str], None] = lambda why: None) -> None:
        self.run: GraphOutline | None = None
        self.members: dict[str, Member] = {}  # by store
        self.outcomes: dict[str, Outcome] = {}
        self.inputs: dict[str, dict[InstanceId, InputDigests]] = {}
        self.plans: dict[str, bytes] = {}  # by term; not yet verified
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
            self.run = GraphOutline.decode(value)
        elif kind == "member":
            member = Member.decode(value)
            if member.store != rest or len(rest) > _STORE_CHARACTERS:
                raise Malformed("a member that does not name its store")
            self.members[rest] = member
        elif kind == "outcome":
            self.outcomes[rest] = Outcome.decode(value)
        elif kind == "inputs":
            self.inputs[rest] = _decode_inputs(value)
        elif kind == "plan":
            self.plans[rest] = value


def _apply(doc: Doc[Any], state: bytes) -> None:
    try:
        doc.apply_update(state)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in pycrdt's Rust is no Exception
        raise Malformed(f"not a flowgraph: {error}") from None
