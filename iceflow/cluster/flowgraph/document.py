"""The flowgraph: the document in which the nodes of a run tell each other about themselves.

It is a CRDT, so replicas that have seen the same updates agree, in whatever order they saw them. It is one flat pycrdt
map from text to encoded messages, and each key has a single writer. pycrdt can lose updates that arrive out of order,
so a writer's changes must be merged in order. No entry acts as a lock: only a chosen plan lets a node run an instance.

    key               writer                  value
    run               the first coordinator   `GraphOutline`
    decided/<store>   each voter              the latest plan that it has seen chosen, signed
    ballot/<store>    each voter              its signed `Ballot`; see `plan.voting`
    member/<store>    each node               `Member`
    outcome/<store>   each node               `Outcome`
    inputs/<store>    each node               digests of the bounded inputs that its instances have read
    readiness/<store> each node               `ReadinessEntry`, if a source waits for the flow to be ready
    settings/<store>  each node               admins' signed values of live settings; see `cluster.settings`

`<store>` is a random id that a node draws when it creates its state directory. It tells a node that has restarted from
one that has the same name but none of the state.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Any, Self, TypeAlias, TypedDict

import msgspec
from pycrdt import Decoder, Doc, Map, get_update, merge_updates

from iceflow.codec.messages import WIRE_FORMAT, Count, Message, decode, encode
from iceflow.model.errors import ConfigError, Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels
from iceflow.model.limits import MAX_INSTANCES, MAX_REPLICAS
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.resuming.input_digests import InputDigest, InputDigests
from iceflow.net.security.keys import check_node
from iceflow.net.security.signing import Trust
from iceflow.runtime.actors.problems import LossRow

InstanceCount: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_INSTANCES)]
CopyCount: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_REPLICAS)]
LossRows: TypeAlias = list[tuple[str, str, Count, str]]  # each is a `LossRow`
_InstanceRow: TypeAlias = tuple[str, Count]  # an `InstanceId`

MAX_STORE_CHARACTERS = 64
# The fields of `Outcome` that are sent as lists of pairs.
_BY_INSTANCE = ("finished", "settled", "received", "copied", "taken_over", "losses")


def read_node(name: str) -> str:
    """Validate a node's name that came from the network, before it goes into NDN names and logs."""
    try:
        check_node(name)
    except ConfigError:
        raise Malformed(f"{name[:40]!r} cannot be a node's name") from None
    return name


class EdgeOutline(TypedDict):
    """An edge of the graph, in the form that reports show."""

    source: str
    output: str
    target: str
    input: str
    link: str
    feedback: bool


class GraphOutline(Message):
    """The shape of the graph, for tools that look at a run without having its code."""

    actors: dict[str, InstanceCount]  # the number of instances that each actor starts with
    edges: list[EdgeOutline]

    @classmethod
    def of(cls, graph: Graph | Fingerprint) -> Self:
        edges: list[Any] = [{key: getattr(edge, key) for key in EdgeOutline.__annotations__} for edge in graph.edges]
        steps = graph.actors if isinstance(graph, Graph) else graph.steps
        return cls({name: step.instances for name, step in steps.items()}, edges)


class Offer(msgspec.Struct, frozen=True):
    """The instances that a node is willing to host, and the labels that say which it is able to."""

    listed: tuple[InstanceId, ...] | None = None  # None means any instance
    spare: bool = False  # the node takes only the instances that no other node will
    labels: Labels = ()


class Vote(msgspec.Struct, frozen=True, array_like=True):
    """A node has been started again after a stop, and says with which graph it would go on."""

    stop: Count  # `Stop.version`
    graph: bytes  # a digest of its flow's shape, and of the steps that it would drop


class Member(Message):
    """What a node says about itself. `listed`, `open`, `spare` and `labels` encode its `Offer`."""

    node: str
    store_id: str = msgspec.field(name="store")
    certificate: bytes
    starts: Count  # how often the node has been started in this run
    listed: tuple[_InstanceRow, ...]
    open: bool  # the node has no list, and takes any instance
    spare: bool
    wire_format: Count = msgspec.field(default=1, name="wire")  # at the node's latest start
    labels: Labels = ()  # likewise
    counts: bytes = b""  # a digest of the numbers of instances that its flow asks for
    vote: Vote | None = None
    replicas: dict[str, CopyCount] = msgspec.field(default_factory=dict)  # that its flow asks for, where that is not 1
    host: str = ""  # equal for the nodes of one machine
    views: dict[str, str] | None = None  # by actor, which outside data it would use, once it knows; see `io.views`
    returned: Count = 0  # its entry in `Plan.replaced`, once it has heard of that

    @classmethod
    def offering(cls, offer: Offer, node: str, store: str, certificate: bytes, starts: int) -> Self:
        listed, is_open = offer.listed or (), offer.listed is None
        return cls(node, store, certificate, starts, listed, is_open, offer.spare, WIRE_FORMAT, offer.labels)

    def offers(self, actor: str) -> bool:
        return self.open or any(listed == actor for listed, _ in self.listed)

    @property
    def offer(self) -> Offer:
        return Offer(None if self.open else tuple(InstanceId(*row) for row in self.listed), self.spare, self.labels)


@dataclass
class Outcome:
    """What a node's instances have achieved, and what the node knows about the end of the run."""

    finished: dict[InstanceId, int] = field(default_factory=dict)  # with the instance count of its actor at that time
    settled: dict[InstanceId, int] = field(default_factory=dict)  # the version of the last rescale that it completed
    received: dict[InstanceId, int] = field(default_factory=dict)  # the last `Owner.handover` to this node
    copied: dict[InstanceId, int] = field(default_factory=dict)  # the `since` of the last backup that became current
    taken_over: dict[InstanceId, int] = field(default_factory=dict)  # see `NodeIdentity.taken_over`
    unheard: list[str] = field(default_factory=list)  # the stores of backups that this node has lost touch with
    failures: dict[str, str] = field(default_factory=dict)  # the messages of this node's failures, by a random id
    dismissed: list[str] = field(default_factory=list)  # the ids of failures after which this node was restarted
    seen: list[str] = field(default_factory=list)  # the ids of the endings that this node has acknowledged
    losses: dict[InstanceId, list[LossRow]] = field(default_factory=dict)  # the records that finished instances lost
    edition: int = 0  # of the graph that these instances belong to
    pinned: int = 0  # the last snapshot, by `SnapshotOrder.version`, for which the node has pinned its stores

    def encode(self) -> bytes:
        pairs: dict[str, Any] = {key: list(getattr(self, key).items()) for key in _BY_INSTANCE}
        return encode(_OutcomeMessage(**vars(self) | pairs))

    @classmethod
    def decode(cls, value: bytes) -> Self:
        fields = msgspec.structs.asdict(decode(value, _OutcomeMessage))
        fields |= {key: {InstanceId(*row): item for row, item in fields[key]} for key in _BY_INSTANCE}
        return cls(**fields)


class _OutcomeMessage(Message):
    """An `Outcome` as it is sent."""

    finished: list[tuple[_InstanceRow, Count]]
    settled: list[tuple[_InstanceRow, Count]]
    received: list[tuple[_InstanceRow, Count]]
    failures: dict[str, str]
    dismissed: list[str]
    seen: list[str]
    copied: list[tuple[_InstanceRow, Count]] = msgspec.field(default_factory=list)
    taken_over: list[tuple[_InstanceRow, Count]] = msgspec.field(default_factory=list)
    unheard: list[str] = msgspec.field(default_factory=list)
    losses: list[tuple[_InstanceRow, LossRows]] = msgspec.field(default_factory=list)
    edition: Count = 0
    pinned: Count = 0


class ReadinessEntry(Message):
    """How far a node's instances have got with starting; see `membership.readiness`."""

    instances: list[tuple[_InstanceRow, Annotated[int, msgspec.Meta(ge=1, le=2)]]]  # each with its `Readiness`
    ready: bool  # the node has seen every instance of the flow started


class _InputsMessage(Message):
    """For each of a node's instances, the fields of every `InputDigest` that it has."""

    inputs: list[tuple[_InstanceRow, list[tuple[str, str, str, str]]]]


def encode_inputs(inputs: Mapping[InstanceId, InputDigests]) -> bytes:
    return encode(_InputsMessage([(instance, list(digests.values())) for instance, digests in sorted(inputs.items())]))


class Flowgraph:
    """One replica of the document, with its entries decoded.

    `client_id` must never have been used before, because pycrdt diverges silently if one is reused.

    A state with a valid signature may still come from a faulty node. An entry that does not parse is reported to
    `on_malformed`, and its last good value stays in force. If another replica changes an entry that this one wrote,
    this one writes it again.
    """

    def __init__(self, client_id: int = 0, on_malformed: Callable[[str], None] = lambda why: None) -> None:
        self.outline: GraphOutline | None = None
        self.members: dict[str, Member] = {}  # by store, like the next three
        self.outcomes: dict[str, Outcome] = {}
        self.inputs: dict[str, dict[InstanceId, InputDigests]] = {}
        self.readiness: dict[str, ReadinessEntry] = {}
        self.plans: dict[str, bytes] = {}  # by store, signed and not yet verified, like the next two
        self.ballots: dict[str, bytes] = {}
        self.settings: dict[str, bytes] = {}
        self._on_malformed = on_malformed
        self._doc: Doc[Any] = Doc(client_id=client_id)
        self._map: Map[bytes] = self._doc.get("flowgraph", type=Map)
        self._values: dict[str, bytes] = {}  # every entry, as it was when it was last decoded
        self._own: dict[str, bytes] = {}  # the entries that this replica wrote
        self._unwritten: dict[str, bytes] = {}  # those not yet in the CRDT, which then takes only the last value
        self._updates: list[bytes] = []  # of the writes to the CRDT since the last change was taken
        self._version: tuple[int, bytes] | None = None

    @property
    def has_change(self) -> bool:
        return bool(self._unwritten or self._updates)

    @property
    def vector(self) -> bytes:
        """The state vector, which says how many writes of each process this replica holds."""
        return self._doc.get_state()

    @property
    def version(self) -> tuple[int, bytes]:
        """The number of writes that this replica holds, and a digest of which they are.

        A deletion does not show in it, but entries are only ever overwritten.
        """
        if self._version is None:
            decoder = Decoder(self.vector)
            clocks = sorted((decoder.read_var_uint(), decoder.read_var_uint()) for _ in range(decoder.read_var_uint()))
            self._version = sum(clock for _, clock in clocks), sha256(encode(clocks)).digest()[:8]
        return self._version

    def encode(self, vector: bytes = b"") -> bytes:
        """Return the whole document, or what a replica with this state vector lacks."""
        self._flush()
        state = self._doc.get_update()
        with _refusing("a state vector"):
            return get_update(state, _checked(vector)) if vector else state

    def take_change(self) -> bytes | None:
        """Return an update with what was written or relayed since the last call, or None if there was nothing."""
        self._flush()
        updates, self._updates = self._updates, []
        return merge_updates(*updates) if updates else None

    def write(self, key: str, value: bytes) -> bool:
        """Set an entry that belongs to this replica, and return whether its value changed."""
        self._own[key] = value
        if self._values.get(key) == value:
            return False
        self._unwritten[key] = self._values[key] = value
        self._decode_entry(key, value)
        return True

    def merge(self, update: bytes, *, relay: bool = False) -> bool:
        """Merge another replica's state or change, which the caller has verified. Return whether any entry changed.

        With `relay`, what is new in it becomes part of this replica's next change.
        """
        self._flush()
        self._version = None
        with _refusing("a flowgraph"):
            Doc(client_id=0).apply_update(update)  # a trial, since a failure halfway must not damage the real document
            with self._recording() if relay else nullcontext():
                self._doc.apply_update(update)
        values = {key: bytes(v) if isinstance(v, bytes | bytearray) else b"" for key, v in self._map.items()}
        changed = [key for key in sorted(values | self._own) if self._values.get(key) != values.get(key)]
        for key in changed:
            if key in self._own:
                self._on_malformed(f"another node changed this one's entry {key!r}")
                self._unwritten[key] = self._own[key]
                continue
            self._values[key] = values[key]
            try:
                self._decode_entry(key, values[key])
            except Malformed as error:
                self._on_malformed(f"the entry {key[:100]!r}: {error}")
        return bool(changed)

    def trusted_members(self, trust: Trust) -> list[Member]:
        """Return the members whose keys have not been revoked."""
        return [member for member in self.members.values() if not trust.is_revoked(member.certificate)]

    def failures(self, replaced: Collection[str] = ()) -> dict[str, str]:
        """Return the messages, by id, of the failures that no node has dismissed by restarting.

        Those of `replaced` stores do not count, since such a node may fail on what its successor has done.
        """
        dismissed = {failure for outcome in self.outcomes.values() for failure in outcome.dismissed}
        outcomes = (outcome for store, outcome in sorted(self.outcomes.items()) if store not in replaced)
        found = (item for outcome in outcomes for item in outcome.failures.items())
        return {failure: message for failure, message in found if failure not in dismissed}

    @contextmanager
    def _recording(self) -> Iterator[None]:
        subscription = self._doc.observe(lambda event: self._updates.append(event.update))
        try:
            yield
        finally:
            self._doc.unobserve(subscription)

    def _flush(self) -> None:
        if not self._unwritten:
            return
        with self._recording(), self._doc.transaction():
            self._map.update(self._unwritten)
        self._unwritten.clear()
        self._version = None

    def _decode_entry(self, key: str, value: bytes) -> None:
        kind, _, rest = key.partition("/")
        if kind == "run":
            outline = decode(value, GraphOutline)
            if not all(edge["source"] in outline.actors and edge["target"] in outline.actors for edge in outline.edges):
                raise Malformed("an edge to or from an unknown actor")
            self.outline = outline
        elif kind == "member":
            member = decode(value, Member)
            read_node(member.node)
            if member.store_id != rest or len(rest) > MAX_STORE_CHARACTERS:
                raise Malformed("a member that does not name its store")
            self.members[rest] = member
        elif kind == "outcome":
            self.outcomes[rest] = Outcome.decode(value)
        elif kind == "inputs":
            self.inputs[rest] = {
                InstanceId(*instance): {digest.files: digest for digest in map(InputDigest._make, rows)}
                for instance, rows in decode(value, _InputsMessage).inputs
            }
        elif kind == "readiness":
            self.readiness[rest] = decode(value, ReadinessEntry)
        elif kind in (signed := {"decided": self.plans, "ballot": self.ballots, "settings": self.settings}):
            signed[kind][rest] = value


def _checked(vector: bytes) -> bytes:
    """pycrdt allocates memory for as many entries as a state vector claims to have."""
    if Decoder(vector).read_var_uint() > len(vector):
        raise ValueError("it is cut short")
    return vector


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in pycrdt's Rust code is not an `Exception`
        raise Malformed(f"not {what}: {error}") from None
